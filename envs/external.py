"""A user's own gymnasium environment, named `module:Id-v0`, in the shape that the scripts expect."""

import importlib
import os
import sys
from typing import Any, cast

import cv2
import gymnasium as gym
import numpy as np
from gymnasium import wrappers
from gymnasium.envs.registration import EnvSpec, load_env_creator

from envs.errors import UserError


def _spec(name: str) -> EnvSpec:
    module, _, env_id = name.partition(":")
    if os.getcwd() not in sys.path:  # Python looks beside the script, and users keep their file where they work
        sys.path.append(os.getcwd())
    try:
        importlib.import_module(module)
        return gym.spec(env_id)
    except (ImportError, ValueError, TypeError, gym.error.Error) as error:
        fix = "Give module:Id-v0, where importing the module registers the id"
        raise UserError(f"Cannot load {name} ({str(error).rstrip('.')}). {fix}.") from error


def modes(name: str) -> tuple[str, ...]:
    """`train`, and the values of its `mode` argument that the environment lists in `metadata["modes"]`."""
    entry = _spec(name).entry_point
    creator = load_env_creator(entry) if isinstance(entry, str) else entry
    return tuple(dict.fromkeys(["train", *getattr(creator, "metadata", {}).get("modes", ())]))


def make(name: str, mode: str, pixels: bool, size: int) -> gym.Env:
    options: dict[str, Any] = {"render_mode": "rgb_array"} if pixels else {}
    options |= {"mode": mode} if len(modes(name)) > 1 else {}
    try:
        env = gym.make(_spec(name), **options)
    except (TypeError, gym.error.Error) as error:
        raise UserError(f"Cannot make {name}: {error}. See docs/environments.md for what it needs.") from error
    space = env.action_space
    if not (isinstance(space, gym.spaces.Box) and space.is_bounded() and len(space.shape) == 1):
        raise UserError(f"{name} has the action space {space}. Give it a flat, bounded Box.")
    if pixels and "rgb_array" not in env.metadata.get("render_modes", ()):
        raise UserError(f'{name} draws no pictures. Give it the render mode "rgb_array".')
    if env.spec is None or env.spec.max_episode_steps is None:
        env = wrappers.TimeLimit(env, 1000)  # or an evaluation might never end
    unit = gym.spaces.Box(-1, 1, space.shape, np.float32)
    centre, radius = (space.high + space.low) / 2, (space.high - space.low) / 2
    env = wrappers.TransformAction(env, lambda action: centre + radius * np.clip(action, -1, 1), unit)
    env = wrappers.DtypeObservation(wrappers.FlattenObservation(env), np.float32)
    return _Resize(env, size) if pixels else env


class _Resize(gym.Wrapper):
    def __init__(self, env: gym.Env, size: int) -> None:
        super().__init__(env)
        self._shape = size, size

    def render(self) -> Any:
        return cv2.resize(cast(np.ndarray, self.env.render()), self._shape, interpolation=cv2.INTER_AREA)
