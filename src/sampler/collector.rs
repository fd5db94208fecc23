//! The collector on a job's first node: `sortie supervise collect`.

use std::collections::BTreeMap;
use std::io::{self, PipeReader, Read, Write};
use std::os::fd::AsFd;
use std::path::Path;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::gpus::GpuChoice;
use super::node::node_name;
use super::source::Source;
use super::step::{Step, StepStatus};
use super::{Assignment, holdings, order, stacks};
use crate::diagnostic::{OkOrLog, Result};
use crate::host::procfs::Stat;
use crate::host::{Command, Environment, Readers, files, ignore_signals, own_program};
use crate::job::names;
use crate::record::{Events, Note, Run};
use crate::slurm::sampling::{STEP_DAEMON, SamplerStep, is_heterogeneous};
use crate::slurm::{Allocation, inherited, variable};
use crate::usage::{Measurements, Message, Pace, Tally};

/// The longest wait for the last samples, which the job pays for.
pub const LONGEST_END: Duration = Duration::from_secs(3);
/// The longest wait at the end for a controller that has still not said what the job holds.
const LONGEST_INQUIRY: Duration = Duration::from_secs(1);
/// A script may take its first step for number 0, so the samplers' step comes after that. These are the
/// least and the most that it waits. The counters run from the start, so little is missed.
const SCRIPTS_LEAD: (f64, f64) = (2.0, 15.0);
const MOST_DESCRIBED: usize = 16 << 20;

struct Collector<'a> {
    run: Run,
    environment: &'a Environment,
    began: Instant,
    assignment: Assignment,
    tally: Tally,
    own_node: Option<Source>,
    steps: Vec<Step>,
    /// The thread that asks Slurm what the job holds, and how the samplers' step can be started.
    inquiry: Option<JoinHandle<(Option<Allocation>, bool)>>,
    /// Whether this node's sampler has seen the job start a step.
    has_launched: bool,
    next_write: f64,
    stop: Stop,
}

/// How far `stop_if_idle` has come.
enum Stop {
    NotDue,
    /// The nodes send their lines until all are done, or the time is up.
    Describing {
        lines: BTreeMap<String, String>,
        bytes: usize,
        done: usize,
        until: Instant,
    },
    Ordered,
}

/// Collects the samples of the run in `dir` until stdin ends. `script` is the run's topmost process.
pub fn collect(dir: &Path, script: i32, environment: &Environment) -> Result<()> {
    ignore_signals();
    // KILL may follow TERM, so what is known is written at once.
    let (mut signals, writer) = io::pipe()?;
    signal_hook::low_level::pipe::register(libc::SIGTERM, writer)?;
    let mut collector = Collector::start(Run::open(dir)?, script, environment)?;
    while collector.wait(Some(&mut signals), collector.pause()) {
        collector.take_answer();
        collector.start_steps();
        collector.stop_if_idle();
        if collector.age() >= collector.next_write {
            collector.write();
        }
    }
    Ok(io::stdout().write_all(&[collector.finish().0, b'\n'])?)
}

impl<'a> Collector<'a> {
    fn start(run: Run, script: i32, environment: &'a Environment) -> Result<Self> {
        let (record, this_node) = (&run.record, node_name(environment));
        let job = environment.get(variable::JOB_ID).filter(|_| record.scheduler.is_under_slurm());
        let nodes = holdings::as_requested(record, &this_node, environment);
        let (asked, is_here) =
            (record.request.gpus_per_node, nodes.iter().any(|it| it.host == this_node));
        let pace = Pace::new(nodes.len(), record.stop_if_idle.map(|limit| limit.seconds()));
        // In a pack, or when someone runs `job.sh` by hand, the job has other processes than the run's.
        let parent = Stat::of(script).and_then(|script| Stat::of(script.parent));
        let is_whole_job = !inherited::is_in_step(environment)
            && record.pack.is_none()
            && parent.is_none_or(|it| it.name == STEP_DAEMON);
        let assignment = Assignment {
            job: job.map(str::to_owned),
            is_part_of_job: record.script.is_none()
                && (!record.scheduler.is_batch() || !is_whole_job),
            script_and_collector: None,
            gpus: match job {
                None if record.script.is_some() => GpuChoice::First(u32::MAX),
                _ if asked == 0 && (record.side_by_side || !record.scheduler.is_batch()) => {
                    GpuChoice::None
                }
                None => GpuChoice::First(asked),
                Some(_) if asked > 0 && record.request.whole_nodes => GpuChoice::GrantedOrAll,
                Some(_) => GpuChoice::Granted,
            },
            pace,
        };
        // In an allocation the step samples all nodes, since the caller's own step may see only some GPUs.
        let is_outside = record.scheduler.is_allocation() && !record.side_by_side;
        let own_node = (!is_outside || !is_here).then(|| Assignment {
            script_and_collector: Some((script, std::process::id() as i32)),
            gpus: if is_here { assignment.gpus } else { GpuChoice::None },
            ..assignment.clone()
        });
        let own_node = own_node
            .map(|it| Source::start(Command::new(own_program()?, environment).args(words(&it))));
        let needs_step = is_outside || nodes.len() > 1;
        let inquiry = job.filter(|_| needs_step || !record.side_by_side).map(|job| {
            let (job, environment) = (job.to_owned(), environment.clone());
            let ask = move || {
                let can_overlap = needs_step && SamplerStep::is_possible(&environment);
                (Allocation::of(&job, &environment).ok_or_log().flatten(), can_overlap)
            };
            std::thread::Builder::new().spawn(ask)
        });
        let events = Events::read(&run.dir);
        let own_job = events.attempts.last().map(|attempt| attempt.job.clone());
        let attempt = events.of_job(own_job.as_deref()).started();
        let earlier = || Measurements::read(&run.dir, attempt - 1)?.usage().energy_joules;
        let others = (record.request.nodes as usize).saturating_sub(nodes.len());
        let measurements = Measurements {
            attempt,
            other_nodes: if is_heterogeneous(environment) { others } else { 0 },
            nodes,
            earlier_joules: if attempt > 1 { earlier() } else { Some(0.0) },
            ..Measurements::default()
        };
        Ok(Self {
            has_launched: run.record.script.is_none(),
            run,
            environment,
            began: Instant::now(),
            assignment,
            tally: Tally::new(measurements, pace),
            own_node: own_node.transpose()?,
            steps: Vec::new(),
            inquiry: inquiry.transpose()?,
            next_write: 1.0,
            stop: Stop::NotDue,
        })
    }

    fn age(&self) -> f64 {
        self.began.elapsed().as_secs_f64()
    }

    /// Samples end the wait too, so it is short only while something else is awaited.
    fn pause(&self) -> Duration {
        match (&self.inquiry, &self.stop) {
            (Some(_), _) => Duration::from_millis(10) + self.began.elapsed() / 10,
            (None, Stop::Describing { .. }) => Duration::from_secs(1),
            _ if self.steps.iter().any(Step::is_to_be_started) => Duration::from_millis(500),
            _ => Duration::from_secs_f64((self.next_write - self.age()).max(0.1)),
        }
    }

    /// Reads what arrives within `pause`. Given `signals`, it returns false once the job's work has ended.
    fn wait(&mut self, signals: Option<&mut PipeReader>, pause: Duration) -> bool {
        let stdin = io::stdin();
        let of_monitor = signals.iter().flat_map(|signals| [signals.as_fd(), stdin.as_fd()]);
        let files = self.sources().filter_map(|source| source.output()).chain(of_monitor);
        let mut watched =
            Vec::from_iter(files.map(|file| PollFd::from_borrowed_fd(file, PollFlags::IN)));
        poll(&mut watched, Timespec::try_from(pause).ok().as_ref()).ok_or_log();
        let mut answers =
            Vec::from_iter(watched.iter().map(|it| !it.revents().is_empty())).into_iter();
        let mut is_ready = || answers.next() == Some(true);
        let ready = self.sources_mut().filter(|source| source.output().is_some() && is_ready());
        for message in Vec::from_iter(ready.flat_map(Source::read)) {
            self.take(message);
        }
        let (is_signalled, has_ended) = (is_ready(), is_ready());
        if let Some(signals) = signals.filter(|_| is_signalled) {
            signals.read(&mut [0; 64]).ok_or_log();
            self.write();
        }
        !has_ended
    }

    fn take(&mut self, message: Message) {
        let now = self.age();
        match (message, &mut self.stop) {
            (Message::Node(host, sample), _) => {
                self.has_launched |= sample.has_launcher;
                self.tally.add_node(&host, sample, now);
            }
            (Message::Gpus(host, age, first, readings), _) => {
                self.tally.add_gpus(&host, age, first, readings, now)
            }
            (Message::State(host, line), Stop::Describing { lines, bytes, .. })
                if *bytes < MOST_DESCRIBED =>
            {
                *bytes += line.len() + 1;
                *lines.entry(host).or_default() += &(line + "\n");
            }
            (Message::Described(_), Stop::Describing { done, .. }) => *done += 1,
            _ => {}
        }
    }

    fn take_answer(&mut self) {
        let Some(Ok((granted, can_overlap))) =
            self.inquiry.take_if(|it| it.is_finished()).map(JoinHandle::join)
        else {
            return;
        };
        let nodes = &mut self.tally.measurements.nodes;
        granted.iter().for_each(|granted| holdings::take_grant(nodes, &self.run.record, granted));
        if can_overlap && let Some(program) = own_program().ok_or_log() {
            let sampled = self.own_node.as_ref().map(|_| node_name(self.environment));
            let hosts = nodes.iter().map(|node| node.host.as_str());
            let hosts = Vec::from_iter(hosts.filter(|host| Some(*host) != sampled.as_deref()));
            let with_task = |srun: Command| srun.arg(&program).args(words(&self.assignment));
            let step = |step: SamplerStep| {
                Step::new(step.commands(self.environment).into_iter().map(with_task).collect())
            };
            self.steps =
                SamplerStep::reaching(&hosts, granted.as_ref()).into_iter().map(step).collect();
        }
    }

    fn start_steps(&mut self) {
        let (least, most) =
            if self.run.record.script.is_some() { SCRIPTS_LEAD } else { (0.0, 0.0) };
        if self.age() >= if self.has_launched { least } else { most } {
            self.steps.iter_mut().for_each(Step::keep_going);
        }
    }

    fn sources(&self) -> impl Iterator<Item = &Source> {
        self.own_node.iter().chain(self.steps.iter().flat_map(|step| &step.source))
    }

    fn sources_mut(&mut self) -> impl Iterator<Item = &mut Source> {
        self.own_node.iter_mut().chain(self.steps.iter_mut().flat_map(|step| &mut step.source))
    }

    fn write(&mut self) {
        // What a job does as it is stopped does not end its pause.
        if matches!(self.stop, Stop::NotDue) {
            self.tally.update_quiet();
        }
        self.tally.measurements.write(&self.run.dir).ok_or_log();
        // The file grows with the nodes, so that of a large job is written less often.
        let longest = (self.tally.measurements.nodes.len() as f64 / 30.0).max(60.0);
        self.next_write = self.age() + (self.age() / 10.0).clamp(longest / 60.0, longest);
    }

    fn order(&mut self, order: &str) {
        self.sources_mut().for_each(|source| source.order(order));
    }

    fn stop_if_idle(&mut self) {
        let Some(limit) = self.run.record.stop_if_idle else { return };
        match &self.stop {
            // The note comes first, so that the run fails even if it should end well meanwhile.
            Stop::NotDue if self.tally.update_quiet() >= limit.seconds() as f64 => {
                self.write();
                let output = self.run.output().metadata().map_or(0, |file| file.len());
                Note::Idle(output).append(&self.run.dir).ok_or_log();
                self.order(order::DESCRIBE);
                let until = Instant::now() + stacks::LONGEST_SEARCH + LONGEST_END;
                self.stop = Stop::Describing { lines: BTreeMap::new(), bytes: 0, done: 0, until };
            }
            Stop::Describing { done, until, .. }
                if *done >= self.tally.nodes_heard() || Instant::now() >= *until =>
            {
                self.write_stacks();
                self.order(order::STOP);
            }
            _ => {}
        }
    }

    fn write_stacks(&mut self) {
        let Stop::Describing { lines, .. } = std::mem::replace(&mut self.stop, Stop::Ordered)
        else {
            return;
        };
        let nodes = lines.iter().map(|(host, lines)| format!("== {host}\n{lines}"));
        let text = Vec::from_iter(nodes).join("\n");
        // A stack may show a command line, and so a password.
        files::write_for(Readers::Owner, &self.run.dir.join(names::STACKS), text.as_bytes())
            .ok_or_log();
    }

    fn finish(mut self) -> StepStatus {
        let ended = Instant::now();
        self.sources_mut().for_each(Source::dismiss);
        while let Some(left) = LONGEST_END.checked_sub(ended.elapsed())
            && ((self.inquiry.is_some() && ended.elapsed() < LONGEST_INQUIRY)
                || self.sources().any(|it| it.output().is_some()))
        {
            self.wait(None, left.min(Duration::from_millis(5)));
            self.take_answer();
        }
        self.write_stacks();
        self.write();
        self.steps.iter_mut().map(Step::end).max().unwrap_or(StepStatus::SOUND)
    }
}

/// The arguments that make sortie the sampler of a node.
fn words(assignment: &Assignment) -> [String; 3] {
    ["supervise".into(), "sample".into(), serde_json::to_string(assignment).unwrap_or_default()]
}
