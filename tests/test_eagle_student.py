"""The student of EAGLE's `quick`, and the augmentations that are made for it."""

import numpy as np
import pytest
import torch
from test_eagle import agent, batch, has_gradient

import eagle
from envs import panels


def shown(learner, data):
    clean, mask, augmented = learner.augment(data, data["next_frame"], progress=0)
    return augmented, data["label"], clean, mask


@pytest.mark.parametrize("size", [48, 50, 54, 84, 100, 128])
def test_the_drawing_has_half_the_side_at_any_size(size):
    student = eagle.UNetStudent(size, 2, eagle.Args(hidden_dim=8))
    images = torch.rand(2, 9, size, size)
    assert student.draw(images).shape == (2, 9, size // 2, size // 2)
    assert student.from_unit(images).shape == (2, 2)


def test_each_frame_is_drawn_alone():
    student, images = agent(redraw=True, unet=True).student.eval(), torch.rand(2, 9, 84, 84)
    assert torch.allclose(student.draw(images)[1, 3:6], student.draw(images[1:, 3:6])[0], atol=1e-4)


def test_an_action_out_of_range_is_clipped_and_still_learns():
    student, pixels = agent(redraw=True, unet=True).student, batch()["obs"]
    bias = student.head[-1].bias
    bias.data = torch.tensor([50.0, -50.0])
    assert student(pixels).tolist() == [[1, -1]] * 4
    eagle.distillation_loss(student.from_unit(pixels / 255), torch.zeros(4, 2)).backward()
    assert bias.grad.tolist() == pytest.approx([100, -100], abs=5)


def test_a_true_drawing_is_the_mean_of_a_block_under_its_mask():
    obs, mask = torch.tensor([0.8, 0.4, 0.2]).view(1, 3, 1, 1).expand(1, 3, 4, 4), torch.eye(4)[None, None]
    wanted = np.array([0.4, 0.2, 0.1])[:, None, None] * np.eye(2)
    assert np.allclose(eagle.true_drawings(obs, mask, side=2)[0], wanted)


@pytest.mark.parametrize(("loss", "acting"), [("losses/redrawing", False), ("losses/distillation", True)])
def test_what_each_loss_trains(loss, acting):
    learner = agent(redraw=True, unet=True, scramble=0.25, clean_share=0.5, tilt=0.2)
    learner.student_losses(*shown(learner, batch()))[loss].backward()
    assert has_gradient(learner.student.down) and has_gradient(learner.student.bottom)
    assert has_gradient(learner.student.late) == acting
    assert not has_gradient(learner.mask_model)


def test_clean_samples_reach_the_acting_layers_as_true_drawings_with_their_own_labels():
    learner, data = agent(redraw=True, unet=True, clean_share=0.75), batch()
    data["obs"] = torch.tensor([0, 51, 102, 153]).byte().view(4, 1, 1, 1).expand(4, 9, 84, 84)
    data |= {"mask": torch.ones(4, 3, 42, 42), "label": torch.tensor([[1.0], [0.2], [0.4], [0.6]])}
    learner.student.draw = lambda images: torch.zeros(len(images), 9, 42, 42)
    learner.student.act = lambda drawings: drawings.mean((1, 2, 3))[:, None]
    augmented, *rest = shown(learner, data)
    losses = learner.student_losses(augmented, *rest)
    assert len(augmented) == 1
    assert losses["losses/distillation"] == pytest.approx(0.5**2 / 4)  # only the grey drawing is wrong
    assert losses["losses/redrawing"] == pytest.approx(np.log(2))


@pytest.mark.parametrize(
    ("changes", "augmented"), [({}, 2), ({"clean_share": 1.0}, 1), ({"mask": False}, 2), ({"redraw": False}, 4)]
)
def test_the_rest_of_a_batch_is_augmented_and_learnt_from(changes, augmented):
    learner = agent(**{"redraw": True, "unet": True, "clean_share": 0.5} | changes)
    images, label, *truth = shown(learner, batch())
    assert len(images) == augmented
    assert learner.update_student(images, label, 0, *truth)["losses/distillation"] > 0


def test_the_panel_shows_the_samples_that_were_augmented(tmp_path):
    clean, mask, augmented = np.zeros((4, 9, 2, 2)), np.ones((4, 3, 2, 2)), np.zeros((2, 9, 2, 2))
    augmented[:, 6] = 1
    panel = panels.write(tmp_path / "panel.png", [clean, mask, augmented])
    assert panel.shape == (3, 6, 4) and panel[:, -1, -1].tolist() == [255, 0, 0]


def test_scrambling_gives_each_frame_a_picture_of_its_own():
    pictures = torch.arange(6.0).view(6, 1, 1, 1).expand(6, 9, 2, 2)
    for scramble, distinct in (0.0, 1), (0.25, 3):
        overlaid = agent(scramble=scramble).overlay(torch.zeros(6, 9, 2, 2), pictures, 1.0)
        assert [len(stack.unique()) for stack in overlaid] == [distinct] * 6
        assert (overlaid.view(18, -1).std(1) == 0).all()


@pytest.mark.parametrize("color", [(0.4, 0.0, 0.0), (0.0, 0.0, 0.4), (0.4, 0.3, 0.2)])
def test_scrambling_can_give_any_robot_any_hue_and_keeps_its_shading(color):
    torch.manual_seed(0)
    obs = (torch.tensor(color).view(3, 1, 1) * torch.tensor([1, 0.5])).repeat(500, 2, 400, 1)
    scrambled = eagle.scramble(obs, torch.ones(500, 2, 400, 2), torch.rand_like(obs), 0.4)
    lit, shaded = scrambled[:, :, 0].unbind(2)
    assert torch.allclose(lit, (2 * shaded).clamp(max=1), atol=1e-3)
    assert lit[:, :3].argmax(1).unique().tolist() == [0, 1, 2]
    assert (lit[:, :3] != lit[:, 3:]).any(1).float().mean() > 0.95


def robot_with_an_edge():
    """Each line has nine pixels of robot, one that is half robot, and ninety of scene. The mask keeps ten."""
    share = torch.tensor([0.0] * 9 + [0.5] + [1.0] * 90)
    robot, scene = torch.tensor([[0.6, 0.5, 0.3], [0.3, 0.4, 0.6]])[..., None, None]
    return torch.lerp(robot, scene, share).expand(400, 3, 4, 100), (share < 1).float().expand(400, 1, 4, 100)


def test_the_scenes_share_of_a_pixel_is_read_from_its_color():
    obs, mask = robot_with_an_edge()
    share = eagle.scene_share(eagle.by_frame(obs), mask)[0, 0, 0, 0]
    edge = (0.5 - 0.05) / (0.905 - 0.05)  # the mask's mean share is 0.05, and the frame's 0.905
    assert share[[0, 9, 10]].tolist() == pytest.approx([0, edge, 1], abs=0.005)
    assert eagle.scene_share(torch.zeros(1, 1, 3, 2, 2), torch.zeros(1, 1, 2, 2)).isfinite().all()


def test_scrambling_tints_the_robots_edge_and_not_its_inside():
    torch.manual_seed(0)
    obs, mask = robot_with_an_edge()
    change = eagle.scramble(obs, mask, torch.rand_like(obs), deviation=0) - obs
    assert not change[..., :9].any()
    assert change[..., 9].std() == pytest.approx(0.35 * 0.52, rel=0.1)


def test_scrambling_leaves_the_training_scene_in_whole_stacks():
    torch.manual_seed(0)
    obs = torch.full((3000, 6, 8, 1), 0.5)
    left = eagle.scramble(obs, torch.zeros(3000, 2, 8, 1), torch.full_like(obs, -1), 0.25) >= 0
    assert left[:, :, 0].float().mean() == pytest.approx(0.2, abs=0.02)
    assert left[:, :, -1].float().mean() == pytest.approx(0.3, abs=0.02)
    assert torch.equal(left[:, 0, [0, -1]], left[:, 5, [0, -1]])


def test_tilting_turns_and_zooms_every_third_stack_as_a_whole():
    torch.manual_seed(0)
    drawings = torch.zeros(600, 2, 41, 41)
    drawings[:, :, 19:22, 34:37] = 1  # 15 pixels to the right of the centre
    tilted = eagle.tilt(drawings, 0.2)
    assert torch.equal(tilted[1::3], drawings[1::3]) and torch.equal(tilted[2::3], drawings[2::3])
    assert torch.equal(tilted[:, 0], tilted[:, 1])
    spots, axis = tilted[::3, 0], torch.arange(-20.0, 21)
    down, across = (spots.sum(other) @ axis / spots.sum((1, 2)) for other in (2, 1))
    angle, distance = down.atan2(across), down.hypot(across)
    assert [angle.min(), angle.max()] == pytest.approx([-0.2, 0.2], abs=0.015)
    assert [distance.min(), distance.max()] == pytest.approx([15 / 1.1, 15 / 0.9], abs=0.15)


def test_the_color_prior_still_selects_its_own_student(capsys):
    args = eagle.check_additions(eagle.parse_args(["--device", "cpu", "--color-prior"]))
    assert eagle.make_student(84, 2, args).prior is not None
    assert "--no-unet" in capsys.readouterr().out


@pytest.mark.parametrize("shape", [(8, 27), (12, 4)])
def test_orthogonal_keeps_the_singular_vectors_and_levels_the_values(shape):
    rng = np.random.default_rng(0)
    left, _, right = np.linalg.svd(rng.normal(size=shape), full_matrices=False)
    matrix = left * np.geomspace(30, 1, min(shape)) @ right
    values = left.T @ eagle.orthogonal(torch.tensor(matrix)).numpy() @ right.T
    assert np.allclose(values, np.diag(values.diagonal()))
    assert values.diagonal().min() > 0.65 and values.diagonal().max() < 1.25
    assert not eagle.orthogonal(torch.zeros(shape)).any()


def test_muon_is_torchs_on_a_convolution_and_adam_elsewhere():
    torch.manual_seed(0)
    conv = torch.nn.Conv2d(3, 8, 3).to(memory_format=torch.channels_last)
    start = conv.weight.detach().flatten(1).clone()
    matrix, bias = start.clone().requires_grad_(), conv.bias.detach().clone().requires_grad_()
    ours = eagle.Muon(conv.parameters(), 0.002, fused=True)
    theirs = torch.optim.Muon([matrix], 0.03, weight_decay=0, momentum=0.9), torch.optim.Adam([bias], 0.002)
    for _ in range(3):
        conv.weight.grad, conv.bias.grad = torch.randn_like(conv.weight), torch.randn(8)
        matrix.grad, bias.grad = conv.weight.grad.flatten(1).clone(), conv.bias.grad.clone()
        for optimizer in ours, *theirs:
            optimizer.step()
    assert (conv.weight.flatten(1) - matrix).norm() < 0.04 * (matrix - start).norm()  # torch's is in bfloat16
    assert torch.allclose(conv.bias, bias, atol=1e-6)


def test_muon_resumes_with_its_momentum(tmp_path):
    torch.manual_seed(0)
    unbroken, resumed, data = *(agent(redraw=True, unet=True, muon=True) for _ in range(2)), batch()
    images, label, *truth = shown(unbroken, data)
    unbroken.update_student(images, label, 0, *truth)
    torch.save(unbroken.optimizers["student"].state_dict(), tmp_path / "muon.pt")
    resumed.load_state_dict(unbroken.state_dict())
    resumed.optimizers["student"].load_state_dict(torch.load(tmp_path / "muon.pt"))
    for learner in unbroken, resumed:
        learner.update_student(images, -label, 0, *truth)
    assert isinstance(resumed.optimizers["student"], eagle.Muon)
    assert all(map(torch.equal, unbroken.student.parameters(), resumed.student.parameters()))
