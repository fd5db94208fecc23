//! Keeps secrets out of an archive: a file that holds one is left out, and a log is masked.

use std::collections::BTreeSet;
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use crate::check::LARGEST_SCRIPT;
use crate::host::secrets::{self, MASK};
use crate::host::{Environment, Sorting, files};
use crate::job::names;
use crate::record::{Run, RunState};
use crate::run::rerun::originals::KeptFile;

/// A shorter text is not searched for, since it could be a part of an ordinary word.
const SHORTEST_SOUGHT: usize = 6;
/// Small letters alone, up to this many, may be a word of any text.
const LONGEST_WORD: usize = 12;
/// The lines of a private file up to this size are masked in the logs.
const LARGEST_ECHOED: usize = 16 << 10;
/// So much of a compressed file is searched.
const MOST_UNZIPPED: u64 = 16 << 20;

/// The secrets that have been found so far.
#[derive(Default)]
pub struct Secrets {
    values: BTreeSet<String>,
    /// What private files say. A job may have printed it.
    lines: BTreeSet<String>,
}

/// Masks in `text` the secrets of the user's `shell`, and those in the scripts of the `runs` that failed.
pub fn without_secrets_of(runs: &[&Run], shell: &Environment, text: &str) -> String {
    let mut secrets = Secrets::of(shell);
    for run in runs.iter().filter(|run| run.state() != RunState::Passed) {
        for script in [names::SCRIPT, names::OWN_SCRIPT].map(|name| run.dir.join(name)) {
            secrets.learn(&files::read_text(&script, LARGEST_SCRIPT).unwrap_or_default());
        }
    }
    secrets.mask_known(text)
}

impl Secrets {
    /// A job may have printed a variable of the user's shell.
    pub fn of(shell: &Environment) -> Self {
        let mut found = Self::default();
        for (name, value) in shell.names().filter_map(|name| Some((name, shell.get(name)?))) {
            let is_whole = secrets::mask_value(name, value) == MASK;
            found.add(if is_whole { vec![value] } else { secrets::found_in(value, false) });
        }
        found
    }

    fn add(&mut self, values: Vec<&str>) {
        let sought = values.into_iter().filter(|value| value.len() >= SHORTEST_SOUGHT);
        self.values.extend(sought.map(str::to_owned));
    }

    /// Notes the secrets in a recipe or a job's script.
    pub fn learn(&mut self, text: &str) {
        self.add(secrets::found_in(text, false));
    }

    /// Why the file that was `path` must stay behind, going by itself alone. `root` is the project's
    /// folder, and `is_open` says that the user's files are as a rule open to others.
    pub fn examine(
        &mut self,
        (path, file): (&Path, &KeptFile),
        bytes: &[u8],
        root: &Path,
        is_open: bool,
    ) -> Option<String> {
        let (mut unzipped, mut name) = (Vec::new(), path.to_owned());
        if bytes.starts_with(&[0x1f, 0x8b]) {
            // What comes before any damage is searched all the same.
            _ = flate2::read::MultiGzDecoder::new(bytes)
                .take(MOST_UNZIPPED)
                .read_to_end(&mut unzipped);
            name.set_extension("");
        }
        let bytes = if unzipped.is_empty() { bytes } else { &unzipped };
        let text = String::from_utf8_lossy(bytes);
        let found = secrets::found_in(&text, secrets::is_code(&name));
        let is_shut = |folder: &Path| folder.metadata().is_ok_and(|it| it.mode() & 0o011 == 0);
        let mut folders =
            path.ancestors().skip(1).take_while(|it| it.starts_with(root) && *it != root);
        let inner = path.strip_prefix(root).unwrap_or(path);
        let why = if secrets::is_secret_file(inner) && !is_set_up(inner, &text) {
            "its name is that of a file for secrets"
        } else if is_open && (file.mode & 0o044 == 0 || file.is_hidden || folders.any(is_shut)) {
            "only its owner may read it"
        } else if let Some(first) = found.first() {
            let line = line_at(text.as_bytes(), text.find(first).unwrap_or(0));
            self.add(found);
            return Some(format!("its line {line} holds what looks like a secret"));
        } else {
            return None;
        };
        self.add(found);
        let lines = text.lines().filter(|_| bytes.len() <= LARGEST_ECHOED);
        let said = lines.flat_map(|line| [line, line.split_once('=').map_or("", |it| it.1)]);
        let said = said.map(|it| it.trim().trim_matches(['"', '\'']));
        let is_fraction = |it: &str| it.contains(['.', '-']) && it.parse::<f64>().is_ok();
        let said = said.filter(|it| it.len() >= SHORTEST_SOUGHT && !is_fraction(it));
        self.lines.extend(said.map(str::to_owned));
        Some(why.into())
    }

    /// The number of a line that holds a secret which was found elsewhere. A plain word is not sought.
    pub fn line_in(&self, bytes: &[u8]) -> Option<usize> {
        let is_word =
            |it: &str| it.len() <= LONGEST_WORD && it.bytes().all(|byte| byte.is_ascii_lowercase());
        let mut sought = self.values.iter().filter(|it| !is_word(it));
        sought
            .find_map(|it| memchr::memmem::find(bytes, it.as_bytes()))
            .map(|at| line_at(bytes, at))
    }

    /// To mask in a log what the archive shows elsewhere would hide nothing.
    pub fn note_public(&mut self, bytes: &[u8]) {
        self.lines.retain(|line| memchr::memmem::find(bytes, line.as_bytes()).is_none());
    }

    /// Masks the secrets that were found, and those in addresses.
    pub fn mask_known(&self, text: &str) -> String {
        secrets::mask_addresses(&replace(text, &self.values)).into_owned()
    }

    /// Masks all that looks like a secret, too.
    pub fn mask(&self, text: &str) -> String {
        secrets::mask_keys(&secrets::mask(&self.mask_known(text))).into_owned()
    }

    pub fn mask_log(&self, text: &str) -> String {
        let found = secrets::found_in(text, true).into_iter();
        let found = found.filter(|it| it.len() >= SHORTEST_SOUGHT).map(str::to_owned).collect();
        self.mask(&replace(&replace(text, &self.lines), &found))
    }

    /// Masks each text in a record. Its keys are sortie's own words, or the names of the user's values.
    pub fn mask_json(&self, value: &mut serde_json::Value) {
        match value {
            serde_json::Value::String(text) => *text = self.mask(text),
            serde_json::Value::Array(items) => items.iter_mut().for_each(|it| self.mask_json(it)),
            serde_json::Value::Object(keys) => keys.values_mut().for_each(|it| self.mask_json(it)),
            _ => {}
        }
    }
}

fn line_at(bytes: &[u8], at: usize) -> usize {
    memchr::memchr_iter(b'\n', &bytes[..at]).count() + 1
}

/// Whether a file such as `modules.env` sets up a shell's software. It is then judged by its contents.
fn is_set_up(path: &Path, text: &str) -> bool {
    let loads = |line: &str| {
        ["module ", "ml ", "spack "].iter().any(|it| line.trim_start().starts_with(it))
    };
    path.extension().is_some_and(|it| it == "env") && text.lines().any(loads)
}

/// The longest goes first, since it may hold a shorter one.
fn replace(text: &str, sought: &BTreeSet<String>) -> String {
    let mut present = Vec::from_iter(sought.iter().filter(|it| text.contains(*it)));
    present.order_by_key(|it| std::cmp::Reverse(it.len()));
    present.into_iter().fold(text.to_owned(), |text, secret| text.replace(secret, MASK))
}
