//! What a runtime's `--rocm` would do, and so whether a container is started with it.
//!
//! The option binds the host's libraries of `rocmliblist.conf` ahead of the image's. In older
//! runtimes these are parts of ROCm, which then no longer suit the image's other parts.

use std::path::{Path, PathBuf};
use std::time::Duration;

use super::DATA;
use crate::diagnostic::OkOrLog;
use crate::host::{Command, Document, Environment, files};

pub const WITH_ROCM: &str = "--rocm";
const TIMEOUT: Duration = Duration::from_secs(60);

/// The table `rocm` of `data/containers.toml`.
#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RocmData {
    libraries: Vec<String>,
    devices: Vec<PathBuf>,
}

/// The settings of an installed runtime that concern AMD's GPUs.
#[derive(Default)]
pub struct RocmSettings {
    /// The parts of ROCm that `--rocm` takes from the host. `None` if the runtime cannot be asked.
    from_host: Option<Vec<String>>,
    /// The runtime's configuration turns `--rocm` on, and the user has not asked for that.
    is_implied: bool,
    /// The container gets only a few files of the host's `/dev`.
    has_minimal_dev: bool,
}

impl RocmSettings {
    pub fn of(runtime: &str, environment: &Environment) -> Self {
        let ask =
            |path| Command::new(&path, environment).arg("buildcfg").output(TIMEOUT).ok_or_log();
        let built =
            environment.which(runtime).and_then(ask).map(|it| it.stdout).unwrap_or_default();
        let built_with = |ending: &str| {
            let mut settings = built.lines().filter_map(|line| line.split_once('='));
            settings.find(|(name, _)| name.ends_with(ending)).map(|(_, value)| value)
        };
        // Apptainer also answers to Singularity's name, and reads its variables.
        let is_apptainer = runtime.ends_with("apptainer") || built.contains("APPTAINER_CONFDIR=");
        let variable = |name: &str| {
            let own = environment.get(&format!("APPTAINER_{name}")).filter(|_| is_apptainer);
            own.or(environment.get(&format!("SINGULARITY_{name}")))
        };
        let is_on = |name| {
            variable(name).is_some_and(|it| !["", "0", "f", "false"].contains(&&*it.to_lowercase()))
        };
        let read = |file: &Path| files::read_text(file, Document::SIZE_LIMIT).ok_or_log();
        let list =
            built_with("_CONFDIR").and_then(|it| read(&Path::new(it).join("rocmliblist.conf")));
        let file = variable("CONFIG_FILE").filter(|_| is_apptainer).or(built_with("_CONF_FILE"));
        let configuration = file.and_then(|file| read(Path::new(file))).unwrap_or_default();
        let is_set = |key: &str, value: &str| {
            let mut settings = configuration.lines().filter_map(|line| line.split_once('='));
            settings.any(|(name, own)| name.trim() == key && own.trim() == value)
        };
        let is_part = |line: &&str| DATA.rocm.libraries.iter().any(|start| line.starts_with(start));
        Self {
            from_host: list
                .map(|list| list.lines().map(str::trim).filter(is_part).map(Into::into).collect()),
            is_implied: is_set("always use rocm", "yes") && !is_on("ROCM"),
            has_minimal_dev: is_set("mount dev", "minimal")
                || ["CONTAIN", "CONTAINALL", "COMPAT"].into_iter().any(is_on),
        }
    }

    /// The option with which an image keeps its own ROCm.
    pub fn option(&self) -> Option<&'static str> {
        match &self.from_host {
            Some(libraries) if libraries.is_empty() => Some(WITH_ROCM),
            _ => self.is_implied.then_some("--no-rocm"),
        }
    }

    /// Whether `--rocm` would bring in the part of ROCm that has this file name.
    pub fn brings(&self, library: &str) -> bool {
        self.from_host.iter().flatten().any(|start| library.starts_with(start))
    }

    /// What must be bound without `--rocm`. Over a whole `/dev`, a bind would forbid the devices' use.
    pub fn devices(&self) -> &'static [PathBuf] {
        if self.has_minimal_dev { &DATA.rocm.devices } else { &[] }
    }
}
