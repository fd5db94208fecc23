//! A look into an image as the job will see it, with its binds and its own environment.
//!
//! A shell waits in the container while its files are read through `/proc/PID/root`, so no image
//! is ever unpacked.

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Stdio};
use std::time::Duration;

use crate::binary::Loader;
use crate::diagnostic::{Error, Result};
use crate::host::{Command, Environment, wait_for};

/// Without FUSE, the runtime itself unpacks the image first.
const PATIENCE: Duration = Duration::from_secs(600);
const MARK: &str = "sortie-inside\t";
const SCRIPT: &str =
    r#"printf '\n%s%s\t%s\t%s\n' "$1" "$$" "$LD_LIBRARY_PATH" "$(command -v "$2")"; read -r _"#;
pub const SHELL: &str = "/bin/sh";

pub struct Inside {
    shell: Child,
    pub root: PathBuf,
    /// What the image's loader reads.
    pub environment: Environment,
    /// Where the image has the program, if it does.
    pub program: Option<PathBuf>,
}

impl Inside {
    /// `words` start the container, and end with the image.
    pub fn open(words: &[String], program: &str, environment: &Environment) -> Result<Self> {
        let (reader, writer) = std::io::pipe()?;
        let mut shell = Command::new(&words[0], environment)
            .args(&words[1..])
            .args([SHELL, "-c", SCRIPT, "sh", MARK, program])
            .stdin(Stdio::piped())
            .stdout(writer.try_clone()?)
            .stderr(writer)
            .spawn()?;
        let (sender, lines) = std::sync::mpsc::channel();
        std::thread::spawn(move || {
            for line in BufReader::new(reader).split(b'\n').map_while(std::io::Result::ok) {
                let _ = sender.send(String::from_utf8_lossy(&line).into_owned());
            }
        });
        let mut said = String::new();
        while let Ok(line) = lines.recv_timeout(PATIENCE) {
            let fields =
                line.strip_prefix(MARK).map(|rest| rest.splitn(3, '\t').collect::<Vec<_>>());
            if let Some(&[pid, libraries, program]) = fields.as_deref() {
                return Ok(Self {
                    shell,
                    root: format!("/proc/{pid}/root").into(),
                    environment: with(&Environment::default(), "LD_LIBRARY_PATH", libraries),
                    program: (!program.is_empty()).then(|| program.into()),
                });
            }
            said += &(line + "\n");
        }
        let _ = shell.kill();
        shell.wait()?;
        Err(Error::new(format!("`{}` cannot start {}", words[0], words[words.len() - 1]))
            .quoting(said)
            .hint("check that it is an image, and that each folder to be bound exists"))
    }

    /// False where the container has process ids of its own, or is closed to its owner. A FUSE
    /// mount may never answer, and only the container's end frees the thread that asked.
    pub fn can_be_read(&self) -> bool {
        let folder = self.root.join(".singularity.d");
        let (sender, answer) = std::sync::mpsc::channel();
        std::thread::spawn(move || sender.send(folder.is_dir()));
        answer.recv_timeout(Duration::from_secs(5)).unwrap_or(false)
    }

    pub fn loader(&self) -> Loader<'_> {
        Loader::new(&self.root, &self.environment)
    }

    /// Where the image's loader finds the library `name`.
    pub fn library(&self, name: &str) -> Option<PathBuf> {
        find_library(name, &self.root, &self.environment)
    }
}

impl Drop for Inside {
    fn drop(&mut self) {
        drop(self.shell.stdin.take());
        let _ = wait_for(&mut self.shell, PATIENCE);
    }
}

pub fn with(environment: &Environment, name: &str, value: &str) -> Environment {
    let mut changed = environment.clone();
    changed.set(name, value);
    changed
}

/// The loader searches for a preloaded library as for any other.
pub fn find_library(name: &str, root: &Path, environment: &Environment) -> Option<PathBuf> {
    let environment = with(environment, "LD_PRELOAD", name);
    let libraries = Loader::new(root, &environment).libraries(Path::new(SHELL)).ok()?;
    let is_it = |own: &str| own.rsplit('/').next() == Some(name);
    libraries.into_iter().find(|library| is_it(&library.name))?.path
}
