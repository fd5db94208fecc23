//! Adds up the samples of a job's nodes as they arrive, so that none has to be kept.

use std::collections::HashMap;
use std::ops::Range;

use super::{GpuContact, GpuReading, GpuUse, Measurements, NodeSample, NodeUse, Pace};

/// Less than this share of a core is what waiting processes use to poll, for each few of them.
const POLLING: f64 = 0.01;
const POLLERS: f64 = 8.0;
/// Two ticks of the kernel's clock can fall into any sample.
const TICKS: f64 = 0.025;
/// Each program that a polling script starts reads a few pages, so only a higher rate counts.
const LEAST_READ_RATE: f64 = 65_536.0;
/// The peak of busy cores is taken over at least so many seconds, which evens out the ticks.
const PEAK_SECONDS: f64 = 2.0;
/// A driver reports the last second or so, which at first may be that of the job before.
const OTHER_JOBS_SECONDS: f64 = 2.0;
/// A node has far fewer, also when each is divided.
const MOST_GPUS: usize = 1024;

/// The measurements so far, and what is needed to add the next samples.
pub struct Tally {
    pub measurements: Measurements,
    pace: Pace,
    positions: HashMap<String, usize>,
    latest: Vec<Latest>,
    /// The end of the last interval in which anything happened on any node.
    active_until: f64,
}

/// The latest samples of one node.
#[derive(Default, Clone)]
struct Latest {
    /// The job's age when the node's sampler started.
    offset: Option<f64>,
    time: f64,
    sample: NodeSample,
    /// The time and the CPU time from which the next peak is taken.
    peak_from: (f64, f64),
    gpus: Vec<Option<(f64, GpuReading)>>,
}

impl Latest {
    /// The job's age at a sample that arrives `now`. Clocks of different nodes are never compared.
    fn time_of(&mut self, age: f64, now: f64) -> f64 {
        (*self.offset.get_or_insert((now - age).max(0.0)) + age).clamp(0.0, now)
    }
}

impl Tally {
    /// `measurements` must name the nodes. A node that it lacks only counts for whether the job is idle.
    pub fn new(measurements: Measurements, pace: Pace) -> Self {
        let hosts = measurements.nodes.iter().map(|node| node.host.clone());
        let latest = vec![Latest::default(); measurements.nodes.len()];
        Self { positions: hosts.zip(0..).collect(), measurements, pace, latest, active_until: 0.0 }
    }

    fn position(&mut self, host: &str) -> usize {
        self.positions.get(host).copied().unwrap_or_else(|| {
            self.positions.insert(host.to_owned(), self.latest.len());
            self.latest.push(Latest::default());
            self.latest.len() - 1
        })
    }

    pub fn add_node(&mut self, host: &str, sample: NodeSample, now: f64) {
        let position = self.position(host);
        let latest = &mut self.latest[position];
        let time = latest.time..latest.time_of(sample.seconds, now).max(latest.time);
        let (before, seconds) = (&latest.sample, time.end - time.start);
        let cpu = (sample.cpu_seconds - before.cpu_seconds).max(0.0);
        let read = sample.bytes_read.saturating_sub(before.bytes_read) as f64;
        let has_io =
            sample.bytes_written > before.bytes_written || read > LEAST_READ_RATE * seconds;
        let polling = POLLING * (f64::from(sample.processes) / POLLERS).max(1.0);
        let is_seen = |gpu: &Option<(f64, GpuReading)>| {
            gpu.as_ref().is_some_and(|(at, it)| it.busy.is_some() && !self.pace.is_gap(now - at))
        };
        let has_worked = |node: &NodeUse| node.gpus.iter().any(|gpu| gpu.has_worked);
        let has_gpu = sample.gpu_contact == GpuContact::Device
            || self.measurements.nodes.get(position).is_some_and(has_worked);
        let may_use_gpu = has_gpu && (latest.gpus.is_empty() || !latest.gpus.iter().all(is_seen));
        let computes =
            cpu > TICKS + polling * seconds || sample.busiest_seconds > TICKS + POLLING * seconds;
        if has_io || may_use_gpu || computes || self.pace.is_gap(seconds) {
            self.active_until = self.active_until.max(time.end);
        }
        let Measurements { nodes, timeline, seconds: lasted, outside_cpu_seconds, .. } =
            &mut self.measurements;
        if position >= nodes.len() {
            *outside_cpu_seconds += cpu;
        }
        if let Some(node) = nodes.get_mut(position) {
            *lasted = lasted.max(time.end);
            node.add(&sample, time.end);
            if has_io && cpu < seconds / 2.0 {
                node.io_seconds += seconds;
            }
            let (since, cpu_then) = latest.peak_from;
            if time.end - since >= PEAK_SECONDS {
                let cores = (sample.cpu_seconds - cpu_then) / (time.end - since);
                node.most_cores = node.most_cores.max(cores);
                latest.peak_from = (time.end, sample.cpu_seconds);
            }
            if seconds > 0.0 {
                timeline.cores.add(&time, cpu / seconds);
                sample.memory.inspect(|bytes| timeline.memory.add(&time, *bytes as f64));
                power(before.joules, sample.joules, seconds)
                    .inspect(|it| node.watts.add(*it, seconds));
            }
        }
        (latest.time, latest.sample) = (time.end, sample);
    }

    /// Adds the `readings` of a node's GPUs from the position `first` on, taken at its sampler's `age`.
    pub fn add_gpus(
        &mut self,
        host: &str,
        age: f64,
        first: usize,
        readings: Vec<GpuReading>,
        now: f64,
    ) {
        let position = self.position(host);
        let latest = &mut self.latest[position];
        let end = latest.time_of(age, now);
        for (at, reading) in (first.min(MOST_GPUS)..MOST_GPUS).zip(readings) {
            latest.gpus.resize(latest.gpus.len().max(at + 1), None);
            let before = latest.gpus[at].replace((end, reading.clone()));
            let has_worked = reading.busy > Some(0) && end > OTHER_JOBS_SECONDS;
            if has_worked {
                self.active_until = self.active_until.max(end);
            }
            let Measurements { nodes, timeline, .. } = &mut self.measurements;
            let Some(node) = nodes.get_mut(position) else { continue };
            node.gpus.resize(node.gpus.len().max(at + 1), GpuUse::default());
            let gpu = &mut node.gpus[at];
            gpu.has_worked |= has_worked;
            gpu.peak_memory = gpu.peak_memory.max(reading.memory);
            gpu.capacity = gpu.capacity.max(reading.capacity);
            gpu.most_processes = gpu.most_processes.max(reading.processes);
            gpu.pci = reading.pci.or(gpu.pci.take());
            let Some((start, before)) = before.filter(|(start, _)| end > *start) else { continue };
            let (time, seconds): (Range<f64>, _) = (start..end, end - start);
            // A counter holds across a gap, and a look at one moment does not.
            let is_recent = !self.pace.is_gap(seconds);
            let watts = match reading.joules {
                Some(_) => power(before.joules, reading.joules, seconds),
                None => reading.watts.filter(|_| is_recent),
            };
            if let Some(watts) = watts {
                gpu.watts.add(watts, seconds);
                timeline.gpu_watts.add(&time, watts);
            }
            if let Some(busy) = reading.busy.filter(|_| is_recent).map(f64::from) {
                gpu.busy.add(busy, seconds);
                gpu.seen_until = end;
                timeline.gpu_busy.add(&time, busy);
            }
            reading.memory.inspect(|bytes| timeline.gpu_memory.add(&time, *bytes as f64));
        }
    }

    /// Works out for how long the job has provably done nothing. That takes a sample of every node.
    pub fn update_quiet(&mut self) -> f64 {
        let known_until = self.latest.iter().map(|node| node.time).fold(f64::MAX, f64::min);
        let Measurements { quiet_seconds, longest_quiet_seconds, other_nodes, .. } =
            &mut self.measurements;
        let is_all_seen = *other_nodes == 0 && !self.latest.is_empty();
        *quiet_seconds = if is_all_seen { (known_until - self.active_until).max(0.0) } else { 0.0 };
        *longest_quiet_seconds = longest_quiet_seconds.max(*quiet_seconds);
        *quiet_seconds
    }

    /// The nodes that have sent a sample.
    pub fn nodes_heard(&self) -> usize {
        self.latest.iter().filter(|node| node.offset.is_some()).count()
    }
}

/// The mean power between two values of an energy counter. A counter that was reset tells nothing.
fn power(before: Option<f64>, now: Option<f64>, seconds: f64) -> Option<f64> {
    Some((now? - before?) / seconds).filter(|watts| *watts >= 0.0)
}

impl NodeUse {
    fn add(&mut self, sample: &NodeSample, time: f64) {
        (self.seconds, self.cpu_seconds) = (Some(time), sample.cpu_seconds);
        let memory = sample.memory.map(|now| now.max(sample.memory_spike));
        self.peak_memory = self.peak_memory.max(memory);
        self.memory_bound = self.memory_bound.max(sample.memory_bound).max(memory.unwrap_or(0));
        self.memory_limit = sample.memory_limit.or(self.memory_limit);
        self.most_processes = self.most_processes.max(sample.processes);
        self.gpu_contact = sample.gpu_contact;
        self.program.clone_from(&sample.program);
    }
}
