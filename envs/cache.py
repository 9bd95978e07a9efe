"""The experts and segmenters under runs/, which scripts share as files."""

import importlib.util
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from filelock import FileLock

from envs import files, flags, origins
from envs.errors import UserError
from envs.folders import first_match
from envs.own import external
from envs.own.labelling import find_program as find_program
from envs.stopping import on_stop_signals


def stored_program(given: str | None, name: str) -> Path | None:
    """The exported network that a flag names, by its file or by its run's folder, if the flag was given."""
    return find_program(given, name) if given else None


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
    if script == "drqv2_expert":
        return _ask_for_expert(spec.origin, {**options, "device": device})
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
            external.check_that_a_child_finds(options["env"], script)
            _run(spec.origin, {**options, "device": device, "run-dir": folder})
    if flags.stored_config(folder).get("origin", {}).get("code") != [origins.code_fingerprint(spec.origin)]:
        print(f"{folder} was made by another version of {script}.py. If you edited it, delete that folder.")
    return folder / product


def _ask_for_expert(script: str, options: dict[str, Any]) -> Path:
    """drqv2_expert.py finds its own folder, returns at once if it has run before, and says where."""
    external.check_that_a_child_finds(options["env"], "drqv2_expert")
    print(said := _run(script, options, subprocess.PIPE), end="")
    return Path(re.findall(r"from step \d+, in (.+)", said)[0], "policy.pt2")


def _run(script: str, options: dict[str, Any], stdout: int | None = None) -> str:
    command = [sys.executable, script, *(f"--{name}={value}" for name, value in options.items())]
    child = subprocess.Popen(command, stdout=stdout, text=True)
    with on_stop_signals(child.terminate):  # it saves and exits, and so do we
        said = child.communicate()[0]
    if status := child.returncode:
        sys.exit(status if status > 0 else f"error: {Path(script).name} was killed. Run this again to continue.")
    return said
