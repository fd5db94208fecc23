//! What a cluster says of itself: its settings, partitions and kinds of node.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use indexmap::IndexMap;

use super::{Client, Gres};
use crate::diagnostic::{Error, Result, serde_as_text};
use crate::host::{Environment, files};
use crate::node::{CpuId, CpuSet, GpuModel};
use crate::shape::{Memory, TimeLimit};

/// A release of Slurm.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version {
    pub year: u32,
    pub month: u32,
    pub patch: u32,
}

impl FromStr for Version {
    type Err = Error;

    /// Reads `24.05`, `24.05.8` and `24.05.8-2`.
    fn from_str(text: &str) -> Result<Self> {
        let mut numbers = text.trim().split(['.', '-']).map_while(|part| part.parse().ok());
        match (numbers.next(), numbers.next()) {
            (Some(year), Some(month)) => {
                Ok(Self { year, month, patch: numbers.next().unwrap_or(0) })
            }
            _ => Err(error!("`{text}` is not a version of Slurm")
                .hint("write it as `sinfo --version` does, such as `24.05.8`")),
        }
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{:02}.{}", self.year, self.month, self.patch)
    }
}

serde_as_text!(Version, { "type": "string", "examples": ["24.05.8"] });

/// Named values, as `scontrol show` prints them.
#[derive(Debug, Clone, Default)]
pub struct Fields(IndexMap<String, String>);

impl Fields {
    /// The `Key=Value` words of one line. A value ends at its first space.
    pub fn of_line(line: &str) -> Self {
        Self::from_pairs(line.split_whitespace())
    }

    pub(super) fn from_pairs<'a>(pairs: impl Iterator<Item = &'a str>) -> Self {
        let mut fields = IndexMap::new();
        for (key, value) in pairs.filter_map(|pair| pair.split_once('=')) {
            fields.entry(key.trim().to_owned()).or_insert_with(|| value.trim().to_owned());
        }
        Self(fields)
    }

    /// Returns `None` also for Slurm's words for "not set".
    pub fn get(&self, key: &str) -> Option<&str> {
        let value = self.0.get(key)?.as_str();
        (!["", "(null)", "N/A", "NONE", "UNLIMITED"].contains(&value)).then_some(value)
    }

    pub fn read<T: FromStr>(&self, key: &str) -> Option<T> {
        self.get(key)?.parse().ok()
    }

    /// The version, among the settings of a cluster.
    pub fn version(&self) -> Option<Version> {
        self.read("SLURM_VERSION")
    }

    pub fn time(&self, key: &str) -> Option<TimeLimit> {
        TimeLimit::from_slurm(self.get(key)?)
    }
}

/// Nodes of one partition that are alike.
#[derive(Debug, Clone, PartialEq)]
pub struct NodeGroup {
    pub partition: String,
    /// The name of one of them.
    pub sample: String,
    pub count: u32,
    pub sockets: u32,
    pub cores: u32,
    /// This is 1 where Slurm hands out whole cores as its CPUs.
    pub threads_per_core: u32,
    /// Cores that jobs cannot have, as Slurm numbers them.
    pub reserved_cores: CpuSet,
    /// What a job can have on each of them.
    pub memory: Memory,
    /// Each gres type, with its count.
    pub gpus: Vec<(Option<String>, u32)>,
    /// The features that they all have.
    pub features: Vec<String>,
}

const NODE_FORMAT: &str = "%N|%R|%X|%Y|%c|%m|%G|%f";

impl Client {
    /// The lines of `scontrol show config`.
    pub fn settings(&self) -> Result<Fields> {
        self.settings_within(self.timeout())
    }

    pub fn settings_within(&self, limit: Duration) -> Result<Fields> {
        let text = self.command("scontrol").args(["show", "config"]).read(limit)?;
        Ok(Fields::from_pairs(text.lines()))
    }

    /// The rows that `sacctmgr show` prints for `words`, with `|` between the columns.
    pub fn accounting_table(&self, words: &[&str]) -> Result<String> {
        self.ask(super::SACCTMGR, &[&["-n", "-P", "show"], words].concat())
    }

    /// The partitions that this user can see.
    pub fn partitions(&self) -> Result<Vec<Fields>> {
        self.show_partitions(&[])
    }

    /// As `partitions`, with those that are hidden or closed to this user's groups.
    pub fn all_partitions(&self) -> Result<Vec<Fields>> {
        self.show_partitions(&["--all"])
    }

    fn show_partitions(&self, options: &[&str]) -> Result<Vec<Fields>> {
        let text =
            self.ask("scontrol", &[options, &["--oneliner", "show", "partition"]].concat())?;
        Ok(text.lines().map(Fields::of_line).filter(|p| p.get("PartitionName").is_some()).collect())
    }

    pub fn node_groups(&self) -> Result<Vec<NodeGroup>> {
        let mut groups = group_nodes(&self.ask("sinfo", &["-h", "-N", "-o", NODE_FORMAT])?);
        let samples: indexmap::IndexSet<&str> = groups.iter().map(|g| g.sample.as_str()).collect();
        if !samples.is_empty() {
            // Only scontrol tells what is set aside for the system.
            let samples = Vec::from_iter(samples).join(",");
            for line in self.ask("scontrol", &["--oneliner", "show", "node", &samples])?.lines() {
                let node = Fields::of_line(line);
                let is_sample =
                    |g: &&mut NodeGroup| Some(g.sample.as_str()) == node.get("NodeName");
                groups.iter_mut().filter(is_sample).for_each(|group| group.set_aside(&node));
            }
        }
        Ok(groups)
    }

    /// The values that `srun --mpi` takes here.
    pub fn mpi_plugins(&self) -> Result<Vec<String>> {
        self.mpi_list().map(|listing| plugin_names(&listing))
    }

    /// The value that `srun --mpi` has unless it is given.
    pub fn default_mpi_plugin(&self) -> Result<String> {
        Ok(self.settings()?.get("MpiDefault").unwrap_or("none").to_owned())
    }

    /// What `srun --mpi=list` prints.
    pub fn mpi_list(&self) -> Result<String> {
        let output = self.command("srun").arg("--mpi=list").output(self.timeout())?;
        if !output.succeeded() {
            return Err(Error::new("`srun --mpi=list` failed").quoting(output.stderr));
        }
        Ok(output.stdout + &output.stderr)
    }
}

impl NodeGroup {
    pub(super) fn set_aside(&mut self, node: &Fields) {
        let core_of = |cpu: CpuId| CpuId(cpu.0 / self.threads_per_core);
        let from_the_top = (0..self.cores).rev().take(node.read("CoreSpecCount").unwrap_or(0));
        self.reserved_cores = match node.read::<CpuSet>("CPUSpecList") {
            Some(cpus) => cpus.iter().map(core_of).collect(),
            None => from_the_top.map(CpuId).collect(),
        };
        let memory = self.memory.mebibytes().saturating_sub(node.read("MemSpecLimit").unwrap_or(0));
        self.memory = Memory::from_mebibytes(memory);
    }

    fn of_row(row: &str) -> Option<Self> {
        let columns: Vec<&str> = row.trim().splitn(8, '|').collect();
        let &[node, partition, sockets, per_socket, cpus, memory, gres, features] = &columns[..]
        else {
            return None;
        };
        let number = |text: &str| text.trim_end_matches('+').parse::<u32>().ok();
        let (sockets, cpus) =
            (number(sockets)?, number(cpus).filter(|cpus| *cpus <= CpuSet::LIMIT)?);
        let cores = sockets.saturating_mul(number(per_socket)?).min(cpus).max(1);
        let gpu = |gres: Gres| (gres.kind.map(str::to_owned), gres.count.try_into().unwrap_or(0));
        Some(Self {
            partition: partition.to_owned(),
            sample: node.to_owned(),
            count: 1,
            sockets,
            cores,
            threads_per_core: (cpus / cores).max(1),
            reserved_cores: CpuSet::default(),
            memory: Memory::from_mebibytes(number(memory)?.into()),
            gpus: Gres::gpus(gres).map(gpu).filter(|(_, count)| *count > 0).collect(),
            features: features.split(',').filter(|f| *f != "(null)").map(str::to_owned).collect(),
        })
    }
}

/// Groups rows of `NODE_FORMAT`. Alike nodes differ a little in memory, and in features such as the rack.
pub(super) fn group_nodes(rows: &str) -> Vec<NodeGroup> {
    const MEMORY_STEP: u64 = 32 << 10;
    let mut groups = IndexMap::new();
    for node in rows.lines().filter_map(NodeGroup::of_row) {
        let size = (node.cores, node.threads_per_core, node.memory.mebibytes() / MEMORY_STEP);
        // Where the gres has no type, only a feature can tell two GPU models apart.
        let named_model = node.features.iter().find(|f| GpuModel::named(f).is_some());
        let key = (node.partition.clone(), size, node.gpus.clone(), named_model.cloned());
        let merge = |group: &mut NodeGroup| {
            group.count += 1;
            group.memory = group.memory.min(node.memory);
            group.features.retain(|feature| node.features.contains(feature));
        };
        groups.entry(key).and_modify(merge).or_insert(node);
    }
    groups.into_values().collect()
}

/// Older versions print `srun: NAME` lines; newer ones indent the names and add PMIx's versions.
pub(super) fn plugin_names(listing: &str) -> Vec<String> {
    let values = listing.lines().filter_map(|line| line.rsplit(':').next()).map(str::trim);
    let names = values.flat_map(|value| value.split(',')).map(str::trim);
    names.filter(|name| !name.is_empty() && !name.contains(' ')).map(str::to_owned).collect()
}

/// The `slurm.conf` that Slurm's commands would read, found without starting one.
pub fn configuration_file(environment: &Environment) -> Option<PathBuf> {
    if let Some(named) = environment.get("SLURM_CONF") {
        return Some(named.into());
    }
    let prefix = environment.which("sbatch").and_then(|path| path.canonicalize().ok());
    let prefix = prefix.as_deref().and_then(|program| program.ancestors().nth(2));
    let beside =
        prefix.into_iter().flat_map(|prefix| [prefix.join("etc"), prefix.join("etc/slurm")]);
    // The last is where a cluster without a shared file keeps the controller's copy.
    let usual = ["/etc/slurm", "/etc/slurm-llnl", "/run/slurm/conf"].map(PathBuf::from);
    beside.chain(usual).map(|folder| folder.join("slurm.conf")).find(|file| file.exists())
}

/// The cluster's name as far as it can be told without asking the controller.
pub fn name_on_record(environment: &Environment) -> Option<String> {
    if let Some(name) = environment.get("SLURM_CLUSTER_NAME") {
        return Some(name.to_owned());
    }
    let bytes = files::read_bytes(&configuration_file(environment)?, 64 << 20).ok()?;
    String::from_utf8_lossy(&bytes).lines().find_map(|line| {
        let (key, value) = line.split('#').next()?.split_once('=')?;
        let name = value.split_whitespace().next()?.trim_matches('"');
        key.trim().eq_ignore_ascii_case("ClusterName").then(|| name.to_owned())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn groups_nodes_that_differ_only_in_rack_and_a_little_memory() {
        let groups = group_nodes(
            "n1|gpu|8|8|128|491520|gpu:mi250:8(S:0)|EPYC,x1100\n\
             n2|gpu|8|8|128|491600|gpu:mi250:8|EPYC,x1101\n\
             CLUSTER: other\n\
             n3|gpu|2|16|32|191000|(null)|(null)\n",
        );
        let [gpu, cpu] = &groups[..] else { panic!("{groups:?}") };
        assert_eq!(group_nodes("n|p|1|4000000000|4000000000|1|(null)|(null)"), []);
        assert_eq!((gpu.count, gpu.cores, gpu.threads_per_core), (2, 64, 2));
        assert_eq!((gpu.memory.to_string(), &gpu.features), ("480G".into(), &vec!["EPYC".into()]));
        assert_eq!(gpu.gpus, [(Some("mi250".into()), 8)]);
        assert!(cpu.gpus.is_empty() && cpu.features.is_empty());
    }

    #[test]
    fn reads_both_listings_of_mpi_plugins() {
        let old = "srun: MPI types are...\nsrun: none\nsrun: pmi2\n";
        assert_eq!(plugin_names(old), ["none", "pmi2"]);
        let new = "MPI plugin types are...\n\tpmix\nspecific pmix plugin versions available: pmix_v4,pmix_v5\n";
        assert_eq!(plugin_names(new), ["pmix", "pmix_v4", "pmix_v5"]);
    }

    #[test]
    fn versions_are_ordered() {
        let version = |text: &str| text.parse::<Version>().unwrap();
        assert!(
            version("23.11") < version("23.11.4") && version("23.11.10") < version("24.05.0-2")
        );
        assert!("slurm".parse::<Version>().is_err());
    }
}
