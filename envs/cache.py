"""The experts and segmenters under runs/, which scripts share as files."""

import importlib.util
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from filelock import FileLock

from envs import external, files, flags, origins
from envs.errors import UserError
from envs.folders import first_match
from envs.stopping import on_stop_signals


def stored_program(given: str | None, name: str) -> Path | None:
    """The exported network that a flag names, by its file or by its run's folder, if the flag was given."""
    return find_program(given, name) if given else None


def find_program(given: str, name: str) -> Path:
    path = Path(given).expanduser()
    if path.is_dir():
        path /= name
    if not (path.is_file() and path.suffix == ".pt2"):
        raise UserError(f"There is no exported network at {path}. Give a finished run's folder, or its {name}.")
    return path


def produce(run: Any, script: str, product: str, flags: dict[str, Any]) -> Path:
    """A file that another script makes, or has made. The run keeps a copy to resume with."""
    kept = run.dir / f"{script}.pt2"
    if run.step == 0:
        made = find_or_make(script, product, flags, run.args.device)
        files.read_description(made)  # if it is damaged, name the original
        with files.replacing(kept) as file:
            file.write(made.read_bytes())
    return kept


def find_or_make(script: str, product: str, options: dict[str, Any], device: str) -> Path:
    """The file that `script` makes from these flags and its present preset. If there is none, the script is run."""
    spec = importlib.util.find_spec(script)
    options = {name: value for name, value in options.items() if value is not None}
    plain = Path("runs", script, flags.file_name("_".join(f"{name}-{value}" for name, value in options.items())))
    if spec is None or spec.origin is None:
        if (plain / product).exists():
            return plain / product
        raise UserError(f"Cannot find {script}.py. Install fovea-rl, or copy that file next to this one.")
    head = flags.read_head(spec.origin)
    preset = head.preset(options["preset"], options["env"])
    wanted = replace(preset, **{name.replace("-", "_"): value for name, value in options.items()})
    folder = first_match(plain, lambda config: head.has_flags_of(config, wanted))
    if folder != plain and not folder.exists():
        print(f"The preset of {script}.py has changed since {plain} was made, so it runs again.")

    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".cache.lock"):  # parallel runs wait here for the first
        with FileLock(folder / ".lock"):  # and here for a child that outlived its killed parent
            made = (folder / product).exists()
        if not made:
            _check_that_a_child_finds(options["env"], script)
            _run(spec.origin, {**options, "device": device, "run-dir": folder})
    if flags.stored_config(folder).get("origin", {}).get("code") != [origins.code_fingerprint(spec.origin)]:
        print(f"{folder} was made by another version of {script}.py. If you edited it, delete that folder.")
    return folder / product


def _check_that_a_child_finds(task: str, script: str) -> None:
    if ":" in task and external.only_in_this_process(task):
        cause = f"{task} is registered in this program only, and {script}.py runs in a process of its own"
        raise UserError(f"{cause}. Register it in a file and give module:Id-v0, or call {script}.main here first.")


def _run(script: str, options: dict[str, Any]) -> None:
    child = subprocess.Popen([sys.executable, script, *(f"--{name}={value}" for name, value in options.items())])
    with on_stop_signals(child.terminate):  # it saves and exits, and so do we
        status = child.wait()
    if status:
        sys.exit(status if status > 0 else f"error: {Path(script).name} was killed. Run this again to continue.")
