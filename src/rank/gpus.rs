//! Which GPUs this process was granted, and which its runtime will show it.

use rustix::fs::{Access, access};
use rustix::io::Errno;

use super::RankIdentity;
use crate::diagnostic::text::count;
use crate::host::Environment;
use crate::node::{Gpu, GpuIndex, GpuToken, Sysfs, Topology, Vendor};
use crate::slurm::variable;

/// The GPUs of the node that this process can open.
#[derive(Debug, Clone, Default)]
pub struct GpuAccess {
    pub vendor: Option<Vendor>,
    /// The GPUs in the runtime's order, which the numbers in a variable such as `CUDA_VISIBLE_DEVICES`
    /// follow.
    pub gpus: Vec<Gpu>,
    /// This is false where the GPUs belong to another job, although they can be opened.
    pub is_granted: bool,
}

/// Slurm's numbers for the GPUs of this step, or else of its job.
fn slurm_indices(launch: &RankIdentity, environment: &Environment) -> Option<Vec<GpuIndex>> {
    let of_step = environment.get(variable::STEP_GPUS);
    let list = of_step.or(environment.get(variable::JOB_GPUS).filter(|_| !launch.is_srun()))?;
    list.split(',').map(|index| index.trim().parse().ok().map(GpuIndex)).collect()
}

pub fn slurm_count(launch: &RankIdentity, environment: &Environment) -> usize {
    let on_node = environment.get(variable::GPUS_ON_NODE).and_then(|count| count.parse().ok());
    on_node.or(slurm_indices(launch, environment).map(|indices| indices.len())).unwrap_or(0)
}

impl GpuAccess {
    /// `holds_node` tells whether the job has all the CPUs, and so the node to itself.
    pub fn of(
        topology: &Topology,
        sysfs: &Sysfs,
        launch: &RankIdentity,
        holds_node: bool,
        environment: &Environment,
    ) -> Self {
        // Under a device cgroup a denied file still exists, and `access` touches no driver.
        let opens =
            |gpu: &Gpu| match access(gpu.device.as_ref()?, Access::READ_OK | Access::WRITE_OK) {
                Err(Errno::NOENT) => None,
                answer => Some(answer.is_ok()),
            };
        let answers: Vec<Option<bool>> = topology.gpus.iter().map(opens).collect();
        let within = topology.gpus.iter().zip(&answers);
        let within = within.filter(|(_, opens)| opens.unwrap_or(!sysfs.is_live()));
        let mut gpus: Vec<Gpu> = within.map(|(gpu, _)| gpu.clone()).collect();
        let vendor = topology.gpus.first().and_then(|gpu| gpu.vendor);
        let filters = vendor.map(|vendor| vendor.filters_in(environment)).unwrap_or_default();
        // With no device files to try, tokens that count from 0 are the sign of a cgroup.
        if answers.iter().all(Option::is_none)
            && let Some(indices) = slurm_indices(launch, environment)
            && let Some((_, tokens)) = filters.first()
            && *tokens == counted(indices.len())
        {
            gpus.retain(|gpu| indices.contains(&gpu.index));
        }
        let is_granted = environment.get(variable::JOB_ID).is_none()
            || holds_node
            || slurm_count(launch, environment) > 0
            || !filters.is_empty();
        Self { vendor, gpus, is_granted }
    }

    /// Returns a message if Slurm granted GPUs that are not there, as a simulated cluster does.
    pub fn shortfall(
        &self,
        topology: &Topology,
        launch: &RankIdentity,
        environment: &Environment,
    ) -> Option<String> {
        let granted = slurm_count(launch, environment);
        // Slurm counts the instances of a divided GPU.
        let has_instances = self.granted(launch, environment).len() >= granted;
        let present = if self.gpus.is_empty() { 0 } else { topology.gpus.len() };
        (granted > present && !has_instances).then(|| {
            format!("Slurm granted {} on a node that shows {present}", count(granted, "GPU"))
        })
    }

    /// The GPUs that the runtime will show, once each of the vendor's variables has filtered them.
    pub fn visible(&self, environment: &Environment) -> Vec<Gpu> {
        let filters = self.vendor.map(|vendor| vendor.filters_in(environment)).unwrap_or_default();
        filters.iter().fold(self.gpus.clone(), |left, (_, tokens)| {
            GpuToken::select(tokens, &left).into_iter().map(|(_, gpu)| gpu).collect()
        })
    }

    /// The GPUs that the local ranks may divide, each with the token that selects it in the vendor's
    /// variable.
    pub fn granted(
        &self,
        launch: &RankIdentity,
        environment: &Environment,
    ) -> Vec<(GpuToken, Gpu)> {
        let filters = self.vendor.map(|vendor| vendor.filters_in(environment)).unwrap_or_default();
        let Some((_, outer)) = filters.first() else {
            let mut all = GpuToken::select(&counted(self.gpus.len()), &self.gpus);
            let held = self.held(launch, environment);
            all.retain(|(_, gpu)| held.contains(&gpu.index));
            return all;
        };
        let selected = GpuToken::select(outer, &self.gpus);
        match filters.get(1) {
            // Slurm can write the same list into every vendor's variables, which is then no second
            // filter.
            Some((_, inner)) if inner != outer => {
                let offered: Vec<Gpu> = selected.iter().map(|(_, gpu)| gpu.clone()).collect();
                let chosen = GpuToken::select(inner, &offered).into_iter();
                let with_token = |gpu| selected.iter().find(|(_, own)| *own == gpu).cloned();
                chosen.filter_map(|(_, gpu)| with_token(gpu)).collect()
            }
            _ => selected,
        }
    }

    /// The GPUs of the launch on this node, whatever this rank's variables have been narrowed to.
    pub fn held(&self, launch: &RankIdentity, environment: &Environment) -> Vec<GpuIndex> {
        let within = self.gpus.iter().filter(|_| self.is_granted).map(|gpu| gpu.index);
        match slurm_indices(launch, environment) {
            Some(indices) if indices.len() < self.gpus.len() => {
                within.filter(|gpu| indices.contains(gpu)).collect()
            }
            _ => within.collect(),
        }
    }

    /// The settings that show a rank only the GPUs of `tokens`.
    pub fn visibility(
        &self,
        tokens: &[&GpuToken],
        environment: &Environment,
    ) -> Vec<(&'static str, String)> {
        let Some(vendor) = self.vendor else { return Vec::new() };
        let mut value = tokens.iter().map(|token| token.0.as_str()).collect::<Vec<_>>().join(",");
        let mut settings = Vec::new();
        let is_unfiltered = vendor.filters_in(environment).is_empty();
        let is_needed = |name: &&&str| {
            environment.raw(name).is_some() || (is_unfiltered && **name == vendor.variable())
        };
        for filter in vendor.filters() {
            settings.extend(filter.iter().filter(is_needed).map(|name| (*name, value.clone())));
            if !settings.is_empty() {
                value = counted(tokens.len());
            }
        }
        // An inherited Intel mask was written for the hierarchy that is in force.
        let is_free = vendor != Vendor::Intel || environment.raw(vendor.variable()).is_none();
        let counting =
            vendor.counting().filter(|(name, _)| is_free && environment.get(name).is_none());
        settings.extend(counting.map(|(name, value)| (name, value.to_owned())));
        settings
    }
}

/// Whether each rank has been given GPUs of its own, by Slurm or by a wrapper, so that no rank
/// can know the others'.
pub fn is_per_rank(granted: usize, launch: &RankIdentity, environment: &Environment) -> bool {
    let has =
        |name: &str, word: &str| environment.get(name).is_some_and(|value| value.contains(word));
    let is_set = |name: &str| environment.get(name).is_some();
    let binds = [variable::GPU_BIND, variable::GPUS_PER_TASK, variable::NTASKS_PER_GPU]
        .into_iter()
        .any(is_set)
        || has(variable::TRES_BIND, "gpu")
        || has(variable::TRES_PER_TASK, "gpu");
    let unbinds = has(variable::GPU_BIND, "none") || has(variable::TRES_BIND, "none");
    let is_narrowed = granted < slurm_count(launch, environment);
    launch.is_srun() && launch.local_ranks > 1 && granted > 0 && (binds && !unbinds || is_narrowed)
}

/// Lists the numbers below `gpus`, as in `0,1,2`.
fn counted(gpus: usize) -> String {
    (0..gpus).map(|position| position.to_string()).collect::<Vec<_>>().join(",")
}
