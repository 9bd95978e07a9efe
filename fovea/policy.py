"""Finds an exported policy, and what is needed to play it, from a run's folder, a lone file or a shipped name."""

import functools
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

import envs
from envs import UserError, blaming, episodes, files
from envs.data import locations
from envs.demos.rig import Rig
from envs.seeds import EVALUATION_SEED
from fovea.formats import stored_config

SHIPPED = Path(__file__).with_name("policies")


@dataclass(frozen=True)
class Policy:
    """An exported policy, and the view that it was trained on."""

    file: Path
    run: Path | None  # the folder of the run that made it, if it lies there
    input: str  # the observation's "pixels", its "state", or a robot's "frames" from several cameras, with its joints
    env: Any  # the task's name; None for a real robot's policy
    seed: int
    action_repeat: int
    frame_stack: int
    image_size: int | None
    camera: str | None
    video_dir: str | None
    cameras: tuple[str, ...] = ()  # of "frames"
    chunk: int = 1  # the actions that such a policy gives at once
    proprio: bool = False  # whether the robot's own joints follow its "pixels"

    @property
    def config(self) -> dict[str, Any]:
        return stored_config(self.run)

    def open(self, mode: str) -> gym.Env:
        """The environment of the scripts' final evaluation. A mode changes nothing that an expert sees."""
        seed = self.seed + EVALUATION_SEED
        if self.input == "state":
            return envs.make_env(self.env, "train", seed, self.action_repeat, pixels=False)
        if self.input == "frames":
            assert self.image_size
            return Rig(self.env, mode, seed, self.action_repeat, self.image_size, self.cameras, self.video_dir)
        view: dict[str, Any] = {name: getattr(self, name) for name in ("image_size", "camera", "video_dir", "proprio")}
        return envs.make_env(self.env, mode, seed, self.action_repeat, self.frame_stack, **view)

    def arrays(self, obs: dict[str, Any]) -> dict[str, np.ndarray]:
        """What the network is given of an observation, by name and in order."""
        if self.input == "frames":
            frames = {f"frame_{camera}": frame for camera, frame in zip(self.cameras, obs["frames"], strict=True)}
            return frames | {"state": obs["joints"]}
        return {name: obs[name] for name in (self.input, "proprio")[: 1 + self.proprio]}

    def inputs(self, obs: dict[str, Any]) -> tuple[Any, ...]:
        """The network's arguments for one observation, as a batch of one."""
        import torch

        tensors = [torch.as_tensor(array)[None] for array in self.arrays(obs).values()]
        return (tensors[:-1], tensors[-1]) if self.input == "frames" else tuple(tensors)

    def act(self, obs: dict[str, Any]) -> np.ndarray:
        """An action, or a chunk of them."""
        return network(self.file)(*self.inputs(obs))[0].detach().numpy()

    def controller(self) -> episodes.Policy:
        """For one episode, since chunks are ensembled over its steps."""
        if self.input != "frames":
            return self.act
        import eagle_act

        control = eagle_act.controller(network(self.file), self.chunk)
        return lambda obs: control(list(obs["frames"]), obs["joints"])

    def modes(self, given: tuple[str, ...]) -> tuple[str, ...]:
        """The given modes, spelt properly. By default the run's, or else those that the papers report."""
        if self.env is None:
            raise UserError(f"{self.file} names no simulated task to play in. Give one with --env.")
        task = envs.find_task(self.env)
        modes = given or self.config.get("eval_modes") or (["train"] if self.input == "state" else task.usual_modes())
        return tuple(dict.fromkeys(map(task.mode, modes)))


def locate(name: str) -> Path:
    path = locations.expand(name)
    shipped = {file.stem: file for file in sorted(SHIPPED.glob("*.pt2"))}
    if path.is_file():
        return path
    if (path / "policy.pt2").is_file():
        return path / "policy.pt2"
    if config := stored_config(path):
        cause = "trains no policy" if config["algo"] == "segnet_pretrain" else "has not finished training"
        raise UserError(f"{path} has no policy.pt2: its run of {config['algo']}.py {cause}.")
    if name in shipped:
        return shipped[name]
    ours = "".join(f", or {name}" for name in shipped)
    raise UserError(f"There is no policy at {path}. Give a run's folder or a policy.pt2{ours}.")


def program(file: Path) -> Any:
    import torch

    with files.reading(file), file.open("rb") as stream:  # by name, torch takes only files that end in .pt2
        return torch.export.load(stream)


def network(file: Path) -> Any:
    return _network(file.resolve(), file.stat().st_mtime_ns)


@functools.lru_cache(2)
def _network(file: Path, version: int) -> Any:
    return program(file).module()


def input_shape(file: Path) -> tuple[int, ...]:
    """The first input's, without the batch."""
    (example, *_), _ = program(file).example_inputs
    return tuple(example.shape[1:])


def robot_policy(file: Path, about: dict[str, Any], config: dict[str, Any], env: str | None, clips: Any) -> Policy:
    """One of eagle_act.py. Its task is the run's, or the one that was recorded, unless `env` names it."""
    results = file.with_name("results.json")
    known = about | config | (files.read_json(results) if config and results.exists() else {})
    own = known.get("env") or about.get("env")
    task = envs.find_task(name) if (name := env or own) else None
    if task and own not in (None, task.name):
        raise UserError(f"{file} is a policy for {own}. Leave out --env.")
    side = about["frame_shapes"][0][0]
    repeat = known.get("action_repeat") or (task.action_repeat if task else 1)
    run, cameras = file.parent if config else None, tuple(about["cameras"])
    policy = Policy(
        file, run, "frames", task and task.name, known.get("seed", 0), repeat, 1, side, None, clips, cameras
    )
    policy = replace(policy, chunk=about["chunk"])
    if task and not own:
        with policy.open("train") as rig, blaming(f"{file} does not fit {task.name}", "Choose another --env."):
            rig.step(policy.controller()(rig.reset()[0]))
    return policy


def find(name: str, video_dir: str | None = None, env: str | None = None) -> Policy:
    """`video_dir` takes the place of the run's own, and "" means the benchmark's clips."""
    file = locate(name)
    about = files.read_description(file)
    if about.get("input") not in ("pixels", "state", "frames"):
        raise UserError(f"{file} is not a policy. Give a policy.pt2, or the folder of the run that made one.")
    config = stored_config(file.parent) if file.name == "policy.pt2" else {}
    if about["input"] == "frames":
        return robot_policy(file, about, config, env, video_dir or None)
    if env:
        raise UserError(f"{file} knows its task. Leave out --env.")
    for key in ("algo", "env", "seed", "action_repeat"):
        if key in config and about.get(key, config[key]) != config[key]:
            raise UserError(f"{file} has another {key} than the run in its folder. Move it to a folder of its own.")
    known = config | about
    if about["input"] == "pixels" and "frame_stack" not in known:  # format 1 may have neither
        channels, known["image_size"], _ = input_shape(file)
        known["frame_stack"] = channels // 3
    if "camera" not in known and envs.find_task(known["env"]).camera is not None:
        known["camera"] = "0"  # a file that names no camera looked through this one
    return Policy(
        file=file,
        run=file.parent if config else None,
        input=about["input"],
        env=known["env"],
        seed=known.get("seed", 0),
        action_repeat=known["action_repeat"],
        frame_stack=known.get("frame_stack", 1),
        image_size=known.get("image_size"),
        camera=known.get("camera"),
        video_dir=config.get("video_dir") if video_dir is None else video_dir or None,
        proprio="proprio" in about.get("inputs", ()),
    )


def prepare_torch() -> None:
    """As in the scripts' final evaluation, since returns depend on the last bit of each action."""
    import torch

    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
