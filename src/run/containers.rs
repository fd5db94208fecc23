//! Asks `container` for the container of each point, and fetches the images of a recipe.

use std::path::PathBuf;
use std::rc::Rc;

use super::compose::Composer;
use super::inputs::Input;
use super::subject::Subject;
use super::{PlannedPoint, Workspace};
use crate::build::BuildMode;
use crate::container::{
    Answers, Container, ContainerRequest, Examiner, ImageSearch, PythonInImage, is_for_runtime,
};
use crate::diagnostic::Result;
use crate::host::Word;
use crate::modules::ModuleList;

/// The containers that have been examined in this call.
#[derive(Default)]
pub struct Containers {
    /// Each comes with the name of its job and the number of its `JobSoftware`.
    known: Vec<((String, usize, ContainerRequest), Rc<Container>)>,
    answers: Answers,
}

impl Composer<'_> {
    /// The container in which `program` runs. Returns `None` for a job without an image.
    pub(super) fn container(
        &mut self,
        subject: &Subject,
        program: &Word,
        inputs: &[Input],
    ) -> Result<Option<Rc<Container>>> {
        let PlannedPoint { job, target, profilers, .. } = subject.planned;
        let Some(written) = job.image() else { return Ok(None) };
        let place = || job.document.locate(&["container"]);
        let filled =
            |(name, value): (&String, _)| Ok((name.clone(), subject.filling().scalar(value)?));
        let of_paths = self.workspace.with_live_source(subject.planned, &subject.placeholders);
        let runs = subject.dir.parent().filter(|_| !self.is_standalone).unwrap_or(&subject.dir);
        let data = inputs.iter().filter(|it| it.is_data()).map(|it| it.from.clone());
        let asked = ContainerRequest {
            image: of_paths.filling(&job.document).word(written).map_err(|it| it.at(place()))?,
            program: program.clone(),
            uses_host_mpi: job.host_mpi != Some(false),
            variables: job.env.0.iter().map(filled).collect::<Result<_>>()?,
            folders: self.folders_of_project(subject),
            later_folders: [runs.to_owned()].into_iter().chain(data).collect(),
            profilers: profilers.programs(),
            python: subject.planned.python.as_ref().filter(|it| !it.is_in_script).map(|it| {
                PythonInImage { starter: it.starter.clone(), imports: it.imports.clone() }
            }),
        };
        let key = (job.name.clone(), subject.software_number, asked);
        if let Some((_, known)) = self.cache.containers.known.iter().rfind(|(own, _)| *own == key) {
            return Ok(Some(Rc::clone(known)));
        }
        let mut examiner = Examiner {
            search: self.workspace.image_search(),
            job,
            host: self.workspace.host(subject.planned),
            request: &target.request,
            toolchain: &subject.software.toolchain,
            environment: subject.environment,
            builder: &mut self.builder,
            answers: &self.cache.containers.answers,
            warnings: &mut self.warnings,
        };
        let mut container = examiner.container(&key.2).map_err(|it| it.at(place()))?;
        container.findings = container.findings.into_iter().map(|it| it.at(place())).collect();
        let container = Rc::new(container);
        self.cache.containers.known.push((key, Rc::clone(&container)));
        Ok(Some(container))
    }

    /// The project's folder, its packages and its frozen sources.
    fn folders_of_project(&self, subject: &Subject) -> Vec<PathBuf> {
        let packages = subject.software.packages.iter().map(|it| it.prefix.clone());
        let packages =
            packages.filter(|it| it.starts_with(&self.builder.store().root) && it.exists());
        let is_used = |it: &PathBuf| self.uses_source && (it.exists() || self.builder.is_dry_run());
        let sources = self.builder.frozen().map(|it| it.path()).filter(is_used);
        [self.workspace.recipe.root.clone()].into_iter().chain(packages).chain(sources).collect()
    }
}

impl Workspace<'_> {
    fn image_search(&self) -> ImageSearch<'_> {
        let Self { recipe, site, environment, folder, .. } = self;
        ImageSearch { recipe, site, environment, folder }
    }

    /// Pulls or builds the images of the recipe's jobs. Returns each one's origin and file, and
    /// whether it is new.
    pub fn fetch_images(&self, planned: &[PlannedPoint]) -> Result<Vec<(String, PathBuf, bool)>> {
        let mut fetched: Vec<(String, PathBuf, bool)> = Vec::new();
        let (builder, search) = (self.builder(BuildMode::DryRun)?, self.image_search());
        for PlannedPoint { job, .. } in planned {
            // An image that is named by a placeholder is known only to a run.
            let Some(written) = job.image().filter(|it| !it.contains('{')) else { continue };
            let image = search.image(&Word::parse(written), &builder)?;
            let is_unseen = fetched.iter().all(|(_, path, _)| *path != image.path);
            let Some(origin) = image.origin.as_ref().filter(|_| is_unseen) else { continue };
            let is_new = !image.path.exists();
            if is_new {
                let modules = ModuleList { names: job.modules.0.clone(), ..Default::default() };
                let mut environment = modules.load(self.environment, &job.document)?.environment;
                for (name, value) in job.env.0.iter().filter(|(name, _)| is_for_runtime(name)) {
                    environment.set(name, Word::parse(&value.to_string()).expand(&environment));
                }
                image.make(origin, &search.runtime(Some(&environment))?, &environment)?;
            }
            fetched.push((origin.clone(), image.path.clone(), is_new));
        }
        Ok(fetched)
    }
}
