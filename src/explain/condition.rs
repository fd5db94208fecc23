//! What the catalogue's `when` and `unless` ask of a failure, and the facts that answer them.

use std::collections::HashMap;

use serde::Deserialize;

/// What holds, by names such as `place:cache`. A fact has a clause for the reader, which may be empty.
#[derive(Debug, Clone, Default)]
pub struct Facts(HashMap<String, String>);

impl Facts {
    pub fn add(&mut self, kind: &str, name: &str, clause: impl Into<String>) {
        self.0.entry(format!("{kind}:{name}")).or_insert_with(|| clause.into());
    }

    pub fn clause(&self, fact: &str) -> Option<&str> {
        self.0.get(fact).map(String::as_str)
    }
}

/// Terms that must all hold, written as `error:lock|busy !place:tmp`.
#[derive(Debug, Deserialize)]
#[serde(from = "String")]
pub struct Condition {
    pub terms: Vec<Term>,
}

/// Facts of which one must hold or, if it is negated, none.
#[derive(Debug)]
pub struct Term {
    pub is_negated: bool,
    pub facts: Vec<String>,
}

impl From<String> for Condition {
    fn from(text: String) -> Self {
        let term = |word: &str| {
            let (kind, names) = word.trim_start_matches('!').split_once(':').unwrap_or_default();
            let facts = names.split('|').map(|name| format!("{kind}:{name}")).collect();
            Term { is_negated: word.starts_with('!'), facts }
        };
        Self { terms: text.split_whitespace().map(term).collect() }
    }
}

impl Condition {
    /// If the condition holds, returns the clauses of the facts that make it hold.
    pub fn evidence<'a>(&self, facts: &'a Facts) -> Option<Vec<&'a str>> {
        let mut clauses = Vec::new();
        for term in &self.terms {
            let found = term.facts.iter().find_map(|fact| facts.clause(fact));
            if found.is_some() == term.is_negated {
                return None;
            }
            clauses.extend(found.filter(|clause| !clause.is_empty()));
        }
        Some(clauses)
    }

    /// How many facts it needs. More of them make it more particular.
    pub fn weight(&self) -> usize {
        self.terms.iter().filter(|term| !term.is_negated).count()
    }

    /// Whether it needs a fact of this `kind`, such as `line:`.
    pub fn needs(&self, kind: &str) -> bool {
        self.terms.iter().any(|term| !term.is_negated && term.facts[0].starts_with(kind))
    }
}
