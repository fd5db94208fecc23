//! What the builder is asked for, and what it is given to work with.

use std::ops::{Deref, DerefMut};
use std::rc::Rc;
use std::sync::LazyLock;

use super::{PlannedPoint, RunOptions, Workspace};
use crate::build::{BuildMode, Builder, Requirements};
use crate::diagnostic::Result;
use crate::host::Document;
use crate::recipe::Sweep;
use crate::shape::Shape;

/// The builder of a workspace, which also runs the jobs that test packages.
pub struct ProjectBuilder<'a> {
    builder: Builder<'a>,
}

impl<'a> Deref for ProjectBuilder<'a> {
    type Target = Builder<'a>;

    fn deref(&self) -> &Self::Target {
        &self.builder
    }
}

impl DerefMut for ProjectBuilder<'_> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.builder
    }
}

impl ProjectBuilder<'_> {
    /// Asks git about each source folder as it is frozen, for the records of runs.
    pub fn with_git_state(mut self) -> Self {
        self.builder.records_git = true;
        self
    }

    /// Gives jobs the source folders themselves, for a script that is only checked or printed.
    pub fn with_live_source(mut self) -> Self {
        self.builder.gives_live_source = true;
        self
    }
}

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
    pub fn builder(&self, mode: BuildMode) -> Result<ProjectBuilder<'_>> {
        let mut builder =
            Builder::new(&self.recipe, &self.site, &self.config, self.environment, mode)?;
        builder.venue.allocation = self.allocation.as_ref().map(|held| held.id.clone());
        builder.data = self.listed_data();
        builder.tester = Some(Box::new(|trial| self.run_trial(trial)));
        Ok(ProjectBuilder { builder })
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
    builder: &mut ProjectBuilder,
    order: &RunOptions,
    planned: &[PlannedPoint],
) -> Result<()> {
    // The jobs that it depends on come first.
    let last = planned.last().map(|point| point.job.name.clone());
    builder.testing = last.filter(|_| order.jobs.len() <= 1 && !order.is_ad_hoc());
    let distinct = planned.chunk_by(PlannedPoint::has_software_of);
    builder.prepare(&distinct.map(|same| same[0].wish()).collect::<Vec<_>>())
}
