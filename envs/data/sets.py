"""Colour tables and clips from disk, or generated stand-ins where a set is absent, each with its label."""

import pickle
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import cv2
import numpy as np

from envs.data import generated
from envs.data.fingerprints import are_official, fingerprint
from envs.data.locations import expand, find_set, list_files, printable
from envs.data.overlays import read_picture
from envs.data.videos import plays, read_once, read_video
from envs.errors import UserError

VIDEO_SUFFIXES = {".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".wmv", ".mts", ".gif"}
OFFICIAL_CLIPS = {"video_easy": 10, "video_hard": 100}
CLIP_COUNTS = {0.025: 2, 0.05: 2, 0.1: 4, 0.15: 6, 0.2: 8, 0.3: 60, 0.4: 60, 0.5: 60}  # by intensity
DAVIS_TRAINING_SPLIT = """
    bear bmx-bumps boat boxing-fisheye breakdance-flare bus car-turn cat-girl classic-car color-run crossing dance-jump
    dancing disc-jockey dog-agility dog-gooses dogs-scale drift-turn drone elephant flamingo hike hockey horsejump-low
    kid-football kite-walk koala lady-running lindy-hop longboard lucia mallard-fly mallard-water miami-surf
    motocross-bumps motorbike night-race paragliding planes-water rallye rhino rollerblade schoolgirls scooter-board
    scooter-gray sheep skate-park snowboard soccerball stroller stunt surf swing tennis tractor-sand train tuk-tuk
    upside-down varanus-cage walking
""".split()  # noqa: SIM905
DOWNLOAD_DMCGB = "Run `python -m envs download dmcgb`."


def current_source(mode: str, video_dir: str | None = None) -> tuple[str, str | None]:
    """The label and fingerprint of the data that a DMC-GB mode would use now. It needs no simulator and no GL."""
    if mode.startswith("color_video"):
        clips, _ = clips_and_colors(mode, video_dir)
    elif mode.startswith("color"):
        return _color_source(_color_file(mode))
    elif mode.startswith("video"):
        clips = video_clips(mode, video_dir)
    elif mode.startswith("distracting"):
        clips = sky_clips(CLIP_COUNTS[float(mode.removeprefix("distracting_"))])
    else:
        return "simulator", None
    return clips.label, clips.fingerprint


@dataclass
class ColorTable:
    entries: list[dict[str, np.ndarray]]
    label: str
    fingerprint: str | None = None  # of the file's content; generated data has none


def color_table(mode: str) -> ColorTable:
    file = _color_file(mode)
    if file is None:
        return ColorTable(generated.color_table(0.1 if mode == "color_easy" else 0.2), "generated")
    return ColorTable(_read_colors(file), *_color_source(file))


def _color_file(mode: str) -> Path | None:
    folder = find_set("dmcgb")
    if folder is None:
        return None
    file = folder / f"{mode}.pt"
    if not file.is_file():
        raise UserError(f"{file} is missing or damaged. {DOWNLOAD_DMCGB}")
    return file


def _color_source(file: Path | None) -> tuple[str, str | None]:
    if file is None:
        return "generated", None
    label = "official" if are_official(file.parent, [file]) else f"file {file.name}"
    return label, fingerprint([file])


def _read_colors(file: Path) -> list[dict[str, np.ndarray]]:
    import torch  # the tables are torch files; only their NumPy arrays are allowed in

    rebuild = np.empty(0).__reduce__()[0]
    arrays: list = [rebuild, (rebuild, "numpy.core.multiarray._reconstruct"), np.ndarray, np.dtype]
    arrays.append(np.dtypes.Float64DType)
    try:
        with torch.serialization.safe_globals(arrays):
            return torch.load(file, weights_only=True)
    except (OSError, EOFError, RuntimeError, IndexError, pickle.UnpicklingError) as error:
        raise UserError(f"{file} is missing or damaged. {DOWNLOAD_DMCGB}") from error


@dataclass
class Clips:
    names: list[str]
    frames: Callable[[int, int], list[np.ndarray]]  # (clip, size) -> its frames, each uint8 RGB (size, size, 3)
    label: str
    fingerprint: str | None = None  # of the files' content; generated data has none
    label_of: Callable[[list[str]], str] | None = None  # some of the names -> the label of those clips alone

    def __len__(self) -> int:
        return len(self.names)

    def label_after(self, episodes: int) -> str:
        """The label of the clips that so many episodes see. The first plays clip 1, and clip 0 comes last."""
        if self.label_of is None or not 0 < episodes < len(self):
            return self.label
        return self.label_of(self.names[1 : episodes + 1])


def generated_clips(count: int, first_seed: int) -> Clips:
    names = [f"generated{index}" for index in range(count)]
    return Clips(names, lambda index, size: generated.clip(first_seed + index, size), "generated")


def video_clips(mode: str, video_dir: str | None = None) -> Clips:
    """The clips of a video mode: the user's folder if one is given, else the benchmark's, else generated ones."""
    full = OFFICIAL_CLIPS[mode]
    if video_dir is not None:
        folder, fix = expand(video_dir), "Give --video-dir a folder of videos that play."
    elif dmcgb := find_set("dmcgb"):
        folder, fix = dmcgb / mode, DOWNLOAD_DMCGB
    else:
        return generated_clips(full, first_seed=full)
    files = list_files(folder, VIDEO_SUFFIXES, fix)
    names = [printable(Path(file).name) for file in files]
    official = video_dir is None and are_official(folder.parent, files)
    if not official:
        for file in files:  # a damaged clip is found now, not after training
            if not plays(file):
                raise UserError(f"{printable(file)} cannot be played. Remove or replace it. {fix}")

    def label_of(seen: list[str]) -> str:
        if official:
            return _official_label(seen, full)
        count = len(seen) if seen == names else f"{len(seen)} of {len(names)}"
        return f"folder {printable(folder.resolve().name)} ({count} clips)"

    def frames(index: int, size: int) -> list[np.ndarray]:
        read = read_video if official else read_once  # the benchmark's clips are small and quick to decode
        return read(files[index], size)

    return Clips(names, frames, label_of(names), fingerprint(files), label_of)


def clips_and_colors(mode: str, video_dir: str | None = None) -> tuple[Clips, ColorTable]:
    """The data of a color_video mode. The clips' label also names the table, if that is from another source."""
    clips = video_clips(mode.removeprefix("color_"), video_dir)
    table = color_table(mode.replace("_video", ""))
    note = "" if clips.label.startswith(table.label) else f"; colours: {table.label}"
    label_of = clips.label_of
    return replace(clips, label=clips.label + note, label_of=label_of and (lambda names: label_of(names) + note)), table


def sky_clips(count: int) -> Clips:
    """The first `count` clips of DAVIS 2017's training split, or generated ones if DAVIS is absent."""
    folder = find_set("DAVIS")
    if folder is None:
        return generated_clips(count, first_seed=1000)
    names = DAVIS_TRAINING_SPLIT[:count]
    fix = f"Move {folder} away, and run `python -m envs download davis`."
    files = [list_files(folder / "JPEGImages/480p" / name, {".jpg"}, fix) for name in names]

    def read(file: str, size: int) -> np.ndarray:
        if (image := read_picture(file)) is None:
            raise UserError(f"{file} is damaged. {fix}")
        return cv2.resize(image, (size, size))

    def frames(index: int, size: int) -> list[np.ndarray]:
        return [read(file, size) for file in files[index]]

    return Clips(names, frames, "official", fingerprint([file for clip in files for file in clip]))


def _official_label(names: list[str], full: int) -> str:
    if len(names) == full:
        return "official"
    start = "" if names[0] == "video0.mp4" else f", from {Path(names[0]).stem}"
    return f"official subset ({len(names)} of {full} clips{start})"
