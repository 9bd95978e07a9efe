"""Runs a script's own `main` for a few updates, with stand-ins for the teachers that it would wait for."""

import contextlib
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from types import ModuleType
from typing import Any
from unittest import mock

import numpy as np

# An early start and a short wait for every later stage. A script gets those that it has flags for.
BRIEF: dict[str, Any] = dict(num_envs=1, start_steps=8, buffer_size=1000, overlay_count=64, eval_every=0)
BRIEF |= dict(eval_modes=("train",), mask_steps=12, stable_steps=0, random_steps=64, stage_updates=2)
BRIEF |= dict(images=4, tasks=("walker_walk",))


class Enough(Exception):
    """Ends the run."""


def brief(args: Any, **changes: Any) -> Any:
    changes = BRIEF | ({} if args.env else {"eval_modes": None}) | changes  # demonstrations may have no task
    return replace(args, **{name: value for name, value in changes.items() if hasattr(args, name)})


def random_expert(run: Any) -> Callable[[np.ndarray], np.ndarray]:
    actions, rng = run.env.single_action_space.shape[0], np.random.default_rng(0)
    return lambda states: rng.uniform(-1, 1, (len(states), actions)).astype(np.float32)


def bright_pixels(*inputs: Any) -> Callable[[np.ndarray], np.ndarray]:
    return lambda frames: frames[:, 0] > 128


STAND_INS: dict[str, Any] = dict(load_expert=random_expert, load_segmenter=bright_pixels, load_sam=bright_pixels)
STAND_INS |= dict(load_masker=lambda *inputs: None)  # it keeps its random weights


def each_update(script: ModuleType, args: Any, around: Callable[[], contextlib.AbstractContextManager]) -> None:
    """Each update, with its sampling and its augmentation, runs within `around()`, until that raises `Enough`."""
    loop = "updates" if hasattr(script.Run, "updates") else "steps"
    numbers = getattr(script.Run, loop)

    def watched(*inputs: Any, **options: Any) -> Iterator[int]:
        with contextlib.closing(numbers(*inputs, **options)) as due:
            for number in due:
                with around():
                    yield number

    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(script.Run, loop, watched))
        for name, stand_in in STAND_INS.items():
            if hasattr(script, name):
                stack.enter_context(mock.patch.object(script, name, stand_in))
        with contextlib.suppress(Enough):
            script.main(replace(args, run_dir=folder))
