//! The marker file `.made-by-sortie`. sortie removes a folder only if it has this marker, since a
//! folder's name does not prove who made it.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::{files, readers};
use crate::diagnostic::{Error, Result};

const FILE: &str = ".made-by-sortie";

/// The marker holds its folder's name, so that a person's copy of the folder does not count as sortie's.
#[derive(Serialize, Deserialize)]
struct Marker {
    folder: String,
}

fn name_of(folder: &Path) -> String {
    folder.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

fn is_marker_of(file: &Path, folder: &Path) -> bool {
    files::read_json::<Marker>(file).is_ok_and(|mark| mark.folder == name_of(folder))
}

/// Makes `folder` for its owner alone, and marks it. Fails if a newer release has marked it.
pub fn create_private(folder: &Path) -> Result<()> {
    if is_marker_of(&folder.join(FILE), folder) {
        return Ok(());
    }
    readers::create_private(folder)?;
    readers::Readers::Owner.restrict(folder)?;
    put_in(folder, folder)
}

/// Marks `staging`, which is to be renamed to `folder` or is that folder itself.
pub fn put_in(staging: &Path, folder: &Path) -> Result<()> {
    files::write_json(&staging.join(FILE), &Marker { folder: name_of(folder) })
}

/// The path of a marker beside `folder`, for use while the folder must hold no file of sortie's.
pub fn beside(folder: &Path) -> PathBuf {
    folder.with_file_name(format!("{FILE}-{}", name_of(folder)))
}

pub fn put_beside(folder: &Path) -> Result<()> {
    files::write_json(&beside(folder), &Marker { folder: name_of(folder) })
}

pub fn is_on(folder: &Path) -> bool {
    is_marker_of(&folder.join(FILE), folder) || is_marker_of(&beside(folder), folder)
}

/// Whether `folder` holds any marker: its own, a newer release's or another folder's.
pub fn has_any(folder: &Path) -> bool {
    folder.join(FILE).symlink_metadata().is_ok()
}

/// The error for a folder that stands where sortie needs its own.
pub fn foreign_folder_error(folder: &Path) -> Error {
    error!("{} is in the way, and sortie did not make it", folder.display())
        .hint("move it elsewhere, or choose another store with `sortie config store DIR`")
}
