"""A simulated task as a robot's computer sees it: several cameras, and the positions of the joints."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from tqdm import tqdm

from envs import films, gpu, origins, suites
from envs.demos.frames import Demonstrations
from envs.episodes import begin_test
from envs.errors import UserError
from envs.making import make_env, renderer_of
from envs.series import Outcome, data_of, summary
from envs.simulated import camera_names
from envs.tasks import find_task

# From each camera's frame and the joint positions to an action. A new one is made for each episode.
Controller = Callable[[list[np.ndarray], np.ndarray], np.ndarray]


class Rig(gym.Wrapper):
    """Observations are {"frames": a uint8 (H, W, 3) for each camera, "joints": (J,), "state": the expert's}.

    Each camera has a copy of the task, and all get the same seed and actions. So every mode works as it does with one.
    """

    def __init__(
        self,
        task: str,
        mode: str,
        seed: int,
        action_repeat: int,
        size: int,
        cameras: Sequence[str] | None = None,
        video_dir: str | None = None,
    ) -> None:
        with make_env(task, pixels=False) as env:
            model, _ = _simulation(env, task)
            own = [name or str(index) for index, name in enumerate(camera_names(model))]
        self.cameras = list(cameras or own[:3])
        if not self.cameras:
            raise UserError(f"The model of {task} has no camera. Add one to it.")
        with contextlib.ExitStack() as opened:
            make = functools.partial(make_env, task, mode, seed, action_repeat, 1, image_size=size, video_dir=video_dir)
            self.copies = [opened.enter_context(make(camera=name)) for name in self.cameras]
            self._opened = opened.pop_all()
        super().__init__(self.copies[0])
        self.task = task
        self.action_repeat = action_repeat
        model, _ = _simulation(self.env, task)
        suite = suites.of(task)
        joints = [model.joint(name).id for name in suite.joints] if suite else _robot_joints(model)
        self.joint_names = [model.joint(joint).name or str(joint) for joint in joints]
        self.action_names = _action_names(model, task, gym.spaces.flatdim(self.action_space))
        self._addresses = model.jnt_qposadr[joints]

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        starts = [env.reset(seed=seed, options=options) for env in self.copies]
        return self._observation(starts), starts[0][1]

    def step(self, action: np.ndarray) -> Any:
        outcomes = [env.step(action) for env in self.copies]
        return self._observation(outcomes), *outcomes[0][1:]

    def close(self) -> None:
        self._opened.close()

    def _observation(self, outcomes: list) -> dict[str, Any]:
        _, data = _simulation(self.env, self.task)
        return {
            "frames": [np.ascontiguousarray(obs["pixels"].transpose(1, 2, 0)) for obs, *_ in outcomes],
            "joints": data.qpos[self._addresses].astype(np.float32),
            "state": outcomes[0][0]["state"],
        }


def _simulation(env: gym.Env, task: str) -> tuple[Any, Any]:
    """MuJoCo's model and data."""
    base: Any = env.unwrapped
    if physics := getattr(base, "physics", None):
        return physics.model.ptr, physics.data.ptr
    if not hasattr(getattr(base, "data", None), "qpos"):
        raise UserError(f"{task} has no MuJoCo model, from which cameras and joints come. Choose another --env.")
    return base.model, base.data


def _robot_joints(model: Any) -> list[int]:
    """The Panda's, or else those that a motor drives. The places of objects are for the cameras to find."""
    panda = [joint for joint in range(model.njnt) if "panda0" in model.joint(joint).name]
    driven = model.actuator_trnid[model.actuator_trntype == 0, 0]
    return panda or sorted(set(driven.tolist()))


def _action_names(model: Any, task: str, count: int) -> list[str]:
    """RMDB's actions move the hand. Elsewhere each one drives a motor, unless the task has a controller of its own."""
    if task.startswith("rmdb_"):
        return ["hand_x", "hand_y", "hand_z"][:count]
    motors = [model.actuator(index) for index in range(model.nu)]
    names = [motor.name or (model.joint(motor.trnid[0]).name if motor.trntype == 0 else "") for motor in motors]
    return names if len(set(names) - {""}) == len(names) == count else [f"action_{index}" for index in range(count)]


def open_rig(demos: Demonstrations, task: str, mode: str) -> Rig:
    """The task, seen as in the demonstrations."""
    recorded = demos.source.task
    if recorded.get("env", task) != task:
        raise UserError(f"These demonstrations are of {recorded['env']}. Give that as --env, or leave it out.")
    side = demos.shapes[0][0]
    if any(shape != (side, side) for shape in demos.shapes):
        raise UserError(f"{task} has square frames of one size, and these demonstrations do not. Leave out --env.")
    repeat = recorded.get("action_repeat") or find_task(task).action_repeat
    rig = Rig(task, mode, 0, repeat, side, demos.cameras)
    own = len(rig.joint_names), gym.spaces.flatdim(rig.action_space)
    if own != (theirs := (demos.state.shape[1], demos.action.shape[1])):
        rig.close()
        sizes = "{} has {} joints and {} actions, and the demonstrations {} and {}".format(task, *own, *theirs)
        raise UserError(f"{sizes}. Leave out --env.")
    return rig


def check_modes(demos: Demonstrations, task: str, modes: Sequence[str], device: str) -> None:
    """Opens each mode, so that a mistake is found before training. Frames are then drawn on the card of `device`."""
    gpu.render_on(device)
    for mode in modes:
        open_rig(demos, task, mode).close()


def score(
    controller: Callable[[], Controller],
    demos: Demonstrations,
    task: str,
    mode: str,
    seed: int,
    episodes: int,
    film: Path,
) -> dict[str, Any]:
    """A mode's test episodes in closed loop, with what they were measured on. The first is filmed from every camera."""
    seen = []
    outcomes = []
    with open_rig(demos, task, mode) as rig:
        for number in tqdm(range(episodes), mode, unit="episode", leave=False, disable=None):
            act = controller()
            episode = begin_test(rig, seed, number)
            while not episode.over:
                if number == 0:
                    seen.append(np.concatenate(episode.obs["frames"], axis=1))
                episode.step(act(episode.obs["frames"], episode.obs["joints"]))
            outcomes.append(Outcome(number, episode.total, episode.success))
        data = data_of(rig, episodes)
    films.write(film, seen, scale=2)
    origin = {"versions": origins.versions(), "renderer": renderer_of(task)}
    return {**summary(outcomes), **data, "origin": origin}
