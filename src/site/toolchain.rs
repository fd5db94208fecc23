//! A toolchain: modules, compilers and an MPI that belong together.

use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::de::value::MapAccessDeserializer;
use serde::{Deserialize, Serialize};

use super::{Site, inherit};
use crate::diagnostic::{Error, Result, keywords};
use crate::host::{Document, Words, shell, shipped};
use crate::node::{Backend, GpuModel};
use crate::shape::Request;

/// This name stands for whichever toolchain the job would get by naming none.
const DEFAULT: &str = "default";

keywords! {
    /// What happens to the loaded modules before a toolchain's are loaded.
    #[derive(Default)]
    pub enum ModuleReset as "module reset" {
        Purge = "purge",
        Reset = "reset",
        #[default]
        Keep = "keep",
    }
}

keywords! {
    /// The MPI library that a toolchain declares.
    #[derive(Default)]
    pub enum MpiKind as "MPI" {
        OpenMpi = "openmpi",
        Mpich = "mpich",
        CrayMpich = "cray-mpich",
        IntelMpi = "intel-mpi",
        #[default]
        None = "none",
    }
}

/// A toolchain with all that it extends merged in. `ToolchainKeys` explains the fields.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Toolchain {
    pub name: String,
    pub backend: Backend,
    pub modules: Vec<String>,
    /// The modules, also among `provides`, that a shipped profile names and the user does not.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub shipped_modules: Vec<String>,
    /// The modules of `--module`, which are loaded last.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub added_modules: Vec<String>,
    /// The modules of a run that is being repeated, whose versions are to be loaded again.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub earlier_modules: Vec<String>,
    pub module_reset: ModuleReset,
    pub needs: Vec<String>,
    pub cc: Option<String>,
    pub cxx: Option<String>,
    pub fc: Option<String>,
    /// When this is `None`, the MPI is found out from `mpicc`.
    pub mpi: Option<MpiSettings>,
    pub launcher: Option<Words>,
    /// Values may hold `$VAR`.
    pub env: IndexMap<String, String>,
    /// What a name in `needs` brings, in place of a package.
    pub provides: IndexMap<String, Provided>,
}

/// A toolchain as a profile or a recipe writes it.
#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[schemars(rename = "Toolchain")]
pub struct ToolchainKeys {
    /// Another toolchain to start from; `default` is the one that the job would get otherwise.
    extends: Option<String>,
    /// When left out, that of the job's GPUs.
    backend: Option<Backend>,
    /// Modules, in the order of loading.
    modules: Words,
    /// What happens to the loaded modules first; by default, what the site says.
    module_reset: Option<ModuleReset>,
    /// Packages that are built first, such as a compiler.
    needs: Words,
    /// The C compiler.
    cc: Option<String>,
    /// The C++ compiler.
    cxx: Option<String>,
    /// The Fortran compiler.
    fc: Option<String>,
    /// The MPI library: its kind alone, or a table. When left out, whatever `mpicc` is.
    mpi: Option<WordOrTable>,
    /// `srun`, `mpirun` or `mpiexec`, or a list with options.
    launcher: Option<Words>,
    /// Variables for building and running. Values may hold `$VAR`.
    #[serde(deserialize_with = "variables")]
    env: IndexMap<String, String>,
    /// What a name in `needs` brings, in place of a package.
    provides: IndexMap<String, Provided>,
}

/// How to compile for and launch with an MPI library.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct MpiSettings {
    /// Which MPI it is.
    pub kind: MpiKind,
    /// Its wrapper for C.
    pub cc: Option<String>,
    /// Its wrapper for C++.
    pub cxx: Option<String>,
    /// Its wrapper for Fortran.
    pub fc: Option<String>,
    /// Flags for compilers that bypass the wrappers. May hold `$VAR`, whose value may be several
    /// words.
    #[serde(default, deserialize_with = "Words::into_list")]
    #[schemars(with = "Words")]
    pub cflags: Vec<String>,
    /// Flags for linkers that bypass the wrappers.
    #[serde(default, deserialize_with = "Words::into_list")]
    #[schemars(with = "Words")]
    pub libs: Vec<String>,
    /// What GPU-aware MPI needs at run time.
    #[serde(default, deserialize_with = "variables")]
    pub env: IndexMap<String, String>,
    /// The library that GPU-aware MPI needs linked, such as `libmpi_gtl_hsa`.
    pub gpu_library: Option<String>,
    /// The value of `srun --mpi`.
    pub pmi: Option<String>,
}

/// Software that the site has installed, and that stands in for a package.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Provided {
    /// Modules to load.
    #[serde(deserialize_with = "Words::into_list")]
    #[schemars(with = "Words")]
    pub modules: Vec<String>,
    /// Variables to set.
    #[serde(deserialize_with = "variables")]
    pub env: IndexMap<String, String>,
}

impl From<MpiKind> for MpiSettings {
    fn from(kind: MpiKind) -> Self {
        Self { kind, ..Self::default() }
    }
}

/// The MPI library: its kind alone, or a table.
#[derive(Debug, JsonSchema)]
#[serde(untagged)]
enum WordOrTable {
    Word(MpiKind),
    Table(Box<MpiSettings>),
}

/// This is written by hand, since an untagged enum would lose the place of a mistake and the nearest
/// key.
impl<'de> Deserialize<'de> for WordOrTable {
    fn deserialize<D: serde::Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        struct Visitor;

        impl<'de> serde::de::Visitor<'de> for Visitor {
            type Value = WordOrTable;

            fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.write_str("the kind of MPI in quotes, or a table")
            }

            fn visit_str<E: serde::de::Error>(self, word: &str) -> Result<WordOrTable, E> {
                word.parse().map(WordOrTable::Word).map_err(E::custom)
            }

            fn visit_map<A: serde::de::MapAccess<'de>>(
                self,
                map: A,
            ) -> Result<WordOrTable, A::Error> {
                Deserialize::deserialize(MapAccessDeserializer::new(map)).map(WordOrTable::Table)
            }
        }

        from.deserialize_any(Visitor)
    }
}

/// Reads a table of variables, whose values may be written as bare numbers.
pub(super) fn variables<'de, D: serde::Deserializer<'de>>(
    from: D,
) -> Result<IndexMap<String, String>, D::Error> {
    let variable = |(name, value): (String, toml::Value)| {
        let fault = |what| Err(serde::de::Error::custom(format!("`{name}` {what}")));
        match value {
            _ if !shell::is_variable_name(&name) => fault("is not a name for a variable"),
            toml::Value::Array(_) | toml::Value::Table(_) => fault("must be text or a number"),
            toml::Value::String(text) => Ok((name, text)),
            other => Ok((name, other.to_string())),
        }
    };
    IndexMap::<String, toml::Value>::deserialize(from)?.into_iter().map(variable).collect()
}

impl Site {
    /// The toolchain called `name`, or the default for `request`. `recipe` is the recipe's
    /// `toolchain` table.
    pub fn toolchain(
        &self,
        name: Option<&str>,
        request: &Request,
        recipe: &Document,
    ) -> Result<Toolchain> {
        let gpu = request.gpu_models.first().filter(|_| request.gpus_per_rank > 0);
        let backend =
            gpu.and_then(|gpu| GpuModel::named(gpu)).map_or(Backend::Cpu, GpuModel::backend);
        let default = self.default_toolchain(request, backend);
        let name = name.filter(|name| Some(*name) != default).unwrap_or(DEFAULT);
        let table = self.toolchain_table(name, default, recipe)?;
        let written: ToolchainKeys = table.decode()?;
        Ok(Toolchain {
            name: default.filter(|_| name == DEFAULT).unwrap_or(name).to_owned(),
            backend: written.backend.unwrap_or(backend),
            modules: written.modules.0,
            shipped_modules: shipped_modules(&table),
            added_modules: Vec::new(),
            earlier_modules: Vec::new(),
            module_reset: written.module_reset.unwrap_or(self.module_reset),
            needs: written.needs.0,
            cc: written.cc,
            cxx: written.cxx,
            fc: written.fc,
            mpi: written.mpi.map(|mpi| match mpi {
                WordOrTable::Word(kind) => kind.into(),
                WordOrTable::Table(mpi) => *mpi,
            }),
            launcher: written.launcher,
            env: written.env,
            provides: written.provides,
        })
    }

    /// The site's own toolchains, in the order written.
    pub fn toolchains(&self) -> Result<Vec<Toolchain>> {
        let (request, recipe) = (Request::default(), Document::default());
        self.toolchains.keys().map(|name| self.toolchain(Some(name), &request, &recipe)).collect()
    }

    /// The backend that a toolchain fixes before the partition is known. `toolchain` reports any mistake
    /// later.
    pub(super) fn backend_of(&self, name: Option<&str>, recipe: &Document) -> Option<Backend> {
        self.toolchain_table(name.unwrap_or(DEFAULT), None, recipe).ok()?.value("backend").ok()?
    }

    fn default_toolchain(&self, request: &Request, backend: Backend) -> Option<&str> {
        let partition = request.partition.as_deref().and_then(|name| self.partition(name));
        let node = self.node_types(request).into_iter().next();
        let own = partition.and_then(|partition| partition.toolchain.as_deref());
        let own = own.or(node.and_then(|node| node.toolchain.as_deref()));
        let leaves_gpus_idle = request.gpus_per_rank == 0 && node.is_some_and(|node| node.gpus > 0);
        own.filter(|_| !leaves_gpus_idle)
            .or(self.default_toolchain.get(&backend).map(String::as_str))
    }

    fn toolchain_table(
        &self,
        name: &str,
        default: Option<&str>,
        recipe: &Document,
    ) -> Result<Document> {
        let tables = self.toolchains.under(recipe);
        let find = |name: &str| {
            let table = tables.table(name)?;
            match default {
                Some(base) if name == DEFAULT && base != DEFAULT && !table.has("extends") => {
                    Ok(inherit::entry("toolchain", base, &tables)?.under(&table))
                }
                _ if name == DEFAULT || tables.has(name) => Ok(table),
                _ => {
                    let known = tables.keys().filter(|name| *name != DEFAULT).chain([DEFAULT]);
                    Err(Error::unknown("toolchain", name, known))
                }
            }
        };
        inherit::flatten("toolchain", name, find)
    }
}

fn shipped_modules(toolchain: &Document) -> Vec<String> {
    let entries = toolchain.strings_by_file("modules");
    let names = |is_shipped: bool| {
        let is_wanted = move |file| shipped::files("sites").any(|it| it.path == file) == is_shipped;
        let own = entries.iter().filter(move |(_, file)| is_wanted(*file));
        own.flat_map(|(entry, _)| entry.split_whitespace())
    };
    names(true).filter(|name| names(false).all(|own| own != *name)).map(str::to_owned).collect()
}
