//! The rule `no-mpi`: several copies of a program without MPI are not a run on several ranks.

use super::compose::Composer;
use super::inputs::Input;
use super::program;
use super::subject::Subject;
use crate::binary;
use crate::check::{COMMANDS, Rule};
use crate::diagnostic::{Finding, Severity, console};
use crate::host::{Word, look};
use crate::shape::Framework;

impl Composer<'_> {
    pub(super) fn missing_mpi(
        &mut self,
        subject: &Subject,
        command: &[Word],
        inputs: &[Input],
    ) -> Option<Finding> {
        let (job, software) = (&subject.planned.job, subject.software);
        let ranks = subject.planned.target.request.ranks;
        let is_unbuilt =
            self.builder.is_dry_run() && software.packages.iter().any(|package| package.built);
        let is_without = subject.planned.framework.is_some_and(|it| it != Framework::Mpi);
        if ranks == 1 || is_without || !job.launches() || job.image().is_some() || is_unbuilt {
            return None;
        }
        let environment = subject.environment?;
        let words = Vec::from_iter(command.iter().map(Word::to_string));
        let name = COMMANDS.program_of(&words)?;
        let (path, _) =
            program::locate(name, inputs, software, environment, self.base_of_command())?;
        if COMMANDS.utilities.has(&path.file_name()?.to_string_lossy()) {
            return None;
        }
        // A project's need for MPI says nothing of the system's programs.
        let needs_mpi = job.needs.iter().any(|it| it == "mpi")
            || job.shape.framework == Some(Framework::Mpi)
            || (software.needs_mpi && !look::is_of_the_system(&path.canonicalize().ok()?));
        let known = &mut self.cache.lacks_mpi;
        let is_new = !known.contains_key(&path);
        let lacks = *known.entry(path).or_insert_with_key(|it| binary::lacks_mpi(it, environment));
        let message = format!(
            "`{name}` has no MPI in it, so {ranks} ranks are {ranks} separate copies of it"
        );
        // Without that need, the copies may well be meant, and each take its own share by its rank.
        if lacks && is_new && !needs_mpi && self.workspace.recipe.builtin_job.is_none() {
            console::note(&message);
        }
        let fix = "build it with the MPI's compilers and with the project's own switch for MPI, or run one rank";
        (lacks && needs_mpi)
            .then(|| Finding::new(Rule::NoMpi.as_str(), Severity::Error, message, fix))
    }
}
