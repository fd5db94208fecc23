"""One project with its own home, on the test cluster's login node."""

import json
import os
import random
import re
import shutil
import signal
import subprocess
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from witness import CLUSTER, Mark, Run, Witness, jobs_under, with_folders_of_tasks

HERE = Path(__file__).parent
PATIENCE = 240
CHANGES = "rename,renameat,renameat2,mkdir,mkdirat,unlink,unlinkat,rmdir,symlink,write,clone,clone3,vfork,openat"
SHAPES = {
    "single": "",
    "array": "repeat = 2\n",
    "throttled array": "repeat = 3\nat_once = 2\n",
    "pack": "repeat = 2\npack = true\n",
    "side by side": "repeat = 3\nat_once = 2\npack = 'side-by-side'\n",
    "chain": "depends_on = ['first']\n",
}
BEHAVIOURS = "right", "right", "right", "wrong", "wrong", "crash"
RECIPE = """name = "faults"
[package.dep]
url = "{root}/dep.tar.gz"
script = "./build dep {{prefix}}"
[build]
needs = ["dep"]
script = "./build app {{prefix}} {{package.dep}}"
[defaults]
command = "app {{vars.behaviour}} {{package.dep}}"
time = "10m"
vars.behaviour = "right"
metric.answer = {{ pattern = 'answer = (.*)', expect = 42 }}
[job.first]
[job.later]
[job.anew]
{clients}
[job.main]
vary.vars.behaviour = ["{behaviour}"]
{shape}"""

# The calls by which a command changed something when it last ran to its end, each with its number.
traces: dict[str, list[tuple[str, int]]] = {}


def shape_of(seed: int) -> str:
    """It is the first thing that a `World` picks."""
    return random.Random(seed).choice(list(SHAPES))


class Stuck(Exception):
    """sortie, or the cluster, did not get to where it should."""


def wait_until(what: str, condition: Callable[[], object]) -> None:
    began = time.monotonic()
    while not condition():
        waited = time.monotonic() - began
        if waited > PATIENCE:
            raise Stuck(f"gave up waiting until {what}")
        time.sleep(min(0.05 + waited / 5, 1))


def slurm(*words: str) -> str | None:
    """Asks the real Slurm, whatever sortie is given."""
    ended = subprocess.run(words, capture_output=True, text=True, check=False)
    return ended.stdout if ended.returncode == 0 else None


def order(line: str) -> None:
    """See `obey` in dev/test-cluster/boot."""
    (CLUSTER / "run/orders").write_text(line + "\n")


class World:
    """A project with a recipe."""

    witness_type = Witness

    def __init__(self, program: Path, root: Path, seed: int) -> None:
        self.program, self.root = program, root
        self.random = random.Random(seed)
        self.project = root / "project"
        self.folders = [root]
        self.said: set[Run] = set()
        self.resumes = 0
        self.has_cleaned = self.is_destructive = self.has_missed = False
        self.story: list[str] = []
        shutil.copytree(HERE / "project", self.project)
        for folder in "bin", "home":
            (root / folder).mkdir()
        (root / "marks").touch()
        self.write_project()
        self.first_event = len(self.story)
        self.environment = os.environ | {
            "HOME": str(root / "home"),
            "PATH": f"{root}/bin:/usr/bin:/bin",
            "WITNESS": str(root),
            "BASH_ENV": "",
        }

    def write_project(self) -> None:
        shutil.make_archive(str(self.root / "dep"), "gztar", HERE, "project")
        recipe = RECIPE.format(
            root=self.root,
            clients="\n".join(f"[job.client{number}]" for number in range(10)),
            shape=SHAPES[self.pick(*SHAPES)],
            behaviour=self.pick(*BEHAVIOURS),
        )
        (self.project / "sortie.toml").write_text(recipe)

    def behaviour_of(self, run: Any) -> str:
        return str(run["point"].get("vars.behaviour", "right"))

    def pick(self, *choices: str) -> str:
        self.story.append(self.random.choice(choices))
        return self.story[-1]

    def start(
        self, words: str, *before: str, **variables: str
    ) -> subprocess.Popen[str]:
        self.resumes += words.startswith("resume")
        self.has_cleaned |= words.startswith("clean")
        with (self.root / "talk").open("a") as talk:
            print(f"$ sortie {words}", file=talk, flush=True)
            return subprocess.Popen(
                [*before, self.program, "--json", *words.split()],
                cwd=self.project,
                env=self.environment | variables,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=talk,
                text=True,
                start_new_session=True,
            )

    def finish(self, process: subprocess.Popen[str]) -> list[Run]:
        try:
            printed, _ = process.communicate(timeout=PATIENCE)
        except subprocess.TimeoutExpired:
            process.kill()
            raise Stuck(f"{process.args!r} hangs") from None
        if process.returncode not in (0, 1, 2, -signal.SIGKILL):
            raise Stuck(f"{process.args!r} ended with {process.returncode}")
        is_whole = printed and process.returncode >= 0
        runs = [
            Run(
                run["id"],
                run["dir"],
                run["state"],
                run["reason"],
                run["scheduler_id"],
                self.behaviour_of(run),
                run["point"].get("task"),
            )
            for run in (json.loads(printed).get("runs", []) if is_whole else [])
        ]
        self.said.update(runs)
        return runs

    def sortie(self, words: str, **variables: str) -> list[Run]:
        return self.finish(self.start(words, **variables))

    def hurried(self, words: str) -> list[Run]:
        """For while Slurm does not answer."""
        return self.sortie(words, SORTIE_SLURM_TIMEOUT="1")

    def kill(self, words: str) -> None:
        """Kills sortie at one of its system calls, and perhaps its children with it."""
        key = " ".join([words, self.story[0], *self.story[self.first_event :]])
        share, is_whole_group = self.random.random(), self.random.random() < 0.5
        trace = self.root / "trace"
        strace = ["strace", "-o", str(trace), "-e", f"trace={CHANGES}"]
        if calls := traces.get(key):
            call, number = calls[int(share * len(calls))]
            strace += ["-e", f"inject={call}:signal=KILL:when={number}"]
            self.story.append(f"{words.split()[0]} killed at {call} {number}")
        process = self.start(words, *strace)
        self.finish(process)
        if process.returncode != -signal.SIGKILL:
            traces[key] = changes_in(trace.read_text(errors="replace"))
            self.has_missed = True
        elif is_whole_group:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)

    def kill_while_installing(self, package: str) -> None:
        stall = self.root / f"stall-{package}"
        stall.touch()
        process = self.start("build")
        wait_until("half of it is installed", (self.root / "stalled").exists)
        kill = (
            os.killpg if self.pick("with its script", "alone") != "alone" else os.kill
        )
        kill(process.pid, signal.SIGKILL)
        self.finish(process)
        stall.unlink()

    def break_program(self, name: str, fault: str) -> None:
        """See `unreliable`."""
        (self.root / f"bin/{name}.fault").write_text(fault)
        (self.root / "bin" / name).symlink_to(HERE / "unreliable")

    def mend_programs(self) -> None:
        for fault in (self.root / "bin").glob("*.fault"):
            fault.unlink()

    def edit(self) -> None:
        with (self.project / "app").open("a") as source:
            print("# edited", file=source)

    def close_gate(self) -> None:
        """The program waits at the gate, half done."""
        (self.root / "gate").touch()

    def open_gate(self) -> None:
        (self.root / "gate").unlink(missing_ok=True)

    def marks(self) -> list[Mark]:
        lines = (self.root / "marks").read_text().splitlines()
        return [Mark(*line.split()) for line in lines]

    def run_to_gate(self, flags: str = "") -> None:
        self.close_gate()
        before = len(self.marks())
        if not self.sortie(f"run main --detach {flags}"):
            raise Stuck("nothing was submitted")
        wait_until("the program begins", lambda: len(self.marks()) > before)

    def is_inside(self, path: str) -> bool:
        return any(Path(path).is_relative_to(folder) for folder in self.folders)

    def queued(self) -> list[str] | None:
        """An array is listed once."""
        listing = slurm("squeue", "-h", "-o", "%F %Z")
        jobs = [line.split() for line in sorted(set((listing or "").splitlines()))]
        return (
            None if listing is None else [id for id, dir in jobs if self.is_inside(dir)]
        )

    def is_quiet(self) -> bool:
        """No sbatch or build lives on, and Slurm has no job of this project."""
        for link in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                if self.is_inside(os.readlink(link / "cwd")):
                    return False
        return self.queued() == []

    def settle(self) -> list[Run]:
        self.open_gate()
        wait_until("the jobs end", self.is_quiet)
        return self.sortie("status")

    def recover(self) -> list[Run]:
        """What a user does once the fault is over. After it, each sound run must have passed."""
        self.mend_programs()
        if not any(run.id.startswith("main") for run in self.settle()):
            self.sortie("run anew --detach")
        for _ in range(3):
            runs = self.settle()
            owed = [
                run.id
                for run in runs
                if run.state != "passed"
                and (run.behaviour == "right" or run.state == "pending")
            ]
            if not owed:
                return runs
            is_resumed = self.sortie(f"resume --detach {' '.join(owed)}")
            if not is_resumed and self.has_cleaned:
                # Their builds are gone.
                self.sortie("clean --runs")
                self.sortie("run client9 --detach")
        raise Stuck(f"these do not recover: {runs}")

    def witness(self, runs: list[Run]) -> Witness:
        jobs = jobs_under(self.folders)
        ids = {job.number: job.id for job in jobs if "_" in job.id}
        marks = [replace(m, job=ids.get(m.job, m.job)) for m in self.marks()]
        of_runs = {run.job: run.dir for run in self.said}
        of_runs |= {mark.job: mark.dir for mark in marks}
        return self.witness_type(
            with_folders_of_tasks(jobs, of_runs),
            marks,
            self.said,
            runs,
            self.resumes,
            self.has_cleaned,
            self.is_destructive,
        )


def changes_in(trace: str) -> list[tuple[str, int]]:
    seen: Counter[str] = Counter()
    calls = []
    for call, rest in re.findall(r"^(\w+)\((.*)", trace, re.MULTILINE):
        seen[call] += 1
        is_talk = call == "write" and rest.startswith(("1,", "2,"))
        if not is_talk and (call != "openat" or "O_CREAT" in rest):
            calls.append((call, seen[call]))
    return calls
