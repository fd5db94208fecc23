//! The packages in Python's folders, each with a digest that changes when its contents do.
//!
//! An installer's `RECORD` has the hash of each file. So a file is read only if it is newer than
//! that list, and a package that is touched or installed anew with the same contents keeps its digest.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::LazyLock;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use regex::Regex;
use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};

use super::installation::SearchedFolder;
use crate::host::{Digest, Sorting, files, glob, look};

/// The most files of one package that are looked at: its code first, from the top down.
const MOST_OF_A_PACKAGE: usize = 3_000;
/// The most packages whose files are looked at.
const MOST_IMPORTED: usize = 64;
/// A larger file is told by its size.
const LARGEST_READ: u64 = 4 << 20;
const LARGEST_RECORD: u64 = 32 << 20;
/// Python imports these as it starts.
const ALWAYS_IMPORTED: [&str; 2] = ["sitecustomize", "usercustomize"];

/// What is installed for an interpreter.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Inventory {
    /// The version of each package, by its name.
    pub packages: BTreeMap<String, String>,
    /// A digest of each package and each loose module that is not the system's.
    pub contents: BTreeMap<String, String>,
}

/// One package or module that is not as it was.
#[derive(Debug, PartialEq)]
pub struct Difference {
    pub text: String,
    pub is_addition: bool,
}

/// One look at the folders of an interpreter.
struct Survey {
    found: Inventory,
    /// The top-level modules whose files are to be looked at.
    imports: BTreeSet<String>,
    /// How many more packages that is done for.
    room: usize,
}

impl Inventory {
    /// `conda` is the prefix of a conda environment, which also has packages that are not Python's.
    pub fn take(folders: &[SearchedFolder], conda: Option<&Path>, imports: &[String]) -> Self {
        let imports = imports.iter().cloned().chain(ALWAYS_IMPORTED.map(String::from)).collect();
        let mut survey = Survey { found: Self::default(), imports, room: MOST_IMPORTED };
        let others = folders.iter().filter(|it| !it.is_site && !is_of_the_system(&it.path));
        survey.follow_imports(&Vec::from_iter(others.map(|it| it.path.as_path())));
        folders.iter().for_each(|folder| survey.read_folder(folder));
        conda.inspect(|prefix| survey.read_conda(prefix));
        survey.found
    }

    /// What has become of these packages in `now`.
    pub fn differences(&self, now: &Self) -> Vec<Difference> {
        let names = BTreeSet::from_iter(self.contents.keys().chain(now.contents.keys()));
        let difference = |name: &String| {
            let [before, after] = [self, now].map(|it| it.packages.get(name));
            let titled = |version: Option<&String>| match version {
                Some(version) => format!("{name} {version}"),
                None => name.clone(),
            };
            let [was, is] = [self, now].map(|it| it.contents.get(name));
            let is_addition = was.is_none() && before.is_none();
            let text = match before.zip(after) {
                Some((before, after)) if before != after => {
                    format!("{name} {before} is now {after}")
                }
                _ if was == is => return None,
                _ if is_addition => format!("{} was added", titled(after)),
                _ if is.is_none() && after.is_none() => format!("{} was removed", titled(before)),
                _ => format!("{} has other contents", titled(before)),
            };
            Some(Difference { text, is_addition })
        };
        names.into_iter().filter_map(difference).collect()
    }
}

/// Each kind of node may have its own copy of these.
pub(super) fn is_of_the_system(path: &Path) -> bool {
    let is_foreign =
        || path.metadata().is_ok_and(|it| it.uid() != rustix::process::geteuid().as_raw());
    look::is_of_the_system(path)
        || (["/usr/local", "/opt"].iter().any(|top| path.starts_with(top)) && is_foreign())
}

impl Survey {
    /// Notes the imported modules that lie in `folders`, and those that these import in turn.
    fn follow_imports(&mut self, folders: &[&Path]) {
        static IMPORT: LazyLock<Regex> = LazyLock::new(|| {
            Regex::new(r"(?m)^[ \t]*(?:from +([A-Za-z0-9_]+)|import +([A-Za-z0-9_., ]+))")
                .expect("the pattern is valid")
        });
        let listed = Vec::from_iter(folders.iter().map(|it| (it, glob::names_in(it))));
        let mut waiting = VecDeque::from_iter(self.imports.iter().cloned());
        while let Some(module) = waiting.pop_front().filter(|_| self.room > 0) {
            let found = listed.iter().find_map(|(folder, names)| {
                let is_it = |name: &&String| {
                    **name == module || (is_code(name) && module_of(name) == module)
                };
                names.iter().find(is_it).map(|name| (folder, name))
            });
            let Some((folder, name)) = found else { continue };
            let mut inner = BTreeSet::new();
            let digest = self.digest_of_code(folder, name, |text| {
                for found in IMPORT.captures_iter(text) {
                    let list = found.get(1).or(found.get(2)).map_or("", |it| it.as_str());
                    let names = list.split(',').filter_map(|it| it.trim().split(['.', ' ']).next());
                    inner.extend(names.map(String::from));
                }
            });
            self.found.contents.extend(digest.map(|digest| (label(name), digest)));
            waiting.extend(inner.into_iter().filter(|it| self.imports.insert(it.clone())));
        }
    }

    fn read_folder(&mut self, SearchedFolder { path: folder, is_site }: &SearchedFolder) {
        let (names, is_compared) = (glob::names_in(folder), !is_of_the_system(folder));
        let mut owned = BTreeSet::new();
        for name in &names {
            let Some((package, version)) = distribution(folder, name) else { continue };
            let digest = is_compared.then(|| self.digest_of_record(folder, name, &mut owned));
            // Python takes the first that it finds.
            if !self.found.packages.contains_key(&package) {
                self.found.contents.extend(digest.map(|digest| (package.clone(), digest)));
                self.found.packages.insert(package, version);
            }
        }
        for name in names.iter().filter(|it| *is_site && is_compared && !owned.contains(*it)) {
            let is_package =
                || !name.contains('.') && folder.join(name).join("__init__.py").exists();
            let digest = match () {
                () if is_code(name) || name.ends_with(".pth") => {
                    file_state(&folder.join(name), |_| {})
                        .map(|it| Digest::default().add(it).short())
                }
                () if self.imports.contains(name) => self.digest_of_code(folder, name, |_| {}),
                () => is_package().then(String::new),
            };
            digest.map(|digest| self.found.contents.entry(label(name)).or_insert(digest));
        }
    }

    /// Adds the top-level files and folders of the distribution `name` to `owned`.
    fn digest_of_record(
        &mut self,
        folder: &Path,
        name: &str,
        owned: &mut BTreeSet<String>,
    ) -> String {
        let record = folder.join(name).join("RECORD");
        let bytes = files::read_bytes(&record, LARGEST_RECORD).unwrap_or_default();
        let text = String::from_utf8_lossy(&bytes);
        let mut listed = Vec::from_iter(text.lines().filter_map(|line| {
            let mut fields = line.rsplitn(3, ',');
            let (size, hash, path) = (fields.next()?, fields.next()?, fields.next()?);
            // Installers write the scripts, the caches and the notes on a package each in its own way.
            let is_own = !path.starts_with(['/', '.']) && !path.starts_with(name);
            (is_own && !path.ends_with(".pyc") && !path.starts_with("bin/"))
                .then(|| (path.trim_matches('"'), hash, size))
        }));
        listed.order_by_cached_key(|(path, ..)| (!is_code(path), path.matches('/').count(), *path));
        let tops = BTreeSet::from_iter(listed.iter().filter_map(|it| it.0.split('/').next()));
        let is_imported =
            self.room > 0 && tops.iter().any(|it| self.imports.contains(module_of(it)));
        self.room -= usize::from(is_imported);
        owned.extend(tops.into_iter().map(String::from));
        let installed = is_imported.then(|| record.metadata().ok()).flatten();
        let mut digest = Digest::default();
        for (at, (path, hash, size)) in listed.into_iter().enumerate() {
            let file = folder.join(path);
            let actual =
                installed.as_ref().filter(|_| at < MOST_OF_A_PACKAGE).and_then(|installed| {
                    let Ok(now) = file.metadata() else { return Some("absent".to_owned()) };
                    let is_same_size = now.len().to_string() == size;
                    let is_untouched = look::modified(&now) <= look::modified(installed);
                    let is_as_listed = is_same_size && (is_untouched || now.len() > LARGEST_READ);
                    (!is_as_listed || hash.is_empty()).then(|| file_state(&file, |_| {}))?
                });
            digest.add(path).add(actual.as_deref().unwrap_or(hash));
        }
        digest.short()
    }

    /// A digest of the code in the file or folder `name`, if it has any. `read` is given each text.
    fn digest_of_code(
        &mut self,
        folder: &Path,
        name: &str,
        mut read: impl FnMut(&str),
    ) -> Option<String> {
        self.room = self.room.checked_sub(1)?;
        let (mut digest, mut waiting) = (None::<Digest>, VecDeque::from([name.to_owned()]));
        for _ in 0..MOST_OF_A_PACKAGE {
            let Some(entry) = waiting.pop_front() else { break };
            let path = folder.join(&entry);
            if is_code(&entry) {
                let state = file_state(&path, &mut read).unwrap_or_default();
                digest.get_or_insert_default().add(entry).add(state);
                continue;
            }
            // Results and data may lie among the code, and their folders seldom have a module's name.
            let is_wanted =
                |it: &String| is_code(it) || (!it.contains(['.', '-']) && it != "__pycache__");
            let inner = glob::names_in(&path).into_iter().filter(is_wanted);
            waiting.extend(inner.map(|it| format!("{entry}/{it}")));
            waiting.truncate(MOST_OF_A_PACKAGE);
        }
        digest.map(|digest| digest.short())
    }

    /// conda names each package's file `NAME-VERSION-BUILD.json`.
    fn read_conda(&mut self, prefix: &Path) {
        let is_compared = !is_of_the_system(prefix);
        for file in glob::names_in(&prefix.join("conda-meta")) {
            let Some(whole) = file.strip_suffix(".json") else { continue };
            let [_, version, name] = Vec::from_iter(whole.rsplitn(3, '-'))[..] else { continue };
            self.found.packages.entry(normalised(name)).or_insert(version.to_owned());
            if is_compared {
                let digest = self.found.contents.entry(normalised(name)).or_default();
                *digest = Digest::default().add(&*digest).add(whole).short();
            }
        }
    }
}

/// The hash of `file` as `RECORD` writes it, or the size of a large one.
fn file_state(file: &Path, mut read: impl FnMut(&str)) -> Option<String> {
    let length = file.metadata().ok().filter(|it| it.is_file())?.len();
    let Ok(bytes) = files::read_bytes(file, LARGEST_READ) else { return Some(length.to_string()) };
    read(std::str::from_utf8(&bytes).unwrap_or_default());
    Some(format!("sha256={}", BASE64_URL_SAFE_NO_PAD.encode(Sha256::digest(&bytes))))
}

/// The package and the version that the entry `name` of `folder` describes, if it describes one.
fn distribution(folder: &Path, name: &str) -> Option<(String, String)> {
    let stem = name.strip_suffix(".dist-info").or(name.strip_suffix(".egg-info"))?;
    let mut parts = stem.split('-');
    let package = normalised(parts.next()?);
    let stated = || {
        let text = files::read_text(&folder.join(name).join("PKG-INFO"), LARGEST_READ).ok()?;
        text.lines().find_map(|line| Some(line.strip_prefix("Version: ")?.trim().to_owned()))
    };
    Some((package, parts.next().map(String::from).or_else(stated)?))
}

fn normalised(package: &str) -> String {
    package.to_lowercase().replace(['_', '.'], "-")
}

fn is_code(name: &str) -> bool {
    name.ends_with(".py") || name.ends_with(".so")
}

fn module_of(name: &str) -> &str {
    name.split(['.', '/']).next().unwrap_or(name)
}

/// A loose module's name, which no package can have.
fn label(name: &str) -> String {
    if name.contains('.') { name.to_owned() } else { format!("{name}/") }
}
