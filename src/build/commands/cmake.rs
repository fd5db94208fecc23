//! CMake, run directly or by pip.

use indexmap::IndexMap;

use super::Commands;
use crate::build::compilers::LANGUAGES;
use crate::diagnostic::Result;
use crate::host::Word;
use crate::host::shell::{quote, quote_path};

impl Commands<'_> {
    pub(super) fn cmake(&self) -> Result<String> {
        let package = &self.node.package;
        let mut settings: IndexMap<String, Word> = IndexMap::new();
        let mut set = |name: &str, value: Word| settings.insert(name.to_owned(), value);
        set("CMAKE_BUILD_TYPE", Word::literal(self.build_type()));
        set("CMAKE_INSTALL_PREFIX", Word::path(self.prefix));
        set("CMAKE_INSTALL_RPATH", Word::literal("$ORIGIN/../lib;$ORIGIN/../lib64"));
        set("CMAKE_INSTALL_RPATH_USE_LINK_PATH", Word::literal("ON"));
        // A program that is copied into the prefix must never load a library from the build folder.
        set("CMAKE_BUILD_RPATH_USE_ORIGIN", Word::literal("ON"));
        if !self.node.is_project {
            set("CMAKE_POSITION_INDEPENDENT_CODE", Word::literal("ON"));
        }
        settings.extend(self.cmake_settings()?);
        let mut lines = self.cmake_exports()?;
        lines += &format!("cmake -S {} -B .", quote_path(&self.copy));
        lines.extend(package.generator.iter().map(|generator| format!(" -G {}", quote(generator))));
        for (name, value) in &settings {
            lines += &format!(" \\\n    {}", value.prefixed(&format!("-D{name}=")).quoted());
        }
        lines += "\n";
        let (configuration, jobs) = (quote(self.build_type()), self.jobs);
        let build = format!("cmake --build . --config {configuration} --parallel {jobs}");
        lines += &self.each_target(&build, "--target ");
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

    pub(super) fn cmake_exports(&self) -> Result<String> {
        Ok(self.flag_exports("")?
            + "export CMAKE_POLICY_VERSION_MINIMUM=3.5 # or CMake 4 refuses older projects\n")
    }

    /// The derived settings, with the package's options over them.
    pub(super) fn cmake_settings(&self) -> Result<IndexMap<String, Word>> {
        let mut settings = self.compilers.cmake_settings.clone();
        let options = self.options(["OFF", "ON"], ";")?.into_iter();
        settings.extend(options.map(|(name, value)| (name.trim_start_matches("-D").into(), value)));
        // CMake reads CFLAGS and its like only where the option is not given.
        for (variable, line) in self.flags()? {
            let language = LANGUAGES.iter().find(|language| language.flags_variable == variable);
            let name = language.map_or("EXE_LINKER", |language| language.cmake_name);
            if let Some(given) = settings.get_mut(&format!("CMAKE_{name}_FLAGS")) {
                *given = Word::join([&line, &*given], " ");
            }
        }
        for language in ["CUDA", "HIP"] {
            let variable = format!("{language}FLAGS");
            let given = settings.get_mut(&format!("CMAKE_{language}_FLAGS"));
            if let Some(given) = given.filter(|_| self.software.setup.sets(&variable)) {
                *given = Word::join([&Word::parse(&format!("${variable}")), &*given], " ");
            }
        }
        Ok(settings)
    }

    fn build_type(&self) -> &str {
        self.node.package.build_type.as_deref().unwrap_or("Release")
    }
}
