//! `run --profiler`: finds the tool that each job gets, and the software that brings it.

use super::compose::Composer;
use super::subject::Subject;
use super::{PlannedPoint, ProjectBuilder, RunOptions, Workspace};
use crate::binary::Loader;
use crate::build::{BuildMode, BuildTarget, Software};
use crate::container::Container;
use crate::diagnostic::text::{count, quoted_list};
use crate::diagnostic::{Error, OkOrLog, Result, console};
use crate::host::Word;
use crate::job::Launcher;
use crate::profiler::{Candidates, Profiler, ProfilerCall, Profiling};
use crate::recipe::Job;

impl Workspace<'_> {
    /// Gives the jobs that were asked for their profilers, and the software that those come with.
    pub(super) fn add_profilers(
        &self,
        options: &RunOptions,
        planned: &mut [PlannedPoint],
    ) -> Result<()> {
        let Some(wanted) = &options.profiler else { return Ok(()) };
        let of_user = self.config.sites_dir().with_file_name("profilers");
        let folders = [of_user, self.recipe.root.join("profilers")];
        let all = Candidates::among(Profiler::all(&folders)?, wanted)?;
        let last = planned.last().map(|point| point.job.name.clone());
        let mut inspector = self.builder(BuildMode::Inspect)?;
        for PlannedPoint { job, target, profilers, .. } in planned {
            if !options.jobs.contains(&job.name) && last.as_ref() != Some(&job.name) {
                continue;
            }
            let gpus = Vec::from_iter(target.gpus().into_iter().filter(|_| target.uses_gpus()));
            *profilers = all.for_job(&job.name, target.toolchain.backend, &gpus)?;
            let (best, packages) = (&profilers.suitable[0], target.view.packages()?);
            let is_offered =
                |it: &&String| packages.has(it) || target.toolchain.provides.contains_key(*it);
            let offered = profilers.suitable.iter().flat_map(|it| &it.names).find(is_offered);
            job.also_use(offered, &best.modules);
            // A toolchain's own copy is likelier to suit it than the site's module is.
            if offered.is_none()
                && job.image().is_none()
                && let Some(modules) =
                    self.site.lineage.iter().rev().find_map(|site| best.modules_at.get(site))
                && (built_so_far(&mut inspector, job, target)
                    .and_then(|software| software.environment()))
                .is_none_or(|environment| profilers.installed(&environment).is_none())
            {
                job.also_use(None, modules);
            }
        }
        Ok(())
    }

    /// Refuses a tool that is missing or may not measure, before a long build.
    pub(super) fn require_profilers(&self, planned: &[PlannedPoint]) -> Result<()> {
        let mut profiled =
            Vec::from_iter(planned.iter().filter(|it| !it.profilers.suitable.is_empty()));
        // Where a job with an image or a PATH of its own finds the tool is known only later.
        profiled.retain(|it| it.job.image().is_none() && !it.job.env.0.contains_key("PATH"));
        if profiled.is_empty() {
            return Ok(());
        }
        profiled.dedup_by(|a, b| a.has_software_of(b));
        let (mut inspector, mut warning) = (self.builder(BuildMode::Inspect)?, None);
        for PlannedPoint { job, target, profilers, .. } in profiled {
            let Some(software) = built_so_far(&mut inspector, job, target) else { continue };
            let Some(environment) = software.environment() else { continue };
            let is_packaged =
                profilers.names().iter().any(|(_, name)| job.needs.iter().any(|it| it == name));
            let unbuilt = software.packages.iter().filter(|it| it.built && !it.node.is_project);
            let unbuilt = Vec::from_iter(unbuilt.map(|package| &package.node.name));
            match profilers.installed(&environment) {
                // Compute nodes may allow what a login node does not.
                Some(_) if self.site.has_slurm() => {}
                Some((profiler, _)) => profiler.denial(&environment).map_or(Ok(()), Err)?,
                None if is_packaged => {}
                None if unbuilt.is_empty() => return Err(profilers.missing()),
                None => {
                    let unbuilt = quoted_list(unbuilt);
                    let hint = format!("the run stops after the build, unless {unbuilt} brings it");
                    warning = Some(profilers.missing().hint(hint));
                }
            }
        }
        warning.iter().for_each(console::warn);
        Ok(())
    }
}

/// The job's software as far as it is built. An error here is left for the build to report.
fn built_so_far(builder: &mut ProjectBuilder, job: &Job, target: &BuildTarget) -> Option<Software> {
    builder.provide(target, &job.needs, &job.modules, &job.document).ok_or_log()
}

impl Composer<'_> {
    /// `launcher` starts the command, whose first word is `program`.
    pub(super) fn profiling(
        &mut self,
        subject: &Subject,
        launcher: &Launcher,
        program: &Word,
        container: Option<&Container>,
    ) -> Result<Option<Profiling>> {
        let PlannedPoint { job, target, profilers, .. } = subject.planned;
        let Some((profiler, tool)) = self.installed_profiler(subject, container)? else {
            return Ok(None);
        };
        let chosen = &self.options.profiled_ranks;
        let ranks = if job.launches() { target.request.ranks } else { 1 };
        if let Some(absent) = chosen.iter().find(|range| range.first >= ranks) {
            let has = count(ranks, "rank");
            return Err(error!("a job of {has} has no rank {}", absent.first)
                .hint("`--profiler-ranks` counts from 0"));
        }
        let is_chosen = |rank| chosen.is_empty() || chosen.iter().any(|it| it.contains(rank));
        if profiler.reruns && !(0..ranks).all(is_chosen) {
            return Err(error!(
                "`{tool}` runs the program several times, and the other ranks would run it once"
            )
            .hint("leave `--profiler-ranks` out, or use `--ranks 1`"));
        }
        if profiler.reruns && ranks > 1 {
            let message = format!("`{tool}` may run each rank several times, which MPI may refuse");
            let hint = "if the job hangs or fails in MPI_Init, use `--ranks 1`";
            self.warnings.warn_once(&Error::new(message).hint(hint));
        }
        self.warn_of_missing_lines(subject, program);
        let mut call = ProfilerCall::new(profiler, tool, target.toolchain.backend);
        if let Some(own) = &job.profiler_args {
            call.use_args(own, subject.filling(), profilers)
                .map_err(|error| error.at(job.document.locate(&["profiler_args"])))?;
        }
        let in_container = container.map(|it| &it.profiler);
        Ok(Some(call.profiling(chosen, &launcher.rank_variables(), in_container)))
    }

    /// A build with flags of its own may have left out the `-g`.
    fn warn_of_missing_lines(&mut self, subject: &Subject, program: &Word) {
        if let Some((environment, project)) = subject.environment.zip(subject.software.project())
            && let Some(path) = environment.which(&program.to_string())
            && [&project.prefix, &project.build_folder].iter().any(|own| path.starts_with(own))
            && Loader::new(environment).lacks_debug_info(&path)
        {
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            self.warnings.warn_once(
                &error!("`{name}` has no debug information, so its profile has no source lines")
                    .hint("let the build use $CFLAGS, $CXXFLAGS or $FFLAGS, which hold `-g`, and not strip the program"),
            );
        }
    }

    /// The first candidate that is installed, and the name that it has here.
    fn installed_profiler<'s>(
        &mut self,
        subject: &'s Subject,
        container: Option<&Container>,
    ) -> Result<Option<(&'s Profiler, &'s str)>> {
        let PlannedPoint { job, profilers, .. } = subject.planned;
        let names = profilers.names();
        let Some(first) = names.first() else { return Ok(None) };
        let Some(mut environment) = subject.environment.cloned() else {
            return Ok(Some(*first));
        };
        if let Some(path) = job.env.0.get("PATH") {
            environment.set("PATH", subject.filling().scalar(path)?.expand(&environment));
        }
        let on_host = profilers.installed(&environment);
        if let Some(container) = container {
            let is_inside =
                |it: &&(&Profiler, &str)| container.profiler.program == Some(it.0.program(it.1));
            let found = *names.iter().find(is_inside).unwrap_or(first);
            // Only the host's own profiler can be asked whether it may measure.
            if on_host.is_none_or(|(_, name)| name != found.1) {
                return Ok(Some(found));
            }
        }
        let is_real = !self.builder.is_dry_run();
        let (found, obstacle) = match on_host {
            None if is_real => return Err(profilers.missing()),
            // A dry run has not built the package that may bring the profiler.
            None => (*first, Some(profilers.missing())),
            Some(found) => (found, found.0.denial(&environment)),
        };
        match obstacle {
            // Under Slurm, compute nodes may allow what a login node does not.
            Some(denial) if is_real && !self.workspace.site.has_slurm() => {
                return Err(denial);
            }
            Some(warning) => self.warnings.warn_once(&warning),
            None => {}
        }
        Ok(Some(found))
    }
}
