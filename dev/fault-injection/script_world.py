"""A project that has only batch scripts of its own, and no recipe."""

import re
import subprocess
from pathlib import Path
from typing import Any

from witness import ARRAY_NAME, SCRIPT_MINUTES, ScriptWitness
from world import BEHAVIOURS, World

NAMES = ["main", "first", "later", "anew", *(f"client{n}" for n in range(10))]
SCRIPT = """#!/bin/{shell}
#SBATCH --time={minutes} --ntasks=1
#SBATCH {directives}
# sortie: metric.answer = {{ pattern = 'answer = (.*)', expect = 42 }}
export JOB=$SLURM_JOB_ID SCRIPT=$0
[ -z "$SLURM_ARRAY_JOB_ID" ] || JOB=${{SLURM_ARRAY_JOB_ID}}_$SLURM_ARRAY_TASK_ID
mark() {{
    echo "$JOB ${{SLURM_RESTART_COUNT:-0}} $PWD $1" >>"$WITNESS/marks"
}}
behaviour={behaviour}
{before}
{launcher} ./app "$behaviour"
echo "$JOB ${{SLURM_RESTART_COUNT:-0}} $PWD status-$?" >>"$WITNESS/marks"
echo done
"""
# Each array's option, and its tasks.
ARRAYS = {"array": ("0-2", [0, 1, 2]), "throttled array": ("1-7:2%2", [1, 3, 5, 7])}
TASKS = """case $SLURM_ARRAY_TASK_ID in {cases} esac
[ "$SLURM_ARRAY_TASK_COUNT $SLURM_ARRAY_TASK_MAX" = "{count} {last}" ] || mark other-array"""
# The first attempt is always right, and so must not decide the verdict.
REQUEUES = """if [ "${{SLURM_RESTART_COUNT:-0}}" = 0 ]; then
    ./app right
    if scontrol requeue "$SLURM_JOB_ID"; then {then}; fi
fi"""
# The successor replaces this job's output with the opposite answer. It has the real sbatch.
SUBMITS_ITSELF = """if [ "$1" = successor ]; then
    if [ "$behaviour" = right ]; then echo "answer = 41"; exit 1; fi
    echo "answer = 42"
    exit 0
fi
mark submits
/usr/bin/sbatch --dependency="afterany:$JOB" --output="slurm-$JOB.out" {itself} successor ||
    echo "no successor\""""
OWN_PATHS = {
    "by $0": '"$0"',
    "by its name": "main.sh",
    "by scontrol": """"$(scontrol show job "$JOB" | sed -n 's/^ *Command=\\([^ ]*\\).*/\\1/p')\"""",
}
SHAPES = ["single", *ARRAYS, *ARRAYS, "requeues itself", "submits itself"]


class ScriptWorld(World):
    """It takes the commands that are meant for a recipe, and runs a script for each job's name."""

    witness_type = ScriptWitness

    def write_project(self) -> None:
        shape = self.pick(*(f"script: {shape}" for shape in SHAPES)).partition(": ")[2]
        self.calls, self.flags, self.has_run_main = 0, "", False
        option, tasks = ARRAYS.get(shape, ("", [0]))
        self.behaviours = {task: self.pick(*BEHAVIOURS) for task in tasks}
        directives, before = f"--open-mode={self.pick('append', 'truncate')}", ""
        if option:
            directives += f" --array={option} --job-name={ARRAY_NAME}"
            cases = (f"{n}) behaviour={own} ;;" for n, own in self.behaviours.items())
            before = TASKS.format(
                cases=" ".join(cases), count=len(tasks), last=tasks[-1]
            )
        elif shape == "submits itself":
            before = SUBMITS_ITSELF.format(itself=OWN_PATHS[self.pick(*OWN_PATHS)])
        elif shape == "requeues itself":
            before = REQUEUES.format(then=self.pick("exit 0", "sleep 60; exit 0"))
        if shape != "submits itself":
            # Under the second name, an attempt finds the output of the one before it.
            name = self.pick("%x-%j.out", "%x-%a.out")
            directives += f" --output={name}"
        plain = {"directives": "--nodes=1", "behaviour": "right", "before": ""}
        main = {
            "directives": directives,
            "behaviour": self.behaviours[tasks[0]],
            "before": before,
        }
        shell, launcher = self.pick("bash", "sh"), self.pick("srun", "command")
        for name in NAMES:
            text = SCRIPT.format(
                shell=shell,
                minutes=SCRIPT_MINUTES,
                launcher=launcher,
                **(main if name == "main" else plain),
            )
            (self.project / f"{name}.sh").write_text(text)

    def behaviour_of(self, run: Any) -> str:
        is_main = run["job"] == "main.sh"
        return self.behaviours[run["point"].get("task", 0)] if is_main else "right"

    def start(
        self, words: str, *before: str, **variables: str
    ) -> subprocess.Popen[str]:
        words = re.sub(rf"(?<= )({'|'.join(NAMES)})(?= |$)", r"\1.sh", words)
        if words == "build":
            words = "status"
        elif words.startswith("run "):
            self.calls += 1
            self.has_run_main |= "main" in words
            words += f" --time {SCRIPT_MINUTES + self.calls}m {self.flags}"
        return super().start(words, *before, **variables)

    def edit(self) -> None:
        """The edit would spoil a run that had not kept its own copy of the script."""
        script = self.project / "main.sh"
        if self.has_run_main:
            script.write_text(script.read_text().replace('./app "$behaviour"', "true"))

    def write_output_in(self, folder: Path) -> None:
        """The output goes to `folder`, and sortie's own files go to the home."""
        folder.mkdir()
        del self.environment["SORTIE_HOME"]
        self.flags = f"--sbatch=--output={folder}/%j.out"
