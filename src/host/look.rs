//! A bounded look at the sizes and times of a file or a folder, to tell later whether it changed.

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use super::Digest;

/// A look at a larger folder takes the entries nearest its top, in the order of their names.
const MOST_ENTRIES: usize = 10_000;
/// They belong to the operating system, of which each kind of node may have its own.
const SYSTEM_FOLDERS: [&str; 11] =
    ["/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/etc", "/proc", "/sys", "/dev", "/run"];
/// People keep their own files in these, although they lie in a folder of the system.
const USERS_FOLDERS: [&str; 2] = ["/usr/local", "/dev/shm"];

pub fn is_of_the_system(path: &Path) -> bool {
    let is_in = |folders: &[&str]| folders.iter().any(|folder| path.starts_with(folder));
    is_in(&SYSTEM_FOLDERS) && !is_in(&USERS_FOLDERS)
}

/// When the file was last written, in nanoseconds.
pub fn modified(file: &Metadata) -> i64 {
    nanoseconds(file.mtime(), file.mtime_nsec())
}

/// When the file last changed in any way, in nanoseconds.
pub fn changed(file: &Metadata) -> i64 {
    nanoseconds(file.ctime(), file.ctime_nsec())
}

fn nanoseconds(seconds: i64, rest: i64) -> i64 {
    seconds.saturating_mul(1_000_000_000).saturating_add(rest)
}

/// A digest of the names, sizes and times under `path`, through links. `None` if it is absent.
pub fn at(path: &Path) -> Option<String> {
    look(path, MOST_ENTRIES, Path::metadata)
}

/// As `at`, without what the links in `path` lead to.
pub fn inside(path: &Path) -> Option<String> {
    look(path, MOST_ENTRIES, Path::symlink_metadata)
}

/// As `inside`, without a bound.
pub fn at_all_of(path: &Path) -> Option<String> {
    look(path, usize::MAX, Path::symlink_metadata)
}

fn look(
    path: &Path,
    mut room: usize,
    examine: fn(&Path) -> std::io::Result<Metadata>,
) -> Option<String> {
    examine(path).ok()?;
    let mut digest = Digest::default();
    let mut waiting = std::collections::VecDeque::from([path.to_owned()]);
    while let Some(entry) = waiting.pop_front() {
        digest.add(entry.strip_prefix(path).unwrap_or(&entry).as_os_str().as_encoded_bytes());
        let Ok(file) = examine(&entry) else { continue };
        if !file.is_dir() {
            digest.add(format!("{} {} {}", file.len(), file.mtime(), file.mtime_nsec()));
            continue;
        }
        let listed = (room > 0).then(|| entry.read_dir()).into_iter().flatten().flatten().flatten();
        // Python writes its caches beside whatever it imports.
        let mut names: Vec<_> =
            listed.map(|it| it.file_name()).filter(|name| name != "__pycache__").collect();
        names.sort();
        digest.add(names.len().to_le_bytes());
        names.truncate(room);
        room -= names.len();
        waiting.extend(names.into_iter().map(|name| entry.join(name)));
    }
    Some(digest.short())
}
