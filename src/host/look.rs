//! Digests of the names, sizes and modification times in a file tree. Comparing two of them tells whether
//! the tree has changed, without reading any contents.

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use super::Digest;

/// The digest of a larger tree covers only the entries nearest its top, in the order of their names.
const MOST_ENTRIES: usize = 10_000;
/// The folders of the operating system, which may differ between kinds of node.
const SYSTEM_FOLDERS: [&str; 11] =
    ["/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/etc", "/proc", "/sys", "/dev", "/run"];
/// These folders hold the files of users, although they lie in a folder of the system.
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

/// Returns the digest of the tree at `path`, following symbolic links, or `None` if it is absent.
pub fn at(path: &Path) -> Option<String> {
    digest_metadata(path, MOST_ENTRIES, Path::metadata)
}

/// As `at`, but does not follow symbolic links.
pub fn inside(path: &Path) -> Option<String> {
    digest_metadata(path, MOST_ENTRIES, Path::symlink_metadata)
}

/// As `inside`, but covers every entry of a tree of any size.
pub fn at_all_of(path: &Path) -> Option<String> {
    digest_metadata(path, usize::MAX, Path::symlink_metadata)
}

type Stat = fn(&Path) -> std::io::Result<Metadata>;

/// Lustre keeps times in whole seconds, so a second write within the same one would not show.
fn once_settled(path: &Path, file: Metadata, stat: Stat) -> Metadata {
    let age = jiff::Timestamp::now().as_second().abs_diff(file.mtime());
    if file.mtime_nsec() != 0 || file.ctime_nsec() != 0 || age > 1 {
        return file;
    }
    std::thread::sleep(std::time::Duration::from_secs(2));
    stat(path).unwrap_or(file)
}

fn digest_metadata(path: &Path, mut entries_left: usize, stat: Stat) -> Option<String> {
    stat(path).ok()?;
    let mut digest = Digest::default();
    let mut queue = std::collections::VecDeque::from([path.to_owned()]);
    while let Some(entry) = queue.pop_front() {
        digest.add(entry.strip_prefix(path).unwrap_or(&entry).as_os_str().as_encoded_bytes());
        let Ok(file) = stat(&entry) else { continue };
        if !file.is_dir() {
            let file = once_settled(&entry, file, stat);
            digest.add(format!("{} {} {}", file.len(), file.mtime(), file.mtime_nsec()));
            continue;
        }
        let listed =
            (entries_left > 0).then(|| entry.read_dir()).into_iter().flatten().flatten().flatten();
        // Python writes its caches beside whatever it imports.
        let mut names: Vec<_> =
            listed.map(|it| it.file_name()).filter(|name| name != "__pycache__").collect();
        names.sort();
        digest.add(names.len().to_le_bytes());
        names.truncate(entries_left);
        entries_left -= names.len();
        queue.extend(names.into_iter().map(|name| entry.join(name)));
    }
    Some(digest.short())
}
