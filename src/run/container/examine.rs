//! The program in its image, and the MPI that it will get.

use std::path::{Path, PathBuf};
use std::rc::Rc;

use super::graft::Graft;
use super::inside::{Inside, SHELL, with};
use super::{Contained, KNOWLEDGE, Start, checks, gpus_of};
use crate::binary::{Loader, Mpi, Report};
use crate::check::Rule;
use crate::diagnostic::{Error, Finding, Result, Severity};
use crate::host::{Environment, Word};
use crate::run::Planned;
use crate::run::compose::Composer;
use crate::run::program::Linkage;
use crate::run::subject::Subject;
use crate::site::MpiKind;

impl Composer<'_> {
    /// Reads the program in its image, decides on its MPI, and checks the two together.
    pub(super) fn examine(
        &mut self,
        subject: &Subject,
        program: &Word,
        start: &Start,
        environment: &Environment,
        contained: &mut Contained,
    ) -> Result<Option<Graft>> {
        let name = program.expand(environment);
        let mut inside = Inside::open(&start.words(None)?, &name, environment)?;
        if !inside.can_be_read() {
            return Ok(self.leave_unread());
        }
        // A path may be one of the run's inputs, or come of a build that a dry run does without.
        let may_come_later = name.contains('/') && (self.builder.dry_run || !name.starts_with('/'));
        if inside.program.is_none() && !may_come_later && subject.planned.job.before.is_none() {
            return Err(Error::new(format!("the image has no program `{name}`"))
                .hint("give its path in the image, or a relative path for a file of the project"));
        }
        let read = |inside: &Inside| inside.loader().inspect(inside.program.as_ref()?).ok();
        let mut report = read(&inside);
        let linked = report.as_ref().and_then(|report| report.mpi.first().cloned());
        let mpi = linked.clone().or_else(|| installed_mpi(&inside));
        let linkage = Linkage {
            libraries: report.iter().flat_map(libraries_of).collect(),
            mpi: mpi.as_ref().and_then(|mpi| mpi.abi.parse().ok()),
            has_gpu_mpi: report.as_ref().is_some_and(|report| report.gpu_mpi.is_some()),
        };
        let Planned { job, target, .. } = subject.planned;
        let mut graft = None;
        if let Some(mpi) = mpi.filter(|_| job.host_mpi != Some(false)) {
            let toolchain = &subject.stack.software.toolchain;
            // A toolchain that names its MPI is held to it; otherwise any that is installed will do.
            let wanted = linkage.mpi.filter(|_| toolchain.mpi.is_none());
            let host = match self.builder.find_mpi(toolchain, wanted, environment)? {
                None => self.builder.find_mpi(toolchain, None, environment)?,
                suited => suited,
            };
            let abi = |kind| if kind == MpiKind::OpenMpi { kind } else { MpiKind::Mpich };
            match host {
                Some(host) if Some(abi(host.kind)) != linkage.mpi && target.request.ranks > 1 => {
                    let severity =
                        if linked.is_some() { Severity::Error } else { Severity::Warning };
                    let message = format!(
                        "the image has {} ({}), and the host's {} cannot stand in for it",
                        mpi.name, mpi.library, host.kind
                    );
                    let fix = format!(
                        "build the image with an MPI of the host's kind, or {}",
                        checks::OWN_MPI
                    );
                    contained.findings.push(Finding::new(
                        Rule::MixedMpi.as_str(),
                        severity,
                        message,
                        fix,
                    ));
                }
                Some(host) if [Some(abi(host.kind)), linkage.mpi] == [Some(MpiKind::Mpich); 2] => {
                    let has_gpus = target.request.gpus_per_node > 0;
                    graft = Graft::of(&host, environment, &inside, &linkage.libraries, has_gpus)?;
                    if graft.is_none() {
                        self.warn_once(
                            &Error::new(format!(
                                "the host's {} has no {}, so the image keeps its own MPI",
                                host.kind, mpi.library
                            ))
                            .hint("add the module that has it to the job's `modules`"),
                        );
                    }
                }
                _ => {}
            }
        }
        contained.findings.extend(
            report.iter().flat_map(|report| {
                gpus_of(subject).filter_map(|gpu| checks::gpu_code(report, gpu))
            }),
        );
        if gpus_of(subject).next().is_some() {
            contained.findings.extend(checks::toolkit(
                &inside,
                report.as_ref(),
                &self.workspace.site,
            ));
        }
        contained.linkage = Rc::new(linkage);
        if let Some(graft) = &graft {
            inside = Inside::open(&start.words(Some(graft))?, &name, environment)?;
            let program = inside.program.clone().filter(|_| linked.is_some());
            let file = program.or_else(|| inside.library(&KNOWLEDGE.replaced[0][0]));
            report = file.and_then(|file| inside.loader().inspect_linking(&file).ok());
            contained.linkage = Rc::new(Linkage {
                libraries: report.iter().flat_map(libraries_of).collect(),
                mpi: contained.linkage.mpi,
                has_gpu_mpi: graft.variables.iter().any(|(name, _)| *name == "LD_PRELOAD"),
            });
        }
        // On a GPU node the runtime brings more libraries than it can here.
        let is_sure = gpus_of(subject).next().is_none()
            || report.as_ref().is_some_and(|report| !report.unmet_versions.is_empty());
        let severity = if is_sure { Severity::Error } else { Severity::Warning };
        let lacking = report.and_then(|it| checks::libraries(&it, graft.is_some(), severity));
        contained.findings.extend(lacking);
        Ok(graft)
    }
}

fn libraries_of(report: &Report) -> impl Iterator<Item = (String, Option<PathBuf>)> {
    report.libraries.iter().map(|library| (library.name.clone(), library.path.clone()))
}

/// The MPI that a script or an interpreter would load.
fn installed_mpi(inside: &Inside) -> Option<Mpi> {
    let names = [KNOWLEDGE.replaced[0].as_slice(), &KNOWLEDGE.other_mpis].concat();
    let environment = with(&inside.environment, "LD_PRELOAD", &names.join(":"));
    let report = Loader::new(&inside.root, &environment).inspect_linking(Path::new(SHELL)).ok()?;
    report.mpi.into_iter().next()
}
