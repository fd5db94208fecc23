//! The project's environment, for a person's own shell.

use super::subject::job_placeholders;
use super::{PlannedPoint, RunOptions, Workspace};
use crate::build::{BuildMode, PYTHON_ENVIRONMENT, PythonAction};
use crate::diagnostic::text::quoted_list;
use crate::diagnostic::{Result, console};
use crate::host::Word;
use crate::job::Setup;
use crate::recipe::Sweep;
use crate::shape::Shape;

impl Workspace<'_> {
    /// The modules, paths, compilers and variables of the build, or of `job`. Nothing is built.
    pub fn shell_setup(&self, job: Option<&str>, shape: Shape) -> Result<Setup> {
        let planned = match (job, self.job_names()?.first()) {
            (Some(job), _) => self.plan(&RunOptions::of(vec![job.to_owned()], shape))?,
            (None, first) => self.plan_job(first.map(String::as_str), &Sweep::of(shape))?,
        };
        let PlannedPoint { job: first, target, .. } = &planned[0];
        let mut builder = self.builder(BuildMode::Inspect)?.with_live_source();
        let mut software = match job {
            Some(_) => builder.provide(target, &first.needs, &first.modules, &first.document)?,
            None => builder.provide(target, &[], &[], &first.document)?,
        };
        let python =
            builder.python_for(&planned[0], planned[0].python_wish_ahead(), PythonAction::Build)?;
        python.into_iter().for_each(|python| python.add_to(&mut software));
        let unbuilt = software.packages.iter().filter(|package| package.built);
        let mut unbuilt: Vec<&str> = unbuilt.map(|package| package.node.name.as_str()).collect();
        unbuilt.extend(software.python.iter().filter(|it| it.built).map(|_| PYTHON_ENVIRONMENT));
        if !unbuilt.is_empty() {
            let names = quoted_list(unbuilt);
            console::note(format!("{names} will be on the paths after `sortie build`"));
        }
        software.add_build_paths();
        software.add_compilers_for_shell(target, &self.site)?;
        let gpu_mpi =
            software.toolchain.mpi.iter().filter(|_| target.uses_gpus()).flat_map(|mpi| &mpi.env);
        gpu_mpi.for_each(|(name, value)| software.setup.set(name, Word::parse(value)));
        for (name, value) in target.gpu_variables() {
            if !software.setup.sets(name) {
                software.setup.set(name, Word::literal(value));
            }
        }
        if job.is_some() {
            let placeholders = software.placeholders.clone();
            let placeholders = job_placeholders(&planned[0], placeholders, self.folder)?;
            for (name, value) in &first.env.0 {
                software.setup.set(name, placeholders.filling(&first.document).scalar(value)?);
            }
        }
        Ok(software.setup)
    }
}
