//! The read-only copy of a snapshot that `{source}` means in a job.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::listing::{LeftOut, key_of, path_of};
use super::scan::{LARGEST_EXTRA, MOST_EXTRA_BYTES, MOST_EXTRA_FILES};
use super::{Snapshot, SourceEntry};
use crate::diagnostic::text::slug;
use crate::diagnostic::{OkOrLog, Result};
use crate::host::{Digest, Lock, files, look, mark, readers};

/// The file beside the copy that holds its fingerprint, to show whether it has been changed.
const FINGERPRINT: &str = ".look";

/// The copy of a snapshot that jobs get, which is made only if one uses it.
#[derive(Debug)]
pub struct JobSource {
    pub snapshot: Snapshot,
    /// The folder of the store that holds the copy.
    pub folder: PathBuf,
    /// What the copy has a link to, in place of its contents.
    linked: BTreeMap<String, LeftOut>,
}

impl JobSource {
    /// Names the copy by its contents, in `parent`. Nothing is written.
    pub fn of(snapshot: Snapshot, parent: &Path, data: &BTreeSet<PathBuf>) -> Self {
        let listing = &snapshot.listing;
        let mut linked = listing.left_out.clone();
        for top in &listing.extras {
            let sizes = listing.under(top).filter_map(|(name, it)| Some((name, it.file()?.size)));
            let (large, small): (Vec<_>, Vec<_>) =
                sizes.partition(|(_, size)| *size > LARGEST_EXTRA);
            linked.extend(large.iter().map(|(name, _)| (name.to_string(), LeftOut::TooLarge)));
            if large.len() + small.len() > MOST_EXTRA_FILES
                || small.iter().map(|(_, size)| size).sum::<u64>() > MOST_EXTRA_BYTES
            {
                linked.insert(top.clone(), LeftOut::TooLarge);
            }
        }
        let data =
            data.iter().filter_map(|path| Some(key_of(path.strip_prefix(&snapshot.root).ok()?)));
        let data = data.filter(|name| listing.entries.contains_key(name));
        linked.extend(data.map(|name| (name, LeftOut::Data)));
        let all = linked.clone();
        linked.retain(|name, _| !folders_above(name).any(|above| all.contains_key(above)));

        let mut source = Self { snapshot, folder: PathBuf::new(), linked };
        let mut digest = Digest::default();
        // The copy is private, so two users of one checkout and one store have one each.
        digest
            .add(source.snapshot.root.as_os_str().as_encoded_bytes())
            .add(rustix::process::geteuid().as_raw().to_le_bytes());
        for (name, entry) in source.entries() {
            digest.add(name).add(entry.version());
        }
        digest.add_all(source.linked.keys());
        source.folder = parent.join(format!("{}-{}", slug(&source.name()), digest.short()));
        source
    }

    /// The copy has the name of the original, by which Python may import it.
    fn name(&self) -> String {
        self.snapshot.root.file_name().map_or("source".into(), |it| it.to_string_lossy().into())
    }

    /// The top of the copy.
    pub fn path(&self) -> PathBuf {
        self.folder.join(self.name())
    }

    fn entries(&self) -> impl Iterator<Item = (&String, &SourceEntry)> {
        self.snapshot.listing.entries.iter().filter(|(name, _)| {
            !folders_above(name).chain([name.as_str()]).any(|top| self.linked.contains_key(top))
        })
    }

    /// The originals of which the copy has only a link, and why.
    pub fn links(&self) -> impl Iterator<Item = (PathBuf, LeftOut)> {
        self.linked.iter().map(|(name, why)| (self.snapshot.root.join(path_of(name)), *why))
    }

    /// Makes the copy, unless it is there as it was made.
    pub fn make(&self) -> Result<()> {
        let _lock =
            Lock::acquire(&self.snapshot.folder.join("lock"), "another copy of the source")?;
        let noted = std::fs::read_to_string(self.folder.join(FINGERPRINT)).ok();
        if noted.is_some() && noted == look::at_all_of(&self.path()) {
            return Ok(());
        }
        if self.folder.exists() && mark::has_any(&self.folder) && !mark::is_on(&self.folder) {
            return Err(mark::foreign_folder_error(&self.folder));
        }
        let staging = files::temporary_beside(&self.folder);
        let made = self.make_in(&staging).and_then(|()| {
            files::discard(&self.folder)?;
            Ok(fs_err::rename(&staging, &self.folder)?)
        });
        made.inspect_err(|_| _ = files::remove(&staging).ok_or_log())
    }

    fn make_in(&self, staging: &Path) -> Result<()> {
        readers::create_private(staging)?;
        mark::put_in(staging, &self.folder)?;
        let top = staging.join(self.name());
        fs_err::create_dir(&top)?;
        let mut unpacker = self.snapshot.unpacker();
        for (name, entry) in self.entries() {
            unpacker.unpack(entry, &top.join(path_of(name)), None)?;
        }
        for name in self.linked.keys().map(|name| path_of(name)) {
            fs_err::os::unix::fs::symlink(self.snapshot.root.join(&name), top.join(name))?;
        }
        make_read_only(&top)?;
        files::write_atomic(&staging.join(FINGERPRINT), look::at_all_of(&top).unwrap_or_default())
    }

    /// The originals of the links that the copy's own files name, and so that any job may read.
    pub fn links_named_inside(&self) -> Result<Vec<PathBuf>> {
        let is_doubtful = |why: &LeftOut| matches!(why, LeftOut::TooLarge | LeftOut::Data);
        let doubtful =
            || self.linked.iter().filter(|(_, why)| is_doubtful(why)).map(|(name, _)| name);
        let mut unseen: BTreeSet<&str> = doubtful().flat_map(|name| self.signs_of(name)).collect();
        let mut unpacker = self.snapshot.unpacker();
        // Ignore files and prose name what no job reads.
        let is_code = |name: &str| !name.ends_with("ignore") && !name.ends_with(".md");
        let files =
            self.entries().filter(|(name, _)| is_code(name)).filter_map(|(_, it)| it.file());
        for file in files.filter(|file| !file.contents.is_compiled) {
            if unseen.is_empty() {
                break;
            }
            let text = unpacker.read(file)?.unwrap_or_default();
            unseen.retain(|sign| !has_sign(&text, sign));
        }
        // An import or the loader finds a library without any file naming it.
        let is_named = |name: &&String| {
            name.ends_with(".so")
                || name.contains(".so.")
                || self.signs_of(name).any(|sign| !unseen.contains(sign))
        };
        Ok(doubtful().filter(is_named).map(|name| self.snapshot.root.join(path_of(name))).collect())
    }

    /// What a text that leads to the link `name` is likely to hold: the link's own name or, since a
    /// program may put that together, its ending or an ignored folder above it.
    fn signs_of<'a>(&self, name: &'a str) -> impl Iterator<Item = &'a str> {
        let last = |path: &'a str| path.rsplit('/').next().unwrap_or(path);
        let own = last(name);
        let ending = own.rfind('.').filter(|_| self.linked[name] == LeftOut::TooLarge);
        let ignored = folders_above(name).find(|top| self.snapshot.listing.extras.contains(*top));
        [&own[ending.unwrap_or(0)..]].into_iter().chain(ignored.map(last))
    }

    /// The originals of the links that `text`, such as a job's script, names.
    pub fn links_named_in(&self, text: &str) -> impl Iterator<Item = PathBuf> {
        let named = self.linked.iter().filter(move |(name, why)| {
            **why != LeftOut::MadeByTool
                && self.signs_of(name).any(|sign| has_sign(text.as_bytes(), sign))
        });
        named.map(|(name, _)| self.snapshot.root.join(path_of(name)))
    }
}

/// Whether `text` has `name` as a part of a path, in quotes, as a value in YAML or, if it is one, as an ending.
pub fn has_sign(text: &[u8], name: &str) -> bool {
    let is_inner = |byte: Option<&u8>| {
        byte.is_some_and(|it| it.is_ascii_alphanumeric() || b"_-.".contains(it))
    };
    let is_edge = |byte: Option<&u8>| byte.is_some_and(|it| b"/\"'".contains(it));
    memchr::memmem::find_iter(text, name).any(|at| {
        let (before, after) =
            (at.checked_sub(1).and_then(|at| text.get(at)), text.get(at + name.len()));
        let is_setting = text[..at].ends_with(b": ") && after.is_none_or(u8::is_ascii_whitespace);
        // A bare word such as `data` is as likely to be a variable.
        (name.starts_with('.') || !is_inner(before))
            && !is_inner(after)
            && (name.contains('.') || is_edge(before) || is_edge(after) || is_setting)
    })
}

fn folders_above(name: &str) -> impl Iterator<Item = &str> {
    name.match_indices('/').map(|(at, _)| &name[..at])
}

/// Makes `top` and all that is under it read-only.
pub fn make_read_only(top: &Path) -> Result<()> {
    for entry in walkdir::WalkDir::new(top).into_iter().flatten() {
        if !entry.path_is_symlink() {
            readers::set_mode(entry.path(), fs_err::metadata(entry.path())?.mode() & !0o222)?;
        }
    }
    Ok(())
}
