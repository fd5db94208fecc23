//! One run of those that go side by side, on its first node: its time limit, and its own `srun`.

use std::ffi::OsString;
use std::path::Path;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::supervisor::ending_of;
use crate::diagnostic::{Error, OkOrLog, Result};
use crate::host::shell::{quote, quote_path};
use crate::host::{Command, Environment, files, own_program};
use crate::job::names;
use crate::rank::{NodeSeat, take_seat};
use crate::record::{Ending, Run};
use crate::slurm::SRUN;
use crate::slurm::seats::{SharedStep, as_own_job};
use crate::slurm::variable::NODE_NAME;

/// The program in a run's folder of commands that starts another in the run's seat.
const TASK: &str = "sortie-task";
/// This variable holds the seat of a run on several nodes.
const SEAT: &str = "SORTIE_SEAT";
/// Open MPI puts its own folder first on the path, and may then start its daemons with the real `srun`.
/// For versions 4 and 5, these are the variables for the options of that step and for its program, and the
/// daemon's name.
const OPEN_MPI: [(&str, &str, &str); 2] = [
    ("OMPI_MCA_plm_slurm_args", "OMPI_MCA_orte_launch_agent", "orted"),
    ("PRTE_MCA_plm_slurm_args", "PRTE_MCA_prte_launch_agent", "prted"),
];

/// A run's part of each of its nodes. It is handed from process to process as one word.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Seat {
    pub(super) nodes: Vec<NodeSeat>,
    /// This is `None` on a machine without Slurm.
    pub(super) step: Option<SharedStep>,
    pub(super) cpus_per_task: u32,
    pub(super) is_one_process: bool,
    /// The MPI plugin that the user's environment names.
    pub(super) plugin: Option<String>,
}

impl std::str::FromStr for Seat {
    type Err = Error;

    fn from_str(word: &str) -> Result<Self> {
        Ok(serde_json::from_str(word).map_err(std::io::Error::other)?)
    }
}

impl Seat {
    pub(super) fn as_word(&self) -> String {
        serde_json::to_string(self).unwrap_or_default()
    }

    /// Each of its nodes but the first, with a variable that only the tasks on that node get.
    fn marks(&self) -> impl Iterator<Item = (&str, String)> {
        let hosts = self.step.iter().flat_map(|step| &step.hosts).enumerate().skip(1);
        hosts.map(|(at, host)| (host.as_str(), format!("{SEAT}_NODE_{at}")))
    }

    fn take(&self, inherited: &Environment) -> Result<Environment> {
        let cpus_per_task = self.step.as_ref().map(|_| self.cpus_per_task);
        let mut environment = take_seat(&self.nodes, cpus_per_task, inherited)?;
        let own = self.marks().find(|(host, _)| inherited.get(NODE_NAME) == Some(host));
        own.inspect(|(_, mark)| environment.set(mark, "1"));
        Ok(environment)
    }

    /// Hydra gives every rank the variables of the first node, with that node's name and GPUs. For a rank
    /// on another node, this returns the environment with its own.
    pub fn retaken_by_rank(inherited: &Environment) -> Option<Environment> {
        let word = inherited.get(names::HYDRA_LOCAL_RANK).and(inherited.get(SEAT))?;
        let seat: Self = word.parse().ok_or_log()?;
        let (host, _) = seat.marks().find(|(_, mark)| inherited.get(mark).is_some())?;
        let mut environment = inherited.clone();
        environment.set(NODE_NAME, host);
        seat.take(&environment).ok_or_log()
    }

    /// Runs the run in `dir` in this seat, and says how it ended.
    pub fn supervise(&self, dir: &Path, environment: &Environment) -> Ending {
        // The end of this task would end the script before it has noted the signal. A handler, unlike an
        // ignored signal, is not inherited.
        for signal in [libc::SIGTERM, libc::SIGUSR1, libc::SIGUSR2] {
            signal_hook::flag::register(signal, Arc::default()).ok_or_log();
        }
        let ending = ending_of(dir, self.prepare(dir, environment));
        if self.step.is_some() {
            files::remove(&dir.join(names::COMMANDS)).ok_or_log();
        }
        ending
    }

    fn prepare(&self, dir: &Path, inherited: &Environment) -> Result<Environment> {
        let Some(step) = &self.step else { return self.take(inherited) };
        let request = Run::open(dir)?.record.request;
        let mut environment =
            self.take(&as_own_job(&request, &step.hosts, self.plugin.as_deref(), inherited))?;
        let real = inherited.which(SRUN).ok_or_else(|| error!("this node has no `{SRUN}`"))?;
        let commands = dir.join(names::COMMANDS);
        fs_err::create_dir_all(&commands)?;
        let (program, seat) = (own_program()?, self.as_word());
        let write = |name: &str, call: String| {
            let script = format!(
                "#!/bin/bash
# Keeps this run on its own nodes, cores and GPUs.
\
                 exec {} supervise {call} -- \"$@\"
",
                quote_path(&program)
            );
            files::write_script(&commands.join(name), &script)
        };
        write(SRUN, format!("step {} {}", quote(&seat), quote_path(&real)))?;
        if step.hosts.len() > 1 {
            write(TASK, format!("task {}", quote(&seat)))?;
            environment.set(SEAT, &seat);
            for (options, agent, daemon) in OPEN_MPI {
                let own = inherited.get(options).map(str::to_owned);
                environment
                    .set(options, [step.options(false), Vec::from_iter(own)].concat().join(" "));
                environment
                    .set(agent, format!("{TASK} {}", inherited.get(agent).unwrap_or(daemon)));
            }
        }
        let path = inherited.get("PATH").unwrap_or_default();
        environment.set("PATH", format!("{}:{path}", commands.display()));
        // Otherwise the real one would be found, and all runs would take the first GPU.
        if environment.which(SRUN) != Some(commands.join(SRUN)) {
            return Err(error!("no program can be started from {}", commands.display())
                .hint("runs that go side by side need a folder without `:` in its path, on a disk that allows programs"));
        }
        Ok(environment)
    }

    /// Becomes `srun`, with `words` changed so that its tasks stay in this seat.
    pub fn start_step(&self, srun: &Path, words: &[OsString], environment: &Environment) -> Error {
        let program = match own_program() {
            Ok(program) => program.into_os_string(),
            Err(error) => return error.into(),
        };
        let wrapper =
            [program, "supervise".into(), "task".into(), self.as_word().into(), "--".into()];
        let step = self.step.clone().unwrap_or_default();
        step.in_place_of((srun, words), &wrapper, self.is_one_process, environment).exec()
    }

    /// Becomes `command`, in this seat.
    pub fn start_task(&self, command: &[OsString], environment: &Environment) -> Error {
        match self.take(environment) {
            Ok(environment) => Command::new(&command[0], &environment).args(&command[1..]).exec(),
            Err(error) => error,
        }
    }
}
