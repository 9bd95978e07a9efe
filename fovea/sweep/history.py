"""Decides whether the run that a folder already holds is a job's own, or one from before an edit or new data."""

import itertools
import re
import sys
from dataclasses import replace
from pathlib import Path

from envs.data.locations import find_set
from fovea.formats import UNKNOWN
from fovea.runs import FREE
from fovea.scripts import SCRIPTS
from fovea.sweep import inputs
from fovea.sweep.launch import Job


def script_of(job: Job) -> Path:
    return Path(job.command[1])


def objection(job: Job) -> str | None:
    """Why the run in the job's folder is not its own, if it is not."""
    run = job.run()
    if run is None:
        return None
    script = script_of(job)
    if run.algo != script.stem and run.algo in SCRIPTS and script in SCRIPTS.values():
        return f"was trained by what is now {run.algo}.py"
    fork = script not in SCRIPTS.values()  # an upgrade changes our own scripts too, and must not discard their runs
    known = set(run.code.split("+")) - {UNKNOWN}
    if fork and known - {job.code}:
        return f"was trained by another version of {script.name}"
    if changed := inputs.changed(job, run):
        return f"was trained before the content of its {changed[0]} changed"
    younger = {name for name, value in job.settings.items() if name not in run.config and value is not None}
    younger = {name for name in younger - {"data_sha1"} if not FREE.fullmatch(name) and (fork or name in job.flags())}
    if younger:
        return f"is older than {script.name}'s --{min(younger).replace('_', '-')}"
    generated = str(run.config.get("overlay")).startswith("generated")
    if generated and not job.settings.get("overlay_dir") and find_set("places365"):
        return "was trained with generated overlays, and Places365 has arrived"
    return None


def in_folder(job: Job, folder: Path) -> Job:
    command = [str(folder) if word == str(job.folder) else word for word in job.command]
    return replace(job, command=command, folder=folder)


def begun_elsewhere(job: Job) -> Job | None:
    """The job in the folder of its own run, if that began when its data or networks lay at other paths."""
    paths = [name for name in inputs.FLAGS if job.settings.get(name)]
    if not paths:
        return None
    same = [name for name in job.settings if name not in paths and not FREE.fullmatch(name)]
    same += [name for name in (*inputs.FLAGS, "overlay_dir") if name not in paths]
    stem = re.sub(r"(_seed\d+)_.*", r"\1", job.folder.name)
    for folder in sorted(job.folder.parent.glob(f"{stem}_*")):
        moved = in_folder(job, folder)
        run = moved.run()
        if run is None or not all(run.config.get(f"{name}_sha1") for name in paths):
            continue
        if all(run.config.get(name) == job.settings.get(name) for name in same) and objection(moved) is None:
            return moved
    return None


def placed(job: Job) -> Job:
    """The job in the first of FOLDER, FOLDER_2 and so on that holds its own run or none."""
    plain = job.folder
    reason = None
    for number in itertools.count(2):
        if (found := objection(job)) is None:
            break
        reason = f"{job.folder} {found}"
        job = in_folder(job, plain.with_name(f"{plain.name}_{number}"))
    if not job.folder.exists() and (moved := begun_elsewhere(job)):
        return moved
    if reason and not job.folder.exists():
        print(f"{reason}. It stays, and a new run goes to {job.folder}.", file=sys.stderr)
    return job


def doubt(job: Job) -> str | None:
    """What to warn of, where a job keeps a run that its script may no longer make."""
    run = job.run()
    script = script_of(job)
    if run and (changed := job.differences(run)):
        return f"began with another {', '.join(sorted(changed))}"
    if run is None or run.code == job.code:
        return None
    if run.code != UNKNOWN:
        return f"was trained by another version of {script.name}"
    return None if script in SCRIPTS.values() else f"does not record which version of {script.name} trained it"
