"""Each script's update, cut out of its main loop and fed random data, in two parts that can be timed apart."""

import importlib
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

SIZE, STATES, ACTIONS = 84, 24, 6  # walker's


@dataclass
class Workload:
    prepare: Callable[[], Any]  # samples and augments a batch
    update: Callable[[Any], dict[str, Any]]  # learns from it
    networks: torch.nn.Module


def workload(name: str, args: Any) -> Workload:
    script = importlib.import_module(name)
    return {"drqv2_expert": _expert, "eagle": _eagle, "segnet_pretrain": _segnet}.get(name, _sac)(script, args)


def _random(*shape: int) -> np.ndarray:
    return torch.randint(256, shape, dtype=torch.uint8).numpy()


def _replay(script: Any, args: Any, **columns: Callable[[], Any]) -> Any:
    replay = script.Replay(args, **{name: draw() for name, draw in columns.items()})
    for row in range(min(replay.capacity, 1000)):
        replay.add(row % 125, **{name: draw() for name, draw in columns.items()})
    return replay


OUTCOME: dict[str, Callable[[], Any]] = {
    "action": lambda: 2 * torch.rand(ACTIONS) - 1,
    "reward": lambda: torch.rand(()),
    "terminated": bool,
}


def _expert(script: Any, args: Any) -> Workload:
    agent, replay = (
        script.Expert(STATES, ACTIONS, args),
        _replay(script, args, state=lambda: torch.randn(STATES), **OUTCOME),
    )
    noises = itertools.cycle([0.3, 0.2, 0.1])
    return Workload(
        lambda: script.n_step_batch(replay, args.batch_size, args.n_step, args.gamma),
        lambda batch: agent.update(batch, next(noises)),
        agent,
    )


def _eagle(script: Any, args: Any) -> Workload:
    """With --mask-steps it is the update after the mask has settled, which is most of such a run's."""
    agent, pool = script.Eagle(SIZE, ACTIONS, args), torch.from_numpy(_random(64, 3, SIZE, SIZE)).to(args.device)
    replay = _replay(script, args, frame=lambda: _random(3, SIZE, SIZE), label=OUTCOME["action"])
    cache = script.MaskCache(agent.mask_model, replay) if args.mask_steps else None
    if cache:  # filled beforehand
        cache(torch.arange(replay.count))

    def prepare() -> Any:
        batch = script.labelled_batch(replay, args.batch_size, args.frame_stack, cache)
        return batch, *agent.augment(batch, pool, 0.5)

    def update(prepared: Any) -> dict[str, Any]:
        batch, clean, mask, images = prepared
        metrics = {} if cache else agent.update_mask(batch)
        return metrics | agent.update_student(images, batch["label"], 0.5, clean, mask)

    return Workload(prepare, update, agent)


def _sac(script: Any, args: Any) -> Workload:
    """The augmentations take turns. D3A's gate runs the critic, so it counts as learning, with the view it selects."""
    agent, pool = script.SAC(SIZE, ACTIONS, args), torch.from_numpy(_random(64, 3, SIZE, SIZE)).to(args.device)
    masks = {} if hasattr(args, "aug") else {"mask": lambda: _random(SIZE**2 // 8)}
    replay = _replay(script, args, frame=lambda: _random(3, SIZE, SIZE), **masks, **OUTCOME)
    numbers, augs = itertools.count(), itertools.cycle(getattr(args, "augs", ()))
    gate = script.Gate(args.window, args.quantile) if hasattr(script, "Gate") and args.device != "meta" else None

    def prepare() -> Any:
        batch = script.shifted_batch(replay, args.batch_size, args.frame_stack, args.n_step, args.gamma)
        if not masks:
            return batch, script.strong_view(batch["obs"], args.aug, pool)
        mask = script.shifted_masks(replay, batch)
        if hasattr(script, "Gate"):
            return batch, script.differential_view(batch, mask, next(augs), pool, agent.critic, None)
        return batch, script.background_view(batch["obs"], mask, next(augs), pool)

    def update(prepared: Any) -> dict[str, Any]:
        batch, strong = prepared
        if gate:
            with torch.no_grad():
                values = [agent.critic(images, batch["action"]) for images in (batch["obs"], strong)]
            gate.accepts("conv", script.q_distance(*values).item())
        return agent.update(batch, strong, next(numbers))

    return Workload(prepare, update, agent)


def _segnet(script: Any, args: Any) -> Workload:
    network = script.SegNet(args.channels)
    script.to_device(network, args.device)
    optimizer, frames = script.adam(network, args.lr), torch.from_numpy(_random(args.batch_size, 3, SIZE, SIZE))

    def update(crops: Any) -> dict[str, Any]:
        loss = script.segmentation_loss(network.logits(crops[0].to(args.device)), crops[1].to(args.device))
        script.descend(optimizer, loss)
        return {"loss": loss}

    return Workload(lambda: script.random_crops(frames, frames[:, 0] > 230, args.crop), update, network)
