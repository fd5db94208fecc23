//! `depends_on`: the order of jobs, and which runs of an earlier job a run waits for.

use std::path::PathBuf;

use super::{Draft, PlannedPoint, RunOptions, Workspace};
use crate::diagnostic::{Error, Result};
use crate::recipe::{Point, Sweep};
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
            for earlier in job.depends_on.iter() {
                self.add(earlier)
                    .map_err(|error| error.at(job.document.locate(&["depends_on", earlier])))?;
            }
        }
        self.open.pop();
        self.planned.extend(points);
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

/// The runs of the job `name` among `drafts` that agree with `point` on the keys that both vary.
pub fn counterparts<'d>(drafts: &'d [Draft], name: &str, point: &Point) -> Result<Vec<&'d Draft>> {
    let agrees = |draft: &&Draft| {
        point.iter().all(|(key, own)| draft.record.point.get(key).is_none_or(|it| it == own))
    };
    let found = Vec::from_iter(drafts.iter().filter(|it| it.record.job == name).filter(agrees));
    if found.is_empty() {
        let point = Vec::from_iter(point.iter().map(|(key, value)| format!("{key}={value}")));
        let hint = "a key that both jobs vary pairs their runs, so give it the same values in both";
        return Err(error!("job `{name}` has no run at {}", point.join(" ")).hint(hint));
    }
    Ok(found)
}

/// The folders of the runs that must pass before those of `counterparts` can: they and their siblings.
pub fn to_wait_for(drafts: &[Draft], counterparts: &[&Draft]) -> Vec<PathBuf> {
    let Some(first) = counterparts.first().filter(|it| it.record.compares_with_siblings()) else {
        return counterparts.iter().map(|draft| draft.dir.clone()).collect();
    };
    let siblings = drafts.iter().filter(|draft| draft.record.sweep == first.record.sweep);
    siblings.map(|draft| draft.dir.clone()).collect()
}
