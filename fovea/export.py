"""`fovea export`: a policy as ONNX, which is written only once onnxruntime has given the policy's own actions."""

import json
import logging
import warnings
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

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


def convert(policy: Policy) -> bytes:
    """The model takes a batch of any size. Its metadata says, under "fovea", how observations are made."""
    import torch

    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it lists the operators of packages that are absent
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            converted = torch.onnx.export(
                program(policy.file), input_names=[policy.input], output_names=["action"], dynamo=True, verbose=False
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0][:200]
        raise UserError(f"torch cannot express {policy.file} in ONNX: {cause}") from error
    assert converted is not None
    about = {key: getattr(policy, key) for key in ("env", "action_repeat", "frame_stack", "image_size", "camera")}
    converted.model.metadata_props["fovea"] = json.dumps({"format": files.FORMAT, **about})
    for node in converted.model.graph:
        node.metadata_props.clear()  # stack traces, with the paths of the machine that trained it
    return converted.model_proto.SerializeToString()


def rollout(policy: Policy) -> tuple[np.ndarray, np.ndarray]:
    """The first observations that the policy meets, and its actions."""
    observations, actions = [], []
    with policy.open("train") as env:
        episode = episodes.Episode(env, None)
        for _ in range(OBSERVATIONS):
            if episode.over:
                episode = episodes.Episode(env, None)
            observations.append(episode.obs[policy.input])
            actions.append(policy.act(episode.obs))
            episode.step(actions[-1])
    return np.stack(observations), np.stack(actions)


def largest_error(model: bytes, name: str, observations: np.ndarray, actions: np.ndarray) -> float:
    """Over a batch of one and the whole batch."""
    import onnxruntime

    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    errors = [session.run(None, {name: observations[:size]})[0] - actions[:size] for size in (1, len(actions))]
    return float(np.abs(np.concatenate(errors)).max())


def main(args: Args) -> Path:
    if not all(map(find_spec, ("onnx", "onnxscript", "onnxruntime"))):
        raise UserError("fovea export needs the onnx extra. Run `pip install onnx onnxscript onnxruntime`.")
    policy = find(args.policy)
    out = outputs.prepare(args.out or (policy.run or Path()) / f"{policy.file.stem}.onnx", ".onnx")
    prepare_torch()
    observations, actions = rollout(policy)
    model = convert(policy)
    error = largest_error(model, policy.input, observations, actions)
    if not error <= TOLERANCE:
        raise UserError(f"Under onnxruntime the actions are off by {error:.2g}, so {out} was not written.")
    files.write_bytes(out, model)
    shape = ", ".join(map(str, observations.shape[1:]))
    print(f"Wrote {out}: {policy.input}, {observations.dtype} (batch, {shape}) -> action (batch, {actions.shape[1]})")
    print(f"Under onnxruntime, its actions on {OBSERVATIONS} observations are within {error:.1g} of the policy's.")
    return out


def cli(argv: list[str]) -> None:
    main(tyro.cli(Args, args=argv, prog="fovea export"))
