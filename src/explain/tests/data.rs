//! The catalogue's data: each entry is whole, and is found by its samples and its examples.

use std::collections::BTreeSet;

use indexmap::IndexMap;

use super::super::catalogue::{CATALOGUE, FILES, KnownFailure, LineRole, text_of};
use super::super::parts::{COMPONENTS, ERRORS, PLACES, PROGRESS};
use super::super::search::{compile, required_words};
use super::super::{Confidence, Hit, scan, spread, wording};
use super::{assert_found, found};

fn tables(file: &str) -> IndexMap<String, toml::Table> {
    toml::from_str(text_of(file)).unwrap_or_else(|error| panic!("{file}: {error}"))
}

fn texts(table: &toml::Table, key: &str) -> Vec<String> {
    table.get(key).map(|list| list.clone().try_into().unwrap()).unwrap_or_default()
}

/// Each entry with its table in the file.
fn entries_in_full() -> Vec<(&'static KnownFailure, toml::Table)> {
    let known =
        [crate::host::keys_of::<KnownFailure>(), &["samples", "examples", "source"]].concat();
    let with_table = |(name, table): (String, toml::Table)| {
        assert!(table.keys().all(|key| known.contains(&key.as_str())), "{name} has an unknown key");
        let mut named = CATALOGUE.entries.iter().filter(|entry| entry.name == name);
        let (Some(entry), None) = (named.next(), named.next()) else {
            panic!("{name} is there twice")
        };
        assert!(entry.patterns.is_empty() || table.contains_key("source"), "{name} has no source");
        (entry, table)
    };
    FILES.into_iter().chain(["aftermath"]).flat_map(tables).map(with_table).collect()
}

/// Each entry that has patterns, with its samples.
fn entries() -> Vec<(&'static KnownFailure, Vec<String>)> {
    let all = entries_in_full().into_iter().filter(|(entry, _)| !entry.patterns.is_empty());
    all.map(|(entry, table)| (entry, texts(&table, "samples"))).collect()
}

#[track_caller]
fn assert_no_faults(faults: Vec<String>) {
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

#[test]
fn each_sample_gives_its_own_entry_and_each_pattern_has_a_sample() {
    let mut faults = Vec::new();
    for (entry, samples) in entries() {
        let is_sought = ![LineRole::Harmless, LineRole::Warning].contains(&entry.role);
        for pattern in &entry.patterns {
            let regex = compile(pattern);
            let joined = |sample: &String| sample.replace("\n  ", " ").replace('\n', " ");
            if !samples.iter().any(|sample| regex.is_match(joined(sample).as_bytes())) {
                faults.push(format!("{}: no sample for {pattern}", entry.name));
            }
            let is_group = |name: &str| regex.capture_names().flatten().find(|own| *own == name);
            for text in entry.symptom.iter().chain([&entry.cause]) {
                if wording::fill(text, |name| is_group(name).map(String::from)).is_none() {
                    faults.push(format!("{}: {pattern} lacks a group", entry.name));
                }
            }
        }
        for pattern in entry.patterns.iter().chain(&entry.undone_by) {
            let shortest = required_words(pattern).iter().map(Vec::len).min().unwrap_or(0);
            if shortest < if is_sought { 4 } else { 1 } {
                faults.push(format!("{}: {pattern} has no word to look for", entry.name));
            }
        }
        for sample in &samples {
            let hits = scan::scan(sample.as_bytes(), 1).unwrap().hits;
            let is_rival = |hit: &&Hit| match entry.role {
                LineRole::Clue => hit.entry.name == entry.name,
                LineRole::Warning => hit.role < LineRole::Doubt,
                _ if sample.contains('\n') && entry.role < LineRole::Consequence => {
                    hit.entry.role < LineRole::Consequence
                }
                _ => hit.role != LineRole::Clue,
            };
            let names =
                BTreeSet::from_iter(hits.iter().filter(is_rival).map(|hit| &*hit.entry.name));
            if hits.iter().any(|hit| hit.entry.name == entry.name && hit.role != entry.role) {
                faults
                    .push(format!("{}: without `despite_warning`, a doubt: {sample}", entry.name));
            }
            // A kind of error has no more to say than the form of one.
            let is_as_good = entry.role == LineRole::Suspect
                && matches!(&hits[..], [hit] if hit.role == LineRole::Suspect);
            if !is_as_good && names != BTreeSet::from_iter(is_sought.then_some(&*entry.name)) {
                faults.push(format!("{}: {names:?} for {sample}", entry.name));
            }
        }
    }
    assert_no_faults(faults);
}

#[test]
fn each_part_has_a_sample_and_a_word_to_look_for() {
    let mut faults = Vec::new();
    for file in [ERRORS, PLACES, COMPONENTS, PROGRESS, spread::LABELS] {
        for (name, table) in tables(file) {
            for pattern in texts(&table, "patterns") {
                let regex = compile(&pattern);
                if !texts(&table, "samples").iter().any(|it| regex.is_match(it.as_bytes())) {
                    faults.push(format!("{file}, {name}: no sample for {pattern}"));
                }
                let shortest = required_words(&pattern).iter().map(Vec::len).min().unwrap_or(0);
                if shortest < if file == ERRORS { 4 } else { 1 } {
                    faults.push(format!("{file}, {name}: {pattern} has no word to look for"));
                }
            }
        }
    }
    assert_no_faults(faults);
}

#[test]
fn each_entry_is_whole_and_names_only_what_exists() {
    let names = |kind: &str, file| {
        Vec::from_iter(tables(file).into_keys().map(|it| format!("{kind}:{it}")))
    };
    let mut facts = BTreeSet::from_iter(
        [
            ("error", ERRORS),
            ("place", PLACES),
            ("code", PLACES),
            ("component", COMPONENTS),
            ("from", COMPONENTS),
        ]
        .into_iter()
        .flat_map(|(kind, file)| names(kind, file)),
    );
    facts.extend(crate::check::Rule::WORDS.iter().map(|rule| format!("rule:{rule}")));
    let of_job = "error:any ranks:few ranks:many ranks:not-first nodes:one-of-many job:one-node job:several-nodes \
                  job:gpus job:no-gpus job:more-ranks-than-gpus job:memory-full job:memory-ample job:idle";
    facts.extend(of_job.split(' ').map(String::from));
    for (entry, _) in entries() {
        facts.extend(["line", "seen"].map(|kind| format!("{kind}:{}", entry.name)));
    }
    let all = entries_in_full();
    let mut faults = Vec::new();
    for (entry, _) in &all {
        let mut demand = |holds: bool, fault: &str| {
            faults.extend((!holds).then(|| format!("{}: {fault}", entry.name)));
        };
        let terms = entry.when.iter().chain(&entry.unless).flat_map(|it| &it.terms);
        let rule = entry.rule.as_ref().map(|rule| format!("rule:{rule}"));
        for fact in terms.flat_map(|term| &term.facts).chain(&rule) {
            demand(facts.contains(fact), &format!("there is no {fact}"));
        }
        for other in &entry.others {
            let has_cause = CATALOGUE.entry(other).is_some_and(|it| !it.cause.is_empty());
            demand(has_cause, &format!("{other} is no entry with a cause"));
        }
        let is_listed = all.iter().any(|(other, _)| other.others.contains(&entry.name));
        let is_borrowed = is_listed || !entry.when.is_empty();
        let is_plain = |text: &str| wording::fill(text, |_| None).is_some();
        demand(is_borrowed || !entry.patterns.is_empty(), "nothing leads to it");
        demand(!is_borrowed || is_plain(&entry.cause), "as a candidate, its cause has no groups");
        demand(is_plain(&entry.fix), "a fix has no groups");
        demand(
            entry.when.iter().all(|it| it.needs("line:") || it.needs("error:")),
            "a `when` needs line: or error:",
        );
        demand(entry.cause.is_empty() == entry.fix.is_empty(), "a cause and a fix go together");
        demand(
            entry.role > LineRole::Ending
                || (entry.role == LineRole::Harmless) == entry.cause.is_empty(),
            "its role and its cause disagree",
        );
        demand(entry.symptom.is_some() == entry.test.is_some(), "a symptom and a test go together");
        demand(entry.symptom.is_none() || !entry.others.is_empty(), "a symptom needs `others`");
        demand(
            entry.symptom.is_none() || entry.confidence != Confidence::Certain,
            "a symptom is not certain",
        );
    }
    assert_no_faults(faults);
}

#[test]
fn each_example_has_its_entry_as_the_first_cause() {
    let mut faults = Vec::new();
    for (entry, table) in entries_in_full() {
        for example in texts(&table, "examples") {
            let causes = found(&example);
            if causes.first().is_none_or(|(_, name)| *name != entry.name) {
                faults.push(format!("{}: {causes:?} for {example}", entry.name));
            }
        }
    }
    assert_no_faults(faults);
}

#[test]
fn each_failure_is_found_among_noise_behind_a_rank_label_and_with_crlf() {
    let all = entries();
    let lines = |name: &str| all.iter().find(|(entry, _)| entry.name == name).unwrap().1.join("\n");
    let (before, after) = (lines("configure-probe"), lines("mpi-abort"));
    let harmless = all.iter().filter(|(entry, _)| entry.role == LineRole::Harmless);
    assert_found(
        &Vec::from_iter(harmless.flat_map(|(_, samples)| samples.clone())).join("\n"),
        &[],
    );
    let mut faults = Vec::new();
    let is_named = |entry: &KnownFailure| {
        (LineRole::Cause..=LineRole::Symptom).contains(&entry.role) && !entry.cause.is_empty()
    };
    for (entry, samples) in all.iter().filter(|(entry, _)| is_named(entry)) {
        let label = if samples[0].contains('\n') { "" } else { " 0: " };
        let log = format!("{before}\n{label}{}\n\n{after}\n", samples[0]).replace('\n', "\r\n");
        let own = before.lines().count() + 1..=before.lines().count() + samples[0].lines().count();
        let found = found(&log);
        if found.is_empty() || !found.iter().all(|(line, _)| own.contains(line)) {
            faults.push(format!("{}: {found:?}", entry.name));
        }
    }
    assert_no_faults(faults);
}
