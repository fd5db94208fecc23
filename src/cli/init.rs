use serde_json::json;

use super::{Context, Status};
use crate::diagnostic::{Result, console};
use crate::host::files;
use crate::recipe::{FILE_NAME, System, init};

/// Write a recipe, sortie.toml, from what the checkout holds
#[derive(clap::Args)]
pub struct Args {
    /// Replace a sortie.toml that exists
    #[arg(long)]
    force: bool,
}

pub fn run(args: Args, context: &Context) -> Result<Status> {
    let path = context.folder.join(FILE_NAME);
    if path.exists() && !args.force {
        return Err(
            error!("{} exists", path.display()).hint("edit it, or replace it with `--force`")
        );
    }
    let draft = init::draft(&context.folder)?;
    files::write_atomic(&path, &draft.text)?;
    let kind = draft.system.map_or("Python", System::as_str);
    console::step("Wrote", format!("{FILE_NAME}, for a {kind} project"));
    let next = match &draft.program {
        Some(program) => format!("give `{program}` its arguments and a metric there"),
        None if draft.system.is_none() => "no script to run was found: name it there".into(),
        None => "no program could be told from the build files: name it there".into(),
    };
    console::step("Next", format!("{next}, then `sortie run`"));
    let system = draft.system.unwrap_or(System::None);
    let data = json!({ "file": path, "system": system, "program": draft.program });
    context.show(data, String::new)?;
    Ok(Status::Fine)
}
