use serde_json::json;

use super::{Context, Status};
use crate::diagnostic::{OkOrLog, Result, console};
use crate::execute::{Follower, Relay, Sink};
use crate::host::files;
use crate::record::Run;
use crate::run::show_verdict;

/// The most output that goes into a JSON document.
const LARGEST_QUOTED: u64 = 16 << 20;

/// Print the output of a run
#[derive(clap::Args)]
pub struct Args {
    /// An id, the name of a job (its latest run), or `last`
    #[arg(default_value = "last")]
    run: String,
    /// Go on until the run ends
    #[arg(long, short)]
    follow: bool,
}

pub fn run(args: Args, context: &Context) -> Result<Status> {
    let mut runs = context.runs(&[])?;
    let index = Run::named(&runs, &args.run)?.pop().unwrap_or_default();
    let (sweep, id) = (runs[index].record.sweep.clone(), runs[index].dir.clone());
    runs.retain(|run| run.record.sweep == sweep);
    let index = runs.iter().position(|run| run.dir == id).unwrap_or_default();
    let mut relay = (!context.json).then(|| Relay::new(runs[index].output(), Sink::Stdout));
    let mut follower = Follower::default();
    let follows = args.follow && !runs[index].has_ended();
    while follows
        && follower.next(&mut runs, &context.environment).is_some()
        && !runs[index].has_ended()
    {
        relay.as_mut().map(Relay::copy);
    }
    relay.iter_mut().for_each(Relay::finish);
    let run = &runs[index];
    if follows && !run.state().is_active() {
        show_verdict(run);
    } else if run.output().metadata().map_or(0, |file| file.len()) == 0 {
        console::note(format!("{} is {}, and has no output", run.id(), run.state()));
    }
    if context.json {
        let output = files::read_bytes(&run.output(), LARGEST_QUOTED).ok_or_log();
        let output = output.as_deref().map(String::from_utf8_lossy);
        let data = json!({ "run": run.summary(), "file": run.output(), "output": output });
        context.show(data, String::new)?;
    }
    Ok(Status::Fine)
}
