//! Amounts of memory, in Slurm's units: powers of 1024, and megabytes when none is given.

use std::fmt;
use std::str::FromStr;

use crate::diagnostic::{Error, serde_as_text};

/// The limit is an exbibyte: far above any node's memory, and far from overflow.
const MOST_MEBIBYTES: f64 = (1u64 << 40) as f64;

/// An amount of memory, in whole mebibytes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Memory {
    mebibytes: u64,
}

impl Memory {
    /// Slurm's `--mem=0`: all that the node has.
    pub const ALL: Self = Self { mebibytes: 0 };

    pub const fn from_mebibytes(mebibytes: u64) -> Self {
        Self { mebibytes }
    }

    pub fn mebibytes(self) -> u64 {
        self.mebibytes
    }
}

impl FromStr for Memory {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let lower = text.trim().to_ascii_lowercase();
        if lower == "all" {
            return Ok(Self::ALL);
        }
        let amount = lower.trim_end_matches(|c: char| c.is_ascii_alphabetic());
        let factor = match &lower[amount.len()..] {
            "k" | "kb" | "kib" => Some(1.0 / 1024.0),
            "" | "m" | "mb" | "mib" => Some(1.0),
            "g" | "gb" | "gib" => Some(1024.0),
            "t" | "tb" | "tib" => Some(1024.0 * 1024.0),
            _ => None,
        };
        factor
            .zip(amount.trim().parse::<f64>().ok())
            .map(|(factor, amount)| factor * amount)
            .filter(|mebibytes| (0.0..=MOST_MEBIBYTES).contains(mebibytes))
            .map(|mebibytes| Self { mebibytes: mebibytes.ceil() as u64 })
            .ok_or_else(|| {
                error!("`{text}` is not an amount of memory")
                    .hint("write it as `500M`, `24G`, `1.5T`, or `all`")
            })
    }
}

/// The text is also valid as the value of `--mem`.
impl fmt::Display for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.mebibytes {
            0 => f.write_str("0"),
            mebibytes if mebibytes % 1024 == 0 => write!(f, "{}G", mebibytes / 1024),
            mebibytes => write!(f, "{mebibytes}M"),
        }
    }
}

serde_as_text!(Memory, { "type": ["string", "integer"], "examples": ["500M", "24G", "all"] });

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_what_people_and_slurm_write() {
        for (text, shown) in [("24g", "24G"), ("1.5 GiB", "1536M"), ("2048", "2G"), ("1K", "1M")] {
            assert_eq!(text.parse::<Memory>().unwrap().to_string(), shown);
        }
        for text in ["", "G", "-1G", "1,5G", "4 cores", "nan"] {
            assert!(text.parse::<Memory>().is_err(), "{text}");
        }
    }
}
