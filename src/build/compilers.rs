//! The compilers of one build, and the flags that they need beside the package's own.

use super::{Software, Target};
use crate::diagnostic::Result;
use crate::host::{Environment, Word};
use crate::site::MpiKind;

pub struct Language {
    pub compiler_variable: &'static str,
    pub flags_variable: &'static str,
    pub cmake_name: &'static str,
    /// What build systems take when nothing is set.
    usual: &'static str,
}

pub const LANGUAGES: [Language; 3] = [
    Language { compiler_variable: "CC", flags_variable: "CFLAGS", cmake_name: "C", usual: "cc" },
    Language {
        compiler_variable: "CXX",
        flags_variable: "CXXFLAGS",
        cmake_name: "CXX",
        usual: "c++",
    },
    Language {
        compiler_variable: "FC",
        flags_variable: "FFLAGS",
        cmake_name: "Fortran",
        usual: "gfortran",
    },
];

/// Each array is in the order of `LANGUAGES`.
#[derive(Debug, Default)]
pub struct Compilers {
    /// `None` leaves the choice to the build system.
    pub programs: [Option<Word>; 3],
    pub flags: [Vec<Word>; 3],
    /// They go after the objects on the link line.
    pub libraries: [Vec<Word>; 3],
    pub link_flags: Vec<Word>,
    pub variables: Vec<(String, Word)>,
}

impl Software {
    /// Names the compilers in the environment, and returns them.
    pub fn add_compilers(&mut self, target: &Target) -> Result<Compilers> {
        let filling = self.placeholders.filling(&target.view.document);
        let fill = |compiler: &Option<String>| {
            compiler.as_deref().map(|name| filling.word(name)).transpose()
        };
        let toolchain = &self.toolchain;
        let compilers = Compilers::new(
            [fill(&toolchain.cc)?, fill(&toolchain.cxx)?, fill(&toolchain.fc)?],
            self,
        );
        let programs = LANGUAGES.iter().zip(&compilers.programs);
        let programs = programs.filter_map(|(language, program)| {
            Some((language.compiler_variable, program.as_ref()?))
        });
        for (name, value) in
            programs.chain(compilers.variables.iter().map(|(name, value)| (name.as_str(), value)))
        {
            self.setup.set(name, value.clone());
        }
        Ok(compilers)
    }
}

impl Compilers {
    /// `chosen` are the toolchain's compilers, with their placeholders filled in.
    fn new(chosen: [Option<Word>; 3], software: &Software) -> Self {
        let mut compilers = Self { programs: chosen, ..Self::default() };
        let Some(mpi) = software.mpi.as_ref().filter(|mpi| software.needs_mpi && mpi.can_compile)
        else {
            return compilers;
        };
        for (index, language) in LANGUAGES.iter().enumerate() {
            let wrapper = Word::parse(&mpi.wrappers[index]);
            compilers
                .variables
                .push((format!("MPI{}", language.compiler_variable), wrapper.clone()));
            let is_wrapper = |word: &Word| {
                word.to_string().rsplit('/').next().is_some_and(|name| name.starts_with("mpi"))
            };
            match (compilers.programs[index].clone().filter(|own| *own != wrapper), mpi.kind) {
                // Cray's wrappers cannot be given another compiler.
                (Some(_), MpiKind::CrayMpich) => {
                    compilers.flags[index].clone_from(&mpi.cflags);
                    compilers.libraries[index].clone_from(&mpi.libs);
                    continue;
                }
                (Some(own), kind) if !is_wrapper(&own) => {
                    let prefix = match kind {
                        MpiKind::OpenMpi => "OMPI",
                        MpiKind::IntelMpi => "I_MPI",
                        _ => "MPICH",
                    };
                    compilers
                        .variables
                        .push((format!("{prefix}_{}", language.compiler_variable), own));
                }
                _ => {}
            }
            compilers.programs[index] = Some(wrapper);
        }
        compilers
    }

    /// Changes when a compiler is replaced, or when the user's shell sets other flags.
    pub fn identity(&self, environment: &Environment) -> String {
        let programs =
            LANGUAGES.iter().zip(&self.programs).map(|(language, program)| match program {
                Some(program) => program.expand(environment),
                None => {
                    environment.get(language.compiler_variable).unwrap_or(language.usual).to_owned()
                }
            });
        let wrapped = self.variables.iter().map(|(_, program)| program.expand(environment));
        let files = programs
            .chain(wrapped)
            .chain(LANGUAGES.map(|language| language.usual.to_owned()))
            .map(|program| {
                let path = environment.which(&program).and_then(|path| path.canonicalize().ok());
                let file = path.as_ref().and_then(|path| path.metadata().ok());
                format!(
                    "{program} {path:?} {:?}",
                    file.map(|file| (file.len(), file.modified().ok()))
                )
            });
        let flags =
            LANGUAGES.iter().map(|language| language.flags_variable).chain(["CPPFLAGS", "LDFLAGS"]);
        let flags = flags.filter_map(|name| Some(format!("{name}={}", environment.get(name)?)));
        files.chain(flags).collect::<Vec<_>>().join("\n")
    }
}
