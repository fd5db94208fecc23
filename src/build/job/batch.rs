//! A build job in Slurm's queue. It is never submitted twice, whenever sortie is killed.

use std::path::Path;
use std::time::{Duration, Instant};

use super::UNDER_WAY;
use super::order::BuildReport;
use crate::build::store::JOBS;
use crate::build::{Store, progress};
use crate::diagnostic::text::count;
use crate::diagnostic::{Error, OkOrLog, Result, console};
use crate::execute::{Interrupt, Relay, Sink, Submission, batch};
use crate::explain;
use crate::host::{Environment, files, shell};
use crate::job::names;
use crate::record::{Ending, JobStatus};
use crate::shape::Request;
use crate::site::Site;
use crate::slurm::SCANCEL;

/// The pause between two questions to Slurm. The job's own files are watched more closely.
const SHORTEST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

/// A job that builds packages on a compute node.
pub struct BuildJob<'a> {
    submission: Submission,
    environment: &'a Environment,
}

/// The name of a build job that may still use `store`, if there is one.
pub fn active_in(store: &Store, environment: &Environment) -> Option<String> {
    let mut folders = store.root.join(JOBS).read_dir().ok()?.flatten();
    folders.find_map(|it| Some(BuildJob::active_at(&it.path(), environment)?.name()))
}

impl<'a> BuildJob<'a> {
    /// The job of `folder`, unless it has certainly ended.
    pub fn active_at(folder: &Path, environment: &'a Environment) -> Option<Self> {
        let stored = files::read_json(&folder.join(names::RECORD)).ok_or_log()?;
        let mut job =
            Self { submission: Submission { folder: folder.to_owned(), ..stored }, environment };
        let is_over =
            job.submission.is_deferred() || job.success().is_some() || has_ended(&job.job_status());
        (!is_over).then_some(job)
    }

    pub fn submit(
        folder: &Path,
        name: &str,
        request: Request,
        command: &[String],
        site: &Site,
        environment: &'a Environment,
    ) -> Result<Self> {
        let mut jobs = [Submission::new(folder, name, request, environment)];
        files::write_script(&folder.join(names::SCRIPT), &script(&jobs[0], command, environment))?;
        files::write_json(&folder.join(names::RECORD), &jobs[0])?;
        batch::submit(&mut jobs, environment).map_err(|error| {
            let error = explain::with_causes(error, site);
            let script = folder.join(names::SCRIPT);
            error.hint(format!("a package's `request` sets what {} asks for", script.display()))
        })?;
        let [submission] = jobs;
        let job = Self { submission, environment };
        if job.submission.is_deferred() {
            return Err(Error::new("cannot build: the queue has no room for another job of yours")
                .hint("try again when one has ended"));
        }
        let request = &job.submission.request;
        let mut shape = count(request.cores_per_rank, "core");
        shape.extend(request.partition.iter().map(|partition| format!(" on {partition}")));
        shape.extend(request.time.map(|time| format!(", for up to {time}")));
        shape.extend(request.cost.iter().map(|cost| format!(" and at most {cost}")));
        console::step("Submitted", format!("{}: {shape}", job.name()));
        Ok(job)
    }

    /// Follows a job that an earlier call submitted.
    pub fn rejoin(self) -> Result<BuildReport> {
        console::step("Following", format!("{}, which is already with Slurm", self.name()));
        self.follow()
    }

    /// Shows what the job says until it ends.
    pub fn follow(mut self) -> Result<BuildReport> {
        let interrupt = Interrupt::catch()?;
        let mut relay = Relay::new(self.submission.folder.join(names::OUTPUT), Sink::Stderr);
        let began = Instant::now();
        let (mut asked, mut pause) = (began, SHORTEST_PAUSE);
        let (mut reason, mut has_failed, mut under_way) = (None, false, (None, began));
        let outcome = loop {
            progress::show(self.environment, "");
            relay.copy();
            if interrupt.is_pressed() {
                break Err(self.detached());
            }
            // A failure may be the first sign of a preemption, so then Slurm has the last word.
            match BuildReport::read(&self.submission.folder) {
                Some(report) if report.failure.is_none() => break Ok(report),
                report if std::mem::replace(&mut has_failed, report.is_some()) != has_failed => {
                    pause = SHORTEST_PAUSE
                }
                _ => {}
            }
            if asked.elapsed() >= pause {
                match self.job_status() {
                    JobStatus::Running => reason = None,
                    JobStatus::Waiting(why) | JobStatus::Unknown(why) => {
                        self.note_wait(&why, &mut reason)
                    }
                    _ => {
                        let report = BuildReport::awaited(&self.submission.folder);
                        match self.job_status() {
                            last if has_ended(&last) => break self.conclude(report, last),
                            _ => {}
                        }
                    }
                }
                (asked, pause) = (Instant::now(), pause.mul_f32(1.6).min(LONGEST_PAUSE));
            }
            let log = std::fs::read_to_string(self.submission.folder.join(UNDER_WAY)).ok();
            if log != under_way.0 {
                under_way = (log, Instant::now());
            }
            if let (Some(log), since) = &under_way {
                progress::show_last_line(self.environment, *since, Path::new(log));
            }
            let moment = began.elapsed() / 20;
            std::thread::sleep(moment.clamp(Duration::from_millis(20), SHORTEST_PAUSE));
        };
        relay.finish();
        outcome
    }

    fn success(&self) -> Option<BuildReport> {
        BuildReport::read(&self.submission.folder).filter(|report| report.failure.is_none())
    }

    fn job_status(&mut self) -> JobStatus {
        let (id, status) =
            batch::status(std::slice::from_ref(&self.submission), self.environment).remove(0);
        self.submission.job_id = id;
        status
    }

    fn name(&self) -> String {
        let id = self.submission.job_id.as_ref();
        id.map_or("the build job".into(), |id| format!("build job {id}"))
    }

    /// Says why the job waits, unless `shown` holds that reason already.
    fn note_wait(&self, why: &str, shown: &mut Option<String>) {
        // Slurm's estimate of the start moves all the time, so a change in it is not shown.
        let reason = why.split(';').next().map(str::to_owned);
        if std::mem::replace(shown, reason) != *shown {
            console::styled_step(console::STRONG, "Waiting", format!("{}: {why}", self.name()));
        }
    }

    fn detached(&self) -> Error {
        let error = error!("detached from {}, which goes on", self.name())
            .hint("the same command follows it again, and submits no other");
        let id = self.submission.job_id.iter();
        id.fold(error, |error, id| error.hint(format!("`{SCANCEL} {id}` stops it")))
    }

    fn conclude(&self, report: Option<BuildReport>, last: JobStatus) -> Result<BuildReport> {
        let ending = if let JobStatus::Ended { ending, .. } = last { Some(ending) } else { None };
        let (what, advice) = match (ending, report) {
            (_, Some(report)) if report.failure.is_none() => return Ok(report),
            (Some(Ending::TimeLimit), _) => {
                ("reached its time limit", "; `request.time` gives it longer")
            }
            (Some(Ending::OutOfMemory | Ending::StepOutOfMemory(_)), _) => {
                ("ran out of memory", "; raise `request.memory`, or lower `request.cores`")
            }
            (Some(Ending::Cancelled), _) => ("was cancelled", ""),
            (Some(Ending::Preempted), _) => ("was preempted", "; `request.partition` moves it"),
            (Some(Ending::NodeFailure), _) => ("lost its node", ""),
            (_, Some(report)) => return Ok(report),
            (_, None) => {
                ("ended before its work did", "; compute nodes must see the project and the store")
            }
        };
        let output = self.submission.folder.join(names::OUTPUT);
        Err(error!("{} {what}", self.name())
            .hint(format!("the next build goes on from where it was{advice}"))
            .hint(format!("its output is {}", output.display())))
    }
}

fn has_ended(status: &JobStatus) -> bool {
    matches!(status, JobStatus::Ended { .. } | JobStatus::Gone(_))
}

fn script(job: &Submission, command: &[String], environment: &Environment) -> String {
    let own = [
        format!("--output={}", names::OUTPUT),
        "--open-mode=append".to_owned(),
        format!("--comment={}", job.token),
        format!("--job-name={}", job.job_name),
    ];
    let directives = crate::slurm::directives(&[&own[..], &job.request.options].concat());
    let mut text =
        format!("#!/bin/bash\n{directives}# Builds what order.json lists. Written by sortie.\n");
    // A site may keep the submitter's variables from its jobs.
    let home = environment.get("SORTIE_HOME");
    text.extend(home.map(|home| format!("export SORTIE_HOME={}\n", shell::quote(home))));
    text + &format!("exec {}\n", shell::join(command))
}
