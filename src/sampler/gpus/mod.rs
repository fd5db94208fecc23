//! Samples the GPUs that a job holds on one node. That has a thread of its own, since a driver can hang or crash.

mod amd;
mod crashes;
mod nvml;

use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::Assignment;
use super::node::{node_name, send};
use crate::diagnostic::OkOrLog;
use crate::host::Environment;
use crate::node::{Gpu, GpuIndex, GpuToken, Sysfs, Vendor};
use crate::slurm::sampling::granted_gpus;
use crate::usage::{GpuReading, Message};
use amd::AmdGpus;
use nvml::Nvml;

/// The readings of so many GPUs fit into one of srun's lines.
const IN_A_LINE: usize = 4;
const LONGEST_LAST_SAMPLE: Duration = Duration::from_millis(500);
/// Finding the processes on each GPU is slow, and is needed only to explain an idle one.
const SAMPLES_PER_COUNT: u64 = 8;

/// Which of a node's GPUs are the run's.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum GpuChoice {
    None,
    /// Those that Slurm has granted.
    Granted,
    /// As `Granted`, or all where Slurm does not hand out GPUs and the job has the whole node.
    GrantedOrAll,
    /// So many of the visible ones, as `sortie bind` takes them.
    First(u32),
}

/// The thread that reads the GPUs.
pub struct GpuSampler {
    processes: Arc<Mutex<Vec<i32>>>,
    /// Each is closed to tell the other side of the end.
    running: Sender<()>,
    finished: Receiver<()>,
}

enum Driver {
    Amd(AmdGpus),
    Nvidia(Nvml),
}

impl GpuSampler {
    pub fn start(assignment: &Assignment, began: Instant, environment: &Environment) -> Self {
        let ((running, is_running), (finishing, finished)) = (channel(), channel());
        let processes = Arc::new(Mutex::new(Vec::new()));
        let (choice, pace, environment) = (assignment.gpus, assignment.pace, environment.clone());
        let of_job = Arc::clone(&processes);
        let sample = move || {
            let _finishing: Sender<()> = finishing;
            let Some((driver, held)) = Driver::open(choice, &environment) else { return };
            let (host, mut is_last) = (node_name(&environment), false);
            let mut earlier: Vec<GpuReading> = Vec::new();
            for number in 0.. {
                let has_idle_gpu = earlier.iter().any(|reading| reading.busy == Some(0));
                let is_counted =
                    has_idle_gpu && number % SAMPLES_PER_COUNT == SAMPLES_PER_COUNT - 1;
                let pids = of_job.lock().ok().filter(|_| is_counted).map(|pids| pids.clone());
                let mut readings =
                    Vec::from_iter(held.iter().map(|it| driver.read(*it, &held, pids.as_deref())));
                if is_last {
                    readings
                        .iter_mut()
                        .zip(&earlier)
                        .for_each(|(last, before)| carry_on(last, before));
                }
                let age = began.elapsed().as_secs_f64();
                for (at, some) in readings.chunks(IN_A_LINE).enumerate() {
                    send(&Message::Gpus(host.clone(), age, at * IN_A_LINE, some.to_vec()));
                }
                if is_last {
                    return;
                }
                earlier = readings;
                is_last =
                    is_running.recv_timeout(pace.pause(age)) != Err(RecvTimeoutError::Timeout);
            }
        };
        std::thread::Builder::new().spawn(sample).ok_or_log();
        Self { processes, running, finished }
    }

    pub fn note_processes(&self, pids: Vec<i32>) {
        if let Ok(mut known) = self.processes.lock() {
            *known = pids;
        }
    }

    /// Waits a moment for a last sample.
    pub fn finish(self) {
        drop(self.running);
        self.finished.recv_timeout(LONGEST_LAST_SAMPLE).ok();
    }
}

/// The `last` look comes after the program's end, and yet stands for the time since the look `before`.
/// That may be a sixth of a short run, which must not pass for idle.
fn carry_on(last: &mut GpuReading, before: &GpuReading) {
    last.busy = last.busy.max(before.busy);
    last.watts = last.watts.into_iter().chain(before.watts).reduce(f64::max);
}

impl Driver {
    /// Returns the position of each of the run's GPUs among the driver's, or `None` for a part of a GPU.
    fn open(choice: GpuChoice, environment: &Environment) -> Option<(Self, Vec<Option<usize>>)> {
        let granted = granted_gpus(environment);
        let most = match (choice, &granted) {
            (GpuChoice::None, _) | (GpuChoice::Granted, None) => return None,
            (GpuChoice::First(number), _) => number as usize,
            (_, Some((number, _))) => *number,
            (GpuChoice::GrantedOrAll, None) => usize::MAX,
        };
        let (driver, vendor) = match AmdGpus::find(&Sysfs::of(environment)) {
            // A processor's own graphics may stand beside NVIDIA's GPUs.
            Some(amd) if !Sysfs::of(environment).has_nvidia_driver() => {
                (Self::Amd(amd), Vendor::Amd)
            }
            _ => {
                crashes::confine_to_threads();
                (Self::Nvidia(Nvml::open().ok_or_log()?), Vendor::Nvidia)
            }
        };
        let uuids = match &driver {
            Self::Amd(amd) => amd.uuids(),
            Self::Nvidia(nvml) => nvml.uuids(),
        };
        let gpu = |(uuid, index)| Gpu {
            index: GpuIndex(index),
            uuid,
            vendor: Some(vendor),
            ..Gpu::default()
        };
        let within = Vec::from_iter(uuids.into_iter().zip(0..).map(gpu));
        let position = |gpu: &Gpu| within.iter().position(|whole| whole == gpu);
        let is_granted = !matches!(choice, GpuChoice::First(_));
        // Slurm sets the outermost filter, and the job holds what that leaves, whatever the others hide.
        let mut filters = vendor.filters_in(environment);
        filters.truncate(if is_granted { 1 } else { usize::MAX });
        let select = |offered: Vec<Gpu>, (_, tokens): &(_, &str)| {
            GpuToken::select(tokens, &offered).into_iter().map(|(_, gpu)| gpu).collect()
        };
        let mut held: Vec<_> = match granted.filter(|_| is_granted && filters.is_empty()) {
            Some((_, indices)) if within.len() > most => {
                indices.into_iter().map(|at| (at < within.len()).then_some(at)).collect()
            }
            // Slurm's cgroup shows the job only its own GPUs, and then its variables count from 0.
            _ => filters.iter().fold(within.clone(), select).iter().map(position).collect(),
        };
        held.truncate(most);
        Some((driver, held))
    }

    /// Given the job's `processes`, it also counts those on the GPU.
    fn read(
        &self,
        position: Option<usize>,
        held: &[Option<usize>],
        processes: Option<&[i32]>,
    ) -> GpuReading {
        match (self, position) {
            (_, None) => GpuReading::default(),
            (Self::Amd(amd), Some(at)) => amd.read(at, held, processes),
            (Self::Nvidia(nvml), Some(at)) => nvml.read(at, processes.is_some()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_look_keeps_the_load_of_a_program_that_has_ended() {
        let look = |busy, watts, joules| GpuReading {
            busy: Some(busy),
            watts: Some(watts),
            joules: Some(joules),
            ..GpuReading::default()
        };
        let [mut ended, mut began_late] = [look(0, 90.0, 2.0), look(80, 400.0, 2.0)];
        carry_on(&mut ended, &look(95, 500.0, 1.0));
        carry_on(&mut began_late, &look(0, 90.0, 1.0));
        assert_eq!([ended, began_late], [look(95, 500.0, 2.0), look(80, 400.0, 2.0)]);
    }
}
