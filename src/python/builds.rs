//! Whether an installed PyTorch or JAX can use a job's GPUs, read from its files.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::LazyLock;

use serde::{Deserialize, Serialize};

use super::KNOWN;
use super::installation::Installation;
use crate::binary;
use crate::host::{Environment, Names, files};
use crate::node::{GpuModel, Vendor};

const LARGEST_CORE: u64 = 1 << 20;
/// This makes an AMD GPU pass for another model.
const OTHER_MODEL: &str = "HSA_OVERRIDE_GFX_VERSION";

/// The contents of `data/python-builds.toml`, which explains each key.
#[derive(Deserialize)]
struct KnownBuilds {
    other_gpu_users: Names,
    #[serde(flatten)]
    frameworks: BTreeMap<String, KnownFramework>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct KnownFramework {
    title: String,
    core: String,
    others: Vec<String>,
    #[serde(default)]
    chosen_by: Vec<String>,
    #[serde(default)]
    compiles: bool,
    vendors: BTreeMap<Vendor, KnownBuild>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct KnownBuild {
    stated: Option<String>,
    signs: Vec<String>,
    code: Vec<String>,
    fix: String,
}

static BUILDS: LazyLock<KnownBuilds> = LazyLock::new(|| {
    toml::from_str(include_str!("../../data/python-builds.toml")).expect("the tests read this file")
});

/// Why a framework cannot use a job's GPUs.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct UnsuitedBuild {
    /// It was built for no GPU at all.
    pub is_cpu_only: bool,
    /// This is false where some of the job's possible GPUs suit it, or it may do without the code.
    pub is_fatal: bool,
    pub message: String,
    pub fix: String,
}

impl Installation {
    /// What is wrong on `gpus` with the frameworks behind `imports`. `None` is a GPU of unknown model.
    /// One that can use the GPUs clears all, as when a JAX program loads its data with PyTorch.
    pub fn unsuited_build(
        &self,
        imports: &BTreeSet<String>,
        gpus: &[Option<&GpuModel>],
        environment: &Environment,
    ) -> Option<UnsuitedBuild> {
        let bringing = [("torch", &KNOWN.packages.torch), ("jax", &KNOWN.packages.jax)];
        let used = bringing.into_iter().filter(|(_, names)| imports.iter().any(|it| names.has(it)));
        let known = used.filter_map(|(module, _)| BUILDS.frameworks.get(module));
        let installed = known.filter_map(|it| Some((it, self.find(&it.core).pop()?)));
        let faults = installed.map(|(known, core)| self.fault(known, core, gpus, environment));
        let mut fault =
            faults.collect::<Option<Vec<_>>>()?.into_iter().min_by_key(|it| it.is_cpu_only)?;
        fault.is_fatal &= !imports.iter().any(|it| BUILDS.other_gpu_users.has(it));
        Some(fault)
    }

    fn fault(
        &self,
        known: &KnownFramework,
        core: PathBuf,
        gpus: &[Option<&GpuModel>],
        environment: &Environment,
    ) -> Option<UnsuitedBuild> {
        let text = files::read_text(&core, LARGEST_CORE).ok()?;
        let has_any = |patterns: &[String]| patterns.iter().any(|it| !self.find(it).is_empty());
        let stated = |build: &KnownBuild| value_in(&text, build.stated.as_ref()?);
        let is_built =
            |it: &KnownBuild| stated(it).is_some_and(|it| it != "None") || has_any(&it.signs);
        let vendors =
            Vec::from_iter(known.vendors.iter().filter(|it| is_built(it.1)).map(|it| *it.0));
        let is_readable = known.vendors.values().all(|it| it.stated.is_none())
            || known.vendors.values().any(|it| stated(it).is_some());
        if !is_readable
            || known.chosen_by.iter().any(|name| environment.get(name).is_some())
            || (vendors.is_empty() && has_any(&known.others))
        {
            return None;
        }
        let mut versions =
            ["__version__", "_version"].into_iter().flat_map(|it| value_in(&text, it));
        let version =
            versions.find(|it| it.starts_with(char::is_numeric)).map(|it| format!(" {it}"));
        let folder = core.ancestors().nth(2)?.display();
        let name = format!("{}{} in {folder}", known.title, version.unwrap_or_default());
        let fix_for = |gpu: &GpuModel| Some(known.vendors.get(&gpu.vendor)?.fix.clone());
        if vendors.is_empty() {
            let fix = gpus.iter().flatten().find_map(|gpu| fix_for(gpu));
            let fix = fix.unwrap_or(format!("install a build of {} for these GPUs", known.title));
            return Some(UnsuitedBuild {
                is_cpu_only: true,
                is_fatal: true,
                message: format!(
                    "{name} was built without GPU support, so the job's GPUs would stay idle"
                ),
                fix: format!("{fix}; or ask for no GPUs"),
            });
        }
        let on = |gpu: &&GpuModel| {
            let model = format!("{} ({})", gpu.title, gpu.arch);
            if !vendors.contains(&gpu.vendor) {
                let maker = vendors[0].as_str().to_uppercase();
                let message =
                    format!("{name} was built for {maker} GPUs, and cannot use the {model}");
                return Some((true, message, fix_for(gpu)?));
            }
            if gpu.vendor == Vendor::Amd && environment.get(OTHER_MODEL).is_some() {
                return None;
            }
            let libraries = known.vendors[&gpu.vendor].code.iter().flat_map(|it| self.find(it));
            let lacking = libraries.map(|library| binary::targets_unless_for(&library, &gpu.arch));
            let targets = lacking.collect::<Option<Vec<_>>>()?.pop()?;
            let message =
                format!("{name} has GPU code for {targets}, and none that runs on the {model}");
            let fix = format!(
                "install a build of {} with code for {}, or ask for GPUs that it was built for",
                known.title, gpu.arch
            );
            Some((!known.compiles, message, fix))
        };
        let faults = Vec::from_iter(gpus.iter().flatten().filter_map(on));
        let is_fatal = faults.len() == gpus.len() && faults.iter().all(|it| it.0);
        let (_, message, fix) = faults.into_iter().next()?;
        Some(UnsuitedBuild { is_cpu_only: false, is_fatal, message, fix })
    }
}

/// The value in a line such as `cuda: Optional[str] = '12.8'`, without its quotes.
fn value_in<'t>(text: &'t str, name: &str) -> Option<&'t str> {
    text.lines().find_map(|line| {
        let (left, value) = line.split_once('=')?;
        (left.split(':').next()?.trim_end() == name).then(|| value.trim().trim_matches(['"', '\'']))
    })
}
