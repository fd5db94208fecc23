//! What the doctor does before its job: choose a shape, load the modules, and build the probes.

use std::num::NonZeroU32;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use indexmap::{IndexMap, IndexSet};
use toml::{Table, Value, toml};

use super::inside::SCRIPTS;
use super::report::FILE;
use super::{DoctorReport, Probe, ProbeResult, ProbeState, judge, pytorch};
use crate::build::{BuildMode, BuildTarget, Software, Store};
use crate::diagnostic::{Context, Error, OkOrLog, Result};
use crate::host::{self, Digest, Document, Word, files, shell, shipped};
use crate::job::MpiInUse;
use crate::learn;
use crate::node::Backend;
use crate::recipe::{Job, Package, Sweep};
use crate::run::{PlannedPoint, ProjectBuilder, RunOptions, Workspace};
use crate::shape::{Framework, Request, Shape, TimeLimit};
use crate::site::MpiKind;

const JOB: &str = "doctor";
/// The sizes to try, as nodes and ranks on each. The first that fits is taken.
const SIZES: [(u32, u32); 4] = [(2, 2), (2, 1), (1, 2), (1, 1)];
/// The job's time limit, in time limits of a probe: what all the probes may take, and one for the launchers to stop.
const TURNS: u64 = 12;

/// How far the doctor goes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Depth {
    DryRun,
    Build,
    Job,
}

/// Builds the probes, and prepares the job that tries them.
pub struct Doctor<'a> {
    /// The project's workspace, with the probes in place of its build and its jobs.
    pub workspace: Workspace<'a>,
    pub report: DoctorReport,
    target: Rc<BuildTarget>,
    shape: Shape,
    /// The keys of the job and of the probes' packages that come from the project.
    modules: Vec<String>,
    variables: Table,
    has_kokkos: bool,
    needs_mpi: bool,
    /// The environment of Python that the project names.
    python: Option<String>,
    sources: PathBuf,
    /// What the job needs, as far as that has been found to work.
    needs: IndexSet<String>,
}

impl<'a> Doctor<'a> {
    /// The toolchain, the partition and the like are those of the project's `[defaults]`.
    pub fn new(mut workspace: Workspace<'a>, flags: &Shape, time_limit: TimeLimit) -> Result<Self> {
        workspace.own_flags = Some(flags.clone());
        let (shape, PlannedPoint { job, target, .. }) =
            choose_shape(&workspace, flags, time_limit)?;
        let build: Package = target.view.build()?.unwrap_or_default().decode()?;
        let is_needed = |name: &str| {
            let mut texts = target.view.document.strings().into_iter();
            texts.any(|(key, text)| key == "needs" && text.eq_ignore_ascii_case(name))
        };
        let kokkos = Probe::Kokkos.as_str();
        let (site, request) = (&workspace.site, &target.request);
        let facts = [
            ("sortie", env!("CARGO_PKG_VERSION").to_owned()),
            ("date", jiff::Timestamp::now().strftime("%F %R UTC").to_string()),
            ("site", format!("{}, from {}", site.name, host::hostname())),
            ("toolchain", format!("{} ({})", target.toolchain.name, target.toolchain.backend)),
            ("request", shell::join(&request.options)),
        ];
        let report = DoctorReport {
            facts: facts.into_iter().map(|(key, value)| (key.to_owned(), value)).collect(),
            probes: Vec::new(),
            backend: target.toolchain.backend,
            request: request.clone(),
            store: Store::new(workspace.config.store_dir(&site.name))?.root,
            time_limit,
            corrections: String::new(),
            python: None,
        };
        let mut doctor = Self {
            report,
            // The project's own framework would change what each probe's ranks see.
            shape: Shape { framework: Some(Framework::None), ..shape },
            python: job.python.clone().filter(|it| !["", "none"].contains(&it.as_str())),
            modules: build.modules.iter().chain(job.modules.iter()).cloned().collect(),
            variables: plain_variables(&job),
            has_kokkos: is_needed(kokkos) || builds_on(&workspace, &target, kokkos),
            needs_mpi: is_needed(Probe::Mpi.as_str()),
            sources: workspace.config.state_dir().join(sources_name()),
            needs: IndexSet::new(),
            target,
            workspace,
        };
        doctor.install_recipe(Table::new())?;
        let mut planned = doctor.workspace.plan(&doctor.run_options())?;
        doctor.workspace.announce_allocation(&planned);
        doctor.target = planned.remove(0).target;
        Ok(doctor)
    }

    /// Gives each probe its line. Those that are ready await the job.
    pub fn prepare(&mut self, depth: Depth, skipped: &[Probe]) -> Result<()> {
        let site = &self.workspace.site;
        let builds = match depth {
            Depth::DryRun => false,
            Depth::Build => site.is_here() && !site.builds_need_job(),
            Depth::Job => true,
        };
        if builds {
            unpack_sources(&self.sources)?;
        }
        let (mut report, mut needs) = (self.report.clone(), IndexSet::new());
        let builds_here = builds && !site.builds_need_job();
        let mode = if builds_here { BuildMode::Build } else { BuildMode::Inspect };
        let mut inspector = self.workspace.builder(mode)?;
        let software = self.provide(&mut inspector, &[]);
        drop(inspector);
        let mut builder = builds.then(|| self.workspace.builder(BuildMode::Build)).transpose()?;
        let mut outcomes = IndexMap::new();
        let in_job = software.as_ref().ok().and_then(Software::environment);
        let is_sought = self.python.is_none() && !skipped.contains(&Probe::Pytorch);
        let in_job = in_job.filter(|_| is_sought);
        // An environment that is active in the shell may be hidden by the modules.
        report.python =
            in_job.as_ref().and_then(|it| pytorch::find_python(&[self.workspace.environment, it]));
        let lacks_pytorch = in_job.is_some() && report.python.is_none();
        for &probe in Probe::ALL {
            let not_tried = |why: &str| ProbeResult::new(probe, ProbeState::NotTried, why);
            let obstacle = software.as_ref().ok().and_then(|own| self.obstacle(probe, own));
            let line = match (&software, probe, obstacle, report.missing_prerequisite(probe)) {
                (Err(error), Probe::Modules, ..) => ProbeResult::of_error(probe, error),
                (Err(_), ..) => not_tried("it needs modules, which failed"),
                (Ok(Software { loaded: Some(loaded), .. }), Probe::Modules, ..) => {
                    judge::modules(&loaded.all)
                }
                _ if skipped.contains(&probe) => not_tried("`--skip` leaves it out"),
                (_, Probe::Pytorch, ..) if lacks_pytorch => {
                    not_tried("the python3 on the path has no PyTorch")
                }
                (_, _, Some(why), _) => not_tried(why),
                (.., Some(line)) => line,
                _ => self.ready(probe, builder.as_mut(), &mut outcomes, &mut needs),
            };
            report.set(line);
        }
        drop(builder);
        let loaded = outcomes.values().chain([&software]).flatten().flat_map(|it| &it.loaded);
        let replaced = loaded.flat_map(|loaded| loaded.replaced.clone()).collect();
        report.corrections = self.corrections(&replaced);
        match depth {
            Depth::Job => {}
            _ if !site.is_here() => {
                report.mark_untried(&format!("this machine is not on {}", site.name))
            }
            _ => report.mark_untried("no job was submitted"),
        }
        (self.report, self.needs) = (report, needs);
        Ok(())
    }

    /// What differs from the profile, as the text of a file that the user can keep.
    fn corrections(&self, replaced: &IndexMap<String, String>) -> String {
        let Workspace { site, config, environment, .. } = &self.workspace;
        let toolchain = &self.target.toolchain;
        // The recipe's own modules do not belong in the profile.
        let of_site =
            site.toolchain(Some(&toolchain.name), &self.target.request, &Document::default());
        let lines =
            learn::corrections(site, of_site.as_ref().unwrap_or(toolchain), replaced, environment);
        let Some(lines) = lines.ok_or_log().filter(|lines| !lines.is_empty()) else {
            return String::new();
        };
        let file = config.sites_dir().join(format!("{}.toml", site.name));
        let heading = format!(
            "The cluster differs from the profile of {}.\n\
             To correct the profile, set these keys in {}, or send them to its maintainers.",
            site.name,
            file.display()
        );
        heading.lines().map(|line| shell::comment(line) + "\n").chain([lines]).collect()
    }

    /// Why `probe` does not apply here.
    fn obstacle(&self, probe: Probe, software: &Software) -> Option<&'static str> {
        let (toolchain, request) = (&self.target.toolchain, &self.target.request);
        let lacks_mpi = || match (&toolchain.mpi, software.environment()) {
            (Some(mpi), _) => mpi.kind == MpiKind::None,
            (None, Some(environment)) if !self.needs_mpi => {
                matches!(MpiInUse::find(toolchain, None, &environment), Ok(None))
            }
            (None, _) => false,
        };
        match probe {
            Probe::Gpu if toolchain.backend == Backend::Cpu => {
                Some("the toolchain is for CPUs; `--gpu` or `--toolchain` chooses another")
            }
            Probe::Kokkos if !self.has_kokkos => Some("the project does not use Kokkos"),
            Probe::Mpi | Probe::Mpi4py if lacks_mpi() => Some("the toolchain has no MPI"),
            Probe::Nccl | Probe::Pytorch if toolchain.backend == Backend::Sycl => {
                Some("it is not tried from SYCL")
            }
            Probe::Nccl | Probe::Pytorch
                if (1..request.ranks_per_node).contains(&request.gpus_per_node) =>
            {
                Some("it needs a GPU for each rank")
            }
            _ => None,
        }
    }

    /// Builds the program of `probe`, and loads what the toolchain provides for it.
    fn ready(
        &self,
        probe: Probe,
        builder: Option<&mut ProjectBuilder>,
        outcomes: &mut IndexMap<Vec<String>, Result<Software>>,
        needs: &mut IndexSet<String>,
    ) -> ProbeResult {
        let awaiting = |detail| ProbeResult {
            awaits_job: true,
            ..ProbeResult::new(probe, ProbeState::NotTried, detail)
        };
        let provided = match probe {
            Probe::Nccl => self.target.toolchain.provides.get_key_value("nccl"),
            Probe::Mpi4py => self.target.toolchain.provides.get_key_value("python"),
            _ => None,
        };
        let own: Vec<String> =
            probe.package().into_iter().chain(provided.map(|(name, _)| name.clone())).collect();
        let Some(builder) = builder.filter(|_| !own.is_empty()) else {
            return match probe {
                Probe::Compilers => {
                    ProbeResult::new(probe, ProbeState::NotTried, "nothing was built")
                }
                _ => awaiting(String::new()),
            };
        };
        let is_known = outcomes.contains_key(&own);
        let software =
            match outcomes.entry(own.clone()).or_insert_with(|| self.provide(builder, &own)) {
                Ok(software) => software,
                Err(_) if is_known => {
                    return ProbeResult::new(probe, ProbeState::NotTried, "it could not be built");
                }
                Err(error) => return ProbeResult::of_error(probe, error),
            };
        needs.extend(own);
        let package = probe.package();
        let built = software.packages.iter().find(|own| Some(&own.node.name) == package.as_ref());
        let read = |prefix: &Path| files::read_text(&prefix.join("compilers"), 1 << 20).ok();
        let versions = built.and_then(|own| read(&own.prefix)).unwrap_or_default();
        let versions = versions.lines().collect::<Vec<_>>().join("; ");
        match probe {
            Probe::Compilers => ProbeResult::new(probe, ProbeState::Passed, versions),
            Probe::Gpu if !versions.is_empty() => awaiting(format!("built by {versions}")),
            _ => awaiting(built.map_or("", |_| "built").into()),
        }
    }

    fn provide(&self, builder: &mut ProjectBuilder, needs: &[String]) -> Result<Software> {
        builder.provide(&self.target, needs, &self.modules, &Document::default())
    }

    pub fn needs_job(&self) -> bool {
        !self.report.awaited().is_empty()
    }

    pub fn note_refusal(&mut self, refusal: &Error) {
        self.report.set(ProbeResult::of_error(Probe::Job, refusal));
        self.report.mark_untried("there was no job");
    }

    /// The options for the job's run. `staging` holds one of its inputs, until the run has been made.
    pub fn prepare_job(&mut self, staging: &Path) -> Result<RunOptions> {
        let scripts = SCRIPTS.map(|name| self.sources.join(name));
        let inputs = scripts.into_iter().chain([staging.join(FILE)]);
        let sortie = Store::new(self.report.store.clone())?.frozen_sortie(false)?;
        let sortie = Value::from(Word::escape(&sortie.to_string_lossy()));
        let is_local = !self.workspace.site.has_slurm();
        let mpi = self.report.line(Probe::Mpi).filter(|line| line.awaits_job);
        if is_local && mpi.is_none() {
            // Only an MPI brings a launcher here.
            let shape = &mut self.shape;
            (shape.ranks, shape.nodes, shape.ranks_per_node) = (NonZeroU32::new(1), None, None);
            self.report.request =
                self.workspace.plan(&self.run_options())?[0].target.request.clone();
        }
        // The job then gets what the site gives PyTorch. Here, it must keep the launcher of its MPI.
        let tries_pytorch = self.report.awaited().contains(&Probe::Pytorch);
        if tries_pytorch && !is_local {
            self.shape.framework = Some(Framework::Torch);
        }
        files::write_json(&staging.join(FILE), &self.report)?;
        let mut job = toml! {
            command = [(sortie), "doctor", "--inside", "--", "{launcher}"]
            launch = false
            inputs = (inputs.map(|path| path.to_string_lossy().into_owned()).collect::<Vec<_>>())
            needs = (Vec::from_iter(self.needs.iter().cloned()))
            modules = (self.modules.clone())
            env = (self.variables.clone())
        };
        let python = self.python.clone().filter(|_| tries_pytorch);
        job.extend(python.map(|python| ("python".to_owned(), python.into())));
        self.install_recipe(job)?;
        Ok(self.run_options())
    }

    fn run_options(&self) -> RunOptions {
        RunOptions::of(vec![JOB.into()], self.shape.clone())
    }

    fn install_recipe(&mut self, job: Table) -> Result<()> {
        let written = shipped::file("probes", "packages");
        let mut packages: IndexMap<String, Table> =
            written.ok_or(Error::new("the probes are missing"))?.document()?.decode()?;
        for package in packages.values_mut() {
            package.insert("path".into(), self.sources.to_string_lossy().as_ref().into());
            package.insert("modules".into(), self.modules.clone().into());
            if package.contains_key("targets") {
                let options = toml! { BACKEND = (self.report.backend.as_str()) };
                package.insert("options".into(), options.into());
            }
        }
        let packages: Table = packages.into_iter().map(|(name, own)| (name, own.into())).collect();
        let jobs = Table::from_iter([(JOB.to_owned(), job.into())]);
        let recipe = toml! {
            package = (packages)
            job = (jobs)
        };
        let recipe = Document::parse("the doctor's recipe", &recipe.to_string())?;
        self.workspace.recipe.builtin_job = Some(recipe);
        Ok(())
    }
}

/// The shape, with all that the project's defaults and the site add to it, and what it resolves to.
fn choose_shape(
    workspace: &Workspace,
    flags: &Shape,
    time_limit: TimeLimit,
) -> Result<(Shape, PlannedPoint)> {
    let is_local = !workspace.site.has_slurm();
    let attempt = |(nodes, each): (u32, u32)| {
        let size = Shape {
            nodes: NonZeroU32::new(nodes),
            ranks: NonZeroU32::new(nodes * each),
            ranks_per_node: NonZeroU32::new(each),
            time: Some(TimeLimit::from_seconds((time_limit.seconds() * TURNS).max(300))),
            ..Shape::default()
        };
        let planned = workspace.plan_job(None, &Sweep::of(size.under(flags)))?.remove(0);
        let mut shape = planned.job.shape.clone();
        let build = planned.target.view.build()?.unwrap_or_default();
        shape.toolchain = shape.toolchain.or(build.value("toolchain")?);
        Ok((shape, planned))
    };
    let sizes = SIZES.into_iter().filter(|(nodes, _)| !is_local || *nodes == 1);
    let mut attempts: Vec<Result<(Shape, PlannedPoint)>> = sizes.map(attempt).collect();
    // A smaller size in the user's allocation is better than a larger one that needs a job.
    let is_inside = |it: &Result<(Shape, PlannedPoint)>| {
        it.as_ref().is_ok_and(|(_, point)| point.allocation.share().is_some())
    };
    if attempts.iter().any(is_inside) {
        attempts.retain(is_inside);
    }
    let request = |index: usize| Some(&attempts[index].as_ref().ok()?.1.target.request);
    // A job that is too large for the GPU nodes may be sent to CPUs, which are not what is to be tried.
    let has_gpus = (0..attempts.len()).filter_map(request).any(|it| it.gpus_per_node > 0);
    let suits = |it: &Request| !has_gpus || it.gpus_per_node >= it.ranks_per_node;
    let suited = |nodes: u32| {
        (0..attempts.len()).find(|at| request(*at).is_some_and(|it| suits(it) && it.nodes <= nodes))
    };
    // Only Slurm knows whether the partition has two nodes of the kind.
    let is_refused = |index: &usize| {
        let Some(request) = request(*index) else { return true };
        workspace.require_cluster(request).is_ok()
            && !request.options.is_empty()
            && workspace.try_allocation(request, false).is_err_and(|error| error.quoted().is_some())
    };
    let best = match (suited(u32::MAX), suited(1)) {
        (Some(large), Some(small)) if large != small && is_refused(&large) => Some(small),
        (best, _) => best,
    };
    attempts.swap_remove(best.or(attempts.iter().position(Result::is_ok)).unwrap_or(0))
}

/// Whether the project gets `package` through another one.
fn builds_on(workspace: &Workspace, target: &BuildTarget, package: &str) -> bool {
    let Some(mut builder) = workspace.builder(BuildMode::Inspect).ok_or_log() else { return false };
    target.view.document.has("build")
        && (builder.provide(target, &[], &[], &Document::default()).ok_or_log())
            .is_some_and(|software| software.packages.iter().any(|own| own.node.name == package))
}

/// The job's variables that mean the same without the project's build.
fn plain_variables(job: &Job) -> Table {
    let all = job.env.0.iter().map(|(name, value)| (name.clone(), value.to_string()));
    let plain = all.filter(|(_, value)| !value.replace("${", "").contains('{'));
    plain.map(|(name, value)| (name, value.into())).collect()
}

/// The name of the folder of the probes' sources. Another release's probes get another name.
fn sources_name() -> String {
    let mut digest = Digest::default();
    for file in shipped::files("probes") {
        digest.add(file.text);
    }
    format!("probes-{}", digest.short())
}

fn unpack_sources(folder: &Path) -> Result<()> {
    fs_err::create_dir_all(folder)?;
    for file in shipped::files("probes") {
        let path = folder.join(Path::new(file.path).file_name().unwrap_or_default());
        if !path.exists() {
            files::write_atomic(&path, file.text).context(|| "cannot unpack the probes".into())?;
        }
    }
    Ok(())
}
