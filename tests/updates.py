"""Runs a script's real loop for a few updates: on the CPU, or on the meta device, which has no values to read."""

import contextlib
import importlib
from unittest import mock

import torch

from fovea.scripts import SCRIPTS, module_name
from fovea.speed import workloads

VARIANTS = [*SCRIPTS, "drqv2 --aug overlay --mask", "pieg --echo 3"]
VARIANTS += [f"plus_expert --method {method}" for method in ("soda", "sgqn", "vai")]
SMALL = dict(batch_size=4, mask_batch_size=4, hidden_dim=16, image_size=52, margin=4, start_steps=4, action_repeat=1)
SMALL |= dict(compile=False, bf16=False, crop=16, overlay_count=2, fast_render=True, random_steps=8, images=3)


def calls(name, *flags, count=4, **changes):
    """The agent, and each call of a graphed update as (its name, its batch, its losses), over `count` updates."""
    script = importlib.import_module(module_name(name))
    args = workloads.brief(script.parse_args(["--device", "cpu", *flags]), **SMALL | changes)
    made, agents, left = [], [], iter(range(count - 1))

    def graphed(update, args):
        agents.append(update.__self__)

        def call(batch):
            made.append((update.__name__, dict(batch), update(batch)))
            return dict(made[-1][2])

        return call

    @contextlib.contextmanager
    def around():
        yield
        if next(left, None) is None:
            raise workloads.Enough

    with mock.patch.object(script, "graphed", graphed), contextlib.ExitStack() as stack:
        if args.device == "meta":
            stack.enter_context(mock.patch.object(torch.optim.Adam, "step"))  # fused, it has no meta kernel
            stack.enter_context(mock.patch.object(script, "prepare", lambda args: args))
            stack.enter_context(mock.patch.multiple(script.Run, log_losses=mock.DEFAULT, save=mock.DEFAULT))
            stack.enter_context(mock.patch("envs.gpu.render_on"))
            stack.enter_context(mock.patch("envs.panels.write"))
            stack.enter_context(mock.patch.object(torch.Tensor, "cpu", lambda x: torch.zeros(x.shape, dtype=x.dtype)))
        workloads.each_update(script, args, around)
    return agents[-1], made
