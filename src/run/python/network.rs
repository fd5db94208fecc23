//! What a site's profile gives a job of PyTorch or JAX for NCCL or RCCL: modules and variables.

use crate::build::Software;
use crate::diagnostic::{OkOrLog, Result, console};
use crate::host::Word;
use crate::job::Setup;
use crate::modules::family;
use crate::run::PlannedPoint;
use crate::run::compose::Composer;
use crate::run::subject::Subject;
use crate::shape::Framework;
use crate::site::FrameworkSettings;

/// How the variables of NCCL, RCCL and libfabric begin.
const NETWORK_VARIABLES: [&str; 3] = ["NCCL_", "RCCL_", "FI_"];
/// With this set, NCCL stops where the plugin does not suit it. Without, it goes on through TCP.
const FORCED_NETWORK: &str = "NCCL_NET";

impl<'a> Composer<'a> {
    fn framework_settings(&self, planned: &PlannedPoint) -> Option<&'a FrameworkSettings> {
        let applies = planned.framework.is_some_and(Framework::picks_gpu)
            && planned.target.request.gpus_per_node > 0;
        self.workspace.site.framework.get(&planned.target.toolchain.backend).filter(|_| applies)
    }

    /// The site's network plugin, unless the job stays on one node, has an image with libraries of
    /// its own, or already says which version it wants.
    fn plugin_modules(&self, planned: &PlannedPoint) -> Vec<String> {
        let PlannedPoint { job, target, .. } = planned;
        let is_wanted = target.request.nodes > 1 && job.image().is_none();
        let Some(settings) = self.framework_settings(planned).filter(|_| is_wanted) else {
            return Vec::new();
        };
        let toolchain = &target.toolchain;
        let provided = job.needs.iter().filter_map(|name| toolchain.provides.get(name));
        let named = (job.modules.iter().chain(&toolchain.modules).chain(&toolchain.added_modules))
            .chain(provided.flat_map(|it| &it.modules))
            .flat_map(|entry| entry.split_whitespace());
        let named = Vec::from_iter(named.map(|name| family(name.trim_start_matches('-'))));
        settings.modules.iter().filter(|name| !named.contains(&family(name))).cloned().collect()
    }

    pub(in crate::run) fn has_same_software(
        &self,
        one: &PlannedPoint,
        other: &PlannedPoint,
    ) -> bool {
        one.has_software_of(other) && self.plugin_modules(one) == self.plugin_modules(other)
    }

    /// The software of `planned`, with the network plugin if that loads.
    pub(in crate::run) fn software_of(&mut self, planned: &PlannedPoint) -> Result<Software> {
        let PlannedPoint { job, target, .. } = planned;
        let plain = self.builder.provide(target, &job.needs, &job.modules, &job.document)?;
        let plugin = self.plugin_modules(planned);
        if plugin.is_empty() {
            return Ok(plain);
        }
        let modules = [&job.modules[..], &plugin].concat();
        let full = self.builder.provide(target, &job.needs, &modules, &job.document);
        Ok(full.ok_or_log().unwrap_or_else(|| {
            console::note_once(format!(
                "the network plugin {} of {} does not load, so the GPUs may talk through TCP, which is slow; name another in `modules`",
                plugin.join(" "),
                self.workspace.site.name
            ));
            plain
        }))
    }

    /// The job's `env` counts most, then the user's shell, then the modules, and the profile least.
    pub(in crate::run) fn add_network_variables(&self, subject: &Subject, setup: &mut Setup) {
        let Some(settings) = self.framework_settings(subject.planned) else { return };
        let shell = self.workspace.environment;
        let in_job = subject.environment.unwrap_or(shell);
        let is_of_network = |name: &&str| NETWORK_VARIABLES.iter().any(|it| name.starts_with(it));
        for name in shell.names().filter(is_of_network) {
            let overruled = shell.get(name).filter(|own| in_job.get(name) != Some(own));
            if let Some(own) = overruled.filter(|_| !setup.sets(name)) {
                setup.set(name, Word::literal(own));
            }
        }
        for (name, value) in &settings.env {
            if !setup.sets(name) && in_job.get(name).is_none() {
                setup.set(name, Word::parse(value));
            }
        }
        let is_forced = in_job.get(FORCED_NETWORK).is_some() && shell.get(FORCED_NETWORK).is_none();
        if is_forced
            && !setup.sets(FORCED_NETWORK)
            && !self.plugin_modules(subject.planned).is_empty()
        {
            setup.unset.push(FORCED_NETWORK);
        }
    }
}
