//! The recipe and the runs of the project that the user is in.

use super::Context;
use crate::diagnostic::{Error, Result, console};
use crate::execute;
use crate::recipe::Recipe;
use crate::record::{Run, Runs};
use crate::run::{Workspace, runs_of};

impl Context {
    /// With `needs_recipe` false, a folder without one is a project with nothing to build.
    pub fn workspace(&self, needs_recipe: bool) -> Result<Workspace<'_>> {
        let recipe = if needs_recipe {
            Recipe::find(&self.folder)
        } else {
            Recipe::find_or_empty(&self.folder)
        }?;
        let config = self.config()?;
        let warnings =
            recipe.warnings(|| self.catalogue(&config).names().map(str::to_owned).collect());
        warnings.iter().for_each(console::warn);
        if self.strict && !warnings.is_empty() {
            return Err(Error::new("the recipe draws warnings, which `--strict` counts as errors"));
        }
        Ok(Workspace::new(recipe, self.site()?, config, &self.environment, &self.folder))
    }

    /// Finds the project's runs without reading the recipe or the site, so that a mistake there hides no
    /// job.
    pub fn project_runs(&self) -> Result<Runs> {
        Ok(runs_of(Recipe::project_of(&self.folder), &self.config()?, None))
    }

    /// Returns the runs that `names` mean, or all the project's, refreshed and the oldest first.
    pub fn runs(&self, names: &[String]) -> Result<Vec<Run>> {
        let mut runs = self.project_runs()?.all();
        execute::refresh(&mut runs, &self.environment);
        if names.is_empty() {
            return Ok(runs);
        }
        let named = Run::all_named(&runs, names)?;
        let is_named = |(index, run)| named.binary_search(&index).is_ok().then_some(run);
        Ok(runs.into_iter().enumerate().filter_map(is_named).collect())
    }

    /// Prints `runs` under `--json`, and else `text`.
    pub fn show_runs(&self, runs: &[Run], text: impl FnOnce() -> String) -> Result<()> {
        #[derive(serde::Serialize)]
        struct RunList<'a> {
            runs: Vec<crate::record::Summary<'a>>,
        }
        self.show(RunList { runs: runs.iter().map(Run::summary).collect() }, text)
    }
}
