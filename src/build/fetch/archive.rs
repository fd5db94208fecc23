//! Unpacks tar and zip archives, within limits and never outside their folder.

use std::ffi::OsString;
use std::io::{BufRead, BufReader, Read, Seek};
use std::os::unix::{ffi::OsStringExt, fs::OpenOptionsExt};
use std::path::{Component, Path, PathBuf};
use std::time::{Duration, SystemTime};

use crate::diagnostic::{Error, Result};
use crate::host::files;

const MOST_ENTRIES: usize = 500_000;
/// What any archive may unpack to, and how many times its own size a larger one may.
const ALWAYS_ALLOWED: u64 = 1 << 30;
const LARGEST_RATIO: u64 = 100;

enum Member<'a> {
    Folder,
    File { size: u64, is_executable: bool, time: SystemTime, contents: &'a mut dyn Read },
    Link(PathBuf),
    HardLink(PathBuf),
}

struct Extractor {
    root: PathBuf,
    entries: usize,
    bytes: u64,
    most_bytes: u64,
    /// The folder that was last found to lie inside `root`.
    checked: Option<PathBuf>,
}

/// Unpacks `archive` into the new folder `into`. Returns its single top folder, or else `into`.
pub fn unpack(archive: &Path, into: &Path) -> Result<PathBuf> {
    fs_err::create_dir_all(into)?;
    let size = fs_err::metadata(archive)?.len();
    let mut extractor = Extractor {
        root: fs_err::canonicalize(into)?,
        entries: 0,
        bytes: 0,
        most_bytes: ALWAYS_ALLOWED.max(size.saturating_mul(LARGEST_RATIO)),
        checked: None,
    };
    let mut file = BufReader::new(fs_err::File::open(archive)?);
    match file.fill_buf()? {
        [b'P', b'K', ..] => extractor.zip(file)?,
        [0x1f, 0x8b, ..] => extractor.tar(flate2::bufread::MultiGzDecoder::new(file))?,
        [b'B', b'Z', b'h', ..] => extractor.tar(bzip2::bufread::MultiBzDecoder::new(file))?,
        [0xfd, b'7', b'z', b'X', b'Z', ..] => {
            extractor.tar(lzma_rust2::XzReader::new(file, true))?
        }
        [0x28, 0xb5, 0x2f, 0xfd, ..] => {
            extractor.tar(ruzstd::decoding::StreamingDecoder::new(file).map_err(damaged)?)?
        }
        start if start.get(257..262) == Some(b"ustar") => extractor.tar(file)?,
        start => {
            let start = String::from_utf8_lossy(&start[..start.len().min(60)]).into_owned();
            return Err(Error::new("it is neither a tar nor a zip archive")
                .quoting(if start.contains(['\0', '\u{fffd}']) { "" } else { &start })
                .hint(
                    "check that the address leads to the file itself, and not to a page about it",
                ));
        }
    }
    // The Finder adds this folder beside the real one.
    files::remove(&into.join("__MACOSX"))?;
    let top: Vec<_> = fs_err::read_dir(into)?.take(2).collect::<Result<_, _>>()?;
    match top.as_slice() {
        [] => Err(Error::new("the archive is empty")),
        [only] if only.file_type()?.is_dir() => Ok(only.path()),
        _ => Ok(into.to_owned()),
    }
}

fn damaged(error: impl std::fmt::Display) -> Error {
    error!("the archive is damaged or cut short ({error})").hint("download it again")
}

fn check_name(name: &Path) -> Result<()> {
    match name.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir)) {
        true => Ok(()),
        false => Err(escapes(name)),
    }
}

fn escapes(name: &Path) -> Error {
    error!("`{}` would be written outside the archive's folder", name.display())
        .hint("do not trust this archive; get the source from elsewhere")
}

/// Prefers an entry's Unix time to its DOS time, which is local and has steps of two seconds.
fn zip_time(entry: &zip::read::ZipFile<impl Read>) -> Option<SystemTime> {
    for field in entry.extra_data_fields() {
        if let zip::ExtraField::ExtendedTimestamp(times) = field
            && let Some(seconds) = times.mod_time()
        {
            return Some(SystemTime::UNIX_EPOCH + Duration::from_secs(seconds.into()));
        }
    }
    let local = jiff::civil::DateTime::try_from(entry.last_modified()?).ok()?;
    jiff::tz::TimeZone::system().to_timestamp(local).ok()?.try_into().ok()
}

impl Extractor {
    fn tar(&mut self, stream: impl Read) -> Result<()> {
        let mut archive = tar::Archive::new(stream.take(self.most_bytes.saturating_mul(2)));
        for entry in archive.entries().map_err(damaged)? {
            let mut entry = entry.map_err(damaged)?;
            let name = entry.path().map_err(damaged)?.into_owned();
            let target = entry.link_name().map_err(damaged)?.unwrap_or_default().into_owned();
            let (kind, header) = (entry.header().entry_type(), entry.header());
            let seconds = Duration::from_secs(header.mtime().unwrap_or(0).min(u32::MAX.into()));
            let is_executable = header.mode().is_ok_and(|mode| mode & 0o100 != 0);
            let described = match kind {
                tar::EntryType::Directory => Member::Folder,
                tar::EntryType::Symlink => Member::Link(target),
                tar::EntryType::Link => Member::HardLink(target),
                _ if kind.is_file() || kind.is_contiguous() || kind.is_gnu_sparse() => {
                    Member::File {
                        size: entry.size(),
                        is_executable,
                        time: SystemTime::UNIX_EPOCH + seconds,
                        contents: &mut entry,
                    }
                }
                // This skips devices, pipes, and the header in which `git archive` names its commit.
                _ => continue,
            };
            self.write(&name, described)?;
        }
        // The compressor's own checksum comes last.
        std::io::copy(&mut archive.into_inner(), &mut std::io::sink()).map(drop).map_err(damaged)
    }

    fn zip(&mut self, file: impl Read + Seek) -> Result<()> {
        let mut archive = zip::ZipArchive::new(file).map_err(damaged)?;
        for index in 0..archive.len() {
            let mut entry = archive.by_index(index).map_err(|error| {
                error!("an entry of the archive cannot be read ({error})")
                    .hint("unpack it yourself, and name the folder with `path`")
            })?;
            let mut name = entry.name_raw().to_vec();
            if entry.system() == zip::System::Dos {
                name.iter_mut().filter(|byte| **byte == b'\\').for_each(|byte| *byte = b'/');
            }
            let described = if entry.is_dir() {
                Member::Folder
            } else if entry.is_symlink() {
                let mut target = Vec::new();
                entry.take(libc::PATH_MAX as u64).read_to_end(&mut target).map_err(damaged)?;
                Member::Link(OsString::from_vec(target).into())
            } else {
                Member::File {
                    size: entry.size(),
                    is_executable: entry.unix_mode().is_some_and(|mode| mode & 0o100 != 0),
                    time: zip_time(&entry).unwrap_or(SystemTime::UNIX_EPOCH),
                    contents: &mut entry,
                }
            };
            self.write(OsString::from_vec(name).as_ref(), described)?;
        }
        Ok(())
    }

    fn count(&mut self, bytes: u64) -> Result<()> {
        self.entries += 1;
        self.bytes = self.bytes.saturating_add(bytes);
        if self.entries > MOST_ENTRIES || self.bytes > self.most_bytes {
            let mebibytes = self.most_bytes >> 20;
            return Err(error!(
                "the archive unpacks to more than the limit of {MOST_ENTRIES} files or {mebibytes} MiB"
            )
            .hint("unpack it yourself, and name the folder with `path`"));
        }
        Ok(())
    }

    fn write(&mut self, name: &Path, entry: Member) -> Result<()> {
        self.count(if let Member::File { size, .. } = entry { size } else { 0 })?;
        let path = self.place_for(name)?;
        let is_folder = path.symlink_metadata().is_ok_and(|old| old.is_dir());
        match entry {
            Member::Folder if is_folder => return Ok(()),
            _ if path == self.root => return Err(escapes(name)),
            // A later entry replaces an earlier one, and is never written through it.
            _ => files::remove(&path)?,
        }
        if is_folder {
            self.checked = None;
        }
        match entry {
            Member::Folder => fs_err::create_dir(&path)?,
            Member::Link(target) => {
                self.checked = None;
                fs_err::os::unix::fs::symlink(target, &path)?;
            }
            Member::HardLink(target) => {
                fs_err::hard_link(self.place_for(&target).map_err(|_| escapes(name))?, &path)?;
                self.checked = None;
            }
            Member::File { size, is_executable, time, contents } => {
                let mut options = std::fs::File::options();
                let mode = if is_executable { 0o777 } else { 0o666 };
                let mut file = options.write(true).create_new(true).mode(mode).open(&path)?;
                match std::io::copy(&mut contents.take(size.saturating_add(1)), &mut file) {
                    // Files keep their order in time, which autotools relies on.
                    Ok(written) if written == size => {
                        file.set_modified(time.min(SystemTime::now()))?
                    }
                    Ok(_) => return Err(damaged(name.display())),
                    Err(error) if error.raw_os_error().is_some() => return Err(error.into()),
                    Err(error) => return Err(damaged(error)),
                }
            }
        }
        Ok(())
    }

    /// The path of the entry `name`, whose folder exists and, with all links followed, is inside.
    fn place_for(&mut self, name: &Path) -> Result<PathBuf> {
        check_name(name)?;
        let path: PathBuf = self.root.join(name).components().collect();
        let folder = path.parent().filter(|_| path != self.root).unwrap_or(&self.root);
        if self.checked.as_deref() != Some(folder) {
            let existing = folder.ancestors().find(|above| above.symlink_metadata().is_ok());
            let real = existing.and_then(|existing| existing.canonicalize().ok());
            if !real.is_some_and(|real| real.starts_with(&self.root)) {
                return Err(escapes(name));
            }
            fs_err::create_dir_all(folder)?;
            self.checked = Some(folder.to_owned());
        }
        Ok(path)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::io::Write;
    use tar::EntryType::{self, Link, Regular, Symlink};
    use zip::write::SimpleFileOptions;

    /// Each entry is a name, a kind, and a link's target. The names are written unchecked.
    fn unpacked(
        entries: &[(&str, EntryType, &str)],
        size: u64,
    ) -> (tempfile::TempDir, Result<PathBuf>) {
        let scratch = tempfile::tempdir().unwrap();
        fs_err::write(scratch.path().join("precious"), "kept").unwrap();
        let mut builder = tar::Builder::new(Vec::new());
        for (name, kind, target) in entries {
            let mut header = tar::Header::new_gnu();
            header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
            header.set_link_name_literal(target).unwrap();
            header.set_entry_type(*kind);
            header.set_size(size);
            header.set_cksum();
            builder.append(&header, std::io::empty()).unwrap();
        }
        let archive = scratch.path().join("archive");
        fs_err::write(&archive, builder.into_inner().unwrap()).unwrap();
        let result = unpack(&archive, &scratch.path().join("into"));
        assert_eq!(fs_err::read_to_string(scratch.path().join("precious")).unwrap(), "kept");
        assert_eq!(scratch.path().read_dir().unwrap().count(), 3);
        (scratch, result)
    }

    #[test]
    fn nothing_is_written_outside() {
        let cases: [&[_]; 7] = [
            &[("../precious", Regular, "")],
            &[("a/../../precious", Regular, "")],
            &[("/nonexistent/file", Regular, "")],
            &[("up", Symlink, ".."), ("up/precious", Regular, "")],
            &[("up", Symlink, "../new"), ("up/deep/file", Regular, "")],
            &[("a/x", Regular, ""), ("a", Symlink, ".."), ("a/precious", Regular, "")],
            &[("same", Link, "../precious")],
        ];
        for entries in cases {
            let error = unpacked(entries, 0).1.unwrap_err();
            assert!(error.message().contains("outside"), "{entries:?}: {error}");
        }
    }

    #[test]
    fn links_are_kept_and_a_file_replaces_one() {
        let (_scratch, top) = unpacked(
            &[
                ("./top/lib64/a", Regular, ""),
                ("top/lib", Symlink, "lib64"),
                ("top/lib/b", Link, "top/lib64/a"),
                ("top/c", Symlink, "../../precious"),
                ("top/c", Regular, ""),
            ],
            0,
        );
        let top = top.unwrap();
        assert!(top.join("lib64/b").is_file() && !top.join("c").is_symlink());
    }

    type ZipWriter = zip::ZipWriter<std::io::Cursor<Vec<u8>>>;

    fn zipped(fill: impl Fn(&mut ZipWriter) -> zip::result::ZipResult<()>) -> Vec<u8> {
        let mut writer = ZipWriter::new(Default::default());
        fill(&mut writer).unwrap();
        writer.finish().unwrap().into_inner()
    }

    fn unzipped(bytes: &[u8]) -> (tempfile::TempDir, Result<PathBuf>) {
        let scratch = tempfile::tempdir().unwrap();
        fs_err::write(scratch.path().join("archive"), bytes).unwrap();
        let result = unpack(&scratch.path().join("archive"), &scratch.path().join("into"));
        assert_eq!(scratch.path().read_dir().unwrap().count(), 2);
        (scratch, result)
    }

    #[test]
    fn a_zip_keeps_its_modes_times_and_links() {
        use std::os::unix::fs::MetadataExt;
        use zip::CompressionMethod::{Bzip2, Deflated, Stored};
        let files = [("top/é", Stored, 0o644), ("top/b", Deflated, 0o755), ("top/c", Bzip2, 0o644)];
        let (_scratch, top) = unzipped(&zipped(|writer| {
            for (minute, (name, method, mode)) in (0..).zip(files) {
                let time = zip::DateTime::from_date_and_time(2020, 1, 2, 3, minute, 0).unwrap();
                let options = SimpleFileOptions::default().compression_method(method);
                writer.start_file(name, options.unix_permissions(mode).last_modified_time(time))?;
                writer.write_all(name.as_bytes())?;
            }
            writer.add_symlink("top/link", "c", SimpleFileOptions::default())
        }));
        let top = top.unwrap();
        let [first, second] = ["é", "b"].map(|name| top.join(name).metadata().unwrap());
        assert_eq!([first.mode() & 0o100, second.mode() & 0o100], [0, 0o100]);
        assert_eq!(second.mtime() - first.mtime(), 60);
        assert_eq!(fs_err::read_to_string(top.join("link")).unwrap(), "top/c");
    }

    #[test]
    fn a_zip_that_escapes_or_is_damaged_is_refused() {
        let options =
            SimpleFileOptions::default().compression_method(zip::CompressionMethod::Stored);
        let with_file = |name: &str| {
            zipped(|writer| {
                writer.add_symlink("up", "..", options)?;
                writer.start_file(name, options)?;
                Ok(writer.write_all(b"contents")?)
            })
        };
        let mut changed = with_file("file");
        let cut = changed[..changed.len() - 30].to_vec();
        let start = memchr::memmem::find(&changed, b"contents").unwrap();
        changed[start] = b'C';
        for (bytes, words) in [
            (with_file("../file"), "outside"),
            (with_file("up/file"), "outside"),
            (changed, "damaged"),
            (cut, "damaged"),
        ] {
            let error = unzipped(&bytes).1.unwrap_err();
            assert!(error.message().contains(words), "{error}");
        }
    }

    #[test]
    fn a_huge_or_cut_file_is_refused() {
        for (size, words) in [(1 << 40, "limit"), (1 << 20, "cut short")] {
            let error = unpacked(&[("file", Regular, "")], size).1.unwrap_err();
            assert!(error.message().contains(words), "{error}");
        }
    }
}
