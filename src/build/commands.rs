//! `build.sh`: the commands that configure, compile and install one package.

use std::path::Path;

use indexmap::IndexMap;

use super::Software;
use super::compilers::{Compilers, LANGUAGES};
use super::graph::Node;
use crate::diagnostic::Result;
use crate::host::shell::{comment, quote, quote_path};
use crate::host::{Word, Words};
use crate::recipe::{CommandLine, Filling, Scalar, System};

pub struct Commands<'a> {
    pub node: &'a Node,
    pub system: System,
    pub software: &'a Software,
    pub compilers: &'a Compilers,
    pub filling: Filling<'a>,
    /// Where the top build file is, in the source itself.
    pub source: &'a Path,
    /// Where the commands run: CMake's build folder, or that place in the copy of the source.
    pub folder: &'a Path,
    pub prefix: &'a Path,
    pub jobs: u32,
}

impl Commands<'_> {
    pub fn script(&self) -> Result<String> {
        Ok(self.opening() + &self.steps()?)
    }

    /// Only lets the build tool look for work, and installs nothing.
    pub fn refreshing_script(&self) -> String {
        self.opening() + &self.cmake_build()
    }

    fn opening(&self) -> String {
        let title = comment(&format!(
            "Builds {}. Written by sortie; it can be run by hand.",
            self.node.name
        ));
        format!(
            "#!/bin/bash\n{title}\nset -e\n{}cd {}\n",
            self.software.setup.for_script(),
            quote_path(self.folder)
        )
    }

    /// What follows the environment.
    pub fn steps(&self) -> Result<String> {
        let package = &self.node.package;
        let mut lines = match self.system {
            System::CMake => self.cmake()?,
            System::Make => self.mpi_names() + &self.make()?,
            System::Autotools => self.mpi_names() + &self.autotools()?,
            System::Script => {
                self.mpi_names() + &self.flag_exports("")? + &self.option_exports()?
            }
            System::None => format!("cp -a . {}\n", quote_path(self.prefix)),
        };
        // Each in a shell of its own, so that a `cd` or an `exit 0` stays there.
        for bash in [&package.script, &package.after].into_iter().flatten() {
            lines += &format!("(\n{}:\n)\n", bash.fill(self.filling)?);
        }
        Ok(lines)
    }

    fn installs(&self) -> bool {
        self.node.package.install != Some(false)
    }

    /// For makefiles that name `mpicc` themselves, where that name is another MPI's.
    fn mpi_names(&self) -> String {
        let Some(mpi) = self
            .software
            .mpi
            .as_ref()
            .filter(|mpi| mpi.wrappers[0].contains("mpicc") && mpi.wrappers[0] != "mpicc")
        else {
            return String::new();
        };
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
        flags.push(("LDFLAGS", self.flag_line(&self.compilers.link_flags, &package.ldflags)?));
        flags.retain(|(_, line)| *line != Word::default());
        Ok(flags)
    }

    fn flag_line(&self, derived: &[Word], own: &Words) -> Result<Word> {
        let mut flags = derived.to_vec();
        for text in own.iter().filter(|text| !text.trim().is_empty()) {
            flags.extend(CommandLine::Text(text.clone()).split(self.filling)?);
        }
        let requoted =
            |flag: &Word| flag.as_literal().map_or(flag.clone(), |text| Word::literal(quote(text)));
        Ok(Word::join(&flags.iter().map(requoted).collect::<Vec<_>>(), " "))
    }

    /// `usual` stands in for a variable that the shell has not set.
    fn flag_exports(&self, usual: &str) -> Result<String> {
        let export = |(name, line): (&str, Word)| {
            let usual = if name == "LDFLAGS" { "" } else { usual };
            format!("export {name}=\"${{{name}:-{usual}}} {}\"\n", line.inside_double_quotes())
        };
        Ok(self.flags()?.into_iter().map(export).collect())
    }

    fn libraries(&self) -> Option<Word> {
        self.compilers
            .libraries
            .iter()
            .find(|libraries| !libraries.is_empty())
            .map(|libraries| Word::join(libraries, " "))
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
                    other => items.extend(self.filling.words(&other.to_string())?),
                }
            }
            let separator = if name.contains("FLAGS") { " " } else { separator };
            options.insert(self.filling.verbatim(name)?.to_string(), Word::join(&items, separator));
        }
        Ok(options)
    }

    fn option_exports(&self) -> Result<String> {
        let options = self.options(["0", "1"], " ")?;
        Ok(options
            .iter()
            .map(|(name, value)| {
                format!("export {}\n", value.prefixed(&format!("{name}=")).quoted())
            })
            .collect())
    }

    fn cmake(&self) -> Result<String> {
        let package = &self.node.package;
        let mut settings: IndexMap<String, Word> = IndexMap::new();
        let mut set = |name: &str, value: Word| settings.insert(name.to_owned(), value);
        set("CMAKE_BUILD_TYPE", Word::literal(package.build_type.as_deref().unwrap_or("Release")));
        set("CMAKE_INSTALL_PREFIX", Word::path(self.prefix));
        set("CMAKE_INSTALL_RPATH", Word::literal("$ORIGIN/../lib;$ORIGIN/../lib64"));
        set("CMAKE_INSTALL_RPATH_USE_LINK_PATH", Word::literal("ON"));
        // So that a frozen program never loads a library from the build folder.
        set("CMAKE_BUILD_RPATH_USE_ORIGIN", Word::literal("ON"));
        if !self.node.is_project {
            set("CMAKE_POSITION_INDEPENDENT_CODE", Word::literal("ON"));
        }
        for (language, libraries) in
            LANGUAGES.iter().zip(&self.compilers.libraries).filter(|(_, list)| !list.is_empty())
        {
            set(
                &format!("CMAKE_{}_STANDARD_LIBRARIES", language.cmake_name),
                Word::join(libraries, " "),
            );
        }
        settings.extend(self.options(["OFF", "ON"], ";")?);
        // CMake reads CFLAGS and its like only where the option is not given.
        for (variable, line) in self.flags()? {
            let language = LANGUAGES.iter().find(|language| language.flags_variable == variable);
            let name = format!(
                "CMAKE_{}_FLAGS",
                language.map_or("EXE_LINKER", |language| language.cmake_name)
            );
            if let Some(given) = settings.get_mut(&name) {
                *given = Word::join([&line, &*given], " ");
            }
        }
        let mut lines = self.flag_exports("")?;
        lines += "export CMAKE_POLICY_VERSION_MINIMUM=3.5 # or CMake 4 refuses older projects\n";
        lines += &format!("cmake -S {} -B . --no-warn-unused-cli", quote_path(self.source));
        lines.extend(package.generator.iter().map(|generator| format!(" -G {}", quote(generator))));
        for (name, value) in &settings {
            lines += &format!(
                " \\\n    {}",
                value.prefixed(&format!("-D{}=", name.trim_start_matches("-D"))).quoted()
            );
        }
        lines += "\n";
        lines += &self.cmake_build();
        Ok(match (self.installs(), package.targets.is_empty() || package.install.is_some()) {
            (false, _) => lines,
            (true, true) => lines + "cmake --install .\n",
            (true, false) => format!(
                "{lines}# The install rules may name targets that were not built. Then what was built is frozen.\n\
                 cmake --install . || find {} -mindepth 1 -delete\n",
                quote_path(self.prefix)
            ),
        })
    }

    fn cmake_build(&self) -> String {
        let configuration =
            quote(self.node.package.build_type.as_deref().unwrap_or("Release")).into_owned();
        self.each_target(
            &format!("cmake --build . --config {configuration} --parallel {}", self.jobs),
            "--target ",
        )
    }

    fn each_target(&self, command: &str, option: &str) -> String {
        match self.node.package.targets.as_slice() {
            [] => format!("{command}\n"),
            targets => targets
                .iter()
                .map(|target| format!("{command} {option}{}\n", quote(target)))
                .collect(),
        }
    }

    fn make(&self) -> Result<String> {
        let mut lines = String::new();
        let mut words = vec![Word::literal("--eval=.DELETE_ON_ERROR:")];
        let mut flags = self.flags()?;
        flags.extend(self.libraries().map(|libraries| ("LDLIBS", libraries)));
        if !flags.is_empty() {
            // Read after the makefile, these add to its flags, where the environment would lose or replace them.
            lines += "cat >.sortie.mk <<'END'\n";
            for (name, _) in &flags {
                lines += &format!("override {name} += $(value SORTIE_{name})\nexport {name}\n");
            }
            lines += "END\n";
            lines.extend(
                flags
                    .iter()
                    .map(|(name, line)| format!("export SORTIE_{name}={}\n", line.quoted())),
            );
            let makefile = System::Make.sign_in(self.source).unwrap_or("Makefile");
            words.extend(["-f", makefile, "-f", ".sortie.mk"].map(Word::literal));
        }
        words.extend(["PREFIX=", "prefix="].map(|name| Word::path(self.prefix).prefixed(name)));
        words.extend(
            self.options(["0", "1"], " ")?
                .iter()
                .map(|(name, value)| value.prefixed(&format!("{name}="))),
        );
        lines += &format!("options=({})\n", Word::command_line(&words));
        lines += &self.each_target(&format!("make -j {} \"${{options[@]}}\"", self.jobs), "");
        if self.installs() {
            lines += &format!(
                "# An install rule that ignores PREFIX would write outside the store.\n\
                 if make -n \"${{options[@]}}\" install 2>/dev/null | grep -F {} >/dev/null; then\n    \
                     mkdir -p {}/{{bin,lib,include}}\n    \
                     make \"${{options[@]}}\" install\nfi\n",
                quote(&self.prefix.file_name().unwrap_or_default().to_string_lossy()),
                quote_path(self.prefix),
            );
        }
        Ok(lines)
    }

    fn autotools(&self) -> Result<String> {
        let mut lines = self.flag_exports("-g -O2")?;
        lines.extend(
            self.libraries().map(|libraries| format!("export LIBS={}\n", libraries.quoted())),
        );
        if !self.source.join("configure").exists() {
            lines += "autoreconf --install\n";
        }
        lines += &format!("./configure {}", Word::path(self.prefix).prefixed("--prefix=").quoted());
        let options = self.options(["no", "yes"], " ")?;
        for ((name, word), value) in options.iter().zip(self.node.package.options.values()) {
            lines.extend(
                configure_option(name, word, value)
                    .map(|option| format!(" \\\n    {}", option.quoted())),
            );
        }
        lines += "\n";
        lines += &self.each_target(&format!("make -j {}", self.jobs), "");
        Ok(match self.installs() {
            true => lines + "if make -n install &>/dev/null; then make install; fi\n",
            false => lines,
        })
    }
}

/// `NAME=value` for a variable, `--enable-name` for a bare switch, and else `--name=value`.
fn configure_option(name: &str, word: &Word, value: &Scalar) -> Option<Word> {
    if name.starts_with(|c: char| c.is_ascii_uppercase()) {
        return Some(word.prefixed(&format!("{name}=")));
    }
    let bare = name.trim_start_matches('-');
    let verb = bare
        .split_once(['-', '_'])
        .filter(|(verb, _)| ["enable", "disable", "with", "without"].contains(verb));
    let option = match (verb, value) {
        (Some((verb, feature)), _) => format!("--{verb}-{feature}"),
        (None, Scalar::Boolean(_)) if bare == name => format!("--enable-{bare}"),
        (None, _) => format!("--{bare}"),
    };
    match value {
        Scalar::Boolean(true) => Some(Word::literal(option)),
        Scalar::Boolean(false)
            if !option.starts_with("--enable-") && !option.starts_with("--with-") =>
        {
            None
        }
        _ => Some(word.prefixed(&format!("{option}="))),
    }
}
