//! Turns repeated work into a rate and its spread.

use std::time::{Duration, Instant};

use super::{device::DeviceInfo, opencl::Session};
use crate::diagnostic::Result;
use crate::host::Sorting;

/// This bounds the length of the queue when the work takes no measurable time.
const MOST_REPEATS: usize = 4096;

/// A device that is being measured.
pub struct OpenDevice<'a> {
    pub handle: opencl3::device::Device,
    pub info: &'a DeviceInfo,
    pub session: Session,
    /// Whether to use small sizes, few samples and one variant of each kernel.
    pub quick: bool,
}

/// A measured rate and how much its samples vary.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Rate {
    /// The median of the samples, in operations or bytes a second.
    pub median: f64,
    /// Half the distance between their quartiles, as a part of the median.
    pub spread: f64,
}

impl Rate {
    fn of(mut rates: Vec<f64>) -> Self {
        rates.order_by(f64::total_cmp);
        let quartile = |which: usize| rates[(rates.len() - 1) * which / 4];
        Self { median: quartile(2), spread: (quartile(3) - quartile(1)) / 2.0 / quartile(2) }
    }

    pub fn best(rates: impl IntoIterator<Item = Self>) -> Option<Self> {
        rates.into_iter().max_by(|a, b| a.median.total_cmp(&b.median))
    }
}

impl OpenDevice<'_> {
    /// `repeat(n)` does `amount` of work n times over, and returns when it is done.
    pub fn time(&self, amount: usize, mut repeat: impl FnMut(usize) -> Result<()>) -> Result<Rate> {
        // A sample is long beside the latency of a launch, so the host's clock will do.
        let (samples, shortest) = if self.quick { (5, 2) } else { (9, 25) };
        let mut timed = |times| {
            let start = Instant::now();
            repeat(times).map(|()| start.elapsed())
        };
        // The first call may compile and touch pages. The next ones also wake the device's clock.
        timed(1)?;
        let mut times = 1;
        while timed(times)? < Duration::from_millis(shortest) && times < MOST_REPEATS {
            times *= 2;
        }
        let rate = |_| Ok(amount as f64 * times as f64 / timed(times)?.as_secs_f64());
        (0..samples).map(rate).collect::<Result<_>>().map(Rate::of)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_stray_sample_moves_neither_figure() {
        assert_eq!(Rate::of(vec![11.0, 1.0, 10.0, 12.0, 9.0]), Rate { median: 10.0, spread: 0.1 });
    }
}
