//! Puts the pieces of one stream together, so that no other stream's text comes inside a line.

use std::collections::BTreeMap;

use crate::host::lines::LONGEST_LINE;

/// srun sends a longer line in pieces of this length, each of which it labels and ends like a line.
const SRUN_PIECE: usize = 1024;

/// Holds back the unfinished lines of one stream.
pub struct LineBuffer {
    /// What has come since the last line's end.
    open: Vec<u8>,
    /// For a labelled stream, the start of each rank's long line.
    by_rank: Option<BTreeMap<u32, Vec<u8>>>,
}

impl LineBuffer {
    /// A stream that `is_labelled` comes from `srun --label`, and loses its labels here.
    pub fn new(is_labelled: bool) -> Self {
        Self { open: Vec::new(), by_rank: is_labelled.then(BTreeMap::new) }
    }

    /// Returns the lines that `piece` completes. A carriage return ends a line too, for progress bars.
    pub fn push(&mut self, piece: &[u8]) -> Vec<u8> {
        let last = match self.by_rank {
            Some(_) => memchr::memrchr(b'\n', piece),
            None => memchr::memrchr2(b'\n', b'\r', piece),
        };
        let is_endless = self.open.len() + piece.len() > LONGEST_LINE;
        let Some(end) = last.map(|last| last + 1).or(is_endless.then_some(piece.len())) else {
            self.open.extend_from_slice(piece);
            return Vec::new();
        };
        let mut whole = std::mem::replace(&mut self.open, piece[end..].to_vec());
        whole.extend_from_slice(&piece[..end]);
        match &mut self.by_rank {
            Some(by_rank) => without_labels(&whole, by_rank),
            None => whole,
        }
    }

    /// Takes all the text that is still held back.
    pub fn rest(&mut self) -> Vec<u8> {
        let by_rank = self.by_rank.as_mut().map(std::mem::take).unwrap_or_default();
        let mut rest: Vec<Vec<u8>> = by_rank.into_values().collect();
        rest.push(std::mem::take(&mut self.open));
        rest.join(&b'\n')
    }
}

fn without_labels(labelled: &[u8], by_rank: &mut BTreeMap<u32, Vec<u8>>) -> Vec<u8> {
    let mut plain = Vec::with_capacity(labelled.len());
    for line in labelled.split_inclusive(|byte| *byte == b'\n') {
        let Some((rank, text)) = split_label(line) else {
            plain.extend_from_slice(line);
            continue;
        };
        let mut start = by_rank.remove(&rank).unwrap_or_default();
        if text.len() == SRUN_PIECE + 1 && start.len() < LONGEST_LINE {
            start.extend_from_slice(&text[..SRUN_PIECE]);
            by_rank.insert(rank, start);
        } else {
            plain.append(&mut start);
            plain.extend_from_slice(text);
        }
    }
    plain
}

/// The rank and the text of a line such as ` 7: text`. srun's own messages have no label.
fn split_label(line: &[u8]) -> Option<(u32, &[u8])> {
    let length = line.iter().take_while(|byte| byte.is_ascii_digit() || **byte == b' ').count();
    let rank = std::str::from_utf8(&line[..length]).ok()?.trim_start().parse().ok()?;
    Some((rank, line[length..].strip_prefix(b": ")?))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn in_pieces(text: &str, size: usize, is_labelled: bool) -> String {
        let mut lines = LineBuffer::new(is_labelled);
        let mut all = Vec::new();
        for piece in text.as_bytes().chunks(size) {
            all.extend(lines.push(piece));
            assert!(all.last().is_none_or(|last| b"\r\n".contains(last)));
        }
        all.extend(lines.rest());
        String::from_utf8(all).unwrap()
    }

    #[test]
    fn a_stream_keeps_its_bytes_however_it_is_cut() {
        let text = "1: one\r\n\n 10%\r 20%\rno end";
        (1..=text.len()).for_each(|size| assert_eq!(in_pieces(text, size, false), text));
    }

    #[test]
    fn the_long_lines_of_two_ranks_are_put_together() {
        let (a, b) = ("a".repeat(SRUN_PIECE), "b".repeat(SRUN_PIECE));
        let labelled = format!(" 0: {a}\n10: {b}\nsrun: hello\n 0: {a}\n10: \n 0: 3: end\n");
        for size in [1, 7, 1024, 9999] {
            assert_eq!(
                in_pieces(&labelled, size, true),
                format!("srun: hello\n{b}\n{a}{a}3: end\n")
            );
        }
    }
}
