//! Finds where a cluster is no longer as its profile says.

use indexmap::IndexSet;
use serde::Serialize;

use super::LearntCluster;
use crate::diagnostic::OkOrLog;
use crate::diagnostic::text::count;
use crate::site::{NodeType, Partition, Site};
use crate::slurm::Version;

/// A key whose value in the profile is not what the cluster reports.
#[derive(Debug, Serialize)]
pub struct Difference {
    /// The key as the profile would write it, such as `partition.small.max_time`.
    pub key: String,
    pub profile: String,
    pub cluster: String,
    /// The parts of the key, and the value that a profile needs there, if one value mends it.
    #[serde(skip)]
    pub(super) correction: Option<(Vec<String>, toml::Value)>,
}

#[derive(Default)]
struct Differences(Vec<Difference>);

impl Differences {
    fn add(&mut self, key: String, profile: impl ToString, cluster: impl ToString) {
        let (profile, cluster) = (profile.to_string(), cluster.to_string());
        if profile != cluster && self.0.iter().all(|known| known.key != key) {
            self.0.push(Difference { key, profile, cluster, correction: None });
        }
    }

    /// A centre may enforce a limit where Slurm does not show it, so only what it shows counts.
    fn limit<T: ToString + Serialize>(
        &mut self,
        path: &[&str],
        profile: Option<T>,
        cluster: Option<T>,
    ) {
        let Some(cluster) = cluster else { return };
        let (known, value) = (self.0.len(), toml::Value::try_from(&cluster).ok_or_log());
        self.add(
            path.join("."),
            profile.map_or("not given".into(), |own| own.to_string()),
            cluster,
        );
        if let Some(new) = self.0.get_mut(known) {
            new.correction =
                value.map(|value| (path.iter().map(|it| it.to_string()).collect(), value));
        }
    }

    fn partition(&mut self, written: &Partition, live: &Partition) {
        let key = |name| ["partition", &written.name, name];
        self.limit(&key("max_time"), written.max_time, live.max_time);
        self.limit(&key("max_nodes"), written.max_nodes, written.max_nodes.and(live.max_nodes));
        self.limit(&key("min_nodes"), written.min_nodes, live.min_nodes);
        self.limit(&key("max_gpus"), written.max_gpus, live.max_gpus);
        self.limit(&key("max_jobs"), written.max_jobs, live.max_jobs);
        self.limit(&key("max_running_jobs"), written.max_running_jobs, live.max_running_jobs);
        self.limit(&key("preemptible"), Some(written.preemptible), Some(live.preemptible));
        let sharing = live.gives_whole_nodes(1).then_some(live.sharing);
        self.limit(&key("sharing"), Some(written.sharing), sharing);
    }

    fn nodes(&mut self, written: &Partition, live: &Partition) {
        let gpus = |partition: &Partition| {
            let names = partition.node_types.iter().filter(|node| node.gpus > 0);
            let mut names: IndexSet<_> =
                names.map(|node| node.gpu_name().unwrap_or("gpu")).collect();
            names.sort();
            if names.is_empty() { "none".into() } else { Vec::from_iter(names).join(", ") }
        };
        self.add(format!("partition.{} (GPUs)", written.name), gpus(written), gpus(live));
        for node in &written.node_types {
            let has_same_gpus = |other: &&NodeType| {
                (other.gpus > 0) == (node.gpus > 0) && other.gpu_name() == node.gpu_name()
            };
            let alike =
                live.node_types.iter().filter(|other| other.is_described()).filter(has_same_gpus);
            let distance = |other: &&NodeType| {
                (other.gpus != node.gpus, other.cores != node.cores, other.memory != node.memory)
            };
            let Some(real) = alike.min_by_key(distance) else { continue };
            let key = |name| ["node", &node.name, name];
            self.limit(&key("cores"), node.cores, real.cores);
            self.limit(&key("threads_per_core"), node.threads_per_core, real.threads_per_core);
            self.limit(&key("memory"), node.memory, real.memory);
            self.limit(&key("gpus"), Some(node.gpus), Some(real.gpus));
            let reserved = |node: &NodeType| count(node.reserved_cores.len(), "core");
            self.add(key("reserved_cores").join("."), reserved(node), reserved(real));
        }
    }
}

impl LearntCluster {
    pub fn differences(&self, site: &Site) -> Vec<Difference> {
        let mut found = Differences::default();
        let release = |version: Version| format!("{}.{:02}", version.year, version.month);
        let running = self.settings.version().filter(|_| site.slurm_version.is_some());
        found.limit(&["slurm_version"], site.slurm_version.map(release), running.map(release));
        let live = || self.partitions.iter().map(|learnt| &learnt.partition);
        let written = site.written_partitions();
        for own in written.iter().filter(|own| own.partition.is_some()) {
            let same = live().filter(|live| live.partition == own.partition);
            let Some(same) = same.min_by_key(|live| live.qos != own.qos) else {
                found.add(format!("partition.{}", own.name), "present", "absent or hidden");
                continue;
            };
            found.partition(own, same);
            // A constraint narrows the nodes in a way that only Slurm can tell.
            if own.constraint.is_none() && own.node_types[0].is_described() {
                found.nodes(own, same);
            }
        }
        // Where a constraint or a QOS selects the nodes, users name no partition, so a new one is not
        // reported.
        if !written.is_empty() && written.iter().all(|own| own.partition.is_some()) {
            let is_new =
                |live: &&Partition| written.iter().all(|own| own.partition != live.partition);
            for name in live().filter(is_new).filter_map(|live| live.partition.as_ref()) {
                found.add(format!("partition.{name}"), "absent", "present");
            }
        }
        found.0
    }
}
