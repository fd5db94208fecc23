//! `depends_on`: the order of jobs, and which runs of an earlier job a run waits for.

use std::path::{Path, PathBuf};

use super::{Draft, PlannedPoint, RunOptions, Workspace};
use crate::diagnostic::{Error, Result};
use crate::recipe::{Point, Sweep};
use crate::record::{Record, Run};
use crate::shape::Shape;
use crate::slurm::Allocation;

/// The most jobs in a chain. This is far above any real chain, and far below the depth at which recursion fails.
const LONGEST: usize = 200;

/// Plans jobs so that each comes after those that it depends on.
pub struct Chain<'a> {
    workspace: &'a Workspace<'a>,
    held: Option<&'a Allocation>,
    options: &'a RunOptions,
    known: &'a [String],
    named: &'a [String],
    /// The jobs whose dependencies are being followed, the outermost first.
    open: Vec<String>,
    planned: Vec<PlannedPoint>,
}

impl<'a> Chain<'a> {
    /// The points of the jobs `named`, and of all that they depend on.
    pub fn plan(
        workspace: &'a Workspace<'a>,
        held: Option<&'a Allocation>,
        options: &'a RunOptions,
        known: &'a [String],
        named: &'a [String],
    ) -> Result<Vec<PlannedPoint>> {
        let mut chain =
            Self { workspace, held, options, known, named, open: Vec::new(), planned: Vec::new() };
        named.iter().try_for_each(|name| chain.add(name))?;
        Ok(chain.planned)
    }

    fn add(&mut self, name: &String) -> Result<()> {
        if self.planned.iter().any(|point| point.job.name == *name) {
            return Ok(());
        }
        if !self.known.contains(name) {
            let error = Error::unknown("job", name, self.known);
            return Err(if self.open.is_empty() {
                error.hint("to run a command, put `--` before it")
            } else {
                error
            });
        }
        if self.open.len() == LONGEST {
            let message = format!("`depends_on` chains more than the limit of {LONGEST} jobs");
            let hint = "for one long computation, use `checkpoint` and `attempts`";
            return Err(Error::new(message).hint(hint));
        }
        if let Some(start) = self.open.iter().position(|open| open == name) {
            let cycle = self.open[start..].join(" -> ");
            let message = format!("jobs depend on each other without end: {cycle} -> {name}");
            return Err(Error::new(message).hint("remove one of these dependencies"));
        }
        let typed = if self.named.contains(name) { &self.options.arguments[..] } else { &[] };
        let points =
            self.workspace.plan_job_in(self.held, Some(name), &self.sweep_for(name), typed)?;
        self.open.push(name.clone());
        for PlannedPoint { job, .. } in &points {
            for earlier in job.depends_on.iter().filter(|name| !self.options.has_run_of(name)) {
                self.add(earlier)
                    .map_err(|error| error.at(job.document.locate(&["depends_on", earlier])))?;
            }
        }
        self.open.pop();
        match self.planned.is_empty() {
            true => self.planned = points,
            false => self.planned.extend(points),
        }
        Ok(())
    }

    fn sweep_for(&self, name: &String) -> Sweep {
        if self.named.contains(name) {
            return self.options.sweep.clone();
        }
        of_dependency(&self.options.sweep)
    }
}

/// A dependency keeps its own shape. Of the command line it gets only the account, the
/// reservation, the toolchain and `--sbatch`.
pub fn of_dependency(sweep: &Sweep) -> Sweep {
    let Shape { account, reservation, toolchain, sbatch, .. } = sweep.shape.clone();
    Sweep::of(Shape { account, reservation, toolchain, sbatch, ..Shape::default() })
}

/// The runs that a job can depend on.
#[derive(Clone, Copy, Default)]
pub struct Earlier<'a> {
    /// Those of the jobs before it in the call.
    pub drafts: &'a [Draft],
    /// Those of `--from`.
    pub passed: &'a [Run],
}

/// A run's folder and its record.
type Counterpart<'a> = (&'a Path, &'a Record);

impl<'a> Earlier<'a> {
    fn all(self) -> impl Iterator<Item = Counterpart<'a>> {
        let drafts = self.drafts.iter().map(|draft| (&*draft.dir, &draft.record));
        drafts.chain(self.passed.iter().map(|run| (&*run.dir, &run.record)))
    }

    /// The runs of the job `name` that agree with `point` on the keys that both vary.
    pub fn counterparts(self, name: &str, point: &Point) -> Result<Vec<Counterpart<'a>>> {
        let agrees = |(_, record): &Counterpart| {
            record.job == name
                && point.iter().all(|(key, own)| record.point.get(key).is_none_or(|it| it == own))
        };
        let found = Vec::from_iter(self.all().filter(agrees));
        if !found.is_empty() {
            return Ok(found);
        }
        let point = Vec::from_iter(point.iter().map(|(key, value)| format!("{key}={value}")));
        let point = point.join(" ");
        Err(match self.passed.iter().any(|run| run.record.job == name) {
            true => error!("`--from` gives no run of `{name}` at {point}")
                .hint("name a run for each point, or leave points out with `--vary`"),
            false => error!("job `{name}` has no run at {point}").hint(
                "a key that both jobs vary pairs their runs, so give it the same values in both",
            ),
        })
    }

    /// The folders of the runs that must pass before `counterparts` can: they and their siblings.
    pub fn to_wait_for(self, counterparts: &[Counterpart]) -> Vec<PathBuf> {
        let is_open =
            |it: &&Counterpart| it.1.compares_with_siblings() && it.1.outcome.state.is_active();
        let Some((_, first)) = counterparts.first().filter(is_open) else {
            return counterparts.iter().map(|(dir, _)| dir.to_path_buf()).collect();
        };
        let siblings = self.all().filter(|(_, record)| record.sweep == first.sweep);
        siblings.map(|(dir, _)| dir.to_owned()).collect()
    }
}
