//! Tells a run's processes from all others on the node, among them the user's other jobs.

use std::collections::{HashMap, HashSet};

use super::Assignment;
use crate::host::Environment;
use crate::host::procfs::{self, Stat};
use crate::job::names;
use crate::slurm::sampling::{STEP_DAEMON, step_of_daemon};
use crate::slurm::variable;

/// No tree of processes is deeper, short of a runaway recursion.
const DEEPEST: usize = 256;

#[derive(Debug, Clone, Copy, PartialEq)]
enum Kind {
    Member,
    /// Neither it nor any process that it starts is the run's.
    Excluded,
    /// It may yet start one of the run's processes, or become one.
    Other,
}

struct Verdict {
    kind: Kind,
    folder: u64,
    is_step_daemon: bool,
    /// The search in which it was first seen, and the one in which it is examined again.
    first: u64,
    again: u64,
}

/// Remembers what each process is, so that a search reads only the new ones.
pub struct Members {
    job: Option<String>,
    /// The value that `names::MONITOR` must have.
    marker: Option<String>,
    node_name: Option<String>,
    cgroup: Option<String>,
    script: Option<i32>,
    sampler: i32,
    verdicts: HashMap<i32, Verdict>,
    searches: u64,
}

impl Members {
    pub fn new(assignment: &Assignment, cgroup: Option<String>, environment: &Environment) -> Self {
        let (script, collector) = assignment.script_and_collector.unzip();
        Self {
            job: assignment.job.clone(),
            marker: environment
                .get(names::MONITOR)
                .filter(|_| assignment.is_part_of_job)
                .map(str::to_owned),
            node_name: environment.get(variable::NODE_NAME).map(str::to_owned),
            cgroup,
            script,
            sampler: collector.unwrap_or(std::process::id() as i32),
            verdicts: HashMap::new(),
            searches: 0,
        }
    }

    /// The run's processes at this moment.
    pub fn search(&mut self) -> Vec<i32> {
        self.searches += 1;
        let listed: HashMap<i32, u64> = procfs::processes().collect();
        self.verdicts.retain(|pid, known| listed.get(pid) == Some(&known.folder));
        let mut examined = HashSet::new();
        let mut is_member =
            |pid: &i32| self.kind_of(*pid, &listed, &mut examined, 0) == Kind::Member;
        listed.keys().copied().filter(|pid| is_member(pid)).collect()
    }

    pub fn is_step_daemon(&self, pid: i32) -> bool {
        self.verdicts.get(&pid).is_some_and(|known| known.is_step_daemon)
    }

    fn kind_of(
        &mut self,
        pid: i32,
        listed: &HashMap<i32, u64>,
        examined: &mut HashSet<i32>,
        depth: usize,
    ) -> Kind {
        let known = self.verdicts.get(&pid);
        if let Some(known) = known.filter(|it| it.again > self.searches || examined.contains(&pid))
        {
            return known.kind;
        }
        let first = known.map_or(self.searches, |known| known.first);
        let found =
            listed.get(&pid).filter(|_| depth < DEEPEST).and_then(|it| Some((*it, Stat::of(pid)?)));
        let Some((folder, stat)) = found else { return Kind::Other };
        examined.insert(pid);
        let kind = match pid {
            _ if pid == self.sampler || stat.is_kernel_thread() => Kind::Excluded,
            _ if Some(pid) == self.script => Kind::Member,
            _ => match self.kind_of(stat.parent, listed, examined, depth + 1) {
                Kind::Other => self.by_itself(pid, &stat),
                inherited => inherited,
            },
        };
        // A task is a copy of Slurm's daemon until its program starts. Any other process is looked at ever
        // more rarely, since it can only become the run's by starting another program.
        let is_step_daemon = stat.name == STEP_DAEMON;
        let again = match kind {
            Kind::Other if is_step_daemon => self.searches + 1,
            Kind::Other => self.searches + 1 + 3 * (self.searches - first),
            Kind::Member | Kind::Excluded => u64::MAX,
        };
        self.verdicts.insert(pid, Verdict { kind, folder, is_step_daemon, first, again });
        kind
    }

    /// Judges a process whose parent is not the run's.
    fn by_itself(&self, pid: i32, stat: &Stat) -> Kind {
        if self.job.is_none() && Some(stat.session) == self.script {
            return Kind::Member;
        }
        let title = self
            .is_step_daemon(stat.parent)
            .then(|| procfs::read(stat.parent, "cmdline"))
            .flatten();
        let step = title.as_deref().and_then(step_of_daemon);
        // The step `extern` keeps a process of Slurm's own asleep, which only root can examine.
        if stat.name == STEP_DAEMON || step.is_some_and(|(_, step)| step == "extern") {
            return Kind::Other;
        }
        // A task may have cleared its variables, or hide them as a container's setuid starter does.
        let variables = procfs::environment(pid);
        let is_task =
            self.marker.is_none() && step.is_some_and(|(job, _)| Some(job) == self.job.as_deref());
        let value = |name| variables.as_ref()?.get(name);
        let agrees =
            |name, wanted: &Option<String>| wanted.is_none() || value(name) == wanted.as_deref();
        let is_named = (self.job.is_some() || self.marker.is_some())
            && agrees(variable::JOB_ID, &self.job)
            && agrees(names::MONITOR, &self.marker);
        // A login through ssh has none of the job's variables, but Slurm may adopt it.
        let is_adopted = || {
            let path = self.cgroup.as_deref().filter(|_| variables.is_some());
            path.is_some_and(|path| {
                procfs::read(pid, "cgroup").is_some_and(|own| own.contains(path))
            })
        };
        // Only a task's name of its node is right. `mpiexec` hands the first node's to all ranks.
        let is_of_other_node = self.is_step_daemon(stat.parent)
            && value(variable::NODE_NAME).is_some()
            && !agrees(variable::NODE_NAME, &self.node_name);
        match is_task || is_named || is_adopted() {
            true if !is_of_other_node && procfs::is_on_this_host(pid) => Kind::Member,
            true => Kind::Excluded,
            false => Kind::Other,
        }
    }
}
