//! The lists of names and of patterns in the files under `data/`.

use std::collections::HashSet;
use std::sync::OnceLock;

use regex::{Captures, Regex};
use serde::Deserialize;

/// A list of names, written as the words of one string.
#[derive(Default, Deserialize)]
#[serde(transparent)]
pub struct Names {
    written: String,
    #[serde(skip)]
    set: OnceLock<HashSet<String>>,
}

impl Names {
    pub fn iter(&self) -> impl Iterator<Item = &str> {
        self.written.split_ascii_whitespace()
    }

    pub fn has(&self, name: &str) -> bool {
        let all = self.set.get_or_init(|| self.iter().map(str::to_owned).collect());
        all.contains(name)
    }

    /// Whether one of the names occurs in `text`, in any letter case.
    pub fn occur_in(&self, text: &str) -> bool {
        let text = text.to_lowercase();
        self.iter().any(|known| text.contains(known))
    }
}

/// Regular expressions, which are compiled when they are first used.
#[derive(Deserialize)]
#[serde(transparent)]
pub struct Patterns {
    written: Vec<String>,
    #[serde(skip)]
    compiled: OnceLock<Vec<Regex>>,
}

impl Patterns {
    /// The groups of the first pattern that matches `text`.
    pub fn captures<'t>(&self, text: &'t str) -> Option<Captures<'t>> {
        let compile = |it: &String| Regex::new(it).expect("the tests read this file");
        let patterns = self.compiled.get_or_init(|| self.written.iter().map(compile).collect());
        patterns.iter().find_map(|pattern| pattern.captures(text))
    }

    pub fn is_match(&self, text: &str) -> bool {
        self.captures(text).is_some()
    }
}
