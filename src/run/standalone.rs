//! A job as a script that needs no sortie.

use std::path::Path;

use super::compose::Composer;
use super::inputs::{Input, Kind};
use super::{RunOptions, Workspace};
use crate::build::BuildMode;
use crate::diagnostic::text::slug;
use crate::diagnostic::{Error, Result, console};
use crate::host::shell::{quote, quote_path};

impl Workspace<'_> {
    /// On the site itself, what is stale is built first: the script names the result.
    pub fn script(mut self, order: &RunOptions) -> Result<String> {
        self.allocation = None;
        let planned = self.plan(order)?;
        let [point] = planned.as_slice() else {
            let example = planned
                .iter()
                .flat_map(|first| &first.point)
                .map(|(key, value)| format!(" --vary {}", quote(&format!("{key}={value}"))));
            let example: String =
                example.take(planned.first().map_or(0, |first| first.point.len())).collect();
            return Err(Error::new(format!(
                "the job has {} points, and a script runs one",
                planned.len()
            ))
            .hint(format!("pick one, as with{example}")));
        };
        if let Err(missing) = self.require_accounts(&planned) {
            console::warn(&missing);
        }
        let mode = if self.site.is_recognised() { BuildMode::Build } else { BuildMode::DryRun };
        let builder = self.builder(mode)?.with_live_source();
        let mut composer = Composer::new(&self, order, builder);
        composer.is_standalone = true;
        composer.build(&planned)?;
        // Among the sources, a filled template would replace its own original.
        let has_inputs = [&point.job.inputs, &point.job.templates, &point.job.data]
            .iter()
            .any(|it| !it.is_empty());
        let dir = match has_inputs {
            true => self.folder.join(format!("{}.run", slug(&point.job.name))),
            false => self.folder.to_owned(),
        };
        composer.standalone(point, dir)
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
            Kind::Link | Kind::Data => format!("ln -sfT -- {from} {to}\n"),
            Kind::Copy => format!("cp -RLT --remove-destination -- {from} {to}\n"),
            Kind::Template(text) | Kind::Own(text) => {
                format!("install -T -- {from} {to}\nprintf %s {} >{to}\n", quote(text))
            }
        };
    }
    lines
}
