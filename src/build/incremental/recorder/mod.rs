//! Turns the system calls of a build into its trace.

mod files;
mod processes;

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::path::PathBuf;

use super::{Accesses, PathId, Paths, Trace};
use crate::build::outside::{FileStatus, PathUse};
use crate::snapshot::Repository;
use crate::trace::{Access, Observer, Syscall, Thread};

/// The folders that matter to one build, each without links in its path.
#[derive(Clone)]
pub struct BuildFolders {
    pub tree: PathBuf,
    pub prefix: PathBuf,
    pub log: PathBuf,
    /// The name, in the tree, of the copy of the source.
    pub copy: &'static str,
    /// Nothing in a store changes, so what is read there needs no note.
    pub stores: Vec<PathBuf>,
    /// The user's source folders, and the folders inside them that a build may write all the same.
    pub guarded: Vec<PathBuf>,
    pub unguarded: Vec<PathBuf>,
}

/// What one run of the build script did.
#[derive(Default)]
pub struct Recording {
    /// The list of paths starts with that of the earlier trace.
    pub(super) trace: Trace,
    /// The files that the script appended to or changed in place, without first writing them anew.
    pub(super) extended: Paths,
    /// The tasks that failed by themselves, each with the earlier outputs that it did not find.
    pub(super) failures: Vec<Paths>,
    /// The files in the tree that make read.
    pub(super) makefiles: Paths,
    /// The programs in the tree that the script ran.
    pub(super) executed: Paths,
    pub outside: BTreeMap<PathBuf, PathUse>,
    pub programs: BTreeSet<PathBuf>,
    /// The first write in the checkout that was refused.
    pub refused: Option<PathBuf>,
    /// What the script did not find above its copy: how many folders up, and the path from there.
    pub above_copy: Vec<(usize, PathBuf)>,
    /// Some calls could not be read.
    pub is_incomplete: bool,
    /// The script ran a setuid program, which gains no rights while it is traced.
    pub needs_privilege: bool,
}

/// The part of the build that a process belongs to.
#[derive(Clone, Copy, PartialEq)]
enum Role {
    Script,
    Make,
    Ninja,
    Task(usize),
    Bookkeeper,
}

#[derive(Clone, Copy)]
struct Tracee {
    id: Thread,
    parent: Thread,
    role: Role,
    is_version_control: bool,
    /// The process runs make, whatever its role.
    is_make: bool,
}

#[derive(Default)]
struct StartedTask {
    key: String,
    root: Option<Thread>,
    did: Accesses,
    missed: Paths,
    folders: Paths,
    status: Option<i32>,
    uses_prefix: bool,
    /// The task started another make, and fails if that make does.
    runs_tool: bool,
}

#[derive(Clone, Copy)]
enum PathKind {
    Tree(PathId),
    Prefix,
    Outside,
    Unimportant,
}

/// Observes the system calls of one run of the build script.
pub struct Recorder<'a> {
    folders: BuildFolders,
    /// The copy's own `.git`, from the tree's folder.
    repository: String,
    /// Shows the build's progress, and returns false to stop it.
    tick: &'a (dyn Fn() -> bool + Sync),
    recording: Recording,
    /// The script loads its modules first, and then enters the tree.
    has_begun: bool,
    root: Option<Thread>,
    threads: HashMap<Thread, Tracee>,
    tasks: Vec<StartedTask>,
    /// What the script has done since the last task began.
    pending: Accesses,
    /// The files that earlier builds in the tree used, and those that they wrote.
    expected: Paths,
    written_earlier: Paths,
    written: HashSet<PathId>,
    /// Where each path leads and what is there. This is cached because Lustre is slow to answer.
    known: BTreeMap<PathBuf, (PathKind, Option<FileStatus>)>,
    real_folders: BTreeMap<PathBuf, PathBuf>,
    written_outside: HashMap<PathBuf, Role>,
    /// For each path outside the tree, the one role that read it, or `None` if several did.
    sole_readers: HashMap<PathBuf, Option<Role>>,
}

impl<'a> Recorder<'a> {
    pub fn new(
        folders: BuildFolders,
        earlier: &Trace,
        tick: &'a (dyn Fn() -> bool + Sync),
    ) -> Self {
        let trace = Trace { paths: earlier.paths.clone(), ..Trace::default() };
        Self {
            repository: format!("{}/{}", folders.copy, Repository::FOLDER),
            folders,
            tick,
            recording: Recording { trace, ..Recording::default() },
            has_begun: false,
            root: None,
            threads: HashMap::new(),
            tasks: Vec::new(),
            pending: Accesses::default(),
            expected: &earlier.all(|did| &did.reads) | &earlier.all(|did| &did.writes),
            written_earlier: earlier.all(|did| &did.writes),
            written: HashSet::new(),
            known: BTreeMap::new(),
            real_folders: BTreeMap::new(),
            written_outside: HashMap::new(),
            sole_readers: HashMap::new(),
        }
    }

    /// `has_succeeded` is about the whole build, which may allow a task to fail.
    pub fn finish(mut self, has_succeeded: bool) -> Recording {
        let Recording { trace, failures, outside, .. } = &mut self.recording;
        trace.closing = self.pending;
        trace.has_succeeded = has_succeeded;
        trace.absent.retain(|id| !self.written.contains(id));
        // A task that failed is done again whatever it read, so that is no reason to start afresh.
        outside.retain(|path, _| match self.sole_readers.get(path) {
            Some(Some(Role::Task(index))) => has_succeeded || self.tasks[*index].status == Some(0),
            _ => true,
        });
        for started in self.tasks {
            // What a task reads beside a make of its own may be piped into that make.
            let is_source =
                |id: &&PathId| !self.written.contains(id) && !self.written_earlier.contains(id);
            if started.runs_tool {
                trace.script.reads.extend(started.did.reads.iter().filter(is_source));
            }
            let is_done = has_succeeded || started.status == Some(0);
            let is_new = !trace.tasks.contains_key(&started.key);
            let task = trace.tasks.entry(started.key).or_default();
            task.did.add(&started.did);
            task.is_done = is_done && (is_new || task.is_done);
            task.was_done = task.is_done;
            task.uses_prefix |= started.uses_prefix;
            task.folders.extend(started.folders);
            failures.extend((!is_done && !started.runs_tool).then_some(started.missed));
        }
        outside.retain(|path, _| !path.ancestors().any(|it| self.written_outside.contains_key(it)));
        // nvcc lists the temporary folder that it writes in, to clear up there.
        for folder in self.written_outside.keys().filter_map(|path| path.parent()) {
            outside.entry(folder.to_owned()).and_modify(|seen| seen.is_listed = false);
        }
        self.recording
    }

    fn accesses(&mut self, role: Role) -> Option<&mut Accesses> {
        match role {
            Role::Script => Some(&mut self.pending),
            Role::Make | Role::Ninja => Some(&mut self.recording.trace.tool),
            Role::Task(index) => Some(&mut self.tasks[index].did),
            Role::Bookkeeper => None,
        }
    }
}

impl Observer for Recorder<'_> {
    fn call(&mut self, thread: Thread, call: Syscall) -> bool {
        let root = *self.root.get_or_insert(thread);
        match call {
            Syscall::ChangeFolder => self.has_begun |= thread == root,
            _ if !self.has_begun => {}
            Syscall::Exit(status) => self.exit(thread, status),
            Syscall::Execute(path, address) => self.execute(thread, &path, address),
            Syscall::File(access, path) => {
                let process = self.process_of(thread, 0);
                match access {
                    Access::Read | Access::Probe | Access::List => {
                        self.read(process, access, &path)
                    }
                    _ => return self.write(process, access, &path),
                }
            }
        }
        true
    }

    fn missed(&mut self) {
        self.recording.is_incomplete |= self.has_begun;
    }

    fn tick(&mut self) -> bool {
        (self.tick)()
    }
}
