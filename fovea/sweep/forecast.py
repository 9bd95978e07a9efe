"""What a paper's table will lack, and how long it will take, before any of it starts."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

from envs import UserError
from envs.data import sets
from envs.data.locations import find_set
from fovea.scripts import SCRIPTS, TEACHERS, read_head
from fovea.sweep.launch import Job

OURS = 10  # words at the start of a job's command: Python, the script, and the four flags that the sweep sets
SETS = {
    "places365": "Places365 (24 GB), for the overlay pictures",
    "dmcgb": "DMC-GB's colours and clips, for the test modes",
    "davis": "DAVIS 2017, for the distracting modes",
}


def missing_data(jobs: list[Job]) -> list[str]:
    """A line for each of the papers' data sets that these jobs need, and that is absent or partial."""
    lacks: dict[str, list[Job]] = {name: [] for name in SETS}
    places = find_set("places365")
    modes = {(mode, job.settings.get("video_dir")) for job in jobs for mode in job.settings.get("eval_modes") or ()}
    labels = {mode: sets.current_source(*mode)[0] for mode in modes if mode[0].startswith(("color", "video", "distr"))}
    for job in jobs:
        settings = job.settings
        augmentations = settings.get("augs") or [settings.get("aug", "overlay")]
        if "overlay" in augmentations and "overlay_dir" in settings and not (places or settings["overlay_dir"]):
            lacks["places365"].append(job)
        used = {mode: labels.get((mode, settings.get("video_dir")), "") for mode in settings.get("eval_modes") or ()}
        short = [mode for mode, label in used.items() if label.startswith(("generated", "official subset"))]
        for name in {"davis" if mode.startswith("distracting") else "dmcgb" for mode in short}:
            lacks[name].append(job)
    return [
        f"{SETS[name]} of {len(needing)} runs. Run `python -m envs download {name}`."
        for name, needing in lacks.items()
        if needing
    ]


def workloads(jobs: list[Job]) -> dict[tuple[str, ...], tuple[list[str], int]]:
    """For each script with its flags: a command to time, and the steps of all its runs. Students may need experts."""
    found: dict[tuple[str, ...], tuple[list[str], int]] = {}
    experts = set()
    head = read_head(SCRIPTS["drqv2_expert"])

    def add(script: str, place: list[str], flags: list[str], steps: int) -> None:
        command, before = found.get((script, *flags), ([script, *place, *flags], 0))
        found[script, *flags] = command, before + steps

    for job in jobs:
        settings, script = job.settings, job.command[1]
        place = ["--env", settings["env"], "--preset", settings["preset"]]
        add(script, place, job.command[OURS:], settings.get("total_steps", 0))
        expert = settings["env"], settings["seed"], settings.get("action_repeat")
        if TEACHERS.get(Path(script).stem) == "drqv2_expert" and not settings["expert"] and expert not in experts:
            experts.add(expert)
            steps = head.preset(settings["preset"], settings["env"])["total_steps"]
            add(str(SCRIPTS["drqv2_expert"]), place, [], steps)
    return found


def hours(jobs: list[Job], at_once: int | None, launcher: list[str], environ: dict[str, str]) -> list[str]:
    """Lines that say how long the jobs will train, from a few seconds of each script on its first task."""
    work = workloads(jobs)
    print(f"# Timing a few seconds of each of {len(work)} commands. --no-estimate skips this.", flush=True)
    commands = json.dumps([command for command, _ in work.values()])
    program = [*launcher, sys.executable, "-m", "fovea.sweep.pace"]
    done = subprocess.run(program, input=commands, env=environ, capture_output=True, text=True)
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2]
        raise UserError(f"The runs cannot be timed ({cause}). Mend that, or add --no-estimate.")

    lines, times, devices = [], [], set()
    for (script, *flags), (_, steps), pace in zip(
        work, work.values(), json.loads(done.stdout.splitlines()[-1]), strict=True
    ):
        name = shlex.join([Path(script).stem, *flags])
        if "error" in pace:
            lines.append(f"{'fails':>10}  {name}: {pace['error']}")
            continue
        times.append(steps * pace["seconds"] / 3600)
        devices.add(pace["device"])
        lines.append(f"{_shown(times[-1]):>8} h  {name}")
    if not times:
        return lines
    total = f"About {_shown(sum(times))} hours of training on {', '.join(sorted(devices))}, one run after another"
    if at_once and at_once > 1:
        total += f", or {_shown(sum(times) / at_once)} if {at_once} at a time do not slow each other"
    return [*lines, f"{total}. Starting, scoring, segmenters and VAI's first two stages come on top."]


def _shown(hours: float) -> str:
    return f"{hours:,.0f}" if hours >= 10 else f"{hours:.2g}"
