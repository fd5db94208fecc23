//! The packages of `data/packages/`, and a recipe's tables laid over them.

use super::BuildTarget;
use crate::diagnostic::Result;
use crate::host::{Document, shipped};
use crate::node::Backend;
use crate::recipe::Package;

const SOURCE_KEYS: [&str; 7] = ["git", "ref", "url", "sha256", "path", "subdir", "version"];
/// These keys mean something only to the build system that the shipped file names.
const SYSTEM_KEYS: [&str; 8] =
    ["system", "script", "options", "generator", "targets", "before", "after", "tools"];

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

    /// Lays over the file its `[on.*]` tables for this CPU, the GPUs and `backend`, and then `own`.
    pub fn under(
        self,
        own: &Document,
        is_installed: bool,
        target: &BuildTarget,
        backend: Backend,
    ) -> Result<Document> {
        let file = self.0.document()?;
        let vendor = target.gpus().first().map(|gpu| gpu.vendor.as_str());
        let mut base = file.without(&["on", "program"]);
        for name in [Some(std::env::consts::ARCH), vendor, Some(backend.as_str())].iter().flatten()
        {
            base = base.under(&file.table("on")?.table(name)?);
        }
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

    #[test]
    fn every_table_of_every_file_is_a_package() {
        let places = ["x86_64", "aarch64", "nvidia", "amd", "intel"];
        for package in Shipped::all() {
            let file = package.0.document().unwrap();
            let base = file.without(&["on", "program"]);
            assert!(base.decode::<Package>().unwrap().system.is_some(), "{}", package.name());
            for (name, table) in file.tables("on").unwrap() {
                assert!(places.contains(&&*name) || name.parse::<Backend>().is_ok(), "{name}");
                base.under(&table).decode::<Package>().unwrap();
            }
        }
    }
}
