"""A set's steps, numbered from the first episode's first, with any frame at hand in a fraction of a millisecond.

Videos are slow to seek in, and a set's frames do not fit in memory. So each is decoded once, cropped, resized and kept
under runs/demos as a JPEG. A file there is one camera's part of one episode: its format and its number of frames, the
frames' offsets (all int64), and then the JPEGs.
"""

import collections
import functools
import hashlib
import itertools
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import cv2
import numpy as np
from PIL import Image
from tqdm import tqdm

from envs import files
from envs.data.fingerprints import fingerprint
from envs.demos.source import MEND, Footage, Recording, Source, find_key, listed, short_name
from envs.errors import UserError

CACHE = Path("runs", "demos")
CACHE_FORMAT = 1  # it is part of each file's name, so another number has every set decoded again
JPEG = (cv2.IMWRITE_JPEG_QUALITY, 95, cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444)
Box = tuple[int, int, int, int]  # left, top, right, bottom
Batch = TypeVar("Batch")


class Demonstrations:
    def __init__(self, source: Source, size: int, crops: tuple[str, ...], bgr: bool) -> None:
        if source.left_out and not source.recordings:
            raise UserError(f"No episode is whole: {source.left_out[0]}. Add what it lacks, or choose other --cameras.")
        if not source.recordings:
            raise UserError("There is no episode to read. Give --data another set, or fewer --skip-episodes.")
        self.source = source
        self.size = size
        self.bgr = bgr
        first = source.recordings[0]
        for recording in source.recordings:
            _check_alike(recording, first)
        self.keys = list(first.footage)
        self.cameras = [short_name(key) for key in self.keys]
        self.shapes = [first.footage[key].shape for key in self.keys]  # of the raw frames: height, width
        self.boxes = _boxes(crops, dict(zip(self.keys, self.shapes, strict=True)))
        self.state = np.concatenate([recording.state for recording in source.recordings])  # (steps, S)
        self.action = np.concatenate([recording.action for recording in source.recordings])  # (steps, A)
        lengths = [len(recording.action) for recording in source.recordings]
        self.starts = np.cumsum([0, *lengths])  # of each episode, and then the number of steps
        self.episode = np.repeat(np.arange(len(lengths)), lengths)  # of each step
        self.ends = self.starts[self.episode + 1]  # for each step, the first one after its episode
        self._content = functools.cache(lambda file: fingerprint([file]))
        self._kept: list[list[tuple[Path, np.ndarray]]] = []  # for each episode and camera, a file and its offsets

    def __str__(self) -> str:
        source = self.source
        cameras = (f"{name} ({w}x{h})" for name, (h, w) in zip(self.cameras, self.shapes, strict=True))
        text = f"{source.kind}: {len(source.recordings)} episodes, {len(self.action):,} steps, {', '.join(cameras)}; "
        text += f"{self.state.shape[1]} numbers of {', '.join(source.state_keys)}; "
        text += f"{self.action.shape[1]} of {', '.join(source.action_keys)}"
        if source.upside_down:
            text += "\nIts frames are stored upside down. The policy learns from upright ones, and must be given those."
        if source.skipped:
            text += f"\nskipped: {listed(source.skipped, 10)}"
        if source.unused:
            text += f"\nnot used: {listed(sorted(source.unused), 20)}"
        return text + "".join(f"\nwarning: {caveat}" for caveat in self.caveats())

    def caveats(self) -> list[str]:
        """What a reader of the scores must know of the set."""
        source = self.source
        caveats = []
        if source.left_out:
            counts = f"{len(source.recordings)} of at least {len(source.recordings) + len(source.left_out)} episodes"
            caveats.append(f"The set is partial, with {counts}: {listed(source.left_out, 3, '; ')}.")
        if source.tasks > 1:
            caveats.append(f"The set has {source.tasks} tasks, and the policy is not told which one to do.")
        return caveats

    def description(self) -> dict[str, Any]:
        """What a policy's file and a run's results record of the set."""
        source = self.source
        counts = {"episodes": len(source.recordings), "left_out": len(source.left_out), "steps": len(self.action)}
        views = {"cameras": self.cameras, "frame_shapes": self.shapes, "crops": self.boxes}
        columns = {"state_keys": source.state_keys, "action_keys": source.action_keys}
        return {"kind": source.kind, "fps": source.fps, **counts, **views, **columns}

    @functools.cached_property
    def fingerprint(self) -> str:
        """Of the content, wherever it lies."""
        digest = hashlib.sha1(self.state.tobytes() + self.action.tobytes() + self.starts.tobytes())
        for recording in self.source.recordings:
            for key in self.keys:
                footage = recording.footage[key]
                digest.update(self._content(footage.file).encode() + footage.selection)
        return digest.hexdigest()

    def split(self, share: float) -> tuple[np.ndarray, np.ndarray]:
        """The steps to train on and those held out. Whole episodes are held out, the same ones for every seed."""
        episodes = len(self.source.recordings)
        count = max(1, round(share * episodes)) if share else 0
        if count >= episodes:
            raise UserError(f"--held-out {share} leaves none of {episodes} episodes to train on. Give less, or 0.")
        held_out = np.isin(self.episode, np.random.default_rng(0).permutation(episodes)[:count])
        return np.flatnonzero(~held_out), np.flatnonzero(held_out)

    def chunks(self, steps: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
        """The next actions, (steps, length, A), and which of them exist. Past an episode's end, its last repeats."""
        ahead = steps[:, None] + np.arange(length)
        last = self.ends[steps, None] - 1
        return self.action[np.minimum(ahead, last)], ahead <= last

    def episode_names(self, steps: np.ndarray) -> list[str]:
        return [self.source.recordings[episode].name for episode in np.unique(self.episode[steps])]

    def decode(self) -> None:
        """The first pass. It goes on where it was stopped, and other runs share its result."""
        CACHE.mkdir(parents=True, exist_ok=True)
        self._kept = []
        for recording in tqdm(self.source.recordings, "decoding", unit="episode", leave=False, delay=2, mininterval=2):
            self._kept.append([self._keep(recording, camera) for camera in range(len(self.keys))])

    def frames(self, steps: np.ndarray) -> np.ndarray:
        """uint8 RGB (steps, cameras, 3, size, size). Call `decode` first. Threads may call this side by side."""
        frames = np.empty((len(steps), len(self.keys), self.size, self.size, 3), np.uint8)
        for views, step in zip(frames, steps, strict=True):
            episode = self.episode[step]
            index = step - self.starts[episode]
            for view, (file, offsets) in zip(views, self._kept[episode], strict=True):
                with file.open("rb", buffering=0) as stream:
                    stream.seek(offsets[index])
                    jpeg = np.frombuffer(stream.read(offsets[index + 1] - offsets[index]), np.uint8)
                view[:] = cv2.imdecode(jpeg, cv2.IMREAD_COLOR_RGB)
        return np.ascontiguousarray(frames.transpose(0, 1, 4, 2, 3))

    def _keep(self, recording: Recording, camera: int) -> tuple[Path, np.ndarray]:
        footage = recording.footage[self.keys[camera]]
        # The file's date counts here, since a fingerprint can miss an edit.
        source = self._content(footage.file), footage.file.stat().st_mtime_ns, recording.name, self.keys[camera]
        name = repr((CACHE_FORMAT, source, footage.selection, self.boxes[camera], self.size, self.bgr))
        file = CACHE / f"{hashlib.sha1(name.encode()).hexdigest()[:20]}.frames"
        count = len(recording.action)
        header = np.fromfile(file, "<i8", count + 3) if file.exists() else np.empty(0)
        if len(header) < count + 3 or header[-1] != file.stat().st_size:
            jpegs = self._encoded(footage, self.boxes[camera], recording.name)
            offsets = np.cumsum([8 * (count + 3), *map(len, jpegs)])
            header = np.array([CACHE_FORMAT, count, *offsets], "<i8")
            with files.replacing(file) as stream:
                stream.writelines([header.tobytes(), *jpegs])
        return file.absolute(), header[2:]

    def _encoded(self, footage: Footage, box: Box, episode: str) -> list[bytes]:
        jpegs = []
        for frame in footage.frames():
            if frame.shape[:2] != footage.shape:
                raise UserError(f"{episode} has frames of several sizes in {footage.file}. {MEND}")
            # Pillow's bilinear filter is torch's with `antialias`, which the exported policy applies to live frames.
            small = np.asarray(Image.fromarray(frame).crop(box).resize((self.size,) * 2, Image.Resampling.BILINEAR))
            jpegs.append(cv2.imencode(".jpg", small if self.bgr else small[..., ::-1], JPEG)[1].tobytes())
        return jpegs


def prefetched(make: Callable[[int], Batch], first: int) -> Iterator[Batch]:
    """`make(first)`, `make(first + 1)` and so on. Threads decode the next four meanwhile."""
    with ThreadPoolExecutor(4) as threads:
        coming = collections.deque(threads.submit(make, number) for number in range(first, first + 4))
        for number in itertools.count(first + 4):
            coming.append(threads.submit(make, number))
            yield coming.popleft().result()


def _check_alike(recording: Recording, first: Recording) -> None:
    def sizes(episode: Recording) -> dict[str, object]:
        shapes = {f"camera {short_name(key)}": footage.shape for key, footage in episode.footage.items()}
        return {"state": episode.state.shape[1], "action": episode.action.shape[1], **shapes}

    usual = sizes(first)
    for part, size in sizes(recording).items():
        if size != usual[part]:
            found = f"The {part} has the size {size} in {recording.name} and {usual[part]} in {first.name}"
            raise UserError(f"{found}. Keep to the episodes of one robot and one set-up.")


def _boxes(crops: tuple[str, ...], shapes: dict[str, tuple[int, int]]) -> list[Box]:
    """What is kept of each camera's frames: by default all."""
    boxes = {key: (0, 0, width, height) for key, (height, width) in shapes.items()}
    cropped = set()
    for crop in crops:
        match = re.fullmatch(r"(.+)=(?:square|(\d+)x(\d+)\+(\d+)\+(\d+))", crop)
        if not match:
            raise UserError(f"Cannot read the crop {crop!r}. Give CAMERA=square or CAMERA=WIDTHxHEIGHT+LEFT+TOP.")
        key = find_key(match[1], list(shapes), "camera", "the chosen cameras")
        if key in cropped:
            raise UserError(f"--crops names the camera {short_name(key)} twice. Give it one crop.")
        cropped.add(key)
        height, width = shapes[key]
        side = min(height, width)
        centred = side, side, (width - side) // 2, (height - side) // 2
        across, down, left, top = map(int, match.groups()[1:]) if match[2] else centred
        if not (0 < across <= width - left and 0 < down <= height - top):
            raise UserError(f"The crop {crop} is empty or leaves the frame. Keep it within {width}x{height}.")
        boxes[key] = left, top, left + across, top + down
    return list(boxes.values())
