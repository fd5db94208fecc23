//! Brings one package up to date: gathers the facts, makes a plan, and executes or prints it.

use std::path::PathBuf;
use std::rc::Rc;

use super::builder::{BuildProgress, built};
use super::execute::{self, Executor};
use super::fetch::{CONTENTS, Origin, WheelOrder};
use super::gather::Gatherer;
use super::history::LatestBuild;
use super::plan::{BuildPlan, PackagePlan};
use super::step::{BuildStep, StepSource};
use super::{BuildMode, BuildTarget, Builder, Installed, PackageNode, Software, external, inputs};
use crate::diagnostic::{Result, console};
use crate::host::{Lock, mark};
use crate::recipe::System;

impl Builder<'_> {
    /// `software` is what the package is built with.
    pub(super) fn bring_up_to_date(
        &mut self,
        node: &Rc<PackageNode>,
        target: &BuildTarget,
        software: Software,
    ) -> Result<BuildProgress<Installed>> {
        let (source, root, system) = match node.origin(&self.context)? {
            Origin::Prefix(configured) => {
                let found = external::find(&self.context, node, configured, &software)?;
                self.completed.packages.insert(found.prefix.join(&node.name), found.clone());
                return Ok(BuildProgress::Built(found));
            }
            Origin::Folder => {
                let root = self.source_folder(node, &software)?;
                let system = node.system_in(&root, self.is_dry_run())?;
                (StepSource::Folder(self.sources.freeze_for_build(&root)?), root, system)
            }
            Origin::Fixed(remote) => {
                let pin =
                    remote.as_ref().map(|it| self.downloads.pin(node, it)).transpose()?.flatten();
                let folder = self.store().source(&node.name, pin.as_deref().unwrap_or_default());
                let source = remote.map_or(StepSource::Empty, |it| StepSource::Download(it, pin));
                (source, folder.join(CONTENTS), System::None)
            }
        };
        let mut step = self.step(node, (source, root, system), target, software)?;
        let (context, completed) = (&*self.context, &self.completed);
        let belongs_elsewhere = self.job_policy.belongs_elsewhere(context, node);
        let gathered = Gatherer { context, completed, belongs_elsewhere }.gather(&mut step)?;
        let installed = match gathered {
            None => completed.packages[&step.tree.folder].clone(),
            Some((facts, _)) if self.is_dry_run() => self.print(&mut step, facts.plan())?,
            Some((facts, lock)) => built!(self.execute(&mut step, facts.plan(), lock)?),
        };
        self.record(step, Installed { node: Rc::clone(node), ..installed })
            .map(BuildProgress::Built)
    }

    /// The real path of the package's source folder, whose name may use what `software` provides.
    fn source_folder(&self, node: &PackageNode, software: &Software) -> Result<PathBuf> {
        let Some(path) = &node.package.path else { return Ok(self.real_root()) };
        let path = software.placeholders.filling(&node.document).word(&node.with_version(path)?)?;
        let root = self.context.recipe.resolve_path(&path, self.context.environment);
        Ok(root.canonicalize().unwrap_or(root))
    }

    /// Chooses the compilers, and finds the inputs and so the tree.
    fn step(
        &mut self,
        node: &Rc<PackageNode>,
        (source, root, system): (StepSource, PathBuf, System),
        target: &BuildTarget,
        mut software: Software,
    ) -> Result<BuildStep> {
        let compilers = software.add_compilers(node, target, self.context.site)?;
        if node.package.spack.is_some() {
            software.spack = Some(self.prober.spack_settings(target, &software)?);
        }
        software.add_build_paths();
        let jobs = node.compile_jobs(self.context.compile_jobs);
        software.placeholders.set("jobs", jobs);
        let (toolchain, gpus) = (&software.toolchain.name, target.architectures().join(","));
        let mut step = BuildStep {
            node: Rc::clone(node),
            system,
            source,
            root,
            subdir: node.subdir()?,
            jobs_use_tree: node.is_tree_used(target)?,
            key: format!("{} {} {toolchain} {gpus}", node.name, self.context.site.name),
            downloads: self.downloads.folder_for_pip(&software),
            software,
            compilers,
            jobs,
            inputs: Default::default(),
            tree: Default::default(),
        };
        step.inputs = inputs::of(&step, &self.prober, &self.sources)?;
        step.tree = self.store().tree(&node.name, &inputs::hash_of(&step.inputs));
        if step.frozen().is_some() {
            step.set_system(system);
        }
        Ok(step)
    }

    /// Whether the source is used even if the package needs no build.
    fn is_source_used(&self, step: &BuildStep) -> bool {
        step.jobs_use_tree || step.node.is_project || self.sources.used.contains(&step.node.name)
    }

    /// Prints what `plan` would do, and returns the package as it would then be.
    fn print(&mut self, step: &mut BuildStep, plan: PackagePlan) -> Result<Installed> {
        let BuildPlan { reason, prefix, previous, .. } = match plan {
            PackagePlan::UpToDate(build) | PackagePlan::Reuse(build, _) => {
                if self.is_source_used(step) {
                    self.print_fetch(step)?;
                }
                return Ok(step.installed_as(build));
            }
            PackagePlan::Build(build) => build,
            PackagePlan::NeedsJob(build) => {
                self.job_policy.first_planned.get_or_insert(step.node.name.clone());
                build
            }
        };
        let knows_system = self.print_fetch(step)?;
        let planned = Installed { built: true, ..step.installed(&prefix) };
        let details = match self.context.mode {
            BuildMode::Inspect => {
                let unbuilt = Installed { folders: Vec::new(), ..planned };
                return Ok(previous.map_or(unbuilt, |build| step.installed_as(build)));
            }
            BuildMode::Check => String::new(),
            _ if knows_system => format!(":\n{}", step.summary(&prefix)?),
            _ => ", as its source turns out to need".into(),
        };
        console::step("Would", format!("build {} ({reason}){details}", step.node.name));
        Ok(planned)
    }

    /// Says what `fetch_source` would download, and returns whether the build system is known.
    fn print_fetch(&self, step: &mut BuildStep) -> Result<bool> {
        let mut system = step.node.declared_system();
        match &step.source {
            StepSource::Folder(_) => return Ok(true),
            StepSource::Empty => {}
            StepSource::Download(remote, pin) => {
                let name = &step.node.name;
                if let Some(root) = pin.as_ref().and_then(|it| self.downloads.in_store(name, it)) {
                    system = Some(step.node.system_in(&root, true)?);
                    step.root = root;
                } else if self.context.mode != BuildMode::Inspect {
                    console::step("Would", format!("fetch {name} from {remote}"));
                }
            }
        }
        Ok(system.inspect(|system| step.set_system(*system)).is_some())
    }

    /// Puts a fixed source into the store, and finds its build system.
    fn fetch_source(&mut self, step: &mut BuildStep) -> Result<()> {
        match &step.source {
            StepSource::Folder(_) => return Ok(()),
            StepSource::Empty => {
                let folder = step.root.with_file_name("");
                fs_err::create_dir_all(&step.root)?;
                mark::put_in(&folder, &folder)?;
            }
            StepSource::Download(remote, _) => {
                step.root = self.downloads.fetch(&step.node, remote, false)?.path;
            }
        }
        step.set_system(step.node.system_in(&step.root, false)?);
        Ok(())
    }

    fn execute(
        &mut self,
        step: &mut BuildStep,
        plan: PackagePlan,
        lock: Option<Lock>,
    ) -> Result<BuildProgress<Installed>> {
        Ok(BuildProgress::Built(match plan {
            PackagePlan::UpToDate(build) => {
                if self.is_source_used(step) {
                    self.fetch_source(step)?;
                }
                step.installed_as(build)
            }
            PackagePlan::Reuse(build, edits) => execute::reuse(&self.context, step, build, *edits)?,
            PackagePlan::NeedsJob(_) => return Ok(BuildProgress::NeedsJob(step.node.name.clone())),
            PackagePlan::Build(plan) => {
                self.job_policy.note_start(&self.context, &step.tree.log())?;
                self.fetch_source(step)?;
                let lock = lock.expect("the tree of a package that needs a build is locked");
                Executor::run(&self.context, &self.sources, step, plan, &lock)?
            }
        }))
    }

    /// Notes the package in the history and in `completed`, and warns of options that it ignores.
    fn record(&mut self, step: BuildStep, mut installed: Installed) -> Result<Installed> {
        let (node, is_dry_run) = (&step.node, self.is_dry_run());
        let is_used = self.sources.used.contains(&node.name);
        match &step.source {
            _ if is_dry_run => {}
            StepSource::Folder(frozen) if is_used => frozen.source.make()?,
            StepSource::Download(from, Some(pin)) => self.downloads.record_pin(node, from, pin)?,
            _ => {}
        }
        let is_new = !self.completed.packages.contains_key(&step.tree.folder);
        if let Some(orders) = self.wheel_orders.as_mut().filter(|_| is_new && node.uses_pip()) {
            orders.push(WheelOrder::of(&step, &installed.prefix));
        }
        // A build that is only planned may turn out to read the options.
        if !(is_dry_run && installed.built) {
            for warning in step.unused_options(&installed.prefix) {
                if self.completed.warnings.insert(warning.message().to_owned()) {
                    console::warn(&warning);
                }
            }
        }
        installed.built |= self.completed.built_by_jobs.contains(&installed.prefix);
        if is_new && !is_dry_run {
            let folders = installed.folders_in_store().to_vec();
            let build = LatestBuild { name: node.name.clone(), inputs: step.inputs, folders };
            self.context.update_history(|history| {
                history.builds.insert(step.key.clone(), build.clone()).as_ref() != Some(&build)
            })?;
        }
        self.completed.updated_keys.insert(step.key);
        self.completed.packages.entry(step.tree.folder).or_insert_with(|| installed.clone());
        Ok(installed)
    }
}
