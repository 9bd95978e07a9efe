"""`fovea export`: a policy as ONNX, which is written only once onnxruntime has given the policy's own actions."""

import json
import logging
import warnings
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import tyro

from envs import UserError, episodes, files
from fovea import outputs
from fovea.policy import Policy, find, prepare_torch, program

OBSERVATIONS = 16  # on which the two are compared
TOLERANCE = 1e-3  # of actions, which lie in [-1, 1]


@dataclass
class Args:
    """Writes a policy as ONNX, and checks it against the policy under onnxruntime."""

    policy: tyro.conf.Positional[str]  # a run's folder, a policy.pt2, or walker_walk for the one that fovea ships
    out: Path | None = None  # by default policy.onnx in the run's folder, or NAME.onnx here


def convert(policy: Policy, input_names: list[str]) -> bytes:
    """The model takes a batch of any size. Its metadata says, under "fovea", how observations are made."""
    import torch

    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it lists the operators of packages that are absent
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            converted = torch.onnx.export(
                program(policy.file),
                input_names=input_names,
                output_names=["action"],
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0][:200]
        raise UserError(f"torch cannot express {policy.file} in ONNX: {cause}") from error
    assert converted is not None
    about = {key: getattr(policy, key) for key in ("env", "action_repeat", "frame_stack", "image_size", "camera")}
    if policy.cameras:
        about = files.read_description(policy.file)
    converted.model.metadata_props["fovea"] = json.dumps(about | {"format": files.FORMAT})
    for node in converted.model.graph:
        node.metadata_props.clear()  # stack traces, with the paths of the machine that trained it
    return converted.model_proto.SerializeToString()


def rollout(policy: Policy) -> list[dict[str, Any]]:
    """The first observations that the policy meets. A real robot's cannot be had, so noise stands for any robot's."""
    if policy.cameras:
        (frames, joints), _ = program(policy.file).example_inputs
        rng = np.random.default_rng(0)
        return [
            {
                "frames": [rng.integers(256, size=frame.shape[1:], dtype=np.uint8) for frame in frames],
                "joints": rng.standard_normal(joints.shape[1], np.float32),
            }
            for _ in range(OBSERVATIONS)
        ]
    observations = []
    with policy.open("train") as env:
        episode = episodes.Episode(env, None)
        for _ in range(OBSERVATIONS):
            if episode.over:
                episode = episodes.Episode(env, None)
            observations.append(episode.obs)
            episode.step(policy.act(episode.obs))
    return observations


def largest_error(model: bytes, inputs: dict[str, np.ndarray], actions: np.ndarray) -> float:
    """Over a batch of one and the whole batch, as a share of the largest action where that exceeds 1."""
    import onnxruntime

    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    batches = [{name: batch[:size] for name, batch in inputs.items()} for size in (1, len(actions))]
    errors = [found - actions[: len(found)] for batch in batches for found in session.run(None, batch)]
    return float(np.abs(np.concatenate(errors)).max() / max(1, np.abs(actions).max()))


def main(args: Args) -> Path:
    if not all(map(find_spec, ("onnx", "onnxscript", "onnxruntime"))):
        raise UserError("fovea export needs the onnx extra. Run `pip install onnx onnxscript onnxruntime`.")
    policy = find(args.policy)
    out = outputs.prepare(args.out or (policy.run or Path()) / f"{policy.file.stem}.onnx", ".onnx")
    prepare_torch()
    observations = rollout(policy)
    rows = list(map(policy.arrays, observations))
    inputs = {name: np.stack([row[name] for row in rows]) for name in rows[0]}
    actions = np.stack([policy.act(obs) for obs in observations])
    model = convert(policy, list(inputs))
    error = largest_error(model, inputs, actions)
    if not error <= TOLERANCE:
        raise UserError(f"Under onnxruntime the actions are off by {error:.2g}, so {out} was not written.")
    files.write_bytes(out, model)
    print(f"Wrote {out}")
    for name, batch in (inputs | {"action": actions}).items():
        print(f"  {name}: {batch.dtype} (batch, {', '.join(map(str, batch.shape[1:]))})")
    print(f"Under onnxruntime, its actions on {OBSERVATIONS} observations are within {error:.1g} of the policy's.")
    return out


def cli(argv: list[str]) -> None:
    main(tyro.cli(Args, args=argv, prog="fovea export"))
