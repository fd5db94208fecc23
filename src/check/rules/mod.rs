//! The rules of `sortie check`. Each is a pure function of the job, the site and the gathered facts.
//!
//! To add a rule:
//! 1. Add its name to `Rule`. The manual lists the rules in that order.
//! 2. Report it with `Findings::add`, from the `check` function of the file that fits its topic. A new
//!    file needs its `mod` line and an entry in `CHECKS`.
//! 3. Describe it in `data/rules.toml`, with a wrong and a right example, and run `dev/manual`.
//!
//! A mistake that a pattern shows needs no Rust: add it to `data/mistakes.toml`.
//!
//! `--allow`, the comments that allow a rule, the completions and the test of the examples then know it.
//!
//! A builtin of bash, such as `set` or `ulimit`, is not among `JobView::calls`. Its text is in
//! `JobView::reached`. For its effect, give the shell's state in `check/bash` a field, as `pipefail` has.

mod batch;
mod directives;
mod flow;
mod limits;
mod options;
mod patterns;
mod placement;
mod program;
mod python;
mod rendezvous;
mod reserved;
mod site;
mod step;
mod text;
mod unknown;
mod variables;
mod workers;

use std::cell::OnceCell;
use std::collections::HashMap;

use super::bash::{Certainty, Place, shown};
use super::facts::Facts;
use super::launch::Launch;
use super::mistakes::MISTAKES;
use super::outline::outline;
use super::prediction::StepOnNode;
use super::view::JobView;
use crate::diagnostic::{Finding, Severity, keywords};
use crate::site::{NodeType, Site};

/// The most findings of one rule that are shown, since a long script may repeat one mistake many times.
const MOST_OF_A_RULE: usize = 50;
/// The most findings of one rule that are located. Locating one reads the script up to it, which is
/// slow.
const MOST_LOCATED: usize = 1000;

/// The checks run in this order, and a later one may keep quiet about what an earlier one has reported.
const CHECKS: &[fn(&RuleInput, &mut Findings)] = &[
    text::check,
    directives::check,
    options::check,
    site::check,
    limits::check,
    flow::check,
    step::check,
    workers::check,
    rendezvous::check,
    reserved::check,
    batch::check,
    variables::check,
    placement::check,
    patterns::check,
    program::check,
    python::check,
    unknown::check,
];

keywords! {
    /// A kind of mistake, by the name that findings show and `--allow` takes.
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
        ShellMistake = "shell-mistake",
        ScriptInSpool = "script-in-spool",
        MissingLogFolder = "missing-log-folder",
        SharedLog = "shared-log",
        CondaNotSetUp = "conda-not-set-up",
        StdinConsumed = "stdin-consumed",
        MisspeltVariable = "misspelt-variable",
        UnsetVariable = "unset-variable",
        LostEnvironment = "lost-environment",
        MissingUnit = "missing-unit",
        UnknownPartition = "unknown-partition",
        OverLimit = "over-limit",
        DoesNotFit = "does-not-fit",
        ConflictingOptions = "conflicting-options",
        SiteRule = "site-rule",
        WrongLauncher = "wrong-launcher",
        NotLaunched = "not-launched",
        LauncherMultiplied = "launcher-multiplied",
        WrongRendezvous = "wrong-rendezvous",
        RepeatedWork = "repeated-work",
        CpusNotInherited = "cpus-not-inherited",
        ReservedCore = "reserved-core",
        MaskOnSharedNode = "mask-on-shared-node",
        NoVisibleGpu = "no-visible-gpu",
        FarGpu = "far-gpu",
        SharedGpu = "shared-gpu",
        SharedCore = "shared-core",
        GpuIpcBroken = "gpu-ipc-broken",
        WrongGpuArch = "wrong-gpu-arch",
        CpuOnlyFramework = "cpu-only-framework",
        WrongCpuArch = "wrong-cpu-arch",
        MissingLibrary = "missing-library",
        MissingModule = "missing-module",
        MixedMpi = "mixed-mpi",
        GpuMpiNotLinked = "gpu-mpi-not-linked",
        GpuMpiOff = "gpu-mpi-off",
        EnvironmentDrift = "environment-drift",
        NoMpi = "no-mpi",
        LargeCopy = "large-copy",
        IdleGpu = "idle-gpu",
        IdleNode = "idle-node",
        IdleCores = "idle-cores",
        MemoryNearLimit = "memory-near-limit",
        OversizedRequest = "oversized-request",
        Stalled = "stalled",
        Placeholder = "placeholder",
        NotChecked = "not-checked",
    }
}

/// All that a rule may read.
struct RuleInput<'a> {
    /// The job's options (`jobs`), the commands of its script (`calls`) and its `launches`.
    view: &'a JobView<'a>,
    site: &'a Site,
    /// What bash, Slurm, the module system and the binaries reported.
    facts: &'a Facts,
    outline: OnceCell<String>,
}

/// What the rules have reported so far, each finding with its place in the script.
#[derive(Default)]
struct Findings(Vec<(Finding, Option<Place>)>);

/// Runs every rule, and returns the findings in the order of their lines.
pub fn apply(view: &JobView, site: &Site, facts: &Facts) -> Vec<Finding> {
    let input = RuleInput { view, site, facts, outline: OnceCell::new() };
    let mut found = Findings::default();
    CHECKS.iter().for_each(|check| check(&input, &mut found));
    let mut findings: Vec<Finding> = Vec::new();
    let mut located: HashMap<String, usize> = HashMap::new();
    for (finding, place) in found.0 {
        let tries = located.entry(finding.rule.clone()).or_default();
        *tries += 1;
        let kept = || findings.iter().filter(|other| other.rule == finding.rule).count();
        if *tries > MOST_LOCATED || kept() >= MOST_OF_A_RULE {
            continue;
        }
        // A problem with the request as a whole is shown at the first directive.
        let start = view.directives.groups[0].first().filter(|_| finding.severity > Severity::Note);
        let first_directive =
            || Some(view.source.place(view.source.line_around(start?.span.start)));
        let finding = finding.at(place.or_else(first_directive).map(|place| place.location()));
        if !findings.iter().any(|earlier| is_repeat(earlier, &finding)) {
            findings.push(finding);
        }
    }
    // On a line that has an error, a note that something was not checked adds nothing.
    let broken: Vec<_> =
        findings.iter().filter(|it| it.severity == Severity::Error).map(|it| it.line).collect();
    findings.retain(|it| {
        it.rule != Rule::NotChecked.as_str() || it.line.is_none() || !broken.contains(&it.line)
    });
    findings.sort_by_key(|finding| (finding.line.is_none(), finding.line));
    findings
}

/// Whether two findings differ only in their numbers, as one mistake does in each round of a loop.
fn is_repeat(a: &Finding, b: &Finding) -> bool {
    let [a_text, b_text] =
        [a, b].map(|it| it.message.split(char::is_numeric).filter(|part| !part.is_empty()));
    (&a.rule, a.line, &a.file, a.severity) == (&b.rule, b.line, &b.file, b.severity)
        && a_text.eq(b_text)
}

impl Findings {
    /// Reports a finding, and returns it so that the caller can set its `corrected` line.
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

impl<'a> RuleInput<'a> {
    /// Returns `launch` on each node type that it may land on, or on one unknown node.
    fn steps(&self, launch: &'a Launch) -> Vec<StepOnNode<'a>> {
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
            .map(|node| StepOnNode { launch, job, node, inherits_cpus, confines_tasks })
            .collect()
    }

    /// The job as one text, which the patterns of `data/mistakes.toml` search.
    fn outline(&self) -> &str {
        self.outline.get_or_init(|| outline(self.view, self.facts))
    }

    /// Whether the job may reach its other nodes in a way that is not among its launches.
    fn starts_other_commands(&self) -> bool {
        MISTAKES.signs.starts_commands.is_match(self.outline())
    }

    /// Whether `sbatch --test-only` was asked and accepted the request.
    fn is_accepted_by_slurm(&self) -> bool {
        matches!(&self.facts.trial, Some(Ok(output)) if output.succeeded())
    }

    /// Returns `None` when Slurm's version is unknown.
    fn slurm_is_at_least(&self, year: u32, month: u32) -> Option<bool> {
        self.facts.slurm_version.map(|version| (version.year, version.month) >= (year, month))
    }

    fn srun_inherits_cpus(&self) -> bool {
        self.slurm_is_at_least(22, 5) != Some(true) || self.slurm_is_at_least(23, 11) == Some(true)
    }
}

/// Lowers `severity` to a note for a launch behind a condition that cannot be evaluated, since that
/// branch may be meant for another job or cluster.
fn severity_for(launch: &Launch, severity: Severity) -> Severity {
    if launch.call.certainty == Certainty::Alternative { Severity::Note } else { severity }
}
