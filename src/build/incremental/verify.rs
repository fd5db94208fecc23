//! Joins what a build did to the trace of its tree, if that shows it equal to a fresh build.

use std::path::Path;

use super::{Artifact, PathId, Paths, Recording, Redo, Trace, outputs, wildcards};
use crate::snapshot::path_of;

impl Trace {
    /// The trace after `recording`, which was to `redo` a part of this one. `tree` and `prefix` are
    /// the build's. The error says why the result may differ from that of a fresh build.
    pub fn after(
        &self,
        redo: &Redo,
        recording: &Recording,
        tree: &Path,
        prefix: &Path,
    ) -> Result<Self, String> {
        let new = &recording.trace;
        let file = |id: PathId| tree.join(path_of(&new.paths[id]));
        let written = new.all(|did| &did.writes);
        let can_be_kept = !self.tasks.is_empty() || !new.tasks.is_empty();
        let made = written.iter().filter(|id| can_be_kept && !new.paths[**id].starts_with('/'));
        let made: Vec<(PathId, Artifact)> =
            made.filter_map(|id| Some((*id, outputs::describe(&file(*id), prefix)?))).collect();
        let mut joined = self.joined(redo, new, &written);
        joined.outputs.extend(made.iter().cloned());
        for id in &recording.makefiles {
            let is_list = joined.outputs.get(id).is_some_and(|it| it.lists_dependencies);
            if !is_list && !joined.bookkeeping.contains(id) {
                joined.wildcards.extend(wildcards::in_makefile(&file(*id)));
            }
        }
        let outside = recording.outside.iter().filter(|(_, seen)| seen.is_read_by_make);
        joined.wildcards.extend(outside.flat_map(|(path, _)| wildcards::in_makefile(path)));
        if !self.paths.is_empty() {
            if let Some(obstacle) = &joined.obstacle {
                return Err(obstacle.clone());
            }
            self.check_tasks(redo, recording, &joined)?;
            for (id, now) in &made {
                if self.outputs.get(id).is_none_or(|earlier| earlier.digest != now.digest) {
                    self.check_output(*id, now, redo, recording, &joined)?;
                }
            }
        }
        Ok(joined)
    }

    /// Rules out incremental builds if the build used one of `files` that no traced command made.
    pub fn note_unexplained<'a>(&mut self, files: impl Iterator<Item = &'a str>) {
        let written = &self.all(|did| &did.writes) | &self.bookkeeping;
        let used = &self.all(|did| &did.reads) | &self.absent;
        let mut ids = files.filter_map(|path| self.paths.get_index_of(path));
        // Configuring may unpack a download elsewhere, and then rename its folder.
        let is_in_folder_of_script = |id: &PathId| {
            let above = Path::new(&self.paths[*id]).ancestors();
            let id_of = |folder: &Path| self.paths.get_index_of(&*folder.to_string_lossy());
            above.filter_map(id_of).any(|id| self.script.writes.contains(&id))
        };
        let is_unexplained = |id: &PathId| used.contains(id) && !written.contains(id);
        if let Some(id) = ids.find(|id| is_unexplained(id) && !is_in_folder_of_script(id)) {
            self.obstacle = Some(format!("it is not known what {} is made from", self.name(id)));
        }
    }

    fn joined(&self, redo: &Redo, new: &Self, written: &Paths) -> Self {
        let mut joined =
            Self { paths: new.paths.clone(), has_succeeded: new.has_succeeded, ..self.clone() };
        joined.missing.extend(redo.reset.iter().filter(|id| self.outputs.contains_key(id)));
        joined.missing.retain(|id| !written.contains(id));
        joined.outputs.retain(|id, _| !written.contains(id) && !redo.reset.contains(id));
        let undone = joined.tasks.iter_mut().filter(|(key, _)| redo.tasks.contains(*key));
        undone.for_each(|(_, task)| task.is_done = false);
        for (key, task) in new.tasks.iter().filter(|(_, task)| !task.did.is_empty()) {
            let known = joined.tasks.entry(key.clone()).or_default();
            // A task that failed has not got to all its files, and one that was not redone keeps its old ones.
            if task.is_done && redo.tasks.contains(key) {
                known.did = task.did.clone();
            }
            known.did.add(&task.did);
            (known.is_done, known.uses_prefix) = (task.is_done, task.uses_prefix);
            known.folders.extend(&task.folders);
            known.was_done |= task.is_done;
        }
        joined
            .tasks
            .retain(|key, task| task.is_done || !new.has_succeeded || !new.tasks.contains_key(key));
        joined.tool.add(&new.tool);
        joined.script.add(&new.script);
        joined.closing.reads.extend(&new.closing.reads);
        joined.closing.listed.extend(&new.closing.listed);
        joined.closing.writes = &new.closing.writes - &joined.script.writes;
        joined.probed.extend(&new.probed);
        joined.absent = &(&joined.absent | &new.absent) - &(written | &redo.reset);
        joined.bookkeeping.extend(&new.bookkeeping);
        joined
    }

    fn check_tasks(&self, redo: &Redo, recording: &Recording, joined: &Self) -> Result<(), String> {
        let new = &recording.trace;
        let subject = |did: &super::Accesses| {
            let output = did.writes.iter().find(|id| self.outputs.contains_key(id));
            let id = output.or(did.writes.last()).or(did.reads.last());
            id.map_or("a part of the build", |id| joined.name(*id)).to_owned()
        };
        if new.has_succeeded {
            if let Some(key) = redo.tasks.iter().find(|key| !new.tasks.contains_key(*key)) {
                let output = subject(&self.tasks[key].did);
                return Err(format!("the build tool did not make {output} again"));
            }
            if let Some(id) = joined.missing.first() {
                return Err(format!("{} was not made again", joined.name(*id)));
            }
        } else {
            let failed = new.tasks.iter().filter(|(_, task)| !task.is_done);
            let failed = failed.filter_map(|(key, _)| joined.tasks.get(key));
            let own: Paths = failed.flat_map(|task| task.did.writes.iter().copied()).collect();
            let missed = recording.failures.iter().flatten().find(|id| !own.contains(id));
            let has_skipped_work = new.tasks.iter().any(|(key, task)| {
                self.tasks.get(key).is_some_and(|old| !old.folders.is_subset(&task.folders))
            });
            if missed.is_some() || has_skipped_work || recording.failures.is_empty() {
                return Err("the failure may come of what the last build left".into());
            }
        }
        let of_tasks: Paths =
            self.tasks.values().flat_map(|task| task.did.writes.iter().copied()).collect();
        for (key, task) in &new.tasks {
            let is_unforeseen = match self.tasks.get(key) {
                // In a fresh build, the file that it now reads may not have been made yet.
                Some(old) => {
                    let mut reads = task.did.reads.difference(&old.did.reads);
                    old.was_done
                        && reads.any(|id| of_tasks.contains(id) && !old.did.writes.contains(id))
                }
                None => {
                    let is_new_output =
                        |id| joined.outputs.contains_key(id) && !of_tasks.contains(id);
                    self.has_succeeded && task.did.writes.iter().any(is_new_output)
                }
            };
            if is_unforeseen {
                return Err(format!("{} is now made in another way", subject(&task.did)));
            }
        }
        Ok(())
    }

    /// Checks that all the readers of a file ran again, now that its contents have changed.
    fn check_output(
        &self,
        id: PathId,
        now: &Artifact,
        redo: &Redo,
        recording: &Recording,
        joined: &Self,
    ) -> Result<(), String> {
        let new = &recording.trace;
        let readers = || joined.tasks.iter().filter(|(_, task)| task.did.reads.contains(&id));
        let steers = |did: &super::Accesses| did.reads.contains(&id) && !now.lists_dependencies;
        let is_of_task = new.tasks.values().any(|task| task.did.writes.contains(&id));
        let is_first =
            !self.outputs.contains_key(&id) && !self.has_succeeded && !redo.reset.contains(&id);
        let is_stale = match is_of_task && !recording.extended.contains(&id) {
            _ if joined.bookkeeping.contains(&id) || joined.closing.writes.contains(&id) => false,
            true => {
                (!is_first && (steers(&joined.script) || steers(&joined.tool)))
                    || readers().any(|(key, task)| task.is_done && !new.tasks.contains_key(key))
            }
            false if is_of_task && is_first => false,
            // The script had the same inputs as before, so it depends on what its last run left.
            false => {
                steers(&joined.tool) || readers().any(|(_, task)| !task.did.writes.contains(&id))
            }
        };
        match is_stale {
            true => Err(format!("{} came out differently", joined.name(id))),
            false => Ok(()),
        }
    }
}

impl Recording {
    /// Whether the build ran a program that it had compiled and kept, such as a generator.
    pub fn ran_own_program(&self, tree: &Path) -> bool {
        self.executed
            .iter()
            .any(|id| crate::binary::is_elf(&tree.join(path_of(&self.trace.paths[*id]))))
    }

    /// The paths, from the tree's folder, that the build read and did not write.
    pub fn sources_read(&self) -> impl Iterator<Item = &str> {
        let reads = &self.trace.all(|did| &did.reads) - &self.trace.all(|did| &did.writes);
        reads.into_iter().map(|id| self.trace.paths[id].as_str())
    }

    pub fn absent_paths(&self) -> impl Iterator<Item = &str> {
        self.trace.absent.iter().map(|id| self.trace.paths[*id].as_str())
    }
}
