//! Puts a job's command into an Apptainer or Singularity container.

mod checks;
mod examine;
mod graft;
mod image;
mod inside;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::LazyLock;

use indexmap::IndexMap;

use super::compose::Composer;
use super::inputs::Input;
use super::program::Linkage;
use super::subject::Subject;
use super::{Planned, Workspace};
use crate::diagnostic::{Error, Finding, Result, talk};
use crate::host::{Environment, Word};
use crate::job::Host;
use crate::node::{GpuModel, Vendor};
use crate::record::ImageUsed;
use graft::Graft;
use image::Image;

/// `data/containers.toml`, which explains each key.
#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields)]
struct Knowledge {
    replaced: Vec<Vec<String>>,
    other_mpis: Vec<String>,
    host_folders: Vec<String>,
    image_first: Vec<String>,
    toolkits: Vec<String>,
    companions: BTreeMap<String, Vec<String>>,
}

static KNOWLEDGE: LazyLock<Knowledge> = LazyLock::new(|| {
    toml::from_str(include_str!("../../../data/containers.toml")).expect("the tests read this file")
});

/// The container of one point.
#[derive(Default)]
pub struct Contained {
    /// To stand between the binding and the command.
    words: Vec<String>,
    pub linkage: Rc<Linkage>,
    pub image: ImageUsed,
    pub findings: Vec<Finding>,
    /// The site's `srun --mpi` for an image that keeps its own MPI.
    pmi: Option<String>,
}

impl Contained {
    pub fn around(&self, command: &[Word]) -> Vec<Word> {
        self.words.iter().map(Word::literal).chain(command.iter().cloned()).collect()
    }

    pub fn adapt(&self, launcher: &mut Vec<Word>) {
        let is_srun = launcher.first().is_some_and(|word| word.to_string().ends_with("srun"));
        if let Some(pmi) = self.pmi.as_ref().filter(|_| is_srun) {
            launcher.retain(|word| !word.to_string().starts_with("--mpi="));
            launcher.push(Word::literal(format!("--mpi={pmi}")));
        }
    }
}

/// What starts a container, but for the host's MPI.
struct Start<'a> {
    runtime: String,
    gpu_flag: Option<&'static str>,
    /// For each place in the container, what the host puts there.
    binds: IndexMap<PathBuf, PathBuf>,
    image: &'a Path,
}

impl Start<'_> {
    fn words(&self, graft: Option<&Graft>) -> Result<Vec<String>> {
        let mut words = vec![self.runtime.clone(), "exec".into()];
        words.extend(self.gpu_flag.map(str::to_owned));
        for (place, source) in self.binds.iter().chain(graft.iter().flat_map(|it| &it.binds)) {
            let [place, source] = [place, source].map(|path| path.display().to_string());
            if let Some(path) = [&place, &source].iter().find(|it| it.contains([':', ',', '"'])) {
                return Err(Error::new(format!("{path} cannot be bound into a container"))
                    .hint("use a folder without `:`, `,` or `\"` in its path"));
            }
            let bind = if place == source { place } else { format!("{source}:{place}") };
            words.extend(["--bind".into(), bind]);
        }
        for (name, value) in graft.iter().flat_map(|graft| &graft.variables) {
            words.extend(["--env".into(), format!("{name}={value}")]);
        }
        words.push(self.image.display().to_string());
        Ok(words)
    }
}

impl Workspace<'_> {
    /// The site's runtime, or else the one that is installed.
    fn runtime(&self, environment: Option<&Environment>) -> Result<String> {
        let named = self.site.container.as_ref().and_then(|own| own.runtime.as_deref());
        let mut names = named.into_iter().chain(["apptainer", "singularity"]);
        let found = names.find(|name| environment.is_none_or(|it| it.which(name).is_some()));
        found.map(str::to_owned).ok_or_else(|| {
            Error::new("neither `apptainer` nor `singularity` is on the path")
                .hint("install one, or add its module to the job's `modules`")
        })
    }

    /// Pulls or builds the images of the recipe's jobs. Returns each one's origin and file, and
    /// whether it is new.
    pub fn fetch_images(&self, planned: &[Planned]) -> Result<Vec<(String, PathBuf, bool)>> {
        let mut fetched: Vec<(String, PathBuf, bool)> = Vec::new();
        let store = self.builder(true)?.store.root.clone();
        for Planned { job, .. } in planned {
            // One that is named by a placeholder is known only to a run.
            let Some(written) = job.image().filter(|it| !it.contains('{')) else { continue };
            let image = Image::named(&Word::parse(written), self, &store)?;
            let is_unseen = fetched.iter().all(|(_, path, _)| *path != image.path);
            let Some(origin) = image.origin.as_ref().filter(|_| is_unseen) else { continue };
            let is_new = !image.path.exists();
            if is_new {
                let modules =
                    crate::modules::Plan { names: job.modules.0.clone(), ..Default::default() };
                let environment = modules.load(self.environment, &job.document)?.environment;
                image.make(origin, &self.runtime(Some(&environment))?, &environment)?;
            }
            fetched.push((origin.clone(), image.path.clone(), is_new));
        }
        Ok(fetched)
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
    pub fn contain(&mut self, subject: &Subject, program: &Word) -> Result<Option<Rc<Contained>>> {
        let Planned { job, target, .. } = subject.planned;
        let Some(written) = job.image() else { return Ok(None) };
        let place = || job.document.locate(&["container"]);
        let written = subject.filling().word(written).map_err(|error| error.at(place()))?;
        let stack = std::ptr::from_ref(subject.stack);
        let key = (stack, &written, program, job.host_mpi, &job.env, Rc::as_ptr(target), &job.name);
        let key = format!("{key:?}");
        if !self.containers.contains_key(&key) {
            let mut contained =
                self.plan_container(subject, &written, program).map_err(|it| it.at(place()))?;
            contained.findings = contained.findings.into_iter().map(|it| it.at(place())).collect();
            self.containers.insert(key.clone(), Rc::new(contained));
        }
        Ok(self.containers.get(&key).cloned())
    }

    fn plan_container(
        &mut self,
        subject: &Subject,
        written: &Word,
        program: &Word,
    ) -> Result<Contained> {
        let (workspace, dry_run) = (self.workspace, self.builder.dry_run);
        let (site, store) = (&workspace.site, self.builder.store.root.clone());
        let settings = site.container.clone().unwrap_or_default();
        let can_start =
            site.is_here() && !(settings.compute_nodes_only && self.host() == Host::Batch);
        let mut environment = subject.stack.environment.clone().filter(|_| can_start);
        for (name, value) in &subject.planned.job.env.0 {
            let value = subject.filling().scalar(value)?;
            environment.iter_mut().for_each(|all| all.set(name, value.expand(all)));
        }
        let runtime = workspace.runtime(environment.as_ref())?;
        let image = Image::named(written, workspace, &store)?;
        match (&image.origin, &environment) {
            _ if image.path.exists() => {}
            (Some(origin), Some(environment)) if !dry_run => {
                image.make(origin, &runtime, environment)?
            }
            _ if dry_run && !site.is_here() => {}
            (Some(_), _) if dry_run => {
                self.warn_once(&image.missing());
                environment = None;
            }
            _ => return Err(image.missing()),
        }
        let binds = self.folders_to_bind(subject, &settings.binds);
        let mut start = Start { runtime, gpu_flag: None, binds, image: &image.path };
        let sha256 = if dry_run { None } else { image.digest(&store)? };
        let mut contained = Contained {
            image: ImageUsed { path: image.path.clone(), sha256, host_mpi: None },
            pmi: settings.pmi,
            ..Contained::default()
        };
        let graft = match &environment {
            Some(environment) => {
                self.examine(subject, program, &start, environment, &mut contained)?
            }
            None if !site.is_here() => {
                talk::note(format!(
                    "only on {} can the image be checked and the host's MPI bound in",
                    site.name
                ));
                None
            }
            None => self.leave_unread(),
        };
        start.gpu_flag = gpus_of(subject).find_map(|gpu| match gpu.vendor {
            Vendor::Nvidia => Some("--nv"),
            Vendor::Amd => Some("--rocm"),
            Vendor::Intel => None,
        });
        let runs = subject.dir.parent().filter(|_| !self.is_standalone).unwrap_or(&subject.dir);
        if start.binds.keys().all(|bound| !runs.starts_with(bound)) {
            start.binds.insert(runs.into(), runs.into());
        }
        contained.words = start.words(graft.as_ref())?;
        if let Some(graft) = graft {
            (contained.image.host_mpi, contained.pmi) = (Some(graft.library), None);
        }
        Ok(contained)
    }

    fn leave_unread(&mut self) -> Option<Graft> {
        self.warn_once(
            &Error::new(
                "the image cannot be read here, so it is not checked and keeps its own MPI",
            )
            .hint("use a sandbox folder, or `sortie alloc` if login nodes cannot start containers"),
        );
        None
    }

    /// The site's file systems, the project and the store, each also by its real path.
    fn folders_to_bind(
        &mut self,
        subject: &Subject,
        of_site: &[String],
    ) -> IndexMap<PathBuf, PathBuf> {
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
        let store = &self.builder.store.root;
        folders.extend(packages.filter(|it| it.starts_with(store) && it.exists()));
        let mut binds: IndexMap<PathBuf, PathBuf> = IndexMap::new();
        for folder in folders.into_iter().filter(|folder| folder.parent().is_some()) {
            let real = folder.canonicalize().unwrap_or(folder.clone());
            for place in [real.clone(), folder] {
                if binds.keys().all(|bound| !place.starts_with(bound)) {
                    binds.insert(place, real.clone());
                }
            }
        }
        binds
    }
}

fn gpus_of(subject: &Subject) -> impl Iterator<Item = &'static GpuModel> {
    let request = &subject.planned.target.request;
    let models = request.gpu_models.iter().filter(|_| request.gpus_per_node > 0);
    models.filter_map(|name| GpuModel::find(name))
}
