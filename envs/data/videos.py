"""Decodes video files, whatever they are called, and keeps a user's clips for the next evaluation."""

import os

import cv2
import numpy as np

from envs.data.locations import expand, printable
from envs.errors import UserError

MAX_FRAMES = 1001  # no episode shows more of a clip
KEPT_BYTES = 500_000_000  # 23 clips of full length at 84 px

_kept: dict[tuple[str, int, int, int], np.ndarray] = {}


def _open(path: str) -> cv2.VideoCapture:
    os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")  # a damaged file gets our message, not the decoder's
    # Absolute, or FFmpeg takes `take:1/a.mp4` for a URL. As bytes, since OpenCV crashes on text that is not UTF-8.
    name = os.fsencode(expand(path).absolute())
    return cv2.VideoCapture(name, cv2.CAP_FFMPEG)  # type: ignore[call-overload]


def plays(path: str) -> bool:
    """Decodes the first frame without converting its colours, which for an HDR clip takes seconds to set up."""
    return _open(path).grab()


def read_video(path: str, size: int, limit: int = MAX_FRAMES) -> list[np.ndarray]:
    """A video's first frames, resized as DMC-GB does it: bilinear, no antialiasing, truncated to uint8."""
    capture = _open(path)
    frames: list[np.ndarray] = []
    while len(frames) < limit and (frame := capture.read()[1]) is not None:
        small = cv2.resize(frame.astype(np.float32), (size, size), interpolation=cv2.INTER_LINEAR)
        frames.append(np.ascontiguousarray(small[..., ::-1], dtype=np.uint8))
    capture.release()
    return frames


def read_once(path: str, size: int) -> list[np.ndarray]:
    """`read_video`, but a process decodes a file only once: a phone's clip can take longer than its episode.

    The first clips stay when KEPT_BYTES is reached. They play in a cycle, so the oldest is the next one needed.
    """
    status = os.stat(path)
    key = (os.path.realpath(path), status.st_size, status.st_mtime_ns, size)
    if key in _kept:
        return list(_kept[key].copy())
    frames = read_video(path, size)
    if not frames:
        raise UserError(f"{printable(path)} cannot be played. Remove or replace it.")
    clip = np.stack(frames)
    if clip.nbytes + sum(other.nbytes for other in _kept.values()) <= KEPT_BYTES:
        _kept[key] = clip
    return frames
