"""Stand-ins for data that has not been downloaded, made from a seed.

Overlay pictures (training) are heaps of opaque shapes; clips (testing) are warped noise. They share no code, so that
a score on generated clips still measures a change of scene.
"""

import sys

import cv2
import numpy as np


def color_table(deviation: float) -> list[dict[str, np.ndarray]]:
    """100 entries with the statistics of DMC-GB's tables: each default colour plus Gaussian noise, clipped."""
    rng = np.random.default_rng(round(100 * deviation))
    defaults = {"grid_rgb1": (0.1, 0.2, 0.3), "self_rgb": (0.7, 0.5, 0.3), "skybox_rgb": (0.4, 0.6, 0.8)}
    entries = [{key: rng.normal(rgb, deviation).clip(0, 1) for key, rgb in defaults.items()} for _ in range(100)]
    return [{**entry, "grid_rgb2": entry["grid_rgb1"] + 0.1} for entry in entries]


def clip(seed: int, size: int, length: int = 250) -> list[np.ndarray]:
    """A camera that circles over a marbled landscape, ending where it began. uint8 (size, size, 3) frames."""
    rng = np.random.default_rng([seed, 1])
    field = np.zeros((2 * size, 2 * size, 3), np.float32)
    for cells in (3, 6, 12, 24, 48):
        noise = rng.standard_normal((cells, cells, 3), np.float32) * 2 / cells
        field += cv2.resize(noise, field.shape[:2], interpolation=cv2.INTER_CUBIC)
    bands = np.tanh(rng.uniform(1, 6) * np.sin(rng.uniform(1, 4) * field))
    mixing = rng.normal(0, 0.1, (3, 3)) + rng.normal(0, 0.15, (3, 1))  # channels that mostly vary together
    landscape = (255 * (rng.uniform(0.3, 0.7, 3) + bands @ mixing).clip(0, 1)).astype(np.uint8)
    angles = rng.uniform(0, 2 * np.pi) + np.linspace(0, 2 * np.pi, length, endpoint=False)
    centres = size * (1 + 0.45 * np.stack([np.cos(angles), np.sin(angles)], axis=1))
    return [cv2.getRectSubPix(landscape, (size, size), (x, y)) for x, y in centres.tolist()]


def picture(rng: np.random.Generator, size: int) -> np.ndarray:
    """A "dead leaves" picture, uint8 (size, size, 3): boxes, bars and discs of power-law size from a small palette.

    Photographs share its statistics: edges at every scale, mostly upright; muted colours, more often warm than cool;
    light that varies smoothly.
    """
    count, colors = rng.integers(20, 120), rng.integers(3, 10)
    warmth, tint = rng.normal(0.15, 0.3, (colors, 1)) * (1, 0, -1), rng.normal(0, rng.uniform(0, 0.25), (colors, 3))
    palette = 255 * rng.uniform(0.05, 1, (colors, 1)) * (1 + warmth + tint)
    fills = (palette[rng.integers(colors, size=count)] * rng.uniform(0.75, 1.2, (count, 1))).clip(0, 255)
    spans = np.sort(size * 0.04 * 25 ** rng.random(count) ** 1.5)[::-1, None] * np.exp(rng.normal(0, 0.7, (count, 2)))
    angles = np.where(rng.random(count) < rng.random(), rng.normal(0, 3, count), rng.uniform(0, 180, count))
    shapes = zip(rng.uniform(0, size, (count, 2)).tolist(), spans.tolist(), angles.tolist(), strict=True)

    canvas = np.empty((size, size, 3), np.uint8)
    canvas[:] = fills[-1]
    for shape, fill, is_round in zip(shapes, fills.tolist(), rng.random(count) < 0.15, strict=True):
        if is_round:
            cv2.ellipse(canvas, shape, fill, cv2.FILLED, cv2.LINE_AA)
        else:
            cv2.fillConvexPoly(canvas, (16 * cv2.boxPoints(shape)).astype(np.int32), fill, cv2.LINE_AA, shift=4)
    light = cv2.resize(rng.normal(1, 0.2, (4, 4)).astype(np.float32), (size, size), interpolation=cv2.INTER_CUBIC)
    grain = rng.standard_normal((size, size), np.float32) * rng.uniform(0, 0.06)
    return (canvas * (light + grain)[..., None]).clip(0, 255).astype(np.uint8)


def detailed_picture(rng: np.random.Generator, size: int) -> np.ndarray:
    """`picture`, with the small, sharp detail that lettering, keyboards and cables give a photograph.

    A student that has never seen such detail takes it for the robot's limbs.
    """
    canvas = picture(rng, size)
    for _ in range(rng.integers(5)):
        height, width = rng.integers(max(1, size // 8), size * 2 // 3, 2, endpoint=True).tolist()
        top, left = rng.integers(size - height + 1), rng.integers(size - width + 1)
        canvas[top : top + height, left : left + width] = _patch(rng, size, height, width)
    for _ in range(rng.integers(14)):
        start, end = (16 * rng.uniform(0, size, (2, 2))).astype(int).tolist()
        cv2.line(canvas, start, end, _ink(rng).tolist(), 1, cv2.LINE_AA, shift=4)
    mean = canvas.mean()
    return (mean + rng.uniform(0.8, 1.6) * (canvas - mean)).clip(0, 255).astype(np.uint8)


def _patch(rng: np.random.Generator, size: int, height: int, width: int) -> np.ndarray:
    """Clutter, as a whole picture shrunk, or print, as noise cut into two colours."""
    if rng.random() < 0.5:
        return cv2.resize(picture(rng, size), (width, height), interpolation=cv2.INTER_AREA)
    cells = np.ceil((height, width) / rng.uniform(1, 4, 2)).astype(int)
    noise = cv2.resize(rng.random(cells, np.float32), (width, height))
    return np.where(noise[..., None] > rng.uniform(0.4, 0.7), _ink(rng), _ink(rng))


def _ink(rng: np.random.Generator) -> np.ndarray:
    return (255 * (rng.random() + rng.normal(0, 0.15, 3))).clip(0, 255)


def pool(seed: int, index: int, count: int, size: int) -> np.ndarray:
    """uint8 (count, 3, size, size): a seed's pool of pictures number `index`."""
    rng = np.random.default_rng([seed, index])
    pictures = np.stack([detailed_picture(rng, size) for _ in range(count)])
    return np.ascontiguousarray(pictures.transpose(0, 3, 1, 2))


if __name__ == "__main__":  # an overlay worker, which starts quickly because this file imports nothing of fovea
    sys.stdout.buffer.write(pool(*map(int, sys.argv[1:])).tobytes())
