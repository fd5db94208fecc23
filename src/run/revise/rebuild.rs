//! `resume --rebuild`: plans runs again from today's checkout, for the folders that they have.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::Reviser;
use super::commit::{Revision, commit, has_checkpoint};
use super::renewal::Renewal;
use super::written::{call_of, is_fixed, key_of, sweep_of};
use crate::build::{BuildMode, SourceUse};
use crate::diagnostic::{Result, console};
use crate::host::shell::quote;
use crate::host::{Digest, Sorting, secrets};
use crate::job::{StoredScript, names};
use crate::recipe::Recipe;
use crate::record::{Call, Record, Run};
use crate::run::chain::Earlier;
use crate::run::compose::Composer;
use crate::run::frozen_inputs::FrozenInputs;
use crate::run::grouping::can_be_task;
use crate::run::inputs::{InputKind, Places};
use crate::run::subject::{JobSoftware, Subject};
use crate::run::{Draft, PlannedPoint, RunOptions, Stdin, submit};
use crate::shape::Shape;

impl Reviser<'_> {
    pub(super) fn rebuild(&self, runs: &[&Run], all: &mut [Run]) -> Result<()> {
        let (first, call) = (runs[0], call_of(runs[0])?);
        let anew = format!("`sortie run {}` starts anew", quote(&first.record.job));
        let refuse = |run: &Run, why: String| error!("{} cannot be rebuilt: {why}", run.id());
        let root = self.root_of(first).ok_or_else(|| {
            let why = format!("its project {} is gone", call.root.display());
            refuse(first, why).hint("without `--rebuild`, it goes on with the code that it had")
        })?;
        let mut recipe =
            if call.is_command { Recipe::find_or_empty(&root) } else { Recipe::find(&root) }?;
        recipe.wants_debug_info = call.profiler.is_some();
        let folder = root.join(call.folder.strip_prefix(&call.root).unwrap_or(&call.folder));
        let mut workspace = self.workspace(first, recipe, &folder)?;
        let name = (!call.is_command).then_some(first.record.job.as_str());
        if name.is_some() && !workspace.job_names()?.contains(&first.record.job) {
            return Err(
                refuse(first, "the recipe no longer has its job".into()).hint("put the job back")
            );
        }
        // A run that is resumed is a job of its own, whatever the caller is inside.
        let held = workspace.allocation.take();
        let flags = self.options.flags_for(&first.record);
        let mut options = RunOptions::again(runs)?;
        options.sweep = sweep_of(runs, call, &flags);
        options.allow.extend(&self.options.allow);
        (options.strict, options.stdin) =
            (self.options.strict, call.has_stdin.then(|| stdin_of(first)));
        let mut planned = workspace.plan_job_in(None, name, &options.sweep, &options.arguments)?;
        workspace.allocation = held;
        let point_of = |run: &Run| {
            let mut point = run.record.point.clone();
            point.retain(|key, _| !is_fixed(key, &flags));
            key_of(&point)
        };
        let wanted =
            std::collections::HashSet::<_>::from_iter(runs.iter().map(|run| point_of(run)));
        planned.retain(|point| wanted.contains(&key_of(&point.point)));
        let places: HashMap<String, usize> =
            planned.iter().enumerate().map(|(at, it)| (key_of(&it.point), at)).collect();
        let mut order = Vec::new();
        for run in runs {
            let lacks_point =
                || refuse(run, "the recipe's sweep no longer has its point".into()).hint(&anew);
            let at = *places.get(&point_of(run)).ok_or_else(lacks_point)?;
            let is_further = order.iter().any(|(_, other, _)| *other == at);
            order.push((is_further, at, *run));
        }
        // The checks take one draft of each point, in the order of the points.
        order.order_by_key(|(is_further, at, _)| (*is_further, *at));
        workspace.add_profilers(&options, &mut planned)?;
        workspace.require_accounts(&planned)?;
        workspace.require_sbatch()?;
        workspace.require_profilers(&planned)?;
        // After the checkout has moved, its new runs go to another folder.
        let runs_folder = first.dir.parent().unwrap_or(&first.dir);
        let mut builder = workspace.builder(BuildMode::Build)?;
        builder.sources.usage = SourceUse::Recorded;
        builder.note_runs_folder(&root, runs_folder)?;
        let mut composer = Composer::new(&workspace, &options, builder);
        composer.inputs = FrozenInputs::new(runs_folder, composer.builder.own_folders(), false);
        composer.build(&planned)?;
        let mut drafts = Vec::new();
        for (is_further, at, run) in &order {
            let software = std::rc::Rc::clone(&composer.job_software[*at]);
            let subject = subject(run, &planned[*at], &software, &options.arguments)?;
            let call = Call { root: root.clone(), folder: folder.clone(), ..call.clone() };
            let record = lasting_part(&run.record, composer.blank_record(&planned[*at]), call);
            let mut draft = composer.draft(subject, record, options.stdin.as_ref())?;
            draft.record.repeat = if *is_further { 0 } else { 1 };
            if has_checkpoint(run, run.record.checkpoint())
                && !has_checkpoint(run, draft.record.checkpoint())
            {
                return Err(refuse(
                    run,
                    "today's `checkpoint` does not name the checkpoint that it has".into(),
                )
                .hint(format!("name it, or rename its files in {}; {anew}", run.dir.display())));
            }
            drafts.push(draft);
        }
        composer.require_sound(&drafts, &planned)?;
        submit::announce(&workspace, drafts.iter().map(|draft| &draft.record), false);
        composer.keep(&mut drafts);
        composer.builder.note_held(&root, drafts.iter().flat_map(|draft| &draft.record.holds))?;
        let (git, source) = composer.provenance(&drafts);
        let recipe =
            Some(secrets::mask(&workspace.recipe.text).into_owned()).filter(|it| !it.is_empty());
        let cluster = crate::slurm::default_cluster(workspace.environment);
        let revision = |(draft, (.., run)): (Draft, &(bool, usize, &'_ Run))| {
            let (script, inputs) = (Some(StoredScript(draft.script())), renewals(run, &draft));
            let mut grouping = run.record.grouping.clone();
            grouping.iter_mut().filter(|_| !can_be_task(&draft)).for_each(|it| it.round = None);
            let record = Record {
                grouping,
                repeat: run.record.repeat,
                point: run.record.point.clone(),
                source: source.clone(),
                recipe_digest: recipe.as_ref().map(|text| Digest::of_bytes(text.as_bytes())),
                cluster: run
                    .record
                    .cluster
                    .clone()
                    .or(cluster.clone())
                    .filter(|_| draft.record.scheduler.is_batch()),
                resumed_with: Some(flags.clone()).filter(|it| *it != Shape::default()),
                ..draft.record
            };
            console::note_once(match record.changes_since(&run.record).join(", ") {
                changes if changes.is_empty() => "the code and the inputs are as they were".into(),
                changes => format!("what changes: {changes}"),
            });
            (record, script, inputs)
        };
        let parts = Vec::from_iter(drafts.into_iter().zip(&order).map(revision));
        let revisions =
            parts.into_iter().zip(&order).map(|((record, script, inputs), (.., run))| {
                let recipe = recipe.clone().map(|text| (text, workspace.recipe.readers()));
                Revision { run, record, script, recipe, git: Some(git), inputs }
            });
        commit(revisions.collect(), Some(&composer.inputs), all, workspace.environment)
    }
}

/// `blank` with what makes a run the same run, whatever its code.
fn lasting_part(old: &Record, blank: Record, call: Call) -> Record {
    let old = old.clone();
    Record {
        id: old.id,
        repeat: old.repeat,
        project: old.project,
        created: old.created,
        sweep: old.sweep,
        sweep_size: old.sweep_size,
        token: old.token,
        submitter: old.submitter,
        folder: old.folder,
        checkout: old.checkout,
        without_siblings: old.without_siblings,
        is_depended_on: old.is_depended_on,
        note: old.note,
        call: Some(Arc::new(call)),
        ..blank
    }
}

/// The run keeps the runs that it depends on.
fn subject<'a>(
    run: &Run,
    planned: &'a PlannedPoint,
    software: &'a JobSoftware,
    arguments: &'a [String],
) -> Result<Subject<'a>> {
    let earlier = run.record.dependencies.iter().map(|dir| Run::open(dir));
    let passed = &earlier.collect::<Result<Vec<Run>>>()?;
    let is_new = |name: &&String| passed.iter().all(|it| it.record.job != **name);
    if let Some(name) = planned.job.depends_on.iter().find(is_new) {
        return Err(error!(
            "{} cannot be rebuilt: it was made without a run of `{name}`",
            run.id()
        )
        .at(planned.job.document.locate(&["depends_on", name]))
        .hint(format!("`sortie run {}` starts anew", quote(&run.record.job))));
    }
    let (place, earlier) = ((run.dir.clone(), run.record.repeat), Earlier { drafts: &[], passed });
    let subject = Subject::new(planned, software, place, arguments, earlier)?;
    Ok(Subject { dependencies: run.record.dependencies.clone(), ..subject })
}

/// The frozen copy of what the call had on its standard input, or else the run's own.
fn stdin_of(run: &Run) -> Stdin {
    let input = run.record.inputs.iter().find(|input| input.name == Path::new(names::STDIN));
    let is_copy = |file: &&PathBuf| {
        file.is_file() && Digest::of_file(file).ok() == input.and_then(|it| it.digest.clone())
    };
    Stdin::of_file(
        run.record.holds.iter().find(is_copy).cloned().unwrap_or(run.dir.join(names::STDIN)),
    )
}

/// The inputs of `draft` that may differ from those of `run`.
fn renewals(run: &Run, draft: &Draft) -> Vec<Renewal> {
    let (copies, places) = (&draft.plan.inputs.copies, Places::of(&draft.inputs));
    let renewal = |input: &crate::run::inputs::Input| {
        let to = input.to.clone();
        if !input.is_copied() {
            let is_link = !matches!(input.kind, InputKind::Own(_)) && !places.lie_above(&to);
            return is_link.then(|| Renewal::Link { from: input.from.clone(), to });
        }
        let digest =
            |record: &Record| Some(record.inputs.iter().find(|it| it.name == to)?.digest.clone());
        let own = copies.iter().find(|copy| copy.to == to).map(|copy| copy.from.clone());
        let gathered = || Some(copies.iter().find(|copy| copy.to == Path::new(""))?.from.join(&to));
        let from = own.or_else(gathered)?;
        // A template's digest is that of its text before it is filled in.
        let is_filled_alike =
            matches!(input.kind, InputKind::Copy) || run.record.holds.contains(&from);
        let is_same = digest(&run.record) == digest(&draft.record) && is_filled_alike;
        (!is_same).then_some(Renewal::Copy { from, to })
    };
    draft.inputs.iter().filter_map(renewal).collect()
}
