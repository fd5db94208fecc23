//! Turns the system calls of a build into its trace, and keeps it from writing in the checkout.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::{Accesses, KNOWLEDGE, PathId, Paths, Trace};
use crate::build::outside::{Examined, Seen};
use crate::host::Digest;
use crate::snapshot::{Repository, key_of};
use crate::trace::{Access, Call, Observer, Thread};

/// Enough of `Recording::above_copy` for a hint.
const MOST_ABOVE: usize = 1000;

/// The folders that matter to one build, each without links in its path.
#[derive(Clone)]
pub struct Places {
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
    /// Its paths start with those of the earlier trace.
    pub(super) trace: Trace,
    /// The files that it added to, or changed in place, without first writing them from nothing.
    pub(super) extended: Paths,
    /// The tasks that failed by themselves, each with the earlier outputs that it looked for in vain.
    pub(super) failures: Vec<Paths>,
    /// The files in the tree that make read.
    pub(super) makefiles: Paths,
    /// The programs in the tree that it ran.
    pub(super) executed: Paths,
    pub outside: BTreeMap<PathBuf, Seen>,
    pub programs: BTreeSet<PathBuf>,
    /// The first write in the checkout that was refused.
    pub refused: Option<PathBuf>,
    /// What it looked for in vain above its copy: how many folders up, and the path from there.
    pub above_copy: Vec<(usize, PathBuf)>,
    /// Some calls could not be read.
    pub is_incomplete: bool,
    /// It ran a setuid program, which gains no rights while it is traced.
    pub needs_privilege: bool,
}

/// On whose account a process acts.
#[derive(Clone, Copy, PartialEq)]
enum Role {
    Script,
    Make,
    Ninja,
    Task(usize),
    Bookkeeper,
}

#[derive(Clone, Copy)]
struct Process {
    id: Thread,
    parent: Thread,
    role: Role,
    is_version_control: bool,
    /// It runs make, whatever its role.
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
    /// It started another make, whose failure is then its own too.
    runs_tool: bool,
}

#[derive(Clone, Copy)]
enum Place {
    Tree(PathId),
    Prefix,
    Outside,
    Unimportant,
}

pub struct Recorder<'a> {
    places: Places,
    /// The copy's own `.git`, from the tree's folder.
    repository: String,
    tick: Box<dyn FnMut() -> bool + Send + 'a>,
    recording: Recording,
    /// The script loads its modules first, and then enters the tree.
    has_begun: bool,
    root: Option<Thread>,
    threads: HashMap<Thread, Process>,
    tasks: Vec<StartedTask>,
    /// What the script has done since the last task began.
    pending: Accesses,
    /// The files that earlier builds in the tree used, and those that they wrote.
    expected: Paths,
    written_earlier: Paths,
    written: HashSet<PathId>,
    /// Each path as it was named: where it is, and what is there. Lustre takes long to say.
    known: BTreeMap<PathBuf, (Place, Option<Examined>)>,
    real_folders: BTreeMap<PathBuf, PathBuf>,
    written_outside: HashMap<PathBuf, Role>,
    /// For each path outside, who looked at it, unless several did.
    sole_readers: HashMap<PathBuf, Option<Role>>,
}

impl<'a> Recorder<'a> {
    pub fn new(places: Places, earlier: &Trace, tick: impl FnMut() -> bool + Send + 'a) -> Self {
        let trace = Trace { paths: earlier.paths.clone(), ..Trace::default() };
        Self {
            repository: format!("{}/{}", places.copy, Repository::FOLDER),
            places,
            tick: Box::new(tick),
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

    /// `has_succeeded` is said of the whole build, in which a task may be allowed to fail.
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

    fn process_of(&mut self, thread: Thread, depth: usize) -> Process {
        if let Some(known) = self.threads.get(&thread) {
            return *known;
        }
        let (id, parent) = thread.process_and_parent().unwrap_or((thread, thread));
        let of_script =
            Process { id, parent, role: Role::Script, is_version_control: false, is_make: false };
        let is_top = parent == thread || parent.0 <= 1 || parent.0 as u32 == std::process::id();
        let process = match id == thread {
            false => self.process_of(id, depth),
            true if is_top || depth > 256 => of_script,
            true => Process { id, parent, ..self.process_of(parent, depth + 1) },
        };
        self.threads.insert(thread, process);
        process
    }

    fn accesses(&mut self, role: Role) -> Option<&mut Accesses> {
        match role {
            Role::Script => Some(&mut self.pending),
            Role::Make | Role::Ninja => Some(&mut self.recording.trace.tool),
            Role::Task(index) => Some(&mut self.tasks[index].did),
            Role::Bookkeeper => None,
        }
    }

    fn real_folder(&mut self, folder: &Path) -> PathBuf {
        if let Some(real) = self.real_folders.get(folder) {
            return real.clone();
        }
        match (folder.canonicalize(), folder.parent()) {
            (Ok(real), _) => self.real_folders.entry(folder.to_owned()).or_insert(real).clone(),
            (Err(_), Some(above)) => match folder.file_name() {
                Some(name) => self.real_folder(above).join(name),
                None => self.real_folder(above).parent().unwrap_or(above).to_owned(),
            },
            (Err(_), None) => folder.to_owned(),
        }
    }

    /// `path` without links in its folders and, if it `follows`, in its last part.
    fn real(&mut self, path: &Path, follows: bool) -> PathBuf {
        let Some((folder, name)) = path.parent().zip(path.file_name()) else {
            return self.real_folder(path);
        };
        let real = self.real_folder(folder).join(name);
        if follows && real.is_symlink() { real.canonicalize().unwrap_or(real) } else { real }
    }

    fn place_of(&mut self, real: &Path) -> Place {
        let Places { tree, prefix, stores, .. } = &self.places;
        match real.strip_prefix(tree).map(key_of) {
            // The copy of a repository counts as one file.
            Ok(key) if key.starts_with(&format!("{}/", self.repository)) => {
                self.intern(self.repository.clone())
            }
            Ok(key) if matches!(key.split('/').next(), Some("work" | "source")) => self.intern(key),
            _ if real.starts_with(prefix) => Place::Prefix,
            _ if stores.iter().any(|store| real.starts_with(store)) => Place::Unimportant,
            _ if key_of(real).contains("/.git/objects/")
                || !crate::build::outside::can_be_input(real) =>
            {
                Place::Unimportant
            }
            _ => Place::Outside,
        }
    }

    fn intern(&mut self, key: String) -> Place {
        Place::Tree(self.recording.trace.paths.insert_full(key).0)
    }

    fn look_up(&mut self, path: &Path) -> (Place, Option<Examined>) {
        // A file that was absent may have been written since, under any of its names.
        match self.known.get(path) {
            Some((Place::Tree(id), None)) if self.written.contains(id) => {}
            Some(known) => return *known,
            None => {}
        }
        let real = self.real(path, true);
        let place = self.place_of(&real);
        let is_important = !matches!(place, Place::Prefix | Place::Unimportant);
        let found = (place, is_important.then(|| Examined::of(&real)).flatten());
        if matches!(place, Place::Unimportant) && self.recording.above_copy.len() < MOST_ABOVE {
            let tops = self.places.tree.ancestors().zip(1..=3);
            let mut inside =
                tops.filter_map(|(top, levels)| Some((levels, real.strip_prefix(top).ok()?)));
            let above = inside.next().filter(|_| !real.ends_with(".git") && !real.exists());
            self.recording.above_copy.extend(above.map(|(levels, path)| (levels, path.to_owned())));
        }
        self.known.insert(path.to_owned(), found);
        found
    }

    fn read(&mut self, process: Process, access: Access, path: &Path) {
        let (role, (place, found)) = (process.role, self.look_up(path));
        if let (Place::Tree(id), Some(_), Access::Read, true) =
            (place, found, access, process.is_make)
        {
            self.recording.makefiles.insert(id);
        }
        let is_source_of_task = matches!((role, place), (Role::Task(_), Place::Tree(id))
            if !self.written.contains(&id) && !self.written_earlier.contains(&id));
        match (place, found) {
            (Place::Tree(id), found) if process.is_version_control && !self.is_repository(id) => {
                let is_its_own = self.recording.trace.paths[id].contains("/.git");
                if found.is_some_and(|it| !it.is_folder) && !is_its_own {
                    let state = format!("{}/{}", self.places.copy, Repository::STATE);
                    let id = self.recording.trace.paths.insert_full(state).0;
                    self.accesses(role).map(|did| did.reads.insert(id));
                }
            }
            (Place::Tree(id), None) => {
                self.recording.trace.absent.insert(id);
                if let (Role::Task(index), Access::Read) = (role, access) {
                    self.tasks[index].missed.extend(self.expected.get(&id));
                }
            }
            (Place::Tree(id), Some(_)) if process.is_make && access == Access::List => {
                self.recording.trace.tool.listed.insert(id);
            }
            (Place::Tree(id), Some(found)) => match (access, self.accesses(role)) {
                (Access::List, Some(did)) => drop(did.listed.insert(id)),
                (Access::Read, Some(did)) if !found.is_folder || process.is_version_control => {
                    did.reads.extend([id])
                }
                // A command may act on the size or the rights of a source.
                (_, Some(did)) if is_source_of_task && !found.is_folder => did.reads.extend([id]),
                _ => drop(self.recording.trace.probed.insert(id)),
            },
            (Place::Outside, found) => match self.written_outside.get(path).copied() {
                Some(writer) if writer != role && access == Access::Read => {
                    let id = self.recording.trace.paths.insert_full(key_of(path)).0;
                    self.accesses(writer).map(|did| did.writes.insert(id));
                    self.accesses(role).map(|did| did.reads.insert(id));
                }
                Some(_) => {}
                None => {
                    let reader = self.sole_readers.entry(path.to_owned()).or_insert(Some(role));
                    reader.take_if(|first| *first != role);
                    let seen = self.recording.outside.entry(path.to_owned());
                    let seen = seen.or_insert(Seen { first: found, ..Seen::default() });
                    seen.is_read |= access == Access::Read;
                    seen.is_read_by_make |= access == Access::Read && process.is_make;
                    seen.is_listed |= access == Access::List && !process.is_make;
                    seen.is_listed_by_make |= access == Access::List && process.is_make;
                }
            },
            (Place::Prefix | Place::Unimportant, _) => {}
        }
    }

    fn is_repository(&self, id: PathId) -> bool {
        self.recording.trace.paths[id] == self.repository
    }

    /// Returns whether the write is allowed.
    fn write(&mut self, process: Process, access: Access, path: &Path) -> bool {
        let is_of_name = matches!(access, Access::Replace | Access::Alter | Access::MakeFolder);
        let real = self.real(path, !is_of_name);
        let is_in = |folders: &[PathBuf]| folders.iter().any(|folder| real.starts_with(folder));
        if is_in(&self.places.guarded) && !is_in(&self.places.unguarded) {
            // `mkdir -p` tries each folder of a path, and Python writes caches wherever it can.
            let is_harmless = real.is_dir() || key_of(&real).contains("/__pycache__");
            self.recording.refused =
                self.recording.refused.take().or((!is_harmless).then_some(real.clone()));
            return self.places.unguarded.iter().any(|inner| inner.starts_with(&real));
        }
        if access == Access::Update {
            self.read(process, Access::Read, path);
        }
        // A link or a folder that comes or goes changes what other paths lead to.
        if is_of_name {
            for top in [path, &real] {
                forget_under(&mut self.known, top);
                forget_under(&mut self.real_folders, top);
            }
        }
        match (self.place_of(&real), process.role) {
            (Place::Prefix, Role::Task(index)) => self.tasks[index].uses_prefix = true,
            (Place::Tree(id), _) if self.is_repository(id) => {}
            (Place::Tree(id), Role::Task(index)) if access == Access::MakeFolder => {
                self.tasks[index].folders.insert(id);
            }
            (Place::Tree(_), _) if matches!(access, Access::Alter | Access::MakeFolder) => {}
            (Place::Tree(id), role) => {
                if self.written.insert(id)
                    && matches!(access, Access::Append | Access::Update)
                    && real.exists()
                {
                    self.recording.extended.insert(id);
                }
                match self.accesses(role).filter(|_| role != Role::Ninja) {
                    Some(did) => did.writes.insert(id),
                    None => self.recording.trace.bookkeeping.insert(id),
                };
            }
            // Of the folders outside, only one that the build makes is its own.
            (Place::Outside, _) if real.is_dir() => {}
            (Place::Outside, role) => {
                self.written_outside.extend([(path.to_owned(), role), (real, role)]);
            }
            (Place::Prefix | Place::Unimportant, _) => {}
        }
        true
    }

    fn execute(&mut self, thread: Thread, path: &Path, address: u64) {
        // The search along `PATH` tries each folder.
        let Some(file) = path.metadata().ok().filter(|file| file.is_file()) else {
            let process = self.process_of(thread, 0);
            return self.read(process, Access::Probe, path);
        };
        self.recording.needs_privilege |=
            file.mode() & libc::S_ISUID != 0 && file.uid() != rustix::process::geteuid().as_raw();
        // A process that was killed has left its number for this one.
        let parent = thread.process_and_parent().map(|(_, parent)| parent);
        if self.threads.get(&thread).is_some_and(|known| Some(known.parent) != parent) {
            self.threads.remove(&thread);
        }
        let mut process = self.process_of(thread, 0);
        let name = path.file_name().and_then(OsStr::to_str).unwrap_or_default();
        process.role = self.role_after(process, thread, name, address);
        // A compiler may split a text so that the name of the prefix is not found in its output.
        if let Role::Task(index) = process.role {
            let prefix = self.prefix_name();
            let names_it = |word: &OsString| word.to_string_lossy().contains(&prefix);
            self.tasks[index].uses_prefix |= thread.arguments_at(address).iter().any(names_it);
        }
        process.is_version_control |= name == KNOWLEDGE.version_control;
        process.is_make = KNOWLEDGE.makes.iter().any(|make| make == name);
        self.threads.insert(process.id, process);
        self.read(process, Access::Read, path);
        match self.look_up(path).0 {
            Place::Tree(id) => drop(self.recording.executed.insert(id)),
            Place::Outside => drop(self.recording.programs.insert(path.to_owned())),
            Place::Prefix | Place::Unimportant => {}
        }
    }

    /// The role of `process` once it runs the program `name`.
    fn role_after(&mut self, process: Process, thread: Thread, name: &str, address: u64) -> Role {
        // Output that does not go to the log is read by the parent, which may do anything with it.
        let is_logged = || thread.open_file(1).is_ok_and(|file| file == self.places.log);
        let is_one_of = |names: &[String]| names.iter().any(|own| own == name);
        let is_bookkeeping = || {
            let own = &KNOWLEDGE.bookkeeping;
            name == own.program
                && (thread.arguments_at(address).iter())
                    .any(|word| own.arguments.iter().any(|known| word == known.as_str()))
        };
        let tool = match () {
            _ if is_one_of(&KNOWLEDGE.makes) => Some(Role::Make),
            _ => is_one_of(&KNOWLEDGE.ninjas).then_some(Role::Ninja),
        };
        match (process.role, tool.filter(|_| is_logged())) {
            (Role::Task(index), Some(tool)) => {
                // What the task has read so far may be in the arguments of this make.
                self.recording.trace.script.reads.extend(&self.tasks[index].did.reads);
                self.tasks[index].runs_tool = true;
                tool
            }
            (_, Some(tool)) => tool,
            _ if is_bookkeeping() => Role::Bookkeeper,
            (Role::Make, None) if !is_logged() => Role::Script,
            (Role::Make | Role::Ninja, None) => self.start_task(thread, address),
            (role, None) => role,
        }
    }

    fn prefix_name(&self) -> String {
        self.places.prefix.file_name().unwrap_or_default().to_string_lossy().into_owned()
    }

    fn start_task(&mut self, thread: Thread, address: u64) -> Role {
        let (mut digest, prefix) = (Digest::default(), self.prefix_name());
        digest.add(key_of(&thread.working_folder().unwrap_or_default()));
        for word in thread.arguments_at(address) {
            digest.add(word.to_string_lossy().replace(&prefix, ""));
        }
        self.recording.trace.script.add(&std::mem::take(&mut self.pending));
        let (key, root) = (digest.short(), Some(thread));
        self.tasks.push(StartedTask { key, root, ..StartedTask::default() });
        Role::Task(self.tasks.len() - 1)
    }

    fn exit(&mut self, thread: Thread, status: i32) {
        let id = self.threads.get(&thread).map_or(thread, |process| process.id);
        self.threads.retain(|_, process| process.id != id);
        if let Some(task) = self.tasks.iter_mut().rfind(|task| task.root == Some(id)) {
            (task.root, task.status) = (None, Some(status));
        }
    }
}

fn forget_under<T>(map: &mut BTreeMap<PathBuf, T>, top: &Path) {
    let from = map.range(top.to_owned()..).map(|(path, _)| path);
    let inside: Vec<PathBuf> = from.take_while(|path| path.starts_with(top)).cloned().collect();
    inside.iter().for_each(|path| drop(map.remove(path)));
}

impl Observer for Recorder<'_> {
    fn call(&mut self, thread: Thread, call: Call) -> bool {
        let root = *self.root.get_or_insert(thread);
        match call {
            Call::ChangeFolder => self.has_begun |= thread == root,
            _ if !self.has_begun => {}
            Call::Exit(status) => self.exit(thread, status),
            Call::Execute(path, address) => self.execute(thread, &path, address),
            Call::File(access, path) => {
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
