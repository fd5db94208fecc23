//! What Slurm does with a person's own script, where sortie must do the same or undo it.

use std::ops::Range;
use std::path::Path;
use std::sync::LazyLock;

use regex::Regex;

use super::directives::Directives;
use super::file_pattern::{PatternValues, output_files};
use super::options::{OptionMeaning, Tool};
use super::{Client, Fields, JobState, array, inherited, variable};
use crate::diagnostic::Result;
use crate::host::Environment;
use crate::host::shell::quote_path;

/// The name under which a node runs a batch script. Scripts test `$0` for it.
pub const SPOOLED_NAME: &str = "slurm_script";
/// With these options `sbatch` would not print the job's id, or only once the job has ended.
const WITHHOLDING: [&str; 2] = ["quiet", "wait"];
const WAIT_VARIABLE: &str = "SBATCH_WAIT";
/// The commands that show the path of a job's script.
const SHOWING_PATH: [&str; 2] = ["scontrol", "squeue"];

/// The index among `words` of each option that keeps `sbatch` from printing the id at once.
fn withholding(words: &[impl AsRef<str>]) -> Vec<usize> {
    let (mut found, mut at) = (Vec::new(), 0);
    while at < words.len() {
        let arguments = Tool::Sbatch.read(words, at);
        let withholds = |meaning: &OptionMeaning| matches!(meaning, OptionMeaning::Option { name, .. } if WITHHOLDING.contains(name));
        found.extend(arguments.iter().all(|it| withholds(&it.meaning)).then_some(at));
        at = arguments.last().map_or(at + 1, |last| last.words.end);
    }
    found
}

/// `options` without those that keep `sbatch` from printing the id at once.
pub fn prompt_options(options: &[&str]) -> Vec<String> {
    let dropped = withholding(options);
    let kept = options.iter().enumerate().filter(|(at, _)| !dropped.contains(at));
    kept.map(|(_, option)| option.to_string()).collect()
}

/// The bytes of the directives of `script` that `prompt_options` would drop.
pub fn withholding_directives(script: &str) -> Vec<Range<usize>> {
    let groups = Directives::read(script).groups;
    groups
        .iter()
        .flat_map(|words| withholding(words).into_iter().map(|at| words[at].span.clone()))
        .collect()
}

/// The array that a `#PBS` line of `script` asks for, since `sbatch` reads those too.
pub fn pbs_array(script: &str) -> Option<&str> {
    static ARRAY: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"(?m)^#PBS\s(?:[^\n#]*\s)?-[tJ]\s*(\S+)").expect("this pattern is valid")
    });
    Some(ARRAY.captures_iter(script).last()?.get(1)?.as_str())
}

/// Whether the variable `name` sets an option of `sbatch`.
pub fn is_option_variable(name: &str) -> bool {
    name.starts_with(variable::SBATCH_PREFIX) && name != WAIT_VARIABLE
}

/// The environment for `sbatch`, with `options` as its only variables that set options. Inside a job,
/// it lacks the variables of that job, which would mislead the new one's `srun`.
pub fn submitting_environment<'v>(
    environment: &Environment,
    options: impl Iterator<Item = (&'v String, &'v String)>,
) -> Environment {
    let mut kept = match environment.get(variable::JOB_ID) {
        Some(_) => inherited::for_jobs(environment),
        None => environment.without(|name| name.starts_with(variable::SBATCH_PREFIX)),
    };
    options.for_each(|(name, value)| kept.set(name, value));
    kept
}

/// Whether `script` may ask Slurm for its own path, as the way to find its folder.
pub fn asks_for_its_path(script: &str) -> bool {
    SHOWING_PATH.iter().any(|command| script.contains(command))
        && (script.to_lowercase().contains("command") || script.contains("%o"))
}

/// The name and the text of a script for each command that would show the path `submitted`. They lie
/// in `folder`, and show `original` in its place.
pub fn path_showers(
    folder: &Path,
    submitted: &Path,
    original: &Path,
) -> [(&'static str, String); 2] {
    let [folder, submitted, original] = [folder, submitted, original].map(quote_path);
    SHOWING_PATH.map(|command| {
        let text = format!(
            r#"#!/bin/bash -p
# Shows the path of the user's script, where Slurm knows only that of sortie's job.sh.
folder={folder} submitted={submitted} original={original}
set -o pipefail
PATH=${{PATH//"$folder:"/}} {command} "$@" | while IFS= read -r line || [[ $line ]]; do
    printf '%s\n' "${{line//"$submitted"/"$original"}}"
done
"#
        );
        (command, text)
    })
}

/// The batch job that this process runs in.
pub struct BatchJob {
    /// The id as `squeue` shows it, such as `7_2` for a task.
    pub id: String,
    /// The job's own number, which Slurm's messages use.
    pub number: String,
    pub task: Option<u32>,
    pub restarts: String,
    pub nodes: Option<u32>,
}

/// What the controller says of a job whose script has just ended.
pub struct JobAtEnd {
    /// Its state, its reason and its time of preemption, as the event `slurm` has them.
    pub words: String,
    /// The highest status of its steps, as a shell would give it.
    pub worst_step: i32,
}

impl BatchJob {
    /// A job inherits the variables of an array from a task that submits it, so `is_task` must tell.
    pub fn of(environment: &Environment, is_task: bool) -> Option<Self> {
        let number = environment.get(variable::JOB_ID)?.to_owned();
        let task = environment.get(variable::ARRAY_TASK_ID).and_then(|it| it.parse().ok());
        let array = environment.get(variable::ARRAY_JOB_ID).zip(task).filter(|_| is_task);
        Some(Self {
            id: array.map_or(number.clone(), |(job, task)| array::task_id(job, task)),
            task: array.map(|(_, task)| task),
            restarts: environment.get(variable::RESTART_COUNT).unwrap_or("0").to_owned(),
            nodes: environment.get(variable::JOB_NUM_NODES).and_then(|it| it.parse().ok()),
            number,
        })
    }

    /// Another job of the user's that has run beside this one with the same output file, if Slurm
    /// still lists one.
    pub fn other_with_its_output(&self, environment: &Environment) -> Result<Option<String>> {
        let client = Client::new(&environment.without(|name| name == "SLURM_CLUSTERS"));
        let format = "JobArrayID:40,JobID:30,StartTime:30,EndTime:30,State:30,Name:300,WorkDir:4096,STDOUT:4096";
        let squeue = client.command("squeue").env("SLURM_TIME_FORMAT", "%s");
        let listing =
            squeue.args(["--me", "-a", "-h", "-t", "all", "-O", format]).read(client.timeout())?;
        let rows = listing.lines().filter_map(|line| {
            let words = Vec::from_iter(line.split_whitespace());
            let [id, number, start, end, state, ref name @ .., folder, output] = words[..] else {
                return None;
            };
            let time = start.parse::<u64>().ok()?..end.parse().unwrap_or(u64::MAX);
            let array = id
                .split_once('_')
                .and_then(|(array, task)| Some((array.parse().ok()?, task.parse().ok()?)));
            let job = PatternValues {
                job_id: number.parse().ok()?,
                array,
                name: &name.join(" "),
                ..Default::default()
            };
            // Older releases show the pattern, and newer ones the file.
            let file = output_files(Some(output), Path::new(folder), &job).into_iter().next()?;
            (!JobState::parse(state).is_waiting() && !time.is_empty()).then_some((id, time, file))
        });
        let (own, others): (Vec<_>, Vec<_>) = rows.partition(|(id, ..)| *id == self.id);
        let Some((_, own_time, own_output)) = own.first() else { return Ok(None) };
        let other = others
            .iter()
            .find(|(_, time, output)| output == own_output && time.end > own_time.start);
        Ok(other.map(|(id, ..)| id.to_string()))
    }

    pub fn at_end(&self, environment: &Environment) -> Result<JobAtEnd> {
        let client = Client::new(&environment.without(|name| name == "SLURM_CLUSTERS"));
        let shown = client.ask("scontrol", &["-a", "-d", "show", "job", &self.id])?;
        // The job's name comes first, and may hold anything.
        let job = Fields::of_line(shown.split_once("\n   UserId=").map_or("", |(_, rest)| rest));
        let words = ["JobState", "Reason", "PreemptTime"].map(|key| job.get(key).unwrap_or("None"));
        let worst = job.get("DerivedExitCode").and_then(|code| code.split_once(':'));
        let worst_step = match worst.map(|(status, signal)| (status.parse(), signal.parse::<i32>()))
        {
            Some((_, Ok(signal @ 1..))) => 128 + signal,
            Some((Ok(status), _)) => status,
            _ => 0,
        };
        match job.get("JobState") {
            Some(_) => Ok(JobAtEnd { words: words.join(" "), worst_step }),
            None => Err(error!("scontrol shows no state of job {}", self.id)),
        }
    }
}
