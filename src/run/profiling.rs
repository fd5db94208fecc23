//! `run --profiler`: which tool a job gets, and with which options.

use std::rc::Rc;

use indexmap::IndexMap;

use super::compose::Composer;
use super::subject::Subject;
use super::{Order, Planned, Workspace};
use crate::diagnostic::text::{count, quoted_list};
use crate::diagnostic::{Error, Result};
use crate::host::Word;
use crate::job::{Host, Profiler, Profiling, RUN_STEP};
use crate::recipe::ProfilerArgs;

const AUTO: &str = "auto";

/// The profilers that would do for a point, the best first.
#[derive(Default)]
pub struct Candidates {
    suitable: Vec<Rc<Profiler>>,
    /// Those of every profiler, which `profiler_args` may use as keys.
    known_names: Rc<Vec<String>>,
}

impl Workspace<'_> {
    /// Gives the jobs that were asked for their profilers, and the software that those come with.
    pub(super) fn add_profilers(&self, order: &Order, planned: &mut [Planned]) -> Result<()> {
        let Some(wanted) = &order.profiler else { return Ok(()) };
        let folders = [
            self.config.sites_dir().with_file_name("profilers"),
            self.recipe.root.join("profilers"),
        ];
        let mut all: Vec<Rc<Profiler>> =
            Profiler::all(&folders)?.into_iter().map(Rc::new).collect();
        all.sort_by_key(|profiler| std::cmp::Reverse(profiler.preference));
        let known_names = Rc::new(Vec::from_iter(all.iter().flat_map(|it| it.names.clone())));
        let is_auto = wanted.eq_ignore_ascii_case(AUTO);
        if !is_auto && !all.iter().any(|profiler| profiler.is_named(wanted)) {
            let names = known_names.iter().map(String::as_str).chain([AUTO]);
            return Err(Error::unknown("profiler", wanted, Vec::from_iter(names)));
        }
        let last = planned.last().map(|point| point.job.name.clone());
        for Planned { job, target, profilers, .. } in planned {
            if !order.jobs.contains(&job.name) && last.as_ref() != Some(&job.name) {
                continue;
            }
            let backend = target.toolchain.backend;
            let suits = |it: &&Rc<Profiler>| match is_auto {
                true => it.auto.contains(&backend),
                false => {
                    it.is_named(wanted)
                        && (it.backends.is_empty() || it.backends.contains(&backend))
                }
            };
            let suitable: Vec<Rc<Profiler>> = all.iter().filter(suits).cloned().collect();
            let Some(best) = suitable.first() else {
                return Err(Error::new(format!(
                    "profiler `{wanted}` does not suit job `{}`, whose backend is {backend}",
                    job.name
                ))
                .hint("`--profiler auto` picks one that does"));
            };
            let packages = target.view.packages()?;
            let is_offered = |name: &&String| {
                packages.has(name) || target.toolchain.provides.contains_key(*name)
            };
            job.also_use(suitable.iter().flat_map(|it| &it.names).find(is_offered), &best.modules);
            *profilers = Candidates { suitable, known_names: Rc::clone(&known_names) };
        }
        Ok(())
    }
}

impl Composer<'_> {
    pub(super) fn profiling(&mut self, subject: &Subject) -> Result<Option<Profiling>> {
        let Planned { job, target, profilers, .. } = subject.planned;
        let Some((profiler, tool)) = self.installed_profiler(subject)? else { return Ok(None) };
        let (chosen, ranks) = (&self.order.profiled_ranks, target.request.ranks);
        let ranks = if job.launches() { ranks } else { 1 };
        if let Some(absent) = chosen.iter().find(|range| range.first >= ranks) {
            let has = count(ranks, "rank");
            return Err(Error::new(format!("a job of {has} has no rank {}", absent.first))
                .hint("`--profiler-ranks` counts from 0"));
        }
        let is_chosen = |rank| chosen.is_empty() || chosen.iter().any(|it| it.contains(rank));
        if profiler.reruns && !(0..ranks).all(is_chosen) {
            return Err(Error::new(format!(
                "`{tool}` runs the program several times, and the other ranks would run it once"
            ))
            .hint("leave `--profiler-ranks` out, or use `--ranks 1`"));
        }
        let mut args = profiler.usual_args(target.toolchain.backend);
        if let Some(own) = &job.profiler_args {
            let reading = ArgsReading { subject, profiler, known_names: &profilers.known_names };
            reading
                .apply(own, RUN_STEP, &mut args)
                .map_err(|error| error.at(job.document.locate(&["profiler_args"])))?;
        }
        Ok(Some(profiler.profiling(tool, &args, chosen)))
    }

    /// The first candidate that is there, and the name that it has here.
    fn installed_profiler<'s>(
        &mut self,
        subject: &'s Subject,
    ) -> Result<Option<(&'s Profiler, &'s str)>> {
        let suitable = &subject.planned.profilers.suitable;
        let mut names: Vec<(&Profiler, &str)> = (suitable.iter())
            .flat_map(|it| it.names.iter().map(move |name| (&**it, name.as_str())))
            .collect();
        names.sort_by_key(|(_, name)| Some(*name) != self.order.profiler.as_deref());
        let (Some(first), Some(environment)) = (names.first(), &subject.stack.environment) else {
            return Ok(names.first().copied());
        };
        let programs = || names.iter().map(|(profiler, name)| profiler.program(name));
        let Some(at) = programs().position(|program| environment.which(&program).is_some()) else {
            let missing =
                Error::new(format!("the job's PATH has no profiler {}", quoted_list(programs())))
                    .hint(format!(
                        "add its module to the job's `modules`, or a `[package.{}]` to the recipe",
                        first.1
                    ));
            // A dry run has not built the package that may bring it.
            if !self.builder.dry_run {
                return Err(missing);
            }
            self.warn_once(&missing);
            return Ok(Some(*first));
        };
        match names[at].0.denial(environment) {
            Some(denial) if self.host() == Host::Local && !self.builder.dry_run => {
                return Err(denial);
            }
            // Compute nodes may allow what a login node does not.
            Some(denial) => self.warn_once(&denial),
            None => {}
        }
        Ok(Some(names[at]))
    }
}

struct ArgsReading<'a> {
    subject: &'a Subject<'a>,
    profiler: &'a Profiler,
    known_names: &'a [String],
}

impl ArgsReading<'_> {
    /// Puts `own` in the place of the usual options of `step`, or of the steps that it names.
    fn apply(
        &self,
        own: &ProfilerArgs,
        step: &str,
        args: &mut IndexMap<String, String>,
    ) -> Result<()> {
        match own {
            ProfilerArgs::Options(options) => {
                let words = options.split(self.subject.filling())?;
                args.insert(step.into(), Vec::from_iter(words.iter().map(Word::quoted)).join(" "));
            }
            ProfilerArgs::ByName(table) => {
                for (key, own) in table {
                    if args.contains_key(key) {
                        self.apply(own, key, args)?;
                    } else if self.profiler.is_named(key) {
                        self.apply(own, RUN_STEP, args)?;
                    } else if !self.known_names.contains(key) {
                        let valid = Vec::from_iter(args.keys().chain(self.known_names));
                        return Err(Error::unknown("step or profiler", key, valid));
                    }
                }
            }
        }
        Ok(())
    }
}
