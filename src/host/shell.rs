//! The one function that quotes words for bash.

use std::borrow::Cow;
use std::path::Path;

use crate::diagnostic::text::one_line;

/// For each byte, whether it means nothing to bash.
static IS_PLAIN: [bool; 256] = {
    let (mut table, mut byte) = ([false; 256], 0u8);
    while byte < 128 {
        table[byte as usize] = byte.is_ascii_alphanumeric()
            || matches!(byte, b'_' | b'-' | b'+' | b'=' | b'.' | b',' | b':' | b'/' | b'@' | b'%');
        byte += 1;
    }
    table
};

/// Quotes `word`, if it needs quotes, so that bash reads it back as that one word.
pub fn quote(word: &str) -> Cow<'_, str> {
    if !word.is_empty() && word.as_bytes().iter().all(|byte| IS_PLAIN[*byte as usize]) {
        return Cow::Borrowed(word);
    }
    // A literal line break would let text pass for a directive, and sbatch refuses CRLF.
    if word.contains(|c: char| c.is_ascii_control()) {
        let mut quoted = String::from("$'");
        for c in word.chars() {
            match c {
                '\n' => quoted.push_str("\\n"),
                '\'' | '\\' => quoted.extend(['\\', c]),
                c if c.is_ascii_control() => quoted.push_str(&format!("\\x{:02x}", c as u8)),
                c => quoted.push(c),
            }
        }
        return Cow::Owned(quoted + "'");
    }
    Cow::Owned(format!("'{}'", word.replace('\'', r"'\''")))
}

pub fn quote_path(path: &Path) -> String {
    quote(&path.to_string_lossy()).into_owned()
}

/// Quotes the words and joins them into one command line.
pub fn join<S: AsRef<str>>(words: impl IntoIterator<Item = S>) -> String {
    words.into_iter().map(|word| quote(word.as_ref()).into_owned()).collect::<Vec<_>>().join(" ")
}

/// Escapes `text` for a place where only `$`, a backquote and a backslash are special.
pub fn escape_expansions(text: &str) -> String {
    text.replace('\\', r"\\").replace('$', r"\$").replace('`', r"\`")
}

/// A comment line that `text` cannot break out of.
pub fn comment(text: &str) -> String {
    format!("# {}", one_line(text))
}

pub fn is_variable_name(name: &str) -> bool {
    name.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_')
        && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
}

/// Whether `word` has the form `NAME=value`.
pub fn is_assignment(word: &str) -> bool {
    word.split_once('=').is_some_and(|(name, _)| is_variable_name(name))
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::host::{Command, Environment};

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 40, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default()
        })]

        #[test]
        fn bash_reads_back_every_word(words in prop::collection::vec("[\\x01-\\x7fé€ '\\\\$]{0,12}", 1..20)) {
            let printed = Command::new("bash", &Environment::of_this_process())
                .args(["-c", &format!("printf '%s\\0' {}", join(&words))])
                .read(Duration::from_secs(60))
                .unwrap();
            prop_assert_eq!(printed.split_terminator('\0').collect::<Vec<_>>(), words);
        }
    }
}
