//! The files that a metric reads, and the part of each that one attempt wrote.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use super::Run;
use crate::host::{Digest, Sorting, glob};
use crate::job::names;

/// A fingerprint covers this many bytes at each end, so that a large file costs no more than a small one.
const FINGERPRINT_BYTES: u64 = 1 << 20;

/// The range of one file that an attempt wrote.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct FilePart {
    /// The bytes before this were there when the attempt began.
    pub start: u64,
    /// The file's length and fingerprint as the attempt ended, if it got that far.
    pub end: Option<(u64, String)>,
}

/// The part of each file, keyed by a digest of the file's name, which may hold any character.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct FileParts(BTreeMap<String, FilePart>);

fn key(name: &Path) -> String {
    Digest::default().add(name.as_os_str().as_encoded_bytes()).short()
}

impl FileParts {
    pub fn insert(&mut self, name: &Path, part: FilePart) {
        self.0.insert(key(name), part);
    }

    pub(super) fn get(&self, name: &Path) -> Option<&FilePart> {
        self.0.get(&key(name))
    }

    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    /// Reads what `Display` writes: words of the form `NAME:START` or `NAME:START:END:FINGERPRINT`.
    pub(super) fn parse(text: &str) -> Self {
        let entry = |word: &str| {
            let mut fields = word.split(':');
            let (name, start) = (fields.next()?.to_owned(), fields.next()?.parse().ok()?);
            let end =
                fields.next().and_then(|end| end.parse().ok()).zip(fields.next().map(Into::into));
            Some((name, FilePart { start, end }))
        };
        Self(text.split(' ').filter_map(entry).collect())
    }
}

impl std::fmt::Display for FileParts {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        for (name, FilePart { start, end }) in &self.0 {
            let end = end.as_ref().map(|(length, fingerprint)| format!(":{length}:{fingerprint}"));
            write!(f, "{name}:{start}{} ", end.unwrap_or_default())?;
        }
        Ok(())
    }
}

/// Returns a digest of both ends of the first `length` bytes of `file`, or an error if it is shorter.
pub fn fingerprint(file: &File, length: u64) -> std::io::Result<String> {
    let (mut digest, size) = (Digest::default(), length.min(FINGERPRINT_BYTES));
    let mut bytes = vec![0; size as usize];
    for start in [0, length - size] {
        file.read_exact_at(&mut bytes, start)?;
        digest.add(&bytes);
    }
    Ok(digest.short())
}

/// Sorts `step9.log` before `step10.log`.
fn natural_order(path: &Path) -> Vec<(usize, Vec<u8>)> {
    let bytes = path.as_os_str().as_encoded_bytes();
    let pieces = bytes.chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit());
    let piece = |piece: &[u8]| match piece[0].is_ascii_digit() {
        true => {
            let digits = Vec::from_iter(piece.iter().copied().skip_while(|digit| *digit == b'0'));
            (digits.len(), digits)
        }
        false => (usize::MAX, piece.to_vec()),
    };
    pieces.map(piece).collect()
}

impl Run {
    /// The files that a metric's `pattern` names, from the run's folder and in the order of reading.
    pub fn files_named(&self, pattern: &str) -> Vec<PathBuf> {
        let folder = self.work_folder();
        let path = folder.join(pattern);
        let relative =
            |path: PathBuf| path.strip_prefix(folder).map_or(path.clone(), Path::to_owned);
        if !pattern.contains(['*', '?']) {
            return vec![relative(path)];
        }
        let found =
            glob::matching_in(folder, Path::new(pattern)).into_iter().filter(|it| it.is_file());
        let mut found: Vec<PathBuf> =
            found.map(relative).filter(|it| folder != self.dir || !names::is_own(it)).collect();
        found.order_by_cached_key(|name| natural_order(name));
        found
    }
}
