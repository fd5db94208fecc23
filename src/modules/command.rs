//! Tries one `module` or `ml` command of someone's script, in a shell of its own.

use super::load::{TIMEOUT, bash, listed_in, not_loaded, parse_env, resolve};
use super::plan::FIND_MODULE;
use crate::diagnostic::{OkOrLog, Result};
use crate::host::{Environment, shell};

/// The subcommands after which no particular module has to be loaded.
const NEED_NO_MODULE: [&str; 9] =
    ["try-load", "unload", "rm", "del", "purge", "reset", "restore", "use", "unuse"];

/// Returns the environment after the command, or `None` if it is unknown, as without a module system.
pub fn try_command(words: &[&str], environment: &Environment) -> Result<Option<Environment>> {
    let script = format!(
        "{FIND_MODULE}type {} &>/dev/null || exit\n{} >&2\nstatus=$?\nenv -0\nexit $status",
        words[0],
        shell::join(words)
    );
    let output = bash(&script, environment).output(TIMEOUT).ok_or_log();
    let Some(output) = output.filter(|it| !it.stdout.is_empty()) else { return Ok(None) };
    let after = parse_env(&output.stdout);
    let plain: Vec<&str> =
        words[1..].iter().copied().filter(|word| !word.starts_with('-')).collect();
    let wanted = match plain.as_slice() {
        ["load" | "add", names @ ..] => names,
        ["swap" | "switch" | "sw", .., last] => std::slice::from_ref(last),
        [subcommand, ..] if NEED_NO_MODULE.contains(subcommand) => &[],
        names => names,
    };
    // Lmod loads none of a list when one fails, so each is tried alone to find which.
    let loaded = listed_in(&after);
    let mut absent = wanted.iter().filter(|name| resolve(name, &loaded).is_err());
    let Some(first) = absent.next().filter(|_| !output.succeeded()) else { return Ok(Some(after)) };
    if wanted.len() == 1 {
        return Err(not_loaded(first, false, environment));
    }
    let mut so_far = environment.clone();
    for name in wanted {
        so_far = try_command(&["module", "load", name], &so_far)?.unwrap_or(so_far);
    }
    Err(error!("`{}` fails", words.join(" ")).hint(output.stderr.trim()))
}
