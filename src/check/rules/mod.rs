//! The rules: pure functions of the view, the site and the facts.

mod directives;
mod flow;
mod limits;
mod options;
mod placement;
mod program;
mod site;
mod step;
mod text;
mod unknown;

use std::collections::HashMap;

use super::bash::{Certainty, Place, shown};
use super::facts::Facts;
use super::launch::Launch;
use super::seats::Step;
use super::view::JobView;
use crate::diagnostic::{Finding, Severity, keywords};
use crate::site::{NodeType, Site};

/// One mistake repeated down a long script is one lesson.
const MOST_OF_A_RULE: usize = 50;
/// Locating a finding reads the script up to it, also where it then proves to be a repeat.
const MOST_LOCATED: usize = 1000;

keywords! {
    pub enum Rule as "rule" {
        LineEndings = "line-endings",
        SyntaxError = "syntax-error",
        DirectiveIgnored = "directive-ignored",
        DirectiveVariable = "directive-variable",
        InvalidOption = "invalid-option",
        BrokenContinuation = "broken-continuation",
        TypographicCharacter = "typographic-character",
        RankVariableExpandedEarly = "rank-variable-expanded-early",
        HiddenFailure = "hidden-failure",
        UnknownPartition = "unknown-partition",
        OverLimit = "over-limit",
        DoesNotFit = "does-not-fit",
        ConflictingOptions = "conflicting-options",
        SiteRule = "site-rule",
        WrongLauncher = "wrong-launcher",
        CpusNotInherited = "cpus-not-inherited",
        ReservedCore = "reserved-core",
        MaskOnSharedNode = "mask-on-shared-node",
        NoVisibleGpu = "no-visible-gpu",
        FarGpu = "far-gpu",
        SharedGpu = "shared-gpu",
        SharedCore = "shared-core",
        GpuIpcBroken = "gpu-ipc-broken",
        WrongGpuArch = "wrong-gpu-arch",
        WrongCpuArch = "wrong-cpu-arch",
        MissingLibrary = "missing-library",
        MissingModule = "missing-module",
        MixedMpi = "mixed-mpi",
        GpuMpiNotLinked = "gpu-mpi-not-linked",
        GpuMpiOff = "gpu-mpi-off",
        EnvironmentDrift = "environment-drift",
        NoMpi = "no-mpi",
        LargeCopy = "large-copy",
        Placeholder = "placeholder",
        NotChecked = "not-checked",
    }
}

pub struct Case<'a> {
    pub view: &'a JobView<'a>,
    pub site: &'a Site,
    pub facts: &'a Facts,
}

#[derive(Default)]
struct Findings(Vec<(Finding, Option<Place>)>);

pub fn apply(view: &JobView, site: &Site, facts: &Facts) -> Vec<Finding> {
    let case = Case { view, site, facts };
    let mut found = Findings::default();
    let groups = [
        text::check,
        directives::check,
        options::check,
        site::check,
        limits::check,
        flow::check,
        step::check,
        placement::check,
        program::check,
        unknown::check,
    ];
    groups.iter().for_each(|check| check(&case, &mut found));
    let mut findings: Vec<Finding> = Vec::new();
    let mut located: HashMap<String, usize> = HashMap::new();
    for (finding, place) in found.0 {
        let tries =
            located.entry(finding.rule.clone()).and_modify(|tries| *tries += 1).or_default();
        if *tries < MOST_LOCATED
            && findings.iter().filter(|other| other.rule == finding.rule).count() < MOST_OF_A_RULE
        {
            // What is wrong with the request as a whole is shown at its start.
            let start =
                view.directives.groups[0].first().filter(|_| finding.severity > Severity::Note);
            let place = place
                .or_else(|| Some(view.source.place(view.source.line_around(start?.span.start))));
            let finding = finding.at(place.map(|place| place.location()));
            // A loop meets the same mistake in each round.
            let is_same = |other: &Finding| {
                (&other.rule, other.line, &other.file, other.severity)
                    == (&finding.rule, finding.line, &finding.file, finding.severity)
                    && other
                        .message
                        .split(char::is_numeric)
                        .filter(|it| !it.is_empty())
                        .eq(finding.message.split(char::is_numeric).filter(|it| !it.is_empty()))
            };
            if !findings.iter().any(is_same) {
                findings.push(finding);
            }
        }
    }
    // A broken line leaves much unknown, which is no news.
    let broken: Vec<_> =
        findings.iter().filter(|it| it.severity == Severity::Error).map(|it| it.line).collect();
    findings.retain(|it| {
        it.rule != Rule::NotChecked.as_str() || it.line.is_none() || !broken.contains(&it.line)
    });
    findings.sort_by_key(|finding| (finding.line.is_none(), finding.line));
    findings
}

impl Findings {
    fn add<'p>(
        &mut self,
        rule: Rule,
        severity: Severity,
        place: impl Into<Option<&'p Place>>,
        message: impl AsRef<str>,
        fix: impl AsRef<str>,
    ) -> &mut Finding {
        let finding =
            Finding::new(rule.as_str(), severity, shown(message.as_ref()), shown(fix.as_ref()));
        let position = self.0.len();
        self.0.push((finding, place.into().cloned()));
        &mut self.0[position].0
    }

    fn has_error(&self, rules: &[Rule]) -> bool {
        let is_among = |finding: &Finding| rules.iter().any(|rule| rule.as_str() == finding.rule);
        self.0.iter().any(|(finding, _)| finding.severity == Severity::Error && is_among(finding))
    }
}

impl<'a> Case<'a> {
    /// `launch` on each type of node that it may land on, or on an unknown one.
    fn steps(&self, launch: &'a Launch) -> Vec<Step<'a>> {
        let Some(job) = self.view.job().filter(|_| !launch.options.has("jobid")) else {
            return Vec::new();
        };
        let mut nodes: Vec<Option<&NodeType>> =
            job.node_types().into_iter().map(|node| node.is_described().then_some(node)).collect();
        if nodes.is_empty() {
            nodes.push(None);
        }
        let (inherits_cpus, confines_tasks) =
            (self.srun_inherits_cpus(), !self.site.binding.gpus_per_task);
        nodes
            .into_iter()
            .map(|node| Step { launch, job, node, inherits_cpus, confines_tasks })
            .collect()
    }

    fn slurm_is_from(&self, year: u32, month: u32) -> Option<bool> {
        self.facts.slurm_version.map(|version| (version.year, version.month) >= (year, month))
    }

    fn srun_inherits_cpus(&self) -> bool {
        self.slurm_is_from(22, 5) != Some(true) || self.slurm_is_from(23, 11) == Some(true)
    }
}

/// A launch that an unknown condition chooses may be meant for another job or cluster.
fn if_meant(launch: &Launch, severity: Severity) -> Severity {
    if launch.call.certainty == Certainty::Alternative { Severity::Note } else { severity }
}

/// `severity` where the harm is certain, and otherwise `lower`.
fn unless(doubt: bool, severity: Severity, lower: Severity) -> Severity {
    if doubt { lower } else { severity }
}
