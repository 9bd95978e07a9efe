"""The files that a user's flags name, such as --out."""

import os
from fnmatch import fnmatch
from pathlib import Path

from envs import files
from envs.data import locations
from envs.errors import UserError
from fovea.formats import stored_config

# What the scripts, a sweep and `fovea archive` keep in a run's folder, besides a film of each mode.
RUN_FILES = (
    *("config.json", "results.json", "timing.json", "curves.json", "sweep.json", "wandb.json"),
    *("*.pt", "*.pt2", "panel.png", "examples.png", "masks.png"),
    *("events.out.tfevents.*", "log.txt", "slurm_job", ".lock"),
)


def prepare(path: Path, *suffixes: str, flag: str = "--out") -> Path:
    """As `files.writable`, and no file of a run may be named."""
    path = locations.expand(path)
    if _belongs_to_a_run(path) or _belongs_to_a_run(Path(os.path.realpath(path))):
        raise UserError(f"{path} belongs to a run. Choose another {flag}.")
    return files.writable(path, *suffixes, flag=flag)


def _belongs_to_a_run(path: Path) -> bool:
    """Whether a run has this file or may yet write it. Some file systems ignore the case of a name."""
    folder = path.parent
    if folder.name == "replay" and stored_config(folder.parent):
        return True
    config = stored_config(folder)
    if not config:
        return False
    if path.suffix.lower() != ".mp4":
        return any(fnmatch(path.name.lower(), pattern) for pattern in RUN_FILES)
    scored = files.read_json(folder / "results.json").get("eval", {}) if (folder / "results.json").exists() else {}
    modes = {mode.lower() for mode in (*config.get("eval_modes", ()), *scored)}
    return path.stem.lower().removesuffix("_adapted") in modes
