use serde_json::json;

use super::{Context, Status};
use crate::diagnostic::{Result, talk};
use crate::report::Table;
use crate::shape::Shape;

/// Download the sources of all the recipe's jobs, for compute nodes without internet
#[derive(clap::Args)]
pub struct Args {
    /// Only this package and what it needs
    package: Option<String>,
    /// Move the pins of sortie.lock to what each `ref` and `url` gives now; with PACKAGE, only its own
    #[arg(long)]
    update: bool,
    #[command(flatten)]
    shape: Shape,
}

pub fn run(args: Args, context: &Context) -> Result<Status> {
    let workspace = context.workspace(true)?;
    let planned = workspace.plan_builds(args.shape)?;
    let wishes = workspace.wishes(&planned, args.package.as_slice())?;
    let is_renewed = |name: &str| {
        args.update && args.package.as_ref().is_none_or(|named| named.eq_ignore_ascii_case(name))
    };
    let sources = workspace.builder(false)?.fetch_all(&wishes, is_renewed)?;
    let mut table = Table::new(["PACKAGE", "STATE", "PIN", "SOURCE"]);
    for source in &sources {
        let state = if source.fetched { "fetched" } else { "at hand" };
        table.row([&source.name, state, &source.pin[..12], &source.path.to_string_lossy()]);
    }
    if sources.is_empty() {
        talk::note("there is nothing to fetch: no package comes from `git` or `url`");
    }
    let text = || if sources.is_empty() { String::new() } else { table.to_string() };
    context.show(json!({ "sources": sources }), text)?;
    Ok(Status::Fine)
}
