//! Everything that a record says of how its run was made, as named lines that can be compared.

use indexmap::IndexMap;
use serde::Serialize;

use super::{Configuration, some_of};
use crate::host::{Sorting, shell};
use crate::node::ranges;
use crate::place::Survey;
use crate::record::{Record, WatchKind};

/// One fact that is not the same in all configurations.
#[derive(Serialize)]
pub struct Change {
    pub what: String,
    pub values: Vec<Variant>,
}

/// One value of a fact that changed, and the configurations that have it.
#[derive(Serialize)]
pub struct Variant {
    /// The value is `None` in configurations that lack the fact.
    pub value: Option<String>,
    pub configurations: Vec<String>,
}

impl Variant {
    /// Formats the value, and the configurations that have it.
    pub fn cells(&self) -> [String; 2] {
        let labels = some_of(&self.configurations);
        [self.value.clone().unwrap_or("(none)".into()), labels.unwrap_or_default()]
    }
}

/// Shape keys and variables go by their names in a recipe.
pub fn facts(record: &Record) -> IndexMap<String, String> {
    let Record { request, source, .. } = record;
    let uncommitted = source.diff_digest.as_ref().map(|digest| {
        let files = some_of(&source.changed).unwrap_or_default();
        format!("{files} (patch {})", digest.get(..8).unwrap_or(digest))
    });
    let number = |number: u32| (number > 0).then(|| number.to_string());
    let words = |words: &[String]| Some(shell::join(words.iter().map(|it| portable(it, record))));
    let plain = [
        ("site", Some(record.site.clone())),
        ("partition", request.partition.clone()),
        ("GPU model", (request.gpus_per_node > 0).then(|| request.gpu_models.join(" or "))),
        ("commit", source.commit.clone()),
        ("uncommitted changes", uncommitted),
        ("source", source.digest.clone()),
        ("recipe", record.recipe_digest.as_deref().map(short)),
        ("script", record.script.as_ref().map(|script| short(&script.digest))),
        ("command", words(&record.command)),
        ("launcher", words(&record.launcher)),
        ("profiler", record.profiler_name().map(str::to_owned)),
        ("toolchain", Some(record.toolchain.clone())),
        ("nodes", number(request.nodes)),
        ("ranks", number(request.ranks)),
        ("cores_per_rank", number(request.cores_per_rank)),
        ("threads_per_core", number(request.threads_per_core)),
        ("gpus_per_node", number(request.gpus_per_node)),
        ("memory", request.memory.map(|memory| memory.to_string())),
        ("exclusive", request.whole_nodes.then(|| "whole nodes".into())),
        ("placement", record.outcome.placement.as_ref().map(placement)),
        ("sortie", Some(record.sortie_version.clone())),
    ];
    let mut facts: IndexMap<String, String> = plain
        .into_iter()
        .filter_map(|(name, value)| Some((name.into(), value.filter(|value| !value.is_empty())?)))
        .collect();
    facts.extend(record.vars.iter().map(|(name, value)| (format!("vars.{name}"), value.brief())));
    for input in &record.inputs {
        let name = format!("input {}", input.name.display());
        facts.extend(input.digest.as_deref().map(|digest| (name, short(digest))));
    }
    for (name, digest) in &record.outcome.awaited_inputs {
        facts.insert(format!("input {name}"), short(digest));
    }
    for watched in &record.watched {
        let name = watched.path.file_name().unwrap_or_default().to_string_lossy();
        let is_shown = matches!(watched.kind, WatchKind::Data | WatchKind::Program);
        let state = watched.state.as_deref().filter(|_| is_shown);
        facts.extend(state.map(|state| (format!("{} {name}", watched.kind), short(state))));
    }
    let of_script = record
        .outcome
        .seen
        .iter()
        .flat_map(|it| [("program", &it.programs), ("input", &it.inputs)]);
    for (kind, files) in of_script {
        for file in files {
            let name = file.path.file_name().unwrap_or_default().to_string_lossy();
            facts.extend(file.digest.as_deref().map(|it| (format!("{kind} {name}"), short(it))));
        }
    }
    for package in &record.packages {
        let commit = package.source.as_ref().and_then(|source| source.commit.clone());
        facts.extend(commit.map(|commit| (format!("commit of {}", package.name), commit)));
        let build = package.prefix.file_name().unwrap_or_default().to_string_lossy();
        facts.insert(format!("package {}", package.name), build.into_owned());
        for (name, value) in &package.options {
            facts.insert(format!("option {name} of {}", package.name), value.to_string());
        }
    }
    if let Some(python) = &record.python {
        facts.extend(python.version.clone().map(|version| ("Python".into(), version)));
        let packages = python.inventory.packages.iter();
        facts.extend(packages.map(|(name, it)| (format!("Python package {name}"), it.clone())));
    }
    for module in record.modules.iter() {
        let name = module.rsplit_once('/').map_or(module.as_str(), |(name, _)| name);
        facts.insert(format!("module {name}"), module.clone());
    }
    for (name, value) in &record.variables {
        facts.insert(format!("env.{name}"), portable(value, record));
    }
    for (name, digest) in &record.shell_variables {
        facts.insert(format!("${name} of the shell, as a digest"), digest.clone());
    }
    for (name, path) in record.libraries.iter() {
        let path = path.as_ref().map(|path| portable(&path.to_string_lossy(), record));
        facts.insert(format!("library {name}"), path.unwrap_or("not found".into()));
    }
    facts
}

fn short(digest: &str) -> String {
    digest.chars().take(12).collect()
}

/// Replaces the run's folder and the prefixes in `text`, which would make any two runs differ.
fn portable(text: &str, record: &Record) -> String {
    let mut text = text.to_owned();
    if !text.contains('/') {
        return text;
    }
    for package in &record.packages {
        let prefix = package.prefix.to_string_lossy();
        if record.holds.contains(&package.prefix) && text.contains(&*prefix) {
            text = text.replace(&*prefix, &format!("{{package.{}}}", package.name));
        }
    }
    let frozen = record.watched.iter().filter(|it| it.kind == WatchKind::Frozen);
    text = frozen.fold(text, |text, it| text.replace(&*it.path.to_string_lossy(), "{source}"));
    // The folder may have been moved since, so only its own name is known.
    let name = format!("/{}", record.id);
    if let Some((before, after)) = text.split_once(&name)
        && !after.starts_with(|c: char| c.is_ascii_alphanumeric())
    {
        return format!("{}{{run}}{after}", before.split('/').next().unwrap_or_default());
    }
    text
}

/// The CPUs and GPUs of each rank of the first node.
fn placement(survey: &Survey) -> String {
    let ranks = survey.nodes.iter().take(1).flat_map(|node| &node.ranks).map(|row| {
        match ranges(row.has.gpus.iter().map(|gpu| gpu.index.0)) {
            gpus if gpus.is_empty() => row.has.cpus.to_string(),
            gpus => format!("{} (GPU {gpus})", row.has.cpus),
        }
    });
    format!("{}: CPUs {}", survey.verdict, Vec::from_iter(ranks).join(" | "))
}

pub(super) fn changes(configurations: &[Configuration]) -> Vec<Change> {
    let mut seen: IndexMap<String, IndexMap<String, Vec<u32>>> = IndexMap::new();
    for (configuration, at) in configurations.iter().zip(0..) {
        for (name, value) in facts(configuration.record()) {
            seen.entry(name).or_default().entry(value).or_default().push(at);
        }
    }
    // The labels already tell what was varied.
    seen.retain(|name, _| !configurations.iter().all(|own| own.record().point.contains_key(name)));
    let changed = seen.into_iter().filter_map(|(what, values)| {
        let mut lacks = vec![true; configurations.len()];
        values.values().flatten().for_each(|at| lacks[*at as usize] = false);
        let lacking: Vec<u32> = (0..).zip(lacks).filter(|own| own.1).map(|own| own.0).collect();
        let mut values: Vec<_> = values.into_iter().map(|(value, at)| (Some(value), at)).collect();
        // A run that never started has no placement, which is no change.
        values.extend((!lacking.is_empty() && what != "placement").then_some((None, lacking)));
        values.order_by_key(|(_, places)| places[0]);
        let label = |at: u32| configurations[at as usize].label.clone();
        let variant = |(value, places): (_, Vec<u32>)| Variant {
            value,
            configurations: places.into_iter().map(label).collect(),
        };
        (values.len() > 1)
            .then(|| Change { what, values: values.into_iter().map(variant).collect() })
    });
    changed.collect()
}
