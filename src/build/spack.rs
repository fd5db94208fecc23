//! A toolchain as Spack's configuration, and the commands that install a spec with it.

use std::fmt::Write;
use std::path::{Path, PathBuf};

use indexmap::IndexMap;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::probe::Prober;
use super::{BuildTarget, Software, tools};
use crate::diagnostic::Result;
use crate::host::shell::quote_path;
use crate::host::{Document, Environment, Word};
use crate::node::Backend;
use crate::site::MpiKind;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct External {
    name: String,
    modules: Vec<String>,
    mpi: Option<MpiKind>,
    program: Option<String>,
    prefix_variable: Option<String>,
    #[serde(default)]
    compilers: IndexMap<String, String>,
    /// The package has the variant `+cuda`, which is assumed to be on in a toolchain for CUDA.
    #[serde(default)]
    cuda_variant: bool,
}

/// The configuration that lets Spack use a toolchain and the store.
#[derive(Debug, Clone)]
pub struct SpackSettings {
    /// The contents of each of Spack's files, by the name of its section.
    pub sections: Map<String, Value>,
    /// The value of `SPACK_USER_CACHE_PATH`, which is otherwise in the small home folder.
    pub user_cache: PathBuf,
    /// False where the modules cannot be loaded, so that the externals have no prefixes.
    pub has_prefixes: bool,
}

impl Prober<'_> {
    pub(super) fn spack_settings(
        &mut self,
        target: &BuildTarget,
        software: &Software,
    ) -> Result<SpackSettings> {
        let (toolchain, environment) = (&software.toolchain, software.environment());
        let mpi = match (&software.mpi, &environment) {
            (None, Some(environment)) => self.find_mpi(toolchain, None, environment)?,
            (mpi, _) => mpi.clone(),
        };
        let modules =
            software.loaded.as_ref().map_or(&software.setup.modules.names, |all| &all.all);
        let known = Document::parse("data/spack.toml", include_str!("../../data/spack.toml"))?;
        let mut packages = Map::new();
        let mut all = Map::new();
        let mut compilers = Vec::new();
        for external in known.value::<Vec<External>>("external")?.unwrap_or_default() {
            let is_used =
                external.mpi.is_none_or(|kind| mpi.as_ref().is_some_and(|own| own.kind == kind));
            let found = is_used.then(|| external.find(modules, environment.as_ref())).flatten();
            let Some((mut spec, mut entry)) = found else { continue };
            if external.mpi.is_some() {
                all.insert("providers".into(), json!({ "mpi": [external.name] }));
                packages.insert("mpi".into(), json!({ "buildable": false, "require": spec }));
            }
            compilers.extend((!external.compilers.is_empty()).then(|| spec.clone()));
            if external.cuda_variant && toolchain.backend == Backend::Cuda {
                spec += " +cuda";
            }
            entry.shift_insert(0, "spec".into(), spec.into());
            packages.insert(external.name, json!({ "externals": [entry], "buildable": false }));
        }
        let architectures = target.architectures().join(",");
        if architectures.starts_with("sm_") {
            all.insert(
                "variants".into(),
                format!("cuda_arch={}", architectures.replace("sm_", "")).into(),
            );
        } else if architectures.starts_with("gfx") {
            all.insert("variants".into(), format!("amdgpu_target={architectures}").into());
        }
        // Spack would otherwise build for the CPU of the node that it runs on.
        if self.context.site.has_slurm() && cfg!(target_arch = "x86_64") {
            all.insert("target".into(), json!(["x86_64_v3"]));
        }
        packages.shift_insert(0, "all".into(), all.into());
        let root = self.context.store.root.join("spack");
        let sections = [
            (
                "config",
                json!({
                    "install_tree": { "root": root.join("install") },
                    "build_stage": ["$tempdir/$user/spack-stage"],
                    "source_cache": root.join("sources"),
                    "misc_cache": root.join("cache"),
                }),
            ),
            ("packages", packages.into()),
            (
                "modules",
                json!({ "default": {
                    "roots": { "lmod": root.join("modules") },
                    "enable": if compilers.is_empty() { json!([]) } else { json!(["lmod"]) },
                    "lmod": { "core_compilers": compilers, "all": { "autoload": "direct" } },
                }}),
            ),
        ];
        Ok(SpackSettings {
            sections: sections.into_iter().map(|(name, body)| (name.to_owned(), body)).collect(),
            user_cache: root.join("user"),
            has_prefixes: environment.is_some(),
        })
    }
}

impl External {
    /// Returns the package's spec, and the other keys of its entry under `externals`.
    fn find(
        &self,
        modules: &[String],
        environment: Option<&Environment>,
    ) -> Option<(String, Map<String, Value>)> {
        let is_own =
            |module: &&String| self.modules.iter().any(|own| module.split('/').next() == Some(own));
        let module = modules.iter().find(is_own);
        let program = environment.and_then(|known| known.which(self.program.as_deref()?));
        let from_module =
            module.map(|name| tools::version_in(name.rsplit('/').next().unwrap_or(name)));
        let version = from_module
            .filter(|version| !version.is_empty())
            .or_else(|| Some(tools::version_of(program.as_deref()?, environment?)))
            .filter(|version| !version.is_empty())?;
        let named = environment.and_then(|known| known.get(self.prefix_variable.as_deref()?));
        let prefix = named.map(Path::new).or_else(|| program.as_deref()?.parent()?.parent());
        let mut entry = Map::new();
        entry.extend(prefix.map(|prefix| ("prefix".into(), json!(prefix))));
        entry.extend(module.map(|module| ("modules".into(), json!([module]))));
        let paths: Map<String, Value> = (self.compilers.iter())
            .filter_map(|(language, name)| {
                Some((language.clone(), json!(environment?.which(name)?)))
            })
            .collect();
        if !paths.is_empty() {
            entry.insert("extra_attributes".into(), json!({ "compilers": paths }));
        }
        Some((format!("{}@{}", self.name, tools::dotted(&version)), entry))
    }
}

impl SpackSettings {
    /// Each file's name and text.
    pub fn files(&self) -> impl Iterator<Item = (String, String)> {
        self.sections
            .iter()
            .map(|(name, body)| (format!("{name}.yaml"), yaml(&json!({ name: body }), 0)))
    }

    /// Installs `spec` through an environment in the current folder, and links its files into `prefix`.
    pub(super) fn install(&self, spec: &Word, prefix: &Path, jobs: u32) -> String {
        let (spec, prefix) = (spec.quoted(), quote_path(prefix));
        let mut environment = self.sections.clone();
        environment.insert("view".into(), false.into());
        format!(
            "export SPACK_USER_CACHE_PATH=${{SPACK_USER_CACHE_PATH:-{}}}\n\
             export SPACK_PYTHON=${{SPACK_PYTHON:-$(command -v python3)}}\n\
             cat >spack.yaml <<'END'\n{}END\n\
             spack --env-dir . add {spec}\n\
             spack --env-dir . install --fail-fast --show-log-on-error --jobs {jobs}\n\
             installed=$(spack --env-dir . location --install-dir {spec})\n\
             cp -Rs \"${{installed:?}}\"/. {prefix}\n",
            quote_path(&self.user_cache),
            yaml(&json!({ "spack": environment }), 0),
        )
    }
}

/// Writes tables as blocks, and the rest as JSON, which is YAML too.
fn yaml(table: &Value, depth: usize) -> String {
    let mut text = String::new();
    let indent = "  ".repeat(depth);
    for (key, value) in table.as_object().into_iter().flatten() {
        let _ = match value {
            Value::Object(inner) if !inner.is_empty() => {
                write!(text, "{indent}{key}:\n{}", yaml(value, depth + 1))
            }
            Value::Array(items) if items.first().is_some_and(Value::is_object) => {
                let item = |item| format!("{indent}- {}", yaml(item, depth + 1).trim_start());
                write!(text, "{indent}{key}:\n{}", items.iter().map(item).collect::<String>())
            }
            other => writeln!(text, "{indent}{key}: {other}"),
        };
    }
    text
}
