"""What really happened, from Slurm's completion log and the program's own marks."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

CLUSTER = Path("/var/lib/slurm")
COMPLETIONS = CLUSTER / "log/completions"
# The time limit in a script's own directives, which only the jobs that it submits itself are left with.
SCRIPT_MINUTES = 10
ARRAY_NAME = "tasks"
# The arrays of a recipe's sweeps are submitted from a folder in this one.
SWEEPS = "/.sweeps/"


@dataclass(frozen=True)
class Run:
    """What sortie said of a run."""

    id: str
    dir: str
    state: str
    reason: str
    job: str | None
    behaviour: str
    task: int | None


@dataclass
class Job:
    id: str
    dir: str
    submitted: str
    ended: str
    state: str
    minutes: str
    name: str
    # An array's task has a plain number too, which is all that a recipe's program sees.
    number: str


@dataclass(frozen=True)
class Mark:
    job: str
    attempt: str
    dir: str
    word: str


def jobs_under(folders: list[Path]) -> list[Job]:
    """A requeued job has a line for each attempt."""
    jobs: dict[tuple[str, str], Job] = {}
    for line in COMPLETIONS.read_text().splitlines():
        field = dict(re.findall(r"(\w+)=(\S*)", line))
        id = field["JobId"]
        if "ArrayJobId" in field:
            id = f"{field['ArrayJobId']}_{field['ArrayTaskId']}"
        key = id, field["WorkDir"]
        if any(Path(key[1]).is_relative_to(folder) for folder in folders):
            submitted = jobs[key].submitted if key in jobs else field["SubmitTime"]
            rest = (
                field[name]
                for name in ("EndTime", "JobState", "TimeLimit", "Name", "JobId")
            )
            jobs[key] = Job(*key, submitted, *rest)
    return sorted(jobs.values(), key=lambda job: int(job.id.partition("_")[0]))


def with_folders_of_tasks(jobs: list[Job], of_runs: dict[str | None, str]) -> list[Job]:
    """Slurm's log has only an array's own folder. A task of no known run gets one that does not exist."""
    placed = []
    for job in jobs:
        if SWEEPS not in job.dir:
            placed.append(job)
        elif job.id in of_runs:
            placed.append(replace(job, dir=of_runs[job.id]))
        # The tasks that were cancelled before their start share one line, with no number.
        elif job.state != "CANCELLED":
            placed.append(replace(job, dir=f"{job.dir}/{job.id}"))
    return placed


@dataclass
class Witness:
    jobs: list[Job]
    marks: list[Mark]
    # All that sortie ever said, and its last word on the runs that are left.
    said: set[Run]
    runs: list[Run]
    resumes: int
    has_cleaned: bool
    # The fault can destroy a run's own evidence, so that good work may rightly not pass.
    is_destructive: bool

    def objections(self) -> list[str]:
        return [
            *(f"lost: {why}" for why in self.lost()),
            *(f"lost: the folder was removed under {mark}" for mark in self.orphans()),
            *(f"submitted twice: {why}" for why in self.doubled()),
            *(f"wrongly passed: {why}" for why in self.wrongly_passed()),
            *(f"unfinished prefix: {m}" for m in self.marks if m.word == "unfinished"),
            *(f"false alarm: {why}" for why in self.false_alarms()),
        ]

    def did_well(self, job: str | None, folder: str) -> bool:
        """Whether the job's last attempt there gave the right answer undisturbed."""
        run = Path(folder).name
        own = [m for m in self.marks if m.job == job and Path(m.dir).name == run]
        last = [mark.word for mark in own if mark.attempt == own[-1].attempt]
        return last == ["began", "right"]

    def orphans(self) -> list[Mark]:
        """A program may outlive its node's daemon, but Slurm has then ended its job."""
        ended = {job.id for job in self.jobs if job.state == "NODE_FAIL"}
        return [m for m in self.marks if m.word == "orphaned" and m.job not in ended]

    def lost(self) -> Iterator[str]:
        known = {run.job for run in self.said}
        ran = {mark.job for mark in self.marks}
        latest = {job.dir: job for job in self.jobs if "/store/jobs/" not in job.dir}
        for job in latest.values():
            was_cleaned = self.has_cleaned and not Path(job.dir).exists()
            if was_cleaned and (
                job.id in ran or job.state in ("CANCELLED", "NODE_FAIL")
            ):
                continue
            if job.id not in known or not Path(job.dir).exists():
                yield f"no run has {job}"
        for run in self.runs:
            own = latest.get(run.dir)
            # One that is ended before it begins, and then forgotten, leaves no trace.
            has_trace = own and (own.id in ran or own.state == "COMPLETED")
            if run.state == "lost" and has_trace and not self.is_destructive:
                yield f"{run} has {own}"

    def doubled(self) -> Iterator[str]:
        by_folder = defaultdict(list)
        for job in self.jobs:
            by_folder[job.dir].append(job)
        for jobs in by_folder.values():
            overlap = any(b.submitted < a.ended for a, b in pairwise(jobs))
            if overlap or len(jobs) > 1 + self.resumes:
                yield str(jobs)
        starts = Counter(mark for mark in self.marks if mark.word == "began")
        yield from (f"{mark} twice" for mark, times in starts.items() if times > 1)
        began = [(mark.job, mark.dir) for mark in self.marks if mark.word == "began"]
        for place, (job_id, folder) in enumerate(began):
            is_redone = any(j != job_id and f == folder for j, f in began[place:])
            if is_redone and self.did_well(job_id, folder) and not self.is_destructive:
                yield f"job {job_id} had done the work of {folder}"

    def wrongly_passed(self) -> Iterator[str]:
        cancelled = {job.id for job in self.jobs if job.state == "CANCELLED"}
        for run in self.said:
            is_sound = self.did_well(run.job, run.dir) and run.job not in cancelled
            if run.state == "passed" and not is_sound:
                yield str(run)

    def false_alarms(self) -> Iterator[str]:
        for run in self.runs:
            if run.state == "passed" or self.is_destructive:
                continue
            if self.did_well(run.job, run.dir):
                yield str(run)


class ScriptWitness(Witness):
    """The jobs of scripts share a folder and may share a name. Each call of `run` asks for another
    time limit, by which Slurm's log tells the jobs of one call from those of the next."""

    def jobs_by_work(self) -> list[list[Job]]:
        """The jobs of each task of each call, the earliest first."""
        found = defaultdict(list)
        for job in self.jobs:
            task = job.id.partition("_")[2]
            # The tasks that were cancelled before their start share one line, with no number.
            is_rest_of_array = job.name == ARRAY_NAME and not task
            if job.minutes != str(SCRIPT_MINUTES) and not is_rest_of_array:
                found[job.minutes, task].append(job)
        return list(found.values())

    def did_well(self, job: str | None, folder: str = "") -> bool:
        own = [mark for mark in self.marks if mark.job == job]
        last = [mark.word for mark in own if mark.attempt == own[-1].attempt]
        return last[-3:] == ["began", "right", "status-0"] and "interrupted" not in last

    def lost(self) -> Iterator[str]:
        known = {run.job for run in self.said}
        ran = {mark.job for mark in self.marks}
        for jobs in self.jobs_by_work():
            job, ids = jobs[-1], {job.id for job in jobs}
            if job.state == "FAILED" and job.id not in ran and not self.is_destructive:
                yield f"the script never began in {job}"
            has_ended_well = job.id in ran or job.state in ("CANCELLED", "NODE_FAIL")
            if self.has_cleaned and has_ended_well:
                continue
            if job.id not in known:
                yield f"no run has {job}"
            owners = {(run.id, run.task) for run in self.said if run.job in ids}
            task = job.id.partition("_")[2]
            if [own for _, own in owners] not in ([], [int(task) if task else None]):
                yield f"{owners} are said to have {jobs}"
        for run in self.runs:
            if run.state == "lost" and run.job in ran and not self.is_destructive:
                yield f"{run} has run"

    def doubled(self) -> Iterator[str]:
        for jobs in self.jobs_by_work():
            overlap = any(b.submitted < a.ended for a, b in pairwise(jobs))
            if overlap or len(jobs) > 1 + self.resumes:
                yield str(jobs)
            for job in jobs[:-1]:
                if self.did_well(job.id) and not self.is_destructive:
                    yield f"{job} had done the work of {jobs[-1]}"
        successors = [job for job in self.jobs if job.minutes == str(SCRIPT_MINUTES)]
        if len(successors) > sum(mark.word == "submits" for mark in self.marks):
            yield f"the script did not ask for all of {successors}"

    def wrongly_passed(self) -> Iterator[str]:
        yield from super().wrongly_passed()
        for mark in self.marks:
            if mark.word == "other-array":
                yield f"a task was given another share of the work: {mark}"
