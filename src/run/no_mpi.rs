//! The rule `no-mpi`: several copies of a program without MPI are not a run on several ranks.

use std::path::Path;

use super::compose::Composer;
use super::inputs::Input;
use super::program::{self, Whereabouts};
use super::subject::Subject;
use crate::binary;
use crate::check::{COMMANDS, Rule};
use crate::diagnostic::{Finding, Severity};
use crate::host::{Word, look};

impl Composer<'_> {
    pub(super) fn missing_mpi(
        &mut self,
        subject: &Subject,
        command: &[Word],
        inputs: &[Input],
    ) -> Option<Finding> {
        let (job, software) = (&subject.planned.job, &subject.stack.software);
        let ranks = subject.planned.target.request.ranks;
        let is_unbuilt =
            self.builder.dry_run && software.packages.iter().any(|package| package.built);
        if ranks == 1
            || !software.needs_mpi
            || !job.launches()
            || job.image().is_some()
            || is_unbuilt
        {
            return None;
        }
        let environment = subject.stack.environment.as_ref()?;
        let name =
            COMMANDS.program_of(&Vec::from_iter(command.iter().map(Word::to_string)))?.to_owned();
        let path =
            match program::locate(&name, inputs, software, environment, self.base_of_command()) {
                Whereabouts::At(path) | Whereabouts::Built(path) | Whereabouts::Beside(path) => {
                    path
                }
                Whereabouts::Nowhere => return None,
            };
        // In a project that needs MPI, `hostname` on four ranks is still meant as four copies.
        let is_meant =
            |path: &Path| !look::is_of_the_system(path) || job.needs.iter().any(|it| it == "mpi");
        let is_utility = COMMANDS.utilities.has(&path.file_name()?.to_string_lossy());
        if is_utility || !is_meant(&path.canonicalize().ok()?) {
            return None;
        }
        let lacks = self
            .lacks_mpi
            .entry(path)
            .or_insert_with_key(|path| binary::lacks_mpi(path, environment));
        let message = format!(
            "`{name}` has no MPI in it, so {ranks} ranks would be {ranks} copies that each do all the work"
        );
        let fix = "build it with the MPI's compilers and with the project's own switch for MPI, or run one rank";
        lacks.then(|| Finding::new(Rule::NoMpi.as_str(), Severity::Error, message, fix))
    }
}
