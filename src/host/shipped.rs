//! The files of the folders under `data/`, which `build.rs` compiles in.

use super::Document;
use crate::diagnostic::Result;

static FILES: &[ShippedFile] = include!(concat!(env!("OUT_DIR"), "/shipped.rs"));

/// One file of `data/` that is compiled into the program.
#[derive(Debug)]
pub struct ShippedFile {
    /// The path in the repository: `data/FOLDER/NAME.EXTENSION`.
    pub path: &'static str,
    pub text: &'static str,
}

impl ShippedFile {
    /// The file's name without its extension.
    pub fn name(&self) -> &'static str {
        let name = self.path.rsplit('/').next().unwrap_or_default();
        name.rsplit_once('.').map_or(name, |(stem, _)| stem)
    }

    pub fn document(&self) -> Result<Document> {
        Document::parse(self.path, self.text)
    }
}

/// The files of `data/FOLDER`, in order of name.
pub fn files(folder: &str) -> impl Iterator<Item = &'static ShippedFile> {
    FILES.iter().filter(move |file| file.path.split('/').nth(1) == Some(folder))
}

pub fn file(folder: &str, name: &str) -> Option<&'static ShippedFile> {
    files(folder).find(|file| file.name() == name)
}
