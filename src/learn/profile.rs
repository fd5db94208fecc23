//! Writes what was learnt as the text of a profile.

use indexmap::{IndexMap, IndexSet};
use serde::Serialize;
use toml::Value;

use super::{LearntCluster, LearntNode, LearntPartition};
use crate::diagnostic::OkOrLog;
use crate::host::Environment;
use crate::host::shell::comment;
use crate::job::MpiInUse;
use crate::modules::loaded_in;
use crate::node::Backend;
use crate::site::{NodeType, Partition, Toolchain};

/// TOML with comments, as it is being written.
#[derive(Default)]
struct ProfileText(String);

impl ProfileText {
    fn comment(&mut self, text: impl AsRef<str>) {
        self.0 += &(comment(text.as_ref()) + "\n");
    }

    fn heading(&mut self, path: &[&str]) {
        let keys: Vec<String> =
            path.iter().map(|key| toml_edit::Key::new(*key).to_string()).collect();
        self.0 += &format!("\n[{}]\n", keys.join("."));
    }

    fn key(&mut self, key: &str, value: impl Into<Value>, remark: &str) {
        let width =
            |items: &[Value]| items.iter().map(|it| it.to_string().len() + 2).sum::<usize>();
        let value = match value.into() {
            Value::Array(items) if width(&items) > 90 => {
                let lines: String = items.iter().map(|item| format!("    {item},\n")).collect();
                format!("[\n{lines}]")
            }
            value => value.to_string(),
        };
        let remark =
            if remark.is_empty() { String::new() } else { format!(" {}", comment(remark)) };
        self.0 += &format!("{key} = {value}{remark}\n");
    }

    /// Writes the keys of `value` that differ from the default's.
    fn keys<T: Serialize + Default>(&mut self, value: &T, remarks: &IndexMap<&str, String>) {
        let table = |value: &T| toml::Table::try_from(value).unwrap_or_default();
        let usual = table(&T::default());
        for (key, value) in table(value) {
            if usual.get(&key) != Some(&value) {
                self.key(&key, value, remarks.get(key.as_str()).map_or("", String::as_str));
            }
        }
    }
}

impl LearntCluster {
    /// Returns the text of the profile. `bare` is the toolchain of a job on a cluster with no profile.
    pub fn profile(&self, bare: &Toolchain, environment: &Environment) -> String {
        let mut text = ProfileText::default();
        let modules = loaded_in(environment);
        let backends: IndexSet<Backend> =
            self.nodes.values().filter_map(|node| node.described().0.backend()).collect();
        text.comment("Written by `sortie site learn`, which also shows later what has changed.");
        text.comment(
            "Check the lines marked \"guessed\". What is left out is unknown: prices, file",
        );
        text.comment("systems, and the rules that the centre applies when a job is submitted.");
        text.key("description", format!("The cluster {}, as learnt", self.cluster_name), "");
        text.key("source", "sortie site learn", "");
        text.key("date", jiff::Timestamp::now().strftime("%F").to_string(), "");
        if let Some(version) = self.settings.version() {
            text.key("slurm_version", version.to_string(), "");
        }
        if !modules.is_empty() {
            for backend in [Backend::Cpu].iter().chain(&backends) {
                text.key(&format!("default_toolchain.{backend}"), backend.as_str(), "");
            }
        }
        text.heading(&["detect"]);
        text.key("cluster_names", vec![self.cluster_name.as_str()], "");
        self.write_accounts(&mut text);
        self.nodes.iter().for_each(|(name, node)| node.write(name, &mut text));
        self.partitions.iter().for_each(|learnt| learnt.write(&mut text));
        match modules.is_empty() {
            true => {
                text.0.push('\n');
                text.comment(
                    "No module was loaded, so there is no toolchain: a job gets the modules of",
                );
                text.comment("the shell that submits it. To fix them, load them and learn again.");
            }
            false => write_toolchains(&mut text, modules, &backends, bare, environment),
        }
        text.0
    }

    fn write_accounts(&self, text: &mut ProfileText) {
        text.heading(&["account"]);
        let accounting = match &self.accounting {
            Ok(accounting) => accounting,
            Err(why) => return text.comment(format!("Accounts and QOS are unknown: {why}.")),
        };
        let accounts: IndexSet<&str> =
            accounting.associations.iter().map(|own| own.account.as_str()).collect();
        if !accounts.is_empty() {
            text.comment(format!(
                "Yours: {}.",
                Vec::from_iter(accounts.iter().copied()).join(", ")
            ));
        }
        let default = accounting.default_account.as_deref().filter(|own| accounts.contains(own));
        let is_required = default.is_none() && accounting.enforces("associations");
        let why = match default {
            Some(default) => format!("guessed: your default is {default}"),
            None => "guessed: you have no default".into(),
        };
        text.key("required", is_required, &why);
        if let Some(example) = default.or(accounts.first().copied()) {
            text.key("example", example, "");
        }
        text.key(
            "command",
            format!("{} show associations user=$USER format=account%30", crate::slurm::SACCTMGR),
            "",
        );
        for name in accounting.usable_qos() {
            if let Some(qos) = accounting.qos.get(name) {
                text.comment(format!("QOS {name}: {}.", qos.limits.in_words()));
            }
        }
        if !accounting.enforces("limits") {
            text.comment("Slurm does not enforce the limits of a QOS here.");
        }
    }
}

impl LearntNode {
    /// Returns the node type, and the comments that go above its keys.
    fn described(&self) -> (NodeType, Vec<String>) {
        match &self.seen {
            Ok(layout) => layout.added_to(&self.known),
            Err(why) => (self.known.clone(), vec![format!("Known from Slurm alone: {why}.")]),
        }
    }

    fn write(&self, name: &str, text: &mut ProfileText) {
        let (node, sentences) = self.described();
        text.heading(&["node", name]);
        text.comment(match &self.features[..] {
            [] => format!("Such as {}.", node.name),
            features => format!("Such as {}. Features: {}.", node.name, features.join(", ")),
        });
        sentences.iter().for_each(|sentence| text.comment(sentence));
        if node.gpus > 0 && node.gpu.is_none() {
            text.comment(
                "The GPU model is unknown. Builds need it: add a line such as gpu = \"a100\".",
            );
        }
        let source = if self.known.gpu.is_some() { "Slurm" } else { "the driver" };
        let mut remarks = IndexMap::from([
            ("gpu", format!("guessed from the name that {source} gives it")),
            ("cpu", "guessed by the node's GCC".into()),
        ]);
        if !node.numbered_by_slurm {
            remarks.insert("reserved_cores", "guessed: Slurm's numbers, as the kernel's".into());
        }
        text.keys(&NodeType { name: String::new(), ..node }, &remarks);
    }
}

impl LearntPartition {
    fn write(&self, text: &mut ProfileText) {
        let Partition { name, partition, qos, .. } = &self.partition;
        text.heading(&["partition", name]);
        if let Some(weights) = self.reported.get("TRESBillingWeights") {
            text.comment(format!("Slurm's billing weights, for a `billing` table: {weights}"));
        }
        let partition = partition.clone().filter(|_| qos.is_some());
        let keys = Partition { name: String::new(), partition, ..self.partition.clone() };
        text.keys(&keys, &self.remarks);
    }
}

fn write_toolchains(
    text: &mut ProfileText,
    modules: Vec<String>,
    backends: &IndexSet<Backend>,
    bare: &Toolchain,
    environment: &Environment,
) {
    text.heading(&["toolchain", Backend::Cpu.as_str()]);
    text.comment("`sortie doctor` tries a toolchain.");
    text.key("backend", Backend::Cpu.as_str(), "");
    text.key("modules", modules, "guessed: all that were loaded");
    if let Some(mpi) = MpiInUse::find(bare, None, environment).ok_or_log().flatten() {
        text.key("mpi", mpi.kind.as_str(), &format!("guessed from `{}`", mpi.wrappers[0]));
    }
    for backend in backends {
        text.heading(&["toolchain", backend.as_str()]);
        text.comment(
            "guessed: the same modules serve. Add the GPU toolkit's if it is not among them,",
        );
        text.comment(
            "as in modules = [\"...\", \"NAME\"], and what GPU-aware MPI needs under `mpi`.",
        );
        text.key("extends", Backend::Cpu.as_str(), "");
        text.key("backend", backend.as_str(), "");
    }
}
