//! Whether repeated timings tell two configurations apart.

use statrs::distribution::{ContinuousCDF, StudentsT};

use crate::host::Sorting;

/// How often equal configurations may be called different.
const SIGNIFICANCE: f64 = 0.05;

/// `sorted` must not be empty.
pub fn median(sorted: &[f64]) -> f64 {
    sorted[(sorted.len() - 1) / 2].midpoint(sorted[sorted.len() / 2])
}

/// `values` must not be empty. Equal values give exactly that value.
pub fn mean(values: &[f64]) -> f64 {
    let size = values.len() as f64;
    values[0] + values.iter().map(|value| value / size - values[0] / size).sum::<f64>()
}

/// The standard deviation of a sample, or `None` for a single value.
pub fn deviation(values: &[f64]) -> Option<f64> {
    let centre = (values.len() > 1).then(|| mean(values))?;
    let length = values.iter().fold(0.0, |length: f64, value| length.hypot(value - centre));
    Some(length / (values.len() as f64 - 1.0).sqrt())
}

/// Returns the p-value of Welch's test on two sorted samples, or `None` when one has a single value.
/// `resolution` is the tick of the clock, or 0.
pub fn p_value(a: &[f64], b: &[f64], resolution: f64) -> Option<f64> {
    if a.len() < 2 || b.len() < 2 {
        return None;
    }
    // Logarithms suit timings, whose noise grows with them, and give a rate the verdict of its time.
    let in_logarithms = resolution == 0.0 && a[0] > 0.0 && b[0] > 0.0;
    let moments = |sample: &[f64]| {
        let values = || sample.iter().map(|x| if in_logarithms { x.ln() } else { *x });
        let size = sample.len() as f64;
        let mean = values().sum::<f64>() / size;
        let variance = values().map(|x| (x - mean).powi(2)).sum::<f64>() / (size - 1.0);
        // A duration is the difference of two rounded readings.
        (mean, variance.max(resolution.powi(2) / 6.0) / size, size - 1.0)
    };
    let ((mean_a, error_a, free_a), (mean_b, error_b, free_b)) = (moments(a), moments(b));
    // Reports show medians, so a difference counts only if the medians agree with the means.
    let gap = median(b) - median(a);
    if gap.abs() <= resolution || gap.signum() != (mean_b - mean_a).signum() {
        return Some(1.0);
    }
    let error = error_a + error_b;
    if error == 0.0 {
        return Some(0.0);
    }
    let freedom = 1.0 / ((error_a / error).powi(2) / free_a + (error_b / error).powi(2) / free_b);
    Some(student_tails((mean_b - mean_a).abs() / error.sqrt(), freedom))
}

/// Returns the largest p-value that counts as a difference, by the rule of Benjamini and Hochberg. A
/// sweep of equal configurations then shows a difference no more often than a single pair does.
pub fn threshold(p_values: impl Iterator<Item = f64>) -> f64 {
    let mut p_values: Vec<f64> = p_values.collect();
    p_values.order_by(f64::total_cmp);
    let bound = |rank: usize| SIGNIFICANCE * (rank + 1) as f64 / p_values.len() as f64;
    (0..p_values.len()).rfind(|rank| p_values[*rank] <= bound(*rank)).map_or(0.0, bound)
}

/// The probability in both tails of Student's distribution. It is 1 when an argument is not a number.
fn student_tails(t: f64, freedom: f64) -> f64 {
    let Ok(student) = StudentsT::new(0.0, 1.0, freedom) else { return 1.0 };
    if t.is_nan() { 1.0 } else { 2.0 * student.sf(t) }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TRIALS: u32 = 10_000;

    /// SplitMix64.
    struct Noise(u64);

    impl Noise {
        fn uniform(&mut self) -> f64 {
            self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
            let z = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
            let z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
            (((z ^ (z >> 31)) >> 11) as f64 + 0.5) / (1u64 << 53) as f64
        }

        fn normal(&mut self) -> f64 {
            (-2.0 * self.uniform().ln()).sqrt() * (std::f64::consts::TAU * self.uniform()).cos()
        }

        /// As on a busy machine, where a run is only ever delayed.
        fn skewed(&mut self) -> f64 {
            -self.uniform().ln()
        }
    }

    /// The share of trials in which any of `others` configurations is told from the first.
    fn called_different(
        draw: fn(&mut Noise) -> f64,
        (noise, repeats): (f64, usize),
        difference: f64,
        others: usize,
    ) -> f64 {
        let mut source = Noise(noise.to_bits() ^ repeats as u64);
        let mut sample = |centre: f64| {
            let mut values: Vec<f64> =
                (0..repeats).map(|_| centre * (1.0 + noise * draw(&mut source))).collect();
            values.sort_by(f64::total_cmp);
            values
        };
        let found = (0..TRIALS).filter(|_| {
            let first = sample(100.0);
            let p_values: Vec<f64> = (0..others)
                .map(|_| p_value(&first, &sample(100.0 * (1.0 + difference)), 0.0).unwrap())
                .collect();
            let threshold = threshold(p_values.iter().copied());
            p_values.iter().any(|p_value| *p_value <= threshold)
        });
        let share = found.count() as f64 / f64::from(TRIALS);
        println!("noise {noise}, {repeats} repeats, {others} at {difference:+}: {share}");
        share
    }

    #[test]
    fn equal_configurations_are_rarely_called_different() {
        for draw in [Noise::normal, Noise::skewed] {
            for noise in [0.01, 0.05, 0.2] {
                for repeats in [2, 5, 10] {
                    assert!(called_different(draw, (noise, repeats), 0.0, 1) <= 0.06);
                }
            }
        }
    }

    #[test]
    fn a_sweep_of_equal_configurations_does_not_add_up_the_risk() {
        assert!(called_different(Noise::normal, (0.05, 5), 0.0, 7) <= 0.06);
    }

    #[test]
    fn five_repeats_find_a_real_difference() {
        for (noise, difference) in [(0.05, 0.2), (0.05, -0.2), (0.005, 0.06), (0.005, -0.06)] {
            assert!(called_different(Noise::normal, (noise, 5), difference, 1) >= 0.9);
        }
    }

    #[test]
    fn the_tails_are_those_of_the_printed_tables() {
        for (t, freedom, tails) in [
            (12.706, 1.0, 0.05),
            (10.0, 1.5, 0.02366),
            (4.303, 2.0, 0.05),
            (2.306, 8.0, 0.05),
            (3.169, 10.0, 0.01),
            (1.984, 100.0, 0.05),
        ] {
            assert!((student_tails(t, freedom) / tails - 1.0).abs() < 0.002, "{freedom}");
        }
    }

    #[test]
    fn one_tick_of_the_clock_is_no_difference() {
        assert_eq!(p_value(&[3.0; 9], &[4.0; 9], 1.0), Some(1.0));
        assert!(p_value(&[3.0; 3], &[9.0; 3], 1.0).unwrap() < SIGNIFICANCE);
        assert_eq!(p_value(&[3.0; 3], &[3.0; 5], 0.0), Some(1.0));
        assert_eq!(p_value(&[3.0], &[9.0; 5], 0.0), None);
        assert_eq!(p_value(&[-1e300, 1e300], &[1e300, 1.5e300], 0.0), Some(1.0));
    }
}
