"""Reads ALOHA's HDF5 files, one an episode, and robomimic's, which hold many."""

import functools
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import cv2
import h5py
import numpy as np

from envs.demos.source import (
    MEND,
    Choice,
    Footage,
    Recording,
    Source,
    check_lengths,
    in_number_order,
    is_there,
    numbers,
    reading,
)
from envs.errors import UserError

SUFFIXES = (".hdf5", ".h5")
# robomimic's robots, by their joints if those were kept. Its key `object` is what no real robot knows.
JOINTS = r"robot\d+_(joint_pos|gripper_qpos)"
HANDS = r"robot\d+_(eef_pos|eef_quat|gripper_qpos)"


def find(path: Path) -> list[Path]:
    if path.is_file():
        return [path] if h5py.is_hdf5(path) or path.suffix.lower() in SUFFIXES else []
    # Not in subfolders, which hold other tasks, or compressed twins that would be trained on and held out at once.
    return in_number_order(file for file in path.glob("[!.]*") if file.suffix.lower() in SUFFIXES)


def read(path: Path, files: list[Path], choice: Choice) -> Source:
    source = Source("", [], [], [])
    for file in files:
        name = file.name
        if len(files) > 1 and choice.skips(name):
            continue
        if not is_there(file):
            source.left_out.append(f"{name} is not downloaded")
            continue
        with reading(file), _open(file) as content:
            if "observations" in content and "action" in content:
                choice = _add_aloha(source, content, name, choice)
            elif "data" in content and len(files) > 1:
                raise UserError(f"{path} has several files, and a robomimic set is one. Give --data {file}.")
            elif "data" in content:
                _add_robomimic(source, content["data"], choice)
            else:
                raise UserError(f"{file} has neither ALOHA's /observations nor robomimic's /data. Move it away.")
    source.left_out += [f"{name} is missing" for name in _gaps(files)]
    return source


def _open(file: Path) -> h5py.File:
    return h5py.File(file, "r", locking=False)  # a shared or read-only disk may refuse locks


def _gaps(files: list[Path]) -> Iterator[str]:
    """ALOHA numbers its episodes without gaps."""
    found = {int(match[1]) for file in files if (match := re.fullmatch(r"episode_(\d{1,5})", file.stem))}
    span = range(min(found, default=0), max(found, default=0))
    return (f"episode_{number}" for number in span if number not in found)


def _add_aloha(source: Source, content: h5py.File, name: str, choice: Choice) -> Choice:
    """Returns the choice that the first episode made, to which the others are held."""
    source.kind = "ALOHA"
    observations = content["observations"]
    if not len(content["action"]):
        source.left_out.append(f"{name} is empty")
        return choice
    images = observations.get("images", {})
    cameras = choice.cameras_among(list(images), name)
    source.state_keys = choice.state_among([key for key in observations if key != "images"], ["qpos"], name)
    state = {key: observations[key] for key in source.state_keys}
    source.action_keys = choice.action_among([key for key in content if key != "observations"], name)
    action = {key: content[key] for key in source.action_keys}
    source.recordings.append(_recording(name, state, action, {key: images[key] for key in cameras}))
    return replace(choice, cameras=tuple(cameras), action_keys=tuple(source.action_keys))


def _add_robomimic(source: Source, data: h5py.Group, choice: Choice) -> None:
    source.kind = "robomimic"
    for name in in_number_order(name for name in data if not choice.skips(name)):
        if not len(data[name]["actions"]):
            source.left_out.append(f"{name} is empty")
            continue
        if "obs" not in data[name]:
            raise UserError(f"{name} has no observations. Add them with robomimic's dataset_states_to_obs.py.")
        observations = data[name]["obs"]
        vectors = [key for key in observations if observations[key].ndim <= 2]
        cameras = choice.cameras_among([key for key in observations if observations[key].ndim == 4], name)
        robot = JOINTS if any(key.endswith("_joint_pos") for key in vectors) else HANDS
        source.state_keys = choice.state_among(vectors, [key for key in vectors if re.fullmatch(robot, key)], name)
        state = {key: observations[key] for key in source.state_keys}
        images = {key: observations[key] for key in cameras}
        source.action_keys = choice.action_among([key for key in data[name] if "action" in key], name)
        action = {key: data[name][key] for key in source.action_keys}
        source.recordings.append(_recording(name, state, action, images))
        choice = replace(choice, cameras=tuple(cameras), state_keys=tuple(source.state_keys))


def _recording(name: str, state: dict, action: dict, images: dict[str, h5py.Dataset]) -> Recording:
    check_lengths({key: len(column) for key, column in (state | action | images).items()}, name)
    footage = {}
    for camera, column in images.items():
        file = Path(column.file.filename)
        frames = functools.partial(_frames, file, column.name, name)
        footage[camera] = Footage(file, _picture(column[0], column.name, name, 0).shape[:2], frames)
    return Recording(name, numbers(state, name), numbers(action, name), footage)


def _frames(file: Path, key: str, episode: str) -> Iterator[np.ndarray]:
    with reading(file, episode), _open(file) as content:
        for step, row in enumerate(content[key]):
            yield _picture(row, key, episode, step)


def _picture(row: np.ndarray | bytes, key: str, episode: str, step: int) -> np.ndarray:
    """A compressed row is a JPEG, padded with zeros. ALOHA encodes RGB with OpenCV unswapped, so RGB comes back."""
    row = np.frombuffer(row, np.uint8) if isinstance(row, bytes) else row
    picture = cv2.imdecode(row, cv2.IMREAD_COLOR) if row.ndim == 1 and row.dtype == np.uint8 and row.size else row
    if picture is None:
        raise UserError(f"{episode} has a damaged picture in {key} at step {step}. {MEND}")
    if picture.dtype != np.uint8 or picture.ndim != 3 or picture.shape[2] != 3:
        found = f"{episode} has {picture.dtype} {picture.shape} in {key}, and a frame is uint8 (H, W, 3)"
        raise UserError(f"{found}. Choose other --cameras.")
    return picture
