//! The compilers of one build, and the flags that they need beside the package's own.

use std::path::Path;
use std::rc::Rc;

use indexmap::{IndexMap, IndexSet};

use super::gpus::{self, Gpus, Targeting};
use super::software::set_all;
use super::{BuildTarget, PackageNode, Software};
use crate::diagnostic::console::note_once;
use crate::diagnostic::{OkOrLog, Result};
use crate::host::{Document, Environment, Word, files};
use crate::job::{LauncherChoice, MpiInUse};
use crate::node::Backend;
use crate::recipe::{CommandLine, GpuTargets, System};
use crate::shape::Request;
use crate::site::{MpiKind, Site};

pub const NATIVE: &str = "-march=native";

/// The names by which build systems know one programming language.
pub struct Language {
    pub compiler_variable: &'static str,
    pub flags_variable: &'static str,
    pub cmake_name: &'static str,
    /// The compiler that build systems take when nothing is set.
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
const CXX: usize = 1;
const FORTRAN: usize = 2;

/// The compilers and flags of one build. Each array is in the order of `LANGUAGES`.
#[derive(Debug, Default)]
pub struct Compilers {
    /// `None` leaves the choice to the build system.
    programs: [Option<Word>; 3],
    /// The compilers behind MPI's wrappers, and the Python interpreter.
    others: Vec<Word>,
    pub flags: [Vec<Word>; 3],
    /// The libraries go after the objects on the link line.
    pub libraries: [Vec<Word>; 3],
    pub cmake_settings: IndexMap<String, Word>,
    pub gpus: Gpus,
    /// On a cluster, the CPU that replaces `native` in `-march=native`.
    pub cpu: Option<TargetCpu>,
    request: Request,
    /// The compilers that the toolchain or a package names, and that must therefore exist.
    named: Vec<Word>,
}

impl Software {
    /// Names the compilers and their targets in the environment, and returns them.
    pub fn add_compilers(
        &mut self,
        node: &PackageNode,
        target: &BuildTarget,
        site: &Site,
    ) -> Result<Compilers> {
        let mut compilers = Compilers {
            gpus: target.gpus_for(node, &self.packages)?,
            cpu: TargetCpu::of(site, &target.request),
            request: target.request.clone(),
            ..Compilers::default()
        };
        gpus::describe(&compilers.gpus, &mut self.placeholders);
        let filling = self.placeholders.filling(&target.view.document);
        let toolchain = [&self.toolchain.cc, &self.toolchain.cxx, &self.toolchain.fc];
        for (program, name) in compilers.programs.iter_mut().zip(toolchain) {
            *program = name.as_deref().map(|name| filling.word(name)).transpose()?;
        }
        // A recipe that says `$CC` needs one also where the toolchain leaves the choice open.
        let texts = node.document.strings();
        for (program, language) in compilers.programs.iter_mut().zip(&LANGUAGES) {
            let name = language.compiler_variable;
            let is_used = |(_, text): &(&str, &str)| {
                text.replace(['{', '('], "").contains(&format!("${name}"))
            };
            if program.is_none() && !self.needs_mpi && texts.iter().any(is_used) {
                *program = Some(Word::parse(&format!("${{{name}:-{}}}", language.usual)));
            }
        }
        self.add_gpus(&mut compilers);
        self.follow_dependencies(&mut compilers, node)?;
        let given = self.compilers_in_options(node);
        let named = compilers.programs.iter().zip(&given).take(FORTRAN);
        compilers.named = named.filter_map(|(own, given)| given.clone().or(own.clone())).collect();
        if let Some(mpi) = self.mpi.clone().filter(|mpi| self.needs_mpi && mpi.can_compile) {
            self.add_mpi(&mut compilers, &mpi, &given);
        }
        for (language, program) in LANGUAGES.iter().zip(&compilers.programs) {
            program.iter().for_each(|own| self.setup.set(language.compiler_variable, own.clone()));
        }
        self.add_launcher(&mut compilers, site);
        if node.uses_pip() {
            compilers.others.push(Word::literal("python3"));
        }
        Ok(compilers)
    }

    /// Sets the project's compilers for a person who builds it by hand.
    pub fn add_compilers_for_shell(&mut self, target: &BuildTarget, site: &Site) -> Result<()> {
        let node = self.project().map(|project| Rc::clone(&project.node)).unwrap_or_default();
        self.add_compilers(&node, target, site).map(drop)
    }

    /// Adds the flags that depend on the build system. `source` holds the top build file.
    pub fn add_system_flags(
        &mut self,
        compilers: &mut Compilers,
        node: &PackageNode,
        system: System,
        source: &Path,
    ) {
        compilers.notice_native(node, system, source);
        if matches!(system, System::CMake | System::Pip | System::None) {
            return;
        }
        if !node.is_project {
            compilers.flags.iter_mut().for_each(|flags| flags.push(Word::literal("-fPIC")));
        }
        if let Some((variable, flags)) = Targeting::of(&compilers.gpus).flags {
            self.append(variable, &[Word::literal(flags)]);
        }
    }

    fn add_gpus(&mut self, compilers: &mut Compilers) {
        let Targeting { language, cmake_settings, variables, .. } = Targeting::of(&compilers.gpus);
        let settings = cmake_settings.into_iter();
        compilers
            .cmake_settings
            .extend(settings.map(|(name, list)| (name.into(), Word::literal(list))));
        variables.into_iter().for_each(|(name, value)| self.setup.set(name, Word::literal(value)));
        let is_plain = |cxx: &Word| !is_mpi_wrapper(cxx) && !cxx.to_string().contains("nvcc");
        if let Some(host) = compilers.programs[CXX].clone().filter(is_plain)
            && language == Some("CUDA")
        {
            self.setup.set("CUDAHOSTCXX", host);
        }
    }

    fn append(&mut self, variable: &str, flags: &[Word]) {
        let before = Word::parse(&format!("${{{variable}:-}}"));
        self.setup.set(variable, Word::join([&before].into_iter().chain(flags), " "));
    }

    /// Applies the `dependents` table of each package that this one is built on.
    fn follow_dependencies(&mut self, compilers: &mut Compilers, node: &PackageNode) -> Result<()> {
        let has_gpu_code = node.package.gpu_targets != Some(GpuTargets::None);
        for package in &self.packages {
            let (dependents, document) = (&package.node.package.dependents, &package.node.document);
            if *dependents == Default::default() {
                continue;
            }
            let mut placeholders = self.placeholders.clone();
            package.describe_in(&mut placeholders);
            let filling = placeholders.filling(document);
            for (program, name) in
                compilers.programs.iter_mut().zip([&dependents.cc, &dependents.cxx])
            {
                *program =
                    name.as_deref().map(|name| filling.word(name)).transpose()?.or(program.take());
            }
            for text in dependents.cxxflags.iter().filter(|_| has_gpu_code) {
                compilers.flags[CXX].extend(CommandLine::Text(text.clone()).split(filling)?);
            }
            set_all(&mut self.setup, &dependents.env, &placeholders, document)?;
        }
        Ok(())
    }

    /// The compilers that the package hands to its build system itself, which then ignores ours.
    fn compilers_in_options(&self, node: &PackageNode) -> [Option<Word>; 3] {
        LANGUAGES.each_ref().map(|language| {
            let setting = format!("CMAKE_{}_COMPILER", language.cmake_name);
            let (_, value) = node.package.options.iter().find(|(name, _)| {
                let name = name.trim_start_matches("-D").split(':').next();
                name == Some(&setting) || name == Some(language.compiler_variable)
            })?;
            // A name that cannot be filled in yet, as with `{source}`, is left for the build to find.
            let is_known = !["{source}", "{build}", "{prefix}"]
                .iter()
                .any(|own| value.to_string().contains(own));
            let filled = self.placeholders.filling(&node.document).scalar(value).ok();
            // `CC = "$CC"` hands on the compiler that sortie sets, whichever that is.
            let is_ours = |word: &Word| {
                let written = word.to_string().replace(['{', '}'], "");
                LANGUAGES.iter().map(|it| it.compiler_variable).any(|name| {
                    written == format!("${name}")
                        || (self.needs_mpi && written == format!("$MPI{name}"))
                })
            };
            match filled.filter(|_| is_known) {
                Some(word) => Some(word).filter(|word| !is_ours(word)),
                None => Some(Word::literal(language.usual)),
            }
        })
    }

    fn add_mpi(&mut self, compilers: &mut Compilers, mpi: &MpiInUse, given: &[Option<Word>; 3]) {
        for (index, language) in LANGUAGES.iter().enumerate() {
            let wrapper = Word::parse(&mpi.wrappers[index]);
            self.setup.set(&format!("MPI{}", language.compiler_variable), wrapper.clone());
            let is_bare = |own: &Word| *own != wrapper && !is_mpi_wrapper(own);
            let own = compilers.programs[index].clone().filter(is_bare);
            let bypasses = match &given[index] {
                Some(given) => is_bare(given),
                // Cray's wrappers cannot be given another compiler.
                None => own.is_some() && mpi.kind == MpiKind::CrayMpich,
            };
            if bypasses {
                compilers.flags[index].extend(mpi.cflags.iter().cloned());
                compilers.libraries[index].clone_from(&mpi.libs);
                let name = language.cmake_name;
                compilers.cmake_settings.extend([
                    (format!("CMAKE_{name}_STANDARD_LIBRARIES"), Word::join(&mpi.libs, " ")),
                    (format!("MPI_{name}_COMPILER"), wrapper),
                ]);
                continue;
            }
            let prefix = match mpi.kind {
                MpiKind::OpenMpi => Some("OMPI"),
                MpiKind::IntelMpi => Some("I_MPI"),
                MpiKind::Mpich => Some("MPICH"),
                MpiKind::CrayMpich | MpiKind::None => None,
            };
            if let Some((prefix, own)) = prefix.zip(own) {
                self.setup.set(&format!("{prefix}_{}", language.compiler_variable), own.clone());
                compilers.others.push(own);
            }
            compilers.programs[index] = Some(wrapper);
        }
        // No wrapper stands before CMake's GPU compilers, and nvcc knows none of gcc's other flags.
        let language = Targeting::of(&compilers.gpus).language;
        if let Some(language) = language.filter(|_| !mpi.libs.is_empty()) {
            let plain = |flags: &[Word]| -> Vec<Word> {
                let is_plain = |flag: &&Word| {
                    ["-I", "-L", "-l", "$"].iter().any(|start| flag.to_string().starts_with(start))
                };
                flags.iter().filter(is_plain).cloned().collect()
            };
            self.append(&format!("{language}FLAGS"), &plain(&mpi.cflags));
            let libraries = Word::join(&plain(&mpi.libs), " ");
            compilers
                .cmake_settings
                .insert(format!("CMAKE_{language}_STANDARD_LIBRARIES"), libraries);
        }
    }

    /// Tells CMake the launcher, for tests that start their own ranks.
    fn add_launcher(&self, compilers: &mut Compilers, site: &Site) {
        let launch = LauncherChoice {
            request: &Request { ranks: 2, ..compilers.request.clone() },
            under_slurm: site.has_slurm(),
            configured: self.toolchain.launcher.as_ref().map(|words| words.as_slice()),
            mpi: self.mpi.as_ref(),
            needs_mpi: true,
            links_pmix: false,
            plugins: None,
            as_root: false,
        };
        let words = launch.launcher().map(|it| it.words()).unwrap_or_default();
        let Some(program) = words.first() else { return };
        let path = self.environment().and_then(|known| known.which(&program.expand(&known)));
        let program = path.map_or(program.clone(), |path| Word::path(&path));
        compilers.cmake_settings.insert("MPIEXEC_EXECUTABLE".into(), program);
        let plugin = words.iter().find(|word| word.to_string().starts_with("--mpi="));
        compilers
            .cmake_settings
            .extend(plugin.map(|word| ("MPIEXEC_PREFLAGS".into(), word.clone())));
    }
}

fn is_mpi_wrapper(program: &Word) -> bool {
    program.to_string().rsplit('/').next().is_some_and(|name| name.starts_with("mpi"))
}

/// The compute nodes' CPU, which need not be that of the machine that compiles.
#[derive(Debug)]
pub struct TargetCpu {
    pub name: String,
    why: &'static str,
}

impl TargetCpu {
    fn of(site: &Site, request: &Request) -> Option<Self> {
        let nodes = (site.has_slurm()).then(|| site.node_types(request))?;
        let cpus: IndexSet<_> = nodes.iter().map(|node| node.cpu.as_deref()).collect();
        let baseline = if cfg!(target_arch = "aarch64") { "armv8-a" } else { "x86-64" };
        let (name, why) = match Vec::from_iter(cpus)[..] {
            [Some(cpu)] => (cpu, "for the compute nodes' CPU"),
            _ => (baseline, "since the compute nodes' CPUs differ or are unknown"),
        };
        Some(Self { name: name.to_owned(), why })
    }
}

impl Compilers {
    fn notice_native(&mut self, node: &PackageNode, system: System, source: &Path) {
        let Some(TargetCpu { name: cpu, why }) = &self.cpu else { return };
        let top = system.build_file_in(source).map(|name| source.join(name));
        let top = top.and_then(|file| files::read_text(&file, Document::SIZE_LIMIT).ok_or_log());
        let is_used = |line: &str| line.split('#').next().is_some_and(|code| code.contains(NATIVE));
        let in_source = top.is_some_and(|text| text.lines().any(is_used));
        let in_recipe = node.document.strings().iter().any(|(_, text)| text.contains(NATIVE));
        if !in_source && !in_recipe {
            return;
        }
        let name = &node.name;
        // Only make's flags can be added to at the end, where the last one wins.
        if in_source && system == System::Make {
            self.flags.iter_mut().for_each(|flags| flags.push(Word::literal(NATIVE)));
        }
        note_once(match in_source && system != System::Make {
            false => format!("{name} is built with `-march={cpu}` in place of `{NATIVE}`, {why}"),
            true => format!(
                "the build files of {name} may add `{NATIVE}`, which suits only the machine that \
                 compiles; if so, switch that off in `options`, and add `-march={cpu}` to the flags"
            ),
        });
    }

    /// Refuses, before a build starts, a compiler that is absent or cannot serve the GPUs.
    pub fn check(&self, software: &Software, node: &PackageNode) -> Result<()> {
        let Some(environment) = software.environment() else { return Ok(()) };
        let compiles = node.package.system != Some(System::None) && !node.is_python_environment;
        for program in self.named.iter().filter(|_| compiles) {
            let line = program.expand(&environment);
            let first = line.split(' ').next().unwrap_or_default();
            if environment.which(&line).or_else(|| environment.which(first)).is_none() {
                return Err(error!(
                    "{} is to be compiled by `{program}`, and with toolchain `{}` there is no such program",
                    node.name, software.toolchain.name
                )
                .at(node.document.locate_text(&program.to_string()))
                .hint("install it, or list its module in the toolchain's `modules`")
                .hint("if only a cluster has it, move that setting under `[on.SITE]`"));
            }
        }
        match software.toolchain.backend {
            Backend::Cuda | Backend::Hip => {
                gpus::check_toolkit(&self.gpus, &self.request, &environment)
            }
            Backend::Sycl | Backend::Cpu => Ok(()),
        }
    }

    /// Text that changes when a compiler is replaced, or when the user's shell sets other flags.
    pub fn identity(&self, environment: &Environment) -> String {
        let programs =
            LANGUAGES.iter().zip(&self.programs).map(|(language, program)| match program {
                Some(program) => program.expand(environment),
                None => {
                    environment.get(language.compiler_variable).unwrap_or(language.usual).to_owned()
                }
            });
        let toolkits = self.gpus.first().map(|_| ["nvcc", "hipcc"].map(String::from));
        let files = programs
            .chain(self.others.iter().map(|program| program.expand(environment)))
            .chain(LANGUAGES.map(|language| language.usual.to_owned()))
            .chain(toolkits.into_iter().flatten())
            .map(|program| {
                let path = environment.which(&program).and_then(|path| path.canonicalize().ok());
                let file = path.as_ref().and_then(|path| path.metadata().ok());
                format!("{program} {path:?} {}", super::encoding::compiler_file(file))
            });
        let flags =
            LANGUAGES.iter().map(|language| language.flags_variable).chain(["CPPFLAGS", "LDFLAGS"]);
        let flags = flags.filter_map(|name| Some(format!("{name}={}", environment.get(name)?)));
        files
            .chain(flags)
            .chain(self.cpu.iter().map(|cpu| cpu.name.clone()))
            .collect::<Vec<_>>()
            .join("\n")
    }
}
