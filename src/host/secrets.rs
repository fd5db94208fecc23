//! Masks what looks like a secret, by the patterns of `data/secrets.toml`.

use std::borrow::Cow;
use std::path::Path;
use std::sync::LazyLock;

use regex::{Captures, Regex, RegexBuilder};

pub const MASK: &str = "***";

struct Patterns {
    addresses: Vec<Regex>,
    /// Those that know a secret by its form, and then the `NAMED` that know it by its name.
    others: Vec<Regex>,
    name: Regex,
    harmless: Regex,
}

const NAMED: usize = 3;

#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields)]
struct PatternFile {
    addresses: Vec<String>,
    names: String,
    values: Vec<String>,
    harmless: String,
    keys: String,
    files: String,
    code: String,
}

fn pattern_file() -> PatternFile {
    toml::from_str(include_str!("../../data/secrets.toml")).expect("the tests read this file")
}

/// The patterns `keys`, `files` and `code`, which only an archive needs.
static OF_FILES: LazyLock<[Regex; 3]> = LazyLock::new(|| {
    let PatternFile { keys, files, code, .. } = pattern_file();
    [keys, files, code].map(|pattern| Regex::new(&pattern).expect("the tests use it"))
});

static PATTERNS: LazyLock<Patterns> = LazyLock::new(|| {
    let PatternFile { addresses, names, values, harmless, .. } = pattern_file();
    // Unicode's classes take milliseconds to compile, and every `status` needs these patterns.
    let compile = |pattern: &String| {
        let ascii = pattern.replace(r"[\w", "[A-Za-z0-9_").replace(r"\w", "[A-Za-z0-9_]");
        RegexBuilder::new(&ascii.replace(r"\b", r"(?-u:\b)")).build().expect("the tests use it")
    };
    let value = r#"(?:\\?"([^"\\]+)|'([^']+)|\[([^\]]+)|([^\s"'&,;]+))"#;
    let gap = r#"(?:(?:[ \t]|\\\r?\n)+|["'],\s*)"#;
    let named: [String; NAMED] = [
        format!(r#"(?:{names})["']?(?: *= *|: +){value}"#),
        format!(r#"(?:^|[\s"'])--?[\w.-]*(?:{names}){gap}{value}"#),
        format!(r#"(?:^|[\s"'])--?(?:v|var|set)(?: +|["'],\s*["'])\w*(?:{names}){gap}{value}"#),
    ];
    Patterns {
        addresses: addresses.iter().map(compile).collect(),
        others: values.iter().chain(&named).map(compile).collect(),
        name: compile(&format!("(?:{names})$")),
        harmless: compile(&harmless),
    }
});

fn replace<'t, 'p>(text: &'t str, patterns: impl Iterator<Item = &'p Regex>) -> Cow<'t, str> {
    let masked = |found: &Captures| {
        let whole = found.get_match();
        let secret = found.iter().skip(1).flatten().next();
        let secret = secret.filter(|secret| !PATTERNS.harmless.is_match(secret.as_str()));
        let Some(secret) = secret else { return whole.as_str().to_owned() };
        let (before, after) = (secret.start() - whole.start(), secret.end() - whole.start());
        format!("{}{MASK}{}", &whole.as_str()[..before], &whole.as_str()[after..])
    };
    patterns.fold(Cow::Borrowed(text), |text, pattern| match pattern.replace_all(&text, masked) {
        Cow::Owned(changed) if changed != text => Cow::Owned(changed),
        _ => text,
    })
}

/// Masks the passwords and tokens of the URLs in `text`.
pub fn mask_addresses(text: &str) -> Cow<'_, str> {
    replace(text, PATTERNS.addresses.iter())
}

/// Masks anything that looks like a secret. The result is borrowed if `text` holds none.
pub fn mask(text: &str) -> Cow<'_, str> {
    replace(text, PATTERNS.addresses.iter().chain(&PATTERNS.others))
}

/// As `mask`, for the value of the variable or option `name`.
pub fn mask_value<'t>(name: &str, value: &'t str) -> Cow<'t, str> {
    match !value.is_empty() && PATTERNS.name.is_match(name) && !PATTERNS.harmless.is_match(value) {
        true => Cow::Owned(MASK.into()),
        false => mask(value),
    }
}

/// As `mask`, for the words of a command, where an option's value may be the next word.
pub fn mask_words(words: &mut [String]) {
    for at in 0..words.len() {
        let before = |steps| at.checked_sub(steps).map_or("", |at| words[at].as_str());
        // LAMMPS takes a variable as `-var NAME VALUE`.
        let is_named = before(1).starts_with('-') || ["-v", "-var", "--set"].contains(&before(2));
        let option = if is_named { before(1) } else { "" };
        words[at] = match words[at].split_once('=').filter(|(name, _)| !name.contains([' ', '/'])) {
            Some((name, value)) if !PATTERNS.name.is_match(option) => {
                format!("{name}={}", mask_value(name, value))
            }
            _ => mask_value(option, &words[at]).into_owned(),
        };
    }
}

pub fn mask_keys(text: &str) -> Cow<'_, str> {
    OF_FILES[0].replace_all(text, MASK)
}

/// Whether `path` is that of a file which is made to hold secrets, such as `.env`.
pub fn is_secret_file(path: &Path) -> bool {
    OF_FILES[1].is_match(&path.to_string_lossy())
}

pub fn is_code(path: &Path) -> bool {
    OF_FILES[2].is_match(&path.to_string_lossy())
}

/// The secrets in the text of a file. A name alone proves less than it does for `mask`, since a file
/// that is wrongly taken for a secret is lost to its reader: the value must look like a literal.
pub fn found_in(text: &str, is_code: bool) -> Vec<&str> {
    let (by_form, by_name) = PATTERNS.others.split_at(PATTERNS.others.len() - NAMED);
    let certain = PATTERNS.addresses.iter().chain(by_form).chain([&OF_FILES[0]]);
    let patterns = certain.map(|it| (it, true)).chain(by_name.iter().map(|it| (it, false)));
    let mut all = Vec::new();
    for (pattern, is_certain) in patterns {
        for found in pattern.captures_iter(text) {
            let Some(secret) = found.iter().skip(1).flatten().next() else { continue };
            let (name, value) =
                (text[found.get_match().start()..secret.start()].to_lowercase(), secret.as_str());
            let is_telling = ["pass", "secret", "api"].iter().any(|word| name.contains(word))
                || (!is_code && name.contains("token"))
                || value.contains(|c: char| c.is_ascii_digit());
            let is_literal = value.len() >= 6
                && is_telling
                && !value.contains(|c: char| c.is_whitespace() || "()[]{}<>".contains(c))
                && (!is_code || name.ends_with(['"', '\'']));
            if (is_certain || is_literal) && !PATTERNS.harmless.is_match(value) {
                all.push(value);
            }
        }
    }
    all
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn secrets_are_masked_in_each_usual_form() {
        for (text, masked) in [
            ("a --token \\\n  x7 --password\ty8", "a --token \\\n  *** --password\t***"),
            ("https://oauth2:hunter2@example.org/a.git", "https://oauth2:***@example.org/a.git"),
            (
                "https://example.org/a?private_token=x7&v=1",
                "https://example.org/a?private_token=***&v=1",
            ),
            (
                "HF_TOKEN=abc python x.py --api-key 'a b'",
                "HF_TOKEN=*** python x.py --api-key '***'",
            ),
            ("env.WANDB_API_KEY = \"abc\"", "env.WANDB_API_KEY = \"***\""),
            (r#"command = ["a", "--password", "abc"]"#, r#"command = ["a", "--password", "***"]"#),
            ("lmp -var password abc -var n 8", "lmp -var password *** -var n 8"),
            ("\"--token\",\n  \"abc\",", "\"--token\",\n  \"***\","),
            ("curl -H 'Authorization: Bearer abcdefgh1'", "curl -H 'Authorization: Bearer ***'"),
            ("login ghp_aaaaaaaaaaaaaaaaaaaaaaaa", "login ***"),
        ] {
            assert_eq!(mask(text), masked);
            assert_eq!(mask(masked), masked);
        }
        let mut words = ["a", "--token", "b=c", "--password=d e", "-n", "4"].map(String::from);
        mask_words(&mut words);
        assert_eq!(words, ["a", "--token", "***", "--password=***", "-n", "4"]);
    }

    #[test]
    fn in_code_only_a_literal_is_a_secret() {
        let code =
            "token = next_token(p);\ntoken = tokens;\npad_token = \"<pad>\"\nSORT_KEY = \"energy\"";
        assert!(found_in(code, true).is_empty());
        assert_eq!(
            found_in("password = 'letmein'\nHF_TOKEN = \"abcde1\"", true),
            ["letmein", "abcde1"]
        );
        assert_eq!(found_in("wandb_token: abcdefg", false), ["abcdefg"]);
        for (path, is_secret) in
            [("a/.env.local", true), ("hf_token.txt", true), ("token.c", false), ("car.key", false)]
        {
            assert_eq!(is_secret_file(Path::new(path)), is_secret, "{path}");
        }
    }

    #[test]
    fn ordinary_text_stays() {
        for text in [
            "ssh://git@example.org/a.git https://oauth2:$TOKEN@example.org/a.git",
            "--max-tokens 512 --tokenizer gpt2 --bos-token 1 TOKENIZERS_PARALLELISM=false",
            "--private-key ~/.ssh/id HF_TOKEN=$HF_TOKEN key = energy --use-token --fast",
        ] {
            assert!(matches!(mask(text), Cow::Borrowed(_)), "{}", mask(text));
        }
    }
}
