//! Whether Python's frameworks and its mpi4py suit the job.

use super::{Findings, Rule, RuleInput, severity_for};
use crate::check::facts::Program;
use crate::check::launch::Launch;
use crate::check::python::rule_for;
use crate::diagnostic::OkOrLog;
use crate::diagnostic::Severity::Warning;
use crate::site::MpiKind;

const FROM_SOURCE: &str = "build it with the job's MPI: `MPICC=mpicc pip install --no-binary mpi4py --force-reinstall mpi4py`, with `cc` for `mpicc` on a Cray";

pub(super) fn check(input: &RuleInput, found: &mut Findings) {
    let RuleInput { view, facts, .. } = input;
    // Another program of the job may be the one that uses its GPUs.
    let has_other_work = || {
        let mut others = facts.programs.iter().zip(&facts.unsuited_builds);
        others.any(|(it, unsuited)| unsuited.is_none() && !matches!(it, Program::Other))
            || view.launches.iter().zip(&facts.unsuited_builds).any(|(launch, unsuited)| {
                unsuited.is_none() && (launch.first().in_container || launch.tasks != Some(1))
            })
    };
    for (at, launch) in view.launches.iter().enumerate() {
        let (program, unsuited) = (&facts.programs[at], &facts.unsuited_builds[at]);
        let place = launch.first().words.first().and_then(|word| word.place.as_ref());
        if let Some(unsuited) = unsuited {
            let (rule, severity) = rule_for(unsuited);
            let severity = if has_other_work() { Warning } else { severity };
            let place = place.unwrap_or(launch.place());
            found.add(
                rule,
                severity_for(launch, severity),
                place,
                &unsuited.message,
                &unsuited.fix,
            );
        }
        // No module changes the MPI that lies in the environment itself, as conda's does.
        let library = program.mpi().and_then(|mpi| mpi.path.as_ref());
        let is_own = (facts.pythons[at].as_ref().zip(library))
            .is_some_and(|(python, library)| library.starts_with(&python.installation.prefix));
        if launch.tasks != Some(1) && (is_own || facts.knows_environment(launch)) {
            mpi4py(input, launch, program, found);
        }
    }
}

fn mpi4py(input: &RuleInput, launch: &Launch, program: &Program, found: &mut Findings) {
    let is_cray = || {
        let toolchains = input.site.toolchains().ok_or_log().unwrap_or_default();
        toolchains.iter().flat_map(|it| &it.mpi).any(|mpi| mpi.kind == MpiKind::CrayMpich)
    };
    let (rule, message) = match program {
        Program::Mpi4pyWithoutMpi => (
            Rule::MissingLibrary,
            "mpi4py comes from a wheel, which looks for `libmpi.so`, and the loader finds none"
                .into(),
        ),
        Program::Mpi4py(mpi)
            if mpi.gpu_switch.is_none()
                && launch.nodes != Some(1)
                && !found.has_error(&[Rule::WrongLauncher])
                && is_cray() =>
        {
            let library =
                mpi.path.as_ref().map_or(mpi.library.clone(), |it| it.display().to_string());
            let message = format!(
                "mpi4py loads {} ({library}), and not this cluster's Cray MPICH, so its ranks may miss each other or the fast network",
                mpi.name
            );
            (Rule::WrongLauncher, message)
        }
        _ => return,
    };
    found.add(rule, severity_for(launch, Warning), launch.place(), message, FROM_SOURCE);
}
