"""The conversions of drqv2.py, pieg.py and the baselines that have an expert."""

import math

import torch

from fovea.migrate.parts import Conversion, State, channels_last, joined, renamed, student


def drqv2(config: State, old: State, new: State) -> None:
    """The encoder and the critic now have one Adam."""
    rules = {r"encoder\.layers\.": "encoder.", r"encoder\.resnet\.0\.": "encoder.resnet."}
    new["networks"] = renamed(new["networks"], rules)
    new["critic"] = joined(new.pop("encoder"), new["critic"])


def pieg(config: State, old: State, new: State) -> None:
    """The echo's queue of batches is now a ring of buffers."""
    drqv2(config, old, new)
    if config["echo"] == 1:
        return
    networks = new["networks"]
    width = networks["encoder.top.0.weight"].shape[1]
    action_dim = networks["critic.heads.0.0.weight"].shape[1] - config["feature_dim"]
    shapes = dict(action=[action_dim], reward=[], discount=[], obs=[width], strong=[width], next_obs=[width])
    slots = math.ceil(1024 / config["batch_size"])
    rings = {name: torch.zeros(slots, config["batch_size"], *shape) for name, shape in shapes.items()}
    for slot, batch in enumerate(old["echo"]):  # oldest first, so a full ring goes on at its first slot
        discount = config["gamma"] ** batch["steps"] * ~batch["terminated"]
        for name, ring in rings.items():
            ring[slot] = (batch | {"strong": batch["overlaid"], "discount": discount})[name]
    networks |= {f"echo.{name}": ring for name, ring in rings.items()}
    networks["echo.count"] = torch.tensor([len(old["echo"])])


def plus_expert(config: State, old: State, new: State) -> None:
    """The student's layers and the masker no longer have second names."""
    seconds = "policy.", "trunk.", "consistency.online.0."
    networks = {name: weight for name, weight in new["networks"].items() if not name.startswith(seconds)}
    rules = {r"consistency\.online\.1": "projector", r"consistency\.online\.2": "predictor"}
    rules |= {r"consistency\.slow\.1": "slow_projector", r"consistency\.slow\.0\.0": "slow_encoder"}
    rules |= {r"consistency\.slow\.0\.1\.0": "slow_encoder.4", r"consistency\.slow\.0\.1\.2": "slow_encoder.6"}
    new["networks"] = renamed(networks, rules)
    student(config, old, new)
    if "prediction" in new:  # SGQN's task trains the student's trunk too
        trunk = new["prediction"]["state"].get(8, {})
        trunk |= {name: channels_last(moment) for name, moment in trunk.items() if name != "step"}


CONVERSIONS: dict[str, Conversion] = {
    "drqv2": drqv2,
    "pieg": pieg,
    "sam_expert": student,
    "plus_expert": plus_expert,
}
