//! All that affects the build of a package. The digest of these inputs names its tree.

use indexmap::IndexMap;

use super::compilers::LANGUAGES;
use super::probe::Prober;
use super::step::{BuildStep, StepSource};
use super::{SourceFolders, encoding};
use crate::diagnostic::Result;
use crate::host::{Digest, Word};
use crate::recipe::Package;

/// The input that counts the builds of a fixed source that differ only in what they read outside it.
pub const REVISION: &str = "revision";
/// Keys that say where the source comes from or where the build runs, and so do not change the result.
const IGNORED_KEYS: [&str; 8] =
    ["git", "ref", "url", "sha256", "request", "test", "tools", "dependents"];

/// A digest of each thing that goes into a build, by the name that a person knows it by.
pub type BuildInputs = IndexMap<String, String>;

/// The inputs of `step`, but for the contents of a source folder, which leave its tree the same.
pub fn of(step: &BuildStep, prober: &Prober, sources: &SourceFolders) -> Result<BuildInputs> {
    let BuildStep { node, software, compilers, .. } = step;
    // A fixed source gives the same build in any store, so the paths of the stores are left out.
    let stores = prober.context.stores().filter(|_| step.frozen().is_none());
    let stores: Vec<String> = stores.map(|store| format!("{}/", store.root.display())).collect();
    let mut inputs = BuildInputs::new();
    let mut add = |name: &str, text: String| {
        let text = stores.iter().fold(text, |text, store| text.replace(store, ""));
        inputs.insert(name.to_owned(), Digest::default().add(text).short());
    };
    match &step.source {
        StepSource::Folder(_) => {
            add("source folder", step.root.to_string_lossy().into_owned());
            add("build system", step.system.as_str().into());
        }
        StepSource::Download(_, pin) => add("source", pin.clone().unwrap_or_default()),
        StepSource::Empty => add("source", String::new()),
    }
    if step.jobs_use_tree && step.frozen().is_none() {
        add("use of `{build}`", "kept".into());
    }
    if let Ok(serde_json::Value::Object(keys)) = serde_json::to_value(&node.package) {
        let defaults = serde_json::to_value(Package::default()).unwrap_or_default();
        // Keys that are not set stay out, so that a release with new keys rebuilds nothing.
        for (key, value) in &keys {
            if defaults.get(key) != Some(value) && !IGNORED_KEYS.contains(&key.as_str()) {
                add(&format!("`{key}`"), value.to_string());
            }
        }
    }
    let toolchain = &software.toolchain;
    add("toolchain", encoding::toolchain(toolchain, &compilers.flags, &compilers.libraries));
    // A makefile may find the toolchain's MPI by itself.
    if let Some(mpi) = &software.mpi {
        add("MPI", format!("{} {:?}", mpi.kind, mpi.wrappers));
    }
    if !compilers.gpus.is_empty() {
        let names = compilers.gpus.iter().map(|gpu| format!("{} {}", gpu.arch, gpu.kokkos));
        add("GPU target", names.collect());
    }
    if let (Some(loaded), Some(environment)) = (&software.loaded, software.environment()) {
        add("modules", loaded.all.join(" "));
        let flags =
            environment.iter().filter(|(name, _)| name.to_str().is_some_and(is_for_compilers));
        let (flags, setup) = (Vec::from_iter(flags), software.setup.for_script());
        let question = format!("{} {setup} {flags:?}", node.name);
        add("compilers", prober.remember(&question, || Ok(compilers.identity(&environment)))?);
        let settings = node.document.strings().into_iter().filter(|(key, _)| {
            !["before", "script", "after"].contains(key) && !IGNORED_KEYS.contains(key)
        });
        let settings = settings.map(|(_, text)| text).chain(toolchain.env.values().map(|it| &**it));
        let settings = settings.filter(|text| text.contains('$'));
        add("variables", settings.map(|text| Word::parse(text).expand(&environment)).collect());
    }
    for package in &software.packages {
        let name = &package.node.name;
        add(name, package.prefix.to_string_lossy().into_owned());
        // An edit of a dependency's source can leave its prefix as it was.
        if let Some(frozen) = package.frozen.as_ref().filter(|_| sources.used.contains(name)) {
            add(&format!("the source of {name}"), frozen.source.snapshot.listing.fingerprint());
        }
    }
    Ok(inputs)
}

/// The part of a tree's name that follows the package's name.
pub fn hash_of(inputs: &BuildInputs) -> String {
    Digest::default().add_all(inputs.iter().flat_map(|(name, digest)| [name, digest])).short()
}

pub fn is_for_compilers(variable: &str) -> bool {
    LANGUAGES.iter().any(|it| [it.compiler_variable, it.flags_variable].contains(&variable))
        || ["CPPFLAGS", "LDFLAGS"].contains(&variable)
}
