//! One run of one point, and its job's keys with their placeholders filled in.

use std::path::{Path, PathBuf};

use indexmap::IndexMap;

use super::PlannedPoint;
use super::chain::Earlier;
use crate::build::Software;
use crate::diagnostic::{Error, Result};
use crate::host::{Document, Environment, Word, shell};
use crate::job::{ProgramLinkage, Setup};
use crate::recipe::{CommandLine, Count, Filling, Job, Metric, Placeholders, Scalar};
use crate::record::Continuation;

/// The attempts of a job with a checkpoint that gives no `attempts`.
const USUAL_ATTEMPTS: u32 = 10;

/// The software of the points that share a target and its needs.
pub struct JobSoftware {
    /// The number that tells this software from the others of the same call.
    pub number: usize,
    pub software: Software,
    /// The job's variables. This is `None` where the modules cannot be loaded.
    pub environment: Option<Environment>,
}

/// A run that is being drafted: its point, its software, its folder and its placeholders.
pub struct Subject<'a> {
    pub planned: &'a PlannedPoint,
    /// The next three are those of the run's `JobSoftware`.
    pub software: &'a Software,
    pub software_number: usize,
    pub environment: Option<&'a Environment>,
    pub dir: PathBuf,
    pub placeholders: Placeholders,
    /// The folders of the runs that must pass first.
    pub dependencies: Vec<PathBuf>,
    /// The words after `--` on the command line.
    pub arguments: &'a [String],
}

impl<'a> Subject<'a> {
    pub fn new(
        planned: &'a PlannedPoint,
        JobSoftware { number, software, environment }: &'a JobSoftware,
        (dir, repeat): (PathBuf, u32),
        arguments: &'a [String],
        earlier: Earlier,
    ) -> Result<Self> {
        let mut placeholders = software.placeholders.clone();
        placeholders.set_repeat(repeat);
        let mut dependencies = Vec::new();
        for name in planned.job.depends_on.iter() {
            let counterparts = earlier
                .counterparts(name, &planned.point)
                .map_err(|error| error.at(planned.job.document.locate(&["depends_on", name])))?;
            refuse_path_in_several(&planned.job, name, counterparts.len())?;
            let folders = counterparts.iter().map(|(dir, _)| Word::path(dir));
            placeholders.set_words(&format!("run.{name}"), folders.collect());
            dependencies.extend(earlier.to_wait_for(&counterparts));
        }
        let placeholders = job_placeholders(planned, placeholders, &dir)?;
        Ok(Self {
            planned,
            software,
            software_number: *number,
            environment: environment.as_ref(),
            dir,
            placeholders,
            dependencies,
            arguments,
        })
    }

    pub fn filling(&self) -> Filling<'_> {
        self.placeholders.filling(&self.planned.job.document)
    }

    fn text(&self, written: &str) -> Result<String> {
        Ok(self.filling().verbatim(written)?.to_string())
    }

    /// The words of `written`, which is the job's `key`, and then the arguments.
    pub fn command(&self, key: &str, written: Option<&CommandLine>) -> Result<Vec<Word>> {
        let job = &self.planned.job;
        let words = written.map_or(Ok(Vec::new()), |command| command.words(self.filling()));
        let mut words = words.map_err(|error| error.at(job.document.locate(&[key])))?;
        for argument in self.arguments {
            words.push(self.filling().verbatim(argument)?);
        }
        super::python::start::without_uv(&mut words);
        let missing = || error!("job `{}` has no `command`", job.name);
        let program = words.first().ok_or_else(missing)?.to_string();
        if shell::is_assignment(&program) {
            words.insert(0, Word::literal("env"));
        }
        Ok(words)
    }

    pub fn add_variables(&self, linkage: &ProgramLinkage, setup: &mut Setup) -> Result<()> {
        let (PlannedPoint { job, target, .. }, software) = (self.planned, self.software);
        let mut defaults =
            vec![("OMP_NUM_THREADS", Word::literal(target.request.cpus_per_process().to_string()))];
        // Switched on for a program that is not linked for it, GPU-aware MPI aborts at once.
        let is_linked_without =
            !software.needs_mpi && linkage.mpi.is_some() && !linkage.has_gpu_mpi;
        let wants_gpu_mpi = target.request.gpus_per_node > 0 && !is_linked_without;
        if let Some(mpi) = software.toolchain.mpi.as_ref().filter(|_| wants_gpu_mpi) {
            defaults.extend(mpi.env.iter().map(|(name, it)| (name.as_str(), Word::parse(it))));
        }
        defaults
            .extend(target.gpu_variables().map(|(name, it)| (name.as_str(), Word::literal(it))));
        for (name, value) in defaults {
            if !setup.sets(name) && !job.env.0.contains_key(name) {
                setup.set(name, value);
            }
        }
        for (name, value) in &job.env.0 {
            setup.set(name, self.filling().scalar(value)?);
        }
        Ok(())
    }

    pub fn continuation(&self) -> Result<Option<Continuation>> {
        let job = &self.planned.job;
        if job.checkpoint.is_none() && job.signal.is_none() && job.attempts.is_none() {
            return Ok(None);
        }
        let usual_attempts = if job.checkpoint.is_some() { USUAL_ATTEMPTS } else { 1 };
        Ok(Some(Continuation {
            checkpoint: job.checkpoint.as_deref().map(|pattern| self.text(pattern)).transpose()?,
            signal: job.signal,
            until: job.until.clone(),
            placeholders: self.placeholders.texts(|name| {
                let may_be_used = !job.templates.is_empty()
                    || !self.arguments.is_empty()
                    || job.placeholders().any(|it| it == name);
                job.checkpoint.is_some() && !name.starts_with("vars.") && may_be_used
            }),
            attempts: job.attempts.map_or(usual_attempts, u32::from),
        }))
    }

    /// What `{run.JOB}` means, for each job that it depends on.
    pub fn earlier_runs(&self) -> IndexMap<String, Vec<PathBuf>> {
        let mut all = self.planned.earlier_runs.clone();
        for name in self.planned.job.depends_on.iter() {
            // No placeholder can spell some names of jobs.
            let words = self.filling().words(&format!("{{run.{name}}}")).unwrap_or_default();
            let dirs = words.iter().filter_map(Word::as_literal).map(PathBuf::from);
            all.insert(name.clone(), dirs.filter(|dir| dir.is_absolute()).collect());
        }
        all
    }

    /// The job's metrics as the record keeps them, so that it stands alone.
    pub fn expectations(&self) -> Result<IndexMap<String, Metric>> {
        let job = &self.planned.job;
        filled_metrics(&job.metric, &job.document, |text| self.text(text))
    }
}

/// An input can be taken from the job `earlier` only if the point has one run there, of `count`.
fn refuse_path_in_several(job: &Job, earlier: &str, count: usize) -> Result<()> {
    let folder = format!("{{run.{earlier}}}/");
    for (key, list) in [("inputs", &job.inputs), ("data", &job.data)] {
        let mut paths = list.iter().map(|it| &it.from);
        if let Some(written) = paths.find(|it| count > 1 && it.contains(&folder)) {
            let message = format!("`{written}` could be in any of {count} runs of `{earlier}`");
            return Err(Error::new(message).at(job.document.locate(&[key, written]))
            .hint(format!("vary the same keys in both jobs, or list `{{run.{earlier}}}` alone to get each run's folder")));
        }
    }
    Ok(())
}

/// Adds a job's placeholders to `placeholders`, which are those of its software. Unless they say
/// otherwise, the run is the first repeat.
pub fn job_placeholders(
    PlannedPoint { job, target, earlier_runs, .. }: &PlannedPoint,
    mut placeholders: Placeholders,
    dir: &Path,
) -> Result<Placeholders> {
    let request = &target.request;
    if !placeholders.has_repeat() {
        placeholders.set_repeat(1);
    }
    placeholders.set_path("run", dir);
    for (name, dirs) in earlier_runs {
        placeholders
            .set_words(&format!("run.{name}"), dirs.iter().map(|it| Word::path(it)).collect());
    }
    placeholders.set("nodes", request.nodes);
    placeholders.set("ranks", request.processes());
    placeholders.set("jobs", request.cpus_per_rank().saturating_mul(request.ranks_per_node));
    add_vars(job, placeholders)
}

pub fn add_vars(job: &Job, mut placeholders: Placeholders) -> Result<Placeholders> {
    for (name, value) in &job.vars {
        let fill = |item: &Scalar| placeholders.filling(&job.document).word(&item.to_string());
        let words = value.items().iter().map(fill).collect::<Result<_>>()?;
        placeholders.set_words(&format!("vars.{name}"), words);
    }
    Ok(placeholders)
}

/// The metrics that are `written` in `document`, with their placeholders replaced by `fill`.
pub fn filled_metrics(
    written: &IndexMap<String, Metric>,
    document: &Document,
    fill: impl Fn(&str) -> Result<String>,
) -> Result<IndexMap<String, Metric>> {
    let mut metrics = written.clone();
    for (name, metric) in &mut metrics {
        metric.file = metric.file.as_deref().map(&fill).transpose()?;
        metric.key = metric.key.as_deref().map(&fill).transpose()?;
        if let Some(Scalar::Text(written)) = &metric.expect {
            let filled = fill(written)?;
            let number = serde_json::from_str(&filled).ok().filter(|_| filled != *written);
            metric.expect = Some(number.unwrap_or(Scalar::Text(filled)));
        }
        for (key, bound) in [("min", &mut metric.min), ("max", &mut metric.max)] {
            if let Some(Scalar::Text(written)) = bound {
                let number = fill(written)?.parse().ok().filter(|it: &f64| it.is_finite());
                let refusal = || {
                    error!("`{written}` is not a number")
                        .at(document.locate(&["metric", name, key]))
                };
                *bound = Some(Scalar::Float(number.ok_or_else(refusal)?));
            }
        }
        if let Some(Count::Placeholder(written)) = &metric.count {
            metric.is_from_each_rank =
                written == "{ranks}" && !document.table("metric")?.table(name)?.has("take");
            let number = fill(written)?.parse().map_err(|_| {
                error!("`{written}` is not a whole number")
                    .at(document.locate(&["metric", name, "count"]))
            })?;
            metric.count = Some(Count::Exactly(number));
        }
    }
    Ok(metrics)
}
