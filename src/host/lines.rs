//! Reads text of any size in bounded memory.

use std::io::{self, Read};

/// A line with more bytes than this is handed out in pieces.
pub const LONGEST_LINE: usize = 1 << 20;

/// A reader that hands out its text in blocks of whole lines.
pub struct Blocks<R> {
    reader: R,
    buffer: Vec<u8>,
    handed_out: usize,
}

impl<R: Read> Blocks<R> {
    pub fn new(reader: R) -> Self {
        Self { reader, buffer: Vec::new(), handed_out: 0 }
    }

    /// The next block. It ends with a line break, except at the end of the text and inside a
    /// line above `LONGEST_LINE`, which is cut at white space where it has any.
    pub fn next_block(&mut self) -> io::Result<Option<&[u8]>> {
        self.buffer.drain(..self.handed_out);
        let room = LONGEST_LINE - self.buffer.len();
        let read = self.reader.by_ref().take(room as u64).read_to_end(&mut self.buffer)?;
        let cut = || {
            memchr::memrchr(b'\n', &self.buffer)
                .or_else(|| memchr::memrchr(b'\r', &self.buffer))
                .or_else(|| memchr::memrchr2(b' ', b'\t', &self.buffer))
        };
        let last = if read < room { None } else { cut() };
        self.handed_out = last.map_or(self.buffer.len(), |last| last + 1);
        Ok((self.handed_out > 0).then(|| &self.buffer[..self.handed_out]))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_are_whole_lines_and_lose_nothing() {
        let text = "a line of text\n".repeat(200_000) + &"x".repeat(3 * LONGEST_LINE) + "\nend";
        let mut blocks = Blocks::new(text.as_bytes());
        let mut joined = Vec::new();
        while let Some(block) = blocks.next_block().unwrap() {
            assert!(block.len() <= LONGEST_LINE);
            assert!(
                block.starts_with(b"x") || block.starts_with(b"\n") || block.ends_with(b"text\n")
            );
            joined.extend_from_slice(block);
        }
        assert_eq!(joined, text.as_bytes());
    }
}
