//! What is noted of each file that a build wrote.

use std::io::Read;
use std::path::Path;
use std::sync::LazyLock;

use regex::bytes::Regex;

use super::{Artifact, BUILD_TOOLS};
use crate::host::Digest;

/// A file is read in pieces of this size.
const PIECE: u64 = 64 << 20;

/// Returns `None` if `file` is gone, or is neither a file nor a link.
pub fn describe(file: &Path, prefix: &Path) -> Option<Artifact> {
    static OF_BOOKKEEPING: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(&BUILD_TOOLS.bookkeeping.lines).expect("the tests use it"));
    let prefix = prefix.file_name().unwrap_or_default().as_encoded_bytes();
    if let Ok(target) = file.read_link() {
        let names_prefix =
            memchr::memmem::find(target.as_os_str().as_encoded_bytes(), prefix).is_some();
        let digest = Digest::default().add(target.as_os_str().as_encoded_bytes()).short();
        return Some(Artifact { digest, names_prefix, lists_dependencies: false });
    }
    let mut opened = file.is_file().then(|| std::fs::File::open(file))?.ok()?;
    let (mut digest, mut piece) = (Digest::default(), Vec::new());
    let mut output =
        Artifact { digest: String::new(), names_prefix: false, lists_dependencies: false };
    for index in 0.. {
        // The name of the prefix may lie across two pieces.
        piece.drain(..piece.len().saturating_sub(prefix.len()));
        if (&mut opened).take(PIECE).read_to_end(&mut piece).ok()? == 0 {
            break;
        }
        output.lists_dependencies = index == 0 && lists_dependencies(&piece);
        let text = match file.extension().is_some_and(|ending| ending == "ninja") {
            true => OF_BOOKKEEPING.replace_all(&piece, &b""[..]),
            false => piece.as_slice().into(),
        };
        let mut start = 0;
        for at in memchr::memmem::find_iter(&text, prefix) {
            digest.add(&text[start..at]);
            (start, output.names_prefix) = (at + prefix.len(), true);
        }
        digest.add(&text[start..]);
    }
    Some(Artifact { digest: digest.short(), ..output })
}

/// Whether `text` has only lines of the form `target: file...`, which set nothing and run nothing.
fn lists_dependencies(text: &[u8]) -> bool {
    let Ok(text) = str::from_utf8(text) else { return false };
    let is_plain = |line: &str| {
        line.trim().is_empty()
            || line.starts_with('#')
            || (!line.starts_with('\t') && line.contains(':') && !line.contains(['=', ';', '$']))
    };
    let joined = text.replace("\\\n", " ");
    joined.lines().all(is_plain)
        && joined.lines().any(|it| it.contains(':') && !it.starts_with('#'))
}
