//! The known failures of `data/failures/`, and the patterns that find them.

use std::sync::{LazyLock, OnceLock};

use indexmap::IndexMap;
use regex::bytes::{Regex, RegexBuilder, RegexSet, RegexSetBuilder};
use serde::Deserialize;

/// Where several entries match a line, the first wins, so the particular ones come first.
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
const DFA_BYTES: usize = 6 << 20;
pub const TESTED: &str = "the tests read the whole catalogue";

pub static CATALOGUE: LazyLock<FailureCatalogue> = LazyLock::new(FailureCatalogue::load);

/// What a matching line says about a failure. When several entries match, the earlier role wins.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum LineRole {
    /// The line looks like a failure and is none.
    Harmless,
    #[default]
    Cause,
    /// The scheduler ended the job. A symptom before it may be the reason.
    Ending,
    /// The line is reported only when no cause is known.
    Symptom,
    /// The line may also appear in a healthy log, so it is reported only when nothing else is known.
    Doubt,
    /// The line only ever follows another failure.
    Consequence,
    /// The line has the form of an error, and no more is known.
    Suspect,
}

/// Which of the following lines belong to a message.
#[derive(Debug, Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum MultiLine {
    Indented,
    Paragraph,
}

/// One entry of the catalogue. The files also give `samples` and a `source`, which only tests read.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct KnownFailure {
    #[serde(skip)]
    pub name: String,
    pub role: LineRole,
    pub patterns: Vec<String>,
    pub continues: Option<MultiLine>,
    /// A later line that matches this pattern shows that all went well after all.
    pub undone_by: Option<String>,
    /// Whether the entry counts only when it matches two lines in a row.
    pub repeated: bool,
    /// Whether scripts often carry on after this failure.
    pub survivable: bool,
    pub cause: String,
    pub fix: String,
    pub site_fix: String,
    pub rule: Option<String>,
}

/// One regular expression, which either detects the entry with this index or cancels it.
pub struct FailurePattern {
    pub text: String,
    pub entry: usize,
    pub undoes: bool,
}

impl FailurePattern {
    pub fn entry(&self) -> &'static KnownFailure {
        &CATALOGUE.entries[self.entry]
    }
}

/// All known failures, sorted by role, and the means to search for them.
pub struct FailureCatalogue {
    pub entries: Vec<KnownFailure>,
    pub patterns: Vec<FailurePattern>,
    /// This finds the lines that may match a pattern, in one pass over a whole block.
    pub prefilter: Regex,
    /// The set of all patterns is compiled only when the prefilter has found a line.
    set: OnceLock<RegexSet>,
}

impl FailureCatalogue {
    fn load() -> Self {
        let files =
            FILES.map(|file| toml::from_str::<IndexMap<String, KnownFailure>>(file).expect(TESTED));
        let named = |(name, entry)| KnownFailure { name, ..entry };
        let mut entries: Vec<KnownFailure> = files.into_iter().flatten().map(named).collect();
        entries.sort_by_key(|entry| entry.role);
        let mut patterns = Vec::new();
        for (index, entry) in entries.iter().enumerate() {
            let pattern =
                |text: &String, undoes| FailurePattern { text: text.clone(), entry: index, undoes };
            patterns.extend(entry.patterns.iter().map(|text| pattern(text, false)));
            patterns.extend(entry.undone_by.iter().map(|text| pattern(text, true)));
        }
        let is_sought = |pattern: &&FailurePattern| {
            let entry = &entries[pattern.entry];
            entry.role != LineRole::Harmless || entry.continues.is_some()
        };
        let sought = patterns.iter().filter(is_sought).map(|pattern| &*pattern.text);
        let prefilter = super::prefilter::build(sought);
        Self { entries, patterns, prefilter, set: Default::default() }
    }

    /// Yields the patterns that match `line`, in order of precedence.
    pub fn matching(&self, line: &[u8]) -> impl Iterator<Item = &FailurePattern> + use<'_> {
        let set = self.set.get_or_init(|| {
            RegexSetBuilder::new(self.patterns.iter().map(|pattern| &pattern.text))
                .unicode(false)
                .dfa_size_limit(DFA_BYTES)
                .build()
                .expect(TESTED)
        });
        set.matches(line).into_iter().map(|index| &self.patterns[index])
    }
}

/// Patterns work on bytes, so that noise and other encodings do not stop them.
pub fn compile(pattern: &str) -> Regex {
    let mut builder = RegexBuilder::new(pattern);
    builder.unicode(false).multi_line(true).crlf(true).dfa_size_limit(DFA_BYTES);
    builder.build().expect(TESTED)
}
