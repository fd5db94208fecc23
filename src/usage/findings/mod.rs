//! What a job held and did not use, with the flags for the next run. Each rule is a pure function.
//!
//! The thresholds for memory, time and cores follow Princeton's Jobstats. No rule praises high use,
//! since a kernel or a rank that only waits is busy too.

mod change;
mod cores;
mod gpus;
mod request;

pub use cores::IDLE_NODE_CORES;
pub use gpus::IDLE_GPU_PERCENT;

use super::Measurements;
use super::text::brief;
use crate::check::Rule;
use crate::diagnostic::{Finding, Severity};
use crate::shape::{JobHost, Request, TimeLimit};

/// The rules that judge a run by its use.
const RULES: [Rule; 6] = [
    Rule::IdleGpu,
    Rule::IdleNode,
    Rule::IdleCores,
    Rule::MemoryNearLimit,
    Rule::OversizedRequest,
    Rule::Stalled,
];

/// A shorter run is a test, or has only begun.
const LEAST_SECONDS: f64 = 300.0;

/// What the rules know beside the measurements.
pub struct UsageContext<'a> {
    pub request: &'a Request,
    pub host: JobHost,
    pub is_script: bool,
    /// It shares its request with the other tasks of an array.
    pub is_task: bool,
    pub is_running: bool,
    /// It did all its work in one attempt, so what it needed is known.
    pub is_complete: bool,
    /// Its ranks were seen to get the same GPU.
    pub ranks_share_gpu: bool,
    pub stop_if_idle: Option<TimeLimit>,
    /// `stop_if_idle` has ended it.
    pub was_stopped: bool,
}

struct Judge<'a> {
    measured: &'a Measurements,
    context: &'a UsageContext<'a>,
    seconds: f64,
}

impl Measurements {
    pub fn findings(&self, context: &UsageContext) -> Vec<Finding> {
        let judge = Judge { measured: self, context, seconds: self.seconds };
        let mut findings = Vec::from_iter(judge.stalled().into_iter().chain(judge.idle_gpus()));
        if self.seconds >= LEAST_SECONDS {
            let later = [
                judge.idle_nodes(),
                judge.idle_cores(),
                judge.memory_near_limit(),
                judge.oversized(),
            ];
            findings.extend(later.into_iter().flatten());
        }
        findings
    }
}

/// The names of the rules on use that `is_allowed`, for a run's record.
pub fn allowed(is_allowed: impl Fn(Rule) -> bool) -> Vec<String> {
    RULES.into_iter().filter(|rule| is_allowed(*rule)).map(|rule| rule.to_string()).collect()
}

fn warning(rule: Rule, message: String, fix: String) -> Option<Finding> {
    Some(Finding::new(rule.as_str(), Severity::Warning, message, fix))
}

fn duration(seconds: f64) -> TimeLimit {
    TimeLimit::from_seconds(seconds as u64)
}

impl Judge<'_> {
    /// Such as "in its 12m", or "in its first 12m" while it runs.
    fn period(&self) -> String {
        let first = if self.context.is_running { "first " } else { "" };
        format!("in its {first}{}", duration(self.seconds))
    }

    /// What giving up `number` of `what` would save.
    fn saving(&self, number: usize, what: &str) -> String {
        let hours = brief(number as f64 * self.seconds / 3600.0);
        let so_far = if self.context.is_running { " so far" } else { "" };
        let is_charged_whole =
            what != "node" && self.measured.nodes.iter().all(|node| node.is_whole);
        let condition = if is_charged_whole { " in a partition that shares its nodes" } else { "" };
        format!("that would have saved {hours} {what}-hours{so_far}{condition}")
    }

    /// A pause that has ended counts only if it took a good part of the run.
    fn stalled(&self) -> Option<Finding> {
        let Measurements { quiet_seconds, longest_quiet_seconds, nodes, .. } = self.measured;
        let UsageContext { is_running, is_script, was_stopped, stop_if_idle, .. } = *self.context;
        let (seconds, period) = match duration(*quiet_seconds) {
            last if was_stopped || *quiet_seconds >= LEAST_SECONDS => (
                *quiet_seconds,
                format!("in {} last {last}", if is_running { "the" } else { "its" }),
            ),
            _ if *longest_quiet_seconds >= LEAST_SECONDS.max(self.seconds / 4.0) => {
                (*longest_quiet_seconds, format!("for {} on end", duration(*longest_quiet_seconds)))
            }
            _ => return None,
        };
        let message = format!("it used no CPU or GPU and wrote nothing {period}");
        let hours = brief(nodes.len() as f64 * seconds / 3600.0);
        let fix = match stop_if_idle {
            _ if was_stopped => format!(
                "`{}` in the run's folder has what each process was doing; if it was right to wait, raise `stop_if_idle`",
                crate::job::names::STACKS
            ),
            Some(limit) => {
                format!("see what it waits for; `stop_if_idle` ends it after {limit} of that")
            }
            None => format!(
                "see what it waits for; `{}stop_if_idle = \"5m\"` in the {} ends such a job and keeps its stacks, and this pause has taken {hours} node-hours",
                if is_script { "# sortie: " } else { "" },
                if is_script { "script" } else { "job" },
            ),
        };
        warning(Rule::Stalled, message, fix)
    }
}
