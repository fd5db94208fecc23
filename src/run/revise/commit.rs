//! Replaces a run's record, its script and its inputs as one.
//!
//! All the new files are gathered in `job.next`. Moving the record out of there decides: before that the
//! rest is thrown away, and after that whoever next resumes the run moves it too.

use std::ffi::OsStr;
use std::io::{Seek, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::renewal::{self, Renewal};
use super::{is_unfinished, needs_rebuild};
use crate::diagnostic::{OkOrLog, Result};
use crate::execute;
use crate::host::{Environment, Readers, files, glob, readers, secrets};
use crate::job::{StoredScript, names};
use crate::record::{Events, Note, Record, Run, RunState, Runs, Terms, Verdict, WatchKind};
use crate::run::frozen_inputs::FrozenInputs;
use crate::run::unchanged::changed_data;
use crate::run::{remove_project, resume};
use crate::slurm::{Client, PASSING_COMPLAINTS};

/// The file among the new ones that lists the paths to put aside, with a zero byte between two.
pub const LEFTOVERS: &str = "job.leftovers";

/// What a run is to have from its next attempt on.
pub struct Revision<'r> {
    pub run: &'r Run,
    pub record: Record,
    /// A person's own script stays as it is.
    pub script: Option<StoredScript>,
    /// The new recipe with its secrets masked, and who may read it.
    pub recipe: Option<(String, Readers)>,
    /// With `--rebuild`: what git says of the new code.
    pub git: Option<&'r crate::record::GitState>,
    pub inputs: Vec<Renewal>,
}

impl<'r> Revision<'r> {
    pub fn of(run: &'r Run, script: Option<StoredScript>) -> Self {
        let record = run.record.clone();
        Self { run, record, script, recipe: None, git: None, inputs: Vec::new() }
    }

    /// Applies `change` to the script. `what` names the part that it concerns.
    pub fn amend(
        &mut self,
        what: &str,
        change: impl FnOnce(&mut StoredScript) -> Option<()>,
    ) -> Result<()> {
        let why = || needs_rebuild(self.run, format!("its script cannot be given the new {what}"));
        self.script.as_mut().and_then(change).ok_or_else(why)
    }

    /// Gives the script the options that follow from the new record.
    pub fn take_options(&mut self) -> Result<()> {
        let [old, new] = [&self.run.record, &self.record]
            .map(|record| record.batch_options(&record.request, Some(names::OUTPUT)));
        if new.iter().any(|option| option.contains(secrets::MASK) && !old.contains(option)) {
            return Err(needs_rebuild(
                self.run,
                "its request holds a secret, which its record does not keep",
            ));
        }
        match self.record.scheduler.is_batch() {
            true => self.amend("request", |script| script.change_options(&old, &new)),
            false => Ok(()),
        }
    }

    /// A run gives its pass up for the new goal, and should not if Slurm will not take its job.
    fn require_accepted(&self, environment: &Environment) -> Result<()> {
        let Some(StoredScript(text)) = &self.script else { return Ok(()) };
        let mut script = tempfile::tempfile()?;
        script.write_all(text.as_bytes()).and_then(|()| script.rewind())?;
        let client = Client::for_jobs(environment).on(self.record.cluster.as_deref());
        let cluster = client.cluster_option();
        let trial = client.test_submission(cluster.as_deref().into_iter(), script).ok_or_log();
        let Some(refusal) = trial.filter(|it| !it.succeeded()) else { return Ok(()) };
        match PASSING_COMPLAINTS.iter().any(|it| refusal.stderr.to_lowercase().contains(it)) {
            true => Ok(()),
            false => {
                Err(error!("Slurm would refuse to extend {}, so it stays as it is", self.run.id())
                    .quoting(refusal.stderr)
                    .hint("`--partition`, `--account` and `--time` give it another request"))
            }
        }
    }

    /// `now` is the run as it has been read under the lock.
    fn complete(&mut self, now: &Run) -> Result<()> {
        require_unchanged(self.run, now)?;
        let record = &mut self.record;
        record.earlier_terms.clone_from(&now.record.earlier_terms);
        let terms = now.record.terms(Events::read(&now.dir).started());
        let changed_after = record.changes_since(&now.record);
        record.earlier_terms.push(Terms { changed_after, ..terms });
        record.outcome = now.record.outcome.clone();
        if now.state_alone() == RunState::Passed {
            let verdict = Verdict::new(
                RunState::Failed,
                "it has a new goal; `sortie resume` goes on to that",
            );
            (record.outcome.state, record.outcome.reason) = (verdict.state, verdict.reason.clone());
            record.outcome.alone = Some(verdict);
        }
        Ok(())
    }

    fn stage(&mut self, staging: &Path) -> Result<()> {
        files::discard(staging)?;
        // The record is there from the first, since a folder without it counts as decided.
        let first = files::temporary_beside(staging);
        readers::create_private(&first)?;
        let has_secret = self.record.mask_secrets();
        files::write_json(&first.join(names::RECORD), &self.record)?;
        fs_err::rename(&first, staging)?;
        if let Some(StoredScript(text)) = &self.script {
            let (old, file) = (self.run.dir.join(names::SCRIPT), staging.join(names::SCRIPT));
            files::write_script(&file, text)?;
            let is_private = has_secret || secrets::mask(text) != *text;
            if is_private { Readers::Owner } else { Readers::of(&old) }.restrict(&file)?;
        }
        if let Some((text, readers)) = &self.recipe {
            files::write_for(*readers, &staging.join(names::RECIPE), text.as_bytes())?;
            readers.restrict(&self.run.dir)?;
        }
        if self.git.map(|git| git.write_patch(staging)).transpose()? == Some(false) {
            fs_err::write(staging.join(names::CHANGES), "")?;
        }
        renewal::stage(&self.inputs, self.run, &self.record, staging)
    }
}

/// Fails if another call has resumed `run`, which has been read again as `now`.
pub fn require_unchanged(run: &Run, now: &Run) -> Result<()> {
    let version = |run: &Run| (run.record.earlier_terms.len(), run.record.outcome.resumes);
    if version(now) != version(run) || !(now.has_ended() || is_unfinished(now)) {
        return Err(error!("{} was resumed by another call meanwhile", now.id())
            .hint(format!("see `sortie status {}`", now.id())));
    }
    Ok(())
}

/// Carries out `revisions`, whose new frozen files are among `inputs`, and brings `all` up to date.
pub fn commit(
    mut revisions: Vec<Revision>,
    inputs: Option<&FrozenInputs>,
    all: &mut [Run],
    environment: &Environment,
) -> Result<()> {
    let Some(first) = revisions.first() else { return Ok(()) };
    let has_passed =
        |it: &&Revision| it.run.state_alone() == RunState::Passed && it.record.scheduler.is_batch();
    let keeps_data = |it: &&Revision| it.git.is_none() && it.run.state_alone() == RunState::Passed;
    let extended = Vec::from_iter(revisions.iter().filter(keeps_data).map(|it| it.run));
    if let Some((run, change)) = changed_data(&extended, environment) {
        return Err(needs_rebuild(run, change));
    }
    revisions.iter().find(has_passed).map_or(Ok(()), |it| it.require_accepted(environment))?;
    let _lock = Runs::lock(first.run.dir.parent().unwrap_or(&first.run.dir))?;
    let place_of: std::collections::HashMap<PathBuf, usize> =
        all.iter().enumerate().map(|(at, run)| (run.dir.clone(), at)).collect();
    let places = Vec::from_iter(revisions.iter().map(|it| place_of[&it.run.dir]));
    for at in &places {
        all[*at] = Run::open(&all[*at].dir)?;
    }
    execute::refresh(all, environment);
    let mut revised = Vec::new();
    let new_holds = revisions.iter().flat_map(|revision| {
        let is_new =
            |held: &&PathBuf| revision.git.is_some() || !revision.run.record.holds.contains(held);
        revision.record.holds.iter().filter(is_new)
    });
    let states = inputs.map(|it| it.publish(new_holds)).transpose()?.unwrap_or_default();
    for (revision, at) in revisions.iter_mut().zip(&places) {
        revision.complete(&all[*at])?;
        for watched in revision.record.watched.iter_mut().filter(|it| it.kind == WatchKind::Frozen)
        {
            watched.state = states.get(&watched.path).cloned().unwrap_or(watched.state.take());
        }
        revised.push(Run { dir: revision.run.dir.clone(), record: revision.record.clone() });
    }
    if revisions[0].git.is_none() {
        resume::require_whole(&Vec::from_iter(&revised), all, environment)?;
    }
    for (mut revision, at) in revisions.into_iter().zip(places) {
        let (dir, staging) = (&revision.run.dir, revision.run.dir.join(names::NEXT));
        revision.run.take_files_of_call();
        if revision.git.is_some() {
            // A killed attempt has left its copy of the project, which the new one would pass over.
            remove_project(dir)?;
        }
        revision.stage(&staging).inspect_err(|_| _ = files::discard(&staging).ok_or_log())?;
        crate::record::mark_changed(dir);
        fs_err::rename(staging.join(names::RECORD), dir.join(names::RECORD))?;
        all[at].record = revision.record;
        finish(&all[at])?;
    }
    Ok(())
}

/// Completes or undoes a revision of `run` that was begun. The caller holds the lock on the runs.
pub fn finish(run: &Run) -> Result<()> {
    let staging = run.dir.join(names::NEXT);
    if !staging.is_dir() {
        return Ok(());
    }
    if !staging.join(names::RECORD).exists() {
        let patch = run.dir.join(names::CHANGES);
        let kept = format!("terms-{}", run.record.earlier_terms.len());
        // An empty patch stands for none, and marks new code.
        let is_rebuilt = staging.join(names::CHANGES).exists();
        Note::Revised(run.record.earlier_terms.len(), is_rebuilt).append(&run.dir)?;
        let kept = run.dir.join(names::EARLIER).join(kept);
        put_aside(&staging.join(LEFTOVERS), &run.dir, &kept)?;
        move_entries(&staging, &run.dir, &kept)?;
        if patch.metadata().is_ok_and(|it| it.len() == 0) {
            files::remove(&patch)?;
        }
    }
    files::discard(&staging)
}

/// Moves the paths in `dir` that the file `list` names into `kept`, and removes that file.
fn put_aside(list: &Path, dir: &Path, kept: &Path) -> Result<()> {
    let bytes = if list.exists() { files::read_bytes(list, 64 << 20)? } else { Vec::new() };
    for name in bytes.split(|byte| *byte == 0).filter(|it| !it.is_empty()).map(OsStr::from_bytes) {
        let place = kept.join(name);
        if dir.join(name).symlink_metadata().is_ok() {
            readers::create_private(place.parent().unwrap_or(kept))?;
            fs_err::rename(dir.join(name), place)?;
        }
    }
    files::remove(list)
}

/// Moves what is in `from` into `to`, and what it replaces there into `kept`. No link is followed.
fn move_entries(from: &Path, to: &Path, kept: &Path) -> Result<()> {
    let is_folder = |path: &Path| path.symlink_metadata().is_ok_and(|it| it.is_dir());
    for entry in fs_err::read_dir(from)?.collect::<std::io::Result<Vec<_>>>()? {
        let name = entry.file_name();
        let (new, place) = (entry.path(), to.join(&name));
        if is_folder(&new) && is_folder(&place) {
            move_entries(&new, &place, &kept.join(&name))?;
        } else if !files::is_temporary(&new) {
            if place.symlink_metadata().is_ok() {
                readers::create_private(kept)?;
                fs_err::rename(&place, kept.join(&name))?;
            }
            fs_err::rename(new, place)?;
        }
    }
    Ok(())
}

/// Whether `run` has a checkpoint of this `pattern` in its folder.
pub fn has_checkpoint(run: &Run, pattern: Option<&str>) -> bool {
    pattern.is_some_and(|it| !glob::matching(&run.dir.join(it)).is_empty())
}
