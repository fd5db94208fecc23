//! The packages of `data/packages/`, and a recipe's tables laid over them.

use super::unsupported::{ToolkitVersion, Unsupported, VersionChoice};
use super::{BuildTarget, tools};
use crate::diagnostic::Result;
use crate::host::{Document, shipped};
use crate::node::Backend;
use crate::recipe::{GpuTargets, Package};

const SOURCE_KEYS: [&str; 7] = ["git", "ref", "url", "sha256", "path", "subdir", "version"];
/// These keys mean something only to the build system that the shipped file names.
const SYSTEM_KEYS: [&str; 8] =
    ["system", "script", "options", "generator", "targets", "before", "after", "tools"];
/// Only a shipped file has these keys.
const FILE_KEYS: [&str; 5] = ["on", "program", "later_versions", "unsupported", "since"];

/// A package that sortie knows by name.
#[derive(Clone, Copy)]
pub struct Shipped(&'static shipped::ShippedFile);

impl Shipped {
    pub fn all() -> impl Iterator<Item = Self> {
        shipped::files("packages").map(Self)
    }

    pub fn named(name: &str) -> Option<Self> {
        Self::all().find(|package| package.name().eq_ignore_ascii_case(name))
    }

    pub fn name(self) -> &'static str {
        self.0.name()
    }

    /// The program to look for, if the package is a tool that is built only where the site lacks it.
    pub fn program(self) -> Result<Option<String>> {
        self.0.document()?.value("program")
    }

    /// The usual version, and then those for the toolchains and GPUs that it does not support.
    pub fn versions(self) -> Result<Vec<String>> {
        let file = self.0.document()?;
        let later: Vec<String> = file.value("later_versions")?.unwrap_or_default();
        Ok(file.value("version")?.into_iter().chain(later).collect())
    }

    /// The file, and its `[on.*]` tables for this CPU, the GPUs and `backend`.
    fn layers(self, target: &BuildTarget, backend: Backend) -> Result<Vec<Document>> {
        let file = self.0.document()?;
        let (vendor, on) =
            (target.gpus().first().map(|gpu| gpu.vendor.as_str()), file.table("on")?);
        let names = [Some(std::env::consts::ARCH), vendor, Some(backend.as_str())];
        [Ok(file)].into_iter().chain(names.iter().flatten().map(|name| on.table(name))).collect()
    }

    /// The version to build, which supports the toolkits and the GPUs.
    pub fn version(
        self,
        own: &Document,
        target: &BuildTarget,
        backend: Backend,
        toolkit_version: ToolkitVersion,
    ) -> Result<Option<String>> {
        if ["git", "url", "path", "ref", "prefix", "spack"].iter().any(|key| own.has(key)) {
            return Ok(None);
        }
        let mut limits: Vec<Unsupported> = Vec::new();
        let mut gpus = if backend == Backend::Cpu { Vec::new() } else { target.gpus() };
        let layers = self.layers(target, backend)?;
        for layer in layers.iter().chain([&own.without(&FILE_KEYS)]) {
            let options = layer.table("options")?;
            limits.retain(|it| !it.unless_option.as_ref().is_some_and(|name| options.has(name)));
            limits.extend(layer.value::<Vec<_>>("unsupported")?.unwrap_or_default());
            if layer.value("gpu_targets")? == Some(GpuTargets::One) {
                gpus.truncate(1);
            }
        }
        if limits.is_empty() {
            return Ok(None);
        }
        VersionChoice { name: self.name(), limits, gpus: &gpus, toolkit_version }
            .choose(own, &self.versions()?)
    }

    /// Lays over the file its tables for this machine and for `version`, and then `own`.
    pub fn under(
        self,
        own: &Document,
        is_installed: bool,
        version: Option<&str>,
        target: &BuildTarget,
        backend: Backend,
    ) -> Result<Document> {
        let layers = self.layers(target, backend)?;
        let mut base = layers.iter().fold(Document::default(), |base, layer| base.under(layer));
        if let Some(version) = version {
            for (first, table) in base.tables("since")? {
                if tools::version_in(version) >= tools::version_in(&first) {
                    base = base.under(&table);
                }
            }
            if !own.has("version") && base.value::<String>("version")?.as_deref() != Some(version) {
                let chosen = Document::parse(self.name(), &format!("version = {version:?}"))?;
                base = base.without(&["sha256"]).under(&chosen);
            }
        }
        base = base.without(&FILE_KEYS);
        let has = |keys: &[&str]| keys.iter().any(|key| own.has(key));
        let system = |document: &Document| document.value::<String>("system");
        let own_system = system(own)?.or(own.has("script").then(|| "script".into()));
        if is_installed || has(&["prefix", "spack"]) {
            base = base.without(&SOURCE_KEYS).without(&SYSTEM_KEYS).without(&["needs"]);
        } else if own_system.is_some() && own_system != system(&base)? {
            base = base.without(&SYSTEM_KEYS);
        }
        let names_version = |document: &Document| {
            document.strings().iter().any(|(_, text)| text.contains(Package::VERSION))
        };
        if has(&["git", "url", "path"]) {
            // Another address with a version of its own still has the project's form of tag.
            let keeps_tag = own.has("git") && own.has("version") && names_version(&base);
            let stays =
                |key: &str| (key == "ref" && keeps_tag) || (key == "version" && names_version(own));
            base = base.without(&Vec::from_iter(SOURCE_KEYS.into_iter().filter(|key| !stays(key))));
        } else if own.has("version") && own.value::<String>("version")? != base.value("version")? {
            if base.has("ref") && !own.has("ref") && !names_version(&base) {
                return Err(error!("{} has no releases to choose from", self.name())
                    .at(own.locate(&["version"]))
                    .hint("name a commit with `ref`"));
            }
            base = base.without(&["sha256"]);
        }
        Ok(base.under(own))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::build::toolkit::Toolkit;

    #[test]
    fn every_table_of_every_file_is_a_package() {
        let places = ["x86_64", "aarch64", "nvidia", "amd", "intel"];
        for package in Shipped::all() {
            let file = package.0.document().unwrap();
            let base = file.without(&FILE_KEYS);
            assert!(base.decode::<Package>().unwrap().system.is_some(), "{}", package.name());
            let mut layers = vec![file.clone()];
            for (name, table) in file.tables("on").unwrap() {
                assert!(places.contains(&&*name) || name.parse::<Backend>().is_ok(), "{name}");
                layers.push(table);
            }
            for layer in layers {
                base.under(&layer.without(&FILE_KEYS)).decode::<Package>().unwrap();
                for (_, table) in layer.tables("since").unwrap() {
                    base.under(&table).decode::<Package>().unwrap();
                }
                let limits = layer.value::<Vec<Unsupported>>("unsupported").unwrap();
                let mut names = limits.iter().flatten().flat_map(|limit| limit.toolkits.keys());
                assert!(names.all(|name| Toolkit::named(name).is_some()), "{}", package.name());
            }
        }
    }
}
