"""SVEA, DDA and D3A: the losses on worked cases, the gradients, the augmentations and the gate."""

import importlib
import json
import math

import cv2
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import ROOT
from released import fixed_sac
from torch import distributions

import d3a
import dda
import svea

RELEASED = json.loads((ROOT / "tests/released/72cf974/losses_sac.json").read_text())


def agent(script=svea, **changes):
    torch.manual_seed(0)
    return script.SAC(48, 2, script.Args(device="cpu", compile=False, bf16=False, **changes))


def small(script=svea, **changes):
    return agent(script, **fixed_sac.OURS | changes)


def batch(number=0):
    data = fixed_sac.batch(number) | {"lr": torch.tensor(1e-3), "stable": torch.tensor(True)}
    return data | {"strong": 1 - data["obs"], "whole": 1 - data["obs"], "masked": data["obs"] / 2}


def pool():
    return torch.randint(256, (50, 3, 84, 84), dtype=torch.uint8)


@pytest.mark.parametrize("case", fixed_sac.CASES)
def test_updates_on_fixed_batches_have_the_released_losses(case):
    script = importlib.import_module(case.split()[0])
    learner = agent(script, **fixed_sac.CASES[case])
    fixed_sac.fill(dict(learner.named_parameters()))
    for number, wanted in enumerate(RELEASED[case]):
        data = batch(number)
        torch.manual_seed(number)
        if script is svea:
            data["strong"] = svea.strong_view(data, data["pictures"], learner.args)
        else:
            data["whole"] = script.AUGMENTATIONS[fixed_sac.AUGS[number]](data["obs"], data["pictures"])
            data["strong"] = torch.where(data["mask"], data["obs"], data["whole"])
            data["masked"] = torch.where(data["mask"], script.random_conv(data["obs"]), data["whole"])
        torch.manual_seed(number)
        found = learner.update_critic(data) | (learner.update_actor(data) if number % 2 == 0 else {})
        assert {name: found[name].item() for name in wanted} == pytest.approx(wanted, rel=2e-3)


def test_log_probability_against_torch_distributions():
    torch.manual_seed(0)
    mean, log_std = 0.5 * torch.randn(200, 3).double(), -torch.rand(200, 3).double() - 0.7
    action, log_prob = svea.squashed_gaussian(mean, log_std)
    law = distributions.TransformedDistribution(
        distributions.Normal(mean, log_std.exp()), distributions.TanhTransform()
    )
    assert torch.allclose(log_prob, law.log_prob(action).sum(1), atol=1e-3)


def test_each_loss_on_a_worked_case(monkeypatch):
    """Every head's value is its bias, and every action has a log-probability of -2."""
    learner, data = small(temperature=0.5), batch()
    monkeypatch.setattr(svea, "squashed_gaussian", lambda mean, _: (mean, torch.full((3,), -2.0)))
    for critic, values in (learner.critic, (1, 3)), (learner.target_critic, (6, 4)):
        for head, value in zip(critic.heads, values, strict=True):
            torch.nn.init.zeros_(head[-1].weight)
            torch.nn.init.constant_(head[-1].bias, value)
    data |= {"reward": torch.tensor([1.0, 0.0, 2.0]), "discount": torch.tensor([0.2, 1.0, 0.0])}
    assert learner.td_target(data).tolist() == pytest.approx([2, 5, 2])  # the soft value is 4 + 0.5 * 2
    assert learner.critic_losses(data)["critic"].item() == pytest.approx(((1 + 1) + (16 + 4) + (1 + 1)) / 3)
    losses = learner.update_actor(data)
    assert losses["actor"].item() == pytest.approx(0.5 * -2 - 1)
    assert losses["temperature"].item() == pytest.approx(0.5 * (2 + 2))  # an entropy of 2, and a target of -2
    assert learner.log_alpha[0].exp() < 0.5


def test_what_each_update_moves():
    learner, data = small(), batch()
    wanted = {"critic": {"encoder", "critic"}, "actor": {"actor", "target_encoder", "target_critic", "log_alpha"}}
    for kind, parts in wanted.items():
        before = {name: value.clone() for name, value in learner.state_dict().items()}
        getattr(learner, f"update_{kind}")(data)
        after = learner.state_dict()
        assert {name.split(".")[0] for name in before if not torch.equal(before[name], after[name])} == parts
    for part, tau in ("encoder.0", 0.05), ("critic.projection.0", 0.05), ("critic.heads.1.0", 0.01):
        moved = (1 - tau) * before[f"target_{part}.weight"] + tau * after[f"{part}.weight"]
        assert torch.allclose(after[f"target_{part}.weight"], moved, atol=1e-7)


def test_only_the_critics_current_observation_is_strongly_augmented():
    learner, data, seen = small(), batch(), []
    for owner in "encoder", "target_encoder":
        getattr(learner, owner).register_forward_pre_hook(
            lambda _, x, owner=owner: seen.extend(f"{owner} {name}" for name in data if data[name] is x[0])
        )
    learner.update_critic(data)
    learner.update_actor(data)
    assert seen == ["encoder next_obs", "target_encoder next_obs", "encoder obs", "encoder strong", "encoder obs"]


def filled_replay(script, args, ages, **columns):
    replay, count = script.Replay(args, 1), len(ages)
    outcome = dict(action=torch.zeros(count), reward=torch.zeros(count), terminated=torch.zeros(count).bool())
    replay.add(age=torch.tensor(ages), **outcome | columns)
    return replay


def test_both_observations_are_shifted_and_masks_move_with_frames():
    torch.manual_seed(0)
    frames = np.zeros((10, 3, 50, 50), np.uint8)  # its pixels do not fill whole bytes
    frames[:, :, 20, 23] = 255
    args = dda.Args(device="cpu", num_envs=1, buffer_size=20, batch_size=64)
    masks = np.packbits(frames[:, 0].reshape(10, -1), axis=1)
    data = dda.sample_batch(filled_replay(dda, args, range(10), frame=frames, mask=masks), 0, args)
    spots = [data[name].flatten(1, 2).flatten(2).argmax(2) for name in ("obs", "next_obs")]
    assert all(len(spot.unique()) > 20 and (spot == spot[:, :1]).all() for spot in spots)
    assert (spots[0] != spots[1]).float().mean() > 0.9 and data["next_obs"].unique().tolist() == [0, 1]
    assert torch.equal(data["mask"], data["obs"][:, :, :1] == 1)


def test_n_step_transitions_stop_at_the_end_of_an_episode_and_of_the_replay():
    torch.manual_seed(0)
    args = svea.Args(device="cpu", num_envs=1, buffer_size=20, batch_size=64, frame_stack=1, n_step=3, gamma=0.5)
    row = torch.arange(7)
    frames = row.view(7, 1, 1, 1).expand(7, 3, 8, 8).byte()
    replay = filled_replay(svea, args, [0, 1, 2, 3, 4, 0, 1], frame=frames, action=row, reward=row, terminated=row == 4)
    data = svea.sample_batch(replay, 0, args)
    rows = [(255 * data[name].flatten(1)[:, 0]).round() for name in ("obs", "next_obs")]
    rows += [data[name] for name in ("action", "reward", "discount")]
    wanted = {(0, 3, 0, 2.75, 0.125), (1, 4, 1, 4.5, 0), (2, 4, 2, 5, 0), (3, 4, 3, 4, 0), (5, 6, 5, 6, 0.5)}
    assert set(zip(*(row.tolist() for row in rows), strict=True)) == wanted


def test_the_rate_falls_along_a_cosine_only_if_asked():
    rates = [svea.decayed_rate(step, svea.Args(device="cpu", total_steps=6, lr=1, lr_decay=True)) for step in (0, 2, 6)]
    assert rates == pytest.approx([1, 0.75, 0]) and svea.decayed_rate(400_000, svea.Args(device="cpu", lr=1)) == 1


def test_the_paper_networks_and_table_2():
    encoder = svea.Encoder(84, svea.Args())
    assert encoder.outputs == 14112 and sum(isinstance(layer, torch.nn.Conv2d) for layer in encoder) == 11
    centre = encoder[-1].weight[:, :, 1, 1]
    assert torch.allclose(centre @ centre.T, 2 * torch.eye(32), atol=1e-5) and not encoder[-1].bias.any()
    assert encoder[-1].weight.count_nonzero() == centre.numel()
    for task, repeat, lr in ("finger_spin", 2, 1e-3), ("cartpole_swingup", 8, 1e-3), ("Walker-Walk", 4, 5e-4):
        args = d3a.parse_args(["--preset", "paper", "--env", task])
        assert (args.action_repeat, args.lr, args.batch_size, args.total_steps) == (repeat, lr, 128, 500_000)


@pytest.mark.parametrize(("size", "side"), [(48, 5), (84, 11), (86, 11), (128, 18)])
def test_the_small_encoder_is_three_plain_convolutions_of_centred_pixels(size, side):
    encoder = svea.Encoder(size, svea.Args(encoder="small"))
    first, first_bias, second, second_bias, third, third_bias = encoder.parameters()
    frames = torch.rand(2, 3, 3, size, size)
    hidden = F.conv2d(frames.flatten(1, 2) - 0.5, first, first_bias, stride=3).relu()
    wanted = F.conv2d(F.conv2d(hidden, second, second_bias, stride=2).relu(), third, third_bias)
    assert wanted.shape == (2, 32, side, side) and encoder.outputs == 32 * side**2
    assert torch.allclose(encoder(frames), wanted.flatten(1), atol=1e-5)


@pytest.mark.parametrize("task", ["cartpole_swingup", "walker_walk", "finger_spin", "rmdb_push", "dogb_drawer"])
def test_the_methods_share_the_base_agents_settings(task):
    base, *others = (vars(script.parse_args(["--preset", "quick", "--env", task])) for script in (svea, dda, d3a))
    del base["aug"]
    for other in others:
        assert {name: other[name] for name in base} == base


@pytest.mark.parametrize("name", dda.AUGMENTATIONS)
def test_augmentations_differ_between_samples_and_not_between_frames(name):
    torch.manual_seed(0)
    obs = torch.rand(3, 84, 84).repeat(3, 3, 1, 1, 1)
    out = dda.AUGMENTATIONS[name](obs.clone(), pool())
    assert out.shape == obs.shape and out.min() >= 0 and out.max() <= 1 + 1e-6 and not torch.allclose(out, obs)
    assert torch.allclose(out[:, 0], out[:, 2], atol=1e-5)
    assert torch.allclose(out[0], out[1]) == (name == "grayscale")


def test_augmentations_against_independent_versions():
    obs = torch.rand(2, 1, 3, 84, 84, generator=torch.Generator().manual_seed(1))
    image = obs[1, 0].permute(1, 2, 0).numpy()
    assert np.allclose(dda.grayscale(obs)[1, 0, 2], cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), atol=1e-5)

    def seeded(function, *args):
        torch.manual_seed(0)
        return function(*args)

    kernels = seeded(torch.randn, 2, 3, 3, 3, 3)[1, 0].numpy()
    sums = sum(cv2.filter2D(image[..., c], -1, kernels[c], borderType=cv2.BORDER_REPLICATE) for c in range(3))
    assert np.allclose(seeded(dda.random_conv, obs)[1, 0, 0], 1 / (1 + np.exp(-sums)), atol=1e-5)
    blurred = cv2.GaussianBlur(image, (25, 25), 0.5 + 2 * seeded(torch.rand, 2)[1].item())
    assert np.allclose(seeded(dda.random_blur, obs)[1, 0, 0, 12:-12, 12:-12], blurred[12:-12, 12:-12, 0], atol=1e-3)
    assert torch.allclose(dda.AUGMENTATIONS["overlay"](obs, torch.full((1, 3, 84, 84), 255).byte()), (obs + 1) / 2)
    grey = dda.random_color_jitter(torch.full((8, 1, 3, 4, 4), 0.5))
    assert torch.allclose(grey, grey[:, :, :1].expand_as(grey), atol=1e-6) and 0.3 <= grey.min() < grey.max() <= 0.7
    holes = dda.random_cutout(torch.ones(50, 1, 3, 84, 84), 0.0)[:, 0, 0] == 0
    heights, widths = holes.any(2).sum(1), holes.any(1).sum(1)
    assert torch.equal(holes.sum((1, 2)), heights * widths) and 9 <= heights.min() < heights.max() <= 30


@pytest.mark.parametrize("name", dda.AUGMENTATIONS)
def test_dda_leaves_primary_pixels_untouched(name):
    torch.manual_seed(0)
    data = batch()
    view, primary = dda.strong_view(data, data["pictures"], dda.Args(augs=(name,))), data["mask"].expand_as(data["obs"])
    assert torch.equal(view[primary], data["obs"][primary]) and not torch.equal(view[~primary], data["obs"][~primary])


def gate(distances, stable=True, **changes):
    """What D3A decides when an augmentation moves Q from 1 by each of these distances."""
    learner, data, decisions = small(d3a, **changes), batch() | {"stable": torch.tensor(stable)}, []
    learner.encode = lambda encoder, frames: None
    for distance in distances:
        learner.critic.forward = lambda features, action, q=1.0 + distance: torch.full((3, 2), q)
        view, said = learner.differential_view(data, torch.ones(3, 2))
        assert torch.equal(view, data["whole" if said["accepted"] else "masked"])
        decisions.append(said["accepted"].item())
    return decisions


@pytest.mark.parametrize(
    ("quantile", "wanted"), [("quartile", [1, 0, 0, 0, 1]), ("median", [1, 1, 0, 0, 1]), ("never", [0, 0, 0, 0, 0])]
)
def test_the_gate_on_scripted_distances(quantile, wanted):
    # The first four are each the least yet, but the window is not full. Then it is, sorted: 1 6 7 8 9, 1 2 6 7 8,
    # 1 2 6 7 20, 1 2 6 6 20 and 0 1 2 6 20. Being equal to ε is not enough.
    distances = 9, 8, 7, 6, 1, 2, 20, 6, 0
    assert gate(distances, window=5, quantile=quantile) == [0, 0, 0, 0, *wanted]
    assert not any(gate(distances, stable=False, window=5, quantile=quantile))


def test_about_a_quarter_pass_the_gate():
    assert 0.22 < np.mean(gate(np.random.default_rng(0).random(1500).tolist())) < 0.28


def test_eq_3_with_negative_and_zero_values():
    learner = small(d3a)
    learner.critic.forward = lambda features, action: torch.tensor([[-3.0, 3.0]])
    distance = learner.differential_view(batch(), torch.tensor([[-2.0, 4.0]]))[1]["distance"]
    assert distance == pytest.approx((0.5 + 0.25) / 2)
    assert math.isfinite(learner.differential_view(batch(), torch.zeros(1, 2))[1]["distance"])
