//! Writes an archive.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use flate2::write::GzEncoder;
use serde::Serialize;

use super::needs;
use super::withholding::Secrets;
use super::{Archive, CONTENTS, Contents, FILES, KIND, PAGE, PackedRun, RUNS, size_within_reach};
use crate::diagnostic::text::slug;
use crate::diagnostic::{Context, Error, OkOrLog, Result, console};
use crate::host::files::{self, Versioned};
use crate::host::{Digest, Environment, Readers, Sorting, look, stand_in};
use crate::job::names;
use crate::record::{Record, Run, WatchKind};
use crate::run::rerun::Originals;
use crate::run::rerun::originals::{Item, KeptFile, is_as_read, is_still_there};
use crate::snapshot::{key_of, path_of};

/// A larger file of a source or among the inputs is left out.
const LARGEST_MEMBER: u64 = 16 << 20;
/// All those files together may have this size, which is within what an archive may unpack to.
const MOST_PACKED: u64 = 768 << 20;
/// Of a longer log, the start and the end are packed.
const LARGEST_LOG: u64 = 8 << 20;
/// A smaller file with a secret is listed without its digest, by which a guess could be tested.
const SMALLEST_DIGESTED: u64 = 1 << 10;
/// The files of a run's folder that are packed. Its patch is not, since that may quote a private file.
const OF_A_RUN: [&str; 8] = [
    names::SCRIPT,
    names::OWN_SCRIPT,
    names::RECIPE,
    names::OUTPUT,
    names::EVENTS,
    names::PLACEMENT,
    names::USAGE,
    names::STACKS,
];

/// A file that an archive does not hold.
#[derive(Serialize)]
pub struct LeftOut {
    pub path: PathBuf,
    pub bytes: Option<u64>,
    /// Its SHA-256, or the first half of that.
    pub sha256: Option<String>,
    pub reason: String,
}

/// An archive that is being written.
pub struct Packing {
    /// The runs as the archive will have them, from which its page is made.
    pub runs: Vec<Run>,
    pub left_out: Vec<LeftOut>,
    /// The ignored, hidden and outside files that it holds, and those that no run needed.
    pub personal: BTreeSet<PathBuf>,
    pub unneeded: BTreeSet<PathBuf>,
    /// Who may read all that it is made from.
    pub readers: Readers,
    top: PathBuf,
    contents: Contents,
    tar: tar::Builder<GzEncoder<Vec<u8>>>,
    secrets: Secrets,
    /// What the user has asked for. A file that is named itself is not searched for secrets.
    vouched: Vec<PathBuf>,
    scratch: tempfile::TempDir,
    /// The path in the archive of each file by its digest, and their size together.
    members: HashMap<String, String>,
    bytes: u64,
}

/// The runs of one call, and what they were made from.
struct Call<'r> {
    runs: Vec<&'r Run>,
    root: PathBuf,
    originals: Originals,
}

impl Packing {
    /// Packs all but the page. Some of `runs` may come from `archives`. `name` is that of the file.
    /// `wanted` are the files and folders of `--include`.
    pub fn of(
        runs: &[&Run],
        archives: &[Archive],
        name: &str,
        wanted: &[PathBuf],
        shell: &Environment,
    ) -> Result<Self> {
        let stem = name.split('.').next().filter(|it| !it.is_empty()).unwrap_or(RUNS);
        let mut packing = Self {
            runs: Vec::new(),
            left_out: Vec::new(),
            personal: BTreeSet::new(),
            unneeded: BTreeSet::new(),
            readers: Readers::All,
            top: slug(stem).into(),
            contents: Contents {
                kind: KIND.into(),
                sortie_version: env!("CARGO_PKG_VERSION").into(),
                ..Contents::default()
            },
            tar: tar::Builder::new(GzEncoder::new(Vec::new(), flate2::Compression::default())),
            secrets: Secrets::of(shell),
            vouched: wanted.to_vec(),
            scratch: tempfile::tempdir()?,
            members: HashMap::new(),
            bytes: 0,
        };
        let mut calls = calls_of(runs, archives);
        for path in wanted {
            let is_kept =
                |call: &Call| call.originals.items.keys().any(|it| path_of(it).starts_with(path));
            if !calls.iter().any(is_kept) {
                return Err(error!("cannot include {}: no run has a copy of it", path.display())
                    .hint(
                        "`--include` takes a file or a folder of a run's frozen source or inputs",
                    ));
            }
        }
        // Every secret is known before anything is written, since one file may quote another.
        for run in runs {
            let holder = archives.iter().find(|archive| archive.holds(run));
            packing.readers =
                packing.readers.and(Readers::of(holder.map_or(&run.dir, |it| &it.path)));
            for name in [names::SCRIPT, names::OWN_SCRIPT] {
                packing.secrets.learn(&read_log(&run.dir.join(name)).unwrap_or_default());
            }
        }
        calls.iter_mut().try_for_each(|call| packing.examine(call))?;
        for (number, call) in calls.iter_mut().enumerate() {
            packing.add_files(number, call)?;
        }
        packing.unneeded.retain(|path| !packing.personal.contains(path));
        let mut folders = HashSet::new();
        for run in runs {
            let call = calls.iter().position(|call| call.runs.iter().any(|it| it.dir == run.dir));
            let id = slug(run.id());
            let numbered = (2..).map(|number| format!("{id}.{number}"));
            let folder =
                [id.clone()].into_iter().chain(numbered).find(|it| folders.insert(it.clone()));
            packing.add_run(run, PackedRun { folder: folder.unwrap_or_default(), call })?;
        }
        packing.contents.calls = calls.into_iter().map(|call| call.originals).collect();
        Ok(packing)
    }

    fn examine(&mut self, call: &mut Call) -> Result<()> {
        let unneeded = needs::unneeded(&call.originals, &call.runs, &self.vouched);
        self.secrets.learn(&call.originals.surroundings.recipe);
        let is_open = call.originals.surroundings.is_open;
        // What came through a pipe lay in a temporary file, whose mode says nothing.
        let piped = call.runs[0].record.inputs.iter().find(|it| it.name == Path::new(names::STDIN));
        let piped =
            piped.map(|it| &it.from).filter(|it| !it.exists() && !it.starts_with(&call.root));
        for (name, file) in call.originals.files_mut().filter(|(_, it)| it.lack.is_none()) {
            let path = path_of(name);
            if piped == Some(&path) {
                file.mode = 0o644;
            }
            if file.size > LARGEST_MEMBER {
                file.lack = Some(format!("it is larger than {} MiB", LARGEST_MEMBER >> 20));
                if file.digest.is_none() && !unneeded.contains(name) {
                    let digest = Digest::of_reader(&mut file.open()?)?;
                    file.digest = Some(digest);
                }
                continue;
            }
            let bytes = contents_of(&path, file)?;
            file.digest = Some(Digest::of_bytes(&bytes));
            if !self.vouched.contains(&path) {
                file.lack = self.secrets.examine((&path, file), &bytes, &call.root, is_open);
            }
        }
        // These go only now, since a log may quote a secret of theirs.
        for name in unneeded {
            if let Some(Item::File(_)) = call.originals.items.remove(&name) {
                call.originals.unneeded += 1;
                self.unneeded.insert(path_of(&name));
            }
        }
        Ok(())
    }

    fn add_files(&mut self, number: usize, call: &mut Call) -> Result<()> {
        let mut files = Vec::from_iter(call.originals.files_mut());
        files.order_by_key(|(_, file)| file.size);
        for (name, file) in files {
            let path = path_of(name);
            let known = file.digest.as_ref().and_then(|it| self.members.get(it));
            file.member = known.filter(|_| file.lack.is_none()).cloned();
            if file.lack.is_none() && file.member.is_none() {
                let bytes = contents_of(&path, file)?;
                if let Some(line) =
                    self.secrets.line_in(&bytes).filter(|_| !self.vouched.contains(&path))
                {
                    file.lack = Some(format!(
                        "its line {line} holds a secret of another file or of your shell"
                    ));
                } else if self.bytes + file.size > MOST_PACKED {
                    file.lack = Some(format!("the archive has reached {} MiB", MOST_PACKED >> 20));
                } else {
                    self.secrets.note_public(&bytes);
                    let member = format!("{FILES}/{}{name}", number + 1);
                    self.append(&member, &bytes, file.mode, file.modified / 1_000_000_000)?;
                    self.members.insert(Digest::of_bytes(&bytes), member.clone());
                    (self.bytes, file.member) = (self.bytes + file.size, Some(member));
                }
            }
            if let Some(reason) = file.lack.clone() {
                file.digest.take_if(|_| !file.is_input && file.size < SMALLEST_DIGESTED);
                let (bytes, sha256) = (Some(file.size), file.digest.clone());
                self.leave_out(LeftOut { path, bytes, sha256, reason });
            }
        }
        let packed = call.originals.files().filter(|(_, file)| file.lack.is_none());
        let personal = packed.filter(|(name, _)| call.originals.personal.contains_key(*name));
        self.personal.extend(personal.map(|(name, _)| path_of(name)));
        for watched in call.runs.iter().flat_map(|run| &run.record.watched) {
            let path = stand_in::original(&watched.path);
            if watched.kind == WatchKind::Data && !call.originals.has(&path) {
                let bytes = call.originals.data_sizes.get(&key_of(&path)).copied();
                self.leave_out(LeftOut {
                    path,
                    bytes,
                    sha256: None,
                    reason: "it is `data`".into(),
                });
            }
        }
        let Originals { surroundings, scans, .. } = &mut call.originals;
        let masked = self.secrets.mask(&surroundings.recipe);
        surroundings.is_masked |= masked != surroundings.recipe;
        self.secrets.note_public(masked.as_bytes());
        surroundings.recipe = masked;
        for (name, value) in &surroundings.variables {
            // A path or a user's name is expected to be another for a colleague.
            let is_setting =
                |it: &&String| !it.contains('/') && name != "USER" && name != "LOGNAME";
            let digest =
                value.as_ref().filter(is_setting).map(|it| Digest::default().add(it).short());
            surroundings.variable_digests.extend(digest.map(|it| (name.clone(), it)));
        }
        (surroundings.variables, surroundings.in_place) = Default::default();
        // A guess at a small file could be tested against its digest.
        surroundings.read_by_builds.values_mut().for_each(String::clear);
        scans.values_mut().for_each(|scan| scan.repository = None);
        Ok(())
    }

    fn leave_out(&mut self, file: LeftOut) {
        if self.left_out.iter().all(|it| (&it.path, &it.sha256) != (&file.path, &file.sha256)) {
            self.left_out.push(file);
        }
    }

    fn add_run(&mut self, run: &Run, packed: PackedRun) -> Result<()> {
        let inner = format!("{RUNS}/{}", packed.folder);
        let dir = self.scratch.path().join(&inner);
        fs_err::create_dir_all(&dir)?;
        let record = self.record_of(run)?;
        let mut texts = vec![(names::RECORD, Versioned::json(&record)? + "\n")];
        for name in OF_A_RUN {
            let masked = |text: String| match name {
                names::OUTPUT | names::STACKS => self.secrets.mask_log(&text),
                names::PLACEMENT | names::USAGE => self.secrets.mask_known(&text),
                _ => self.secrets.mask(&text),
            };
            texts.extend(read_log(&run.dir.join(name)).map(|text| (name, masked(text))));
        }
        for (name, text) in texts {
            self.append(
                &format!("{inner}/{name}"),
                text.as_bytes(),
                0o644,
                record.created.as_second(),
            )?;
            fs_err::write(dir.join(name), text)?;
        }
        self.contents.runs.push(packed);
        self.runs.push(Run { dir, record });
        Ok(())
    }

    fn record_of(&self, run: &Run) -> Result<Record> {
        let mut record = run.record.clone();
        record.mask_secrets();
        super::reading::detach(&mut record);
        let unreadable = |error| error!("cannot pack the record of {}: {error}", run.id());
        let mut json = serde_json::to_value(&record).map_err(unreadable)?;
        self.secrets.mask_json(&mut json);
        // Reading from a `Value` would compile the large reader of records a second time.
        let bytes = serde_json::to_vec(&json).map_err(unreadable)?;
        let mut masked: Record = serde_json::from_slice(&bytes).map_err(unreadable)?;
        if let Some(call) = masked.call.as_mut().filter(|it| Some(&**it) != record.call.as_ref()) {
            Arc::make_mut(call).is_masked = true;
        }
        Ok(masked)
    }

    fn append(&mut self, member: &str, bytes: &[u8], mode: u32, seconds: i64) -> Result<()> {
        let mut header = tar::Header::new_gnu();
        header.set_size(bytes.len() as u64);
        header.set_mode(if mode & 0o100 == 0 { 0o644 } else { 0o755 });
        header.set_mtime(
            if seconds > 0 { seconds } else { jiff::Timestamp::now().as_second() } as u64
        );
        self.tar.append_data(&mut header, self.top.join(path_of(member)), bytes)?;
        self.contents.digests.insert(member.to_owned(), Digest::of_bytes(bytes));
        Ok(())
    }

    /// Adds `page`, and returns the whole archive.
    pub fn finish(mut self, page: &str) -> Result<Vec<u8>> {
        let page = page.replace(&format!("{}/", self.scratch.path().display()), "");
        self.append(PAGE, page.as_bytes(), 0o644, 0)?;
        let contents = Versioned::json(&self.contents)? + "\n";
        self.append(CONTENTS, contents.as_bytes(), 0o644, 0)?;
        Ok(self.tar.into_inner()?.finish()?)
    }
}

fn contents_of(path: &Path, file: &KeptFile) -> Result<Vec<u8>> {
    let (mut bytes, attempt) = (Vec::new(), || format!("cannot pack {}", path.display()));
    file.open().context(attempt)?.read_to_end(&mut bytes).context(attempt)?;
    match file.digest.is_none() || file.has_digest(&Digest::of_bytes(&bytes)) {
        true => Ok(bytes),
        false => Err(Error::new("the copy that was kept of it is damaged").within(attempt())),
    }
}

/// The text of a file of a run's folder, without its middle if it is long. A link could lead anywhere.
fn read_log(path: &Path) -> Option<String> {
    let size = path.symlink_metadata().ok().filter(|it| it.is_file())?.len();
    let (mut file, mut bytes) = (files::open(path).ok_or_log()?, Vec::new());
    if size > LARGEST_LOG {
        let mut end = Vec::new();
        file.by_ref().take(LARGEST_LOG / 2).read_to_end(&mut bytes).ok_or_log()?;
        file.seek(SeekFrom::Start(size - LARGEST_LOG / 2)).ok_or_log()?;
        file.take(LARGEST_LOG / 2).read_to_end(&mut end).ok_or_log()?;
        // A secret that is cut in two would not be recognised.
        bytes.truncate(memchr::memrchr(b'\n', &bytes).map_or(0, |at| at + 1));
        let end = &end[memchr::memchr(b'\n', &end).map_or(end.len(), |at| at + 1)..];
        let gap = size - (bytes.len() + end.len()) as u64;
        bytes.extend(format!("sortie: {gap} bytes are left out of the archive here\n").bytes());
        bytes.extend(end);
    } else {
        file.take(LARGEST_LOG).read_to_end(&mut bytes).ok_or_log()?;
    }
    Some(String::from_utf8_lossy(&bytes).into_owned())
}

fn calls_of<'r>(runs: &[&'r Run], archives: &[Archive]) -> Vec<Call<'r>> {
    let packed = |run: &Run| archives.iter().find_map(|archive| archive.originals_of(run));
    let mut groups = indexmap::IndexMap::<_, Vec<&Run>>::new();
    for run in runs {
        // A folder that was copied from elsewhere may name any file as kept.
        let is_own = run.record.folder.is_some() && run.is_where_it_was_made();
        let kept =
            run.record.kept.as_ref().filter(|_| is_own).map(|name| run.dir.with_file_name(name));
        groups.entry((kept, packed(run).map(std::ptr::from_ref))).or_default().push(run);
    }
    let mut calls = Vec::new();
    for ((kept, _), runs) in groups {
        let originals = match packed(runs[0]) {
            Some(packed) => Ok(Some(packed.clone())),
            None if kept.is_none() => Ok(None),
            None => own_originals(&runs),
        };
        let root = runs[0].record.call.as_ref().map(|call| stand_in::original(&call.root));
        let lack = format!("the archive cannot repeat {}", runs[0].id());
        match originals.map(|it| it.zip(root)) {
            Ok(Some((originals, root))) => calls.push(Call { runs, root, originals }),
            Ok(None) => {
                console::warn(&Error::new("no copy of its source and inputs was kept").within(lack))
            }
            Err(error) => console::warn(&error.within(lack)),
        }
    }
    calls
}

/// What `runs` were made from, with what they took from earlier runs.
fn own_originals(runs: &[&Run]) -> Result<Option<Originals>> {
    let Some(mut originals) = Originals::of(runs)? else { return Ok(None) };
    let (mut measured, mut whole) = (HashSet::new(), HashSet::new());
    for run in runs {
        for (job, dir) in run
            .record
            .earlier_runs
            .iter()
            .flat_map(|(job, all)| all.iter().map(move |it| (job, it)))
        {
            let dir = stand_in::original(dir);
            let uses_folder = originals.uses_folder_of(job, &run.record);
            if uses_folder && !(is_still_there(&dir, run) && is_as_read(&dir, run)) {
                continue;
            }
            originals.add_taken(run, &dir);
            if uses_folder && whole.insert(dir.clone()) {
                originals.add_results(&dir);
            }
        }
        run.record.project_copy.iter().for_each(|copy| originals.add_large(copy));
        for watched in run.record.watched.iter().filter(|it| it.kind == WatchKind::Data) {
            let path = stand_in::original(&watched.path);
            let is_unchanged = measured.insert(&watched.path) && look::at(&path) == watched.state;
            let size = is_unchanged.then(|| size_within_reach(&path)).flatten();
            originals.data_sizes.extend(size.map(|size| (key_of(&path), size)));
        }
    }
    Ok(Some(originals))
}
