//! `1..5` among the values of `vary`.

use std::ops::RangeInclusive;

use super::MOST_RUNS;
use crate::diagnostic::text::shortened;
use crate::diagnostic::{Error, Result};

/// Reads `text` as a range of at most `room` whole numbers, or returns `None` for any other text.
pub(super) fn whole_numbers(text: &str, room: usize) -> Result<Option<RangeInclusive<i64>>> {
    let is_whole = |end: &&str| {
        let digits = end.strip_prefix('-').unwrap_or(end);
        !digits.is_empty() && digits.bytes().all(|byte| byte.is_ascii_digit())
    };
    let Some(ends) = ends_of(text).filter(|ends| ends.iter().all(is_whole)) else {
        return Ok(None);
    };
    let refuse = |what: &str, hint: &str| {
        Err(Error::new(format!("the range `{}` {what}", shortened(text, 60))).hint(hint))
    };
    match ends.map(str::parse::<i64>) {
        [Ok(first), Ok(last)] if [first, last].map(|end| end.to_string()) != ends => {
            refuse("would lose its leading zeros", "leave them out, or list the values")
        }
        [Ok(first), Ok(last)] if first > last => {
            refuse("is empty", &format!("write it as `{last}..{first}`"))
        }
        [Ok(first), Ok(last)] if last.abs_diff(first) < room as u64 => Ok(Some(first..=last)),
        _ => refuse(
            &format!("takes the sweep above the limit of {MOST_RUNS} runs"),
            "split the sweep into several jobs",
        ),
    }
}

/// Refuses a value of `--vary` such as `0.1..0.5`, which is hardly meant as text.
pub(super) fn refuse_fractions(text: &str) -> Result<()> {
    let is_number = |end: &&str| {
        end.ends_with(|c: char| c.is_ascii_digit()) && end.parse().is_ok_and(f64::is_finite)
    };
    let is_fraction = |end: &&str| end.contains('.') || end.contains("e-");
    match ends_of(text) {
        Some(ends) if ends.iter().all(is_number) && ends.iter().any(is_fraction) => {
            Err(error!("`{text}` is not a range of whole numbers")
                .hint("write a range as `1..5`, and list other values, as in `0.1,0.2,0.5`"))
        }
        _ => Ok(()),
    }
}

fn ends_of(text: &str) -> Option<[&str; 2]> {
    text.split_once("..").map(|(first, last)| [first.trim(), last.trim()])
}
