"""Reads a LeRobot set, version 2 (files for each episode) or 3 (files that episodes share)."""

import functools
import io
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from av.video.reformatter import VideoReformatter
from PIL import Image

from envs import files
from envs.demos.source import AGAIN, MEND, Choice, Footage, Recording, Source, is_there, numbers, reading, short_name
from envs.errors import UserError

INFO = "meta/info.json"
Entry = dict[str, Any]  # an episode's row in the set's table of episodes


def read(root: Path, choice: Choice) -> Source:
    with reading(root / INFO):
        info = json.loads((root / INFO).read_bytes())
        version, features = info["codebase_version"], info["features"]
        if not version.startswith(("v2.", "v3.")):
            raise UserError(f"{root} is a LeRobot {version} set. Convert it to v2.1 or v3.0 with lerobot.")
        pictures = [key for key in features if features[key]["dtype"] in ("video", "image")]
        colour = [key for key in pictures if not (features[key].get("info") or {}).get("video.is_depth_map")]
        cameras = choice.cameras_among(colour, str(root))
        vectors = [key for key in features if features[key]["dtype"].startswith("float")]
        state = choice.state_among(vectors, [key for key in vectors if key == "observation.state"], str(root))
        source = Source(f"LeRobot {version}", [], state, choice.action_among(vectors, str(root)), fps=info["fps"])
        if "fovea" in info:
            source.task = files.check_format(root / INFO, info["fovea"])
    layout = Layout(root, info)
    with reading(root / "meta"):
        for entry in layout.entries(source.left_out):
            name = f"episode {entry['episode_index']}"
            if choice.skips(name):
                continue
            videos = {key: layout.video(entry, key) for key in cameras if features[key]["dtype"] == "video"}
            absent = [short_name(key) for key, (file, _) in videos.items() if not is_there(file)]
            if not is_there(layout.table(entry)):
                source.left_out.append(f"{name} is not downloaded")
            elif absent:
                source.left_out.insert(0, f"{name} lacks the camera {absent[0]}")
            elif not entry["length"]:
                source.left_out.append(f"{name} is empty")
            else:
                source.recordings.append(_recording(layout, entry, source, cameras, videos))
    _check_that_none_overlap(layout.spans)
    return source


def _check_that_none_overlap(spans: list[tuple[Path, float, float, str]]) -> None:
    for (file, _, end, name), (next_file, start, _, next_name) in itertools.pairwise(sorted(spans)):
        if file == next_file and start <= end:
            raise UserError(f"{next_name} has frames of {name} in {file}, by the table of episodes. {MEND}")


class Layout:
    """Where each episode's files are. The totals and splits in info.json are often stale, so the table decides."""

    def __init__(self, root: Path, info: dict[str, Any]) -> None:
        self.root = root
        self.info = info
        self.shared = info["codebase_version"].startswith("v3.")
        self.columns = functools.lru_cache(1)(_columns)  # episodes that share a file follow each other
        self.spans: list[tuple[Path, float, float, str]] = []  # each video's times of each episode that was read

    def entries(self, left_out: list[str]) -> list[Entry]:
        listed = self.root.glob("meta/episodes/*/file-*.parquet" if self.shared else "meta/episodes.jsonl")
        entries: list[Entry] = []
        for file in filter(is_there, sorted(listed)):
            with reading(file):
                if self.shared:
                    entries += pq.read_table(file, columns=_without_statistics(file)).to_pylist()
                else:
                    entries += [json.loads(line) for line in file.read_bytes().splitlines() if line.strip()]
        if not entries:
            raise UserError(f"{self.root} has no table of episodes under meta. Download the whole meta folder.")
        if self.shared:  # its table may come in several files, and only the total tells that one is missing
            unlisted = set(range(self.info["total_episodes"])) - {entry["episode_index"] for entry in entries}
            left_out += [f"episode {index} is not in the table of episodes" for index in sorted(unlisted)]
        return sorted(entries, key=lambda entry: entry["episode_index"])

    def table(self, entry: Entry) -> Path:
        return self.root / self.info["data_path"].format(**self._place(entry, "data"))

    def video(self, entry: Entry, key: str) -> tuple[Path, float]:
        """The file, and the time in it at which the episode starts."""
        file = self.root / self.info["video_path"].format(video_key=key, **self._place(entry, f"videos/{key}"))
        return file, entry[f"videos/{key}/from_timestamp"] if self.shared else 0.0

    def _place(self, entry: Entry, part: str) -> dict[str, int]:
        if self.shared:
            return {name: entry[f"{part}/{name}"] for name in ("chunk_index", "file_index")}
        index = entry["episode_index"]
        return {"episode_index": index, "episode_chunk": index // self.info["chunks_size"]}


def _without_statistics(file: Path) -> list[str]:
    return [name for name in pq.read_schema(file).names if not name.startswith("stats/")]


def _columns(file: Path, names: tuple[str, ...]) -> pa.Table:
    return pq.read_table(file, columns=list(names))


def _recording(
    layout: Layout, entry: Entry, source: Source, cameras: list[str], videos: dict[str, tuple[Path, float]]
) -> Recording:
    name = f"episode {entry['episode_index']}"
    file = layout.table(entry)
    with reading(file, name):
        names = "episode_index", "timestamp", *source.action_keys, *source.state_keys
        table = layout.columns(file, tuple(dict.fromkeys(names)))
        # A version 2 file is one episode, whatever number a merge of two sets has left in its rows.
        rows = np.flatnonzero((table["episode_index"].to_numpy() == entry["episode_index"]) | (not layout.shared))
        if len(rows) != entry["length"]:
            raise UserError(f"{name} has {len(rows)} rows in {file}, and should have {entry['length']}. {AGAIN}")
        columns = table.take(rows).to_pydict()
    times = numbers({"timestamp": columns["timestamp"]}, name)[:, 0].astype(float)
    if videos and (np.diff(times) < 0.5 / layout.info["fps"]).any():
        raise UserError(f"{name} has timestamps that do not advance by a frame at each step. {MEND}")
    footage = {}
    for key in cameras:
        if key in videos:
            video, start = videos[key]
            layout.spans.append((video, start + times[0], start + times[-1], name))
            end = entry.get(f"videos/{key}/to_timestamp", np.inf)
            footage[key] = _video(video, start + times, end, layout.info["fps"], f"{name}'s camera {short_name(key)}")
        else:
            frames = functools.partial(_images, file, key, rows, name)
            footage[key] = Footage(file, next(frames()).shape[:2], frames, rows.tobytes())
    state = numbers({key: columns[key] for key in source.state_keys}, name)
    action = numbers({key: columns[key] for key in source.action_keys}, name)
    return Recording(name, state, action, footage)


def _images(file: Path, key: str, rows: np.ndarray, episode: str) -> Iterator[np.ndarray]:
    """Pictures that the table holds."""
    with reading(file, episode), pq.ParquetFile(file) as table:
        start = 0
        for batch in table.iter_batches(32, columns=[key]):
            for cell in batch[key].take(rows[(start <= rows) & (rows < start + len(batch))] - start).to_pylist():
                if not cell["bytes"]:
                    raise UserError(f"{episode} names its pictures in {key}, and lacks them. Save it with lerobot.")
                yield np.asarray(Image.open(io.BytesIO(cell["bytes"])).convert("RGB"))
            start += len(batch)
            if start > rows[-1]:
                return


def _video(file: Path, times: np.ndarray, end: float, fps: float, what: str) -> Footage:
    """`end` is where the next episode begins in a file that episodes share."""
    with reading(file, what), av.open(str(file.absolute())) as container:
        stream = container.streams.video[0]
        if stream.duration and stream.time_base:
            end = min(end, float(((stream.start_time or 0) + stream.duration) * stream.time_base))
        _check_end(file, times, end, fps, what)
        frames = functools.partial(_decode, file, times, fps, what)
        return Footage(file, (stream.height, stream.width), frames, times.tobytes())


def _check_end(file: Path, times: np.ndarray, end: float, fps: float, what: str) -> None:
    if (count := int((times < end - 0.25 / fps).sum())) < len(times):
        found = f"The video of {what} ends after {count} of its table's {len(times)} steps"
        raise UserError(f"{found}. Download {file} again, or give --skip-episodes.")


def _decode(file: Path, times: np.ndarray, fps: float, what: str) -> Iterator[np.ndarray]:
    """The frame that is nearest to each time. Times in float32 drift from the video's own in a long file."""
    with reading(file, what), av.open(str(file.absolute())) as container:
        stream = container.streams.video[0]
        stream.thread_type = "AUTO"
        container.seek(max(0, int((times[0] - 1 / fps) * av.time_base)))  # to the key frame before
        frames = container.decode(stream)
        converter = VideoReformatter()  # otherwise each frame sets up its own, which takes longer than decoding it
        current, following = next(frames), next(frames, None)
        used = None
        for step, time in enumerate(times):
            while following is not None and abs(following.time - time) <= abs(current.time - time):
                current, following = following, next(frames, None)
            if following is None:
                _check_end(file, times, current.time + 1 / fps, fps, what)
            if current is used or abs(current.time - time) > 0.6 / fps:
                raise UserError(f"The video of {what} has no frame for step {step}, at {time:.3f} s. {MEND}")
            used = current
            yield converter.reformat(current, format="rgb24").to_ndarray()
