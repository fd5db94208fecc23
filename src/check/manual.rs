//! The manual page of the rules, from `data/rules.toml`.

use std::collections::HashMap;
use std::fmt::Write;

use serde::Deserialize;

use super::Rule;
use crate::diagnostic::Severity;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Entry {
    severity: Severity,
    when: String,
    why: String,
    /// Where the examples are checked.
    site: Option<String>,
    /// Commands that make the files which the examples name.
    given: Option<String>,
    wrong: Option<String>,
    right: Option<String>,
}

const INTRODUCTION: &str = "\
# Rules

<!-- Made by `sortie check --rules` from data/rules.toml. -->

These are the rules of [`sortie check`](job-scripts.md). An **error** will fail or compute wrongly, a **warning** will waste the
machine, and a **note** is advice or something that could not be worked out. The table gives each rule's usual severity. It
is lower where the harm is not certain, and higher where Slurm would refuse the job.

Each example is a script without its first line, `#!/bin/bash`. The tests check them all.

| Rule | Severity | Fires when |
|---|---|---|
";

/// In Markdown.
pub fn manual() -> String {
    let entries: HashMap<Rule, Entry> =
        toml::from_str(include_str!("../../data/rules.toml")).expect("the tests read this file");
    let entries: Vec<(&str, &Entry)> = Rule::WORDS
        .iter()
        .map(|name| (*name, &entries[&name.parse().expect("it is one of its words")]))
        .collect();
    let mut page = INTRODUCTION.to_owned();
    for (name, entry) in &entries {
        let _ = writeln!(page, "| [`{name}`](#{name}) | {} | {} |", entry.severity, entry.when);
    }
    for (name, entry) in &entries {
        let _ = writeln!(page, "\n## {name}\n\n{}", entry.why.trim());
        let site = entry.site.as_ref().map(|site| format!(" on `{site}`")).unwrap_or_default();
        let wrong = format!("Wrong{site}");
        for (title, example) in
            [("Given", &entry.given), (&wrong, &entry.wrong), ("Right", &entry.right)]
        {
            if let Some(example) = example {
                let _ = writeln!(
                    page,
                    "\n{title}:\n\n```bash\n{}\n```",
                    example.trim_end().replace('\r', "^M")
                );
            }
        }
    }
    page
}
