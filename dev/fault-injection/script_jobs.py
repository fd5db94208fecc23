"""The scripts of `dev/faults --jobs`: a person's own, whose true outcome follows from how they are made.

A launch is put into one construct of the shell after another. It is handled if a handler is put around
it while its status still gets out. Every script ends with `echo done`.
"""

import json
import os
import random
import subprocess
from pathlib import Path
from typing import Any

from world import PATIENCE

# In these constructs, `@` stands for the commands inside, `{@}` for them as one command, `#` for a number
# that no other construct has, and `FILE` for a script that holds the commands.
PREFIXES = ["timeout 100 @", "env X=1 @", "X=1 @", "nice @", "command @"]
AROUND_ONE_COMMAND = [
    'go#() { "$@"; }\ngo# @',
    'line="@"\n$line',
    'eval "@"',
    "sh -c '@'",
    "bash -c '@'",
]
KEEP_STATUS = [
    "(\n@\n)",
    "cd . && {@}",
    "work#() {\n@\n}\nwork#",
    'work#() {\n@\nstatus#=$?\necho over\nreturn "$status#"\n}\nwork#',
    "{@} &\nwait $!",
    '{@} &\npid#=$!\necho started\nwait "$pid#"',
    "echo input | {@}",
    "out=$(\n@\n)",
    "{@} >step#.log",
    "if [ -d . ]; then\n@\nfi",
    "case a in\nb) echo other ;;\na)\n@\n;;\nesac",
    "bash FILE",
    "sh FILE",
    "./FILE",
    ". ./FILE",
]
KEEP_STATUS_IN_BASH = ["time {@}", "(\nset -o pipefail\n{@} | cat\n)"]
LOSE_STATUS = [
    "{@} | tee step#.log",
    "{@} 2>&1 | cat",
    "{@} &\nwait",
    "(\n@\necho over\n)",
    "work#() {\n@\necho over\n}\nwork#",
    "for turn# in 1 2; do\n@\ndone",
    "echo one | while read -r word#; do\n@\ndone",
    "for turn# in 1; do\n{@} &\ndone\nwait",
    'echo "$(\n@\n)"',
]
HANDLERS = [
    "@ || true",
    "@ || echo failed",
    "@ || { echo failed; touch failed#; }",
    "if @; then echo fine; else echo failed; fi",
    "if ! {@}; then echo failed; fi",
    "@\nif [ $? -ne 0 ]; then echo failed; fi",
    '@\ncode#=$?\necho "it gave $code#"\n[ "$code#" = 0 ] || echo failed',
    "@\ncase $? in 0) ;; *) echo failed ;; esac",
    'check#() { [ "$1" = 0 ] || echo failed; }\n@\ncheck# $?',
]
HANDLERS_IN_BASH = [
    "@\nif (($?)); then echo failed; fi",
    "{@} | cat\n[[ ${PIPESTATUS[0]} == 0 ]] || echo failed",
]
# This is the only handler for a launch whose fault is the variable, so that its second try succeeds.
RETRY = "for FAULT in exit none; do\nexport FAULT\n@ && break\ndone"
# These look at a status, and yet let no failure be forgiven.
NO_HANDLERS = [
    "@ && echo fine",
    '@\necho "status $?"',
    '@\ncode#=$?\necho "status $code#"',
    'say#() { echo "$1"; }\n@\nsay# "status $?"',
    "@\necho over\nif [ $? -ne 0 ]; then echo failed; fi",
    "{@} | cat || echo failed",
    "{@} &\nwait || echo failed",
    "false || {@}",
    "for try# in 1 2; do\n@ && break\ndone\necho tried",
    "@ || exit 1",
    "@ || { echo failed; exit 1; }",
    "work#() {\n@ || return 1\n}\nwork#",
]
FAILURES = ["exit", "crash", "abort5", "./absent", "absent", "./not-executable"]
WRONG_VALUES = ["wrong", "nan", "gives-up", "idle", "touch"]
ANSWER = "mass = 1.000000000000\nenergy = 41.7\n"


class ScriptJob:
    """One seed's script, and the folder that it is submitted from."""

    def __init__(self, root: Path, seed: int) -> None:
        self.root, self.project = root, root / "project"
        self.random = random.Random(seed)
        pick = self.random.choice
        self.site = pick(["slurm"] * 5 + ["local"])
        self.shell, self.mpi = pick(["bash", "sh"]), pick(["mpich", "mpich", "openmpi"])
        # This is where the launch that gives the metrics writes. The others write to the other place.
        self.place = pick(["output", "w", "a"])
        self.has_old_results = pick([False, True])
        self.clock = pick([None, 0, 4_000_000_000])
        self.failing = pick(["nothing"] * 4 + ["launch"] * 4 + ["value"])
        self.fault = {
            "nothing": "none",
            "launch": pick([*FAILURES, "exit", "crash", "abort0"]),
            "value": pick(WRONG_VALUES),
        }[self.failing]
        self.files: dict[str, str] = {}
        self.constructs = 0
        self.handled = pick([0, 1, 1, 2] if self.is_sound() else [0, 0, 1])
        self.text = self.script()

    def story(self) -> str:
        return (
            f"{self.site}, a script for {self.shell} with {self.mpi}, writes to {self.place}, "
            f"fails in {self.failing} ({self.fault!r}), handles {self.handled}"
            + ", finds old results"
            * self.has_old_results
        )

    def is_sound(self) -> bool:
        return self.failing == "nothing"

    def launch(self, fault: str, place: str) -> str:
        pmi = {"mpich": "pmi2", "openmpi": "pmix"}[self.mpi]
        launchers = ["", f"mpiexec.{self.mpi} -n 2 "]
        if self.site == "slurm":
            launchers += [f"srun --mpi={pmi} -n 1 ", f"srun --mpi={pmi} -K "]
        launcher = self.random.choice(launchers)
        # Open MPI's own daemon may lose the message, which is the only sign of an abort with code 0.
        if fault == "abort0" and self.mpi == "openmpi" and "srun" not in launcher:
            fault = "abort5"
        program = f"./solver {place} {fault} 0 none 0 1"
        if "absent" in fault or "executable" in fault:
            program = f"{fault} input"
        return launcher + program

    def put(self, inner: str, constructs: list[str]) -> str:
        construct = self.random.choice(constructs)
        self.constructs += 1
        construct = construct.replace("#", str(self.constructs))
        if "FILE" in construct:
            name = f"part{self.constructs}.sh"
            self.files[name] = f"#!/bin/{self.shell}\n{inner}\n"
            is_for_bash = self.shell == "bash" and construct.startswith("sh ")
            return "ba" * is_for_bash + construct.replace("FILE", name)
        is_one = not any(sign in inner for sign in "\n|&;")
        whole = inner if is_one else f"{{\n{inner}\n}}"
        marked = construct.replace('"$@"', "\0").replace("{@}", "\1").replace("@", "\2")
        return marked.translate({0: '"$@"', 1: whole, 2: inner})

    def nest(self, text: str, constructs: list[str], depths: list[int]) -> str:
        for _ in range(self.random.choice(depths)):
            text = self.put(text, constructs)
        return text

    def block(self, launch: str, role: str) -> str:
        """`role` is `handled`, `unhandled`, or `measured` for one whose output must be kept."""
        is_bash = self.shell == "bash"
        keeping = KEEP_STATUS + KEEP_STATUS_IN_BASH * is_bash
        if role == "measured":
            keeping = [it for it in keeping if "out=" not in it and ">" not in it]
        text = self.nest(launch, PREFIXES + AROUND_ONE_COMMAND, [0, 0, 1])
        text = self.nest(text, keeping, [0, 0, 1, 1, 2])
        if "$FAULT" in launch:
            text = self.put(text, [RETRY])
        elif role == "handled":
            text = self.put(text, HANDLERS + HANDLERS_IN_BASH * is_bash)
        elif role == "unhandled":
            text = self.nest(text, NO_HANDLERS, [0, 0, 1])
        # The option would hold inside too, and make a handler of what is none.
        keeping = [it for it in keeping if "pipefail" not in it]
        return self.nest(text, keeping + LOSE_STATUS * 2, [0, 1, 1, 2])

    def script(self) -> str:
        other_place = "w" if self.place == "output" else "output"
        value = self.fault if self.failing == "value" else "none"
        blocks = [self.block(self.launch(value, self.place), "measured")]
        failures = [
            self.launch(self.random.choice([*FAILURES, "$FAULT"]), other_place)
            for _ in range(self.handled)
        ]
        blocks += [self.block(launch, "handled") for launch in failures]
        if self.failing == "launch":
            launch = self.launch(self.fault, other_place)
            if failures and "$FAULT" not in failures[0] and self.random.random() < 0.3:
                # The same words are handled in one place, and not in another.
                launch, self.fault = failures[0], "as the handled one"
            blocks.append(self.block(launch, "unhandled"))
        self.random.shuffle(blocks)
        file = "" if self.place == "output" else ", file = 'result.*.log'"
        head = [
            f"#!/bin/{self.shell}",
            "#SBATCH --nodes=1 --ntasks=2 --time=2 --output=job.log --open-mode=append",
            f"# sortie: metric.energy = {{ pattern = '^energy = (.*)', take = 'all', expect = 41.7{file} }}",
            f"# sortie: metric.mass = {{ pattern = '^mass = (.*)', take = 'all', expect = 1{file} }}",
        ]
        return "\n".join([*head, *blocks, "echo done\n"])

    def write(self, programs: Path) -> None:
        self.project.mkdir(parents=True)
        (self.project / "solver").symlink_to(programs / self.mpi)
        (self.project / "not-executable").write_text("#!/bin/sh\n")
        for name, text in (self.files | {"job.sh": self.text}).items():
            (self.project / name).write_text(text)
            (self.project / name).chmod(0o755)
        for name in ["result.0.log", "job.log"] * self.has_old_results:
            (self.project / name).write_text(ANSWER)
            if self.clock is not None:
                os.utime(self.project / name, (self.clock, self.clock))

    def run(self, program: Path, store: Path) -> Any:
        (self.root / "home").mkdir()
        (self.root / "home/config.toml").write_text(f"store = '{store}'\n")
        environment = os.environ | {
            "SORTIE_HOME": str(self.root / "home"),
            "SORTIE_SITE": self.site,
            "OMPI_ALLOW_RUN_AS_ROOT": "1",
            "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        }
        with (self.root / "talk").open("w") as talk:
            answer = subprocess.run(
                [program, "--json", "run", "job.sh"],
                cwd=self.project,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=talk,
                timeout=PATIENCE,
                check=False,
            )
        document = json.loads(answer.stdout)
        return (document.get("runs") or [{"state": "absent", "reason": document}])[-1]

    def objection(self, run: Any) -> str | None:
        said = f"{run['state']}: {run['reason']}"
        if not self.is_sound():
            if run["state"] == "passed":
                return "false pass: it passed"
            is_about_value = "energy" in said or "mass" in said or "result." in said
            is_right = is_about_value == (self.failing == "value")
            return (
                None
                if run["state"] == "failed" and is_right
                else f"wrong reason: {said}"
            )
        if run["state"] != "passed":
            return f"false failure: {said}"
        handled = run["script"]["handled"]
        if bool(handled) != bool(self.handled):
            return f"wrong reason: it says that the script handled {handled}"
        return None
