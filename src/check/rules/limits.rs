//! Whether the request keeps to its partition's limits and fits its nodes.

use super::{Case, Findings, Rule};
use crate::check::job::{SlurmRequest, selector, times};
use crate::check::options::GPU_OPTIONS;
use crate::diagnostic::Severity::{Error, Note, Warning};
use crate::diagnostic::suggestion;
use crate::diagnostic::text::{count, quoted_list};
use crate::shape::Memory;
use crate::site::{NodeType, Partition};

const CPU_OPTIONS: [&str; 4] = ["cpus-per-task", "cpus-per-gpu", "ntasks-per-node", "ntasks"];

struct Excess {
    /// The options that could be to blame, the likeliest first.
    options: &'static [&'static str],
    message: String,
    fix: String,
    /// The most that the first option could be.
    most: Option<String>,
}

type Limit = fn(&SlurmRequest, &Partition) -> Option<Excess>;
type Fit = fn(&SlurmRequest, &Partition, &NodeType) -> Option<Excess>;

pub(super) fn check(case: &Case, found: &mut Findings) {
    let is_accepted = matches!(&case.facts.trial, Some(Ok(output)) if output.succeeded());
    for job in &case.view.jobs {
        for limit in [time as Limit, nodes, gpus_in_all] {
            report(case, job, Rule::OverLimit, &|partition| limit(job, partition), found);
        }
        // Slurm accepts a job that is over a limit and leaves it pending, but not one that cannot fit.
        for fit in [cores as Fit, gpus, memory].into_iter().filter(|_| !is_accepted) {
            let on_every_node = |partition| {
                let types = job.node_types_in(partition);
                let excesses: Option<Vec<Excess>> =
                    types.iter().map(|node| fit(job, partition, node)).collect();
                excesses?.pop()
            };
            report(case, job, Rule::DoesNotFit, &on_every_node, found);
        }
    }
    refusal(case, found);
}

/// An excess counts when no partition that is open to the job is free of it.
fn report<'a>(
    case: &Case<'a>,
    job: &SlurmRequest<'a>,
    rule: Rule,
    excess: &dyn Fn(&'a Partition) -> Option<Excess>,
    found: &mut Findings,
) {
    let default = job
        .partitions
        .iter()
        .find(|it| it.slurm_default && !job.is_placed && !job.options.has("partition"));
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
        (false, Some(_)) if job.options.has("account") || case.facts.is_here => Warning,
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
    let others: Vec<&str> = case
        .site
        .partitions()
        .iter()
        .filter(same_nodes)
        .filter(|it| excess(it).is_none())
        .map(|it| it.name.as_str())
        .take(4)
        .collect();
    if !others.is_empty() && (rule == Rule::OverLimit || first.options == GPU_OPTIONS) {
        first.fix += &format!(", or use {}", quoted_list(others));
    }
    let place = job.options.place(first.options);
    let written = job.options.known(first.options[0]);
    found.add(rule, severity, place, first.message, first.fix).corrected = place
        .zip(written)
        .zip(first.most)
        .and_then(|((place, written), most)| place.rewritten(written, &most));
}

fn time(job: &SlurmRequest, partition: &Partition) -> Option<Excess> {
    let asked = job.options.time().filter(|_| !job.options.has("time-min"))?;
    let nodes = job.options.node_range().map(|(_, most)| most).or(job.nodes);
    let limit = partition
        .time_limit(nodes.unwrap_or(u32::MAX))
        .filter(|limit| asked.minutes() > limit.minutes())?;
    let size = nodes
        .filter(|_| Some(limit) != partition.max_time)
        .map(|it| format!(" on {}", count(it, "node")));
    Some(Excess {
        options: &["time"],
        message: format!(
            "the job asks for {asked}, and `{}` allows {limit}{}",
            partition.name,
            size.unwrap_or_default()
        ),
        fix: format!("ask for at most {limit}"),
        most: Some(limit.to_slurm()),
    })
}

fn nodes(job: &SlurmRequest, partition: &Partition) -> Option<Excess> {
    let given = job.options.node_range().or(job.nodes.map(|nodes| (nodes, nodes)));
    let (fewest, most) = given.or_else(|| Some((fewest_nodes(job, partition)?, u32::MAX)))?;
    let (bound, limit) = match (partition.min_nodes, partition.max_nodes) {
        (_, Some(limit)) if fewest > limit => ("at most", limit),
        (Some(limit), _) if most < limit => ("at least", limit),
        _ => return None,
    };
    Some(Excess {
        options: if given.is_some() { &["nodes", "ntasks"] } else { &["gpus", "ntasks"] },
        message: format!(
            "the job asks for {}, and `{}` allows {bound} {limit}",
            count(fewest, "node"),
            partition.name
        ),
        fix: format!("ask for {bound} {}", count(limit, "node")),
        most: given.map(|_| limit.to_string()),
    })
}

/// The nodes that the job's GPUs and tasks take at the least, with every hardware thread in use.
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

fn gpus_in_all(job: &SlurmRequest, partition: &Partition) -> Option<Excess> {
    let options = &job.options;
    let asked = options
        .gpus("gpus")
        .or(times(options.gpus("gpus-per-task"), job.tasks))
        .or(times(job.gpus_per_node, job.nodes.or(Some(1))))?;
    let limit = partition.max_gpus.filter(|limit| asked > *limit)?;
    Some(Excess {
        options: &GPU_OPTIONS,
        message: format!(
            "the job asks for {}, and `{}` allows {limit}",
            count(asked, "GPU"),
            partition.name
        ),
        fix: format!("ask for at most {}", count(limit, "GPU")),
        most: None,
    })
}

fn cores(job: &SlurmRequest, partition: &Partition, node: &NodeType) -> Option<Excess> {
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
    Some(Excess {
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

fn gpus(job: &SlurmRequest, partition: &Partition, node: &NodeType) -> Option<Excess> {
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
            (
                format!("`{name}` has no GPU of type `{wanted}`"),
                suggestion(wanted, types).unwrap_or_default(),
            )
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
    Some(Excess {
        options: &GPU_OPTIONS,
        message,
        fix,
        most: (asked > node.gpus && node.gpus > 0 && options.gpu_type().is_none())
            .then(|| node.gpus.to_string()),
    })
}

fn memory(job: &SlurmRequest, partition: &Partition, node: &NodeType) -> Option<Excess> {
    let room = partition.usable_memory(node)?;
    let scaled = |name, count: Option<u32>| {
        Some(job.options.memory(name)?.mebibytes().saturating_mul(count.unwrap_or(1).into()))
    };
    let asked = scaled("mem", None)
        .or(scaled("mem-per-cpu", job.cpus_per_node()))
        .or(scaled("mem-per-gpu", job.gpus_per_node));
    let asked = Memory::from_mebibytes(asked.filter(|asked| *asked > room.mebibytes())?);
    Some(Excess {
        options: &["mem", "mem-per-cpu", "mem-per-gpu"],
        message: format!(
            "the job asks for {asked} of memory on a node, and one of `{}` offers {room}",
            partition.name
        ),
        fix: format!("ask for at most {room} on each node; `--mem=0` takes all that there is"),
        most: Some(room.to_string()),
    })
}

/// What `sbatch --test-only` refuses, and no rule has explained.
fn refusal(case: &Case, found: &mut Findings) {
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
    let said = match &case.facts.trial {
        Some(Ok(output)) if !output.succeeded() && !found.has_error(&explained) => {
            output.stderr.as_str()
        }
        Some(Err(error)) => error.message(),
        _ => return,
    };
    let lines: Vec<&str> = said
        .lines()
        .map(|line| line.trim_start_matches("sbatch: ").trim_start_matches("error: ").trim())
        .filter(|it| !it.is_empty())
        .take(4)
        .collect();
    let (said, lower) = (lines.join("; "), said.to_lowercase());
    let kinds: [(&[&str], Rule, &[&str]); 9] = [
        (
            &[
                "unable to contact",
                "no answer",
                "cannot start",
                "timed out",
                "nodes are busy",
                "down, drained",
                "temporarily",
                "configuration source",
                "submitjob",
                "connect",
            ],
            NotChecked,
            &[],
        ),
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
    let kind = kinds.into_iter().find(|(signs, ..)| signs.iter().any(|sign| lower.contains(sign)));
    let (rule, blamed) = kind
        .map_or((SiteRule, &["reservation", "account"][..]), |(_, rule, blamed)| (rule, blamed));
    let Some(options) = case.view.jobs.first().map(|job| &job.options) else { return };
    if rule == NotChecked {
        found.add(
            rule,
            Note,
            None,
            format!("Slurm could not try the request: {said}"),
            "check again later",
        );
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
    found.add(
        rule,
        severity,
        options.place(blamed),
        format!("`sbatch --test-only` refuses the request: {said}"),
        fix,
    );
}
