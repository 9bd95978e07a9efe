"""EAGLE's equations on worked cases, and where their gradients go."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import drqv2_expert
import eagle
from eagle import Args


def agent(**changes):
    torch.manual_seed(0)
    return eagle.Eagle(84, 2, Args(device="cpu", small_encoder=True, hidden_dim=8, mask_channels=8, **changes))


def batch():
    obs = torch.randint(256, (4, 9, 84, 84), dtype=torch.uint8)
    offsets = torch.tensor([[0, 0], [4, -4], [-3, 1], [2, 2]])
    return {"obs": obs, "next_frame": obs[:, :3].clone(), "label": torch.rand(4, 2), "offsets": offsets}


def has_gradient(network):
    return any(p.grad is not None and p.grad.abs().sum() > 0 for p in network.parameters())


def test_eq_1():
    z_source, m_source, z_target, m_target = torch.tensor([[2.0, 2, 2], [0, 1, 0.5], [10, 10, 10], [0, 0, 0.2]])
    assert eagle.blend_features(z_source, m_source, z_target, m_target).tolist() == pytest.approx([2, 0, 2.8])


class Worked(nn.Module):
    """Features that are twice the frame, a mask that is half of it, and a control head that sums its two inputs."""

    def encode(self, frame):
        return 2 * frame, frame / 2

    def decoder(self, z):
        return z + 0.1

    def control(self, kept):
        return kept.flatten(1) @ torch.tensor([[1.0], [10.0]])


def test_eq_2_to_5():
    source, target = torch.full((1, 1, 1, 1), 0.4), torch.full((1, 1, 1, 1), 1.0)
    losses = eagle.mask_losses(Worked(), source, target, label=torch.tensor([[10.0]]))
    # Blended: 2 * 0.5 + 0.8 * 0.8 * 0.5 = 1.32. Control: 0.8 * 0.2 + 10 * (2 * 0.5) = 10.16.
    wanted = {"rec": 0.42**2, "ae": 1.1**2, "ctl": 0.16**2, "sps": 0.5}
    assert {name: loss.item() for name, loss in losses.items()} == pytest.approx(wanted, rel=1e-4)
    assert eagle.attention_loss(losses, beta=50, lam=0.1, ae=True) == pytest.approx(0.1764 + 1.21 + 0.0128 + 0.25)
    assert eagle.attention_loss(losses, beta=0, lam=0, ae=False) == pytest.approx(0.1764)


def test_eq_6_gives_each_frame_its_own_mask():
    mask = torch.tensor([1.0, 0.25]).view(1, 2, 1, 1)
    blended = eagle.masked_blend(torch.full((1, 6, 1, 1), 8.0), torch.full((1, 6, 1, 1), 4.0), mask)
    assert blended.flatten().tolist() == [8, 8, 8, 5, 5, 5]


def test_eq_7():
    assert eagle.distillation_loss(torch.tensor([[1.0, 0], [0, 0]]), torch.tensor([[0.0, 2], [1, 0]])) == 3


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
    model = agent().mask_model
    source, target = (torch.rand(2, 3, 84, 84, requires_grad=True) for _ in range(2))
    eagle.mask_losses(model, source, target, torch.rand(2, 2))[loss].backward()
    assert {name for name, network in model.named_children() if has_gradient(network)} == trained
    assert source.grad is None and target.grad.abs().sum() > 0


def test_a_sampled_mask_is_all_or_nothing_with_the_soft_ones_mean_and_gradient():
    torch.manual_seed(0)
    soft = torch.full((10_000,), 0.25, requires_grad=True)
    drawn = eagle.sample_mask(soft)
    (3 * drawn).sum().backward()
    assert drawn.unique().tolist() == [0, 1] and soft.grad.unique().tolist() == [3]
    assert drawn.mean().item() == pytest.approx(0.25, abs=0.02)


def test_only_the_control_loss_sees_the_sampled_mask():
    torch.manual_seed(0)
    frames = torch.full((1, 1, 1, 1), 0.4), torch.full((1, 1, 1, 1), 1.0)
    draws = [eagle.mask_losses(Worked(), *frames, torch.zeros(1, 1), sampled=True) for _ in range(60)]
    assert {round(losses["ctl"].sqrt().item(), 3) for losses in draws} == {0, 0.8, 20, 20.8}
    assert {round(losses["rec"].item(), 4) for losses in draws} == {0.1764}


@pytest.mark.parametrize(("warmup", "step", "lam"), [(0, 1, 2), (100, 1, 0.1), (100, 125, 1), (100, 900, 2)])
def test_lambda_warms_up(monkeypatch, warmup, step, lam):
    seen, loss = [], eagle.attention_loss
    monkeypatch.setattr(eagle, "attention_loss", lambda *args: seen.append(args[2]) or loss(*args))
    agent(lam=4, lam_scale=0.5, lam_warmup=warmup).update_mask(batch(), step)
    assert seen == [pytest.approx(lam)]


@pytest.mark.parametrize(("decay", "progress", "lr"), [(False, 0.1, 0.002), (False, 0.9, 0.01), (True, 1 / 3, 0.005)])
def test_the_students_learning_rate_warms_up(decay, progress, lr):
    learner, data = agent(lr=0.01, lr_warmup=500, total_steps=1000, lr_decay=decay), batch()
    learner.update_student(eagle.to_unit(data["obs"]), data["label"], progress)
    assert learner.optimizers["student"].param_groups[0]["lr"] == pytest.approx(lr)


def test_a_warm_up_keeps_the_keypoint_student_from_saturating():
    def furthest(*flags):
        recipe = "--env rmdb_push --device cpu --keypoints --no-redraw --no-muon --lr 6e-3 --lr-warmup 1000"
        args = eagle.parse_args([*recipe.split(), *flags])
        torch.manual_seed(0)
        learner, images, outputs = eagle.Eagle(84, 2, args), torch.rand(4, 3, 84, 84), []
        learner.student.head.register_forward_hook(lambda *call: outputs.append(call[2].abs().max().item()))
        for step in range(args.start_steps, args.start_steps + 10):
            learner.update_student(images, torch.full((4, 2), 0.8), step / args.total_steps)
        return max(outputs)

    assert furthest() < 4 and furthest("--lr-warmup", "0") > 9  # past 9, tanh is 1 in float32 and has no gradient


def test_distillation_reaches_the_student_and_not_the_mask():
    learner, data = agent(), batch()
    augmented = learner.augment(data, data["next_frame"], progress=0)[2]
    eagle.distillation_loss(learner.student.from_unit(augmented), data["label"]).backward()
    assert has_gradient(learner.student.early) and not has_gradient(learner.mask_model)


def test_a_far_source_is_another_samples_frame_under_the_targets_shift(monkeypatch):
    seen, losses, data = [], eagle.mask_losses, batch()
    monkeypatch.setattr(eagle, "mask_losses", lambda *args: seen.append(args[1:3]) or losses(*args))
    data["next_frame"] = data["obs"][[3, 0, 1, 2], -3:]
    for far in False, True:
        agent(far_source=far).update_mask(data)
    assert [torch.equal(*pair) for pair in seen] == [False, True]
    assert torch.equal(seen[0][1], seen[1][1])


def test_source_and_target_share_a_shift(monkeypatch):
    seen, losses, data = [], eagle.mask_losses, batch()
    monkeypatch.setattr(eagle, "mask_losses", lambda *args: seen.append(args[1:3]) or losses(*args))
    agent().update_mask(data | {"next_frame": data["obs"][:, -3:]})
    source, target = seen[0]
    assert torch.equal(source, target) and torch.equal(source[1, :, :80, 4:], data["obs"][1, -3:, 4:, :80] / 255)


def test_a_cached_mask_moves_with_its_frame():
    data = batch()
    data["obs"], data["mask"] = torch.zeros_like(data["obs"]), torch.zeros(4, 3, 42, 42)
    data["obs"][..., 20:40, 30:50], data["mask"][..., 10:20, 15:25] = 255, 1
    obs, mask, _ = agent().augment(data, data["next_frame"], progress=0)
    assert torch.equal(obs[:, ::3] > 0.5, mask > 0.5)


def test_the_cache_gives_the_models_masks_as_the_ring_turns():
    model, frames = agent().mask_model, torch.randint(256, (50, 3, 84, 84), dtype=torch.uint8)
    nn.init.constant_(model.attention.norm.weight, 30)
    replay = eagle.Replay(Args(device="cpu", buffer_size=20), frame=frames[0], label=0.0)
    cache = eagle.MaskCache(model, replay)
    for age, frame in enumerate(frames):
        replay.add(age, frame=frame)
        if age % 10 == 9:
            data = eagle.labelled_batch(replay, 8, 3, cache)
            assert torch.allclose(data["mask"], model(data["obs"] / 255), atol=0.003)
    assert (data["mask"][:, 0] - data["mask"][:, 1]).abs().max() > 0.03


@pytest.mark.parametrize(("progress", "alpha"), [(0, 0.4), (0.5, 0.65), (1, 0.9)])
def test_without_a_mask_the_overlay_covers_everything_on_its_schedule(progress, alpha):
    obs, _, augmented = agent(mask=False).augment(batch(), torch.full((1, 3, 84, 84), 255).byte(), progress)
    assert torch.allclose(augmented, (1 - alpha) * obs + alpha, atol=1e-6)


@pytest.mark.parametrize("aug", ["overlay", "conv", "both", "none"])
def test_the_mask_decides_what_is_augmented(aug):
    learner, data = agent(aug=aug), batch()
    for bias, kept in (50.0, True), (-50.0, aug == "none"):
        nn.init.constant_(learner.mask_model.attention.norm.bias, bias)
        obs, _, augmented = learner.augment(data, data["next_frame"], progress=0)
        assert torch.allclose(obs, augmented, atol=1e-6) == kept


def test_the_overlay_drifts_only_if_asked():
    torch.manual_seed(0)
    pool, images = torch.randint(256, (1, 3, 84, 84)).byte(), torch.zeros(8, 9, 84, 84)
    still, moving = (eagle.drifting_overlay(images, pool, 1.0, 0.0, drift) for drift in (0, 3))
    assert torch.equal(still[:, :3], still[:, 6:]) and not torch.equal(moving[:, :3], moving[:, 6:])


def test_shift_is_edge_padding_then_a_crop():
    data = batch()
    padded = np.pad(data["obs"].numpy(), ((0, 0), (0, 0), (4, 4), (4, 4)), mode="edge")
    wanted = [image[:, 4 + y : 88 + y, 4 + x : 88 + x] for image, (y, x) in zip(padded, data["offsets"], strict=True)]
    assert np.array_equal(eagle.shift(data["obs"], data["offsets"]), wanted)
    assert np.array_equal(eagle.shift(data["obs"], data["offsets"], reach=4), wanted)
    far = eagle.shift(data["obs"], torch.tensor([[200, -200]] * 4))
    assert torch.equal(far, data["obs"][..., -1:, :1].expand_as(far))
    assert eagle.random_offsets(500, "cpu").unique().tolist() == list(range(-4, 5))


def test_upsampling_is_bilinear():
    masks = torch.rand(2, 3, 5, 5)
    assert torch.allclose(eagle.upsample(masks), nn.functional.interpolate(masks, 10, mode="bilinear"), atol=1e-6)


def test_sharpening_keeps_the_robot_whole_and_drops_the_faint_rest():
    data = batch() | {"mask": torch.tensor([0.1, 0.45, 0.8]).view(1, 3, 1, 1).expand(4, 3, 42, 42)}
    mask = agent(sharpen_mask=True).augment(data, data["next_frame"], progress=0)[1]
    assert mask.mean((0, 2, 3)).tolist() == pytest.approx([0, 0.5, 1], abs=1e-5)


def test_the_paper_preset_is_table_6_and_a_flag_wins():
    args = eagle.parse_args(["--preset", "paper"])
    table = dict(lr=1e-4, mask_lr=1e-4, batch_size=256, mask_batch_size=256, frame_stack=3, update_every=2, lam=0.001)
    table |= dict(buffer_size=500_000, total_steps=500_000, beta=0.5, alpha_start=0.4, alpha_end=0.9, action_repeat=2)
    assert {name: getattr(args, name) for name in table} == table
    departures = "small_encoder split_frames lr_decay alpha_spread overlay_drift robot_jitter mask_steps fast_render"
    departures += " sharpen_mask keypoints tight_mask redraw sampled_mask lam_warmup lr_warmup color_prior"
    departures += " unet scramble clean_share tilt muon far_source"
    assert not any(getattr(args, name) for name in departures.split())
    quick = eagle.parse_args(["--device", "cpu", "--batch-size", "256", "--no-tight-mask"])
    assert (quick.preset, quick.batch_size, quick.tight_mask, quick.unet) == ("quick", 256, False, True)


@pytest.mark.parametrize(
    "task", ["walker_walk", "walker_stand", "ball_in_cup_catch", "cartpole_swingup", "finger_spin"]
)
def test_quick_is_one_recipe_on_the_suite_but_for_the_action_repeat_which_its_expert_shares(task):
    flags = ["--preset", "quick", "--env", task]
    own = dict(env=task, action_repeat=drqv2_expert.parse_args(flags).action_repeat)
    assert eagle.parse_args(flags) == replace(eagle.parse_args(flags[:2]), **own)


def test_tightening_drops_the_halo_and_a_far_patch_of_the_robots_color():
    images, masks, colors = torch.zeros(1, 3, 10, 10), torch.zeros(1, 1, 10, 10), torch.zeros(2, 16**3)
    images[:, 2], masks[..., 1:6, 1:6] = 0.5, 0.8  # a blue scene, and a mask that is a pixel too wide all round
    images[..., 2:5, 2:5] = images[..., 9:, 9:] = torch.tensor([0.9, 0.6, 0.3]).view(3, 1, 1)
    eagle.count_colors(colors, masks, images)
    wanted = torch.zeros(10, 10)
    wanted[1:6, 1:6], wanted[2:5, 2:5] = 0.8 * 16 / (90 + 1), 0.8 * 9 / (10 + 1)
    assert torch.allclose(eagle.tighten(masks, images, colors)[0, 0], wanted)


def test_a_tight_mask_is_all_or_nothing_and_its_edge_varies():
    torch.manual_seed(0)
    obs = torch.linspace(0, 255, 84).byte().expand(4, 9, 84, 84)  # the further right, the more its colour was kept
    data = {"obs": obs, "mask": torch.ones(4, 3, 42, 42), "offsets": torch.zeros(4, 2).long()}
    learner = agent(tight_mask=True)
    learner.mask_model.colors[0], learner.mask_model.colors[1] = torch.linspace(0, 100, 16**3), 99
    mask = learner.augment(data, obs[:, :3], progress=0)[1]
    assert mask.unique().tolist() == [0, 1] and len(mask.sum((1, 2, 3)).unique()) > 1
    assert not mask[..., :25].any() and mask[..., 53:].all()


def test_the_color_prior_is_a_histogram_of_the_masked_pixels_that_forgets():
    colors = torch.tensor([[0.7, 0.5, 0.3], [0.7, 0.5, 0.33], [0.1, 0.2, 0.3], [0.3, 0.5, 0.7]])
    image, prior = colors.T.reshape(1, 3, 1, 4), eagle.ColorPrior()
    assert not prior(image).any()
    prior.count(image, torch.tensor([1.0, 0, 0, 1]).view(1, 1, 1, 4))
    prior.count(image, torch.tensor([1.0, 0, 0, 0]).view(1, 1, 1, 4))
    wanted = [np.log(1 + 1990 / 3.98), 0, 0, np.log(1 + 990 / 3.98)]  # 1.99 and 0.99 pixels, of 2.98 and one more
    assert prior(image).flatten().tolist() == pytest.approx(wanted)


@pytest.mark.parametrize("mask", [True, False])
def test_the_prior_counts_clean_colors_under_the_mask_and_reaches_the_action(mask):
    learner, data = agent(redraw=True, color_prior=True, robot_jitter=0.5, mask=mask), batch()
    data |= {"obs": torch.full_like(data["obs"], 100), "mask": torch.ones(4, 3, 42, 42)}
    clean, kept, augmented = learner.augment(data, data["next_frame"], progress=0)
    learner.update_student(augmented, data["label"], 0, clean, kept)
    counts, student = learner.student.prior.counts, learner.student.eval()
    assert counts.nonzero().flatten().tolist() == [12 * (1024 + 32 + 1)] * mask  # 100 is in the level 12 of 32
    action = student(data["obs"])
    counts.zero_()
    assert torch.equal(student(data["obs"]), action) != mask


def test_recoloring_scales_the_robot_and_tints_the_scene_alike_in_every_frame():
    torch.manual_seed(0)
    images, mask = torch.tensor([0.1, 0.2, 0.4, 0.5]).expand(2000, 6, 1, 4), torch.tensor([1.0, 1, 0, 0])
    shown = eagle.recolor(images, mask.expand(2000, 2, 1, 4))
    assert torch.equal(shown[:, :3], shown[:, 3:])
    dark, bright, low, high = shown[:, :3].flatten(0, 2).T
    assert torch.allclose(bright, 2 * dark) and (dark / 0.1).std() == pytest.approx(0.4, abs=0.02)
    unclipped = (low > 0) & (high < 1)
    assert torch.allclose(high[unclipped] - low[unclipped], torch.tensor(0.1), atol=1e-6)
    assert (low - 0.4).abs().median() == pytest.approx(0.6745 * 0.25, abs=0.01)  # a normal's, which clipping spares
    rows = eagle.recolor(torch.full((2000, 3, 10, 1), 0.5), torch.zeros(2000, 1, 10, 1))
    changes = rows.diff(dim=2).ne(0).any(1)[..., 0]
    assert changes.sum(1).max() == 1 and changes.float().mean(0).tolist() == pytest.approx([0.1] * 9, abs=0.03)


def test_only_its_share_of_a_batch_is_recolored_and_has_no_overlay():
    learner, data = agent(recolor_share=0.25, alpha_start=1.0), batch()
    data |= {"obs": torch.full_like(data["obs"], 100), "mask": torch.zeros(4, 3, 42, 42)}
    shown = learner.augment(data, data["next_frame"], progress=0)[2]
    assert (shown.std(3).flatten(1).amax(1) < 1e-6).tolist() == [False, False, False, True]


def test_the_drawings_target_is_the_clean_frame_under_its_mask():
    obs, mask = torch.tensor([0.9, 0.6, 0.3]).view(1, 3, 1, 1).expand(1, 3, 3, 3), torch.eye(3)[None, None]
    wanted = [-t * np.log(0.75) - (1 - t) * np.log(0.25) for t in (0.3, 0.2, 0.1)]
    assert eagle.redrawing_loss(torch.full((1, 3, 1, 1), np.log(3)), obs, mask) == pytest.approx(np.mean(wanted))


@pytest.mark.parametrize(("loss", "acting"), [("losses/redrawing", False), ("losses/distillation", True)])
def test_what_each_loss_of_a_redrawing_student_trains(loss, acting):
    learner, data = agent(redraw=True), batch()
    clean, mask, augmented = learner.augment(data, data["next_frame"], progress=0)
    learner.student_losses(augmented, data["label"], clean, mask)[loss].backward()
    assert has_gradient(learner.student.near) and has_gradient(learner.student.late) == acting
    assert not has_gradient(learner.mask_model)


@pytest.mark.parametrize(
    ("flags", "warned"),
    [
        ("--no-redraw", True),
        ("--no-unet", True),
        ("--no-redraw --lr-warmup 2000", False),
        ("--preset paper", False),
        ("--env rmdb_push", False),
        ("", False),
    ],
)
def test_the_plain_student_at_quicks_learning_rate_draws_a_warning_before_any_work(flags, warned, capsys):
    with pytest.raises(eagle.UserError, match="absent"):  # stops the run at its first input
        eagle.main(eagle.parse_args(["--device", "cpu", "--expert", "absent", *flags.split()]))
    assert ("Add --lr-warmup 2000" in capsys.readouterr().err) == warned


def test_with_no_mask_there_is_nothing_to_redraw():
    learner, data = agent(redraw=True, mask=False), batch()
    clean, mask, augmented = learner.augment(data, data["next_frame"], progress=0)
    assert set(learner.update_student(augmented, data["label"], 0, clean, mask)) == {"losses/distillation"}
