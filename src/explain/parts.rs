//! Takes a message apart: its kind of error, the component that printed it, and its paths and addresses.

use std::sync::LazyLock;

use super::catalogue::entries_of;
use super::condition::Facts;
use super::scan::Hit;
use super::search::PatternSet;
use crate::diagnostic::text::shortened;

pub const ERRORS: &str = "parts-errors";
pub const PLACES: &str = "parts-places";
pub const COMPONENTS: &str = "parts-components";
pub const PROGRESS: &str = "parts-progress";
/// The fact that holds for every line, so that a condition can rest on the line's origin alone.
pub const ANY_ERROR: &str = "error:any";
/// A component may name itself so many lines before or after its error.
const NEAR: usize = 3;

static PARTS: LazyLock<[PartTable; 3]> =
    LazyLock::new(|| [ERRORS, PLACES, COMPONENTS].map(PartTable::load));

/// The parts of one file, with the name of each pattern's part.
struct PartTable {
    names: Vec<String>,
    search: PatternSet,
}

impl PartTable {
    fn load(file: &str) -> Self {
        let (mut names, mut patterns) = (Vec::new(), Vec::new());
        for part in entries_of(file) {
            names.extend(part.patterns.iter().map(|_| part.name.clone()));
            patterns.extend(part.patterns.into_iter().map(|pattern| (pattern, false)));
        }
        Self { names, search: PatternSet::new(patterns) }
    }

    /// Yields the name of each part in `line`, with the text that shows it.
    fn find<'a>(&'a self, line: &'a str) -> impl Iterator<Item = (&'a str, String)> {
        self.search.matching(line.as_bytes()).into_iter().filter_map(|index| {
            let found = self.search.regex(index).find(line.as_bytes())?;
            let text = String::from_utf8_lossy(found.as_bytes());
            let text = text.trim_matches(|it: char| it.is_whitespace() || "'\"(:=".contains(it));
            Some((&*self.names[index], shortened(text, 60)))
        })
    }
}

/// Adds the parts of the message of `hit` to `facts`.
pub fn add(hit: &Hit, facts: &mut Facts) {
    let [errors, places, components] = &*PARTS;
    errors.find(&hit.message).for_each(|(name, _)| facts.add("error", name, ""));
    for (name, text) in places.find(&hit.message) {
        facts.add("place", name, format!("the line names `{text}`"));
    }
    for (name, text) in hit.frames.iter().flat_map(|frame| places.find(frame)) {
        facts.add("code", name, format!("the traceback leads through `{text}`"));
    }
    facts.add("error", "any", "");
    for line in hit.frames.first().into_iter().chain([&hit.message]) {
        for (name, text) in components.find(line) {
            facts.add("from", name, format!("the error comes from `{text}`"));
        }
    }
    let near = hit.context.iter().filter(|(number, _)| number.abs_diff(hit.line) <= NEAR);
    for line in near.map(|(_, line)| line).chain(&hit.frames).chain([&hit.message]) {
        components.find(line).for_each(|(name, _)| facts.add("component", name, ""));
    }
}

/// Whether the lines right after `hit` show that the program went on working.
pub fn is_followed_by_work(hit: &Hit) -> bool {
    static WORK: LazyLock<PartTable> = LazyLock::new(|| PartTable::load(PROGRESS));
    let after = hit.context.iter().filter(|(number, _)| *number > hit.last_line);
    after.filter(|(_, line)| WORK.find(line).next().is_some()).count() >= 2
}
