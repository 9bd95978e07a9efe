"""Tiling textures for tables, walls and floors, made from a seed."""

import cv2
import numpy as np
from numpy.typing import ArrayLike

SIDE = 128
WALLPAPERS = ("stripes", "checks", "dots", "diamonds", "waves", "bricks", "concrete", "wood")
CARPETS = ("carpet", "stripes", "checks", "diamonds", "tiles", "wood", "marble", "sponge")


def texture(pattern: str, first: ArrayLike, second: ArrayLike, seed: int = 0) -> np.ndarray:
    """uint8 (SIDE, SIDE, 3): a pattern in two RGB colours of unit range."""
    rng = np.random.default_rng(seed)
    repeats = 2 * rng.integers(1, 4)
    y, x = (np.mgrid[:SIDE, :SIDE] + 0.5) * repeats / SIDE

    def noise(rows: int, columns: int) -> np.ndarray:
        """Smooth, of about unit deviation, and with opposite edges that meet."""
        tiled = np.tile(rng.standard_normal((rows, columns)), (3, 3))
        return cv2.resize(tiled, (3 * SIDE, 3 * SIDE), interpolation=cv2.INTER_CUBIC)[SIDE:-SIDE, SIDE:-SIDE]

    share = {
        "plain": lambda: 0 * x,
        "stripes": lambda: x % 1 < rng.uniform(0.2, 0.6),
        "checks": lambda: (x // 1 + y // 1) % 2,
        "dots": lambda: np.hypot(x % 1 - 0.5, y % 1 - 0.5) < rng.uniform(0.2, 0.35),
        "diamonds": lambda: abs(x % 1 - 0.5) + abs(y % 1 - 0.5) < rng.uniform(0.3, 0.5),
        "waves": lambda: (y + 0.2 * np.sin(2 * np.pi * x)) % 1 < 0.5,
        "bricks": lambda: (2 * y % 1 < 0.2) | ((x + 2 * y // 1 / 2) % 1 < 0.1),
        "tiles": lambda: (x % 1 < 0.1) | (y % 1 < 0.1),
        "wood": lambda: 0.5 + 0.25 * noise(2, 24) + 0.12 * noise(4, 64),
        "marble": lambda: np.exp(-5 * abs(noise(4, 4) + 0.3 * noise(16, 16))),
        "concrete": lambda: 0.5 + 0.2 * noise(5, 5) + 0.15 * noise(32, 32),
        "carpet": lambda: 0.5 + 0.3 * noise(48, 48),
        "sponge": lambda: 2 * noise(24, 24) - 0.8,
    }[pattern]()
    weight = np.clip(share, 0, 1).astype(float)[..., None]
    return (255 * ((1 - weight) * first + weight * second)).round().astype(np.uint8)
