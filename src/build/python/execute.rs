//! Runs an environment's scripts, and finishes its prefix.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Instant;

use super::definition::DefinitionKind;
use super::indexes::PipSettings;
use super::script::{RESOLVED, SCRATCH, Scripts, Tools};
use super::{
    IMPORTS, Imports, LAST_PINS, NAME, Order, Pins, PythonAction, conda, mask_file, uv_lock,
};
use crate::build::fetch::LockFile;
use crate::build::manifest::{Manifest, OWN};
use crate::build::{Builder, progress};
use crate::diagnostic::{Error, OkOrLog, Result, console};
use crate::host::{Lock, files, mark, readers, secrets};
use crate::job::CONDA_STATE;
use crate::shape::TimeLimit;

const LOG: &str = "build.log";
const LARGEST_LOG: u64 = 256 << 20;
/// How many of the log's last lines an error shows.
const QUOTED_LINES: usize = 12;

/// An environment that is whole.
pub(super) struct Made {
    pub pins: Pins,
    pub prefix: PathBuf,
    /// False if its pins turned out to be those of one that the store had.
    pub is_new: bool,
}

impl Builder<'_> {
    /// Without `pins`, it resolves the file first.
    pub(super) fn make_python(
        &self,
        order: &Order,
        pins: Option<Pins>,
        action: PythonAction,
        lock: &Lock,
    ) -> Result<Made> {
        let (definition, work) = (&order.definition, &order.work);
        let scripts = Scripts {
            definition,
            tools: Tools::find(definition, [&order.loaded, self.context.environment])?,
            modules: order.setup.for_script(),
            pip_settings: PipSettings::for_uv(definition.folder(), &order.loaded),
            work,
        };
        mark::create_private(work)?;
        // A cache that a kill has left may have lost files since, which no tool would notice.
        files::discard(&work.join(SCRATCH))?;
        let made = self.resolve_and_install(order, &scripts, pins, action, lock);
        files::discard(&work.join(SCRATCH)).ok_or_log();
        made
    }

    fn resolve_and_install(
        &self,
        order: &Order,
        scripts: &Scripts,
        pins: Option<Pins>,
        action: PythonAction,
        lock: &Lock,
    ) -> Result<Made> {
        let (name, began) = (&order.subject.file, Instant::now());
        fs_err::create_dir_all(order.work.join(SCRATCH))?;
        for (number, package) in order.definition.local.iter().enumerate() {
            package.copy_to(&scripts.copy_of(number), &self.sources)?;
        }
        let pins = match pins {
            Some(pins) => pins,
            None => self.resolve(order, scripts, action, lock)?,
        };
        let known = self.whole_prefix(order, &pins);
        let (is_new, prefix) =
            (known.is_none(), known.unwrap_or_else(|| self.own_prefix(order, &pins)));
        if is_new {
            let why = if prefix.exists() { " again, as it is not whole" } else { "" };
            console::step("Building", format!("the Python environment of {name}{why}"));
            self.store().create_prefix(&prefix)?;
            self.install(order, scripts, &pins, &prefix, lock)
                .inspect_err(|_| _ = self.store().remove_prefix(&prefix).ok_or_log())?;
            let took = TimeLimit::from_seconds(began.elapsed().as_secs());
            console::step("Built", format!("the Python environment of {name} in {took}"));
        }
        files::write_json(&order.work.join(LAST_PINS), &pins)?;
        // Another call must find the pins before it gets the lock.
        self.record_python_pins(order, &pins)?;
        Ok(Made { pins, prefix, is_new })
    }

    fn resolve(
        &self,
        order: &Order,
        scripts: &Scripts,
        action: PythonAction,
        lock: &Lock,
    ) -> Result<Pins> {
        let subject = &order.subject;
        console::step("Resolving", format!("the packages of {}", subject.file));
        // An edit of the file, or another Python, moves no version that can stay.
        let earlier = LockFile::read(&self.context.recipe.root)?.python.into_iter();
        let earlier = earlier.filter(|it| it.file == subject.file && action != PythonAction::Renew);
        let closest =
            earlier.max_by_key(|it| (it.digest == subject.digest, it.platform == subject.platform));
        let preferred = closest.map(|it| it.pip_versions()).unwrap_or_default();
        self.run_python_script(order, &scripts.resolving(&preferred), lock)?;
        let mut pins = Pins { conda: conda::installed_in(&scripts.trial())?, ..subject.clone() };
        let resolved = files::read_text(&order.work.join(SCRATCH).join(RESOLVED), LARGEST_LOG)?;
        pins.take_pip(&resolved, &order.definition.pip.wanted);
        files::discard(&scripts.trial()).map(|()| pins)
    }

    fn install(
        &self,
        order: &Order,
        scripts: &Scripts,
        pins: &Pins,
        prefix: &Path,
        lock: &Lock,
    ) -> Result<()> {
        let (definition, script) = (&order.definition, scripts.installing(prefix, pins));
        let moved = "`sortie fetch --update` pins what the index has now, if you trust that";
        self.run_python_script(order, &script, lock)
            .map_err(|error| if order.needs_pins() { error.hint(moved) } else { error })?;
        if let DefinitionKind::Conda(packages) = &definition.kind {
            if let Some(other) = pins.stranger(&conda::installed_in(prefix)?) {
                return Err(error!(
                    "the channel has another package than sortie.lock pins for {}",
                    pins.file
                )
                .quoting(other)
                .hint(moved));
            }
            conda::mask_records(prefix)?;
            if !packages.variables.is_empty() {
                let state = serde_json::json!({ "env_vars": packages.variables });
                files::write_atomic(&prefix.join(CONDA_STATE), state.to_string())?;
            }
        }
        // uv has read the user's own files, which must still be those that name the prefix.
        if !order.needs_pins()
            && self.read_definition(&pins.file, &definition.file)?.digest.short() != pins.digest
        {
            return Err(
                error!("{} changed while its environment was built", pins.file).hint("try again")
            );
        }
        let mut imports = Imports::default();
        for (number, package) in definition.local.iter().enumerate() {
            let folders =
                package.is_edited.then(|| package.detach(&scripts.copy_of(number), prefix));
            imports.folders.push(folders.transpose()?.unwrap_or_default());
        }
        let own = prefix.join(OWN);
        fs_err::create_dir(&own)?;
        files::write_json(&prefix.join(IMPORTS), &imports)?;
        files::write_script(&own.join("build.sh"), &secrets::mask_addresses(&script))?;
        fs_err::rename(order.work.join(LOG), own.join(LOG))?;
        // A folder that was just made shows what the user's umask and the store's group allow.
        let usual = fs_err::metadata(&own)?;
        readers::set_mode(prefix, definition.readers.limit(usual.mode(), usual.gid()))?;
        let inputs = [("definition".to_owned(), pins.digest.clone())].into();
        Manifest { inputs, modules: order.modules.clone(), ..Manifest::new(NAME, prefix) }
            .finish(prefix)?;
        files::remove(&mark::beside(prefix))
    }

    fn run_python_script(&self, order: &Order, script: &str, lock: &Lock) -> Result<()> {
        // The script may hold the password of an index, so it stays out of the store.
        let file = tempfile::NamedTempFile::with_prefix("sortie-python.")?;
        fs_err::write(file.path(), script)?;
        let log = order.work.join(LOG);
        let status = progress::run_logged(file.path(), &log, &order.outside, lock)?;
        mask_file(&log, LARGEST_LOG)?;
        if status == 0 { Ok(()) } else { Err(self.python_failure(order, &log)) }
    }

    fn python_failure(&self, order: &Order, log: &Path) -> Error {
        let text = files::read_text(log, LARGEST_LOG).ok_or_log().unwrap_or_default();
        if !order.needs_pins() && text.contains("needs to be updated") {
            let causes = text.lines().filter(|line| line.contains("cause:"));
            return uv_lock::out_of_date(&order.definition.file)
                .quoting(Vec::from_iter(causes).join("\n"));
        }
        let lines = Vec::from_iter(text.lines().filter(|line| !line.trim().is_empty()));
        let error = error!("cannot build the Python environment of {}", order.subject.file)
            .quoting(lines[lines.len().saturating_sub(QUOTED_LINES)..].join("\n"))
            .hint(format!("the whole log is {}", log.display()));
        if ["No space left on device", "Disk quota exceeded"].iter().any(|it| text.contains(it)) {
            return error.hint("free some space (`sortie clean`), or move the store with `sortie config store DIR`");
        }
        match self.context.site.has_slurm() && !self.context.is_login_node() {
            true => {
                error.hint("if this node has no internet, run `sortie fetch` on a login node first")
            }
            false => error,
        }
    }
}
