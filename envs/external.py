"""A user's own gymnasium environment, named `module:Id-v0`, in the shape that scripts expect."""

import importlib
import os
import sys
from types import ModuleType
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import wrappers
from gymnasium.envs.registration import EnvSpec, load_env_creator

from envs import checks
from envs.errors import UserError
from envs.simulated import camera_index

SEE_DOCS = "See docs/own_task.md for what it needs."


def import_module(module: str) -> ModuleType:
    # Python looks beside the script, and users keep their file where they work.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    return importlib.import_module(module)


def _spec(name: str) -> EnvSpec:
    module, _, env_id = name.partition(":")
    fix = "Give module:Id-v0, where importing the module registers the id."
    with checks.blaming(f"Cannot load {name}", fix):
        import_module(module)
        return gym.spec(env_id)


def _creator(name: str) -> Any:
    entry = _spec(name).entry_point
    with checks.blaming(f"Cannot load {name}", SEE_DOCS):
        return load_env_creator(entry) if isinstance(entry, str) else entry


def _listed(name: str, key: str) -> tuple[str, ...]:
    """The values that an environment lists in its metadata for one of its arguments."""
    values = getattr(_creator(name), "metadata", {}).get(key, ())
    return (values,) if isinstance(values, str) else tuple(values)


def only_in_this_process(name: str) -> bool:
    """Whether the calling program registered it, so that a new process would not find it."""
    module = name.partition(":")[0]
    if module == "gymnasium":
        creator = _creator(name)
        return not getattr(creator, "__module__", "").startswith("gymnasium.")
    return module == "__main__"


def modes(name: str) -> tuple[str, ...]:
    """`train`, and the values of its `mode` argument that it lists in `metadata["modes"]`."""
    return tuple(dict.fromkeys(["train", *_listed(name, "modes")]))


def make(name: str, mode: str, pixels: bool, size: int, camera: str | int | None = None) -> gym.Env:
    options: dict[str, Any] = {"render_mode": "rgb_array"} if pixels else {}
    if len(modes(name)) > 1:
        options["mode"] = mode
    if camera is not None:
        cameras = _listed(name, "cameras")
        options["camera"] = cameras[camera_index(camera, cameras)]
    with checks.blaming(f"Cannot make {name}", SEE_DOCS):
        env = gym.make(_spec(name), disable_env_checker=True, **options)
    try:
        if pixels and "rgb_array" not in env.metadata.get("render_modes", ()):
            raise UserError(f'{name} draws no pictures. Give it the render mode "rgb_array".')
        if env.spec is None or env.spec.max_episode_steps is None:
            env = wrappers.TimeLimit(env, 1000)  # or an evaluation might never end
        env = checks.Steps(checks.OwnRandomness(env), name)
        if pixels:
            env = checks.Frames(env, name, size)
        with checks.blaming(f"{name} fails on its first steps", SEE_DOCS):
            _rehearse(env, name, draw=pixels)
    except UserError:
        env.close()
        raise
    return checks.Success(env)


def _rehearse(env: gym.Env, name: str, draw: bool) -> None:
    """Takes one step twice, so that a fault shows before any training."""
    action = np.zeros(gym.spaces.flatdim(env.action_space), np.float32)
    first, second = ([env.reset(seed=0)[0], env.step(action)[0]] for _ in range(2))
    if not np.allclose(first, second, atol=1e-5):
        effect = "so its scores will not repeat and its runs will not resume exactly"
        checks.warn(f"{name} ignores its seed, {effect}. Draw from self.np_random.")
    if draw:
        env.reset(seed=0)
        if not np.any(env.render()):  # type: ignore[arg-type]
            checks.warn(f"the first frame of {name} is all black. Look at `python -m envs preview`.")
        if env.has_wrapper_attr("segment"):
            env.get_wrapper_attr("segment")()
