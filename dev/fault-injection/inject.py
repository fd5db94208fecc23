"""See dev/faults. With --inside, this is the part that runs on a cluster's login node."""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypedDict

import jobs
from kinds import KINDS, NODE, SMALL_DISK, TURNS, controller
from script_world import ScriptWorld
from witness import COMPLETIONS
from world import HERE, SHAPES, Stuck, World, shape_of, slurm, wait_until

AT_ONCE = 3
SETTINGS = [
    "JobCompType=jobcomp/filetxt",
    f"JobCompLoc={COMPLETIONS}",
    f"PartitionName=fragile Nodes={NODE} PreemptMode=OFF",
]
# One cluster really forgets its jobs, and the other keeps accounts.
CLUSTERS = [["--set", "MinJobAge=2"], ["--accounting"]]


class Result(TypedDict):
    seed: int
    story: str
    jobs: int
    objections: list[str]


def cluster_of(seed: int) -> int:
    return sum(divmod(seed, len(KINDS))) % len(CLUSTERS)


def is_on_script(seed: int) -> bool:
    """In four rounds, each kind meets a recipe and a script on each cluster."""
    turn, kind = divmod(seed, len(KINDS))
    return (kind // 2 + turn + turn // 2) % 2 == 1


def inject(program: Path, scratch: Path, seed: int) -> Result:
    """A kill that comes after sortie's end has shown where to aim, and is tried again."""
    kind = KINDS[seed % len(KINDS)]
    world_type = ScriptWorld if is_on_script(seed) else World
    for attempt in range(4):
        world = world_type(program, scratch / f"{seed}.{attempt}", seed)
        objections, runs = [], []
        try:
            kind(world)
            runs = world.recover()
        except Stuck as stuck:
            objections.append(f"stuck: {stuck}")
            world.open_gate()
            slurm("scancel", *world.queued() or [])
        witness = world.witness(runs)
        objections += witness.objections()
        for folder in world.folders:
            if folder.is_relative_to(SMALL_DISK) or not objections:
                shutil.rmtree(folder, ignore_errors=True)
        if objections or not world.has_missed:
            break
    else:
        objections.append("stuck: no kill came in time")
    story = ", ".join(world.story)
    return Result(seed=seed, story=story, jobs=len(witness.jobs), objections=objections)


def inside(program: Path, scratch: Path, seeds: list[int]) -> None:
    def in_turn(seeds: list[int]) -> None:
        for seed in seeds:
            sys.stdout.write(json.dumps(inject(program, scratch, seed)) + "\n")
            sys.stdout.flush()
            wait_until("the controller answers", lambda: slurm("squeue") is not None)

    of_kind = {
        kind: [s for s in seeds if KINDS[s % len(KINDS)] == kind] for kind in KINDS
    }
    # The controller is everyone's, so it is stopped when the rest is done.
    last = of_kind.pop(controller)
    lanes = [of_kind.pop(kind) for kind in TURNS]
    lanes += [
        [seed] for seed in sorted(seed for rest in of_kind.values() for seed in rest)
    ]
    with ThreadPoolExecutor(AT_ONCE) as pool:
        list(pool.map(in_turn, lanes))
    in_turn(last)


def on_cluster(
    options: list[str], program: Path, scratch: Path, seeds: list[int]
) -> list[Result]:
    options = options + [word for line in SETTINGS for word in ("--set", line)]
    cluster = [
        HERE.parent / "cluster",
        "run",
        "--dir",
        scratch / "cluster",
        *options,
        "--",
    ]
    task = json.dumps([str(program), str(scratch), seeds])
    results: list[Result] = []
    command = [*map(str, cluster), sys.executable, "-B", __file__, "--inside", task]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as worker:
        for line in worker.stdout or []:
            results.append(json.loads(line))
            seed, story = results[-1]["seed"], results[-1]["story"]
            word = "FAILED" if results[-1]["objections"] else "ok"
            lines = [
                f"{word} seed {seed}: {KINDS[seed % len(KINDS)].__name__}: {story}"
            ]
            print(*lines, *results[-1]["objections"], sep="\n    ", file=sys.stderr)
    return results


def report(results: list[Result], count: int) -> bool:
    print(f"{'kind':16}{'injections':>11}{'on scripts':>12}{'jobs':>6}{'failed':>8}")
    for place, kind in enumerate(KINDS):
        own = [result for result in results if result["seed"] % len(KINDS) == place]
        started = sum(result["jobs"] for result in own)
        failures = sum(bool(result["objections"]) for result in own)
        scripts = sum(is_on_script(result["seed"]) for result in own)
        print(f"{kind.__name__:16}{len(own):11}{scripts:12}{started:6}{failures:8}")
    found = Counter(
        why.split(":")[0] for result in results for why in result["objections"]
    )
    harms = (
        "lost",
        "submitted twice",
        "wrongly passed",
        "unfinished prefix",
        "false alarm",
        "stuck",
    )
    tally = ", ".join(f"{found[harm]} {harm}" for harm in harms)
    print(f"{len(results)} of {count} injections: {tally}")
    for seed in sorted(result["seed"] for result in results if result["objections"]):
        print(f"seed {seed} failed; repeat it with: dev/faults {seed} 1")
    return len(results) == count and not found


def main() -> int:
    parser = argparse.ArgumentParser("dev/faults")
    parser.add_argument("seed", type=int, nargs="?", default=0, help="the first seed")
    parser.add_argument("count", type=int, nargs="?", help="480, or 2000 with --jobs")
    parser.add_argument(
        "--jobs", action="store_true", help="put the faults in the jobs"
    )
    parser.add_argument(
        "--sortie", type=Path, default=HERE / "../../target/debug/sortie"
    )
    names = [kind.__name__ for kind in KINDS]
    parser.add_argument("--kind", choices=names, action="append", help="only its seeds")
    parser.add_argument("--only", choices=["recipes", "scripts"], help="their seeds")
    parser.add_argument("--shape", choices=SHAPES, action="append", help="of recipes")
    parser.add_argument("--slurm", help="a prefix that dev/get-slurm filled")
    parser.add_argument("--inside", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.inside:
        program, folder, own = json.loads(arguments.inside)
        inside(Path(program), Path(folder), own)
        return 0
    if not arguments.sortie.exists():
        parser.error("there is no sortie to test; run cargo build, or give --sortie")
    scratch = Path(tempfile.mkdtemp(prefix="sortie-faults."))
    # A copy, which a build in the checkout leaves alone.
    program = Path(shutil.copy(arguments.sortie, scratch / "sortie"))
    version = ["--slurm", arguments.slurm] if arguments.slurm else []
    count = arguments.count or (2000 if arguments.jobs else 480)
    is_script = jobs.is_script if arguments.jobs else is_on_script
    all_seeds = [
        seed
        for seed in range(arguments.seed, arguments.seed + count)
        if arguments.only in (None, "scripts" if is_script(seed) else "recipes")
    ]
    if arguments.jobs:
        return conclude(jobs.on_cluster(version, program, scratch, all_seeds), scratch)
    seeds = [
        seed
        for seed in all_seeds
        if names[seed % len(names)] in (arguments.kind or names)
    ]
    if arguments.shape:
        seeds = [
            s for s in seeds if not is_on_script(s) and shape_of(s) in arguments.shape
        ]

    def share(place: int) -> list[Result]:
        own = [seed for seed in seeds if cluster_of(seed) == place]
        folder = scratch / str(place)
        return (
            on_cluster(CLUSTERS[place] + version, program, folder, own) if own else []
        )

    with ThreadPoolExecutor() as pool:
        results = [
            result for own in pool.map(share, range(len(CLUSTERS))) for result in own
        ]
    return conclude(report(results, len(seeds)), scratch)


def conclude(is_fine: bool, scratch: Path) -> int:
    if not is_fine:
        print(f"The projects that failed, and Slurm's logs, are in {scratch}")
        return 1
    shutil.rmtree(scratch)
    return 0


if __name__ == "__main__":
    sys.exit(main())
