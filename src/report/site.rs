//! The output of `sortie site show`.

use indexmap::IndexMap;
use serde::Serialize;

use super::{Table, joined, or_dash, or_unknown};
use crate::diagnostic::text::count;
use crate::site::{NodeType, Partition, Sharing, Site, SiteProfile, Toolchain, Validation};

/// All that is shown of a site, as text or as JSON.
#[derive(Serialize)]
pub struct SiteReport<'a> {
    name: &'a str,
    files: &'a [String],
    here: bool,
    validated: Option<&'a Validation>,
    #[serde(flatten)]
    profile: &'a SiteProfile,
    partitions: &'a [Partition],
    node_types: Vec<&'a NodeType>,
    toolchains: &'a [Toolchain],
}

impl<'a> SiteReport<'a> {
    pub fn of(
        site: &'a Site,
        toolchains: &'a [Toolchain],
        validated: Option<&'a Validation>,
    ) -> Self {
        let partitions = site.partitions();
        let all = partitions.iter().flat_map(|partition| &partition.node_types);
        let described = all.filter(|node| node.is_described());
        let distinct: IndexMap<_, _> =
            described.map(|node| ((&node.name, &node.gres), node)).collect();
        Self {
            name: &site.name,
            files: &site.files,
            here: site.is_here(),
            validated,
            profile: site,
            partitions,
            node_types: distinct.into_values().collect(),
            toolchains,
        }
    }

    pub fn text(&self) -> String {
        let sections = [
            Some(self.summary()),
            table(
                ["PARTITION", "NODE TYPES", "SHARING", "NODES", "TIME", "PRICE AN HOUR", "NOTES"],
                self.partitions.iter().map(partition_row),
            ),
            table(
                ["NODE TYPE", "CORES", "THREADS", "NUMA", "MEMORY", "CPU", "GPUS"],
                self.node_types.iter().map(|node| node_row(node)),
            ),
            table(
                ["TOOLCHAIN", "BACKEND", "MPI", "MODULES"],
                self.toolchains.iter().map(|toolchain| self.toolchain_row(toolchain)),
            ),
            table(["FILE SYSTEM", "PATH", "QUOTA", "NOTES"], self.file_system_rows()),
            table(["RULES AND NOTES"], self.rules().into_iter().map(|rule| [rule])),
        ];
        joined(sections.iter().flatten(), "\n")
    }

    fn summary(&self) -> Table {
        let SiteProfile { description, source, date, account, .. } = self.profile;
        let mut table = Table::new([self.name, description]);
        let account = [
            Some(if account.required { "required" } else { "optional" }.to_owned()),
            account.example.as_ref().map(|example| format!("such as {example}")),
            account.command.as_ref().map(|command| format!("see `{command}`")),
        ];
        let facts = [
            ("status", Some(status(self.profile, self.validated))),
            ("source", source.clone()),
            ("dated", date.clone()),
            ("files", Some(self.files.join(", "))),
            ("Slurm", self.profile.slurm_version.map(|version| version.to_string())),
            ("account", Some(listed(account))),
            ("container", self.profile.container.as_ref().and_then(|own| own.runtime.clone())),
        ];
        for (name, value) in facts.into_iter().filter_map(|(name, value)| Some((name, value?))) {
            table.row([name, &value]);
        }
        table
    }

    fn toolchain_row(&self, toolchain: &Toolchain) -> [String; 4] {
        let is_default =
            self.profile.default_toolchain.values().any(|name| *name == toolchain.name);
        [
            format!("{}{}", toolchain.name, if is_default { " (default)" } else { "" }),
            toolchain.backend.to_string(),
            or_unknown(toolchain.mpi.as_ref().map(|mpi| mpi.kind)),
            toolchain.modules.join(" "),
        ]
    }

    fn file_system_rows(&self) -> impl Iterator<Item = [String; 4]> {
        self.profile.file_system.iter().map(|(name, system)| {
            let notes = [
                system.purge_days.map(|days| format!("purged after {}", count(days, "day"))),
                system.node_local.then(|| "each node has its own".into()),
                system.login_only.then(|| "absent on compute nodes".into()),
            ];
            let quota = system.quota.clone().unwrap_or_default();
            [name.clone(), system.path.clone(), quota, listed(notes)]
        })
    }

    fn rules(&self) -> Vec<String> {
        let SiteProfile { rules, build, notes, .. } = self.profile;
        let refused =
            rules.refused_options.iter().map(|(name, why)| format!("No --{name}: {why}."));
        let step_only = rules.step_only_options.iter();
        let step_only = step_only.map(|(name, why)| format!("--{name} goes on srun only: {why}."));
        let others = [
            (rules.job_name_characters.as_ref())
                .map(|others| format!("A job's name has only letters, digits and {others}")),
            rules.one_partition.then(|| "A job names one partition.".into()),
            (!rules.absent_launchers.is_empty())
                .then(|| format!("There is no {}.", rules.absent_launchers.join(" or "))),
            build.in_job.then(|| "Builds run as jobs.".into()),
            (build.compute_nodes_online == Some(false))
                .then(|| "Compute nodes cannot download.".into()),
        ];
        refused.chain(step_only).chain(others.into_iter().flatten()).chain(notes.clone()).collect()
    }
}

/// Returns a text such as "untested", or "tested on 2026-01-31 by run smoke-1 of heat".
pub fn status(profile: &SiteProfile, validation: Option<&Validation>) -> String {
    validation.map_or(profile.status.to_string(), |own| format!("{} {own}", profile.status))
}

fn partition_row(partition: &Partition) -> [String; 7] {
    let is_renamed = partition.partition.as_ref() != Some(&partition.name);
    let selectors = partition.selectors().map(|(option, value)| format!("--{option}={value}"));
    let steps = partition.max_time_by_nodes.iter();
    let steps = steps.map(|step| Some(format!("{} up to {} nodes", step.time, step.up_to_nodes)));
    let notes = [
        is_renamed.then(|| joined(selectors, " ")),
        partition.slurm_default.then(|| "Slurm's default".into()),
        partition.by_request.then(|| "only when named".into()),
        partition.preemptible.then(|| "preemptible".into()),
        partition.max_gpus.map(|gpus| format!("up to {}", count(gpus, "GPU"))),
        partition.max_cores_per_gpu.map(|cores| format!("{cores} cores a GPU")),
        partition.note.clone(),
    ];
    let sharing = match partition.sharing {
        Sharing::Shared => "shared",
        Sharing::WholeNodes => "whole nodes",
        Sharing::SingleNode => "shared if 1 node",
    };
    let price = partition.billing.as_ref().map(|billing| {
        let share = match (billing.gpus, billing.cores) {
            _ if billing.rate == 0.0 => return "free".into(),
            _ if billing.shares_per_node == Some(1) => "node".into(),
            (Some(1), _) => "GPU".into(),
            (Some(gpus), _) => count(gpus, "GPU"),
            (None, Some(1)) => "core".into(),
            (None, Some(cores)) => count(cores, "core"),
            (None, None) => "share".into(),
        };
        format!("{} {} / {share}", billing.rate, billing.unit)
    });
    [
        partition.name.clone(),
        match &partition.nodes[..] {
            [] => "?".into(),
            [first, second, rest @ ..] if rest.len() > 1 => {
                format!("{first}, {second} and {} more", rest.len())
            }
            names => names.join(", "),
        },
        sharing.into(),
        or_dash(partition.max_nodes),
        or_dash(partition.max_time),
        or_unknown(price),
        listed(notes.into_iter().chain(steps)),
    ]
}

fn node_row(node: &NodeType) -> [String; 7] {
    let cores = match (node.usable_cores(), node.cores) {
        (Some(usable), Some(all)) if usable < all => format!("{usable} of {all}"),
        (usable, _) => or_unknown(usable),
    };
    let gpus = match (node.gpus, node.gpu_model()) {
        (0, _) => String::new(),
        (gpus, None) => format!("{gpus} x {}", or_unknown(node.gpu_name())),
        (gpus, Some(model)) => {
            let memory = node.gpu_memory.or(model.memory).map(|memory| memory.to_string());
            format!("{gpus} x {} ({})", model.name, listed([Some(model.arch.clone()), memory]))
        }
    };
    let (threads, domains) = (or_unknown(node.threads_per_core), or_unknown(node.numa_domains));
    let (memory, cpu) = (or_unknown(node.memory), or_unknown(node.cpu.as_ref()));
    [node.name.clone(), cores, threads, domains, memory, cpu, gpus]
}

/// Returns `None` when there are no rows.
fn table<const N: usize>(
    headings: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> Option<Table> {
    let mut rows = rows.peekable();
    rows.peek()?;
    let mut table = Table::new(headings);
    rows.for_each(|row| _ = table.row(row));
    Some(table)
}

fn listed(items: impl IntoIterator<Item = Option<String>>) -> String {
    joined(items.into_iter().flatten(), ", ")
}
