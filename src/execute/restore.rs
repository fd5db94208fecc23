//! Gives a submission the environment that its run was first submitted from, as far as that is kept.

use crate::diagnostic::OkOrLog;
use crate::host::Environment;
use crate::modules::{loaded_in, try_command};
use crate::record::Record;

/// `shell` with the modules and the variables that `record` has kept.
pub fn restored(record: &Record, shell: &Environment) -> Environment {
    let Some(kept) = &record.kept_variables else { return shell.clone() };
    // A module that the job loaded only later would put its Python in front of the environment's.
    kept.applied_to(&with_modules(&kept.modules, shell))
}

/// A module that fails is left to the job, which loads and confirms those that it needs.
pub fn with_modules(wanted: &[String], shell: &Environment) -> Environment {
    let after = |subcommand: &str, names: Vec<&str>, before: Environment| {
        let words = [vec!["module", subcommand], names].concat();
        let tried = (words.len() > 2).then(|| try_command(&words, &before).ok_or_log());
        tried.flatten().flatten().unwrap_or(before)
    };
    let loaded = loaded_in(shell);
    let unwanted = loaded.iter().rev().filter(|name| !wanted.contains(name));
    let mut environment = after("unload", unwanted.map(String::as_str).collect(), shell.clone());
    for name in wanted {
        if !loaded_in(&environment).contains(name) {
            environment = after("load", vec![name], environment);
        }
    }
    environment
}
