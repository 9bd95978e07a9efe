"""The frames that a segmenter learns from."""

from typing import Any

import numpy as np

from envs.making import make_env
from envs.tasks import find_task


def draw_frames(task: str, count: int, seed: int, **view: Any) -> tuple[np.ndarray, np.ndarray]:
    """Frames under random actions, twenty to an episode, and the simulator's segmentation, if it has one."""
    frames = []
    truths = []
    over = True
    repeat = 25 if find_task(task).benchmark in ("DMC-GB", "DOGB") else 2
    with make_env(task, seed=seed, action_repeat=repeat, frame_stack=1, **view) as env:
        for index in range(count):
            if over or index % 20 == 0:
                obs, _ = env.reset()
                over = False
            else:
                obs, _, terminated, truncated, _ = env.step(env.action_space.sample())
                over = terminated or truncated
            frames.append(obs["pixels"])
            if env.has_wrapper_attr("segment"):
                truths.append(env.get_wrapper_attr("segment")())
            else:
                truths.append(np.zeros(obs["pixels"].shape[1:], bool))
    return np.stack(frames), np.stack(truths)
