//! The bandwidth between pinned host memory and the device.

use super::timing::{OpenDevice, Rate};
use crate::diagnostic::{Error, Result};

/// The length is a prime, so that a page copied to the wrong place is noticed.
const PATTERN_LENGTH: usize = 65_521;

/// Returns the rates to the device, from it, and of both directions at once.
pub fn measure(device: &OpenDevice) -> Result<[Rate; 3]> {
    let session = &device.session;
    // On a CPU device this is a plain copy, which only bypasses the cache above some 200 MB.
    let size = device.info.buffer_size(if device.quick { 4 << 20 } else { 256 << 20 });
    let (mut source, mut target) = (session.pinned(size)?, session.pinned(size)?);
    let (source, target) = (source.bytes(), target.bytes());
    let (mut first, mut second) = (session.buffer(size)?, session.buffer(size)?);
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

    let send =
        device.time(size, |times| session.exchange(times, Some((source, &mut first)), None))?;
    let receive =
        device.time(size, |times| session.exchange(times, None, Some((&first, target))))?;
    verify_and_clear(target)?;
    let both = device.time(2 * size, |times| {
        session.exchange(times, Some((source, &mut second)), Some((&first, target)))
    })?;
    verify_and_clear(target)?;
    session.exchange(1, None, Some((&second, target)))?;
    verify_and_clear(target)?;
    Ok([send, receive, both])
}
