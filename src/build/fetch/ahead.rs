//! Fetches sources, and what pip would download, ahead of a build on a node without internet.

use std::path::{Path, PathBuf};

use super::Fetched;
use crate::build::commands::WHEELHOUSE;
use crate::build::step::BuildStep;
use crate::build::tools::PYTHON;
use crate::build::{BuildContext, BuildMode, Builder, Requirements, RunningIn, progress};
use crate::diagnostic::{Error, Result, console};
use crate::host::{files, mark};

/// The wheels that were downloaded for one package.
#[derive(Debug, serde::Serialize)]
pub struct FetchedWheels {
    /// The package that needs them.
    pub name: String,
    pub path: PathBuf,
    /// False when nothing was missing.
    pub fetched: bool,
}

/// The script that downloads the wheels for one package, and the folder that they go to.
pub struct WheelOrder {
    name: String,
    key: String,
    folder: PathBuf,
    script: Result<String>,
}

impl WheelOrder {
    pub fn of(step: &BuildStep, prefix: &Path) -> Self {
        let lacks_python =
            step.software.packages.iter().any(|it| it.node.name == PYTHON && it.built);
        let script = match (&step.software.loaded, lacks_python) {
            (None, _) => Err(Error::new("the toolchain's modules cannot be loaded here")),
            (_, true) => Err(Error::new("its Python is not built yet")
                .hint(format!("run `sortie build {PYTHON}`, and then fetch again"))),
            _ => step.commands(prefix).and_then(|commands| commands.fetching_script()),
        };
        let (name, key) = (step.node.name.clone(), format!("{WHEELHOUSE} {}", step.key));
        Self { name, key, folder: step.downloads.clone(), script }
    }

    fn download(self, context: &BuildContext) -> Result<FetchedWheels> {
        let Self { name, key, folder, script } = self;
        let (text, path) = (script?, folder.join(WHEELHOUSE));
        let lock = context.store.lock(&folder, "pip's other downloads")?;
        context.note_source(&key, &folder)?;
        let count = || path.read_dir().map_or(0, Iterator::count);
        let (before, script, log) = (count(), folder.join("fetch.sh"), folder.join("fetch.log"));
        mark::create_private(&folder)?;
        files::write_script(&script, &text)?;
        console::step("Fetching", format!("what pip lacks for {name}"));
        if progress::run_logged(&script, &log, context.environment, &lock)? != 0 {
            let tail = files::tail(&log).unwrap_or_default();
            return Err(error!("pip failed; see {}", log.display())
                .quoting(tail.trim().rsplit('\n').next().unwrap_or_default()));
        }
        Ok(FetchedWheels { name, fetched: count() > before, path })
    }
}

impl Builder<'_> {
    /// A builder that changes nothing, and so goes on where the modules cannot be loaded.
    fn inspector(&self, running_in: RunningIn) -> Result<Self> {
        let BuildContext { recipe, site, config, environment, .. } = *self.context;
        let mode = BuildMode::Inspect;
        Self::new(BuildContext::new(recipe, site, config, environment, mode, running_in)?)
    }

    /// Fetches all the sources that are `wanted`. No pin of `sortie.lock` holds for those `renewed`.
    pub fn fetch_all(
        &mut self,
        wanted: &[Requirements],
        renewed: impl Fn(&str) -> bool,
    ) -> Result<Vec<Fetched>> {
        let mut inspector = self.inspector(self.context.running_in.clone())?;
        let mut fetched = Vec::new();
        // A source may show that it needs a tool, which has a source too.
        loop {
            let chains: Result<Vec<_>> = wanted.iter().map(|it| inspector.chain_of(it)).collect();
            let known = fetched.len();
            self.downloads.fetch_nodes(&chains?.concat(), &renewed, &mut fetched)?;
            if fetched.len() == known {
                return Ok(fetched);
            }
            inspector.downloads.lock_file.clone_from(&self.downloads.lock_file);
        }
    }

    /// With `renew`, replaces all that was fetched before. A failed download is only a warning,
    /// since the build may yet reach an index.
    pub fn fetch_wheels(&self, wanted: &[Requirements], renew: bool) -> Result<Vec<FetchedWheels>> {
        let mut inspector = self.inspector(RunningIn::Shell)?;
        inspector.tests.own_job.clone_from(&self.tests.own_job);
        inspector.wheel_orders = Some(Vec::new());
        for required in wanted {
            if inspector.chain_of(required)?.iter().any(|node| node.is_wheel())
                && let Err(error) = inspector.attempt(required)
            {
                console::warn(&error.within("pip's downloads are not all fetched"));
            }
        }
        let orders = inspector.wheel_orders.unwrap_or_default();
        for order in orders.iter().filter(|_| renew) {
            let _lock = self.store().lock(&order.folder, "pip's other downloads")?;
            files::discard(&order.folder)?;
        }
        let mut fetched = Vec::new();
        for order in orders {
            let failure = format!("pip's downloads for {} are not fetched", order.name);
            match order.download(&self.context) {
                Ok(wheels) => fetched.push(wheels),
                Err(it) => {
                    console::warn(&it.within(failure).hint("its build will need the internet"))
                }
            }
        }
        Ok(fetched)
    }
}
