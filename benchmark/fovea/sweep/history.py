"""Decides whether the run that a folder already holds is a job's own, or one from before an edit or new data."""

import itertools
import sys
from dataclasses import replace
from pathlib import Path

from envs.folders import UNKNOWN
from envs.locations import find_set
from fovea.runs import FREE, Run, read_run
from fovea.scripts import SCRIPTS
from fovea.sweep.launch import Job


def script_of(job: Job) -> Path:
    return Path(job.command[1])


def stored_run(job: Job) -> Run | None:
    try:
        return read_run(job.folder)
    except ValueError:  # there is none, or the script will say what is wrong with it
        return None


def objection(job: Job) -> str | None:
    """Why the run in the job's folder is not its own, if it is not."""
    run = stored_run(job)
    if run is None:
        return None
    script = script_of(job)
    fork = script not in SCRIPTS.values()  # an upgrade changes our own scripts too, and must not discard their runs
    known = set(run.code.split("+")) - {UNKNOWN}
    # A script that records no origin keeps a run whose preset has changed, and the sweep warns of that.
    kept_preset = not run.origin("code") and job.differences()
    if fork and known - {job.code} and not kept_preset:
        return f"was trained by another version of {script.name}"
    younger = {name for name, value in job.settings.items() if name not in run.config and value is not None}
    younger = {name for name in younger if not FREE.fullmatch(name) and (fork or name in job.flags())}
    if younger:
        return f"is older than {script.name}'s --{min(younger).replace('_', '-')}"
    if run.config.get("overlay") == "generated" and not job.settings.get("overlay_dir") and find_set("places365"):
        return "was trained with generated overlays, and Places365 has arrived"
    return None


def placed(job: Job) -> Job:
    """The job in the first of FOLDER, FOLDER_2 and so on that holds its own run or none."""
    plain = job.folder
    reason = None
    for number in itertools.count(2):
        if (found := objection(job)) is None:
            break
        reason = f"{job.folder} {found}"
        folder = plain.with_name(f"{plain.name}_{number}")
        command = [str(folder) if word == str(job.folder) else word for word in job.command]
        job = replace(job, command=command, folder=folder)
    if reason and not job.folder.exists():
        print(f"{reason}. It stays, and a new run goes to {job.folder}.", file=sys.stderr)
    return job


def doubt(job: Job) -> str | None:
    """What to warn of, where a job keeps a run that its script may no longer make."""
    run = stored_run(job)
    script = script_of(job)
    if run is None or run.code == job.code:
        return None
    if run.code != UNKNOWN:
        return f"was trained by another version of {script.name}"
    return None if script in SCRIPTS.values() else f"does not record which version of {script.name} trained it"
