//! The variables through which the ranks of PyTorch and JAX find each other.

use std::net::{Ipv4Addr, TcpListener};
use std::ops::Range;

use super::RankIdentity;
use super::seat::LANE;
use crate::diagnostic::{Error, OkOrLog, Result};
use crate::host::{Digest, Environment};
use crate::shape::Framework;
use crate::slurm::{hostlist, variable};

/// These ports lie above those of `sortie where`, and below those of outgoing connections.
const PORTS: Range<u16> = 30010..32768;
/// This is more than a node has cores, and leaves five ports for each.
const LANES: u64 = 512;
const ADDRESS: &str = "MASTER_ADDR";
const PORT: &str = "MASTER_PORT";
/// Lightning takes a job of such a name for a shell, and starts ranks of its own in each task.
const NAMES_OF_SHELLS: [&str; 2] = ["bash", "interactive"];

/// The ports in the order in which a launch tries them. Jobs that start together begin at different
/// ones, since none of them listens before its imports are done.
fn ports(environment: &Environment, seed: u64) -> impl Iterator<Item = u16> + use<> {
    let job = environment.get(variable::JOB_ID).and_then(|id| id.parse::<u64>().ok());
    let size = PORTS.len() as u64;
    // The factor and the number of ports have no common divisor.
    let first = (job.unwrap_or(0) % size * 37 + seed % size) % size;
    (0..size).map(move |step| PORTS.start + ((first + step) % size) as u16)
}

/// A port on which nothing of this node listens. `run` tells apart the runs that share one job.
pub fn free_port(environment: &Environment, run: Option<&str>) -> Result<u16> {
    let digest = run.map(|run| Digest::default().add(run).short());
    let seed = digest.and_then(|digits| u64::from_str_radix(&digits, 16).ok());
    let is_free = |port: &u16| TcpListener::bind((Ipv4Addr::UNSPECIFIED, *port)).is_ok();
    // Runs that go side by side start together, so each tries only ports that no other does.
    let lane = environment.get(LANE).and_then(|lane| lane.parse::<u64>().ok());
    let (seed, stride) = lane.map_or((seed.unwrap_or(0), 1), |lane| (lane % LANES, LANES));
    ports(environment, seed).step_by(stride as usize).find(is_free).ok_or_else(|| {
        Error::new("this node has no free port for the ranks to meet at")
            .hint(format!("set {PORT} in the job's `env`"))
    })
}

/// What the rank is to set. `gpus` are its own among those that it sees.
pub(super) fn variables(
    framework: Framework,
    launch: &RankIdentity,
    gpus: Range<usize>,
    environment: &Environment,
) -> Vec<(String, String)> {
    let RankIdentity { rank, ranks, local_rank, local_ranks, .. } = *launch;
    let address =
        environment.get(ADDRESS).map_or_else(|| first_node(launch, environment), Into::into);
    let port = environment.get(PORT).map_or_else(|| agreed_port(launch, environment), Into::into);
    let node = environment.get(variable::NODEID).filter(|_| launch.is_srun());
    let node = node.and_then(|it| it.parse().ok()).unwrap_or(rank / local_ranks);
    let numbers = [
        ("RANK", rank),
        ("WORLD_SIZE", ranks),
        ("LOCAL_RANK", local_rank),
        ("LOCAL_WORLD_SIZE", local_ranks),
        ("GROUP_RANK", node),
        ("NODE_RANK", node),
    ];
    let mut all = Vec::from_iter(numbers.map(|(name, number)| (name, number.to_string())));
    let mut defaults = vec![(ADDRESS, address.clone()), (PORT, port.clone())];
    if framework == Framework::Jax {
        defaults.push(("JAX_COORDINATOR_ADDRESS", format!("{address}:{port}")));
        let own = Vec::from_iter(gpus.map(|gpu| gpu.to_string())).join(",");
        defaults.extend((!own.is_empty()).then_some(("JAX_LOCAL_DEVICE_IDS", own)));
    } else if launch.is_srun() {
        defaults.push((variable::NTASKS_PER_NODE, local_ranks.to_string()));
        let name = environment.get(variable::JOB_NAME).filter(|it| NAMES_OF_SHELLS.contains(it));
        all.extend(name.filter(|_| ranks > 1).map(|it| (variable::JOB_NAME, format!("{it}-step"))));
    }
    all.extend(defaults.into_iter().filter(|(name, _)| environment.get(name).is_none()));
    all.into_iter().map(|(name, value)| (name.to_owned(), value)).collect()
}

fn first_node(launch: &RankIdentity, environment: &Environment) -> String {
    let list = if launch.is_srun() { variable::STEP_NODELIST } else { variable::JOB_NODELIST };
    let nodes = environment.get(list).filter(|_| launch.ranks > launch.local_ranks);
    let nodes = nodes.and_then(|list| hostlist::expand(list).ok_or_log());
    nodes.into_iter().flatten().next().unwrap_or(Ipv4Addr::LOCALHOST.to_string())
}

/// The port that all ranks of a launch arrive at without asking each other.
fn agreed_port(launch: &RankIdentity, environment: &Environment) -> String {
    let step = environment.get(variable::STEP_ID).filter(|_| launch.is_srun());
    let seed = step.and_then(|id| id.parse().ok()).unwrap_or_else(|| {
        // Outside Slurm, the ranks have one parent.
        let is_alone = environment.get(variable::JOB_ID).is_none();
        if is_alone { std::os::unix::process::parent_id().into() } else { 0 }
    });
    let free = (launch.ranks == 1).then(|| free_port(environment, None).ok_or_log()).flatten();
    free.or(ports(environment, seed).next()).unwrap_or(PORTS.start).to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn jobs_begin_at_different_ports_and_pass_over_a_taken_one() {
        let of_job = |id: u32| crate::rank::variables(&format!("SLURM_JOB_ID={id}"));
        let firsts = (0..2000).filter_map(|id| ports(&of_job(7_000_000 + id), 0).next());
        assert_eq!(std::collections::HashSet::<u16>::from_iter(firsts).len(), 2000);
        let first = free_port(&of_job(4321), None).unwrap();
        let _taken = TcpListener::bind((Ipv4Addr::LOCALHOST, first));
        assert_ne!(free_port(&of_job(4321), None).unwrap(), first);
    }
}
