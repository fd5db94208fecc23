//! Notices that two runs write a metric's file at the same time, so that neither passes on the other's values.
//!
//! The runs of a script share its folder. Each one adds a line to a list for that file as it starts and
//! as it ends. A file that is named after the job needs no list.

use std::path::{Path, PathBuf};

use super::log_copy::LogCopy;
use crate::diagnostic::OkOrLog;
use crate::host::{Digest, Environment, ProcessId, files, readers};
use crate::record::Run;
use crate::slurm::own_script::BatchJob;
use crate::slurm::{Client, job_of_task};

const FOLDER: &str = ".shared";
/// Only so many of the runs that started before this one, and never ended, are asked about.
const MOST_ASKED: usize = 2;

/// The lists that an attempt has entered.
pub struct SharedFiles {
    /// Each list, with the file that it is for.
    lists: Vec<(PathBuf, PathBuf)>,
    /// The run's id, its job's id or `-`, and a word that is this attempt's alone.
    entry: String,
    /// Whether one of those files is the job's output, which a job of plain `sbatch` may have too.
    shares_output: bool,
}

impl SharedFiles {
    pub fn enter(run: &Run, log: &LogCopy, job: Option<&BatchJob>) -> Self {
        let of_metric = |file: &Option<String>| match file {
            Some(file) => vec![run.work_folder().join(file)],
            None => log.files().into_iter().filter(|it| *it != run.output()).collect(),
        };
        let is_named_after_job = |file: &PathBuf| {
            let path = file.strip_prefix(run.work_folder()).unwrap_or(file).to_string_lossy();
            let has =
                |number: &str| path.split(|c: char| !c.is_ascii_digit()).any(|it| it == number);
            job.is_some_and(|job| match job.task {
                Some(task) if job.number == job_of_task(&job.id) => {
                    has(&job.number) && has(&task.to_string())
                }
                Some(task) => {
                    has(&job.number) || (has(job_of_task(&job.id)) && has(&task.to_string()))
                }
                None => has(&job.number),
            })
        };
        let sources = run.record.expectations.values().flat_map(|metric| of_metric(&metric.file));
        let sources: indexmap::IndexSet<PathBuf> =
            sources.filter(|it| !is_named_after_job(it)).collect();
        let shares_output = log.files().iter().any(|file| sources.contains(file));
        let folder = run.dir.with_file_name(FOLDER);
        let list = |file: PathBuf| {
            let name = Digest::default().add(file.as_os_str().as_encoded_bytes()).short();
            (folder.join(name), file)
        };
        let process = serde_json::to_string(&ProcessId::current()).unwrap_or_default();
        let entry = format!("{} {} {process}", run.id(), job.map_or("-", |job| &job.id));
        let shared = Self { lists: sources.into_iter().map(list).collect(), entry, shares_output };
        if !shared.lists.is_empty() {
            readers::create_private(&folder).ok_or_log();
        }
        shared.add("start");
        shared
    }

    fn add(&self, event: &str) {
        for (list, _) in &self.lists {
            files::append_line(list, &format!("{event} {}", self.entry)).ok_or_log();
        }
    }

    /// Returns why the attempt's values cannot be trusted, if another run wrote beside it.
    pub fn leave(self, job: Option<&BatchJob>, environment: &Environment) -> Option<String> {
        let shared = self.lists.iter().find_map(|(list, file)| {
            let other = self.other_in(list, environment)?;
            let run = other.split(' ').next().unwrap_or_default();
            Some(format!(
                "its values may be those of {run}, which wrote {} at the same time; put the job's id in that name",
                file.display()
            ))
        });
        self.add("end");
        shared.or_else(|| {
            let other = job.filter(|_| self.shares_output)?.other_with_its_output(environment).ok_or_log()??;
            Some(format!("its values may be those of job {other}, which had the same output file at the same time; put `%j` in that name"))
        })
    }

    fn other_in(&self, list: &Path, environment: &Environment) -> Option<String> {
        let text = files::read_text(list, 64 << 20).ok_or_log()?;
        let lines = Vec::from_iter(text.lines().filter_map(|line| line.split_once(' ')));
        let own = lines.iter().rposition(|(_, entry)| *entry == self.entry)?;
        if let Some((_, other)) = lines.get(own + 1) {
            return Some(other.to_string());
        }
        let mut open = indexmap::IndexSet::new();
        for (event, entry) in &lines[..own] {
            _ = if *event == "start" { open.insert(*entry) } else { open.shift_remove(entry) };
        }
        let mut open = open.into_iter().rev().take(MOST_ASKED);
        open.find(|entry| self.is_running(entry, environment)).map(str::to_owned)
    }

    /// An attempt that was killed has left no line for its end.
    fn is_running(&self, entry: &str, environment: &Environment) -> bool {
        let words = Vec::from_iter(entry.splitn(3, ' '));
        let [run, job, process] = words[..] else { return false };
        let process = serde_json::from_str::<ProcessId>(process).ok();
        let in_slurm = || {
            let shown = (job != "-").then(|| Client::new(environment).shown_job(job).ok_or_log());
            shown.flatten().flatten().is_some_and(|job| job.state.is_running())
        };
        self.entry.split(' ').next() != Some(run)
            && match job {
                "-" => process.and_then(|it| it.is_alive()).unwrap_or(false),
                _ => in_slurm(),
            }
    }
}
