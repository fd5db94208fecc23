//! Decides which of a source's personal files a run needed: those that git ignores, that are hidden, or
//! that lie behind a link out of the source. The others are not for a colleague's eyes.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use regex::Regex;

use crate::host::{Document, secrets, stand_in};
use crate::record::Run;
use crate::run::rerun::Originals;
use crate::run::rerun::originals::{Item, KeptFile, Personal};
use crate::snapshot::{key_of, path_of};

/// A larger file is data, and is not searched for names.
const LARGEST_SEARCHED: u64 = 2 << 20;

fn pattern(text: &str) -> Regex {
    Regex::new(text).expect("the tests use it")
}

/// What a program fills in, as in `part_{number}.dat`.
static BLANK: LazyLock<Regex> =
    LazyLock::new(|| pattern(r"(?-u)\$?\{[\w.:]*\}|\$\(?\w+\)?|%[0-9.]*[dsifg]"));
static WORD: LazyLock<Regex> = LazyLock::new(|| pattern(r"[-A-Za-z0-9_.+*/[^\x00-\x7f]]+"));
/// These name files that no job reads.
static PROSE: LazyLock<Regex> =
    LazyLock::new(|| pattern(r"(?i-u)(?:\.(?:md|rst|tex|html|log)|ignore|/readme[\w.]*)$"));

/// The names that the recipe, the commands and the packed files hold.
#[derive(Default)]
struct Mentions<'a> {
    /// The last part of the path of each file, folder and link.
    known: HashSet<&'a str>,
    /// Those of them that are more than one word.
    odd: Vec<&'a str>,
    named: HashSet<&'a str>,
    /// The folders that are named as a whole, and not only on the way to one thing in them.
    whole: HashSet<&'a str>,
    modules: HashSet<String>,
    wildcards: BTreeSet<String>,
}

impl Mentions<'_> {
    /// In code, a bare word such as `data` is a variable.
    fn read(&mut self, text: &str, is_code: bool) {
        for name in self.odd.iter().filter(|name| text.contains(**name)) {
            self.named.insert(name);
            self.whole.insert(name);
        }
        let is_comment = |line: &str| line.starts_with("# ") || line.starts_with("// ");
        for line in text.lines().map(str::trim).filter(|line| !is_comment(line)) {
            let (is_import, line) = (line.contains("import "), BLANK.replace_all(line, "*"));
            for found in WORD.find_iter(&line) {
                let word = found.as_str();
                let is_quoted = line[..found.start()].ends_with(['"', '\'']);
                let is_text = !is_code || is_quoted;
                if is_import || is_text {
                    let modules = word.split('.').filter(|it| it.starts_with(is_letter));
                    self.modules.extend(modules.map(str::to_owned));
                }
                if !is_import && is_text || is_quoted || word.contains(['.', '/']) {
                    self.read_path(word);
                }
            }
        }
    }

    fn read_path(&mut self, path: &str) {
        // A compiler's option is joined to its folder.
        let path = path.strip_prefix("-I").or(path.strip_prefix("-L")).unwrap_or(path);
        let parts = Vec::from_iter(path.split('/'));
        for (at, part) in parts.iter().enumerate() {
            let Some(name) = self.known.get(*part) else { continue };
            self.named.insert(name);
            if parts.get(at + 1).is_none_or(|next| !self.known.contains(*next)) {
                self.whole.insert(name);
            }
        }
        let is_telling =
            |it: &&&str| it.contains('*') && it.contains('.') && it.contains(is_letter);
        self.wildcards.extend(parts.last().filter(is_telling).map(|it| (*it).to_owned()));
    }

    /// Whether they lead to `path`. `packages` are the folders that Python can import.
    fn lead_to(&self, path: &str, personal: Personal, packages: &HashSet<&str>) -> bool {
        let parts = Vec::from_iter(path[personal.root..].split('/').filter(|it| !it.is_empty()));
        let Some((name, folders)) = parts.split_last() else { return true };
        // To name a folder is not to name what is hidden in it.
        let hidden = parts.iter().rposition(|it| it.starts_with('.')).unwrap_or(0);
        let is_whole = |it: &&str| {
            self.whole.contains(it) || (packages.contains(it) && self.modules.contains(*it))
        };
        let (stem, _) = name.split_once('.').unwrap_or_default();
        let is_imported =
            [".py", ".so"].iter().any(|it| name.ends_with(it)) && self.modules.contains(stem);
        let is_matched = || self.wildcards.iter().any(|it| matches(it, name));
        // Many a folder of old results has a file of the same name as one of the project.
        let is_reached = folders.get(personal.depth).is_none_or(|top| {
            self.named.contains(top) || (is_imported && self.modules.contains(*top))
        });
        folders.iter().skip(hidden).any(is_whole)
            || (is_reached && (self.named.contains(name) || is_imported || is_matched()))
    }
}

fn is_letter(c: char) -> bool {
    c.is_alphabetic() || c == '_'
}

fn matches(wildcard: &str, name: &str) -> bool {
    let pieces = Vec::from_iter(wildcard.split('*'));
    let [first, middle @ .., last] = pieces.as_slice() else { return false };
    let rest = name.strip_prefix(first).and_then(|it| it.strip_suffix(last));
    let rest = rest.filter(|_| name.starts_with('.') == first.starts_with('.'));
    middle.iter().fold(rest, |rest, piece| Some(rest?.split_once(piece)?.1)).is_some()
}

fn last_part(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

fn text_of(name: &str, file: &KeptFile) -> Option<String> {
    if file.lack.is_some() || file.size > LARGEST_SEARCHED || PROSE.is_match(name) {
        return None;
    }
    let mut bytes = Vec::new();
    file.open().ok()?.read_to_end(&mut bytes).ok()?;
    (!bytes.contains(&0)).then(|| String::from_utf8_lossy(&bytes).into_owned())
}

/// The personal files, folders and links of `originals` that `runs` did not need. `wanted` are the paths
/// that the user has asked for.
pub fn unneeded(originals: &Originals, runs: &[&Run], wanted: &[PathBuf]) -> BTreeSet<String> {
    let Originals { items, personal, .. } = originals;
    let watched = runs.iter().flat_map(|run| &run.record.watched);
    let mut used: HashSet<PathBuf> = watched.map(|it| stand_in::original(&it.path)).collect();
    used.extend(originals.used.iter().map(|it| path_of(it)).chain(wanted.iter().cloned()));
    let known =
        HashSet::from_iter(items.keys().map(|it| last_part(it)).filter(|it| !it.is_empty()));
    let is_odd = |name: &&str| WORD.find(name).is_none_or(|it| it.len() < name.len());
    let odd = known.iter().copied().filter(is_odd).collect();
    let mut mentions = Mentions { known, odd, ..Mentions::default() };
    let recipe = Document::parse("", &originals.surroundings.recipe).unwrap_or_default();
    // A pattern of a metric or a check names no file.
    for (_, text) in recipe.strings().iter().filter(|(key, _)| *key != "pattern") {
        mentions.read(text, false);
    }
    for Run { record, .. } in runs {
        let typed = record.call.iter().flat_map(|call| &call.arguments).cloned();
        let varied = record.point.values().map(ToString::to_string);
        typed.chain(varied).for_each(|text| mentions.read(&text, false));
    }
    let packages = items.keys().filter_map(|it| it.strip_suffix("/__init__.py")).map(last_part);
    let packages = HashSet::from_iter(packages);
    let mut waiting = BTreeMap::from_iter(items);
    // What is needed may name more. The first round reads all that is not personal.
    let mut is_first = true;
    while waiting.keys().any(|name| personal.contains_key(*name)) {
        let is_needed = |name: &str, item: &Item| {
            let plain = Personal { root: name.len() - last_part(name).len(), depth: 0 };
            let is_link = matches!(item, Item::Link(_));
            let Some(own) = personal.get(name).copied().or(is_link.then_some(plain)) else {
                return true;
            };
            matches!(item, Item::File(file) if file.is_input)
                || path_of(name).ancestors().any(|it| used.contains(it))
                || mentions.lead_to(name, own, &packages)
        };
        let needed = Vec::from_iter(waiting.extract_if(.., |name, item| is_needed(name, item)));
        if needed.is_empty() && !is_first {
            break;
        }
        is_first = false;
        for (name, item) in needed {
            match item {
                Item::Link(target) => {
                    let target = stand_in::plain(&path_of(name).with_file_name(path_of(target)));
                    // A whole source may be reached through a link.
                    used.extend(Some(target).filter(|it| personal.contains_key(&key_of(it))));
                }
                Item::File(file) => {
                    let is_code = secrets::is_code(Path::new(name)) || name.ends_with(".ipynb");
                    text_of(name, file).iter().for_each(|text| mentions.read(text, is_code));
                }
                Item::Folder => {}
            }
        }
    }
    let mut unneeded: BTreeSet<String> =
        waiting.into_keys().filter(|name| personal.contains_key(*name)).cloned().collect();
    for name in items.keys().filter(|it| !unneeded.contains(*it)).collect::<Vec<_>>() {
        name.match_indices('/').for_each(|(at, _)| _ = unneeded.remove(&name[..at]));
    }
    unneeded
}
