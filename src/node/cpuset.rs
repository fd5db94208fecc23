//! Sets of CPUs, written as lists (`1-7,9`) or as hexadecimal masks.

use std::fmt;
use std::num::NonZeroUsize;
use std::ops::RangeInclusive;
use std::str::FromStr;

use super::CpuId;
use crate::diagnostic::{Error, Result, serde_as_text};

/// A set of CPUs, with a bit for each. The last word is never zero, so equal sets compare equal.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct CpuSet(Vec<u64>);

impl CpuSet {
    /// The most CPUs that Linux can be built for. Text that names a higher one is refused.
    pub const LIMIT: u32 = 8192;

    /// Reads `0xfe00` or `fe00`, of any length, as Slurm writes masks; or, as the kernel and
    /// hwloc do, words of 32 bits between commas.
    pub fn from_mask(text: &str) -> Result<Self> {
        let text = text.trim();
        let malformed = || {
            error!("`{}` is not a CPU mask", shortened(text))
                .hint("write hexadecimal digits, such as 0xfe00")
        };
        let in_words = text.contains(',');
        let mut set = Self::default();
        for (position, word) in text.rsplit(',').enumerate() {
            let digits = word.strip_prefix("0x").or(word.strip_prefix("0X")).unwrap_or(word);
            if if in_words { digits.len() > 8 } else { digits.is_empty() } {
                return Err(malformed());
            }
            for (place, digit) in digits.chars().rev().enumerate() {
                let value = digit.to_digit(16).ok_or_else(malformed)?;
                for bit in (0..4).filter(|bit| value >> bit & 1 == 1) {
                    set.insert(within_limit(position * 32 + place * 4 + bit)?);
                }
            }
        }
        Ok(set)
    }

    /// Formats the set as `--cpu-bind=mask_cpu` takes it.
    pub fn to_mask(&self) -> String {
        let mut words = self.0.iter().rev();
        let highest = format!("{:#x}", words.next().unwrap_or(&0));
        words.fold(highest, |mask, word| mask + &format!("{word:016x}"))
    }

    pub fn insert(&mut self, cpu: CpuId) {
        let word = cpu.0 as usize / 64;
        if self.0.len() <= word {
            self.0.resize(word + 1, 0);
        }
        self.0[word] |= 1 << (cpu.0 % 64);
    }

    fn insert_range(&mut self, low: CpuId, high: CpuId) {
        self.insert(high);
        for (word, base) in self.0.iter_mut().zip((0..=high.0).step_by(64)) {
            let from_low = u64::MAX.unbounded_shl(low.0.saturating_sub(base));
            *word |= from_low & u64::MAX >> (base + 63).saturating_sub(high.0);
        }
    }

    pub fn contains(&self, cpu: CpuId) -> bool {
        self.word(cpu.0 as usize / 64) >> (cpu.0 % 64) & 1 == 1
    }

    pub fn len(&self) -> usize {
        self.0.iter().map(|word| word.count_ones() as usize).sum()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn first(&self) -> Option<CpuId> {
        self.iter().next()
    }

    /// Yields the CPUs in rising order.
    pub fn iter(&self) -> impl Iterator<Item = CpuId> + '_ {
        self.0.iter().zip((0..).step_by(64)).flat_map(|(&word, base)| {
            let unless_zero = |rest: u64| (rest != 0).then_some(rest);
            std::iter::successors(unless_zero(word), move |rest| unless_zero(rest & (rest - 1)))
                .map(move |rest| CpuId(base + rest.trailing_zeros()))
        })
    }

    pub fn union(&self, other: &Self) -> Self {
        self.combine(other, |own, other| own | other)
    }

    pub fn intersection(&self, other: &Self) -> Self {
        self.combine(other, |own, other| own & other)
    }

    pub fn difference(&self, other: &Self) -> Self {
        self.combine(other, |own, other| own & !other)
    }

    pub fn intersects(&self, other: &Self) -> bool {
        self.0.iter().zip(&other.0).any(|(own, other)| own & other != 0)
    }

    pub fn is_subset(&self, other: &Self) -> bool {
        self.0.iter().enumerate().all(|(index, own)| own & !other.word(index) == 0)
    }

    fn word(&self, index: usize) -> u64 {
        self.0.get(index).copied().unwrap_or(0)
    }

    fn combine(&self, other: &Self, operation: impl Fn(u64, u64) -> u64) -> Self {
        let mut words: Vec<u64> = (0..self.0.len().max(other.0.len()))
            .map(|index| operation(self.word(index), other.word(index)))
            .collect();
        while words.pop_if(|word| *word == 0).is_some() {}
        Self(words)
    }
}

fn within_limit(cpu: usize) -> Result<CpuId> {
    u32::try_from(cpu).ok().filter(|cpu| *cpu < CpuSet::LIMIT).map(CpuId).ok_or_else(|| {
        error!("there is no CPU {cpu}")
            .hint(format!("CPUs are numbered from 0 to at most {}", CpuSet::LIMIT - 1))
    })
}

fn shortened(text: &str) -> &str {
    &text[..text.floor_char_boundary(80)]
}

impl FromIterator<CpuId> for CpuSet {
    fn from_iter<I: IntoIterator<Item = CpuId>>(cpus: I) -> Self {
        let mut set = Self::default();
        cpus.into_iter().for_each(|cpu| set.insert(cpu));
        set
    }
}

/// The union of the sets.
impl<'a> FromIterator<&'a CpuSet> for CpuSet {
    fn from_iter<I: IntoIterator<Item = &'a CpuSet>>(sets: I) -> Self {
        let mut words = Vec::new();
        for set in sets {
            words.resize(words.len().max(set.0.len()), 0);
            words.iter_mut().zip(&set.0).for_each(|(word, more)| *word |= more);
        }
        Self(words)
    }
}

/// Reads `1-7,9`, `0-56:8` for every eighth CPU as `taskset` does, and a mask that starts with `0x`. An
/// empty text is the empty set.
impl FromStr for CpuSet {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        if text.starts_with("0x") && !text.contains(',') {
            return Self::from_mask(text);
        }
        let malformed = || {
            error!("`{}` is not a list of CPUs", shortened(text.trim()))
                .hint("write numbers and rising ranges, such as 1-7,9")
        };
        let mut set = Self::default();
        for item in text.trim().split_terminator(',') {
            let (range, stride) = item.split_once(':').unwrap_or((item, "1"));
            let (low, high) = number_range(range).ok_or_else(malformed)?.into_inner();
            let (low, high) = (within_limit(low)?, within_limit(high)?);
            let stride: NonZeroUsize = stride.trim().parse().map_err(|_| malformed())?;
            match stride.get() {
                1 => set.insert_range(low, high),
                step => (low.0..=high.0).step_by(step).for_each(|cpu| set.insert(CpuId(cpu))),
            }
        }
        Ok(set)
    }
}

impl fmt::Display for CpuSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&ranges(self.iter().map(|cpu| cpu.0)))
    }
}

impl fmt::Debug for CpuSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{{{self}}}")
    }
}

serde_as_text!(CpuSet, { "type": ["string", "integer"], "description": "CPUs, such as 1-7,9" });

/// Parses one number, or a rising range such as `4-7`.
pub fn number_range<T: FromStr + PartialOrd>(text: &str) -> Option<RangeInclusive<T>> {
    let (low, high) = text.split_once('-').unwrap_or((text, text));
    Some(low.trim().parse().ok()?..=high.trim().parse().ok()?).filter(|range| !range.is_empty())
}

/// Formats rising numbers of any kind as `1-7,9`.
pub fn ranges(numbers: impl IntoIterator<Item = u32>) -> String {
    let mut runs: Vec<(u32, u32)> = Vec::new();
    for number in numbers {
        match runs.last_mut() {
            Some((_, high)) if number.checked_sub(*high) == Some(1) => *high = number,
            _ => runs.push((number, number)),
        }
    }
    let written = |(low, high): (u32, u32)| {
        if low == high { low.to_string() } else { format!("{low}-{high}") }
    };
    runs.into_iter().map(written).collect::<Vec<_>>().join(",")
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn reads_the_masks_of_slurm_the_kernel_and_hwloc() {
        let list = |mask| CpuSet::from_mask(mask).unwrap().to_string();
        assert_eq!(list("0x00FE000000000000"), "49-55");
        assert_eq!(list("fe00000000000000fe"), "1-7,65-71");
        assert_eq!(list("00000001,00000003\n"), "0-1,32");
        assert_eq!(list("0x00000001,,0x0"), "64");
        assert_eq!(list(&format!("{}1", "0".repeat(5000))), "0");
    }

    #[test]
    fn refuses_what_is_no_set() {
        for list in ["7-1", "1,,2", "a", "-1", "0-8192", "0-99999999999999999999", "0-4:0"] {
            assert!(list.parse::<CpuSet>().is_err(), "{list}");
        }
        for mask in ["", "0x", "0xfg", "123456789,0", &format!("1{}", "0".repeat(2048))] {
            assert!(CpuSet::from_mask(mask).is_err(), "{mask}");
        }
        assert_eq!(" 0-16:8, 3".parse::<CpuSet>().unwrap().to_string(), "0,3,8,16");
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 100, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default()
        })]

        #[test]
        fn behaves_as_a_set(
            a in prop::collection::btree_set(0..200u32, 0..60),
            b in prop::collection::btree_set(0..130u32, 0..60),
        ) {
            let of = |cpus: &BTreeSet<u32>| cpus.iter().copied().map(CpuId).collect::<CpuSet>();
            prop_assert_eq!(of(&a).union(&of(&b)), of(&(&a | &b)));
            prop_assert_eq!(of(&a).intersection(&of(&b)), of(&(&a & &b)));
            prop_assert_eq!(of(&a).difference(&of(&b)), of(&(&a - &b)));
            prop_assert_eq!(of(&a).intersects(&of(&b)), !a.is_disjoint(&b));
            prop_assert_eq!(of(&a).is_subset(&of(&b)), a.is_subset(&b));
            prop_assert_eq!(of(&a).to_string().parse::<CpuSet>().unwrap(), of(&a));
            prop_assert_eq!(CpuSet::from_mask(&of(&a).to_mask()).unwrap(), of(&a));
        }
    }
}
