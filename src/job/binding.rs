//! What a launch needs so that each rank gets its cores and GPUs.

use std::path::Path;

use super::{Launcher, LauncherKind};
use crate::diagnostic::{Error, Finding, Result};
use crate::host::Word;
use crate::host::shell::{is_variable_name, quote};
use crate::node::{CpuSet, Topology};
use crate::place::{Demand, Grant, RankPlacement, judge};
use crate::recipe::Bind;
use crate::shape::{Framework, Request};
use crate::site::BindingPolicy;
use crate::slurm::variable;

/// A launcher, with all that gives each rank its cores and GPUs.
#[derive(Clone, Default)]
pub struct Binding {
    pub launcher: Launcher,
    /// The wrapper that binds each rank, if the launcher does not.
    pub binder: Vec<Word>,
    /// The command whose ranks report their placement. It is started as the job's own command is.
    pub probe: Option<Vec<Word>>,
    /// Bash that must run before the launch.
    pub lines: String,
}

impl Binding {
    /// The words that stand in front of a command.
    pub fn words(&self) -> Vec<Word> {
        [self.launcher.words(), self.binder.clone()].concat()
    }
}

/// The facts that decide a job's `Binding`.
pub struct BindingChoice<'a> {
    pub bind: &'a Bind,
    pub request: &'a Request,
    /// The layout of the job's nodes, if the profile describes the one kind that the job can get.
    pub node: Option<Topology>,
    pub launcher: &'a Launcher,
    /// Whether Slurm can bind GPUs to tasks and still let each reach the others', as GPU-aware MPI needs.
    pub can_share_gpus: bool,
    pub policies: &'a BindingPolicy,
    /// The framework, if its ranks pick their GPU themselves.
    pub framework: Option<Framework>,
}

pub(super) fn literals<S: AsRef<str>>(words: impl IntoIterator<Item = S>) -> Vec<Word> {
    words.into_iter().map(Word::literal).collect()
}

impl BindingChoice<'_> {
    /// The binding of a job that can call `sortie`. With `site_flags`, `sortie bind` finds the
    /// centre's policies.
    pub fn through(&self, sortie: &Path, site_flags: Vec<String>) -> Binding {
        let Request { cores_per_rank, gpus_per_rank, threads_per_core, .. } = *self.request;
        let call = |arguments: Vec<Word>| [vec![Word::path(sortie)], arguments].concat();
        let mut options = vec!["bind".to_owned(), "--quiet".into()];
        options.extend(self.framework.map(|framework| format!("--framework={framework}")));
        let gpus = format!("--gpus-per-rank={gpus_per_rank}");
        let flags = site_flags.iter().map(String::as_str);
        let rest = [&*gpus, "--variables-only"].into_iter().chain(flags).chain(["--"]);
        let informer = call(literals(options.iter().map(String::as_str).chain(rest)));
        let binder = if self.framework.is_some() { informer } else { Vec::new() };
        if self.launcher.kind == LauncherKind::Other {
            return Binding { launcher: self.launcher.clone(), binder, ..Binding::default() };
        }
        let no_gpus = (gpus_per_rank == 0).then_some("--no-gpus");
        let probe = Some(call(literals(["where", "--raw"].into_iter().chain(no_gpus))));
        let cores = match self.bind {
            Bind::Slurm | Bind::None => {
                let (launcher, lines) = (self.left_to_launcher(), self.nic_policy_for_launcher());
                return Binding { launcher, binder, probe, lines };
            }
            Bind::Auto => format!("--cores-per-rank={cores_per_rank}"),
            Bind::Cores(_) => format!("--cores={}", self.bind),
        };
        options.extend([cores, gpus]);
        let workers = self.request.workers;
        options.extend((workers > 1).then(|| format!("--workers={workers}")));
        options.extend(
            (threads_per_core > 1).then(|| format!("--threads-per-core={threads_per_core}")),
        );
        options.extend(site_flags.into_iter().chain(["--".into()]));
        let needs_node = *self.bind != Bind::Auto || gpus_per_rank > 0;
        let launcher = self.launcher_with(literals(["--cpu-bind=none"]), needs_node);
        Binding { launcher, binder: call(literals(options)), probe, lines: String::new() }
    }

    /// Refuses core lists that leave a rank out, and judges the others on the profile's node.
    pub fn judge_lists(&self) -> Result<Vec<Finding>> {
        let Bind::Cores(lists) = self.bind else { return Ok(Vec::new()) };
        let ranks = self.request.ranks_per_node.max(self.request.workers);
        if lists.len() < ranks as usize {
            let given = lists.len();
            let message =
                format!("`bind` gives the CPUs of {given} of the {ranks} ranks on a node");
            return Err(
                Error::new(message).hint(r#"give one list for each, as in ["0-7", "8-15"]"#)
            );
        }
        let Some(node) =
            self.node.as_ref().filter(|_| self.request.whole_nodes && self.request.workers == 0)
        else {
            return Ok(Vec::new());
        };
        let (grant, demand) = (self.grant(node), Demand::of(self.request));
        let seat = |(rank, cpus): (u32, &CpuSet)| RankPlacement {
            rank,
            cpus: Some(cpus.clone()),
            gpus: Some(grant.gpus[demand.gpu_positions(rank, grant.gpus.len())].to_vec())
                .filter(|gpus| !gpus.is_empty()),
            threads: None,
        };
        Ok(judge(node, &grant, &(0..ranks).zip(lists).map(seat).collect::<Vec<_>>()))
    }

    /// What a step gets of a whole node: the first of its GPUs.
    pub(super) fn grant(&self, node: &Topology) -> Grant {
        let mut grant = Grant::whole(node);
        grant.gpus.truncate(self.request.gpus_per_node as usize);
        grant
    }

    /// Bash that keeps MPI from aborting, unless the launcher binds each rank within a NUMA domain.
    pub(super) fn nic_policy_for_launcher(&self) -> String {
        let divides_domains = |node: &Topology| {
            let cores = node.cores_of(&node.usable_cpus()).count() / node.numa.len().max(1);
            cores.is_multiple_of(self.request.cores_per_rank as usize)
        };
        let is_bound = *self.bind != Bind::None && self.launcher.kind == LauncherKind::Srun;
        match is_bound
            && self.request.whole_nodes
            && self.node.as_ref().is_some_and(divides_domains)
        {
            true => String::new(),
            false => self.nic_policy_for_wide_ranks(),
        }
    }

    /// Bash that replaces the policy which needs each rank within one NUMA domain.
    pub(super) fn nic_policy_for_wide_ranks(&self) -> String {
        let policy = self.policies.nic_policy.iter().filter(|it| is_variable_name(&it.variable));
        String::from_iter(policy.filter_map(|policy| {
            let (name, near, anywhere) =
                (&policy.variable, quote(&policy.near_cores), quote(policy.anywhere.as_ref()?));
            Some(format!(
                "# A rank may span NUMA domains, which MPI refuses under the policy {near}.\n\
                 [[ ${{{name}:-{near}}} != {near} ]] || export {name}={anywhere}\n"
            ))
        }))
    }

    pub(super) fn left_to_launcher(&self) -> Launcher {
        let options: &[&str] = match self.bind {
            Bind::None => &["--cpu-bind=none"],
            _ if self.request.gpus_per_rank == 0 || self.framework.is_some() => {
                &["--cpu-bind=cores"]
            }
            _ if self.can_share_gpus => {
                &["--cpu-bind=cores", "--gpu-bind=closest", "--gres-flags=allow-task-sharing"]
            }
            _ => &["--cpu-bind=cores", "--gpu-bind=closest"],
        };
        self.launcher_with(literals(options), false)
    }

    /// The launcher, with `options` if it is srun. A toolchain's own options come later, and win.
    ///
    /// With `needs_node`, a job that has whole nodes gives all their cores to the step. Under
    /// `--cpus-per-task`, given or inherited, Slurm would pick the step's cores with no regard to
    /// the GPUs, and ignore `--whole`.
    pub(super) fn launcher_with(&self, options: Vec<Word>, needs_node: bool) -> Launcher {
        let mut launcher = self.launcher.clone();
        if launcher.kind != LauncherKind::Srun {
            return launcher;
        }
        launcher.options.splice(..0, options);
        let Request { nodes, ranks, cores_per_rank, whole_nodes, .. } = *self.request;
        let cores =
            self.node.as_ref().map(|node| node.cores_of(&node.usable_cpus()).count() as u64);
        let is_full = cores.is_some_and(|cores| {
            cores * u64::from(nodes) == u64::from(ranks) * u64::from(cores_per_rank)
        });
        if needs_node && whole_nodes && !is_full {
            let is_size = |word: &&mut Word| word.to_string().starts_with("--cpus-per-task=");
            if let Some(size) = launcher.options.iter_mut().find(is_size) {
                *size = Word::literal("--whole");
            }
            launcher.unset =
                &[variable::CPUS_PER_TASK, variable::TRES_PER_TASK, variable::SRUN_CPUS_PER_TASK];
        }
        launcher
    }
}
