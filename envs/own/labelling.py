"""Loads any expert as one thing that labels a batch of states."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from envs import files, origins, seeds
from envs.errors import UserError
from envs.making import make_env
from envs.own import experts
from envs.tasks import find_task


@dataclass
class Expert:
    """Maps float32 states, (B, S), to float32 actions in [-1, 1], (B, A)."""

    label: Callable[[np.ndarray], np.ndarray]
    sha1: str
    caveats: list[str]  # what its students' scores must say of it

    def __call__(self, states: np.ndarray) -> np.ndarray:
        return self.label(states)


def load_expert(name: str | Path, task: str, action_repeat: int, seed: int = 0) -> Expert:
    """The expert in a .pt2 file, in a folder's policy.pt2, or at module:callable, once it has been tried on `task`."""
    name, task = str(name), find_task(task).name
    with make_env(task, "train", seed + seeds.EVALUATION_SEED, action_repeat, pixels=False) as env:
        if experts.is_importable(name):
            teacher, caveats = experts.try_out(experts.import_expert(name), name, env, foreign=True)
            sha1 = experts.fingerprint(name, len(env.reset()[0]["state"]))
            return Expert(_one_by_one(teacher), sha1, caveats)
        path = find_program(name, "policy.pt2")
        about = files.read_description(path)  # somebody else's export has none
        if about:
            _check_task(path, about, task, action_repeat)
        for_batch, for_one = _exported(path)
        teacher, caveats = experts.try_out(for_one, str(path), env, foreign=not about)
    return Expert(for_batch if about else _one_by_one(teacher), origins.file_hash(path), caveats)


def find_program(given: str | Path, name: str) -> Path:
    path = Path(given).expanduser()
    if path.is_dir():
        path /= name
    if not (path.is_file() and path.suffix == ".pt2"):
        raise UserError(f"There is no exported network at {path}. Give a finished run's folder, or its {name}.")
    return path


def find_segmenter(given: str, task: str, size: int) -> Path:
    """The segmenter.pt2 that `given` names, once it is known to fit the task's frames."""
    path = find_program(given, "segmenter.pt2")
    about = files.read_description(path)
    if about.get("input") != "frame" or about["size"] != size:
        raise UserError(f"{path} is not a segmenter of {size} px frames. Leave out --segmenter.")
    if task.split("_")[0] not in {seen.split("_")[0] for seen in about["tasks"]}:
        print(f"warning: the segmenter has never seen {task}. See panel.png.", file=sys.stderr)
    return path


def _check_task(path: Path, about: dict[str, Any], task: str, action_repeat: int) -> None:
    found = about.get("input"), about.get("env"), about.get("action_repeat")
    if found == ("state", task, action_repeat):
        return
    cause = "{} is a {} policy for {} at action repeat {}".format(path, *found)
    if found[:2] == ("state", task):
        raise UserError(f"{cause}, and this run's is {action_repeat}. Add --action-repeat {found[2]}.")
    raise UserError(f"{cause}. Leave out --expert, or train one with drqv2_expert.py --env {task}.")


def _one_by_one(teacher: experts.Policy) -> Callable[[np.ndarray], np.ndarray]:
    return lambda states: np.stack([teacher(state) for state in states])


def _exported(path: Path) -> tuple[Callable[[np.ndarray], np.ndarray], experts.Policy]:
    """An exported program, as a function of a batch and as a function of one state."""
    import torch  # only here, since the file is torch's
    from torch.export.passes import move_to_device_pass

    with files.reading(path):
        program = torch.export.load(path)
        network = torch.no_grad()(move_to_device_pass(program, "cpu").module())
        example = program.example_inputs[0][0].cpu()

    def for_one(state: np.ndarray) -> np.ndarray:
        """Another's export may take one state, or a batch of a fixed size."""
        action = network(torch.from_numpy(state).to(example.dtype).expand_as(example))
        return np.asarray(action[0] if example.ndim > 1 else action)

    return lambda states: network(torch.from_numpy(states)).numpy(), for_one
