//! Checks the plans of drafts, and shows each finding at its key in the recipe.

use std::collections::HashSet;
use std::rc::Rc;

use super::compose::Composer;
use super::{Draft, PlannedPoint, RunOptions, Workspace};
use crate::build::BuildMode;
use crate::check::{self, COMMANDS, CheckContext, Checked, PlanPart, Rule};
use crate::diagnostic::{Error, Finding, Location, Result, Severity, console};
use crate::host::{Digest, Word};
use crate::recipe::Job;
use crate::record::Record;
use crate::slurm::overrides_a_script;

impl Workspace<'_> {
    /// What `check` finds in the distinct plans of `options`. Nothing is changed.
    pub fn check(&self, options: &RunOptions) -> Result<Checked> {
        let planned = self.plan(options)?;
        let mut composer =
            Composer::new(self, options, self.builder(BuildMode::Check)?.with_live_source());
        composer.build(&planned)?;
        let drafts = composer.drafts(&planned, self.next_number_in_dry_run())?;
        let checked = composer.check(&drafts, &planned, true)?;
        composer.refuse_if_strict().map(|()| checked)
    }
}

impl Composer<'_> {
    /// Says what is wrong with the drafts, notes aside, and fails if that stops the run.
    pub(super) fn require_sound(
        &mut self,
        drafts: &[Draft],
        planned: &[PlannedPoint],
    ) -> Result<()> {
        let checked = self.check(drafts, planned, false)?;
        stop_for(checked.findings, self.options.strict)?;
        self.refuse_if_strict()
    }

    /// With `asks_slurm`, Slurm is asked whether it would accept each request.
    fn check(
        &mut self,
        drafts: &[Draft],
        planned: &[PlannedPoint],
        asks_slurm: bool,
    ) -> Result<Checked> {
        self.warn_of_likely_mistakes(planned, drafts)?;
        let Workspace { site, recipe, folder, environment: of_caller, .. } = self.workspace;
        let (mut seen, mut reported, mut all) =
            (HashSet::new(), HashSet::new(), Checked::default());
        // What a dry run has found beside the plans is shown once, with the first of them.
        let mut beside_plans = self.findings.first().cloned();
        // The first repeats come in the order of the points.
        let firsts = drafts.iter().filter(|draft| draft.record.repeat == 1);
        let mut previous = None;
        for ((draft, PlannedPoint { job, .. }), provided) in
            firsts.zip(planned).zip(&self.job_software)
        {
            let Draft { record, plan, dir, .. } = draft;
            let is_like = |(other, of_other)| looks_the_same((draft, job), (other, of_other));
            if previous.replace((draft, job)).is_some_and(is_like)
                || !seen.insert(what_rules_see(draft, job))
            {
                continue;
            }
            let environment = provided.environment.as_ref().unwrap_or(of_caller);
            let is_allocation = record.scheduler.is_allocation();
            let context = CheckContext {
                site,
                environment: &environment.without(overrides_a_script),
                folders: vec![recipe.root.clone(), folder.to_path_buf()],
                sbatch: if is_allocation { &record.request.options } else { &[] },
                is_here: provided.environment.is_some() && site.is_here(),
                run_folder: Some(dir),
                tries_submission: asks_slurm && site.require_account(&record.request).is_ok(),
            };
            let (mut findings, reading) = check::plan(plan, &context);
            findings.extend(draft.findings.iter().map(|it| {
                (it.clone(), if it.file.is_some() { PlanPart::OtherFile } else { PlanPart::Whole })
            }));
            let allowed = [allowed_by(job)?, self.options.allow.clone()].concat();
            findings.retain(|(it, _)| {
                allowed.iter().all(|rule| rule.as_str() != it.rule)
                    && reported.insert((&job.name, it.rule.clone(), it.message.clone()))
            });
            let placed = findings.into_iter().map(|(it, part)| in_recipe(it, part, job, record));
            let findings = placed.chain(beside_plans.take()).collect();
            all.absorb(Checked { findings, reading, ..Checked::default() });
        }
        Ok(all)
    }

    /// The warnings that have no rule count under `--strict` too.
    fn refuse_if_strict(&self) -> Result<()> {
        let message = "`--strict` counts the warnings above as errors, so nothing was started";
        let has_warned = !self.warnings.is_empty() || self.builder.has_warned();
        if self.options.strict && has_warned { Err(Error::new(message)) } else { Ok(()) }
    }
}

/// Shows `findings`, notes aside, and fails if one is an error or, when `strict`, a warning.
pub(super) fn stop_for(findings: Vec<Finding>, strict: bool) -> Result<()> {
    stop_for_with(findings, strict, |rule| format!("add `allow = [\"{rule}\"]` to the job"))
}

/// As `stop_for`. `way_to_allow` says how a rule is allowed for good.
pub(super) fn stop_for_with(
    mut findings: Vec<Finding>,
    strict: bool,
    way_to_allow: impl Fn(&str) -> String,
) -> Result<()> {
    findings.retain(|finding| finding.severity > Severity::Note);
    findings.iter().for_each(|finding| console::rendered(&(finding.render() + "\n")));
    let stops = |it: &&Finding| strict || it.severity == Severity::Error;
    let Some(Finding { rule, .. }) = findings.iter().find(stops) else { return Ok(()) };
    let hint = format!("to run all the same, pass `--allow {rule}`, or {}", way_to_allow(rule));
    let error = Error::new("the checks stop this run, so nothing was started");
    Err(error.hint(hint).for_findings(findings))
}

pub(super) fn allowed_by(job: &Job) -> Result<Vec<Rule>> {
    let rule = |name: &String| {
        name.parse::<Rule>().map_err(|error| error.at(job.document.locate(&["allow", name])))
    };
    job.allow.iter().map(rule).collect()
}

/// The rules read the arguments of wrappers and interpreters, and of no other program.
fn words_that_rules_see(
    Draft { plan, may_be_script, .. }: &Draft,
) -> impl Iterator<Item = &[Word]> {
    let launch = &plan.launch;
    [&launch.command].into_iter().chain(&launch.restart).map(move |command| {
        let is_read = *may_be_script
            || launch.restart.is_some()
            || launch.container.is_some()
            || COMMANDS.reads_arguments_of(&command[0].to_string());
        &command[..if is_read { command.len() } else { 1 }]
    })
}

/// A quick way to find that two runs are alike in `what_rules_see`, as the neighbours in a sweep mostly are.
fn looks_the_same((a, of_a): (&Draft, &Job), (b, of_b): (&Draft, &Job)) -> bool {
    Rc::ptr_eq(&a.plan.setup, &b.plan.setup)
        && Rc::ptr_eq(&a.plan.launch.binding, &b.plan.launch.binding)
        && (&a.plan.before, &a.plan.after) == (&b.plan.before, &b.plan.after)
        && (&of_a.name, &of_a.allow, &a.findings) == (&of_b.name, &of_b.allow, &b.findings)
        && (&a.record.request, &a.record.container) == (&b.record.request, &b.record.container)
        && words_that_rules_see(a).eq(words_that_rules_see(b))
}

/// A digest of all that a rule can see of a run. Points that are alike in it are checked once.
fn what_rules_see(draft: &Draft, job: &Job) -> String {
    let (Draft { plan, record, .. }, mut digest) = (draft, Digest::default());
    let launch = &plan.launch;
    for words in words_that_rules_see(draft) {
        digest.add_all(words.iter().map(Word::to_string)).add("");
    }
    let texts = [plan.setup.for_script().to_owned(), Word::command_line(&launch.binding.words())];
    let texts = texts.iter().chain(&plan.before).chain(&plan.after);
    digest.add_all(texts.map(|text| text.replace(&record.id, "")));
    digest.add_all(record.request.options.iter().chain(job.allow.iter()).chain([&record.job]));
    digest.add(format!("{:?}", (&record.container, launch.ranks)));
    digest.add_all(draft.findings.iter().map(|finding| &finding.message)).hex()
}

/// Moves a finding from `part` of a plan to the key of the recipe that the part came from.
fn in_recipe(mut finding: Finding, part: PlanPart, job: &Job, record: &Record) -> Finding {
    let document = &job.document;
    let at = |path: &[&str]| document.has(path[0]).then(|| document.locate(path)).flatten();
    let place = match part {
        PlanPart::OtherFile => return finding,
        PlanPart::Bash { key, line } => line_of_bash(job, key, line),
        PlanPart::Variable(name) => {
            job.env.0.contains_key(&name).then(|| at(&["env", &name])).flatten()
        }
        PlanPart::Option(option) => {
            let name = option.split('=').next().unwrap_or(&option);
            let written = job.shape.sbatch.iter().find(|own| own.contains(name));
            written.and_then(|own| at(&["sbatch", own]))
        }
        PlanPart::Whole => None,
    };
    use Rule::*;
    let keys: &[&str] = match finding.rule.parse() {
        Ok(WrongGpuArch | CpuOnlyFramework) => &["gpu", "partition", "command"],
        Ok(EnvironmentDrift) => &["modules", "env", "command"],
        Ok(ReservedCore | MaskOnSharedNode | FarGpu | SharedCore | GpuIpcBroken) => {
            &["bind", "cores_per_rank"]
        }
        Ok(OverLimit | DoesNotFit | SiteRule | UnknownPartition) => {
            &["sbatch", "partition", "nodes"]
        }
        _ => &["command"],
    };
    let point = record.point_label();
    if !point.is_empty() {
        finding.message += &format!(" (with {point})");
    }
    finding.corrected = None;
    let place = place.or_else(|| keys.iter().find_map(|key| at(&[key])));
    finding.at(place.or_else(|| document.locate(&[])))
}

/// The place in the recipe of the `line` of the job's `key`, counted from 1.
fn line_of_bash(job: &Job, key: &str, line: usize) -> Option<Location> {
    let others = Vec::from_iter(job.document.keys().filter(|own| *own != key));
    let bash = job.document.without(&others);
    let text = bash.strings().into_iter().flat_map(|(_, text)| text.lines()).nth(line - 1)?;
    bash.locate_text(text.trim())
}
