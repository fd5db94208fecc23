//! A package's `test`: a job that must pass before anything uses the package.

use super::{BuildTarget, Builder, Installed, Requirements};
use crate::diagnostic::{Error, Result, console};

pub struct PackageTest<'a> {
    pub job: &'a str,
    pub package: &'a Installed,
    /// That of the job that wants the package.
    pub target: &'a BuildTarget,
}

/// Runs the job, and is an error unless it passes.
pub type Tester<'a> = Box<dyn Fn(&PackageTest) -> Result<()> + 'a>;

impl Builder<'_> {
    pub(super) fn require_test(&mut self, package: &Installed, target: &BuildTarget) -> Result<()> {
        let node = &package.node;
        // An errand has none of the recipe's jobs, and is itself a test.
        let Some(job) = node.package.test.as_deref().filter(|_| self.recipe.builtin_job.is_none())
        else {
            return Ok(());
        };
        let jobs = target.view.job_names()?;
        if !jobs.iter().any(|known| known == job) {
            return Err(Error::unknown("job", job, jobs).at(node.document.locate(&["test"])));
        }
        let passed = format!("{job} {} {}", self.site.name, package.prefix.display());
        if self.testing.as_deref() == Some(job) || self.history.passed.contains(&passed) {
            return Ok(());
        }
        if self.dry_run {
            self.history.passed.push(passed);
            if !self.only_looks {
                console::step("Would", format!("test {} with job {job}", node.name));
            }
            return Ok(());
        }
        // A build job waits for no other job, so the login node goes on from here.
        let Some(tester) = self.tester.as_ref().filter(|_| !self.venue.is_build_job()) else {
            return Err(self.stop_at(node));
        };
        console::step("Testing", format!("{} with job {job}", node.name));
        tester(&PackageTest { job, package, target })
            .map_err(|error| error.at(node.document.locate(&["test"])))?;
        self.history.update(&self.store, |history| {
            history.passed.push(passed.clone());
            true
        })
    }

    /// The packages that the job being run is the test of. It is given those in the project's place.
    pub(super) fn under_test(&self, wish: &Requirements) -> Result<Vec<String>> {
        let Some(job) = &self.testing else { return Ok(Vec::new()) };
        let mut names = Vec::new();
        for (name, table) in wish.target.view.document.tables("package")? {
            names.extend((table.value("test")?.as_ref() == Some(job)).then_some(name));
        }
        Ok(names)
    }
}
