//! Copies a job's output to the user as it grows.

use std::io::{IsTerminal, Read, Seek, SeekFrom, Write};
use std::path::PathBuf;
use std::sync::LazyLock;

use regex::bytes::{Captures, Regex};

/// The stream that gets a job's output.
#[derive(Clone, Copy)]
pub enum Sink {
    Stdout,
    /// This is used when stdout holds JSON.
    Stderr,
}

/// Copies a file that grows to a `Sink`.
pub struct Relay {
    path: PathBuf,
    sink: Sink,
    copied: u64,
    line_is_open: bool,
}

/// Matches control codes. Its first group holds those that only colour text or clear a line.
static CONTROL: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"(\x1b\[[0-9;]*[mK])|[\x00-\x07\x0b\x0c\x0e-\x1f]").expect("this pattern is valid")
});

impl Relay {
    pub fn new(path: PathBuf, sink: Sink) -> Self {
        Self { path, sink, copied: 0, line_is_open: false }
    }

    pub fn skipping(self, bytes: u64) -> Self {
        Self { copied: bytes, ..self }
    }

    /// Copies what is new, and says whether there was any. A reader that has left is no error.
    pub fn copy(&mut self) -> bool {
        let before = self.copied;
        // Opening it each time is what makes NFS show new data.
        let Ok(mut file) = std::fs::File::open(&self.path) else { return false };
        let length = file.metadata().map_or(0, |metadata| metadata.len());
        if length <= before || file.seek(SeekFrom::Start(before)).is_err() {
            return false;
        }
        let mut file = file.take(length - before);
        let mut buffer = vec![0; 64 * 1024];
        while let Ok(read @ 1..) = file.read(&mut buffer) {
            self.copied += read as u64;
            self.line_is_open = buffer[read - 1] != b'\n';
            if self.write(&buffer[..read]).is_err() {
                self.copied = length;
                break;
            }
        }
        true
    }

    /// Copies the rest, and on a terminal ends the last line.
    pub fn finish(&mut self) {
        self.copy();
        if std::mem::take(&mut self.line_is_open) && self.is_terminal() {
            let _ = self.write(b"\n");
        }
    }

    fn is_terminal(&self) -> bool {
        match self.sink {
            Sink::Stdout => std::io::stdout().is_terminal(),
            Sink::Stderr => std::io::stderr().is_terminal(),
        }
    }

    /// A pipe or a file gets the bytes as they are. A terminal gets nothing that could drive it.
    fn write(&self, bytes: &[u8]) -> std::io::Result<()> {
        let spell_out = |found: &Captures| match found.get(1) {
            Some(colour) => colour.as_bytes().to_vec(),
            None => vec![b'^', found[0][0] + b'@'],
        };
        let bytes =
            if self.is_terminal() { CONTROL.replace_all(bytes, spell_out) } else { bytes.into() };
        match self.sink {
            Sink::Stdout => {
                std::io::stdout().write_all(&bytes).and_then(|()| std::io::stdout().flush())
            }
            Sink::Stderr => std::io::stderr().write_all(&bytes),
        }
    }
}
