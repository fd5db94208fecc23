//! Jobs of known behaviour, sampled as a real one is. Each rule has a case that fires and a healthy one.

use super::*;
use crate::diagnostic::Finding;
use crate::shape::{JobHost, Request, TimeLimit};

const GIB: u64 = 1 << 30;

/// What a node does at one moment.
#[derive(Clone, Default)]
struct Load {
    cores: f64,
    memory: u64,
    /// The bytes written in a second.
    written: u64,
    processes: u32,
    contact: GpuContact,
    gpus: Vec<GpuReading>,
    is_silent: bool,
}

fn working(cores: f64) -> Load {
    Load { cores, memory: GIB, processes: 1, contact: GpuContact::None, ..Load::default() }
}

fn with_gpus(cores: f64, busy: &[u32]) -> Load {
    let gpu =
        |busy: &u32| GpuReading { busy: Some(*busy), watts: Some(100.0), ..Default::default() };
    Load { contact: GpuContact::Device, gpus: busy.iter().map(gpu).collect(), ..working(cores) }
}

/// Each node has 8 cores and 16 GiB.
struct Job {
    request: Request,
    is_running: bool,
    is_script: bool,
}

fn job(nodes: u32) -> Job {
    let (ranks, ranks_per_node, cores_per_rank) = (nodes, 1, 8);
    let request = Request { nodes, ranks, ranks_per_node, cores_per_rank, ..Request::default() };
    Job { request, is_running: false, is_script: false }
}

impl Job {
    fn with(mut self, change: impl FnOnce(&mut Request)) -> Self {
        change(&mut self.request);
        self
    }

    /// `load` gives what a node does at a time.
    fn measure(&self, seconds: f64, load: impl Fn(usize, f64) -> Load) -> Measurements {
        let node = |number| NodeUse {
            host: format!("n{number}"),
            cores: 8,
            memory_limit: Some(16 * GIB),
            gpus: vec![GpuUse::default(); self.request.gpus_per_node as usize],
            ..NodeUse::default()
        };
        let nodes = Vec::from_iter((0..self.request.nodes).map(node));
        let (pace, mut samples) =
            (Pace::new(nodes.len(), None), vec![NodeSample::default(); nodes.len()]);
        let mut tally = Tally::new(
            Measurements { nodes, earlier_joules: Some(0.0), ..Default::default() },
            pace,
        );
        let mut time = 0.0;
        while samples[0].seconds < seconds {
            for (number, sample) in samples.iter_mut().enumerate() {
                let (now, lasted, host) =
                    (load(number, time), time - sample.seconds, format!("n{number}"));
                sample.seconds = time;
                sample.cpu_seconds += now.cores * lasted;
                sample.bytes_written += (now.written as f64 * lasted) as u64;
                (sample.processes, sample.gpu_contact) = (now.processes, now.contact);
                sample.memory = (now.processes > 0).then_some(now.memory);
                sample.program = Some("solve".into());
                if !now.is_silent {
                    tally.add_gpus(&host, time, 0, now.gpus, time);
                    tally.add_node(&host, sample.clone(), time);
                }
            }
            tally.update_quiet();
            time = (time + pace.pause(time).as_secs_f64()).min(seconds);
        }
        tally.measurements
    }

    fn findings(&self, seconds: f64, load: impl Fn(usize, f64) -> Load) -> Vec<Finding> {
        self.measure(seconds, load).findings(&UsageContext {
            request: &self.request,
            host: JobHost::Batch,
            is_script: self.is_script,
            is_task: false,
            is_running: self.is_running,
            is_complete: !self.is_running,
            ranks_share_gpu: false,
            stop_if_idle: None,
            was_stopped: false,
        })
    }

    /// Asserts that just `rule` fires, and that its message and fix hold all `words`.
    #[track_caller]
    fn draws(&self, seconds: f64, load: impl Fn(usize, f64) -> Load, rule: &str, words: &[&str]) {
        let findings = self.findings(seconds, load);
        assert_eq!(
            Vec::from_iter(findings.iter().map(|it| it.rule.as_str())),
            [rule],
            "{findings:#?}"
        );
        let text = format!("{}\n{}", findings[0].message, findings[0].fix);
        assert!(words.iter().all(|word| text.contains(word)), "{text}");
    }

    #[track_caller]
    fn is_healthy(&self, seconds: f64, load: impl Fn(usize, f64) -> Load) {
        assert_eq!(self.findings(seconds, load), []);
    }
}

fn gpu_job(nodes: u32, ranks: u32) -> Job {
    job(nodes)
        .with(|it| (it.gpus_per_node, it.ranks_per_node, it.cores_per_rank) = (4, ranks, 8 / ranks))
}

#[test]
fn an_idle_gpu_is_named_from_one_minute_with_its_cause() {
    let without_code = |_, _| Load { contact: GpuContact::None, ..with_gpus(1.0, &[0; 4]) };
    gpu_job(1, 4).is_healthy(55.0, without_code);
    let words = ["all its 4 GPUs", "`solve` ran no GPU code", "--gpus-per-rank 0", "0.1 GPU-hours"];
    gpu_job(1, 4).draws(90.0, without_code, "idle-gpu", &words);
    let on_first = |processes| {
        move |_, _| {
            let mut load = Load { processes: 4, ..with_gpus(4.0, &[99, 0, 0, 0]) };
            load.gpus[0].processes = processes;
            load
        }
    };
    let words =
        ["6 of its 8 GPUs", "4 processes all chose GPU 0", "sortie bind", "--gpus-per-node 1"];
    gpu_job(2, 4).draws(90.0, on_first(Some(4)), "idle-gpu", &words);
    gpu_job(1, 4).draws(90.0, on_first(None), "idle-gpu", &["most likely"]);
    gpu_job(1, 1).draws(90.0, on_first(Some(1)), "idle-gpu", &["used GPU 0 alone"]);
    // The job before left the GPUs busy for a moment.
    let after_other = |_, time| with_gpus(1.0, &[if time < 1.0 { 100 } else { 0 }; 4]);
    gpu_job(1, 4).draws(90.0, after_other, "idle-gpu", &[]);
}

#[test]
fn gpus_that_work_or_cannot_be_read_draw_nothing() {
    gpu_job(2, 4).is_healthy(3600.0, |_, _| with_gpus(0.001, &[90, 12, 100, 5]));
    gpu_job(1, 4)
        .is_healthy(200.0, |_, time| with_gpus(1.0, &[if time > 180.0 { 50 } else { 0 }; 4]));
    let unread = |_, _| Load { gpus: vec![GpuReading::default(); 4], ..with_gpus(0.0, &[]) };
    gpu_job(2, 4).is_healthy(3600.0, unread);
    let unseen = |node, time| Load {
        contact: GpuContact::None,
        ..if time < 9.0 { with_gpus(0.0, &[99; 4]) } else { unread(node, time) }
    };
    gpu_job(1, 4).is_healthy(3600.0, unseen);
    // The driver has hung, late or after a few samples.
    gpu_job(1, 4)
        .is_healthy(1000.0, |_, time| with_gpus(1.0, if time < 700.0 { &[0; 4] } else { &[] }));
    gpu_job(1, 4)
        .is_healthy(3600.0, |_, time| with_gpus(0.0, if time < 9.0 { &[0; 4] } else { &[] }));
}

#[test]
fn a_node_without_work_is_named() {
    let on_first = |node, _| if node == 0 { working(8.0) } else { Load::default() };
    job(3).is_healthy(280.0, on_first);
    job(3).draws(
        1800.0,
        on_first,
        "idle-node",
        &["n[1-2]", "nothing was started", "--nodes 1", "1 node-hours"],
    );
    let writer = Load { written: 1 << 20, ..working(0.01) };
    job(2).is_healthy(1800.0, |node, _| if node == 0 { working(8.0) } else { writer.clone() });
    job(2).is_healthy(1800.0, |node, _| Load { is_silent: node == 1, ..on_first(node, 0.0) });
}

#[test]
fn cores_are_idle_only_if_no_phase_uses_them() {
    let words = ["2 of its 8 cores", "--cores-per-rank 2", "3 core-hours"];
    job(1).draws(1800.0, |_, _| working(2.0), "idle-cores", &words);
    let of_ranks = || job(1).with(|it| (it.ranks_per_node, it.cores_per_rank) = (8, 1));
    of_ranks().draws(
        1800.0,
        |_, _| working(1.0),
        "idle-cores",
        &["`--nodes 1 --ranks-per-node 1`"],
    );
    let large = |_, _| Load { memory: 8 * GIB, ..working(1.0) };
    job(1).draws(1800.0, large, "idle-cores", &["`--cores-per-rank 1 --memory 10G`"]);
    let directives = ["`#SBATCH --cpus-per-task=1 --mem=10G` in place of any --mem-per-cpu"];
    Job { is_script: true, ..job(1) }.draws(1800.0, large, "idle-cores", &directives);
    job(1).is_healthy(280.0, |_, _| working(1.0));
    job(1).is_healthy(1800.0, |_, _| working(7.5));
    let writing = Load { written: 100, processes: 8, ..working(0.005) };
    job(1).is_healthy(3600.0, |_, time| if time < 60.0 { working(8.0) } else { writing.clone() });
    of_ranks().is_healthy(3600.0, |_, _| writing.clone());
}

#[test]
fn memory_and_time_are_set_against_the_request() {
    let holding = |memory| {
        move |node, _| Load { memory: if node == 1 { memory } else { GIB }, ..working(8.0) }
    };
    job(2).draws(
        400.0,
        holding(15 * GIB),
        "memory-near-limit",
        &["15G of the 16G", "n1", "--memory 20G"],
    );
    let asking = |minutes: u64| {
        job(2).with(|it| {
            (it.memory, it.time) = ("16G".parse().ok(), Some(TimeLimit::from_seconds(60 * minutes)))
        })
    };
    asking(40).is_healthy(1800.0, holding(13 * GIB));
    asking(40).draws(
        1800.0,
        holding(4 * GIB),
        "oversized-request",
        &["`--memory 5G`", "frees 11G"],
    );
    asking(240).draws(1800.0, holding(13 * GIB), "oversized-request", &["`--time 40m`"]);
    asking(240).is_healthy(200.0, holding(GIB));
    Job { is_running: true, ..asking(240) }.is_healthy(1800.0, holding(GIB));
    job(2).is_healthy(1800.0, holding(GIB));
}

#[test]
fn a_job_has_stalled_only_if_nothing_happens_anywhere() {
    let pause = |from: f64, to: f64| {
        move |_, time| working(if (from..to).contains(&time) { 0.002 } else { 8.0 })
    };
    job(2).draws(1000.0, pause(600.0, 1e9), "stalled", &["in its last 6m", "stop_if_idle"]);
    job(2).draws(1000.0, pause(100.0, 600.0), "stalled", &["on end"]);
    job(2).is_healthy(1000.0, pause(800.0, 1e9));
    job(2).is_healthy(36_000.0, pause(100.0, 600.0));
    let written = |node, time| Load { written: node as u64, ..pause(60.0, 1e9)(node, time) };
    job(2).is_healthy(3600.0, written);
    job(2).is_healthy(1000.0, |node, time| Load {
        is_silent: node == 1 && time > 50.0,
        ..pause(60.0, 1e9)(node, time)
    });
}

#[test]
fn the_figures_are_those_of_the_load_or_unknown() {
    let load = |node, _| Load {
        memory: (1 + node as u64) * GIB,
        ..with_gpus(2.0 + 2.0 * node as f64, &[80, 0, 0, 0])
    };
    let usage = gpu_job(2, 4).measure(1000.0, load).usage();
    assert_eq!((usage.cpu_percent, usage.peak_memory), (Some(37.5), Some(2 * GIB)));
    assert_eq!((usage.energy_joules, usage.energy_of), (Some(8e5), Some(EnergySource::Gpus)));
    assert_eq!((usage.gpus[4].busy_percent, usage.gpus[5].busy_percent), (Some(80.0), Some(0.0)));
    let half = gpu_job(2, 4)
        .measure(1000.0, |node, time| Load { is_silent: node == 1, ..load(node, time) })
        .usage();
    assert_eq!((half.cpu_percent, half.peak_memory, half.energy_joules), (None, None, None));
    assert_eq!(
        (half.gpus.len(), half.gpus[4].busy_percent, half.sampled_nodes),
        (8, None, Some(1))
    );
}

#[test]
fn a_week_is_stored_in_as_little_as_an_hour() {
    let load = |_, time: f64| with_gpus(time.sin().abs() * 8.0, &[time as u32 % 100; 4]);
    let [hour, week] = [3600.0, 604_800.0].map(|seconds| gpu_job(1, 4).measure(seconds, load));
    let size = |it: &Measurements| serde_json::to_vec(it).unwrap().len();
    assert!(size(&week) < 2 * size(&hour) && size(&week) < 200_000, "{} bytes", size(&week));
    let mean = week.timeline.cores.means(1)[0].unwrap();
    assert!((mean / week.nodes[0].busy_cores(week.seconds).unwrap() - 1.0).abs() < 1e-3);
}
