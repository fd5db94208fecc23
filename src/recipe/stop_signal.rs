//! A job's `signal`: what the program is sent, and how long before the time limit.

use std::fmt;
use std::str::FromStr;

use crate::diagnostic::{Error, serde_as_text};
use crate::shape::TimeLimit;

/// The signals that a program can catch, and that mean nothing else to a job.
const SIGNALS: [&str; 9] = ["USR1", "USR2", "TERM", "INT", "HUP", "QUIT", "ALRM", "URG", "XCPU"];
/// Slurm's default for the seconds between the signal and the time limit.
const USUAL_LEAD: u64 = 60;
/// The most seconds that Slurm accepts there.
const LONGEST_LEAD: u64 = 65_535;

/// The signal that warns a program of its time limit, and how long before.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct StopSignal {
    pub signal: &'static str,
    lead: Option<u64>,
}

impl StopSignal {
    /// The seconds between the signal and `limit`. By default, a short job keeps at least half its time.
    pub fn lead(self, limit: TimeLimit) -> u64 {
        self.lead.unwrap_or(USUAL_LEAD.min(limit.seconds() / 2))
    }

    /// The signal that the job script itself gets, and passes on as `signal`.
    pub fn signal_for_script(self) -> &'static str {
        if self.signal == "USR2" { "USR2" } else { "USR1" }
    }
}

impl FromStr for StopSignal {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let upper = text.trim().to_ascii_uppercase();
        let bare = upper.trim_start_matches("B:").trim_start_matches("SIG");
        let (name, lead) = bare
            .split_once('@')
            .map_or((bare, None), |(name, lead)| (name.trim(), Some(lead.trim())));
        let signal = SIGNALS
            .into_iter()
            .find(|signal| *signal == name)
            .ok_or_else(|| Error::unknown("signal", name, SIGNALS))?;
        let seconds = |lead: &str| {
            let seconds = lead.parse().ok().or_else(|| lead.parse().ok().map(TimeLimit::seconds));
            seconds.filter(|seconds| *seconds <= LONGEST_LEAD).ok_or_else(|| {
                error!("`{text}` does not say when to signal")
                    .hint("write it as `USR1@120`, in seconds, or `USR1@5m`; at most 18 hours")
            })
        };
        Ok(Self { signal, lead: lead.map(seconds).transpose()? })
    }
}

impl fmt::Display for StopSignal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.signal)?;
        self.lead.iter().try_for_each(|lead| write!(f, "@{lead}"))
    }
}

serde_as_text!(StopSignal, { "type": "string", "examples": ["USR1@120", "TERM@5m"] });

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_slurm_s_form_and_units() {
        for (text, read) in [("USR1@30", "USR1@30"), ("B:SIGusr2@5m", "USR2@300"), ("term", "TERM")]
        {
            assert_eq!(text.parse::<StopSignal>().unwrap().to_string(), read);
        }
        assert!(
            "KILL".parse::<StopSignal>().is_err() && "USR1@soon".parse::<StopSignal>().is_err()
        );
    }
}
