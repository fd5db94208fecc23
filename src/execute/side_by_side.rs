//! Runs the runs of one sweep at the same time, each in a seat of its own, and the next as soon as one ends.

use std::cmp::Reverse;
use std::collections::{BTreeMap, VecDeque};
use std::process::{Child, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::channel;
use std::time::Duration;

use super::local::Processes;
use super::restored;
use super::seat::Seat;
use crate::diagnostic::{Error, OkOrLog, Result, console};
use crate::host::{Command, Environment, ProcessId, Sorting, files, own_program};
use crate::job::names;
use crate::place::{Core, Part, Room, Seating, Size};
use crate::rank::Offer;
use crate::record::{Attempt, Ending, Events, Note, Run, reports_out_of_memory};
use crate::slurm::seats::{SharedStep, reserve};
use crate::slurm::{Allocation, HeldNode, JobState, variable};

/// The pauses, in seconds, between the questions to a controller that does not answer.
const PAUSES: [u64; 8] = [1, 2, 4, 8, 15, 30, 60, 120];
/// The limit for the step that looks at the job's nodes. A launch on thousands of nodes takes far less.
const SURVEY_TIMEOUT: Duration = Duration::from_secs(600);

/// How far the runs have come.
pub(super) enum Progress {
    Done {
        has_succeeded: bool,
    },
    /// The Slurm job around them is being ended.
    Interrupted,
}

/// The nodes that the runs share.
struct Floor<'a> {
    environment: &'a Environment,
    /// The Slurm job that holds them.
    job: Option<&'a str>,
    offers: Vec<Offer>,
    seating: Seating,
    may_lack_network: bool,
    at_once: usize,
    /// The steps that keep the runs of other calls out of the user's allocation.
    reservations: Vec<Child>,
}

/// What the process that supervised a run has left.
struct Report {
    ending: Option<Ending>,
    errors: String,
}

/// Runs `runs`, which have not had their turn.
pub(super) fn supervise(runs: Vec<Run>, environment: &Environment) -> Progress {
    let (mut has_succeeded, mut waiting) = (true, Vec::new());
    for run in runs {
        // The job may have been requeued between the end of a script and the note of that.
        match Events::read(&run.dir).attempts.last().filter(|it| was_undisturbed(it)) {
            Some(Attempt { status: Some(0), .. }) => note(&run, &Ending::Completed),
            Some(_) => (has_succeeded, ()) = (false, note(&run, &Ending::Failed)),
            None => waiting.push(run),
        }
    }
    waiting.order_by_key(|run| Reverse(Size::of(&run.record.request)));
    let Some(first) = waiting.first() else { return Progress::Done { has_succeeded } };
    let job = environment.get(variable::JOB_ID).filter(|_| first.record.scheduler.is_under_slurm());
    match Floor::find(job, &waiting, environment) {
        Ok(floor) => match floor.fill(waiting.into()) {
            Progress::Done { .. } if !has_succeeded => Progress::Done { has_succeeded },
            progress => progress,
        },
        Err(_) if !is_running(job, environment) => Progress::Interrupted,
        Err(error) => {
            let error = error.within("the nodes cannot be divided among the runs");
            console::error(&error);
            waiting.iter().for_each(|run| fail(run, &error));
            Progress::Done { has_succeeded: false }
        }
    }
}

/// Whether its script has ended by itself, while Slurm said that the job went on.
fn was_undisturbed(attempt: &Attempt) -> bool {
    attempt.ended_by_itself() && attempt.slurm.as_ref().is_some_and(|job| !job.was_preempted)
}

/// A folder that has been removed must not stop the other runs.
fn note(run: &Run, ending: &Ending) {
    Note::Ended(ending).append(&run.dir).ok_or_log();
}

fn fail(run: &Run, error: &Error) {
    let quoted = error.quoted().map(|text| format!("\n{text}")).unwrap_or_default();
    files::append_line(&run.output(), &format!("sortie: {}{quoted}", error.message())).ok_or_log();
    note(run, &Ending::Failed);
}

/// The job, or `None` if it does not run. A controller that is being restarted is waited for.
fn ask_for(job: &str, environment: &Environment) -> Result<Option<Allocation>> {
    let mut pauses = PAUSES.iter();
    loop {
        match (Allocation::of(job, environment), pauses.next()) {
            (Err(_), Some(seconds)) => std::thread::sleep(Duration::from_secs(*seconds)),
            (answer, _) => return answer,
        }
    }
}

fn is_running(job: Option<&str>, environment: &Environment) -> bool {
    job.is_none_or(|job| !matches!(ask_for(job, environment), Ok(None)))
}

impl<'a> Floor<'a> {
    fn find(job: Option<&'a str>, runs: &[Run], environment: &'a Environment) -> Result<Self> {
        let uses_gpus = runs.iter().any(|run| run.record.request.gpus_per_node > 0);
        let (mut may_lack_network, mut memories, mut reservations) = (true, vec![0], Vec::new());
        let offers = match job {
            Some(job) => {
                let held = ask_for(job, environment)?;
                let nodes = held.ok_or_else(|| error!("job {job} is not running"))?.nodes;
                let memory = |node: &HeldNode| node.held.memory.map_or(0, |it| it.mebibytes());
                memories = nodes.iter().map(memory).collect();
                if runs[0].record.scheduler.is_allocation() {
                    reservations = reserve(job, &by_gpus(&nodes, uses_gpus), environment);
                }
                // A centre may refuse a step without the network.
                survey(&nodes, uses_gpus, true, environment).or_else(|_| {
                    may_lack_network = false;
                    survey(&nodes, uses_gpus, false, environment)
                })?
            }
            None => {
                let mut offer = Offer::here(environment);
                if offer.cores.is_empty() {
                    let cores = std::thread::available_parallelism().map_or(1, usize::from);
                    offer.cores = vec![Core::default(); cores];
                }
                let gpus = if uses_gpus { offer.gpus.len() } else { 0 };
                vec![offer.held(0, gpus)]
            }
        };
        let room = |(offer, memory): (&Offer, u64)| Room {
            cores: offer.cores.clone(),
            gpus: offer.gpus.len(),
            memory,
        };
        let seating = Seating::new(offers.iter().zip(memories).map(room).collect());
        let at_once = runs[0].record.at_once.map_or(usize::MAX, |most| most as usize);
        let at_once = at_once.min(runs.len()).max(1);
        Ok(Self { environment, job, offers, seating, may_lack_network, at_once, reservations })
    }

    fn fill(mut self, mut waiting: VecDeque<Run>) -> Progress {
        let is_ending = Arc::new(AtomicBool::new(false));
        // The end of a batch script would cut short the time that the runs have to stop.
        let is_batch = waiting[0].record.scheduler.is_batch();
        if is_batch {
            signal_hook::flag::register(libc::SIGTERM, Arc::clone(&is_ending)).ok_or_log();
            // Slurm's warning of the job's limit is not that of any run.
            for signal in [libc::SIGUSR1, libc::SIGUSR2] {
                signal_hook::flag::register(signal, Arc::default()).ok_or_log();
            }
        }
        let (reports, ended) = channel();
        let (mut running, mut has_succeeded) = (0, true);
        loop {
            while running < self.at_once
                && !is_ending.load(Ordering::Relaxed)
                && let Some(run) = waiting.pop_front()
            {
                if Events::read(&run.dir).cancel_requested {
                    (has_succeeded, ()) = (false, note(&run, &Ending::Cancelled));
                    continue;
                }
                let Some(parts) = self.seating.take(self.size_of(&run)) else {
                    if running > 0 {
                        waiting.push_front(run);
                        break;
                    }
                    let error = Error::new("the job's nodes have no room for this run");
                    (has_succeeded, ()) = (false, fail(&run, &error));
                    continue;
                };
                let (child, reports) = (self.start(&run, &parts), reports.clone());
                running += 1;
                std::thread::spawn(move || {
                    reports.send((child.and_then(report_of), run, parts)).is_ok()
                });
            }
            if running == 0 {
                break;
            }
            let Ok((report, run, parts)) = ended.recv() else { break };
            running -= 1;
            self.seating.release(&parts);
            match self.conclude(&run, report, is_ending.load(Ordering::Relaxed)) {
                Some(ending) => has_succeeded &= ending == Ending::Completed,
                None => is_ending.store(true, Ordering::Relaxed),
            }
        }
        // This closes their input, which ends them.
        self.reservations.iter_mut().for_each(|step| _ = step.wait().ok_or_log());
        match is_ending.load(Ordering::Relaxed) {
            true => Progress::Interrupted,
            false => Progress::Done { has_succeeded },
        }
    }

    /// On a machine without Slurm, a run that asks for more than there is gets all of it.
    fn size_of(&self, run: &Run) -> Size {
        let (size, all) = (Size::of(&run.record.request), self.seating.rooms()[0].size());
        match self.job {
            Some(_) => size,
            None => {
                Size { cores: size.cores.min(all.cores), gpus: size.gpus.min(all.gpus), ..size }
            }
        }
    }

    /// A run that names no memory gets an equal share among as many of its kind as can be on its node.
    fn memory_limit(&self, size: Size, room: &Room) -> Option<u64> {
        let most = (self.at_once * size.nodes as usize).div_ceil(self.offers.len());
        let share = room.memory / u64::from(size.on_each_node(room.size())).min(most as u64).max(1);
        Some(if size.memory > 0 { size.memory.min(room.memory) } else { share })
            .filter(|it| *it > 0)
    }

    fn start(&self, run: &Run, parts: &[Part]) -> Result<Child> {
        let (record, rooms) = (&run.record, self.seating.rooms());
        let (request, size) = (&record.request, self.size_of(run));
        let step = self.job.map(|_| SharedStep {
            hosts: parts.iter().map(|part| self.offers[part.room].host.clone()).collect(),
            gpus: rooms[parts[0].room].gpus as u32,
            memory: parts.iter().filter_map(|it| self.memory_limit(size, &rooms[it.room])).min(),
            may_lack_network: self.may_lack_network,
        });
        let threads = request.threads_per_core.max(1) as usize;
        let seat = Seat {
            nodes: parts.iter().map(|part| self.offers[part.room].seat(part, threads)).collect(),
            step,
            cpus_per_task: request.cpus_per_rank(),
            is_one_process: request.processes() == 1,
            plugin: self.environment.get(variable::MPI_TYPE).map(str::to_owned),
        };
        // A pack's job has the variables of the call already.
        let restored = (!record.scheduler.is_batch()).then(|| restored(record, self.environment));
        let environment = restored.as_ref().unwrap_or(self.environment);
        let command = match &seat.step {
            Some(step) => step.of_sortie(1, environment).arg(own_program()?),
            None => Command::new(own_program()?, environment),
        };
        let command = command.args(["supervise", "seat", &seat.as_word()]).arg(&run.dir);
        let child =
            command.stdout(Stdio::piped()).stderr(Stdio::piped()).in_own_session().spawn()?;
        if record.pack.is_none() {
            let script = Some(ProcessId::of(child.id()));
            let processes = Processes { supervisor: ProcessId::current(), script };
            // If this file cannot be written, the run only shows as pending while it runs.
            files::write_json(&run.dir.join(names::SUBMISSION), &processes).ok_or_log();
        }
        Ok(child)
    }

    /// Notes how `run` has ended, unless the job's end has cut it short. Such a run starts again if the
    /// job is requeued. Slurm signals the steps first, so it is asked wherever the run's events leave a doubt.
    fn conclude(&self, run: &Run, report: Result<Report>, is_ending: bool) -> Option<Ending> {
        let events = Events::read(&run.dir);
        let last = events.attempts.last();
        let was_hit = |attempt: &Attempt| {
            attempt.was_being_ended()
                || (attempt.signalled && attempt.slurm.as_ref().is_some_and(|it| it.was_preempted))
        };
        let has_ended_alone = last.is_some_and(was_undisturbed)
            || report.as_ref().is_ok_and(|it| it.ending == Some(Ending::TimeLimit));
        let is_own = |attempt: &&Attempt| attempt.is_of_this_start(self.environment);
        if !has_ended_alone
            && (is_ending
                || last.filter(is_own).is_some_and(was_hit)
                || !is_running(self.job, self.environment))
        {
            return None;
        }
        let ending = match report {
            Ok(Report { errors, .. }) if reports_out_of_memory(&errors) => Ending::OutOfMemory,
            Ok(Report { ending: Some(ending), .. }) => ending,
            Ok(Report { errors, .. }) => {
                fail(
                    run,
                    &Error::new("the process that supervised this run has ended").quoting(errors),
                );
                return Some(Ending::Failed);
            }
            Err(error) => {
                fail(run, &error);
                return Some(Ending::Failed);
            }
        };
        note(run, &ending);
        Some(ending)
    }
}

fn report_of(child: Child) -> Result<Report> {
    let output = child.wait_with_output()?;
    let printed = String::from_utf8_lossy(&output.stdout);
    let ending = printed.lines().rev().find_map(|line| JobState::parse(line.trim()).ending());
    Ok(Report { ending, errors: String::from_utf8_lossy(&output.stderr).into_owned() })
}

/// The names of `nodes` by their number of GPUs, since a step has as many on each of its nodes.
fn by_gpus(nodes: &[HeldNode], uses_gpus: bool) -> BTreeMap<u32, Vec<String>> {
    let mut groups: BTreeMap<u32, Vec<String>> = BTreeMap::new();
    for node in nodes {
        groups
            .entry(if uses_gpus { node.held.gpus } else { 0 })
            .or_default()
            .push(node.name.clone());
    }
    groups
}

/// What each of `nodes` offers.
fn survey(
    nodes: &[HeldNode],
    uses_gpus: bool,
    may_lack_network: bool,
    environment: &Environment,
) -> Result<Vec<Offer>> {
    let mut offers: BTreeMap<String, Offer> = BTreeMap::new();
    for (gpus, hosts) in by_gpus(nodes, uses_gpus) {
        let step = SharedStep { hosts, gpus, memory: None, may_lack_network };
        let command = step.of_sortie(step.hosts.len(), environment).arg(own_program()?);
        // srun joins the long lines of several nodes, so each sends an offer in pieces.
        let printed = command.args(["supervise", "offer"]).read(SURVEY_TIMEOUT)?;
        let mut pieces: BTreeMap<&str, String> = BTreeMap::new();
        for (host, piece) in printed.lines().filter_map(|line| line.split_once(' ')) {
            *pieces.entry(host).or_default() += piece;
        }
        let read = |(host, text): (&str, String)| {
            Some((host.to_owned(), serde_json::from_str(&text).ok()?))
        };
        offers.extend(pieces.into_iter().filter_map(read));
    }
    let offer = |node: &HeldNode| {
        let offer =
            offers.remove(&node.name).ok_or_else(|| error!("{} did not answer", node.name))?;
        let gpus = if uses_gpus { node.held.gpus } else { 0 };
        Ok(offer.held(node.held.cores as usize, gpus as usize))
    };
    nodes.iter().map(offer).collect()
}

/// The lines in which a node tells `survey` what it offers.
pub fn offer(environment: &Environment) -> String {
    let offer = Offer::here(environment);
    let text = Vec::from_iter(serde_json::to_string(&offer).unwrap_or_default().chars());
    text.chunks(200).map(|piece| format!("{} {}\n", offer.host, String::from_iter(piece))).collect()
}
