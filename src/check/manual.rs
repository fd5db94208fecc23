//! The manual page of the rules, from `data/rules.toml`.

use std::collections::HashMap;

use serde::Deserialize;

use super::Rule;
use crate::diagnostic::Severity;

/// One rule's entry in `data/rules.toml`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct RuleDescription {
    severity: Severity,
    when: String,
    why: String,
    /// The site that the examples are checked against.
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

/// Returns the page in Markdown.
pub fn manual() -> String {
    let entries: HashMap<Rule, RuleDescription> =
        toml::from_str(include_str!("../../data/rules.toml")).expect("the tests read this file");
    let (mut index, mut sections) = (String::new(), String::new());
    for rule in Rule::ALL {
        let entry = entries.get(rule).expect("each rule has an entry in data/rules.toml");
        index += &format!("| [`{rule}`](#{rule}) | {} | {} |\n", entry.severity, entry.when);
        sections += &format!("\n## {rule}\n\n{}\n", entry.why.trim());
        let wrong = entry.site.as_ref().map_or("Wrong".into(), |site| format!("Wrong on `{site}`"));
        let examples = [("Given", &entry.given), (&wrong, &entry.wrong), ("Right", &entry.right)];
        for (title, example) in examples {
            let Some(example) = example else { continue };
            let example = example.trim_end().replace('\r', "^M");
            sections += &format!("\n{title}:\n\n```bash\n{example}\n```\n");
        }
    }
    format!("{INTRODUCTION}{index}{sections}")
}

#[cfg(test)]
mod tests {
    #[test]
    fn each_rule_has_an_entry_in_rules_toml() {
        assert_eq!(super::manual().matches("\n## ").count(), super::Rule::ALL.len());
    }
}
