"""`dev/faults --jobs`: the fault lies in the job itself, and the verdict must tell.

Each seed writes a job whose truth is known: where it fails, if anywhere, what its folder holds
beforehand, and how its output is lost. As a program, this runs on a cluster's login node.
"""

import json
import os
import random
import shutil
import subprocess
import sys
import tarfile
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from kinds import SMALL_DISK
from script_jobs import ScriptJob
from world import HERE, PATIENCE

AT_ONCE = 4
# The site, the MPI, the ranks, and whether the toolchain names mpiexec.
LAUNCHES = [
    (site, mpi, ranks, launcher)
    for site in ("local", "slurm")
    for mpi in ("openmpi", "mpich")
    for ranks, launcher in [(1, False), (4, False), (4, site == "slurm")]
]
FAILING_BASH = [
    "test -f absent && echo found",
    "! echo NaN | grep -q NaN",
    "cat absent | tee copy\ntrue",
    "seq 3 | (cat; exit 4) | sort\ntrue",
    "lines=$(cat absent | wc -l)\ntrue",
    "cat absent | head -1",
    "(seq 99999; exit 4) | sort | head -1",
    "false\ntrue",
    "set +e\nfalse",
]
SOUND_BASH = [
    "",
    "yes | head -1",
    "first=$(seq 99999 | head -1)",
    "python3 -c 'while True: print(1)' | head -1",
    "seq 99999 | grep -q 1 && echo found",
    "! seq 9 | grep -q NaN",
    "cat absent | tee copy || true",
    "test -f absent && echo found\necho went on",
    "echo note >/dev/stderr",
    "echo note | tee /dev/stdout >/dev/stderr",
    "sleep 600 &",
]
# What the reason must name, for each fault of a rank that ends the launch.
REASONS = {
    "exit": "exit status 3",
    "crash": "",
    "abort0": "MPI_Abort",
    "abort5": "MPI_Abort",
}
RANK_FAULTS = [*REASONS, "nan", "error", "wrong", "silent", "gives-up", "idle", "touch"]
PASTS = ["nothing", "input", "earlier job", "earlier attempt", "copied", "unpacked"]
LOSSES = {
    "cut": ": >job.out",
    "replaced": "grep -v ERROR job.out >rest || :; mv rest job.out",
    "full": "",
    "full while idle": "",
}
small_disk = threading.Lock()


class Job:
    """One seed's choices, and the project that they make."""

    def __init__(self, root: Path, seed: int) -> None:
        self.root, self.project, self.random = (
            root,
            root / "project",
            random.Random(seed),
        )
        pick = self.random.choice
        self.site, self.mpi, self.ranks, self.names_mpiexec = pick(LAUNCHES)
        self.place = pick(["output", "output", "w", "a"])
        self.failing = pick(["nothing"] * 5 + ["before", "after"] + ["rank"] * 3)
        self.fault = pick(RANK_FAULTS) if self.failing == "rank" else "none"
        self.past = pick(PASTS)
        self.loss = pick(["none"] * 16 + list(LOSSES))
        self.bash = {
            key: pick(FAILING_BASH if self.failing == key else SOUND_BASH)
            for key in ("before", "after")
        }
        self.lines, self.width = pick([(0, 1), (0, 1), (400, 1), (40, 3000)])
        self.clock = pick([None, 0, 4_000_000_000])

    def story(self) -> str:
        launcher = " by mpiexec" * self.names_mpiexec
        fault = self.bash.get(self.failing, self.fault)
        return (
            f"{self.site}, {self.ranks} of {self.mpi}{launcher}, writes to {self.place}, "
            f"fails in {self.failing} ({fault!r}), finds {self.past}, loses {self.loss}"
        )

    def is_sound(self) -> bool:
        return self.failing == "nothing" and self.loss in ("none", "full while idle")

    def old_logs(self, folder: Path) -> None:
        """A whole and right answer, byte for byte as the program writes it."""
        folder.mkdir()
        steps = (
            f"step {n:{self.width}} mass = 1.000000000000\n" for n in range(self.lines)
        )
        text = "".join(["mass = 1.000000000000\n", *steps, "energy = 41.7\n"])
        for rank in range(self.ranks):
            (folder / f"result.{rank}.log").write_text(text)
            if self.clock is not None:
                os.utime(folder / f"result.{rank}.log", (self.clock, self.clock))

    def write(self, programs: Path) -> None:
        self.project.mkdir(parents=True)
        self.old_logs(self.project / "old")
        with tarfile.open(self.project / "old.tar", "w") as archive:
            archive.add(self.project / "old", ".")
        names = [f"result.{rank}.log" for rank in range(self.ranks)]
        first_attempt = "cp old/* .; cat old/*; touch tried; exit 1"
        inputs, before = {
            "nothing": ([], ""),
            "input": (["old/*"], ""),
            "earlier job": ([f"{{run.first}}/{name}" for name in names], ""),
            "earlier attempt": (["old"], f"[ -e tried ] || {{ {first_attempt}; }}"),
            "copied": (["old"], "cp old/* ."),
            "unpacked": (["old.tar"], "tar -xf old.tar 2>/dev/null"),
        }[self.past]
        culprit = self.random.randrange(self.ranks)
        words = [self.place, self.fault, culprit, self.loss, self.lines, self.width]
        keys = {
            "command": [str(programs / self.mpi), *map(str, words)],
            "ranks": self.ranks,
            "nodes": min(self.ranks, 2),
            "cores_per_rank": 1,
            "exclusive": False,
            # MPICH's own launcher can hang across nodes when a rank exits, until this limit.
            "time": "2m",
            "modules": [self.mpi] * (self.site == "slurm"),
            "inputs": inputs,
            "depends_on": ["first"] * (self.past == "earlier job"),
            "before": f"{before}\necho banner\n{self.bash['before']}",
            "after": f"{LOSSES.get(self.loss, '')}\n{self.bash['after']}",
        }
        file = "" if self.place == "output" else ", file = 'result.*.log'"
        launcher = "[toolchain.default]\nlauncher = ['mpiexec']\n" * self.names_mpiexec
        (self.project / "sortie.toml").write_text(
            f"{launcher}[job.first]\ninputs = ['old']\ncommand = \"sh -c 'cp old/* .'\"\n[job.main]\n"
            + "".join(f"{key} = {json.dumps(value)}\n" for key, value in keys.items())
            + f"metric.energy = {{ pattern = '^energy = (.*)', expect = 41.7, count = '{{ranks}}'{file} }}\n"
            + f"metric.mass = {{ pattern = 'mass = (.*)', take = 'all', expect = 1{file} }}\n"
            + f"metric.errors = {{ pattern = 'ERROR', count = 0{file} }}\n"
        )

    def run(self, program: Path, store: Path) -> Any:
        is_on_small_disk = self.loss.startswith("full")
        runs = (
            SMALL_DISK if is_on_small_disk else self.root
        ) / f"runs-{self.root.name}"
        (self.root / "home").mkdir()
        (self.root / "home/config.toml").write_text(
            f"store = '{store}'\nruns = '{runs}'\n"
        )
        environment = os.environ | {
            "SORTIE_HOME": str(self.root / "home"),
            "SORTIE_SITE": self.site,
            "BALLAST": str(SMALL_DISK / "ballast"),
            "OMPI_ALLOW_RUN_AS_ROOT": "1",
            "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        }
        with (
            small_disk if is_on_small_disk else nullcontext(),
            (self.root / "talk").open("w") as talk,
        ):
            for verb in ["run", "resume"][: 1 + (self.past == "earlier attempt")]:
                answer = subprocess.run(
                    [program, "--json", verb, "main"],
                    cwd=self.project,
                    env=environment,
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=talk,
                    timeout=PATIENCE,
                    check=False,
                )
            if is_on_small_disk:
                (SMALL_DISK / "ballast").unlink(missing_ok=True)
                shutil.move(runs, self.root)
        return (
            json.loads(answer.stdout).get("runs") or [{"state": "absent", "reason": ""}]
        )[-1]

    def objection(self, run: Any) -> str | None:
        said = f"{run['state']}: {run['reason']}"
        if self.is_sound():
            return None if run["state"] == "passed" else f"false failure: {said}"
        if run["state"] == "passed":
            return "false pass: it passed"
        named = REASONS.get(self.fault, "") if self.loss == "none" else ""
        # MPICH's own launcher gives one status for all its ranks, and not the first.
        if (
            self.fault == "exit"
            and self.mpi == "mpich"
            and (self.site == "local" or self.names_mpiexec)
        ):
            named = named and "exit status" * ("time limit" not in said)
        is_right = (
            run["state"] == "failed" and named in run["reason"] and "143" not in said
        )
        return None if is_right else f"wrong reason: {said}"


def is_script(seed: int) -> bool:
    return seed % 2 == 1


def inside(program: Path, scratch: Path, seeds: list[int]) -> bool:
    for mpi in "openmpi", "mpich":
        compiler = [f"mpicc.{mpi}", str(HERE / "solver.c"), "-o", str(scratch / mpi)]
        subprocess.run(compiler, check=True)

    def attempt(seed: int) -> tuple[bool, str | None]:
        job: Job | ScriptJob = (ScriptJob if is_script(seed) else Job)(
            scratch / str(seed), seed
        )
        job.write(scratch)
        objection = job.objection(job.run(program, scratch / "store"))
        lines = [f"{'FAILED' if objection else 'ok'} seed {seed}: {job.story()}"]
        print(*lines, *filter(None, [objection]), sep="\n    ", file=sys.stderr)
        if not objection:
            shutil.rmtree(job.root, ignore_errors=True)
        return job.is_sound(), objection

    with ThreadPoolExecutor(AT_ONCE) as pool:
        results = list(pool.map(attempt, seeds))
    found = Counter(why.split(":")[0] for _, why in results if why)
    harms = "false pass", "false failure", "wrong reason"
    sound = sum(is_sound for is_sound, _ in results)
    print(
        f"{len(results)} jobs, {sum(map(is_script, seeds))} of them scripts and {sound} sound:",
        ", ".join(f"{found[harm]} {harm}" for harm in harms),
    )
    for seed, (_, why) in zip(seeds, results):
        if why:
            print(f"seed {seed} failed; repeat it with: dev/faults --jobs {seed} 1")
    return not found


def on_cluster(
    options: list[str], program: Path, scratch: Path, seeds: list[int]
) -> bool:
    cluster = [
        HERE.parent / "cluster",
        "run",
        "--dir",
        scratch / "cluster",
        *options,
        "--",
    ]
    task = [sys.executable, "-B", __file__, program, scratch, *seeds]
    return subprocess.run([*map(str, cluster + task)], check=False).returncode == 0


if __name__ == "__main__":
    sys.exit(
        not inside(Path(sys.argv[1]), Path(sys.argv[2]), [*map(int, sys.argv[3:])])
    )
