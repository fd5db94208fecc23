//! What to read from a run's output, and what it must be.

use regex::bytes::{Regex, RegexBuilder};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Scalar;
use crate::diagnostic::{Error, Result, keywords};
use crate::host::{Document, Words};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Metric {
    /// A regular expression, tried on each line; its first group is the value
    pub pattern: String,
    /// The file to read, in the run's folder, in place of the job's output
    pub file: Option<String>,
    /// Which match to take
    #[serde(default = "Take::last")]
    pub take: Take,
    /// How many matches there must be; `true` makes their number the value
    pub count: Option<Count>,
    /// The right answer: a number or text
    pub expect: Option<Scalar>,
    /// Relative tolerance
    pub rtol: Option<f64>,
    /// Absolute tolerance
    pub atol: Option<f64>,
    /// Keys of the sweep that must not change the value
    #[serde(default)]
    pub same_across: Words,
    /// Shown beside the value
    pub unit: Option<String>,
    /// Marks a timing or a rate, and says which way is good
    pub better: Option<Better>,
}

keywords! {
    pub enum Take as "value for `take`" {
        Last = "last",
        First = "first",
        All = "all",
    }
}

impl Take {
    fn last() -> Self {
        Self::Last
    }
}

keywords! {
    pub enum Better as "value for `better`" {
        Higher = "higher",
        Lower = "lower",
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(
    untagged,
    expecting = "expected a whole number, a placeholder such as \"{ranks}\", or true"
)]
pub enum Count {
    IsTheValue(bool),
    Exactly(u64),
    /// A placeholder, which becomes `Exactly` when the run is made.
    Placeholder(String),
}

impl Metric {
    pub fn regex(&self) -> Result<Regex> {
        RegexBuilder::new(&self.pattern).multi_line(true).crlf(true).build().map_err(|error| {
            Error::new("this pattern is not a regular expression")
                .quoting(error.to_string())
                .hint("put a backslash before a `(`, `[`, `*`, `+` or `?` that is meant literally")
        })
    }

    pub fn has_tolerance(&self) -> bool {
        self.rtol.is_some() || self.atol.is_some()
    }

    /// Such as "rtol 1e-6, atol 1e-9". `None` where values must be equal.
    pub fn tolerances(&self) -> Option<String> {
        let bounds = [("rtol", self.rtol), ("atol", self.atol)].into_iter();
        let bounds = bounds.filter_map(|(key, bound)| Some(format!("{key} {:e}", bound?)));
        Some(Vec::from_iter(bounds).join(", ")).filter(|text| !text.is_empty())
    }

    /// Whether `value` is within the tolerances of `reference`. Without any, they must be equal.
    pub fn accepts(&self, value: &Scalar, reference: &Scalar) -> bool {
        let allowed =
            |reference: f64| self.atol.unwrap_or(0.0) + self.rtol.unwrap_or(0.0) * reference.abs();
        match (value, reference) {
            (Scalar::Integer(value), Scalar::Integer(reference)) => {
                value.abs_diff(*reference) as f64 <= allowed(*reference as f64)
            }
            (Scalar::List(values), Scalar::List(references)) => {
                values.len() == references.len()
                    && values
                        .iter()
                        .zip(references)
                        .all(|(value, other)| self.accepts(value, other))
            }
            _ => match (value.as_f64(), reference.as_f64()) {
                (Some(value), Some(reference)) => (value - reference).abs() <= allowed(reference),
                _ => value == reference,
            },
        }
    }

    /// `document` is this metric's table.
    pub(super) fn validate(&self, document: &Document) -> Result<()> {
        let refuse = |key, message: &str, hint: &str| {
            Err(Error::new(message).at(document.locate(&[key])).hint(hint))
        };
        self.regex().map_err(|error| error.at(document.locate(&["pattern"])))?;
        let pattern = self.pattern.replace(r"\\", "").replace(r"[^\n", "");
        if pattern.contains(r"\n") || pattern.contains('\n') {
            let hint = "match the line that holds the value, or have `after` print it on one";
            return refuse("pattern", "a pattern is tried on one line at a time", hint);
        }
        for (key, tolerance) in [("rtol", self.rtol), ("atol", self.atol)] {
            if tolerance.is_some_and(|tolerance| !tolerance.is_finite() || tolerance < 0.0) {
                return refuse(
                    key,
                    "a tolerance is a finite number, 0 or more",
                    "write it as `1e-6`",
                );
            }
        }
        match &self.expect {
            Some(Scalar::Float(number)) if !number.is_finite() => {
                refuse("expect", "no value can equal this", "expect a finite number")
            }
            Some(Scalar::List(_)) if self.take != Take::All => {
                refuse("expect", "a list is expected of a single value", "add `take = \"all\"`")
            }
            _ => Ok(()),
        }
    }
}
