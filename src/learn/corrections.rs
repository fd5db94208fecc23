//! Writes what differs from a profile as a few lines of TOML, which correct it when laid on top.

use indexmap::IndexMap;
use toml::Value;

use super::LearntCluster;
use crate::diagnostic::Result;
use crate::host::{Document, Environment};
use crate::site::{NodeType, Site, Toolchain};

/// The values to set, by their dotted keys, which can be added to a file that has others.
#[derive(Default, Clone, PartialEq)]
struct Corrections(IndexMap<String, Value>);

/// The lines that bring the profile of `site` up to date. In `toolchain`, modules were `replaced`.
pub fn corrections(
    site: &Site,
    toolchain: &Toolchain,
    replaced: &IndexMap<String, String>,
    environment: &Environment,
) -> Result<String> {
    let mut all = Corrections::default();
    all.modules(toolchain, replaced);
    if !site.is_live() || site.written_partitions().is_empty() {
        return Ok(all.text());
    }
    all.partitions_and_nodes(site);
    let cluster = LearntCluster::from_slurm(site, environment)?;
    // A corrected partition passes its keys on to those that extend it, which may then differ in turn.
    loop {
        let before = all.clone();
        let corrected = site.with_layer(&Document::parse("the corrections", &all.text())?)?;
        for (path, value) in
            cluster.differences(&corrected).into_iter().filter_map(|it| it.correction)
        {
            match &path[..] {
                [key] => all.set(&[], key, value),
                [kind, name, key] if kind == "partition" => all.set(&[kind, name], key, value),
                _ => {}
            }
        }
        if all == before {
            return Ok(all.text());
        }
    }
}

impl Corrections {
    /// The first value for a key stays.
    fn set(&mut self, table: &[&str], key: &str, value: impl Into<Value>) {
        let parts = table.iter().chain([&key]).map(|part| toml_edit::Key::new(*part).to_string());
        self.0.entry(Vec::from_iter(parts).join(".")).or_insert(value.into());
    }

    fn text(&self) -> String {
        self.0.iter().map(|(key, value)| format!("{key} = {value}\n")).collect()
    }

    fn modules(&mut self, toolchain: &Toolchain, replaced: &IndexMap<String, String>) {
        let updated = |entries: &[String]| {
            let names = || entries.iter().flat_map(|entry| entry.split_whitespace());
            let now = names().map(|name| replaced.get(name).map_or(name, String::as_str));
            names()
                .any(|name| replaced.contains_key(name))
                .then(|| Vec::from_iter(now.map(Value::from)))
        };
        let table = ["toolchain", &toolchain.name];
        if let Some(modules) = updated(&toolchain.modules) {
            self.set(&table, "modules", modules);
        }
        for (name, own) in &toolchain.provides {
            if let Some(modules) = updated(&own.modules) {
                self.set(&["toolchain", &toolchain.name, "provides", name], "modules", modules);
            }
        }
    }

    /// Covers the partitions that have gone or come, and those whose nodes have changed.
    fn partitions_and_nodes(&mut self, site: &Site) {
        let (written, today) = (site.written_partitions(), site.partitions());
        for gone in written.iter().filter(|own| today.iter().all(|it| it.name != own.name)) {
            self.set(&["partition", &gone.name], "absent", true);
        }
        let known = |node: &NodeType| {
            written.iter().flat_map(|own| &own.node_types).find(|own| own.name == node.name)
        };
        let mut changed = false;
        for partition in today {
            let table = ["partition", &partition.name];
            let Some(own) = written.iter().find(|own| own.name == partition.name) else {
                // Where a constraint selects the nodes, users name no partition.
                if written.iter().all(|own| own.partition.is_some()) {
                    self.set(&table, "by_request", partition.by_request);
                }
                continue;
            };
            // A profile that leaves its nodes to the cluster cannot be wrong about them.
            if site.ask_cluster || !own.node_types[0].is_described() {
                continue;
            }
            let names = partition.node_types.iter().map(|node| self.node(node, known(node)));
            let names = Vec::from_iter(names);
            changed |= names != own.nodes;
            // Once one list is replaced, a partition that extends it needs its own again.
            if changed {
                self.set(&table, "nodes", names);
            }
        }
    }

    /// Describes `node` as far as the profile's type of that name does not, and returns its name.
    fn node(&mut self, node: &NodeType, known: Option<&NodeType>) -> String {
        let name = match (known, node.gpu_name()) {
            (None, Some(gpu)) => format!("{}-{gpu}", node.name),
            _ => node.name.clone(),
        };
        let facts = |node: &NodeType| {
            [
                ("cores", node.cores.map(Value::from)),
                ("threads_per_core", node.threads_per_core.map(Value::from)),
                (
                    "reserved_cores",
                    (!node.reserved_cores.is_empty())
                        .then(|| node.reserved_cores.to_string().into()),
                ),
                ("numbered_by_slurm", known.is_none().then_some(node.numbered_by_slurm.into())),
                ("memory", node.memory.map(|memory| memory.to_string().into())),
                ("gpu", node.gpu.clone().map(Value::from)),
                ("gpus", (node.gpus > 0).then_some(node.gpus.into())),
                ("gres", node.gres.clone().map(Value::from)),
                ("toolchain", node.toolchain.clone().map(Value::from)),
            ]
        };
        let old = known.map(facts);
        for fact in facts(node) {
            let is_new = old.as_ref().is_none_or(|old| !old.contains(&fact));
            if let (key, Some(value), true) = (fact.0, fact.1, is_new) {
                self.set(&["node", &name], key, value);
            }
        }
        name
    }
}
