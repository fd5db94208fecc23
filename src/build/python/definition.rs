//! What a Python environment is built from: a `uv.lock`, a requirements file or a conda file.

use std::path::{Path, PathBuf};

use super::conda::CondaPackages;
use super::local::LocalPackage;
use super::requirements::PipPackages;
use crate::diagnostic::{Error, Location, Result};
use crate::host::{Digest, Environment, Readers, files, secrets};

/// The largest file that describes an environment.
const LARGEST_DEFINITION: u64 = 32 << 20;

/// The kinds of file.
pub enum DefinitionKind {
    Requirements,
    UvLock {
        /// The folder of the project to install, which may be one member of a workspace.
        project: PathBuf,
        /// False if uv would have to build a package in the user's folder to check the lock.
        can_check: bool,
        /// The options of `uv sync` that add extras and groups.
        additions: Vec<String>,
    },
    Conda(CondaPackages),
}

/// A file that describes an environment, with all that it includes.
pub struct Definition {
    pub file: PathBuf,
    pub kind: DefinitionKind,
    pub pip: PipPackages,
    pub local: Vec<LocalPackage>,
    /// Covers what the files say, but neither where they lie nor a credential.
    pub digest: Digest,
    /// Those who can read all the files.
    pub readers: Readers,
    pub files: Vec<PathBuf>,
}

/// Where the paths in a definition may start.
#[derive(Clone, Copy)]
pub struct Surroundings<'a> {
    /// The recipe's folder, without links in its path.
    pub root: &'a Path,
    pub environment: &'a Environment,
}

impl Definition {
    /// `extras` are the extras and groups to take from a `uv.lock`.
    pub fn read(file: &Path, extras: &[&str], around: Surroundings) -> Result<Self> {
        let mut definition = Self {
            file: file.to_owned(),
            kind: DefinitionKind::Requirements,
            pip: PipPackages::default(),
            local: Vec::new(),
            digest: Digest::default(),
            readers: Readers::All,
            files: Vec::new(),
        };
        let name = file.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
        let text = definition.text_of(file)?;
        if name == "uv.lock" {
            definition.read_uv_lock(&text, extras, around)?;
        } else if name.ends_with(".yml") || name.ends_with(".yaml") {
            definition.read_conda_file(&text, around)?;
        } else if let Some(list) = CondaPackages::listed_in(&text) {
            definition.take_conda_list(list, around)?;
        } else if let Some(hint) = advice_on_other_format(&name, &text) {
            return Err(error!("sortie builds no environment from {}", file.display()).hint(hint));
        } else {
            definition.read_requirements(file, &text, around)?;
        }
        Ok(definition)
    }

    pub fn folder(&self) -> &Path {
        self.file.parent().unwrap_or(&self.file)
    }

    /// The text of one of the definition's files, with Unix line ends.
    pub(super) fn text_of(&mut self, file: &Path) -> Result<String> {
        let bytes = files::read_bytes(file, LARGEST_DEFINITION)?;
        self.readers = self.readers.and(Readers::of(file));
        self.files.push(file.to_owned());
        // PowerShell writes UTF-16 for `pip freeze >FILE`, and pip reads it.
        let wide = |pairs: &[u8], unit: fn([u8; 2]) -> u16| {
            String::from_utf16_lossy(&Vec::from_iter(pairs.as_chunks().0.iter().copied().map(unit)))
        };
        let text = match bytes.as_slice() {
            [0xff, 0xfe, rest @ ..] => wide(rest, u16::from_le_bytes),
            [0xfe, 0xff, rest @ ..] => wide(rest, u16::from_be_bytes),
            all => String::from_utf8_lossy(all).into_owned(),
        };
        if text.contains('\0') {
            return Err(error!("{} is not a text file", file.display()).hint("save it as UTF-8"));
        }
        Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n"))
    }

    /// Makes `text` a part of what names the environment.
    pub(super) fn note(&mut self, text: &str) {
        self.digest.add(secrets::mask_addresses(text).as_bytes());
    }
}

fn advice_on_other_format(name: &str, text: &str) -> Option<&'static str> {
    let is_structured = text.lines().any(|line| line.starts_with(['[', '{']));
    match name {
        "pyproject.toml" => Some("run `uv lock` beside it, and write `python = \"uv.lock\"`"),
        _ if is_structured || name.ends_with(".py") || name == "pixi.lock" => Some(
            "name a uv.lock, a requirements file, a conda environment file, or an environment's folder",
        ),
        _ => None,
    }
}

/// An error that points at `part` of `text`, which is that of `file`.
pub(super) fn error_in(file: &Path, text: &str, part: &str, error: Error) -> Error {
    let (text, part) = (secrets::mask_addresses(text), secrets::mask_addresses(part));
    match text.find(&*part) {
        Some(at) => {
            error.at(Location::in_source(&file.to_string_lossy(), &text, at..at + part.len()))
        }
        None => error.within(file.display()),
    }
}
