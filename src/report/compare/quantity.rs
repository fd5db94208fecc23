//! Whether a metric with `better` measures speed, by `data/units.toml`.

use std::sync::LazyLock;

use regex::Regex;
use serde::Deserialize;

use crate::diagnostic::keywords;
use crate::recipe::Better;

keywords! {
    /// What a metric with `better` measures.
    pub enum Quantity as "quantity" {
        Time = "time",
        Rate = "rate",
        /// A quantity that is no speed, such as an accuracy or a loss.
        Score = "score",
    }
}

#[derive(Deserialize)]
struct UnitPatterns {
    unit: String,
    name: String,
}

#[derive(Deserialize)]
struct Units {
    time: UnitPatterns,
    rate: UnitPatterns,
}

/// For a time and for a rate: the pattern of its unit, and that of its name.
static PATTERNS: LazyLock<[[Regex; 2]; 2]> = LazyLock::new(|| {
    let Units { time, rate } =
        toml::from_str(include_str!("../../../data/units.toml")).expect("the tests read this file");
    let compile =
        |text: String| Regex::new(&format!("(?i){text}")).expect("the tests read this file");
    [time, rate].map(|patterns| [patterns.unit, patterns.name].map(compile))
});

impl Quantity {
    pub fn of(name: &str, unit: Option<&str>, better: Better) -> Self {
        let (quantity, [of_unit, of_name]) = match better {
            Better::Lower => (Self::Time, &PATTERNS[0]),
            Better::Higher => (Self::Rate, &PATTERNS[1]),
        };
        let is_speed = unit.is_some_and(|unit| of_unit.is_match(unit.trim()))
            || (of_name.is_match(name) && unit != Some("%"));
        if is_speed { quantity } else { Self::Score }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_times_and_rates_are_speeds() {
        let kinds = |better, metrics: &str| {
            let of = |metric: &str| match metric.split_once(':') {
                Some((name, unit)) => Quantity::of(name, Some(unit), better),
                None => Quantity::of(metric, None, better),
            };
            Vec::from_iter(metrics.split(',').map(of).collect::<std::collections::BTreeSet<_>>())
        };
        assert_eq!(
            kinds(Better::Lower, "t:s,t:ms/step,t:µs,elapsed,loop_time,walltime"),
            [Quantity::Time]
        );
        assert_eq!(
            kinds(Better::Higher, "r:cells/s,r:ns/day,r:GFLOP/s,r:MLUPS,rate,tokens_per_s"),
            [Quantity::Rate]
        );
        assert_eq!(
            kinds(Better::Lower, "loss,error_rate,rms,timesteps,size:MB,e:m/s,n:steps"),
            [Quantity::Score]
        );
        assert_eq!(
            kinds(Better::Higher, "accuracy,hit_rate,rate:%,survival_time:s,y:hits/shot"),
            [Quantity::Score]
        );
    }
}
