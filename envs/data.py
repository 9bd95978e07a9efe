"""Colour tables and clips from disk, or generated stand-ins where a set is absent, each with its label."""

import os
import pickle
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from envs import generated
from envs.errors import UserError

VIDEO_SUFFIXES = {".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".wmv", ".mts", ".gif"}
OFFICIAL_CLIPS = {"video_easy": 10, "video_hard": 100}
MAX_FRAMES = 1001  # no episode shows more of a clip


def data_root(must_exist: bool = True) -> Path:
    """$FOVEA_DATA, or the user's cache folder."""
    if not os.environ.get("FOVEA_DATA"):
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fovea"
    root = Path(os.environ["FOVEA_DATA"]).expanduser()
    if must_exist and not root.is_dir():
        raise UserError(f"FOVEA_DATA={root} is not a folder. Correct it, or unset it to use the default.")
    if (root / "video_hard").is_dir() or (root / "JPEGImages").is_dir():
        raise UserError(f"FOVEA_DATA={root} is one data set. Set it to the folder above, which holds them all.")
    return root


def list_files(folder: str | Path, suffixes: set[str], fix: str) -> list[str]:
    """The visible files of these kinds anywhere under `folder`, in natural order (clip2 before clip10)."""
    folder = Path(folder).expanduser()
    if not folder.is_dir():
        raise UserError(f"{folder} is not a folder. {fix}")
    files, seen = [], set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:  # a link that leads back
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted((name for name in folders if not name.startswith(".")), key=_natural)
        wanted = (name for name in names if name[0] != "." and name[name.rfind(".") :].lower() in suffixes)
        files += [parent + os.sep + name for name in sorted(wanted, key=_natural)]
    if not files:
        raise UserError(f"{folder} holds no {'/'.join(sorted(suffixes))} file. {fix}")
    return files


def _natural(name: str) -> tuple[str, str]:
    return re.sub(r"\d+", lambda number: number[0].zfill(12), name), name


@dataclass
class ColorTable:
    entries: list[dict[str, np.ndarray]]
    label: str


def color_table(mode: str) -> ColorTable:
    folder = data_root() / "dmcgb"
    if not folder.exists():
        return ColorTable(generated.color_table(0.1 if mode == "color_easy" else 0.2), "generated")
    import torch  # the tables are torch files; only their NumPy arrays are allowed in

    rebuild = np.empty(0).__reduce__()[0]
    arrays: list = [rebuild, (rebuild, "numpy.core.multiarray._reconstruct"), np.ndarray, np.dtype]
    arrays.append(np.dtypes.Float64DType)
    try:
        with torch.serialization.safe_globals(arrays):
            return ColorTable(torch.load(folder / f"{mode}.pt", weights_only=True), "official")
    except (OSError, EOFError, RuntimeError, IndexError, pickle.UnpicklingError) as error:
        raise UserError(f"{folder / mode}.pt is missing or damaged. Run `python -m envs download dmcgb`.") from error


@dataclass
class Clips:
    names: list[str]
    frames: Callable[[int, int], list[np.ndarray]]  # (clip, size) -> its frames, each uint8 RGB (size, size, 3)
    label: str

    def __len__(self) -> int:
        return len(self.names)


def generated_clips(count: int, first_seed: int) -> Clips:
    names = [f"generated{index}" for index in range(count)]
    return Clips(names, lambda index, size: generated.clip(first_seed + index, size), "generated")


def video_clips(mode: str, video_dir: str | None = None) -> Clips:
    """The clips of a video mode: the user's folder if one is given, else the benchmark's, else generated ones."""
    full = OFFICIAL_CLIPS[mode]
    if video_dir is not None:
        folder, fix = Path(video_dir), "Give --video-dir a folder of videos that play."
    elif (data_root() / "dmcgb").exists():
        folder, fix = data_root() / "dmcgb" / mode, "Run `python -m envs download dmcgb`."
    else:
        return generated_clips(full, first_seed=full)
    files = list_files(folder, VIDEO_SUFFIXES, fix)
    names = [Path(file).name for file in files]
    for file in files:  # a damaged clip is found now, not after training
        if not read_video(file, size=8, limit=1):
            raise UserError(f"{file} cannot be played. Remove or replace it. {fix}")
    if video_dir is not None or not set(names) <= {f"video{index}.mp4" for index in range(full)}:
        label = f"folder {folder.resolve().name} ({len(files)} clips)"
    else:
        label = "official" if len(files) == full else f"official subset ({len(files)} of {full} clips)"
        if names[0] != "video0.mp4":
            label = f"{label[:-1]}, from {Path(names[0]).stem})"
    return Clips(names, lambda index, size: read_video(files[index], size), label)


def read_video(path: str, size: int, limit: int = MAX_FRAMES) -> list[np.ndarray]:
    """A video's first frames, resized as DMC-GB does it: bilinear, no antialiasing, truncated to uint8."""
    os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")  # a damaged file gets our message, not the decoder's
    capture, frames = cv2.VideoCapture(path, cv2.CAP_FFMPEG), list[np.ndarray]()
    while len(frames) < limit and (frame := capture.read()[1]) is not None:
        small = cv2.resize(frame.astype(np.float32), (size, size), interpolation=cv2.INTER_LINEAR)
        frames.append(np.ascontiguousarray(small[..., ::-1], dtype=np.uint8))
    capture.release()
    return frames
