//! Each point of each job, with the request and the toolchain that the site gives it.

use std::collections::HashMap;
use std::rc::Rc;

use super::allocation::AllocationUse;
use super::fit;
use super::python::framework::{Starting, framework_of, require_one_world};
use super::python::program::{PythonProgram, PythonPrograms};
use super::{RunOptions, Workspace};
use crate::build::{BuildTarget, without_dated_gpus};
use crate::diagnostic::text::{count, quoted_list};
use crate::diagnostic::{Error, OkOrLog, Result, console};
use crate::node::Backend;
use crate::profiler::Candidates;
use crate::recipe::{Job, Pack, Point, RecipeView, Sweep};
use crate::shape::{Framework, Request, Shape};
use crate::site::Toolchain;
use crate::slurm::Allocation;

/// One point of a job, with the request and the toolchain that the site gives it.
pub struct PlannedPoint {
    pub point: Point,
    pub job: Job,
    /// The points that have one shape share this.
    pub target: Rc<BuildTarget>,
    pub allocation: AllocationUse,
    pub profilers: Candidates,
    pub python: Option<Rc<PythonProgram>>,
    /// This is `None` where it depends on what the program is linked to.
    pub framework: Option<Framework>,
    pub(super) starting: Starting,
    /// In a rerun, the folders that stand for the jobs which it depended on.
    pub(super) earlier_runs: indexmap::IndexMap<String, Vec<std::path::PathBuf>>,
}

impl Workspace<'_> {
    fn view(&self, backend: Option<Backend>) -> Result<RecipeView> {
        self.recipe.view(backend, &self.site.lineage)
    }

    /// The recipe's jobs, with those that only the default backend's `[on.*]` table has.
    pub fn job_names(&self) -> Result<Vec<String>> {
        let view = self.view(None)?;
        let default = || {
            let (nothing, held) = (&Shape::default(), self.allocation.as_ref());
            let (target, _) =
                self.target(&view, nothing, None, held.zip(Some(nothing))).ok_or_log()?;
            Some(target.toolchain.backend)
        };
        self.view(self.recipe.has_backend_tables().then(default).flatten())?.job_names()
    }

    /// The points of one call. They are all in the user's allocation, or else none is: Slurm cannot make a
    /// job wait for a step, and the points of a sweep are compared with each other.
    pub fn plan(&self, options: &RunOptions) -> Result<Vec<PlannedPoint>> {
        let mut planned = self.plan_jobs(self.allocation.as_ref(), options)?;
        let declined = planned
            .iter()
            .map(|point| &point.allocation)
            .find(|it| matches!(it, AllocationUse::Declined(_)));
        if let Some(declined) = declined.cloned() {
            planned = self.plan_jobs(None, options)?;
            planned.iter_mut().for_each(|point| point.allocation = declined.clone());
        }
        self.add_profilers(options, &mut planned)?;
        self.advise_on_home(&planned);
        Ok(planned)
    }

    /// The advice stops with a project's first run.
    pub(super) fn advise_on_home(&self, planned: &[PlannedPoint]) {
        let account = planned.iter().find_map(|point| point.target.request.account.as_deref());
        let advice = self.site.advice_on_home(&self.config, account);
        advice
            .filter(|_| self.next_number_in_dry_run() == 1)
            .into_iter()
            .for_each(console::note_once);
    }

    fn plan_jobs(
        &self,
        held: Option<&Allocation>,
        options: &RunOptions,
    ) -> Result<Vec<PlannedPoint>> {
        let known = self.job_names()?;
        if options.is_ad_hoc() {
            return self.plan_job_in(held, None, &options.sweep, &options.arguments);
        }
        let named = match (options.jobs.as_slice(), known.as_slice()) {
            ([], [_]) => &known,
            ([], []) => {
                return Err(Error::new("the recipe has no jobs").hint(
                    "add a `[job.NAME]` with a `command`, or give one: `sortie run -- COMMAND`",
                ));
            }
            ([], [first, ..]) => {
                let (all, first) = (quoted_list(&known), crate::host::shell::quote(first));
                return Err(error!("the recipe has several jobs: {all}")
                    .hint(format!("name the ones to run, as in `sortie run {first}`")));
            }
            _ => &options.jobs,
        };
        super::chain::Chain::plan(self, held, options, &known, named)
    }

    /// The points of all the recipe's jobs or, if it has none, of a job with the defaults.
    pub fn plan_every_job(&self, sweep: &Sweep) -> Result<Vec<PlannedPoint>> {
        let mut planned = Vec::new();
        for name in self.job_names()? {
            planned.extend(self.plan_job(Some(&name), sweep)?);
        }
        if planned.is_empty() { self.plan_job(None, sweep) } else { Ok(planned) }
    }

    /// The points of the job `name`, or of one that has `[defaults]` alone.
    pub fn plan_job(&self, name: Option<&str>, sweep: &Sweep) -> Result<Vec<PlannedPoint>> {
        self.plan_job_in(self.allocation.as_ref(), name, sweep, &[])
    }

    /// As `plan_job`, with the points that suit it in the allocation `held`. `typed` are the
    /// words after `--`.
    ///
    /// The backend follows from the shape, and `[on.BACKEND]` may then change anything.
    pub(super) fn plan_job_in(
        &self,
        held: Option<&Allocation>,
        name: Option<&str>,
        sweep: &Sweep,
        typed: &[String],
    ) -> Result<Vec<PlannedPoint>> {
        let plain = self.plan_in(held, &self.view(None)?, name, sweep, typed)?;
        if !self.recipe.has_backend_tables() {
            return Ok(plain);
        }
        let backend = |point: &PlannedPoint| point.target.toolchain.backend;
        let backends: indexmap::IndexSet<Backend> = plain.iter().map(backend).collect();
        let first_seen: HashMap<String, Backend> =
            plain.iter().map(|point| (format!("{:?}", point.point), backend(point))).collect();
        let mut planned = Vec::new();
        for own in &backends {
            let belongs = |it: &PlannedPoint| {
                *own == first_seen.get(&format!("{:?}", it.point)).copied().unwrap_or(backend(it))
            };
            let points = self.plan_in(held, &self.view(Some(*own))?, name, sweep, typed)?;
            planned.extend(points.into_iter().filter(|it| backends.len() == 1 || belongs(it)));
        }
        Ok(planned)
    }

    fn plan_in(
        &self,
        held: Option<&Allocation>,
        view: &RecipeView,
        name: Option<&str>,
        sweep: &Sweep,
        typed: &[String],
    ) -> Result<Vec<PlannedPoint>> {
        let mut targets = HashMap::<_, (Rc<BuildTarget>, AllocationUse)>::new();
        let flags = self.own_flags.as_ref().unwrap_or(&sweep.shape);
        let (points, mut programs) = (view.points(name, sweep)?, PythonPrograms::default());
        let mut planned = Vec::with_capacity(points.len());
        for (point, mut job) in points {
            if let Some(container) = self.site.container.as_ref().filter(|_| job.image().is_some())
            {
                job.load_first(&container.modules);
            }
            let earlier_runs =
                self.rerun.as_ref().map(|it| it.adapt(&point, &mut job)).transpose()?;
            let is_ad_hoc = name.is_none() && !typed.is_empty();
            let python =
                self.python_program(&job, (typed, is_ad_hoc), &mut programs).map_err(|error| {
                    error.at(job.document.locate(&["command"]).filter(|_| !is_ad_hoc))
                })?;
            let may_link_mpi = view.document.has("build") || !job.needs.is_empty();
            let starting = Starting::of(&job, python.as_deref(), may_link_mpi);
            let asked = held.map(|_| fit::insisted_on(flags, &point, &job)).unwrap_or_default();
            let key = (job.shape.clone(), asked, starting);
            let (target, allocation) = match targets.get(&key) {
                Some(known) => known.clone(),
                None => {
                    let (mut target, allocation) =
                        self.target_for(starting, view, &job, held.zip(Some(&key.1)))?;
                    if !sweep.shape.gpu.is_empty() && job.shape.toolchain.is_none() {
                        target.take_backend_of_gpus(self.environment);
                    }
                    if let Some(rerun) = &self.rerun {
                        target.toolchain.earlier_modules = rerun.modules_at(&point);
                    }
                    targets.entry(key).or_insert((Rc::new(target), allocation)).clone()
                }
            };
            if let Some(program) = python.as_ref().filter(|_| target.request.workers > 0) {
                let place = job.document.locate(&["command"]).filter(|_| !is_ad_hoc);
                require_one_world(program, &target.request, self.site.has_slurm())
                    .map_err(|error| error.at(place))?;
            }
            planned.push(PlannedPoint {
                framework: framework_of(&job, python.as_deref()),
                python,
                starting,
                earlier_runs: earlier_runs.unwrap_or_default(),
                point,
                job,
                target,
                allocation,
                profilers: Candidates::default(),
            });
        }
        Ok(planned)
    }

    /// As `target`, with one task on each node where the job's program is to be started so.
    fn target_for(
        &self,
        starting: Starting,
        view: &RecipeView,
        job: &Job,
        held: Option<(&Allocation, &Shape)>,
    ) -> Result<(BuildTarget, AllocationUse)> {
        let shape = starting.completed(&job.shape);
        let alone = self.target_of(starting, view, job, shape.clone(), held)?;
        if job.pack != Pack::SideBySide {
            return Ok(alone);
        }
        let inside = held.filter(|_| alone.1.share().is_some()).map(|(held, _)| held);
        let shape = self.shape_beside_others(&shape, &alone.0.request, inside);
        self.target_of(starting, view, job, shape, held)
    }

    fn target_of(
        &self,
        starting: Starting,
        view: &RecipeView,
        job: &Job,
        shape: Shape,
        held: Option<(&Allocation, &Shape)>,
    ) -> Result<(BuildTarget, AllocationUse)> {
        let of_ranks = match starting {
            Starting::Once { .. } => &Shape { cores_per_rank: None, ..shape.clone() },
            _ => &shape,
        };
        let usual = self.target(view, of_ranks, Some(job), held)?;
        let Some((once, workers)) = starting.once_on_each_node(&shape, &usual.0.request) else {
            return if *of_ranks == shape {
                Ok(usual)
            } else {
                self.target(view, &shape, Some(job), held)
            };
        };
        let (mut target, allocation) = self.target(view, &once, Some(job), held)?;
        target.request.workers = workers;
        Ok((target, allocation))
    }

    /// Wide ranks can run out of cores before there is one for each GPU.
    fn note_idle_gpus(&self, shape: &Shape, request: &Request) {
        let is_derived = shape.ranks.or(shape.ranks_per_node).is_none()
            && shape.nodes.is_some()
            && shape.cores_per_rank.is_some();
        if is_derived
            && request.gpus_per_node > 0
            && let Some(node) = self.site.node_types(request).first()
            && node.gpus > request.gpus_per_node
            && let Some(cores) = node.usable_cores()
        {
            let (ranks, each) = (count(request.ranks_per_node, "rank"), request.cores_per_rank);
            let idle = count(node.gpus - request.gpus_per_node, "GPU");
            let message =
                format!("a node has room for {ranks} of {each} cores, which leaves {idle} idle");
            let hint = format!("`--cores-per-rank {}` gives each GPU a rank", cores / node.gpus);
            console::warn(&Error::new(message).hint(hint));
        }
    }

    /// `held` is the user's allocation, with the part of `shape` that does not give way to it.
    fn target(
        &self,
        view: &RecipeView,
        shape: &Shape,
        job: Option<&Job>,
        held: Option<(&Allocation, &Shape)>,
    ) -> Result<(BuildTarget, AllocationUse)> {
        let mut shape = shape.clone();
        let build = view.build()?.unwrap_or_default();
        shape.toolchain = shape.toolchain.or(build.value("toolchain")?);
        let toolchains = view.toolchains()?;
        // The site does not know the recipe, but its error names the value that it refuses.
        let placed = |error: Error| {
            let Some(named) = error.value() else { return error };
            let mut documents = job.map(|job| &job.document).into_iter().chain([&build]);
            let place = documents.find_map(|document| {
                let mut strings = document.strings().into_iter();
                let (key, text) = strings.find(|(key, text)| {
                    *key != "command" && text.split('=').any(|it| it == named)
                })?;
                document.has(key).then(|| document.locate(&[key, text]))?
            });
            error.at(place)
        };
        let compiles = job.is_some_and(|job| view.document.has("build") || !job.needs.is_empty());
        let ask_site = |shape: &Shape| self.site.resolve_with(shape, &self.config, &toolchains);
        let resolve = |shape: &Shape| {
            let request = ask_site(shape)?;
            let may_choose = compiles && shape.gpu.is_empty() && request.partition.is_some();
            match may_choose.then(|| without_dated_gpus(&request)).flatten() {
                Some(gpu) => ask_site(&Shape { gpu, ..shape.clone() }),
                None => Ok(request),
            }
        };
        let fitted = held.map(|(held, asked)| fit::fit(held, &self.site, &shape, asked, resolve));
        let (request, allocation) = match fitted {
            Some(Ok((request, share))) => (request, AllocationUse::Inside(Rc::new(share))),
            Some(Err(why)) => {
                let name = job.map(|job| job.name.as_str());
                (resolve(&shape).map_err(placed)?, AllocationUse::declined(name, &why))
            }
            None => {
                let request = resolve(&shape).map_err(placed)?;
                self.note_idle_gpus(&shape, &request);
                (request, AllocationUse::None)
            }
        };
        let toolchain = self.site.toolchain(shape.toolchain.as_deref(), &request, &toolchains);
        let toolchain =
            Toolchain { added_modules: shape.added_modules, ..toolchain.map_err(placed)? };
        Ok((BuildTarget { view: view.clone(), toolchain, request }, allocation))
    }
}
