"""Writes a LeRobot v3.0 set, with a table and a video for each episode and camera."""

import json
from pathlib import Path
from typing import Any

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from envs.demos.lerobot import INFO

CHUNK = 1000  # files to a folder
DATA_PATH = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
VIDEO_PATH = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
COUNTERS = ("frame_index", "episode_index", "index", "task_index")


class Writer:
    def __init__(self, root: Path, fps: int, cameras: list[str], joints: list[str], task: dict[str, Any]) -> None:
        """`task` says what to simulate to score a policy, and is kept in info.json under "fovea"."""
        self.root = root
        self.fps = fps
        self.keys = [f"observation.images.{camera}" for camera in cameras]
        self.joints = joints
        self.task = task
        self.entries: list[dict[str, Any]] = []
        self.values: dict[str, list[np.ndarray]] = {key: [] for key in ("observation.state", "action", *self.keys)}
        self.steps = 0

    def add(self, frames: np.ndarray, joints: np.ndarray, actions: np.ndarray) -> None:
        """An episode. `frames` are uint8 RGB (steps, cameras, H, W, 3)."""
        number, length = len(self.entries), len(actions)
        place = {"chunk_index": number // CHUNK, "file_index": number % CHUNK}
        vectors = {"observation.state": joints, "action": actions}
        table = {key: pa.array(rows.tolist(), pa.list_(pa.float32())) for key, rows in vectors.items()}
        table["timestamp"] = (np.arange(length) / self.fps).astype(np.float32)
        counters = np.arange(length), np.full(length, number), self.steps + np.arange(length), np.zeros(length, int)
        pq.write_table(pa.table(table | dict(zip(COUNTERS, counters, strict=True))), self._file(DATA_PATH, **place))

        entry = {"episode_index": number, "tasks": [self.task["env"]], "length": length}
        entry |= {"dataset_from_index": self.steps, "dataset_to_index": self.steps + length}
        entry |= {f"data/{name}": value for name, value in place.items()}
        entry |= {f"meta/episodes/{name}": 0 for name in place}
        for camera, key in enumerate(self.keys):
            _write_video(self._file(VIDEO_PATH, video_key=key, **place), frames[:, camera], self.fps)
            span = {"from_timestamp": 0.0, "to_timestamp": length / self.fps}
            entry |= {f"videos/{key}/{name}": value for name, value in (place | span).items()}
            vectors[key] = frames[::10, camera, ::8, ::8].reshape(-1, 3, 1, 1) / np.float32(255)  # for its statistics
        for key, rows in vectors.items():
            self.values[key].append(rows)
        self.entries.append(entry)
        self.steps += length
        self.shape = list(frames.shape[2:])

    def finish(self) -> None:
        pq.write_table(pa.Table.from_pylist(self.entries), self._file("meta/episodes/chunk-000/file-000.parquet"))
        pq.write_table(pa.table({"task_index": [0], "task": [self.task["env"]]}), self._file("meta/tasks.parquet"))
        statistics = {key: _statistics(np.concatenate(rows)) for key, rows in self.values.items()}
        self._file("meta/stats.json").write_text(json.dumps(statistics))
        video = {"dtype": "video", "shape": self.shape, "names": ["height", "width", "channels"]}
        features = {
            "observation.state": {"dtype": "float32", "shape": [len(self.joints)], "names": self.joints},
            "action": {"dtype": "float32", "shape": list(self.values["action"][0].shape[1:]), "names": None},
            **dict.fromkeys(self.keys, video),
            "timestamp": {"dtype": "float32", "shape": [1], "names": None},
            **{name: {"dtype": "int64", "shape": [1], "names": None} for name in COUNTERS},
        }
        info = {"codebase_version": "v3.0", "robot_type": self.task["env"], "fps": self.fps, "chunks_size": CHUNK}
        info |= {"total_episodes": len(self.entries), "total_frames": self.steps, "total_tasks": 1}
        info |= {"splits": {"train": f"0:{len(self.entries)}"}, "data_path": DATA_PATH, "video_path": VIDEO_PATH}
        self._file(INFO).write_text(json.dumps(info | {"features": features, "fovea": self.task}, indent=1))

    def _file(self, pattern: str, **place: Any) -> Path:
        file = self.root / pattern.format(**place)
        file.parent.mkdir(parents=True, exist_ok=True)
        return file


def _statistics(rows: np.ndarray) -> dict[str, list]:
    values = {name: getattr(rows.astype(float), name)(axis=0).tolist() for name in ("min", "max", "mean", "std")}
    return values | {"count": [len(rows)]}


def _write_video(file: Path, frames: np.ndarray, fps: int) -> None:
    with av.open(str(file.absolute()), "w") as container:
        stream = container.add_stream("libx264", fps, {"crf": "14", "preset": "veryfast", "threads": "1"})
        stream.height, stream.width = frames.shape[1:3]
        stream.pix_fmt = "yuv420p"
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(frame), format="rgb24")))
        container.mux(stream.encode())
