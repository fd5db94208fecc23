//! Whether the program, its libraries and its modules suit the job.

use std::path::Path;

use super::{Case, Findings, Rule, if_meant, unless};
use crate::binary::{BinaryReport, GpuFit};
use crate::check::bash::{Call, Certainty, Place, is_known};
use crate::check::built::BuiltWith;
use crate::check::commands::COMMANDS;
use crate::check::facts::{Found, Program};
use crate::check::launch::{Launch, Launcher};
use crate::check::outside::Loading;
use crate::diagnostic::Severity::{self, Error, Note, Warning};
use crate::diagnostic::text::quoted_list;
use crate::modules::{family, loaded_in};
use crate::site::{MpiSettings, NodeType};

/// Switches GPU-aware MPI on, where that takes a separate library.
pub const SWITCH: &str = "MPICH_GPU_SUPPORT_ENABLED";

pub(super) fn check(case: &Case, found: &mut Findings) {
    modules(case, found);
    let facts = case.facts.programs.iter().zip(&case.facts.launchers);
    for (launch, (program, launcher)) in case.view.launches.iter().zip(facts) {
        let Some(word) = launch.first().words.first() else { continue };
        let place = word.place.as_ref().unwrap_or(launch.place());
        match program {
            Program::Read(report, built) => match report.as_ref() {
                Ok(report) => {
                    let binary = Binary { case, launch, report, place };
                    binary.gpu_code(found);
                    binary.cpu_code(found);
                    binary.libraries(found);
                    binary.mpi(launcher, found);
                    binary.gpu_mpi(found);
                    built.iter().for_each(|built| binary.drift(built, found));
                }
                Err(error) => {
                    found.add(
                        Rule::NotChecked,
                        Note,
                        place,
                        error.message(),
                        error.hints().join("; "),
                    );
                }
            },
            _ if launch.launcher != Launcher::None => built_in_script(case, launch, found),
            _ => {}
        }
    }
}

fn modules(case: &Case, found: &mut Findings) {
    let mut is_sure = true;
    for (call, loading) in &case.facts.modules {
        if let Loading::Failed(error) = loading {
            let is_named = |word: &&crate::check::bash::Text| {
                error.message().contains(&format!("`{}`", word.value))
            };
            let place = call.words.iter().find(is_named).and_then(|word| word.place.as_ref());
            let severity = match call.certainty {
                Certainty::Sure if is_sure => unless(call.state.open, Error, Warning),
                _ => Note,
            };
            found.add(
                Rule::MissingModule,
                severity,
                place.unwrap_or(&call.place),
                error.message(),
                error.hints().join("; "),
            );
        }
        // Later modules may lie under one that was not tried.
        is_sure &= !matches!(loading, Loading::NotTried);
    }
}

fn is_switched_on(launch: &Launch) -> bool {
    launch.first().state.exported(SWITCH).is_some_and(|value| value.value == "1")
}

fn switch_place(launch: &Launch) -> Option<&Place> {
    launch.first().state.exported(SWITCH)?.place.as_ref()
}

/// The site's MPI, where GPU buffers need a library linked beside it.
fn mpi_with_library(case: &Case) -> Option<MpiSettings> {
    let toolchains = case.site.toolchains().ok()?;
    toolchains
        .into_iter()
        .filter_map(|toolchain| toolchain.mpi)
        .find(|mpi| mpi.gpu_library.is_some())
}

fn link_advice(mpi: Option<&MpiSettings>) -> String {
    let flags = mpi.map(|mpi| mpi.libs.join(" ")).filter(|flags| flags.contains("GTL"));
    let by_flags =
        flags.map(|flags| format!(", or add `{flags}` to the link line")).unwrap_or_default();
    format!(
        "link with the MPI's own wrappers (`cc`, `CC`, `ftn`) while the accelerator module is loaded{by_flags}; if the program sends no GPU buffers, set {SWITCH}=0"
    )
}

/// The script's own build links the program with a compiler that leaves the GPU library out.
fn built_in_script(case: &Case, launch: &Launch, found: &mut Findings) {
    let rank = launch.first();
    let earlier = &case.view.calls[..launch.position];
    let is_plain =
        |path: &str| COMMANDS.plain_compilers.has(path.rsplit('/').next().unwrap_or(path));
    let makes_it = |call: &&Call| {
        call.words
            .windows(2)
            .any(|pair| pair[0].value == "-o" && pair[1].file_name() == rank.name())
    };
    let compiler =
        rank.state.exported("CXX").filter(|it| is_plain(&it.value) && it.place.is_some());
    let by_option = earlier
        .iter()
        .flat_map(|call| &call.words)
        .find(|word| word.value.strip_prefix("-DCMAKE_CXX_COMPILER=").is_some_and(is_plain));
    let builds = earlier.iter().any(|call| COMMANDS.builders.has(call.words[0].file_name()));
    let (severity, place) = match (earlier.iter().rfind(makes_it), by_option.or(compiler)) {
        _ if !is_switched_on(launch) || rank.in_container => return,
        (Some(call), _) if is_plain(&call.words[0].value) => {
            let links_mpi = call.words.iter().any(|word| word.value.starts_with("-lmpi"));
            let may_hold_it = |word: &crate::check::bash::Text| {
                !is_known(&word.value) && !word.value.starts_with(['-', '.', '/'])
            };
            if !links_mpi {
                return;
            }
            (unless(call.words.iter().any(may_hold_it), Error, Warning), Some(&call.place))
        }
        (None, Some(word)) => (unless(!builds, Warning, Note), word.place.as_ref()),
        _ => return,
    };
    let mentions_library = case.view.scripts.iter().any(|script| {
        script
            .marks
            .simple_commands
            .iter()
            .any(|span| script.source.text[span.clone()].to_lowercase().contains("gtl"))
    });
    if let Some(mpi) = mpi_with_library(case).filter(|_| !mentions_library) {
        let library = mpi.gpu_library.as_deref().unwrap_or_default();
        let message = format!(
            "{SWITCH}=1 needs {library} in the program, and this compiler does not add it: MPI will abort at start-up"
        );
        found.add(Rule::GpuMpiNotLinked, severity, place, message, link_advice(Some(&mpi)));
    }
}

struct Binary<'a> {
    case: &'a Case<'a>,
    launch: &'a Launch,
    report: &'a BinaryReport,
    place: &'a Place,
}

fn name_of(file: &Path) -> String {
    file.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

impl Binary<'_> {
    fn node_types(&self) -> Vec<&NodeType> {
        self.case.view.job().map(|job| job.node_types()).unwrap_or_default()
    }

    /// An error where every type of node fails, and a warning where the job may land on one.
    fn severity(&self, failing: usize, types: usize) -> Severity {
        let is_placed = self.case.view.job().is_some_and(|job| job.is_placed);
        if_meant(
            self.launch,
            if failing == types { Error } else { unless(!is_placed, Warning, Note) },
        )
    }

    fn gpu_code(&self, found: &mut Findings) {
        let uses_gpus = self
            .case
            .view
            .job()
            .is_some_and(|job| job.options.may_want_gpus() || job.is_exclusive() == Some(true));
        let mut models = Vec::new();
        for node in self.node_types().into_iter().filter(|node| uses_gpus && node.gpus > 0) {
            if !models.contains(&node.gpu_model()) {
                models.push(node.gpu_model());
            }
        }
        let fits = || models.iter().flatten().map(|model| (model, self.report.fit(&model.arch)));
        let failing: Vec<_> =
            fits().filter(|(_, fit)| matches!(fit, GpuFit::No(_) | GpuFit::Partly)).collect();
        let Some((first, fit)) = failing.first() else { return };
        let gpus: Vec<String> =
            failing.iter().map(|(model, _)| format!("{} ({})", model.title, model.arch)).collect();
        let severity = self.severity(failing.len(), models.len());
        let (severity, message) = match fit {
            GpuFit::No(file) => (
                severity,
                format!(
                    "{} has GPU code for {}, and none that runs on {}",
                    name_of(file),
                    self.report.targets_of(file),
                    gpus.join(" or ")
                ),
            ),
            _ => (
                severity.min(Warning),
                format!(
                    "some kernels of {} have no code that runs on {}",
                    name_of(&self.report.file),
                    gpus.join(" or ")
                ),
            ),
        };
        let fix = format!(
            "build it for {}, or ask for GPUs that it was built for; `sortie inspect {}` lists them",
            first.arch,
            self.place.text()
        );
        found.add(Rule::WrongGpuArch, severity, self.place, message, fix);
    }

    fn cpu_code(&self, found: &mut Findings) {
        let BinaryReport { machine, cpu_level, file, .. } = self.report;
        let types = self.node_types();
        let fault = |node: &&NodeType| {
            let name = node.cpu.as_deref()?;
            let (_, cpu) = COMMANDS.cpus.iter().find(|(start, _)| name.starts_with(*start))?;
            match cpu_level.zip(cpu.level) {
                _ if cpu.machine != *machine => {
                    Some(format!("is built for {machine}, and the nodes are {}", cpu.machine))
                }
                Some((needed, has)) if needed > has => {
                    Some(format!("needs x86-64-v{needed}, and the nodes' {name} has v{has}"))
                }
                _ => None,
            }
        };
        let faults: Vec<String> = types.iter().filter_map(fault).collect();
        let own = std::env::consts::ARCH;
        let is_foreign =
            self.case.facts.is_here && machine != own && ["x86_64", "aarch64"].contains(&own);
        let (severity, fault) = match faults.first() {
            Some(fault) => (self.severity(faults.len(), types.len()), fault.clone()),
            None if is_foreign && types.iter().all(|node| node.cpu.is_none()) => {
                (Warning, format!("is built for {machine}, and this machine is {own}"))
            }
            None => return,
        };
        found.add(
            Rule::WrongCpuArch,
            severity,
            self.place,
            format!("{} {fault}", name_of(file)),
            "build it for the compute nodes' CPU, without `-march=native`",
        );
    }

    fn libraries(&self, found: &mut Findings) {
        let is_sure = self.case.facts.knows_environment(self.launch);
        let severity = if_meant(self.launch, unless(!is_sure, Error, Note));
        let doubt = if is_sure { "" } else { " here; the job's own environment may have it" };
        let missing = self.report.missing().filter(|library| !library.awaits_driver());
        let missing: Vec<&str> = missing.map(|library| library.name.as_str()).collect();
        if !missing.is_empty() {
            let message = format!(
                "{} needs {}, which the loader does not find{doubt}",
                name_of(&self.report.file),
                quoted_list(missing)
            );
            found.add(Rule::MissingLibrary, severity, self.place, message, "load the modules that it was built with, or add the library's folder to LD_LIBRARY_PATH");
        }
        if let Some(unmet) = self.report.unmet_versions.first() {
            let message = format!(
                "{} needs {}, which {} lacks{doubt}",
                name_of(&unmet.needed_by),
                unmet.version,
                unmet.library.display()
            );
            found.add(
                Rule::MissingLibrary,
                severity,
                self.place,
                message,
                "load the compiler's module that it was built with, or build it on this cluster",
            );
        }
    }

    fn drift(&self, built: &BuiltWith, found: &mut Findings) {
        if !self.case.facts.knows_environment(self.launch) {
            return;
        }
        let loaded = loaded_in(&self.launch.first().state.environment());
        let name = name_of(&self.report.file);
        let mut add = |severity, message: String| {
            let fix = "give the job the build's environment, which `sortie env` prints, or build again with the job's";
            found.add(Rule::EnvironmentDrift, severity, self.place, message, fix);
        };
        let (mut replaced, mut absent) = (Vec::new(), Vec::new());
        for module in built.modules.iter().filter(|module| !loaded.contains(module)) {
            match loaded
                .iter()
                .find(|other| family(other) == family(module) && !built.modules.contains(other))
            {
                Some(other) => replaced.push(format!("`{module}`, now `{other}`")),
                None => absent.push(module),
            }
        }
        if !replaced.is_empty() {
            add(Warning, format!("{name} was built with other modules: {}", replaced.join("; ")));
        }
        if let Some((library, then, now)) = built.moved(&self.report.libraries).first() {
            add(
                Warning,
                format!(
                    "{name} was built with {library} from {}, and will load the one in {}",
                    then.display(),
                    now.display()
                ),
            );
        }
        // Some modules serve only the build.
        if !absent.is_empty() {
            add(
                Note,
                format!(
                    "{name} was built with {}, which the job does not load",
                    quoted_list(absent)
                ),
            );
        }
    }

    fn mpi(&self, launcher: &Found, found: &mut Findings) {
        let (launch, name) = (self.launch, name_of(&self.report.file));
        if let Some((one, other)) = self.report.mixed_mpi() {
            let describe = |mpi: &crate::binary::LinkedMpi| {
                format!("{} ({}, for {})", mpi.name, mpi.library, name_of(&mpi.needed_by))
            };
            let message =
                format!("{name} loads two MPIs: {} and {}", describe(one), describe(other));
            found.add(
                Rule::MixedMpi,
                Error,
                self.place,
                message,
                "build the program and its libraries with the same MPI",
            );
        }
        let ([mpi], true) = (self.report.mpi.as_slice(), launch.tasks != Some(1)) else { return };
        let family = match (launcher, launch.options.known("mpi")) {
            (Found::At(path), _) if path.to_string_lossy().contains("hydra") => Some("mpich"),
            (Found::At(path), _)
                if ["orterun", "prterun", "prte"].contains(&name_of(path).as_str()) =>
            {
                Some("openmpi")
            }
            (_, Some("pmi2" | "cray_shasta")) => Some("mpich"),
            (_, Some(pmi)) if pmi.starts_with("pmix") && mpi.gpu_switch.is_none() => {
                Some("openmpi")
            }
            (_, Some("none" | "openmpi")) => Some("none"),
            _ => None,
        };
        if family.is_some_and(|it| it != mpi.abi)
            && ["mpich", "openmpi"].contains(&mpi.abi.as_str())
        {
            // An MPI can be built to speak either of Slurm's interfaces.
            let is_sure = family == Some("none")
                || (launch.launcher == Launcher::Mpi && self.case.facts.knows_environment(launch));
            let own = if mpi.abi == "openmpi" { "pmix" } else { "pmi2" };
            let message = format!(
                "{name} uses {}, which this launch does not suit: its ranks may fail to start, or each run alone",
                mpi.name
            );
            let fix = format!("use `srun --mpi={own}`, or the `mpirun` of {}", mpi.name);
            found.add(
                Rule::WrongLauncher,
                if_meant(launch, unless(!is_sure, Error, Warning)),
                launch.place_of(&["mpi"]),
                message,
                fix,
            );
        }
    }

    fn gpu_mpi(&self, found: &mut Findings) {
        let (launch, report, name) = (self.launch, self.report, name_of(&self.report.file));
        let state = &launch.first().state;
        let linked = report.gpu_mpi.as_ref().filter(|support| support.switch.is_some());
        if let Some(support) = linked {
            let is_doubtful = state.open
                || state.exported(SWITCH).is_some() && switch_place(launch).is_some()
                || launch.tasks == Some(1);
            let is_unknown = state.exported(SWITCH).is_some_and(|value| value.known().is_none());
            let has_gpus = self.case.view.job().is_none_or(|job| {
                job.options.may_want_gpus()
                    || job.held_gpus() != Some(0) && job.is_exclusive() != Some(false)
            });
            if !is_switched_on(launch) && !is_unknown && has_gpus {
                let message = format!(
                    "{name} links {}, but {SWITCH} is not 1: MPI will crash on a GPU buffer",
                    support.library
                );
                let is_off = state.exported(SWITCH).is_some_and(|value| value.value == "0")
                    && !state.open
                    && launch.tasks != Some(1);
                found.add(
                    Rule::GpuMpiOff,
                    unless(is_doubtful && !is_off, Warning, Note),
                    self.place,
                    message,
                    format!("put `export {SWITCH}=1` above the launch"),
                );
            }
            return;
        }
        let is_preloaded = state
            .exported("LD_PRELOAD")
            .is_some_and(|it| it.value.contains("gtl") || !is_known(&it.value));
        let Some(mpi) = report.mpi.first().filter(|_| is_switched_on(launch) && !is_preloaded)
        else {
            return;
        };
        let of_site = mpi_with_library(self.case);
        if mpi.gpu_switch.is_some() || of_site.is_some() {
            // A library that is not found here could bring it along.
            let is_open = report
                .missing()
                .any(|it| !it.name.starts_with("libmpi") && !it.name.contains(".so."));
            let library = of_site
                .as_ref()
                .and_then(|mpi| mpi.gpu_library.as_deref())
                .unwrap_or("the GTL library");
            let message = format!(
                "{SWITCH}=1, but {name} does not link {library}: MPI will abort at start-up"
            );
            found.add(
                Rule::GpuMpiNotLinked,
                if_meant(launch, unless(is_open, Error, Warning)),
                self.place,
                message,
                link_advice(of_site.as_ref()),
            );
        }
    }
}
