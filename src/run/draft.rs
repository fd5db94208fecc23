//! Makes a run's plan and record of the facts that were gathered. Nothing here does I/O.

use std::path::{Path, PathBuf};

use super::PlannedPoint;
use super::gather::RunFacts;
use super::inputs::{self, Input};
use super::subject::Subject;
use crate::check::with_checked_pipes_in;
use crate::diagnostic::{Finding, Result};
use crate::host::Word;
use crate::job::{InputPlan, JobPlan, LaunchPlan, Supervision, names};
use crate::record::{Abort, Record, WatchKind};
use crate::shape::Framework;
use crate::site::Site;

/// A run that exists only in memory.
pub struct Draft {
    pub dir: PathBuf,
    pub record: Record,
    pub(super) plan: JobPlan,
    /// For the first run of a pack, the script of the job that the runs share.
    pub pack_script: Option<String>,
    /// For the first of some runs that go side by side, how they share their nodes.
    pub(super) layout: Option<String>,
    /// For the first run of a sweep that would use a small part of its nodes, what to say of that.
    pub(super) waste: Option<String>,
    pub(super) inputs: Vec<Input>,
    /// What is wrong with its container or its program, and does not show in the plan.
    pub(super) findings: Vec<Finding>,
    /// Whether its program may be a script, whose arguments the checks then have to read.
    pub(super) may_be_script: bool,
}

impl Draft {
    /// `record` holds what the call's runs share, and what `gather` has noted.
    pub(super) fn new(
        subject: Subject,
        facts: RunFacts,
        record: Record,
        site: &Site,
    ) -> Result<Self> {
        let record = complete(record, &subject, &facts, site)?;
        let supervision =
            facts.sortie.as_deref().map(|sortie| supervision(sortie, &subject, &facts, &record));
        let RunFacts { inputs, command, setup, linkage, .. } = facts;
        let (job, software) = (&subject.planned.job, subject.software);
        let of_mpi = software.toolchain.mpi.iter().flat_map(|mpi| mpi.env.keys());
        let of_gpus = subject.planned.target.gpu_variables().map(|(name, _)| name);
        let carried = job.env.0.keys().chain(of_mpi).chain(of_gpus);
        let carried = carried.map(String::as_str).filter(|name| setup.sets(name));
        let awaited = inputs.iter().filter(|it| it.is_awaited);
        let is_unread = |name: &str| name.contains('/') && linkage.libraries.is_empty();
        let may_be_script = linkage.is_script || command[0].as_literal().is_none_or(is_unread);
        let output = supervision.as_ref().map(|_| names::OUTPUT);
        let plan = JobPlan {
            title: title(&record),
            host: record.scheduler,
            share: subject.planned.allocation.share().cloned(),
            options: record.batch_options(&record.request, output),
            is_seated: false,
            dir: subject.dir.clone(),
            inputs: InputPlan {
                copies: facts.copies,
                awaited: awaited.map(|it| (it.from.clone(), it.to.clone())).collect(),
                checkpoint: record.continuation.as_ref().and_then(|it| it.checkpoint.clone()),
                staging: match supervision {
                    Some(_) => String::new(),
                    None => super::standalone::staging(&subject.dir, &inputs),
                },
            },
            before: facts.before,
            launch: LaunchPlan {
                binding: facts.binding,
                ranks: record.request.ranks,
                guards: facts.guards,
                rendezvous: facts.rendezvous,
                container: facts.container.map(|container| container.start(carried)),
                profiling: facts.profiling,
                command,
                restart: facts.restart,
                stdin: facts.stdin,
                subfolder: record
                    .project_copy
                    .as_ref()
                    .map(|it| it.start.clone())
                    .unwrap_or_default(),
            },
            after: facts.after,
            setup,
            supervision,
        };
        let (dir, findings) = (subject.dir, facts.findings);
        let (pack_script, layout, waste) = (None, None, None);
        Ok(Self { dir, record, plan, pack_script, layout, waste, inputs, findings, may_be_script })
    }

    pub fn script(&self) -> String {
        with_checked_pipes_in(&self.plan).render()
    }
}

fn complete(
    mut record: Record,
    subject: &Subject,
    facts: &RunFacts,
    site: &Site,
) -> Result<Record> {
    let PlannedPoint { point, job, target, .. } = subject.planned;
    let (software, request) = (subject.software, &target.request);
    let texts = |words: &[Word]| words.iter().map(Word::to_string).collect();
    let modules = software.loaded.as_ref().map_or(&facts.setup.modules.names, |it| &it.all);
    let usual_name =
        || site.job_name(&format!("{}-{}", record.project, job.name).replace('$', "_"));
    let scheduler_name = request.option("job-name").map_or_else(usual_name, str::to_owned);
    record.holds.extend(software.packages.iter().flat_map(|package| package.folders_in_store()));
    record.holds.extend(facts.sortie.as_deref().and_then(Path::parent).map(Path::to_owned));
    Ok(Record {
        job: job.name.clone(),
        point: point.clone(),
        case: job.case.clone(),
        command: texts(&facts.command),
        restart: texts(facts.restart.as_deref().unwrap_or_default()),
        launcher: texts(&facts.launcher.words()),
        framework: (facts.framework != Framework::None || subject.planned.python.is_some())
            .then_some(facts.framework),
        request: request.clone(),
        toolchain: software.toolchain.name.clone(),
        modules: modules.clone().into(),
        replaced_modules: software.loaded.iter().flat_map(|it| it.replaced.clone()).collect(),
        variables: facts.setup.variables(),
        vars: job.vars.clone(),
        libraries: facts.linkage.libraries.clone().into(),
        expectations: subject.expectations()?,
        launches_itself: !job.launches(),
        stdin: facts.stdin.clone(),
        scaling: job.scaling,
        stop_if_idle: job.stop_if_idle,
        at_once: job.at_once.map(u32::from),
        ranks_by_node: subject
            .planned
            .allocation
            .share()
            .map(|it| it.ranks.clone())
            .unwrap_or_default(),
        dependencies: subject.dependencies.clone(),
        earlier_runs: subject.earlier_runs(),
        queue_limit: request.partition.as_deref().and_then(|name| site.partition(name)?.max_jobs),
        continuation: subject.continuation()?,
        container: facts.container.as_ref().map(|container| container.image.clone()),
        profiler: facts.profiling.as_ref().map(|profiling| profiling.used.clone()),
        scheduler_name,
        uses_repeat: subject.placeholders.has_given_repeat(),
        ..record
    })
}

fn supervision(sortie: &Path, subject: &Subject, facts: &RunFacts, record: &Record) -> Supervision {
    let (job, dir) = (&subject.planned.job, subject.dir.to_string_lossy());
    // Outside a batch job, the supervisor handles dependencies and starts the next attempt.
    let (is_batch, continues) = (record.scheduler.is_batch(), record.continuation.is_some());
    let project =
        subject.software.project().filter(|_| job.placeholders().any(|name| name == "build"));
    let is_data = |kind| matches!(kind, WatchKind::Data | WatchKind::Awaited);
    Supervision {
        sortie: sortie.to_owned(),
        asks_at_start: continues || (is_batch && !record.dependencies.is_empty()),
        asks_at_end: is_batch && (continues || record.is_depended_on),
        verifies_at_start: continues
            || !record.watched.is_empty()
            || !record.packages.is_empty()
            || record.python.is_some()
            || record.inputs.iter().any(|input| input.digest.is_none()),
        verifies_at_end: record.watched.iter().any(|it| is_data(it.kind)),
        copies_project: record.project_copy.is_some(),
        build_stamp: project.map(|project| project.stamp.clone()),
        is_tied_to_dir: inputs::templates(&facts.inputs).any(|text| text.contains(&*dir)),
        signal: job.signal,
        abort_variables: Abort::variables().collect(),
    }
}

fn title(record: &Record) -> String {
    let Record { job, project, site, .. } = record;
    match record.id.is_empty() {
        true => format!("Job {job} of {project}, for {site}."),
        false => format!(
            "Run {} of {project}, on {site}. Written by sortie; it can be run again by hand.",
            record.label()
        ),
    }
}
