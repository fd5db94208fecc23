//! What pip would download during a build, fetched beforehand for nodes without internet.

use std::path::{Path, PathBuf};

use crate::build::commands::WHEELHOUSE;
use crate::build::step::Step;
use crate::build::tools::PYTHON;
use crate::build::{Builder, Requirements, Software, progress};
use crate::diagnostic::{Error, Result, console};
use crate::host::files;

#[derive(Debug, serde::Serialize)]
pub struct FetchedWheels {
    /// The package that needs them.
    pub name: String,
    pub path: PathBuf,
    /// False when nothing was missing.
    pub fetched: bool,
}

/// One package's part.
pub(in crate::build) struct WheelOrder {
    name: String,
    key: String,
    folder: PathBuf,
    script: Result<String>,
}

impl WheelOrder {
    pub fn of(step: &Step, prefix: &Path) -> Self {
        let lacks_python =
            step.software.packages.iter().any(|it| it.node.name == PYTHON && it.built);
        let script = match (&step.software.loaded, lacks_python) {
            (None, _) => Err(Error::new("the toolchain's modules cannot be loaded here")),
            (_, true) => Err(Error::new("its Python is not built yet")
                .hint(format!("run `sortie build {PYTHON}`, and then fetch again"))),
            _ => step.commands(prefix, |commands| commands.fetching_script()),
        };
        let (name, key) = (step.node.name.clone(), format!("{WHEELHOUSE} {}", step.key));
        Self { name, key, folder: step.downloads.clone(), script }
    }
}

impl Builder<'_> {
    /// The folder of pip's downloads. Some are compiled, so each environment has its own.
    pub(in crate::build) fn downloads_for(&self, software: &Software) -> PathBuf {
        let Software { toolchain, loaded, mpi, .. } = software;
        let modules = loaded.iter().flat_map(|loaded| &loaded.all);
        let wrappers = mpi.iter().flat_map(|mpi| &mpi.wrappers);
        let names = modules.chain(wrappers).chain([&toolchain.name, &self.site.name]);
        let project = self.recipe.root.display().to_string();
        self.store.source("pip", &names.fold(project, |all, name| all + " " + name))
    }

    /// A failure is only a warning, since the build may yet reach an index. With `renew`, all
    /// that was fetched before is replaced.
    pub fn fetch_wheels(
        &mut self,
        wishes: &[Requirements],
        renew: bool,
    ) -> Result<Vec<FetchedWheels>> {
        let mut survey = Builder::new(
            self.recipe,
            self.site,
            self.config,
            self.environment,
            crate::build::BuildMode::Inspect,
        )?;
        survey.testing.clone_from(&self.testing);
        survey.wheel_orders = Some(Vec::new());
        for wish in wishes {
            if survey.chain_of(wish)?.iter().any(|node| node.is_wheel())
                && let Err(error) = survey.attempt(wish)
            {
                console::warn(&error.within("pip's downloads are not all fetched"));
            }
        }
        let orders = survey.wheel_orders.unwrap_or_default();
        for order in orders.iter().filter(|_| renew) {
            let _lock = self.store.lock(&order.folder, "pip's other downloads")?;
            files::discard(&order.folder)?;
        }
        let mut fetched = Vec::new();
        for order in orders {
            let name = order.name.clone();
            match self.download_wheels(order) {
                Ok(wheels) => fetched.push(wheels),
                Err(error) => console::warn(
                    &error
                        .within(format!("pip's downloads for {name} are not fetched"))
                        .hint("its build will need the internet"),
                ),
            }
        }
        Ok(fetched)
    }

    fn download_wheels(&mut self, order: WheelOrder) -> Result<FetchedWheels> {
        let WheelOrder { name, key, folder, script } = order;
        let (text, path) = (script?, folder.join(WHEELHOUSE));
        let lock = self.store.lock(&folder, "pip's other downloads")?;
        self.history.update(&self.store, |history| {
            history.sources.insert(key.clone(), folder.clone()).as_ref() != Some(&folder)
        })?;
        let count = || path.read_dir().map_or(0, Iterator::count);
        let (before, script, log) = (count(), folder.join("fetch.sh"), folder.join("fetch.log"));
        crate::host::mark::create_private(&folder)?;
        files::write_script(&script, &text)?;
        console::step("Fetching", format!("what pip lacks for {name}"));
        if progress::run_logged(&script, &log, self.environment, &lock)? != 0 {
            let tail = files::tail(&log).unwrap_or_default();
            return Err(Error::new(format!("pip failed; see {}", log.display()))
                .quoting(tail.trim().rsplit('\n').next().unwrap_or_default()));
        }
        Ok(FetchedWheels { name, fetched: count() > before, path })
    }
}
