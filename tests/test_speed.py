"""What can be shown of the GPU paths without a GPU. Nothing here is timed."""

import functools
import json
from pathlib import Path

import pytest
import torch
from torch.utils.tensorboard import SummaryWriter
from updates import VARIANTS, calls

import eagle_redraw
from envs import demos
from fovea.check import command as check
from fovea.speed.updates import measure


@pytest.fixture(scope="module")
def recordings(tmp_path_factory):
    return demos.record_random(tmp_path_factory.mktemp("demos") / "set")


def words(variant, recordings, preset="quick"):
    name, *flags = variant.split()
    own = {"eagle_act": ["--data", str(recordings)], "pieg": ["--weights", "None"]}.get(name, [])
    return name, "--preset", preset, *own, *flags


@pytest.mark.parametrize("variant", [*VARIANTS, "eagle --aug conv", "eagle_redraw --far-source"])
def test_the_papers_updates_need_no_value_on_the_host(variant, recordings):
    """The meta device refuses a stray CPU tensor and the reading of a value, as a CUDA graph would."""
    _, made = calls(*words(variant, recordings, "paper"), device="meta", count=24 if variant == "dda" else 4)
    assert made and all(tensor.is_meta for _, *dicts in made for each in dicts for tensor in each.values())
    shapes = {(name, str({key: each.shape for key, each in batch.items()})) for name, batch, _ in made}
    assert len(shapes) == len({name for name, *_ in made}) + (variant == "vai")  # its stages are two graphs


@pytest.mark.parametrize("mistake", [lambda mean, *_: mean * mean.sum().item(), lambda mean, *_: mean + torch.ones(6)])
def test_the_meta_device_catches_a_sync_and_a_stray_tensor(mistake, monkeypatch):
    monkeypatch.setattr("drqv2_expert.noisy_action", lambda mean, *_: mistake(mean) if mean.is_meta else mean)
    with pytest.raises(RuntimeError, match="meta"):
        calls("drqv2_expert", device="meta")


def losses_and_gradients(name, **changes):
    """Of the last update of each kind. Nothing is learnt, so two runs meet the same batches."""
    agent, made = calls(name, "--preset", "quick", count=2, lr=0.0, mask_lr=0.0, window=2, **changes)
    losses = {name: losses for name, _, losses in made}
    gradients = torch.cat([weight.grad.flatten() for weight in agent.parameters() if weight.grad is not None])
    with torch.compiler.set_stance("fail_on_recompile"):
        for name, batch, _ in made:
            getattr(agent, name)(batch)
    return losses, gradients


@pytest.mark.parametrize("name", ["eagle", "eagle_redraw", "d3a"])
def test_the_real_compiler_builds_each_loss_and_agrees_with_eager(name):
    """In bfloat16 where the CPU has it: a compiled kernel rounds elsewhere, which can turn a gradient into NaN."""
    torch.compiler.reset()
    losses, gradients = losses_and_gradients(name, bf16=True)
    with torch._inductor.config.patch(fallback_random=True):  # eager's random numbers
        found = losses_and_gradients(name, bf16=True, compile=True)
    torch.testing.assert_close(found[0], losses, rtol=0.03, atol=0.003, equal_nan=name == "d3a")
    assert (found[1] - gradients).norm() < 0.15 * gradients.norm()


@pytest.mark.parametrize("variant", [each for each in VARIANTS if each not in ("eagle", "eagle_redraw", "d3a")])
def test_the_other_losses_are_traced_whole_and_once(variant, recordings, monkeypatch):
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="eager"))
    with torch._dynamo.config.patch(error_on_recompile=True):
        calls(*words(variant, recordings), device="meta", compile=True)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] or variant == "segnet_pretrain"


@pytest.mark.parametrize("name", ["eagle", "svea"])
def test_bf16_changes_the_losses_a_little_and_leaves_the_weights_in_float32(name):
    agent, ((update, batch, _), *_) = calls(name, "--preset", "paper", count=1, lr=0.0, mask_lr=0.0)
    losses = []
    for agent.args.bf16 in False, True:
        torch.manual_seed(0)
        losses.append(getattr(agent, update)(batch)["student" if name == "eagle" else "critic"])
    assert losses[0] != losses[1] and torch.allclose(*losses, rtol=0.05) and losses[1].dtype == torch.float32
    assert all(weight.dtype == torch.float32 for weight in agent.parameters())


def test_the_benchmark_counts_an_updates_operations():
    flags = "--preset smoke --action-repeat 1"
    row = measure("drqv2_expert", flags.split(), "cpu", least=2, seconds=0, compile=False)
    actor, critic = (24 * 50 + 50 * 32 + 32 * 32 + 32 * 6), (24 * 50 + 2 * (56 * 32 + 32 * 32 + 32))
    forward = 2 * 8 * (2 * actor + 3 * critic) / 1e9  # a backward pass costs one to two forward passes more
    assert row["updates"] == 2 and 1.5 * forward < row["gflop"] < 2.2 * forward
    assert 0 < row["prepare_seconds"] < row["seconds"]


def test_check_stops_resumes_times_and_scores_a_script():
    assert check.cli(["--scripts", "drqv2_expert", "--env", "cartpole_swingup", "--device", "cpu"]) == 0
    (row,) = json.loads(Path("runs/check.json").read_text())["runs"]
    assert row["error"] is None and 84 <= row["resumed_at"] < 664 and row["return"] > 0
    assert row["projected_hours"] == pytest.approx(row["full_steps"] / row["steps_per_second"] / 3600)


def test_check_times_only_what_follows_the_resumption_and_no_run_that_failed(tmp_path):
    _, (trial,) = check.make_trials(check.Args(scripts=("svea",)), "cpu", "paper", tmp_path)
    with SummaryWriter(trial.folder) as writer:  # sixteen environments stop at step 80, after the backlog of updates
        for step, seconds in (80, 1), (80, 2), (112, 60), (160, 61):
            writer.add_scalar("losses/critic", 0, step, walltime=seconds)
    trial.resumed_at = 80
    assert trial.steps_per_second() == 48
    trial.error = "out of time"
    assert trial.outcome()["projected_hours"] is None


@pytest.mark.parametrize("preset", ["smoke", "paper"])
def test_check_tries_both_phases_of_the_redrawing_students_mask(preset, tmp_path):
    _, (trial,) = check.make_trials(check.Args(scripts=("eagle_redraw",)), "cpu", preset, tmp_path)
    args = eagle_redraw.parse_args(trial.command[2:])
    assert args.start_steps + args.num_envs < trial.stop_step < args.mask_steps < args.total_steps / 2
