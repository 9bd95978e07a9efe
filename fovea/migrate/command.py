"""Rewrites a run's files in place.

The replay's new files are written beside the old, then the checkpoint, and last config.json. So a migration that was
killed is finished by the next one.
"""

import contextlib
import os
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import tyro
from torch import Tensor

import envs
from envs import UserError, files, origins, seeds
from envs.data import locations
from envs.data.overlays import GENERATED
from fovea import formats
from fovea.formats import UNKNOWN, Config
from fovea.migrate.conversions import CONVERSIONS
from fovea.scripts import OFFLINE, module_name

PIECE = 10_000  # rows to a file, at most, so that a large replay is never in memory whole
Tensors = dict[str, Tensor]


@dataclass
class Args:
    """Brings half-done runs to the present format, in place. Finished runs need no migration."""

    runs: tyro.conf.Positional[tuple[Path, ...]]  # run folders


def read(path: Path, mmap: bool = False) -> dict[str, Any]:
    with files.reading(path):
        return files.check_format(path, torch.load(path, "cpu", weights_only=True, mmap=mmap))


def write(path: Path, content: dict[str, Any]) -> None:
    with files.replacing(path) as file:
        torch.save({"format": files.FORMAT, **content}, file)


def new_config(folder: Path, config: Config) -> Config:
    config = {name: value for name, value in config.items() if value is not None or not name.endswith("_sha1")}
    origin = config.pop("origin", {})
    config |= {"format": files.FORMAT, "code": origin.get("code", [UNKNOWN]), "id": os.urandom(8).hex()}
    if config["algo"] == "vai" and not config["eval_modes"]:  # as under --stages 2
        config["eval_modes"] = ["train"]
    if (folder / "wandb.json").exists():
        config["id"] = files.read_json(folder / "wandb.json")["id"]
    if "frame_stack" in config and "camera" not in config and envs.find_task(config["env"]).camera:
        config["camera"] = "0"  # a run that names no camera looked through this one
    for name, copy in ("expert_sha1", "drqv2_expert.pt2"), ("segmenter_sha1", "segnet_pretrain.pt2"):
        if name not in config and (folder / copy).exists():
            config[name] = origins.file_hash(folder / copy)
    if config.get("overlay") == "generated":
        if origin.get("generator") == 2:  # version 1 is no longer drawn, so any pictures may follow it
            config |= GENERATED
    elif origin.get("overlay") not in (None, UNKNOWN):
        config["overlay_sha1"] = origin["overlay"]
    return config


def old_rows(folder: Path, count: int, first: int, end: int) -> Tensors:
    """Rows `first` to `end` of a replay that had `count` when it was saved."""
    starts = sorted(int(file.stem) for file in folder.glob("replay/*.pt") if file.stem.isdecimal())
    parts = []
    for start in (start for start in starts if start < min(count, end)):
        columns = read(folder / "replay" / f"{start}.pt", mmap=True)["columns"]
        if start <= first < start + len(columns["age"]):
            parts.append({name: column[first - start : end - start] for name, column in columns.items()})
            first += len(parts[-1]["age"])
    if first < end:
        raise UserError(f"{folder / 'replay'} lacks rows from row {first}. Restore it, or start anew.")
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


def write_replay(folder: Path, config: Config, state: dict[str, Any]) -> list[tuple[int, int]]:
    """Returns the pieces that it wrote."""
    if (count := state.get("rows")) is None:  # training is over
        return []
    # A row is now added when its action is chosen, so the observation that awaits one is not yet stored.
    last = count - (state["episode"]["actions"] is not None)
    oldest = max(0, count - min(config["buffer_size"], config["total_steps"]))
    pieces = [(start, min(start + PIECE, last)) for start in range(oldest, last, PIECE)]
    for start, end in pieces:
        rows = old_rows(folder, count, start, min(end + 1, count))
        if "action" in rows:  # a row held the action that led to it, and now holds the one that follows
            rows["action"] = rows["action"].roll(-1, 0)
        write(folder / f"replay_{start}.pt", {name: column[: end - start].clone() for name, column in rows.items()})
    return pieces


def new_checkpoint(config: Config, old: dict[str, Any], pieces: list[tuple[int, int]]) -> dict[str, Any]:
    new: dict[str, Any] = {
        name: part for name, part in old.items() if isinstance(part, dict) and "param_groups" in part
    }
    new |= {"networks": old["networks"], "rng": old["rng"]["cpu"]}
    new["progress"] = {name: old[name] for name in ("step", "updates", "seconds")}
    if config["algo"] not in OFFLINE:
        episode = old["episode"]
        number = episode["number"] - 1  # they were counted from 1, and a student had the even ones
        turns = {"student": torch.tensor([number % 2 == 1]), "lead": torch.tensor([0])}
        if episode["actions"] is None:
            snapshot = {"number": number + 1, "seed": seeds.episode_seed(config["seed"], number + 1), "actions": []}
        else:
            snapshot = episode | {"number": number}
        new |= {"tensors": turns if "expert" in config else {}, "episodes": [snapshot]}
        new["progress"]["pieces"] = pieces
    CONVERSIONS[config["algo"]](config, old, new)

    for optimizer in (part for part in new.values() if isinstance(part, dict) and "param_groups" in part):
        for group in optimizer["param_groups"]:
            group |= {"fused": True, "capturable": True}
        # Fused Adam reads a weight and its moments in the order of their memory, and every convolution's is this.
        for moments in optimizer["state"].values():
            for name, moment in moments.items():
                if isinstance(moment, Tensor) and moment.ndim == 4:
                    moments[name] = moment.clone(memory_format=torch.channels_last)
    return new


def delete_old_replay(folder: Path) -> None:
    for file in folder.glob("replay/*.pt"):
        if file.stem.isdecimal():
            file.unlink()
    with contextlib.suppress(OSError):
        (folder / "replay").rmdir()


def migrate(folder: Path) -> str:
    """Returns what to do next with the run."""
    if not (config := formats.stored_config(folder)):
        raise UserError(f"{folder} holds no run. Give a folder with a config.json that fovea wrote.")
    product = "masker.pt2" if config["algo"] == "vai" and config.get("stages") == 2 else "policy.pt2"
    if (folder / product).exists() or (folder / "segmenter.pt2").exists():
        return f"{folder} is finished, and opens as it is."
    with contextlib.ExitStack() as stack:
        if config["format"] == 1:
            config = formats.translated(config)
            cause = ", ".join(f"{name}={config[name]}" for name in formats.retired_flags(config))
            if cause or config["algo"] not in CONVERSIONS:
                cause = f"{config['algo']}.py cannot train with {cause}" if cause else "its script is not fovea's"
                fix = f"Commit {formats.LAST_RELEASE} of fovea can finish it"
                raise UserError(f"{folder} is left as it is, since {cause}. {fix}.")
            stack.callback(files.lock(folder).release)
            config = new_config(folder, config)
            for file in folder / "image_set.pt", folder / "checkpoint.pt":
                if file.exists() and (old := read(file)).pop("format") == 1:
                    write(file, new_checkpoint(config, old, write_replay(folder, config, old)) if "rng" in old else old)
            files.write_json(folder / "config.json", config)
        delete_old_replay(folder)
    return f"{folder} goes on with: python -m {module_name(config['algo'])} --run-dir {shlex.quote(str(folder))}"


def main(args: Args) -> int:
    """A run that cannot be migrated does not stop the others."""
    if not args.runs:
        raise UserError("Give a run's folder, as in: fovea migrate runs/eagle/*")
    failed = False
    for folder in args.runs:
        try:
            print(migrate(locations.expand(folder)))
        except UserError as error:
            print(f"error: {error}", file=sys.stderr)
            failed = True
    return int(failed)


def cli(argv: list[str]) -> int:
    return main(tyro.cli(Args, args=argv, prog="fovea migrate"))
