//! `data/commands.toml`: what is known of the commands in job scripts.

use std::sync::LazyLock;

use indexmap::IndexMap;
use serde::Deserialize;

pub static COMMANDS: LazyLock<Commands> = LazyLock::new(|| {
    toml::from_str(include_str!("../../data/commands.toml")).expect("the tests read this file")
});

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Commands {
    pub utilities: Names,
    pub shells: Names,
    pythons: Names,
    pub test_drivers: IndexMap<String, String>,
    pub builders: Names,
    pub plain_compilers: Names,
    pub wrapped_compilers: Names,
    pub spawners: Names,
    pub rendezvous: String,
    pub prefixes: IndexMap<String, Prefix>,
    pub mpi_launchers: MpiLaunchers,
    pub mpi_modules: MpiModules,
    pub cpus: IndexMap<String, Cpu>,
}

#[derive(Default, Deserialize)]
pub struct Names(String);

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Prefix {
    pub values: Names,
    pub skip: Names,
    pub operands: usize,
    pub container: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct MpiLaunchers {
    pub names: Names,
    pub ranks: Names,
    pub ranks_per_node: Names,
    pub one_value: Names,
    pub two_values: Names,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct MpiModules {
    pub any: Names,
    pub but: Names,
    pub mpich: Names,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Cpu {
    pub machine: String,
    pub level: Option<u8>,
}

impl Names {
    pub fn has(&self, name: &str) -> bool {
        self.0.split_ascii_whitespace().any(|known| known == name)
    }

    /// Whether one is a part of `text`, in any letter case.
    pub fn occur_in(&self, text: &str) -> bool {
        let text = text.to_lowercase();
        self.0.split_ascii_whitespace().any(|known| text.contains(known))
    }
}

impl Commands {
    pub fn is_launcher(&self, name: &str) -> bool {
        name == "srun" || self.mpi_launchers.names.has(name)
    }

    /// `program` may be a path, and may end in a version.
    pub fn is_python(&self, program: &str) -> bool {
        let name = program.rsplit('/').next().unwrap_or(program);
        self.pythons.has(name.trim_end_matches(|c: char| c.is_ascii_digit() || c == '.'))
    }

    pub fn compiles(&self, name: &str) -> bool {
        self.plain_compilers.has(name) || self.wrapped_compilers.has(name)
    }
}
