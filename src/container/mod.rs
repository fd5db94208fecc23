//! Puts a job's command into an Apptainer or Singularity container.

mod checks;
mod definition;
mod examine;
mod host_mpi;
mod host_program;
mod image;
mod inside;
mod rocm;
mod start;
mod survey;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::LazyLock;

pub use image::{Image, ImageSearch};
pub use inside::Answers;
pub use start::is_for_runtime;
pub use survey::{PythonInImage, answer};

use crate::build::Builder;
use crate::diagnostic::{Error, Finding, Result, Warnings, console};
use crate::host::{Environment, Word};
use crate::job::{ContainerStart, ProgramLinkage};
use crate::node::{GpuModel, Vendor};
use crate::profiler::InContainer;
use crate::recipe::Job;
use crate::record::ImageUsed;
use crate::shape::{JobHost, Request};
use crate::site::Toolchain;
use rocm::{RocmSettings, WITH_ROCM};
use start::{RuntimeCall, WITH_NVIDIA};

/// The contents of `data/containers.toml`, which explains each key.
#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields)]
struct ContainerData {
    archives: Vec<String>,
    carried: Vec<String>,
    #[serde(rename = "lent")]
    from_host: Vec<String>,
    replaced: Vec<Vec<String>>,
    other_mpis: Vec<String>,
    host_folders: Vec<String>,
    never_bound: Vec<String>,
    image_first: Vec<String>,
    other_loaders: Vec<String>,
    companions: BTreeMap<String, Vec<String>>,
    modules: BTreeMap<String, Vec<String>>,
    rocm: rocm::RocmData,
    toolkits: BTreeMap<String, checks::Toolkit>,
}

static DATA: LazyLock<ContainerData> = LazyLock::new(|| {
    toml::from_str(include_str!("../../data/containers.toml")).expect("the tests read this file")
});

/// What a run asks of its container. The points of a sweep mostly ask the same.
#[derive(PartialEq)]
pub struct ContainerRequest {
    pub image: Word,
    pub program: Word,
    pub uses_host_mpi: bool,
    /// The job's `env`.
    pub variables: Vec<(String, Word)>,
    /// The folders of the project and its packages.
    pub folders: Vec<PathBuf>,
    /// The folders that need not exist until the job starts.
    pub later_folders: Vec<PathBuf>,
    /// The programs of the profilers that would do, the best first.
    pub profilers: Vec<String>,
    /// The job's Python program, unless the job may choose its environment as it runs.
    pub python: Option<PythonInImage>,
}

/// A container that has been examined, and is ready to be put in a job.
#[derive(Default)]
pub struct Container {
    words: Vec<Word>,
    stamp: Option<(PathBuf, String)>,
    /// Whether the image's runtime ignores the variables with its own prefix.
    takes_only_plain_variables: bool,
    pub linkage: Rc<ProgramLinkage>,
    pub image: ImageUsed,
    pub findings: Vec<Finding>,
    /// The site's MPI plugin of srun, if the image keeps its own MPI.
    pub plugin: Option<String>,
    pub profiler: InContainer,
}

impl Container {
    /// How a rank enters it. The rank's variables and those of `names` take the place of the image's.
    pub fn start<'a>(&self, names: impl Iterator<Item = &'a str>) -> ContainerStart {
        let carrier =
            if self.takes_only_plain_variables { Vec::new() } else { start::carrier(names) };
        ContainerStart { carrier, words: self.words.clone(), stamp: self.stamp.clone() }
    }
}

/// Makes the image of one job if need be, and examines it.
pub struct Examiner<'a, 'b> {
    pub search: ImageSearch<'a>,
    pub job: &'a Job,
    pub host: JobHost,
    pub request: &'a Request,
    pub toolchain: &'a Toolchain,
    /// The job's variables, where its modules could be loaded.
    pub environment: Option<&'a Environment>,
    pub builder: &'a mut Builder<'b>,
    pub answers: &'a Answers,
    pub warnings: &'a mut Warnings,
}

impl Examiner<'_, '_> {
    pub fn container(&mut self, asked: &ContainerRequest) -> Result<Container> {
        let site = self.search.site;
        let settings = site.container.clone().unwrap_or_default();
        let mut environment = self.environment.filter(|_| site.is_here()).cloned();
        for (name, value) in &asked.variables {
            environment.iter_mut().for_each(|all| all.set(name, value.expand(all)));
        }
        let can_start = !(settings.compute_nodes_only && self.host.is_batch());
        let runtime = self.search.runtime(environment.as_ref().filter(|_| can_start))?;
        let image = self.image(&asked.image, &runtime, environment.as_ref())?;
        let is_dry_run = self.builder.is_dry_run();
        let sha256 = if is_dry_run { None } else { image.digest(&self.builder.store().root)? };
        let mut container = Container {
            image: ImageUsed { path: image.path.clone(), sha256, host_mpi: None },
            stamp: image.stamp(),
            ..Container::default()
        };
        let vendor = self.gpus().map(|gpu| gpu.vendor).next();
        let of_amd = environment.as_ref().filter(|_| vendor == Some(Vendor::Amd));
        let rocm = of_amd.map(|it| RocmSettings::of(&runtime, it)).unwrap_or_default();
        let mut call = RuntimeCall {
            runtime,
            gpu_option: if vendor == Some(Vendor::Nvidia) {
                Some(WITH_NVIDIA)
            } else {
                rocm.option()
            },
            binds: Default::default(),
            variables: Default::default(),
            image: image.path,
        };
        let of_site = self.folders_of_site(&settings.binds);
        of_site.iter().chain(&asked.folders).for_each(|folder| call.share(folder));
        match &environment {
            None => console::note(format!(
                "only on {} can the image be checked and the host's MPI bound in",
                site.name
            )),
            Some(_) if !can_start => self.warnings.warn_once(
                &Error::new("login nodes cannot start the image, so it is not checked and keeps its own MPI")
                    .hint("inside `sortie alloc`, `sortie run` does both"),
            ),
            Some(environment) if call.image.exists() => self.examine(asked, &mut call, &rocm, environment, &mut container)?,
            Some(_) => {}
        }
        asked.later_folders.iter().for_each(|folder| call.share(folder));
        // Login nodes lack the devices, so the image is examined without them.
        if call.gpu_option != Some(WITH_ROCM) {
            call.binds.extend(rocm.devices().iter().map(|device| (device.clone(), device.clone())));
        }
        container.plugin = settings.pmi.filter(|_| container.image.host_mpi.is_none());
        container.profiler.enter = call.words();
        container.words = container.profiler.enter.iter().map(Word::literal).collect();
        Ok(container)
    }

    /// Makes the image if need be. Only in a dry run may it stay absent.
    fn image(
        &mut self,
        written: &Word,
        runtime: &str,
        environment: Option<&Environment>,
    ) -> Result<Image> {
        let is_dry_run = self.builder.is_dry_run();
        let image = self.search.image(written, self.builder)?;
        match (&image.origin, environment) {
            _ if image.path.exists() => {}
            (Some(origin), Some(environment)) if !is_dry_run => {
                image.make(origin, runtime, environment)?
            }
            _ if is_dry_run && !self.search.site.is_here() => {}
            (Some(_), _) if is_dry_run => self.warnings.warn_once(&image.missing()),
            _ => return Err(image.missing()),
        }
        Ok(image)
    }

    /// The site's file systems, from its `container.binds`.
    fn folders_of_site(&mut self, binds: &[String]) -> Vec<PathBuf> {
        let mut folders = Vec::new();
        for written in binds {
            // In `/scratch/<project>` the project is not known, so the folder above is bound.
            let above = written.split("/<").next().unwrap_or(written);
            let folder = PathBuf::from(Word::parse(above).expand(self.search.environment));
            if folder.exists() || !self.search.site.is_here() {
                folders.push(folder);
            } else {
                let message = format!("{} does not exist, so it is not bound", folder.display());
                self.warnings
                    .warn_once(&Error::new(message).hint("correct the site's `container.binds`"));
            }
        }
        folders
    }

    fn gpus(&self) -> impl Iterator<Item = &'static GpuModel> {
        let models = self.request.gpu_models.iter().filter(|_| self.request.gpus_per_node > 0);
        models.filter_map(|name| GpuModel::find(name))
    }
}
