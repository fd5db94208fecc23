//! The bandwidth between pinned host memory and the device.

use super::timing::{Figure, Subject};
use crate::diagnostic::{Error, Result};

/// A prime, so that a page in the wrong place shows.
const PATTERN_LENGTH: usize = 65_521;

/// To the device, from it, and the sum of both at once.
pub fn measure(subject: &Subject) -> Result<[Figure; 3]> {
    let session = &subject.session;
    // On a CPU device this is a plain copy, which only bypasses the cache above some 200 MB.
    let size = subject.facts.buffer_size(if subject.quick { 4 << 20 } else { 256 << 20 });
    let (mut source, mut target) = (session.pinned(size)?, session.pinned(size)?);
    let (source, target) = (source.bytes(), target.bytes());
    let (first, second) = (session.buffer(size)?, session.buffer(size)?);
    let pattern: Vec<u8> = (0..PATTERN_LENGTH).map(|at| (at + at / 256) as u8).collect();
    for part in source.chunks_mut(PATTERN_LENGTH) {
        part.copy_from_slice(&pattern[..part.len()]);
    }
    let source = &*source;
    let verify_and_clear = |target: &mut [u8]| {
        let is_right = target == source;
        target.fill(0);
        if is_right { Ok(()) } else { Err(Error::new("the data changed on the way")) }
    };

    let send = subject.time(size, |times| session.exchange(times, Some((source, &first)), None))?;
    let receive =
        subject.time(size, |times| session.exchange(times, None, Some((&first, target))))?;
    verify_and_clear(target)?;
    let both = subject.time(2 * size, |times| {
        session.exchange(times, Some((source, &second)), Some((&first, target)))
    })?;
    verify_and_clear(target)?;
    session.exchange(1, None, Some((&second, target)))?;
    verify_and_clear(target)?;
    Ok([send, receive, both])
}
