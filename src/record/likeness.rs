//! How the values of a run compare with those of the run that it repeats.

use serde::Serialize;

use super::Record;
use crate::diagnostic::keywords;
use crate::recipe::Scalar;

keywords! {
    /// How a value compares with the original's.
    pub enum Likeness as "likeness" {
        Identical = "identical",
        WithinTolerance = "within_tolerance",
        /// It has `better` and no tolerance, as a timing has, and so is not expected to come back.
        Varies = "varies",
        /// The original has no such value.
        New = "new",
        Different = "different",
        Missing = "missing",
    }
}

/// One metric of a run, beside the original's.
#[derive(Debug, Serialize)]
pub struct RepeatedValue<'a> {
    pub name: &'a str,
    pub original: Option<&'a Scalar>,
    pub value: Option<&'a Scalar>,
    pub likeness: Likeness,
}

impl Likeness {
    /// Whether it shows that the result has not come back.
    pub fn is_failure(self) -> bool {
        matches!(self, Self::Different | Self::Missing)
    }
}

impl Record {
    /// Each value that this record or its `original` has.
    pub fn beside<'a>(&'a self, original: &'a Self) -> Vec<RepeatedValue<'a>> {
        let (now, then) = (&self.outcome.metrics, &original.outcome.metrics);
        let compare = |name: &'a String| {
            let (value, earlier, metric) =
                (now.get(name), then.get(name), self.expectations.get(name));
            let likeness = match (value, earlier, metric) {
                (None, ..) => Likeness::Missing,
                (_, None, _) => Likeness::New,
                // This tells the two zeros apart, as equality does not.
                (Some(a), Some(b), _) if format!("{a:?}") == format!("{b:?}") => {
                    Likeness::Identical
                }
                (Some(a), Some(b), Some(metric)) if metric.accepts(a, b) => {
                    Likeness::WithinTolerance
                }
                (.., Some(metric)) if metric.better.is_some() && !metric.has_tolerance() => {
                    Likeness::Varies
                }
                _ => Likeness::Different,
            };
            RepeatedValue { name, original: earlier, value, likeness }
        };
        then.keys()
            .chain(now.keys().filter(|name| !then.contains_key(*name)))
            .map(compare)
            .collect()
    }
}
