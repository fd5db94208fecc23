//! Writes the folders of drafts: all of them, or none.

use std::path::{Path, PathBuf};

use super::compose::Composer;
use super::inputs::Places;
use super::{Draft, grouping};
use crate::diagnostic::{OkOrLog, Result};
use crate::host::{Digest, ProcessId, Readers, files, readers, secrets};
use crate::job::names;
use crate::record::{GitState, Provenance, Run, WatchKind};

/// The caller holds the lock on the project's runs. `checkout` names the checkout that they are of.
pub fn create(
    composer: &Composer,
    drafts: Vec<Draft>,
    checkout: Option<String>,
) -> Result<Vec<Run>> {
    let Some(first) = drafts.first() else { return Ok(Vec::new()) };
    let staging = files::temporary_beside(&first.dir);
    let created = stage_and_publish(composer, drafts, checkout, &staging);
    files::remove(&staging).ok_or_log();
    created
}

fn stage_and_publish(
    composer: &Composer,
    mut drafts: Vec<Draft>,
    checkout: Option<String>,
    staging: &Path,
) -> Result<Vec<Run>> {
    let workspace = composer.workspace;
    let (git, source) = composer.provenance(&drafts);
    let submitter = ProcessId::current();
    let cluster = crate::slurm::default_cluster(workspace.environment);
    let (recipe, of_recipe) = (&workspace.recipe.text, workspace.recipe.readers());
    let recipe = (!recipe.is_empty()).then(|| secrets::mask(recipe).into_owned());
    let recipe_digest = recipe.as_ref().map(|text| Digest::of_bytes(text.as_bytes()));
    readers::create_private(staging)?;
    let mut shared = Vec::from_iter(git.write_patch(staging)?.then_some(names::CHANGES));
    if let Some(text) = recipe {
        files::write_for(of_recipe, &staging.join(names::RECIPE), text.as_bytes())?;
        shared.push(names::RECIPE);
    }
    let states = composer.inputs.publish(drafts.iter().flat_map(|draft| &draft.record.holds))?;
    grouping::group(&mut drafts);
    let sweeps = drafts.iter().filter_map(|draft| Some(&draft.record.grouping.as_ref()?.folder));
    for folder in indexmap::IndexSet::<_>::from_iter(sweeps) {
        grouping::create_folder(folder, staging, &shared)?;
    }
    let mut runs = Vec::new();
    for draft in drafts {
        let (script, definition) = (draft.script(), draft.definition());
        let Draft { dir, mut record, inputs, .. } = draft;
        record.definition = Some(definition);
        let staged = staging.join(&record.id);
        fs_err::create_dir(&staged)?;
        // The script and the record quote the recipe.
        of_recipe.restrict(&staged)?;
        let places = Places::of(&inputs);
        inputs.iter().try_for_each(|input| input.put_in(&staged, &places))?;
        // NFS remembers for up to a minute that a file was absent, so these are there from the start.
        fs_err::write(staged.join(names::EVENTS), "")?;
        fs_err::write(staged.join(names::OUTPUT), "")?;
        shared
            .iter()
            .filter(|_| record.grouping.is_none())
            .try_for_each(|it| files::link_or_copy(&staging.join(it), &staged.join(it)))?;
        for watched in record.watched.iter_mut().filter(|it| it.kind == WatchKind::Frozen) {
            watched.state = states.get(&watched.path).cloned().unwrap_or(watched.state.take());
        }
        (record.source, record.submitter) = (source.clone(), Some(submitter.clone()));
        (record.folder, record.checkout) = (Some(dir.clone()), checkout.clone());
        record.recipe_digest.clone_from(&recipe_digest);
        record.cluster = cluster.clone().filter(|_| record.scheduler.is_batch());
        files::write_script(&staged.join(names::SCRIPT), &script)?;
        if record.mask_secrets() || secrets::mask(&script) != script {
            Readers::Owner.restrict(&staged.join(names::SCRIPT))?;
        }
        files::write_json(&staged.join(names::RECORD), &record)?;
        runs.push(Run { dir, record });
    }
    publish(runs, staging)
}

/// Moves the folders of `runs` from `staging` to their places: all of them, or none.
pub fn publish(runs: Vec<Run>, staging: &Path) -> Result<Vec<Run>> {
    for (published, run) in runs.iter().enumerate() {
        fs_err::rename(staging.join(run.id()), &run.dir)
            .inspect_err(|_| discard(&runs[..published]))?;
    }
    Ok(runs)
}

/// Removes the folders of runs that were never submitted.
pub fn discard(runs: &[Run]) {
    for run in runs {
        files::discard(&run.dir).ok_or_log();
    }
}

impl Composer<'_> {
    /// What git said as the project was frozen, and the record of that.
    pub(super) fn provenance(&self, drafts: &[Draft]) -> (&GitState, Provenance) {
        if let Some(source) = self.workspace.rerun.as_ref().and_then(|rerun| rerun.source()) {
            return (&self.git, source.clone());
        }
        let root = self.builder.real_root();
        let holders = self.builder.frozen().filter(|it| root.starts_with(&it.source.snapshot.root));
        if let Some(frozen) = holders.min_by_key(|it| it.source.snapshot.root.components().count())
        {
            return (&frozen.git, frozen.provenance().clone());
        }
        // Without a copy of the source, only the inputs reach the runs.
        let inputs = drafts.iter().flat_map(|draft| &draft.record.inputs);
        let digests: std::collections::HashMap<&PathBuf, &String> =
            inputs.filter_map(|input| Some((&input.from, input.digest.as_ref()?))).collect();
        let digest_of = |name: &str| {
            let path = self.workspace.recipe.root.join(name);
            path.ancestors().find_map(|it| digests.get(&it.to_owned()).map(|it| it.to_string()))
        };
        let is_program = |name: &str| {
            let mut watched = drafts.iter().take(1).flat_map(|draft| &draft.record.watched);
            let file =
                watched.find(|it| it.kind == WatchKind::Program && it.path == root.join(name));
            file?.state.clone()
        };
        (&self.git, self.git.provenance(|name| digest_of(name).or_else(|| is_program(name))))
    }
}
