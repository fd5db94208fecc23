//! What a build read from outside its source and the store: files, folders, programs and variables.
//! A change to any of it makes the build out of date.

use std::collections::{BTreeMap, BTreeSet};
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::incremental::{Recording, Wildcards, matcher};
use crate::diagnostic::OkOrLog;
use crate::host::{Digest, Environment, Readers, glob, look, secrets};

/// The name of the file, in a tree or in the `.sortie` of a prefix.
pub const FILE: &str = "outside.json";
/// A larger file is known by its size and time alone.
const LARGEST_DIGESTED: u64 = 16 << 20;
/// These change all the time, and hold nothing that goes into a program.
const NEVER_INPUTS: [&str; 6] = ["/proc", "/sys", "/dev", "/run", "/etc", "/var/run"];

pub fn can_be_input(path: &Path) -> bool {
    path.starts_with("/dev/shm") || !NEVER_INPUTS.iter().any(|folder| path.starts_with(folder))
}

/// What `stat` says of a path. The times are in nanoseconds.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct FileStatus {
    pub is_folder: bool,
    inode: u64,
    size: u64,
    modified: i64,
    changed: i64,
}

/// What a build did with one path.
#[derive(Debug, Default)]
pub struct PathUse {
    /// The status of the path when the build first used it.
    pub first: Option<FileStatus>,
    pub is_read: bool,
    pub is_read_by_make: bool,
    pub is_listed: bool,
    pub is_listed_by_make: bool,
}

/// All that one build read outside its source and the store, as it was then.
#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct OutsideInputs {
    /// A small file also has a digest of its contents, since another node's copy has other times.
    files: BTreeMap<PathBuf, (FileStatus, Option<String>)>,
    /// For each folder, its time and the names that the build did not find there.
    absent: BTreeMap<PathBuf, (Option<i64>, BTreeSet<String>)>,
    /// A digest of the names in each folder that was listed, or of those that the wildcards match.
    listed: BTreeMap<PathBuf, (String, Option<Wildcards>)>,
    /// For a build that was not traced, a fingerprint of each folder that it is likely to have read.
    looks: BTreeMap<PathBuf, Option<String>>,
    /// The programs that were found on `PATH`.
    programs: BTreeSet<PathBuf>,
    /// A digest of the `PATH` on which the programs were found.
    search_path: String,
    /// The variables that the build may have read, and a digest of each that was set.
    variables: BTreeSet<String>,
    values: BTreeMap<String, String>,
    /// A file that changed while the build ran.
    unsteady: Option<PathBuf>,
}

/// The variables of a build: once its modules are loaded, and as its script has them.
pub struct Environments<'a> {
    pub loaded: &'a Environment,
    pub whole: Environment,
}

impl FileStatus {
    pub fn of(path: &Path) -> Option<Self> {
        Self::try_of(path).ok()
    }

    fn try_of(path: &Path) -> std::io::Result<Self> {
        let it = path.metadata()?;
        Ok(Self {
            is_folder: it.is_dir(),
            inode: it.ino(),
            size: it.len(),
            modified: look::modified(&it),
            changed: look::changed(&it),
        })
    }
}

fn digest_of_file(path: &Path) -> Option<String> {
    let digest = Digest::of_file(path).ok_or_log().filter(|_| path.is_file())?;
    Some(digest[..32].to_owned())
}

fn digest_of_names(folder: &Path, wildcards: &Option<Wildcards>) -> String {
    let matches = wildcards.as_ref().map(matcher);
    // Python adds its cache to any folder that it imports from.
    let counts =
        |name: &&String| *name != "__pycache__" && matches.as_ref().is_none_or(|it| it(name));
    Digest::default().add_all(glob::names_in(folder).iter().filter(counts)).short()
}

fn digest_of_value(environment: &Environment, name: &str) -> Option<String> {
    let value = environment.raw(name)?;
    let digest = Digest::default().add(name).add(value).short();
    // A longer digest of a password could be used to find it.
    Some(if secrets::mask_value(name, value) == value { digest } else { digest[..4].to_owned() })
}

impl OutsideInputs {
    /// Adds what `recording` saw. `with_system` is false where the operating system's own files
    /// are not to count, as when another kind of node will compare them.
    pub fn add(
        &mut self,
        recording: &Recording,
        wildcards: &Wildcards,
        with_system: bool,
        environments: &Environments,
    ) {
        let is_wanted = |path: &&PathBuf| {
            path.to_str().is_some() && (with_system || !look::is_of_the_system(path))
        };
        for (path, seen) in recording.outside.iter().filter(|(path, _)| is_wanted(path)) {
            let is_own = !look::is_of_the_system(path);
            if self.files.contains_key(path) || !(seen.is_read || is_own) {
                continue;
            }
            match (seen.first, FileStatus::of(path)) {
                (Some(_), None) => {}
                (None, None) if is_own => self.add_absent(path),
                (None, None) => {}
                (_, Some(now)) if now.is_folder => {
                    // make lists the folder of every file that it is told of.
                    let patterns = (!seen.is_listed).then(|| wildcards.clone());
                    let counts =
                        seen.is_listed || (seen.is_listed_by_make && !wildcards.is_empty());
                    if is_own && counts {
                        let digest = digest_of_names(path, &patterns);
                        self.listed.insert(path.clone(), (digest, patterns));
                    }
                }
                (first, Some(now)) => {
                    let differs =
                        |it: FileStatus| (it.size, it.modified) != (now.size, now.modified);
                    if seen.is_read && first.is_some_and(differs) {
                        self.unsteady = Some(path.clone());
                    }
                    let is_small = seen.is_read && is_own && now.size <= LARGEST_DIGESTED;
                    let digest = is_small.then(|| digest_of_file(path)).flatten();
                    self.files.insert(path.clone(), (now, digest));
                }
            }
        }
        let is_found =
            |path: &&PathBuf| found_for(path, &environments.whole).as_ref() == Some(*path);
        let programs = recording.programs.iter().filter(|path| path.to_str().is_some());
        self.programs.extend(programs.filter(is_found).cloned());
        self.search_path = digest_of_value(environments.loaded, "PATH").unwrap_or_default();
    }

    fn add_absent(&mut self, path: &Path) {
        // The time of the nearest folder that exists covers all that is absent below it.
        let top = path.ancestors().take_while(|above| !above.exists()).last().unwrap_or(path);
        let Some((folder, name)) = top.parent().zip(top.file_name()) else { return };
        let time = FileStatus::of(folder).map(|it| it.changed);
        let (noted, names) =
            self.absent.entry(folder.to_owned()).or_insert((time, BTreeSet::new()));
        let rest = path.strip_prefix(folder).unwrap_or(Path::new(name));
        names.insert(rest.to_string_lossy().into_owned());
        noted.take_if(|noted| Some(*noted) != time);
    }

    /// Notes whole folders, for a build that was not traced.
    pub fn add_folders(&mut self, folders: impl Iterator<Item = PathBuf>) {
        let folders = folders
            .filter(|it| it.is_absolute() && it.parent().is_some() && !look::is_of_the_system(it));
        self.looks.extend(folders.map(|folder| (folder.clone(), look::at(&folder))));
    }

    pub fn add_variables(&mut self, names: BTreeSet<String>, environments: &Environments) {
        self.variables.extend(names);
        let environment = environments.loaded;
        let value = |name: &String| Some((name.clone(), digest_of_value(environment, name)?));
        self.values = self.variables.iter().filter_map(value).collect();
    }

    /// Replaces what a compute node saw by what this node sees, once a job has found the build up to
    /// date. A login node may have other variables, and lack some files.
    pub fn adopt(&mut self, environments: &Environments) {
        self.add_variables(BTreeSet::new(), environments);
        self.search_path = digest_of_value(environments.loaded, "PATH").unwrap_or_default();
        self.files.retain(|path, _| path.exists());
        self.listed.retain(|path, _| path.exists());
    }

    /// The names of the variables that the build may have read.
    pub fn variables(&self) -> impl Iterator<Item = &str> {
        self.variables.iter().map(String::as_str)
    }

    /// Each small file of the user's or the site's that the build read, with the start of its SHA-256. A
    /// tool's hidden settings go into no program.
    pub fn files_read(&self) -> impl Iterator<Item = (&PathBuf, &String)> {
        let is_hidden = |path: &Path| {
            path.iter().any(|it| it.as_encoded_bytes().starts_with(b".") && it != "..")
        };
        let digested =
            self.files.iter().filter_map(|(path, (_, digest))| Some((path, digest.as_ref()?)));
        digested.filter(move |(path, _)| !is_hidden(path))
    }

    pub fn has_run(&self, program: &str) -> bool {
        self.programs.iter().any(|path| path.ends_with(program))
    }

    /// Who may read all those files.
    pub fn readers(&self) -> Readers {
        self.files_read().map(|(path, _)| Readers::of(path)).fold(Readers::All, Readers::and)
    }

    /// The first thing that is no longer as the build found it.
    pub fn first_change(&self, environments: &Environments) -> Option<String> {
        let has_other_value = |name: &&str| {
            self.variables.contains(*name)
                && digest_of_value(environments.loaded, name).as_ref() != self.values.get(*name)
        };
        let mut names = environments.loaded.names().chain(self.values.keys().map(String::as_str));
        let variable = names.find(has_other_value).map(|name| format!("${name}"));
        variable.or_else(|| self.changed_path(environments).map(|path| path.display().to_string()))
    }

    fn changed_path(&self, environments: &Environments) -> Option<PathBuf> {
        let has_changed = |path: &Path, then: &FileStatus, digest: &Option<String>| {
            match FileStatus::try_of(path) {
                // A colleague's build has read files in that colleague's home.
                Err(error) => error.kind() != ErrorKind::PermissionDenied,
                Ok(now) if now == *then => false,
                Ok(now) if digest.is_some() => {
                    now.size != then.size || digest_of_file(path) != *digest
                }
                Ok(now) => (now.size, now.modified) != (then.size, then.modified),
            }
        };
        let file =
            || self.files.iter().find(|(path, (then, digest))| has_changed(path, then, digest));
        let new = || {
            let is_touched = |folder: &Path, time: &Option<i64>| {
                FileStatus::of(folder).map(|it| it.changed) != *time
            };
            let touched = self.absent.iter().filter(|(folder, (time, _))| is_touched(folder, time));
            let mut paths =
                touched.flat_map(|(folder, (_, names))| names.iter().map(|name| folder.join(name)));
            paths.find(|path| path.exists())
        };
        let listed = || {
            self.listed.iter().find(|(path, (then, wildcards))| {
                digest_of_names(path, wildcards) != *then && path.read_dir().is_ok()
            })
        };
        let looked = || self.looks.iter().find(|(path, then)| look::at(path) != **then);
        let program = || {
            let is_new_path = digest_of_value(environments.loaded, "PATH").unwrap_or_default()
                != self.search_path;
            let real = |path: &Path| path.canonicalize().ok();
            self.programs.iter().filter(|_| is_new_path).find(|path| {
                found_for(path, &environments.whole).is_some_and(|now| real(&now) != real(path))
            })
        };
        (self.unsteady.as_ref().or_else(|| Some(file()?.0)).cloned()).or_else(new).or_else(|| {
            listed().map(|(path, _)| path).or_else(|| Some(looked()?.0)).or_else(program).cloned()
        })
    }
}

/// Where `environment` finds a program of the name that `path` has.
fn found_for(path: &Path, environment: &Environment) -> Option<PathBuf> {
    environment.which(path.file_name()?.to_str()?)
}
