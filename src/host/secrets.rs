//! Masks what looks like a secret, by the patterns of `data/secrets.toml`.

use std::borrow::Cow;
use std::sync::LazyLock;

use regex::{Captures, Regex, RegexBuilder};

pub const MASK: &str = "***";

struct Patterns {
    addresses: Vec<Regex>,
    others: Vec<Regex>,
    name: Regex,
    harmless: Regex,
}

static PATTERNS: LazyLock<Patterns> = LazyLock::new(|| {
    #[derive(serde::Deserialize)]
    #[serde(deny_unknown_fields)]
    struct PatternFile {
        addresses: Vec<String>,
        names: String,
        values: Vec<String>,
        harmless: String,
    }
    let PatternFile { addresses, names, values, harmless } =
        toml::from_str(include_str!("../../data/secrets.toml")).expect("the tests read this file");
    // Unicode's classes take milliseconds to compile, and every `status` needs these patterns.
    let compile = |pattern: &String| {
        let ascii = pattern.replace(r"[\w", "[A-Za-z0-9_").replace(r"\w", "[A-Za-z0-9_]");
        RegexBuilder::new(&ascii.replace(r"\b", r"(?-u:\b)")).build().expect("the tests use it")
    };
    let value = r#"(?:\\?"([^"\\]+)|'([^']+)|\[([^\]]+)|([^\s"'&,;]+))"#;
    let gap = r#"(?:(?:[ \t]|\\\r?\n)+|["'],\s*)"#;
    let named = [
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
