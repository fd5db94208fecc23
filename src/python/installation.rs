//! A Python interpreter and the folders that it imports from, found without running it.

use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use regex::Regex;

use crate::binary::is_elf;
use crate::diagnostic::keywords;
use crate::host::{Environment, files, glob, look};

/// The limit for a file of settings, such as `pyvenv.cfg` or a `.pth` file.
const LARGEST_SETTINGS: u64 = 1 << 20;
const MOST_FOLDERS: usize = 200;

keywords! {
    /// Where an interpreter and its packages come from.
    pub enum InstallationKind as "kind of Python" {
        Venv = "venv",
        Conda = "conda",
        Pyenv = "pyenv",
        Module = "module",
        System = "system",
        /// A script that starts an interpreter which cannot be seen, as in a container.
        Wrapper = "wrapper",
        Other = "other",
    }
}

/// An interpreter, as it would start under some variables.
#[derive(Debug, Clone, PartialEq)]
pub struct Installation {
    /// Its links are not followed, since a virtual environment is known by them.
    pub interpreter: PathBuf,
    pub version: Option<String>,
    pub kind: InstallationKind,
    pub prefix: PathBuf,
    /// The folders that it imports from, in its order, without the standard library.
    pub folders: Vec<SearchedFolder>,
    /// The value of `PYENV_VERSION` that leads pyenv's shim to it from any folder.
    pub pyenv_version: Option<String>,
}

/// One folder of Python's search path.
#[derive(Debug, Clone, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub struct SearchedFolder {
    pub path: PathBuf,
    /// Whether packages are installed in it. Any other folder may hold much that is no module.
    pub is_site: bool,
}

impl Installation {
    /// The interpreter that `starter` is, or runs under. `starter` is Python, a shim of pyenv, or an
    /// installed script such as torchrun, and is started in `folder`.
    pub fn behind(starter: &Path, environment: &Environment, folder: &Path) -> Option<Self> {
        let (starter, pyenv_version) = match through_shim(starter, environment, folder) {
            Some((chosen, version)) => (chosen?, Some(version)),
            None => (starter.to_owned(), None),
        };
        if is_python(&starter) {
            return Some(Self { pyenv_version, ..Self::of(&starter, environment)? });
        }
        let named = environment.which(&interpreter_of(&starter)?)?;
        let found = Self::behind(&named, environment, folder)?;
        Some(Self { pyenv_version: pyenv_version.or(found.pyenv_version.clone()), ..found })
    }

    fn of(interpreter: &Path, environment: &Environment) -> Option<Self> {
        let real = interpreter.canonicalize().ok()?;
        let prefix_of = |program: &Path| Some(program.parent()?.parent()?.to_owned());
        let interpreter = match interpreter.iter().any(|part| part == ".." || part == ".") {
            true => interpreter.parent()?.canonicalize().ok()?.join(interpreter.file_name()?),
            false => interpreter.to_owned(),
        };
        let (own, mut base) = (prefix_of(&interpreter)?, prefix_of(&real)?);
        let mut found = Self {
            interpreter,
            version: None,
            kind: InstallationKind::Wrapper,
            prefix: own.clone(),
            folders: Vec::new(),
            pyenv_version: None,
        };
        if !is_elf(&real) {
            return Some(found);
        }
        let settings = read(&own.join("pyvenv.cfg"));
        let setting = |key: &str| {
            let mut pairs = settings.as_ref()?.lines().filter_map(|line| line.split_once('='));
            pairs.find(|(name, _)| name.trim() == key).map(|(_, value)| value.trim())
        };
        // An environment may hold a copy of its interpreter.
        base = setting("home").and_then(|it| Some(Path::new(it).parent()?.into())).unwrap_or(base);
        let stated = setting("version").or(setting("version_info"));
        let series = series_of(&real, &[&own, &base])?;
        found.version = version_in(&base, &series).or_else(|| {
            let number = series.trim_matches(char::is_alphabetic);
            let stated = stated.filter(|it| it.starts_with(number)).unwrap_or(number);
            Some(Vec::from_iter(stated.split('.').take(3)).join("."))
        });
        (found.kind, found.prefix) = match settings {
            Some(_) => (InstallationKind::Venv, own.clone()),
            None => (kind_of(&base, environment), base.clone()),
        };
        let listed = environment.get("PYTHONPATH").into_iter().flat_map(std::env::split_paths);
        listed.filter(|it| it.is_absolute()).for_each(|it| found.add(it, false));
        if settings.is_some() {
            found.add_sites_of(&own, &series);
        }
        if settings.is_none() || setting("include-system-site-packages") == Some("true") {
            let home = environment.get("HOME").map(|home| Path::new(home).join(".local"));
            let user = environment.get("PYTHONUSERBASE").map(PathBuf::from).or(home);
            if let Some(user) = user.filter(|_| environment.get("PYTHONNOUSERSITE").is_none()) {
                // It counts before it exists, since `pip install --user` makes it.
                found.add_site(user.join("lib").join(&series).join("site-packages"));
            }
            let base = environment.get("PYTHONHOME").map_or(base, PathBuf::from);
            if base == Path::new("/usr") {
                found.add_sites_of(Path::new("/usr/local"), &series);
            }
            found.add_sites_of(&base, &series);
        }
        Some(found)
    }

    fn add_sites_of(&mut self, prefix: &Path, series: &str) {
        // Debian has the `dist-packages`.
        let names = [
            format!("lib64/{series}/site-packages"),
            format!("lib/{series}/site-packages"),
            format!("lib/{series}/dist-packages"),
            "lib/python3/dist-packages".into(),
        ];
        for folder in names.iter().filter_map(|name| prefix.join(name).canonicalize().ok()) {
            self.add_site(folder);
        }
    }

    /// Adds `site`, and the folders that its `.pth` files and its editable installs lead to.
    fn add_site(&mut self, site: PathBuf) {
        static QUOTED: LazyLock<Regex> = LazyLock::new(|| {
            Regex::new(r#"': '(/[^']+)/[^/']+'|addsitedir\(["'](/[^"']+)["']"#)
                .expect("the pattern is valid")
        });
        let is_new = self.folders.iter().all(|it| it.path != site || !it.is_site);
        if !is_new || self.folders.len() >= MOST_FOLDERS {
            return;
        }
        self.add(site.clone(), true);
        for name in glob::names_in(&site) {
            let is_finder = name.starts_with("__editable__") && name.ends_with("finder.py");
            let is_list = name.ends_with(".pth");
            let Some(text) = (is_finder || is_list).then(|| read(&site.join(name))).flatten()
            else {
                continue;
            };
            let is_path = |line: &&str| is_list && !line.is_empty() && !line.starts_with("import");
            let paths = text.lines().map(str::trim_end).filter(is_path).take(MOST_FOLDERS);
            for folder in paths.filter_map(|line| site.join(line).canonicalize().ok()) {
                self.add(folder, false);
            }
            for found in QUOTED.captures_iter(&text).take(MOST_FOLDERS) {
                found.get(1).inspect(|folder| self.add(folder.as_str().into(), false));
                found.get(2).inspect(|folder| self.add_site(folder.as_str().into()));
            }
        }
    }

    fn add(&mut self, path: PathBuf, is_site: bool) {
        let path = path.canonicalize().unwrap_or(path);
        let is_site = is_site || path.ends_with("site-packages");
        if self.folders.len() < MOST_FOLDERS && self.folders.iter().all(|it| it.path != path) {
            self.folders.push(SearchedFolder { path, is_site });
        }
    }

    /// The files that `pattern` names in the first folder that has any.
    pub fn find(&self, pattern: &str) -> Vec<PathBuf> {
        let mut found = self.folders.iter().map(|it| glob::matching_in(&it.path, pattern.as_ref()));
        found.find(|files| !files.is_empty()).unwrap_or_default()
    }
}

fn read(file: &Path) -> Option<String> {
    let bytes = files::read_bytes(file, LARGEST_SETTINGS).ok()?;
    Some(String::from_utf8_lossy(&bytes).into_owned())
}

fn is_python(program: &Path) -> bool {
    static NAME: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"^(python|pypy)[0-9.]*t?$").expect("the pattern is valid"));
    program.file_name().is_some_and(|name| NAME.is_match(&name.to_string_lossy()))
}

/// The Python that `script` names. Where that path is long, installers put it on the second line.
fn interpreter_of(script: &Path) -> Option<String> {
    let text = read(script).filter(|text| text.starts_with("#!"))?;
    let mut lines = text[2..].lines();
    let (first, second) = (lines.next(), lines.next().filter(|it| it.starts_with("'''exec'")));
    let mut words = first.into_iter().chain(second).flat_map(str::split_whitespace);
    let named = words
        .find_map(|it| Some(it.trim_matches(['"', '\''])).filter(|it| is_python(it.as_ref())))?;
    // A relocatable script finds the interpreter beside itself.
    match named.contains(['$', ')']) {
        true => script.with_file_name("python").to_str().map(String::from),
        false => Some(named.into()),
    }
}

/// The name of the interpreter's folder under `lib`, such as `python3.12`.
fn series_of(real: &Path, prefixes: &[&Path]) -> Option<String> {
    let own = real.file_name()?.to_str().filter(|name| is_python(real) && name.contains('.'));
    own.map(String::from).or_else(|| {
        let folders =
            prefixes.iter().flat_map(|it| glob::matching_in(it, "lib/python*.*".as_ref()));
        let folder = folders.filter_map(|it| it.canonicalize().ok()).find(|it| it.is_dir())?;
        Some(folder.file_name()?.to_str()?.to_owned())
    })
}

fn version_in(base: &Path, series: &str) -> Option<String> {
    let header = read(&base.join("include").join(series).join("patchlevel.h"))?;
    let mut values = header.lines().filter_map(|it| it.strip_prefix("#define PY_VERSION "));
    Some(values.next()?.trim().trim_matches('"').to_owned())
}

fn kind_of(prefix: &Path, environment: &Environment) -> InstallationKind {
    let is_pyenv = || prefix.ancestors().nth(2).is_some_and(|root| root.join("shims").is_dir());
    let is_named_by_module = || {
        let path = prefix.to_string_lossy().to_lowercase();
        let loaded = environment.get("LOADEDMODULES").unwrap_or_default().to_lowercase();
        loaded.split(':').any(|module| {
            let has_folder = module.contains('/') && path.contains(module);
            has_folder || module.contains("python")
        })
    };
    match () {
        () if look::is_of_the_system(prefix) || prefix == Path::new("/") => {
            InstallationKind::System
        }
        () if prefix.join("conda-meta").is_dir() => InstallationKind::Conda,
        () if is_pyenv() => InstallationKind::Pyenv,
        () if is_named_by_module() => InstallationKind::Module,
        () => InstallationKind::Other,
    }
}

/// If `program` is a shim of pyenv: the program that it would start, and the versions that are chosen.
fn through_shim(
    program: &Path,
    environment: &Environment,
    folder: &Path,
) -> Option<(Option<PathBuf>, String)> {
    let shims = program.parent().filter(|it| it.ends_with("shims"))?;
    let (root, name) = (shims.parent()?, program.file_name()?);
    let versions = Some(root.join("versions")).filter(|it| it.is_dir())?;
    let in_files = || {
        let files = folder.ancestors().map(|it| it.join(".python-version"));
        let text = files.chain([root.join("version")]).find_map(|file| read(&file))?;
        let names = text.lines().filter_map(|line| line.split_whitespace().next());
        Some(Vec::from_iter(names.filter(|name| !name.starts_with('#'))).join(":"))
    };
    let chosen = environment.get("PYENV_VERSION").map(String::from).or_else(in_files);
    let chosen = chosen.filter(|it| !it.is_empty()).unwrap_or("system".into());
    let in_version = |version: &str| {
        // The start of a number stands for the latest release that has it.
        let patch = |it: &String| it.strip_prefix(version)?.strip_prefix('.')?.parse::<u32>().ok();
        let later = glob::names_in(&versions).into_iter().filter(|it| patch(it).is_some());
        let names = [version.to_owned()].into_iter().chain(later.max_by_key(patch));
        names.map(|it| versions.join(it).join("bin").join(name)).find(|it| it.is_file())
    };
    let of_system = || {
        let others = std::env::split_paths(environment.get("PATH")?).filter(|it| it != shims);
        let mut programs = others.filter(|it| !it.ends_with("shims")).map(|it| it.join(name));
        programs.find(|it| it.is_file())
    };
    Some((chosen.split(':').find_map(in_version).or_else(of_system), chosen))
}

/// The prefix that `conda activate NAME` would enter.
pub fn conda_prefix(name: &str, environment: &Environment) -> Option<PathBuf> {
    let is_environment = |prefix: &PathBuf| prefix.join("conda-meta").is_dir();
    if name.contains('/') {
        return Some(PathBuf::from(name)).filter(|it| it.is_absolute()).filter(is_environment);
    }
    // conda lists there each environment that it has made.
    let listed = read(&Path::new(environment.get("HOME")?).join(".conda/environments.txt"));
    let listed = listed.iter().flat_map(|text| text.lines()).map(PathBuf::from);
    let of_program = environment.get("CONDA_EXE").and_then(|it| Path::new(it).ancestors().nth(2));
    let roots = of_program.into_iter().chain(environment.get("MAMBA_ROOT_PREFIX").map(Path::new));
    let named = listed.filter(|it| it.ends_with(name));
    let all = named.chain(roots.map(|root| root.join("envs").join(name))).filter(is_environment);
    let all = std::collections::BTreeSet::from_iter(all.filter_map(|it| it.canonicalize().ok()));
    all.first().filter(|_| all.len() == 1).cloned()
}
