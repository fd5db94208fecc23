//! Tells when a call is about to repeat a run that has passed, with nothing changed.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use regex::Regex;
use serde_json::json;

use super::unchanged::state_of;
use super::{Draft, Workspace};
use crate::diagnostic::console;
use crate::execute;
use crate::host::shell::quote;
use crate::host::{Digest, Environment};
use crate::record::{Record, Run, RunState, Runs, WatchKind, Watched};

/// So many of a job's latest sweeps are looked at.
const MOST_SWEEPS: usize = 5;

impl Draft {
    /// A digest of all that its job is told to do, which leaves out the contents of its files.
    pub(super) fn definition(&self) -> String {
        static RUN_NUMBER: LazyLock<Regex> =
            LazyLock::new(|| Regex::new(r"^/[^/\x22]*?-\d+\b").expect("this pattern is valid"));
        let Self { record: it, plan, dir, .. } = self;
        let request = (&it.request.step_options, it.request.ranks, it.request.cores_per_rank);
        let settings = json!([
            [&it.command, &it.restart, &it.launcher],
            [&plan.before, &plan.after],
            (&it.point, it.repeat, &it.vars, &it.variables, &it.shell_variables, &it.stdin),
            (&it.site, &it.request.partition, request, &it.toolchain, &it.modules),
            (Vec::from_iter(it.packages.iter().map(|it| &it.prefix)), &it.container, &it.python),
            (&it.project_copy, &it.expectations, &it.continuation, it.profiler_name()),
            Vec::from_iter(it.inputs.iter().map(|input| &input.name)),
        ]);
        // The folders of the run and of those before it differ from call to call.
        let (text, runs) = (settings.to_string(), dir.parent().unwrap_or(dir).to_string_lossy());
        let parts = text.split(&*runs).map(|part| RUN_NUMBER.replace(part, "").into_owned());
        Digest::default().add_all(parts).short()
    }
}

impl Workspace<'_> {
    /// Names the passed runs that `--from` could use in place of some of `drafts`.
    pub(super) fn mention_repeats(&self, drafts: &[Draft], project: &Runs, is_dry_run: bool) {
        let view = self.recipe.view(None, &self.site.lineage).ok().filter(|_| self.rerun.is_none());
        let Some(view) = view else { return };
        let strings = view.document.strings().into_iter();
        let needed =
            HashSet::<_>::from_iter(strings.filter(|it| it.0 == "depends_on").map(|it| it.1));
        let mut files = Files::default();
        let mut twins: HashMap<&Path, PathBuf> = HashMap::new();
        let mut found: Vec<(&[Draft], Vec<Run>, bool)> = Vec::new();
        for sweep in drafts.chunk_by(|a, b| a.record.sweep == b.record.sweep) {
            let job = sweep[0].record.job.as_str();
            if !needed.contains(job) {
                continue;
            }
            let refresh_in = (!is_dry_run).then_some(self.environment);
            let matches = |old: Vec<Run>| same_runs(sweep, old, &twins, &mut files, refresh_in);
            let mut sweeps = latest_sweeps(project, job).map(matches).enumerate();
            let Some((age, runs)) = sweeps.find_map(|(age, runs)| Some((age, runs?))) else {
                continue;
            };
            twins.extend(sweep.iter().zip(&runs).map(|(new, old)| (&*new.dir, old.dir.clone())));
            found.push((sweep, runs, age == 0));
        }
        // `--from` takes along the runs that its own were made of.
        let implied =
            found.iter().flat_map(|(_, runs, _)| runs).flat_map(|it| &it.record.dependencies);
        let implied = HashSet::<_>::from_iter(implied);
        for (sweep, runs, is_latest) in found.iter().filter(|it| !implied.contains(&it.1[0].dir)) {
            mention(&sweep[0].record, runs, *is_latest);
        }
    }
}

fn mention(new: &Record, runs: &[Run], is_latest: bool) {
    let (first, last) = (runs[0].id(), runs[runs.len() - 1].id());
    let (which, names) = match runs {
        [_] => (first.to_owned(), first.to_owned()),
        _ if is_latest && runs.len() == runs[0].record.sweep_size && !new.job.contains(',') => {
            (format!("{first} to {last}"), quote(&new.job).into_owned())
        }
        _ => (format!("{first} to {last}"), Vec::from_iter(runs.iter().map(Run::id)).join(",")),
    };
    let advice = match new.is_depended_on {
        true => format!("with `--from {names}` it is not run again"),
        false => format!("a job that depends on it can use that, with `--from {names}`"),
    };
    let job = &new.job;
    console::note(format!(
        "`{job}` has passed as {which}, and nothing has changed since; {advice}"
    ));
}

/// The latest sweeps of `job`, the newest first.
fn latest_sweeps<'a>(project: &'a Runs, job: &'a str) -> impl Iterator<Item = Vec<Run>> + 'a {
    let mut runs = project.latest_of(job).peekable();
    let next = move || {
        let mut sweep = vec![runs.next()?];
        while let Some(run) = runs.next_if(|run| run.record.sweep == sweep[0].record.sweep) {
            sweep.push(run);
        }
        Some(sweep)
    };
    std::iter::from_fn(next).take(MOST_SWEEPS)
}

/// For each of `new`, the run among `old` that has passed with the same job, if they all have one. `twins`
/// are those of the earlier drafts. With an `environment`, the records are brought up to date.
fn same_runs(
    new: &[Draft],
    mut old: Vec<Run>,
    twins: &HashMap<&Path, PathBuf>,
    files: &mut Files,
    environment: Option<&Environment>,
) -> Option<Vec<Run>> {
    let known =
        old.iter().enumerate().filter_map(|(at, it)| Some((it.record.definition.clone()?, at)));
    let known = HashMap::<_, _>::from_iter(known);
    let indices = new.iter().map(|draft| {
        let at = *known.get(&draft.definition())?;
        let earlier = draft.record.dependencies.iter().map(|dir| twins.get(&**dir).unwrap_or(dir));
        let record = &old[at].record;
        (earlier.eq(&record.dependencies) && files.are_same(&draft.record, record)).then_some(at)
    });
    let indices = indices.collect::<Option<Vec<_>>>()?;
    environment.inspect(|environment| execute::refresh(&mut old, environment));
    let passed = |at: usize| Some(old[at].clone()).filter(|run| run.state() == RunState::Passed);
    indices.into_iter().map(passed).collect()
}

/// The states of files that a dry run has not looked at.
#[derive(Default)]
struct Files(HashMap<(PathBuf, WatchKind), Option<String>>);

impl Files {
    fn state(&mut self, path: &Path, kind: WatchKind) -> Option<String> {
        self.0.entry((path.to_owned(), kind)).or_insert_with(|| state_of(path, kind)).clone()
    }

    fn are_same(&mut self, new: &Record, old: &Record) -> bool {
        let in_place = |it: &&Watched| !matches!(it.kind, WatchKind::Frozen | WatchKind::Awaited);
        let [watched, before] =
            [new, old].map(|it| Vec::from_iter(it.watched.iter().filter(in_place)));
        let mut inputs = new.inputs.iter().zip(&old.inputs).filter(|(_, old)| old.digest.is_some());
        watched.len() == before.len()
            && watched.iter().zip(before).all(|(new, old)| {
                new.path == old.path
                    && new.state.clone().or_else(|| self.state(&new.path, new.kind)) == old.state
            })
            && inputs.all(|(new, old)| {
                new.digest.clone().or_else(|| self.state(&new.from, WatchKind::Program))
                    == old.digest
            })
    }
}
