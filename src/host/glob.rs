//! Paths with wildcards.

use std::path::{Path, PathBuf};

use regex::Regex;

/// The paths that `pattern` names, in order. `*` and `?` match within one name.
pub fn matching(pattern: &Path) -> Vec<PathBuf> {
    matching_in(Path::new(""), pattern)
}

/// As `matching`, for a pattern that starts in `folder`. The folder's own name is no pattern.
pub fn matching_in(folder: &Path, pattern: &Path) -> Vec<PathBuf> {
    let mut found = vec![folder.to_owned()];
    for part in pattern.iter().map(|part| part.to_string_lossy()) {
        let wildcard = part.contains(['*', '?']).then(|| as_regex(&part)).flatten();
        let children = |folder: &PathBuf| match &wildcard {
            Some(regex) if !folder.join(&*part).exists() => {
                let is_wanted = |name: &String| {
                    regex.is_match(name) && (part.starts_with('.') || !name.starts_with('.'))
                };
                names_in(folder)
                    .into_iter()
                    .filter(is_wanted)
                    .map(|name| folder.join(name))
                    .collect()
            }
            _ => vec![folder.join(&*part)],
        };
        found = found.iter().flat_map(children).filter(|path| path.exists()).collect();
    }
    found
}

/// Whether `pattern` names the path `name`, which need not exist.
pub fn is_match(pattern: &str, name: &str) -> bool {
    as_regex(pattern.trim_start_matches("./")).is_some_and(|regex| regex.is_match(name))
}

fn as_regex(pattern: &str) -> Option<Regex> {
    let wild = regex::escape(pattern).replace(r"\*", "[^/]*").replace(r"\?", "[^/]");
    Regex::new(&format!("^{wild}$")).ok()
}

pub fn names_in(folder: &Path) -> Vec<String> {
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
    let mut names: Vec<String> =
        entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
    names.sort();
    names
}
