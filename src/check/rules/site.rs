//! What the site has and what its centre demands.

use indexmap::IndexSet;

use super::text::has_typographic;
use super::{Findings, Rule, RuleInput};
use crate::check::job::{SlurmRequest, features, selector, selects, times};
use crate::diagnostic::Severity::{Error, Note, Warning};
use crate::diagnostic::text::count;
use crate::diagnostic::{nearest, suggestion};
use crate::slurm::directives::MARKER;

/// Options that people often give on sbatch's command line, so that a script may well lack them.
const OFTEN_ON_COMMAND_LINE: [&str; 4] = ["account", "partition", "constraint", "nodes"];

pub(super) fn check(input: &RuleInput, found: &mut Findings) {
    for job in input.view.jobs.iter().filter(|job| !job.options.given.is_empty()) {
        unknown_names(input, job, found);
        options(input, job, found);
        account(input, job, found);
        // Slurm applies these rules at submission, so on the cluster its own answer counts.
        if !input.site.is_live() {
            per_gpu_limits(job, found);
        }
    }
}

fn unknown_names(input: &RuleInput, job: &SlurmRequest, found: &mut Findings) {
    let site = input.site;
    if input.is_accepted_by_slurm() {
        return;
    }
    for (option, kind) in [("partition", "partition"), ("qos", "QOS"), ("constraint", "constraint")]
    {
        let Some(written) = job.options.known(option).filter(|it| !has_typographic(it)) else {
            continue;
        };
        let mut known = IndexSet::new();
        for partition in site.partitions().iter().chain(job.partitions.iter().copied()) {
            known.extend(selector(partition, option).into_iter().flat_map(features));
            let of_nodes = partition.node_types.iter().filter_map(|node| node.feature.as_deref());
            known.extend(of_nodes.filter(|_| option == "constraint"));
        }
        // A profile's list of names is complete only for the option that selects its partitions.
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
            let doubt = if is_complete { "" } else { " that its profile knows" };
            let message = format!("{} has no {kind} `{name}`{doubt}", site.name);
            let severity = if is_complete { Error } else { Note };
            let finding = found.add(Rule::UnknownPartition, severity, place, message, fix);
            finding.corrected =
                place.zip(near).and_then(|(place, near)| place.rewritten(name, near));
        }
    }
}

fn options(input: &RuleInput, job: &SlurmRequest, found: &mut Findings) {
    let (name, rules, options) = (&input.site.name, &input.site.rules, &job.options);
    let required = rules.required_options.iter().map(String::as_str);
    for option in required.chain(input.site.account.required.then_some("account")) {
        let is_given = options.has(option) || (option == "nodes" && job.nodes.is_some());
        if !is_given && !options.open {
            // A partition in place of a constraint suggests a script from another cluster.
            let is_replaced = option == "constraint" && options.has("partition");
            let may_come_later = OFTEN_ON_COMMAND_LINE.contains(&option) && !is_replaced;
            let severity = if may_come_later { Note } else { Warning };
            let fix = format!(
                "add `{MARKER} --{option}=...`, unless you give it on sbatch's command line"
            );
            let message = format!("a job on {name} needs `--{option}`, and the script gives none");
            found.add(Rule::SiteRule, severity, None, message, fix);
        }
    }
    for (option, reason) in rules.refused_options.iter().filter(|(option, _)| options.has(option)) {
        let message = format!("{name} refuses `--{option}`: {reason}");
        found.add(Rule::SiteRule, Error, options.place(&[option]), message, "leave it out");
    }
    for (option, reason) in rules.step_only_options.iter().filter(|(option, _)| options.has(option))
    {
        let severity = if job.is_exclusive() == Some(true) { Warning } else { Note };
        let message = format!("on {name}, `--{option}` belongs on srun: {reason}");
        let fix = "move it to the srun line";
        found.add(Rule::SiteRule, severity, options.place(&[option]), message, fix);
    }
    if rules.threads_by_hint && options.count("threads-per-core") > Some(1) {
        let severity = if input.is_accepted_by_slurm() { Note } else { Error };
        let message = format!("{name} does not accept a job with `--threads-per-core` above 1");
        let fix = "use `--hint=multithread`, on sbatch and not on srun";
        found.add(Rule::SiteRule, severity, options.place(&["threads-per-core"]), message, fix);
    }
    if let Some(given) = options.known("job-name").filter(|_| rules.job_name_characters.is_some())
        && let allowed = input.site.job_name(given)
        && !given.starts_with(&allowed)
    {
        let place = options.place(&["job-name"]);
        let others = rules.job_name_characters.as_deref().unwrap_or_default();
        let message = format!("{name} takes only letters, digits and `{others}` in a job's name");
        let fix = format!("call it `{allowed}`");
        let finding = found.add(Rule::SiteRule, Error, place, message, fix);
        finding.corrected = place.and_then(|it| it.rewritten(given, &allowed));
    }
    if rules.one_partition && options.known("partition").is_some_and(|names| names.contains(',')) {
        let message = format!("{name} takes one partition for each job");
        found.add(Rule::SiteRule, Warning, options.place(&["partition"]), message, "name one");
    }
    if rules.whole_nodes_by_count && options.has("exclusive") {
        let message = format!("{name} gives whole nodes by count, not by `--exclusive`");
        let fix = "ask for all the GPUs of each node";
        found.add(Rule::SiteRule, Note, options.place(&["exclusive"]), message, fix);
    }
}

fn account(input: &RuleInput, job: &SlurmRequest, found: &mut Findings) {
    let rule = &input.site.account;
    // Compiling the pattern is slow, so only hand-written scripts are checked against it.
    if let Some(given) =
        job.options.known("account").filter(|it| input.facts.is_hand_written && !rule.is_usual(it))
    {
        let example =
            rule.example.as_ref().map(|it| format!(", such as `{it}`")).unwrap_or_default();
        let lister = rule.command.as_ref();
        let fix = lister.map_or("check it".into(), |it| format!("`{it}` lists your accounts"));
        let message =
            format!("`{given}` does not look like an account on {}{example}", input.site.name);
        found.add(Rule::SiteRule, Note, job.options.place(&["account"]), message, fix);
    }
}

/// Checks a partition's minimum of GPUs, and its limits on the cores and memory for each GPU.
fn per_gpu_limits(job: &SlurmRequest, found: &mut Findings) {
    let ([partition], true, options) = (job.partitions.as_slice(), job.is_placed, &job.options)
    else {
        return;
    };
    let name = &partition.name;
    if partition.min_gpus > 0 && !options.may_want_gpus() {
        let message =
            format!("a job in `{name}` must ask for at least {}", count(partition.min_gpus, "GPU"));
        let fix = format!("add `{MARKER} --gpus-per-node={}`", partition.min_gpus);
        let severity = if options.has("exclusive") { Note } else { Error };
        found.add(Rule::SiteRule, severity, options.place(&["partition", "qos"]), message, fix);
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
        let place = options.place(&["cpus-per-task", "cpus-per-gpu", "ntasks-per-node", "ntasks"]);
        let fix = "ask for fewer cores or more GPUs";
        found.add(Rule::SiteRule, Error, place, message, fix);
    }
    if let Some((asked, each)) = options.memory("mem").zip(partition.max_memory_per_gpu)
        && asked.mebibytes() > each.mebibytes() * u64::from(gpus)
    {
        let message = format!(
            "`{name}` allows about {each} for each GPU, and the job asks for {asked} with {}",
            count(gpus, "GPU")
        );
        let fix = "ask for less memory or more GPUs";
        found.add(Rule::SiteRule, Warning, options.place(&["mem"]), message, fix);
    }
}
