//! Writes the folders of drafts: all of them, or none.

use std::path::Path;

use super::{Draft, Workspace};
use crate::diagnostic::Result;
use crate::host::{ProcessId, files};
use crate::job::names;
use crate::record::{Provenance, Run, SchedulerChoice};

/// The caller holds the lock on the project's runs.
pub fn create(workspace: &Workspace, drafts: Vec<Draft>) -> Result<Vec<Run>> {
    let Some(first) = drafts.first() else { return Ok(Vec::new()) };
    let staging = files::temporary_beside(&first.dir);
    let created = stage_and_publish(workspace, drafts, &staging);
    let _ = files::remove(&staging);
    created
}

fn stage_and_publish(
    workspace: &Workspace,
    drafts: Vec<Draft>,
    staging: &Path,
) -> Result<Vec<Run>> {
    let (source, changes) = Provenance::of(&workspace.recipe.root, workspace.environment);
    let submitter = ProcessId::current();
    let cluster = crate::slurm::default_cluster(workspace.environment);
    fs_err::create_dir_all(staging)?;
    let patch = staging.join(names::CHANGES);
    changes.iter().try_for_each(|changes| files::write_atomic(&patch, changes))?;
    let mut runs = Vec::new();
    for Draft { dir, mut record, script, inputs, .. } in drafts {
        let staged = staging.join(&record.id);
        fs_err::create_dir(&staged)?;
        inputs.iter().try_for_each(|input| input.put_in(&staged))?;
        record.mark_old_answers(&staged)?;
        if changes.is_some() {
            // One file for a whole sweep, since quotas count files. Not every file system has hard links.
            let own = staged.join(names::CHANGES);
            fs_err::hard_link(&patch, &own).or_else(|_| fs_err::copy(&patch, &own).map(drop))?;
        }
        (record.source, record.submitter) = (source.clone(), Some(submitter.clone()));
        record.cluster = cluster.clone().filter(|_| record.scheduler == SchedulerChoice::Slurm);
        files::write_script(&staged.join(names::SCRIPT), &script)?;
        files::write_json(&staged.join(names::RECORD), &record)?;
        runs.push(Run { dir, record });
    }
    for (published, run) in runs.iter().enumerate() {
        let undo = |_: &_| runs[..published].iter().for_each(|run| drop(files::discard(&run.dir)));
        fs_err::rename(staging.join(run.id()), &run.dir).inspect_err(undo)?;
    }
    Ok(runs)
}
