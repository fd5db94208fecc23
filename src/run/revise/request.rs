//! Another request for a run that keeps its code: what the site makes of it, and what the script needs.

use std::collections::HashSet;
use std::num::NonZeroU32;

use super::commit::Revision;
use super::written::WrittenJobs;
use super::{needs_rebuild, rebuild_hint};
use crate::build::{BuildTarget, PYTHON_ENVIRONMENT};
use crate::diagnostic::{OkOrLog, Result};
use crate::host::Word;
use crate::job::{Binding, BindingChoice, Launcher, LauncherKind};
use crate::recipe::Job;
use crate::record::{Record, Run, WatchKind};
use crate::run::Workspace;
use crate::run::gather::{can_share_gpus, node_of};
use crate::shape::{Request, Shape};
use crate::slurm::Client;

const THREADS: &str = "OMP_NUM_THREADS";

/// The requests that Slurm has been asked about, since those of a sweep are mostly alike.
#[derive(Default)]
pub struct Requests {
    accepted: HashSet<Vec<String>>,
}

impl Requests {
    /// Gives the run the request of `job` under `flags`.
    pub fn change(
        &mut self,
        revision: &mut Revision,
        job: &Job,
        flags: &Shape,
        recipe: &WrittenJobs,
    ) -> Result<()> {
        let (run, shape) = (revision.run, job.shape.under(flags));
        if !run.record.scheduler.is_batch() {
            revision.record.request.time = shape.time;
            return Ok(());
        }
        let (old, new) = (&run.record.request, resolve(run, job, &shape, recipe)?);
        recipe.workspace.site.require_account(&new)?;
        self.require_accepted(run, &new, &recipe.workspace)?;
        let launcher = Launcher::from_record(&run.record.launcher);
        let next = launcher.with_step_options(&old.step_options, &new.step_options);
        let sortie =
            revision.script.as_ref().and_then(|script| script.sortie()).unwrap_or_default();
        let [from, to] = [(old, &launcher), (&new, &next)].map(|(request, launcher)| {
            binding(&run.record, job, (request, launcher), &recipe.workspace, &sortie)
        });
        if job.launches() {
            revision.amend("launch", |script| script.change_binding(&from, &to))?;
            revision.record.launcher = next.words().iter().map(Word::to_string).collect();
        } else if job.placeholders().any(|name| name == "launcher")
            && (old.step_options != new.step_options || old.whole_nodes != new.whole_nodes)
        {
            return Err(needs_rebuild(run, "its `{launcher}` would be another on those nodes"));
        }
        let [from, to] = [old, &new].map(|request| request.cpus_per_process().to_string());
        if from != to
            && !job.env.0.contains_key(THREADS)
            && run.record.variables.get(THREADS) == Some(&from)
        {
            let words = [&from, &to].map(Word::literal);
            revision
                .amend(THREADS, |script| script.change_variable(THREADS, &words[0], &words[1]))?;
            revision.record.variables.insert(THREADS.into(), to);
        }
        let partition =
            new.partition.as_deref().and_then(|name| recipe.workspace.site.partition(name));
        revision.record.queue_limit = partition.and_then(|it| it.max_jobs);
        revision.record.request = new;
        Ok(())
    }

    /// A refusal at the submission would come after the run has been changed.
    fn require_accepted(
        &mut self,
        run: &Run,
        request: &Request,
        workspace: &Workspace,
    ) -> Result<()> {
        if !self.accepted.insert(request.options.clone()) {
            return Ok(());
        }
        let options = request.options.iter().filter(|it| !it.contains(crate::host::secrets::MASK));
        let client = Client::for_jobs(workspace.environment).on(run.record.cluster.as_deref());
        match client.lasting_refusal(&Vec::from_iter(options.cloned())).ok_or_log().flatten() {
            Some(refusal) => Err(error!("Slurm would refuse the new request of {}", run.id())
                .quoting(refusal.0)
                .hint("the run is as it was; `sortie site show` lists the partitions and their limits")),
            None => Ok(()),
        }
    }
}

/// The first request that the site makes of `asked`, and that the run can go on with. What the user has
/// left open stays as it was where it can, since a checkpoint may be for just so many ranks.
fn resolve(run: &Run, job: &Job, asked: &Shape, recipe: &WrittenJobs) -> Result<Request> {
    let (old, Workspace { site, config, .. }) = (&run.record.request, &recipe.workspace);
    let toolchains = recipe.view.toolchains()?;
    let asked = Shape { time: asked.time.or(old.time), ..asked.clone() };
    let as_before = Shape {
        nodes: NonZeroU32::new(old.nodes),
        ranks: NonZeroU32::new(old.ranks),
        ranks_per_node: NonZeroU32::new(old.ranks_per_node),
        cores_per_rank: NonZeroU32::new(old.cores_per_rank),
        threads_per_core: NonZeroU32::new(old.threads_per_core),
        gpus_per_rank: Some(old.gpus_per_rank),
        gpus_per_node: Some(old.gpus_per_node),
        exclusive: asked.exclusive.or((old.whole_nodes && asked.nodes.is_some()).then_some(true)),
        ..asked.clone()
    };
    let any_cores = Shape { cores_per_rank: asked.cores_per_rank, ..as_before.clone() };
    let any_nodes =
        Shape { nodes: None, ranks_per_node: None, gpus_per_node: None, ..any_cores.clone() };
    let stays = asked.partition.is_none().then(|| old.partition.clone());
    let models = (asked.gpu.is_empty() && old.gpus_per_node > 0).then(|| old.gpu_models.clone());
    let mut shapes = Vec::new();
    for counts in [&asked, &as_before, &any_cores, &any_nodes] {
        for gpu in [asked.gpu.clone()].into_iter().chain(models.clone()) {
            for partition in [asked.partition.clone()].into_iter().chain(stays.clone()) {
                shapes.push(Shape { gpu: gpu.clone(), partition, ..counts.clone() });
            }
        }
    }
    let (mut elsewhere, mut refusal) = (None, None);
    for shape in shapes {
        let tried = site.resolve_with(&shape, config, &toolchains).and_then(|request| {
            // The account that the configuration gives may have changed since.
            let account = old.account.clone().filter(|_| request.partition == old.partition);
            let request =
                match shape.account.is_none() && account.is_some() && account != request.account {
                    true => {
                        site.resolve_with(&Shape { account, ..shape.clone() }, config, &toolchains)?
                    }
                    false => request,
                };
            let request = Request { workers: old.workers, ..request };
            let why = obstacle(&run.record, job, &request, recipe)?;
            why.map_or(Ok(request), |why| Err(needs_rebuild(run, why)))
        });
        match tried {
            Ok(request) if stays.is_none() || request.partition == old.partition => {
                return Ok(request);
            }
            Ok(request) => _ = elsewhere.get_or_insert(request),
            Err(error) => _ = refusal.get_or_insert(error),
        }
    }
    elsewhere.ok_or_else(|| {
        let refusal = refusal.expect("some shape was tried");
        let is_hinted = refusal.hints().contains(&rebuild_hint(run));
        // The recipe's other keys, such as `gpu`, may be what the new partition does not suit.
        let is_known = asked.partition.as_ref().is_some_and(|name| site.partition(name).is_some());
        match asked.partition != job.shape.partition && is_known && !is_hinted {
            true => refusal.hint(rebuild_hint(run)),
            false => refusal,
        }
    })
}

/// Why the run cannot go on under `new` with the script and the build that it has.
fn obstacle(
    record: &Record,
    job: &Job,
    new: &Request,
    recipe: &WrittenJobs,
) -> Result<Option<String>> {
    let (old, place) = (&record.request, new.partition.as_deref().unwrap_or("the new request"));
    let target = |request: &Request| -> Result<BuildTarget> {
        let name = job.shape.toolchain.clone().or(recipe
            .view
            .build()?
            .unwrap_or_default()
            .value("toolchain")?);
        let toolchain = recipe.workspace.site.toolchain(
            name.as_deref(),
            request,
            &recipe.view.toolchains()?,
        )?;
        Ok(BuildTarget { view: recipe.view.clone(), toolchain, request: request.clone() })
    };
    let (from, mut to) = (target(old)?, target(new)?);
    let toolchain = std::mem::replace(&mut to.toolchain.name, from.toolchain.name.clone());
    let is_compiled = record.packages.iter().any(|package| package.name != PYTHON_ENVIRONMENT)
        || (!record.libraries.is_empty()
            && record.python.is_none()
            && record.watched.iter().any(|it| it.kind == WatchKind::Program));
    let built_for = from.architectures();
    let lacking = to
        .architectures()
        .into_iter()
        .find(|it| is_compiled && from.uses_gpus() && !built_for.contains(it));
    let ranks = |it: &Request| (it.ranks, it.gpus_per_rank, it.threads_per_core);
    let nodes = |it: &Request| (it.nodes, it.ranks_per_node, it.gpus_per_node);
    let names_layout = job.placeholders().any(|name| ["nodes", "jobs"].contains(&name))
        || !job.templates.is_empty();
    let is_fixed = names_layout || old.workers > 0 || new.partition == old.partition;
    let may_spread = Launcher::from_record(&record.launcher).kind == LauncherKind::Srun
        && !record.framework.is_some_and(|it| it.picks_gpu());
    let is_other_layout = ranks(old) != ranks(new)
        || (nodes(old) != nodes(new) && (is_fixed || !may_spread))
        || (old.cores_per_rank != new.cores_per_rank && is_fixed);
    Ok(match lacking {
        _ if from.toolchain != to.toolchain => Some(format!(
            "it has the toolchain `{}` for {}, and {place} needs `{toolchain}` for {}",
            from.toolchain.name, from.toolchain.backend, to.toolchain.backend
        )),
        Some(lacking) => {
            Some(format!("it is built for {}, and {place} has {lacking}", built_for.join(", ")))
        }
        None if !from.gpu_variables().eq(to.gpu_variables()) => {
            Some(format!("the GPUs of {place} need other variables"))
        }
        None => {
            is_other_layout.then(|| format!("its ranks cannot be laid out on {place} as they were"))
        }
    })
}

fn binding(
    record: &Record,
    job: &Job,
    (request, launcher): (&Request, &Launcher),
    Workspace { site, .. }: &Workspace,
    sortie: &std::path::Path,
) -> Binding {
    let choice = BindingChoice {
        bind: &job.bind,
        request,
        node: node_of(site, request),
        launcher,
        can_share_gpus: can_share_gpus(site, &job.bind),
        policies: &site.binding,
        framework: record.framework.filter(|it| it.picks_gpu()),
    };
    choice.through(sortie, if site.binding.concerns_ranks() { site.flags() } else { Vec::new() })
}
