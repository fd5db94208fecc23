//! What a job gets of the parts of its project that are not frozen.
//!
//! A link would let the job overwrite the user's file, so it gets one only to what is declared as
//! `data`, or cannot be written.

use std::path::{Path, PathBuf};

use rustix::fs::{Access, access};
use walkdir::WalkDir;

use super::Layout;
use crate::diagnostic::text::quoted_list;
use crate::diagnostic::{Error, Result, console};
use crate::host::{Sorting, Word, glob, look};
use crate::python::KNOWN;
use crate::record::{LargeFile, ProjectCopy, Record, WatchKind};
use crate::run::PlannedPoint;
use crate::run::compose::Composer;
use crate::run::inputs::Input;
use crate::snapshot::{self, JobSource, LARGE_COPY, LeftOut, has_sign, key_of, path_of};

/// The job gets this much of the large files that nothing names.
pub const SMALL: Size = Size { files: 5000, bytes: 256 << 20 };
const LARGEST: Size = Size { files: snapshot::MOST_FILES, bytes: snapshot::MOST_BYTES };
/// A larger copy for each run is worth a note.
const NOTABLE_BYTES: u64 = 1 << 30;
const MOST_LISTED: usize = 5;

/// The size of some files.
#[derive(Clone, Copy, Default)]
pub struct Size {
    files: usize,
    bytes: u64,
}

impl Size {
    /// The size of `path`, counted only until it is above `limit`.
    pub fn of(path: &Path, limit: Self) -> Self {
        let mut size = Self::default();
        for entry in WalkDir::new(path).follow_links(true) {
            let file = entry.and_then(|it| it.metadata()).ok().filter(|it| it.is_file());
            size = size.and(Self { files: 1, bytes: file.map_or(0, |it| it.len()) });
            if !size.fits(limit) {
                break;
            }
        }
        size
    }

    pub fn fits(self, limit: Self) -> bool {
        self.files <= limit.files && self.bytes <= limit.bytes
    }

    fn and(self, other: Self) -> Self {
        Self { files: self.files + other.files, bytes: self.bytes.saturating_add(other.bytes) }
    }
}

/// A part of the project of which the frozen copy has only a link.
struct Unfrozen {
    /// Its path from the run's folder.
    name: PathBuf,
    why: LeftOut,
    /// Whether the code or the command has its name.
    is_named: bool,
}

/// Whether `text` names the file `name`, or a folder above it.
fn names(text: &str, name: &Path) -> bool {
    name.iter().any(|part| has_sign(text.as_bytes(), &part.to_string_lossy()))
}

impl Composer<'_> {
    /// Notes in `record` how its job gets the project, and what that needs to stay as it is.
    pub(in crate::run) fn bring_project(
        &mut self,
        point: &PlannedPoint,
        layout: &Layout,
        (command, inputs): (&[Word], &[Input]),
        record: &mut Record,
    ) -> Result<()> {
        let frozen = self.builder.frozen().find(|it| it.source.snapshot.root == layout.frozen);
        // A dry run goes on without a source that is too large.
        let Some(frozen) = frozen.cloned() else { return Ok(()) };
        // In quotes, a word of the command counts as a name in the code does.
        let words =
            command.iter().map(|word| format!("\"{}\"", word.to_string().replace('=', "\"")));
        let typed = String::from_iter(words);
        let mut results = if layout.saves { self.outputs_of(command, layout) } else { Vec::new() };
        results.retain(|folder| !layout.results.contains(folder));
        let outputs = results.clone();
        results.extend(layout.results.iter().cloned());
        let of_link = |(path, why): (PathBuf, LeftOut)| {
            let name = path.strip_prefix(&layout.top).ok()?.to_owned();
            let is_taken = inputs.iter().any(|it| path.starts_with(&it.from))
                || results.iter().any(|it| path.starts_with(it));
            (!is_taken).then(|| Unfrozen { is_named: names(&typed, &name), name, why })
        };
        let unfrozen = Vec::from_iter(frozen.source.links().filter_map(of_link));
        let by_command = unfrozen.iter().filter(|it| it.is_named).map(|it| it.name.clone());
        let (job, program) = super::key_of(point);
        let key = (job, program, by_command.chain(outputs).collect());
        let known = self.cache.projects.borrow().copies.get(&key).cloned();
        let copy = match known {
            Some(copy) => copy,
            None => self.plan_copy(point, (layout, &results), &frozen.source, unfrozen, inputs)?,
        };
        self.cache.projects.borrow_mut().copies.insert(key, copy.clone());
        let watched = self.watch(&frozen.source.path(), WatchKind::Frozen, None);
        if !record.watched.contains(&watched) {
            record.watched.push(watched);
            record.holds.push(frozen.source.path());
        }
        let data = copy.linked.iter().map(|name| layout.top.join(name));
        for path in data.filter(|path| !is_environment(path)) {
            record.watched.push(self.watch(&path, WatchKind::Data, None));
        }
        record.project_copy = Some(copy);
        Ok(())
    }

    fn plan_copy(
        &mut self,
        point: &PlannedPoint,
        (layout, results): (&Layout, &[PathBuf]),
        source: &JobSource,
        mut unfrozen: Vec<Unfrozen>,
        inputs: &[Input],
    ) -> Result<ProjectCopy> {
        let Layout { top, start, .. } = layout;
        let inner = |path: &Path| path.strip_prefix(top).unwrap_or(path).to_owned();
        let part = top.strip_prefix(&layout.frozen).unwrap_or(Path::new(""));
        let mut copy = ProjectCopy {
            frozen: source.path().join(part).components().collect(),
            original: top.clone(),
            start: start.clone(),
            emptied: results.iter().map(|it| inner(it)).collect(),
            ..ProjectCopy::default()
        };
        let Some(program) = &point.python else { return Ok(copy) };
        let (code, mut lacking) = (program.code.text(), Vec::new());
        unfrozen.iter_mut().for_each(|it| it.is_named |= names(&code, &it.name));
        for folder in results.iter().filter(|it| inputs.iter().all(|own| own.from != **it)) {
            let mut held = glob::names_in(folder);
            held.retain(|name| !name.starts_with('.'));
            // Weights that a training starts from often lie beside its checkpoints.
            let (read, others): (Vec<_>, Vec<_>) =
                held.iter().partition(|name| program.code.only_loads(name));
            let name = |own: &&String| inner(&folder.join(own));
            let why = LeftOut::TooLarge;
            unfrozen.extend(read.iter().map(|it| Unfrozen { name: name(it), why, is_named: true }));
            let is_log =
                folder.file_name().is_some_and(|it| KNOWN.project.logs.has(&it.to_string_lossy()));
            lacking.extend((!others.is_empty() && !is_log).then(|| inner(folder)));
        }
        let root = &source.snapshot.root;
        let is_open = |path: &PathBuf| {
            let mut holders = results.iter().chain(inputs.iter().map(|it| &it.from));
            path.starts_with(top) && !holders.any(|it| path.starts_with(it))
        };
        let frozen = source.snapshot.listing.entries.keys().map(|name| root.join(path_of(name)));
        let large = unfrozen.iter().filter(|it| it.why == LeftOut::TooLarge);
        let paths = frozen.chain(large.map(|it| top.join(&it.name))).filter(is_open);
        copy.left_out =
            self.checkpoints_among(paths, root, program).iter().map(|it| inner(it)).collect();
        unfrozen.retain(|it| !copy.left_out.iter().any(|old| it.name.starts_with(old)));
        let is_dry_run = self.builder.is_dry_run();
        let mut likely = Vec::new();
        if !is_dry_run {
            source.make()?;
            likely = source.links_named_inside()?;
        }
        let mut sized = Vec::new();
        for item in unfrozen {
            let path = top.join(&item.name);
            let is_likely = item.is_named || likely.contains(&path);
            match item.why {
                LeftOut::MadeByTool if is_environment(&path) => copy.linked.push(item.name),
                LeftOut::Data if is_likely => copy.linked.push(item.name),
                LeftOut::TooLarge if access(&path, Access::WRITE_OK).is_err() && path.is_dir() => {
                    copy.linked.extend(is_likely.then_some(item.name))
                }
                LeftOut::TooLarge | LeftOut::MadeByTool if is_likely => {
                    sized.push((Size::of(&path, LARGEST), item, true))
                }
                LeftOut::TooLarge => sized.push((Size::of(&path, SMALL), item, false)),
                _ => {}
            }
        }
        sized.order_by_key(|(size, item, is_likely)| (!item.is_named, !is_likely, size.bytes));
        let (mut total, mut of_others) = (Size::default(), Size::default());
        for (size, Unfrozen { name, is_named, .. }, is_likely) in sized {
            let fits = match is_likely {
                true => total.and(size).fits(LARGEST) || self.allows_large_copy(point),
                false => of_others.and(size).fits(SMALL),
            };
            if !fits && is_named {
                let is_extra =
                    |it: &&Path| source.snapshot.listing.extras.contains(&key_of(&part.join(it)));
                let whole =
                    name.ancestors().filter(|it| it.file_name().is_some()).filter(is_extra).last();
                self.note_finding(Err(too_large(whole.unwrap_or(&name))), Some(point), "command")?;
            } else if !fits {
                lacking.push(name);
            } else {
                total = total.and(size);
                of_others = if is_likely { of_others } else { of_others.and(size) };
                let state = (!is_dry_run).then(|| look::at(&top.join(&name))).flatten();
                copy.large.push(LargeFile { name, state, is_named });
            }
        }
        let inside = copy.large.iter().flat_map(|it| {
            let entries = WalkDir::new(top.join(&it.name)).follow_links(true).min_depth(1);
            entries.into_iter().flatten().map(walkdir::DirEntry::into_path)
        });
        let old = self.checkpoints_among(inside, root, program);
        copy.left_out.extend(old.iter().map(|it| inner(it)));
        lacking.extend(copy.left_out.iter().cloned());
        let files = source.snapshot.listing.entries.values().filter_map(|it| it.file());
        remark(&lacking, total.bytes + files.map(|file| file.size).sum::<u64>());
        Ok(copy)
    }
}

pub(super) fn is_environment(folder: &Path) -> bool {
    ["pyvenv.cfg", "conda-meta"].iter().any(|sign| folder.join(sign).exists())
}

fn too_large(name: &Path) -> Error {
    let (files, gibibytes, name) = (LARGEST.files, LARGEST.bytes >> 30, name.display());
    let listed = toml::Value::from(name.to_string());
    error!("with `{name}`, each run's copy of the project would be above {gibibytes} GiB or {files} files")
        .hint(format!("if the job only reads it, have it linked: put `data = [{listed}]` under `[defaults]` in sortie.toml"))
        .hint(format!("for what the job writes, pass `--allow {LARGE_COPY}`"))
        .breaking(LARGE_COPY)
}

/// Says what the runs will not find, and what their copies take.
fn remark(lacking: &[PathBuf], bytes: u64) {
    if !lacking.is_empty() {
        let mut names =
            quoted_list(lacking.iter().take(MOST_LISTED).map(|it| it.to_string_lossy()));
        names += if lacking.len() > MOST_LISTED { " and more" } else { "" };
        console::note_once(format!(
            "a run starts without the project's {names}; what it is to read of that goes in the job's `inputs` or `data`"
        ));
    }
    if bytes > NOTABLE_BYTES {
        let gibibytes = bytes as f64 / f64::from(1 << 30);
        console::note_once(format!(
            "each run copies {gibibytes:.1} GiB of the project as it starts; what the job lists under `data` is linked instead"
        ));
    }
}
