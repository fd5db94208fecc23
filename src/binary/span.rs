//! A stretch of a file, read piecemeal so that a library of any size costs little memory.

use std::cell::RefCell;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::{fs::File, io, path::Path};

use crate::diagnostic::{Error, Result};

/// Headers and names lie close together, so small reads are served from a few blocks.
const BLOCK: u64 = 4096;
const BLOCKS: usize = 4;
/// A limit on a text's length. The longest real ones are search paths of a few hundred folders.
const LONGEST_TEXT: usize = 1 << 20;

/// An open file and the blocks of it that were used last, with their offsets.
pub struct FileReader {
    file: File,
    length: u64,
    /// The device and the inode, which are the same under all of the file's names.
    pub identity: (u64, u64),
    blocks: RefCell<[(u64, Vec<u8>); BLOCKS]>,
}

impl FileReader {
    /// Opens a regular file only: a pipe would wait for ever.
    pub fn open(path: &Path) -> Result<Self> {
        let metadata = std::fs::metadata(path)?;
        if !metadata.is_file() {
            let what = if metadata.is_dir() { "a folder" } else { "not a regular file" };
            return Err(error!("it is {what}"));
        }
        let (file, identity) = (File::open(path)?, (metadata.dev(), metadata.ino()));
        Ok(Self { length: file.metadata()?.len(), file, identity, blocks: RefCell::default() })
    }

    pub fn whole(&self) -> FileSpan<'_> {
        FileSpan { source: self, start: 0, length: self.length }
    }

    fn fill(&self, offset: u64, into: &mut [u8]) -> io::Result<()> {
        let wanted = into.len() as u64;
        if wanted > BLOCK {
            return self.file.read_exact_at(into, offset);
        }
        let mut blocks = self.blocks.borrow_mut();
        let holds = |(start, block): &(u64, Vec<u8>)| {
            offset >= *start && offset + wanted <= start + block.len() as u64
        };
        let held = blocks.iter().position(holds);
        blocks[..=held.unwrap_or(BLOCKS - 1)].rotate_right(1);
        let (start, block) = &mut blocks[0];
        if held.is_none() {
            block.resize(BLOCK.min(self.length - offset) as usize, 0);
            *start = offset;
            self.file.read_exact_at(block, offset).inspect_err(|_| block.clear())?;
        }
        into.copy_from_slice(&block[(offset - *start) as usize..][..into.len()]);
        Ok(())
    }
}

/// A span of bytes in a file. Every read is checked against its end, and numbers are little-endian.
#[derive(Clone, Copy)]
pub struct FileSpan<'a> {
    source: &'a FileReader,
    start: u64,
    pub length: u64,
}

impl<'a> FileSpan<'a> {
    pub fn part(self, offset: u64, length: u64) -> Result<Self> {
        match offset.checked_add(length) {
            Some(end) if end <= self.length => {
                Ok(Self { start: self.start + offset, length, ..self })
            }
            _ => Err(Error::new("a part of it lies beyond its end")),
        }
    }

    pub fn after(self, offset: u64) -> Result<Self> {
        self.part(offset, self.length.saturating_sub(offset))
    }

    /// The first `most` bytes, or all when there are fewer.
    pub fn head(self, most: u64) -> Result<Vec<u8>> {
        let mut bytes = vec![0; most.min(self.length) as usize];
        self.source.fill(self.start, &mut bytes)?;
        Ok(bytes)
    }

    pub fn bytes<const N: usize>(self, offset: u64) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        self.source.fill(self.part(offset, N as u64)?.start, &mut bytes)?;
        Ok(bytes)
    }

    pub fn u16(self, offset: u64) -> Result<u16> {
        self.bytes(offset).map(u16::from_le_bytes)
    }

    /// Returns a `u64`, since nearly all such numbers are sizes and offsets.
    pub fn u32(self, offset: u64) -> Result<u64> {
        self.bytes(offset).map(|bytes| u32::from_le_bytes(bytes).into())
    }

    pub fn u64(self, offset: u64) -> Result<u64> {
        self.bytes(offset).map(u64::from_le_bytes)
    }

    /// The text that starts at `offset` and ends with a zero byte.
    pub fn text(self, offset: u64) -> Result<String> {
        let rest = self.after(offset)?;
        let mut text = Vec::new();
        while (text.len() as u64) < rest.length && text.len() < LONGEST_TEXT {
            let piece = rest.after(text.len() as u64)?.head(128)?;
            let end = memchr::memchr(0, &piece);
            text.extend(&piece[..end.unwrap_or(piece.len())]);
            if end.is_some() {
                return Ok(String::from_utf8_lossy(&text).into_owned());
            }
        }
        Err(Error::new("a name in it has no end"))
    }

    /// Returns the rest of the span, starting at the first of `marks` that occurs in it.
    pub fn seek(mut self, marks: &[&[u8]]) -> Result<Option<Self>> {
        let longest = marks.iter().map(|mark| mark.len() as u64).max().unwrap_or(0);
        // The mark usually follows at once, or after some padding.
        let mut step = 2 * longest;
        loop {
            let piece = self.head(step + longest)?;
            let found = marks.iter().filter_map(|mark| memchr::memmem::find(&piece, mark)).min();
            match found {
                Some(offset) => return self.after(offset as u64).map(Some),
                None if self.length <= step => return Ok(None),
                None => self = self.after(step)?,
            }
            step = (step * 8).min(64 * BLOCK);
        }
    }
}

/// Reading consumes the span from its front.
impl io::Read for FileSpan<'_> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let length = self.length.min(into.len() as u64);
        self.source.fill(self.start, &mut into[..length as usize])?;
        self.start += length;
        self.length -= length;
        Ok(length as usize)
    }
}
