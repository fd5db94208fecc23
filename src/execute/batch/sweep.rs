//! Submits the runs of a sweep as job arrays, each run exactly once.
//!
//! Under the sweep's lock, each run's events get a claim that names the coming call of `sbatch`. From
//! then on the file of that call's answer decides, as `job.submit` does for a single job. A claim
//! without an answer is from a sortie that was killed, and is void once nothing can create that file.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use indexmap::IndexMap;

use super::dependencies::{self, Dependencies, EarlierRuns};
use super::lanes::Lanes;
use super::lookup::JobLookup;
use super::submit::{Reply, Submitter, refused};
use crate::diagnostic::{Context, OkOrLog, Result};
use crate::execute::submission::answer_of_claim;
use crate::execute::{Submission, SweepMember};
use crate::host::{Lock, files, readers, unique_token};
use crate::job::names;
use crate::record::{Claim, Note};
use crate::slurm::tasks::{self, ArrayLimits, TaskFolders};
use crate::slurm::{self, Array, job_of_task, task_id};

/// A run that can be submitted now.
struct Ready<'a> {
    job: &'a mut Submission,
    conditions: Vec<String>,
    was_deferred: bool,
    was_held_back: bool,
}

/// The size for a group's next array. A site may have limits that only its refusals tell.
struct Size {
    next: usize,
    most: usize,
    /// Whether the site has refused an array for another reason than a full queue.
    is_in_doubt: bool,
}

/// One call of `sbatch`, for the first runs of a group.
struct Call {
    name: String,
    folders: TaskFolders,
    /// The number of each run's task. A call for one run makes a plain job.
    numbers: Vec<u32>,
    /// The links through which the tasks find their folders, where their numbers do not name those.
    links: Vec<PathBuf>,
}

impl Submitter<'_> {
    /// Submits `jobs`, which are members of `sweep` or of other groups of the same sweep.
    pub fn submit_sweep(&mut self, jobs: &mut [Submission], sweep: &SweepMember) -> Result<()> {
        readers::create_private(&sweep.folder)?;
        let _lock =
            Lock::acquire(&sweep.folder.join("lock"), "another sortie that submits these runs")?;
        let (mut earlier, mut groups) = (EarlierRuns::default(), IndexMap::<_, Vec<Ready>>::new());
        for (index, job) in jobs.iter_mut().enumerate() {
            let Some(member) = job.member().cloned() else {
                self.submit(job, &mut earlier)?;
                continue;
            };
            if let Some(ready) = ready(job, &mut earlier)? {
                let group = member.round.map(|round| (round, member.options)).ok_or(index);
                groups.entry(group).or_default().push(ready);
            }
        }
        groups.into_values().try_for_each(|mut group| self.submit_group(&mut group, sweep))
    }

    /// Submits runs that can share an array, as far as the queue has room.
    fn submit_group(&mut self, mut rest: &mut [Ready], sweep: &SweepMember) -> Result<()> {
        let limits = (rest.len() > 1).then(|| self.array_limits());
        let most = limits.map_or(1, |limits| limits.tasks);
        // A queue that was full is likely to have little room, and each try writes to all its runs.
        let starts_small = rest[0].was_held_back && rest[0].job.queue_limit.is_none();
        let mut size = Size { next: if starts_small { 1 } else { most }, most, is_in_doubt: false };
        let mut may_retry = true;
        while let Some(first) = rest.first() {
            let wanted = size.next.min(rest.len()).min(*self.room_for(first.job));
            let call = Call::of(&rest[..wanted], sweep, limits.filter(|_| !size.is_in_doubt));
            let runs = call.numbers.len();
            let Some(reply) = self.make_call(&call, &mut rest[..runs], sweep)? else { break };
            let Reply::Refused(refusal) = reply else {
                *self.room_for(rest[0].job) -= runs;
                size.next = if size.is_in_doubt { size.most } else { size.most.min(size.next * 2) };
                rest = &mut rest[runs..];
                continue;
            };
            let take_back = || {
                files::remove(&answer_of_claim(&sweep.folder, &call.name))?;
                let script = sweep.folder.join(call.script());
                call.links.iter().chain([&script]).try_for_each(|file| files::remove(file))
            };
            if runs > 1 && !refusal.is_temporary() {
                // One plain job shows whether it is the request that the site refuses, or the array.
                let tries_one = !refusal.is_queue_full() && !size.is_in_doubt;
                size.is_in_doubt |= tries_one;
                size.most = runs / 2;
                size.next = if tries_one { 1 } else { size.most };
            } else if self.must_wait(&refusal, rest[0].was_deferred) {
                *self.room_for(rest[0].job) = 0;
                Note::Deferred.append(&rest[0].job.folder)?;
                rest[0].was_deferred = true;
            } else if !(refusal.is_queue_full() && std::mem::take(&mut may_retry)) {
                return Err(refused(rest[0].job, &refusal));
            }
            take_back()?;
        }
        rest.iter_mut().try_for_each(|run| run.job.defer(run.was_deferred))
    }

    /// Returns `None` if `runs` are none, or must wait.
    fn make_call(
        &mut self,
        call: &Call,
        runs: &mut [Ready],
        sweep: &SweepMember,
    ) -> Result<Option<Reply>> {
        let (Some(first), folder) = (runs.first(), &sweep.folder) else { return Ok(None) };
        let (mut of_all, mut at_once) = (Vec::new(), None);
        if let Some(most) = sweep.at_once {
            let Some(lanes) = Lanes::next(folder, most, runs.len(), self.queue())? else {
                return Ok(None);
            };
            lanes.take(folder, &call.name)?;
            of_all.extend(lanes.earlier.iter().map(|job| format!("afterany:{job}")));
            at_once = Some(lanes.count);
        }
        // An array has one dependency. So it first waits for all, and each task is then told its own.
        let are_alike = runs.iter().all(|run| run.conditions == first.conditions);
        let conditions = match are_alike {
            true => first.conditions.clone(),
            false => {
                Vec::from_iter(dependencies::after_all(runs.iter().flat_map(|it| &it.conditions)))
            }
        };
        let mut options = dependencies::options(first.job, &[&conditions[..], &of_all].concat());
        if first.job.request.option("comment").is_none() {
            options.push(format!("--comment={}", Submission::token_of(&call.name)));
        }
        let (start, script) = call.prepare(runs, folder, at_once, &mut options)?;
        let answer = answer_of_claim(folder, &call.name);
        let has_ended = self.client.submit(start, &options, &[script], &answer)?;
        let reply = self.reply(first.job, has_ended)?;
        let Reply::Submitted(id) = &reply else { return Ok(Some(reply)) };
        for (index, run) in runs.iter_mut().enumerate() {
            let as_task = |id: &String| call.task(index).map(|it| task_id(job_of_task(id), it));
            run.job.note_submitted(id.as_ref().and_then(as_task).or(id.clone()));
        }
        if !are_alike {
            let own = runs.iter().filter_map(|Ready { job, conditions, .. }| {
                let conditions = [&conditions[..], &of_all].concat();
                Some((job.job_id.clone()?, dependencies::joined(job, &conditions)))
            });
            // A task that is not told only starts later, and checks its own dependencies then.
            self.client.set_dependencies(own).ok_or_log();
        }
        Ok(Some(reply))
    }
}

/// Deals with `job` and returns `None`, unless it is to be submitted now.
fn ready<'a>(job: &'a mut Submission, earlier: &mut EarlierRuns) -> Result<Option<Ready<'a>>> {
    let is_answered = is_answered(job)?;
    let JobLookup { events, id, .. } = JobLookup::of(job);
    if is_answered || events.cancel_requested {
        job.note_submitted(id);
        return Ok(None);
    }
    let (was_deferred, was_held_back) = (events.deferred, events.held_back);
    match earlier.dependencies(&job.dependencies)? {
        Dependencies::After(conditions) => {
            return Ok(Some(Ready { job, conditions, was_deferred, was_held_back }));
        }
        Dependencies::Failed => Note::Cancel.append(&job.folder)?,
        Dependencies::NotSubmitted => {}
    }
    job.defer(was_deferred).map(|()| None)
}

/// Whether the claim on `job` has an answer. If not, it never gets one: a link to nothing takes the
/// answer's place, which keeps a shell that is still on its way from calling `sbatch`.
fn is_answered(job: &Submission) -> Result<bool> {
    let JobLookup { events, answer, answer_file, .. } = JobLookup::of(job);
    if events.claim.is_none() || answer.is_some() {
        return Ok(answer.is_some());
    }
    match std::os::unix::fs::symlink("void", &answer_file) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {
            // A file that this machine cannot read yet may well hold an id.
            let is_unread = !answer_file.is_symlink() && !answer_file.exists();
            Ok(is_unread || JobLookup::of(job).answer.is_some())
        }
        made => made.map(|()| false).context(|| format!("cannot write {}", answer_file.display())),
    }
}

fn write_commands(folder: &Path) -> Result<()> {
    fs_err::create_dir_all(folder)?;
    let missing = tasks::NARROWED.iter().map(|name| folder.join(name)).filter(|it| !it.exists());
    missing.into_iter().try_for_each(|file| files::write_script(&file, tasks::NARROWER))
}

impl Call {
    /// A call for as many of `runs` as one array can hold. With `limits`, the tasks may take their
    /// numbers from the runs, and then need no links.
    fn of(runs: &[Ready], sweep: &SweepMember, limits: Option<ArrayLimits>) -> Self {
        let name = unique_token();
        let numbered = |run: &Ready| TaskFolders::around(&run.job.folder, limits?);
        let (folders, numbers, links) = match runs.first().and_then(numbered) {
            Some((folders, _)) => {
                let alike = runs.iter().map_while(|run| numbered(run).filter(|it| it.0 == folders));
                let numbers = Vec::from_iter(alike.map(|(_, number)| number));
                (folders, numbers, Vec::new())
            }
            None => {
                let prefix = format!("{}.", sweep.folder.join(&name).display());
                let numbers = Vec::from_iter(0..runs.len() as u32);
                let links = numbers.iter().map(|it| format!("{prefix}{it}").into()).collect();
                (TaskFolders { prefix, digits: 1 }, numbers, links)
            }
        };
        Self { name, folders, numbers, links }
    }

    fn script(&self) -> String {
        format!("{}.sh", self.name)
    }

    fn task(&self, index: usize) -> Option<u32> {
        (self.numbers.len() > 1).then(|| self.numbers[index])
    }

    /// Writes all that must be there before `sbatch`, and adds to its `options`. Returns the folder to
    /// call it in, and its script.
    fn prepare<'r>(
        &self,
        runs: &'r [Ready],
        folder: &'r Path,
        at_once: Option<u32>,
        options: &mut Vec<String>,
    ) -> Result<(&'r Path, String)> {
        let (first, last) = (&*runs[0].job, &*runs[runs.len() - 1].job);
        let start = match first.member().filter(|_| runs.len() > 1) {
            Some(member) => {
                let mut array = Array { tasks: self.numbers.clone(), at_once };
                array.tasks.sort_unstable();
                let title =
                    format!("Runs from {} to {}. Written by sortie.", first.label, last.label);
                let text = self.folders.script(&title, &member.options, names::SCRIPT);
                files::write_script(&folder.join(self.script()), &text)?;
                write_commands(&folder.join(tasks::COMMANDS))?;
                for (link, run) in self.links.iter().zip(runs) {
                    fs_err::os::unix::fs::symlink(&run.job.folder, link)?;
                }
                options.extend([array.option(), self.folders.output_option(names::OUTPUT)]);
                (folder, self.script())
            }
            None => {
                options.extend(slurm::escaped_output(&first.folder.join(names::OUTPUT)));
                (&*first.folder, names::SCRIPT.into())
            }
        };
        for (index, run) in runs.iter().enumerate() {
            let claim = Claim { name: self.name.clone(), task: self.task(index), runs: runs.len() };
            Note::Claimed(&claim).append(&run.job.folder)?;
        }
        Ok(start)
    }
}
