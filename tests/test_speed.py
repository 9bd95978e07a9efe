"""What can be shown of the GPU paths without a GPU. Nothing here is timed."""

import functools
import importlib
import sys

import pytest
import torch
from conftest import ROOT

sys.path.append(str(ROOT / "benchmark"))
import speed
from workloads import workload

LEARNERS = ["drqv2_expert", "eagle", "svea", "dda", "d3a"]


def build(name, preset="smoke", **changes):
    script = importlib.import_module(name)
    args = script.parse_args(["--preset", preset, "--device", "cpu"])
    vars(args).update(buffer_size=20, batch_size=4, **changes)
    torch.manual_seed(0)
    return workload(name, args)


def on_meta(name, preset, monkeypatch, **changes):
    """Fused Adam has no meta kernel, so the plain one stands in."""
    script = importlib.import_module(name)
    monkeypatch.setattr(script, "adam", lambda network, lr, beta1=0.9: torch.optim.Adam(network.parameters(), lr))
    if muon := vars(script).get("Muon"):
        monkeypatch.setattr(script, "Muon", lambda parameters, lr, fused: muon(parameters, lr))
    return build(name, preset, device="meta", hidden_dim=8, **changes)


@pytest.mark.parametrize("preset", ["paper", "quick"])
@pytest.mark.parametrize("name", [*LEARNERS, "segnet_pretrain"])
def test_updates_need_no_value_on_the_host(name, preset, monkeypatch):
    work = on_meta(name, preset, monkeypatch)
    batches = [work.prepare() for _ in range(8)]  # each augmentation
    assert all(value.is_meta for batch in batches[:2] for value in work.update(batch).values())


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("svea", {"encoder": "glimpse"}),
        ("svea", {"encoder": "fine"}),
        ("eagle", {"keypoints": True, "redraw": False, "tight_mask": False}),
        ("eagle", {"mask_steps": 0}),
    ],
)
def test_nor_do_the_other_small_networks(name, changes, monkeypatch):
    work = on_meta(name, "quick", monkeypatch, **changes)
    assert all(value.is_meta for value in work.update(work.prepare()).values())


@pytest.mark.parametrize(
    "mistake", [lambda q, target: q.mean() * target.sum().item(), lambda q, _: q @ torch.ones(2) + torch.ones(4)]
)
def test_the_meta_device_catches_a_sync_and_a_stray_tensor(mistake, monkeypatch):
    work = on_meta("drqv2_expert", "smoke", monkeypatch)
    monkeypatch.setattr("drqv2_expert.critic_loss", mistake)
    with pytest.raises(RuntimeError, match="meta"):
        work.update(work.prepare())


@pytest.mark.parametrize("name", ["drqv2_expert", "eagle", "svea"])  # DDA and D3A have SVEA's update
def test_compiled_updates_have_no_graph_break_and_agree_with_eager(name, monkeypatch):
    """This back end traces both passes as the real one does, but keeps eager's kernels and random numbers."""
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))
    outcomes = []
    for flag in False, True:
        work = build(name, compile=flag)
        outcomes.append([work.update(work.prepare()) for _ in range(4)])
    torch.testing.assert_close(*outcomes, rtol=1e-3, atol=1e-4)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 2  # whole, and never compiled again


@pytest.mark.parametrize("name", ["eagle", "svea"])
def test_bf16_changes_the_losses_a_little_and_leaves_the_weights_in_float32(name):
    losses = []
    for flag in False, True:
        work = build(name, bf16=flag, encoder="dmcgb")
        losses.append(sum(value for tag, value in work.update(work.prepare()).items() if tag.startswith("losses")))
    assert losses[0] != losses[1] and torch.allclose(*losses, rtol=0.05)
    assert all(parameter.dtype == torch.float32 for parameter in work.networks.parameters())


def test_the_benchmark_counts_an_updates_operations():
    row = speed.measure("drqv2_expert", "smoke", speed.Args(device="cpu", updates=2, seconds=0))
    actor, critic = (24 * 50 + 50 * 32 + 32 * 32 + 32 * 6), (24 * 50 + 2 * (56 * 32 + 32 * 32 + 32))
    forward = 2 * 8 * (2 * actor + 3 * critic) / 1e9  # a backward pass costs one to two forward passes more
    assert row["updates"] == 2 and 1.5 * forward < row["gflop"] < 2.2 * forward


def test_the_benchmark_times_frames_of_the_presets_size():
    work = build("eagle", image_size=48, mask=False)
    shapes = []
    work.networks.student.early.register_forward_pre_hook(lambda layer, inputs: shapes.append(inputs[0].shape))
    work.update(work.prepare())
    assert shapes == [(4, 9, 48, 48)]
