//! What to read from a run's output, and what it must be.

use regex::bytes::{Regex, RegexBuilder};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Scalar;
use crate::diagnostic::{Error, Result, keywords};
use crate::host::{Document, Words};

/// A value to read from a run's output, and what it must be.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Metric {
    /// A regular expression, tried on each line; its first group is the value
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pattern: Option<String>,
    /// In place of `pattern`: a dotted path in a JSON or JSON Lines `file`, or a column of a CSV `file`
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub key: Option<String>,
    /// The file to read, in the run's folder, in place of the job's output; `*` matches any part of a name
    pub file: Option<String>,
    /// Which match to take: `last`, `first`, `all`, or the least or greatest, `min` or `max`
    #[serde(default = "Take::last")]
    pub take: Take,
    /// How many matches there must be; `true` makes their number the value
    pub count: Option<Count>,
    /// The right answer: a number or text
    pub expect: Option<Scalar>,
    /// The least that the value may be
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub min: Option<Scalar>,
    /// The most that the value may be
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub max: Option<Scalar>,
    /// If false, NaN or an infinity in a match other than the one taken does not fail the run
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub finite: Option<bool>,
    /// Relative tolerance
    pub rtol: Option<f64>,
    /// Absolute tolerance
    pub atol: Option<f64>,
    /// Keys of the sweep that must not change the value
    #[serde(default)]
    pub same_across: Words,
    /// Shown beside the value
    pub unit: Option<String>,
    /// Marks a timing, a rate or a score, and says which way is good
    pub better: Option<Better>,
    /// Whether every match must be as expected. sortie sets this for `count = "{ranks}"` with no `take`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    #[schemars(skip)]
    pub is_from_each_rank: bool,
}

keywords! {
    /// Which of its matches gives a metric's value.
    pub enum Take as "value for `take`" {
        Last = "last",
        First = "first",
        All = "all",
        Min = "min",
        Max = "max",
    }
}

impl Take {
    fn last() -> Self {
        Self::Last
    }
}

keywords! {
    /// The direction in which a metric improves.
    pub enum Better as "value for `better`" {
        Higher = "higher",
        Lower = "lower",
    }
}

keywords! {
    /// How a job's problem changes as the job grows.
    pub enum ScalingKind as "kind of scaling" {
        /// One problem on more and more of the machine.
        Strong = "strong",
        /// The problem grows with the machine.
        Weak = "weak",
    }
}

/// How many matches there must be, or `true` to make their number the value.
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
        let pattern = self.pattern.as_ref().ok_or_else(|| {
            Error::new("a metric needs a `pattern` or a `key`")
                .hint(r"`pattern = 'loss = (\S+)'` reads a line of the output")
                .hint("`key = \"loss\"` reads a JSON or CSV `file`")
        })?;
        RegexBuilder::new(pattern).multi_line(true).crlf(true).build().map_err(|error| {
            Error::new("this pattern is not a regular expression")
                .quoting(error.to_string())
                .hint("put a backslash before a `(`, `[`, `*`, `+` or `?` that is meant literally")
        })
    }

    /// The pattern with NaN or an infinity allowed wherever it asks for a decimal number. Otherwise a
    /// run that ends in NaN would be judged by its last good line.
    pub fn regex_with_nan(&self) -> Option<Regex> {
        let pattern = Some(super::decimals::with_nan(self.pattern.as_ref()?)?);
        Self { pattern, ..self.clone() }.regex().ok()
    }

    /// Whether its value is the number of matches.
    pub fn counts_matches(&self) -> bool {
        self.count == Some(Count::IsTheValue(true))
    }

    /// Whether the metric can fail by having a wrong value, and not only by being absent.
    pub fn has_expectation(&self) -> bool {
        let is_counted = matches!(self.count, Some(Count::Exactly(_) | Count::Placeholder(_)));
        self.expect.is_some() || self.min.is_some() || self.max.is_some() || is_counted
    }

    pub fn needs_number(&self) -> bool {
        let is_ordered = matches!(self.take, Take::Min | Take::Max);
        self.has_tolerance() || self.min.is_some() || self.max.is_some() || is_ordered
    }

    pub fn has_tolerance(&self) -> bool {
        self.rtol.is_some() || self.atol.is_some()
    }

    /// Returns text such as "rtol 1e-6, atol 1e-9", or `None` if values must be equal.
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

    /// Refuses keys that make no sense. `document` is this metric's table.
    pub fn validate(&self, document: &Document) -> Result<()> {
        let refuse = |key, message: &str, hint: &str| {
            Err(Error::new(message).at(document.locate(&[key])).hint(hint))
        };
        match (self.key.as_deref(), &self.pattern, &self.file) {
            (None, ..) => drop(self.regex().map_err(|it| it.at(document.locate(&["pattern"])))?),
            (_, Some(_), _) => {
                return refuse(
                    "key",
                    "a metric has a `pattern` or a `key`, not both",
                    "leave one out",
                );
            }
            (Some(""), ..) => {
                return refuse("key", "this key is empty", "name a value or a column");
            }
            (_, _, None) => {
                let hint =
                    "name it, as in `file = \"metrics.json\"`; `pattern` reads the job's output";
                return refuse("key", "`key` needs a JSON or CSV `file` to read", hint);
            }
            _ => {}
        }
        let pattern = self.pattern.as_deref().unwrap_or_default();
        let pattern = pattern.replace(r"\\", "").replace(r"[^\n", "");
        if pattern.contains(r"\n") || pattern.contains('\n') {
            let hint = "match the line that holds the value, or have `after` print it on one";
            return refuse("pattern", "a pattern is tried on one line at a time", hint);
        }
        for (key, tolerance) in [("rtol", self.rtol), ("atol", self.atol)] {
            if tolerance.is_some_and(|tolerance| !tolerance.is_finite() || tolerance < 0.0) {
                let hint = "write it as `1e-6`";
                return refuse(key, "a tolerance is a finite number, 0 or more", hint);
            }
        }
        if document.has("is_from_each_rank") {
            let hint = "write `count = \"{ranks}\"`";
            return refuse("is_from_each_rank", "this key is sortie's own", hint);
        }
        for (key, bound) in [("min", &self.min), ("max", &self.max)] {
            let is_placeholder = matches!(bound, Some(Scalar::Text(text)) if text.contains('{'));
            let is_finite = |bound: &Scalar| bound.as_f64().is_some_and(f64::is_finite);
            if !is_placeholder && !bound.as_ref().is_none_or(is_finite) {
                let hint = "write it without quotes, as in `0.8`";
                return refuse(key, "a bound is a finite number", hint);
            }
        }
        let [least, most] = [&self.min, &self.max].map(|bound| bound.as_ref()?.as_f64());
        if least.zip(most).is_some_and(|(least, most)| least > most) {
            return refuse("min", "`min` is above `max`, so no value can pass", "swap them");
        }
        if let Some(keys) = self.expect.iter().flat_map(Scalar::items).find_map(keys_meant_by) {
            let hint = format!("write `{keys}` in its place");
            return refuse("expect", "`expect` is the value itself, and not a condition", &hint);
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

/// Returns the keys to write in place of an `expect` such as `">0.8"` or `"41.7 +- 0.1"`.
fn keys_meant_by(expected: &Scalar) -> Option<String> {
    let Scalar::Text(text) = expected else { return None };
    let number = |text: &str| {
        let text = text.trim_start_matches('=').trim();
        let is_placeholder = text.starts_with('{') && text.ends_with('}');
        let is_number = text.parse().is_ok_and(f64::is_finite);
        is_number.then(|| text.to_owned()).or(is_placeholder.then(|| format!("\"{text}\"")))
    };
    let bound = |signs: [char; 2], key: &str| {
        Some(format!("{key} = {}", number(text.trim().strip_prefix(signs)?)?))
    };
    let with_tolerance = || {
        let (value, tolerance) =
            ["±", "+/-", "+-"].iter().find_map(|sign| text.split_once(sign))?;
        Some(format!("expect = {}, atol = {}", number(value)?, number(tolerance)?))
    };
    bound(['>', '≥'], "min").or_else(|| bound(['<', '≤'], "max")).or_else(with_tolerance)
}
