//! The words in front of a command that start its ranks.

use super::MpiInUse;
use super::mpi::file_name;
use crate::diagnostic::{Error, Result};
use crate::host::Word;
use crate::shape::Request;
use crate::site::MpiKind;
use crate::slurm::SRUN;

/// The facts that decide the launcher.
pub struct Launch<'a> {
    pub request: &'a Request,
    pub under_slurm: bool,
    /// The toolchain's `launcher`.
    pub configured: Option<&'a [String]>,
    pub mpi: Option<&'a MpiInUse>,
    /// The program is known to use MPI, rather than only having one around.
    pub needs_mpi: bool,
    /// The program's MPICH was built for PMIx, and not for its own PMI.
    pub links_pmix: bool,
    /// What `srun --mpi=list` offers, where it can be asked.
    pub plugins: Option<&'a [String]>,
    pub as_root: bool,
}

impl Launch<'_> {
    /// Empty for one rank outside Slurm.
    pub fn words(&self) -> Result<Vec<Word>> {
        let is_parallel = self.needs_mpi || self.request.ranks > 1;
        let configured = self.configured.and_then(<[String]>::split_first);
        let (mut words, options) =
            match configured.map(|(program, options)| (program, file_name(program), options)) {
                _ if !self.under_slurm && self.request.ranks == 1 => return Ok(Vec::new()),
                Some((program, SRUN, options)) if self.under_slurm => {
                    (self.srun(program, options), options)
                }
                Some((program, name, options)) if is_parallel && name != SRUN => {
                    let is_usual = name.starts_with("mpirun") || name.starts_with("mpiexec");
                    let words = match self.mpi.filter(|_| is_usual) {
                        // The MPI's own launcher may have an ending or a folder that the name lacks.
                        Some(mpi)
                            if matches!(program.as_str(), "mpirun" | "mpiexec")
                                && mpi.launcher.contains(['.', '/']) =>
                        {
                            self.mpiexec(&mpi.launcher, mpi.kind)
                        }
                        Some(mpi) => self.mpiexec(program, mpi.kind),
                        None => vec![program.clone(), "-n".into(), self.request.ranks.to_string()],
                    };
                    (words, options)
                }
                _ => (self.by_default()?, &[][..]),
            };
        let program = Word::parse(&words.remove(0));
        let derived = words.into_iter().map(Word::literal);
        Ok([program]
            .into_iter()
            .chain(derived)
            .chain(options.iter().map(|option| Word::parse(option)))
            .collect())
    }

    fn by_default(&self) -> Result<Vec<String>> {
        match (self.under_slurm, self.mpi) {
            (true, Some(mpi))
                if self.needs_mpi
                    && mpi.kind != MpiKind::CrayMpich
                    && self.plugin(mpi).is_none() =>
            {
                Ok(self.mpiexec(&mpi.launcher, mpi.kind))
            }
            (true, _) => Ok(self.srun(SRUN, &[])),
            (false, Some(mpi)) => Ok(self.mpiexec(&mpi.launcher, mpi.kind)),
            (false, None) => Err(Error::new(format!(
                "{} ranks need a launcher, and no MPI is installed here",
                self.request.ranks
            ))
            .hint("install Open MPI or MPICH, or run one rank with `--ranks 1`")),
        }
    }

    /// Under the wrong plugin, MPICH starts each rank as a world of its own, and succeeds.
    fn plugin(&self, mpi: &MpiInUse) -> Option<String> {
        let suited = match mpi.kind {
            _ if mpi.pmi.is_some() => return mpi.pmi.clone(),
            MpiKind::OpenMpi => "pmix",
            MpiKind::Mpich if self.links_pmix => "pmix",
            MpiKind::Mpich => "pmi2",
            MpiKind::CrayMpich | MpiKind::IntelMpi | MpiKind::None => return None,
        };
        self.plugins
            .is_none_or(|plugins| plugins.iter().any(|plugin| plugin == suited))
            .then(|| suited.to_owned())
    }

    fn srun(&self, program: &str, configured: &[String]) -> Vec<String> {
        let mut words = vec![program.to_owned()];
        words.extend(self.request.step_options.iter().cloned());
        if !configured.iter().any(|option| option.starts_with("--mpi")) {
            words.extend(
                self.mpi.and_then(|mpi| self.plugin(mpi)).map(|plugin| format!("--mpi={plugin}")),
            );
        }
        // Otherwise the other ranks of a crashed program wait, and are billed, until the time limit.
        words.push("--kill-on-bad-exit=1".into());
        words
    }

    fn mpiexec(&self, program: &str, kind: MpiKind) -> Vec<String> {
        let Request { ranks, ranks_per_node, nodes, .. } = self.request;
        let mut words = vec![program.to_owned(), "-n".into(), ranks.to_string()];
        if kind == MpiKind::OpenMpi {
            // Its own binding ignores what Slurm granted, and gives a threaded rank one core.
            words.extend(["--bind-to".into(), "none".into()]);
            match self.under_slurm {
                true if ranks_per_node * nodes == *ranks => {
                    words.extend(["--map-by".into(), format!("ppr:{ranks_per_node}:node")])
                }
                true => words.extend(["--map-by".into(), "node".into()]),
                false => words.push("--oversubscribe".into()),
            }
            words.extend(self.as_root.then(|| "--allow-run-as-root".into()));
        } else if self.under_slurm {
            words.extend(["-ppn".into(), ranks_per_node.to_string()]);
        }
        words
    }
}
