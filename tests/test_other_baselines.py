"""DrQ-v2, PIE-G, SAM+E and the methods with an expert: their losses, and each one's own idea."""

import importlib
import json
import zlib
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import updates
from conftest import ROOT, train

from baselines import drqv2, pieg, plus_expert, sam_expert
from envs import UserError
from fovea.migrate import other_baselines

RELEASED = json.loads((ROOT / "tests/released/72cf974/losses_other_baselines.json").read_text())
BEFORE_A_NORM = "spatial.bias"  # its gradient is rounding, which Adam would turn into whole steps


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def settings(script, *flags):
    return replace(script.parse_args(["--preset", "smoke", "--device", "cpu", *flags]), bf16=False)


def replay_of(script, args):
    replay = script.Replay(args, row_bytes=0)
    replay.add(**history(48)[0])
    return replay


def changed_by(step, agent):
    """The parts of the agent, to the second level, whose weights a call changes."""
    before = {name: weight.clone() for name, weight in agent.named_parameters()}
    step()
    changed = [name for name, weight in agent.named_parameters() if not torch.equal(weight, before[name])]
    return {".".join(name.split(".")[:2]) for name in changed}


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
    columns["mask"] = np.packbits((images[:24, 0] > 128).flatten(1).numpy(), axis=1)
    return columns, images[24:]


@pytest.mark.parametrize("variant", RELEASED)
def test_three_updates_have_the_losses_of_the_release(variant, monkeypatch):
    """The numbers are those of commit 72cf974's agents, with `filled` weights under their present names and layout.

    They learned from `history` at steps 5, 15 and 25, with the step for torch's seed, and with shifts and echoes drawn
    as they are now. The actor's loss has its penalty added, and the bias BEFORE_A_NORM stood still.
    """
    name, *flags = variant.split()
    script = importlib.import_module(f"baselines.{name}")
    _, pictures = history(48)
    steps, found = iter((5, 15, 25)), []
    begin, sample_batch = script.Run.begin, script.sample_batch

    def begin_filled(run, *inputs, networks, **optimizers):
        for key, weight in networks.named_parameters():
            weight.data.copy_(filled(key, weight))
            if key.endswith(BEFORE_A_NORM):
                weight.register_hook(torch.zeros_like)
        return begin(run, *inputs, networks=networks, **optimizers)

    def fixed_batch(_, *inputs):
        replay = replay_of(script, args := inputs[-1])
        torch.manual_seed(step := next(steps))
        return sample_batch(replay, *(step, args)[-len(inputs) :])

    monkeypatch.setattr(script.Run, "begin", begin_filled)
    monkeypatch.setattr(script.Run, "log_losses", lambda _, losses: found.append(losses))
    monkeypatch.setattr(script, "sample_batch", fixed_batch)
    monkeypatch.setattr(script, "load_pictures", lambda *_, **__: pictures)
    monkeypatch.setattr(sam_expert, "load_sam", lambda _: lambda frames: frames[:, 0] > 128)
    monkeypatch.setattr(plus_expert, "load_masker", lambda *_: None)
    flags = "--preset", "smoke", "--env", "cartpole_swingup", "--lr", "1e-3", *flags
    sizes = dict(image_size=48, hidden_dim=32, mask_batch_size=3, start_steps=1, update_every=1)
    updates.calls(name, *flags, count=3, **sizes)
    for losses, wanted in zip(found, RELEASED[variant], strict=True):
        assert {key: losses[key].item() for key in wanted} == pytest.approx(wanted, rel=1e-4, abs=1e-5)


def test_drqv2s_target_and_who_trains_the_encoder():
    agent = drqv2.DrQv2(48, 1, args := settings(drqv2))
    batch = drqv2.sample_batch(replay_of(drqv2, args), 0, args) | {"std": torch.tensor(0.0)}
    after = agent.encoder(batch["next_obs"])
    target = batch["reward"] + batch["discount"] * agent.target(after, agent.actor(after)).amin(1).detach()
    q = agent.critic(agent.encoder(batch["obs"]), batch["action"])
    wanted = F.mse_loss(q[:, 0], target) + F.mse_loss(q[:, 1], target)
    (gradient,) = torch.autograd.grad(wanted, first := next(agent.encoder.parameters()))
    assert agent.update(batch)["critic"].item() == pytest.approx(wanted.item(), rel=1e-5)
    assert torch.allclose(first.grad, gradient, atol=1e-5)  # so the actor's loss added nothing


def test_q_mask_learns_from_the_very_next_frame_under_the_same_shift():
    args = settings(drqv2, "--aug", "overlay", "--mask", "--n-step", "3", "--batch-size", "32")
    frames = torch.randint(256, (1, 3, 48, 48), dtype=torch.uint8).repeat(20, 1, 1, 1)  # a background that stands still
    frames[:, :, 18:30, 18:30] = torch.arange(20).view(20, 1, 1, 1)
    replay = drqv2.Replay(args, row_bytes=0)
    outcome = dict(reward=torch.ones(20), terminated=torch.zeros(20, dtype=torch.bool))
    replay.add(age=torch.arange(20), frame=frames, action=torch.arange(20.0)[:, None], **outcome)
    batch = drqv2.sample_batch(replay, 0, args)
    source, target = batch["pairs"].float().unbind(1)
    assert torch.equal(source[:, 0, 24, 24], batch["action"][:, 0]) and torch.equal(source / 255, batch["obs"][:, -1])
    assert torch.equal(target[:, 0, 24, 24], source[:, 0, 24, 24] + 1)
    assert torch.equal(source[:, :, :14], target[:, :, :14])


@pytest.mark.parametrize("script", [drqv2, pieg])
def test_drqv2s_noise_falls_more_slowly_on_its_medium_tasks(script):
    def noise_steps(tasks):
        return {script.parse_args(["--preset", "paper", "--env", task]).noise_steps for task in tasks.split()}

    assert noise_steps("walker_walk hopper_stand cartpole_swingup cartpole_balance_sparse finger_spin") == {100_000}
    medium = "acrobot_swingup cartpole_swingup_sparse cheetah_run finger_turn_easy hopper_hop quadruped_run"
    assert noise_steps(f"{medium} reacher_hard walker_run") == {500_000}


def test_piegs_stack_its_frozen_resnet_and_its_norms_at_test_time():
    assert pieg.with_changes(torch.tensor([[1.0, 10, 100]])).tolist() == [[10, 100, 9, 90]]
    agent = pieg.PIEG(48, 1, args := settings(pieg))
    batch = pieg.sample_batch(replay_of(pieg, args), 0, args)
    changed = changed_by(lambda: agent.eval().update(batch | {"strong": batch["obs"] / 2}), agent)
    assert "encoder.top" in changed and "encoder.resnet" not in changed
    assert agent.encoder.resnet.layers[1].num_batches_tracked == 3  # a pass for each view
    policy = pieg.PixelPolicy(agent.encoder, agent.actor)
    pixels = torch.randint(256, (2, 9, 48, 48)) // torch.tensor([1, 4]).view(2, 1, 1, 1)
    found = pieg.deployed(policy, 3)(pixels)
    assert torch.allclose(found, torch.cat([policy.train()(each[None]) for each in pixels]), atol=1e-4)
    assert not torch.allclose(found, policy.eval()(pixels), atol=1e-2)


def numbered(update):
    """An encoded batch of 256, each of whose columns says which transition a row is."""
    rows = 256 * update + torch.arange(256.0)
    views = {name: rows[:, None] + index for index, name in enumerate(("action", "obs", "strong", "next_obs"))}
    return views | {"reward": rows, "discount": -rows}


def test_piegs_echo_draws_whole_recent_transitions_again():
    echo = pieg.Echo(1, 1, settings(pieg, "--echo", "3", "--batch-size", "256"))  # which keeps four batches
    ages = set()
    for update in range(1, 30):
        joined = echo(numbered(update))
        drawn = (joined["reward"][::256] // 256).tolist()
        assert len(drawn) == 3 and drawn[0] == update and min(drawn) >= 1
        for name, column in joined.items():
            assert torch.equal(column, torch.cat([numbered(each)[name] for each in drawn]))
        ages |= {update - each for each in drawn}
    assert ages == {0, 1, 2, 3}


@pytest.mark.parametrize("kept", [0, 2, 4])
def test_a_migrated_echo_keeps_its_batches_and_loses_the_oldest_first(kept):
    args = settings(pieg, "--echo", "3", "--batch-size", "256")
    outcome = {"steps": torch.full((256,), 2), "terminated": torch.arange(256) == 0}
    queue = [numbered(update) | outcome | {"overlaid": numbered(update)["strong"]} for update in range(1, kept + 1)]
    networks = {"encoder.top.0.weight": torch.zeros(1, 1), "critic.heads.0.0.weight": torch.zeros(1, 257)}
    adam = {"state": {}, "param_groups": [{"params": []}]}
    new = {"networks": networks, "encoder": adam, "critic": adam}
    other_baselines.pieg(vars(args), {"echo": queue}, new)
    echo = pieg.Echo(1, 1, args)
    echo.load_state_dict({name: new["networks"][f"echo.{name}"] for name in echo.state_dict()})
    assert echo.discount[:kept, :2].flatten().tolist() == pytest.approx([0, 0.99**2] * kept)
    echo(numbered(kept + 1))
    assert set((echo.strong[:, 0, 0] // 256).tolist()) - {0} == set(range(1, kept + 2)[-4:])


def test_sams_mask_is_what_no_points_best_segment_covers():
    logits = torch.full((1, 2, 3, 3, 3), 9.0)  # the candidates that lose would cover everything
    logits[0, 0, 1] = logits[0, 1, 2] = -9
    logits[0, 0, 1, 0] = logits[0, 1, 2, :, 0] = 9
    scores = torch.tensor([[[0.1, 0.9, 0.5], [0.1, 0.2, 0.3]]])
    assert sam_expert.outside_segments(logits, scores, 3)[0].int().tolist() == [[0, 0, 0], [0, 1, 1], [0, 1, 1]]


def test_sam_gets_what_its_own_processor_would_give_and_loads_from_a_folder():
    import transformers

    saved = sam_expert.sam_model(None, 64)
    saved.save_pretrained("sam")
    args, frame = settings(sam_expert, "--sam", "sam", "--sam-size", "64"), torch.randint(256, (3, 84, 84)).byte()
    assert sam_expert.SamExpert(84, 1, args).shown_mask(frame.repeat(2, 3, 1, 1)).shape == (2, 1, 84, 84)
    sam = sam_expert.Sam(args)
    assert all(map(torch.equal, sam.model.parameters(), saved.parameters()))
    sam.size, sam.points, seen = 1024, sam.points * 16, []
    found = SimpleNamespace(pred_masks=torch.zeros(1, 3, 3, 8, 8), iou_scores=torch.zeros(1, 3, 3))
    sam.model.forward = lambda images, input_points: seen.extend([images, input_points]) or found
    sam(frame[None])
    processor = transformers.SamProcessor(transformers.SamImageProcessor())
    wanted = processor(frame.permute(1, 2, 0).numpy(), input_points=[[[[2, 80]], [[2, 57]], [[3, 7]]]])
    assert np.allclose(seen[0], wanted["pixel_values"], atol=0.03) and np.allclose(seen[1], wanted["input_points"])


def test_sams_mask_moves_with_its_frame_and_spares_it():
    args = settings(sam_expert)
    batch = sam_expert.sample_batch(replay_of(sam_expert, args), 0, args)
    assert torch.equal(batch["mask"], batch["obs"][:, :, :1] > 128.5 / 255)
    strong = sam_expert.strong_view(batch, torch.zeros(1, 3, 48, 48), args)
    assert torch.allclose(strong, batch["obs"] * torch.where(batch["mask"], 1, 0.6))


def views():
    obs = torch.rand(4, 3, 3, 48, 48)
    return {"obs": obs, "strong": obs / 2, "mask": obs[:, :, :1] > 0.9, "label": torch.rand(4, 6)}


def test_svea_with_an_expert_halves_the_loss_between_the_two_views():
    agent, batch = plus_expert.PlusExpert(48, 6, settings(plus_expert)), views()
    actions = [agent.student(255 * batch[view].flatten(1, 2)) for view in ("obs", "strong")]
    wanted = sum((action - batch["label"]).square().sum() for action in actions) / 4 / 2
    assert agent.update(batch)["distillation"].item() == pytest.approx(wanted.item(), rel=1e-4)


@pytest.mark.parametrize(
    ("method", "task", "own"),
    [("soda", "consistency", {"projector", "predictor"}), ("sgqn", "prediction", {"decoder"})],
)
def test_an_auxiliary_task_trains_the_students_encoder_and_not_its_actor(method, task, own):
    agent = plus_expert.PlusExpert(48, 6, settings(plus_expert, "--method", method))
    actor = [weight.clone() for weight in agent.student.head[3].parameters()]
    changed = changed_by(lambda: plus_expert.descend(agent.optimizers[task], agent.losses[task](views())[task]), agent)
    assert "student.encoder" in changed and {name.split(".")[0] for name in changed} == {"student", *own}
    assert ("student.head" in changed) == (method == "sgqn")
    assert all(map(torch.equal, actor, agent.student.head[3].parameters()))


@pytest.mark.parametrize("method", ["sgqn", "vai"])
def test_a_shown_mask_has_a_layer_for_each_frame(method):
    agent = plus_expert.PlusExpert(48, 6, settings(plus_expert, "--method", method)).requires_grad_(False)
    mask = agent.shown_mask(torch.randint(256, (2, 9, 48, 48), dtype=torch.uint8))
    assert mask.shape == (2, 3, 48, 48) and 0 <= mask.min() <= mask.max() <= 1


@pytest.mark.parametrize(
    ("variant", "message"),
    [
        ("drqv2 --mask", "Add --aug overlay"),
        ("pieg --stages 4", "Lower --stages"),
        ("pieg --weights ./nowhere", "no nowhere/model.safetensors"),
        ("sam_expert --sam ./nowhere", "no nowhere/model.safetensors"),
        ("sam_expert --sam-size 100", "multiple of 16"),
        ("sam_expert --points 1 2 3", "x y x y"),
        ("plus_expert --method soda --batch-size 1", "Raise --batch-size"),
        ("plus_expert --masker data", "Add --method vai"),
        ("plus_expert --method vai --masker data", "no exported network at data/masker.pt2"),
        ("plus_expert --method vai --overlay-dir nowhere", "nowhere"),
    ],
)
def test_a_mistake_is_named_before_any_work(variant, message):
    name, *flags = variant.split()
    with pytest.raises(UserError, match=message):
        train(importlib.import_module(f"baselines.{name}"), "--env", "cartpole_swingup", *flags)
    assert not Path("runs").exists()
