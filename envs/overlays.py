"""Pictures for the overlay augmentation: Places365, a user's folder, or generated ones."""

import os
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import cv2
import numpy as np

from envs import generated
from envs.data import data_root, list_files
from envs.errors import UserError

PICTURE_SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".webp", ".tif", ".tiff"}


class Overlays:
    """An endless series of pools of pictures. Pool k depends only on the source, the seed and k.

    Asking for one pool starts the next in the background, so training does not wait on decoding, and a resumed run
    sees the pictures that an unbroken one would.
    """

    def __init__(self, folder: str | None, size: int, seed: int, pool_size: int = 512) -> None:
        self.size, self.seed, self.pool_size = size, seed, pool_size
        self.files: list[str] = []
        self.label = "generated"
        self.skipped: set[str] = set()  # files that were drawn and could not be decoded
        places = data_root() / "places365"
        if folder is not None:
            self.files = list_files(folder, PICTURE_SUFFIXES, "Give --overlay-dir a folder of pictures.")
            self.label = f"folder {Path(folder).resolve().name} ({len(self.files)} pictures)"
            davis = (data_root() / "DAVIS").resolve()
            if any(Path(path).resolve().is_relative_to(davis) for path in {os.path.dirname(f) for f in self.files}):
                raise UserError(f"{folder} includes DAVIS, the distracting modes' test data. Choose other pictures.")
        elif places.exists():
            self.files = list_files(places, PICTURE_SUFFIXES, "Run `python -m envs download places365`.")
            self.label = f"Places365 ({len(self.files)} pictures)"
        self._worker = ThreadPoolExecutor(1)
        self._pools: dict[int, Future[np.ndarray]] = {}
        self.pool(0)  # a folder with nothing readable is refused now

    def pool(self, index: int) -> np.ndarray:
        """uint8 RGB (pool_size, 3, size, size)."""
        self._pools = {k: self._pools.get(k) or self._worker.submit(self._make_pool, k) for k in (index, index + 1)}
        return self._pools[index].result()

    def _make_pool(self, index: int) -> np.ndarray:
        rng = np.random.default_rng([self.seed, index])
        if self.files:
            pictures = self._draw_from_files(rng)
        else:
            pictures = [generated.picture(rng, self.size) for _ in range(self.pool_size)]
        return np.ascontiguousarray(np.stack(pictures).transpose(0, 3, 1, 2))

    def _draw_from_files(self, rng: np.random.Generator) -> list[np.ndarray]:
        drawn = rng.choice(len(self.files), min(self.pool_size, len(self.files)), replace=False)
        files = [self.files[index] for index in drawn]
        with ThreadPoolExecutor(4) as decoders:
            decoded = list(decoders.map(read_picture, files, [3 * self.size] * len(files)))
        self.skipped |= {file for file, picture in zip(files, decoded, strict=True) if picture is None}
        pictures = [picture for picture in decoded if picture is not None]
        if not pictures:
            raise UserError(f"No picture in {self.label} could be read, {files[0]} for one. Choose another folder.")
        return [_random_crop(pictures[index % len(pictures)], self.size, rng) for index in range(self.pool_size)]


def read_picture(path: str, longest: int | None = None) -> np.ndarray | None:
    """Any picture as uint8 RGB (H, W, 3), shrunk if a side exceeds `longest`. None if it cannot be decoded."""
    try:
        raw = np.fromfile(path, np.uint8)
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
