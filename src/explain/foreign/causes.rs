//! The causes of a foreign job's failure or wait, from Slurm's word and from its logs.

use std::io::{Read, Seek, SeekFrom};
use std::path::Path;
use std::sync::LazyLock;

use regex::bytes::Regex;

use super::super::catalogue::{CATALOGUE, LineRole};
use super::super::evidence::{Evidence, JobResult, SubmittedScript};
use super::super::scan::{self, Hit, Scanned};
use super::super::search::compile;
use super::super::{
    Cause, Explanation, MOST_CAUSES, explanation, of_text, refuse_other_formats, text,
};
use super::{ForeignJob, ForeignState, JobLog, JobUsage, ending};
use crate::diagnostic::Result;
use crate::host::lines::Blocks;
use crate::site::Site;
use crate::slurm::Ending;

/// Of a larger log only this much is read, at its end, where a job's failure is.
const MOST_READ: u64 = 512 << 20;

/// Slurm's line at the end of an attempt that another may follow.
static END_OF_ATTEMPT: LazyLock<Regex> = LazyLock::new(|| {
    compile(
        r"\*\*\* JOB \S+ ON \S+ CANCELLED AT \S+ DUE TO (JOB REQUEUE|PREEMPTION|NODE FAILURE).*\n",
    )
});
/// The shell's name for a line of the job's script.
static SCRIPT_LINE: LazyLock<Regex> =
    LazyLock::new(|| compile(r"/slurm_script: (?:line )?([0-9]+):"));

impl ForeignJob {
    /// Finds the causes, and adds to `unknown` what of the logs could not be read.
    pub fn explain(&mut self, site: Option<&Site>) -> Explanation {
        if self.state == ForeignState::Pending {
            return Explanation::of(vec![self.cause_of_wait(site)]);
        }
        let (evidence, mut explained) = (self.evidence(site), Explanation::default());
        // The error stream comes first, since that is where failures are reported.
        for log in self.logs.iter().rev().filter(|log| log.is_readable()) {
            let path = log.path.display();
            if log.is_another_job_s {
                self.unknown.push(format!(
                    "no cause is taken from {path}; `sortie explain FILE` reads it all the same"
                ));
                continue;
            }
            if log.length > MOST_READ {
                self.unknown.push(format!(
                    "only the last {} MiB of {path} were read, and its lines are counted from there; \
                     `sortie explain FILE` reads all of it",
                    MOST_READ >> 20
                ));
            }
            match read(log, self.has_earlier_attempts_in_log()) {
                Ok(scanned) => {
                    explained.join(explanation(&path.to_string(), &scanned, &evidence, site))
                }
                Err(error) => {
                    self.unknown.push(format!("{path} cannot be read: {}", error.message()))
                }
            }
        }
        let mut told = self.causes_of_ending(&evidence, site);
        if let Some(cancelled) = told.first().filter(|_| self.state == ForeignState::Cancelled)
            && let Some(logged) = explained.causes.iter_mut().find(|it| it.name == cancelled.name)
        {
            // Slurm's line in the log says when, but not by whom.
            (logged.cause, logged.fix) = (cancelled.cause.clone(), cancelled.fix.clone());
            (logged.confidence, logged.symptom, logged.test) = (cancelled.confidence, None, None);
            let logged = logged.clone();
            explained.causes.retain(|it| it.name == logged.name || !it.shares_line(&logged));
        } else if told.is_empty() && explained.causes.is_empty() {
            // A signal is all that some crashes leave.
            let reason = self.reason.as_deref().unwrap_or_default();
            told = of_text(&self.source_name(), reason, &evidence, site);
        }
        told.retain(|new| explained.causes.iter().all(|old| old.name != new.name));
        // A job that hangs, or that goes on after a failure, is ended only as an effect of that.
        let is_origin = |it: &Cause| it.role != LineRole::Doubt && !it.is_slip;
        let is_effect = told.iter().all(|it| it.role == LineRole::Ending)
            && explained.causes.first().is_some_and(is_origin);
        let at = if is_effect { explained.causes.len().min(MOST_CAUSES - 1) } else { 0 };
        told.iter_mut().filter(|_| is_effect).for_each(|it| it.confidence = it.confidence.lower());
        explained.causes.splice(at..at, told);
        explained.finish(&evidence)
    }

    /// What Slurm says of the job, and what its script shows.
    fn evidence(&self, site: Option<&Site>) -> Evidence {
        let result = match self.state {
            _ if self.has_failure() => JobResult::Failed,
            ForeignState::Completed => JobResult::Succeeded,
            _ => JobResult::Unknown,
        };
        let (job, mut evidence) = (&self.facts, Evidence { result, ..Evidence::default() });
        let ranks = job.steps.iter().filter(|it| it.is_launch()).filter_map(|it| it.tasks).max();
        // Slurm lists a job's GPUs only where the site accounts for them.
        evidence.add_shape(job.resources.nodes(), ranks, job.resources.gpus());
        evidence.add_usage(&JobUsage::of(job).as_of_a_run(job));
        if let Some(script) = self.script.as_ref().filter(|it| it.is_as_submitted()) {
            let path = script.file.as_deref().unwrap_or(Path::new("its script"));
            let (text, folder, options) = (&script.text, &job.folder, &job.submitted_options());
            evidence.add_script(&SubmittedScript { path, text, folder, options }, site);
        }
        evidence
    }

    /// The number and the text of the script's line that the shell names in the explanation.
    pub fn line_of_script(&self, explained: &Explanation) -> Option<(usize, &str)> {
        let mut lines = (explained.causes.iter().map(|cause| &cause.text))
            .chain(explained.first_error.iter().map(|error| &error.text));
        let found = lines.find_map(|line| SCRIPT_LINE.captures(line.as_bytes()))?;
        let number: usize = str::from_utf8(&found[1]).ok()?.parse().ok()?;
        let script = self.script.as_ref().filter(|it| it.is_as_submitted())?;
        Some((number, script.text.lines().nth(number.checked_sub(1)?)?.trim()))
    }

    /// Whether lines about a requeue belong to an attempt that is over, and not to the job's own end.
    fn has_earlier_attempts_in_log(&self) -> bool {
        let may_be_own =
            matches!(self.facts.state.ending(), Some(Ending::Preempted | Ending::NodeFailure));
        self.facts.restarts > 0 && self.facts.started.is_some() && !may_be_own
    }

    fn source_name(&self) -> String {
        format!("the state of job {}", self.id())
    }

    /// A cause that Slurm itself gives.
    fn told(&self, name: &str, cause: String, fix: String) -> Cause {
        Cause::told(self.source_name(), self.reason.clone().unwrap_or_default(), name, cause, fix)
    }

    fn cause_of_wait(&self, site: Option<&Site>) -> Cause {
        let reason = self.reason.clone().unwrap_or_default();
        let known = text(&reason, site).into_iter().next();

        let fix = self.wait.help.clone().or(known.as_ref().map(|cause| cause.fix.clone()));
        let fix = fix.unwrap_or("Wait, and ask the centre if the reason stays.".into());
        let name = known.as_ref().map_or("waiting", |cause| &cause.name);
        let told = self.told(
            name,
            format!("The job waits: {}.", self.full_reason().unwrap_or(reason)),
            fix,
        );
        Cause { rule: known.and_then(|cause| cause.rule), ..told }
    }

    fn causes_of_ending(&self, evidence: &Evidence, site: Option<&Site>) -> Vec<Cause> {
        let job = &self.facts;
        let Some(ended) = job.state.ending() else { return Vec::new() };
        let is_out_of_memory =
            job.steps.iter().any(|it| it.state.ending() == Some(Ending::OutOfMemory));
        let sentence = || {
            format!("I{}.", self.reason.as_deref().and_then(|it| it.get(1..)).unwrap_or_default())
        };
        let name = match ended {
            Ending::TimeLimit => "time-limit",
            Ending::Preempted => "preempted",
            Ending::NodeFailure => "node-failure",
            Ending::OutOfMemory | Ending::StepOutOfMemory(_) => "out-of-memory",
            Ending::Cancelled => {
                let fix = match job.cancelled_by {
                    Some(uid) if Some(uid) != job.uid => "Ask why, before you submit it again.",
                    _ => "If that was not meant, submit it again.",
                };
                return vec![self.told("cancelled", sentence(), fix.into())];
            }
            Ending::Other(_) => {
                let cause = format!("Slurm ended the job: {}.", job.state.in_plain_words());
                return vec![self.told("ended-by-slurm", cause, "Submit it again.".into())];
            }
            _ if is_out_of_memory => "out-of-memory",
            _ if job.exit.could_not_open_output() => "output-not-opened",
            _ if ending::failed_steps(job)
                .any(|it| it.state.ending() == Some(Ending::NodeFailure)) =>
            {
                "node-failure"
            }
            Ending::Completed | Ending::Failed => return Vec::new(),
        };
        let told = |entry| Hit::told(entry, self.reason.as_deref().unwrap_or_default());
        let hits = Vec::from_iter(CATALOGUE.entry(name).map(told));
        explanation(&self.source_name(), &Scanned { hits, ..Scanned::default() }, evidence, site)
            .causes
    }
}

fn read(log: &JobLog, skips_attempts: bool) -> Result<Scanned> {
    let mut file = fs_err::File::open(&log.path)?;
    let mut head = Vec::new();
    file.by_ref().take(8).read_to_end(&mut head)?;
    refuse_other_formats(&head)?;
    let first = log.length.saturating_sub(MOST_READ);
    let (mut start, mut line) = (first, 1);
    if skips_attempts {
        file.seek(SeekFrom::Start(first))?;
        let (mut blocks, mut offset, mut lines) =
            (Blocks::new(file.by_ref().take(MOST_READ)), first, 1);
        while let Some(block) = blocks.next_block()? {
            let count = |part: &[u8]| memchr::memchr_iter(b'\n', part).count();
            if let Some(found) = END_OF_ATTEMPT.find_iter(block).last() {
                (start, line) = (offset + found.end() as u64, lines + count(&block[..found.end()]));
            }
            (offset, lines) = (offset + block.len() as u64, lines + count(block));
        }
    }
    file.seek(SeekFrom::Start(start))?;
    // A job that is running may write faster than this reads.
    Ok(scan::scan(file.take(2 * MOST_READ), line)?)
}
