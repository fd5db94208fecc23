//! A package's `test`: a job that must pass before anything uses the package.

use std::collections::HashSet;
use std::path::Path;

use super::{BuildContext, BuildMode, BuildTarget, Installed};
use crate::diagnostic::{Error, Result, console};
use crate::host::{Digest, glob, look};
use crate::recipe::RecipeView;

/// A test that the builder's caller must run before the build can go on.
pub struct PackageTest {
    pub job: String,
    pub package: Installed,
    /// The target of the job that needs the package.
    pub target: BuildTarget,
    /// The job's `test_definition`, which a run must have to count as this test.
    pub definition: String,
    /// What the history lists once the test has passed.
    pub(super) key: String,
}

/// Decides which tests are due.
#[derive(Default)]
pub struct PackageTests {
    /// The one job that the software is for. It need not wait for a test that is the job itself.
    pub own_job: Option<String>,
    /// The keys of the tests that a dry run has named.
    announced: HashSet<String>,
}

impl PackageTests {
    /// The test that `package` has yet to pass. A dry run only names it, and returns `None`.
    pub(super) fn due(
        &mut self,
        context: &BuildContext,
        package: &Installed,
        target: &BuildTarget,
    ) -> Result<Option<PackageTest>> {
        let node = &package.node;
        // A built-in job replaces the recipe's jobs, and is itself a test.
        let (Some(job), None) = (node.package.test.clone(), &context.recipe.builtin_job) else {
            return Ok(None);
        };
        let jobs = target.view.job_names()?;
        if !jobs.contains(&job) {
            return Err(Error::unknown("job", &job, jobs).at(node.document.locate(&["test"])));
        }
        let definition = test_definition(&target.view, &context.recipe.root, &job)?;
        let key = format!("{job} {} {} {definition}", context.site.name, package.prefix.display());
        if self.own_job.as_ref() == Some(&job) || context.history().passed.contains(&key) {
            return Ok(None);
        }
        if !context.is_dry_run() {
            let (package, target) = (package.clone(), target.clone());
            return Ok(Some(PackageTest { job, package, target, definition, key }));
        }
        if context.mode != BuildMode::Inspect && self.announced.insert(key) {
            console::step("Would", format!("test {} with job {job}", node.name));
        }
        Ok(None)
    }

    /// The names of the packages whose test is `own_job`.
    pub(super) fn packages_under_test(&self, target: &BuildTarget) -> Result<Vec<String>> {
        let Some(job) = &self.own_job else { return Ok(Vec::new()) };
        let mut names = Vec::new();
        for (name, table) in target.view.document.tables("package")? {
            names.extend((table.value("test")?.as_ref() == Some(job)).then_some(name));
        }
        Ok(names)
    }
}

/// A digest of what the recipe says of `job`, and of the files in `root` that it names.
pub fn test_definition(view: &RecipeView, root: &Path, job: &str) -> Result<String> {
    let mut digest = Digest::default();
    for table in [view.document.table("defaults")?, view.document.table("job")?.table(job)?] {
        digest.add(table.decode::<toml::Table>()?.to_string());
        let is_file = |key: &str| ["inputs", "templates", "data", "stdin"].contains(&key);
        let named = table.strings().into_iter().filter(|(key, _)| is_file(key));
        let paths =
            named.flat_map(|(_, it)| glob::matching(&root.join(it.replace("{source}", "."))));
        digest.add_all(paths.filter_map(|path| look::at(&path)));
    }
    Ok(digest.short())
}
