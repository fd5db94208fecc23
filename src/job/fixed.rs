//! A binding written out in full, for a script that must run without sortie.

use super::binding::literals;
use super::{Binding, BindingChoice, LauncherKind};
use crate::diagnostic::Result;
use crate::host::Word;
use crate::host::shell::{comment, is_variable_name, quote};
use crate::node::{CpuSet, GpuModel, Topology, Vendor};
use crate::place::{Demand, plan};
use crate::recipe::Bind;
use crate::shape::Request;
use crate::slurm::{script, variable};

const EXEC: &str = r#"exec "$@""#;

impl BindingChoice<'_> {
    /// The binding, and why it has no CPU masks if the job wanted them.
    pub fn fixed(&self) -> Result<(Binding, Option<String>)> {
        let (kind, mut fixed, mut shortcoming) = (self.launcher.kind, Binding::default(), None);
        if kind == LauncherKind::Srun {
            fixed.lines += script::EXPORT_ALL;
        }
        if matches!(kind, LauncherKind::None | LauncherKind::Other)
            || matches!(self.bind, Bind::Slurm | Bind::None)
        {
            fixed.lines += &self.nic_policy_for_launcher();
            fixed.launcher = self.left_to_launcher();
            return Ok((self.with_rank_lines(fixed, Vec::new(), EXEC), None));
        }
        let mut in_rank = Vec::new();
        let mut start = EXEC;
        match self.cpu_lists()? {
            Ok(lists) => {
                let listed = lists.iter().map(CpuSet::to_string).collect::<Vec<_>>().join(" ");
                fixed.lines +=
                    &comment(&format!("The ranks of each node get, in turn, CPUs {listed}."));
                fixed.lines += "\n";
                fixed.lines += &self.settings(&lists);
                let masks = lists.iter().map(CpuSet::to_mask).collect::<Vec<_>>().join(",");
                let mut options = vec![format!("--cpu-bind=mask_cpu:{masks}")];
                options.extend(self.policies.local_memory.then(|| "--mem-bind=local".into()));
                fixed.launcher = self.launcher_with(literals(options), true);
                if kind == LauncherKind::Mpiexec {
                    in_rank.push(format!("cpus=({listed})"));
                    start = r#"exec taskset -c "${cpus[rank]}" "$@""#;
                }
            }
            Err(reason) => {
                let binder = if kind == LauncherKind::Srun { "Slurm" } else { "the kernel" };
                let why =
                    format!("{reason}, so there are no CPU masks: binding is left to {binder}");
                fixed.lines += &format!("{}\n", comment(&format!("Note: {why}.")));
                fixed.launcher = self.launcher_with(literals(["--cpu-bind=cores"]), false);
                fixed.lines += &self.nic_policy_for_launcher();
                shortcoming = Some(why);
            }
        }
        if self.framework.is_none() {
            in_rank.extend(self.gpu_choice());
        }
        Ok((self.with_rank_lines(fixed, in_rank, start), shortcoming))
    }

    /// Makes each rank run `in_rank` and the framework's lines, and then `start` the program.
    fn with_rank_lines(
        &self,
        mut fixed: Binding,
        mut in_rank: Vec<String>,
        start: &str,
    ) -> Binding {
        let Request { ranks, ranks_per_node, options, .. } = self.request;
        let (local, global) = match self.launcher.kind {
            LauncherKind::Srun => {
                (format!("${}", variable::LOCALID), format!("${}", variable::PROCID))
            }
            LauncherKind::None => ("0".into(), "0".into()),
            _ => (
                "${OMPI_COMM_WORLD_LOCAL_RANK:-$MPI_LOCALRANKID}".into(),
                "${OMPI_COMM_WORLD_RANK:-$PMI_RANK}".into(),
            ),
        };
        if self.framework.is_some() {
            fixed.lines += match options.is_empty() {
                true => {
                    "export MASTER_ADDR=${MASTER_ADDR:-127.0.0.1} MASTER_PORT=${MASTER_PORT:-$((30010 + $$ % 2758))}\n"
                }
                false => script::MEETING_PLACE,
            };
            fixed.lines += "export PYTHONUNBUFFERED=${PYTHONUNBUFFERED-1}\n";
            in_rank.push(format!(
                "export RANK={global} WORLD_SIZE={ranks} LOCAL_RANK=$rank LOCAL_WORLD_SIZE={ranks_per_node}\n\
                 export GROUP_RANK=$((RANK / {ranks_per_node})) NODE_RANK=$((RANK / {ranks_per_node}))"
            ));
        }
        if !in_rank.is_empty() {
            let wrapper = format!("\nrank={local}\n{}\n{start}", in_rank.join("\n"));
            fixed.lines += &format!(
                "# Each rank runs this first, and then becomes the program.\n# shellcheck disable=SC2016\nin_each_rank='{wrapper}'\n"
            );
            fixed.binder.extend(literals(["bash", "-c"]));
            fixed.binder.extend([Word::parse("$in_each_rank"), Word::literal("rank")]);
        }
        fixed
    }

    /// The CPUs of each local rank, or why they cannot be fixed.
    fn cpu_lists(&self) -> Result<Result<Vec<CpuSet>, &'static str>> {
        let request = self.request;
        let is_located = |node: &&Topology| {
            request.gpus_per_rank == 0 || node.gpus.iter().all(|gpu| !gpu.near.is_empty())
        };
        Ok(match (self.bind, self.node.as_ref().filter(is_located)) {
            // A request without options has no scheduler that could grant other CPUs.
            (Bind::Cores(lists), _) if request.whole_nodes || request.options.is_empty() => {
                let own = lists.chunks(request.workers.max(1) as usize).map(CpuSet::from_iter);
                Ok(own.take(request.ranks_per_node as usize).collect())
            }
            _ if !request.whole_nodes => Err("the job shares its nodes"),
            // A profile without NUMA domains has most likely not recorded how CPUs are numbered.
            (_, Some(node)) if !node.numa.is_empty() => {
                let planned = plan(node, &self.grant(node), Demand::of(request))?;
                Ok(planned.into_iter().map(|rank| rank.cpus).collect())
            }
            _ => Err("the profile does not give the layout of the job's nodes"),
        })
    }

    /// What `sortie bind` would set beside the CPUs, unless the user has.
    fn settings(&self, lists: &[CpuSet]) -> String {
        let default =
            |name: &str, value: &str| format!("export {name}=${{{name}:-{}}}\n", quote(value));
        let mut lines = String::new();
        let Some(policy) = &self.policies.nic_policy else { return lines };
        if !is_variable_name(&policy.variable) {
            return lines;
        }
        let switch = policy.gpu_switch.as_ref().filter(|name| is_variable_name(name));
        match (policy.near_gpu.as_ref().filter(|_| self.request.gpus_per_rank > 0), switch) {
            (Some(value), Some(switch)) => {
                let export = default(&policy.variable, value);
                lines += &format!("if [[ ${{{switch}:-}} == 1 ]]; then\n    {export}fi\n");
            }
            (Some(value), None) => lines += &default(&policy.variable, value),
            (None, _) => {}
        }
        let is_local = |node: &Topology| lists.iter().all(|cpus| node.numa_of(cpus).count() == 1);
        match self.node.as_ref().is_some_and(is_local) {
            true => lines + &default(&policy.variable, &policy.near_cores),
            false => lines + &self.nic_policy_for_wide_ranks(),
        }
    }

    /// Bash that narrows a rank to its own among the GPUs that Slurm lists for it.
    fn gpu_choice(&self) -> Vec<String> {
        let Request { ranks_per_node: ranks, gpus_per_node: gpus, gpus_per_rank: each, .. } =
            *self.request;
        if each == 0 || each == gpus {
            return Vec::new();
        }
        let first = match each {
            _ if ranks > gpus => format!("rank * {gpus} / {ranks}"),
            1 => "rank".into(),
            _ => format!("rank * {each}"),
        };
        let all = (0..gpus).map(|gpu| gpu.to_string()).collect::<Vec<_>>().join(",");
        let narrowing = |name: &str| {
            [
                format!(r#"IFS=, read -ra gpus <<<"${{{name}:-{all}}}""#),
                match each {
                    1 => format!("export {name}=${{gpus[{first}]}}"),
                    _ => format!(r#"export {name}=$(IFS=,; echo "${{gpus[*]:{first}:{each}}}")"#),
                },
            ]
        };
        let model = self.request.gpu_models.first().and_then(|name| GpuModel::named(name));
        let Some(vendor) = model.map(|model| model.vendor) else {
            // The maker is unknown, so the variable that Slurm sets will tell.
            let [amd, nvidia] = [Vendor::Amd, Vendor::Nvidia].map(Vendor::variable);
            let either = [narrowing(amd), narrowing(nvidia)].map(|lines| lines.join("\n    "));
            return vec![format!(
                "if [[ ${amd} && ! -e /dev/nvidiactl ]]; then\n    {}\n    unset {nvidia}\nelse\n    {}\nfi",
                either[0], either[1]
            )];
        };
        let mut lines = Vec::from(narrowing(vendor.variable()));
        lines.extend(vendor.filters().get(1).map(|inner| format!("unset {}", inner.join(" "))));
        lines.extend(
            vendor.counting().map(|(name, value)| format!("export {name}=${{{name}:-{value}}}")),
        );
        lines
    }
}
