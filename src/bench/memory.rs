//! The bandwidth of the device's memory, with `data/probes/bench-memory.cl`.

use super::device::Kind;
use super::opencl::Buffer;
use super::timing::{Figure, Subject};
use crate::diagnostic::{Error, Result};

const WORD: usize = size_of::<u32>();
/// Odd, so that no two words of a buffer are alike.
const FACTOR: u32 = 0x9e37_79b1;
/// The host checks this many stretches of a buffer, from its first word to its last.
const WINDOWS: usize = 61;
const WORDS_PER_WINDOW: usize = 64;

/// Each work-item takes `turns` vectors of `width` words.
#[derive(Clone, Copy)]
struct Form {
    width: usize,
    turns: usize,
    is_misaligned: bool,
}

pub struct Bandwidth {
    pub read: Figure,
    pub write: Figure,
}

/// The best of several forms, since GPUs like narrow vectors and CPUs wide ones.
pub fn coalesced(subject: &Subject) -> Result<Bandwidth> {
    let forms = [(4, 8), (1, 16), (16, 8), (16, 16)];
    let forms = forms.map(|(width, turns)| Form { width, turns, is_misaligned: false });
    best(subject, if subject.quick { &forms[..1] } else { &forms })
}

/// Neighbouring work-items take single words that are 64 bytes apart.
pub fn misaligned(subject: &Subject) -> Result<Bandwidth> {
    best(subject, &[Form { width: 1, turns: 16, is_misaligned: true }])
}

fn best(subject: &Subject, forms: &[Form]) -> Result<Bandwidth> {
    // Several times the largest cache.
    let size = subject.facts.buffer_size(match subject.facts.kind {
        _ if subject.quick => 4 << 20,
        Kind::Cpu => 512 << 20,
        _ => 2 << 30,
    });
    let words = subject.session.buffer(size)?;
    let all = forms.iter().map(|form| form.measure(subject, &words, size));
    let all = all.collect::<Result<Vec<_>>>()?;
    let best = |of: fn(&Bandwidth) -> Figure| Figure::best(all.iter().map(of)).expect("a form");
    Ok(Bandwidth { read: best(|one| one.read), write: best(|one| one.write) })
}

impl Form {
    fn measure(self, subject: &Subject, words: &Buffer, size: usize) -> Result<Bandwidth> {
        let (session, facts) = (&subject.session, subject.facts);
        let Self { width, turns, is_misaligned } = self;
        // A CPU's prefetcher needs the long stretches that a large group reads.
        let group = match facts.kind {
            Kind::Cpu if !is_misaligned => facts.largest_group.min(size / WORD / width / turns),
            _ => facts.group,
        };
        let options = format!(
            "-DWIDTH={width} -DTURNS={turns} -DGROUP={group} -DFACTOR={FACTOR}u -DMISALIGNED={}",
            u8::from(is_misaligned)
        );
        let program = session.compile(super::shipped("bench-memory"), &options)??;
        // What another form has left in the buffer must not pass for this one's work.
        let seed = (width << 16 | turns << 1 | usize::from(is_misaligned)) as u32;
        let word = |index: usize| (index as u32).wrapping_mul(FACTOR).wrapping_add(seed);
        let items = size / WORD / width / turns;
        let (seed, sums) = (session.buffer_of(&seed.to_ne_bytes())?, session.buffer(items * WORD)?);
        let time = |name, second| {
            // SAFETY: whole groups of work-items cover `words` exactly, and each has one of `sums`.
            let kernel = unsafe { session.kernel(&program, name, [words, second], items, group) }?;
            subject.time(size, |times| session.launch(&kernel, times))
        };

        let write = time(c"write_words", &seed)?;
        verify(subject, words, size / WORD, word, "the device wrote wrong values")?;
        let read = time(c"read_words", &sums)?;
        let sum = |item: usize| {
            let (first, stride) = match is_misaligned {
                true => (item * turns, 1),
                false => (item / group * group * turns + item % group, group),
            };
            let vectors = (0..turns).map(|turn| (first + turn * stride) * width);
            vectors.flat_map(|start| start..start + width).map(word).fold(0, u32::wrapping_add)
        };
        verify(subject, &sums, items, sum, "the device read wrong values")?;
        Ok(Bandwidth { read, write })
    }
}

fn verify(
    subject: &Subject,
    buffer: &Buffer,
    length: usize,
    expected: impl Fn(usize) -> u32,
    complaint: &str,
) -> Result<()> {
    for window in 0..WINDOWS {
        let start = (length - WORDS_PER_WINDOW) * window / (WINDOWS - 1);
        let found = subject.session.read(buffer, start * WORD, WORDS_PER_WINDOW * WORD)?;
        let right = (start..start + WORDS_PER_WINDOW).flat_map(|at| expected(at).to_ne_bytes());
        if !right.eq(found) {
            return Err(Error::new(complaint));
        }
    }
    Ok(())
}
