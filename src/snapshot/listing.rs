//! The files of a snapshot, each by its path from the top.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::Repository;
use crate::host::{Digest, Readers};

/// A byte of a name that is not UTF-8 is written as a private character, this far above its value.
const STRAY_BYTES: u32 = 0x10_F700;

/// What a snapshot holds, and what it leaves out.
#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
pub struct SourceListing {
    pub entries: BTreeMap<String, SourceEntry>,
    /// The files and folders that are not among the entries, and why.
    pub left_out: BTreeMap<String, LeftOut>,
    /// The topmost entries that are not the project's own: git ignores them, or they lie elsewhere.
    pub extras: BTreeSet<String>,
    /// Who may read the top folder.
    pub readers: Readers,
    /// Present for a source that is built and lies in a git repository.
    pub repository: Option<Repository>,
}

/// A folder, a link or a file in a snapshot.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum SourceEntry {
    Folder,
    /// A relative link that stays inside the source.
    Link(String),
    File(SourceFile),
}

/// The status and the contents of a file, as it was read.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct SourceFile {
    pub size: u64,
    /// The times of the last write and of the last change of any kind, in nanoseconds.
    pub modified: i64,
    pub changed: i64,
    pub inode: u64,
    pub mode: u32,
    pub readers: Readers,
    /// The file was read so soon after a change that a second change may have left its times alone.
    pub was_recent: bool,
    pub contents: Contents,
}

/// What a file held, and where that is kept. Empty until the file has been read.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Contents {
    pub digest: String,
    pub pack: String,
    pub offset: u64,
    /// The file is an object, a library or a program.
    pub is_compiled: bool,
}

/// Why a snapshot has no copy of a file or a folder.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LeftOut {
    TooLarge,
    Data,
    Unreadable,
    /// A build folder, a virtual environment or a cache.
    MadeByTool,
}

impl SourceEntry {
    /// Text that differs between two entries exactly if a copy of them would, times aside. For a
    /// file, what comes before the blank tells whether it is executable and whether it is empty.
    pub fn version(&self) -> String {
        match self {
            Self::Folder => "/".into(),
            Self::Link(target) => format!("> {target}"),
            Self::File(file) if file.contents.digest.is_empty() => file.changed.to_string(),
            Self::File(file) => {
                let executable = if file.mode & 0o100 != 0 { "x" } else { "" };
                let empty = if file.size == 0 { "0" } else { "" };
                format!("{executable}{empty} {}", file.contents.digest)
            }
        }
    }

    pub fn file(&self) -> Option<&SourceFile> {
        if let Self::File(file) = self { Some(file) } else { None }
    }
}

impl SourceListing {
    /// How many folders lie above the first part of `name` that is hidden or an extra, if any is.
    pub fn personal_depth(&self, name: &str) -> Option<usize> {
        let ends = name.match_indices('/').map(|(at, _)| at).chain([name.len()]);
        name.split('/')
            .zip(ends)
            .position(|(part, end)| part.starts_with('.') || self.extras.contains(&name[..end]))
    }

    /// A digest of the names and the contents.
    pub fn fingerprint(&self) -> String {
        let mut digest = Digest::default();
        for (name, entry) in &self.entries {
            digest.add(name).add(entry.version());
        }
        digest.short()
    }

    pub fn file(&self, name: &str) -> Option<&SourceFile> {
        self.entries.get(name)?.file()
    }

    /// The entry `top`, and all that lies under it.
    pub fn under(&self, top: &str) -> impl Iterator<Item = (&String, &SourceEntry)> + use<'_> {
        // `0` is the character after `/`.
        let below = self.entries.range(format!("{top}/")..format!("{top}0"));
        self.entries.get_key_value(top).into_iter().chain(below)
    }

    /// Whether the original may have `name` although the snapshot does not.
    pub fn omits(&self, name: &str) -> bool {
        name.split('/').any(super::scan::is_never_copied)
            || Path::new(name).ancestors().any(|top| self.left_out.contains_key(&key_of(top)))
    }

    pub fn leave_out(&mut self, top: &str, why: LeftOut) {
        let names: Vec<String> = self.under(top).map(|(name, _)| name.clone()).collect();
        names.iter().for_each(|name| drop(self.entries.remove(name)));
        let inside = format!("{top}/");
        self.left_out.retain(|name, _| !name.starts_with(&inside));
        self.left_out.insert(top.to_owned(), why);
    }
}

/// Returns `path` as text from which `path_of` gets it back, whatever its bytes.
pub fn key_of(path: &Path) -> String {
    let mut key = String::new();
    for chunk in path.as_os_str().as_encoded_bytes().utf8_chunks() {
        key.push_str(chunk.valid());
        let stray = chunk.invalid().iter();
        key.extend(stray.filter_map(|byte| char::from_u32(STRAY_BYTES + u32::from(*byte))));
    }
    key
}

pub fn path_of(key: &str) -> PathBuf {
    let mut bytes = Vec::with_capacity(key.len());
    for character in key.chars() {
        match u32::from(character).checked_sub(STRAY_BYTES) {
            Some(byte @ 0x80..=0xff) => bytes.push(byte as u8),
            _ => bytes.extend(character.encode_utf8(&mut [0; 4]).bytes()),
        }
    }
    OsString::from_vec(bytes).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_in_another_encoding_comes_back() {
        let path = PathBuf::from(OsString::from_vec(b"caf\xe9/\xc3\xa9\xff.c".to_vec()));
        assert_eq!(path_of(&key_of(&path)), path);
        assert_eq!(key_of(Path::new("é/a.c")), "é/a.c");
    }
}
