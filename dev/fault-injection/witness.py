"""What really happened, from Slurm's completion log and the program's own marks."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

CLUSTER = Path("/var/lib/slurm")
COMPLETIONS = CLUSTER / "log/completions"


@dataclass(frozen=True)
class Run:
    """What sortie said of a run."""

    id: str
    dir: str
    state: str
    reason: str
    job: str | None
    behaviour: str


@dataclass
class Job:
    id: str
    dir: str
    submitted: str
    ended: str
    state: str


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
        key = field["JobId"], field["WorkDir"]
        if any(Path(key[1]).is_relative_to(folder) for folder in folders):
            submitted = jobs[key].submitted if key in jobs else field["SubmitTime"]
            jobs[key] = Job(*key, submitted, field["EndTime"], field["JobState"])
    return sorted(jobs.values(), key=lambda job: int(job.id))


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
        for mark in self.marks:
            if mark.word == "orphaned":
                yield f"the folder was removed under {mark}"

    def doubled(self) -> Iterator[str]:
        by_folder = defaultdict(list)
        for job in self.jobs:
            by_folder[job.dir].append(job)
        for jobs in by_folder.values():
            overlap = any(b.submitted < a.ended for a, b in pairwise(jobs))
            if overlap or len(jobs) > 1 + self.resumes:
                yield str(jobs)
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
