"""Plays single episodes of one environment. A policy here maps the observation's dict to an action."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

from envs import seeds
from envs.series import Outcome

Policy = Callable[[dict[str, np.ndarray]], np.ndarray]


class Episode:
    """An episode in progress."""

    def __init__(self, env: gym.Env, seed: int | None, options: dict[str, Any] | None = None) -> None:
        self.env = env
        self.obs, _ = env.reset(seed=seed, options=options)
        self.age = 0
        self.total = 0.0
        self.over = False
        self.success: bool | None = None  # at any step; None until the task speaks of it

    def step(self, action: np.ndarray) -> None:
        self.obs, reward, terminated, truncated, info = self.env.step(action)
        self.age += 1
        self.total += float(reward)
        self.over = terminated or truncated
        if "success" in info:
            self.success = bool(self.success or info["success"])


def begin_test(env: gym.Env, seed: int, number: int) -> Episode:
    """The start of a test episode, which follows from a run's seed and its number alone."""
    return Episode(env, seeds.episode_seed(seed + seeds.EVALUATION_SEED, number), {seeds.NUMBER: number})


def play(env: gym.Env, policy: Policy, seed: int, number: int) -> Outcome:
    episode = begin_test(env, seed, number)
    while not episode.over:
        episode.step(policy(episode.obs))
    return Outcome(number, episode.total, episode.success)
