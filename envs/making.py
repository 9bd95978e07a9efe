"""Builds one task in one visual mode."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import wrappers

from envs import modes
from envs.errors import UserError
from envs.gl import renderer
from envs.own import checks, external
from envs.simulated import MujocoScene, camera_index
from envs.tasks import Task, find_task

gym.register("fovea/Suite-v0", "envs.dmcgb.suite:SuiteEnv", disable_env_checker=True)
for _name, _entry_point in {
    "rmdb_reach": "envs.rmdb.tasks:Reach",
    "rmdb_push": "envs.rmdb.tasks:Push",
    "rmdb_pegbox": "envs.rmdb.tasks:PegBox",
    "rmdb_hammer": "envs.rmdb.tasks:Hammer",
    "dogb_drawer": "envs.dogb.in_mujoco:MujocoDrawer",
    "dogb_drawer_isaac": "envs.dogb.in_isaac:IsaacDrawer",
}.items():
    gym.register(f"fovea/{_name}-v0", _entry_point, disable_env_checker=True)


def make_env(
    task: str,
    mode: str = "train",
    seed: int = 0,
    action_repeat: int | None = None,
    frame_stack: int | None = None,
    pixels: bool = True,
    *,
    fast_render: bool = False,
    video_dir: str | None = None,
    image_size: int | None = None,
    camera: str | int | None = None,
    env_kwargs: dict[str, Any] | None = None,
    proprio: bool = False,
) -> gym.Env:
    """A task in a visual mode.

    Observations are {"state": float32 (S,), "pixels": uint8 (3 * frame_stack, H, W), oldest frame
    first}. Without `pixels` there is only the state, and no GL context is made. `fast_render` draws
    coarser shapes and shadows, for training only. `video_dir` is a folder of clips that takes the
    place of the benchmark's in the video modes. `camera` is a name or an index. `env_kwargs` go to
    a gymnasium environment. `proprio` adds "proprio", the robot's own joints as float32 (J,).
    Whatever is left as None is the task's own: see `Task`.
    """
    found = find_task(task, env_kwargs)
    mode = found.mode(mode)
    action_repeat = found.action_repeat if action_repeat is None else action_repeat
    frame_stack = found.frame_stack if frame_stack is None else frame_stack
    size = found.image_size if image_size is None else image_size
    camera = found.camera if camera is None else camera
    if min(action_repeat, frame_stack) < 1 or not 0 <= seed < 2**32:
        counts = "action_repeat and frame_stack must be at least 1"
        raise UserError(f"{counts}, and seed between 0 and 2**32 - 1.")
    if size not in range(8, 4097):
        raise UserError(f"The image size is {size!r}. Give a whole number from 8 to 4096.")

    env = _simulator(found, mode, pixels, fast_render, int(size), camera)
    try:
        if pixels:
            env = checks.NeverBlank(env, found.name)
            env = modes.apply(env, found, mode, action_repeat, video_dir)
            env = _stack_pixels(env, frame_stack, int(size))
        else:
            env = _state_only(wrappers.RepeatAction(env, action_repeat))
        if proprio:
            env = _with_proprio(env, found.name, started=pixels)
    except UserError:
        env.close()
        raise
    return _SeedFirstReset(env, seed)


def renderer_of(task: str) -> str:
    """What draws a task's frames. For MuJoCo, this finds a GL back end or says what to install."""
    found = find_task(task)
    if found.benchmark == "gymnasium":
        return renderer() if external.uses_mujoco(found.name) else "the environment's own"
    return "Isaac Sim" if found.name == "dogb_drawer_isaac" else renderer()


def _simulator(task: Task, mode: str, pixels: bool, fast_render: bool, size: int, camera: str | int | None) -> gym.Env:
    if pixels:
        renderer_of(task.name)
    if task.benchmark == "gymnasium":
        return external.make(task.name, mode, pixels, size, camera, fast_render)
    drawing: dict[str, Any] = {"render_mode": "rgb_array" if pixels else None, "size": size}
    if task.benchmark == "DMC-GB":
        env = gym.make("fovea/Suite-v0", task=task.name, fast_render=fast_render, **drawing)
    else:
        env = gym.make(f"fovea/{task.name}-v0", mode=mode, **drawing)
    if camera is not None and isinstance(env.unwrapped, MujocoScene):
        env.unwrapped.choose_camera(camera)
    elif camera is not None:
        camera_index(camera, [""])  # Isaac Sim's scene has one.
    return env


def _state_only(env: gym.Env) -> gym.Env:
    space = gym.spaces.Dict(state=env.observation_space)
    return wrappers.TransformObservation(env, lambda state: {"state": state}, space)


def _with_proprio(env: gym.Env, task: str, started: bool) -> gym.Env:
    read = external.proprio_of(env, task)
    if not started:  # a robot has no pose before that
        env.reset()
    assert isinstance(env.observation_space, gym.spaces.Dict)
    joints = gym.spaces.Box(-np.inf, np.inf, read().shape, np.float32)
    space = gym.spaces.Dict(env.observation_space.spaces | {"proprio": joints})
    return wrappers.TransformObservation(env, lambda obs: obs | {"proprio": read()}, space)


def _stack_pixels(env: gym.Env, frame_stack: int, size: int) -> gym.Env:
    """Draws nothing yet: a vector environment makes one of these and then forks."""
    state_space = env.observation_space
    shape = (3 * frame_stack, size, size)
    env.reset()

    def add_frame(state: np.ndarray) -> dict[str, Any]:
        return {"pixels": env.render(), "state": state}

    def merge(stack: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        pixels = np.ascontiguousarray(stack["pixels"].transpose(0, 3, 1, 2)).reshape(shape)
        return {"pixels": pixels, "state": stack["state"][-1]}

    def space(*pixel_shape: int) -> gym.Space:
        pixels = gym.spaces.Box(0, 255, pixel_shape, np.uint8)
        return gym.spaces.Dict(pixels=pixels, state=state_space)

    framed: gym.Env = wrappers.TransformObservation(env, add_frame, space(size, size, 3))
    stacked = wrappers.FrameStackObservation(framed, frame_stack)
    return wrappers.TransformObservation(stacked, merge, space(*shape))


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
