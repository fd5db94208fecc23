//! The job of some runs, as their own recipe or today's has it.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use super::{Reviser, needs_rebuild};
use crate::diagnostic::Result;
use crate::host::{Digest, Document, files, secrets};
use crate::job::names;
use crate::recipe::{FILE_NAME, Job, Point, Recipe, RecipeView, Sweep};
use crate::record::{Call, Run};
use crate::run::{Workspace, runs_of};
use crate::shape::Shape;

/// A recipe with its secrets masked, and its job at each point of a sweep.
pub struct WrittenJobs<'a> {
    pub workspace: Workspace<'a>,
    pub view: RecipeView,
    jobs: HashMap<String, Job>,
    /// The recipe as it was read, which may hold secrets.
    pub text: String,
}

/// A text that is the same for equal points, whatever the order of their keys.
pub fn key_of(point: &Point) -> String {
    format!("{:?}", std::collections::BTreeMap::from_iter(point))
}

pub fn call_of(run: &Run) -> Result<&Call> {
    let why = "its record does not say with which flags it was started";
    run.record.call.as_deref().ok_or_else(|| needs_rebuild(run, why))
}

impl WrittenJobs<'_> {
    pub fn find(&self, run: &Run) -> Option<&Job> {
        self.jobs.get(&key_of(&run.record.point))
    }

    pub fn job_of(&self, run: &Run) -> Result<&Job> {
        self.find(run).ok_or_else(|| needs_rebuild(run, "its copy of the recipe lacks its point"))
    }
}

impl Reviser<'_> {
    /// The folder of the run's recipe, which may have moved to where the user is.
    pub(super) fn root_of(&self, run: &Run) -> Option<PathBuf> {
        let (call, checkout) = (run.record.call.as_ref()?, &run.record.checkout);
        let here = Recipe::project_of(self.options.folder);
        let is_here = here == call.root
            || (checkout.is_some() && runs_of(here, &self.config, None).checkout == *checkout);
        Some(if is_here { here } else { &call.root }.to_owned()).filter(|root| root.is_dir())
    }

    pub(super) fn stored_recipe(&self, runs: &[&Run]) -> Result<WrittenJobs<'_>> {
        let (first, file) = (runs[0], runs[0].file_of_call(names::RECIPE));
        let text = match &first.record.recipe_digest {
            Some(_) => files::read_text(&file, Document::SIZE_LIMIT)?,
            None => String::new(),
        };
        if first
            .record
            .recipe_digest
            .as_ref()
            .is_some_and(|it| *it != Digest::of_bytes(text.as_bytes()))
        {
            return Err(needs_rebuild(first, format!("{} has been changed", file.display())));
        }
        let root = self.root_of(first).unwrap_or(call_of(first)?.root.clone());
        self.read(runs, &root, &file, text)
    }

    /// Returns `None` if it is as the runs have it, or has no goal for them.
    pub(super) fn todays_recipe(
        &self,
        runs: &[&Run],
        root: &Path,
    ) -> Result<Option<WrittenJobs<'_>>> {
        let file = root.join(FILE_NAME);
        if !file.is_file() {
            return Ok(None);
        }
        let text = files::read_text(&file, Document::SIZE_LIMIT)?;
        let masked = secrets::mask(&text).into_owned();
        if runs[0].record.recipe_digest == Some(Digest::of_bytes(masked.as_bytes()))
            || !text.contains("until")
        {
            return Ok(None);
        }
        Ok(Some(WrittenJobs { text, ..self.read(runs, root, &file, masked)? }))
    }

    fn read(
        &self,
        runs: &[&Run],
        root: &Path,
        file: &Path,
        text: String,
    ) -> Result<WrittenJobs<'_>> {
        let (record, call) = (&runs[0].record, call_of(runs[0])?);
        let mut recipe = Recipe::new(root, Document::parse(&file.to_string_lossy(), &text)?)?;
        recipe.text.clone_from(&text);
        let workspace = self.workspace(runs[0], recipe, self.options.folder)?;
        let Workspace { recipe, site, .. } = &workspace;
        let plain = recipe.view(None, &site.lineage)?;
        let toolchain =
            site.toolchain(Some(&record.toolchain), &record.request, &plain.toolchains()?);
        let view = recipe.view(toolchain.ok().map(|it| it.backend), &site.lineage)?;
        let name = (!call.is_command).then_some(record.job.as_str());
        let points = match name {
            Some(name) if !view.job_names()?.iter().any(|it| it == name) => Vec::new(),
            _ => view.points(name, &sweep_of(runs, call, &Shape::default()))?,
        };
        let jobs = points.into_iter().map(|(point, job)| (key_of(&point), job)).collect();
        Ok(WrittenJobs { workspace, view, jobs, text })
    }
}

/// The flags that give the points of `runs`, apart from the keys that `flags` fix.
pub fn sweep_of(runs: &[&Run], call: &Call, flags: &Shape) -> Sweep {
    let flag = |key: &String| {
        let values = runs.iter().filter_map(|run| run.record.point.get(key));
        let values = indexmap::IndexSet::<_>::from_iter(values.map(ToString::to_string));
        format!("{key}={}", Vec::from_iter(values).join(","))
    };
    let shape = Shape { added_modules: call.modules.clone(), ..call.shape.clone() }.under(flags);
    let vary = call.varied.iter().filter(|key| !is_fixed(key, flags)).map(flag).collect();
    Sweep { vary, ..Sweep::of(shape) }
}

pub fn is_fixed(key: &str, Shape { time, memory, partition, account, .. }: &Shape) -> bool {
    match key {
        "time" => time.is_some(),
        "memory" => memory.is_some(),
        "partition" => partition.is_some(),
        "account" => account.is_some(),
        _ => false,
    }
}
