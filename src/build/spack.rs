//! A toolchain as Spack's configuration, and the commands that install a spec with it.

use std::fmt::Write;
use std::path::{Path, PathBuf};

use serde_json::{Map, Value, json};

use super::probe::Prober;
use super::spack_externals::{External, Search};
use super::{BuildTarget, Software};
use crate::diagnostic::Result;
use crate::host::Word;
use crate::host::shell::quote_path;
use crate::node::Backend;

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
        let search = Search { toolchain, modules, environment: environment.as_ref() };
        let known = External::all()?;
        let own_compiler = search.compiler(&known).or(known.first());
        let mut packages = Map::new();
        let mut all = Map::new();
        let mut compilers = Vec::new();
        for (index, external) in known.iter().enumerate() {
            let name = &external.name;
            let is_own_compiler = own_compiler.is_some_and(|own| own.name == *name);
            let is_used = match external.mpi {
                Some(kind) => mpi.as_ref().is_some_and(|own| own.kind == kind),
                None => is_own_compiler || index == 0 || !external.is_only_a_compiler(),
            };
            let found = is_used.then(|| search.find(external)).flatten();
            // A requirement would fail each package that builds only with GCC.
            for language in external.compilers.keys().filter(|_| is_own_compiler) {
                let is_there = found.as_ref().is_some_and(|it| it.compilers.contains_key(language));
                if is_there || environment.is_none() {
                    packages.insert(language.clone(), json!({ "prefer": [name] }));
                }
            }
            let Some(found) = found else { continue };
            let mut spec = format!("{name}@{}", found.version);
            if external.mpi.is_some() {
                all.insert("providers".into(), json!({ "mpi": [name] }));
                packages.insert("mpi".into(), json!({ "buildable": false, "require": spec }));
            }
            compilers.extend((!external.compilers.is_empty()).then(|| spec.clone()));
            if external.cuda_variant && toolchain.backend == Backend::Cuda {
                spec += " +cuda";
            }
            packages.insert(name.clone(), found.table(&spec));
            for part in external.parts_in(&found) {
                packages.insert(part.clone(), found.table(&format!("{part}@{}", found.version)));
            }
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
