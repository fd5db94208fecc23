use std::path::PathBuf;

use clap::CommandFactory;
use serde_json::json;

use super::{Cli, Context, Status};
use crate::diagnostic::{Context as _, Error, Result};
use crate::host::{files, glob};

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
    let command = Cli::command();
    let pages = command.get_subcommands().map(|it| format!("sortie-{}*.1", it.get_name()));
    for page in pages.chain(["sortie.1".into()]).flat_map(|it| glob::matching(&folder.join(it))) {
        if !files::read_text(&page, 1 << 20).is_ok_and(|text| text.contains("\n.TH sortie")) {
            let message = format!("{} holds text that sortie did not write", page.display());
            return Err(Error::new(message).hint("name another folder, or remove this file first"));
        }
    }
    clap_mangen::generate_to(command, &folder)
        .context(|| format!("cannot write the man pages in {}", folder.display()))?;
    context
        .show(json!({ "dir": folder }), || format!("{}\n", folder.join("sortie.1").display()))?;
    Ok(Status::Fine)
}
