"""Each script's own `learn(replay, step)`, fed random data of walker's shapes."""

import importlib
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from fovea.scripts import AGENTS, module_name

SIZE, STATES, ACTIONS = 84, 24, 6


@dataclass
class Workload:
    prepare: Callable[[], Any]  # gives what the next update needs; for a script, only its step
    update: Callable[[Any], dict[str, Any]]
    networks: torch.nn.Module


def _bytes(*shape: int) -> np.ndarray:
    return torch.randint(256, shape, dtype=torch.uint8).numpy()


OUTCOME: dict[str, Callable[[], Any]] = {
    "action": lambda: 2 * torch.rand(ACTIONS) - 1,
    "reward": lambda: torch.rand(()),
    "terminated": bool,
}
COLUMNS: dict[str, Callable[[], Any]] = {
    "state": lambda: torch.randn(STATES),
    "label": OUTCOME["action"],
    **OUTCOME,
}
# Each learner's class, the size of its input, and its replay's columns.
LEARNERS = {
    "drqv2_expert": ("Expert", STATES, "state action reward terminated"),
    "eagle": ("Eagle", SIZE, "frame label"),
    "svea": ("SAC", SIZE, "frame action reward terminated"),
    "dda": ("SAC", SIZE, "frame mask action reward terminated"),
    "d3a": ("SAC", SIZE, "frame mask action reward terminated"),
    **{name: (agent, SIZE, "frame action reward terminated") for name, agent in AGENTS.items()},
    "sam_expert": (AGENTS["sam_expert"], SIZE, "frame mask label"),
    "plus_expert": (AGENTS["plus_expert"], SIZE, "frame label"),
}


def workload(name: str, args: Any, learning: bool = True) -> Workload:
    """The updates half way through a run: after EAGLE's mask has settled, if it does, and with D3A's gate in use.

    Without `learning`, all that is left of an update is its sampling and augmentation.
    """
    script = importlib.import_module(module_name(name))
    if name == "segnet_pretrain":
        agent = script.Trainer(args)
        frames = torch.from_numpy(_bytes(args.batch_size, 3, SIZE, SIZE))
        data: Any = {"frames": frames, "labels": frames[:, 0] > 230}
    else:
        kind, inputs, columns = LEARNERS[name]
        size = getattr(args, "image_size", None) or SIZE
        agent = getattr(script, kind)(size if "frame" in columns else inputs, ACTIONS, args)
        agent.overlays = _Pictures(size - getattr(args, "margin", 0)) if "frame" in columns else None
        data = _replay(script, args, columns.split(), size)
    if getattr(args, "mask_steps", 0):
        agent.cache = script.MaskCache(agent.mask_model, data)
        agent.cache(torch.arange(data.count))
    if not learning:
        agent.update = agent.update_mask = agent.update_student = lambda *_: {}
    # D3A's gate runs the critic, and reads a value, which the meta device does not have.
    before_gate = name == "d3a" and (args.device == "meta" or not learning)
    steps = itertools.count(0 if before_gate else 2 * (args.total_steps // 4))
    return Workload(lambda: next(steps), lambda step: agent.learn(data, step)[0], getattr(agent, "network", agent))


@dataclass(eq=False)
class _Pictures:
    """Noise, so that no thread draws pictures while an update is timed."""

    size: int = SIZE

    def pool(self, index: int) -> np.ndarray:
        return np.random.default_rng(index).integers(256, size=(64, 3, self.size, self.size), dtype=np.uint8)


def _replay(script: Any, args: Any, columns: list[str], size: int = SIZE) -> Any:
    makers = COLUMNS | {"frame": lambda: _bytes(3, size, size), "mask": lambda: _bytes(math.ceil(size**2 / 8))}
    replay = script.Replay(args, **{name: makers[name]() for name in columns})
    for row in range(min(replay.capacity, 1000)):
        replay.add(row % 125, **{name: makers[name]() for name in columns})
    return replay
