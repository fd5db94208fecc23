//! What each call keeps beside its runs so that they can be repeated, and when `clean` may remove it.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use regex::Regex;
use serde::{Deserialize, Serialize};

use crate::build::{Installed, is_for_compilers, is_volatile};
use crate::diagnostic::{OkOrLog, Result, console};
use crate::host::files::{self, Versioned};
use crate::host::{Digest, Document, Environment, Lock, Sorting, glob, mark, secrets, stand_in};
use crate::modules::loaded_in;
use crate::recipe::FILE_NAME;
use crate::record::{Run, WatchKind};
use crate::run::Draft;
use crate::run::compose::Composer;
use crate::snapshot::{self, LATEST_FILES, key_of, path_of};

/// The folder, inside a project's folder of runs. Only its owner can enter it.
pub const FOLDER: &str = ".kept";

/// All that one call has kept. Its paths are the user's own, and never those of a stand-in.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Kept {
    pub surroundings: Surroundings,
    /// Each source folder, with the file that lists it.
    pub sources: BTreeMap<String, String>,
    /// The file that lists the single files, such as the lock file.
    pub singles: Option<String>,
    /// The paths by which the recipe reaches a source folder through a link.
    pub aliases: BTreeMap<String, String>,
    /// The hidden and ignored files that the builds read. Of a build that was not traced, all such code.
    pub personal_reads: BTreeSet<String>,
    pub inputs: Vec<KeptInput>,
    /// Each template before it was filled in, and its mode.
    pub templates: BTreeMap<String, (String, u32)>,
    /// The names of all the listings and their packs.
    pub uses: BTreeSet<String>,
}

/// The recipe of a call, and what its shell and its folders were like.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Surroundings {
    pub recipe: String,
    /// A secret in the recipe is masked: one in an address or, if it came from an archive, any.
    pub is_masked: bool,
    pub home: Option<PathBuf>,
    /// The top of the git repository that the project lay in.
    pub repository: Option<PathBuf>,
    pub shell_modules: Vec<String>,
    /// The variables that the recipe names or that the builds read, unless they look like secrets.
    pub variables: BTreeMap<String, Option<String>>,
    /// The files outside the sources that the builds read, each with the start of its SHA-256.
    pub read_by_builds: BTreeMap<PathBuf, String>,
    /// In an archive, a digest stands for the value of each variable that was set.
    pub variable_digests: BTreeMap<String, String>,
    /// A build has run git.
    pub asks_git: bool,
    /// The repositories and installations on this machine that the build used where they lie.
    pub in_place: BTreeSet<PathBuf>,
    /// The user's files are as a rule open to others, so that one which is not is meant to be private.
    pub is_open: bool,
}

impl Surroundings {
    /// The keys and the texts of the recipe, without those of other jobs than `job`.
    pub fn texts_for(&self, job: &str) -> Vec<(String, String)> {
        let document = Document::parse("", &self.recipe).unwrap_or_default();
        let overlays = document.tables("on").unwrap_or_default().into_iter().map(|(_, it)| it);
        let parts = overlays.chain([document]).flat_map(|it| {
            let own = it.table("job").and_then(|jobs| jobs.table(job)).unwrap_or_default();
            [it.without(&["job", "on"]), own]
        });
        let owned = |(key, text): (&str, &str)| (key.to_owned(), text.to_owned());
        parts.flat_map(|it| Vec::from_iter(it.strings().into_iter().map(owned))).collect()
    }

    /// The variables that the recipe names only for other jobs than `job`.
    pub fn variables_of_others(&self, job: &str) -> BTreeSet<&str> {
        let texts = self.texts_for(job);
        let own = BTreeSet::from_iter(texts.iter().flat_map(|(_, text)| variables_in(text)));
        variables_in(&self.recipe).filter(|it| !own.contains(it) && !is_for_compilers(it)).collect()
    }
}

/// An input, and its frozen copy by the path from the folder of those.
#[derive(Serialize, Deserialize)]
pub(super) struct KeptInput {
    pub from: String,
    pub digest: String,
    pub copy: String,
    /// The mode of the original, since that of the copy also follows the folders above.
    pub mode: u32,
}

impl Kept {
    pub fn of(run: &Run) -> Result<Option<Self>> {
        let file = |name| run.dir.with_file_name(FOLDER).join(name);
        run.record.kept.as_ref().map(|name| files::read_json(&file(name))).transpose()
    }

    /// Returns the file's name.
    fn write_in(&self, folder: &Path) -> Result<String> {
        let bytes = Versioned::compact_json(self)?;
        let name = format!("{}.json", &Digest::of_bytes(&bytes)[..32]);
        if !folder.join(&name).exists() {
            files::write_atomic(&folder.join(&name), bytes)?;
        }
        Ok(name)
    }
}

/// Keeps what `run` has kept, with the `recipe` that holds its new goal. Returns the name for its record.
pub(in crate::run) fn keep_with_recipe(run: &Run, recipe: &str) -> Result<Option<String>> {
    let Some(mut kept) = Kept::of(run)? else { return Ok(None) };
    kept.surroundings.recipe = secrets::mask_addresses(recipe).into_owned();
    kept.surroundings.is_masked = kept.surroundings.recipe != recipe;
    kept.write_in(&run.dir.with_file_name(FOLDER)).map(Some)
}

fn original_key(path: &Path) -> String {
    key_of(&stand_in::plain(&stand_in::original(path)))
}

fn personal_reads(package: &Installed) -> Vec<String> {
    let Some(frozen) = &package.frozen else { return Vec::new() };
    let (root, listing) = (&frozen.source.snapshot.root, &frozen.source.snapshot.listing);
    let is_personal = |it: &&String| *it != ".gitignore" && listing.personal_depth(it).is_some();
    let files = listing.entries.iter().filter(|(_, it)| **it != snapshot::SourceEntry::Folder);
    let mut names = Vec::from_iter(files.map(|(name, _)| name).filter(is_personal));
    // A trace may be large, so it is read only if something depends on it.
    let read = (!names.is_empty()).then(|| package.files_read()).flatten();
    match read.map(HashSet::<String>::from_iter) {
        Some(read) => names.retain(|name| read.contains(*name)),
        None => names.retain(|name| secrets::is_code(Path::new(name))),
    }
    names.into_iter().map(|name| original_key(&root.join(path_of(name)))).collect()
}

fn mode_of(path: &Path) -> u32 {
    path.metadata().map_or(0o644, |file| file.mode() & 0o777)
}

fn umask_lets_others_read() -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| line.strip_prefix("Umask:"));
    mask.and_then(|it| u32::from_str_radix(it.trim(), 8).ok()).is_none_or(|it| it & 0o044 != 0o044)
}

fn variables_in(text: &str) -> impl Iterator<Item = &str> {
    static NAMED: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"\$\{?([A-Za-z_][A-Za-z0-9_]*)").expect("the tests use it"));
    NAMED.captures_iter(text).filter_map(|it| Some(it.get(1)?.as_str()))
}

fn variables_of(texts: &[&str], shell: &Environment) -> BTreeMap<String, Option<String>> {
    let named = texts.iter().flat_map(|text| variables_in(text));
    let names = named.chain(shell.names().filter(|it| is_for_compilers(it)));
    let is_harmless = |name: &&str| {
        let value = shell.raw(name).unwrap_or("a value");
        !is_volatile(name) && !name.ends_with("PATH") && secrets::mask_value(name, value) == value
    };
    names.filter(is_harmless).map(|it| (it.to_owned(), shell.raw(it).map(str::to_owned))).collect()
}

impl Composer<'_> {
    /// Keeps what `drafts` are made from, and notes that in them. A second call finds it all there, and
    /// is quick. A failure stops no run.
    pub(in crate::run) fn keep(&self, drafts: &mut [Draft]) {
        if self.workspace.recipe.builtin_job.is_some() {
            return;
        }
        match self.write_kept(drafts) {
            Ok(name) => drafts.iter_mut().for_each(|it| it.record.kept = Some(name.clone())),
            Err(error) => console::note_once(format!(
                "`sortie rerun` may not be able to repeat this: {}",
                error.message()
            )),
        }
    }

    fn write_kept(&self, drafts: &[Draft]) -> Result<String> {
        // A run that is rebuilt stays where it is, also after its checkout has moved.
        let beside_runs = drafts.first().map(|draft| draft.dir.with_file_name(FOLDER));
        let folder = beside_runs.unwrap_or_else(|| self.workspace.runs_folder().join(FOLDER));
        mark::create_private(&folder)?;
        let mut kept = Kept { surroundings: self.surroundings(), ..Kept::default() };
        for snapshot in self.builder.frozen().map(|frozen| &frozen.source.snapshot) {
            let names = snapshot.keep_in(&folder)?;
            kept.sources.insert(original_key(&snapshot.root), names[0].clone());
            kept.uses.extend(names);
        }
        let mut singles = self.own_programs(drafts);
        for same in self.job_software.chunk_by(|a, b| a.number == b.number) {
            singles.extend(self.builder.files_behind(&same[0].software));
            kept.personal_reads.extend(same[0].software.packages.iter().flat_map(personal_reads));
            let aliases = self.builder.linked_sources(&same[0].software);
            kept.aliases.extend(aliases.iter().map(|(a, b)| (original_key(a), original_key(b))));
        }
        let is_too_large =
            |it: &Path| it.metadata().is_ok_and(|it| it.len() > snapshot::LARGEST_KEPT);
        let in_place = singles.iter().filter(|it| it.is_dir() || is_too_large(it));
        kept.surroundings.in_place = in_place.map(|it| original_key(it).into()).collect();
        let names = snapshot::keep_files(&singles, &folder)?;
        kept.singles = names.first().cloned();
        kept.uses.extend(names);
        for (from, digest, copy) in self.inputs.copies() {
            let (digest, copy, mode) = (digest.to_owned(), key_of(copy), mode_of(from));
            kept.inputs.push(KeptInput { from: original_key(from), digest, copy, mode });
        }
        kept.inputs.order_by(|a, b| (&a.from, &a.copy).cmp(&(&b.from, &b.copy)));
        let template =
            |(path, text): (&PathBuf, &String)| (original_key(path), (text.clone(), mode_of(path)));
        kept.templates = self.inputs.templates().iter().map(template).collect();
        kept.write_in(&folder)
    }

    fn surroundings(&self) -> Surroundings {
        let (recipe, shell) = (&self.workspace.recipe, self.workspace.environment);
        let earlier = self.workspace.rerun.as_ref().map(|rerun| &rerun.surroundings);
        let typed = self.options.arguments.join(" ");
        let repository = recipe.root.ancestors().find(|it| it.join(".git").exists());
        let text = secrets::mask_addresses(&recipe.text).into_owned();
        let software = self.job_software.chunk_by(|a, b| a.number == b.number);
        let packages = software.flat_map(|same| &same[0].software.packages);
        let packages = HashMap::<_, _>::from_iter(packages.map(|it| (&it.prefix, it)));
        let outside = Vec::from_iter(packages.into_values().filter_map(|it| it.read_outside()));
        let of_builds =
            outside.iter().flat_map(|it| it.variables()).map(|name| format!("${name} "));
        let read = outside.iter().flat_map(|it| it.files_read());
        let read = read.filter(|(path, _)| stand_in::around(path).is_none());
        let today = Surroundings {
            asks_git: outside.iter().any(|it| it.has_run("git")),
            read_by_builds: read.map(|(path, digest)| (path.clone(), digest.clone())).collect(),
            is_masked: text != recipe.text,
            recipe: text,
            home: shell.get("HOME").map(PathBuf::from),
            repository: repository.map(Path::to_owned),
            shell_modules: loaded_in(shell),
            variables: variables_of(&[&recipe.text, &typed, &String::from_iter(of_builds)], shell),
            is_open: umask_lets_others_read()
                || (!recipe.text.is_empty() && mode_of(&recipe.root.join(FILE_NAME)) & 0o044 != 0),
            ..Surroundings::default()
        };
        match earlier.filter(|_| stand_in::around(&recipe.root).is_some()).cloned() {
            Some(Surroundings { is_masked, home, repository, is_open, .. }) => {
                Surroundings { is_masked, home, repository, is_open, ..today }
            }
            None => today,
        }
    }

    /// The programs, libraries and profilers in the project that the runs use where they lie.
    fn own_programs(&self, drafts: &[Draft]) -> BTreeSet<PathBuf> {
        let root = &self.workspace.recipe.root;
        let watched = drafts.iter().flat_map(|draft| &draft.record.watched);
        let used = watched.filter(|it| matches!(it.kind, WatchKind::Program | WatchKind::Library));
        let paths = BTreeSet::from_iter(used.map(|it| &it.path).filter(|it| it.starts_with(root)));
        // A program of an environment works only there. A home folder may hold any installation.
        let is_installed = |path: &Path| {
            let above = path.ancestors().skip(1).take_while(|it| it != root);
            above
                .into_iter()
                .any(|it| it.join("pyvenv.cfg").exists() || it.join("conda-meta").exists())
        };
        let is_home =
            self.workspace.environment.get("HOME").is_some_and(|it| root == Path::new(it));
        let own = paths.into_iter().filter(|it| !is_home && !is_installed(it)).cloned();
        let profilers = self.options.profiler.iter().map(|_| root.join("profilers/*.toml"));
        own.chain(profilers.flat_map(|pattern| glob::matching(&pattern))).collect()
    }
}

/// What the runs of one folder need in order to be repeated.
#[derive(Default)]
pub struct Needed {
    /// The names in `FOLDER`, and those of the frozen inputs.
    pub names: HashSet<String>,
    /// A list cannot be read, so that any file may be needed.
    pub is_unknown: bool,
}

impl Needed {
    pub fn by(runs: &[Run]) -> Self {
        let (mut needed, mut inputs) = (Self::default(), HashMap::new());
        for (run, name) in runs.iter().filter_map(|run| Some((run, run.record.kept.as_ref()?))) {
            let copies: &HashSet<String> = inputs.entry(name).or_insert_with(|| {
                let kept = Kept::of(run).ok_or_log().flatten();
                needed.is_unknown |=
                    kept.is_none() && run.dir.with_file_name(FOLDER).join(name).exists();
                let Kept { uses, inputs, .. } = kept.unwrap_or_default();
                needed.names.extend(uses.into_iter().chain([name, LATEST_FILES].map(String::from)));
                inputs.iter().filter_map(|it| Some(it.copy.split('/').next()?.to_owned())).collect()
            });
            let held = run.record.holds.iter().filter_map(|path| path.file_name()?.to_str());
            let is_needed =
                |it: &&str| copies.contains(*it) || (stand_in::is_name(it) && run.may_run_again());
            needed.names.extend(held.filter(is_needed).map(str::to_owned));
        }
        needed
    }

    /// What can be removed of all that is kept beside the runs in `runs_folder`.
    pub fn rest_of(&self, runs_folder: &Path) -> Vec<PathBuf> {
        let folder = runs_folder.join(FOLDER);
        let names = glob::names_in(&folder);
        // A list of a newer release may name any of the other files.
        let is_newer = |name: &String| {
            name.ends_with(".json") && files::refuse_newer(&folder.join(name)).is_err()
        };
        if self.is_unknown || !mark::is_on(&folder) || names.iter().any(is_newer) {
            return Vec::new();
        }
        let is_unused = |name: &String| {
            let (stem, ending) = name.split_once('.').unwrap_or((name, ""));
            let is_ours = stem.bytes().all(|byte| byte.is_ascii_hexdigit()) || name == LATEST_FILES;
            match ending {
                "" | "look" if stand_in::is_name(stem) => {
                    !self.names.contains(stem)
                        && !Lock::is_held(&folder.join(stem).with_extension("lock"))
                }
                "json" | "pack" if is_ours => !self.names.contains(name),
                _ => files::is_abandoned(&folder.join(name)),
            }
        };
        names.into_iter().filter(is_unused).map(|it| folder.join(it)).collect()
    }
}
