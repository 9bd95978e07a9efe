"""RAD, PAD, SODA, SGQN, TLDA and VAI: the released losses, and each one's own idea against a separate working."""

import copy
import importlib
import json
import math
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import updates
from conftest import ROOT, train
from released import fixed_sac
from scipy import ndimage, stats
from torch import nn

from baselines import pad, rad, sgqn, soda, tlda, vai
from envs import UserError, files

RELEASED = json.loads((ROOT / "tests/released/72cf974/losses_sac_baselines.json").read_text())


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def small(script, **changes):
    """An agent whose networks see 48 px."""
    view = dict(image_size=52, margin=4) if hasattr(script.Args, "margin") else dict(image_size=48)
    args = script.Args(device="cpu", compile=False, bf16=False, **fixed_sac.OURS | view | changes)
    return script.SAC(args.image_size, 2, args)


def batch():
    data = fixed_sac.batch(0) | {"lr": torch.tensor(1e-3)}
    return data | {"strong": 1 - data["obs"], "clean": data["obs"]}


def noise_frames(size):
    return torch.tensor(np.random.RandomState(0).randint(256, size=(9, 3, size, size))).byte()


def changed_by(step, network, depth=1):
    """The parts whose weights a call changes."""
    before = {name: weight.clone() for name, weight in network.named_parameters()}
    step()
    changed = [name for name, weight in network.named_parameters() if not torch.equal(weight, before[name])]
    return {".".join(name.split(".")[:depth]) for name in changed}


def numbered_replay(script, args, ages, size):
    """Two environments. Each frame and each action holds the number of its row."""
    replay = script.Replay(args, row_bytes=0)
    for step, age in enumerate(ages):
        rows = 2 * step + torch.arange(2)
        frame = rows.byte().view(2, 1, 1, 1).expand(2, 3, size, size)
        arrival = dict(age=torch.full((2,), age), reward=torch.ones(2), terminated=torch.zeros(2, dtype=torch.bool))
        replay.add(**arrival, frame=frame, action=rows[:, None].float())
    return replay


def use_fixed_data(script, size, patch):
    """Gives a script's loop the weights, batches and random numbers that the release had."""
    build, numbers = script.SAC, iter(range(1, 5))

    def filled(*inputs):
        agent = build(*inputs)
        for name, weight in agent.named_parameters():
            if weight.ndim > 1:
                fixed_sac.fill({name: weight})
            elif name.endswith("bias"):
                nn.init.zeros_(weight)
            if name.startswith(("transporter", "masker")) and name.endswith(".0.bias"):
                weight.register_hook(torch.zeros_like)  # before a BatchNorm it is rounding, which Adam would follow
        return agent

    def sample_batch(*_):
        torch.manual_seed(number := next(numbers))
        data = fixed_sac.batch(number) | {"lr": torch.tensor(1e-3 * (1 + math.cos(math.pi * number / 6)) / 2)}
        if script is vai:
            data |= {name: vai.Speckles()(data[name]) for name in ("obs", "next_obs")}
        if script is soda:
            patch.setattr(soda, "sample_crops", lambda *_: data | {"clean": data["next_obs"]})
        return data | {"after": data["next_obs"]}

    patch.setattr(script, "SAC", filled)
    patch.setattr(script, "sample_batch", sample_batch)
    if hasattr(script, "load_pictures"):
        patch.setattr(script, "load_pictures", lambda *_, **__: fixed_sac.batch(0)["pictures"])
    if script is vai:
        frames, new_scenes = noise_frames(size), vai.new_scenes
        replay = SimpleNamespace(count=len(frames), get=lambda _, rows: frames[rows])
        patch.setattr(vai, "frame_pairs", lambda *_: {"source": frames[:2] / 255, "target": frames[2:4] / 255})
        patch.setattr(
            vai, "new_scenes", lambda _, agent, __: torch.manual_seed(0) and new_scenes(replay, agent, frames)
        )


@pytest.mark.parametrize("case", RELEASED)
def test_the_loop_has_the_released_losses_actions_and_masks(case, monkeypatch):
    """The numbers come from the agents of 72cf974, through `learn` for updates 1 to 4 at a falling rate.

    They had the data of `use_fixed_data`. VAI first had three updates of each stage. Afterwards each agent acted on
    `noise_frames`, showed its mask of them, and if it was PAD adapted to them.
    """
    name, wanted = case.split()[0], RELEASED[case]
    script, size = importlib.import_module(f"baselines.{name}"), wanted["flags"]["image_size"]
    use_fixed_data(script, size, monkeypatch)
    flags = wanted["flags"] | dict(start_steps=0, random_steps=2, overlay_count=1)
    agent, calls = updates.calls(name, "--preset", "smoke", "--env", "ball_in_cup_catch", **flags)

    stages, found = [], []
    for method, _, losses in calls:
        if method == "update_stage":
            stages.append(losses["stage"].item())
        elif method.startswith("update"):
            found += [{}] if method == "update_critic" else []
            found[-1] |= {key: loss.item() for key, loss in losses.items()}
    assert stages == pytest.approx(wanted.get("stages", []), rel=2e-3)
    assert found == [pytest.approx(losses, rel=2e-3, abs=1e-4) for losses in wanted["updates"]]

    stacks, edge = noise_frames(size).view(3, 9, size, size), (size - 48) // 2
    view = [agent.masker] if name == "vai" else []
    policy = script.Policy(nn.Sequential(*view, nn.ZeroPad2d(-edge), agent.encoder), agent.actor)
    assert script.act(policy, stacks.numpy()).flatten() == pytest.approx(wanted["actions"], abs=1e-3)
    if "mask_shape" in wanted:
        mask = agent.eval().requires_grad_(False).shown_mask(stacks)
        assert list(mask.shape) == wanted["mask_shape"]
        assert mask[..., :20, :30].mean((1, 2, 3)).tolist() == pytest.approx(wanted["mask_means"], abs=5e-3)
    if "adapted" in wanted:
        player = pad.AdaptingPolicy(policy, agent.inverse, agent.args)
        torch.manual_seed(0)
        assert np.concatenate(list(map(player, stacks.numpy()))) == pytest.approx(wanted["adapted"], abs=1e-3)


def test_a_crop_is_one_window_of_a_whole_stack():
    frames = (100 * torch.arange(20.0)[:, None] + torch.arange(20)).expand(200, 2, 3, 20, 20)
    crops = rad.random_crop(frames, 4)
    corners = crops[:, :1, :1, :1, :1]
    assert torch.equal(crops, corners + frames[..., :16, :16])
    assert set(corners.flatten().tolist()) == {100 * row + column for row in range(4) for column in range(4)}


def test_pads_inverse_model_shares_eight_convolutions_and_has_three():
    agent = small(pad, encoder="dmcgb")
    pairs = zip(agent.encoder, agent.inverse.encoder, strict=True)
    assert [ours is theirs for ours, theirs in pairs if isinstance(ours, nn.Conv2d)] == [True] * 8 + [False] * 3
    assert all(map(torch.equal, agent.encoder.parameters(), agent.target_encoder.parameters()))


def test_pads_inverse_model_gets_the_very_next_observation():
    args = pad.Args(device="cpu", num_envs=2, buffer_size=20, n_step=3, margin=2)
    data = pad.sample_batch(numbered_replay(pad, args, range(10), size=4), 0, args)
    obs, after, next_obs = ((255 * data[name][:, -1, 0, 0, 0]).round() for name in ("obs", "after", "next_obs"))
    assert torch.equal(obs, data["action"][:, 0]) and torch.equal(after, obs + 2) and (next_obs - obs).max() == 6


def test_pad_adapts_only_a_copy_of_the_shared_layers():
    agent = small(pad, own_layers=1, adapt_batch_size=2)
    policy = pad.Policy(nn.Sequential(nn.ZeroPad2d(-2), agent.encoder), agent.actor)
    player = pad.AdaptingPolicy(policy, agent.inverse, agent.args)
    stacks = noise_frames(52).view(3, 9, 52, 52).numpy()
    assert not changed_by(lambda: player(stacks[0]), player.policy)
    assert changed_by(lambda: player(stacks[1]), player.policy, depth=3) == {"encoder.1.0", "encoder.1.2"}
    assert not changed_by(lambda: player(stacks[2]), agent)


def test_pad_scores_each_mode_twice_and_forgets_between_episodes(monkeypatch):
    players, begin = [], pad.AdaptingPolicy
    monkeypatch.setattr(pad, "AdaptingPolicy", lambda *inputs: players.append(begin(*inputs)) or players[-1])
    brief = "--total-steps", 4, "--start-steps", 2, "--action-repeat", 250, "--image-size", 52, "--margin", 4
    train(pad, "--env", "cartpole_swingup", *brief, "--eval-modes", "train", "--eval-episodes", 2, "--run-dir", "run")
    scores = files.read_json(Path("run/results.json"))["eval"]
    assert (
        set(scores) == {"train", "train_adapted"} and scores["train"]["returns"] != scores["train_adapted"]["returns"]
    )
    assert len(players) == 2 and Path("run/train_adapted.mp4").exists()


def test_sodas_loss_is_two_minus_twice_the_cosine_over_the_width():
    agent = small(soda)
    agent.encoder = agent.projector = agent.predictor = agent.slow_encoder = agent.slow_projector = nn.Identity()
    strong, clean = torch.tensor([[3.0, 0, 0, 0], [1, 1, 0, 0]]), torch.tensor([[-2.0, 0, 0, 0], [0, 5, 0, 0]])
    loss = agent.consistency_losses({"strong": strong, "clean": clean})["consistency"]
    assert loss == pytest.approx((4 + 2 - 2**0.5) / 2 / 4)


def test_sodas_task_trains_the_convolutions_and_no_head_and_its_copy_follows():
    agent = small(soda, aux_tau=0.25)
    online, slow = (
        nn.Sequential(agent.encoder, agent.projector),
        nn.Sequential(agent.slow_encoder, agent.slow_projector),
    )
    before = copy.deepcopy(slow)
    changed = changed_by(lambda: agent.update_consistency(batch()), agent)
    assert changed == {"encoder", "projector", "predictor", "slow_encoder", "slow_projector"}
    for old, leader, new in zip(before.parameters(), online.parameters(), slow.parameters(), strict=True):
        assert torch.allclose(new, 0.75 * old + 0.25 * leader, atol=1e-7)


def test_guided_backpropagation_on_a_worked_network():
    """Unit 0 is active and pushed up, 1 active and pushed down, and 2 inactive. Only the first passes."""
    network = nn.Sequential(nn.Linear(2, 3, bias=False), nn.ReLU(), nn.Linear(3, 1, bias=False))
    network[0].weight.data = torch.tensor([[2.0, -1], [1, 1], [-1, -3]])
    network[2].weight.data = torch.tensor([[5.0, -7, 11]])
    inputs = torch.ones(1, 2)
    assert sgqn.guided_gradient(network, network, inputs).tolist() == [[10, -5]]
    assert network[0].weight.grad is None
    assert torch.autograd.grad(network(inputs.requires_grad_()).sum(), inputs)[0].tolist() == [[3, -12]]


@pytest.mark.parametrize("quantile", [0, 0.5, 0.95, 0.98, 1])
def test_sgqns_mask_is_each_frames_quantile_of_its_strongest_colour(quantile):
    gradient = torch.randn(2, 2, 3, 9, 9) * torch.tensor([1, 50]).view(2, 1, 1, 1)
    strength = np.abs(gradient.numpy()).max(axis=2, keepdims=True)
    wanted = strength >= np.quantile(strength, quantile, axis=(3, 4), keepdims=True)
    assert np.array_equal(sgqn.salient(gradient, quantile), wanted)


def test_sgqn_hides_the_rest_in_one_grey_and_pays_for_the_values_change():
    agent, data = small(sgqn, decoder_channels=2), batch()
    kept = data["mask"].expand_as(data["obs"])
    masked = data["masked"] = sgqn.hide_outside(data["obs"], data["mask"])
    assert torch.equal(masked[kept], data["obs"][kept]) and len(masked[~kept].unique()) == 1
    agent.td_target = lambda data: data["reward"]
    q, masked_q = (agent.critic(agent.encoder(frames), data["action"]) for frames in (data["obs"], masked))
    wanted = sum(F.mse_loss(q[:, i], data["reward"]) + F.mse_loss(q[:, i], masked_q[:, i]) / 2 for i in (0, 1))
    losses = wanted, agent.critic_losses(data)["critic"]
    gradients = [torch.autograd.grad(loss, agent.critic.projection[0].weight)[0] for loss in losses]
    assert torch.allclose(*losses) and torch.allclose(*gradients, atol=1e-5)


def test_sgqns_prediction_trains_the_decoder_the_convolutions_and_the_projection():
    agent = small(sgqn, decoder_channels=2)
    assert changed_by(lambda: agent.update_prediction(batch()), agent) == {"encoder", "critic", "decoder"}
    assert changed_by(lambda: agent.update_prediction(batch()), agent.critic) == {"projection"}


def test_tldas_map_is_the_one_that_scipys_filters_give():
    agent, stack = small(tlda, grid_spacing=12), torch.rand(3, 3, 48, 48)

    def output(frames):
        return agent.actor.head(agent.actor.projection(agent.encoder(frames[None]))).detach()

    blurred = ndimage.gaussian_filter(stack.numpy(), 3, mode="constant", radius=6, axes=(2, 3))
    wanted = []
    for row, column in 12 * np.array(list(np.ndindex(4, 4))):
        cross = np.zeros((50, 50), np.float32)
        cross[row : row + 3, column + 1] = cross[row + 1, column : column + 3] = 1
        spot = ndimage.gaussian_filter(cross[1:-1, 1:-1], 5, mode="reflect")
        spot /= spot.max()
        perturbed = torch.from_numpy((1 - spot) * stack.numpy() + spot * blurred)
        wanted.append((output(perturbed) - output(stack)).square().sum().item() / 2)
    assert agent.sensitivity(stack, tlda.gaussian_blur(stack)).tolist() == pytest.approx(wanted, rel=0.01)
    assert tlda.gaussian_spots(84, tlda.Args()).shape == (144, 84, 84)


def test_tlda_spares_what_its_policy_reads_and_augments_the_rest():
    agent, data = small(tlda, spot_sigma=3), batch()
    agent.encode = lambda _, frames: frames[..., 14, 35].flatten(1)
    agent.actor.projection = agent.actor.head = nn.Identity()
    mask = data["mask"] = agent.spared(data)["mask"]
    assert mask[..., 14, 35].all() and not mask[..., 35, 14].any() and mask.float().mean() < 0.2
    strong = tlda.strong_view(data, torch.empty(0), agent.args)
    assert torch.equal((strong == data["obs"]).all(dim=(1, 2), keepdim=True), mask)


def test_tldas_convolution_is_one_for_every_frame_of_the_batch():
    frames = torch.rand(2, 2, 3, 8, 8)
    torch.manual_seed(1)
    kernel = torch.randn(3, 3, 3, 3).numpy()
    torch.manual_seed(1)
    strong = tlda.strong_view({"obs": frames, "mask": torch.tensor(False)}, torch.empty(0), tlda.Args())
    for frame, found in zip(frames.flatten(0, 1).numpy(), strong.flatten(0, 1), strict=True):
        sums = np.stack([ndimage.correlate(frame, taps, mode="nearest")[1] for taps in kernel])
        assert np.allclose(found, 1 / (1 + np.exp(-sums)), atol=1e-5)


def test_vais_transport_on_a_worked_case():
    """Four places: both keypoints absent, the first's old place, its new one, and half of each keypoint's new one."""
    agent, source, target = small(vai), torch.full((1, 1, 1, 4), 8.0), torch.full((1, 1, 1, 4), 100.0)
    was = torch.tensor([[0.0, 1, 0, 0], [0, 0, 0, 0]]).view(1, 2, 1, 4)
    now = torch.tensor([[0, 0, 1, 0.5], [0, 0, 0, 0.5]]).view(1, 2, 1, 4)
    agent.transporter.encode = lambda frames, sigma: (frames, was if frames is source else now)
    agent.transporter.decoder = nn.Identity()
    carried = np.array([8, 0, 100, (8 / 2 + 50) / 2 + 50])
    assert agent.transporter_loss({"source": source, "target": target}) == np.mean((carried - 100) ** 2)


def test_vais_keypoint_is_a_gaussian_at_its_maps_peak():
    model, maps = vai.Transporter(20, 1, 2), torch.zeros(1, 1, 5, 5)
    model.features = model.keypoints = nn.Identity()
    maps[0, 0, 1, 3] = 50
    assert model.encode(maps, 0.5)[1][0, 0, 1].tolist() == pytest.approx(np.exp([-9.0, -4, -1, 0, -1]), rel=1e-4)


def test_each_of_vais_stages_trains_its_own_network_and_the_source_gets_no_gradient():
    agent, rate = small(vai, keypoints=2, keypoint_channels=2), {"lr": torch.tensor(1e-3)}
    source, target = (torch.rand(2, 3, 52, 52).requires_grad_() for _ in range(2))
    pairs = {"source": source, "target": target}
    assert torch.autograd.grad(agent.transporter_loss(pairs), source, allow_unused=True) == (None,)
    changed = changed_by(lambda: agent.update_stage(pairs | rate), agent, depth=2)
    assert changed == {"transporter.features", "transporter.keypoints", "transporter.decoder"}
    scenes = {"clean": source, "label": torch.ones(2, 1, 52, 52), "scene": target}
    assert changed_by(lambda: agent.update_stage(scenes | rate), agent) == {"masker"}


def test_vais_masker_pays_fifteen_times_for_lost_foreground():
    agent = small(vai)
    agent.masker.encode = lambda frames: frames
    agent.masker.decoder.forward = lambda _: torch.full((1, 1, 1, 2), 0.4)
    data = {"scene": torch.full((1, 3, 1, 2), 0.5), "clean": torch.full((1, 3, 1, 2), 0.7)}
    loss = agent.masker_loss(data | {"label": torch.tensor([1.0, 0]).view(1, 1, 1, 2)})
    assert loss == pytest.approx((15 * 0.6**2 + 0.4**2) / 2 + (0.2**2 + 0.5**2) / 2 / 2)


def test_vais_pairs_stay_in_their_episode_and_its_squares_are_small():
    args = vai.Args(device="cpu", num_envs=2, buffer_size=60, stage_batch_size=2000)
    pairs = vai.frame_pairs(numbered_replay(vai, args, [*range(25), *range(5)], size=1), args)
    source, target = ((255 * pairs[name]).round() for name in ("source", "target"))
    assert torch.equal(source < 50, target < 50) and set((target - source).flatten().tolist()) == set(range(0, 40, 2))
    covered = (vai.Speckles()(torch.zeros(25, 2, 3, 84, 84)).amax(dim=2) > 0.05).sum((2, 3)).float()
    area = 1 + sum((2 * side - 1) * stats.norm.sf(side / 2) for side in range(2, 6))  # a square's, on average
    assert covered.min() >= 13 and covered.mean() == pytest.approx(15 * area, rel=0.15)


def test_vai_resumes_between_its_stages_and_exports_its_masker(monkeypatch):
    flags = "--env", "cartpole_swingup", "--stages", 2, "--image-size", 52, "--margin", 2, "--eval-modes", "train"

    def stop(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(vai.Run, "export_as", lambda *_: None)
        train(vai, *flags, "--run-dir", "whole")
        patch.setattr(vai, "new_scenes", stop)
        with pytest.raises(KeyboardInterrupt):
            train(vai, *flags, "--run-dir", "run")
    monkeypatch.setattr(vai, "frame_pairs", stop)
    train(vai, *flags, "--run-dir", "run")
    whole, resumed = (torch.load(f"{folder}/checkpoint.pt")["networks"] for folder in ("whole", "run"))
    assert all(torch.equal(whole[name], resumed[name]) for name in whole)

    (file,) = Path("run").glob("*.pt2")
    about, program = files.read_description(file), torch.export.load(file)
    assert (file.name, about["input"], about["env"]) == ("masker.pt2", "masker", "cartpole_swingup")
    masker, frames = vai.Masker(52).eval(), torch.rand(3, 3, 52, 52)
    masker.load_state_dict({name: whole[f"masker.{name}"] for name in program.state_dict})
    assert torch.allclose(program.module()(frames), masker(frames), atol=1e-6)


@pytest.mark.parametrize("script", [rad, pad, soda, sgqn, tlda, vai])
def test_each_keeps_its_authors_rate_on_walker_walk(script):
    assert script.parse_args(["--preset", "paper", "--device", "cpu", "--env", "walker_walk"]).lr == 1e-3


@pytest.mark.parametrize(
    ("script", "flags", "message"),
    [
        (rad, "--margin 15", "even --margin"),
        (rad, "--image-size 60", "leaves 48 px"),
        (rad, "--encoder dmcgb --conv-layers 30", "Lower --conv-layers"),
        (pad, "--own-layers 3", "Nothing would adapt"),
        (soda, "--aux-batch-size 1", "--aux-batch-size cannot be 1"),
        (tlda, "--grid-spacing 84", "Lower --grid-spacing"),
    ],
)
def test_a_mistake_is_named_before_any_work(script, flags, message):
    with pytest.raises(UserError, match=message):
        train(script, "--env", "cartpole_swingup", "--eval-modes", "train", *flags.split())
    assert not Path("runs").exists()
