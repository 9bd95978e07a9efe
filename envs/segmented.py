"""Colour and video modes for scenes that DMC-GB's recipe does not fit, made by segmentation.

They work on the finished picture, so they cannot touch states or rewards.
"""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

from envs.data.sets import Clips, ColorTable
from envs.dmcgb.looks import ClipPlayer

# The suite's colours for the robot, the floor and the sky, about which the tables are drawn.
USUAL_COLORS = {
    "self_rgb": (0.7, 0.5, 0.3),
    "grid_rgb1": (0.1, 0.2, 0.3),
    "skybox_rgb": (0.4, 0.6, 0.8),
}

Backdrop = Callable[[], tuple[np.ndarray, np.ndarray]]  # bool (H, W) each: the sky, the scenery


class SegmentedColors(gym.Wrapper):
    """Shifts the foreground's, the scenery's and the sky's colours as far as a table's entry does."""

    def __init__(self, env: gym.Env, table: ColorTable, backdrop: Backdrop, robot_only: bool = False) -> None:
        super().__init__(env)
        self.table = table
        self.data = table.label
        self.fingerprint = table.fingerprint
        self._backdrop = backdrop
        self._robot_only = robot_only
        self._rng = np.random.default_rng(0)  # A draw from the task's would change its episodes.

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        if seed is not None:
            self._rng = np.random.default_rng([seed, 1])
        entry = self.table.entries[self._rng.integers(len(self.table.entries))]
        shifts = [np.subtract(entry[name], usual) for name, usual in USUAL_COLORS.items()]
        self._shifts = np.round(255 * np.array(shifts)).astype(np.int16)
        if self._robot_only:
            self._shifts[1:] = 0
        return self.env.reset(seed=seed, options=options)

    def render(self) -> Any:
        image = self.env.render()
        sky, scenery = self._backdrop()
        return (image + self._shifts[scenery + 2 * sky]).clip(0, 255).astype(np.uint8)


class SegmentedVideo(ClipPlayer):
    """A clip replaces the sky. It also replaces the scenery if `hard`, and else shows through it."""

    def __init__(self, env: gym.Env, clips: Clips, hard: bool, backdrop: Backdrop) -> None:
        super().__init__(env, clips)
        self._strength = 1.0 if hard else 0.5
        self._backdrop = backdrop

    def mix(self, image: np.ndarray, background: np.ndarray) -> np.ndarray:
        sky, scenery = self._backdrop()
        weight = (sky + self._strength * scenery)[..., None]
        return (weight * background + (1 - weight) * image).round().astype(np.uint8)
