//! One start of a person's script, from its first event to its last.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::ExitStatus;
use std::sync::Arc;

use super::launches::Launches;
use super::log_copy::LogCopy;
use super::programs::Programs;
use super::sharing::SharedFiles;
use super::signals::SignalRelay;
use crate::check::running::OwnFolders;
use crate::check::{COMMANDS, LARGEST_SCRIPT, interpreter};
use crate::diagnostic::{OkOrLog, Result};
use crate::host::{Digest, Environment, Word, files, hostname, shell_status};
use crate::job::names;
use crate::monitor::folder::FileList;
use crate::monitor::metric_files::MetricFiles;
use crate::recipe::MOST_RUNS;
use crate::record::{
    AttemptNotes, Events, GitState, OwnScript, Provenance, Run, Runs, ScriptCall, ScriptReport,
    ScriptSeen, describe_status, fingerprint,
};
use crate::sampler::{Sampling, StepStatus};
use crate::slurm::own_script::BatchJob;
use crate::slurm::{Array, SbatchAnswer, job_of_task};
use crate::trace::ShellTracer;

/// A job that is an attempt of a run.
pub struct Attempt {
    run: Run,
    script: OwnScript,
    call: ScriptCall,
    array: Option<Array>,
    /// This is `None` without Slurm.
    job: Option<BatchJob>,
    notes: AttemptNotes,
}

impl Attempt {
    /// Returns `None` if this job is no run's, as when someone has submitted `job.sh` again.
    pub fn of(leader: &Path, environment: &Environment) -> Result<Option<Self>> {
        let (mut run, call) = (Run::open(leader)?, ScriptCall::read(leader)?);
        let array = call.array.as_ref().and_then(|value| Array::parse(value, MOST_RUNS).ok());
        let is_batch = run.record.scheduler.is_batch();
        let job = BatchJob::of(environment, array.is_some()).filter(|_| is_batch);
        if let Some(array) = &array {
            let task = job.as_ref().and_then(|job| job.task);
            let position = task.and_then(|task| array.tasks.binary_search(&task).ok());
            let Some(dir) = position.and_then(|it| Runs::later_than(leader, it)) else {
                return Ok(None);
            };
            let sweep = std::mem::replace(&mut run, Run::open(&dir)?).record.sweep;
            if run.record.sweep != sweep {
                return Ok(None);
            }
        }
        let Some(script) = run.record.script.clone() else { return Ok(None) };
        let notes = match &job {
            Some(job) if is_of_run(job, &run, &script) => {
                AttemptNotes::new(&run.dir, &job.id, &job.restarts)
            }
            None if !is_batch => AttemptNotes::new(&run.dir, &std::process::id().to_string(), "0"),
            _ => return Ok(None),
        };
        Ok(Some(Self { run, script, call, array, job, notes }))
    }

    pub fn run(
        mut self,
        arguments: &[OsString],
        mut environment: Environment,
    ) -> Result<ExitStatus> {
        // This forks, and so comes before any thread.
        let relay = SignalRelay::start()?;
        let number = self.job.as_ref().map_or("", |job| &job.number);
        self.notes.append("started", &format!("{} {number}", hostname()));
        self.prepare(&mut environment);
        let status = self.watch(arguments, &environment, relay);
        if let Err(error) = &status {
            let failure = Some(error.message().to_owned());
            self.notes.report(ScriptSeen { failure, ..ScriptSeen::default() });
        }
        self.notes.append("exited", &status.as_ref().map_or(2, |it| shell_status(*it)).to_string());
        status
    }

    /// Completes the script's environment, and the run's record as this attempt uses it.
    fn prepare(&mut self, environment: &mut Environment) {
        let showers = self.script.leader.join(names::COMMANDS);
        if let Some(path) = environment.get("PATH").filter(|_| showers.is_dir()) {
            environment.set("PATH", format!("{}:{path}", showers.display()));
        }
        // Only some tasks are submitted again, and each must find the same share of the work.
        let is_resumed = !Events::read(&self.run.dir).earlier.jobs.is_empty();
        for (name, value) in self.array.iter().filter(|_| is_resumed).flat_map(Array::variables) {
            environment.set(name, value.to_string());
        }
        if self.job.is_none() {
            environment.set("PWD", &self.script.folder);
        } else if let Some(folder) = std::env::current_dir().ok_or_log() {
            self.script.folder = folder;
        }
        self.run.record.script = Some(self.script.clone());
        for file in self.run.record.expectations.values_mut().filter_map(|it| it.file.as_mut()) {
            *file = Word::parse(file).expand(environment);
        }
    }

    fn watch(
        &self,
        arguments: &[OsString],
        environment: &Environment,
        relay: SignalRelay,
    ) -> Result<ExitStatus> {
        let (Self { run, script, call, notes, .. }, is_local) = (self, self.job.is_none());
        let copy = script.leader.join(names::SPOOL).join(names::OWN_SCRIPT);
        let text = files::read_bytes(&copy, LARGEST_SCRIPT)?;
        if Digest::of_bytes(&text) != script.digest {
            return Err(error!("{} has been changed since the submission", copy.display()));
        }
        let command = match is_local {
            true => super::command(&copy, &text, &call.arguments, environment)?.dir(&script.folder),
            false => super::command(&copy, &text, arguments, environment)?,
        };
        let log = Arc::new(LogCopy::start(run)?);
        let text = String::from_utf8_lossy(&text).into_owned();
        self.note_start(&log, environment);
        let changed_python = run.record.python.as_ref().and_then(|python| python.change());
        let shared = SharedFiles::enter(run, &log, self.job.as_ref());
        let mut files = MetricFiles::new(run);
        let reads_files = run.record.expectations.values().any(|metric| metric.file.is_some());
        let knows_old_files =
            !reads_files || files.note_inputs(&FileList::of(&script.folder)).ok_or_log().is_some();
        let earlier = fingerprints(run);
        notes.append("stage", "command");
        let may_trace = environment.get("SORTIE_TRACE") != Some("off");
        let sampling = Sampling::start(&run.dir, std::process::id() as i32, environment);
        let mut tracer = ShellTracer::start(command, may_trace)?;
        relay.pass_on(tracer.root, Arc::clone(&log), notes.clone());
        let beside = script.path.parent().map(Path::to_owned);
        let own = [call.folder.clone(), script.folder.clone()].into_iter().chain(beside);
        let own = OwnFolders(
            own.chain(call.repository.clone()).flat_map(|it| it.canonicalize()).collect(),
        );
        let programs = Programs::start(notes.clone(), environment);
        let mut launches = Launches::new(run, &text, own, &log, programs, notes);
        let status = launches.follow(&mut tracer).unwrap_or(ExitStatus::from_raw(libc::SIGKILL));
        log.finish();
        notes.append("finished", "");
        let earlier = if launches.has_copied { earlier } else { Vec::new() };
        let (mut seen, has_other_steps) = launches.finish();
        let of_samplers = sampling.map_or(StepStatus::SOUND, Sampling::finish);
        seen.overlooked.extend(changed_python.map(|change| change.text));
        let name = interpreter(&text).unwrap_or_default();
        seen.unwatched = match tracer.is_tracing {
            _ if !COMMANDS.is_any_shell(name) => Some(format!("it is a script for {name}")),
            true => None,
            false => Some("its node does not let sortie trace the shell".into()),
        };
        let mut report = ScriptReport { seen, is_complete: true, ..ScriptReport::default() };
        if !run.record.expectations.is_empty()
            && knows_old_files
            && files.note(true).ok_or_log().is_some()
        {
            let mut measured = run.measure(&log.parts(), &Events::read(&run.dir));
            measured.failures.splice(..0, shared.leave(self.job.as_ref(), environment));
            for (name, _) in fingerprints(run).into_iter().filter(|file| earlier.contains(file)) {
                // A script often takes its whole folder to a scratch disk, and copies it all back.
                let doubt = format!("`{}` holds just what it held before the job", name.display());
                match report.seen.handled.is_empty() && report.seen.overlooked.is_empty() {
                    _ if !measured.failures.is_empty() => {}
                    true => report.seen.overlooked.push(doubt),
                    false => measured.failures.push(doubt + ", and a command has failed"),
                }
            }
            report.measured = Some(measured);
        }
        self.ask_slurm(&mut report.seen, has_other_steps, of_samplers, environment);
        if call.allows_hidden_failure && status.success() {
            report.seen.handled.extend(report.seen.failure.take());
            (report.seen.expects_failures, report.seen.allows_failures) = (true, true);
        }
        notes.append("script", &report.as_word());
        Ok(status)
    }

    fn note_start(&self, log: &LogCopy, environment: &Environment) {
        let seen = ScriptSeen { outputs: log.files(), ..ScriptSeen::default() };
        let nodes = self.job.as_ref().and_then(|job| job.nodes);
        let report = ScriptReport {
            seen,
            nodes,
            source: self.source(environment),
            ..ScriptReport::default()
        };
        self.notes.append("script", &report.as_word());
    }

    /// The code that the script finds, if it has changed since the submission. Only the script is frozen.
    fn source(&self, environment: &Environment) -> Option<Provenance> {
        let git = GitState::of_tracked(self.call.repository.as_ref()?, environment);
        let now = git.provenance(|_| None);
        now.commit.as_ref().filter(|_| now != self.run.record.source)?;
        git.write_patch(&self.run.dir).ok_or_log();
        Some(now)
    }

    /// Notes the job's state. A step that failed unseen, as one that Python started, fails the run too.
    fn ask_slurm(
        &self,
        seen: &mut ScriptSeen,
        has_other_steps: bool,
        of_samplers: StepStatus,
        environment: &Environment,
    ) {
        let Some(job) = self.job.as_ref().and_then(|job| job.at_end(environment).ok_or_log())
        else {
            return;
        };
        self.notes.append("slurm", &job.words);
        if job.worst_step != 0 && !has_other_steps {
            let text =
                format!("one of its Slurm steps failed with {}", describe_status(job.worst_step));
            // The step may be that of a program whose failure the script has dealt with.
            match seen.expects_failures {
                _ if of_samplers.may_explain(job.worst_step) => {
                    seen.overlooked.push(text + ", perhaps only that of sortie's samplers")
                }
                true => seen.overlooked.push(text),
                false => _ = seen.failure.get_or_insert(text),
            }
        }
    }
}

/// Each file that a metric reads, with a digest of its length and its two ends.
fn fingerprints(run: &Run) -> Vec<(PathBuf, String)> {
    let patterns = run.record.expectations.values().filter_map(|metric| metric.file.as_deref());
    let names = BTreeSet::from_iter(patterns.flat_map(|pattern| run.files_named(pattern)));
    let with_digest = |name: PathBuf| {
        let file =
            std::fs::File::open(Some(run.work_folder().join(&name)).filter(|it| it.is_file())?)
                .ok()?;
        let length = file.metadata().ok()?.len();
        Some((name, format!("{length} {}", fingerprint(&file, length).ok()?)))
    };
    names.into_iter().filter_map(with_digest).collect()
}

/// Whether `job` is the one that sortie has submitted for `run`, as far as its folder tells by now.
fn is_of_run(job: &BatchJob, run: &Run, script: &OwnScript) -> bool {
    let events = Events::read(&run.dir);
    let answer = files::read_text(&script.leader.join(events.answer_file()), 1 << 20).ok_or_log();
    match SbatchAnswer::parse(&answer.unwrap_or_default()) {
        SbatchAnswer::Accepted { id, .. } => id == job_of_task(&job.id),
        _ => events.attempts.first().is_none_or(|first| first.job == job.id),
    }
}
