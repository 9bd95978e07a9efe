"""`fovea migrate`: brings half-done runs of eagle.py and drqv2_expert.py from format 1 to format 2.

The replay's new files are written beside the old, then the checkpoint, and last config.json. So a migration that was
killed is finished by the next one.
"""

import contextlib
import os
import re
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import tyro
from torch import Tensor

import envs
from envs import UserError, files, flags, origins, seeds
from envs.data import generated, locations
from envs.data.overlays import describe
from envs.folders import UNKNOWN
from fovea import formats
from fovea.formats import Config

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
        torch.save({"format": files.NEWEST, **content}, file)


def new_config(folder: Path, config: Config) -> Config:
    config = dict(config)
    origin = config.pop("origin", {})
    config |= {"format": files.NEWEST, "code": origin.get("code", [UNKNOWN]), "id": os.urandom(8).hex()}
    if config["algo"] == "drqv2_expert":
        return config
    if "camera" not in config and envs.find_task(config["env"]).camera:
        config["camera"] = "0"  # the view of every run before there was a choice
    if not config.get("expert_sha1"):
        config["expert_sha1"] = origins.file_hash(folder / "drqv2_expert.pt2")
    if config.get("overlay") == "generated":
        generator = origin.get("generator", 1)
        if generator == generated.NEWEST:  # version 1 is no longer drawn, so any pictures may follow it
            config |= {"overlay": describe("generated", generator), "overlay_sha1": f"generator {generator}"}
    elif origin.get("overlay") not in (None, UNKNOWN):
        config["overlay_sha1"] = origin["overlay"]
    return {name: value for name, value in config.items() if value is not None or name != "expert_sha1"}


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


def new_names(networks: Tensors, algo: str) -> Tensors:
    renamed = {}
    for name, weight in networks.items():
        if algo == "eagle":
            name = re.sub(r"student\.early\.(\d)", r"student.encoder.\1", name)
            name = re.sub(r"student\.late\.(\d)", lambda match: f"student.encoder.{int(match[1]) + 4}", name)
        renamed[name.replace("mask_model.colors", "colors")] = weight
    return renamed


def channels_last(trunk: Tensor) -> Tensor:
    """The weights of the layer that follows the student's 32 channels, which are now flattened in another order."""
    return trunk.unflatten(1, (32, -1)).transpose(1, 2).flatten(1).contiguous()


def new_checkpoint(config: Config, state: dict[str, Any], pieces: list[tuple[int, int]]) -> dict[str, Any]:
    algo = config["algo"]
    networks = new_names(state["networks"], algo)
    optimizers = {
        name: state[name] for name in (("critic", "actor") if algo == "drqv2_expert" else ("student", "mask"))
    }
    if algo == "eagle":
        networks["student.head.0.weight"] = channels_last(networks["student.head.0.weight"])
        trunk = optimizers["student"]["state"].get(8, {})  # after four convolutions' weights and biases
        trunk |= {name: channels_last(moment) for name, moment in trunk.items() if name != "step"}
    for optimizer in optimizers.values():
        optimizer["param_groups"][0] |= {"fused": True, "capturable": True}
        # Fused Adam reads a weight and its moments in the order of their memory, and every convolution's is this.
        for moments in optimizer["state"].values():
            for name, moment in moments.items():
                if isinstance(moment, Tensor) and moment.ndim == 4:
                    moments[name] = moment.clone(memory_format=torch.channels_last)

    episode = state["episode"]
    number = episode["number"] - 1  # they were counted from 1, and the student had the even ones
    turns = {"student": torch.tensor([number % 2 == 1]), "lead": torch.tensor([0])}
    if episode["actions"] is None:
        snapshot = {"number": number + 1, "seed": seeds.episode_seed(config["seed"], number + 1), "actions": []}
    else:
        snapshot = episode | {"number": number}
    return {
        "networks": networks,
        **optimizers,
        "progress": {name: state[name] for name in ("step", "updates", "seconds")} | {"pieces": pieces},
        "tensors": {} if algo == "drqv2_expert" else turns,
        "episodes": [snapshot],
        "rng": state["rng"]["cpu"],
    }


def delete_old_replay(folder: Path) -> None:
    for file in folder.glob("replay/*.pt"):
        if file.stem.isdecimal():
            file.unlink()
    with contextlib.suppress(OSError):
        (folder / "replay").rmdir()


def migrate(folder: Path) -> str:
    """Returns what to do next with the run."""
    if not (config := flags.stored_config(folder)):
        raise UserError(f"{folder} holds no run. Give a folder with a config.json that fovea wrote.")
    if (folder / "policy.pt2").exists():
        return f"{folder} is finished, and `fovea evaluate`, `show`, `export` and `report` open it as it is."
    with contextlib.ExitStack() as stack:
        if formats.is_outdated(config):
            config = formats.translated(config)
            if retired := formats.retired_flags(config):
                settings = ", ".join(f"{name}={config[name]}" for name in retired)
                cause = f"{folder} is left as it is, since {config['algo']}.py cannot train with {settings}"
                raise UserError(f"{cause}. Commit {formats.LAST_RELEASE} of fovea can finish it.")
            stack.callback(files.lock(folder).release)
            config = new_config(folder, config)
            checkpoint = folder / "checkpoint.pt"
            if checkpoint.exists() and (state := read(checkpoint))["format"] == 1:
                write(checkpoint, new_checkpoint(config, state, write_replay(folder, config, state)))
            files.write_json(folder / "config.json", config)
        if config["format"] == 1:
            return f"{folder} is in the format that {config['algo']}.py reads."
        delete_old_replay(folder)
    return f"{folder} goes on with: python {config['algo']}.py --run-dir {shlex.quote(str(folder))}"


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
