//! What a launch needs so that each rank gets its cores and GPUs.

use std::path::Path;

use super::mpi::file_name;
use crate::diagnostic::{Error, Finding, Result};
use crate::host::Word;
use crate::node::{CpuSet, Topology};
use crate::place::{Demand, Grant, Seat, judge};
use crate::recipe::Bind;
use crate::shape::Request;
use crate::slurm::SRUN;
use crate::slurm::variable;

pub struct Binding<'a> {
    pub bind: &'a Bind,
    pub request: &'a Request,
    /// Where the profile describes the one kind of node that the job can get.
    pub node: Option<Topology>,
    /// As `Launch` gives it.
    pub launcher: &'a [Word],
    /// Slurm can bind GPUs to tasks and still let each reach the others', as GPU-aware MPI needs.
    pub can_share_gpus: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Starter {
    /// One process, with no launcher.
    Shell,
    Srun,
    Mpiexec,
    /// Its ranks cannot be told apart, so they are left as it starts them.
    Other,
}

impl Starter {
    pub(super) fn of(program: &Word) -> Self {
        match file_name(&program.to_string()) {
            SRUN => Self::Srun,
            name if name.starts_with("mpirun") || name.starts_with("mpiexec") => Self::Mpiexec,
            _ => Self::Other,
        }
    }
}

pub(super) fn literals<S: AsRef<str>>(words: impl IntoIterator<Item = S>) -> Vec<Word> {
    words.into_iter().map(Word::literal).collect()
}

impl Binding<'_> {
    /// The words in front of the command, with `sortie bind` among them where that binds. `site` is
    /// what it needs as `--site` to find the centre's policies.
    pub fn through(&self, sortie: &Path, site_flags: Vec<String>) -> Vec<Word> {
        let Request { cores_per_rank, gpus_per_rank, threads_per_core, .. } = self.request;
        let cores = match self.bind {
            _ if self.starter() == Starter::Other => return self.launcher.to_vec(),
            Bind::Slurm | Bind::None => return self.left_to_launcher(),
            Bind::Auto => format!("--cores-per-rank={cores_per_rank}"),
            Bind::Cores(_) => format!("--cores={}", self.bind),
        };
        let needs_node = *self.bind != Bind::Auto || *gpus_per_rank > 0;
        let mut words = self.launcher_with(&["--cpu-bind=none".into()], needs_node);
        words.push(Word::path(sortie));
        words.extend(literals([
            "bind",
            "--quiet",
            &cores,
            &format!("--gpus-per-rank={gpus_per_rank}"),
        ]));
        words.extend(literals(
            (*threads_per_core > 1).then(|| format!("--threads-per-core={threads_per_core}")),
        ));
        words.extend(literals(site_flags));
        words.push(Word::literal("--"));
        words
    }

    /// The command whose ranks report their placement, to be started as the job's own is.
    pub fn probe(&self, sortie: &Path) -> Option<Vec<Word>> {
        let options = ["where", "--raw"]
            .into_iter()
            .chain((self.request.gpus_per_rank == 0).then_some("--no-gpus"));
        (self.starter() != Starter::Other)
            .then(|| [vec![Word::path(sortie)], literals(options)].concat())
    }

    /// Refuses core lists that leave a rank out, and judges the others on the profile's node.
    pub fn judge_lists(&self) -> Result<Vec<Finding>> {
        let Bind::Cores(lists) = self.bind else { return Ok(Vec::new()) };
        let ranks = self.request.ranks_per_node;
        if lists.len() < ranks as usize {
            return Err(Error::new(format!(
                "`bind` gives the CPUs of {} of the {ranks} ranks on a node",
                lists.len()
            ))
            .hint(r#"give one list for each, as in ["0-7", "8-15"]"#));
        }
        let Some(node) = self.node.as_ref().filter(|_| self.request.whole_nodes) else {
            return Ok(Vec::new());
        };
        let (grant, demand) = (self.grant(node), Demand::of(self.request));
        let seat = |(rank, cpus): (u32, &CpuSet)| Seat {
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

    pub(super) fn starter(&self) -> Starter {
        self.launcher.first().map_or(Starter::Shell, Starter::of)
    }

    pub(super) fn left_to_launcher(&self) -> Vec<Word> {
        let options: &[&str] = match self.bind {
            Bind::None => &["--cpu-bind=none"],
            _ if self.request.gpus_per_rank == 0 => &["--cpu-bind=cores"],
            _ if self.can_share_gpus => {
                &["--cpu-bind=cores", "--gpu-bind=closest", "--gres-flags=allow-task-sharing"]
            }
            _ => &["--cpu-bind=cores", "--gpu-bind=closest"],
        };
        self.launcher_with(
            &options.iter().map(|option| option.to_string()).collect::<Vec<_>>(),
            false,
        )
    }

    /// The launcher, with `options` if it is srun; a toolchain's own come later and win.
    ///
    /// With `needs_node`, a job that has whole nodes gives all their cores to the step. Under
    /// `--cpus-per-task`, given or inherited, Slurm would pick the step's cores with no regard to
    /// the GPUs, and ignore `--whole`.
    pub(super) fn launcher_with(&self, options: &[String], needs_node: bool) -> Vec<Word> {
        let mut words = self.launcher.to_vec();
        if self.starter() != Starter::Srun {
            return words;
        }
        words.splice(1..1, literals(options));
        let Request { nodes, ranks, cores_per_rank, whole_nodes, .. } = *self.request;
        let cores =
            self.node.as_ref().map(|node| node.cores_of(&node.usable_cpus()).count() as u64);
        let is_full = cores.is_some_and(|cores| {
            cores * u64::from(nodes) == u64::from(ranks) * u64::from(cores_per_rank)
        });
        if needs_node && whole_nodes && !is_full {
            let is_size = |word: &&mut Word| word.to_string().starts_with("--cpus-per-task=");
            words
                .iter_mut()
                .find(is_size)
                .into_iter()
                .for_each(|word| *word = Word::literal("--whole"));
            let inherited =
                [variable::CPUS_PER_TASK, variable::TRES_PER_TASK, variable::SRUN_CPUS_PER_TASK];
            words.splice(
                0..0,
                literals(
                    ["env"].into_iter().chain(inherited.into_iter().flat_map(|name| ["-u", name])),
                ),
            );
        }
        words
    }
}
