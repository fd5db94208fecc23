//! Completes the command of a launcher such as torchrun with its counts and its rendezvous.

use super::python_program::Start;
use super::subject::Subject;
use crate::host::{Environment, Word};
use crate::job::{Rendezvous, names};
use crate::python::Workers;
use crate::recipe::Bind;

impl Subject<'_> {
    /// Adds to each of `commands` what its launcher lacks, and returns what the script must prepare.
    pub(super) fn meet<'c>(
        &self,
        commands: impl Iterator<Item = &'c mut Vec<Word>>,
        environment: &Environment,
    ) -> Option<Rendezvous> {
        let (planned, request) = (self.planned, &self.planned.target.request);
        planned.framework.filter(|it| it.picks_gpu())?;
        let call = planned.python.as_ref().and_then(|program| program.launcher.as_ref());
        let Some(call) = call.filter(|_| request.workers > 0) else {
            return Some(Rendezvous::default());
        };
        let workers = Workers { nodes: request.nodes, each: request.workers };
        let (hosts, mut reads_hosts) = (self.dir.join(names::HOSTS), false);
        for command in commands {
            match Start::among(&Vec::from_iter(command.iter().map(Word::to_string))) {
                Some(Start { at, launcher: Some(own), .. }) => {
                    let options = own.options(workers, &hosts, environment);
                    reads_hosts |= options.iter().any(|it| it.to_string().ends_with(names::HOSTS));
                    command.splice(at + own.length..at + own.length, options);
                }
                _ => {
                    let variables = call.variables(workers);
                    let env = variables.first().map(|_| Word::literal("env"));
                    command.splice(..0, env.into_iter().chain(variables));
                }
            }
        }
        let job = &planned.job;
        let is_bound = matches!(job.bind, Bind::Auto | Bind::Cores(_));
        Some(Rendezvous {
            binds_workers: call.launcher.binds && is_bound && job.image().is_none(),
            hosts: reads_hosts.then_some((workers.nodes, workers.each)),
        })
    }
}
