//! What is known of a job beside its log: its script, its binaries, its request and its use.

use std::path::Path;

use super::condition::Facts;
use super::failure::NORMAL_END;
use super::spread::JobSize;
use super::{catalogue::LineRole, scan};
use crate::check::{self, CheckContext};
use crate::diagnostic::text::count;
use crate::diagnostic::{Finding, Severity};
use crate::host::{Environment, secrets};
use crate::site::Site;
use crate::usage::Usage;

/// The share of its memory at which a job was at its limit, and below which it was far from it.
const FULL: f64 = 0.9;
const AMPLE: f64 = 0.5;
/// A job whose cores worked for less than this percentage of the time was waiting.
const IDLE_PERCENT: f64 = 2.0;

/// How the job has ended, by Slurm's word or by its verdict.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub enum JobResult {
    #[default]
    Unknown,
    Failed,
    Succeeded,
}

/// The evidence about one job. A log by itself has none.
#[derive(Debug, Default)]
pub struct Evidence {
    pub result: JobResult,
    pub facts: Facts,
    pub size: JobSize,
    /// The errors that `check` finds in its script.
    pub errors: Vec<Finding>,
}

/// A person's script, and how it was submitted.
pub struct SubmittedScript<'a> {
    pub path: &'a Path,
    pub text: &'a str,
    pub folder: &'a Path,
    pub options: &'a [String],
}

impl Evidence {
    /// For a program of which nothing is known but that it failed.
    pub fn of_failure() -> Self {
        Self { result: JobResult::Failed, ..Self::default() }
    }

    /// Adds the job's shape. A count that is `None` is unknown.
    pub fn add_shape(&mut self, nodes: Option<u32>, ranks: Option<u32>, gpus: Option<u32>) {
        let mut add = |name, clause: String| self.facts.add("job", name, clause);
        match nodes {
            Some(1) => add("one-node", "the job had one node".into()),
            Some(nodes @ 2..) => add("several-nodes", format!("the job had {nodes} nodes")),
            _ => {}
        }
        match gpus {
            Some(0) => add("no-gpus", "the job asked for no GPU".into()),
            Some(gpus) => add("gpus", format!("the job had {}", count(gpus, "GPU"))),
            None => {}
        }
        if let Some((ranks, gpus)) =
            ranks.zip(gpus).filter(|(ranks, gpus)| ranks > gpus && *gpus > 0)
        {
            add(
                "more-ranks-than-gpus",
                format!("the job had {ranks} ranks for {}", count(gpus, "GPU")),
            );
        }
        self.size.ranks = self.size.ranks.max(ranks.unwrap_or(0).into());
        self.size.nodes = self.size.nodes.max(nodes.unwrap_or(0) as usize);
    }

    pub fn add_usage(&mut self, usage: &Usage) {
        if let Some((peak, limit)) = usage.peak_memory.zip(usage.memory_limit.filter(|it| *it > 0))
        {
            let share = peak as f64 / limit as f64;
            let clause = format!("the job was seen to use {:.0}% of its memory", 100.0 * share);
            if share >= FULL {
                self.facts.add("job", "memory-full", clause);
            } else if share < AMPLE {
                self.facts.add("job", "memory-ample", clause);
            }
        }
        let uses_gpu =
            usage.gpus.iter().any(|gpu| gpu.busy_percent.is_none_or(|it| it > IDLE_PERCENT));
        // A job that drives GPUs may need next to no CPU time.
        let may_use_gpu =
            uses_gpu || usage.gpus.is_empty() && self.facts.clause("job:gpus").is_some();
        if let Some(percent) = usage.cpu_percent.filter(|it| *it < IDLE_PERCENT && !may_use_gpu) {
            let is_one_busy = percent * usage.cores.unwrap_or(1) as f64 > 10.0;
            if !is_one_busy {
                self.facts.add(
                    "job",
                    "idle",
                    format!("its cores worked for {percent:.1}% of the time"),
                );
            }
        }
    }

    pub fn add_findings(&mut self, findings: &[Finding]) {
        for finding in findings.iter().filter(|it| it.severity > Severity::Note) {
            let place = finding.line.map(|line| format!("at line {line} of the script, "));
            let said = secrets::mask(&finding.message);
            let clause = format!(
                "{}{} (`{}`)",
                place.unwrap_or_default(),
                said.trim_end_matches('.'),
                finding.rule
            );
            self.facts.add("rule", &finding.rule, clause);
        }
    }

    /// Reads the script and the binaries that it names. It may be another user's, so nothing of it is run.
    pub fn add_script(&mut self, script: &SubmittedScript, site: Option<&Site>) {
        let is_active = |line: &&str| {
            !line.trim_start().starts_with('#')
                || line.starts_with(crate::slurm::directives::MARKER)
        };
        let lines =
            script.text.lines().map(|line| Some(line).filter(is_active).unwrap_or_default());
        let active =
            Vec::from_iter(lines.chain(script.options.iter().map(String::as_str))).join("\n");
        let hits = scan::scan(active.as_bytes(), 1).unwrap_or_default().hits;
        for hit in
            hits.iter().filter(|hit| hit.role == LineRole::Clue && hit.entry.name != NORMAL_END)
        {
            self.facts.add("seen", &hit.entry.name, format!("the script has `{}`", hit.quoted()));
        }
        let Some(site) = site else { return };
        let SubmittedScript { path, text, folder, options } = *script;
        let environment = Environment::default();
        let context = CheckContext::for_script(path, text, folder, options, site, &environment);
        let context = CheckContext { is_here: false, tries_submission: false, ..context };
        let checked = check::script(&path.to_string_lossy(), text, &context);
        let launched = checked.reading.launches.iter().filter_map(|launch| launch.ranks).max();
        self.size.ranks = self.size.ranks.max(launched.unwrap_or(0).into());
        self.add_findings(&checked.findings);
        self.errors
            .extend(checked.findings.into_iter().filter(|it| it.severity == Severity::Error));
    }
}
