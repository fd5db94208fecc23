//! Whether the request keeps to its partition's limits and fits its nodes.

use super::{Findings, Rule, RuleInput};
use crate::check::job::{SlurmRequest, selector, times};
use crate::check::options::GPU_OPTIONS;
use crate::diagnostic::Severity::{Error, Note, Warning};
use crate::diagnostic::suggestion;
use crate::diagnostic::text::{count, quoted_list};
use crate::shape::Memory;
use crate::site::{NodeType, Partition};
use crate::slurm::SBATCH;

const CPU_OPTIONS: [&str; 4] = ["cpus-per-task", "cpus-per-gpu", "ntasks-per-node", "ntasks"];

/// A request for more than a partition allows or a node has.
struct JobExcess {
    /// The options that could be to blame, the likeliest first.
    options: &'static [&'static str],
    message: String,
    fix: String,
    /// The largest value that the first option may have.
    most: Option<String>,
}

type PartitionCheck = fn(&SlurmRequest, &Partition) -> Option<JobExcess>;
type NodeCheck = fn(&SlurmRequest, &Partition, &NodeType) -> Option<JobExcess>;

pub(super) fn check(input: &RuleInput, found: &mut Findings) {
    for job in &input.view.jobs {
        for limit in [time as PartitionCheck, nodes, gpus_in_all] {
            // On the cluster, a limit counts only as Slurm shows it.
            let excess = |partition| {
                let written = limit(job, partition);
                if written.is_none() && !input.site.shows_all_limits() {
                    return None;
                }
                let [qos, account] = ["qos", "account"].map(|name| job.options.known(name));
                let live = input.site.with_live_limits(partition, qos, account);
                live.map_or(written, |live| limit(job, &live))
            };
            report(input, job, Rule::OverLimit, &excess, found);
        }
        // Slurm accepts a job that is over a limit and leaves it pending, but not one that cannot fit.
        for check in
            [cores as NodeCheck, gpus, memory].into_iter().filter(|_| !input.is_accepted_by_slurm())
        {
            let on_every_node = |partition| {
                let types = job.node_types_in(partition);
                let excesses: Option<Vec<JobExcess>> =
                    types.iter().map(|node| check(job, partition, node)).collect();
                excesses?.pop()
            };
            report(input, job, Rule::DoesNotFit, &on_every_node, found);
        }
    }
    refusal(input, found);
}

/// Reports an excess if every partition that the job may land in has it, or if the default one does.
fn report<'a>(
    input: &RuleInput<'a>,
    job: &SlurmRequest<'a>,
    rule: Rule,
    excess: &dyn Fn(&'a Partition) -> Option<JobExcess>,
    found: &mut Findings,
) {
    let names_none = !job.is_placed && !job.options.has("partition");
    let default = job.partitions.iter().find(|it| it.slurm_default && names_none);
    let Some((partition, mut first)) =
        default.or(job.partitions.first()).and_then(|it| Some((it, excess(it)?)))
    else {
        return;
    };
    let everywhere = job.partitions.iter().all(|partition| excess(partition).is_some());
    // A QOS that the profile does not know may lift a partition's limits.
    let has_other_qos = job.options.known("qos").is_some_and(|it| it != "normal")
        && selector(partition, "qos").is_none();
    let severity = match (everywhere, default) {
        _ if has_other_qos && rule == Rule::OverLimit && everywhere => Note,
        (true, _) => Error,
        (false, Some(_)) if job.options.has("account") || input.facts.is_here => Warning,
        (false, Some(_)) => Note,
        (false, None) => return,
    };
    if default.is_some() {
        first.message += "; the script names no partition, and that is the default";
    }
    let same_nodes = |other: &&Partition| {
        other.nodes == partition.nodes
            || rule == Rule::DoesNotFit && other.node_types.iter().all(NodeType::is_described)
    };
    let alike = input.site.partitions().iter().filter(same_nodes);
    let others: Vec<_> =
        alike.filter(|it| excess(it).is_none()).map(|it| &it.name).take(4).collect();
    if !others.is_empty() && (rule == Rule::OverLimit || first.options == GPU_OPTIONS) {
        first.fix += &format!(", or use {}", quoted_list(others));
    }
    let place = job.options.place(first.options);
    let written = job.options.known(first.options[0]);
    let finding = found.add(rule, severity, place, first.message, first.fix);
    if let (Some(place), Some(written), Some(most)) = (place, written, first.most) {
        finding.corrected = place.rewritten(written, &most);
    }
}

fn time(job: &SlurmRequest, partition: &Partition) -> Option<JobExcess> {
    let asked = job.options.time().filter(|_| !job.options.has("time-min"))?;
    let nodes = job.options.node_range().map(|(_, most)| most).or(job.nodes);
    let limit = partition
        .time_limit(nodes.unwrap_or(u32::MAX))
        .filter(|limit| asked.minutes() > limit.minutes())?;
    let size = nodes.filter(|_| Some(limit) != partition.max_time);
    let size = size.map(|it| format!(" on {}", count(it, "node"))).unwrap_or_default();
    Some(JobExcess {
        options: &["time"],
        message: format!("the job asks for {asked}, and `{}` allows {limit}{size}", partition.name),
        fix: format!("ask for at most {limit}"),
        most: Some(limit.to_slurm()),
    })
}

fn nodes(job: &SlurmRequest, partition: &Partition) -> Option<JobExcess> {
    let given = job.options.node_range().or(job.nodes.map(|nodes| (nodes, nodes)));
    let (fewest, most) = given.or_else(|| Some((fewest_nodes(job, partition)?, u32::MAX)))?;
    let (bound, limit) = match (partition.min_nodes, partition.max_nodes) {
        (_, Some(limit)) if fewest > limit => ("at most", limit),
        (Some(limit), _) if most < limit => ("at least", limit),
        _ => return None,
    };
    let (asked, name) = (count(fewest, "node"), &partition.name);
    Some(JobExcess {
        options: if given.is_some() { &["nodes", "ntasks"] } else { &["gpus", "ntasks"] },
        message: format!("the job asks for {asked}, and `{name}` allows {bound} {limit}"),
        fix: format!("ask for {bound} {}", count(limit, "node")),
        most: given.map(|_| limit.to_string()),
    })
}

/// The fewest nodes that can hold the job's GPUs and tasks, with every hardware thread in use.
fn fewest_nodes(job: &SlurmRequest, partition: &Partition) -> Option<u32> {
    let gpus = job.options.gpus("gpus").or(times(job.options.gpus("gpus-per-task"), job.tasks));
    let cpus = times(job.tasks, job.cpus_per_task().or(Some(1)))
        .filter(|_| !job.options.has("overcommit"));
    let on = |node: &&NodeType| {
        let threads = times(node.cores, node.threads_per_core.or(Some(1)));
        let needed = |all: Option<u32>, each: Option<u32>| {
            Some(all?.div_ceil(each.filter(|each| *each > 0)?))
        };
        needed(gpus, Some(node.gpus)).max(needed(cpus, threads)).unwrap_or(1)
    };
    job.node_types_in(partition).iter().map(on).min()
}

fn gpus_in_all(job: &SlurmRequest, partition: &Partition) -> Option<JobExcess> {
    let (options, name) = (&job.options, &partition.name);
    let asked = options
        .gpus("gpus")
        .or(times(options.gpus("gpus-per-task"), job.tasks))
        .or(times(job.gpus_per_node, job.nodes.or(Some(1))))?;
    let limit = partition.max_gpus.filter(|limit| asked > *limit)?;
    Some(JobExcess {
        options: &GPU_OPTIONS,
        message: format!("the job asks for {}, and `{name}` allows {limit}", count(asked, "GPU")),
        fix: format!("ask for at most {}", count(limit, "GPU")),
        most: None,
    })
}

fn cores(job: &SlurmRequest, partition: &Partition, node: &NodeType) -> Option<JobExcess> {
    let cores =
        [job.usable_cores(node), partition.max_cores_per_node].into_iter().flatten().min()?;
    let room = cores * job.threads(node);
    let asked = job
        .cpus_per_node()
        .or(job.cpus_per_task())
        .filter(|asked| *asked > room && !job.options.has("overcommit"))?;
    let reserved = node.cores.unwrap_or(cores) - cores;
    let why = if reserved > 0 {
        format!(" ({reserved} of its cores are kept from jobs)")
    } else {
        String::new()
    };
    let each = job
        .tasks_per_node
        .map(|tasks| room / tasks)
        .filter(|each| *each > 0 && job.options.has("cpus-per-task"));
    Some(JobExcess {
        options: &CPU_OPTIONS,
        message: format!(
            "the job asks for {asked} CPUs on a node, and one of `{}` has {room}{why}",
            partition.name
        ),
        fix: each.map_or("ask for fewer tasks on each node".into(), |each| {
            format!("ask for at most {each} CPUs for each task, or for fewer tasks on each node")
        }),
        most: each.map(|each| each.to_string()),
    })
}

fn gpus(job: &SlurmRequest, partition: &Partition, node: &NodeType) -> Option<JobExcess> {
    let options = &job.options;
    let asked = job
        .gpus_per_node
        .or(options.gpus("gpus-per-task"))
        .or(options.gpus("gpus").map(|_| 1))
        .filter(|_| node.is_described())?;
    let name = &partition.name;
    let (message, fix) = match options.gpu_type() {
        _ if node.gpus == 0 => (
            format!("the job asks for GPUs, and the nodes of `{name}` have none"),
            "ask for no GPU".into(),
        ),
        Some(wanted) if node.gres.is_some() && !node.has_gpu(wanted) => {
            let types = partition.node_types.iter().filter_map(|node| node.gres.as_deref());
            let fix = suggestion(wanted, types).unwrap_or_default();
            (format!("`{name}` has no GPU of type `{wanted}`"), fix)
        }
        _ if asked > node.gpus => (
            format!(
                "the job asks for {asked} GPUs on a node, and one of `{name}` has {}",
                node.gpus
            ),
            format!("ask for at most {} on each node", count(node.gpus, "GPU")),
        ),
        _ => return None,
    };
    let is_too_many = asked > node.gpus && node.gpus > 0 && options.gpu_type().is_none();
    let most = is_too_many.then(|| node.gpus.to_string());
    Some(JobExcess { options: &GPU_OPTIONS, message, fix, most })
}

fn memory(job: &SlurmRequest, partition: &Partition, node: &NodeType) -> Option<JobExcess> {
    let room = partition.usable_memory(node)?;
    let scaled = |name, count: Option<u32>| {
        Some(job.options.memory(name)?.mebibytes().saturating_mul(count.unwrap_or(1).into()))
    };
    let asked = scaled("mem", None)
        .or(scaled("mem-per-cpu", job.cpus_per_node()))
        .or(scaled("mem-per-gpu", job.gpus_per_node));
    let asked = Memory::from_mebibytes(asked.filter(|asked| *asked > room.mebibytes())?);
    Some(JobExcess {
        options: &["mem", "mem-per-cpu", "mem-per-gpu"],
        message: format!(
            "the job asks for {asked} of memory on a node, and one of `{}` offers {room}",
            partition.name
        ),
        fix: format!("ask for at most {room} on each node; `--mem=0` takes all that there is"),
        most: Some(room.to_string()),
    })
}

/// Reports a refusal by `sbatch --test-only` that no other rule has explained.
fn refusal(input: &RuleInput, found: &mut Findings) {
    use Rule::*;
    let explained = [
        DirectiveIgnored,
        DirectiveVariable,
        InvalidOption,
        TypographicCharacter,
        SyntaxError,
        UnknownPartition,
        OverLimit,
        DoesNotFit,
        ConflictingOptions,
        SiteRule,
    ];
    let complaint = match &input.facts.trial {
        Some(Ok(output)) if !output.succeeded() && !found.has_error(&explained) => {
            output.stderr.as_str()
        }
        Some(Err(error)) => error.message(),
        _ => return,
    };
    let lines: Vec<&str> = complaint
        .lines()
        .map(|line| line.trim_start_matches("sbatch: ").trim_start_matches("error: ").trim())
        .filter(|it| !it.is_empty())
        .take(4)
        .collect();
    let (complaint, lower) = (lines.join("; "), complaint.to_lowercase());
    // Each row has words of Slurm's complaint, the rule that they mean, and the options to blame.
    let kinds: [(&[&str], Rule, &[&str]); 9] = [
        (&crate::slurm::PASSING_COMPLAINTS, NotChecked, &[]),
        (&["invalid partition"], UnknownPartition, &["partition"]),
        (&["invalid qos"], UnknownPartition, &["qos"]),
        (&["invalid feature"], UnknownPartition, &["constraint"]),
        (&["time limit is invalid", "walldur"], OverLimit, &["time"]),
        (&["node count", "partition configuration"], OverLimit, &["nodes"]),
        (
            &["node configuration", "memory spec", "more processors", "cpu count", "gres"],
            DoesNotFit,
            &["gres", "gpus-per-node", "gpus", "mem", "cpus-per-task", "partition"],
        ),
        (&["unrecognized option", "specification"], InvalidOption, &[]),
        (&["mutually exclusive"], ConflictingOptions, &[]),
    ];
    let kind =
        kinds.into_iter().find(|(phrases, ..)| phrases.iter().any(|phrase| lower.contains(phrase)));
    let (rule, blamed) = kind
        .map_or((SiteRule, &["reservation", "account"][..]), |(_, rule, blamed)| (rule, blamed));
    let Some(options) = input.view.jobs.first().map(|job| &job.options) else { return };
    if rule == NotChecked {
        let message = format!("Slurm could not try the request: {complaint}");
        found.add(rule, Note, None, message, "check again later");
        return;
    }
    let lacks_account = !options.has("account") && lower.contains("account");
    let lacks_partition = !options.has("partition")
        && ([DoesNotFit, OverLimit].contains(&rule) || lower.contains("no partition"));
    let (severity, fix) = match (lacks_account, lacks_partition) {
        (true, _) => (
            Note,
            "the script names no account; if you give it when you submit, check with `--sbatch=--account=NAME`",
        ),
        (_, true) => (
            Warning,
            "the script names no partition; if you give it when you submit, check with `--sbatch=--partition=NAME`",
        ),
        _ => (Error, "compare the request with `sortie site show`"),
    };
    let message = format!("`{SBATCH} --test-only` refuses the request: {complaint}");
    let (named, tried) = (options.place(blamed), input.facts.refused_option.as_ref());
    found.add(
        rule,
        severity,
        if kind.is_some() { named.or(tried) } else { tried.or(named) },
        message,
        fix,
    );
}
