//! Puts a run's record back if its program has written a file of that name.

use std::path::{Path, PathBuf};

use crate::diagnostic::Result;
use crate::host::{Readers, files};
use crate::job::names;
use crate::record::Run;

/// The record as the attempt found it.
pub struct RecordFile {
    path: PathBuf,
    bytes: Vec<u8>,
    readers: Readers,
}

impl RecordFile {
    pub fn of(dir: &Path) -> Result<Self> {
        let path = dir.join(names::RECORD);
        let readers = Readers::alone(&path, &fs_err::metadata(&path)?);
        Ok(Self { bytes: fs_err::read(&path)?, path, readers })
    }

    /// Returns where the program's own file now lies, if there was one.
    pub fn restore(&self, dir: &Path) -> Result<Option<PathBuf>> {
        let is_foreign = || {
            fs_err::read(&self.path).is_ok_and(|now| now != self.bytes) && Run::open(dir).is_err()
        };
        if !is_foreign() {
            return Ok(None);
        }
        let kept = Path::new(names::EARLIER).join(names::RECORD);
        fs_err::create_dir_all(dir.join(names::EARLIER))?;
        files::copy(&self.path, &dir.join(&kept))?;
        files::write_for(self.readers, &self.path, &self.bytes).map(|()| Some(kept))
    }
}
