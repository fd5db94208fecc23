//! `ld.so.cache`, the list of libraries that `ldconfig` keeps for the loader.

use std::ffi::{CStr, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::diagnostic::OkOrLog;
use crate::host::files;

const MAGIC: &[u8] = b"glibc-ld.so.cache1.1";
const HEADER: usize = 48;
const ENTRY: usize = 24;

/// The bytes of `ld.so.cache` from its header on, since its offsets count from there.
pub struct LoaderCache(Vec<u8>);

impl LoaderCache {
    /// An unreadable cache counts as empty, as it does for the loader.
    pub fn read(path: &Path) -> Self {
        let mut bytes = files::read_bytes(path, 16 << 20).ok_or_log().unwrap_or_default();
        // Up to glibc 2.31, a table in an older format comes first.
        let start = memchr::memmem::find(&bytes, MAGIC).unwrap_or(bytes.len());
        Self(bytes.split_off(start))
    }

    /// The files listed under `name`, for any machine, in the cache's order.
    pub fn paths(&self, name: &str) -> Vec<PathBuf> {
        let name = [name.as_bytes(), b"\0"].concat();
        let room = self.0.len() / ENTRY;
        let entries = 0..self.number(MAGIC.len()).unwrap_or(0).min(room);
        entries
            .map(|index| HEADER + index * ENTRY)
            .filter(|entry| self.target(entry + 4).is_some_and(|key| key.starts_with(&name)))
            .filter_map(|entry| CStr::from_bytes_until_nul(self.target(entry + 8)?).ok())
            .map(|path| OsStr::from_bytes(path.to_bytes()).into())
            .collect()
    }

    fn number(&self, at: usize) -> Option<usize> {
        Some(u32::from_le_bytes(*self.0.get(at..)?.first_chunk()?) as usize)
    }

    fn target(&self, pointer: usize) -> Option<&[u8]> {
        self.0.get(self.number(pointer)?..)
    }
}
