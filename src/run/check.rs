//! Checks the scripts of drafts as any other script, and shows each finding in the recipe.

use std::collections::HashSet;

use super::compose::Composer;
use super::{Draft, PlannedPoint, RunOptions, Workspace};
use crate::build::BuildMode;
use crate::check::{self, COMMANDS, CheckContext, Checked, Rule};
use crate::diagnostic::{Error, Finding, Location, Result, Severity, console};
use crate::host::{Digest, Word};
use crate::job::Script;
use crate::recipe::Job;
use crate::record::Record;
use crate::slurm::overrides_a_script;

impl Workspace<'_> {
    /// What `check` finds in each distinct script of `order`. Nothing is changed.
    pub fn check(&self, order: &RunOptions) -> Result<Vec<Checked>> {
        let planned = self.plan(order)?;
        let builder = self.builder(BuildMode::Check)?.with_live_source();
        let mut composer = Composer::new(self, order, builder);
        composer.build(&planned)?;
        let drafts = composer
            .drafts(&planned, &super::finding::runs_as_noted(&self.recipe.root, &self.config))?;
        let checked = self.check_drafts(&drafts, &planned, &composer, order, true)?;
        refuse_if_strict(&composer, order).map(|()| checked)
    }

    /// Says what is wrong with the drafts, notes aside, and fails if that stops the run.
    pub(super) fn vet(
        &self,
        drafts: &[Draft],
        planned: &[PlannedPoint],
        composer: &Composer,
        order: &RunOptions,
    ) -> Result<()> {
        let checked = self.check_drafts(drafts, planned, composer, order, false)?;
        stop_for(checked.into_iter().flat_map(|checked| checked.findings).collect(), order.strict)?;
        refuse_if_strict(composer, order)
    }

    fn check_drafts(
        &self,
        drafts: &[Draft],
        planned: &[PlannedPoint],
        composer: &Composer,
        order: &RunOptions,
        tries: bool,
    ) -> Result<Vec<Checked>> {
        let mut said = HashSet::new();
        let mut all = Vec::new();
        // The first repeats come in the order of the points.
        for (position, draft) in drafts.iter().filter(|draft| draft.record.repeat == 1).enumerate()
        {
            let Draft { record, plain_script: Some(script), dir, findings, .. } = draft else {
                continue;
            };
            let (job, environment) = (&planned[position].job, composer.environment_of(position));
            let setting = CheckContext {
                site: &self.site,
                environment: &environment.unwrap_or(self.environment).without(overrides_a_script),
                folders: vec![self.recipe.root.clone(), self.folder.to_owned()],
                // Inside an allocation the script has no directives.
                sbatch: if record.scheduler.is_allocation() {
                    &record.request.options
                } else {
                    &[]
                },
                is_here: environment.is_some() && self.site.is_here(),
                run_folder: Some(dir),
                tries_submission: tries && self.site.require_account(&record.request).is_ok(),
            };
            let mut checked = check::script("job.sh", script, &setting);
            checked.findings.extend(findings.iter().cloned());
            let allowed = allowed_by(job)?;
            let is_allowed = |finding: &Finding| {
                order.allow.iter().chain(&allowed).any(|rule| rule.as_str() == finding.rule)
            };
            let findings = checked.findings.into_iter().filter(|finding| !is_allowed(finding));
            // The launch that reports the placement repeats the job's own.
            let findings = findings
                .filter(|it| said.insert((job.name.clone(), it.rule.clone(), it.message.clone())));
            checked.findings =
                findings.map(|finding| in_recipe(finding, script, job, record)).collect();
            all.push(checked);
        }
        all.iter_mut()
            .take(1)
            .for_each(|first| first.findings.extend(composer.findings.first().cloned()));
        Ok(all)
    }
}

/// Shows `findings`, notes aside, and fails if one is an error or, when `strict`, a warning.
pub(super) fn stop_for(mut findings: Vec<Finding>, strict: bool) -> Result<()> {
    findings.retain(|finding| finding.severity > Severity::Note);
    findings.iter().for_each(|finding| console::rendered(&(finding.render() + "\n")));
    let Some(Finding { rule, .. }) =
        findings.iter().find(|it| strict || it.severity == Severity::Error)
    else {
        return Ok(());
    };
    let hint = format!(
        "to run all the same, pass `--allow {rule}`, or add `allow = [\"{rule}\"]` to the job"
    );
    Err(Error::new("the checks stop this run, so nothing was started")
        .hint(hint)
        .for_findings(findings))
}

fn allowed_by(job: &Job) -> Result<Vec<Rule>> {
    let rule = |name: &String| {
        name.parse::<Rule>().map_err(|error| error.at(job.document.locate(&["allow", name])))
    };
    job.allow.iter().map(rule).collect()
}

/// The warnings that have no rule count under `--strict` too.
fn refuse_if_strict(composer: &Composer, order: &RunOptions) -> Result<()> {
    match order.strict && (!composer.said.is_empty() || composer.builder.has_warned()) {
        true => Err(Error::new(
            "`--strict` counts the warnings above as errors, so nothing was started",
        )),
        false => Ok(()),
    }
}

/// All of a run that a rule can see. Points that are alike in it are checked once.
pub(super) fn likeness(
    script: &Script,
    record: &Record,
    job: &Job,
    findings: &[Finding],
    may_be_script: bool,
) -> String {
    let mut digest = Digest::default();
    let restart = script.supervision.restart.map(|(_, words)| words);
    for command in [script.command].into_iter().chain(restart) {
        let words = Vec::from_iter(command.iter().map(Word::to_string));
        // The rules read the arguments of wrappers and interpreters, and of no other program.
        let is_read = may_be_script
            || restart.is_some()
            || COMMANDS.reads_arguments_of(&words[0])
            || record.container.is_some();
        digest.add_all(&words[..if is_read { words.len() } else { 1 }]).add("");
    }
    let texts = [script.setup.for_script(), Word::command_line(script.launcher)];
    let texts = texts.iter().chain(&script.before).chain(&script.after);
    digest.add_all(texts.map(|text| text.replace(&record.id, "")));
    digest.add_all(record.request.options.iter().chain(job.allow.iter()).chain([&record.job]));
    digest.add(format!("{:?}", (&record.container, record.request.ranks, script.probe.is_some())));
    digest.add_all(findings.iter().map(|finding| &finding.message)).hex()
}

/// Moves a finding from the script, which is not on disk yet, to the key that it came of.
fn in_recipe(mut finding: Finding, script: &str, job: &Job, record: &Record) -> Finding {
    if finding.file.as_deref().is_some_and(|file| file != "job.sh") {
        return finding;
    }
    let line =
        finding.line.and_then(|line| script.lines().nth(line - 1)).unwrap_or_default().trim();
    let document = &job.document;
    let at = |path: &[&str]| document.has(path[0]).then(|| document.locate(path)).flatten();
    let in_bash = || {
        let scripts = document.strings().into_iter();
        scripts.filter(|(key, _)| ["before", "after"].contains(key)).find_map(|(key, bash)| {
            let (row, text) =
                bash.lines().enumerate().find(|(_, own)| !line.is_empty() && own.trim() == line)?;
            let start = at(&[key])?;
            // A string of several lines may start on the line after its quotes.
            let row = row + usize::from(start.text.trim_end().ends_with(['"', '\'']));
            let within = Location {
                line: start.line + row,
                text: text.into(),
                columns: 0..text.len(),
                ..start.clone()
            };
            Some(if start.text.contains(line) { start } else { within })
        })
    };
    let variable = line
        .strip_prefix("export ")
        .and_then(|rest| rest.split('=').next())
        .filter(|name| job.env.0.contains_key(*name));
    let option = line.strip_prefix("#SBATCH ").and_then(|option| {
        job.shape.sbatch.iter().find(|own| own.contains(option.split('=').next().unwrap_or(option)))
    });
    let keys: &[&str] = match finding.rule.parse() {
        Ok(Rule::WrongGpuArch) => &["gpu", "partition", "command"],
        Ok(Rule::EnvironmentDrift) => &["modules", "env", "command"],
        Ok(
            Rule::ReservedCore
            | Rule::MaskOnSharedNode
            | Rule::FarGpu
            | Rule::SharedCore
            | Rule::GpuIpcBroken,
        ) => &["bind", "cores_per_rank"],
        Ok(Rule::OverLimit | Rule::DoesNotFit | Rule::SiteRule | Rule::UnknownPartition) => {
            &["sbatch", "partition", "nodes"]
        }
        _ => &["command"],
    };
    let place: Option<Location> = in_bash()
        .or_else(|| at(&["env", variable?]))
        .or_else(|| at(&["sbatch", option?]))
        .or_else(|| keys.iter().find_map(|key| at(&[key])))
        .or_else(|| document.locate(&[]));
    let point = record.point_label();
    if !point.is_empty() {
        finding.message += &format!(" (with {point})");
    }
    finding.corrected = None;
    finding.at(place)
}
