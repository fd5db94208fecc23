//! A job as a script that needs no sortie.

use std::path::{Path, PathBuf};
use std::rc::Rc;

use super::compose::Composer;
use super::inputs::{Input, InputKind};
use super::subject::Subject;
use super::{PlannedPoint, RunOptions, Workspace};
use crate::build::BuildMode;
use crate::diagnostic::text::slug;
use crate::diagnostic::{Error, Result, console};
use crate::host::shell::{quote, quote_path};

impl Workspace<'_> {
    /// On the site itself, what is stale is built first: the script names the result.
    pub fn script(mut self, options: &RunOptions) -> Result<String> {
        self.allocation = None;
        let planned = self.plan(options)?;
        let [point] = planned.as_slice() else {
            let first = planned.iter().take(1).flat_map(|first| &first.point);
            let flags =
                first.map(|(key, value)| format!(" --vary {}", quote(&format!("{key}={value}"))));
            let hint = format!("pick one, as with{}", String::from_iter(flags));
            let message = format!("the job has {} points, and a script runs one", planned.len());
            return Err(Error::new(message).hint(hint));
        };
        self.require_accounts(&planned).unwrap_or_else(|missing| console::warn(&missing));
        let mode = if self.site.is_recognised() { BuildMode::Build } else { BuildMode::DryRun };
        let builder = self.builder(mode)?.with_live_source();
        let mut composer = Composer::new(&self, options, builder);
        composer.is_standalone = true;
        composer.build(&planned)?;
        // Among the sources, a filled template would replace its own original.
        let has_inputs = point.job.files().into_iter().any(|(_, list)| !list.is_empty());
        let dir = match has_inputs {
            true => self.folder.join(format!("{}.run", slug(&point.job.name))),
            false => self.folder.to_owned(),
        };
        composer.standalone(point, dir)
    }
}

impl Composer<'_> {
    /// The script of the one point that was built, to run in `dir` without sortie.
    fn standalone(mut self, planned: &PlannedPoint, dir: PathBuf) -> Result<String> {
        let provided = Rc::clone(&self.job_software[0]);
        let lacks_python = provided.software.python.as_ref().is_some_and(|it| it.is_missing);
        if lacks_python || (self.builder.is_dry_run() && provided.software.is_new()) {
            let hint = "run `sortie build` on the cluster, and print the script there";
            console::warn(&Error::new("the script names builds that do not exist yet").hint(hint));
        }
        if let Some(earlier) = planned.job.depends_on.first() {
            return Err(error!("a script of its own cannot wait for job `{earlier}`")
                .at(planned.job.document.locate(&["depends_on"]))
                .hint("use `sortie run` for a chain"));
        }
        let stdin = self.given_stdin(planned, std::slice::from_ref(planned));
        if stdin.is_some_and(|it| it.is_copy() && !it.is_inherited) {
            return Err(Error::new("a script cannot read what came through a pipe")
                .hint("save it in a file, and give that with `<`"));
        }
        let subject = Subject::new(
            planned,
            &provided,
            (dir, 1),
            &self.options.arguments,
            Default::default(),
        )?;
        Ok(self
            .draft(subject, self.blank_record(planned), stdin.filter(|it| !it.is_copy()))?
            .script())
    }
}

/// Bash that makes `dir`, enters it and puts the inputs there.
pub fn staging(dir: &Path, inputs: &[Input]) -> String {
    if inputs.is_empty() {
        return String::new();
    }
    let mut lines = format!("mkdir -p {0}\ncd {0}\n", quote_path(dir));
    for Input { from, to, kind, .. } in inputs {
        let folder = to.parent().filter(|folder| !folder.as_os_str().is_empty());
        lines.extend(folder.map(|folder| format!("mkdir -p -- {}\n", quote_path(folder))));
        let (from, to) = (quote_path(from), quote_path(to));
        lines += &match kind {
            InputKind::Link | InputKind::Data => format!("ln -sfT -- {from} {to}\n"),
            InputKind::Copy => format!("cp -RLT --remove-destination -- {from} {to}\n"),
            InputKind::Template(text) | InputKind::Own(text) => {
                format!("install -T -- {from} {to}\nprintf %s {} >{to}\n", quote(text))
            }
        };
    }
    lines
}
