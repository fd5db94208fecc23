//! Tells when a new job waits for the very allocation that its caller is inside.

use crate::diagnostic::OkOrLog;
use crate::host::Environment;
use crate::record::{Run, RunState};
use crate::shape::Request;
use crate::slurm::{Allocation, Client, HeldNode, QueuedJob, variable};

/// How the caller's allocation stands in the way of a job.
pub struct Blocked {
    pub why: String,
    /// Whether the job cannot start before the allocation ends, so that waiting inside it is in vain.
    pub is_certain: bool,
}

impl Blocked {
    /// Slurm is asked only inside an allocation, and for a job that waits.
    pub fn of(run: &Run, environment: &Environment) -> Option<Self> {
        let waiting = run
            .record
            .outcome
            .scheduler_id
            .as_ref()
            .filter(|_| run.state() == RunState::Pending)?;
        let held =
            Allocation::of(environment.get(variable::JOB_ID)?, environment).ok_or_log()??;
        let client = Client::for_jobs(environment).on(run.record.cluster.as_deref());
        if client.other_cluster().is_some() || run.record.request.option("clusters").is_some() {
            return None;
        }
        let queue = client.queued_jobs().ok_or_log()?;
        let job = queue.iter().find(|job| job.id == *waiting)?;
        let (obstacle, is_certain) = match job.waits_for_nodes() {
            true => nodes_in_the_way(&held, job, &run.record.request, &client)?,
            false => {
                let is_alone = queue.iter().filter(|job| job.state.is_running()).count() == 1;
                (
                    format!("counts towards the limit {}", job.reason),
                    job.is_limit_per_user()? && is_alone,
                )
            }
        };
        let when = if is_certain { "cannot start" } else { "may not start" };
        let (id, run) = (&held.id, run.id());
        let why = format!(
            "allocation {id}, which you are in, {obstacle}, so {run} {when} until that ends"
        );
        Some(Self { why, is_certain })
    }
}

fn nodes_in_the_way(
    held: &Allocation,
    job: &QueuedJob,
    request: &Request,
    client: &Client,
) -> Option<(String, bool)> {
    let leaves_no_room = |node: &HeldNode| {
        request.whole_nodes
            || node.rest.cores < request.cores_per_node()
            || node.rest.gpus < request.gpus_per_node
            || request
                .memory
                .zip(node.rest.memory)
                .is_some_and(|(asked, rest)| asked.mebibytes() == 0 || rest < asked)
    };
    let able = client.nodes_for(&job.partition, request).ok_or_log()?;
    let taken =
        held.nodes.iter().filter(|node| able.contains(&node.name) && leaves_no_room(node)).count();
    let may_preempt = held.is_preemptible && held.partition.as_ref() != Some(&job.partition);
    let is_certain = able.len() - taken < request.nodes as usize && !may_preempt;
    let obstacle = match able.len() {
        1 => "is on the only node that could take the job".into(),
        all => format!("is on {taken} of the {all} nodes that could take the job"),
    };
    (taken > 0).then_some((obstacle, is_certain))
}
