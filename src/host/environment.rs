//! The environment as a parameter, so that no code depends on that of the process.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{Access, access};

/// A set of environment variables.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Environment(BTreeMap<OsString, OsString>);

impl Environment {
    pub fn of_this_process() -> Self {
        std::env::vars_os().collect()
    }

    /// Reads entries of the form `NAME=VALUE`.
    pub fn from_entries(entries: Vec<OsString>) -> Self {
        let split = |entry: &OsString| {
            let (name, value) = entry.as_bytes().split_at(memchr::memchr(b'=', entry.as_bytes())?);
            Some([name, &value[1..]].map(|part| OsStr::from_bytes(part).to_owned()).into())
        };
        Self(entries.iter().filter_map(split).collect())
    }

    /// The value, also when it is empty.
    pub fn raw(&self, name: &str) -> Option<&str> {
        self.0.get(OsStr::new(name))?.to_str()
    }

    /// The value, unless it is unset or empty.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.raw(name).filter(|value| !value.is_empty())
    }

    pub fn set(&mut self, name: impl Into<OsString>, value: impl Into<OsString>) {
        self.0.insert(name.into(), value.into());
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.keys().filter_map(|name| name.to_str())
    }

    pub fn iter(&self) -> impl Iterator<Item = (&OsString, &OsString)> {
        self.0.iter()
    }

    /// A copy without the variables whose names `unwanted` accepts.
    pub fn without(&self, unwanted: impl Fn(&str) -> bool) -> Self {
        self.iter().filter(|(name, _)| !name.to_str().is_some_and(&unwanted)).collect()
    }

    /// Finds `program` as the shell would.
    pub fn which(&self, program: &str) -> Option<PathBuf> {
        if program.contains('/') {
            return is_program(Path::new(program)).then(|| program.into());
        }
        std::env::split_paths(self.0.get(OsStr::new("PATH"))?)
            .map(|folder| folder.join(program))
            .find(|path| is_program(path))
    }
}

/// Splits a list as Linux keeps it in `/proc/ID/environ`.
pub fn words_ended_by_nul(bytes: &[u8]) -> Vec<OsString> {
    let words = bytes.split_inclusive(|byte| *byte == 0);
    words
        .map(|word| OsStr::from_bytes(word.strip_suffix(b"\0").unwrap_or(word)).to_owned())
        .collect()
}

fn is_program(path: &Path) -> bool {
    access(path, Access::EXEC_OK).is_ok() && path.is_file()
}

impl<K: Into<OsString>, V: Into<OsString>> FromIterator<(K, V)> for Environment {
    fn from_iter<I: IntoIterator<Item = (K, V)>>(pairs: I) -> Self {
        Self(pairs.into_iter().map(|(name, value)| (name.into(), value.into())).collect())
    }
}
