//! Finds a call of `MPI_Abort`, which may end a job with any status, by the patterns of
//! `data/endings.toml`.

use std::collections::HashMap;
use std::sync::LazyLock;

use memchr::memmem;
use regex::bytes::{Captures, Regex};
use serde::Deserialize;

/// The contents of `data/endings.toml`.
#[derive(Deserialize)]
pub(super) struct Endings {
    aborts: Vec<String>,
    not_callers: String,
    pub own_failures: Vec<String>,
    variables: std::collections::BTreeMap<String, String>,
    pub signals: HashMap<String, i32>,
}

pub(super) static ENDINGS: LazyLock<Endings> = LazyLock::new(|| {
    toml::from_str(include_str!("../../data/endings.toml")).expect("the tests read this file")
});

static ABORTS: LazyLock<Vec<Regex>> = LazyLock::new(|| {
    ENDINGS.aborts.iter().map(|it| Regex::new(it).expect("the tests read this file")).collect()
});

static NOT_CALLERS: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(&ENDINGS.not_callers).expect("the tests read this file"));

/// A call of `MPI_Abort`, with its rank and error code where the MPI reports them.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Abort {
    rank: Option<i64>,
    code: Option<i64>,
}

impl Abort {
    /// The environment variables that make every MPI report an abort.
    pub fn variables() -> impl Iterator<Item = (&'static str, &'static str)> {
        ENDINGS.variables.iter().map(|(name, value)| (name.as_str(), value.as_str()))
    }

    /// Finds the first abort that an MPI reports in `text`.
    pub fn in_text(text: &[u8]) -> Option<Self> {
        Self::all_in(text).next()
    }

    /// Finds an abort with the code 0, which cannot be that of a launch which ended as failed.
    pub(super) fn silent_in(text: &[u8]) -> Option<Self> {
        Self::all_in(text).find(|abort| abort.code == Some(0))
    }

    fn all_in(text: &[u8]) -> impl Iterator<Item = Self> {
        // Most output has no abort, and this test saves compiling the patterns for it.
        let sign = memmem::find(text, b"MPI_A").or_else(|| memmem::find(text, b"] func:"));
        let all =
            sign.into_iter().flat_map(|_| ABORTS.iter()).flat_map(|it| it.captures_iter(text));
        let is_own =
            |it: &Captures| it.name("caller").is_none_or(|it| !NOT_CALLERS.is_match(it.as_bytes()));
        all.filter(is_own).map(|found| {
            let number =
                |name| std::str::from_utf8(found.name(name)?.as_bytes()).ok()?.parse().ok();
            Self { rank: number("rank"), code: number("code") }
        })
    }

    pub(super) fn as_note(self) -> String {
        [self.rank, self.code].map(|it| it.map_or("-".into(), |it| it.to_string())).join(" ")
    }

    pub(super) fn from_note(note: &str) -> Self {
        let (rank, code) = note.split_once(' ').unwrap_or_default();
        Self { rank: rank.parse().ok(), code: code.parse().ok() }
    }
}

impl std::fmt::Display for Abort {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let rank = self.rank.map_or("a rank".into(), |rank| format!("rank {rank}"));
        let code = self.code.map(|code| format!(" with code {code}")).unwrap_or_default();
        write!(f, "{rank} called MPI_Abort{code}")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_mpi_s_own_words_are_an_abort() {
        let read = |text: &str| Abort::in_text(text.as_bytes()).map(|abort| abort.as_note());
        let open_mpi = "MPI_ABORT was invoked on rank 2 in communicator MPI_COMM_WORLD\n";
        assert_eq!(read(open_mpi).unwrap(), "2 -");
        assert_eq!(read(&format!("{open_mpi}with errorcode -1.\n")).unwrap(), "2 -1");
        assert_eq!(read(&format!("{open_mpi}  Proc: [[7,1],2]\n  Errorcode: 0\n")).unwrap(), "2 0");
        let mpich =
            "Abort(0) on node 3: application called MPI_Abort(comm=0x84000002, 0) - process 3";
        assert_eq!(read(mpich).unwrap(), "3 0");
        let stack = |caller| read(&format!("[n1:7] [2] func:{caller} [0x7f]\n"));
        assert_eq!(stack("./heat(+0x1306)").unwrap(), "- -");
        assert_eq!(stack("/lib/libmpi.so.40(PMPI_Abort+0x2)").unwrap(), "- -");
        assert_eq!(stack("/lib/libmpi.so.40(ompi_mpi_errors_are_fatal_comm_handler+0xd2)"), None);
        assert_eq!(stack("/lib/libmpi.so.40(PMPI_Allreduce+0x2)"), None);
        assert_eq!(read("on an error this program calls MPI_Abort(MPI_COMM_WORLD, 1)"), None);
    }
}
