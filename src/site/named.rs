//! The partitions that a job names, by themselves or through a QOS.

use std::borrow::Cow;

use super::Partition;
use super::choose::PartitionSearch;
use crate::diagnostic::{Error, Result};

impl<'a> PartitionSearch<'a> {
    /// Returns the partitions that the shape's `partition` and `qos` select, or none if they select
    /// nothing.
    pub fn named_partitions(&self) -> Result<Vec<Cow<'a, Partition>>> {
        let all = self.site.partitions();
        let mut named = match &self.shape.partition {
            Some(list) if list.contains(',') => return Ok(vec![Cow::Owned(self.joined(list)?)]),
            Some(name) => self.by_name(name)?,
            None if all.is_empty() => vec![Cow::Owned(unknown_partition(None))],
            None => Vec::new(),
        };
        let Some(qos) = &self.shape.qos else { return Ok(named) };
        let is_within = |partition: &&Partition| {
            named.is_empty() || named.iter().any(|own| own.partition == partition.partition)
        };
        let has_qos = |partition: &&Partition| partition.qos.as_ref() == Some(qos);
        let has_another_qos = |p: &Partition| p.qos.as_ref().is_some_and(|own| own != qos);
        let with_qos: Vec<_> = all.iter().filter(is_within).filter(has_qos).collect();
        if !with_qos.is_empty() {
            named = with_qos.into_iter().map(Cow::Borrowed).collect();
        } else if !all.is_empty() && all.iter().all(has_another_qos) && !self.site.is_here() {
            return Err(Error::unknown("QOS", qos, all.iter().filter_map(|p| p.qos.as_ref()))
                .breaking("unknown-partition"));
        }
        Ok(named)
    }

    /// Finds partitions by the site's name, or else by Slurm's, which several may share.
    fn by_name(&self, name: &str) -> Result<Vec<Cow<'a, Partition>>> {
        let all = self.site.partitions();
        let exact = all.iter().find(|partition| partition.name == name);
        let is_alias = |partition: &&Partition| {
            partition.name.eq_ignore_ascii_case(name)
                || partition.partition.as_deref() == Some(name)
        };
        let mut found =
            exact.map_or_else(|| all.iter().filter(is_alias).collect(), |one| vec![one]);
        if found.iter().any(|partition| !partition.by_request) {
            found.retain(|partition| !partition.by_request);
        }
        if found.is_empty() {
            found.extend(self.site.partition(name));
        }
        match (found.is_empty(), all.is_empty()) {
            (false, _) => Ok(found.into_iter().map(Cow::Borrowed).collect()),
            (true, true) => Ok(vec![Cow::Owned(unknown_partition(Some(name)))]),
            (true, false) => Err(Error::unknown("partition", name, all.iter().map(|p| &p.name))
                .hint(format!("`sortie site show {}` describes them", self.site.name))
                .breaking("unknown-partition")),
        }
    }

    /// Makes one partition of a list. Slurm starts such a job in whichever of them has room first.
    fn joined(&self, list: &str) -> Result<Partition> {
        let mut parts = Vec::new();
        for name in list.split(',') {
            parts.push(self.by_name(name.trim())?.swap_remove(0).into_owned());
        }
        let selects_alike = |p: &Partition| p.partition.is_some() && p.qos == parts[0].qos;
        if self.site.rules.one_partition || !parts.iter().all(selects_alike) {
            return Err(error!("a job on {} names one partition", self.site.name)
                .hint(format!("choose one of `{list}`")));
        }
        let join = |name: fn(&Partition) -> &str| Vec::from_iter(parts.iter().map(name)).join(",");
        let rate =
            |p: &&Partition| p.billing.as_ref().map_or(f64::INFINITY, |billing| billing.rate);
        let dearest = parts.iter().max_by(|a, b| rate(a).total_cmp(&rate(b))).unwrap_or(&parts[0]);
        let joined = Partition {
            name: join(|p| &p.name),
            partition: Some(join(|p| p.partition.as_deref().unwrap_or_default())),
            slurm_default: false,
            sharing: parts.iter().map(|p| p.sharing).min().unwrap_or_default(),
            max_nodes: parts.iter().filter_map(|p| p.max_nodes).min(),
            max_time: parts.iter().filter_map(|p| p.max_time).min(),
            // The dearest partition's price is no upper bound if another one shares its nodes
            // differently.
            billing: dearest
                .billing
                .clone()
                .filter(|_| parts.iter().all(|p| p.sharing == dearest.sharing)),
            ..dearest.clone()
        };
        Ok(joined.with_node_types(parts.iter().flat_map(|p| p.node_types.clone()).collect()))
    }
}

/// Stands in for a partition of a cluster that could not be asked.
fn unknown_partition(name: Option<&str>) -> Partition {
    let partition = name.map(str::to_owned);
    Partition { name: name.unwrap_or_default().to_owned(), partition, ..Partition::default() }
        .with_node_types(Vec::new())
}
