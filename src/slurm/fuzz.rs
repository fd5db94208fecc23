//! The target of `dev/fuzz` for what Slurm's commands print.

use super::gpus::{GpuCount, GpuListing, without_padding};
use super::{Fields, JobStream, SbatchAnswer, cluster, in_plain_words, job_listings, jobs};

/// Reads `input` as the reply of each command.
pub fn replies(input: &[u8]) -> bool {
    let text = String::from_utf8_lossy(input);
    let described = Fields::of_line(text.lines().last().unwrap_or_default());
    let mut groups = cluster::group_nodes(&text);
    groups.iter_mut().for_each(|group| group.set_aside(&described));
    assert!(groups.iter().all(|group| group.cores > 0 && group.threads_per_core > 0));
    assert!(cluster::plugin_names(&text).iter().all(|name| !name.is_empty()));

    let listing = GpuListing(String::from_utf8_lossy(&without_padding(input).unwrap()).into());
    let mut tally = GpuCount::default();
    for node in listing.census().unwrap_or_default().nodes {
        node.gpus.iter().for_each(|stock| tally.add(&node, stock, node.partitions[0].is_up));
    }
    assert_eq!(tally.free + tally.used + tally.unavailable, tally.total);

    let queued = text.lines().filter_map(jobs::parse_queued);
    let reasons = Vec::from_iter(queued.map(|job| in_plain_words(&job.reason)));
    let fields =
        ["JobIDRaw", "JobID", "State", "TotalCPU", "MaxRSS", "NodeList", "SubmitLine", "StdOut"];
    let mut described_jobs = job_listings::parse_queue(&text, "|");
    described_jobs.extend(job_listings::parse_accounts(&text, "|", &fields));
    for job in &described_jobs {
        assert!(job.id.covers(&job.id));
        let _ = (job.dependencies(), job.script_candidates());
        let _ = job.output_candidates(JobStream::Output, Some(&text));
    }
    let understood = [
        !described_jobs.is_empty(),
        described.time("MaxTime").is_some(),
        !groups.is_empty(),
        tally.total > 0,
        !reasons.is_empty(),
        !jobs::parse_accounted(&text).is_empty(),
        jobs::parse_shown("7", &text).is_some(),
        matches!(SbatchAnswer::parse(&text), SbatchAnswer::Accepted { .. }),
    ];
    understood.contains(&true)
}
