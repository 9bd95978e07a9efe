"""Finds an exported policy, and what is needed to play it, from a run's folder, a lone file or a shipped name."""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

import envs
from envs import UserError, files
from envs.data import locations
from envs.seeds import EVALUATION_SEED
from fovea.formats import stored_config

SHIPPED = Path(__file__).with_name("policies")


@dataclass(frozen=True)
class Policy:
    """An exported policy, and the view that it was trained on."""

    file: Path
    run: Path | None  # the folder of the run that made it, if it lies there
    input: str  # the observation's "pixels", or its "state"
    env: str
    seed: int
    action_repeat: int
    frame_stack: int
    image_size: int | None
    camera: str | None
    video_dir: str | None

    @property
    def config(self) -> dict[str, Any]:
        return stored_config(self.run)

    def open(self, mode: str) -> gym.Env:
        """The environment of the scripts' final evaluation. A mode changes nothing that an expert sees."""
        seed = self.seed + EVALUATION_SEED
        if self.input == "state":
            return envs.make_env(self.env, "train", seed, self.action_repeat, pixels=False)
        view: dict[str, Any] = {name: getattr(self, name) for name in ("image_size", "camera", "video_dir")}
        return envs.make_env(self.env, mode, seed, self.action_repeat, self.frame_stack, **view)

    def act(self, obs: dict[str, np.ndarray]) -> np.ndarray:
        import torch

        with torch.no_grad():
            return network(self.file)(torch.as_tensor(obs[self.input])[None])[0].numpy()

    def modes(self, given: tuple[str, ...]) -> tuple[str, ...]:
        """The given modes, spelt properly. By default the run's, or else those that the papers report."""
        task = envs.find_task(self.env)
        modes = given or self.config.get("eval_modes") or (task.usual_modes() if self.input == "pixels" else ["train"])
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
    """Without the batch."""
    (example,), _ = program(file).example_inputs
    return tuple(example.shape[1:])


def find(name: str, video_dir: str | None = None) -> Policy:
    """`video_dir` takes the place of the run's own, and "" means the benchmark's clips."""
    file = locate(name)
    about = files.read_description(file)
    if about.get("input") == "frames":
        again = f"run its {about['algo']}.py command again, with --env, --eval-modes or --eval-episodes"
        raise UserError(f"{file} reads a robot's cameras and joints. To score and film it, {again}.")
    if about.get("input") not in ("pixels", "state"):
        raise UserError(f"{file} is not a policy. Give a policy.pt2, or the folder of the run that made one.")
    config = stored_config(file.parent) if file.name == "policy.pt2" else {}
    for key in ("algo", "env", "seed", "action_repeat"):
        if key in config and about.get(key, config[key]) != config[key]:
            raise UserError(f"{file} has another {key} than the run in its folder. Move it to a folder of its own.")
    known = config | about
    if about["input"] == "pixels" and "frame_stack" not in known:  # the first release stored neither
        channels, known["image_size"], _ = input_shape(file)
        known["frame_stack"] = channels // 3
    if "camera" not in known and envs.find_task(known["env"]).camera is not None:
        known["camera"] = "0"  # the view of every policy before there was a choice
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
    )


def prepare_torch() -> None:
    """As in the scripts' final evaluation, since returns depend on the last bit of each action."""
    import torch

    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
