"""Each script's own sampling and update, fed random data of walker's shapes."""

import functools
import importlib
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from fovea.scripts import AGENTS, VECTORIZED, module_name

SIZE, STATES, ACTIONS = 84, 24, 6


@dataclass
class Workload:
    prepare: Callable[[], Any]  # gives what the next update needs: its batch, or only its step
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
    "label": OUTCOME["action"],
    **OUTCOME,
}
# Each learner's class and its replay's columns.
LEARNERS = {
    "svea": ("SAC", "frame action reward terminated"),
    "dda": ("SAC", "frame mask action reward terminated"),
    "d3a": ("SAC", "frame mask action reward terminated"),
    **{name: (agent, "frame action reward terminated") for name, agent in AGENTS.items()},
    "sam_expert": (AGENTS["sam_expert"], "frame mask label"),
    "plus_expert": (AGENTS["plus_expert"], "frame label"),
}


def workload(name: str, args: Any, learning: bool = True) -> Workload:
    """The updates half way through a run: after the mask has settled, if it does, and with D3A's gate in use.

    Without `learning`, all that is left of an update is its sampling and augmentation.
    """
    script = importlib.import_module(module_name(name))
    if name in VECTORIZED:
        return _vectorized(script, args, learning)
    if name == "segnet_pretrain":
        agent = script.Trainer(args)
        frames = torch.from_numpy(_bytes(args.batch_size, 3, SIZE, SIZE))
        data: Any = {"frames": frames, "labels": frames[:, 0] > 230}
    else:
        kind, columns = LEARNERS[name]
        size = getattr(args, "image_size", None) or SIZE
        agent = getattr(script, kind)(size, ACTIONS, args)
        agent.overlays = _Pictures(size - getattr(args, "margin", 0))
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


def _vectorized(script: Any, args: Any, learning: bool) -> Workload:
    size = getattr(args, "image_size", None) or SIZE
    replay = script.Replay(args, row_bytes=3 * size**2)
    count = min(replay.capacity, 1000)
    age = (torch.arange(count) // args.num_envs % 125).int()
    actions = 2 * torch.rand(count, ACTIONS) - 1
    step = args.total_steps // 2

    if hasattr(script, "Expert"):
        agent = script.Expert(STATES, ACTIONS, args)
        outcome = {"reward": torch.rand(count), "terminated": torch.zeros(count, dtype=torch.bool)}
        replay.add(age=age, state=torch.randn(count, STATES), action=actions, **outcome)
        update, sample = agent.update, functools.partial(script.sample_batch, replay, step, args)
    else:
        replay.add(age=age, frame=_bytes(count, 3, size, size), label=actions)
        pictures = torch.from_numpy(_bytes(64, 3, size, size))
        if hasattr(script, "Eagle"):
            agent = script.Eagle(size, ACTIONS, pictures, args)
            update, sample = agent.update, functools.partial(script.sample_batch, replay, step, args)
        else:
            agent = script.Redraw(size, ACTIONS, pictures, args)
            cache = script.MaskCache(agent, replay, size)
            cache(torch.arange(count))
            update, sample = agent.update_student, functools.partial(_with_masks, script, cache, step, args)
    return Workload(sample, script.graphed(update, args) if learning else lambda batch: {}, agent)


def _with_masks(script: Any, cache: Any, step: int, args: Any) -> dict[str, Any]:
    batch, stacks = script.sample_batch(cache.replay, step, args)
    return batch | {"mask": cache(stacks)}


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
