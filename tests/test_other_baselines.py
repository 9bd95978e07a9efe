"""DrQ-v2, PIE-G, SAM+E and the methods with an expert: their losses, and each one's own idea."""

import importlib
import json
import zlib

import pytest
import torch
import updates
from conftest import ROOT

RELEASED = json.loads((ROOT / "tests/released/72cf974/losses_other_baselines.json").read_text())
BEFORE_A_NORM = ("spatial.bias",)  # their gradient is rounding, which Adam would turn into whole steps


def filled(name, weight):
    """Numbers that follow from a weight's name and shape, at a scale that keeps a signal alive."""
    noise = torch.randn(weight.shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))
    if weight.ndim > 1:
        return noise * (2 / weight[0].numel()) ** 0.5
    return noise / 10 + name.endswith("weight")


def history(size):
    """Two episodes of 12 observations, of which the first terminates, and some pictures."""
    generator = torch.Generator().manual_seed(0)
    images = torch.randint(256, (32, 3, size // 4, size // 4), generator=generator, dtype=torch.uint8)
    images = images.repeat_interleave(4, 2).repeat_interleave(4, 3)
    columns = dict(age=torch.arange(24) % 12, frame=images[:24], terminated=torch.arange(24) == 11)
    columns["reward"] = torch.rand(24, generator=generator)
    columns["action"] = columns["label"] = 2 * torch.rand(24, 1, generator=generator) - 1
    columns["mask"] = images[:24, :1] > 128
    return columns, images[24:]


@pytest.mark.parametrize("variant", RELEASED)
def test_three_updates_have_the_losses_of_the_release(variant, monkeypatch):
    """The numbers are those of commit 72cf974's agents, with the weights of `filled` under their present names.

    They learned from `history` at steps 5, 15 and 25, with the step for torch's seed, and with their shifts drawn in
    the present order. The actor's loss has its penalty added, and the biases in BEFORE_A_NORM stood still.
    """
    name, *flags = variant.split()
    script = importlib.import_module(f"baselines.{name}")
    columns, pictures = history(48)
    steps, found = iter((5, 15, 25)), []
    begin, sample_batch = script.Run.begin, script.sample_batch

    def begin_filled(run, *inputs, networks, **optimizers):
        for key, weight in networks.named_parameters():
            weight.data.copy_(filled(key, weight))
            if key.endswith(BEFORE_A_NORM):
                weight.register_hook(torch.zeros_like)
        return begin(run, *inputs, networks=networks, **optimizers)

    def fixed_batch(_, __, args):
        replay = script.Replay(args, row_bytes=0)
        replay.add(**columns)
        torch.manual_seed(step := next(steps))
        return sample_batch(replay, step, args)

    monkeypatch.setattr(script.Run, "begin", begin_filled)
    monkeypatch.setattr(script.Run, "log_losses", lambda _, losses: found.append(losses))
    monkeypatch.setattr(script, "sample_batch", fixed_batch)
    monkeypatch.setattr(script, "load_pictures", lambda *_, **__: pictures)
    flags = "--preset", "smoke", "--env", "cartpole_swingup", "--lr", "1e-3", *flags
    updates.calls(name, *flags, count=3, hidden_dim=32, mask_batch_size=3, start_steps=1, update_every=1)
    for losses, wanted in zip(found, RELEASED[variant], strict=True):
        assert {key: losses[key].item() for key in wanted} == pytest.approx(wanted, rel=1e-4, abs=1e-5)
