//! How a command is started: where its program is, and the launcher that suits it.

use std::rc::Rc;

use super::PlannedPoint;
use super::compose::Composer;
use super::inputs::{self, Input, Kind};
use super::program::{self, Linkage, ProgramLocation};
use super::subject::Subject;
use crate::diagnostic::Result;
use crate::host::Word;
use crate::job::{Launch, MpiInUse};
use crate::slurm::Client;

impl Composer<'_> {
    /// Makes sure that the job will find the command's program, and reads what that is linked to.
    pub fn find_program(
        &mut self,
        subject: &Subject,
        command: &mut [Word],
        inputs: &mut Vec<Input>,
    ) -> Result<Rc<Linkage>> {
        let (job, software) = (&subject.planned.job, &subject.stack.software);
        let is_unbuilt =
            self.builder.is_dry_run() && software.packages.iter().any(|package| package.built);
        let (Some(environment), Some(name)) = (&subject.stack.environment, command[0].as_literal())
        else {
            return Ok(Rc::default());
        };
        let is_ad_hoc = self.order.is_ad_hoc();
        let base = &self.base_of_command().to_owned();
        let path = match program::locate(name, inputs, software, environment, base) {
            ProgramLocation::At(path) => path,
            ProgramLocation::Built(path) => {
                command[0] = Word::path(&path);
                path
            }
            ProgramLocation::Beside(path) if self.is_standalone => {
                if !is_ad_hoc {
                    command[0] = Word::path(&path);
                }
                path
            }
            // A program may find its libraries by its own place; a script is frozen as a copy.
            ProgramLocation::Beside(path) => {
                let script = Input::new(path.clone(), Default::default(), Kind::Copy);
                let copy = inputs::arrange(vec![script], &self.workspace.recipe.root)
                    .ok()
                    .map(|mut copy| copy.remove(0));
                match copy.filter(|copy| {
                    !crate::binary::is_elf(&path) && inputs.iter().all(|input| input.to != copy.to)
                }) {
                    Some(copy) => {
                        command[0] = Word::path(&copy.to).prefixed("./");
                        inputs.push(copy);
                    }
                    None => command[0] = Word::path(&path),
                }
                path
            }
            ProgramLocation::Nowhere
                if is_unbuilt || job.before.is_some() || job.env.0.contains_key("PATH") =>
            {
                return Ok(Rc::default());
            }
            // A dry run does not fill the store.
            ProgramLocation::Nowhere
                if self.builder.is_dry_run()
                    && std::path::Path::new(name).starts_with(&self.builder.store().root) =>
            {
                return Ok(Rc::default());
            }
            // Compute nodes may have programs that a login node lacks.
            ProgramLocation::Nowhere => {
                let (error, is_certain) = program::not_found(name, software, base);
                let error = error.at(job.document.locate(&["command"]).filter(|_| !is_ad_hoc));
                if is_certain && !self.builder.is_dry_run() {
                    return Err(error);
                }
                self.warn_once(&error);
                return Ok(Rc::default());
            }
        };
        let key = (path, environment.get("LD_LIBRARY_PATH").map(str::to_owned));
        let linkage = self
            .linkages
            .entry(key)
            .or_insert_with_key(|(path, _)| Rc::new(Linkage::of(path, environment)));
        Ok(Rc::clone(linkage))
    }

    /// The MPI that the program is linked to counts for more than the one that is first on the path.
    pub fn launcher(&mut self, subject: &Subject, linkage: &Linkage) -> Result<Vec<Word>> {
        let (PlannedPoint { job, target, .. }, software) =
            (subject.planned, &subject.stack.software);
        let under_slurm = self.host().is_under_slurm();
        let is_wanted = job.launches() || job.placeholders().any(|name| name == "launcher");
        if !is_wanted || (!under_slurm && target.request.ranks == 1) {
            return Ok(Vec::new());
        }
        let mpi = match &subject.stack.environment {
            Some(environment) => {
                self.builder.find_mpi(&software.toolchain, linkage.mpi, environment)?
            }
            None => MpiInUse::declared(&software.toolchain),
        };
        let can_ask = under_slurm && subject.stack.environment.is_some() && mpi.is_some();
        let ask = || Client::new(self.workspace.environment).mpi_plugins().ok();
        Launch {
            request: &target.request,
            under_slurm,
            configured: software.toolchain.launcher.as_ref().map(|words| words.as_slice()),
            mpi: mpi.as_ref(),
            needs_mpi: software.needs_mpi || linkage.mpi.is_some(),
            links_pmix: linkage.links_pmix(),
            plugins: can_ask.then(|| self.plugins.get_or_init(ask).as_deref()).flatten(),
            as_root: subject.stack.environment.is_some() && rustix::process::geteuid().is_root(),
        }
        .words()
    }
}
