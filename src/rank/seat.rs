//! A run's part of a node that it shares with other runs: what the node offers, and how a process takes its part.

use serde::{Deserialize, Serialize};

use super::cpus::{self, CpuGrant};
use super::gpus::GpuAccess;
use super::kernel;
use super::observe::RankContext;
use crate::diagnostic::{OkOrLog, Result, console};
use crate::host::{Environment, hostname};
use crate::node::{CpuSet, GpuToken, Vendor};
use crate::place::{Core, Grant, Part, cores_by_gpu};
use crate::slurm::{seats, variable};

/// This variable holds a number that no other run on the node has at the same time.
pub(super) const LANE: &str = "SORTIE_LANE";

/// What a process finds of its job's part of a node.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Offer {
    pub host: String,
    /// This is empty if they are unknown.
    pub cores: Vec<Core>,
    pub gpus: Vec<SeatGpu>,
    vendor: Option<Vendor>,
}

/// One GPU, as its runtime and as Slurm name it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SeatGpu {
    token: GpuToken,
    number: String,
}

/// A run's part of one node.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct NodeSeat {
    host: String,
    /// This is empty where the job's CPUs are unknown.
    cpus: CpuSet,
    /// This is `None` where no run has any.
    gpus: Option<Vec<SeatGpu>>,
    vendor: Option<Vendor>,
    lane: usize,
}

fn this_node(environment: &Environment) -> String {
    environment.get(variable::NODE_NAME).map_or_else(hostname, str::to_owned)
}

impl Offer {
    pub fn here(environment: &Environment) -> Self {
        let mut offer = Self { host: this_node(environment), ..Self::default() };
        let mut tokens = Vec::new();
        if let Some(RankContext { launch, topology, cpus, access, shortfall, .. }) =
            RankContext::of(environment).ok_or_log()
        {
            let granted = access.granted(&launch, environment);
            let granted = Vec::from_iter(granted.into_iter().filter(|_| shortfall.is_none()));
            if let (CpuGrant::Common(cpus, None), None) =
                (cpus, cpus::shortfall(&topology, environment))
            {
                // Where a GPU is a slice of one, the cores are divided with no regard to them.
                let whole =
                    granted.iter().map(|(_, gpu)| topology.gpus.contains(gpu).then_some(gpu.index));
                let gpus = whole.collect::<Option<_>>().unwrap_or_default();
                offer.cores = cores_by_gpu(&topology, &Grant { cpus, gpus });
            }
            offer.vendor = access.vendor.filter(|_| !granted.is_empty());
            tokens.extend(granted.into_iter().map(|(token, _)| token));
        }
        // The runs must get different GPUs even where the node does not show them to sortie.
        let is_set = |vendor: &Vendor| environment.get(vendor.variable()).is_some();
        if tokens.is_empty() && environment.get(variable::JOB_ID).is_some() {
            offer.vendor = [Vendor::Amd, Vendor::Nvidia, Vendor::Intel].into_iter().find(is_set);
            let list = offer.vendor.and_then(|vendor| environment.get(vendor.variable()));
            tokens.extend(list.iter().flat_map(|it| it.split(',')).map(|it| GpuToken(it.into())));
        }
        let numbers = seats::gpu_numbers(environment);
        let gpu = |(at, token): (usize, GpuToken)| SeatGpu {
            number: numbers.get(at).cloned().unwrap_or(at.to_string()),
            token,
        };
        Self { gpus: tokens.into_iter().enumerate().map(gpu).collect(), ..offer }
    }

    /// Makes it hold so many cores and GPUs, which Slurm says that the job has.
    pub fn held(mut self, cores: usize, gpus: usize) -> Self {
        if self.cores.len() < cores {
            self.cores = vec![Core::default(); cores];
        }
        self.gpus.truncate(gpus);
        let unnamed =
            |at: usize| SeatGpu { token: GpuToken(at.to_string()), number: at.to_string() };
        self.gpus.extend((self.gpus.len()..gpus).map(unnamed));
        self.cores.iter_mut().for_each(|core| core.gpu = core.gpu.filter(|gpu| *gpu < gpus));
        self
    }

    /// The seat that `part` of this offer makes, with `threads` of each core.
    pub fn seat(&self, part: &Part, threads: usize) -> NodeSeat {
        let cpus =
            part.cores.iter().flat_map(|core| self.cores[*core].threads.iter().take(threads));
        let gpus = part.gpus.iter().map(|gpu| self.gpus[*gpu].clone());
        NodeSeat {
            host: self.host.clone(),
            cpus: cpus.collect(),
            gpus: (!self.gpus.is_empty()).then(|| gpus.collect()),
            vendor: self.vendor,
            lane: part.cores.first().copied().unwrap_or(0),
        }
    }
}

/// Confines this process to the one of `seats` that is on this node, and returns the environment for its
/// program. `cpus_per_task` is `None` outside Slurm.
pub fn take_seat(
    seats: &[NodeSeat],
    cpus_per_task: Option<u32>,
    inherited: &Environment,
) -> Result<Environment> {
    let (host, mut environment) = (this_node(inherited), inherited.clone());
    let Some(seat) = seats.iter().find(|seat| seat.host == host) else {
        let own = Vec::from_iter(seats.iter().map(|seat| seat.host.as_str())).join(", ");
        return Err(error!("a task was started on {host}, which other runs are using")
            .hint(format!("this run is on {own}")));
    };
    let mut cpus = Some(&seat.cpus).filter(|cpus| !cpus.is_empty());
    if let Some(Err(error)) = cpus.map(kernel::set_affinity) {
        console::warn(&error.within(format!("this run cannot have its CPUs {}", seat.cpus)));
        cpus = None;
    }
    if let Some(gpus) = &seat.gpus {
        let tokens = Vec::from_iter(gpus.iter().map(|gpu| &gpu.token));
        // A program may obey the variable of another maker, where Slurm sets them all.
        let all = Vec::from_iter(tokens.iter().map(|token| token.0.as_str())).join(",");
        seats::gpu_variables(inherited).into_iter().for_each(|name| environment.set(name, &all));
        let access = GpuAccess { vendor: seat.vendor, ..GpuAccess::default() };
        let settings = access.visibility(&tokens, inherited);
        settings.into_iter().for_each(|(name, value)| environment.set(name, value));
    }
    if let Some(each) = cpus_per_task {
        let numbers =
            seat.gpus.as_ref().map(|it| Vec::from_iter(it.iter().map(|it| it.number.clone())));
        seats::describe_seat((cpus.map(CpuSet::len), each), numbers.as_deref(), &mut environment);
    }
    environment.set(LANE, seat.lane.to_string());
    Ok(environment)
}
