//! `data/commands.toml`: what is known of the commands in job scripts.

use std::sync::LazyLock;

use indexmap::IndexMap;
use serde::Deserialize;

use super::bash::UNKNOWN;
use crate::host::{Names, Patterns};
use crate::slurm::SRUN;

pub static COMMANDS: LazyLock<KnownCommands> = LazyLock::new(|| {
    toml::from_str(include_str!("../../data/commands.toml")).expect("the tests read this file")
});

/// The contents of `data/commands.toml`, whose comments explain each key.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct KnownCommands {
    pub utilities: Names,
    pub shells: Names,
    pythons: Names,
    pub test_drivers: IndexMap<String, String>,
    pub builders: Names,
    pub plain_compilers: Names,
    pub wrapped_compilers: Names,
    pub spawners: Names,
    pub rendezvous: String,
    images: Patterns,
    pub launches: Launches,
    pub prefixes: IndexMap<String, PrefixCommand>,
    pub mpi_launchers: MpiLaunchers,
    pub mpi_modules: MpiModules,
    pub cpus: IndexMap<String, CpuFamily>,
}

/// What tells a script's launches from its other commands.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Launches {
    pub minor: Names,
    pub questions: Patterns,
    pub runners: Patterns,
    pub starters: Names,
    pub becomers: Names,
    pub notable: Names,
    pub copiers: Names,
    pub stoppers: Names,
    pub other_shells: Names,
    pub installed: Names,
    pub code: Names,
    pub shell_errors: Patterns,
    pub builtin_errors: Patterns,
}

/// A command that runs the rest of its line, such as `env` or `timeout`.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct PrefixCommand {
    pub values: Names,
    pub skip: Names,
    pub operands: usize,
    pub container: bool,
}

impl PrefixCommand {
    /// Of several short options in one word, as in `-eB`, the last may take a value.
    fn takes_value(&self, option: &str) -> bool {
        let letters =
            option.strip_prefix('-').filter(|it| it.bytes().all(|c| c.is_ascii_alphabetic()));
        let is_last = |it: &str| it.len() == 2 && option.ends_with(&it[1..]);
        self.values.has(option)
            || (self.container
                && letters.is_some_and(|it| it.len() <= 3)
                && self.values.iter().any(is_last))
    }
}

/// The launchers other than `srun`, and their options.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct MpiLaunchers {
    pub names: Names,
    pub ranks: Names,
    pub ranks_per_node: Names,
    pub one_value: Names,
    pub two_values: Names,
}

/// Parts of the names of modules that bring their own MPI.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct MpiModules {
    pub any: Names,
    pub but: Names,
    pub mpich: Names,
}

/// A CPU's instruction set, and N of x86-64-vN.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CpuFamily {
    pub machine: String,
    pub level: Option<u8>,
}

impl KnownCommands {
    pub fn is_launcher(&self, name: &str) -> bool {
        name == SRUN || self.mpi_launchers.names.has(name)
    }

    pub fn is_housekeeping(&self, name: &str) -> bool {
        self.utilities.has(name) || self.launches.minor.has(name)
    }

    /// Whether `name` is a shell, also one whose syntax is not read.
    pub fn is_any_shell(&self, name: &str) -> bool {
        self.shells.has(name) || self.launches.other_shells.has(name)
    }

    /// `program` may be a path, and may end in a version.
    pub fn is_python(&self, program: &str) -> bool {
        let name = program.rsplit('/').next().unwrap_or(program);
        self.pythons.has(name.trim_end_matches(|c: char| c.is_ascii_digit() || c == '.'))
    }

    /// If the program `name` runs the rest of its line, the number of words before that rest.
    pub fn prefix_length<'w>(
        &self,
        name: &str,
        word: impl Fn(usize) -> Option<&'w str>,
    ) -> Option<usize> {
        let prefix = self.prefixes.get(name)?;
        let mut at = 1;
        let is_option = |at| word(at).is_some_and(|it| it.starts_with('-'));
        loop {
            match word(at)? {
                "--" => break at += 1,
                option if prefix.takes_value(option) => at += 2,
                // Unknown text holds options if the image is still to come.
                unknown
                    if prefix.container
                        && unknown.chars().all(|c| c == UNKNOWN)
                        && word(at + 1)
                            .is_some_and(|it| it.starts_with('-') || self.images.is_match(it)) =>
                {
                    at += 1
                }
                option if option.starts_with('-') || prefix.skip.has(option) => at += 1,
                setting if name == "env" && setting.contains('=') => at += 1,
                _ => break,
            }
        }
        if prefix.container {
            let subcommand = (1..at).filter_map(&word).find(|it| prefix.skip.has(it))?;
            // Options after the image go to its runscript, so the image itself is the program.
            if subcommand == "run" && is_option(at + 1) {
                return Some(at);
            }
        }
        // `taskset -p` reports on a process, and runs nothing.
        let reports = name == "taskset"
            && word(1)?.starts_with('-')
            && word(1)?.contains('p')
            && word(1)? != "--cpu-list";
        (!reports && at < 256).then_some(at + prefix.operands)
    }

    /// Returns the program that `command` runs after prefixes such as `env` and `time`, or `None` if it
    /// runs in a container.
    pub fn program_of<'w>(&self, mut command: &'w [String]) -> Option<&'w str> {
        loop {
            let name = command.first()?.rsplit('/').next()?;
            let Some(length) = self.prefix_length(name, |at| command.get(at).map(String::as_str))
            else {
                return Some(&command[0]);
            };
            command = command.get(length..).filter(|_| !self.prefixes[name].container)?;
        }
    }

    /// Whether a rule can look at the arguments of `program`, which may be a path.
    pub fn reads_arguments_of(&self, program: &str) -> bool {
        let name = program.rsplit('/').next().unwrap_or(program);
        let lists = [&self.utilities, &self.shells, &self.builders, &self.spawners];
        lists.iter().any(|names| names.has(name))
            || self.prefixes.contains_key(name)
            || self.is_launcher(name)
            || self.is_python(name)
            || self.compiles(name)
    }

    pub fn compiles(&self, name: &str) -> bool {
        self.plain_compilers.has(name) || self.wrapped_compilers.has(name)
    }
}
