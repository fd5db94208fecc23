use std::path::PathBuf;

use serde_json::json;

use crate::build::BuildMode;
use crate::cli::{Context, Status};
use crate::diagnostic::{Result, console};
use crate::host::{files, shell};
use crate::recipe::Sweep;
use crate::shape::Shape;

#[derive(clap::Args)]
pub struct Args {
    /// Write the files into this folder, such as ~/.spack, in place of printing them
    #[arg(long, short, value_name = "DIR")]
    output: Option<PathBuf>,
    /// Replace files that are there
    #[arg(long, requires = "output")]
    force: bool,
    /// The toolchain, if not the default
    #[arg(long, value_name = "NAME")]
    toolchain: Option<String>,
    /// The GPU models to build for
    #[arg(long, value_delimiter = ',', value_name = "MODEL,...")]
    gpu: Vec<String>,
    /// The partition to build for
    #[arg(long, value_name = "NAME")]
    partition: Option<String>,
}

pub fn run(args: Args, context: &Context) -> Result<Status> {
    let Args { output, force, toolchain, gpu, partition } = args;
    let workspace = context.workspace(false)?;
    let shape = Shape { toolchain, gpu, partition, ..Shape::default() };
    let planned = workspace.plan_job(None, &Sweep::of(shape))?;
    let settings = workspace.builder(BuildMode::DryRun)?.spack_settings_for(&planned[0].target)?;
    if !settings.has_prefixes {
        console::note(format!(
            "the modules of {} cannot be loaded here, so the files name them but not their folders, \
             which Spack needs of a compiler; run this on a node that has them, as in `sortie alloc`",
            workspace.site.name
        ));
    }
    let folder = output.map(|folder| workspace.folder.join(folder));
    let mut written = Vec::new();
    if let Some(folder) = &folder {
        for (name, text) in settings.files().filter(|_| !force) {
            let path = folder.join(name);
            if path.exists() && fs_err::read(&path)? != text.as_bytes() {
                return Err(error!("{} holds other settings", path.display()).hint(
                    "replace it with `--force`, or write to another folder and use `spack -C DIR`",
                ));
            }
        }
        fs_err::create_dir_all(folder)?;
        for (name, text) in settings.files() {
            let path = folder.join(name);
            files::write_atomic(&path, text)?;
            console::step("Wrote", path.to_string_lossy());
            written.push(path);
        }
    }
    console::note(format!(
        "to keep Spack's own downloads out of your home folder: export SPACK_USER_CACHE_PATH={}",
        shell::quote_path(&settings.user_cache)
    ));
    let mut data = settings.sections.clone();
    data.insert("files".into(), json!(written));
    context.show(data, || {
        let shown = settings.files().filter(|_| folder.is_none());
        shown.map(|(name, text)| format!("# {name}\n{text}")).collect::<Vec<_>>().join("\n")
    })?;
    Ok(Status::Fine)
}
