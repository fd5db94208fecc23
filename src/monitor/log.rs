//! Writes the job's output.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crate::job::names;

/// The writer of `job.out`, which knows whether all the output has reached the file.
pub struct JobLog {
    /// The script's own stdout.
    file: File,
    /// The path of `job.out` and its least length by now. `None` if a script run by hand prints
    /// elsewhere.
    expected: Option<(PathBuf, u64)>,
    /// The stream whose last line has no end yet.
    unfinished: Option<u64>,
    first_error: Option<io::Error>,
}

fn is_same_file(file: &File, path: &Path) -> bool {
    let identity = |file: std::fs::Metadata| (file.dev(), file.ino());
    // Opening the path makes NFS refresh its cached attributes.
    let by_path = File::open(path).and_then(|file| file.metadata());
    by_path.is_ok_and(|other| file.metadata().map(identity).ok() == Some(identity(other)))
}

impl JobLog {
    pub fn new(dir: &Path) -> io::Result<Self> {
        let file = File::from(io::stdout().as_fd().try_clone_to_owned()?);
        let (path, length) = (dir.join(names::OUTPUT), file.metadata()?.len());
        let expected = is_same_file(&file, &path).then_some((path, length));
        Ok(Self { file, expected, unfinished: None, first_error: None })
    }

    /// Writing goes on after an error, so that the program is not held up and later lines may still
    /// arrive.
    pub fn write(&mut self, stream: u64, text: &[u8]) {
        let Some(last) = text.last() else { return };
        let is_inside_other = self.unfinished.is_some_and(|other| other != stream);
        self.unfinished = (!b"\r\n".contains(last)).then_some(stream);
        for part in [&b"\n"[..usize::from(is_inside_other)], text] {
            self.expected.iter_mut().for_each(|(_, length)| *length += part.len() as u64);
            if let Err(error) = self.file.write_all(part) {
                self.first_error.get_or_insert(error);
            }
        }
    }

    /// Returns why the output is incomplete, or `None` if it is complete.
    pub fn problem(&mut self) -> Option<String> {
        let (path, length) = self.expected.as_ref()?;
        // A network file system reports a full disk only when the data is sent.
        let unsent =
            self.file.sync_data().err().filter(|it| it.kind() != io::ErrorKind::InvalidInput);
        if let Some(error) = self.first_error.as_ref().or(unsent.as_ref()) {
            let lost = "the disk or quota was full while it ran, so part of its output is lost";
            let other = || format!("part of its output could not be written: {}", error.kind());
            return Some(if super::disk::is_full(error) { lost.into() } else { other() });
        }
        let is_whole = is_same_file(&self.file, path)
            && self.file.metadata().is_ok_and(|file| file.len() >= *length);
        (!is_whole)
            .then(|| format!("its output `{}` was cut or replaced while it ran", names::OUTPUT))
    }
}
