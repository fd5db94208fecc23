//! Examines the program in its image, and decides which MPI it gets.

use std::path::{Path, PathBuf};
use std::rc::Rc;

use super::host_mpi::{HostMpi, MpiSwap};
use super::host_program::HostProgram;
use super::inside::ContainerProbe;
use super::rocm::{RocmSettings, WITH_ROCM};
use super::start::{Binds, RuntimeCall, WITH_NVIDIA};
use super::survey::{LoadedProgram, MpiInside, Question};
use super::{Container, ContainerRequest, DATA, Examiner, checks};
use crate::diagnostic::text::quoted_list;
use crate::diagnostic::{Error, Finding, OkOrLog, Result};
use crate::host::Environment;
use crate::job::{MpiInUse, ProgramLinkage};
use crate::profiler::InContainer;
use crate::site::MpiKind;

impl Examiner<'_, '_> {
    /// Reads the program in its image, adds to `start` what the host provides, and checks them together.
    pub(super) fn examine(
        &mut self,
        asked: &ContainerRequest,
        start: &mut RuntimeCall,
        rocm: &RocmSettings,
        environment: &Environment,
        container: &mut Container,
    ) -> Result<()> {
        let (root, answers) = (&self.search.recipe.root, self.answers);
        let name = &asked.program.expand(environment);
        // `--rocm` binds libraries that login nodes have too. `--nv` may insist on a driver.
        let probe = |start: &RuntimeCall| {
            let gpu_option = start.gpu_option.filter(|option| *option != WITH_NVIDIA);
            ContainerProbe::new(
                &RuntimeCall { gpu_option, ..start.clone() },
                environment,
                root,
                answers,
            )
        };
        let mut inside = probe(start)?;
        container.takes_only_plain_variables = !inside.takes_variables()?;
        let program: Option<PathBuf> = inside.ask(Question::Program(name.into()))?;
        // A path may be one of the run's inputs, or come of a build that a dry run does without.
        let may_come_later =
            name.contains('/') && (self.builder.is_dry_run() || !name.starts_with('/'));
        if program.is_none() && !may_come_later && self.job.before.is_none() {
            return Err(error!("the image has no program `{name}`")
                .hint("give its path in the image, or a relative path for a file of the project"));
        }
        let read = |inside: &mut ContainerProbe| -> Result<LoadedProgram> {
            let loading = program.clone().map(|it| inside.ask(Question::Linked(it))).transpose()?;
            Ok(loading.flatten().unwrap_or_default())
        };
        let mut loading = read(&mut inside)?;
        // An image that lacks a part of ROCm was made to be given the host's.
        if loading.libraries.iter().any(|(name, path)| path.is_none() && rocm.brings(name)) {
            start.gpu_option = Some(WITH_ROCM);
            inside = probe(start)?;
            loading = read(&mut inside)?;
        }
        let findings = &mut container.findings;
        findings.extend(self.check_gpus(program.as_deref(), &loading, &mut inside)?);
        if let Some(python) = asked.python.clone().filter(|_| self.request.gpus_per_node > 0) {
            let question = Question::Frameworks { python, gpus: self.request.gpu_models.clone() };
            findings.extend(inside.ask(question)?.map(crate::check::framework_finding));
        }

        let mpi = match &loading.mpi {
            Some(linked) => Some(linked.clone()),
            None => installed_mpi(&mut inside)?,
        };
        let has_gpus = self.gpus().next().is_some();
        let mut swap = None;
        if let Some(mpi) = mpi.as_ref().filter(|_| asked.uses_host_mpi)
            && let Some(host) = self.host_mpi(mpi, environment)?
        {
            let (abi, on_host) = (abi_of(host.kind), HostMpi::of(&host, environment));
            let is_parallel = self.request.ranks > 1;
            if Some(abi) != mpi.abi.parse().ok() {
                let is_linked = loading.mpi.is_some();
                findings.extend(is_parallel.then(|| checks::other_abi(mpi, host.kind, is_linked)));
            } else if abi == MpiKind::OpenMpi {
                let own = on_host.any_of(&DATA.other_mpis).filter(|_| is_parallel);
                findings.extend(own.and_then(|own| checks::other_series(mpi, &own)));
            } else {
                swap = on_host.swap(&mut inside, &loading.libraries, has_gpus)?;
                if swap.is_none() {
                    self.warn_of_own_mpi(&host, mpi);
                }
            }
        }
        let of_profiler =
            find_profiler(&asked.profilers, &mut inside, environment, &mut container.profiler)?;

        let mut lacking = None;
        if let Some(MpiSwap { library, binds, variables, loaded }) = swap {
            start.binds.extend(binds);
            start.variables.extend(variables);
            inside = probe(start)?;
            loading = read(&mut inside)?;
            // An interpreter loads its MPI later, and no program asks for what is preloaded.
            let swapped: LoadedProgram = inside.ask(Question::Named(loaded))?.unwrap_or_default();
            lacking = checks::libraries(&swapped, true, has_gpus);
            loading.libraries.extend(swapped.libraries);
            loading.has_gpu_mpi = swapped.has_gpu_mpi;
            container.image.host_mpi = Some(library);
        }
        start.binds.extend(of_profiler);
        let has_host_mpi = container.image.host_mpi.is_some();
        container.findings.extend(checks::libraries(&loading, has_host_mpi, has_gpus).or(lacking));
        container.linkage = Rc::new(ProgramLinkage {
            is_script: false,
            libraries: loading.libraries,
            mpi: mpi.and_then(|mpi| mpi.abi.parse().ok()),
            has_gpu_mpi: loading.has_gpu_mpi,
            ..ProgramLinkage::default()
        });
        Ok(())
    }

    /// The toolchain's MPI if it names one, and otherwise an installed one that suits the image's.
    fn host_mpi(
        &mut self,
        of_image: &MpiInside,
        environment: &Environment,
    ) -> Result<Option<MpiInUse>> {
        let toolchain = self.toolchain;
        let wanted = of_image.abi.parse().ok().filter(|_| toolchain.mpi.is_none());
        match self.builder.find_mpi(toolchain, wanted, environment)? {
            None => self.builder.find_mpi(toolchain, None, environment),
            suited => Ok(suited),
        }
    }

    fn warn_of_own_mpi(&mut self, host: &MpiInUse, own: &MpiInside) {
        let (kind, library) = (host.kind, &own.library);
        let message = format!("the host's {kind} has no {library}, so the image keeps its own MPI");
        let hint = "add the module that has it to the job's `modules`";
        self.warnings.warn_once(&Error::new(message).hint(hint));
    }

    fn check_gpus(
        &self,
        program: Option<&Path>,
        loading: &LoadedProgram,
        inside: &mut ContainerProbe,
    ) -> Result<Vec<Finding>> {
        let host = self.environment.unwrap_or(self.search.environment);
        let mut findings = Vec::new();
        for gpu in self.gpus() {
            if let Some(program) = program {
                let question =
                    Question::GpuCode { program: program.into(), arch: gpu.arch.clone() };
                findings
                    .extend(inside.ask(question)?.map(|unsuited| checks::gpu_code(unsuited, gpu)));
            }
            let Some(toolkit) = DATA.toolkits.get(gpu.vendor.as_str()) else { continue };
            let linked = loading.libraries.iter().find(|it| it.0.starts_with(&toolkit.library));
            let library = match linked.and_then(|(_, path)| path.clone()) {
                None => inside.ask(Question::AnyVersion(toolkit.library.clone()))?,
                linked => linked,
            };
            let Some(library) = library else { continue };
            let file: Option<PathBuf> = inside.ask(Question::Real(library))?;
            findings.extend(file.and_then(|it| toolkit.check(&it, self.search.site, host)));
        }
        Ok(findings)
    }
}

fn abi_of(kind: MpiKind) -> MpiKind {
    if kind == MpiKind::OpenMpi { kind } else { MpiKind::Mpich }
}

/// The MPI that a script or an interpreter would load.
fn installed_mpi(inside: &mut ContainerProbe) -> Result<Option<MpiInside>> {
    let names = [DATA.replaced[0].as_slice(), &DATA.other_mpis].concat();
    Ok(inside.ask::<LoadedProgram>(Question::Named(names))?.and_then(|loading| loading.mpi))
}

/// Notes in `found` the first of `programs` that the image has, or that the host can provide.
/// Returns the binds that the host's programs need.
fn find_profiler(
    programs: &[String],
    inside: &mut ContainerProbe,
    host: &Environment,
    found: &mut InContainer,
) -> Result<Binds> {
    let mut binds = Binds::new();
    let mut provide = |program: &str| -> Result<bool> {
        if inside.ask::<PathBuf>(Question::Program(program.into()))?.is_some() {
            return Ok(true);
        }
        let path = host.which(program).filter(|_| DATA.from_host.iter().any(|it| it == program));
        let Some(own) = path.and_then(|path| HostProgram::of(program, &path, host).ok_or_log())
        else {
            return Ok(false);
        };
        binds.extend(own.binds);
        found.of_host.insert(program.to_owned(), own.words);
        Ok(true)
    };
    for program in programs {
        if provide(program)? && provide(InContainer::SHELL)? {
            found.program = Some(program.clone());
            return Ok(binds);
        }
    }
    if programs.is_empty() {
        return Ok(binds);
    }
    Err(error!("the image has no profiler {}", quoted_list(programs)).hint(
        "install it there, or bring the host's in with APPTAINER_BIND and APPTAINERENV_APPEND_PATH in `env`",
    ))
}
