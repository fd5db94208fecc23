//! Gives the caches that a profile names a folder on this node, which only this user's job uses.

use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use super::BindOptions;
use crate::diagnostic::{Result, console};
use crate::host::{Environment, Word};
use crate::shape::Framework;
use crate::site::BindingPolicy;
use crate::slurm::variable;

/// Under PyTorch or JAX on GPUs, sets each variable of the site's `caches` that has no value.
pub(super) fn place(options: &BindOptions, site: &BindingPolicy, environment: &mut Environment) {
    if options.framework.is_some_and(Framework::picks_gpu)
        && options.gpus_per_rank != Some(0)
        && let Err(error) = set_variables(site, environment)
        && environment.get(variable::LOCALID).is_none_or(|rank| rank == "0")
    {
        console::warn(&error);
    }
}

fn set_variables(site: &BindingPolicy, environment: &mut Environment) -> Result<()> {
    let unset = Vec::from_iter(site.caches.iter().filter(|name| environment.get(name).is_none()));
    let Some(job) = environment.get(variable::JOB_ID).filter(|_| !unset.is_empty()) else {
        return Ok(());
    };
    let above = site.cache_folder.as_ref().map(|it| Word::parse(it).expand(environment));
    let above = above.map(PathBuf::from).filter(|it| it.is_absolute()).unwrap_or("/tmp".into());
    let own = above.join(format!("sortie-{}-{job}", rustix::process::geteuid().as_raw()));
    for name in unset {
        let folder = own.join(name.to_lowercase());
        (make_private(&own).and_then(|()| make_private(&folder)))
            .map_err(|error| error.within(format!("sortie bind leaves {name} unset")))?;
        environment.set(name, folder);
    }
    Ok(())
}

/// Every rank of the node tries, so the folder may exist. It may then be anyone's, or a link.
fn make_private(folder: &Path) -> Result<()> {
    let made = std::fs::DirBuilder::new().mode(0o700).create(folder);
    let user = rustix::process::geteuid().as_raw();
    let problem = match (folder.symlink_metadata(), made) {
        (Ok(it), _) if it.is_dir() && it.uid() == user && it.mode() & 0o077 == 0 => return Ok(()),
        (Err(_), Err(error)) => error!("cannot make {}: {error}", folder.display()),
        _ => error!("{} is not a folder that is yours alone", folder.display()),
    };
    Err(problem.hint("set the variable yourself, or another `binding.cache_folder` in the profile"))
}
