//! Writes a request as options of `sbatch` and `srun`.

use indexmap::IndexSet;

use super::extras::{ExtraOptions, LongOption};
use super::profile::SubmissionRules;
use super::{NodeType, Partition, sizing};
use crate::diagnostic::Result;
use crate::diagnostic::text::one_line;
use crate::shape::{Request, Shape};
use crate::slurm::directives::MARKER;

/// How a job is kept off the other GPU models of its partition.
pub enum GpuSelector {
    Any,
    Type(String),
    AnyFeature(Vec<String>),
}

impl GpuSelector {
    /// Returns the selector for `wanted`, and the node types that Slurm may then choose from.
    pub fn pick<'a>(
        partition: &'a Partition,
        wanted: Vec<&'a NodeType>,
        shape: &Shape,
        request: &Request,
    ) -> (Self, Vec<&'a NodeType>) {
        let main = wanted[0];
        if request.gpus_per_rank == 0 {
            return (Self::Any, wanted);
        }
        if !main.is_described() {
            let selector = match &shape.gpu[..] {
                [] => Self::Any,
                [only] => Self::Type(only.clone()),
                several => Self::AnyFeature(several.to_vec()),
            };
            return (selector, wanted);
        }
        let is_unwanted = |node: &&NodeType| {
            sizing::can_run_on(partition, node, request) && !wanted.contains(node)
        };
        let unwanted: Vec<&NodeType> = partition.node_types.iter().filter(is_unwanted).collect();
        if unwanted.is_empty() {
            return (Self::Any, wanted);
        }
        let features: Option<IndexSet<_>> =
            wanted.iter().map(|node| node.feature.clone()).collect();
        let has_one_type = wanted.iter().all(|node| node.gres == main.gres);
        match (&main.gres, features) {
            (Some(gres), features) if has_one_type || features.is_none() => {
                let alike = wanted.into_iter().filter(|node| node.gres == main.gres);
                (Self::Type(gres.clone()), alike.collect())
            }
            (_, Some(features)) => (Self::AnyFeature(features.into_iter().collect()), wanted),
            // Nothing tells the models apart, so the request says that the job may land on any.
            (_, None) => (Self::Any, [wanted, unwanted].concat()),
        }
    }
}

/// What decides a job's options, besides the counts in its request.
pub struct OptionWriter<'a> {
    pub rules: &'a SubmissionRules,
    pub shape: &'a Shape,
    pub partition: &'a Partition,
    pub nodes: &'a [&'a NodeType],
}

impl OptionWriter<'_> {
    /// Fills in the options of `request`.
    pub fn write(
        &self,
        request: &mut Request,
        selector: &GpuSelector,
        extras: &ExtraOptions,
    ) -> Result<()> {
        let mut job = self.job_options(request, selector);
        let mut step = self.step_options(request);
        extras.apply(&mut job, &mut step);
        if extras.changes_resources() {
            (request.cost, request.is_overruled) = (None, true);
        }
        for option in &job {
            if let Some(reason) = self.rules.refused_options.get(&option.name) {
                return Err(error!("this site refuses `--{}`: {reason}", option.name)
                    .about(format!("--{}", option.name))
                    .hint("leave it out, or set it for other sites only under `[on.SITE]`"));
            }
            let text = option.to_string();
            if text.contains(['\n', '\r', '\0']) {
                let text = one_line(&text);
                return Err(error!("an {MARKER} line cannot hold `{text}`")
                    .about(text.to_string())
                    .hint("take the line break out of the value"));
            }
        }
        request.options = job.iter().map(LongOption::to_string).collect();
        request.step_options = step.iter().map(LongOption::to_string).collect();
        Ok(())
    }

    fn job_options(&self, request: &Request, selector: &GpuSelector) -> Vec<LongOption> {
        let Self { rules, shape, partition, .. } = *self;
        // A job that leaves the choice to Slurm also passes where a site routes jobs by itself.
        let is_implied = partition.slurm_default && shape.partition.is_none();
        let (gres, features) = match selector {
            GpuSelector::Any => (String::new(), None),
            GpuSelector::Type(name) => (format!("{name}:"), None),
            GpuSelector::AnyFeature(features) => (String::new(), Some(features.join("|"))),
        };
        let constraint = match (&partition.constraint, features) {
            (Some(own), Some(features)) => Some(format!("{own}&({features})")),
            (own, features) => own.clone().or(features),
        };
        let threads = self.threads_per_core(request);
        let (threads, cpus) = match rules.step_only_options.contains_key("threads-per-core") {
            false => (threads, Some(request.cpus_per_rank())),
            // Without the option, Slurm counts every thread of a core.
            true => {
                let all = self.nodes[0].threads_per_core.unwrap_or(request.threads_per_core);
                (None, (!request.whole_nodes).then(|| request.cores_per_rank.saturating_mul(all)))
            }
        };
        let gpus = (request.gpus_per_node > 0).then(|| format!("{gres}{}", request.gpus_per_node));
        let is_exclusive =
            request.whole_nodes && !partition.gives_whole_nodes(1) && !rules.whole_nodes_by_count;
        [
            LongOption::of("account", request.account.as_ref()),
            LongOption::of("partition", partition.partition.as_ref().filter(|_| !is_implied)),
            LongOption::of("qos", shape.qos.as_ref().or(partition.qos.as_ref())),
            LongOption::of("constraint", constraint),
            LongOption::of("reservation", shape.reservation.as_ref()),
            LongOption::of("nodes", Some(request.nodes)),
            LongOption::of("ntasks", Some(request.ranks)),
            LongOption::of("ntasks-per-node", Some(request.ranks_per_node)),
            LongOption::of("cpus-per-task", cpus),
            LongOption::of("threads-per-core", threads),
            LongOption::of("hint", self.uses_hint(request).then_some("multithread")),
            LongOption::of("gpus-per-node", gpus),
            is_exclusive.then(|| LongOption { name: "exclusive".into(), value: None }),
            LongOption::of("mem", request.memory),
            LongOption::of("time", request.time.map(|time| time.to_slurm())),
        ]
        .into_iter()
        .flatten()
        .collect()
    }

    fn step_options(&self, request: &Request) -> Vec<LongOption> {
        // srun ignores this option, with a warning, unless it divides the ranks.
        let is_even = request.nodes.saturating_mul(request.ranks_per_node) == request.ranks;
        [
            LongOption::of("nodes", Some(request.nodes)),
            LongOption::of("ntasks", Some(request.ranks)),
            LongOption::of("ntasks-per-node", is_even.then_some(request.ranks_per_node)),
            LongOption::of("cpus-per-task", Some(request.cpus_per_rank())),
            LongOption::of("threads-per-core", self.threads_per_core(request)),
            LongOption::of("gpus-per-node", Some(request.gpus_per_node).filter(|gpus| *gpus > 0)),
        ]
        .into_iter()
        .flatten()
        .collect()
    }

    fn uses_hint(&self, request: &Request) -> bool {
        self.rules.threads_by_hint && request.threads_per_core > 1
    }

    /// Returns `None` where the option is left out, as when no core has a second thread.
    fn threads_per_core(&self, request: &Request) -> Option<u32> {
        let may_have_more =
            |node: &&NodeType| node.is_described() && node.threads_per_core != Some(1);
        (request.threads_per_core > 1 || self.nodes.iter().any(may_have_more))
            .then_some(request.threads_per_core)
            .filter(|_| !self.uses_hint(request))
    }
}
