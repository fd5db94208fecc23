"""The kinds of fault. Each does its harm to a `World`, which is then left to recover."""

import os
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from script_world import ScriptWorld
from witness import CLUSTER
from world import Stuck, World, order, slurm, wait_until

# The only node of the partition `fragile`.
NODE = "n3003"
SMALL_DISK = CLUSTER / "small"
# A job of the partition `gpu-2080ti` preempts those of `ckpt` on this node.
PREEMPTED_NODE = "g3001"


def meddle(world: World) -> None:
    """What an impatient user tries while something is wrong."""
    for words in "status", world.pick("resume --detach", "clean --runs", "clean --all"):
        world.hurried(words)


def prepare_submission(world: World) -> str:
    """Returns the command that submits next: the first one, or one that resumes some or all runs."""
    history = world.pick("run", "run", "resume", "resume some")
    if history == "run":
        world.sortie("build")
        world.close_gate()
        return "run main --detach"
    world.run_to_gate()
    if history == "resume":
        slurm("scancel", *world.queued() or [])
        wait_until("the jobs end", world.is_quiet)
    else:
        jobs = sorted({str(run.job) for run in world.sortie("status")})
        cancel(jobs[world.random.randrange(2) % len(jobs) :: 2])
    world.sortie("status")
    return "resume --detach"


def cancel(jobs: list[str]) -> None:
    slurm("scancel", *jobs)
    wait_for_end(jobs)


def wait_for_end(jobs: list[str]) -> None:
    def have_ended() -> bool:
        listing = slurm("squeue", "-h", "--array", "-o", "%i")
        return listing is not None and set(listing.split()).isdisjoint(jobs)

    wait_until("the jobs end", have_ended)


def killed_copy(world: World) -> None:
    """A script has no build. All that the store gets for it is a copy of sortie."""
    if world.pick("first", "cleaned") == "first":
        world.kill("run later --detach")
        world.sortie("run main --detach")
    else:
        world.sortie("run main --detach --sbatch=--begin=now+3")
        world.sortie("cancel --all")
        world.settle()
        world.sortie("clean --builds")
        world.kill("resume --detach")


def killed_build(world: World) -> None:
    if isinstance(world, ScriptWorld):
        return killed_copy(world)
    history = world.pick("first", "edited", "cleaned", "in a job")
    if history == "edited":
        world.sortie("build")
        world.edit()
    elif history == "in a job":
        recipe = world.project / "sortie.toml"
        text = recipe.read_text().replace("[build]", "[build]\nrequest.cores = 1")
        recipe.write_text(text)
    elif history == "cleaned":
        # The run keeps the names of its prefixes, which the killed build makes again.
        world.sortie("run first --detach --sbatch=--begin=now+1")
        world.sortie("cancel --all")
        world.settle()
        # The store's copy of sortie comes back, as with any other project's run.
        copy = next(world.root.rglob("store/sortie-*"))
        aside = copy.rename(world.root / "aside")
        world.sortie("clean --builds")
        aside.rename(copy)
    moment = world.pick("anywhere", "anywhere", "app", *["dep"] * (history != "edited"))
    if moment == "anywhere":
        world.kill("build")
    else:
        world.kill_while_installing(moment)
    if history == "cleaned":
        world.sortie("resume --detach")
        world.settle()
        world.sortie("clean --runs")
    else:
        # At once, while what the killed one started may still be at work.
        world.sortie("run main --detach")


def killed_run(world: World) -> None:
    world.kill(prepare_submission(world))
    meddle(world)


def killed_clean(world: World) -> None:
    world.sortie("run later")
    world.edit()
    world.run_to_gate()
    world.edit()
    world.sortie("build")
    world.kill("clean --all")
    world.sortie("run client0 --detach")


def controller(world: World) -> None:
    moment = world.pick("submitting", "answering", "running", "ending")
    if moment == "answering":
        world.close_gate()
        world.break_program("sbatch", "frozen")
        world.sortie("run main --detach")
        world.mend_programs()
        return meddle(world)
    # A controller that is killed forgets the jobs that it has not saved, which is no fault of sortie's.
    stop = world.pick("TERM", "STOP", *["KILL"] * (moment == "running"))
    if moment == "submitting":
        world.sortie("build")
    else:
        world.run_to_gate()
    if stop == "KILL":
        saved, now = CLUSTER / "state/job_state", time.time()
        slurm("scontrol", "update", f"job={(world.queued() or [])[0]}", "nice=1")
        wait_until(
            "the state is saved", lambda: saved.exists() and saved.stat().st_mtime > now
        )
    order(f"{stop} slurmctld")
    try:
        if moment == "submitting":
            world.hurried("run main --detach")
        elif moment == "ending":
            world.open_gate()
        meddle(world)
    finally:
        order("CONT slurmctld" if stop == "STOP" else "start slurmctld")


def node(world: World) -> None:
    harm = world.pick("KILL", "crash")
    is_noticed = harm == "crash" or world.pick("noticed", "unnoticed") == "noticed"
    requeue = world.pick("--requeue", "--no-requeue")
    world.run_to_gate(f"--partition fragile --sbatch={requeue}")
    world.is_destructive = is_noticed
    order(f"{harm} {NODE}")
    try:
        if is_noticed:
            # As Slurm does after SlurmdTimeout.
            slurm("scontrol", "update", f"node={NODE}", "state=down", "reason=silent")
        if world.pick("goes on", "waits") == "goes on":
            world.open_gate()
        meddle(world)
    finally:
        order(f"start {NODE}")
        slurm("scontrol", "update", f"node={NODE}", "state=resume")


def sbatch_timeout(world: World) -> None:
    words = prepare_submission(world)
    world.break_program(
        "sbatch", world.pick("timeout", "wrapper", "killed", "late", "mute")
    )
    if world.pick("waits", "waits", "ends at once") == "ends at once":
        world.open_gate()
    world.hurried(words)
    meddle(world)


def queries(world: World) -> None:
    world.run_to_gate()
    faults = "failing", "late", "forgetful", "noisy"
    fault = world.pick(*faults, "forgetful")
    world.break_program("squeue", fault)
    world.break_program("sacct", world.pick(*faults))
    if world.pick("new", "old", "old") == "old":
        for submission in world.root.rglob("*.submit"):
            os.utime(submission, (0, 0))
    meddle(world)
    ending = world.pick("later", "unseen", "cancelled")
    if ending == "cancelled":
        slurm("scancel", *world.queued() or [])
    if ending != "later":
        # The job's own last question to Slurm goes unanswered too.
        world.is_destructive = fault in ("failing", "forgetful")
        if ending == "unseen":
            world.open_gate()
        wait_until("the jobs end", world.is_quiet)
        world.hurried("status")


def full_disk(world: World) -> None:
    folder, ballast = SMALL_DISK / world.root.name, SMALL_DISK / "ballast"
    world.folders.append(folder)
    world.environment["SORTIE_HOME"] = str(folder)
    world.is_destructive = True
    if isinstance(world, ScriptWorld) and world.pick("records", "output") == "output":
        world.write_output_in(folder)
    moment = world.pick("building", "submitting", "running")
    if moment == "submitting":
        world.sortie("run later")
    elif moment == "running":
        world.run_to_gate()
    pages = world.random.randrange(
        {"building": 60, "submitting": 12, "running": 3}[moment]
    )
    world.story.append(f"{pages} pages free")
    # A running job may take a page between the measuring and the filling.
    while (excess := shutil.disk_usage(SMALL_DISK).free - pages * 4096) > 0:
        with ballast.open("ab") as file, suppress(OSError):
            os.posix_fallocate(file.fileno(), file.tell(), excess)
    try:
        if moment != "running":
            world.sortie("run main --detach")
        world.settle()
        world.sortie("resume --detach")
        world.settle()
    finally:
        ballast.unlink()


def read_only_home(world: World) -> None:
    home = CLUSTER / "writable" / world.root.name
    world.folders += [home, CLUSTER / "read-only" / home.name]
    home.mkdir()
    world.environment["HOME"] = str(home)
    setting = world.pick("nothing", "store", "store and runs", "all runs")
    if setting == "all runs":
        world.sortie("run later")
    elif setting != "nothing":
        for key in setting.split(" and "):
            world.sortie(f"config {key} {world.root / key}")
    world.environment["HOME"] = str(world.folders[-1])
    process = world.start("run main --detach")
    if bool(world.finish(process)) != (setting == "store and runs"):
        raise Stuck(f"`run` ended with {process.returncode}")
    meddle(world)
    if setting != "store and runs":
        world.environment["HOME"] = str(home)


def ten_clients(world: World) -> None:
    if world.pick("fresh", "cancelled") == "cancelled":
        world.run_to_gate()
        world.sortie("cancel --all")
        world.open_gate()
        world.edit()
    others = (
        "build",
        "status",
        "resume main",
        "resume main --detach",
        "clean",
        "clean --all",
    )
    calls = [
        f"run client{number} {world.random.choice(['', '--detach'])}"
        if number < 4
        else world.pick(*others)
        for number in range(10)
    ]
    world.random.shuffle(calls)
    for words, process in [(words, world.start(words)) for words in calls]:
        world.finish(process)
        # `clean --all` may remove a run that has ended before its follower has looked.
        statuses = (
            (0, 1) if words.startswith("run") and "clean --all" in calls else (0,)
        )
        if process.returncode not in statuses and not words.startswith("resume"):
            raise Stuck(f"`{words}` ended with {process.returncode}")


def preempted(world: World) -> None:
    requeue = world.pick("--requeue", "--no-requeue")
    # The flag is only for the job that is named, and not for the one before it in a chain.
    for recipe in world.project.glob("sortie.toml"):
        text = recipe.read_text()
        recipe.write_text(text.replace("[defaults]", "[defaults]\npartition = 'ckpt'"))
    world.run_to_gate(
        f"--partition ckpt --sbatch=--nodelist={PREEMPTED_NODE} --sbatch={requeue}"
    )
    owner = "--partition=gpu-2080ti", "--exclusive", "--chdir=/", "--output=/dev/null"
    slurm("sbatch", *owner, "--wrap=sleep 1")
    wait_until(
        "the program is interrupted",
        lambda: any(mark.word == "interrupted" for mark in world.marks()),
    )
    meddle(world)


def cancel_in_pack(world: World, run: str) -> None:
    world.sortie(f"cancel {run}")
    wait_until(
        "the run ends", lambda: world.sortie(f"status {run}")[0].state == "cancelled"
    )
    stopped = {Path(m.dir).name for m in world.marks() if m.word == "interrupted"}
    if stopped - {run} or not world.queued():
        raise Stuck(f"the cancelling of {run} has disturbed its pack")


def cancelled(world: World) -> None:
    """One job or task is ended, and resumed by three clients while the others are still there."""
    world.run_to_gate()
    runs = world.sortie("status")
    job = str(world.random.choice(runs).job)
    ids = " ".join(run.id for run in runs if run.job == job)
    ways = "by sortie", "by a killed sortie", "by scancel"
    way = world.pick(*ways, *["one run alone"] * (2 if " " in ids else 0))
    if way == "one run alone":
        cancel_in_pack(world, Path(world.marks()[0].dir).name)
    elif way == "by sortie":
        world.sortie(f"cancel {ids}")
        wait_for_end([job])
    else:
        if way == "by a killed sortie":
            world.kill(f"cancel {ids}")
        cancel([job])
    calls = "resume --detach", f"resume --detach {ids}", "resume main --detach"
    for process in [world.start(words) for words in calls]:
        world.finish(process)
    meddle(world)


KINDS: list[Callable[[World], None]] = [
    killed_build,
    killed_run,
    killed_clean,
    controller,
    node,
    sbatch_timeout,
    queries,
    full_disk,
    read_only_home,
    ten_clients,
    preempted,
    cancelled,
]
# There is one node to break, one disk to fill and one node to be preempted on.
TURNS = [node, full_disk, preempted]
