//! A file tree as a process inside it would see it: this machine's, or an unpacked image.

use std::path::{Component, Path, PathBuf};

/// The kernel's limit on the links in one path.
const MOST_LINKS: usize = 40;

pub struct Root(pub PathBuf);

impl Root {
    /// The absolute path `inside` without links or `..`, still as seen from inside. An absolute
    /// link in an image must not lead out to this machine's files.
    pub fn real(&self, inside: &Path) -> Option<PathBuf> {
        if self.is_this_machine() {
            return inside.canonicalize().ok();
        }
        let mut real = PathBuf::from("/");
        let mut left = inside.to_owned();
        let mut links = 0;
        loop {
            let mut parts = left.components();
            let Some(part) = parts.next() else { return Some(real) };
            let mut rest = parts.as_path().to_owned();
            match part {
                Component::RootDir => real = "/".into(),
                Component::ParentDir => drop(real.pop()),
                Component::Normal(name) => {
                    real.push(name);
                    let outside = self.under(&real);
                    if outside.symlink_metadata().ok()?.is_symlink() {
                        links += 1;
                        real.pop();
                        rest = outside.read_link().ok().filter(|_| links <= MOST_LINKS)?.join(rest);
                    }
                }
                Component::CurDir | Component::Prefix(_) => {}
            }
            left = rest;
        }
    }

    /// A path by which this process reaches the absolute path `inside`.
    pub fn reach(&self, inside: &Path) -> Option<PathBuf> {
        if self.is_this_machine() {
            return Some(inside.to_owned());
        }
        Some(self.under(&self.real(inside)?))
    }

    fn is_this_machine(&self) -> bool {
        self.0 == Path::new("/")
    }

    fn under(&self, inside: &Path) -> PathBuf {
        self.0.join(inside.strip_prefix("/").unwrap_or(inside))
    }
}
