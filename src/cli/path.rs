use serde_json::json;

use super::{Context, Status};
use crate::diagnostic::{Result, console};
use crate::record::Reach;

/// Print the folder of a run
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  cd \"$(sortie path smoke-3)\"")]
pub struct Args {
    /// An id, the name of a job (its latest run), `last`, or Slurm's job id
    #[arg(default_value = "last")]
    run: String,
}

pub fn run(args: Args, context: &Context) -> Result<Status> {
    let named = context.named_within(std::slice::from_ref(&args.run), Reach::LatestCall)?;
    // A script may empty the folder that this prints, so a foreign job's own folder is never printed.
    let indices = named.only_runs(|job, _| {
        format!("it has no run's folder; it works in {}", job.folder.display())
    })?;
    let runs = Vec::from_iter(indices.concat().into_iter().map(|index| &named.runs[index]));
    let Some(run) = runs.last() else { return Ok(Status::Unable) };
    let of_one_call =
        runs.iter().filter(|other| other.record.created == run.record.created).count();
    if of_one_call > 1 {
        console::note(format!(
            "`{}` means {of_one_call} runs, and this is the last, {}",
            args.run,
            run.id()
        ));
    }
    match context.json {
        true => context
            .show(json!({ "id": run.id(), "dir": run.dir.to_string_lossy() }), String::new)?,
        false => super::context::print_verbatim(
            &[run.dir.as_os_str().as_encoded_bytes(), b"\n"].concat(),
        )?,
    }
    Ok(Status::Fine)
}
