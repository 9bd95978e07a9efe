"""Writes a LeRobot v3.0 set, which is whole after each episode, so that a recording may stop at any time.

Each episode has its own files, also for its row in the table of episodes. So no file grows with the set.
"""

import io
import json
from pathlib import Path
from typing import Any

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from envs import files
from envs.demos.lerobot import COUNTERS, INFO
from envs.demos.rig import Rig
from envs.errors import UserError

FPS = 10  # RMDB's steps a second. For other tasks it only sets how fast the videos play.
TASK_FORMAT = 1  # of the key "fovea" in info.json. A release refuses a set with a number above its own
CHUNK = 1000  # files to a folder
DATA_PATH = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
VIDEO_PATH = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
ENTRY_PATH = "meta/episodes/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
# lerobot takes a task's text from the index of a pandas frame. This tells pandas which column that is.
TASK_AS_INDEX = {
    "index_columns": ["task"],
    "columns": [{"name": "task", "field_name": "task", "pandas_type": "unicode", "numpy_type": "object"}],
}


class Writer:
    def __init__(
        self, root: Path, fps: int, cameras: list[str], joints: list[str], actions: list[str], task: dict[str, Any]
    ) -> None:
        """`task` says what to simulate to score a policy, and is kept in info.json under "fovea"."""
        self.root = root
        self.fps = fps
        self.keys = [f"observation.images.{camera}" for camera in cameras]
        self.names = {"observation.state": joints, "action": actions}
        self.task = task
        self.statistics = {key: Statistics() for key in (*self.names, *self.keys)}
        self.episodes = 0
        self.steps = 0

    def add(self, frames: np.ndarray, joints: np.ndarray, actions: np.ndarray) -> None:
        """An episode. `frames` are uint8 RGB (steps, cameras, H, W, 3). What names a file is written after it."""
        if not self.episodes:
            self._begin()
        place = {"chunk_index": self.episodes // CHUNK, "file_index": self.episodes % CHUNK}
        vectors = {"observation.state": joints, "action": actions}
        for camera, key in enumerate(self.keys):
            video = self._file(VIDEO_PATH.format(video_key=key, **place))
            files.write_bytes(video, _encoded(frames[:, camera], self.fps))
            self.statistics[key].add(frames[::10, camera, ::8, ::8].reshape(-1, 3, 1, 1) / 255)
        for key, rows in vectors.items():
            self.statistics[key].add(rows.astype(float))
        self._write_table(DATA_PATH.format(**place), self._rows(vectors))
        self._write_table(ENTRY_PATH.format(**place), pa.Table.from_pylist([self._entry(len(actions), place)]))
        self.episodes += 1
        self.steps += len(actions)
        files.write_json(self.root / "meta/stats.json", {key: each.summary() for key, each in self.statistics.items()})
        files.write_json(self.root / INFO, self._info(*frames.shape[2:4]))

    def _begin(self) -> None:
        try:
            (self.root / "meta").mkdir(parents=True)
        except FileExistsError:
            raise UserError(f"Another recording has begun in {self.root}. Choose another --out.") from None
        tasks = {"task_index": [0], "task": [self.task["env"]]}
        self._write_table("meta/tasks.parquet", pa.table(tasks, metadata={"pandas": json.dumps(TASK_AS_INDEX)}))

    def _rows(self, vectors: dict[str, np.ndarray]) -> pa.Table:
        steps = np.arange(len(vectors["action"]))
        columns = {key: pa.array(rows.tolist(), pa.list_(pa.float32())) for key, rows in vectors.items()}
        columns["timestamp"] = (steps / self.fps).astype(np.float32)
        counters = steps, np.full_like(steps, self.episodes), self.steps + steps, np.zeros_like(steps)
        return pa.table(columns | dict(zip(COUNTERS, counters, strict=True)))

    def _entry(self, length: int, place: dict[str, int]) -> dict[str, Any]:
        entry = {"episode_index": self.episodes, "tasks": [self.task["env"]], "length": length}
        entry |= {"dataset_from_index": self.steps, "dataset_to_index": self.steps + length}
        entry |= {f"{part}/{name}": value for part in ("data", "meta/episodes") for name, value in place.items()}
        span = {"from_timestamp": 0.0, "to_timestamp": length / self.fps}
        return entry | {f"videos/{key}/{name}": value for key in self.keys for name, value in (place | span).items()}

    def _info(self, height: int, width: int) -> dict[str, Any]:
        video = {"dtype": "video", "shape": [height, width, 3], "names": ["height", "width", "channels"]}
        features = {
            **{key: {"dtype": "float32", "shape": [len(names)], "names": names} for key, names in self.names.items()},
            **dict.fromkeys(self.keys, video),
            "timestamp": {"dtype": "float32", "shape": [1], "names": None},
            **{name: {"dtype": "int64", "shape": [1], "names": None} for name in COUNTERS},
        }
        info = {"codebase_version": "v3.0", "robot_type": self.task["env"], "fps": self.fps, "chunks_size": CHUNK}
        info |= {"total_episodes": self.episodes, "total_frames": self.steps, "total_tasks": 1}
        info |= {"splits": {"train": f"0:{self.episodes}"}, "data_path": DATA_PATH, "video_path": VIDEO_PATH}
        return info | {"features": features, "fovea": self.task}

    def _write_table(self, name: str, table: pa.Table) -> None:
        with files.replacing(self._file(name)) as file:
            pq.write_table(table, file)

    def _file(self, name: str) -> Path:
        file = self.root / name
        file.parent.mkdir(parents=True, exist_ok=True)
        return file


def for_rig(root: Path, rig: Rig) -> Writer:
    """For the episodes of a simulated task, in which a policy that learns from them can then be scored."""
    task = {"format": TASK_FORMAT, "env": rig.task, "action_repeat": rig.action_repeat}
    return Writer(root, FPS, rig.cameras, rig.joint_names, rig.action_names, task)


class Statistics:
    """What lerobot normalises a column by, over all of its rows so far."""

    def __init__(self) -> None:
        self.count = 0
        self.low: Any = np.inf
        self.high: Any = -np.inf
        self.total: Any = 0.0
        self.squares: Any = 0.0

    def add(self, rows: np.ndarray) -> None:
        self.count += len(rows)
        self.low = np.minimum(self.low, rows.min(axis=0))
        self.high = np.maximum(self.high, rows.max(axis=0))
        self.total += rows.sum(axis=0)
        self.squares += np.square(rows).sum(axis=0)

    def summary(self) -> dict[str, list]:
        mean = self.total / self.count
        deviation = np.sqrt((self.squares / self.count - mean**2).clip(0))
        values = {"min": self.low, "max": self.high, "mean": mean, "std": deviation}
        return {name: value.tolist() for name, value in values.items()} | {"count": [self.count]}


def _encoded(frames: np.ndarray, fps: int) -> bytes:
    video = io.BytesIO()
    with av.open(video, "w", "mp4") as container:
        stream = container.add_stream("libx264", fps, {"crf": "14", "preset": "veryfast", "threads": "1"})
        stream.height, stream.width = frames.shape[1:3]
        stream.pix_fmt = "yuv420p"
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(frame), format="rgb24")))
        container.mux(stream.encode())
    return video.getvalue()
