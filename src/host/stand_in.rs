//! Paths in a stand-in: the folder in which `rerun` lays out an earlier run's files, each under its
//! whole old path. The recipe is planned there, so that nothing of today's checkout can be reached.

use std::path::{Component, Path, PathBuf};

const PREFIX: &str = "stand-in-";
/// In the top folder, a link to what stands for the home folder.
pub const HOME: &str = ".home";
/// In the top folder, a link to the image that the earlier run used.
pub const IMAGE: &str = ".image";
/// In the top folder, the state of the repository for a Python job that asks git.
pub const REPOSITORY: &str = ".repository";

/// `digest` is a SHA-256 in hexadecimal.
pub fn name(digest: &str) -> String {
    format!("{PREFIX}{}", &digest[..16])
}

pub fn is_name(name: &str) -> bool {
    let digits = name.strip_prefix(PREFIX);
    digits.is_some_and(|it| it.len() == 16 && it.bytes().all(|byte| byte.is_ascii_hexdigit()))
}

/// The stand-in that `path` lies in, going by its words alone.
pub fn around(path: &Path) -> Option<&Path> {
    // An archive may give one of its own folders such a name, so the outermost counts.
    let is_top = |it: &&Path| it.file_name().and_then(|name| name.to_str()).is_some_and(is_name);
    path.ancestors().filter(is_top).last()
}

/// `path` without `..`, going by its words alone. It starts at the root.
pub fn plain(path: &Path) -> PathBuf {
    let mut plain = PathBuf::from("/");
    for part in path.components() {
        match part {
            Component::Normal(name) => plain.push(name),
            Component::ParentDir => drop(plain.pop()),
            _ => {}
        }
    }
    plain
}

/// What stands for `original` under `top`. No path leads out of `top`.
pub fn place(top: &Path, original: &Path) -> PathBuf {
    top.iter().chain(plain(original).iter().skip(1)).collect()
}

/// The path that `path` stands for, or else `path` itself.
pub fn original(path: &Path) -> PathBuf {
    let inner = around(path).and_then(|top| path.strip_prefix(top).ok());
    inner.map_or(path.to_owned(), |inner| Path::new("/").join(inner))
}

/// What the stand-in `top` has in place of the absolute `pattern`, or else `pattern` itself.
/// `home` is today's home folder.
pub fn redirect(top: &Path, pattern: PathBuf, home: Option<&str>) -> PathBuf {
    let in_home = || {
        let rest = pattern.strip_prefix(home?).ok()?;
        Some(top.join(top.join(HOME).read_link().ok()?).join(rest))
    };
    if pattern.starts_with(top) {
        return pattern;
    }
    let mut places = [Some(place(top, &pattern)), in_home()].into_iter().flatten();
    places.find(|it| !super::glob::matching(it).is_empty()).unwrap_or(pattern)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_stays_inside_and_comes_back() {
        let top = Path::new("/runs").join(name(&"ab".repeat(32)));
        let inside = place(&top, Path::new("/a/b/../../../../etc/x"));
        assert_eq!(inside, top.join("etc/x"));
        assert_eq!((around(&inside), original(&inside)), (Some(&*top), "/etc/x".into()));
        assert_eq!(original(Path::new("/runs/stand-in-1/x")), Path::new("/runs/stand-in-1/x"));
    }
}
