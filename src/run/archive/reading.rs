//! Opens an archive, which is someone else's file: nothing in it is believed before it is checked.

use std::collections::BTreeSet;
use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::{CONTENTS, Contents, KIND, RUNS, has_ending};
use crate::diagnostic::text::{count, one_line, slug};
use crate::diagnostic::{Error, Result};
use crate::host::shell::quote;
use crate::host::{Digest, files, stand_in};
use crate::record::{Record, Run};
use crate::run::rerun::Originals;
use crate::run::rerun::originals::Place;
use crate::snapshot::{self, key_of, path_of};

/// The most files, folders and links of one call.
const MOST_ITEMS: usize = 500_000;

/// An archive, unpacked in a temporary folder that goes with this value.
pub struct Archive {
    pub path: PathBuf,
    pub runs: Vec<Run>,
    contents: Contents,
    _scratch: tempfile::TempDir,
}

/// Takes out of `record` what would make sortie read a file, or set a path, of another machine.
pub(super) fn detach(record: &mut Record) {
    (record.kept, record.submitter, record.pack) = (None, None, None);
    record.kept_variables = record.kept_variables.take().map(|kept| Arc::new(kept.portable()));
    record.outcome.seen.iter_mut().for_each(|seen| seen.failure_log = None);
    record.profiler.iter_mut().for_each(|profiler| profiler.tables.clear());
}

fn damaged(why: impl std::fmt::Display) -> Error {
    error!("it is damaged: {why}")
}

impl Archive {
    /// Whether a word of the command line means an archive, and not a run or a run's folder.
    pub fn is_meant_by(word: &Path) -> bool {
        let is_record = word.ends_with(crate::job::names::RECORD);
        let is_path = word.as_os_str().as_encoded_bytes().contains(&b'/');
        // A browser may unzip it, or number it as `paper.tar (1).gz`.
        let is_packed = word.extension().is_some_and(|it| it == "tar" || it == "gz");
        (has_ending(word) && !word.is_dir())
            || (word.is_file() && (is_path || is_packed) && !is_record)
    }

    pub fn open(path: &Path) -> Result<Self> {
        let scratch = tempfile::tempdir()?;
        let inside = format!("{}/", scratch.path().display());
        let refuse = |error: Error| {
            let why =
                error.message().replace(&format!("{inside}archive/"), "").replace(&inside, "");
            let hint = match error.hints().iter().find(|it| it.contains("newer")) {
                Some(hint) => hint,
                None => {
                    "`sortie report --output FILE.tar.gz` writes one; ask its sender for a new copy"
                }
            };
            error!("cannot use the archive {}: {why}", path.display()).hint(hint)
        };
        if !path.is_file() {
            return Err(refuse(Error::new("there is no such file")));
        }
        let top = crate::build::unpack(path, &scratch.path().join("archive")).map_err(refuse)?;
        let (contents, runs) = read(&top).map_err(refuse)?;
        Ok(Self { path: std::path::absolute(path)?, runs, contents, _scratch: scratch })
    }

    pub fn holds(&self, run: &Run) -> bool {
        self.runs.iter().any(|own| own.dir == run.dir)
    }

    /// What `run` was made from, if it is one of this archive's and that was kept.
    pub fn originals_of(&self, run: &Run) -> Option<&Originals> {
        let at = self.runs.iter().position(|own| own.dir == run.dir)?;
        self.contents.calls.get(self.contents.runs[at].call?)
    }

    /// The runs that `names` mean, or all.
    pub fn named(&self, names: &[String]) -> Result<Vec<&Run>> {
        if names.is_empty() {
            return Ok(self.runs.iter().collect());
        }
        let unknown = |_| {
            let ids = Vec::from_iter(self.runs.iter().map(Run::id).take(20)).join(", ");
            error!("{} has no run by one of these names: {}", self.path.display(), names.join(", "))
                .hint(format!("it holds {ids}"))
        };
        Ok(Run::all_named(&self.runs, names)
            .map_err(unknown)?
            .iter()
            .map(|at| &self.runs[*at])
            .collect())
    }

    /// All that would be built and run to repeat `sweeps`. It comes from what a rerun obeys, and not
    /// from what a record says that it ran.
    pub fn preview(&self, sweeps: &[Vec<&Run>]) -> String {
        let mut text =
            format!("{} will build and run this:", one_line(&self.path.to_string_lossy()));
        let mut shown = BTreeSet::new();
        for runs in sweeps {
            let (record, originals) = (&runs[0].record, self.originals_of(runs[0]));
            let mut lines =
                vec![format!("job {} of {}, from {}", record.job, record.project, record.site)];
            lines.extend(runs.iter().map(|run| format!("  as {}", run.record.label())));
            if let Some(call) = &record.call {
                let words = Vec::from_iter(call.arguments.iter().map(|it| quote(it).to_string()));
                let kind = if call.is_command { "the command" } else { "the arguments" };
                lines.extend(
                    (!words.is_empty()).then(|| format!("  with {kind} {}", words.join(" "))),
                );
                lines.extend(call.profiler.iter().map(|it| format!("  under the profiler {it}")));
                lines.extend(call.modules.iter().map(|it| format!("  with the module {it}")));
            }
            let variables = record.kept_variables.iter().flat_map(|kept| &kept.values);
            lines.extend(variables.map(|(name, value)| format!("  with {name}={value}")));
            if let Some(originals) = originals {
                let around = &originals.surroundings;
                lines.extend(
                    around.shell_modules.iter().map(|it| format!("  with the module {it}")),
                );
                let packed = originals.files().filter(|(_, file)| file.lack.is_none()).count();
                lines.push(format!(
                    "  on {} of source and input, which `tar -tf` lists",
                    count(packed, "file")
                ));
                let is_new = around.recipe.is_empty() || shown.insert(&around.recipe);
                lines.extend((!is_new).then(|| "  by a recipe above".into()));
                let recipe = around.recipe.lines().filter(|it| is_new && !it.trim().is_empty());
                lines.extend(recipe.map(|line| format!("  | {}", line.replace('\t', "    "))));
            }
            lines.iter().for_each(|line| _ = write!(text, "\n{}", one_line(line)));
        }
        text
    }
}

fn read(top: &Path) -> Result<(Contents, Vec<Run>)> {
    let foreign = || Error::new("sortie did not write it");
    let list = top.join(CONTENTS);
    list.symlink_metadata().ok().filter(|it| it.is_file()).ok_or_else(foreign)?;
    let mut contents: Contents = files::read_json(&list)?;
    if contents.kind != KIND {
        return Err(foreign());
    }
    verify(top, &contents)?;
    for call in &mut contents.calls {
        locate_files(call, top, &contents.digests)?;
    }
    let mut runs = Vec::new();
    for packed in &contents.runs {
        if slug(&packed.folder) != packed.folder || packed.folder.starts_with('.') {
            return Err(damaged(format!("`{}` cannot name a run", packed.folder)));
        }
        let mut run = Run::open(&top.join(RUNS).join(&packed.folder))?;
        detach(&mut run.record);
        if run.record.repeat == 0 || run.record.repeat as usize > crate::recipe::MOST_RUNS {
            return Err(damaged(format!("the record of {} has no valid repeat", run.id())));
        }
        runs.push(run);
    }
    if runs.is_empty() { Err(Error::new("it holds no run")) } else { Ok((contents, runs)) }
}

/// Fails unless `top` holds the files that are listed, each with its digest, and nothing else.
fn verify(top: &Path, contents: &Contents) -> Result<()> {
    let mut unseen = BTreeSet::from_iter(contents.digests.keys());
    for entry in walkdir::WalkDir::new(top) {
        let entry = entry.map_err(damaged)?;
        let name = key_of(entry.path().strip_prefix(top).unwrap_or(entry.path()));
        // Finder adds such files to what it packs again.
        let is_litter = entry.file_name().as_encoded_bytes().starts_with(b"._");
        match contents.digests.get(&name) {
            _ if entry.file_type().is_dir() || name == CONTENTS => {}
            _ if !entry.file_type().is_file() => {
                return Err(damaged(format!("`{name}` is a link")));
            }
            None if is_litter => {}
            None => return Err(damaged(format!("`{name}` is not on its list"))),
            Some(digest) if Digest::of_file(entry.path())? == *digest => _ = unseen.remove(&name),
            Some(_) => return Err(damaged(format!("`{name}` does not have its digest"))),
        }
    }
    unseen.first().map_or(Ok(()), |name| Err(damaged(format!("`{name}` is missing"))))
}

/// Leads each file of `call` to its member, and drops all that only a run's own machine may say.
fn locate_files(
    call: &mut Originals,
    top: &Path,
    digests: &std::collections::BTreeMap<String, String>,
) -> Result<()> {
    let is_plain = |name: &&String| {
        let path = path_of(name);
        let first = path.iter().nth(1).unwrap_or_default();
        key_of(&stand_in::plain(&path)) == **name && !first.as_encoded_bytes().starts_with(b".")
    };
    if let Some(name) = call.items.keys().find(|name| !is_plain(name)) {
        return Err(damaged(format!("`{name}` cannot be the path of a file")));
    }
    let around = &mut call.surroundings;
    (around.variables, around.in_place) = Default::default();
    around
        .shell_modules
        .retain(|name| name.starts_with(char::is_alphanumeric) && !name.contains(".."));
    call.scans.values_mut().for_each(|scan| scan.repository = None);
    let (mut number, mut bytes) = (0, 0u64);
    for (name, file) in call.files_mut().filter(|(_, file)| file.lack.is_none()) {
        let member = file
            .member
            .as_ref()
            .filter(|it| digests.get(*it).is_some_and(|sum| file.has_digest(sum)));
        let path =
            top.join(path_of(member.ok_or_else(|| damaged(format!("`{name}` is missing")))?));
        file.size = fs_err::metadata(&path)?.len();
        file.place = Place::At(path, 0);
        (number, bytes) = (number + 1, bytes.saturating_add(file.size));
    }
    // One member may stand for any number of files.
    match bytes > snapshot::MOST_BYTES || number.max(call.items.len()) > MOST_ITEMS {
        true => Err(Error::new("its files are above the limits of a source")),
        false => Ok(()),
    }
}
