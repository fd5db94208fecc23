//! Runs inside a Slurm job that the user already holds, as after `salloc` or under `srun --pty bash`.

use std::rc::Rc;

use indexmap::IndexSet;

use super::{PlannedPoint, RunOptions, Workspace, fit};
use crate::diagnostic::text::quoted_list;
use crate::diagnostic::{Error, Result, console};
use crate::host::Environment;
use crate::job::AllocationShare;
use crate::rank::RankIdentity;
use crate::site::Site;
use crate::slurm::{Allocation, variable};

/// What a point makes of the user's allocation.
#[derive(Debug, Clone)]
pub enum AllocationUse {
    /// There is none.
    None,
    Inside(Rc<AllocationShare>),
    /// The point gets a job of its own, for this reason.
    Declined(String),
}

impl AllocationUse {
    pub(super) fn declined(job: Option<&str>, why: &Error) -> Self {
        let job = job.map(|name| format!(" for `{name}`")).unwrap_or_default();
        Self::Declined(format!("{job}: {}", why.message()))
    }

    pub fn share(&self) -> Option<&Rc<AllocationShare>> {
        if let Self::Inside(share) = self { Some(share) } else { None }
    }
}

/// The allocation on `site` that this process is inside.
pub fn around(site: &Site, environment: &Environment) -> Result<Option<Allocation>> {
    let name = variable::JOB_ID;
    let Some(id) = environment.get(name).filter(|_| site.has_slurm() && site.is_here()) else {
        return Ok(None);
    };
    let held = Allocation::of(id, environment).map_err(|error| {
        error
            .within(format!("cannot tell whether you still hold allocation {id}"))
            .hint(format!("try again; with {name} unset, the run gets a job of its own"))
    })?;
    if held.is_none() {
        console::note(format!("{name} names job {id}, which is not running, so it is ignored"));
    }
    Ok(held)
}

impl Workspace<'_> {
    /// As `plan`, for runs that are to be made. It says what becomes of the user's allocation.
    pub(super) fn plan_runs(&self, options: &RunOptions) -> Result<Vec<PlannedPoint>> {
        // A guess could bill a job to someone who holds its nodes already.
        self.allocation_error.clone().map_or(Ok(()), Err)?;
        self.require_one_caller()?;
        let planned = self.plan(options)?;
        options.announce_from(&planned)?;
        self.announce_allocation(&planned);
        Ok(planned)
    }

    /// Refuses the call in all tasks of a launch but the first, since each would make the same runs.
    pub fn require_one_caller(&self) -> Result<()> {
        match self.allocation.as_ref().map_or(0, |_| RankIdentity::rank_in(self.environment)) {
            0 => Ok(()),
            task => Err(error!("sortie was started as task {task} of a launch, and only task 0 makes runs")
                .hint("call sortie once, with no launcher in front: it starts the ranks itself, as many as `--ranks` says")
                .hint("for a run with each of several values, use `--vary`")),
        }
    }

    /// Says whether `planned` use the allocation, and what they give up for it.
    pub fn announce_allocation(&self, planned: &[PlannedPoint]) {
        let Some((held, first)) = self.allocation.as_ref().zip(planned.first()) else { return };
        let id = &held.id;
        if let AllocationUse::Declined(why) = &first.allocation {
            return console::note_once(format!(
                "this takes a new job, since allocation {id} will not do{why}"
            ));
        }
        let left = held.time_left.map(|time| format!(", with {time} left")).unwrap_or_default();
        console::note_once(format!("using allocation {id}, which you already hold{left}"));
        if self.own_flags.is_some() {
            return;
        }
        let shapes = IndexSet::<_>::from_iter(planned.iter().map(|point| &point.job.shape));
        let unmet = shapes.into_iter().flat_map(|shape| fit::unmet(held, &self.site, shape));
        // Another note names the GPUs that a job gets in place of its own.
        let keys = IndexSet::<_>::from_iter(unmet.map(|(key, _)| key).filter(|key| *key != "gpu"));
        if let Some(first) = keys.first() {
            console::note_once(format!(
                "the allocation overrules the recipe's {}; given as a flag, such as `--{first}`, that takes a new job",
                quoted_list(&keys)
            ));
        }
    }
}
