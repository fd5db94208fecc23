//! Time limits, as people and as Slurm write them.

use std::fmt;
use std::str::FromStr;

use crate::diagnostic::{Error, serde_as_text};

const UNITS: [(u64, &[&str]); 4] = [
    (86_400, &["d", "day", "days"]),
    (3600, &["h", "hr", "hour", "hours"]),
    (60, &["m", "min", "mins", "minute", "minutes"]),
    (1, &["s", "sec", "second", "seconds"]),
];
/// The limit is ten years: above any partition's, and far from overflow.
const LONGEST: u64 = 3650 * 86_400;

/// A time limit or another duration, in whole seconds.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TimeLimit {
    seconds: u64,
}

impl TimeLimit {
    pub const fn from_seconds(seconds: u64) -> Self {
        Self { seconds }
    }

    pub fn seconds(self) -> u64 {
        self.seconds
    }

    /// Slurm rounds a limit up to whole minutes.
    pub fn minutes(self) -> u64 {
        self.seconds.div_ceil(60)
    }

    /// Reads Slurm's forms: `M`, `M:S`, `H:M:S`, `D-H`, `D-H:M` and `D-H:M:S`.
    /// Words such as `UNLIMITED` give `None`.
    pub fn from_slurm(text: &str) -> Option<Self> {
        let number = |part: &str| {
            let digits = part.bytes().all(|byte| byte.is_ascii_digit());
            part.parse::<u32>().ok().filter(|_| digits).map(u64::from)
        };
        let (days, clock) = match text.trim().split_once('-') {
            Some((days, clock)) => (Some(number(days)?), clock),
            None => (None, text.trim()),
        };
        let parts: Vec<u64> = clock.split(':').map(number).collect::<Option<_>>()?;
        let weights: &[u64] = match (days, parts.len()) {
            (None, 1 | 2) => &[60, 1],
            (_, 1..=3) => &[3600, 60, 1],
            _ => return None,
        };
        let clock: u64 = parts.iter().zip(weights).map(|(part, weight)| part * weight).sum();
        Some(Self { seconds: days.unwrap_or(0) * 86_400 + clock })
    }

    /// The value for `--time`.
    pub fn to_slurm(self) -> String {
        let minutes = self.minutes();
        let clock = format!("{:02}:{:02}:00", minutes / 60 % 24, minutes % 60);
        match minutes / 1440 {
            0 => clock,
            days => format!("{days}-{clock}"),
        }
    }

    fn from_units(text: &str) -> Option<Self> {
        let mut rest = text.trim();
        let mut seconds = 0.0;
        while !rest.is_empty() {
            let (amount, after) = rest.split_at(rest.find(|c: char| c.is_ascii_alphabetic())?);
            let end = after.find(|c: char| !c.is_ascii_alphabetic()).unwrap_or(after.len());
            let unit = after[..end].to_ascii_lowercase();
            let (weight, _) = UNITS.iter().find(|(_, names)| names.contains(&unit.as_str()))?;
            let amount: f64 = amount.trim().parse().ok().filter(|amount| *amount >= 0.0)?;
            seconds += amount * *weight as f64;
            rest = &after[end..];
        }
        Some(Self { seconds: seconds.round() as u64 })
    }
}

impl FromStr for TimeLimit {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        Self::from_slurm(text)
            .or_else(|| Self::from_units(text))
            .filter(|limit| (1..=LONGEST).contains(&limit.seconds))
            .ok_or_else(|| {
                error!("`{text}` is not a time limit")
                    .hint("write it as `90s`, `10m`, `1h30m`, `2d`, or Slurm's `1-12:00:00`")
            })
    }
}

impl fmt::Display for TimeLimit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut left = self.seconds;
        for (weight, names) in UNITS {
            if left >= weight || (weight == 1 && self.seconds == 0) {
                write!(f, "{}{}", left / weight, names[0])?;
                left %= weight;
            }
        }
        Ok(())
    }
}

serde_as_text!(TimeLimit, { "type": ["string", "integer"], "examples": ["10m", "1h30m", "1-12:00:00"] });

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_units_and_slurm_forms() {
        for (text, seconds) in [
            ("10", 600),
            ("1:30", 90),
            ("2:00:0", 7200),
            ("1-12", 129_600),
            ("1-00:01", 86_460),
            ("1H 30m", 5400),
            ("1.5 hours", 5400),
        ] {
            let limit: TimeLimit = text.parse().unwrap();
            assert_eq!(limit.seconds(), seconds, "{text}");
            assert_eq!(limit.to_string().parse::<TimeLimit>().unwrap(), limit);
        }
        for text in ["", "0", "-5m", "1:2:3:4", "10x", "1h30", "99999999999d"] {
            assert!(text.parse::<TimeLimit>().is_err(), "{text}");
        }
    }

    #[test]
    fn slurm_gets_whole_minutes() {
        assert_eq!(TimeLimit::from_seconds(90).to_slurm(), "00:02:00");
        assert_eq!(TimeLimit::from_seconds(129_600).to_slurm(), "1-12:00:00");
    }
}
