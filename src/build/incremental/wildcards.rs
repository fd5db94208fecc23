//! The wildcards of makefiles. make lists a folder whenever it looks for a file there, so only
//! the wildcards tell whether a new file in it can matter.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::LazyLock;

use regex::{Regex, RegexSet};

/// Regular expressions for the names that the wildcards of makefiles can match.
pub type Wildcards = BTreeSet<String>;

pub fn in_makefile(file: &Path) -> Wildcards {
    let text = std::fs::read(file).unwrap_or_default();
    if file.extension().is_some_and(|ending| ending == "ninja") || text.contains(&0) {
        return BTreeSet::new();
    }
    in_text(&String::from_utf8_lossy(&text))
}

fn in_text(text: &str) -> Wildcards {
    static REFERENCE: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"\$(?:\([\w*?@<]+\)|\{\w+\}|[^({])").expect("the pattern is valid")
    });
    let mut patterns = BTreeSet::new();
    for line in text.replace("\\\n", " ").lines().filter(|line| line.contains(['*', '?', '['])) {
        // The shell expands the wildcards in a rule's commands, and the trace shows that.
        if line.starts_with('\t') && !line.contains("wildcard") && !line.contains('=') {
            continue;
        }
        let line = line.split('#').next().unwrap_or_default().replace("?=", " ");
        let line = REFERENCE.replace_all(&line, "\0");
        let words = line.split(|c: char| c.is_whitespace() || "(){},:=;'\"".contains(c));
        let parts =
            words.filter(|word| word.contains(['*', '?', '['])).flat_map(|word| word.split('/'));
        patterns
            .extend(parts.filter(|part| part.contains(['*', '?', '[', '\0'])).filter_map(as_regex));
    }
    patterns
}

/// A zero byte in `part` stands for a variable, which matches anything. Alone, it names a folder.
fn as_regex(part: &str) -> Option<String> {
    static CLASS: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"\[[^\]]+\]").expect("the pattern is valid"));
    let part = CLASS.replace_all(part, "?");
    let pieces = part.chars().map(|c| match c {
        '*' | '\0' | '%' => ".*".to_owned(),
        '?' => ".".to_owned(),
        other => regex::escape(other.encode_utf8(&mut [0; 4])),
    });
    // A wildcard does not match the dot of a hidden file.
    let hidden = if part.starts_with(['*', '?']) { "-" } else { "[-+]" };
    (part != "\0").then(|| format!("^{hidden}{}$", pieces.collect::<String>()))
}

/// Tells whether any of `patterns` matches a file's name.
pub fn matcher(patterns: &Wildcards) -> impl Fn(&str) -> bool {
    let set = std::cell::LazyCell::new(move || RegexSet::new(patterns).ok());
    move |name| {
        let hidden = if name.starts_with('.') { '+' } else { '-' };
        set.as_ref().is_none_or(|set| set.is_match(&format!("{hidden}{name}")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_wildcards_that_make_expands_count() {
        let makefile = "#*****\nCC ?= cc\nSRC = $(wildcard $(DIR)/*.[ch] *.$(EXT)_in) \\\n  lib/part?.f90\n\
                        %.o: %.c\n\t$(CC) -c $*.c\nclean:\n\trm -rf build/* *.log\n";
        let patterns = in_text(makefile);
        let matches = matcher(&patterns);
        for name in ["new.c", "new.h", "a.txt_in", "part2.f90"] {
            assert!(matches(name), "{name}");
        }
        for name in ["notes.txt", "run.log", ".main.c", "main.c~", "part22.f90"] {
            assert!(!matches(name), "{name}");
        }
    }
}
