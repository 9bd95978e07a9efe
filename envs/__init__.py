"""Tasks, visual modes and image sources: the only code that fovea's scripts share. It does not import torch."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import wrappers

from envs import data
from envs.distracting import Distractions
from envs.dmcgb import RandomColors, VideoBackground
from envs.errors import UserError
from envs.gl import renderer
from envs.overlays import Overlays
from envs.tasks import Task, find_task

__all__ = ["Overlays", "Task", "UserError", "data_label", "find_task", "make_env", "renderer"]

gym.register("fovea/Suite-v0", "envs.dmc:SuiteEnv", disable_env_checker=True)


def make_env(
    task: str,
    mode: str = "train",
    seed: int = 0,
    action_repeat: int = 2,
    frame_stack: int = 3,
    pixels: bool = True,
    *,
    fast_render: bool = False,
    video_dir: str | None = None,
) -> gym.Env:
    """A task in a visual mode.

    Observations are {"state": float32 (S,), "pixels": uint8 (3 * frame_stack, H, W), oldest frame first}; without
    `pixels` only the state, and no GL context is made. `fast_render` draws coarser shapes and shadows, for training
    only. `video_dir` is a folder of clips that takes the place of the benchmark's in the video modes.
    """
    found = find_task(task)
    mode = found.mode(mode)
    if min(action_repeat, frame_stack) < 1 or not 0 <= seed < 2**32:
        raise UserError("action_repeat and frame_stack must be at least 1, and seed between 0 and 2**32 - 1.")
    if pixels:
        renderer()
    drawing = {"render_mode": "rgb_array" if pixels else None, "size": found.image_size, "fast_render": fast_render}
    env = gym.make("fovea/Suite-v0", task=found.name, **drawing)  # type: ignore[arg-type]
    try:
        if pixels and mode.startswith("distracting"):
            env = Distractions(env, float(mode.removeprefix("distracting_")))
        env = wrappers.RepeatAction(env, action_repeat)
        if pixels and mode.startswith("color"):
            env = RandomColors(env, data.color_table(mode))
        if pixels and mode.startswith("video"):
            env = VideoBackground(env, data.video_clips(mode, video_dir), floor=mode == "video_hard")
        env = _stack_pixels(env, frame_stack) if pixels else _state_only(env)
    except UserError:
        env.close()
        raise
    return _SeedFirstReset(env, seed)


def data_label(env: gym.Env) -> str:
    """What an environment's test data is: the official set, a subset with its size, a user's folder, or generated."""
    return env.get_wrapper_attr("data") if env.has_wrapper_attr("data") else "simulator"


def _state_only(env: gym.Env) -> gym.Env:
    space = gym.spaces.Dict(state=env.observation_space)
    return wrappers.TransformObservation(env, lambda state: {"state": state}, space)


def _stack_pixels(env: gym.Env, frame_stack: int) -> gym.Env:
    state_space = env.observation_space
    env = wrappers.AddRenderObservation(env, render_only=False)
    height, width, _ = env.observation_space["pixels"].shape  # type: ignore[index]
    shape = (3 * frame_stack, height, width)

    def merge(stack: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        pixels = np.ascontiguousarray(stack["pixels"].transpose(0, 3, 1, 2)).reshape(shape)
        return {"pixels": pixels, "state": stack["state"][-1]}

    space = gym.spaces.Dict(pixels=gym.spaces.Box(0, 255, shape, np.uint8), state=state_space)
    return wrappers.TransformObservation(wrappers.FrameStackObservation(env, frame_stack), merge, space)


class _SeedFirstReset(gym.Wrapper, gym.utils.RecordConstructorArgs):
    """Gives `make_env`'s seed to the first reset, unless that reset brings its own."""

    def __init__(self, env: gym.Env, seed: int) -> None:
        gym.utils.RecordConstructorArgs.__init__(self, seed=seed)
        gym.Wrapper.__init__(self, env)
        self._seed: int | None = seed
        self.action_space.seed(seed)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        seed, self._seed = self._seed if seed is None else seed, None
        return self.env.reset(seed=seed, options=options)
