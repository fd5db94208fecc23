//! Partitions as the cluster itself reports them.

use std::sync::OnceLock;

use super::{NodeType, Partition, Sharing, Site, merge};
use crate::diagnostic::{OkOrLog, Result};
use crate::host::Sorting;
use crate::node::GpuModel;
use crate::shape::Memory;
use crate::slurm::{Accounting, Client, Fields, NodeGroup};

/// A default memory below this much for each core is too little for most programs.
const SCANT_MEBIBYTES_PER_CORE: u64 = 1000;

/// What Slurm says of the cluster that this machine is on.
#[derive(Debug, Clone)]
pub struct LiveCluster {
    pub settings: Fields,
    /// Each partition as `scontrol` shows it.
    pub fields: Vec<Fields>,
    /// The partitions as Slurm alone describes them.
    pub reported: Vec<Partition>,
    /// The profile's partitions as they are today, or `None` if the profile is another cluster's.
    pub merged: Option<Vec<Partition>>,
    /// The database is asked only when a job is held against the limits.
    accounting: OnceLock<Option<Accounting>>,
}

impl LiveCluster {
    pub fn ask(site: &Site) -> Result<Self> {
        let client = Client::new(&site.environment);
        let fields = client.partitions()?;
        let groups = client.node_groups()?;
        let settings = client.settings()?;
        let mut reported: Vec<Partition> =
            fields.iter().map(|fields| partition(fields, &groups, &settings)).collect();
        reported.order_by_key(|partition| !partition.slurm_default);
        let mut cluster =
            Self { settings, fields, reported, merged: None, accounting: OnceLock::new() };
        if merge::is_described_by(&cluster, site) {
            let mut written = site.partitions.iter().filter_map(|it| it.partition.as_deref());
            if written.any(|name| cluster.fields_of(name).is_none()) {
                cluster.fields = client.all_partitions()?;
            }
            cluster.merged = Some(merge::partitions(&cluster, site));
        }
        Ok(cluster)
    }

    pub fn fields_of(&self, partition: &str) -> Option<&Fields> {
        self.fields.iter().find(|fields| fields.get("PartitionName") == Some(partition))
    }

    /// Returns `None` if Slurm enforces limits that it does not tell.
    fn accounting(&self, site: &Site) -> Option<&Accounting> {
        let ask = || match self.settings.enforces_limits() {
            true => {
                let client = Client::new(&site.environment);
                Accounting::ask(&client, &self.settings, &site.environment).ok_or_log()
            }
            false => Some(Accounting::default()),
        };
        self.accounting.get_or_init(ask).as_ref()
    }
}

impl Site {
    /// Whether the limits that Slurm shows are sure to be a job's. A centre's plugin may give the job
    /// another QOS, so those limits can then only lift the profile's.
    pub fn shows_all_limits(&self) -> bool {
        self.own_cluster().is_some_and(|cluster| !cluster.settings.filters_submissions())
    }

    /// `partition` with only those limits that Slurm shows for a job with this `qos` and `account`. Any
    /// other limit of the profile is either out of date, or one that Slurm applies at submission.
    /// Returns `None` where Slurm cannot be asked.
    pub fn with_live_limits(
        &self,
        partition: &Partition,
        qos: Option<&str>,
        account: Option<&str>,
    ) -> Option<Partition> {
        let cluster = self.own_cluster()?;
        let (accounting, unnamed) = (cluster.accounting(self)?, Fields::default());
        let names = partition.partition.as_deref().unwrap_or_default().split(',');
        let each = Vec::from_iter(names.map(|name| cluster.fields_of(name).unwrap_or(&unnamed)));
        let limits = Vec::from_iter(each.iter().map(|fields| {
            let qos = qos.or(partition.qos.as_deref());
            accounting.limits(fields, qos.unwrap_or(accounting.qos_in(fields, account).0), account)
        }));
        Some(Partition {
            min_nodes: each.iter().filter_map(|fields| fields.read("MinNodes")).max(),
            max_nodes: limits.iter().filter_map(|it| it.nodes).min(),
            max_time: limits.iter().filter_map(|it| it.time).min(),
            max_time_by_nodes: Vec::new(),
            max_gpus: limits.iter().filter_map(|it| it.gpus).min(),
            max_cores_per_gpu: None,
            max_memory_per_gpu: None,
            ..partition.clone()
        })
    }
}

fn partition(fields: &Fields, groups: &[NodeGroup], settings: &Fields) -> Partition {
    let name = fields.get("PartitionName").unwrap_or_default();
    let mut own: Vec<&NodeGroup> = groups.iter().filter(|group| group.partition == name).collect();
    // Nodes without GPUs come first, so that a job which asks for no GPU gets none.
    own.order_by_key(|group| (!group.gpus.is_empty(), std::cmp::Reverse(group.count)));
    let is = |key, value| fields.get(key) == Some(value);
    let is_open = ["AllowGroups", "AllowAccounts"]
        .into_iter()
        .all(|key| fields.get(key).is_none_or(|who| who == "ALL"))
        && is("State", "UP")
        && !is("RootOnly", "YES")
        && !is("ReqResv", "YES")
        && !own.is_empty();
    let preemptible = fields.get("PreemptMode").is_some_and(|mode| mode != "OFF");
    let is_linear = settings.get("SelectType") == Some("select/linear");
    let is_whole = is("OverSubscribe", "EXCLUSIVE") || is("Exclusive", "NODE") || is_linear;
    let memory_per_core = fair_memory(fields, &own, settings);
    let threads = own.iter().map(|group| group.threads_per_core).max().unwrap_or(1);
    let nodes_in_all = fields.read::<u32>("TotalNodes");
    Partition {
        name: name.to_owned(),
        partition: Some(name.to_owned()),
        slurm_default: is("Default", "YES"),
        by_request: (!is_open || preemptible) && !is("Default", "YES"),
        sharing: if is_whole { Sharing::WholeNodes } else { Sharing::Shared },
        preemptible,
        min_nodes: fields.read("MinNodes").filter(|nodes| *nodes > 1),
        max_nodes: [fields.read("MaxNodes"), nodes_in_all].into_iter().flatten().min(),
        max_time: fields.time("MaxTime"),
        max_cores_per_node: fields.read::<u32>("MaxCPUsPerNode").map(|cpus| cpus / threads),
        max_memory_per_node: fields.read("MaxMemPerNode").or(settings.read("MaxMemPerNode")),
        memory_per_core,
        whole_node_memory: memory_per_core.map(|_| Memory::ALL),
        ..Partition::default()
    }
    .with_node_types(own.iter().flat_map(|group| node_types(group, &own)).collect())
}

/// Returns a core's share of its node's memory, if the cluster's own default is too small.
fn fair_memory(fields: &Fields, groups: &[&NodeGroup], settings: &Fields) -> Option<Memory> {
    let per_cpu = |key| fields.read::<u64>(key).or(settings.read(key));
    if fields.get("DefMemPerNode").is_some() {
        return None;
    }
    let threads = u64::from(groups.iter().map(|group| group.threads_per_core).min()?);
    let default = per_cpu("DefMemPerCPU")?.saturating_mul(threads);
    let shares = groups.iter().map(|group| group.memory.mebibytes() / u64::from(group.cores));
    let share = shares.chain(per_cpu("MaxMemPerCPU")).min()?;
    (default < SCANT_MEBIBYTES_PER_CORE && default < share).then(|| Memory::from_mebibytes(share))
}

/// Returns a node type for each kind of GPU in the nodes of `group`.
fn node_types(group: &NodeGroup, neighbours: &[&NodeGroup]) -> Vec<NodeType> {
    let plain = NodeType {
        name: group.sample.clone(),
        sockets: Some(group.sockets).filter(|sockets| group.cores.is_multiple_of(*sockets)),
        cores: Some(group.cores),
        threads_per_core: Some(group.threads_per_core),
        reserved_cores: group.reserved_cores.clone(),
        numbered_by_slurm: true,
        // Without `RealMemory` in its settings, Slurm reports 1 MB and does not count memory.
        memory: Some(group.memory).filter(|memory| memory.mebibytes() > 1),
        ..NodeType::default()
    };
    let with_gpus = |(kind, count): &(Option<String>, u32)| {
        let by_feature = || group.features.iter().find_map(|feature| GpuModel::named(feature));
        let model = kind.as_deref().and_then(GpuModel::find).or_else(by_feature);
        let names_model = |feature: &&String| {
            Some(*feature) == kind.as_ref() || (model.is_some() && GpuModel::find(feature) == model)
        };
        let on_all_alike = |feature: &&String| {
            let mut alike = neighbours.iter().filter(|other| other.gpus == group.gpus);
            kind.is_none() || alike.all(|other| other.features.contains(feature))
        };
        NodeType {
            gpu: model.map(|model| model.name.clone()),
            gpus: *count,
            gres: kind.clone(),
            feature: group.features.iter().filter(names_model).find(on_all_alike).cloned(),
            ..plain.clone()
        }
    };
    if group.gpus.is_empty() { vec![plain] } else { group.gpus.iter().map(with_gpus).collect() }
}
