//! The known failures of `data/failures/`, and the patterns that find them.

use std::sync::LazyLock;

use indexmap::IndexMap;
use regex::bytes::{Regex, RegexBuilder, RegexSet, RegexSetBuilder};
use serde::Deserialize;

/// Where several entries fit a line, the first wins; so the particular comes before the general.
pub const FILES: [&str; 9] = [
    include_str!("../../data/failures/harmless.toml"),
    include_str!("../../data/failures/modules.toml"),
    include_str!("../../data/failures/slurm.toml"),
    include_str!("../../data/failures/files.toml"),
    include_str!("../../data/failures/mpi.toml"),
    include_str!("../../data/failures/gpu.toml"),
    include_str!("../../data/failures/build.toml"),
    include_str!("../../data/failures/process.toml"),
    include_str!("../../data/failures/aftermath.toml"),
];
/// The memory for each automaton. With less, a varied log would keep rebuilding it.
const AUTOMATON: usize = 6 << 20;
pub const TESTED: &str = "the tests read the whole catalogue";

pub static CATALOGUE: LazyLock<Catalogue> = LazyLock::new(Catalogue::load);

/// In the order of their claim on a line.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    /// Looks like a failure and is none.
    Harmless,
    #[default]
    Cause,
    /// The scheduler ended the job. A symptom before it may be the reason.
    Ending,
    /// Named only when no cause is known.
    Symptom,
    /// May also stand in a healthy log; named only when nothing else is known.
    Doubt,
    /// Only ever follows another failure.
    Consequence,
    /// Has the form of an error, and no more is known.
    Suspect,
}

/// Which of the following lines belong to a message.
#[derive(Debug, Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Continuation {
    Indented,
    Paragraph,
}

/// Each also has `samples` and a `source`, which only the tests read.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Entry {
    #[serde(skip)]
    pub name: String,
    pub role: Role,
    pub patterns: Vec<String>,
    pub continues: Option<Continuation>,
    /// A later line that fits this shows that all went well after all.
    pub undone_by: Option<String>,
    /// Counts only where it stands on two lines in a row.
    pub repeated: bool,
    /// Scripts often carry on after it.
    pub survivable: bool,
    pub cause: String,
    pub fix: String,
    pub site_fix: String,
    pub rule: Option<String>,
}

pub struct Pattern {
    pub text: String,
    pub entry: usize,
    pub undoes: bool,
}

impl Pattern {
    pub fn entry(&self) -> &'static Entry {
        &CATALOGUE.entries[self.entry]
    }
}

pub struct Catalogue {
    pub entries: Vec<Entry>,
    pub patterns: Vec<Pattern>,
    /// Finds the lines worth a closer look, in one pass over a whole block.
    pub sieve: Regex,
    /// Compiled only when the sieve has found something.
    set: std::sync::OnceLock<RegexSet>,
}

impl Catalogue {
    fn load() -> Self {
        let files =
            FILES.map(|file| toml::from_str::<IndexMap<String, Entry>>(file).expect(TESTED));
        let named = |(name, entry)| Entry { name, ..entry };
        let mut entries: Vec<Entry> = files.into_iter().flatten().map(named).collect();
        entries.sort_by_key(|entry| entry.role);
        let mut patterns = Vec::new();
        for (index, entry) in entries.iter().enumerate() {
            let pattern =
                |text: &String, undoes| Pattern { text: text.clone(), entry: index, undoes };
            patterns.extend(entry.patterns.iter().map(|text| pattern(text, false)));
            patterns.extend(entry.undone_by.iter().map(|text| pattern(text, true)));
        }
        let is_sought = |pattern: &&Pattern| {
            let entry = &entries[pattern.entry];
            entry.role != Role::Harmless || entry.continues.is_some()
        };
        let sieve =
            super::sieve::sieve(patterns.iter().filter(is_sought).map(|pattern| &*pattern.text));
        Self { entries, patterns, sieve, set: Default::default() }
    }

    /// The patterns that fit `line`, the strongest claim first.
    pub fn fitting(&self, line: &[u8]) -> impl Iterator<Item = &Pattern> + use<'_> {
        let set = self.set.get_or_init(|| {
            RegexSetBuilder::new(self.patterns.iter().map(|pattern| &pattern.text))
                .unicode(false)
                .dfa_size_limit(AUTOMATON)
                .build()
                .expect(TESTED)
        });
        set.matches(line).into_iter().map(|index| &self.patterns[index])
    }
}

/// Patterns work on bytes, so that noise and other encodings do not stop them.
pub fn compile(pattern: &str) -> Regex {
    let mut builder = RegexBuilder::new(pattern);
    builder.unicode(false).multi_line(true).crlf(true).dfa_size_limit(AUTOMATON);
    builder.build().expect(TESTED)
}
