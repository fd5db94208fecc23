//! The README and `docs/`: their examples work, their links lead somewhere, and what is generated
//! is current. `docs/development.md` says how to mark an example.

mod current;
mod examples;
mod generated;
mod limits;
mod links;

use std::path::PathBuf;

use crate::support::repository;

struct Page {
    path: PathBuf,
    /// The lines outside its blocks.
    prose: String,
    blocks: Vec<Block>,
}

/// A fenced block.
struct Block {
    /// The page and the line.
    place: String,
    language: String,
    /// What follows the language on the opening line.
    mark: String,
    text: String,
}

fn pages() -> Vec<Page> {
    let docs = walkdir::WalkDir::new(repository().join("docs")).into_iter();
    let paths =
        docs.map(|entry| entry.unwrap().into_path()).chain([repository().join("README.md")]);
    paths.filter(|path| path.extension().is_some_and(|it| it == "md")).map(Page::read).collect()
}

impl Page {
    fn read(path: PathBuf) -> Self {
        let text = fs_err::read_to_string(&path).unwrap();
        let (mut prose, mut blocks) = (String::new(), Vec::new());
        let mut lines = text.split_inclusive('\n').zip(1..);
        while let Some((line, number)) = lines.next() {
            let Some(opening) = line.trim().strip_prefix("```") else {
                prose += line;
                continue;
            };
            let (language, mark) = opening.split_once(' ').unwrap_or((opening, ""));
            let inside = lines.by_ref().map(|(line, _)| line);
            blocks.push(Block {
                place: format!("{}:{number}", path.display()),
                language: language.into(),
                mark: mark.into(),
                text: inside.take_while(|line| line.trim() != "```").collect(),
            });
        }
        Self { path, prose, blocks }
    }
}

#[track_caller]
fn assert_none(faults: &[String]) {
    assert!(faults.is_empty(), "\n{}\n", faults.join("\n\n"));
}
