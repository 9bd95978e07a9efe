"""DOGB's scene as plain data, from which each simulator builds its own: the cabinet, the camera, and the rooms.

Lengths are in metres. The floor is z = 0, the drawer slides along +x, and the arm stands at x = 1, facing it.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from envs import textures

Vector = tuple[float, float, float]


class Box(NamedTuple):
    centre: Vector
    half: Vector
    color: Vector


WHITE, STEEL, GREY = (0.92, 0.92, 0.9), (0.15, 0.15, 0.17), (0.75, 0.75, 0.73)
ROBOT_BASE, ROBOT_TURN = (1.0, 0.0, 0.0), (0.0, 0.0, 0.0, 1.0)  # the turn is a quaternion, scalar first
CAMERA, CAMERA_AIM, CAMERA_FOVY = (1.15, -1.35, 1.35), (0.66, 0.0, 0.58), 42.0
HANDLE, DRAWER_TRAVEL = (0.35, 0.0, 0.72), 0.4  # where the handle's middle is while the drawer is shut
DRAWER_MASS, DRAWER_DAMPING = 2.0, 10.0  # kg, N s/m
CABINET = [
    Box((0, 0, 0.32), (0.3, 0.38, 0.32), WHITE),
    Box((0, 0, 0.81), (0.31, 0.39, 0.012), GREY),
    *(Box((0, y, 0.72), (0.3, 0.01, 0.08), WHITE) for y in (-0.37, 0.37)),
]
DRAWER = [  # while shut; it does not collide with the cabinet
    Box((0.29, 0, 0.72), (0.01, 0.35, 0.072), (0.8, 0.62, 0.4)),
    Box((0.03, 0, 0.655), (0.25, 0.33, 0.005), (0.6, 0.45, 0.3)),
    *(Box((0.03, y, 0.71), (0.25, 0.005, 0.06), (0.7, 0.55, 0.35)) for y in (-0.33, 0.33)),
    Box(HANDLE, (0.009, 0.1, 0.009), STEEL),
    *(Box((0.322, y, 0.72), (0.022, 0.008, 0.008), STEEL) for y in (-0.092, 0.092)),
]
WALL_X, WALL_Y = -0.32, 1.3  # the wall behind the cabinet, and the one that the camera faces
TEXTURE_SIDE = 0.8  # metres that a texture covers before it repeats
VARIANTS = {"train": 1, "backgrounds": 400, "scenarios": 20}
MAX_FURNITURE = 48  # boxes


@dataclass(frozen=True)
class Surface:
    pixels: np.ndarray  # uint8 (textures.SIDE, textures.SIDE, 3)
    gloss: float  # 0 for matt, 1 for polished


@dataclass(frozen=True)
class Room:
    wallpaper: Surface
    carpet: Surface
    furniture: list[Box]  # seen, never touched


def room(mode: str, index: int) -> Room:
    """Variant `index` of a mode, the same on every machine."""
    if mode == "train":
        wallpaper = textures.texture("plain", (0.55, 0.62, 0.7), (0, 0, 0))
        return Room(Surface(wallpaper, 0), Surface(textures.texture("carpet", (0.3,) * 3, (0.36,) * 3), 0), [])
    rng = np.random.default_rng([list(VARIANTS).index(mode), index])

    def surface(patterns: tuple[str, ...]) -> Surface:
        first = rng.uniform(0.1, 0.95, 3)
        second = (first * rng.uniform(0.4, 1.5) + rng.normal(0, 0.15, 3)).clip(0, 1)
        pixels = textures.texture(str(rng.choice(patterns)), first, second, int(rng.integers(2**31)))
        return Surface(pixels, float(rng.choice([0, 0.4, 0.9])))

    return Room(surface(textures.WALLPAPERS), surface(textures.CARPETS), _furnish(rng) if mode == "scenarios" else [])


def _furnish(rng: np.random.Generator) -> list[Box]:
    """Two pieces along the far wall, a picture above each, a rug, and some things on the cabinet."""
    boxes = []

    def color() -> Vector:
        red, green, blue = (rng.uniform(0.15, 0.9) + rng.normal(0, 0.18, 3)).clip(0, 1).tolist()
        return red, green, blue

    for x in 0.05, 0.85:
        kind, y, main = rng.choice(["shelf", "sofa", "table", "fridge"]), WALL_Y - 0.3, color()
        if kind == "shelf":
            boxes += [Box((x + side, y, 0.7), (0.015, 0.18, 0.7), main) for side in (-0.33, 0.33)]
            for z in 0.1, 0.45, 0.8:
                boxes.append(Box((x, y, z), (0.33, 0.18, 0.015), main))
                for along, tall in zip((-0.22, -0.05, 0.16), rng.uniform(0.07, 0.14, 3), strict=True):
                    boxes.append(Box((x + along, y, z + tall), (rng.uniform(0.03, 0.08), 0.12, tall), color()))
        elif kind == "sofa":
            boxes += [Box((x, y, 0.2), (0.36, 0.28, 0.2), main), Box((x, y + 0.2, 0.6), (0.36, 0.08, 0.22), main)]
            boxes += [Box((x + side, y, 0.48), (0.05, 0.28, 0.08), main) for side in (-0.31, 0.31)]
            boxes.append(Box((x, y + 0.06, 0.54), (0.15, 0.05, 0.13), color()))
        elif kind == "table":
            boxes += [Box((x + a, y + b, 0.3), (0.02, 0.02, 0.3), main) for a in (-0.3, 0.3) for b in (-0.22, 0.22)]
            boxes += [Box((x, y, 0.62), (0.35, 0.27, 0.02), main), Box((x, y, 0.78), (0.18, 0.02, 0.13), color())]
        else:
            boxes += [
                Box((x, y, 0.75), (0.3, 0.27, 0.75), main),
                Box((x + 0.2, y - 0.29, 0.6), (0.015, 0.02, 0.2), STEEL),
            ]
        boxes.append(Box((x, WALL_Y - 0.01, 1.0), (rng.uniform(0.1, 0.3), 0.01, rng.uniform(0.1, 0.2)), color()))
    boxes.append(
        Box((0.8, rng.uniform(0, 0.4), 0.002), (rng.uniform(0.2, 0.45), rng.uniform(0.3, 0.6), 0.002), color())
    )
    for y, tall in zip((-0.25, 0, 0.25), rng.uniform(0.02, 0.1, 3), strict=True):
        boxes.append(Box((rng.uniform(-0.2, 0.1), y, 0.822 + tall), (0.05, rng.uniform(0.03, 0.09), tall), color()))
    return boxes
