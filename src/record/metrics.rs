//! Reads one metric from text of any size, and says whether it is as expected.

use regex::bytes::Regex;

use crate::diagnostic::Result;
use crate::diagnostic::text::{count, shortened};
use crate::recipe::{Count, Metric, Scalar, Take};

/// The most values that `take = "all"` keeps.
const MOST_VALUES: usize = 100_000;
/// A longer value is not a metric, and is cut.
const LONGEST_VALUE: usize = 4096;
/// With `MOST_VALUES`, bounds the memory and the size of a record.
const MOST_BYTES: usize = 8 << 20;

pub(super) struct Reader<'a> {
    name: &'a str,
    metric: &'a Metric,
    regex: Regex,
    matches: u64,
    kept: Vec<String>,
    kept_bytes: usize,
}

impl<'a> Reader<'a> {
    pub fn new(name: &'a str, metric: &'a Metric) -> Result<Self> {
        Ok(Self {
            name,
            metric,
            regex: metric.regex()?,
            matches: 0,
            kept: Vec::new(),
            kept_bytes: 0,
        })
    }

    pub fn file(&self) -> Option<&'a str> {
        self.metric.file.as_deref()
    }

    /// `block` holds whole lines. Searching it at once is many times faster than line by line.
    pub fn read(&mut self, block: &[u8]) {
        let counts = self.metric.count.is_some();
        if self.metric.take == Take::First && self.matches > 0 && !counts {
            return;
        }
        let plain;
        let block = if memchr::memchr(0x1b, block).is_some() {
            plain = without_colour(block);
            plain.as_slice()
        } else {
            block
        };
        let needs_every_value = self.metric.take != Take::Last || counts;
        let mut last_line = None;
        let mut from = 0;
        while from < block.len()
            && let Some(found) = self.regex.find_at(block, from)
        {
            let start =
                memchr::memrchr(b'\n', &block[..found.start()]).map_or(0, |newline| newline + 1);
            let end =
                memchr::memchr(b'\n', &block[start..]).map_or(block.len(), |length| start + length);
            let line = &block[start..end];
            let line = line.strip_suffix(b"\r").unwrap_or(line);
            if needs_every_value {
                self.read_line(line);
            } else if start < block.len()
                && (found.end() <= start + line.len() || self.regex.is_match(line))
            {
                last_line = Some(line);
            }
            from = end + 1;
        }
        if let Some(line) = last_line {
            self.read_line(line);
        }
    }

    fn read_line(&mut self, line: &[u8]) {
        for found in self.regex.captures_iter(line) {
            // The first group that took part, for patterns with alternatives; else the whole match.
            let value =
                found.iter().skip(1).flatten().next().unwrap_or(found.get_match()).as_bytes();
            let text = || {
                String::from_utf8_lossy(&value[..value.len().min(LONGEST_VALUE)]).trim().to_owned()
            };
            self.matches += 1;
            match self.metric.take {
                Take::Last => self.kept = vec![text()],
                Take::First if self.matches > 1 => {}
                Take::All if self.kept.len() == MOST_VALUES || self.kept_bytes > MOST_BYTES => {}
                Take::First | Take::All => {
                    self.kept_bytes += value.len().min(LONGEST_VALUE);
                    self.kept.push(text());
                }
            }
        }
    }

    /// The value, if there is one, and why the run must fail, if it must.
    pub fn finish(self) -> (Option<Scalar>, Option<String>) {
        let Self { name, metric, matches, .. } = self;
        if metric.count == Some(Count::IsTheValue(true)) && (matches > 0 || metric.expect.is_some())
        {
            let text = matches.to_string();
            return (Some(read_value(&text)), self.objection(&text, metric.expect.as_ref()));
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
        let objection = if matches == 0 && wanted != Some(0) {
            let place = self.file().map_or("the output".to_owned(), |file| format!("`{file}`"));
            Some(format!("{name} never appears: nothing in {place} matches `{}`", metric.pattern))
        } else if let Some(wanted) = wanted.filter(|wanted| *wanted != matches) {
            Some(format!("{name} appears {}, expected {wanted}", count(matches, "time")))
        } else if metric.take == Take::All && matches > self.kept.len() as u64 {
            Some(format!(
                "{name} has {matches} values, more than the {} that `take = \"all\"` keeps",
                self.kept.len()
            ))
        } else {
            self.kept.iter().enumerate().find_map(|(index, text)| match &metric.expect {
                Some(Scalar::List(expected)) => self.objection(text, expected.get(index)),
                expected => self.objection(text, expected.as_ref()),
            })
        };
        (value, objection)
    }

    fn objection(&self, text: &str, expected: Option<&Scalar>) -> Option<String> {
        let (name, metric, value) = (self.name, self.metric, read_value(text));
        let shown = shortened(text, Scalar::BRIEF);
        if is_not_finite(text) {
            return Some(format!("{name} is {shown}, which is not a finite number"));
        }
        if text.is_empty() && expected != Some(&value) {
            return Some(format!("{name} is empty"));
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
        let within = metric.tolerances().map(|bounds| format!(", {bounds}")).unwrap_or_default();
        (!is_met).then(|| format!("{name} is {shown}, expected {expected}{within}"))
    }
}

fn without_colour(block: &[u8]) -> Vec<u8> {
    static CODE: std::sync::LazyLock<Regex> = std::sync::LazyLock::new(|| {
        Regex::new(r"\x1b\[[0-9;]*[mK]").expect("this pattern is valid")
    });
    CODE.replace_all(block, &b""[..]).into_owned()
}

/// Whether `text` is NaN, an infinity or an overflow, however a program spells it.
pub fn is_not_finite(text: &str) -> bool {
    read_number(text).is_some_and(|number| !number.is_finite())
}

/// A number if it reads as a finite one, else text.
fn read_value(text: &str) -> Scalar {
    // An integer too long to hold exactly, such as a checksum, must not be rounded.
    if text.trim_start_matches(['+', '-']).bytes().all(|byte| byte.is_ascii_digit()) {
        return text.parse().map_or_else(|_| Scalar::Text(text.to_owned()), Scalar::Integer);
    }
    read_number(text)
        .filter(|number| number.is_finite())
        .map_or_else(|| Scalar::Text(text.to_owned()), Scalar::Float)
}

/// Also Fortran's `1.0D+03`, its `0.1234-105` and its row of stars for an overflow, and C's `nan(ind)`.
fn read_number(text: &str) -> Option<f64> {
    let text = text.to_ascii_lowercase();
    let bare = text.trim_start_matches(['+', '-']).trim_end_matches([',', ';', '.', ')']);
    if ["nan", "nanq", "nans", "qnan", "snan"].contains(&bare)
        || bare.starts_with("1.#")
        || bare.starts_with("nan(")
        || (bare.len() > 2 && bare.bytes().all(|byte| byte == b'*'))
    {
        return Some(f64::NAN);
    }
    text.parse().ok().or_else(|| {
        let (mantissa, exponent) = text.split_once(['d', 'q']).or_else(|| {
            text.split_at_checked(text.len().checked_sub(4)?)
                .filter(|(_, end)| end.starts_with(['+', '-']))
        })?;
        // Without a point or a sign it is more likely a hexadecimal digest, such as `12d4`.
        let is_fortran =
            mantissa.contains('.') || (text.contains('d') && exponent.starts_with(['+', '-']));
        format!("{mantissa}e{exponent}").parse().ok().filter(|_| is_fortran)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(metric: &str, text: &str) -> (String, Option<String>) {
        let metric: Metric = toml::from_str(metric).unwrap();
        let mut reader = Reader::new("e", &metric).unwrap();
        reader.read(text.as_bytes());
        let (value, objection) = reader.finish();
        (serde_json::to_string(&value).unwrap(), objection)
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
}
