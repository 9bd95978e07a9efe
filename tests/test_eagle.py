"""EAGLE's equations on worked cases, and where their gradients go."""

from dataclasses import asdict

import numpy as np
import pytest
import torch
from torch import nn

import drqv2_expert
import eagle

PRESETS = "paper", "quick", "smoke"


def agent(picture=255, **changes):
    torch.manual_seed(0)
    args = eagle.Args(device="cpu", compile=False, bf16=False, hidden_dim=8, mask_channels=8, **changes)
    return eagle.Eagle(48, 0, 2, torch.full((1, 3, 48, 48), picture, dtype=torch.uint8), args)


def batch(alpha=0.4):
    frames = torch.randint(256, (4, 4, 3, 48, 48), dtype=torch.uint8)
    return {"frames": frames, "label": torch.rand(4, 2), "alpha": torch.tensor(alpha), "lr": torch.tensor(1e-4)}


def has_gradient(network):
    return any(p.grad is not None and p.grad.abs().sum() > 0 for p in network.parameters())


class Worked(nn.Module):
    """Features that are twice the frame, a mask that is half of it, and a control head that sums its two inputs."""

    def encode(self, frame):
        return 2 * frame, frame / 2

    def decoder(self, z):
        return z + 0.1

    def control(self, kept):
        return kept.flatten(1) @ torch.tensor([[1.0], [10.0]])

    def forward(self, frames):
        return frames[:, :1] / 2


@pytest.mark.parametrize(
    ("weights", "total"),
    [
        (dict(beta=50, lam=0.1), 0.1764 + 1.21 + 0.0128 + 0.25),
        (dict(beta=50, lam=0.2, lam_scale=0.5), 0.1764 + 1.21 + 0.0128 + 0.25),
        (dict(beta=0, lam=0, ae=False), 0.1764),
    ],
)
def test_eq_1_to_5(weights, total):
    learner = agent(mask_batch_size=1, **weights)
    learner.mask_model = Worked()
    # The source is the observation's newest frame, 0.4, and the target the one after it, 1.
    frames = torch.tensor([[7, 7, 102, 255], [9, 9, 9, 9]], dtype=torch.uint8).view(2, 4, 1, 1, 1)
    losses = learner.mask_losses({"frames": frames, "label": torch.tensor([[10.0], [99.0]])})
    # Blended: 2 * 0.5 + 0.8 * 0.8 * 0.5 = 1.32. Control: 0.8 * 0.2 + 10 * (2 * 0.5) = 10.16.
    wanted = {"rec": 0.42**2, "ae": 1.1**2, "ctl": 0.16**2, "sps": 0.5, "mask": total}
    assert {name: loss.item() for name, loss in losses.items()} == pytest.approx(wanted, rel=1e-4)


def test_eq_6_gives_each_frame_its_own_mask():
    learner, data = agent(picture=0), batch(alpha=0.5)
    learner.mask_model = Worked()
    data["frames"] = torch.tensor([255, 102, 51, 9]).byte().view(1, 4, 1, 1, 1).expand(4, 4, 3, 48, 48)
    augmented = learner.augment(data)[2]
    wanted = [0.5 * 1 + 0.5 * 0.5, 0.2 * 0.4 + 0.8 * 0.2, 0.1 * 0.2 + 0.9 * 0.1]
    assert augmented.mean((0, 2, 3, 4)).tolist() == pytest.approx(wanted)


def test_eq_7_is_on_the_augmented_observation():
    learner, data = agent(mask=False), batch(alpha=1.0)  # so the student sees only the white picture
    learner.student.forward = lambda pixels, proprio: pixels.flatten(1)[:, :2] / 255
    data["label"] = torch.tensor([[0.0, 3], [1, 1], [1, 0], [1, 1]])
    assert learner.student_losses(data)["student"] == pytest.approx((5 + 0 + 1 + 0) / 4)


@pytest.mark.parametrize(
    ("loss", "trained"),
    [
        ("rec", {"encoder", "attention", "decoder"}),
        ("ae", {"encoder", "decoder"}),
        ("ctl", {"encoder", "attention", "control"}),
        ("sps", {"encoder", "attention"}),
    ],
)
def test_what_each_mask_loss_trains(loss, trained):
    learner, data = agent(), batch()
    data["frames"] = data["frames"].float().requires_grad_()
    learner.mask_losses(data)[loss].backward()
    assert {name for name, network in learner.mask_model.named_children() if has_gradient(network)} == trained
    assert data["frames"].grad.abs().sum((0, 2, 3, 4)).gt(0).tolist() == [False, False, False, True]


def test_distillation_reaches_the_student_and_not_the_mask():
    learner = agent()
    learner.student_losses(batch())["student"].backward()
    assert has_gradient(learner.student.encoder) and not has_gradient(learner.mask_model)


@pytest.mark.parametrize("mask", [True, False])
def test_an_update_moves_the_student_and_the_mask_if_there_is_one(mask):
    learner, before = agent(mask=mask), agent(mask=mask)
    losses = learner.update(batch())
    assert set(losses) == ({"student", "mask", "rec", "ae", "ctl", "sps"} if mask else {"student"})
    assert not torch.equal(learner.student.encoder[0].weight, before.student.encoder[0].weight)
    assert torch.equal(learner.mask_model.encoder[0].weight, before.mask_model.encoder[0].weight) != mask


@pytest.mark.parametrize("aug", ["overlay", "conv", "none"])
def test_the_mask_decides_what_is_augmented(aug):
    learner, data = agent(aug=aug), batch()
    for bias, kept in (50.0, True), (-50.0, aug == "none"):
        nn.init.constant_(learner.mask_model.attention.norm.bias, bias)
        obs, _, augmented = learner.augment(data)
        assert torch.allclose(obs, augmented, atol=1e-6) == kept


@pytest.mark.parametrize("aug", ["overlay", "conv"])
def test_a_stacks_frames_share_their_augmentation_and_samples_do_not(aug):
    learner, data = agent(aug=aug, mask=False), batch()
    learner.pictures = torch.randint(256, (100, 3, 48, 48), dtype=torch.uint8)
    data["frames"] = data["frames"][:1, :1].expand(4, 4, 3, 48, 48)
    augmented = learner.augment(data)[2]
    assert torch.allclose(augmented[:, 0], augmented[:, 2], atol=1e-6) and len(augmented.unique(dim=0)) == 4


def test_a_shift_is_edge_padding_then_a_crop_at_any_of_81_places():
    torch.manual_seed(0)
    image = torch.randint(256, (2, 12, 12), dtype=torch.uint8)
    padded = np.pad(image.numpy(), ((0, 0), (4, 4), (4, 4)), mode="edge")
    crops = {padded[:, y : y + 12, x : x + 12].tobytes() for y in range(9) for x in range(9)}
    assert {each.numpy().tobytes() for each in eagle.random_shift(image.expand(1500, 2, 12, 12))} == crops


def test_a_batch_is_an_observation_and_its_next_frame_under_one_shift():
    torch.manual_seed(0)
    args = eagle.Args(device="cpu", num_envs=2, buffer_size=40, batch_size=50)
    replay, scene = eagle.Replay(args, row_bytes=0), torch.randint(200, (3, 12, 12), dtype=torch.uint8)
    for age in range(6):
        numbers = torch.tensor([age, 20 + age])
        replay.add(age=torch.tensor([age, age]), frame=scene + numbers.byte().view(2, 1, 1, 1), label=numbers)
    data = eagle.sample_batch(replay, 0, args)
    for frames, label in zip(data["frames"].int(), data["label"].tolist(), strict=True):
        age = label % 20
        gaps = [(frame - frames[2]).unique().tolist() for frame in frames]
        assert gaps == [[-min(age, 2)], [-min(age, 1)], [0], [1]]
    assert set(data["label"].tolist()) == {0, 1, 2, 3, 4, 20, 21, 22, 23, 24}


@pytest.mark.parametrize(
    ("decay_steps", "step", "lr"), [(300, 500, 0.01), (300, 825, 0.0025), (300, 902, 0), (0, 902, 0.01)]
)
def test_the_students_rate_falls_over_the_final_steps_and_reaches_the_optimiser(decay_steps, step, lr):
    learner = agent(lr=0.01, decay_steps=decay_steps, total_steps=900, num_envs=1, batch_size=4)
    replay = eagle.Replay(learner.args, row_bytes=0)
    replay.add(age=torch.arange(4), frame=batch()["frames"][0], label=torch.ones(4, 2))
    learner.update(eagle.sample_batch(replay, step, learner.args))
    # The bias starts at 0, and Adam's first step is its rate.
    assert learner.student.head[-1][-1].bias.tolist() == pytest.approx([lr, lr], abs=1e-6)


def test_the_paper_preset_is_table_6_and_a_flag_wins():
    args = eagle.parse_args(["--preset", "paper"])
    table = dict(lr=1e-4, mask_lr=1e-4, batch_size=256, mask_batch_size=256, frame_stack=3, update_every=2, lam=0.001)
    table |= dict(buffer_size=500_000, total_steps=500_000, beta=0.5, alpha_start=0.4, alpha_end=0.9, action_repeat=2)
    assert {name: getattr(args, name) for name in table} == table and args.decay_steps == 0
    quick = eagle.parse_args(["--device", "cpu", "--batch-size", "256", "--no-compile"])
    assert (quick.preset, quick.batch_size, quick.compile, quick.total_steps) == ("quick", 256, False, 36_000)


@pytest.mark.parametrize("task", ["walker_walk", "cartpole_swingup", "rmdb_push", "dogb_drawer"])
def test_presets_leave_the_method_alone(task):
    method = "mask", "ae", "lam", "lam_scale", "beta", "aug", "alpha_start", "alpha_end", "frame_stack", "update_every"
    paper, quick, smoke = (asdict(eagle.parse_args(["--env", task, "--preset", name])) for name in PRESETS)
    assert all(paper[name] == quick[name] == smoke[name] for name in method)


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize(
    "task", ["walker_walk", "walker_stand", "cup_catch", "cartpole_swingup", "finger_spin", "rmdb_push", "dogb_drawer"]
)
def test_a_preset_has_the_action_repeat_for_which_its_expert_was_tuned(task, preset):
    flags = ["--preset", preset, "--env", task]
    assert eagle.parse_args(flags).action_repeat == drqv2_expert.parse_args(flags).action_repeat
