//! Turns planned points into drafts: each a script, a record and a list of inputs, still in memory.

use std::cell::OnceCell;
use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use indexmap::IndexMap;

use super::binding::Bound;
use super::inputs::{self, Input, Kind};
use super::program::{self, Linkage, Whereabouts};
use super::{Order, Planned, Workspace, standalone};
use crate::build::{Builder, Software};
use crate::diagnostic::{Error, Result, talk};
use crate::host::{Environment, Word, files, shell, unique_token};
use crate::job::{Host, Launch, MpiInUse, Script, Setup, names};
use crate::recipe::{Count, Filling, Job, Metric, Placeholders, Scalar};
use crate::record::{Outcome, PackageUsed, Record, Runs, SchedulerChoice};
use crate::site::SchedulerKind;
use crate::slurm::Client;

const LARGEST_TEMPLATE: u64 = 16 << 20;

#[derive(Default)]
pub struct Draft {
    pub dir: PathBuf,
    pub record: Record,
    pub script: String,
    pub(super) inputs: Vec<Input>,
}

pub(super) struct Composer<'a> {
    workspace: &'a Workspace<'a>,
    order: &'a Order,
    builder: Builder<'a>,
    /// For each planned point.
    stacks: Vec<Rc<Stack>>,
    linkages: HashMap<(PathBuf, Option<String>), Rc<Linkage>>,
    plugins: OnceCell<Option<Vec<String>>>,
    /// The warnings that were given, so that a sweep gives each once.
    said: Vec<String>,
    /// The script must run without sortie.
    is_standalone: bool,
}

/// The software of the points that share a target and its needs.
struct Stack {
    software: Software,
    /// `None` where the modules cannot be loaded.
    environment: Option<Environment>,
}

/// A point, and what is known of it before its script is written.
struct Subject<'a> {
    planned: &'a Planned,
    stack: &'a Stack,
    placeholders: Placeholders,
}

impl Subject<'_> {
    fn filling(&self) -> Filling<'_> {
        self.placeholders.filling(&self.planned.job.document)
    }
}

impl<'a> Composer<'a> {
    pub fn new(workspace: &'a Workspace<'a>, order: &'a Order, builder: Builder<'a>) -> Self {
        Self {
            workspace,
            order,
            builder,
            stacks: Vec::new(),
            linkages: HashMap::new(),
            plugins: OnceCell::new(),
            said: Vec::new(),
            is_standalone: false,
        }
    }

    /// Builds what the points need, after the checks that should not wait for a long build.
    pub fn build(&mut self, planned: &[Planned]) -> Result<()> {
        let mut checked = Vec::new();
        for Planned { job, .. } in planned {
            let subject = (&job.inputs, &job.templates, &job.before, &job.after);
            if checked.last() != Some(&subject) {
                self.check_early(job)?;
                checked.push(subject);
            }
        }
        let mut stacks: HashMap<_, Rc<Stack>> = HashMap::new();
        for Planned { job, target, .. } in planned {
            let key = (Rc::as_ptr(target), &job.needs.0, &job.modules.0);
            if !stacks.contains_key(&key) {
                let software =
                    self.builder.provide(target, &job.needs, &job.modules, &job.document)?;
                stacks
                    .insert(key, Rc::new(Stack { environment: software.environment(), software }));
            }
            self.stacks.push(Rc::clone(&stacks[&key]));
        }
        Ok(())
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
        for (key, bash) in [("before", &job.before), ("after", &job.after)] {
            bash.iter()
                .try_for_each(|bash| bash.check_syntax(environment))
                .map_err(|error| error.at(job.document.locate(&[key])))?;
        }
        for (key, list) in [("inputs", &job.inputs), ("templates", &job.templates)] {
            for written in list.iter().filter(|written| !written.contains(['{', '$'])) {
                let path = recipe.resolve_path(&Word::literal(written), environment);
                inputs::find(&path)
                    .map_err(|error| error.at(job.document.locate(&[key, written])))?;
            }
        }
        Ok(())
    }

    /// A draft for each repeat of each point, numbered after the runs in `folder`. The points of a
    /// job take turns, so that a slow hour does not fall on one of them.
    pub fn drafts(&mut self, planned: &[Planned], folder: &Path) -> Result<Vec<Draft>> {
        let mut drafts = Vec::new();
        let mut number = Runs::next_number(folder);
        let points: Vec<(&Planned, Rc<Stack>)> = planned.iter().zip(self.stacks.clone()).collect();
        for points in points.chunk_by(|a, b| a.0.job.name == b.0.job.name) {
            let repeats =
                self.order.sweep.repeat.or(points[0].0.job.repeat.map(u32::from)).unwrap_or(1);
            let batch = Record {
                project: self.workspace.recipe.name.clone(),
                site: self.workspace.site.name.clone(),
                created: jiff::Timestamp::now(),
                sortie_version: env!("CARGO_PKG_VERSION").to_owned(),
                batch: unique_token(),
                batch_size: points.len() * repeats as usize,
                ..Record::default()
            };
            for repeat in 1..=repeats {
                for (planned, stack) in points {
                    let id = Runs::id(&planned.job.name, number);
                    number += 1;
                    drafts.push(self.draft(
                        planned,
                        stack,
                        folder.join(&id),
                        Record { id, repeat, ..batch.clone() },
                    )?);
                }
            }
        }
        Ok(drafts)
    }

    /// The script of the one point that was built, to run in `dir` without sortie.
    pub fn standalone(mut self, planned: &Planned, dir: PathBuf) -> Result<String> {
        self.is_standalone = true;
        let stack = Rc::clone(&self.stacks[0]);
        if self.builder.dry_run && stack.software.packages.iter().any(|package| package.built) {
            talk::warn(
                &Error::new("the script names builds that do not exist yet")
                    .hint("run `sortie build` on the cluster, and print the script there"),
            );
        }
        let Workspace { recipe, site, .. } = self.workspace;
        let record =
            Record { project: recipe.name.clone(), site: site.name.clone(), ..Record::default() };
        Ok(self.draft(planned, &stack, dir, record)?.script)
    }

    fn draft(
        &mut self,
        planned: &Planned,
        stack: &Stack,
        dir: PathBuf,
        record: Record,
    ) -> Result<Draft> {
        let Planned { point, job, target } = planned;
        let (software, request) = (&stack.software, &target.request);
        let mut subject =
            Subject { planned, stack, placeholders: job_placeholders(planned, software, &dir)? };
        let mut inputs = self.inputs(&subject)?;
        let mut command = self.command(&subject)?;
        let mut setup = software.setup.clone();
        let linkage = self.find_program(&subject, &mut command, &mut inputs)?;
        let launcher = self.launcher(&subject, &linkage)?;
        let bound = Bound::of(planned, &launcher, &self.builder, self.is_standalone)?;
        bound.warnings.iter().for_each(|warning| self.warn_once(warning));
        // `{launcher}` depends on the program, and may still be one of its arguments.
        if job.placeholders().any(|name| name == "launcher") {
            subject.placeholders.set_words("launcher", bound.words.clone());
            command = self.command(&subject)?;
            self.find_program(&subject, &mut command, &mut inputs)?;
        }
        self.add_variables(&subject, &linkage, &mut setup)?;

        let filling = subject.filling();
        let host = self.host();
        let token = format!("sortie:{}", unique_token());
        let site = &self.workspace.site;
        let given_name =
            request.options.iter().find_map(|option| option.strip_prefix("--job-name="));
        let scheduler_name = given_name.map_or_else(
            || site.job_name(&format!("{}-{}", record.project, job.name).replace('$', "_")),
            str::to_owned,
        );
        let launcher = if job.launches() { launcher } else { Vec::new() };
        let project = software.project().filter(|_| job.placeholders().any(|name| name == "build"));
        let record = Record {
            job: job.name.clone(),
            point: point.clone(),
            outcome: Outcome {
                attempt: 1,
                scheduler_id: self.workspace.allocation.as_ref().map(|held| held.id.clone()),
                ..Outcome::default()
            },
            scheduler: match host {
                Host::Local => SchedulerChoice::Local,
                Host::Batch => SchedulerChoice::Slurm,
                Host::Allocation => SchedulerChoice::Allocation,
            },
            command: command.iter().map(Word::to_string).collect(),
            launcher: launcher.iter().map(Word::to_string).collect(),
            request: request.clone(),
            toolchain: software.toolchain.name.clone(),
            modules: software
                .loaded
                .as_ref()
                .map_or_else(|| setup.modules.names.clone(), |loaded| loaded.all.clone()),
            variables: setup.variables(),
            packages: software.packages.iter().map(describe_package).collect(),
            libraries: linkage.libraries.clone(),
            holds: software
                .packages
                .iter()
                .flat_map(|package| package.folders_in_store())
                .chain(bound.holds)
                .collect(),
            expectations: expectations(&subject)?,
            token,
            scheduler_name,
            ..record
        };
        let script = Script {
            title: title(&record),
            host,
            options: batch_options(&record, !self.is_standalone),
            dir: &dir,
            setup: &setup,
            build_stamp: project.map(|project| &project.stamp),
            before: job.before.as_ref().map(|bash| bash.fill(filling)).transpose()?,
            launcher: if job.launches() { &bound.words } else { &[] },
            probe: bound.probe.as_deref(),
            command: &command,
            after: job.after.as_ref().map(|bash| bash.fill(filling)).transpose()?,
        };
        let script = match self.is_standalone {
            true => script.standalone(&standalone::staging(&dir, &inputs), &bound.lines),
            false => script.render(),
        };
        Ok(Draft { script, dir, record, inputs })
    }

    fn host(&self) -> Host {
        match (self.workspace.site.scheduler, &self.workspace.allocation) {
            (SchedulerKind::Local, _) => Host::Local,
            (SchedulerKind::Slurm, None) => Host::Batch,
            (SchedulerKind::Slurm, Some(_)) => Host::Allocation,
        }
    }

    fn warn_once(&mut self, warning: &Error) {
        if !self.said.iter().any(|said| said == warning.message()) {
            self.said.push(warning.message().to_owned());
            talk::warn(warning);
        }
    }

    fn inputs(&self, subject: &Subject) -> Result<Vec<Input>> {
        let (job, recipe) = (&subject.planned.job, &self.workspace.recipe);
        let environment = subject.stack.environment.as_ref().unwrap_or(self.workspace.environment);
        let mut sources = Vec::new();
        for (key, list) in [("inputs", &job.inputs), ("templates", &job.templates)] {
            for written in list.iter() {
                let at_its_line = |error: Error| error.at(job.document.locate(&[key, written]));
                // A file may have a `$` or braces in its name.
                let as_written = Some(recipe.root.join(written))
                    .filter(|path| written.contains('$') && path.exists());
                for word in as_written.map_or_else(
                    || subject.filling().words(written),
                    |path| Ok(vec![Word::path(&path)]),
                )? {
                    let paths = match inputs::find(&recipe.resolve_path(&word, environment)) {
                        // It may come of a build or a module, which a dry run does without.
                        Err(_)
                            if self.builder.dry_run
                                && ["{package", "{prefix", "{build", "$"]
                                    .iter()
                                    .any(|sign| written.contains(sign)) =>
                        {
                            continue;
                        }
                        found => found.map_err(at_its_line)?,
                    };
                    for path in paths {
                        let kind = match key {
                            "templates" => {
                                Kind::Text(fill_template(&path, subject).map_err(at_its_line)?)
                            }
                            _ => Kind::Copy,
                        };
                        sources.push((path, kind));
                    }
                }
            }
        }
        inputs::arrange(sources, &recipe.root)
            .map_err(|error| error.at(job.document.locate(&["inputs"])))
    }

    fn command(&self, subject: &Subject) -> Result<Vec<Word>> {
        let job = &subject.planned.job;
        let own = job
            .command
            .as_ref()
            .filter(|_| !self.order.jobs.is_empty() || self.order.arguments.is_empty());
        let own = own.map(|command| command.words(subject.filling())).transpose();
        let mut words =
            own.map_err(|error| error.at(job.document.locate(&["command"])))?.unwrap_or_default();
        for argument in &self.order.arguments {
            words.push(subject.filling().verbatim(argument)?);
        }
        let sets_variable = words[0]
            .to_string()
            .split_once('=')
            .is_some_and(|(name, _)| shell::is_variable_name(name));
        if sets_variable {
            words.insert(0, Word::literal("env"));
        }
        Ok(words)
    }

    /// Makes sure that the job will find the command's program, and reads what that is linked to.
    fn find_program(
        &mut self,
        subject: &Subject,
        command: &mut [Word],
        inputs: &mut Vec<Input>,
    ) -> Result<Rc<Linkage>> {
        let (job, software) = (&subject.planned.job, &subject.stack.software);
        let is_unbuilt =
            self.builder.dry_run && software.packages.iter().any(|package| package.built);
        let (Some(environment), Some(name)) = (&subject.stack.environment, command[0].as_literal())
        else {
            return Ok(Rc::default());
        };
        let is_ad_hoc = self.order.jobs.is_empty() && !self.order.arguments.is_empty();
        let base = if is_ad_hoc { self.workspace.folder } else { &self.workspace.recipe.root };
        let path = match program::locate(name, inputs, software, environment, base) {
            Whereabouts::At(path) => path,
            Whereabouts::Built(path) => {
                command[0] = Word::path(&path);
                path
            }
            Whereabouts::Beside(path) if self.is_standalone => {
                if !is_ad_hoc {
                    command[0] = Word::path(&path);
                }
                path
            }
            // A program may find its libraries by its own place; a script is frozen as a copy.
            Whereabouts::Beside(path) => {
                let copy =
                    inputs::arrange(vec![(path.clone(), Kind::Copy)], &self.workspace.recipe.root)
                        .ok()
                        .map(|mut copy| copy.remove(0));
                match copy.filter(|copy| {
                    !crate::binary::is_elf(&path) && inputs.iter().all(|input| input.to != copy.to)
                }) {
                    Some(copy) => {
                        command[0] = Word::path(&copy.to).prefixed("./");
                        inputs.push(copy);
                    }
                    None => command[0] = Word::path(&path),
                }
                path
            }
            Whereabouts::Nowhere
                if is_unbuilt || job.before.is_some() || job.env.0.contains_key("PATH") =>
            {
                return Ok(Rc::default());
            }
            // A dry run does not fill the store.
            Whereabouts::Nowhere
                if self.builder.dry_run
                    && Path::new(name).starts_with(&self.builder.store.root) =>
            {
                return Ok(Rc::default());
            }
            // Compute nodes may have programs that a login node lacks.
            Whereabouts::Nowhere => {
                let (error, is_certain) = program::not_found(name, software, base);
                let error = error.at(job.document.locate(&["command"]).filter(|_| !is_ad_hoc));
                if is_certain && !self.builder.dry_run {
                    return Err(error);
                }
                self.warn_once(&error);
                return Ok(Rc::default());
            }
        };
        let key = (path, environment.get("LD_LIBRARY_PATH").map(str::to_owned));
        let linkage = self
            .linkages
            .entry(key)
            .or_insert_with_key(|(path, _)| Rc::new(Linkage::of(path, environment)));
        Ok(Rc::clone(linkage))
    }

    /// The MPI that the program is linked to counts for more than the one that is first on the path.
    fn launcher(&mut self, subject: &Subject, linkage: &Linkage) -> Result<Vec<Word>> {
        let (Planned { job, target, .. }, software) = (subject.planned, &subject.stack.software);
        let under_slurm = self.host() != Host::Local;
        let is_wanted = job.launches() || job.placeholders().any(|name| name == "launcher");
        if !is_wanted || (!under_slurm && target.request.ranks == 1) {
            return Ok(Vec::new());
        }
        let mpi = match &subject.stack.environment {
            Some(environment) => {
                self.builder.find_mpi(&software.toolchain, linkage.mpi, environment)?
            }
            None => MpiInUse::declared(&software.toolchain),
        };
        let can_ask = under_slurm && subject.stack.environment.is_some() && mpi.is_some();
        let ask = || Client::new(self.workspace.environment).mpi_plugins().ok();
        Launch {
            request: &target.request,
            under_slurm,
            configured: software.toolchain.launcher.as_ref().map(|words| words.as_slice()),
            mpi: mpi.as_ref(),
            needs_mpi: software.needs_mpi || linkage.mpi.is_some(),
            links_pmix: linkage.links_pmix(),
            plugins: can_ask.then(|| self.plugins.get_or_init(ask).as_deref()).flatten(),
            as_root: subject.stack.environment.is_some() && rustix::process::geteuid().is_root(),
        }
        .words()
    }

    fn add_variables(&self, subject: &Subject, linkage: &Linkage, setup: &mut Setup) -> Result<()> {
        let (Planned { job, target, .. }, software) = (subject.planned, &subject.stack.software);
        let mut defaults =
            vec![("OMP_NUM_THREADS", Word::literal(target.request.cpus_per_rank().to_string()))];
        // Switched on for a program that is not linked for it, GPU-aware MPI aborts at once.
        let is_linked_without =
            !software.needs_mpi && linkage.mpi.is_some() && !linkage.has_gpu_mpi;
        if let Some(mpi) = software
            .toolchain
            .mpi
            .as_ref()
            .filter(|_| target.request.gpus_per_node > 0 && !is_linked_without)
        {
            defaults
                .extend(mpi.env.iter().map(|(name, value)| (name.as_str(), Word::parse(value))));
        }
        for (name, value) in defaults {
            if !setup.sets(name) && !job.env.0.contains_key(name) {
                setup.set(name, value);
            }
        }
        for (name, value) in &job.env.0 {
            setup.set(name, subject.filling().scalar(value)?);
        }
        Ok(())
    }
}

pub(super) fn job_placeholders(
    Planned { job, target, .. }: &Planned,
    software: &Software,
    dir: &Path,
) -> Result<Placeholders> {
    let mut placeholders = software.placeholders.clone();
    placeholders.set_path("run", dir);
    placeholders.set("nodes", target.request.nodes);
    placeholders.set("ranks", target.request.ranks);
    placeholders
        .set("jobs", target.request.cpus_per_rank().saturating_mul(target.request.ranks_per_node));
    for (name, value) in &job.vars {
        let items = value
            .items()
            .iter()
            .map(|item| placeholders.filling(&job.document).word(&item.to_string()));
        let words = items.collect::<Result<_>>()?;
        placeholders.set_words(&format!("vars.{name}"), words);
    }
    Ok(placeholders)
}

fn fill_template(path: &Path, subject: &Subject) -> Result<String> {
    let text = files::read_text(path, LARGEST_TEMPLATE)?;
    Ok(subject.filling().verbatim(&text).map_err(|error| error.within(path.display()))?.to_string())
}

/// The job's metrics with their placeholders filled in, so that the record stands alone.
fn expectations(subject: &Subject) -> Result<IndexMap<String, Metric>> {
    let job = &subject.planned.job;
    let fill = |text: &str| Ok::<_, Error>(subject.filling().verbatim(text)?.to_string());
    let mut metrics = job.metric.clone();
    for (name, metric) in &mut metrics {
        metric.file = metric.file.as_deref().map(fill).transpose()?;
        if let Some(Scalar::Text(text)) = &metric.expect {
            let filled = fill(text)?;
            metric.expect = Some(
                serde_json::from_str(&filled)
                    .ok()
                    .filter(|_| filled != *text)
                    .unwrap_or(Scalar::Text(filled)),
            );
        }
        if let Some(Count::Placeholder(text)) = &metric.count {
            let number = fill(text)?.parse().map_err(|_| {
                Error::new(format!("`{text}` is not a whole number"))
                    .at(job.document.locate(&["metric", name, "count"]))
            })?;
            metric.count = Some(Count::Exactly(number));
        }
    }
    Ok(metrics)
}

fn describe_package(package: &crate::build::Installed) -> PackageUsed {
    let node = &package.node;
    PackageUsed {
        name: node.name.clone(),
        prefix: package.prefix.clone(),
        options: node.package.options.clone(),
    }
}

fn title(record: &Record) -> String {
    if record.id.is_empty() {
        return format!("Job {} of {}, for {}.", record.job, record.project, record.site);
    }
    let point = Some(record.point_label())
        .filter(|label| !label.is_empty())
        .map(|label| format!(" ({label})"));
    format!(
        "Run {}{} of {}, on {}. Written by sortie; it can be run again by hand.",
        record.id,
        point.unwrap_or_default(),
        record.project,
        record.site
    )
}

/// The request's options, with sortie's own where the user has not given them.
fn batch_options(record: &Record, is_run: bool) -> Vec<String> {
    let given = &record.request.options;
    let is_free = |own: &String| {
        own.split_once('=').is_some_and(|(name, _)| {
            !given.iter().any(|option| option.split('=').next() == Some(name))
        })
    };
    let name = Some(format!("--job-name={}", record.scheduler_name));
    let output = [
        format!("--output={}", names::OUTPUT),
        "--open-mode=append".to_owned(),
        format!("--comment={}", record.token),
    ];
    name.into_iter()
        .filter(is_free)
        .chain(given.iter().cloned())
        .chain(output.into_iter().filter(|own| is_run && is_free(own)))
        .collect()
}
