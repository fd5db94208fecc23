//! What would stop a program in its image, found before the queue.

use std::path::Path;

use super::DATA;
use super::survey::{LoadedProgram, MpiInside, UnsuitedCode};
use crate::binary::Loader;
use crate::check::Rule;
use crate::diagnostic::{Finding, Severity};
use crate::host::Environment;
use crate::node::GpuModel;
use crate::site::{MpiKind, Site};

const OWN_MPI: &str = "set `host_mpi = false` to run with the image's own MPI, which may be slower";

fn finding(rule: Rule, is_fatal: bool, message: String, fix: String) -> Finding {
    let severity = if is_fatal { Severity::Error } else { Severity::Warning };
    Finding::new(rule.as_str(), severity, message, fix)
}

/// `is_linked` is false where the program may never load the image's MPI.
pub fn other_abi(mpi: &MpiInside, host: MpiKind, is_linked: bool) -> Finding {
    let MpiInside { name, library, .. } = mpi;
    let message =
        format!("the image has {name} ({library}), and the host's {host} cannot stand in for it");
    let fix = format!("build the image with an MPI of the host's kind, or {OWN_MPI}");
    finding(Rule::MixedMpi, is_linked, message, fix)
}

/// Checks an MPI that the image keeps, and that the host's launcher starts. Open MPI numbers its
/// library anew for each series of releases.
pub fn other_series(mpi: &MpiInside, of_host: &Path) -> Option<Finding> {
    let files = [mpi.file.as_deref()?, of_host];
    let series = |file| version_of(file)?.first_chunk::<2>().copied();
    let [own, host] = files.map(|file| file.file_name().unwrap_or_default().display());
    let message = format!(
        "the image's {} ({own}) is of another series than the host's ({host}), so its ranks may not find each other",
        mpi.name
    );
    let fix = "build the image with the host's release, or check that all ranks are in one world";
    (series(files[0])? != series(files[1])?)
        .then(|| finding(Rule::MixedMpi, false, message, fix.into()))
}

pub fn libraries(loading: &LoadedProgram, has_host_mpi: bool, has_gpus: bool) -> Option<Finding> {
    // Another loader has other rules, and the host's MPI cannot run under it.
    let is_foreign = |name: &&String| DATA.other_loaders.iter().any(|it| name.contains(it));
    if let Some(loader) = loading.libraries.keys().find(is_foreign) {
        let message = format!("the program is loaded by {loader}, and the host's MPI needs glibc");
        let fix = format!("build the image on a system with glibc, or {OWN_MPI}");
        return has_host_mpi.then(|| finding(Rule::MissingLibrary, true, message, fix));
    }
    let fix = match has_host_mpi {
        true => format!("build the image on a system as new as the host's, or {OWN_MPI}"),
        false => "add it to the image, or build the program on the image's system".into(),
    };
    // On a GPU node the runtime brings more libraries than it can here.
    let is_fatal = !has_gpus || loading.unmet.is_some();
    let message = loading.unmet.clone().or(loading.missing.clone())?;
    Some(finding(Rule::MissingLibrary, is_fatal, message, fix))
}

pub fn gpu_code(unsuited: UnsuitedCode, gpu: &GpuModel) -> Finding {
    let message = format!(
        "{} in the image has code for {}, and {} kernels of it cannot run on the {} ({})",
        unsuited.file.display(),
        unsuited.targets,
        if unsuited.is_fatal { "the" } else { "some or all" },
        gpu.title,
        gpu.arch
    );
    let fix = format!("build the image for {}", gpu.arch);
    finding(Rule::WrongGpuArch, unsuited.is_fatal, message, fix)
}

/// What a GPU's run-time library is called, and what it asks of the driver.
#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Toolkit {
    pub library: String,
    title: String,
    driver: Option<String>,
    #[serde(default)]
    oldest_drivers: Vec<(u32, u32)>,
}

impl Toolkit {
    /// Compares the image's `file` with the site's limits, or else with this machine's driver.
    pub fn check(&self, file: &Path, site: &Site, host: &Environment) -> Option<Finding> {
        let version = version_of(file)?;
        let limits = site.container.clone().unwrap_or_default();
        let oldest = limits.oldest_toolkit.as_deref().and_then(numbers);
        let newest = limits.newest_toolkit.as_deref().and_then(numbers);
        // A limit of 7.0 takes in 7.0.2.
        let against = |limit: &Vec<u32>| version.iter().take(limit.len()).cmp(limit);
        let (side, limit) = match (oldest, newest.or_else(|| self.newest_for_driver(host))) {
            (Some(oldest), _) if against(&oldest).is_lt() => ("older", oldest),
            (_, Some(newest)) if against(&newest).is_gt() => ("newer", newest),
            _ => return None,
        };
        let limit = Vec::from_iter(limit.iter().map(u32::to_string)).join(".");
        let message = format!(
            "the image's {} ({}) is {side} than {limit}, the limit of the driver on {}",
            self.title,
            file.display(),
            site.name
        );
        let fix = format!("build the image on {} {limit}", self.title);
        Some(finding(Rule::SiteRule, false, message, fix))
    }

    fn newest_for_driver(&self, host: &Environment) -> Option<Vec<u32>> {
        let file = Loader::new(host).find(self.driver.as_ref()?)?;
        let driver = *version_of(&file.canonicalize().ok()?)?.first()?;
        let too_new = self.oldest_drivers.iter().find(|(_, oldest)| driver < *oldest)?;
        // A stub for linking has no driver's version in its name.
        (driver > 1).then(|| vec![too_new.0 - 1])
    }
}

/// The numbers after `.so.` in a library's name.
fn version_of(file: &Path) -> Option<Vec<u32>> {
    numbers(file.file_name()?.to_str()?.split_once(".so.")?.1)
}

fn numbers(version: &str) -> Option<Vec<u32>> {
    let numbers = Vec::from_iter(version.split(['.', '-']).map_while(|it| it.parse().ok()));
    (!numbers.is_empty()).then_some(numbers)
}
