"""Holds what an environment gives to the form that the scripts expect, or names what is wrong."""

import contextlib
import random
import sys
from collections.abc import Iterator
from typing import Any

import cv2
import gymnasium as gym
import numpy as np

from envs.errors import UserError, blaming
from envs.seeds import NUMBER

_warned: set[str] = set()
silent = False  # in all workers but the first, which speaks for them


def warn(message: str) -> None:
    """Warns once, although a run makes its environment many times."""
    if message not in _warned and not silent:
        _warned.add(message)
        print(f"warning: {message}", file=sys.stderr)


def as_array(value: Any) -> np.ndarray:
    """An array from a list, a picture of Pillow's or a tensor on any device."""
    return np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)


class Steps(gym.Wrapper):
    """Flat actions in [-1, 1] go in. Flat float32 states and finite rewards come out."""

    def __init__(self, env: gym.Env, name: str) -> None:
        super().__init__(env)
        self._name = name
        own: Any = env.action_space
        continuous = isinstance(own, gym.spaces.Box) and own.dtype.kind == "f" and own.low.size
        if not (continuous and np.abs([own.low, own.high]).max() < 1e9):
            raise UserError(f"{name} has the action space {own}. Give it a bounded Box of floats.")
        self.own_actions = own
        self.action_space = gym.spaces.Box(-1, 1, (self.own_actions.low.size,), np.float32)

        fix = "Build it from Box, Discrete, Dict and Tuple."
        with blaming(f"The observation space of {name} has no flat form", fix):
            flat: Any = gym.spaces.flatten_space(env.observation_space)
            largest = np.finfo(np.float32).max
            low = np.where(flat.low < -largest, -np.inf, flat.low).astype(np.float32)
            high = np.where(flat.high > largest, np.inf, flat.high).astype(np.float32)
        self.observation_space = gym.spaces.Box(low, high)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        theirs = {key: value for key, value in (options or {}).items() if key != NUMBER}
        start = self.env.reset(seed=seed, options=theirs or None)
        if not (isinstance(start, tuple) and len(start) == 2):
            raise UserError(f"{self._name} has gym's old reset. Return (observation, info).")
        return self._state(start[0]), self._info(start[1])

    def step(self, action: np.ndarray) -> tuple[Any, float, bool, bool, dict]:
        obs, reward, terminated, truncated, info = self.env.step(self._own_action(action))
        reward = self._number(reward, "reward")
        terminated = bool(self._number(terminated, "flag `terminated`"))
        truncated = bool(self._number(truncated, "flag `truncated`"))
        return self._state(obs), reward, terminated, truncated, self._info(info)

    def unit_action(self, action: np.ndarray) -> np.ndarray:
        """An action within the environment's own bounds, as one in [-1, 1]."""
        low, high = self.own_actions.low.ravel(), self.own_actions.high.ravel()
        return (2 * action - (high + low)) / np.where(high > low, high - low, 1)

    def _own_action(self, action: np.ndarray) -> np.ndarray:
        own = self.own_actions
        centre = (own.high + own.low) / 2
        radius = (own.high - own.low) / 2
        action = centre + radius * checked(action).reshape(own.shape)
        return np.asarray(np.clip(action, own.low, own.high), own.dtype)

    def _state(self, obs: Any) -> np.ndarray:
        space = self.env.observation_space
        fix = "Make the two agree."
        with blaming(f"An observation of {self._name} does not fit its observation_space", fix):
            is_box = isinstance(space, gym.spaces.Box)
            flat = as_array(obs) if is_box else gym.spaces.flatten(space, obs)
            state = np.array(flat, np.float32).ravel()
        if state.shape != self.observation_space.shape:
            declared = f"its observation_space has {gym.spaces.flatdim(space)}"
            raise UserError(f"{self._name} observes {state.size} numbers, but {declared}. {fix}")
        if not np.isfinite(state).all():
            index = np.isfinite(state).argmin()
            found = f"{self._name} observes {state[index]} at index {index}"
            raise UserError(f"{found}. Keep its observations finite.")
        return state

    def _number(self, value: Any, what: str) -> float:
        number = as_array(value)
        if number.size != 1 or number.dtype.kind not in "biuf" or not np.isfinite(number).all():
            shown = " ".join(repr(value).split())[:60]
            raise UserError(f"{self._name} gives {shown} as its {what}. Give one finite number.")
        return float(number.item())

    def _info(self, info: Any) -> dict:
        if not isinstance(info, dict | None):
            raise UserError(f"{self._name} gives a {type(info).__name__} as info. Give a dict.")
        info = dict(info or {})
        for key in Success.KEYS:
            if info.get(key) is not None:
                info[key] = bool(self._number(info[key], f'info["{key}"]'))
        return info


def checked(action: np.ndarray) -> np.ndarray:
    """An action, clipped to [-1, 1]."""
    if not np.isfinite(action).all():
        cause = "The action is not finite: the policy has diverged."
        raise UserError(f"{cause} Try a lower learning rate.")
    return np.clip(action, -1, 1)


class Success(gym.Wrapper):
    """`info["success"]` stays true from an episode's first success. It goes inside the repeat."""

    KEYS = ("success", "is_success")

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self._mentioned = False
        self._succeeded = False

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        obs, info = self.env.reset(seed=seed, options=options)
        self._succeeded = False
        return obs, self._report(info)

    def step(self, action: np.ndarray) -> tuple[Any, Any, bool, bool, dict]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        self._succeeded |= any(info.get(key) for key in self.KEYS)
        return obs, reward, terminated, truncated, self._report(info)

    def _report(self, info: dict) -> dict:
        self._mentioned |= any(key in info for key in self.KEYS)
        return {**info, "success": self._succeeded} if self._mentioned else info


class OwnRandomness(gym.Wrapper):
    """Lets the seed reach an environment that ignores it.

    The environment gets its own copy of NumPy's and Python's global streams, so that it neither
    depends on the caller's draws nor disturbs them.
    """

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self._streams = np.random.RandomState(0).get_state(), random.Random(0).getstate()

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        if seed is not None:
            gym.Env.reset(self.unwrapped, seed=seed)  # in case its own reset forgets to
            numpy_stream = np.random.RandomState(seed % 2**32).get_state()
            self._streams = numpy_stream, random.Random(seed).getstate()
        with self._own_streams():
            return self.env.reset(seed=seed, options=options)

    def step(self, action: np.ndarray) -> tuple[Any, Any, bool, bool, dict]:
        with self._own_streams():
            return self.env.step(action)

    @contextlib.contextmanager
    def _own_streams(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        numpy_stream, python_stream = self._streams
        self._streams = np.random.get_state(), random.getstate()
        np.random.set_state(numpy_stream)
        random.setstate(python_stream)


class Frames(gym.Wrapper):
    """Frames become uint8 RGB (size, size, 3), and `segment()`, if there is one, that size too."""

    def __init__(self, env: gym.Env, name: str, size: int) -> None:
        super().__init__(env)
        self._name = name
        self._size = size
        self._float_white = 1.0
        if env.has_wrapper_attr("segment") and callable(env.get_wrapper_attr("segment")):
            self.segment = self._segment

    def render(self) -> Any:
        drawn: Any = self.env.render()
        fix = "Return uint8 (height, width, 3)."
        frame = as_array(drawn)
        if frame.ndim == 4 and len(frame) == 1:
            frame = frame[0]
        if frame.ndim == 2:
            frame = frame[..., None]
        if frame.ndim == 3 and frame.shape[2] > 4:  # channels first
            frame = frame.transpose(1, 2, 0)
        shaped = frame.ndim == 3 and frame.shape[2] in (1, 3, 4) and frame.size
        if not shaped or frame.dtype.kind not in "biuf":
            found = "None" if drawn is None else f"{frame.dtype} {np.shape(drawn)}"
            raise UserError(f"render() of {self._name} returns {found}. {fix}")
        frame = frame[..., [0, 0, 0]] if frame.shape[2] == 1 else frame[..., :3]
        return self._resized(frame if frame.dtype == np.uint8 else self._as_bytes(frame, fix))

    def _as_bytes(self, frame: np.ndarray, fix: str) -> np.ndarray:
        low, high = float(frame.min()), float(frame.max())
        if not -0.01 < low <= high < 256:
            found = f"values from {low:.4g} to {high:.4g}"
            raise UserError(f"render() of {self._name} returns {found}. {fix}")
        if high > 2:  # Remembered, or a dark frame would be taken for one between 0 and 1.
            self._float_white = 255.0
        white = 255.0 if frame.dtype.kind in "iu" else self._float_white
        return (frame * (255 / white)).round().clip(0, 255).astype(np.uint8)

    def _segment(self) -> np.ndarray:
        mask = as_array(self.env.get_wrapper_attr("segment")()).squeeze()
        if mask.ndim != 2 or mask.dtype.kind not in "biuf":
            found = f"segment() of {self._name} returns {mask.dtype} {mask.shape}"
            raise UserError(f"{found}. Return bool (height, width).")
        return self._resized((mask > 0.5).astype(np.float32)) >= 0.5

    def _resized(self, image: np.ndarray) -> np.ndarray:
        shape = self._size, self._size
        return cv2.resize(np.ascontiguousarray(image), shape, interpolation=cv2.INTER_AREA)


class NeverBlank(gym.Wrapper):
    """Stops a run whose frames turn to one colour, as they do when a GL context is lost.

    All that moves may leave a plain background, so a frame of the background's own colour passes,
    unless a reset does not bring the picture back.
    """

    def __init__(self, env: gym.Env, name: str) -> None:
        super().__init__(env)
        self._name = name
        self._picture: np.ndarray | None = None  # the last frame that was not blank
        self._colors: set[tuple] = set()  # of the blank frames since then
        self._just_reset = False

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        self._just_reset = True
        return self.env.reset(seed=seed, options=options)

    def step(self, action: np.ndarray) -> tuple[Any, Any, bool, bool, dict]:
        self._just_reset = False
        return self.env.step(action)

    def render(self) -> Any:
        frame: Any = self.env.render()
        if (frame[1:] != frame[:-1]).any() or (frame[0] != frame[0, 0]).any():
            self._picture = frame.copy()
            self._colors.clear()
            return frame
        color = tuple(frame[0, 0].tolist())
        if self._is_lost(color):
            fix = "If render() uses OpenGL, make its context current in each call."
            raise UserError(f"The frames of {self._name} have turned blank: all {color}. {fix}")
        self._colors.add(color)
        return frame

    def _is_lost(self, color: tuple) -> bool:
        if self._picture is None:  # A picture that was always of one colour can only go black.
            return not any(color) and len(self._colors) == 1 and color not in self._colors
        background = np.median(self._picture, axis=(0, 1))
        return np.abs(background - color).max() > 16 or (self._just_reset and bool(self._colors))
