//! What to say to someone who gives sortie an option of `sbatch`, or a file in place of a job.

use clap::CommandFactory;
use clap::error::{ContextKind, ErrorKind};

use super::{Cli, Context};
use crate::diagnostic::Error;
use crate::host::shell::quote;
use crate::recipe::Recipe;
use crate::shape::Shape;
use crate::slurm::options::{OptionMeaning, Tool};

/// Returns an error to show in place of clap's, which would advise handing the option to the program.
pub fn translate(refusal: &clap::Error, words: &[String]) -> Option<Error> {
    let option = refusal.get(ContextKind::InvalidArg)?.to_string();
    let sortie = Cli::command();
    let command = words.iter().skip(1).find_map(|word| sortie.find_subcommand(word))?;
    let takes_shape = command.get_arguments().any(|argument| argument.get_id() == "ranks");
    if refusal.kind() != ErrorKind::UnknownArgument || !takes_shape {
        return None;
    }
    let start = words.iter().position(|word| word.starts_with(&option))?;
    let OptionMeaning::Option { name, value } = Tool::Sbatch.read(words, start).pop()?.meaning
    else {
        return None;
    };
    // sbatch takes abbreviations, but one here is more likely a slip for an option of sortie's.
    if option.starts_with("--") && option[2..] != *name {
        return None;
    }
    let error = error!("`{option}` is an option of sbatch, and not of sortie");
    let whole = format!("--{name}{}{value}", if value.is_empty() { "" } else { "=" });
    let as_it_is = format!("`--sbatch={}` hands it to sbatch as it is", quote(&whole));
    Some(match Shape::key_for_sbatch_option(name) {
        Some(key) => {
            error.hint(format!("sortie has `--{}` for that", key.replace('_', "-"))).hint(as_it_is)
        }
        None => error.hint(as_it_is),
    })
}

/// Returns the word among `jobs` that names a file or a program, or is meant to, with the error to show if it is no job.
pub fn mistaken_job<'a>(jobs: &'a [String], context: &Context) -> Option<(&'a String, Error)> {
    let has_recipe = Recipe::root_of(&context.folder).is_some();
    let name = jobs.iter().find(|name| {
        context.folder.join(name).is_file()
            || (!has_recipe && context.environment.which(name).is_some())
    });
    let Some(name) = name else {
        let name = jobs
            .first()
            .filter(|name| name.contains('/') || (!has_recipe && name.contains('.')))?;
        let hint = "name a batch script, or a job of a sortie.toml";
        return Some((name, error!("there is no file `{name}`").hint(hint)));
    };
    let error = error!("`{name}` is not a job of a sortie.toml")
        .hint(format!("a program goes after `--`, as in `sortie run -- {}`", quote(name)))
        .hint("a batch script goes first, and alone");
    Some((name, error))
}
