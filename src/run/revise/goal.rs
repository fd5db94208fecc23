//! A new goal for a run that keeps its code: the numbers that the recipe has raised, and nothing else.

use std::cmp::Ordering;
use std::path::Path;
use std::sync::LazyLock;

use indexmap::IndexMap;
use regex::Regex;

use super::commit::{Revision, has_checkpoint};
use super::renewal::Renewal;
use super::written::WrittenJobs;
use super::{needs_rebuild, rebuild_hint};
use crate::diagnostic::{OkOrLog, Result, console};
use crate::host::{Digest, Word, files, glob};
use crate::job::Hook;
use crate::recipe::{Job, Metric, Placeholders, Scalar};
use crate::record::{Goal, Record, Run, RunState};
use crate::run::frozen_inputs::FrozenInputs;
use crate::run::inputs::{Input, InputKind};
use crate::run::rerun::keeping::keep_with_recipe;
use crate::run::subject::{add_vars, filled_metrics};

/// The keys of a job that a new goal may bring along. Any other needs `--rebuild`.
const TAKEN: [&str; 9] =
    ["metric", "until", "attempts", "vars", "time", "memory", "partition", "account", "allow"];
/// The keys in which the goal's number may be raised too.
const NUMBERED: [&str; 5] = ["command", "restart", "before", "after", "env"];
/// So many files of an input, of at most this size, are searched for the goal's number.
const MOST_SEARCHED: usize = 2000;
const LARGEST_SEARCHED: u64 = 4 << 20;

static NUMBER: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"\d+(?:\.\d+)?(?:[eE][-+]?\d+)?").expect("this pattern is valid"));

/// The metrics of today's recipe, and the one among them that the run is to go on for.
pub struct NewGoal {
    name: String,
    metrics: IndexMap<String, Metric>,
}

fn placeholders(record: &Record, job: &Job) -> Result<Placeholders> {
    let mut placeholders = Placeholders::default();
    for (name, words) in record.continuation.iter().flat_map(|it| &it.placeholders) {
        placeholders.set_words(name, words.iter().map(|word| Word::parse(word)).collect());
    }
    placeholders.set("nodes", record.request.nodes);
    placeholders.set("ranks", record.request.processes());
    placeholders.set_repeat(record.repeat);
    add_vars(job, placeholders)
}

/// The goal that `today` gives the run, unless it is the one that the run has, or has met.
pub fn new_goal(run: &Run, today: &WrittenJobs) -> Result<Option<NewGoal>> {
    let Some((job, name)) = today.find(run).and_then(|job| Some((job, job.until.as_ref()?))) else {
        return Ok(None);
    };
    job.validate_goal()?;
    let placeholders = placeholders(&run.record, job)?;
    let fill = |text: &str| Ok(placeholders.filling(&job.document).verbatim(text)?.to_string());
    let metrics = filled_metrics(&job.metric, &job.document, fill)?;
    let goal = Goal { name, metric: &metrics[name] };
    let has_passed = run.state_alone() == RunState::Passed;
    let old = run.record.expectations.get(name).map(|metric| Goal { name, metric });
    let is_same = old.is_some_and(|old| old.asks_the_same_as(goal))
        && (has_passed || run.record.goal().is_some_and(|old| old.name == name));
    let value = run.record.outcome.metrics.get(name).filter(|_| has_passed);
    if is_same || value.and_then(|it| goal.side_of(it)) == Some(Ordering::Equal) {
        return Ok(None);
    }
    let refuse = |why: String| {
        let anew = format!("`sortie run {}` starts anew", crate::host::shell::quote(&job.name));
        Err(error!("{} cannot be extended to {goal}: {why}", run.id()).hint(anew))
    };
    match value {
        Some(value) if goal.is_overshot(None, value) => refuse(format!("it is at {value} already")),
        _ if has_passed && !has_checkpoint(run, run.record.checkpoint()) => {
            refuse("it has left no checkpoint".into())
        }
        _ => Ok(Some(NewGoal { name: name.clone(), metrics })),
    }
}

/// The goal's old and new numbers.
struct Raised(Vec<(f64, f64)>);

impl Raised {
    /// Whether `new` is `old`, with none but such numbers changed.
    fn explains(&self, old: &str, new: &str) -> bool {
        let mut pairs = NUMBER.find_iter(old).zip(NUMBER.find_iter(new));
        NUMBER.split(old).eq(NUMBER.split(new))
            && pairs.all(|(old, new)| {
                let numbers = old.as_str().parse().ok().zip(new.as_str().parse().ok());
                old.as_str() == new.as_str() || numbers.is_some_and(|pair| self.0.contains(&pair))
            })
    }

    fn mentions_in(&self, text: &str) -> usize {
        let numbers = NUMBER.find_iter(text).filter_map(|it| it.as_str().parse::<f64>().ok());
        numbers.filter(|number| self.0.iter().any(|(_, new)| new == number)).count()
    }
}

/// Gives the run `goal`, with the words, variables and templates that follow from it in `today`.
pub fn extend(
    revision: &mut Revision,
    goal: NewGoal,
    [stored, today]: [&WrittenJobs; 2],
    frozen: &mut FrozenInputs,
) -> Result<()> {
    let (run, NewGoal { name, metrics }) = (revision.run, goal);
    let jobs = [stored.job_of(run)?, today.job_of(run)?];
    let targets = |all: &IndexMap<String, Metric>| {
        all.get(&name).map(|metric| Goal { name: &name, metric }.targets())
    };
    let [old, new] =
        [&run.record.expectations, &metrics].map(|all| targets(all).unwrap_or_default());
    let pairs = old
        .into_iter()
        .flatten()
        .flat_map(|old| new.into_iter().flatten().map(move |new| (old, new)));
    let raised = Raised(pairs.filter(|(old, new)| old != new).collect());
    if let Some(key) = other_change(jobs, [stored, today], &name, &raised)? {
        return Err(needs_rebuild(run, format!("its goal has changed, and so has `{key}`")));
    }
    let fillings = [placeholders(&run.record, jobs[0])?, placeholders(&run.record, jobs[1])?];
    change_script(revision, jobs, &fillings)?;
    change_inputs(revision, (jobs, &fillings), today, &raised, frozen)?;
    let (record, recipe) = (&mut revision.record, &today.workspace.recipe);
    if let Some(continuation) = &mut record.continuation {
        continuation.attempts = jobs[1].attempts.map_or(continuation.attempts, u32::from);
        continuation.until = Some(name);
    }
    (record.expectations, record.vars) = (metrics, jobs[1].vars.clone());
    record.definition = None;
    record.kept = keep_with_recipe(run, &today.text).ok_or_log().flatten();
    record.recipe_digest = Some(Digest::of_bytes(recipe.text.as_bytes()));
    revision.recipe = Some((recipe.text.clone(), recipe.readers()));
    let goal = record.goal().map(|goal| goal.to_string()).unwrap_or_default();
    console::note_once(format!(
        "the goal is now {goal}; the code and the inputs stay as they were, and `--rebuild` takes today's"
    ));
    Ok(())
}

/// A key that has changed in another way than by the goal.
fn other_change(
    jobs: [&Job; 2],
    recipes: [&WrittenJobs; 2],
    goal: &str,
    raised: &Raised,
) -> Result<Option<String>> {
    let text = |table: &toml::Table, key: &str| {
        table.get(key).map(ToString::to_string).unwrap_or_default()
    };
    let [old, new]: [toml::Table; 2] = [jobs[0].document.decode()?, jobs[1].document.decode()?];
    let has_changed = |key: &&String| match key.as_str() {
        key if NUMBERED.contains(&key) => !raised.explains(&text(&old, key), &text(&new, key)),
        key => !TAKEN.contains(&key) && old.get(key) != new.get(key),
    };
    let of_job = old.keys().chain(new.keys()).find(has_changed).cloned();
    let of_goal =
        new.get("metric").and_then(|it| it.get(goal)).map(ToString::to_string).unwrap_or_default();
    let var = jobs[0].vars.keys().find(|name| {
        let [old, new] =
            jobs.map(|job| job.vars.get(*name).map(Scalar::to_string).unwrap_or_default());
        !of_goal.contains(&format!("{{vars.{name}}}")) && !raised.explains(&old, &new)
    });
    let [old, new]: [toml::Table; 2] =
        [recipes[0].view.document.decode()?, recipes[1].view.document.decode()?];
    let table =
        ["build", "package", "toolchain"].into_iter().find(|key| old.get(*key) != new.get(*key));
    Ok(of_job.or(var.map(|name| format!("vars.{name}"))).or(table.map(|key| format!("[{key}]"))))
}

fn change_script(
    revision: &mut Revision,
    jobs: [&Job; 2],
    placeholders: &[Placeholders; 2],
) -> Result<()> {
    let fillings = [0, 1].map(|at| placeholders[at].filling(&jobs[at].document));
    let call = revision.record.call.clone().unwrap_or_default();
    for (key, is_restart) in [("`command`", false), ("`restart`", true)] {
        let words = |at: usize| {
            let written = if is_restart { &jobs[at].restart } else { &jobs[at].command };
            let Some(written) = written.as_ref().filter(|_| is_restart || !call.is_command) else {
                return Ok(Vec::new());
            };
            let typed = call.arguments.iter().map(|word| fillings[at].verbatim(word));
            written
                .words(fillings[at])?
                .into_iter()
                .map(Ok)
                .chain(typed)
                .collect::<Result<Vec<_>>>()
        };
        let (old, new) = (words(0)?, words(1)?);
        let first = old.iter().zip(&new).take_while(|(old, new)| old == new).count();
        if old != new {
            revision.amend(key, |script| {
                script.change_arguments(is_restart, &old[first..], &new[first..])
            })?;
            let kept = if is_restart {
                &mut revision.record.restart
            } else {
                &mut revision.record.command
            };
            kept.truncate(kept.len().saturating_sub(old.len() - first));
            kept.extend(new[first..].iter().map(Word::to_string));
        }
    }
    let hooks = [
        ("`before`", Hook::Before, jobs.map(|job| job.before.as_ref())),
        ("`after`", Hook::After, jobs.map(|job| job.after.as_ref())),
    ];
    for (key, hook, written) in hooks {
        let [Some(old), Some(new)] = written else { continue };
        let (old, new) = (old.fill(fillings[0])?, new.fill(fillings[1])?);
        if old != new {
            revision.amend(key, |script| script.change_hook(hook, &old, &new))?;
        }
    }
    for ((name, old), new) in
        jobs[0].env.0.iter().filter_map(|it| Some((it, jobs[1].env.0.get(it.0)?)))
    {
        let (old, new) = (fillings[0].scalar(old)?, fillings[1].scalar(new)?);
        if old != new {
            revision.amend(name, |script| script.change_variable(name, &old, &new))?;
            revision.record.variables.insert(name.clone(), new.to_string());
        }
    }
    Ok(())
}

/// Fills the templates anew, and refuses a goal that has been written into another input.
fn change_inputs(
    revision: &mut Revision,
    (jobs, placeholders): ([&Job; 2], &[Placeholders; 2]),
    today: &WrittenJobs,
    raised: &Raised,
    frozen: &mut FrozenInputs,
) -> Result<()> {
    let (run, workspace) = (revision.run, &today.workspace);
    let made_in = run.record.call.as_ref().map_or(Path::new(""), |call| &call.root);
    let live = |from: &Path| workspace.recipe.root.join(from.strip_prefix(made_in).unwrap_or(from));
    let mut of_paths = placeholders[1].clone();
    of_paths.set_path("source", &workspace.recipe.root);
    let mut templates = Vec::new();
    for entry in jobs[1].templates.iter() {
        for word in of_paths.filling(&jobs[1].document).words(&entry.from)? {
            let pattern = workspace.recipe.resolve_path(&word, workspace.environment);
            templates.extend(glob::matching(&pattern).into_iter().chain([pattern]));
        }
    }
    for input in run.record.inputs.iter().filter(|input| input.digest.is_some()) {
        let (from, name) = (live(&input.from), input.name.display());
        let is_template = templates.contains(&from);
        let text = is_template.then(|| frozen.template(&from).ok().map(str::to_owned)).flatten();
        let text = text.filter(|it| Some(Digest::of_bytes(it.as_bytes())) == input.digest);
        let Some(text) = text else {
            if (is_template && jobs[0].vars != jobs[1].vars)
                || has_new_number(&from, &run.dir.join(&input.name), raised)
            {
                return Err(needs_rebuild(
                    run,
                    format!("its goal has changed, and so has its input `{name}`"),
                ));
            }
            continue;
        };
        let fill = |at: usize| placeholders[at].filling(&jobs[at].document).verbatim(&text);
        let (old, new) = (fill(0)?.to_string(), fill(1)?.to_string());
        if old == new {
            continue;
        }
        let is_old = |file: &&std::path::PathBuf| {
            file.is_file() && files::read_text(file, old.len() as u64).is_ok_and(|it| it == old)
        };
        let was = run.record.holds.iter().find(is_old);
        let was = was.ok_or_else(|| {
            needs_rebuild(run, format!("its template `{name}` cannot be filled in again"))
        })?;
        let (filled, mut noted) =
            (Input::new(from, input.name.clone(), InputKind::Template(new)), Record::default());
        let copy = frozen.copies_for(&[filled], &mut noted)?.remove(0);
        if !revision.record.holds.contains(&copy.from) {
            revision.amend("template", |script| script.change_input(was, &copy.from))?;
            revision.record.holds.retain(|it| it != was);
            revision.record.watched.retain(|it| it.path != *was);
            revision.record.holds.extend(noted.holds);
            revision.record.watched.extend(noted.watched);
        }
        revision.inputs.push(Renewal::Copy { from: copy.from, to: copy.to });
    }
    match run.record.project_copy.as_ref().filter(|it| has_new_number(&live(&it.original), &it.frozen, raised)) {
        Some(_) => Err(error!("{} cannot be resumed: its goal has changed, and so has that number in a file of its project", run.id())
            .hint(rebuild_hint(run))),
        None => Ok(()),
    }
}

/// Whether a file at or under `now` has the goal's new number more often than its copy under `then`.
fn has_new_number(now: &Path, then: &Path, raised: &Raised) -> bool {
    let mentions = |file: &Path| {
        files::read_text(file, LARGEST_SEARCHED).ok().map(|it| raised.mentions_in(&it))
    };
    let entries = walkdir::WalkDir::new(then).into_iter().flatten().take(MOST_SEARCHED);
    let mut copies =
        entries.filter(|it| it.file_type().is_file() && it.file_name() != crate::recipe::FILE_NAME);
    copies.any(|copy| {
        let inner = copy.path().strip_prefix(then).unwrap_or(Path::new(""));
        let original: std::path::PathBuf = now.join(inner).components().collect();
        mentions(copy.path()).zip(mentions(&original)).is_some_and(|(then, now)| now > then)
    })
}
