//! Asks the builder for the software of jobs, and runs the tests of packages that it asks for.

use std::ops::{Deref, DerefMut};
use std::rc::Rc;
use std::sync::LazyLock;

use super::{PlannedPoint, RunOptions, Workspace};
use crate::build::{
    BuildContext, BuildMode, BuildOutcome, BuildTarget, Builder, Requirements, RunningIn, Software,
    SourceUse,
};
use crate::diagnostic::Result;
use crate::host::Document;
use crate::recipe::Sweep;
use crate::shape::Shape;

/// The builder of a workspace, which also runs the jobs that test packages.
pub struct ProjectBuilder<'a> {
    builder: Builder<'a>,
    pub(super) workspace: &'a Workspace<'a>,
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
    /// Gives jobs the source folders themselves, for a script that is only checked or printed.
    pub fn with_live_source(mut self) -> Self {
        self.sources.usage = SourceUse::Live;
        self
    }

    /// Builds the project and `needs`, which `written` lists, and returns their environment with
    /// `modules` loaded last.
    pub fn provide(
        &mut self,
        target: &BuildTarget,
        needs: &[String],
        modules: &[String],
        written: &Document,
    ) -> Result<Software> {
        let required = Requirements { target, needs, modules, written, with_project: true };
        Ok(self.provide_all(&[required])?.remove(0))
    }

    pub fn provide_all(&mut self, wanted: &[Requirements]) -> Result<Vec<Software>> {
        loop {
            match self.builder.build(wanted)? {
                BuildOutcome::Built(software) => return Ok(software),
                BuildOutcome::NeedsTest(test) => {
                    self.workspace.run_package_test(&test)?;
                    self.builder.note_passed(&test)?;
                }
            }
        }
    }

    /// Lets one build job serve all that is `wanted`, where `provide` would submit one for each.
    pub fn share_job(&mut self, wanted: &[Requirements]) -> Result<()> {
        if wanted.len() > 1 && self.may_submit_job() {
            self.provide_all(wanted)?;
        }
        Ok(())
    }
}

impl PlannedPoint {
    pub(super) fn requirements(&self) -> Requirements<'_> {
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
            && self.python_wish() == other.python_wish()
    }
}

impl Workspace<'_> {
    pub fn builder(&self, mode: BuildMode) -> Result<ProjectBuilder<'_>> {
        let allocation = self.allocation.as_ref().map(|held| held.id.clone());
        let mut builder =
            self.builder_in(mode, allocation.map_or(RunningIn::Shell, RunningIn::Allocation))?;
        builder.sources.data = self.listed_data();
        Ok(ProjectBuilder { builder, workspace: self })
    }

    pub fn builder_in(&self, mode: BuildMode, running_in: RunningIn) -> Result<Builder<'_>> {
        let Self { recipe, site, config, .. } = self;
        let is_users_job = matches!(running_in, RunningIn::Allocation(_));
        let environment =
            self.build_environment.as_ref().filter(|_| is_users_job).unwrap_or(self.environment);
        Builder::new(BuildContext::new(recipe, site, config, environment, mode, running_in)?)
    }

    /// A point for each set of software that the recipe's jobs use. A package's test is run by the
    /// build that needs it, and so is no reason for a build of its own.
    pub fn plan_builds(&self, shape: Shape) -> Result<Vec<PlannedPoint>> {
        let mut planned = self.plan_every_job(&Sweep::of(shape))?;
        self.advise_on_home(&planned);
        planned.dedup_by(|a, b| {
            a.has_software_of(b) && a.python_wish_ahead() == b.python_wish_ahead()
        });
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

    /// The software that `planned` need or, if any `packages` are named, those alone.
    pub fn requirements<'w>(
        &self,
        planned: &'w [PlannedPoint],
        packages: &'w [String],
    ) -> Result<Vec<Requirements<'w>>> {
        static NOWHERE: LazyLock<Document> = LazyLock::new(Document::default);
        let of_point = |point: &'w PlannedPoint| {
            let whole = Requirements { modules: &[], ..point.requirements() };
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
        planned.iter().map(of_point).collect()
    }
}

/// Lets one build job serve all of `planned`.
pub(super) fn prepare(
    builder: &mut ProjectBuilder,
    options: &RunOptions,
    planned: &[PlannedPoint],
) -> Result<()> {
    // The job that was asked for comes last, after the jobs that it depends on.
    let last = planned.last().map(|point| point.job.name.clone());
    builder.tests.own_job = last.filter(|_| options.jobs.len() <= 1 && !options.is_ad_hoc());
    let distinct = planned.chunk_by(PlannedPoint::has_software_of);
    builder.share_job(&distinct.map(|same| same[0].requirements()).collect::<Vec<_>>())
}
