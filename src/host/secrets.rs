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
    archive: ArchivePatterns,
}

#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields)]
struct ArchivePatterns {
    values: Vec<String>,
    named: Vec<String>,
    telling: String,
    innocent: String,
    placeholders: String,
}

/// The table `archive`, compiled.
struct InFiles {
    values: Vec<Regex>,
    named: Vec<Regex>,
    telling: Regex,
    innocent: Regex,
    placeholders: Regex,
    literal: Regex,
    uuid: Regex,
    word: Regex,
}

/// A telling word counts within so many bytes before a literal.
const NEAR: usize = 48;
/// A longer literal is an encoded picture or array.
const LONGEST_LITERAL: usize = 256;

static IN_FILES: LazyLock<InFiles> = LazyLock::new(|| {
    let PatternFile { names, archive, .. } = pattern_file();
    InFiles {
        values: archive.values.iter().map(|it| compile(it)).collect(),
        named: archive.named.iter().map(|it| compile(&it.replace("NAMES", &names))).collect(),
        telling: compile(&archive.telling),
        placeholders: compile(&archive.placeholders),
        innocent: compile(&archive.innocent),
        literal: compile("[A-Za-z0-9+/_-]{20,}"),
        uuid: compile("^[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}$"),
        word: compile("[A-Z][a-z]{2,}"),
    }
});

/// Unicode's classes take milliseconds to compile, and every `status` needs some of the patterns.
fn compile(pattern: &str) -> Regex {
    let ascii = pattern.replace(r"[\w", "[A-Za-z0-9_").replace(r"\w", "[A-Za-z0-9_]");
    RegexBuilder::new(&ascii.replace(r"\b", r"(?-u:\b)")).build().expect("the tests use it")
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
    let value = r#"(?:\\?"([^"\\]+)|'([^']+)|\[([^\]]+)|([^\s"'&,;]+))"#;
    let gap = r#"(?:(?:[ \t]|\\\r?\n)+|["'],\s*)"#;
    let named: [String; NAMED] = [
        format!(r#"(?:{names})["']?(?: *= *|: +){value}"#),
        format!(r#"(?:^|[\s"'])--?[\w.-]*(?:{names}){gap}{value}"#),
        format!(r#"(?:^|[\s"'])--?(?:v|var|set)(?: +|["'],\s*["'])\w*(?:{names}){gap}{value}"#),
    ];
    Patterns {
        addresses: addresses.iter().map(|it| compile(it)).collect(),
        others: values.iter().chain(&named).map(|it| compile(it)).collect(),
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
    let (certain, by_name) =
        (certain.chain(&IN_FILES.values), by_name.iter().chain(&IN_FILES.named));
    let patterns = certain.map(|it| (it, true)).chain(by_name.map(|it| (it, false)));
    let mut all = Vec::from_iter(random_literals(text));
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
    let mut seen = std::collections::HashSet::new();
    all.retain(|value| seen.insert(*value) && !IN_FILES.placeholders.is_match(value));
    all
}

/// Whether `literal` was drawn by chance, and not put together from words and numbers.
fn is_random(literal: &str) -> bool {
    let pieces = literal.split(|c: char| !c.is_ascii_alphanumeric());
    let longest = pieces.max_by_key(|it| it.len()).unwrap_or_default();
    let digits = longest.bytes().filter(u8::is_ascii_digit).count();
    let kinds = std::collections::BTreeSet::from_iter(longest.bytes()).len();
    let words = IN_FILES.word.find_iter(longest).map(|it| it.as_str());
    let words = Vec::from_iter(words.filter(|it| it.contains(|c| "aeiouyAEIOU".contains(c))));
    let is_wordy = words.len() >= 3 && words.concat().len() * 3 >= longest.len() * 2;
    let is_mixed = digits >= 1 && longest.len() - digits >= 3;
    IN_FILES.uuid.is_match(literal) || (longest.len() >= 16 && kinds >= 10 && is_mixed && !is_wordy)
}

/// The long, random literals that stand as a value shortly after a word such as `key` or `login`.
fn random_literals(text: &str) -> impl Iterator<Item = &str> {
    let is_secret = |found: &regex::Match| {
        let (literal, after) = (found.as_str(), &text[found.end()..]);
        let is_path = literal.starts_with('/')
            || after.strip_prefix('.').is_some_and(|it| it.starts_with(char::is_alphanumeric));
        if is_path || literal.len() > LONGEST_LITERAL || !is_random(literal) {
            return false;
        }
        // The value may stand on a line of its own. In a notebook a line ends in `\n`.
        let before = text[..found.start()].trim_end_matches(|c| " \t\r\n\\\"'".contains(c));
        let is_quoted = text[..found.start()].ends_with(['"', '\'']);
        let start = (before.len().saturating_sub(NEAR)..).find(|at| before.is_char_boundary(*at));
        let near = before[start.unwrap_or(0)..].rsplit(['\n', '\0']).next().unwrap_or_default();
        let near = near.rsplit("\\n").next().unwrap_or_default();
        let Some(word) = IN_FILES.telling.find_iter(near).last() else { return false };
        let gap = &near[word.end()..];
        // In `{"key": "a", "id": "..."}` the word belongs to another value.
        let is_of_another = gap.split_once([',', ';']).is_some_and(|it| it.1.contains([':', '=']));
        let is_same_line = !text[before.len()..found.start()].contains('\n');
        let is_value = near.ends_with(['=', ':', '>', '('])
            || (is_same_line && (is_quoted || !gap.contains(' ')));
        is_value && !is_of_another && !IN_FILES.innocent.is_match(near)
    };
    IN_FILES.literal.find_iter(text).filter(is_secret).map(|found| found.as_str())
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
            ("https://a.org/t/ab-1b4e28ba-2fa1-11d2-883f-0016d3cca427/b", "https://a.org/t/***/b"),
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

    const HEX: &str = "3f9a1c07be52d8846a0f1e7c9b3d25a4c6e8f012";

    #[test]
    fn a_literal_is_found_beside_a_telling_word_in_any_syntax() {
        for (form, secret) in [
            ("wandb.login(key=\"@\")", HEX),
            ("client.login('bob', '@')", HEX),
            ("with MPRester(\"@\") as m:", "q7Lx0PzR4mVt9KbW2cYh8NdS5fGj3AeU"),
            ("url: https://example.org\nkey: @\n", "1b4e28ba-2fa1-11d2-883f-0016d3cca427"),
            ("wandb login @", HEX),
            ("auth = (\n  '@'\n)", HEX),
            (r#""os.environ[\"OPENAI_API_KEY\"] = \"@\"\n""#, "abcdefg1"),
            (r#"{"username":"b","password":"@"}"#, "letmein"),
            ("os.environ.setdefault('HF_TOKEN', '@')", "abcdefg1"),
            ("<server><password>@</password>", "letmein"),
            ("sshpass -p @ scp a b:", "letmein"),
            ("mysql -ubob -p@ db", "letmein"),
            ("curl https://hooks.slack.com/services/@", "T0000/B0000/abcdefgh"),
        ] {
            let text = form.replace('@', secret);
            assert_eq!(found_in(&text, false), [secret], "{text}");
        }
    }

    #[test]
    fn checksums_names_and_decks_are_no_secrets() {
        for form in [
            "sha256 = \"@\"\ncommit = \"@\"\nid = '@'",
            "[package.key]\nrev = \"@\"",
            "tokenizer = load('gpt2', '@')  # The key fix came in @",
            "# see https://matsci.org/t/lost-atoms-error-in-npt/41234",
            "http://user:password@proxy:80 s://<me>:<password>@a s://[user:passwd@]a api_key='YOUR_API_KEY'",
            "author: @\ncache_key = '@'\nkeyword @",
            "@  keys.txt\n@  token.c",
            r#"{"key":"a","id":"@"}"#,
            "key = 'ResNet50ImageNetWeights2'\nkey: Si64_PBE_ecut500_k4x4x4_relaxed",
            "key = 'runs/@.pt'\n*KEYWORD 1234567890123456789012e10",
            "InChIKey=BSYNRYMUTXBXSQ-UHFFFAOYSA-N\nmysql -p $DB\nsshpass -p \"$PASS\" ssh",
            r#"{"bos_token":"<s>","password":""} if token == "secret1": get("token", "default")"#,
        ] {
            let text = if form.contains("://") { form.into() } else { form.replace('@', HEX) };
            assert_eq!(found_in(&text, false), [""; 0], "{text}");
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
