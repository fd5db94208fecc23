//! Repeats a run of a person's own script. Only the script was frozen, so all else must be as it was.

use std::path::Path;
use std::rc::Rc;

use super::originals::{Item, KeptFile, Originals, Place};
use super::standing_in::{Additions, StandIn};
use super::{Repetition, Rerun, RerunOptions};
use crate::diagnostic::{Context, Error, Result};
use crate::execute;
use crate::host::{Digest, look, stand_in};
use crate::job::names;
use crate::record::{Original, Run, ScriptCall};
use crate::run::unchanged::changed_variable;
use crate::run::{GivenScript, RunOptions};
use crate::shape::Shape;
use crate::snapshot::key_of;

impl Repetition {
    pub(super) fn of_script(run: &Run, mut rerun: Rerun, asked: &RerunOptions) -> Result<Self> {
        let (record, attempt) = (&run.record, || format!("cannot repeat {}", run.id()));
        let Some(script) = record.script.as_ref().filter(|_| asked.archive.is_none()) else {
            let why = "it ran a person's own script, whose folder no archive holds";
            return Err(Error::new(why).within(attempt()).hint(format!(
                "unpack the archive with `tar`; the script is `{}` in the run's folder",
                names::OWN_SCRIPT
            )));
        };
        let call = ScriptCall::read(&script.leader).context(attempt)?;
        let mut environment = execute::restored(record, asked.shell);
        call.variables.iter().for_each(|(name, value)| environment.set(name, value));
        environment.set("PWD", &call.folder);
        let remarks = &rerun.remarks;
        let anew = "`sortie run` submits the script with today's files";
        if !call.folder.is_dir() {
            remarks.refuse(error!("its folder {} is gone", call.folder.display()));
        }
        let seen = record.outcome.seen.iter().flat_map(|it| it.programs.iter().chain(&it.inputs));
        for (path, then) in seen.filter_map(|used| Some((&used.path, used.digest.as_ref()?))) {
            let now = if then.len() == 64 { Digest::of_file(path).ok() } else { look::at(path) };
            if now.as_ref() != Some(then)
                && !look::is_of_the_system(path)
                && !path.starts_with(&run.dir)
            {
                let change = if now.is_none() { "is gone" } else { "has changed" };
                remarks
                    .refuse(error!("{} {change}, and was never frozen", path.display()).hint(anew));
            }
        }
        if let Some(change) =
            record.python.as_ref().and_then(|it| it.change()).filter(|it| !it.is_only_additions)
        {
            remarks.refuse(Error::new(change.text).hint(anew));
        }
        if let Some(name) = changed_variable(record, &environment) {
            remarks.refuse(
                error!("it used `${name}`, which is not as it was").hint("export it as before"),
            );
        }
        remarks.warn(error!(
            "only the script of {} was frozen: it runs in {} again, on the files that are there today",
            run.id(),
            call.folder.display()
        ));
        remarks.stop(run.id())?;

        let is_unchanged = Digest::of_file(&script.path).is_ok_and(|now| now == script.digest);
        let made = (!is_unchanged).then(|| frozen(run, &script.path, &script.digest, asked));
        let made = made.transpose().context(attempt)?;
        let original = stand_in::original(&script.path);
        let path =
            made.as_ref().map_or(script.path.clone(), |it| stand_in::place(&it.top, &original));
        let mut sbatch = if rerun.is_elsewhere { Vec::new() } else { call.options };
        sbatch.extend(script.task.map(|task| format!("--array={task}")));
        // The user's flags come later on the command line, and so win.
        sbatch.extend(asked.flags.as_sbatch_options());
        let mut options = RunOptions::of(Vec::new(), Shape { sbatch, ..Shape::default() });
        options.allow = record.allowed.iter().filter_map(|rule| rule.parse().ok()).collect();
        options
            .allow
            .extend(call.allows_hidden_failure.then_some(crate::check::Rule::HiddenFailure));
        options.allow.extend(&asked.allow);
        (options.note, options.strict) = (asked.note.clone().or(record.note.clone()), asked.strict);
        let name = record.command.first().cloned().unwrap_or_default();
        rerun.top = None;
        Ok(Self {
            rerun: Rc::new(rerun),
            options,
            environment,
            root: asked.project.to_owned(),
            folder: call.folder,
            script: Some(GivenScript { name, path, arguments: call.arguments }),
            changes: None,
            _stand_in: made,
        })
    }
}

/// A stand-in with the run's copy of its script, under the name that the script had.
fn frozen(run: &Run, path: &Path, digest: &str, asked: &RerunOptions) -> Result<StandIn> {
    let (copy, mut originals) = (run.dir.join(names::OWN_SCRIPT), Originals::default());
    let file = KeptFile {
        size: fs_err::metadata(&copy)?.len(),
        digest: Some(digest.to_owned()),
        place: Place::At(copy, 0),
        ..KeptFile::default()
    };
    originals.items.insert(key_of(&stand_in::original(path)), Item::File(file));
    StandIn::make(&originals, &Additions::default(), asked.runs_folder().as_deref())
}

impl Rerun {
    /// What the run of a script says of the one that it repeats.
    pub(in crate::run) fn of_script(&self) -> Option<Original> {
        self.originals.first().map(|record| Original { id: record.id.clone(), archive: None })
    }
}
