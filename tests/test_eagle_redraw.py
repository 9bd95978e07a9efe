"""The redrawing student, and the masks and augmentations that are made for it."""

import numpy as np
import pytest
import torch
from test_eagle import Worked, has_gradient
from torch import nn

import eagle_redraw as redraw
from envs import panels


def agent(**changes):
    torch.manual_seed(0)
    args = redraw.Args(device="cpu", compile=False, bf16=False, hidden_dim=8, mask_channels=8, **changes)
    learner = redraw.Redraw(48, 0, 2, torch.randint(256, (8, 3, 48, 48), dtype=torch.uint8), args)
    learner.colors += 100  # as if every colour had been seen under the mask
    return learner


def batch():
    obs = torch.randint(256, (4, 9, 48, 48), dtype=torch.uint8)
    mask = torch.full((4, 3, 48, 48), 255, dtype=torch.uint8)
    return {"obs": obs, "next_frame": obs[:, :3], "label": torch.rand(4, 2), "mask": mask, "lr": torch.tensor([0.002])}


def test_the_masks_losses_are_eagles_on_its_worked_case():
    learner = agent(beta=50, lam=0.1)
    learner.mask_model = Worked()
    learner.mask_model.control = lambda kept: kept[:, ::3, 0, 0] @ torch.tensor([[1.0], [10.0]])
    obs, after = torch.full((1, 9, 1, 1), 102, dtype=torch.uint8), torch.full((1, 3, 1, 1), 255, dtype=torch.uint8)
    losses = learner.mask_losses({"obs": obs, "next_frame": after, "label": torch.tensor([[10.0]])})
    assert losses["mask"].item() == pytest.approx(0.1764 + 1.21 + 0.0128 + 0.25, rel=1e-4)


@pytest.mark.parametrize("far", [False, True])
def test_source_and_target_share_a_shift_and_a_far_source_is_another_samples(far):
    learner, data, seen = agent(far_source=far), batch(), []
    learner.mask_model.encoder.register_forward_pre_hook(lambda layer, inputs: seen.append(inputs[0]))
    data["next_frame"] = data["obs"][[3, 0, 1, 2] if far else [0, 1, 2, 3], -3:]
    learner.update_mask(data)
    assert torch.equal(seen[0], seen[1]) and not torch.allclose(seen[1] + 0.5, data["next_frame"] / 255, atol=0.01)


@pytest.mark.parametrize("size", [48, 50, 54, 84, 100, 128])
def test_the_drawing_has_half_the_side_at_any_size(size):
    student = redraw.UNetStudent(size, 0, 2, redraw.Args(hidden_dim=8))
    images = torch.rand(2, 9, size, size)
    assert student.draw(images).shape == (2, 9, size // 2, size // 2)
    assert student(images).shape == (2, 2)


def test_each_frame_is_drawn_alone():
    student, images = agent().student.eval(), torch.rand(2, 9, 48, 48)
    assert torch.allclose(student.draw(images)[1, 3:6], student.draw(images[1:, 3:6])[0], atol=1e-4)


def test_an_action_out_of_range_is_clipped_and_still_learns():
    learner, data = agent(), batch()
    bias = learner.student.head[-1].bias
    bias.data = torch.tensor([50.0, -50.0])
    assert learner.student(data["obs"]).tolist() == [[1, -1]] * 4
    learner.student_losses(data)["student"].backward()
    assert bias.grad.tolist() == pytest.approx([100, -100], abs=5)


@pytest.mark.parametrize(("loss", "acting"), [("redrawing", False), ("distillation", True)])
def test_what_each_loss_trains(loss, acting):
    learner = agent(clean_share=0.5)
    learner.student_losses(batch())[loss].backward()
    assert has_gradient(learner.student.down) and has_gradient(learner.student.bottom)
    assert has_gradient(learner.student.late) == acting
    assert not has_gradient(learner.mask_model)


def test_clean_samples_reach_the_acting_layers_as_true_drawings_with_their_own_labels():
    learner, data = agent(clean_share=0.75, tilt=0), batch()
    data["obs"] = torch.tensor([51, 51, 102, 153]).byte().view(4, 1, 1, 1).expand(4, 9, 48, 48)
    data["label"] = torch.tensor([[1.0], [0.2], [0.4], [0.0]])
    data["mask"][3] = 0
    learner.student.draw = lambda images: torch.full((len(images), 9, 24, 24), np.log(3))  # 0.75 everywhere
    learner.student.act = lambda drawings, proprio: drawings.mean((1, 2, 3))[:, None]
    losses = {name: loss.item() for name, loss in learner.student_losses(data).items()}
    wanted = {"distillation": 0.25**2 / 4, "redrawing": -0.2 * np.log(0.75) - 0.8 * np.log(0.25)}
    assert losses == pytest.approx(wanted | {"student": wanted["distillation"] + 100 * wanted["redrawing"]}, rel=1e-4)


@pytest.mark.parametrize(("share", "augmented"), [(0, 4), (0.5, 2), (1, 1)])
def test_the_rest_of_a_batch_is_augmented_and_learnt_from(share, augmented):
    learner = agent(clean_share=share)
    assert len(learner.augment(batch())[2]) == augmented
    assert learner.update_student(batch())["distillation"] > 0


@pytest.mark.parametrize(("changes", "kept"), [({}, True), ({"scramble": 0.25}, False), ({"robot_jitter": 0.6}, False)])
def test_without_scrambling_or_jitter_the_robot_is_left_as_it_is(changes, kept):
    frames, _, augmented = agent(**{"clean_share": 0, "scramble": 0} | changes).augment(batch())
    assert torch.allclose(frames, augmented, atol=1e-6) == kept


def test_a_mask_moves_with_its_frame():
    data = batch()
    data["obs"], data["mask"] = torch.zeros_like(data["obs"]), torch.zeros_like(data["mask"])
    data["obs"][..., 20:30, 10:30] = data["mask"][..., 20:30, 10:30] = 255
    frames, mask, _ = agent().augment(data)
    assert torch.equal(frames[:, :, :1], mask) and len(mask.unique(dim=0)) > 1


def test_the_cache_gives_the_models_masks_as_the_ring_turns():
    learner = agent(num_envs=2, buffer_size=20, batch_size=8)
    nn.init.constant_(learner.mask_model.attention.norm.weight, 30)
    nn.init.constant_(learner.mask_model.attention.norm.bias, 0)
    replay = redraw.Replay(learner.args, row_bytes=0)
    cache = redraw.MaskCache(learner, replay, 48)
    for age, frames in enumerate(torch.randint(256, (25, 2, 3, 48, 48), dtype=torch.uint8)):
        replay.add(age=torch.tensor([age, age]), frame=frames, label=torch.zeros(2))
        if age % 5 == 4:
            data, stacks = redraw.sample_batch(replay, age, learner.args)
            masks = cache(stacks).int()
            assert (masks - learner.masks_of(data["obs"])).abs().max() <= 1
    assert (masks[:, 0] - masks[:, 1]).abs().max() > 8


@pytest.mark.parametrize(("decay", "step", "lr"), [(True, 300, 0.0075), (True, 900, 0), (False, 600, 0.01)])
def test_the_learning_rate_follows_a_cosine_and_reaches_the_optimiser(decay, step, lr):
    learner = agent(lr=0.01, lr_decay=decay, total_steps=900, num_envs=1, batch_size=4)
    replay = redraw.Replay(learner.args, row_bytes=0)
    replay.add(age=torch.arange(4), frame=batch()["next_frame"], label=torch.ones(4, 2))
    before = learner.student.head[-1].bias.clone()
    learner.update_student(redraw.sample_batch(replay, step, learner.args)[0] | {"mask": batch()["mask"]})
    assert (learner.student.head[-1].bias - before).abs().tolist() == pytest.approx([lr, lr], abs=1e-6)  # Adam's first


def test_tightening_drops_the_halo_and_a_far_patch_of_the_robots_color():
    frames, masks, colors = torch.zeros(1, 1, 3, 10, 10), torch.zeros(1, 1, 1, 10, 10), torch.zeros(2, 16**3)
    frames[:, :, 2], masks[..., 1:6, 1:6] = 0.5, 0.8  # a blue scene, and a mask that is a pixel too wide all round
    frames[..., 2:5, 2:5] = frames[..., 9:, 9:] = torch.tensor([0.9, 0.6, 0.3]).view(3, 1, 1)
    redraw.count_colors(colors, masks, frames)
    assert colors[:, colors[1] > 0].flatten().tolist() == pytest.approx([0.8 * 16, 0.8 * 9, 90, 10])
    wanted = torch.zeros(10, 10)
    wanted[2:5, 2:5] = 1
    assert torch.equal(redraw.tighten(masks, frames, colors)[0, 0, 0], wanted)


def test_a_tight_mask_is_all_or_nothing_and_its_edge_varies():
    torch.manual_seed(0)
    frames = torch.linspace(0, 1, 84).expand(4, 3, 3, 84, 84)  # the further right, the more its colour was kept
    colors = torch.stack([torch.linspace(0, 100, 16**3), torch.full((16**3,), 99)])
    mask = redraw.tighten(torch.ones(4, 3, 1, 84, 84), frames, colors)
    assert mask.unique().tolist() == [0, 1] and len(mask.flatten(1).sum(1).unique()) > 1
    assert not mask[..., :25].any() and mask[..., 53:].all()


def test_the_panel_shows_the_samples_that_were_augmented(tmp_path):
    clean, mask, augmented = np.zeros((4, 9, 2, 2)), np.ones((4, 3, 2, 2)), np.zeros((2, 9, 2, 2))
    augmented[:, 6] = 1
    panel = panels.write(tmp_path / "panel.png", [clean, mask, augmented])
    assert panel.shape == (3, 6, 4) and panel[:, -1, -1].tolist() == [255, 0, 0]


@pytest.mark.parametrize("color", [(0.4, 0.0, 0.0), (0.0, 0.0, 0.4), (0.4, 0.3, 0.2)])
def test_scrambling_can_give_any_robot_any_hue_and_keeps_its_shading(color):
    torch.manual_seed(0)
    frames = (torch.tensor(color).view(3, 1, 1) * torch.tensor([1, 0.5])).repeat(500, 2, 1, 400, 1)
    lit, shaded = redraw.scramble(frames, torch.ones(500, 2, 1, 400, 2), 0.4)[..., 0, :].unbind(3)
    assert torch.allclose(lit, (2 * shaded).clamp(max=1), atol=1e-3)
    assert lit[:, 0].argmax(1).unique().tolist() == [0, 1, 2]
    assert (lit[:, 0] != lit[:, 1]).any(1).float().mean() > 0.95


def robot_with_an_edge():
    """Each line has nine pixels of robot, one that is half robot, and ninety of scene. The mask keeps ten."""
    share = torch.tensor([0.0] * 9 + [0.5] + [1.0] * 90)
    robot, scene = torch.tensor([[0.6, 0.5, 0.3], [0.3, 0.4, 0.6]])[..., None, None]
    return torch.lerp(robot, scene, share).expand(1, 1, 3, 4, 100), (share < 1).float().expand(1, 1, 1, 4, 100)


def test_the_scenes_share_of_a_pixel_is_read_from_its_color():
    share = redraw.scene_share(*robot_with_an_edge())[0, 0, 0, 0]
    edge = (0.5 - 0.05) / (0.905 - 0.05)  # the mask's mean share is 0.05, and the frame's 0.905
    assert share[[0, 9, 10]].tolist() == pytest.approx([0, edge, 1], abs=0.005)
    assert redraw.scene_share(torch.zeros(1, 1, 3, 2, 2), torch.zeros(1, 1, 1, 2, 2)).isfinite().all()


def test_scrambling_tints_the_robots_edge_by_its_share_of_the_scene():
    torch.manual_seed(0)
    frames, mask = (each.repeat(400, 1, 1, 1, 1) for each in robot_with_an_edge())
    change = redraw.scramble(frames, mask, deviation=0.05) - frames
    robot, edge, scene = change[..., [0, 9, 10]].unbind(-1)
    # The colour matrix is linear, so only the tint can move the edge off the middle: by 0.526 - 0.5 of it.
    assert (edge - (robot + scene) / 2).std() == pytest.approx(1.4 * 0.05 * 0.026, rel=0.15)


def test_each_frame_gets_a_picture_of_its_own_and_whole_stacks_keep_the_training_scene():
    torch.manual_seed(0)
    pictures = torch.arange(200).byte().view(200, 1, 1, 1).expand(200, 3, 8, 1)
    scenes = redraw.random_scene(torch.full((3000, 2, 3, 8, 1), -1.0), pictures)
    left = scenes < 0
    assert left[:, :, :, 0].float().mean() == pytest.approx(0.2, abs=0.02)
    assert left[:, :, :, -1].float().mean() == pytest.approx(0.3, abs=0.02)
    assert torch.equal(left[:, 0, :, [0, -1]], left[:, 1, :, [0, -1]])
    first, second = scenes[~left.flatten(1).any(1), :, 0, 0, 0].T
    assert (first != second).float().mean() > 0.98


def test_tilting_turns_and_zooms_every_third_stack_as_a_whole():
    torch.manual_seed(0)
    drawings = torch.zeros(600, 2, 41, 41)
    drawings[:, :, 19:22, 34:37] = 1  # 15 pixels to the right of the centre
    tilted = redraw.tilt(drawings, 0.2)
    assert torch.equal(tilted[1::3], drawings[1::3]) and torch.equal(tilted[2::3], drawings[2::3])
    assert torch.equal(tilted[:, 0], tilted[:, 1])
    spots, axis = tilted[::3, 0], torch.arange(-20.0, 21)
    down, across = (spots.sum(other) @ axis / spots.sum((1, 2)) for other in (2, 1))
    angle, distance = down.atan2(across), down.hypot(across)
    assert [angle.min(), angle.max()] == pytest.approx([-0.2, 0.2], abs=0.015)
    assert [distance.min(), distance.max()] == pytest.approx([15 / 1.1, 15 / 0.9], abs=0.15)


@pytest.mark.parametrize("shape", [(8, 27), (12, 4)])
def test_orthogonal_keeps_the_singular_vectors_and_levels_the_values(shape):
    rng = np.random.default_rng(0)
    left, _, right = np.linalg.svd(rng.normal(size=shape), full_matrices=False)
    matrix = left * np.geomspace(30, 1, min(shape)) @ right
    values = left.T @ redraw.orthogonal(torch.tensor(matrix)).numpy() @ right.T
    assert np.allclose(values, np.diag(values.diagonal()))
    assert values.diagonal().min() > 0.65 and values.diagonal().max() < 1.25
    assert not redraw.orthogonal(torch.zeros(shape)).any()


def test_muon_is_torchs_on_a_convolution_and_adam_elsewhere():
    torch.manual_seed(0)
    conv = torch.nn.Conv2d(3, 8, 3).to(memory_format=torch.channels_last)
    start = conv.weight.detach().flatten(1).clone()
    matrix, bias = start.clone().requires_grad_(), conv.bias.detach().clone().requires_grad_()
    ours = redraw.Muon(conv, 0.002)
    theirs = torch.optim.Muon([matrix], 0.03, weight_decay=0, momentum=0.9), torch.optim.Adam([bias], 0.002)
    for _ in range(3):
        conv.weight.grad, conv.bias.grad = torch.randn_like(conv.weight), torch.randn(8)
        matrix.grad, bias.grad = conv.weight.grad.flatten(1).clone(), conv.bias.grad.clone()
        for optimizer in ours, *theirs:
            optimizer.step()
    assert (conv.weight.flatten(1) - matrix).norm() < 0.04 * (matrix - start).norm()  # torch's is in bfloat16
    assert torch.allclose(conv.bias, bias, atol=1e-6)
