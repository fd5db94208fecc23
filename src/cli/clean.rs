use std::collections::HashSet;
use std::io::IsTerminal;
use std::path::PathBuf;

use serde_json::json;

use super::{Context, Status};
use crate::build::Store;
use crate::build::clean::{Cleaning, clean, size_of};
use crate::diagnostic::text::{count, one_line};
use crate::diagnostic::{Error, Result, console};
use crate::host::files;
use crate::recipe::Recipe;
use crate::record::{Run, Runs};
use crate::run::removal;
use crate::shape::Memory;

/// Remove builds that nothing uses; what a run needs to start or to be resumed always stays
#[derive(clap::Args)]
pub struct Args {
    /// Also remove these runs, if they have ended: ids, names of jobs, or `last`
    #[arg(value_name = "RUN")]
    named: Vec<String>,
    /// Also remove all of this project's runs that have ended
    #[arg(long)]
    runs: bool,
    /// Also remove this project's current builds
    #[arg(long)]
    builds: bool,
    /// Both --runs and --builds
    #[arg(long)]
    all: bool,
    /// Remove runs without asking first, as is done off a terminal
    #[arg(long, short)]
    yes: bool,
    /// List what would be removed
    #[arg(long)]
    dry_run: bool,
}

pub fn run(args: Args, context: &Context) -> Result<Status> {
    let project = context.project_runs()?;
    let asks = !args.yes && !args.dry_run && std::io::stdin().is_terminal();
    // The question comes before the lock, which would keep every other call waiting for the answer.
    let agreed = asks.then(|| ask(&choose(&args, &project, context)?.0)).transpose()?;
    let folders: Vec<_> = project.folders().iter().filter(|folder| folder.is_dir()).collect();
    // Taken first, so that no run is resumed between its verdict and its removal.
    let locks = folders.iter().filter(|_| !args.dry_run).map(|folder| Runs::lock(folder));
    let locks = locks.collect::<Result<Vec<_>>>()?;
    let (mut doomed, kept) = choose(&args, &project, context)?;
    doomed.retain(|dir| agreed.as_ref().is_none_or(|agreed| agreed.contains(dir)));
    let gone: HashSet<PathBuf> = doomed.iter().cloned().collect();
    doomed.extend(folders.iter().flat_map(|folder| removal::leftovers(folder, &gone)));
    let mut removed: Vec<(PathBuf, u64)> =
        doomed.into_iter().map(|dir| (dir.clone(), size_of(&dir))).collect();
    if !args.dry_run {
        removed.iter().try_for_each(|(dir, _)| files::discard(dir))?;
    }
    drop(locks);
    let cleaning = Cleaning {
        forsaken: (args.builds || args.all).then(|| Recipe::project_of(&context.folder)),
        removed_runs: &gone,
        dry_run: args.dry_run,
    };
    for root in context.config()?.store_dirs() {
        removed.extend(clean(&Store::new(root)?, &cleaning, &context.environment)?);
    }

    let bytes: u64 = removed.iter().map(|(_, bytes)| bytes).sum();
    let amount = format!("{}, {}", count(removed.len(), "folder"), in_words(bytes));
    match (removed.is_empty(), args.dry_run) {
        (true, _) => {
            console::note("there is nothing to remove; `--runs` and `--builds` remove more")
        }
        (false, true) => console::step("Would", format!("remove {amount}")),
        (false, false) => console::step("Removed", amount),
    }
    if kept > 0 {
        console::note(format!(
            "keeping {}: unfinished, renamed, or needed by another",
            count(kept, "run")
        ));
    }
    let paths: Vec<&PathBuf> = removed.iter().map(|(path, _)| path).collect();
    let listing =
        || paths.iter().map(|path| format!("{}\n", one_line(&path.to_string_lossy()))).collect();
    context.show(json!({ "removed": paths, "bytes": bytes, "dry_run": args.dry_run }), listing)?;
    Ok(Status::Fine)
}

/// The folders of the runs to remove, and how many of those that were asked for must stay.
fn choose(args: &Args, project: &Runs, context: &Context) -> Result<(Vec<PathBuf>, usize)> {
    let all = context.runs(&[])?;
    let chosen: Vec<&Run> = match args.runs || args.all {
        true => all.iter().collect(),
        false => Run::all_named(&all, &args.named)?.into_iter().map(|at| &all[at]).collect(),
    };
    let (doomed, kept) =
        removal::removable(&chosen, &all, project, &context.config()?, &context.environment);
    Ok((doomed.into_iter().map(|run| run.dir.clone()).collect(), kept.len()))
}

/// Returns `doomed` if the user agrees to their removal.
fn ask(doomed: &[PathBuf]) -> Result<HashSet<PathBuf>> {
    if !doomed.is_empty() {
        let size = in_words(doomed.iter().map(|dir| size_of(dir)).sum());
        anstream::eprint!(
            "Remove {} with all their output, {size}? [y/N] ",
            count(doomed.len(), "run")
        );
        let mut answer = String::new();
        std::io::stdin().read_line(&mut answer)?;
        if !["y", "yes"].contains(&answer.trim().to_lowercase().as_str()) {
            return Err(Error::new("nothing was removed").hint("answer `y`, or pass `--yes`"));
        }
    }
    Ok(doomed.iter().cloned().collect())
}

fn in_words(bytes: u64) -> Memory {
    Memory::from_mebibytes(bytes.div_ceil(1 << 20).max(1))
}
