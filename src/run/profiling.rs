//! `run --profiler`: the options and the ranks that a job's tool gets.

use std::path::Path;

use indexmap::IndexMap;

use super::PlannedPoint;
use super::compose::Composer;
use super::container::Contained;
use super::subject::Subject;
use crate::binary::Loader;
use crate::diagnostic::text::count;
use crate::diagnostic::{Error, Result};
use crate::host::Word;
use crate::job::{Profiler, Profiling, RUN_STEP};
use crate::recipe::ProfilerArgs;

impl Composer<'_> {
    pub(super) fn profiling(
        &mut self,
        subject: &Subject,
        launcher: &[Word],
        program: &Word,
        container: Option<&Contained>,
    ) -> Result<Option<Profiling>> {
        let PlannedPoint { job, target, profilers, .. } = subject.planned;
        let Some((profiler, tool)) = self.installed_profiler(subject, container)? else {
            return Ok(None);
        };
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
        if profiler.reruns && ranks > 1 {
            self.warn_once(
                &Error::new(format!(
                    "`{tool}` may run each rank several times, which MPI may refuse"
                ))
                .hint("if the job hangs or fails in MPI_Init, use `--ranks 1`"),
            );
        }
        self.warn_of_missing_lines(subject, program);
        let mut args = profiler.usual_args(target.toolchain.backend);
        if let Some(own) = &job.profiler_args {
            let reading = ArgsReading { subject, profiler, known_names: &profilers.known_names };
            reading
                .apply(own, RUN_STEP, &mut args)
                .map_err(|error| error.at(job.document.locate(&["profiler_args"])))?;
        }
        let launcher = if job.launches() { launcher } else { &[] };
        let mut profiling = profiler.profiling(tool, &args, chosen, launcher);
        container.inspect(|container| container.take_in(&mut profiling));
        Ok(Some(profiling))
    }

    /// A build with flags of its own may not have taken the `-g`.
    fn warn_of_missing_lines(&mut self, subject: &Subject, program: &Word) {
        let (environment, software) = (&subject.stack.environment, &subject.stack.software);
        if let Some((environment, project)) = environment.as_ref().zip(software.project())
            && let Some(path) = environment.which(&program.to_string())
            && [&project.prefix, &project.build_folder].iter().any(|own| path.starts_with(own))
            && Loader::new(Path::new("/"), environment).lacks_debug_info(&path)
        {
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            self.warn_once(
                &Error::new(format!("`{name}` has no debug information, so its profile has no source lines"))
                    .hint("let the build use $CFLAGS, $CXXFLAGS or $FFLAGS, which hold `-g`, and not strip the program"),
            );
        }
    }

    /// The first candidate that is there, and the name that it has here.
    fn installed_profiler<'s>(
        &mut self,
        subject: &'s Subject,
        container: Option<&Contained>,
    ) -> Result<Option<(&'s Profiler, &'s str)>> {
        let PlannedPoint { job, profilers, .. } = subject.planned;
        let names = profilers.names(self.order);
        let (Some(first), Some(mut environment)) =
            (names.first(), subject.stack.environment.clone())
        else {
            return Ok(names.first().copied());
        };
        if let Some(path) = job.env.0.get("PATH") {
            environment.set("PATH", subject.filling().scalar(path)?.expand(&environment));
        }
        let on_host = profilers.installed(self.order, &environment);
        if let Some(container) = container {
            let is_inside =
                |it: &&(&Profiler, &str)| container.profiler() == Some(&it.0.program(it.1));
            let found = *names.iter().find(is_inside).unwrap_or(first);
            // Whether it may measure can be asked only of the host's.
            if on_host.is_none_or(|(_, name)| name != found.1) {
                return Ok(Some(found));
            }
        }
        let Some(found) = on_host else {
            let missing = profilers.missing(self.order);
            // A dry run has not built the package that may bring it.
            if !self.builder.is_dry_run() {
                return Err(missing);
            }
            self.warn_once(&missing);
            return Ok(Some(*first));
        };
        match found.0.denial(&environment) {
            Some(denial) if !self.host().is_under_slurm() && !self.builder.is_dry_run() => {
                return Err(denial);
            }
            // Compute nodes may allow what a login node does not.
            Some(denial) => self.warn_once(&denial),
            None => {}
        }
        Ok(Some(found))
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
