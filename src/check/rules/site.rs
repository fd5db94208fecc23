//! What the site has and what its centre demands.

use super::text::has_typographic;
use super::{Case, Findings, Rule, unless};
use crate::check::job::{SlurmRequest, features, selector, selects, times};
use crate::diagnostic::Severity::{Error, Note, Warning};
use crate::diagnostic::text::count;
use crate::diagnostic::{nearest, suggestion};

/// People often give these when they submit.
const OFTEN_ON_COMMAND_LINE: [&str; 4] = ["account", "partition", "constraint", "nodes"];

pub(super) fn check(case: &Case, found: &mut Findings) {
    for job in case.view.jobs.iter().filter(|job| !job.options.given.is_empty()) {
        unknown_names(case, job, found);
        options(case, job, found);
        account(case, job, found);
        shares(job, found);
    }
}

fn unknown_names(case: &Case, job: &SlurmRequest, found: &mut Findings) {
    let site = case.site;
    let is_accepted = matches!(&case.facts.trial, Some(Ok(output)) if output.succeeded());
    for (option, kind) in [("partition", "partition"), ("qos", "QOS"), ("constraint", "constraint")]
    {
        let Some(written) =
            job.options.known(option).filter(|it| !has_typographic(it) && !is_accepted)
        else {
            continue;
        };
        let mut known: Vec<&str> = Vec::new();
        for partition in site.partitions().iter().chain(job.partitions.iter().copied()) {
            let of_nodes = partition.node_types.iter().filter_map(|node| node.feature.as_deref());
            for name in selector(partition, option)
                .into_iter()
                .flat_map(features)
                .chain(of_nodes.filter(|_| option == "constraint"))
            {
                if !known.contains(&name) {
                    known.push(name);
                }
            }
        }
        // A profile lists all the names only of the option that selects its partitions.
        let is_complete =
            site.partitions().iter().all(|partition| selector(partition, option).is_some());
        let names = features(written);
        let is_known = |name: &&str| known.iter().any(|own| selects(option, name, own));
        if known.is_empty() || (option == "constraint" && is_complete && names.iter().any(is_known))
        {
            continue;
        }
        for name in names.iter().filter(|name| !is_known(name)) {
            let near = nearest(name, &known);
            if !is_complete && near.is_none() {
                continue;
            }
            let place = job.options.place(&[option]);
            let fix = suggestion(name, &known).unwrap_or_else(|| "see `sortie site show`".into());
            let message = format!(
                "{} has no {kind} `{name}`{}",
                site.name,
                if is_complete { "" } else { " that its profile knows" }
            );
            found
                .add(Rule::UnknownPartition, unless(!is_complete, Error, Note), place, message, fix)
                .corrected = place.zip(near).and_then(|(place, near)| place.rewritten(name, near));
        }
    }
}

fn options(case: &Case, job: &SlurmRequest, found: &mut Findings) {
    let (name, rules, options) = (&case.site.name, &case.site.rules, &job.options);
    let required = rules.required_options.iter().map(String::as_str);
    for option in required.chain(case.site.account.required.then_some("account")) {
        let is_given = options.has(option) || (option == "nodes" && job.nodes.is_some());
        if !is_given && !options.open {
            // A partition in the place of a constraint is the habit of another cluster.
            let is_replaced = option == "constraint" && options.has("partition");
            let severity =
                unless(OFTEN_ON_COMMAND_LINE.contains(&option) && !is_replaced, Warning, Note);
            let fix = format!(
                "add `#SBATCH --{option}=...`, unless you give it on sbatch's command line"
            );
            found.add(
                Rule::SiteRule,
                severity,
                None,
                format!("a job on {name} needs `--{option}`, and the script gives none"),
                fix,
            );
        }
    }
    for (option, reason) in rules.refused_options.iter().filter(|(option, _)| options.has(option)) {
        found.add(
            Rule::SiteRule,
            Error,
            options.place(&[option]),
            format!("{name} refuses `--{option}`: {reason}"),
            "leave it out",
        );
    }
    for (option, reason) in rules.step_only_options.iter().filter(|(option, _)| options.has(option))
    {
        let severity = unless(job.is_exclusive() != Some(true), Warning, Note);
        found.add(
            Rule::SiteRule,
            severity,
            options.place(&[option]),
            format!("on {name}, `--{option}` belongs on srun: {reason}"),
            "move it to the srun line",
        );
    }
    if let Some(given) = options.known("job-name").filter(|_| rules.job_name_characters.is_some())
        && let allowed = case.site.job_name(given)
        && !given.starts_with(&allowed)
    {
        let place = options.place(&["job-name"]);
        let others = rules.job_name_characters.as_deref().unwrap_or_default();
        let message = format!("{name} takes only letters, digits and `{others}` in a job's name");
        found
            .add(Rule::SiteRule, Error, place, message, format!("call it `{allowed}`"))
            .corrected = place.and_then(|it| it.rewritten(given, &allowed));
    }
    if rules.one_partition && options.known("partition").is_some_and(|names| names.contains(',')) {
        found.add(
            Rule::SiteRule,
            Warning,
            options.place(&["partition"]),
            format!("{name} takes one partition for each job"),
            "name one",
        );
    }
    if rules.whole_nodes_by_count && options.has("exclusive") {
        found.add(
            Rule::SiteRule,
            Note,
            options.place(&["exclusive"]),
            format!("{name} gives whole nodes by count, not by `--exclusive`"),
            "ask for all the GPUs of each node",
        );
    }
}

fn account(case: &Case, job: &SlurmRequest, found: &mut Findings) {
    let rule = &case.site.account;
    // Compiling a pattern is slow beside the rest, and a job of sortie's own has a settled account.
    if let Some(given) =
        job.options.known("account").filter(|it| case.facts.is_hand_written && !rule.is_usual(it))
    {
        let example =
            rule.example.as_ref().map(|it| format!(", such as `{it}`")).unwrap_or_default();
        let fix = rule
            .command
            .as_ref()
            .map_or("check it".into(), |it| format!("`{it}` lists your accounts"));
        found.add(
            Rule::SiteRule,
            Note,
            job.options.place(&["account"]),
            format!("`{given}` does not look like an account on {}{example}", case.site.name),
            fix,
        );
    }
}

/// What a partition demands of each GPU's share of a node.
fn shares(job: &SlurmRequest, found: &mut Findings) {
    let ([partition], true, options) = (job.partitions.as_slice(), job.is_placed, &job.options)
    else {
        return;
    };
    let name = &partition.name;
    if partition.min_gpus > 0 && !options.may_want_gpus() {
        let message =
            format!("a job in `{name}` must ask for at least {}", count(partition.min_gpus, "GPU"));
        let fix = format!("add `#SBATCH --gpus-per-node={}`", partition.min_gpus);
        found.add(
            Rule::SiteRule,
            unless(options.has("exclusive"), Error, Note),
            options.place(&["partition", "qos"]),
            message,
            fix,
        );
    }
    let Some(gpus) = job.gpus_per_node.or(options.gpus("gpus")) else { return };
    let cpus = job
        .cpus_per_node()
        .or(times(job.tasks, job.cpus_per_task()).filter(|_| job.gpus_per_node.is_none()));
    let threads = job.node_types().first().map_or(1, |node| job.threads(node));
    if let Some((cpus, each)) = cpus.zip(partition.max_cores_per_gpu)
        && cpus.div_ceil(threads) > each.saturating_mul(gpus)
    {
        let message = format!(
            "`{name}` allows {each} cores for each GPU, and the job asks for {cpus} with {}",
            count(gpus, "GPU")
        );
        found.add(
            Rule::SiteRule,
            Error,
            options.place(&["cpus-per-task", "cpus-per-gpu", "ntasks-per-node", "ntasks"]),
            message,
            "ask for fewer cores or more GPUs",
        );
    }
    if let Some((asked, each)) = options.memory("mem").zip(partition.max_memory_per_gpu)
        && asked.mebibytes() > each.mebibytes() * u64::from(gpus)
    {
        let message = format!(
            "`{name}` allows about {each} for each GPU, and the job asks for {asked} with {}",
            count(gpus, "GPU")
        );
        found.add(
            Rule::SiteRule,
            Warning,
            options.place(&["mem"]),
            message,
            "ask for less memory or more GPUs",
        );
    }
}
