//! Puts a job's command into an Apptainer or Singularity container.

mod checks;
mod definition;
mod examine;
mod graft;
mod image;
mod inside;
mod lent;
mod profiler;
mod start;
mod survey;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::LazyLock;

pub use survey::answer;

use super::compose::Composer;
use super::inputs::{Input, Kind};
use super::program::Linkage;
use super::subject::{Stack, Subject};
use super::{PlannedPoint, Workspace};
use crate::build::BuildTarget;
use crate::diagnostic::{Error, Finding, Result, console};
use crate::host::{Environment, Word};
use crate::job::Setup;
use crate::node::GpuModel;
use crate::record::ImageUsed;
use crate::shape::Request;
use crate::slurm::SRUN;
use image::Image;
use profiler::ProfilerInside;
use start::Start;

/// `data/containers.toml`, which explains each key.
#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields)]
struct Knowledge {
    archives: Vec<String>,
    carried: Vec<String>,
    lent: Vec<String>,
    replaced: Vec<Vec<String>>,
    other_mpis: Vec<String>,
    host_folders: Vec<String>,
    never_bound: Vec<String>,
    image_first: Vec<String>,
    other_loaders: Vec<String>,
    companions: BTreeMap<String, Vec<String>>,
    modules: BTreeMap<String, Vec<String>>,
    toolkits: BTreeMap<String, checks::Toolkit>,
}

static KNOWLEDGE: LazyLock<Knowledge> = LazyLock::new(|| {
    toml::from_str(include_str!("../../../data/containers.toml")).expect("the tests read this file")
});

/// The containers that have been planned, which the points of a sweep mostly share.
#[derive(Default)]
pub struct Containers {
    planned: Vec<(Wish, Rc<Contained>)>,
    answers: inside::Answers,
}

/// All that a point's container depends on.
#[derive(PartialEq)]
struct Wish {
    job: String,
    stack: *const Stack,
    target: *const BuildTarget,
    image: Word,
    program: Word,
    host_mpi: Option<bool>,
    variables: Vec<(String, Word)>,
    /// The inputs that the run's folder will have links to.
    linked: Vec<PathBuf>,
}

/// The container of one point.
#[derive(Default)]
pub struct Contained {
    /// To stand between the binding and the command.
    words: Vec<String>,
    pub linkage: Rc<Linkage>,
    pub image: ImageUsed,
    /// The image's file, and its size and time when it was examined.
    pub stamp: Option<(PathBuf, String)>,
    pub findings: Vec<Finding>,
    /// The site's `srun --mpi` for an image that keeps its own MPI.
    pmi: Option<String>,
    profiler: ProfilerInside,
    /// Only plain variables get into this image.
    would_lose_carried: bool,
}

impl Contained {
    pub fn words(&self) -> Vec<Word> {
        self.words.iter().map(Word::literal).collect()
    }

    /// As `words`, and the rank's variables and the job's take the place of the image's.
    pub fn carrying(&self, subject: &Subject, setup: &Setup) -> Vec<Word> {
        if self.would_lose_carried {
            return self.words();
        }
        let Subject { planned, stack, .. } = subject;
        let of_mpi = stack.software.toolchain.mpi.iter().flat_map(|mpi| mpi.env.keys());
        let names = planned.job.env.0.keys().chain(of_mpi).filter(|name| setup.sets(name));
        [start::carrier(names.map(String::as_str)), self.words()].concat()
    }

    pub fn adapt(&self, launcher: &mut Vec<Word>) {
        let is_srun = launcher.first().is_some_and(|word| word.to_string().ends_with(SRUN));
        let keeps_its_mpi = self.image.host_mpi.is_none();
        if let Some(pmi) = self.pmi.as_ref().filter(|_| is_srun && keeps_its_mpi) {
            launcher.retain(|word| !word.to_string().starts_with("--mpi="));
            launcher.push(Word::literal(format!("--mpi={pmi}")));
        }
    }
}

impl Composer<'_> {
    /// As `find_program`, for a job that may have a container. There, only a relative path means
    /// a file of the host.
    pub fn find_host_program(
        &mut self,
        subject: &Subject,
        command: &mut [Word],
        inputs: &mut Vec<Input>,
    ) -> Result<Rc<Linkage>> {
        let name = command[0].to_string();
        if subject.planned.job.image().is_some() && (name.starts_with('/') || !name.contains('/')) {
            return Ok(Rc::default());
        }
        self.find_program(subject, command, inputs)
    }

    /// `None` for a native job.
    pub fn contain(
        &mut self,
        subject: &Subject,
        program: &Word,
        inputs: &[Input],
    ) -> Result<Option<Rc<Contained>>> {
        let PlannedPoint { job, target, .. } = subject.planned;
        let Some(written) = job.image() else { return Ok(None) };
        let place = || job.document.locate(&["container"]);
        let filled =
            |(name, value): (&String, _)| Ok((name.clone(), subject.filling().scalar(value)?));
        let of_paths = self.workspace.with_live_source(subject.planned, &subject.placeholders);
        let wish = Wish {
            job: job.name.clone(),
            stack: subject.stack,
            target: Rc::as_ptr(target),
            image: of_paths.filling(&job.document).word(written).map_err(|it| it.at(place()))?,
            program: program.clone(),
            host_mpi: job.host_mpi,
            variables: job.env.0.iter().map(filled).collect::<Result<_>>()?,
            linked: inputs
                .iter()
                .filter(|it| matches!(it.kind, Kind::Data))
                .map(|it| it.from.clone())
                .collect(),
        };
        if let Some((_, known)) = self.containers.planned.iter().rfind(|(own, _)| *own == wish) {
            return Ok(Some(Rc::clone(known)));
        }
        let mut contained = self.plan_container(subject, &wish).map_err(|it| it.at(place()))?;
        contained.findings = contained.findings.into_iter().map(|it| it.at(place())).collect();
        let contained = Rc::new(contained);
        self.containers.planned.push((wish, Rc::clone(&contained)));
        Ok(Some(contained))
    }

    fn plan_container(&mut self, subject: &Subject, wish: &Wish) -> Result<Contained> {
        let (workspace, dry_run) = (self.workspace, self.builder.is_dry_run());
        let site = &workspace.site;
        let settings = site.container.clone().unwrap_or_default();
        let mut environment = subject.stack.environment.clone().filter(|_| site.is_here());
        for (name, value) in &wish.variables {
            environment.iter_mut().for_each(|all| all.set(name, value.expand(all)));
        }
        let can_start = !(settings.compute_nodes_only && self.host().is_batch());
        let runtime = workspace.runtime(environment.as_ref().filter(|_| can_start))?;
        let image = self.image(&wish.image, &runtime, environment.as_ref())?;
        let sha256 = if dry_run { None } else { image.digest(&self.builder.store().root)? };
        let mut contained = Contained {
            image: ImageUsed { path: image.path.clone(), sha256, host_mpi: None },
            stamp: image.stamp(),
            pmi: settings.pmi,
            ..Contained::default()
        };
        let mut start = Start {
            runtime,
            gpu: gpus_of(&subject.planned.target.request).map(|gpu| gpu.vendor).next(),
            binds: Default::default(),
            variables: Default::default(),
            image: image.path,
        };
        self.folders_to_share(subject, &settings.binds).iter().for_each(|it| start.share(it));
        match &environment {
            None => console::note(format!(
                "only on {} can the image be checked and the host's MPI bound in",
                site.name
            )),
            Some(_) if !can_start => self.warn_once(
                &Error::new("login nodes cannot start the image, so it is not checked and keeps its own MPI")
                    .hint("inside `sortie alloc`, `sortie run` does both"),
            ),
            Some(environment) if start.image.exists() => {
                let program = wish.program.expand(environment);
                self.examine(subject, &program, &mut start, environment, &mut contained)?
            }
            Some(_) => {}
        }
        // These need not exist until the job starts.
        start.share(subject.dir.parent().filter(|_| !self.is_standalone).unwrap_or(&subject.dir));
        wish.linked.iter().for_each(|input| start.share(input));
        start.binds.extend(contained.profiler.lent.values().flat_map(|lent| lent.binds.clone()));
        contained.words = start.words();
        Ok(contained)
    }

    /// Makes the image if need be. Only in a dry run may it be absent.
    fn image(
        &mut self,
        written: &Word,
        runtime: &str,
        environment: Option<&Environment>,
    ) -> Result<Image> {
        let dry_run = self.builder.is_dry_run();
        let image = Image::named(written, self.workspace, &self.builder)?;
        match (&image.origin, environment) {
            _ if image.path.exists() => {}
            (Some(origin), Some(environment)) if !dry_run => {
                image.make(origin, runtime, environment)?
            }
            _ if dry_run && !self.workspace.site.is_here() => {}
            (Some(_), _) if dry_run => self.warn_once(&image.missing()),
            _ => return Err(image.missing()),
        }
        Ok(image)
    }

    /// The site's file systems, the project and its packages.
    fn folders_to_share(&mut self, subject: &Subject, of_site: &[String]) -> Vec<PathBuf> {
        let Workspace { site, recipe, environment, .. } = self.workspace;
        let mut folders = Vec::new();
        for written in of_site {
            // Which project's folder is not known, so all of them.
            let above = written.split("/<").next().unwrap_or(written);
            let folder = PathBuf::from(Word::parse(above).expand(environment));
            if folder.exists() || !site.is_here() {
                folders.push(folder);
            } else {
                let message = format!("{} does not exist, so it is not bound", folder.display());
                self.warn_once(&Error::new(message).hint("correct the site's `container.binds`"));
            }
        }
        folders.push(recipe.root.clone());
        let packages = subject.stack.software.packages.iter().map(|it| it.prefix.clone());
        let store: &Path = &self.builder.store().root;
        folders.extend(packages.filter(|it| it.starts_with(store) && it.exists()));
        folders.extend(
            self.builder
                .frozen()
                .map(|it| it.path())
                .filter(|it| self.uses_source && (it.exists() || self.builder.is_dry_run())),
        );
        folders
    }
}

fn gpus_of(request: &Request) -> impl Iterator<Item = &'static GpuModel> {
    let models = request.gpu_models.iter().filter(|_| request.gpus_per_node > 0);
    models.filter_map(|name| GpuModel::find(name))
}
