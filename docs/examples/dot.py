"""Steer a dot onto a target. From this folder: python ../../eagle.py --env dot:Dot-v0 --eval-modes train night"""

import cv2
import gymnasium as gym
import numpy as np


class Dot(gym.Env):
    metadata = {"render_modes": ["rgb_array"], "render_fps": 10, "modes": ["train", "night"]}  # noqa: RUF012
    action_space = gym.spaces.Box(-0.1, 0.1, (2,), np.float32)
    observation_space = gym.spaces.Box(-1, 1, (4,), np.float32)  # the expert's view: dot, then target

    def __init__(self, render_mode: str | None = None, mode: str = "train") -> None:
        self.render_mode, self.background = render_mode, 220 if mode == "train" else 40

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.places = self.np_random.uniform(-0.8, 0.8, (2, 2)).astype(np.float32)
        return self.places.flatten(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.places[0] = (self.places[0] + action).clip(-1, 1)
        distance = float(np.linalg.norm(self.places[0] - self.places[1]))
        return self.places.flatten(), -distance, False, False, {"success": distance < 0.1}

    def render(self) -> np.ndarray:
        image = np.full((100, 100, 3), self.background, np.uint8)
        for place, color in zip(self.places, [(0, 90, 255), (255, 40, 40)], strict=True):
            cv2.circle(image, (50 + 50 * place).astype(int).tolist(), 6, color, cv2.FILLED)
        return image


gym.register("Dot-v0", Dot, max_episode_steps=30)
