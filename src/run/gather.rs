//! Finds out all that a run's plan depends on: its files, its program, and how that is launched.

use std::path::PathBuf;
use std::rc::Rc;

use super::PlannedPoint;
use super::compose::Composer;
use super::indirect_mpi::IndirectMpi;
use super::inputs::{Finder, Input, links_to_awaited};
use super::python::import_path::PythonFolder;
use super::python::used::PythonChoice;
use super::stdin::Stdin;
use super::subject::Subject;
use super::unchanged::Uses;
use crate::binary::is_told_to_load_pmix;
use crate::check::Rule;
use crate::container::Container;
use crate::diagnostic::{Error, Finding, OkOrLog, Result, Severity};
use crate::host::Word;
use crate::job::{
    Binding, BindingChoice, InputCopy, Launcher, LauncherChoice, MpiInUse, ProgramLinkage,
    Rendezvous, SharedSetup,
};
use crate::node::Topology;
use crate::profiler::Profiling;
use crate::recipe::{Bash, Bind, Pack};
use crate::record::Record;
use crate::shape::{Framework, Request};
use crate::site::{MpiKind, Site};
use crate::slurm::Client;

/// What `gather` has found out about one run. Its plan follows from these without any further I/O.
pub struct RunFacts {
    pub inputs: Vec<Input>,
    pub copies: Vec<InputCopy>,
    pub stdin: Option<PathBuf>,
    pub command: Vec<Word>,
    pub restart: Option<Vec<Word>>,
    pub before: Option<String>,
    pub after: Option<String>,
    pub setup: Rc<SharedSetup>,
    pub linkage: Rc<ProgramLinkage>,
    /// The launcher of the command, before the binding has added its options.
    pub launcher: Launcher,
    pub guards: Vec<&'static str>,
    pub binding: Rc<Binding>,
    pub framework: Framework,
    pub rendezvous: Option<Rendezvous>,
    pub container: Option<Rc<Container>>,
    pub profiling: Option<Profiling>,
    /// The store's copy of sortie. A script that must run without sortie has none.
    pub sortie: Option<PathBuf>,
    /// What is wrong with the container or the program, and does not show in the plan.
    pub findings: Vec<Finding>,
}

/// All that a binding depends on: the number of the job's software, its `bind`, its launcher and its framework.
pub type BindingKey = (usize, Bind, Launcher, Option<Framework>);

/// All that the launcher depends on, of a program that has no MPI behind it: the number of the job's software,
/// the program's linkage, and the framework as it was found and as it was asked for.
pub type LauncherKey = (usize, Rc<ProgramLinkage>, [Option<Framework>; 2]);

impl Composer<'_> {
    /// `stdin` is the call's own standard input, if the run is to get it. `record` is told of the
    /// files and packages that the run uses.
    pub(super) fn gather(
        &mut self,
        subject: &mut Subject,
        stdin: Option<&Stdin>,
        record: &mut Record,
    ) -> Result<RunFacts> {
        let (planned, software, job) = (subject.planned, subject.software, &subject.planned.job);
        let (mut inputs, stdin) = self.find_inputs(subject, stdin)?;
        let written = job.command.as_ref().filter(|_| !self.options.is_ad_hoc());
        let mut command = subject.command("command", written)?;
        let linkage = self.find_program(subject, &mut command, &mut inputs)?;
        let container = self.container(subject, &command[0], &inputs)?;
        let linkage = container.as_ref().map_or(linkage, |it| Rc::clone(&it.linkage));
        let names_launcher = job.placeholders().any(|name| name == "launcher");
        let (mut launcher, mut binding) = (Launcher::default(), Rc::default());
        let (mut guards, behind) = (Vec::new(), self.behind(subject, &command, &inputs, &linkage));
        if job.launches() || names_launcher {
            let mpi;
            (launcher, mpi) = self.launcher_and_mpi(subject, &linkage, behind.mpi.as_ref())?;
            if job.pack == Pack::SideBySide && !self.is_standalone {
                launcher.find_on_path();
            }
            if let Some(plugin) = container.as_ref().and_then(|it| it.plugin.as_ref()) {
                launcher.use_plugin(plugin);
            }
            if self.needs_one_world(subject) && linkage.mpi != Some(MpiKind::CrayMpich) {
                guards = launcher.guards(linkage.pmi, mpi);
                self.object_to_hidden_launcher(subject, &behind)?;
            }
            binding = self.binding(subject, &launcher)?;
        }
        // `{launcher}` depends on the program, and may still be one of its arguments.
        if names_launcher {
            subject.placeholders.set_words("launcher", Binding::words(&binding));
            command = subject.command("command", written)?;
            self.find_program(subject, &mut command, &mut inputs)?;
        }
        if !job.launches() {
            launcher = Launcher::default();
            binding = Rc::new(Binding { lines: binding.lines.clone(), ..Binding::default() });
        }
        let environment = subject.environment.unwrap_or(self.workspace.environment);
        let python_folders = self.python_folders(planned, &command, environment);
        record.import_folders = self.inside_project(&python_folders);
        let layout = self.layout(planned);
        self.adapt_command(subject, &launcher, &mut command, &mut inputs)?;
        inputs.extend(self.modules_in_home(planned, &inputs));
        let restart = job.restart.as_ref().map(|restart| subject.command("restart", Some(restart)));
        let mut restart = restart.transpose()?;
        if let Some(restart) = &mut restart {
            self.find_program(subject, restart, &mut inputs)?;
        }
        let mut setup = software.setup.clone();
        subject.add_variables(&linkage, &mut setup)?;
        self.add_network_variables(subject, &mut setup);
        let profiling = self.profiling(subject, &launcher, &command[0], container.as_deref())?;
        let fill =
            |bash: &Option<Bash>| bash.as_ref().map(|it| it.fill(subject.filling())).transpose();
        let (before, after) = (fill(&job.before)?, fill(&job.after)?);
        record.packages = software.packages.iter().map(|it| self.describe_package(it)).collect();
        let (mut copies, mut sortie) = (Vec::new(), None);
        let has_import_path = !python_folders.is_empty() || !setup.python_path.is_empty();
        if !self.is_standalone {
            let copy = layout.as_deref().map(|layout| (layout, &*subject.dir));
            let own = setup.python_path.into_iter().map(PythonFolder::InSource);
            let found =
                python_folders.into_iter().chain(own).filter_map(|it| self.path_of(it, copy));
            setup.python_path = indexmap::IndexSet::<_>::from_iter(found).into_iter().collect();
        }
        // uv would point the user's own environment at the run's copy.
        let has_project = layout.as_ref().is_some_and(|it| it.top.join("pyproject.toml").exists());
        if has_project && !setup.sets("UV_NO_SYNC") {
            setup.set("UV_NO_SYNC", Word::literal("1"));
        }
        if **self.cache.last_setup != setup {
            self.cache.last_setup = SharedSetup::new(setup);
        }
        let setup = Rc::clone(&self.cache.last_setup);
        if !self.is_standalone {
            sortie = Some(self.frozen_sortie()?);
            copies = self.copies_of(planned, &inputs, record)?;
            let commands =
                Vec::from_iter([&command].into_iter().chain(&restart).map(Vec::as_slice));
            let bash = Vec::from_iter(before.iter().chain(&after).map(String::as_str));
            let uses = Uses {
                commands: &commands,
                bash: &bash,
                setup: &setup,
                programs: &behind.in_place,
            };
            self.watch_all(subject, &uses, &inputs, &linkage, record)?;
            if let Some(layout) = &layout {
                self.bring_project(planned, layout, (&command, &inputs), record)?;
                inputs.extend(self.repository_of(planned, layout));
                let earlier = planned.earlier_runs.values().flatten().chain(&subject.dependencies);
                inputs.extend(links_to_awaited(&inputs, &Vec::from_iter(earlier.cloned())));
            }
        }
        let mut findings = Vec::from_iter(container.iter().flat_map(|it| it.findings.clone()));
        findings.extend(self.missing_mpi(subject, &command, &inputs));
        let choice = PythonChoice { command: &command, before: before.as_deref(), setup: &setup };
        findings.extend(self.note_python(subject, &choice, record));
        if let Some(layout) = &layout {
            self.guard_project(planned, layout, (&command, has_import_path), record)?;
        }
        let commands = [&mut command].into_iter().chain(&mut restart);
        let rendezvous =
            subject.meet(commands, (self.base_of_command(), environment), !self.is_standalone);
        let has_mpi = linkage.mpi.is_some()
            || software.needs_mpi
            // A program that was not read, or may have an extension of its own, is started as one with MPI.
            || (planned.python.as_ref().is_some_and(|it| it.sharing.is_none()) && planned.target.request.ranks > 1)
            || behind.mpi.as_ref().is_some_and(|it| it.is_named);
        let by_linkage = if has_mpi { Framework::Mpi } else { Framework::None };
        Ok(RunFacts {
            framework: planned.framework.unwrap_or(by_linkage),
            rendezvous,
            inputs,
            copies,
            stdin,
            command,
            restart,
            before,
            after,
            setup,
            linkage,
            launcher,
            guards,
            binding,
            container,
            profiling,
            sortie,
            findings,
        })
    }

    /// The run's inputs, and the name of the one that its command reads on the standard input.
    fn find_inputs(
        &mut self,
        subject: &Subject,
        stdin: Option<&Stdin>,
    ) -> Result<(Vec<Input>, Option<PathBuf>)> {
        let Subject { planned, ref placeholders, environment, .. } = *subject;
        let is_dry_run = self.builder.is_dry_run();
        let mut finder =
            Finder::new(self.workspace, planned, placeholders, environment, &mut self.inputs);
        let mut inputs = finder.all(is_dry_run)?;
        let stdin = match stdin {
            // A script without sortie reads the user's file where it lies.
            Some(given) if self.is_standalone => Some(given.path.clone()),
            given => finder.stdin_or(given, &mut inputs, is_dry_run)?,
        };
        Ok((inputs, stdin))
    }

    /// The MPI that the program is linked to counts for more than the one that is first on the path.
    fn mpi(&mut self, subject: &Subject, linkage: &ProgramLinkage) -> Result<Option<MpiInUse>> {
        let (request, toolchain) = (&subject.planned.target.request, &subject.software.toolchain);
        Ok(match subject.environment {
            _ if !self.workspace.site.has_slurm() && request.ranks == 1 => None,
            Some(environment) => {
                let found = self.builder.find_mpi(toolchain, linkage.mpi, environment)?;
                MpiInUse::for_program(found, linkage, environment)
            }
            None => MpiInUse::declared(toolchain),
        })
    }

    /// Whether ranks that run alone must fail. The doctor counts its ranks itself.
    fn needs_one_world(&self, subject: &Subject) -> bool {
        let PlannedPoint { job, target, .. } = subject.planned;
        let is_allowed = self.options.allow.contains(&Rule::WrongLauncher)
            || job.allow.iter().any(|rule| rule == Rule::WrongLauncher.as_str());
        target.request.ranks > 1
            && job.launches()
            && !is_allowed
            && self.workspace.recipe.builtin_job.is_none()
    }

    fn launcher_and_mpi(
        &mut self,
        subject: &Subject,
        linkage: &Rc<ProgramLinkage>,
        indirect: Option<&IndirectMpi>,
    ) -> Result<(Launcher, Option<MpiKind>)> {
        let frameworks = [subject.planned.framework, subject.planned.job.shape.framework];
        if let Some(((number, of_last, same), launcher, mpi)) = &self.cache.last_launcher
            && (*number, *same) == (subject.software_number, frameworks)
            && Rc::ptr_eq(of_last, linkage)
            && indirect.is_none()
        {
            return Ok((launcher.clone(), *mpi));
        }
        let mpi = self.mpi(subject, indirect.map_or(linkage, |it| &it.linkage))?;
        let launcher = self.launcher(subject, mpi.as_ref(), linkage, indirect)?;
        let (key, mpi) =
            ((subject.software_number, Rc::clone(linkage), frameworks), mpi.map(|it| it.kind));
        self.cache.last_launcher = indirect.is_none().then(|| (key, launcher.clone(), mpi));
        Ok((launcher, mpi))
    }

    fn launcher(
        &self,
        subject: &Subject,
        mpi: Option<&MpiInUse>,
        linkage: &ProgramLinkage,
        indirect: Option<&IndirectMpi>,
    ) -> Result<Launcher> {
        let (request, software) = (&subject.planned.target.request, subject.software);
        let under_slurm = self.workspace.site.has_slurm();
        let environment = subject.environment;
        let can_ask = under_slurm && environment.is_some() && mpi.is_some();
        let ask = || Client::new(self.workspace.environment).mpi_plugins().ok_or_log();
        let is_mpi_named = indirect.is_some_and(|it| it.is_named);
        let is_torch = subject.planned.framework == Some(Framework::Torch);
        if is_torch && !under_slurm && request.ranks > 1 && !is_mpi_named && !self.is_standalone {
            return Ok(Launcher::of_sortie(&self.frozen_sortie()?, request.ranks));
        }
        LauncherChoice {
            request,
            under_slurm,
            configured: software.toolchain.launcher.as_ref().map(|words| words.as_slice()),
            mpi,
            needs_mpi: software.needs_mpi
                || linkage.mpi.is_some()
                || is_mpi_named
                || subject.planned.job.shape.framework == Some(Framework::Mpi),
            links_pmix: indirect.map_or(linkage, |it| &it.linkage).links_pmix()
                || mpi
                    .zip(environment)
                    .is_some_and(|(mpi, it)| is_told_to_load_pmix(mpi.kind.as_str(), it)),
            plugins: can_ask.then(|| self.cache.plugins.get_or_init(ask).as_deref()).flatten(),
            as_root: environment.is_some() && rustix::process::geteuid().is_root(),
        }
        .launcher()
    }

    fn binding(&mut self, subject: &Subject, launcher: &Launcher) -> Result<Rc<Binding>> {
        let (PlannedPoint { job, target, .. }, site) = (subject.planned, &self.workspace.site);
        let key = (
            subject.software_number,
            job.bind.clone(),
            launcher.clone(),
            subject.planned.framework,
        );
        if let Some((_, binding)) =
            self.cache.last_binding.as_ref().filter(|(last, _)| *last == key)
        {
            return Ok(Rc::clone(binding));
        }
        let choice = BindingChoice {
            bind: &job.bind,
            request: &target.request,
            node: node_of(site, &target.request),
            launcher,
            can_share_gpus: can_share_gpus(site, &job.bind),
            policies: &site.binding,
            framework: subject.planned.framework.filter(|it| it.picks_gpu()),
        };
        let placed = |error: Error| error.at(job.document.locate(&["bind"]));
        let findings = choice.judge_lists().map_err(placed)?;
        let binding = if self.is_standalone {
            // For a run, the checks before its submission report these findings.
            for finding in findings.into_iter().filter(|it| it.severity > Severity::Note) {
                let warning =
                    Error::new(finding.message).hint(r#"`bind = "auto"` computes the lists"#);
                self.warnings.warn_once(&placed(warning));
            }
            let (binding, shortcoming) = choice.fixed()?;
            let hint = "`sortie run` and `sortie bind` place the ranks on any node";
            shortcoming.inspect(|why| self.warnings.warn_once(&Error::new(why).hint(hint)));
            binding
        } else {
            // A rank is told the site only where that has policies for it.
            let site_flags = if site.binding.concerns_ranks() { site.flags() } else { Vec::new() };
            choice.through(&self.frozen_sortie()?, site_flags)
        };
        Ok(Rc::clone(&self.cache.last_binding.insert((key, Rc::new(binding))).1))
    }
}

/// Whether Slurm binds the GPUs, and can let each rank reach those of the others.
pub(super) fn can_share_gpus(site: &Site, bind: &Bind) -> bool {
    let version = || site.running_slurm_version().map(|it| (it.year, it.month, it.patch));
    *bind == Bind::Slurm && version() >= Some((23, 11, 4))
}

/// The layout of the job's nodes, if all that it can land on have the same.
pub(super) fn node_of(site: &Site, request: &Request) -> Option<Topology> {
    let mut layouts = site.node_types(request).into_iter().map(|node| node.topology());
    let first = layouts.next()??;
    layouts.all(|other| other.as_ref() == Some(&first)).then_some(first)
}
