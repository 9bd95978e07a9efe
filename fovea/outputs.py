"""The files that a user's flags name, such as --out."""

import os
from fnmatch import fnmatch
from pathlib import Path

from envs import files
from envs.data import locations
from envs.errors import UserError
from envs.flags import stored_config

# What the scripts, a sweep and `fovea archive` keep in a run's folder, besides a film of each mode.
RUN_FILES = (
    *("config.json", "results.json", "timing.json", "curves.json", "sweep.json", "wandb.json"),
    *("*.pt", "*.pt2", "panel.png", "examples.png", "masks.png"),
    *("events.out.tfevents.*", "log.txt", "slurm_job", ".lock"),
)


def prepare(path: Path, *suffixes: str, flag: str = "--out") -> Path:
    """Expands `~` and makes the folder, so that a path that may not be written is refused before the work.

    A link is followed, so that it stays a link when the file is replaced.
    """
    path = locations.expand(path)
    if suffixes and (path.is_dir() or path.suffix.lower() not in suffixes):
        raise UserError(f"Cannot write {path}. Give {flag} the name of a file that ends in {' or '.join(suffixes)}.")
    if path.exists() and not (path.is_file() and os.access(path, os.W_OK)):
        raise UserError(f"{path} is read-only, or not a plain file. Choose another {flag}.")
    target = Path(os.path.realpath(path))
    if _belongs_to_a_run(path) or _belongs_to_a_run(target):
        raise UserError(f"{path} belongs to a run. Choose another {flag}.")
    path = target if path.is_symlink() else path
    path.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(path.parent, os.W_OK):
        raise UserError(f"Cannot write in {path.parent}. Choose another {flag}.")
    return path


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
