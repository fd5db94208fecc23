//! Reads one metric from text of any size, and says whether it is as expected.

use std::cell::OnceCell;
use std::ops::Range;
use std::path::Path;

use regex::bytes::{Captures, Regex};

use super::keyed::{Entry, KeySearch};
use super::number::{MAY_BE_NOT_FINITE, is_not_finite, is_stars, read_finite, read_value};
use crate::diagnostic::Result;
use crate::diagnostic::text::{count, shortened};
use crate::host::Digest;
use crate::recipe::{Count, Metric, Scalar, Take};

/// The most values that `take = "all"` keeps.
const MOST_VALUES: usize = 100_000;
/// A longer value is cut, and ends with a digest of the whole.
const LONGEST_VALUE: usize = 4096;
/// The most bytes that `take = "all"` keeps, which bounds the memory and the size of a record.
const MOST_BYTES: usize = 8 << 20;

/// Collects the matches of one metric from blocks of text, or those of its `key` from files.
pub(super) struct MetricReader<'a> {
    name: &'a str,
    metric: &'a Metric,
    /// A metric has one of these two.
    regex: Option<Regex>,
    search: Option<KeySearch<'a>>,
    /// Whether the last entry under the key was null.
    ends_with_null: bool,
    /// The pattern widened to match NaN where it asks for a number.
    nan_regex: OnceCell<Option<Regex>>,
    matches: u64,
    kept: Vec<String>,
    kept_bytes: usize,
    /// The first match that is NaN or an infinity.
    not_finite: Option<String>,
    /// The first failure of a match that counts even if `take` does not pick that match.
    failure: Option<String>,
}

/// The lines of `block` in which `regex` finds a match, or the start of one. Searching a block at
/// once is many times faster than line by line.
fn lines_with<'b>(regex: &Regex, block: &'b [u8]) -> impl Iterator<Item = (&'b [u8], bool)> {
    let mut from = 0;
    std::iter::from_fn(move || {
        let found = regex.find_at(block, Some(from).filter(|from| *from < block.len())?)?;
        let start =
            memchr::memrchr(b'\n', &block[..found.start()]).map_or(0, |newline| newline + 1);
        let end =
            memchr::memchr(b'\n', &block[start..]).map_or(block.len(), |length| start + length);
        let line = &block[start..end];
        let line = line.strip_suffix(b"\r").unwrap_or(line);
        from = end + 1;
        (start < block.len()).then_some((line, found.end() <= start + line.len()))
    })
}

/// The value of a match: the first group that took part in it, or else the whole match.
fn value_of(found: &Captures) -> String {
    let value = found.iter().skip(1).flatten().next().unwrap_or(found.get_match());
    String::from_utf8_lossy(value.as_bytes()).trim().to_owned()
}

fn within_limit(value: String) -> String {
    if value.len() <= LONGEST_VALUE {
        return value;
    }
    let digest = Digest::default().add(&value).short();
    format!("{}... {digest}", &value[..value.floor_char_boundary(LONGEST_VALUE)])
}

impl<'a> MetricReader<'a> {
    pub fn new(name: &'a str, metric: &'a Metric) -> Result<Self> {
        Ok(Self {
            name,
            metric,
            regex: metric.key.is_none().then(|| metric.regex()).transpose()?,
            search: metric.key.as_deref().map(KeySearch::new),
            ends_with_null: false,
            nan_regex: OnceCell::new(),
            matches: 0,
            kept: Vec::new(),
            kept_bytes: 0,
            not_finite: None,
            failure: None,
        })
    }

    pub fn has_matched(&self) -> bool {
        self.matches > 0 || self.not_finite.is_some()
    }

    /// Takes out the values that it has kept.
    pub fn take_values(&mut self) -> Vec<String> {
        if self.metric.take == Take::All {
            (self.matches, self.kept_bytes) = (self.matches - self.kept.len() as u64, 0);
        }
        std::mem::take(&mut self.kept)
    }

    /// Takes `values`, which were read before, as its next matches.
    pub fn add_values(&mut self, values: Vec<String>) {
        values.into_iter().for_each(|value| self.add_entry(value));
    }

    /// Whether `value` breaks none of the rules that hold for every match.
    pub fn allows(&self, value: &str) -> bool {
        let expected = self.metric.expect.as_ref().filter(|it| !matches!(it, Scalar::List(_)));
        self.metric.counts_matches() || self.check_value(value, expected).is_none()
    }

    fn add_entry(&mut self, value: String) {
        if self.not_finite.is_none() && self.metric.finite != Some(false) {
            self.not_finite = self.is_not_finite(&value).then(|| value.clone());
        }
        self.add(value);
    }

    /// Reads the entries under the metric's key among the `bytes` of a file. Returns `None` for a metric
    /// with a pattern.
    pub fn read_key(
        &mut self,
        path: &Path,
        bytes: Range<u64>,
        may_be_unfinished: bool,
    ) -> Option<Result<()>> {
        let mut search = self.search.take()?;
        let read = search.read(path, bytes, may_be_unfinished, &mut |entry| {
            self.ends_with_null = entry == Entry::Null;
            let Entry::Value(value) = entry else { return };
            self.add_entry(within_limit(value));
        });
        self.search = Some(search);
        Some(read)
    }

    /// Reads the next `block`, which must hold whole lines.
    pub fn read(&mut self, block: &[u8]) {
        let Some(regex) = self.regex.take() else { return };
        self.read_matches(&regex, block);
        self.regex = Some(regex);
    }

    fn read_matches(&mut self, regex: &Regex, block: &[u8]) {
        let plain;
        let block = if memchr::memchr(0x1b, block).is_some() {
            plain = without_colour(block);
            plain.as_slice()
        } else {
            block
        };
        if self.not_finite.is_none() && self.metric.finite != Some(false) {
            self.not_finite = self.first_not_finite(regex, block);
        }
        let counts = self.metric.count.is_some();
        let lines = lines_with(regex, block);
        let lines = lines.filter(|(line, is_whole)| *is_whole || regex.is_match(line));
        let lines: Vec<(&[u8], bool)> = match self.metric.take {
            Take::First if !counts => lines.take(usize::from(self.matches == 0)).collect(),
            Take::Last if !counts => Vec::from_iter(lines.last()),
            _ => lines.collect(),
        };
        for (line, _) in lines {
            let values: Vec<String> = regex.captures_iter(line).map(|it| value_of(&it)).collect();
            values.into_iter().for_each(|value| self.add(within_limit(value)));
        }
    }

    fn first_not_finite(&self, regex: &Regex, block: &[u8]) -> Option<String> {
        lines_with(&MAY_BE_NOT_FINITE, block).find_map(|(line, _)| {
            let nan_regex = self.nan_regex.get_or_init(|| self.metric.regex_with_nan());
            let mut found =
                [regex].into_iter().chain(nan_regex).flat_map(|it| it.captures_iter(line));
            found.find_map(|found| Some(value_of(&found)).filter(|value| self.is_not_finite(value)))
        })
    }

    /// Stars that the pattern itself asks for are a banner, and text that is expected is a message.
    fn is_not_finite(&self, text: &str) -> bool {
        let is_expected =
            matches!(&self.metric.expect, Some(Scalar::Text(it)) if it == text && it.contains(' '));
        is_not_finite(text)
            && !is_expected
            && !(is_stars(text)
                && self.metric.pattern.as_ref().is_some_and(|it| it.contains(r"\*")))
    }

    fn add(&mut self, value: String) {
        self.matches += 1;
        if self.metric.is_from_each_rank && self.failure.is_none() {
            self.failure = self.check_value(&value, self.metric.expect.as_ref());
        }
        match self.metric.take {
            Take::Last => self.kept = vec![value],
            Take::First if self.matches > 1 => {}
            Take::All if self.kept.len() == MOST_VALUES || self.kept_bytes > MOST_BYTES => {}
            Take::First | Take::All => {
                self.kept_bytes += value.len();
                self.kept.push(value);
            }
            take @ (Take::Min | Take::Max) => {
                let best = self.kept.first().and_then(|best| read_finite(best));
                match (read_finite(&value), best) {
                    (Some(new), Some(best))
                        if new == best || (new < best) != (take == Take::Min) => {}
                    (None, Some(_)) => self.note_unordered(&value),
                    _ => {
                        let earlier = std::mem::replace(&mut self.kept, vec![value]).pop();
                        if let Some(earlier) = earlier.filter(|_| best.is_none()) {
                            self.note_unordered(&earlier);
                        }
                    }
                }
            }
        }
    }

    /// A value that is no number leaves the least and the greatest unknown. NaN has its own message.
    fn note_unordered(&mut self, text: &str) {
        if !is_not_finite(text) {
            self.failure.get_or_insert(not_a_number(self.name, text));
        }
    }

    /// Returns the first failure that more text cannot mend, which is that of a rule for every match.
    pub fn lasting_failure(&self) -> Option<String> {
        let (name, metric) = (self.name, self.metric);
        let forbidden = (metric.count == Some(Count::Exactly(0)) && self.matches > 0)
            .then(|| format!("{name} appears {}, expected 0", count(self.matches, "time")));
        let expected = metric.expect.as_ref().filter(|it| !matches!(it, Scalar::List(_)));
        let mut values =
            self.kept.iter().filter(|_| metric.take == Take::All && !metric.counts_matches());
        forbidden
            .or_else(|| values.find_map(|text| self.check_value(text, expected)))
            .or(self.not_finite_failure())
    }

    fn not_finite_failure(&self) -> Option<String> {
        let (name, shown) = (self.name, shortened(self.not_finite.as_ref()?, Scalar::BRIEF));
        Some(format!(
            "{name} is {shown} in one match, which is not a finite number; `finite = false` in the metric allows that"
        ))
    }

    /// A run that ends in NaN must not be judged by its last good value.
    fn null_failure(&self) -> Option<String> {
        (self.ends_with_null && self.metric.finite != Some(false)).then(|| {
            format!(
                "{} ends with a null or an empty cell, which may stand for NaN; `finite = false` in the metric skips it",
                self.name
            )
        })
    }

    fn absence(&self, source: &str) -> String {
        let pattern = self.metric.pattern.as_deref().unwrap_or_default();
        let why = match &self.search {
            Some(search) => search.absence(source),
            None => format!("nothing in {source} matches `{pattern}`"),
        };
        format!("{} never appears: {why}", self.name)
    }

    /// Returns the value, if any, and the reason to fail the run, if any. `source` names what was read.
    pub fn finish(self, source: &str) -> (Option<Scalar>, Option<String>) {
        let Self { name, metric, matches, .. } = self;
        if metric.counts_matches() && (matches > 0 || metric.has_expectation()) {
            let text = matches.to_string();
            let failure = self.check_value(&text, metric.expect.as_ref());
            return (Some(read_value(&text)), failure.or(self.not_finite_failure()));
        }
        let mut values: Vec<Scalar> = self.kept.iter().map(|text| read_value(text)).collect();
        let value = match metric.take {
            Take::All if matches > 0 => Some(Scalar::List(values)),
            _ => values.pop(),
        };
        let wanted = match (&metric.count, &metric.expect) {
            (Some(Count::Exactly(wanted)), _) => Some(*wanted),
            (_, Some(Scalar::List(expected))) => Some(expected.len() as u64),
            _ => None,
        };
        let failure = if matches == 0 && wanted != Some(0) {
            self.not_finite_failure().or(Some(self.absence(source)))
        } else if let Some(wanted) = wanted.filter(|wanted| *wanted != matches) {
            Some(format!("{name} appears {}, expected {wanted}", count(matches, "time")))
        } else if metric.take == Take::All && matches > self.kept.len() as u64 {
            let kept = self.kept.len();
            Some(format!(
                "{name} has {matches} values, more than the {kept} that `take = \"all\"` keeps"
            ))
        } else {
            self.kept.iter().enumerate().find_map(|(index, text)| match &metric.expect {
                Some(Scalar::List(expected)) => self.check_value(text, expected.get(index)),
                expected => self.check_value(text, expected.as_ref()),
            })
        };
        (value, failure.or(self.not_finite_failure()).or(self.null_failure()).or(self.failure))
    }

    fn check_value(&self, text: &str, expected: Option<&Scalar>) -> Option<String> {
        let (name, metric, value) = (self.name, self.metric, read_value(text));
        let shown = || shortened(text, Scalar::BRIEF);
        if self.is_not_finite(text) {
            return Some(format!("{name} is {}, which is not a finite number", shown()));
        }
        if text.is_empty() && expected != Some(&value) {
            return Some(format!("{name} is empty"));
        }
        let number = read_finite(text);
        if number.is_none() && metric.needs_number() {
            return Some(not_a_number(name, text));
        }
        let bound = |bound: &Option<Scalar>| Some((bound.as_ref()?.as_f64()?, bound.clone()?));
        if let Some((_, least)) = bound(&metric.min).filter(|(least, _)| number < Some(*least)) {
            return Some(format!("{name} is {}, expected at least {least}", shown()));
        }
        if let Some((_, most)) = bound(&metric.max).filter(|(most, _)| number > Some(*most)) {
            return Some(format!("{name} is {}, expected at most {most}", shown()));
        }
        let expected = expected?;
        let is_met = match expected {
            Scalar::Text(expected) if metric.has_tolerance() => {
                metric.accepts(&value, &read_value(expected))
            }
            Scalar::Text(expected) => text == expected,
            Scalar::Boolean(expected) => text.eq_ignore_ascii_case(&expected.to_string()),
            number => metric.accepts(&value, number),
        };
        (!is_met).then(|| {
            let within =
                metric.tolerances().map(|bounds| format!(", {bounds}")).unwrap_or_default();
            format!("{name} is {}, expected {expected}{within}", shown())
        })
    }
}

fn not_a_number(name: &str, text: &str) -> String {
    format!("{name} is {}, which is not a number", shortened(text, Scalar::BRIEF))
}

fn without_colour(block: &[u8]) -> Vec<u8> {
    static CODE: std::sync::LazyLock<Regex> = std::sync::LazyLock::new(|| {
        Regex::new(r"\x1b\[[0-9;]*[mK]").expect("this pattern is valid")
    });
    CODE.replace_all(block, &b""[..]).into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(metric: &str, text: &str) -> (String, Option<String>) {
        let metric: Metric = toml::from_str(metric).unwrap();
        let mut reader = MetricReader::new("e", &metric).unwrap();
        reader.read(text.as_bytes());
        let (value, failure) = reader.finish("the output");
        (serde_json::to_string(&value).unwrap(), failure)
    }

    #[test]
    fn numbers_are_read_as_programs_print_them() {
        for (printed, value) in [
            ("341", "341"),
            ("1.0D+03", "1000.0"),
            ("-0.25-101", "-2.5e-102"),
            ("+.5", "0.5"),
            ("\x1b[32m7\x1b[0m", "7"),
            ("12d4", "\"12d4\""),
            ("2026-123", "\"2026-123\""),
            ("18446744073709551615", "\"18446744073709551615\""),
        ] {
            assert_eq!(
                read(r"pattern = 'e = (\S+)$'", &format!("e = 1\r\ne = {printed}\r\n")),
                (value.into(), None)
            );
        }
    }

    #[test]
    fn what_is_not_a_value_never_passes() {
        for printed in [
            "e = NaN",
            "e = -nan",
            "e = -nan(ind)",
            "e = NaNQ",
            "e = -1.#IND",
            "e = Infinity",
            "e = *******",
            "e =\n5",
            "e = ",
            "",
        ] {
            assert!(read(r"pattern = 'e =\s*(\S*)'", printed).1.is_some(), "{printed}");
        }
        assert!(read(r"pattern = 'e =\s+(\S+)'", "e =\n5\n").1.unwrap().contains("never appears"));
    }

    #[test]
    fn tolerances_add_and_the_message_shows_both_values() {
        let metric = "pattern = 'e = (.*)'\nexpect = 100\nrtol = 0.01\natol = 1";
        assert_eq!(read(metric, "e = 102.0").1, None);
        assert_eq!(
            read(metric, "e = 102.1").1.unwrap(),
            "e is 102.1, expected 100, rtol 1e-2, atol 1e0"
        );
        assert!(
            read("pattern = '(.+)'\nexpect = 9007199254740993", "9007199254740992").1.is_some()
        );
        assert!(read("pattern = '(.+)'\nexpect = '1.10'", "1.1").1.is_some());
    }

    #[test]
    fn take_and_count_see_every_match() {
        let text = "e=1 e=2\nother\ne=3";
        let with = |keys: &str| read(&format!("pattern = 'e=(.)'\n{keys}"), text);
        assert_eq!(with("take = 'first'\ncount = 3"), ("1".into(), None));
        assert_eq!(with("take = 'all'\nexpect = [1, 2, 3]"), ("[1,2,3]".into(), None));
        assert_eq!(with("count = true"), ("3".into(), None));
        assert_eq!(with("count = 8").1.unwrap(), "e appears 3 times, expected 8");
        assert_eq!(with("take = 'all'\nexpect = 1").1.unwrap(), "e is 2, expected 1");
    }

    #[test]
    fn nan_counts_in_any_match_even_where_the_pattern_asks_for_digits() {
        for keys in [
            r"'e = (\S+)'",
            r"'e = ([-+.\de]+) J'",
            "'e = (.*) J'\ntake = 'max'",
            "'e = (.*)'\ncount = true",
        ] {
            let (metric, text) =
                (format!("pattern = {keys}"), "e = 1.5 J\ne = -nan J\ne = 1.5 J\n");
            assert!(read(&metric, text).1.unwrap().contains("`finite = false`"), "{keys}");
            assert_eq!(read(&format!("{metric}\nfinite = false"), text).1, None, "{keys}");
        }
        assert!(read("pattern = 'e = (.*)'\nfinite = false", "e = 1\ne = inf").1.is_some());
        assert_eq!(read(r"pattern = '^e = ([\d.]+)'", "de = nan\ne = info\ne = 1.5").1, None);
        assert_eq!(read(r"pattern = '^\*+$'", "*****").1, None);
    }

    #[test]
    fn bounds_and_extremes_need_numbers() {
        let with = |keys: &str, text| read(&format!("pattern = 'e=(.*)'\n{keys}"), text);
        let text = "e=9\ne=10\ne=-1.5\ne=2";
        assert_eq!(with("take = 'min'\nmin = -1.5", text), ("-1.5".into(), None));
        assert_eq!(
            with("take = 'max'\nmax = 9.5", text).1.unwrap(),
            "e is 10, expected at most 9.5"
        );
        assert_eq!(
            with("take = 'all'\nmin = 0", text).1.unwrap(),
            "e is -1.5, expected at least 0"
        );
        assert_eq!(with("count = true\nmax = 3", "").1, None);
        for (keys, text) in [
            ("take = 'min'", "e=x\ne=1"),
            ("take = 'max'", "e=1\ne=x"),
            ("max = 1", "e=x"),
            ("rtol = 1e-6", "e=x"),
        ] {
            assert_eq!(with(keys, text).1.unwrap(), "e is x, which is not a number", "{keys}");
        }
    }
}
