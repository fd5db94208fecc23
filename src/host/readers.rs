//! File permissions. A copy that sortie makes must be readable by no one who cannot read the original.

use std::fs::Metadata;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::diagnostic::{Context, Result};

/// The users who can read a file: everyone, the group with this id, or only its owner. Root always can.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Readers {
    #[default]
    All,
    Group(u32),
    Owner,
}

impl Readers {
    /// The readers of `path`, as the folders above it restrict them. A path that cannot be examined is
    /// private.
    pub fn of(path: &Path) -> Self {
        let Ok(real) = path.canonicalize() else { return Self::Owner };
        let own = |step: &Path| step.metadata().map_or(Self::Owner, |it| Self::alone(step, &it));
        real.ancestors().map(own).fold(Self::All, Self::and)
    }

    /// The readers of one file or folder by its own permissions, whatever lies above it.
    pub fn alone(path: &Path, metadata: &Metadata) -> Self {
        // With an access control list, the group's bits are a mask and say nothing of the group.
        let has_list =
            || rustix::fs::getxattr(path, "system.posix_acl_access", &mut [0u8; 0][..]).is_ok();
        match Self::by_mode(metadata) {
            Self::Group(_) if has_list() => Self::Owner,
            readers => readers,
        }
    }

    /// As `alone`, without the call that looks for an access control list.
    pub fn by_mode(metadata: &Metadata) -> Self {
        let others = if metadata.is_dir() { 0o001 } else { 0o004 };
        match (metadata.mode() & others != 0, metadata.mode() & (others << 3) != 0) {
            (true, _) => Self::All,
            (false, true) => Self::Group(metadata.gid()),
            (false, false) => Self::Owner,
        }
    }

    /// The users who are in both sets.
    pub fn and(self, other: Self) -> Self {
        match (self, other) {
            (Self::All, narrower) | (narrower, Self::All) => narrower,
            (a, b) if a == b => a,
            _ => Self::Owner,
        }
    }

    /// Removes from `mode` the rights of everyone but these readers, for a file whose group is `group`.
    pub fn limit(self, mode: u32, group: u32) -> u32 {
        match self {
            Self::All => mode,
            Self::Group(own) if own == group => mode & !0o007,
            _ => mode & !0o077,
        }
    }

    /// Changes the mode of `path` so that no one but these readers has rights to it.
    pub fn restrict(self, path: &Path) -> Result<()> {
        if self == Self::All {
            return Ok(());
        }
        let metadata = fs_err::metadata(path)?;
        set_mode(path, self.limit(metadata.mode(), metadata.gid()))
    }
}

pub fn set_mode(path: &Path, mode: u32) -> Result<()> {
    Ok(fs_err::set_permissions(path, PermissionsExt::from_mode(mode & 0o7777))?)
}

/// Makes a folder that only its owner can enter. Its parents get the usual permissions.
pub fn create_private(folder: &Path) -> Result<()> {
    fs_err::create_dir_all(folder.parent().unwrap_or(folder))?;
    match std::fs::DirBuilder::new().mode(0o700).create(folder) {
        Err(_) if folder.is_dir() => Ok(()),
        made => made.context(|| format!("cannot make {}", folder.display())),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_folder_above_narrows_the_readers_of_a_file() {
        let scratch = tempfile::tempdir_in("/tmp").unwrap();
        let file = scratch.path().join("file");
        std::fs::write(&file, "").unwrap();
        set_mode(&file, 0o644).unwrap();
        let group = Readers::Group(scratch.path().metadata().unwrap().gid());
        for (mode, readers) in [(0o755, Readers::All), (0o750, group), (0o744, Readers::Owner)] {
            set_mode(scratch.path(), mode).unwrap();
            assert_eq!(Readers::of(&file), readers, "{mode:o}");
        }
    }

    #[test]
    fn another_group_gets_no_rights_from_the_original_group() {
        assert_eq!(Readers::Group(1).limit(0o664, 1), 0o660);
        assert_eq!(Readers::Group(1).limit(0o664, 2), 0o600);
        assert_eq!(Readers::Group(1).and(Readers::Group(2)), Readers::Owner);
    }
}
