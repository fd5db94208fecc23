//! The program in its image, and the MPI that it will get.

use std::path::{Path, PathBuf};
use std::rc::Rc;

use super::graft::{HostMpi, MpiSwap};
use super::inside::Inside;
use super::start::Start;
use super::survey::{Loading, MpiInside, Question};
use super::{Contained, KNOWLEDGE, checks, gpus_of};
use crate::diagnostic::{Error, Finding, Result};
use crate::host::Environment;
use crate::job::MpiInUse;
use crate::node::Vendor;
use crate::run::PlannedPoint;
use crate::run::compose::Composer;
use crate::run::program::Linkage;
use crate::run::subject::Subject;
use crate::site::MpiKind;

impl Composer<'_> {
    /// Reads the program `name` in its image, adds to `start` what the host lends it, and checks
    /// them together.
    pub(super) fn examine(
        &mut self,
        subject: &Subject,
        name: &str,
        start: &mut Start,
        environment: &Environment,
        contained: &mut Contained,
    ) -> Result<()> {
        let (root, answers) = (&self.workspace.recipe.root, Rc::clone(&self.containers.answers));
        // `--rocm` binds libraries that login nodes have too. `--nv` may insist on a driver.
        let look = |start: &Start| {
            let gpu = start.gpu.filter(|vendor| *vendor == Vendor::Amd);
            Inside::new(&Start { gpu, ..start.clone() }, environment, root, &answers)
        };
        let mut inside = look(start)?;
        contained.would_lose_carried = !inside.takes_variables()?;
        let program: Option<PathBuf> = inside.ask(Question::Program(name.into()))?;
        // A path may be one of the run's inputs, or come of a build that a dry run does without.
        let may_come_later =
            name.contains('/') && (self.builder.is_dry_run() || !name.starts_with('/'));
        if program.is_none() && !may_come_later && subject.planned.job.before.is_none() {
            return Err(Error::new(format!("the image has no program `{name}`"))
                .hint("give its path in the image, or a relative path for a file of the project"));
        }
        let read = |inside: &mut Inside| -> Result<Loading> {
            let loading = program.clone().map(|it| inside.ask(Question::Linked(it))).transpose()?;
            Ok(loading.flatten().unwrap_or_default())
        };
        let mut loading = read(&mut inside)?;
        let findings = &mut contained.findings;
        findings.extend(self.check_gpus(subject, program.as_deref(), &loading, &mut inside)?);

        let mpi = match &loading.mpi {
            Some(linked) => Some(linked.clone()),
            None => installed_mpi(&mut inside)?,
        };
        let (job, has_gpus) = (&subject.planned.job, start.gpu.is_some());
        let mut graft = None;
        if let Some(mpi) = mpi.as_ref().filter(|_| job.host_mpi != Some(false))
            && let Some(host) = self.host_mpi(subject, mpi, environment)?
        {
            let (abi, on_host) = (abi_of(host.kind), HostMpi::of(&host, environment));
            let is_parallel = subject.planned.target.request.ranks > 1;
            if Some(abi) != mpi.abi.parse().ok() {
                let is_linked = loading.mpi.is_some();
                findings.extend(is_parallel.then(|| checks::other_abi(mpi, host.kind, is_linked)));
            } else if abi == MpiKind::OpenMpi {
                let own = on_host.any_of(&KNOWLEDGE.other_mpis).filter(|_| is_parallel);
                findings.extend(own.and_then(|own| checks::other_series(mpi, &own)));
            } else {
                graft = on_host.graft(&mut inside, &loading.libraries, has_gpus)?;
                if graft.is_none() {
                    self.warn_of_own_mpi(&host, mpi);
                }
            }
        }
        contained.profiler = self.profiler_in(subject, &mut inside, environment)?;

        let mut lacking = None;
        if let Some(MpiSwap { library, binds, variables, loaded }) = graft {
            start.binds.extend(binds);
            start.variables.extend(variables);
            inside = look(start)?;
            loading = read(&mut inside)?;
            // An interpreter loads its MPI later, and no program asks for what is preloaded.
            let grafted: Loading = inside.ask(Question::Named(loaded))?.unwrap_or_default();
            lacking = checks::libraries(&grafted, true, has_gpus);
            loading.libraries.extend(grafted.libraries);
            loading.has_gpu_mpi = grafted.has_gpu_mpi;
            contained.image.host_mpi = Some(library);
        }
        let is_grafted = contained.image.host_mpi.is_some();
        contained.findings.extend(checks::libraries(&loading, is_grafted, has_gpus).or(lacking));
        contained.linkage = Rc::new(Linkage {
            is_script: false,
            libraries: loading.libraries,
            mpi: mpi.and_then(|mpi| mpi.abi.parse().ok()),
            has_gpu_mpi: loading.has_gpu_mpi,
        });
        Ok(())
    }

    /// A toolchain that names its MPI is held to it; otherwise any that is installed will do.
    fn host_mpi(
        &mut self,
        subject: &Subject,
        of_image: &MpiInside,
        environment: &Environment,
    ) -> Result<Option<MpiInUse>> {
        let toolchain = &subject.stack.software.toolchain;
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
        self.warn_once(&Error::new(message).hint(hint));
    }

    fn check_gpus(
        &self,
        subject: &Subject,
        program: Option<&Path>,
        loading: &Loading,
        inside: &mut Inside,
    ) -> Result<Vec<Finding>> {
        let Subject { planned: PlannedPoint { target, .. }, stack, .. } = subject;
        let host = stack.environment.as_ref().unwrap_or(self.workspace.environment);
        let mut findings = Vec::new();
        for gpu in gpus_of(&target.request) {
            if let Some(program) = program {
                let question =
                    Question::GpuCode { program: program.into(), arch: gpu.arch.clone() };
                findings.extend(inside.ask(question)?.map(|misfit| checks::gpu_code(misfit, gpu)));
            }
            let Some(toolkit) = KNOWLEDGE.toolkits.get(gpu.vendor.as_str()) else { continue };
            let linked = loading.libraries.iter().find(|it| it.0.starts_with(&toolkit.library));
            let library = match linked.and_then(|(_, path)| path.clone()) {
                None => inside.ask(Question::AnyVersion(toolkit.library.clone()))?,
                linked => linked,
            };
            let Some(library) = library else { continue };
            let file: Option<PathBuf> = inside.ask(Question::Real(library))?;
            findings.extend(file.and_then(|it| toolkit.check(&it, &self.workspace.site, host)));
        }
        Ok(findings)
    }
}

fn abi_of(kind: MpiKind) -> MpiKind {
    if kind == MpiKind::OpenMpi { kind } else { MpiKind::Mpich }
}

/// The MPI that a script or an interpreter would load.
fn installed_mpi(inside: &mut Inside) -> Result<Option<MpiInside>> {
    let names = [KNOWLEDGE.replaced[0].as_slice(), &KNOWLEDGE.other_mpis].concat();
    Ok(inside.ask::<Loading>(Question::Named(names))?.and_then(|loading| loading.mpi))
}
