"""Reads ALOHA's HDF5 files, one an episode, and robomimic's, which hold many."""

import functools
import re
from collections.abc import Iterator
from pathlib import Path

import cv2
import h5py
import numpy as np

from envs.demos.source import (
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
    files = (file for file in path.rglob("*") if file.suffix.lower() in SUFFIXES)
    return in_number_order(file for file in files if not any(p.startswith(".") for p in file.relative_to(path).parts))


def read(path: Path, files: list[Path], choice: Choice) -> Source:
    source = Source("", [], [])
    for file in files:
        name = file.relative_to(path).as_posix() if path.is_dir() else file.name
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
    cameras = choice.cameras_among([key for key in images if "depth" not in key], name)
    source.state_keys = choice.state_among([key for key in observations if key != "images"], ["qpos"], name)
    state = {key: observations[key] for key in source.state_keys}
    action = {key: content[key] for key in ("action", "base_action") if key in content}  # as Mobile ALOHA joins them
    source.recordings.append(_recording(name, state, action, {key: images[key] for key in cameras}))
    return Choice(tuple(cameras), choice.state_keys)


def _add_robomimic(source: Source, data: h5py.Group, choice: Choice) -> None:
    source.kind = "robomimic"
    for name in in_number_order(data):
        if not len(data[name]["actions"]):
            source.left_out.append(f"{name} is empty")
            continue
        if "obs" not in data[name]:
            raise UserError(f"{name} has no observations. Add them with robomimic's dataset_states_to_obs.py.")
        observations = data[name]["obs"]
        vectors = [key for key in observations if observations[key].ndim <= 2]
        colour = [key for key in observations if observations[key].ndim == 4 and "depth" not in key]
        cameras = choice.cameras_among(colour, name)
        robot = JOINTS if any(key.endswith("_joint_pos") for key in vectors) else HANDS
        source.state_keys = choice.state_among(vectors, [key for key in vectors if re.fullmatch(robot, key)], name)
        state = {key: observations[key] for key in source.state_keys}
        images = {key: observations[key] for key in cameras}
        source.recordings.append(_recording(name, state, {"actions": data[name]["actions"]}, images))
        choice = Choice(tuple(cameras), tuple(source.state_keys))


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


def _picture(row: np.ndarray, key: str, episode: str, step: int) -> np.ndarray:
    """A compressed row is a JPEG, padded with zeros. ALOHA encodes RGB with OpenCV unswapped, so RGB comes back."""
    picture = cv2.imdecode(row, cv2.IMREAD_COLOR) if row.ndim == 1 and row.dtype == np.uint8 and row.size else row
    if picture is None:
        raise UserError(f"{episode} has a damaged picture in {key} at step {step}. Mend it, or remove it.")
    if picture.dtype != np.uint8 or picture.ndim != 3 or picture.shape[2] != 3:
        found = f"{episode} has {picture.dtype} {picture.shape} in {key}, and a frame is uint8 (H, W, 3)"
        raise UserError(f"{found}. Choose other --cameras.")
    return picture
