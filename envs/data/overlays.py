"""Pictures for the overlay augmentation: Places365, a user's folder, or generated ones."""

import math
import os
import re
import subprocess
import sys
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import numpy as np

from envs import machine
from envs.data import generated
from envs.data.fingerprints import fingerprint
from envs.data.locations import data_root, expand, find_set, list_files, printable
from envs.errors import UserError

PICTURE_SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".webp", ".tif", ".tiff"}
POOL = 512  # pictures that are made together
GENERATED = {"overlay": "generated, version 2", "overlay_sha1": "generator 2"}  # other pictures need another number
DAVIS_FRAMES = re.compile(r"JPEGImages.(480p|1080p|Full-Resolution)")  # in any copy of DAVIS


class Pictures:
    """The pictures in `folder`, else Places365 if it has been downloaded, else generated ones."""

    def __init__(self, folder: str | None, size: int, seed: int) -> None:
        self.size = size
        self.seed = seed
        self.files: list[str] = []
        self.label = GENERATED["overlay"]
        self.skipped: set[str] = set()  # files that were drawn and could not be decoded
        if folder is not None:
            self.files = list_files(folder, PICTURE_SUFFIXES, "Give --overlay-dir a folder of pictures.")
            self.label = f"folder {Path(folder).resolve().name} ({len(self.files)} pictures)"
        elif places := find_set("places365"):
            fix = f"Move {places} away, and run `python -m envs download places365`."
            self.files = list_files(places, PICTURE_SUFFIXES, fix)
            self.label = f"Places365 ({len(self.files)} pictures)"
        self._davis = os.path.realpath(data_root() / "DAVIS") + os.sep
        self._refuse_test_data({os.path.dirname(file) for file in self.files})
        self.fingerprint = fingerprint(self.files) if self.files else GENERATED["overlay_sha1"]

    def pool(self, index: int, count: int, elsewhere: bool) -> np.ndarray:
        """Generating pictures holds the interpreter lock, so threads have it done `elsewhere`, in a process."""
        if self.files:
            pictures = self._draw_from_files(np.random.default_rng([self.seed, index]), count)
            return np.ascontiguousarray(np.stack(pictures).transpose(0, 3, 1, 2))
        generate = _generate_in_process if elsewhere else generated.pool
        return generate(self.seed, index, count, self.size)

    def _refuse_test_data(self, paths: Iterable[str]) -> None:
        for path in paths:
            real = os.path.realpath(path) + os.sep
            if real.startswith(self._davis) or DAVIS_FRAMES.search(real):
                raise UserError(f"{path} is part of DAVIS, the distracting modes' test data. Choose other pictures.")

    def _draw_from_files(self, rng: np.random.Generator, count: int) -> list[np.ndarray]:
        drawn = rng.choice(len(self.files), min(count, len(self.files)), replace=False)
        files = [self.files[index] for index in drawn]
        self._refuse_test_data(files)  # a single file may be a link
        with ThreadPoolExecutor(4) as decoders:
            decoded = list(decoders.map(read_picture, files, [3 * self.size] * len(files)))
        self.skipped |= {file for file, picture in zip(files, decoded, strict=True) if picture is None}
        pictures = [picture for picture in decoded if picture is not None]
        if not pictures:
            raise UserError(f"No picture in {self.label} could be read, {files[0]} for one. Choose another folder.")
        return [_random_crop(pictures[index % len(pictures)], self.size, rng) for index in range(count)]


def load_pictures(folder: str | None, count: int, size: int, seed: int) -> tuple[np.ndarray, dict[str, str]]:
    """`count` pictures, uint8 RGB (count, 3, size, size), and their source's label and fingerprint."""
    source = Pictures(folder, size, seed)
    if count * 3 * size**2 > machine.memory_limit():
        raise UserError(f"{count} pictures of {size} px do not fit in this machine's memory. Lower --overlay-count.")
    pictures = np.empty((count, 3, size, size), np.uint8)

    def fill(index: int) -> None:
        pool = pictures[index * POOL :][:POOL]
        pool[:] = source.pool(index, len(pool), elsewhere=count > POOL)

    with ThreadPoolExecutor(machine.cores()) as threads:
        list(threads.map(fill, range(math.ceil(count / POOL))))
    print(f"overlay pictures: {printable(source.label)}")
    if source.skipped:
        print(f"Skipped {len(source.skipped)} unreadable overlay pictures, {printable(min(source.skipped))} for one.")
    return pictures, {"overlay": printable(source.label), "overlay_sha1": source.fingerprint}


def _generate_in_process(seed: int, index: int, count: int, size: int) -> np.ndarray:
    """`generated.pool` in a process that ends with its one pool, so that a killed run leaves nothing running.

    Unlike multiprocessing, this neither forks a GL context nor imports the caller's script again.
    """
    command = [sys.executable, "-P", generated.__file__, *map(str, (seed, index, count, size))]
    done = subprocess.run(command, capture_output=True, env=os.environ | {"OPENBLAS_NUM_THREADS": "1"})
    if done.returncode < 0:  # Ctrl-C and schedulers signal every process, and the run has yet to save its checkpoint
        return generated.pool(seed, index, count, size)
    if done.returncode > 0:
        raise RuntimeError(f"An overlay worker failed:\n{done.stderr.decode(errors='replace')}")
    return np.frombuffer(done.stdout, np.uint8).reshape(count, 3, size, size).copy()


def read_picture(path: str, longest: int | None = None) -> np.ndarray | None:
    """Any picture as uint8 RGB (H, W, 3), shrunk if a side exceeds `longest`. None if it cannot be decoded."""
    try:
        raw = np.fromfile(expand(path), np.uint8)
        big_jpeg = longest is not None and raw.size > 500_000 and raw[:2].tobytes() == b"\xff\xd8"
        image = cv2.imdecode(raw, cv2.IMREAD_REDUCED_COLOR_4 if big_jpeg else cv2.IMREAD_COLOR)
    except (OSError, cv2.error):
        return None
    if image is None:
        return None
    if longest is not None and (scale := longest / max(image.shape[:2])) < 0.9:
        shape = [max(1, round(side * scale)) for side in image.shape[1::-1]]
        image = cv2.resize(image, shape, interpolation=cv2.INTER_AREA)
    return cv2.cvtColor(image, cv2.COLOR_BGR2RGB)


def _random_crop(image: np.ndarray, size: int, rng: np.random.Generator) -> np.ndarray:
    """8% to 100% of the area at an aspect ratio of 3/4 to 4/3, resized to a square and flipped half the time."""
    side = np.sqrt(rng.uniform(0.08, 1) * image.shape[0] * image.shape[1])
    stretch = (4 / 3) ** rng.uniform(-0.5, 0.5)
    height, width = np.clip([side * stretch, side / stretch], 1, image.shape[:2]).astype(int)
    top, left = rng.integers(image.shape[0] - height + 1), rng.integers(image.shape[1] - width + 1)
    crop = cv2.resize(image[top : top + height, left : left + width], (size, size), interpolation=cv2.INTER_AREA)
    return crop[:, ::-1] if rng.random() < 0.5 else crop
