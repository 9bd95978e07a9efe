"""`fovea archive`: copies the few kilobytes of a run that `fovea report` needs, to keep in a repository."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tyro

from envs import UserError, files
from envs.data import locations
from fovea import logs
from fovea.formats import stored_config
from fovea.runs import FREE, SWEEP_NOTE

COPIED = ("config.json", "results.json", "timing.json", SWEEP_NOTE)


@dataclass
class Args:
    """Copies a run's settings and scores, and a small copy of its curves, to another folder."""

    run: tyro.conf.Positional[Path]  # a finished run's folder
    to: tyro.conf.Positional[Path]  # a new folder, or an earlier copy of the same run


def identity(folder: Path) -> dict[str, object]:
    config = stored_config(folder)
    return {key: value for key, value in config.items() if value is not None and not FREE.fullmatch(key)}


def main(args: Args) -> None:
    run = locations.expand(args.run)
    to = locations.expand(args.to)
    if not (stored_config(run) and (run / "results.json").exists()):
        raise UserError(f"{run} holds no run with results. Give a finished run's folder.")
    found = {file.name for file in to.iterdir()} if to.exists() else set()
    if found and (to.samefile(run) or found - {*COPIED, logs.SMALL_COPY} or identity(to) != identity(run)):
        raise UserError(f"{to} holds something other than a copy of this run. Give a new folder.")
    curves = {}
    for tag, curve in logs.read_curves(run).items():
        steps, values = logs.thinned(np.stack(curve))
        curves[tag] = {"steps": [round(step) for step in steps], "values": [float(f"{value:.4g}") for value in values]}

    to.mkdir(parents=True, exist_ok=True)
    for name in COPIED:
        if (run / name).exists():
            files.write_bytes(to / name, (run / name).read_bytes())
    files.write_bytes(to / logs.SMALL_COPY, json.dumps({"format": files.FORMAT, "curves": curves}).encode() + b"\n")
    print(f"Copied {run} to {to}, with {len(curves)} curves.")


def cli(argv: list[str]) -> None:
    main(tyro.cli(Args, args=argv, prog="fovea archive"))
