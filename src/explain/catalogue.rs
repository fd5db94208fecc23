//! The known failures of `data/failures/`, and the patterns that find them.

use std::sync::LazyLock;

use indexmap::IndexMap;
use serde::Deserialize;

use super::Confidence;
use super::condition::Condition;
use super::search::{PatternSet, TESTED};
use crate::host::shipped;

/// Where several entries match a line, the first wins, so the particular ones come first.
pub const FILES: [&str; 22] = [
    "harmless",
    "modules",
    "slurm",
    "torch",
    "launchers",
    "jax",
    "gpu-libraries",
    "nccl",
    "containers",
    "files",
    "fabric",
    "mpi",
    "gpu",
    "python",
    "compilers",
    "linkers",
    "build",
    "programs",
    "process",
    "hangs",
    "inferred",
    "origins",
];

pub static CATALOGUE: LazyLock<FailureCatalogue> = LazyLock::new(FailureCatalogue::load);

/// What a matching line says about a failure. When several entries match, the earlier role wins.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum LineRole {
    /// The line looks like a failure and is none.
    Harmless,
    #[default]
    Cause,
    /// The scheduler ended the job. A failure before it may be the reason.
    Ending,
    /// The process that printed the line failed by itself, in a way that has many causes.
    Crash,
    /// The line may be the effect of another process's failure.
    Symptom,
    /// The line may also appear in a healthy log.
    Doubt,
    /// The line tells of a hang if the log ends with it.
    Wait,
    /// The line only ever follows another failure.
    Consequence,
    /// The line has the form of an error, and no more is known.
    Suspect,
    /// The line has the form of a warning, so what else it matches is a doubt at most.
    Warning,
    /// The line is no failure, but evidence about one.
    Clue,
}

/// Which of the following lines belong to a message.
#[derive(Debug, Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum MultiLine {
    Indented,
    Paragraph,
}

/// One entry of the catalogue. Only tests read the files' `samples`, `examples` and `source`.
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
    /// Whether the message tells of a failure even on a line in the form of a warning.
    pub despite_warning: bool,
    /// For a wait, how many lines may follow it in a log that ends with it.
    pub lines_after: Option<usize>,
    /// What the line shows, where that has several causes. `cause` is then the first of them.
    pub symptom: Option<String>,
    /// The names of the entries that are its further causes.
    pub others: Vec<String>,
    /// How to tell those causes apart.
    pub test: Option<String>,
    /// Any of these makes the entry the leading cause of a line.
    pub when: Vec<Condition>,
    /// Any of these rules the entry out.
    pub unless: Vec<Condition>,
    pub confidence: Confidence,
    pub cause: String,
    pub fix: String,
    pub site_fix: String,
    pub rule: Option<String>,
}

/// One regular expression, which either detects the entry with this index or cancels it.
pub struct FailurePattern {
    index: usize,
    pub entry: usize,
    pub undoes: bool,
}

impl FailurePattern {
    pub fn entry(&self) -> &'static KnownFailure {
        &CATALOGUE.entries[self.entry]
    }

    pub fn regex(&self) -> &'static regex::bytes::Regex {
        CATALOGUE.search.regex(self.index)
    }
}

/// All known failures, sorted by role, and the means to search for them.
pub struct FailureCatalogue {
    pub entries: Vec<KnownFailure>,
    patterns: Vec<FailurePattern>,
    pub search: PatternSet,
}

/// The text of the file `name` of the catalogue.
pub fn text_of(name: &str) -> &'static str {
    shipped::file("failures", name).expect(TESTED).text
}

/// The entries of the file `name`, in its order.
pub fn entries_of(name: &str) -> impl Iterator<Item = KnownFailure> + use<> {
    let entries: IndexMap<String, KnownFailure> = toml::from_str(text_of(name)).expect(TESTED);
    entries.into_iter().map(|(name, entry)| KnownFailure { name, ..entry })
}

impl FailureCatalogue {
    fn load() -> Self {
        // A kind of error makes a line worth a look even where no whole sentence is known.
        let as_suspect = |kind: KnownFailure| KnownFailure {
            name: format!("error:{}", kind.name),
            role: LineRole::Suspect,
            ..kind
        };
        let kinds = entries_of(super::parts::ERRORS).map(as_suspect);
        let known = FILES.into_iter().flat_map(entries_of);
        let mut entries = Vec::from_iter(known.chain(kinds).chain(entries_of("aftermath")));
        entries.sort_by_key(|entry| entry.role);
        let (mut patterns, mut texts) = (Vec::new(), Vec::new());
        for (at, entry) in entries.iter().enumerate() {
            let is_sought = entry.continues.is_some()
                || ![LineRole::Harmless, LineRole::Warning].contains(&entry.role);
            let detecting = entry.patterns.iter().map(|text| (text, false));
            for (text, undoes) in detecting.chain(entry.undone_by.iter().map(|text| (text, true))) {
                let index = patterns.len();
                patterns.push(FailurePattern { index, entry: at, undoes });
                texts.push((text.clone(), is_sought));
            }
        }
        Self { entries, patterns, search: PatternSet::new(texts) }
    }

    /// Yields the patterns that match `line`, in order of precedence.
    pub fn matching(&self, line: &[u8]) -> impl Iterator<Item = &FailurePattern> + use<'_> {
        self.search.matching(line).into_iter().map(|index| &self.patterns[index])
    }

    pub fn entry(&self, name: &str) -> Option<&KnownFailure> {
        self.entries.iter().find(|entry| entry.name == name)
    }
}
