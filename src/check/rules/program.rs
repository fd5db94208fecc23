//! Whether the program, its libraries and its modules suit the job.

use std::path::Path;

use super::{Findings, Rule, RuleInput, severity_for};
use crate::binary::{BinaryReport, GpuSupport, LinkedMpi, Pmi, abi_of_launcher};
use crate::check::bash::{Call, Certainty, Place, Text, is_known};
use crate::check::built::BuiltWith;
use crate::check::commands::COMMANDS;
use crate::check::facts::{Found, Program};
use crate::check::launch::{Launch, Launcher};
use crate::check::outside::Loading;
use crate::diagnostic::OkOrLog;
use crate::diagnostic::Severity::{self, Error, Note, Warning};
use crate::diagnostic::text::quoted_list;
use crate::modules::{family, loaded_in};
use crate::site::{MpiSettings, NodeType};
use crate::slurm::SRUN;

/// The variable that switches GPU-aware MPI on, for an MPI whose GPU support is a separate library.
pub const SWITCH: &str = "MPICH_GPU_SUPPORT_ENABLED";

pub(super) fn check(input: &RuleInput, found: &mut Findings) {
    modules(input, found);
    let facts = input.facts.programs.iter().zip(&input.facts.launchers);
    for (launch, (program, launcher)) in input.view.launches.iter().zip(facts) {
        let Some(word) = launch.first().words.first() else { continue };
        let place = word.place.as_ref().unwrap_or(launch.place());
        if let Some(mpi) = program.mpi().filter(|_| launch.tasks != Some(1)) {
            let is_own = match program {
                Program::Read(report, _) => {
                    report.as_ref().as_ref().is_ok_and(|it| it.file == mpi.needed_by)
                }
                _ => true,
            };
            LaunchedMpi { input, launch, mpi, is_own }.check(launcher, found);
        }
        match program {
            Program::Read(report, built) => match report.as_ref() {
                Ok(report) => {
                    let binary = LaunchedBinary { input, launch, report, place };
                    binary.gpu_code(found);
                    binary.cpu_code(found);
                    binary.libraries(found);
                    binary.mixed_mpi(found);
                    binary.gpu_mpi(found);
                    built.iter().for_each(|built| binary.drift(built, found));
                }
                Err(error) => {
                    let message = error.message();
                    found.add(Rule::NotChecked, Note, place, message, error.hints().join("; "));
                }
            },
            _ if launch.launcher != Launcher::None => built_in_script(input, launch, found),
            _ => {}
        }
    }
}

fn modules(input: &RuleInput, found: &mut Findings) {
    let mut is_sure = true;
    for (call, loading) in &input.facts.modules {
        if let Loading::Failed(error) = loading {
            let is_named = |word: &&Text| error.message().contains(&format!("`{}`", word.value));
            let place = call.words.iter().find(is_named).and_then(|word| word.place.as_ref());
            let severity = match call.certainty {
                Certainty::Sure if is_sure => {
                    if call.state.open {
                        Warning
                    } else {
                        Error
                    }
                }
                _ => Note,
            };
            let message = error.message();
            let fix = error.hints().join("; ");
            found.add(Rule::MissingModule, severity, place.unwrap_or(&call.place), message, fix);
        }
        // A module that was not tried may be the one that makes the later ones available.
        is_sure &= !matches!(loading, Loading::NotTried);
    }
}

fn is_switched_on(launch: &Launch) -> bool {
    launch.first().state.exported(SWITCH).is_some_and(|value| value.value == "1")
}

fn switch_place(launch: &Launch) -> Option<&Place> {
    launch.first().state.exported(SWITCH)?.place.as_ref()
}

/// Returns the site's MPI if it needs an extra library linked to handle GPU buffers.
fn mpi_with_library(input: &RuleInput) -> Option<MpiSettings> {
    let toolchains = input.site.toolchains().ok_or_log()?;
    toolchains.into_iter().filter_map(|it| it.mpi).find(|mpi| mpi.gpu_library.is_some())
}

fn link_advice(mpi: Option<&MpiSettings>) -> String {
    let flags = mpi.map(|mpi| mpi.libs.join(" ")).filter(|flags| flags.contains("GTL"));
    let by_flags =
        flags.map(|flags| format!(", or add `{flags}` to the link line")).unwrap_or_default();
    format!(
        "link with the MPI's own wrappers (`cc`, `CC`, `ftn`) while the accelerator module is loaded{by_flags}; if the program sends no GPU buffers, set {SWITCH}=0"
    )
}

/// Reports a script that builds its program with a compiler that leaves the MPI's GPU library out.
fn built_in_script(input: &RuleInput, launch: &Launch, found: &mut Findings) {
    let rank = launch.first();
    let earlier = &input.view.calls[..launch.position];
    let is_plain =
        |path: &str| COMMANDS.plain_compilers.has(path.rsplit('/').next().unwrap_or(path));
    let names_it = |pair: &[Text]| pair[0].value == "-o" && pair[1].file_name() == rank.name();
    let makes_it = |call: &&Call| call.words.windows(2).any(names_it);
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
            let may_hold_it =
                |word: &Text| !is_known(&word.value) && !word.value.starts_with(['-', '.', '/']);
            if !links_mpi {
                return;
            }
            (if call.words.iter().any(may_hold_it) { Warning } else { Error }, Some(&call.place))
        }
        (None, Some(word)) => (if builds { Warning } else { Note }, word.place.as_ref()),
        _ => return,
    };
    let mentions_library = input.view.mentions("gtl");
    if let Some(mpi) = mpi_with_library(input).filter(|_| !mentions_library) {
        let library = mpi.gpu_library.as_deref().unwrap_or_default();
        let message = format!(
            "{SWITCH}=1 needs {library} in the program, and this compiler does not add it: MPI will abort at start-up"
        );
        found.add(Rule::GpuMpiNotLinked, severity, place, message, link_advice(Some(&mpi)));
    }
}

/// The MPI of a launch of several ranks.
struct LaunchedMpi<'a> {
    input: &'a RuleInput<'a>,
    launch: &'a Launch,
    mpi: &'a LinkedMpi,
    /// Whether the program itself asks for it. A library such as HDF5 may bring an MPI that is never started.
    is_own: bool,
}

impl LaunchedMpi<'_> {
    fn check(&self, launcher: &Found, found: &mut Findings) {
        let Self { launch, mpi, .. } = *self;
        let fault = match launcher {
            Found::At(path) => self.under_mpiexec(path),
            _ if launch.launcher == Launcher::Srun => self.under_srun(),
            _ => None,
        };
        let Some((severity, launched)) = fault else { return };
        let name = match COMMANDS.is_python(launch.first().name()) {
            true => "mpi4py",
            false => launch.first().name(),
        };
        let message = format!(
            "{name} uses {}, which {launched} does not suit: its ranks may fail to start, or each run alone",
            mpi.name
        );
        let usual = if mpi.abi == "openmpi" { Pmi::Pmix } else { Pmi::Pmi2 };
        let own = mpi.pmi.unwrap_or(usual);
        let fix =
            match self.input.facts.pmi_list.as_ref().is_none_or(|it| it.contains(own.as_str())) {
                true => format!("use `{SRUN} --mpi={own}`, or the `mpirun` of {}", mpi.name),
                false => format!(
                    "use the `mpirun` of {}, since this Slurm has no `--mpi={own}`",
                    mpi.name
                ),
            };
        let severity = severity_for(launch, severity);
        found.add(Rule::WrongLauncher, severity, launch.place_of(&["mpi"]), message, fix);
    }

    fn under_mpiexec(&self, launcher: &Path) -> Option<(Severity, String)> {
        let (abi, own) = (abi_of_launcher(launcher)?, self.mpi.abi.as_str());
        let is_sure = self.input.facts.knows_environment(self.launch);
        (abi != own && ["mpich", "openmpi"].contains(&own))
            .then(|| (if is_sure { Error } else { Warning }, "this launch".into()))
    }

    fn under_srun(&self) -> Option<(Severity, String)> {
        let Self { input: RuleInput { facts, .. }, launch, mpi, is_own } = *self;
        let is_known = facts.knows_environment(launch);
        // Some MPIs can be built to speak either of Slurm's interfaces.
        let is_sure = mpi.has_only_pmi && is_known && is_own;
        let differs = |plugin: &str| {
            let served = Pmi::of_plugin(plugin);
            mpi.pmi.is_some_and(|own| served != Some(own))
                && !(mpi.may_find_pmix && served == Some(Pmi::Pmix))
        };
        if !launch.options.has("mpi") {
            let plugin =
                facts.default_pmi.as_deref().filter(|it| differs(it) && !launch.options.open)?;
            // What could not be read may set the plugin.
            let severity = if is_sure {
                Error
            } else if is_known {
                Warning
            } else {
                Note
            };
            return Some((severity, format!("this cluster's default of `--mpi={plugin}`")));
        }
        let severity = match launch.options.known("mpi")? {
            "none" | "openmpi" if mpi.pmi.is_some() || mpi.gpu_switch.is_some() => Error,
            "cray_shasta" if is_sure && mpi.abi == "mpich" => Error,
            "cray_shasta" if mpi.abi == "openmpi" || mpi.has_only_pmi => Warning,
            plugin if Pmi::of_plugin(plugin).is_some() && differs(plugin) => {
                if is_sure {
                    Error
                } else {
                    Warning
                }
            }
            _ => return None,
        };
        Some((severity, "this launch".into()))
    }
}

/// The program of one launch, with what was read from its file.
struct LaunchedBinary<'a> {
    input: &'a RuleInput<'a>,
    launch: &'a Launch,
    report: &'a BinaryReport,
    place: &'a Place,
}

fn name_of(file: &Path) -> String {
    file.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

impl LaunchedBinary<'_> {
    fn node_types(&self) -> Vec<&NodeType> {
        self.input.view.job().map(|job| job.node_types()).unwrap_or_default()
    }

    /// Gives an error if every node type fails, and less if the job may land on one that works.
    fn severity(&self, failing: usize, types: usize) -> Severity {
        let is_placed = self.input.view.job().is_some_and(|job| job.is_placed);
        let on_some = if is_placed { Warning } else { Note };
        severity_for(self.launch, if failing == types { Error } else { on_some })
    }

    fn gpu_code(&self, found: &mut Findings) {
        let job = self.input.view.job();
        let uses_gpus =
            job.is_some_and(|it| it.options.may_want_gpus() || it.is_exclusive() == Some(true));
        let mut models = Vec::new();
        for node in self.node_types().into_iter().filter(|node| uses_gpus && node.gpus > 0) {
            if !models.contains(&node.gpu_model()) {
                models.push(node.gpu_model());
            }
        }
        let fits = || models.iter().flatten().map(|model| (model, self.report.fit(&model.arch)));
        let failing: Vec<_> = fits()
            .filter(|(_, fit)| matches!(fit, GpuSupport::No(_) | GpuSupport::Partly))
            .collect();
        let Some((first, fit)) = failing.first() else { return };
        let gpus: Vec<String> =
            failing.iter().map(|(model, _)| format!("{} ({})", model.title, model.arch)).collect();
        let severity = self.severity(failing.len(), models.len());
        let gpus = gpus.join(" or ");
        let (severity, message) = match fit {
            GpuSupport::No(file) => {
                let (name, targets) = (name_of(file), self.report.targets_of(file));
                (
                    severity,
                    format!("{name} has GPU code for {targets}, and none that runs on {gpus}"),
                )
            }
            _ => {
                let name = name_of(&self.report.file);
                let message = format!("some kernels of {name} have no code that runs on {gpus}");
                (severity.min(Warning), message)
            }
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
            self.input.facts.is_here && machine != own && ["x86_64", "aarch64"].contains(&own);
        let (severity, fault) = match faults.first() {
            Some(fault) => (self.severity(faults.len(), types.len()), fault.clone()),
            None if is_foreign && types.iter().all(|node| node.cpu.is_none()) => {
                (Warning, format!("is built for {machine}, and this machine is {own}"))
            }
            None => return,
        };
        let message = format!("{} {fault}", name_of(file));
        let fix = "build it for the compute nodes' CPU, without `-march=native`";
        found.add(Rule::WrongCpuArch, severity, self.place, message, fix);
    }

    fn libraries(&self, found: &mut Findings) {
        let is_sure = self.input.facts.knows_environment(self.launch);
        let severity = severity_for(self.launch, if is_sure { Error } else { Note });
        let doubt = if is_sure { "" } else { " here; the job's own environment may have it" };
        let missing = self.report.missing().filter(|library| !library.needs_gpu_driver());
        let missing: Vec<&str> = missing.map(|library| library.name.as_str()).collect();
        if !missing.is_empty() {
            let (name, missing) = (name_of(&self.report.file), quoted_list(missing));
            let message = format!("{name} needs {missing}, which the loader does not find{doubt}");
            let fix = "load the modules that it was built with, or add the library's folder to LD_LIBRARY_PATH";
            found.add(Rule::MissingLibrary, severity, self.place, message, fix);
        }
        if let Some(unmet) = self.report.unmet_versions.first() {
            let (name, library) = (name_of(&unmet.needed_by), unmet.library.display());
            let message = format!("{name} needs {}, which {library} lacks{doubt}", unmet.version);
            let fix =
                "load the compiler's module that it was built with, or build it on this cluster";
            found.add(Rule::MissingLibrary, severity, self.place, message, fix);
        }
    }

    fn drift(&self, built: &BuiltWith, found: &mut Findings) {
        if !self.input.facts.knows_environment(self.launch) {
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
            let replaces =
                |it: &&String| family(it) == family(module) && !built.modules.contains(it);
            match loaded.iter().find(replaces) {
                Some(other) => replaced.push(format!("`{module}`, now `{other}`")),
                None => absent.push(module),
            }
        }
        if !replaced.is_empty() {
            add(Warning, format!("{name} was built with other modules: {}", replaced.join("; ")));
        }
        if let Some((library, then, now)) = built.moved(&self.report.libraries).first() {
            let (then, now) = (then.display(), now.display());
            let message = format!(
                "{name} was built with {library} from {then}, and will load the one in {now}"
            );
            add(Warning, message);
        }
        // Some modules serve only the build.
        if !absent.is_empty() {
            let absent = quoted_list(absent);
            add(Note, format!("{name} was built with {absent}, which the job does not load"));
        }
    }

    fn mixed_mpi(&self, found: &mut Findings) {
        let name = name_of(&self.report.file);
        if let Some((one, other)) = self.report.mixed_mpi() {
            let describe = |mpi: &LinkedMpi| {
                format!("{} ({}, for {})", mpi.name, mpi.library, name_of(&mpi.needed_by))
            };
            let message =
                format!("{name} loads two MPIs: {} and {}", describe(one), describe(other));
            let fix = "build the program and its libraries with the same MPI";
            found.add(Rule::MixedMpi, Error, self.place, message, fix);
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
            let has_gpus = self.input.view.job().is_none_or(|job| {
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
                let severity = if is_doubtful && !is_off { Note } else { Warning };
                let fix = format!("put `export {SWITCH}=1` above the launch");
                found.add(Rule::GpuMpiOff, severity, self.place, message, fix);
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
        let of_site = mpi_with_library(self.input);
        if mpi.gpu_switch.is_some() || of_site.is_some() {
            // A library that is not found here might itself link the GPU library.
            let is_open = report
                .missing()
                .any(|it| !it.name.starts_with("libmpi") && !it.name.contains(".so."));
            let library = of_site.as_ref().and_then(|mpi| mpi.gpu_library.as_deref());
            let library = library.unwrap_or("the GTL library");
            let message = format!(
                "{SWITCH}=1, but {name} does not link {library}: MPI will abort at start-up"
            );
            let severity = severity_for(launch, if is_open { Warning } else { Error });
            let fix = link_advice(of_site.as_ref());
            found.add(Rule::GpuMpiNotLinked, severity, self.place, message, fix);
        }
    }
}
