//! The parts of a toolchain that Spack is told to use as they are.

use std::path::{Path, PathBuf};

use indexmap::IndexMap;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::toolkit::{Toolkit, module_among};
use super::tools;
use crate::diagnostic::Result;
use crate::host::{Document, Environment, Word};
use crate::site::{MpiKind, Toolchain};

/// An entry of `data/spack.toml`, which explains each key.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct External {
    pub name: String,
    modules: Vec<String>,
    pub mpi: Option<MpiKind>,
    program: Option<String>,
    prefix_variable: Option<String>,
    toolkit: Option<String>,
    subfolder: Option<String>,
    parts: IndexMap<String, String>,
    /// For each of Spack's languages, the program.
    pub compilers: IndexMap<String, String>,
    cray_environments: Vec<String>,
    /// The package has the variant `+cuda`, which is assumed to be on in a toolchain for CUDA.
    pub cuda_variant: bool,
}

/// An external as a toolchain has it.
pub struct Found {
    pub version: String,
    prefix: Option<PathBuf>,
    module: Option<String>,
    /// For each language whose compiler is there, its path.
    pub compilers: Map<String, Value>,
}

/// A toolchain with its modules. `environment` is absent where they cannot be loaded.
pub struct Search<'a> {
    pub toolchain: &'a Toolchain,
    pub modules: &'a [String],
    pub environment: Option<&'a Environment>,
}

impl External {
    pub fn all() -> Result<Vec<Self>> {
        let known = Document::parse("data/spack.toml", include_str!("../../data/spack.toml"))?;
        Ok(known.value("external")?.unwrap_or_default())
    }

    pub fn is_only_a_compiler(&self) -> bool {
        !self.compilers.is_empty() && self.toolkit.is_none()
    }

    /// The other packages that are installed in the prefix.
    pub fn parts_in<'a>(&'a self, found: &'a Found) -> impl Iterator<Item = &'a String> {
        let is_there = |path: &str| found.prefix.as_ref().is_some_and(|it| it.join(path).exists());
        self.parts.iter().filter(move |(_, path)| is_there(path)).map(|(name, _)| name)
    }
}

impl Found {
    /// The package's table in `packages.yaml`.
    pub fn table(&self, spec: &str) -> Value {
        let mut entry = Map::from_iter([("spec".into(), spec.into())]);
        entry.extend(self.prefix.as_ref().map(|prefix| ("prefix".into(), json!(prefix))));
        entry.extend(self.module.as_ref().map(|module| ("modules".into(), json!([module]))));
        if !self.compilers.is_empty() {
            entry.insert("extra_attributes".into(), json!({ "compilers": self.compilers }));
        }
        json!({ "externals": [entry], "buildable": false })
    }
}

impl Search<'_> {
    /// The toolchain's compiler, if it is one of `known` and anything shows which.
    pub fn compiler<'e>(&self, known: &'e [External]) -> Option<&'e External> {
        let by_name = Vec::from_iter(known.iter().filter(|it| self.named(it, "c").is_some()));
        let loaded = by_name.iter().find(|it| module_among(&it.modules, self.modules).is_some());
        let of_module = self.modules.iter().rev().find_map(|it| it.strip_prefix("PrgEnv-"));
        let of_variable = self.environment.and_then(|known| known.get("PE_ENV"));
        let cray = of_module.and_then(|it| it.split(['/', '-']).next()).or(of_variable);
        let behind_wrappers = || {
            let name = cray?.to_lowercase();
            known.iter().find(|it| it.cray_environments.contains(&name))
        };
        loaded.or(by_name.last()).copied().or_else(behind_wrappers)
    }

    /// The toolchain's compiler for `language` if it is that of `external`, as `/opt/bin/gcc-13` is GCC's.
    fn named(&self, external: &External, language: &str) -> Option<&str> {
        let Toolchain { cc, cxx, fc, .. } = self.toolchain;
        let (_, written) = [("c", cc), ("cxx", cxx), ("fortran", fc)]
            .into_iter()
            .find(|(name, _)| *name == language)?;
        let file = written.as_deref()?.rsplit('/').next()?;
        let plain = file.trim_end_matches(|it: char| it.is_ascii_digit() || "-.".contains(it));
        written
            .as_deref()
            .filter(|_| external.compilers.get(language).is_some_and(|it| it == plain))
    }

    fn which(&self, program: &str) -> Option<PathBuf> {
        self.environment.and_then(|known| known.which(&Word::parse(program).expand(known)))
    }

    pub fn find(&self, external: &External) -> Option<Found> {
        let (version, prefix, module) = match external.toolkit.as_deref().and_then(Toolkit::named) {
            Some(toolkit) => {
                let installed = self.environment.map(|known| toolkit.installed_version(known));
                let version = toolkit.version(self.modules, installed.unwrap_or_default());
                let folder = self.environment.and_then(|known| toolkit.folder(known));
                (version, folder, toolkit.module(self.modules))
            }
            None => self.find_alone(external),
        };
        let prefix = match (prefix, &external.subfolder) {
            (Some(prefix), Some(name)) => Some(Some(prefix.join(name)).filter(|it| it.exists())?),
            (prefix, _) => prefix,
        };
        let path = |(language, usual): (&String, &String)| {
            let in_prefix =
                || Some(prefix.as_ref()?.join("bin").join(usual)).filter(|it| it.exists());
            let path = match self.named(external, language) {
                Some(named) => self.which(named),
                None => in_prefix().or_else(|| self.which(usual)),
            };
            Some((language.clone(), json!(path?)))
        };
        let compilers = external.compilers.iter().filter_map(path).collect();
        let found =
            Found { version: tools::dotted(&version), prefix, module: module.cloned(), compilers };
        Some(found).filter(|_| !version.is_empty())
    }

    /// The version, the prefix and the module of what is not part of a toolkit.
    fn find_alone(&self, external: &External) -> (Vec<u32>, Option<PathBuf>, Option<&String>) {
        let named = self.named(external, "c");
        let program = named.or(external.program.as_deref()).and_then(|name| self.which(name));
        // A compiler that is named by its path or its version need not be the module's.
        let is_usual = named.is_none() || named == external.program.as_deref();
        let module = module_among(&external.modules, self.modules).filter(|_| is_usual);
        let version = module
            .map(|name| tools::version_in(name.rsplit('/').next().unwrap_or(name)))
            .filter(|version| !version.is_empty())
            .or_else(|| Some(tools::version_of(program.as_deref()?, self.environment?)));
        let variable = external.prefix_variable.as_deref();
        let set = self.environment.and_then(|known| known.get(variable?)).map(Path::new);
        let prefix = set.or_else(|| program.as_deref()?.parent()?.parent());
        (version.unwrap_or_default(), prefix.map(Into::into), module)
    }
}
