use std::path::PathBuf;

use serde_json::json;

use super::{Context, Status};
use crate::build::Store;
use crate::build::clean::{clean, size_of};
use crate::diagnostic::text::count;
use crate::diagnostic::{Result, talk};
use crate::execute;
use crate::host::files;
use crate::recipe::Recipe;
use crate::record::{Run, Runs, State};
use crate::shape::Memory;

/// Remove builds that nothing uses; what an unfinished run needs always stays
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
    /// List what would be removed
    #[arg(long)]
    dry_run: bool,
}

pub fn run(args: Args, context: &Context) -> Result<Status> {
    let project = context.project_runs()?;
    let folders: Vec<_> = project.folders().iter().filter(|folder| folder.is_dir()).collect();
    // Taken first, so that no run is resumed between its verdict and its removal.
    let locks = folders.iter().filter(|_| !args.dry_run).map(|folder| Runs::lock(folder));
    let locks = locks.collect::<Result<Vec<_>>>()?;
    let all_runs = context.runs(&[])?;
    let chosen = match (args.runs || args.all, args.named.is_empty()) {
        (true, _) => all_runs.clone(),
        (false, true) => Vec::new(),
        (false, false) => context.runs(&args.named)?,
    };
    // Its siblings still have to be compared with it, or the jobs after it to read from it.
    let is_needed =
        |run: &Run| all_runs.iter().any(|other| other.state().is_active() && other.needs(run));
    let (mut kept, ended): (Vec<&Run>, Vec<&Run>) = chosen.iter().partition(|run| is_needed(run));
    let mut doomed: Vec<PathBuf> = Vec::new();
    for (run, is_queued) in ended.iter().zip(execute::still_queued(&ended, &context.environment)) {
        match is_queued.unwrap_or(run.state() == State::Lost) {
            true => kept.push(run),
            false => doomed.push(run.dir.clone()),
        }
    }
    for folder in folders {
        doomed.extend(
            fs_err::read_dir(folder)?
                .flatten()
                .map(|entry| entry.path())
                .filter(|path| files::is_abandoned(path)),
        );
    }
    let mut removed: Vec<(PathBuf, u64)> =
        doomed.into_iter().map(|dir| (dir.clone(), size_of(&dir))).collect();
    if !args.dry_run {
        removed.iter().try_for_each(|(dir, _)| files::discard(dir))?;
    }
    drop(locks);
    let forsaken = (args.builds || args.all).then(|| Recipe::project_of(&context.folder));
    for root in context.config()?.store_dirs() {
        removed.extend(clean(&Store::new(root)?, forsaken, args.dry_run, &context.environment)?);
    }

    let bytes: u64 = removed.iter().map(|(_, bytes)| bytes).sum();
    let amount = format!(
        "{}, {}",
        count(removed.len(), "folder"),
        Memory::from_mebibytes(bytes.div_ceil(1 << 20).max(1))
    );
    match (removed.is_empty(), args.dry_run) {
        (true, _) => talk::note("there is nothing to remove; `--runs` and `--builds` remove more"),
        (false, true) => talk::step("Would", format!("remove {amount}")),
        (false, false) => talk::step("Removed", amount),
    }
    if !kept.is_empty() {
        talk::note(format!(
            "keeping {}, unfinished or needed by one that is",
            count(kept.len(), "run")
        ));
    }
    let paths: Vec<&PathBuf> = removed.iter().map(|(path, _)| path).collect();
    let listing = || {
        paths
            .iter()
            .map(|path| format!("{}\n", crate::diagnostic::text::one_line(&path.to_string_lossy())))
            .collect()
    };
    context.show(json!({ "removed": paths, "bytes": bytes, "dry_run": args.dry_run }), listing)?;
    Ok(Status::Fine)
}
