//! Gives runs another request, goal or code before `resume` submits them again.

mod commit;
mod goal;
mod leftovers;
mod rebuild;
mod renewal;
mod request;
mod written;

use std::path::Path;

use indexmap::IndexMap;

use super::frozen_inputs::FrozenInputs;
use super::{Workspace, submit};
use crate::check::Rule;
use crate::diagnostic::text::count;
use crate::diagnostic::{Error, Result, console};
use crate::execute;
use crate::host::shell::quote;
use crate::host::{Environment, files, secrets};
use crate::job::{StoredScript, names};
use crate::record::{Record, Run, RunState, Runs};
use crate::shape::Shape;
use crate::site::{Config, Site, SiteCatalogue};
use commit::Revision;
pub(super) use commit::finish;
use written::WrittenJobs;

/// What `sortie resume` was asked for, and where.
pub struct ResumeOptions<'a> {
    /// Only its time, memory, partition and account are set.
    pub flags: Shape,
    pub rebuild: bool,
    pub allow: Vec<Rule>,
    pub strict: bool,
    pub environment: &'a Environment,
    /// Where the user is.
    pub folder: &'a Path,
    /// The site that the user has named.
    pub site: Option<&'a str>,
}

impl ResumeOptions<'_> {
    pub(super) fn has_flags(&self) -> bool {
        self.flags != Shape::default()
    }

    /// The flags of this call, over those of the calls that have resumed the run before.
    fn flags_for(&self, record: &Record) -> Shape {
        record.resumed_with.clone().unwrap_or_default().under(&self.flags)
    }

    /// The site that `run` was made for. Its profile may lie in the project's folder `root`.
    fn site_of(&self, run: &Run, root: &Path, config: &Config) -> Result<Site> {
        let name = run.record.site.as_str();
        let site = |choice| SiteCatalogue::open(config, self.environment, root, &[]).site(choice);
        match site(self.site.or(config.default_site())) {
            Ok(site) if site.name == name => Ok(site),
            _ => site(Some(name)).map_err(|error| {
                let attempt = format!("{} was made for the site `{name}`", run.id());
                error.within(attempt).hint("give its profile with `--site FILE`")
            }),
        }
    }
}

/// The refusal of a change that the run's own code cannot follow.
fn needs_rebuild(run: &Run, why: impl std::fmt::Display) -> Error {
    error!("{} cannot be resumed: {why}", run.id()).hint(rebuild_hint(run))
}

pub(super) fn rebuild_hint(run: &Run) -> String {
    let anew = format!("`sortie run {}` starts it anew", quote(&run.record.job));
    match run.record.script.is_some() || run.record.pack.is_some() || run.record.call.is_none() {
        true => anew,
        false => format!(
            "`sortie resume --rebuild {}` goes on with today's code and inputs, and {anew}",
            quote(run.id())
        ),
    }
}

/// Whether `resume` would submit the run as it is.
pub(super) fn is_unfinished(run: &Run) -> bool {
    (run.has_ended() && run.state_alone() != RunState::Passed) || execute::is_deferred(run)
}

/// Changes those of the `chosen` runs that `options` or a new goal concern. None is submitted, and one
/// that had passed is left as failed.
pub(super) fn revise(runs: &mut [Run], chosen: &[usize], options: &ResumeOptions) -> Result<()> {
    let is_asked = options.rebuild || options.has_flags();
    let may_change = |at: &&usize| is_asked || runs[**at].record.checkpoint().is_some();
    let mut groups: IndexMap<_, Vec<usize>> = IndexMap::new();
    for at in chosen.iter().filter(may_change) {
        let record = &runs[*at].record;
        let key = (record.sweep.clone(), record.recipe_digest.clone(), options.flags_for(record));
        groups.entry(key).or_default().push(*at);
    }
    if !groups.is_empty() {
        execute::refresh(runs, options.environment);
    }
    let all_chosen = Vec::from_iter(chosen.iter().map(|at| runs[*at].dir.clone()));
    for mut group in groups.into_values() {
        group.retain(|at| runs[*at].has_ended() || execute::is_deferred(&runs[*at]));
        let members = Vec::from_iter(group.iter().map(|at| runs[*at].clone()));
        let members = Vec::from_iter(&members);
        if !members.is_empty() {
            Reviser { options, config: Config::load(options.environment)?, chosen: &all_chosen }
                .revise(&members, runs)?;
        }
    }
    Ok(())
}

/// Revises the runs of one sweep.
struct Reviser<'a> {
    options: &'a ResumeOptions<'a>,
    config: Config,
    /// The folders of all the runs that the call has named.
    chosen: &'a [std::path::PathBuf],
}

impl Reviser<'_> {
    fn revise(&self, members: &[&Run], all: &mut [Run]) -> Result<()> {
        let today = self.recipe_with_new_goals(members)?;
        let goal_of = |run: &Run| today.as_ref().map_or(Ok(None), |it| goal::new_goal(run, it));
        let mut concerned = Vec::new();
        for run in members {
            if run.record.goal().is_some()
                && today.as_ref().is_some_and(|it| it.find(run).is_none())
            {
                console::note_once(format!(
                    "the recipe's `{}` no longer has the point of each run, so those keep their goals; a goal that `vary` sets cannot be raised, but one in `cases` can",
                    run.record.job
                ));
            }
            // Today's recipe comes whole with `--rebuild`, whatever its goal.
            let goal =
                if self.options.rebuild && is_unfinished(run) { None } else { goal_of(run)? };
            let is_asked = self.options.rebuild || self.options.has_flags();
            if goal.is_some() || (is_asked && is_unfinished(run)) {
                concerned.push((*run, goal));
            }
        }
        let Some((first, _)) = concerned.first() else { return Ok(()) };
        let runs = Vec::from_iter(concerned.iter().map(|(run, _)| *run));
        super::resume::require_ended(&runs, self.options.environment)?;
        self.require_suited(first)?;
        self.look_after_users(&runs, all)?;
        if self.options.rebuild {
            return self.rebuild(&runs, all);
        }
        if first.record.script.is_some() {
            return self.revise_scripts(&runs, all);
        }
        let stored = self.stored_recipe(&runs)?;
        let mut inputs = FrozenInputs::new(&first.dir.with_file_name(""), &[], false);
        let (mut revisions, mut requests) = (Vec::new(), request::Requests::default());
        for (run, goal) in concerned {
            let script = StoredScript(files::read_text(&run.dir.join(names::SCRIPT), 64 << 20)?);
            commit::require_unchanged(run, &Run::open(&run.dir)?)?;
            let (mut revision, old) = (Revision::of(run, Some(script)), stored.job_of(run)?);
            let mut job = old;
            if let Some((goal, today)) = goal.zip(today.as_ref()) {
                job = today.job_of(run)?;
                goal::extend(&mut revision, goal, [&stored, today], &mut inputs)?;
            }
            let flags = self.options.flags_for(&run.record);
            if self.options.has_flags() || job.shape.under(&flags) != old.shape.under(&flags) {
                requests.change(&mut revision, job, &flags, &stored)?;
            }
            revision.record.resumed_with = Some(flags).filter(|it| *it != Shape::default());
            revision.take_options()?;
            revisions.push(revision);
        }
        submit::announce(&stored.workspace, revisions.iter().map(|it| &it.record), false);
        commit::commit(revisions, Some(&inputs), all, self.options.environment)
    }

    fn require_suited(&self, run: &Run) -> Result<()> {
        let (record, flags, id) = (&run.record, &self.options.flags, run.id());
        let anew = format!("`sortie run {}`", quote(&record.job));
        let only_time = Shape { time: flags.time, ..Shape::default() };
        match () {
            () if record.pack.is_some() => Err(error!("{id} is in a pack, whose runs share one job and its script")
                .hint(format!("a plain `sortie resume` runs it again as it was; {anew} takes the flags and today's code"))),
            () if record.script.is_some() && self.options.rebuild => Err(error!("{id} is a script of your own, so sortie has nothing to rebuild")
                .hint(format!("{anew} submits it as it is now, and it finds its files where it left them"))),
            () if record.scheduler.is_allocation() && !self.options.rebuild => {
                Err(needs_rebuild(run, "it was made inside an allocation"))
            }
            () if !record.scheduler.is_under_slurm() && *flags != only_time => Err(error!("{id} runs on this machine, where only its time can be limited")
                .hint("leave out `--memory`, `--partition` and `--account`")),
            () => Ok(()),
        }
    }

    /// A run that has passed may have been built upon, or compared with.
    fn look_after_users(&self, runs: &[&Run], all: &[Run]) -> Result<()> {
        let passed = Vec::from_iter(runs.iter().filter(|it| it.state_alone() == RunState::Passed));
        let Some(first) = passed.first() else { return Ok(()) };
        let is_left_behind = |other: &&Run| {
            other.record.sweep == first.record.sweep && !self.chosen.contains(&other.dir)
        };
        if let Some(other) =
            all.iter().find(is_left_behind).filter(|_| first.record.compares_with_siblings())
        {
            return Err(error!(
                "{} is compared with {}, which would stay at the old goal",
                first.id(),
                other.id()
            )
            .hint(format!(
                "extend them together, with `sortie resume {}`",
                quote(&first.record.job)
            )));
        }
        let folder = first.dir.with_file_name("");
        let others = Runs::dirs_in(&folder).filter(|dir| Run::may_be_at(dir));
        let mut users = Vec::from_iter(others.filter_map(|dir| Run::open(&dir).ok()));
        users.retain(|it| {
            it.record.sweep != first.record.sweep && passed.iter().any(|run| it.needs(run))
        });
        let used = |user: &Run| passed.iter().find(|run| user.needs(run)).unwrap_or(first).id();
        let is_open = |user: &&Run| !user.has_ended() || user.may_have_changed();
        let mut open = Vec::from_iter(users.iter().filter(is_open).cloned());
        execute::refresh(&mut open, self.options.environment);
        if let Some(user) = open.iter().find(|user| !user.has_ended()) {
            return Err(error!(
                "{} cannot be extended: {} uses its results, and has not ended",
                used(user),
                user.id()
            )
            .hint(format!("wait for it, or end it with `sortie cancel {}`", quote(user.id()))));
        }
        users.retain(|user| user.state() == RunState::Passed);
        if let Some(user) = users.iter().max_by_key(|user| user.record.created) {
            let more = (users.len() > 1)
                .then(|| format!(", like {}", count(users.len() - 1, "other run")));
            let from = if first.record.sweep_size > 1 { &first.record.job } else { used(user) };
            console::note(format!(
                "{} rests on what {} had at its old goal{}; once that has passed again, `sortie run {} --from {}` uses its new results",
                user.id(),
                used(user),
                more.unwrap_or_default(),
                quote(&user.record.job),
                quote(from)
            ));
        }
        Ok(())
    }

    fn revise_scripts(&self, runs: &[&Run], all: &mut [Run]) -> Result<()> {
        let flags = self.options.flags_for(&runs[0].record);
        let folder = runs[0].work_folder();
        let recipe = crate::recipe::Recipe::new(folder, Default::default())?;
        let workspace = self.workspace(runs[0], recipe, folder)?;
        let options = flags.as_sbatch_options();
        let request = workspace.request_of_stored_script(runs[0], &options, &self.options.allow)?;
        let revisions = runs.iter().map(|run| {
            let mut revision = Revision::of(run, None);
            let record = &mut revision.record;
            (record.request, record.resumed_with) = (request.clone(), Some(flags.clone()));
            record.script.iter_mut().for_each(|script| script.options.clone_from(&options));
            secrets::mask_words(&mut record.request.options);
            revision
        });
        let revisions = Vec::from_iter(revisions);
        submit::announce(&workspace, revisions.iter().map(|it| &it.record), false);
        commit::commit(revisions, None, all, self.options.environment)
    }

    fn workspace<'w>(
        &'w self,
        run: &Run,
        recipe: crate::recipe::Recipe,
        folder: &'w Path,
    ) -> Result<Workspace<'w>> {
        let site = self.options.site_of(run, &recipe.root, &self.config)?;
        Ok(Workspace::new(recipe, site, self.config.clone(), self.options.environment, folder))
    }

    /// Today's recipe, if it may hold other goals than `runs` have. A mistake in it must not keep a run
    /// from going on as it was.
    fn recipe_with_new_goals(&self, runs: &[&Run]) -> Result<Option<WrittenJobs<'_>>> {
        let first = runs[0];
        let root = self.root_of(first).filter(|_| first.record.checkpoint().is_some());
        match root.map(|root| self.todays_recipe(runs, &root)) {
            Some(Err(error)) if !self.options.rebuild => {
                console::warn(&error.within("the recipe is not looked at for a new goal"));
                Ok(None)
            }
            other => Ok(other.transpose()?.flatten()),
        }
    }
}
