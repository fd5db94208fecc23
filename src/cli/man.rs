use std::path::PathBuf;

use clap::CommandFactory;
use serde_json::json;

use super::{CommandLine, Context, Status};
use crate::diagnostic::{Context as _, Result};

/// Write the man pages of all commands into a folder
#[derive(clap::Args)]
#[command(after_help = "Example:\n  sortie man ~/.local/share/man/man1")]
pub struct Args {
    /// The folder, which is made if need be
    #[arg(value_name = "DIR")]
    folder: PathBuf,
}

pub fn run(args: Args, context: &Context) -> Result<Status> {
    let folder = context.folder.join(args.folder);
    fs_err::create_dir_all(&folder)?;
    clap_mangen::generate_to(CommandLine::command(), &folder)
        .context(|| format!("cannot write the man pages in {}", folder.display()))?;
    context
        .show(json!({ "dir": folder }), || format!("{}\n", folder.join("sortie.1").display()))?;
    Ok(Status::Fine)
}
