//! Completes the command of a launcher such as torchrun with its counts and its rendezvous.

use std::path::Path;

use super::start::Start;
use crate::host::{Environment, Word};
use crate::job::{Rendezvous, names};
use crate::python::Workers;
use crate::recipe::Bind;
use crate::run::subject::Subject;

impl Subject<'_> {
    /// Adds to each of `commands` what its launcher lacks, and returns what the script must prepare.
    pub(in crate::run) fn meet<'c>(
        &self,
        commands: impl Iterator<Item = &'c mut Vec<Word>>,
        (base, environment): (&Path, &Environment),
        is_supervised: bool,
    ) -> Option<Rendezvous> {
        let (planned, request) = (self.planned, &self.planned.target.request);
        planned.framework.filter(|it| it.picks_gpu())?;
        let call = planned.python.as_ref().and_then(|program| program.launcher.as_ref());
        let Some(call) = call.filter(|_| request.workers > 0) else {
            return Some(Rendezvous::default());
        };
        let workers = Workers { nodes: request.nodes, each: request.workers };
        let (job, hosts) = (&planned.job, self.dir.join(names::HOSTS));
        let may_bind = is_supervised
            && job.image().is_none()
            && matches!(job.bind, Bind::Auto | Bind::Cores(_));
        let mut rendezvous =
            Rendezvous { binds_workers: may_bind && call.launcher.binds, hosts: None };
        for command in commands {
            match Start::among(&Vec::from_iter(command.iter().map(Word::to_string))) {
                Some(Start { at, launcher: Some(own), .. }) => {
                    let mut options =
                        own.options(workers, &hosts, own.configuration(base, environment));
                    if options.iter().any(|it| it.to_string().ends_with(names::HOSTS)) {
                        rendezvous.hosts = Some((workers.nodes, workers.each));
                    }
                    if let Some(switch) = own.switch_for_program().filter(|_| may_bind) {
                        options.push(Word::literal(switch));
                        command
                            .insert(at + own.script_at, Word::path(&self.dir.join(names::WORKER)));
                        rendezvous.binds_workers = true;
                    }
                    command.splice(at + own.length..at + own.length, options);
                }
                _ => {
                    let variables = call.variables(workers);
                    let env = variables.first().map(|_| Word::literal("env"));
                    command.splice(..0, env.into_iter().chain(variables));
                }
            }
            // The signal is for the launcher's processes, which would not outlive the launcher.
            let signal = job.signal.map(|stop| stop.signal.to_string());
            if let Some(signal) = signal.filter(|name| name.starts_with("USR")) {
                let script = format!("trap '' {signal}; exec \"$@\"");
                command.splice(..0, ["bash", "-c", &script, "launcher"].map(Word::literal));
            }
        }
        Some(rendezvous)
    }
}
