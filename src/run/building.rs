//! What the builder is asked for, and what it is given to work with.

use std::rc::Rc;
use std::sync::LazyLock;

use super::{PlannedPoint, RunOptions, Workspace};
use crate::build::{Builder, Requirements};
use crate::diagnostic::Result;
use crate::host::Document;
use crate::recipe::Sweep;
use crate::shape::Shape;

impl PlannedPoint {
    fn wish(&self) -> Requirements<'_> {
        let Self { job, target, .. } = self;
        Requirements {
            target,
            needs: &job.needs,
            modules: &job.modules,
            written: &job.document,
            with_project: true,
        }
    }

    pub(super) fn has_software_of(&self, other: &Self) -> bool {
        Rc::ptr_eq(&self.target, &other.target)
            && (&self.job.needs, &self.job.modules) == (&other.job.needs, &other.job.modules)
    }
}

impl Workspace<'_> {
    pub fn builder(&self, dry_run: bool) -> Result<Builder<'_>> {
        let mut builder =
            Builder::new(&self.recipe, &self.site, &self.config, self.environment, dry_run)?;
        builder.venue.allocation = self.allocation.as_ref().map(|held| held.id.clone());
        builder.data = self.listed_data();
        builder.tester = Some(Box::new(|trial| self.run_trial(trial)));
        Ok(builder)
    }

    /// A point for each set of software that the recipe's jobs use. A package's test is run by the
    /// build that needs it, and so is no reason for a build of its own.
    pub fn plan_builds(&self, shape: Shape) -> Result<Vec<PlannedPoint>> {
        let mut planned = self.plan_every_job(&Sweep::of(shape))?;
        planned.dedup_by(|a, b| a.has_software_of(b));
        let is_test = |point: &PlannedPoint| {
            let packages = point.target.view.document.tables("package").unwrap_or_default();
            packages.iter().any(|(_, table)| {
                table.value("test").is_ok_and(|test| test == Some(point.job.name.clone()))
            })
        };
        if !planned.iter().all(is_test) {
            planned.retain(|point| !is_test(point));
        }
        Ok(planned)
    }

    /// What `planned` want or, with `packages`, those alone.
    pub fn wishes<'w>(
        &self,
        planned: &'w [PlannedPoint],
        packages: &'w [String],
    ) -> Result<Vec<Requirements<'w>>> {
        static NOWHERE: LazyLock<Document> = LazyLock::new(Document::default);
        let wish = |point: &'w PlannedPoint| {
            let whole = Requirements { modules: &[], ..point.wish() };
            Ok(match packages {
                [] => whole,
                [name] if *name == self.recipe.name && !point.target.view.packages()?.has(name) => {
                    whole
                }
                _ => Requirements {
                    needs: packages,
                    written: &NOWHERE,
                    with_project: false,
                    ..whole
                },
            })
        };
        planned.iter().map(wish).collect()
    }
}

/// Lets one build job serve all of `planned`.
pub(super) fn prepare(
    builder: &mut Builder,
    order: &RunOptions,
    planned: &[PlannedPoint],
) -> Result<()> {
    // The jobs that it depends on come first.
    let last = planned.last().map(|point| point.job.name.clone());
    builder.testing = last.filter(|_| order.jobs.len() <= 1 && !order.is_ad_hoc());
    let distinct = planned.chunk_by(PlannedPoint::has_software_of);
    builder.prepare(&distinct.map(|same| same[0].wish()).collect::<Vec<_>>())
}
