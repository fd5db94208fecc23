//! Reads pip's requirements files, as far as is needed to follow their paths.

use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use regex::Regex;

use super::definition::{Definition, Surroundings, error_in};
use crate::diagnostic::Result;
use crate::host::{Digest, Word};

/// The most requirements files that may include one another in a chain.
const DEEPEST_INCLUDE: usize = 20;
/// A larger wheel in the project is known by its name and size, since every run would read it.
const LARGEST_DIGESTED: u64 = 64 << 20;

/// A path, with the name before it and the extras and the marker after it.
static LOCAL: LazyLock<Regex> = LazyLock::new(|| {
    let pattern = r"^(?:[A-Za-z0-9._-]+(\[[^\]]*\])? *@ *)?([^;\[#@]+?)(?:#egg=[A-Za-z0-9._-]+)?(\[[^\]]*\])? *(;.*)?$";
    Regex::new(pattern).expect("the pattern is valid")
});

/// The lines for pip or uv, from all the files together, with absolute paths.
#[derive(Default)]
pub struct PipPackages {
    /// Lines such as `--index-url`, which may hold credentials.
    pub options: Vec<String>,
    /// What comes from an index or an address.
    pub wanted: Vec<String>,
    pub constraints: Vec<String>,
    /// Wheels and archives on this machine.
    pub files: Vec<String>,
}

/// The file that a line is in.
#[derive(Clone, Copy)]
struct Place<'a> {
    file: &'a Path,
    text: &'a str,
    is_constraint: bool,
    depth: usize,
}

/// The lines as pip sees them: joined at a backslash, and without comments.
fn logical_lines(text: &str) -> Vec<String> {
    let uncommented = |line: &str| {
        let is_comment = |(at, _): &(usize, &str)| *at == 0 || line[..*at].ends_with([' ', '\t']);
        let end = line.match_indices('#').find(is_comment).map_or(line.len(), |(at, _)| at);
        line[..end].trim().to_owned()
    };
    let joined = Vec::from_iter(text.lines().map(uncommented)).join("\n").replace("\\\n", " ");
    let lines = joined.lines().map(|line| line.trim_end_matches('\\').trim().to_owned());
    lines.filter(|line| !line.is_empty()).collect()
}

/// The value of the option that `line` is, in any of pip's spellings.
pub(super) fn value_of<'l>(line: &'l str, short: &str, long: &str) -> Option<&'l str> {
    let after_long = line.strip_prefix(long).filter(|rest| rest.starts_with([' ', '\t', '=']));
    let rest = after_long.map(|rest| &rest[1..]).or(line.strip_prefix(short))?;
    Some(rest.trim().trim_matches(['"', '\'']))
}

/// `path` as an address, which unlike a path may hold a space in a requirements file.
pub(super) fn address_of(path: &Path) -> String {
    let encode = |byte: &u8| match byte.is_ascii_alphanumeric() || b"/._-+~".contains(byte) {
        true => char::from(*byte).to_string(),
        false => format!("%{byte:02X}"),
    };
    format!("file://{}", String::from_iter(path.as_os_str().as_encoded_bytes().iter().map(encode)))
}

/// The path that `written` names, which may be relative. It is `None` for another machine's address.
pub(super) fn path_in(written: &str, around: Surroundings) -> Option<PathBuf> {
    let text = Word::parse(written).expand(around.environment);
    let Some(address) = text.strip_prefix("file://").or(text.strip_prefix("file:")) else {
        let home = text.strip_prefix("~/").zip(around.environment.get("HOME"));
        let path = home.map_or(PathBuf::from(&text), |(rest, home)| Path::new(home).join(rest));
        return (!text.contains("://")).then_some(path);
    };
    let mut pieces = address.split('%');
    let mut bytes = pieces.next().unwrap_or_default().as_bytes().to_vec();
    for piece in pieces {
        bytes.push(u8::from_str_radix(piece.get(..2)?, 16).ok()?);
        bytes.extend(piece[2..].bytes());
    }
    Some(String::from_utf8_lossy(&bytes).into_owned().into())
}

fn is_path(written: &str) -> bool {
    let is_archive = [".whl", ".tar.gz", ".zip"].iter().any(|it| written.ends_with(it));
    written.starts_with("file:") || written.starts_with('.') || written.contains('/') || is_archive
}

impl Definition {
    pub(super) fn read_requirements(
        &mut self,
        file: &Path,
        text: &str,
        around: Surroundings,
    ) -> Result<()> {
        self.add_lines(text, Place { file, text, is_constraint: false, depth: 0 }, around)
    }

    /// Adds `lines`, which stand somewhere in `text`, that of the definition's own file.
    pub(super) fn add_requirements(
        &mut self,
        lines: &str,
        text: &str,
        around: Surroundings,
    ) -> Result<()> {
        let file = self.file.clone();
        self.add_lines(lines, Place { file: &file, text, is_constraint: false, depth: 0 }, around)
    }

    fn add_lines(&mut self, lines: &str, place: Place, around: Surroundings) -> Result<()> {
        for line in logical_lines(lines) {
            self.note(&Vec::from_iter(line.split_whitespace()).join(" "));
            self.add_line(&line, place, around).map_err(|error| match error.location() {
                Some(_) => error,
                None => error_in(place.file, place.text, &line, error),
            })?;
        }
        Ok(())
    }

    fn add_line(&mut self, line: &str, place: Place, around: Surroundings) -> Result<()> {
        let beside = |written| Some(place.file.parent()?.join(path_in(written, around)?));
        let constraints = value_of(line, "-c", "--constraint");
        let editable = value_of(line, "-e", "--editable");
        if let Some(written) = constraints.or(value_of(line, "-r", "--requirement")) {
            let is_constraint = place.is_constraint || constraints.is_some();
            match beside(written) {
                Some(file) => self.include(&file, is_constraint, place.depth + 1, around)?,
                None => self.pip.wanted.push(line.to_owned()),
            }
        } else if let Some(folder) =
            value_of(line, "-f", "--find-links").and_then(beside).filter(|it| it.exists())
        {
            self.pip.options.push(format!("--find-links {}", address_of(&folder)));
        } else if line.starts_with('-') && editable.is_none() {
            self.pip.options.push(line.to_owned());
        } else if place.is_constraint {
            self.pip.constraints.push(line.to_owned());
        } else {
            self.add_package(editable.unwrap_or(line), editable.is_some(), around)?;
        }
        Ok(())
    }

    fn include(
        &mut self,
        file: &Path,
        is_constraint: bool,
        depth: usize,
        around: Surroundings,
    ) -> Result<()> {
        if depth > DEEPEST_INCLUDE {
            return Err(error!("{} includes itself", file.display()).hint("remove this line"));
        }
        let text = self.text_of(file)?;
        self.add_lines(&text, Place { file, text: &text, is_constraint, depth }, around)
    }

    fn add_package(&mut self, line: &str, is_editable: bool, around: Surroundings) -> Result<()> {
        let parts = LOCAL.captures(line).filter(|parts| is_editable || is_path(&parts[2]));
        let Some((path, parts)) = parts.and_then(|it| Some((path_in(&it[2], around)?, it))) else {
            // A repository that is editable would be cloned for editing, which no job does.
            self.pip.wanted.push(line.to_owned());
            return Ok(());
        };
        let part = |number| parts.get(number).map_or("", |found| found.as_str());
        let (extras, marker) = (format!("{}{}", part(1), part(3)), part(4));
        // pip starts at the current folder, which is mostly the project's, and conda at the file's.
        let mut starts = [around.root, self.folder()];
        if !matches!(self.kind, super::definition::DefinitionKind::Requirements) {
            starts.reverse();
        }
        let is_package = |it: &PathBuf| it.is_file() || super::local::is_package(it);
        let Some(found) = starts.iter().map(|start| start.join(&path)).find(is_package) else {
            return Err(error!(
                "there is no Python package at {}",
                starts[0].join(&path).display()
            )
            .hint("correct the path, or ask for the package by its name and version"));
        };
        let found = fs_err::canonicalize(found)?;
        if found.is_dir() {
            return self.add_local(&found, &extras, is_editable, None, around);
        }
        self.note_archive(&found)?;
        self.pip.files.push(format!("{}{extras} {marker}", address_of(&found)));
        Ok(())
    }

    fn note_archive(&mut self, file: &Path) -> Result<()> {
        let size = fs_err::metadata(file)?.len();
        let contents = (size <= LARGEST_DIGESTED).then(|| Digest::of_file(file)).transpose()?;
        self.readers = self.readers.and(crate::host::Readers::of(file));
        self.note(&contents.unwrap_or(size.to_string()));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_are_joined_and_lose_their_comments() {
        let text =
            "# all\na==1 \\\n  --hash=sha256:00 # why\n\n  b @ https://h/b.whl#sha256=11\t#x\nc \\";
        let expected = ["a==1  --hash=sha256:00", "b @ https://h/b.whl#sha256=11", "c"];
        assert_eq!(logical_lines(text), expected);
    }

    #[test]
    fn an_option_has_several_spellings() {
        for line in ["-r a b", "-ra b", "--requirement=a b", "--requirement \"a b\""] {
            assert_eq!(value_of(line, "-r", "--requirement"), Some("a b"));
        }
        assert_eq!(value_of("--require-hashes", "-r", "--requirement"), None);
        assert_eq!(value_of("--extra-index-url x", "-e", "--editable"), None);
    }
}
