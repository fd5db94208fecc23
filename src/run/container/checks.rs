//! What would stop a program in its image, found before the queue.

use std::path::Path;

use super::KNOWLEDGE;
use super::inside::Inside;
use crate::binary::{Fit, Report};
use crate::check::Rule;
use crate::diagnostic::{Finding, Severity};
use crate::node::GpuModel;
use crate::site::Site;

pub const OWN_MPI: &str =
    "set `host_mpi = false` to run with the image's own MPI, which may be slower";

/// `report` is of the program, or of the host's MPI library, as the job will load it.
pub fn libraries(report: &Report, is_grafted: bool, severity: Severity) -> Option<Finding> {
    let name = |path: &Path| path.file_name().unwrap_or_default().display().to_string();
    let unmet = report.unmet_versions.first().map(|unmet| {
        format!(
            "{} needs {}, and {} in the container has {}",
            name(&unmet.needed_by),
            unmet.version,
            name(&unmet.library),
            unmet.newest.as_ref().map_or("no such version".into(), |it| format!("only {it}")),
        )
    });
    let missing = report.missing().next().map(|library| {
        format!("{} needs {}, which the container lacks", name(&library.needed_by), library.name)
    });
    let fix = match is_grafted {
        true => format!("build the image on a system as new as the host's, or {OWN_MPI}"),
        false => "add it to the image, or build the program there".into(),
    };
    Some(Finding::new(Rule::MissingLibrary.as_str(), severity, unmet.or(missing)?, fix))
}

pub fn gpu_code(report: &Report, gpu: &GpuModel) -> Option<Finding> {
    let Fit::No(file) = report.fit(&gpu.arch) else { return None };
    let message = format!(
        "{} in the image has code for {}, and the {} needs {}",
        file.display(),
        report.targets_of(file),
        gpu.title,
        gpu.arch
    );
    let fix = format!("build the image for {}", gpu.arch);
    Some(Finding::new(Rule::WrongGpuArch.as_str(), Severity::Error, message, fix))
}

/// Compares the image's ROCm or CUDA with what the site says that its driver accepts.
pub fn toolkit(inside: &Inside, report: Option<&Report>, site: &Site) -> Option<Finding> {
    let limits = site.container.as_ref()?;
    let (file, version) = KNOWLEDGE.toolkits.iter().find_map(|name| {
        let mut linked = report.iter().flat_map(|report| &report.libraries);
        let linked = linked.find(|it| it.name.starts_with(name)).and_then(|it| it.path.clone());
        let file = inside.loader().real(&linked.or_else(|| inside.library(name))?)?;
        let version = release(file.to_str()?.rsplit_once(".so.")?.1)?;
        Some((file, version))
    })?;
    let limit = |limit: &Option<String>| release(limit.as_deref()?);
    let (side, (major, minor)) =
        match (limit(&limits.oldest_toolkit), limit(&limits.newest_toolkit)) {
            (Some(oldest), _) if version < oldest => ("older", oldest),
            (_, Some(newest)) if version > newest => ("newer", newest),
            _ => return None,
        };
    let message = format!(
        "the image's GPU toolkit ({}) is {side} than {major}.{minor}, the limit of the driver on {}",
        file.display(),
        site.name
    );
    let fix = format!("build the image on version {major}.{minor}");
    Some(Finding::new(Rule::SiteRule.as_str(), Severity::Warning, message, fix))
}

fn release(version: &str) -> Option<(u32, u32)> {
    let mut numbers = version.split('.').map(|number| number.parse().ok());
    numbers.next()?.zip(numbers.next()?)
}
