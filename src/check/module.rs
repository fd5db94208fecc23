//! Tries one `module` or `ml` command in a shell of its own.

use std::time::Duration;

use crate::diagnostic::{Error, Result};
use crate::host::{Command, Environment, shell};

/// The environment after the command. `None` where there is no module system.
pub fn try_command(words: &[&str], environment: &Environment) -> Result<Option<Environment>> {
    let script = format!("type module &>/dev/null || exit 0\n{} >&2 && env -0", shell::join(words));
    let output =
        Command::new("bash", environment).args(["-c", &script]).output(Duration::from_secs(300))?;
    if !output.succeeded() {
        return Err(Error::new(format!("`{}` fails", words.join(" "))).hint(output.stderr));
    }
    let variables = output.stdout.split_terminator('\0').filter_map(|entry| entry.split_once('='));
    Ok((!output.stdout.is_empty()).then(|| variables.collect()))
}
