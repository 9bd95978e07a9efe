"""Runs a script's real loop for a few updates: on the CPU, or on the meta device, which has no values to read."""

import contextlib
import importlib
from unittest import mock

import torch

from fovea.scripts import module_name
from fovea.speed import workloads

SMALL = dict(batch_size=4, mask_batch_size=4, hidden_dim=16, image_size=48, start_steps=4, action_repeat=1)
SMALL |= dict(compile=False, bf16=False, crop=16)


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
            stack.enter_context(mock.patch.object(script, "act", act_on_meta, create=True))
            stack.enter_context(mock.patch.multiple(script.Run, log_losses=mock.DEFAULT, save=mock.DEFAULT))
            stack.enter_context(mock.patch("envs.gpu.render_on"))
        workloads.each_update(script, args, around)
    return agents[-1], made


def act_on_meta(network, obs):
    output = network.eval()(torch.from_numpy(obs).to("meta"))
    return torch.zeros(output.shape, dtype=output.dtype).numpy()
