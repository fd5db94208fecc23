//! Turns planned points into drafts: each a script, a record and a list of inputs, still in memory.

use std::cell::{OnceCell, RefCell};
use std::collections::hash_map::{Entry, HashMap};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use super::binding::Bound;
use super::check::likeness;
use super::container::Containers;
use super::frozen_inputs::FrozenInputs;
use super::inputs::{self, Finder, Input, Kind};
use super::program::Linkage;
use super::subject::{Stack, Subject};
use super::unchanged::{States, Uses};
use super::{PlannedPoint, ProjectBuilder, RunOptions, Stdin, Workspace, options, standalone};
use crate::build::BuildTarget;
use crate::check::{command_with_checked_pipes, with_checked_pipes};
use crate::diagnostic::{Error, Finding, Result, console};
use crate::host::{Environment, Word, unique_token};
use crate::job::{Inputs, Script, Supervision, names};
use crate::recipe::{Bind, CommandLine, Job};
use crate::record::{Abort, GitState, Outcome, Record, Runs, WatchKind, note_siblings};
use crate::shape::JobHost;

pub struct Draft {
    pub dir: PathBuf,
    pub record: Record,
    pub script: String,
    /// For the first run of a pack, the script of the job that they share.
    pub pack_script: Option<String>,
    /// The script without what would hide the program from the checks: its monitor, its profiler,
    /// and the shell in front of its container or its standard input. `None` if an earlier draft is alike.
    pub(super) plain_script: Option<String>,
    pub(super) inputs: Vec<Input>,
    /// What is wrong with its container or its program, and does not show in the script.
    pub(super) findings: Vec<Finding>,
}

pub(super) struct Composer<'a> {
    pub workspace: &'a Workspace<'a>,
    pub order: &'a RunOptions,
    pub builder: ProjectBuilder<'a>,
    /// For each planned point.
    pub stacks: Vec<Rc<Stack>>,
    pub inputs: FrozenInputs,
    pub states: States,
    /// Whether a job is given the frozen source.
    pub uses_source: bool,
    /// What git said of the project, where none of it is frozen but the inputs.
    pub git: GitState,
    /// What a dry run has found wrong beside the scripts.
    pub findings: Vec<Finding>,
    pub linkages: HashMap<(PathBuf, Option<String>), Rc<Linkage>>,
    /// By the path of a program: whether it provably has no MPI.
    pub lacks_mpi: HashMap<PathBuf, bool>,
    pub python_installs: RefCell<super::python::Installs>,
    pub containers: Containers,
    pub plugins: OnceCell<Option<Vec<String>>>,
    /// The store's copy of this program.
    sortie: OnceCell<PathBuf>,
    /// Neighbouring points of a sweep are mostly bound alike.
    last_bound: Option<(BindingKey, Rc<Bound>)>,
    /// The warnings that were given, so that a sweep gives each once.
    pub said: Vec<String>,
    /// What the checks can see of each draft so far.
    drafted: std::collections::HashSet<String>,
    /// The script must run without sortie.
    pub is_standalone: bool,
}

type BindingKey = (*const BuildTarget, Bind, Vec<Word>, bool);

impl<'a> Composer<'a> {
    pub fn new(
        workspace: &'a Workspace<'a>,
        order: &'a RunOptions,
        builder: ProjectBuilder<'a>,
    ) -> Self {
        Self {
            workspace,
            order,
            inputs: FrozenInputs::new(
                &workspace.runs_folder(),
                builder.own_folders(),
                builder.is_dry_run(),
            ),
            builder,
            stacks: Vec::new(),
            states: States::default(),
            uses_source: false,
            git: GitState::default(),
            findings: Vec::new(),
            linkages: HashMap::new(),
            lacks_mpi: HashMap::new(),
            python_installs: RefCell::default(),
            containers: Containers::default(),
            plugins: OnceCell::new(),
            sortie: OnceCell::new(),
            last_bound: None,
            said: Vec::new(),
            drafted: Default::default(),
            is_standalone: false,
        }
    }

    /// Builds what the points need, after the checks that should not wait for a long build.
    pub fn build(&mut self, planned: &[PlannedPoint]) -> Result<()> {
        let mut checked = Vec::new();
        for PlannedPoint { job, .. } in planned {
            let subject = (job.files(), &job.command, &job.restart, &job.before, &job.after);
            if checked.last() != Some(&subject) {
                self.check_early(job)?;
                checked.push(subject);
            }
        }
        self.freeze(planned)?;
        super::building::prepare(&mut self.builder, self.order, planned)?;
        let mut stacks: HashMap<_, Rc<Stack>> = HashMap::new();
        for PlannedPoint { job, target, .. } in planned {
            let key = (Rc::as_ptr(target), &job.needs.0, &job.modules.0);
            let stack = match stacks.entry(key) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(new) => {
                    let software =
                        self.builder.provide(target, &job.needs, &job.modules, &job.document)?;
                    new.insert(Rc::new(Stack { environment: software.environment(), software }))
                }
            };
            self.stacks.push(Rc::clone(stack));
        }
        self.make_sources()
    }

    /// The variables of a planned point's job, where its modules could be loaded.
    pub fn environment_of(&self, point: usize) -> Option<&Environment> {
        self.stacks[point].environment.as_ref()
    }

    fn check_early(&self, job: &Job) -> Result<()> {
        let Workspace { recipe, environment, .. } = self.workspace;
        if job.command.is_none() && self.order.arguments.is_empty() {
            return Err(Error::new(format!("job `{}` has no `command`", job.name))
                .at(job.document.locate(&[]))
                .hint("add one, or give it after `--`"));
        }
        for (key, command) in [("command", &job.command), ("restart", &job.restart)] {
            let mut own = command.iter().filter(|_| !self.order.is_ad_hoc());
            own.try_for_each(CommandLine::refuse_shell_operators)
                .map_err(|error| error.at(job.document.locate(&[key])))?;
        }
        for (key, bash) in [("before", &job.before), ("after", &job.after)] {
            bash.iter()
                .try_for_each(|bash| bash.check_syntax(environment))
                .map_err(|error| error.at(job.document.locate(&[key])))?;
        }
        for (key, list) in job.files() {
            for written in list.iter().map(|it| &it.from).filter(|it| !it.contains(['{', '$'])) {
                let path = recipe.resolve_path(&Word::literal(written), environment);
                inputs::find(&path)
                    .map_err(|error| error.at(job.document.locate(&[key, written])))?;
            }
        }
        Ok(())
    }

    /// A draft for each repeat of each point, numbered after the runs of `project`. The points of a
    /// job take turns, so that a slow hour does not fall on one of them.
    pub fn drafts(&mut self, planned: &[PlannedPoint], project: &Runs) -> Result<Vec<Draft>> {
        let folder = self.workspace.runs_folder();
        let mut drafts: Vec<Draft> = Vec::new();
        let mut numbers = project.next_number(&folder)..;
        let mut stacks = self.stacks.clone().into_iter();
        let created = jiff::Timestamp::now();
        for points in planned.chunk_by(|a, b| a.job.name == b.job.name) {
            let job = &points[0].job;
            let stacks: Vec<Rc<Stack>> = stacks.by_ref().take(points.len()).collect();
            let asked = self.order.sweep.repeat.filter(|_| self.is_named(job, planned));
            let repeats = asked.or(job.repeat.map(u32::from)).unwrap_or(1);
            let batch = Record {
                project: self.workspace.recipe.name.clone(),
                site: self.workspace.site.name.clone(),
                site_recognised: self.workspace.site.is_recognised(),
                created,
                sortie_version: env!("CARGO_PKG_VERSION").to_owned(),
                batch: unique_token(),
                batch_size: points.len() * repeats as usize,
                is_depended_on: planned
                    .iter()
                    .any(|later| later.job.depends_on.contains(&job.name)),
                ..Record::default()
            };
            let arguments =
                if self.is_named(job, planned) { self.order.arguments.as_slice() } else { &[] };
            let first = drafts.len();
            for repeat in 1..=repeats {
                for ((point, stack), number) in points.iter().zip(&stacks).zip(&mut numbers) {
                    let id = Runs::id(&job.name, number);
                    let subject =
                        Subject::new(point, stack, folder.join(&id), arguments, &drafts[..first])?;
                    let (record, stdin) =
                        (Record { id, repeat, ..batch.clone() }, self.given_stdin(point, planned));
                    drafts.push(self.draft(subject, record, stdin)?);
                }
            }
            note_siblings(&mut Vec::from_iter(drafts[first..].iter_mut().map(|it| &mut it.record)));
            self.warn_of_doubts(points, &drafts[first..], planned)?;
            if job.pack && self.host().is_batch() && batch.batch_size > 1 {
                self.workspace.pack(points, &mut drafts[first..], &self.frozen_sortie()?)?;
            }
        }
        Ok(drafts)
    }

    /// Whether the user asked for `job`, rather than for one that depends on it.
    pub fn is_named(&self, job: &Job, planned: &[PlannedPoint]) -> bool {
        self.order.jobs.contains(&job.name)
            || planned.last().is_some_and(|last| last.job.name == job.name)
    }

    /// The call's standard input, if `point` is to get it. One that a calling script has too may be
    /// that script's own, so it takes the place of no `stdin` and reaches a recipe's job only as a file.
    pub(super) fn given_stdin(
        &self,
        point: &PlannedPoint,
        planned: &[PlannedPoint],
    ) -> Option<&'a Stdin> {
        let order: &'a RunOptions = self.order;
        let is_meant = |given: &&Stdin| {
            !given.is_inherited
                || (point.job.stdin.is_none() && (order.is_ad_hoc() || !given.is_copy()))
        };
        order.stdin.as_ref().filter(is_meant).filter(|_| self.is_named(&point.job, planned))
    }

    fn frozen_sortie(&self) -> Result<PathBuf> {
        if let Some(known) = self.sortie.get() {
            return Ok(known.clone());
        }
        let copy = self.builder.store().frozen_sortie(self.builder.is_dry_run())?;
        Ok(self.sortie.get_or_init(|| copy).clone())
    }

    /// The script of the one point that was built, to run in `dir` without sortie.
    pub fn standalone(mut self, planned: &PlannedPoint, dir: PathBuf) -> Result<String> {
        let stack = Rc::clone(&self.stacks[0]);
        if self.builder.is_dry_run() && stack.software.packages.iter().any(|package| package.built)
        {
            console::warn(
                &Error::new("the script names builds that do not exist yet")
                    .hint("run `sortie build` on the cluster, and print the script there"),
            );
        }
        let Workspace { recipe, site, .. } = self.workspace;
        let record =
            Record { project: recipe.name.clone(), site: site.name.clone(), ..Record::default() };
        if let Some(earlier) = planned.job.depends_on.first() {
            return Err(Error::new(format!("a script of its own cannot wait for job `{earlier}`"))
                .at(planned.job.document.locate(&["depends_on"]))
                .hint("use `sortie run` for a chain"));
        }
        let stdin = self.given_stdin(planned, std::slice::from_ref(planned));
        if stdin.is_some_and(|it| it.is_copy() && !it.is_inherited) {
            return Err(Error::new("a script cannot read what came through a pipe")
                .hint("save it in a file, and give that with `<`"));
        }
        let subject = Subject::new(planned, &stack, dir, &self.order.arguments, &[])?;
        Ok(self.draft(subject, record, stdin.filter(|it| !it.is_copy()))?.script)
    }

    fn draft(
        &mut self,
        mut subject: Subject,
        record: Record,
        stdin: Option<&Stdin>,
    ) -> Result<Draft> {
        let (planned, stack) = (subject.planned, subject.stack);
        let PlannedPoint { point, job, target, .. } = planned;
        let (software, request) = (&stack.software, &target.request);
        let own_command = job.command.as_ref().filter(|_| !self.order.is_ad_hoc());
        let environment = stack.environment.as_ref();
        let mut finder = Finder::new(
            self.workspace,
            planned,
            &subject.placeholders,
            environment,
            &mut self.inputs,
        );
        let mut inputs = finder.all(self.builder.is_dry_run())?;
        let stdin = match stdin {
            // A script of its own reads the user's file where it lies.
            Some(given) if self.is_standalone => Some(given.path.clone()),
            given => finder.stdin_or(given, &mut inputs, self.builder.is_dry_run())?,
        };
        let mut command = subject.command("command", own_command)?;
        let mut setup = software.setup.clone();
        let linkage = self.find_host_program(&subject, &mut command, &mut inputs)?;
        let container = self.contain(&subject, &command[0], &inputs)?;
        let linkage = container.as_ref().map_or(linkage, |it| Rc::clone(&it.linkage));
        let mut launcher = self.launcher(&subject, &linkage)?;
        container.iter().for_each(|container| container.adapt(&mut launcher));
        let bound = self.bound(planned, &launcher)?;
        // `{launcher}` depends on the program, and may still be one of its arguments.
        if job.placeholders().any(|name| name == "launcher") {
            subject.placeholders.set_words("launcher", bound.words.clone());
            command = subject.command("command", own_command)?;
            self.find_host_program(&subject, &mut command, &mut inputs)?;
        }
        let python_folders = self.python_folders(
            planned,
            &command,
            environment.unwrap_or(self.workspace.environment),
        );
        self.adapt_command(&subject, &launcher, &mut command, &mut inputs)?;
        let mut restart = job
            .restart
            .as_ref()
            .map(|restart| subject.command("restart", Some(restart)))
            .transpose()?;
        if let Some(restart) = &mut restart {
            self.find_host_program(&subject, restart, &mut inputs)?;
        }
        subject.add_variables(&linkage, &mut setup)?;
        if !self.is_standalone {
            setup.python_path =
                python_folders.into_iter().filter_map(|it| self.path_of(it)).collect();
        }
        let profiling = self.profiling(&subject, &launcher, &command[0], container.as_deref())?;
        let continuation = subject.continuation()?;
        // Elsewhere the supervisor sees to chains, and to the next attempt.
        let is_batch = self.host().is_batch();
        let asks_first = continuation.is_some() || (is_batch && !subject.dependencies.is_empty());
        let asks_last = is_batch && (continuation.is_some() || record.is_depended_on);
        let sortie = (!self.is_standalone).then(|| self.frozen_sortie()).transpose()?;

        let filling = subject.filling();
        let host = self.host();
        let token = crate::execute::Submission::new_token();
        let site = &self.workspace.site;
        let given_name = request.option("job-name");
        let scheduler_name = given_name.map_or_else(
            || site.job_name(&format!("{}-{}", record.project, job.name).replace('$', "_")),
            str::to_owned,
        );
        let launcher = if job.launches() { launcher } else { Vec::new() };
        let project = software.project().filter(|_| job.placeholders().any(|name| name == "build"));
        let mut record = Record {
            job: job.name.clone(),
            point: point.clone(),
            case: job.case.clone(),
            outcome: Outcome {
                attempt: 1,
                scheduler_id: self.workspace.allocation.as_ref().map(|held| held.id.clone()),
                ..Outcome::default()
            },
            scheduler: host,
            command: command.iter().map(Word::to_string).collect(),
            restart: restart.iter().flatten().map(Word::to_string).collect(),
            launcher: launcher.iter().map(Word::to_string).collect(),
            request: request.clone(),
            toolchain: software.toolchain.name.clone(),
            modules: software
                .loaded
                .as_ref()
                .map_or_else(|| setup.modules.names.clone(), |loaded| loaded.all.clone())
                .into(),
            variables: setup.variables(),
            vars: job.vars.clone(),
            packages: software.packages.iter().map(|it| self.describe_package(it)).collect(),
            libraries: linkage.libraries.clone().into(),
            holds: software
                .packages
                .iter()
                .flat_map(|package| package.folders_in_store())
                .chain(bound.holds.clone())
                .chain(sortie.as_deref().and_then(Path::parent).map(Path::to_owned))
                .collect(),
            expectations: subject.expectations()?,
            launches_itself: !job.launches(),
            stdin,
            scaling: job.scaling,
            dependencies: subject.dependencies.clone(),
            queue_limit: request
                .partition
                .as_deref()
                .and_then(|name| site.partition(name)?.max_jobs),
            continuation,
            container: container.as_ref().map(|container| container.image.clone()),
            profiler: profiling.as_ref().map(|it| it.used.clone()),
            token,
            scheduler_name,
            ..record
        };
        let before = job.before.as_ref().map(|bash| bash.fill(filling)).transpose()?;
        let after = job.after.as_ref().map(|bash| bash.fill(filling)).transpose()?;
        let templates = inputs.iter().filter_map(|it| {
            if let Kind::Template(text) = &it.kind { Some(text.as_str()) } else { None }
        });
        let templates: String = templates.collect();
        let mut copies = Vec::new();
        if !self.is_standalone {
            copies = self.copies_of(planned, &inputs, &mut record)?;
            let commands: Vec<&[Word]> =
                [&command].into_iter().chain(&restart).map(Vec::as_slice).collect();
            let bash: Vec<&str> = before.iter().chain(&after).map(String::as_str).collect();
            let uses =
                Uses { commands: &commands, bash: &bash, templates: &templates, setup: &setup };
            self.watch_all(&subject, &uses, &inputs, &linkage, &mut record)?;
        }
        let checks_data =
            record.watched.iter().any(|it| matches!(it.kind, WatchKind::Data | WatchKind::Awaited));
        let checks = !record.watched.is_empty()
            || !record.packages.is_empty()
            || record.inputs.iter().any(|input| input.digest.is_none())
            || record.continuation.is_some();
        let mut findings = container.as_ref().map(|it| it.findings.clone()).unwrap_or_default();
        findings.extend(self.missing_mpi(&subject, &command, &inputs));
        let checked_command = command_with_checked_pipes(&command);
        let checked_restart = restart.as_deref().map(command_with_checked_pipes);
        let checkpoint = record.continuation.as_ref().and_then(|it| it.checkpoint.as_deref());
        let mut script = Script {
            title: title(&record),
            host,
            options: options::for_batch(&record, (!self.is_standalone).then_some(names::OUTPUT)),
            dir: &subject.dir,
            setup: &setup,
            build_stamp: project.map(|project| &project.stamp),
            inputs: Inputs {
                copies,
                awaited: inputs
                    .iter()
                    .filter(|it| it.is_awaited)
                    .map(|it| (&*it.from, &*it.to))
                    .collect(),
                checkpoint,
            },
            is_tied_to_dir: templates.contains(&*subject.dir.to_string_lossy()),
            monitor: None,
            abort_variables: Abort::variables().collect(),
            before,
            launcher: if job.launches() { &bound.words } else { &[] },
            probe: bound.probe.as_deref(),
            container: container.as_ref().map(|it| it.words()).unwrap_or_default(),
            image_stamp: container.as_ref().and_then(|it| it.stamp.as_ref()),
            command: &command,
            stdin: None,
            ranks: request.ranks,
            after,
            profiling: None,
            supervision: Supervision {
                at_start: sortie.as_deref().filter(|_| asks_first),
                at_end: sortie.as_deref().filter(|_| asks_last),
                check_at_start: sortie.as_deref().filter(|_| checks),
                check_at_end: sortie.as_deref().filter(|_| checks_data),
                warning: job.signal,
                restart: checkpoint.zip(restart.as_deref()),
            },
        };
        let may_be_script = linkage.is_script
            || command[0]
                .as_literal()
                .is_none_or(|name| name.contains('/') && linkage.libraries.is_empty());
        let is_new = self.drafted.insert(likeness(&script, &record, job, &findings, may_be_script));
        let plain_script = is_new.then(|| script.render());
        script.before = script.before.as_deref().map(with_checked_pipes);
        script.after = script.after.as_deref().map(with_checked_pipes);
        (script.command, script.supervision.restart) =
            (&checked_command, checkpoint.zip(checked_restart.as_deref()));
        (script.monitor, script.stdin) = (sortie.as_deref(), record.stdin.as_deref());
        script.container = container.iter().flat_map(|it| it.carrying(&subject, &setup)).collect();
        script.profiling = profiling.as_ref();
        let script = match self.is_standalone {
            true => script.standalone(&standalone::staging(&subject.dir, &inputs), &bound.lines),
            false => script.render(),
        };
        Ok(Draft {
            script,
            plain_script,
            pack_script: None,
            dir: subject.dir,
            record,
            inputs,
            findings,
        })
    }

    fn bound(&mut self, planned: &PlannedPoint, launcher: &[Word]) -> Result<Rc<Bound>> {
        let PlannedPoint { job, target, .. } = planned;
        let key = (Rc::as_ptr(target), job.bind.clone(), launcher.to_vec(), job.launches());
        if let Some((_, bound)) = self.last_bound.as_ref().filter(|(last, _)| *last == key) {
            return Ok(Rc::clone(bound));
        }
        let bound = Rc::new(Bound::of(planned, launcher, &self.builder, self.is_standalone)?);
        bound.warnings.iter().for_each(|warning| self.warn_once(warning));
        self.last_bound = Some((key, Rc::clone(&bound)));
        Ok(bound)
    }

    pub fn host(&self) -> JobHost {
        match (self.workspace.site.has_slurm(), &self.workspace.allocation) {
            (false, _) => JobHost::Local,
            (true, None) => JobHost::Batch,
            (true, Some(_)) => JobHost::Allocation,
        }
    }

    pub fn warn_once(&mut self, warning: &Error) {
        if !self.said.iter().any(|said| said == warning.message()) {
            self.said.push(warning.message().to_owned());
            console::warn(warning);
        }
    }
}

fn title(record: &Record) -> String {
    if record.id.is_empty() {
        return format!("Job {} of {}, for {}.", record.job, record.project, record.site);
    }

    format!(
        "Run {} of {}, on {}. Written by sortie; it can be run again by hand.",
        record.label(),
        record.project,
        record.site
    )
}
