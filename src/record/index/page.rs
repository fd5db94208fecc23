//! One file of the index. Its first line has the format and a checksum of the rest. Each run then has two
//! lines: its name with its entry, and its record.

use std::collections::BTreeMap;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::Rest;
use crate::diagnostic::{OkOrLog, Result};
use crate::host::{Readers, files};

const LARGEST: u64 = 256 << 20;

/// What was found when a run was last looked at.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    /// Its mark just before that, and the inode of its folder.
    pub mark: String,
    /// The stamp that its record had.
    pub stamp: Option<String>,
    pub rest: Option<Rest>,
}

/// The entries and the records of some runs, by the names of their folders.
#[derive(Default)]
pub struct Page(pub BTreeMap<String, (Entry, Vec<u8>)>);

fn header(body: &[u8]) -> String {
    let mut checksum = flate2::Crc::new();
    checksum.update(body);
    format!("{{\"format\":{},\"crc32\":{}}}\n", files::FORMAT, checksum.sum())
}

impl Page {
    /// A page that is absent, damaged or of another format is empty.
    pub fn read(file: &Path) -> Self {
        files::read_bytes(file, LARGEST).ok_or_log().and_then(Self::parse).unwrap_or_default()
    }

    fn parse(bytes: Vec<u8>) -> Option<Self> {
        let (first, mut body) = bytes.split_at(memchr::memchr(b'\n', &bytes)? + 1);
        if first != header(body).as_bytes() {
            return None;
        }
        let mut next_line = || {
            let (line, rest) = body.split_at(memchr::memchr(b'\n', body)?);
            body = &rest[1..];
            Some(line)
        };
        let mut page = Self::default();
        while let Some(line) = next_line() {
            let (name, entry) = serde_json::from_slice(line).ok_or_log()?;
            page.0.insert(name, (entry, next_line()?.to_vec()));
        }
        Some(page)
    }

    pub fn write(&self, file: &Path) -> Result<()> {
        let mut body = Vec::new();
        for (name, (entry, record)) in &self.0 {
            serde_json::to_writer(&mut body, &(name, entry)).map_err(std::io::Error::other)?;
            body.push(b'\n');
            // No string of JSON holds a line break, so the lines of a record can be joined.
            let mut start = 0;
            for end in memchr::memchr_iter(b'\n', record).chain([record.len()]) {
                body.extend_from_slice(record[start..end].trim_ascii_start());
                start = end + 1;
            }
            body.push(b'\n');
        }
        files::write_for(Readers::Owner, file, &[header(&body).as_bytes(), &body].concat())
    }
}
