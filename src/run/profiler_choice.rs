//! `run --profiler`: which tool a job gets, and the software that brings it.

use std::rc::Rc;

use super::ProjectBuilder;
use super::{PlannedPoint, RunOptions, Workspace};
use crate::build::{BuildMode, BuildTarget, Software};
use crate::diagnostic::text::quoted_list;
use crate::diagnostic::{Error, Result, console};
use crate::host::Environment;
use crate::job::Profiler;
use crate::recipe::Job;

const AUTO: &str = "auto";

/// The profilers that would do for a point, the best first.
#[derive(Default)]
pub struct Candidates {
    suitable: Vec<Rc<Profiler>>,
    /// Those of every profiler, which `profiler_args` may use as keys.
    pub(super) known_names: Rc<Vec<String>>,
}

impl Candidates {
    /// Each with each of its names, the one that was asked for first.
    pub(super) fn names(&self, order: &RunOptions) -> Vec<(&Profiler, &str)> {
        let mut names: Vec<(&Profiler, &str)> = (self.suitable.iter())
            .flat_map(|it| it.names.iter().map(move |name| (&**it, name.as_str())))
            .collect();
        names.sort_by_key(|(_, name)| Some(*name) != order.profiler.as_deref());
        names
    }

    pub(super) fn installed(
        &self,
        order: &RunOptions,
        environment: &Environment,
    ) -> Option<(&Profiler, &str)> {
        (self.names(order).into_iter())
            .find(|(profiler, name)| environment.which(&profiler.program(name)).is_some())
    }

    pub(super) fn missing(&self, order: &RunOptions) -> Error {
        let names = self.names(order);
        let programs = quoted_list(names.iter().map(|(profiler, name)| profiler.program(name)));
        Error::new(format!("the job's PATH has no profiler {programs}")).hint(format!(
            "add its module to the job's `modules`, or a `[package.{}]` to the recipe",
            names[0].1
        ))
    }
}

impl Workspace<'_> {
    /// Gives the jobs that were asked for their profilers, and the software that those come with.
    pub(super) fn add_profilers(
        &self,
        order: &RunOptions,
        planned: &mut [PlannedPoint],
    ) -> Result<()> {
        let Some(wanted) = &order.profiler else { return Ok(()) };
        let folders = [
            self.config.sites_dir().with_file_name("profilers"),
            self.recipe.root.join("profilers"),
        ];
        let mut all: Vec<Rc<Profiler>> =
            Profiler::all(&folders)?.into_iter().map(Rc::new).collect();
        all.sort_by_key(|profiler| std::cmp::Reverse(profiler.preference));
        let known_names = Rc::new(Vec::from_iter(all.iter().flat_map(|it| it.names.clone())));
        if !wanted.eq_ignore_ascii_case(AUTO) && !all.iter().any(|it| it.is_named(wanted)) {
            let names = known_names.iter().map(String::as_str).chain([AUTO]);
            return Err(Error::unknown("profiler", wanted, Vec::from_iter(names)));
        }
        let last = planned.last().map(|point| point.job.name.clone());
        let mut inspector = self.inspector()?;
        for PlannedPoint { job, target, profilers, .. } in planned {
            if !order.jobs.contains(&job.name) && last.as_ref() != Some(&job.name) {
                continue;
            }
            let suitable = suitable(&all, wanted, job, target)?;
            let best = Rc::clone(&suitable[0]);
            *profilers = Candidates { suitable, known_names: Rc::clone(&known_names) };
            let packages = target.view.packages()?;
            let is_offered = |name: &&String| {
                packages.has(name) || target.toolchain.provides.contains_key(*name)
            };
            let offered = profilers.suitable.iter().flat_map(|it| &it.names).find(is_offered);
            job.also_use(offered, &best.modules);
            // A toolchain's own copy is likelier to suit it than the site's module is.
            if offered.is_none()
                && job.image().is_none()
                && let Some(modules) =
                    self.site.lineage.iter().rev().find_map(|site| best.modules_at.get(site))
                && (look(&mut inspector, job, target).and_then(|software| software.environment()))
                    .is_none_or(|environment| profilers.installed(order, &environment).is_none())
            {
                job.also_use(None, modules);
            }
        }
        Ok(())
    }

    /// Does not let a tool that is missing or may not measure wait for a long build.
    pub(super) fn require_profilers(
        &self,
        order: &RunOptions,
        planned: &[PlannedPoint],
    ) -> Result<()> {
        let profiled = planned.iter().filter(|point| !point.profilers.suitable.is_empty());
        // Where a job with an image or a PATH of its own finds the tool is known only later.
        let mut profiled = Vec::from_iter(
            profiled.filter(|it| it.job.image().is_none() && !it.job.env.0.contains_key("PATH")),
        );
        if profiled.is_empty() {
            return Ok(());
        }
        profiled.dedup_by(|a, b| a.has_software_of(b));
        let (mut inspector, mut doubt) = (self.inspector()?, None);
        for PlannedPoint { job, target, profilers, .. } in profiled {
            let Some(software) = look(&mut inspector, job, target) else { continue };
            let Some(environment) = software.environment() else { continue };
            let names = profilers.names(order);
            let is_packaged = names.iter().any(|(_, name)| job.needs.iter().any(|it| it == name));
            let unbuilt = software.packages.iter().filter(|it| it.built && !it.node.is_project);
            let unbuilt = Vec::from_iter(unbuilt.map(|package| &package.node.name));
            match profilers.installed(order, &environment) {
                // Compute nodes may allow what a login node does not.
                Some(_) if self.site.has_slurm() => {}
                Some((profiler, _)) => profiler.denial(&environment).map_or(Ok(()), Err)?,
                None if is_packaged => {}
                None if unbuilt.is_empty() => return Err(profilers.missing(order)),
                None => {
                    let hope = format!(
                        "the run stops after the build, unless {} brings it",
                        quoted_list(unbuilt)
                    );
                    doubt = Some(profilers.missing(order).hint(hope));
                }
            }
        }
        doubt.iter().for_each(console::warn);
        Ok(())
    }

    fn inspector(&self) -> Result<ProjectBuilder<'_>> {
        self.builder(BuildMode::Inspect)
    }
}

/// The job's software as far as it is built. What goes wrong here is for the build to report.
fn look(inspector: &mut ProjectBuilder, job: &Job, target: &BuildTarget) -> Option<Software> {
    inspector.provide(target, &job.needs, &job.modules, &job.document).ok()
}

/// Those of `all` that `wanted` means and that can measure the job; at least one.
fn suitable(
    all: &[Rc<Profiler>],
    wanted: &str,
    job: &Job,
    target: &BuildTarget,
) -> Result<Vec<Rc<Profiler>>> {
    let backend = target.toolchain.backend;
    let suits = |it: &&Rc<Profiler>| match wanted.eq_ignore_ascii_case(AUTO) {
        true => it.auto.contains(&backend),
        false => it.is_named(wanted) && (it.backends.is_empty() || it.backends.contains(&backend)),
    };
    let mut suitable: Vec<Rc<Profiler>> = all.iter().filter(suits).cloned().collect();
    let unsuited = format!("profiler `{wanted}` does not suit job `{}`", job.name);
    if suitable.is_empty() {
        return Err(Error::new(format!("{unsuited}, whose backend is {backend}"))
            .hint("`--profiler auto` picks one that does"));
    }
    for gpu in target.gpus().into_iter().filter(|_| target.uses_gpus()) {
        suitable.retain(|profiler| profiler.measures(gpu));
        if suitable.is_empty() {
            return Err(Error::new(format!(
                "{unsuited}: it cannot measure the {} ({})",
                gpu.title, gpu.arch
            ))
            .hint("choose another model with `--gpu`, or another profiler"));
        }
    }
    Ok(suitable)
}
