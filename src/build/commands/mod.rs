//! `build.sh`: the commands that configure, compile and install one package.

mod cmake;
mod make;
mod pip;
mod pyproject;

use std::path::{Path, PathBuf};

use indexmap::IndexMap;

pub use pip::WHEELHOUSE;
pub use pyproject::{Pyproject, project_of};

use super::PackageNode;
use super::Software;
use super::compilers::{Compilers, LANGUAGES, NATIVE};
use crate::check::with_checked_pipes;
use crate::diagnostic::Result;
use crate::host::shell::{comment, quote, quote_path};
use crate::host::{Word, Words};
use crate::recipe::{Bash, CommandLine, Filling, Scalar, System};

/// Writes the script that builds one package into one prefix.
pub struct Commands<'a> {
    pub node: &'a PackageNode,
    pub system: System,
    pub software: Software,
    pub compilers: &'a Compilers,
    /// Where sortie can read the top build file now, and where the commands will find it.
    pub source: PathBuf,
    pub copy: PathBuf,
    /// Where the commands run: CMake's build folder, or that place in the copy of the source.
    pub folder: PathBuf,
    pub prefix: &'a Path,
    /// The folder for what pip downloads.
    pub downloads: &'a Path,
    pub jobs: u32,
}

impl Commands<'_> {
    pub fn script(&self) -> Result<String> {
        let name = &self.node.name;
        let title = comment(&format!("Builds {name}. Written by sortie; it can be run by hand."));
        let (setup, folder) = (self.software.setup.for_script(), quote_path(&self.folder));
        Ok(format!("#!/bin/bash\n{title}\nset -e\n{setup}cd {folder}\n{}", self.steps()?))
    }

    fn filling(&self) -> Filling<'_> {
        self.software.placeholders.filling(&self.node.document)
    }

    /// The commands of the script, without the lines that set up its environment.
    pub fn steps(&self) -> Result<String> {
        let package = &self.node.package;
        // Each of the user's scripts runs in a subshell, so that a `cd` or an `exit 0` stays there.
        let subshell = |bash: &Option<Bash>| match bash {
            Some(bash) => bash
                .fill(self.filling())
                .map(|lines| format!("(\n{})\n", with_checked_pipes(&lines))),
            None => Ok(String::new()),
        };
        let building = match self.system {
            _ if self.node.is_python_environment => self.python_environment()?,
            _ if package.spack.is_some() => self.spack()?,
            System::Pip if self.node.is_wheel() => self.wheel()?,
            System::Pip => {
                return Err(error!("{} is a Python project", self.node.name)
                    .at(self.node.document.locate(&[]))
                    .hint("say so with `system = \"pip\"`"));
            }
            System::CMake => self.cmake()?,
            System::Make => self.mpi_names() + &self.make()?,
            System::Autotools => self.mpi_names() + &self.autotools()?,
            System::Script => {
                self.mpi_names() + &self.flag_exports("")? + &self.option_exports()?
            }
            System::None => format!("cp -a . {}\n", quote_path(self.prefix)),
        };
        let lines = subshell(&package.before)?
            + &building
            + &subshell(&package.script)?
            + &subshell(&package.after)?;
        Ok(match &self.compilers.cpu {
            Some(cpu) => lines.replace(NATIVE, &format!("-march={}", quote(&cpu.name))),
            None => lines,
        })
    }

    fn spack(&self) -> Result<String> {
        let spec = self.filling().word(self.node.package.spack.as_deref().unwrap_or_default())?;
        let settings = self.software.spack.iter();
        Ok(settings.map(|spack| spack.install(&spec, self.prefix, self.jobs)).collect())
    }

    fn installs(&self) -> bool {
        self.node.package.install != Some(false)
    }

    /// Points `mpicc` and its like at this MPI's wrappers, for makefiles that use those names.
    fn mpi_names(&self) -> String {
        let is_renamed = |cc: &str| cc.contains("mpicc") && cc != "mpicc";
        let mpi = self.software.mpi.as_ref().filter(|mpi| is_renamed(&mpi.wrappers[0]));
        let Some(mpi) = mpi else { return String::new() };
        let mut lines = "mkdir -p .mpi\n".to_owned();
        for (name, index) in
            [("mpicc", 0), ("mpicxx", 1), ("mpic++", 1), ("mpif90", 2), ("mpifort", 2)]
        {
            let wrapper = Word::parse(&mpi.wrappers[index]).quoted();
            lines += &format!(
                "if wrapper=$(command -v {wrapper}); then ln -sf \"$wrapper\" .mpi/{name}; fi\n"
            );
        }
        lines + "export PATH=$PWD/.mpi:$PATH\n"
    }

    /// Each variable with the flags to add to it, as text that a shell will split again.
    fn flags(&self) -> Result<Vec<(&'static str, Word)>> {
        let package = &self.node.package;
        let own = [&package.cflags, &package.cxxflags, &package.fflags];
        let mut flags = Vec::new();
        for ((language, derived), own) in LANGUAGES.iter().zip(&self.compilers.flags).zip(own) {
            flags.push((language.flags_variable, self.flag_line(derived, own)?));
        }
        flags.push(("LDFLAGS", self.flag_line(&[], &package.ldflags)?));
        flags.retain(|(_, line)| *line != Word::default());
        Ok(flags)
    }

    fn flag_line(&self, derived: &[Word], own: &Words) -> Result<Word> {
        let mut flags = derived.to_vec();
        for text in own.iter().filter(|text| !text.trim().is_empty()) {
            flags.extend(CommandLine::Text(text.clone()).split(self.filling())?);
        }
        let requoted =
            |flag: &Word| flag.as_literal().map_or(flag.clone(), |text| Word::literal(quote(text)));
        Ok(Word::join(&flags.iter().map(requoted).collect::<Vec<_>>(), " "))
    }

    /// `usual` stands in for a variable that the shell has not set.
    fn flag_exports(&self, usual: &str) -> Result<String> {
        let export = |(name, line): (&str, Word)| {
            flag_export(name, if name == "LDFLAGS" { "" } else { usual }, &line)
        };
        Ok(self.flags()?.into_iter().map(export).collect())
    }

    fn libraries(&self) -> Option<Word> {
        let libraries = self.compilers.libraries.iter().find(|libraries| !libraries.is_empty())?;
        Some(Word::join(libraries, " "))
    }

    /// The options with their placeholders filled in, `booleans` for false and true, and lists joined.
    fn options(&self, booleans: [&str; 2], separator: &str) -> Result<IndexMap<String, Word>> {
        let mut options = IndexMap::new();
        for (name, value) in &self.node.package.options {
            let mut items = Vec::new();
            for item in value.items() {
                match item {
                    Scalar::Boolean(truth) => {
                        items.push(Word::literal(booleans[usize::from(*truth)]))
                    }
                    other => items.extend(self.filling().words(&other.to_string())?),
                }
            }
            let separator = if name.contains("FLAGS") { " " } else { separator };
            options
                .insert(self.filling().verbatim(name)?.to_string(), Word::join(&items, separator));
        }
        Ok(options)
    }

    fn option_exports(&self) -> Result<String> {
        let options = self.options(["0", "1"], " ")?;
        let settings = options.iter().map(|(name, value)| value.prefixed(&format!("{name}=")));
        Ok(settings.map(|setting| format!("export {}\n", setting.quoted())).collect())
    }

    fn each_target(&self, command: &str, option: &str) -> String {
        let line = |target: &String| format!("{command} {option}{}\n", quote(target));
        match self.node.package.targets.as_slice() {
            [] => format!("{command}\n"),
            targets => targets.iter().map(line).collect(),
        }
    }
}

fn flag_export(name: &str, usual: &str, line: &Word) -> String {
    format!("export {name}=\"${{{name}:-{usual}}} {}\"\n", line.inside_double_quotes())
}
