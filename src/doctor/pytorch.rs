//! What sets the probe of PyTorch apart: its Python, and its launch under another framework.

use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::diagnostic::OkOrLog;
use crate::host::{Command, Environment};

/// This looks for the package without importing it.
const HAS_TORCH: &str = "import importlib.util as u; print(u.find_spec('torch') is not None)";
const FLAG: &str = "--framework=torch";

/// The `python3` of the first of `environments` in which it has PyTorch.
pub(super) fn find_python(environments: &[&Environment]) -> Option<PathBuf> {
    environments.iter().find_map(|environment| {
        let python = environment.which("python3")?;
        let ask = Command::new(&python, environment).args(["-c", HAS_TORCH]);
        let answer = ask.read(Duration::from_secs(60)).ok_or_log()?;
        answer.trim().ends_with("True").then_some(python)
    })
}

/// The job's launcher, for ranks that see only their own GPU.
pub(super) fn without_framework(launcher: &[String]) -> Vec<String> {
    launcher.iter().filter(|word| *word != FLAG).cloned().collect()
}

/// The job's launcher, for ranks that pick their GPU and meet as PyTorch's do.
pub(super) fn with_framework(launcher: &[String], sortie: &Path) -> Vec<String> {
    let mut words = without_framework(launcher);
    match words.windows(2).position(|pair| pair[0].ends_with("/sortie") && pair[1] == "bind") {
        Some(at) => words.insert(at + 2, FLAG.into()),
        None => {
            let sortie = sortie.to_string_lossy();
            words.extend([&sortie, "bind", FLAG, "--variables-only", "--"].map(str::to_owned));
        }
    }
    words
}
