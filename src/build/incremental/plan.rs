//! Decides, from the trace of earlier builds, what a change of the source needs. It does no I/O.

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};

use super::{BUILD_TOOLS, PathId, Paths, Trace, shown, wildcards};

/// How a source differs from the copy in a tree. Paths start from the tree's folder.
#[derive(Debug, Default)]
pub struct Changes {
    pub edited: Vec<String>,
    pub added: Vec<String>,
    pub removed: Vec<String>,
    /// Links that lead elsewhere, and entries of another kind than before.
    pub replaced: Vec<String>,
    /// Those of `edited` that became empty or executable, or ceased to be, as a script may ask.
    pub altered: Vec<String>,
    /// The files that jobs have added to the tree, by their whole paths.
    pub left_by_jobs: Vec<PathBuf>,
}

/// How much of a build a change makes necessary.
pub enum Rebuild {
    /// The build never looked at any of the changed files.
    Nothing,
    Incremental(Redo),
    /// Nothing can be kept, for this reason.
    Afresh(String),
}

/// What an incremental build must do again.
#[derive(Debug, Default)]
pub struct Redo {
    /// The files that are first put as they are in a fresh copy, which mostly means removed.
    pub(super) reset: Paths,
    /// The keys of the tasks that must run again.
    pub(super) tasks: BTreeSet<String>,
}

impl Redo {
    pub fn paths<'a>(&'a self, trace: &'a Trace) -> impl Iterator<Item = &'a str> {
        self.reset.iter().map(|id| trace.paths[*id].as_str())
    }
}

impl Trace {
    /// With `must_run`, the answer is never `Nothing`.
    pub fn plan(&self, changes: &Changes, must_run: bool) -> Rebuild {
        self.try_plan(changes, must_run).unwrap_or_else(Rebuild::Afresh)
    }

    fn try_plan(&self, changes: &Changes, must_run: bool) -> Result<Rebuild, String> {
        if let Some(obstacle) = &self.obstacle {
            return Err(obstacle.clone());
        }
        if let Some(path) = changes.replaced.first() {
            return Err(format!("{} was replaced", shown(path)));
        }
        let is_probed = |path: &&String| {
            self.paths.get_index_of(*path).is_some_and(|id| self.probed.contains(&id))
        };
        if let Some(path) = changes.altered.iter().find(is_probed) {
            return Err(format!("{} changed", shown(path)));
        }
        let writes = self.all(|did| &did.writes);
        let used = &(&self.all(|did| &did.reads) | &writes) | &self.probed;
        let mut affected = Paths::new();
        for id in changes.edited.iter().filter_map(|path| self.paths.get_index_of(path)) {
            if self.script.reads.contains(&id)
                || self.tool.reads.contains(&id)
                || writes.contains(&id)
            {
                return Err(format!("{} changed", self.name(id)));
            }
            affected.extend(used.get(&id));
        }
        let listed = self.all(|did| &did.listed);
        let may_matter_to_make = wildcards::matcher(&self.wildcards);
        let stems: BTreeSet<_> =
            used.iter().filter_map(|id| Path::new(&self.paths[*id]).file_stem()).collect();
        for (paths, verb) in [(&changes.added, "added"), (&changes.removed, "removed")] {
            for path in paths {
                let is_known = |id: PathId| used.contains(&id) || self.absent.contains(&id);
                let (folder, name) = path.rsplit_once('/').unwrap_or_default();
                let folder = self.paths.get_index_of(folder).filter(|id| listed.contains(id));
                // make finds the sources for its built-in rules in its list of the folder.
                let is_for_make = || {
                    may_matter_to_make(name)
                        || BUILD_TOOLS.makefiles.iter().any(|own| own == name)
                        || (!name.ends_with('~')
                            && Path::new(name).file_stem().is_some_and(|it| stems.contains(it)))
                };
                let is_seen = |id| {
                    self.script.listed.contains(&id)
                        || (self.tool.listed.contains(&id) && is_for_make())
                };
                if self.paths.get_index_of(path).is_some_and(is_known)
                    || folder.is_some_and(is_seen)
                {
                    return Err(format!("{} was {verb}", shown(path)));
                }
                let is_listed_by_others = |id: &PathId| {
                    self.closing.listed.contains(id)
                        || self.tasks.values().any(|it| it.did.listed.contains(id))
                };
                affected.extend(folder.filter(is_listed_by_others));
            }
        }
        match affected.first() {
            None if self.has_succeeded && !must_run => Ok(Rebuild::Nothing),
            Some(id) if self.tasks.is_empty() => Err(format!("{} changed", self.name(*id))),
            _ if self.tasks.is_empty() => Err("nothing of the last build can be kept".into()),
            _ => Ok(Rebuild::Incremental(self.redo(affected))),
        }
    }

    /// All that was made, directly or not, from the `affected` paths or for the last prefix.
    fn redo(&self, affected: Paths) -> Redo {
        let (mut readers, mut writers) = (HashMap::<_, Vec<_>>::new(), HashMap::<_, Vec<_>>::new());
        for (index, task) in self.tasks.values().enumerate() {
            let read = task.did.reads.iter().chain(&task.did.listed);
            read.for_each(|id| readers.entry(*id).or_default().push(index));
            task.did.writes.iter().for_each(|id| writers.entry(*id).or_default().push(index));
        }
        let of =
            |tasks: &HashMap<PathId, Vec<usize>>, id| tasks.get(&id).cloned().unwrap_or_default();
        let naming_prefix =
            self.outputs.iter().filter(|(_, it)| it.names_prefix).map(|(id, _)| *id);
        let (of_tasks, of_script): (Vec<_>, Vec<_>) =
            naming_prefix.partition(|id| writers.contains_key(id));
        // The end of the script runs again, and must find things as it does after a fresh build.
        let mut files: Vec<PathId> = self.closing.writes.iter().copied().chain(of_tasks).collect();
        let undone =
            self.tasks.values().enumerate().filter(|(_, it)| !it.is_done || it.uses_prefix);
        let mut tasks: Vec<usize> = undone.map(|(index, _)| index).collect();
        tasks.extend(affected.into_iter().chain(of_script).flat_map(|id| of(&readers, id)));
        let (mut redo, mut reached) = (Redo::default(), Paths::new());
        loop {
            if let Some(id) = files.pop() {
                if reached.insert(id) && !self.bookkeeping.contains(&id) {
                    tasks.extend(of(&readers, id));
                    // A log that many tasks add to, and none reads, joins none of them to another.
                    let is_log = !readers.contains_key(&id)
                        && of(&writers, id).len() > 1
                        && !self.closing.writes.contains(&id);
                    if !self.paths[id].starts_with('/') && !is_log {
                        redo.reset.insert(id);
                        tasks.extend(of(&writers, id));
                    }
                }
            } else if let Some((key, task)) =
                tasks.pop().and_then(|index| self.tasks.get_index(index))
            {
                if redo.tasks.insert(key.clone()) {
                    files.extend(&task.did.writes);
                }
            } else {
                return redo;
            }
        }
    }
}
