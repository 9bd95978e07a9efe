"""A user's own gymnasium environment, named `module:Id-v0`, in the shape that scripts expect."""

import functools
import importlib
import inspect
import os
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import wrappers
from gymnasium.envs.registration import EnvSpec, load_env_creator

from envs import suites
from envs.errors import UserError, blaming
from envs.own import checks, gymnasium_mujoco, names
from envs.simulated import camera_index, camera_names

VISUAL_MODES = ("color_easy", "color_hard", "video_easy", "video_hard", "color_video_easy", "color_video_hard")
SEE_DOCS = "See docs/own_task.md for what it needs."


def import_module(module: str) -> ModuleType:
    # Python looks beside the script, and users keep their file where they work.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    theirs = Path("envs").is_dir() and not Path("envs").samefile(Path(__file__).parents[1])
    if theirs and module.partition(".")[0] == "envs":
        raise UserError(f"Cannot import {module}: the name envs is fovea's. Rename your folder.")
    return importlib.import_module(module)


def _spec(name: str) -> EnvSpec:
    module, _, env_id = names.split(name)[0].partition(":")
    fix = "Give module:Id-v0, where importing the module registers the id."
    with blaming(f"Cannot load {name}", fix):
        import_module(module)
        return gym.spec(env_id)


def _creator(name: str) -> Any:
    entry = _spec(name).entry_point
    with blaming(f"Cannot load {name}", SEE_DOCS):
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


def check_that_a_child_finds(task: str, script: str) -> None:
    """Before `script` is run for a task in a process of its own."""
    if ":" in task and only_in_this_process(task):
        cause = f"{task} is registered in this program only, and {script}.py runs in a process of its own"
        fix = f"Register it in a file and give module:Id-v0, or call {script}.main here and name its folder by a flag"
        raise UserError(f"{cause}. {fix}.")


def own_modes(name: str) -> tuple[str, ...]:
    """`train`, and the values of its `mode` argument that it lists in `metadata["modes"]`."""
    return tuple(dict.fromkeys(["train", *_listed(name, "modes")]))


def modes(name: str) -> tuple[str, ...]:
    """Its own modes, and the colour and video modes if its pictures can be segmented."""
    segmentable = suites.of(name) or any(
        hasattr(kind, "segment") or kind.__name__ in ("MujocoEnv", "BaseRobotEnv", "MazeEnv") for kind in _classes(name)
    )
    return tuple(dict.fromkeys(own_modes(name) + (VISUAL_MODES if segmentable else ())))


def uses_mujoco(name: str) -> bool:
    """Whether a module that defines it imports MuJoCo, which then needs a GL back end."""
    if suites.of(name):
        return True
    kinds = set(_classes(name)) - {object}  # MuJoCo adds its errors to the builtins.
    defining = [sys.modules.get(kind.__module__) for kind in kinds]
    imported = [inspect.getmodule(value) for module in defining for value in _globals(module)]
    packages = {module.__name__.partition(".")[0] for module in imported if module}
    return not packages.isdisjoint({"mujoco", "dm_control"})


def _globals(module: ModuleType | None) -> list[Any]:
    values = vars(module).values() if module else ()
    return [value for value in values if inspect.ismodule(value) or inspect.isclass(value)]


def _classes(name: str) -> list[type]:
    creator = _creator(name)
    return list(creator.__mro__) if inspect.isclass(creator) else _classes_made(name, creator)


@functools.cache
def _classes_made(name: str, function: Callable) -> list[type]:
    """What a function returns, layer by layer. Only a call can tell."""
    needs_mode = len(own_modes(name)) > 1
    with _make(name, {"mode": "train"} if needs_mode else {}) as env:
        layers = [env]
        while isinstance(layers[-1], gym.Wrapper):
            layers.append(layers[-1].env)
    return [kind for layer in layers for kind in type(layer).__mro__]


def _make(name: str, options: dict[str, Any]) -> gym.Env:
    bare, given = names.split(name)
    for key in given.keys() & {"render_mode", *options}:
        raise UserError(f"fovea chooses the {key} of {bare}. Leave it out of --env-kwargs.")
    suite = suites.of(name)
    fix = "Check --env-kwargs against its arguments." if given else SEE_DOCS
    spec = _spec(name)
    suites.mend()
    with blaming(f"Cannot make {name}", (suite and suites.advice()) or fix):
        if suite:
            return suite.make(spec, given | options)
        return gym.make(spec, disable_env_checker=True, **given, **options)


def make(
    name: str,
    mode: str,
    pixels: bool,
    size: int,
    camera: str | int | None = None,
    fast_render: bool = False,
) -> gym.Env:
    """The environment in one of its own modes, or else as it is in training."""
    options: dict[str, Any] = {"render_mode": "rgb_array"} if pixels else {}
    if len(own_modes(name)) > 1:
        options["mode"] = mode if mode in own_modes(name) else "train"
    cameras = _listed(name, "cameras")
    if cameras and camera is not None:
        options["camera"] = cameras[camera_index(camera, cameras)]
        camera = None
    suite = suites.of(name)
    env = _make(name, options)
    try:
        if pixels and "rgb_array" not in env.metadata.get("render_modes", ()):
            raise UserError(f'{name} draws no pictures. Give it the render mode "rgb_array".')
        simulation = gymnasium_mujoco.simulation_of(env)
        if camera is not None:
            camera_index(camera, camera_names(simulation.model) if simulation else [])
        if env.spec is None or env.spec.max_episode_steps is None:
            env = wrappers.TimeLimit(env, 1000)  # or an evaluation might never end
        if pixels and simulation:
            kind = suite.workspace if suite else gymnasium_mujoco.Renderer
            env = gymnasium_mujoco.Redrawn(env, size, camera, fast_render, kind)
        env = checks.Steps(checks.OwnRandomness(env), name)
        if pixels:
            env = checks.Frames(env, name, size)
        # Gymnasium's own need no trial picture, which would make this process unsafe to fork.
        stock = suite or (simulation and type(env.unwrapped).__module__.startswith("gymnasium"))
        with blaming(f"{name} fails on its first steps", SEE_DOCS):
            _rehearse(env, name, draw=pixels and not stock)
    except UserError:
        env.close()
        raise
    return checks.Success(env)


def proprio_of(env: gym.Env, name: str) -> Callable[[], np.ndarray]:
    """What reads the robot's own joints, as float32 (J,)."""
    if suite := suites.of(name):
        return functools.partial(suite.proprio, env)
    if not env.has_wrapper_attr("proprio"):
        fix = "Give a gymnasium environment proprio() (docs/own_task.md), or leave out --proprio."
        raise UserError(f"{name} does not say which joints are the robot's own. {fix}")

    def read() -> np.ndarray:
        fix = "Return the robot's own joints as finite numbers."
        with blaming(f"proprio() of {name} fails", fix):
            joints = np.array(checks.as_array(env.get_wrapper_attr("proprio")()), np.float32).ravel()
        if not (joints.size and np.isfinite(joints).all()):
            raise UserError(f"proprio() of {name} returns {joints}. {fix}")
        return joints

    return read


def backdrop_of(env: gym.Env, name: str) -> Callable[[], tuple[np.ndarray, np.ndarray]]:
    """What tells the sky and the scenery from the rest of a frame, each as bool (H, W)."""
    if not env.has_wrapper_attr("segment"):
        raise UserError(f"{name} cannot tell its background apart. Give it segment().")
    layer = env
    while isinstance(layer, gym.Wrapper):
        if isinstance(layer, gymnasium_mujoco.Redrawn) and layer.segments:
            return layer.backdrop
        layer = layer.env

    def backdrop() -> tuple[np.ndarray, np.ndarray]:
        scenery = ~env.get_wrapper_attr("segment")()
        return np.zeros_like(scenery), scenery

    return backdrop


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
