//! Logs, through the whole of `explain`.

use super::accepted;
use crate::explain::{self, Confidence};

pub fn log(input: &[u8]) -> bool {
    let Some(explained) = accepted(explain::stream("log", input, None)) else { return false };
    let lines = 1..=input.split(|byte| *byte == b'\n').count();
    assert!(explained.causes.len() <= explain::MOST_CAUSES);
    for (at, cause) in explained.causes.iter().enumerate() {
        assert!(lines.contains(&cause.line) && cause.count > 0);
        assert!(!cause.cause.is_empty() && !cause.fix.is_empty());
        assert!(explained.causes[..at].iter().all(|earlier| earlier.name != cause.name));
        assert!(cause.confidence != Confidence::Certain || cause.symptom.is_none());
    }
    assert!(explained.first_error.iter().all(|error| lines.contains(&error.line)));
    let Some(shown) = explained.render() else { return false };
    assert!(!shown.contains(['\0', '\r', '\x07']));
    true
}
