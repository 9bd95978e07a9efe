"""What the scripts' conversions share.

A conversion takes a run's translated config, its old checkpoint and the new one, and changes the last. That starts out
with the old networks and optimisers under their old names.
"""

import re
from collections.abc import Callable
from typing import Any

from torch import Tensor

State = dict[str, Any]
Conversion = Callable[[State, State, State], None]


def renamed(networks: dict[str, Tensor], rules: dict[str, str]) -> dict[str, Tensor]:
    """Each rule is a pattern for the start of a name, and its replacement. They apply one after another."""
    for pattern, replacement in rules.items():
        networks = {re.sub(f"^{pattern}", replacement, name): weight for name, weight in networks.items()}
    return networks


def joined(*optimizers: State) -> State:
    """One Adam over the weights of several, in their order, with the settings of the first."""
    moments: State = {}
    count = 0
    for optimizer in optimizers:
        moments |= {count + index: state for index, state in optimizer["state"].items()}
        count += len(optimizer["param_groups"][0]["params"])
    return {"state": moments, "param_groups": [optimizers[0]["param_groups"][0] | {"params": list(range(count))}]}


def channels_last(trunk: Tensor) -> Tensor:
    """The weights of the layer that follows a student's 32 channels, which are now flattened in another order."""
    return trunk.unflatten(1, (32, -1)).transpose(1, 2).flatten(1).contiguous()


def student(config: State, old: State, new: State) -> None:
    """DrQ-v2's encoder and actor, as eagle.py has them."""
    rules = {r"student\.early\.": "student.encoder.", r"student\.late\.0": "student.encoder.4"}
    new["networks"] = networks = renamed(new["networks"], rules | {r"student\.late\.2": "student.encoder.6"})
    networks["student.head.0.weight"] = channels_last(networks["student.head.0.weight"])
    trunk = new["student"]["state"].get(8, {})  # after four convolutions' weights and biases
    trunk |= {name: channels_last(moment) for name, moment in trunk.items() if name != "step"}


def sac(config: State, old: State, new: State) -> None:
    """The critic and its target no longer hold the convolutions."""
    rules = {r"critic\.convs\.(layers\.)?": "encoder.", r"target\.convs\.(layers\.)?": "target_encoder."}
    new["networks"] = renamed(new["networks"], rules | {r"target\.": "target_critic."})
