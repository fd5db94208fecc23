//! The bandwidth of the device's memory, with `data/probes/bench-memory.cl`.

use opencl3::memory::Buffer;

use super::timing::{OpenDevice, Rate};
use super::{device::DeviceType, opencl::BoundKernel};
use crate::diagnostic::{Error, Result};

const WORD: usize = size_of::<u32>();
/// The factor is odd, so that no two words of a buffer are alike.
const FACTOR: u32 = 0x9e37_79b1;
/// The host checks this many stretches of a buffer, from its first word to its last.
const WINDOWS: usize = 61;
const WORDS_PER_WINDOW: usize = 64;

/// Each work-item takes `turns` vectors of `width` words.
#[derive(Clone, Copy)]
struct AccessPattern {
    width: usize,
    turns: usize,
    is_misaligned: bool,
}

/// Returns the best rates of reading and writing. GPUs favour narrow vectors, and CPUs wide ones.
pub fn coalesced(device: &OpenDevice) -> Result<[Rate; 2]> {
    let patterns = [(4, 8), (1, 16), (16, 8), (16, 16)];
    let patterns =
        patterns.map(|(width, turns)| AccessPattern { width, turns, is_misaligned: false });
    best(device, if device.quick { &patterns[..1] } else { &patterns })
}

/// Returns those two rates when neighbouring work-items take single words 64 bytes apart.
pub fn misaligned(device: &OpenDevice) -> Result<[Rate; 2]> {
    best(device, &[AccessPattern { width: 1, turns: 16, is_misaligned: true }])
}

fn best(device: &OpenDevice, patterns: &[AccessPattern]) -> Result<[Rate; 2]> {
    // The buffer is several times the size of the largest cache.
    let size = device.info.buffer_size(match device.info.kind {
        _ if device.quick => 4 << 20,
        DeviceType::Cpu => 512 << 20,
        _ => 2 << 30,
    });
    let words = device.session.buffer(size)?;
    let all = patterns.iter().map(|pattern| pattern.measure(device, &words, size));
    let all = all.collect::<Result<Vec<_>>>()?;
    let best = |index: usize| Rate::best(all.iter().map(|pair| pair[index]));
    Ok([0, 1].map(|index| best(index).expect("there is a pattern")))
}

impl AccessPattern {
    fn measure(self, device: &OpenDevice, words: &Buffer<u8>, size: usize) -> Result<[Rate; 2]> {
        let (session, info) = (&device.session, device.info);
        let Self { width, turns, is_misaligned } = self;
        // A CPU's prefetcher needs the long stretches that a large group reads.
        let group = match info.kind {
            DeviceType::Cpu if !is_misaligned => {
                info.largest_group.min(size / WORD / width / turns)
            }
            _ => info.group,
        };
        let options = format!(
            "-DWIDTH={width} -DTURNS={turns} -DGROUP={group} -DFACTOR={FACTOR}u -DMISALIGNED={}",
            u8::from(is_misaligned)
        );
        let program = session.compile(super::shipped("bench-memory"), &options)??;
        // Each pattern has its own seed, so that what another left in the buffer cannot pass the check.
        let seed = (width << 16 | turns << 1 | usize::from(is_misaligned)) as u32;
        let word = |index: usize| (index as u32).wrapping_mul(FACTOR).wrapping_add(seed);
        let items = size / WORD / width / turns;
        let (seed, sums) = (session.buffer_of(&seed.to_ne_bytes())?, session.buffer(items * WORD)?);
        let time = |name, second| {
            // SAFETY: whole groups of work-items cover `words` exactly, and each has one of `sums`.
            let kernel =
                unsafe { BoundKernel::new(&program, name, [words, second], items, group) }?;
            device.time(size, |times| session.launch(&kernel, times))
        };

        let write = time("write_words", &seed)?;
        verify(device, words, size / WORD, word, "the device wrote wrong values")?;
        let read = time("read_words", &sums)?;
        let sum = |item: usize| {
            let (first, stride) = match is_misaligned {
                true => (item * turns, 1),
                false => (item / group * group * turns + item % group, group),
            };
            let vectors = (0..turns).map(|turn| (first + turn * stride) * width);
            vectors.flat_map(|start| start..start + width).map(word).fold(0, u32::wrapping_add)
        };
        verify(device, &sums, items, sum, "the device read wrong values")?;
        Ok([read, write])
    }
}

fn verify(
    device: &OpenDevice,
    buffer: &Buffer<u8>,
    length: usize,
    expected: impl Fn(usize) -> u32,
    message: &str,
) -> Result<()> {
    for window in 0..WINDOWS {
        let start = (length - WORDS_PER_WINDOW) * window / (WINDOWS - 1);
        let found = device.session.read(buffer, start * WORD, WORDS_PER_WINDOW * WORD)?;
        let right = (start..start + WORDS_PER_WINDOW).flat_map(|at| expected(at).to_ne_bytes());
        if !right.eq(found) {
            return Err(Error::new(message));
        }
    }
    Ok(())
}
