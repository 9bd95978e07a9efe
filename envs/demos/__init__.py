"""Recorded demonstrations, in the formats that people keep them in. The data is only ever read.

`open_demos` checks all that can be seen without decoding the frames. Its libraries are the `demos` extra.
"""

import importlib.util
from pathlib import Path

import numpy as np

from envs.data.locations import expand
from envs.demos.frames import Demonstrations, prefetched
from envs.demos.rig import Rig
from envs.demos.source import Choice, Source, episode_number
from envs.errors import UserError

__all__ = ["Demonstrations", "check_extra", "open_demos", "prefetched", "record_random"]

Names = tuple[str, ...] | None


def open_demos(
    path: str | Path,
    size: int,
    cameras: Names = None,
    crops: Names = None,
    state_keys: Names = None,
    action_keys: Names = None,
    skip_episodes: tuple[int, ...] | None = None,
    bgr: bool = False,
) -> Demonstrations:
    """A LeRobot, ALOHA, robomimic or LIBERO set, whose frames are cropped and resized to `size` × `size`.

    `cameras` are by default all but those of depth. A crop is CAMERA=square or CAMERA=WIDTHxHEIGHT+LEFT+TOP.
    `state_keys` and `action_keys` name the columns that make up each. `bgr` exchanges red and blue.
    """
    check_extra()
    choice = Choice(cameras, state_keys, action_keys, skip_episodes or ())
    source = _read(expand(path), choice)
    _check_skipped(source, choice)
    return Demonstrations(source, size, crops or (), bgr)


def record_random(root: Path, episodes: int = 3, steps: int = 12, size: int = 64) -> Path:
    """Writes a LeRobot set of rmdb_reach under random actions: enough to try or time a learner, with no expert."""
    check_extra()
    from envs.demos.writer import for_rig

    with Rig("rmdb_reach", "train", 0, 1, size) as rig:
        writer = for_rig(root, rig)
        for _ in range(episodes):
            obs, _ = rig.reset()
            rows = []
            for _ in range(steps):
                action = rig.action_space.sample()
                rows.append((obs["frames"], obs["joints"], action))
                obs, *_ = rig.step(action)
            writer.add(*map(np.array, zip(*rows, strict=True)))
    return root


def check_extra() -> None:
    if not all(map(importlib.util.find_spec, ("av", "h5py", "pyarrow"))):
        raise UserError("Demonstrations need the demos extra. Run `pip install av h5py pyarrow`.")


def _check_skipped(source: Source, choice: Choice) -> None:
    if unmatched := set(choice.skipped) - set(map(episode_number, source.skipped)):
        numbers = [number for each in source.recordings if (number := episode_number(each.name)) is not None]
        there = f" The others are numbered from {min(numbers)} to {max(numbers)}." if numbers else ""
        raise UserError(f"The set has no episode {min(unmatched)}. Take it out of --skip-episodes.{there}")


def _read(path: Path, choice: Choice) -> Source:
    from envs.demos import hdf5, lerobot

    if not path.exists():
        raise UserError(f"There is nothing at {path}. Give --data a LeRobot folder, an HDF5 file or a folder of them.")
    if (path / lerobot.INFO).is_file():
        return lerobot.read(path, choice)
    whole = [folder for folder in path.absolute().parents if (folder / lerobot.INFO).is_file()]
    if files := hdf5.find(path):
        return hdf5.read(path, files, choice)
    inside = sorted(info.parent.parent for depth in ("*", "*/*") for info in path.glob(f"{depth}/{lerobot.INFO}"))
    inside += [folder for depth in ("*/", "*/*/") for folder in sorted(path.glob(depth)) if hdf5.find(folder)]
    if near := whole + inside:
        raise UserError(f"{path} is not the top folder of one set. Give --data {near[0]}, for example.")
    raise UserError(f"{path} has no {lerobot.INFO} and no HDF5 file. Give --data a set of demonstrations.")
