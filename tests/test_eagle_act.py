"""ACT and its mask: the equations on worked cases, where gradients flow, and the whole path."""

import contextlib
import io
import json
import math
import re
import runpy
import shutil
import zlib
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import cv2
import demo_sets as sets
import numpy as np
import onnxruntime
import pytest
import safetensors.torch
import torch
from conftest import ROOT, train

import eagle_act
from envs import UserError, files
from envs.demos import open_demos, record_random
from fovea import evaluate, export
from fovea.runs import find_runs
from fovea.show import command as show

RELEASED = json.loads((ROOT / "tests/released/72cf974/losses_act.json").read_text())
NARROW = {"resnet50": (16, 1, 1, 1, 1), "resnet18": (16, 2, 2, 2, 2)}


def settings(*flags):
    return eagle_act.parse_args(["--preset", "smoke", "--device", "cpu", "--no-bf16", *flags])


def pixels(seed, *shape):
    """Frames of 48 px, in coloured squares."""
    return (
        np.random.RandomState(seed).randint(256, size=(*shape, 3, 12, 12)).astype(np.uint8).repeat(4, -1).repeat(4, -2)
    )


@pytest.fixture
def demos():
    demos = open_demos(sets.aloha(Path("set")), 64)
    demos.decode()
    return demos


@pytest.fixture
def batch(demos):
    return eagle_act.sample_batch(demos, np.arange(16), settings(), 1)


def make_agent(demos, *flags):
    torch.manual_seed(0)
    return eagle_act.EagleAct(demos.state, demos.action, torch.from_numpy(pixels(1, 5)), settings(*flags))


@pytest.fixture
def float64(monkeypatch):
    """In float32, one ReLU that rounds the other way turns some of Adam's first steps, and moves a loss by 0.3%."""
    monkeypatch.setattr(torch.Tensor, "float", torch.Tensor.double)
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("variant", RELEASED)
def test_three_updates_have_the_releases_losses(variant, demos, float64, monkeypatch):
    """The numbers are from `set_rates`, `sample` and `learn` of commit 72cf974, in float64.

    It was given the flags, frames, pictures, narrow ResNets and weights that are set up here, and torch's seed 0.
    """
    demos.frames = pixels(0, 16, 2).__getitem__
    demos.state, demos.action = demos.state.astype(float), demos.action.astype(float)
    monkeypatch.setattr(eagle_act, "load_resnet", lambda *_: None)
    monkeypatch.setattr(eagle_act, "RESNETS", eagle_act.RESNETS | NARROW)
    flags = "--image-size 48 --total-steps 30 --mask-size 32 --mask-channels 4 --mask-batch-size 3 --mask-gap 2"
    agent = make_agent(demos, *flags.split(), *variant.split())
    for name, weight in agent.named_parameters():
        values = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(weight.shape)
        values = values / np.sqrt(weight[0].numel()) if weight.ndim > 1 else name.endswith("weight") + values / 10
        weight.data.copy_(torch.from_numpy(values))
    torch.manual_seed(0)
    for step, wanted in enumerate(RELEASED[variant], 1):
        losses = agent.update(eagle_act.sample_batch(demos, np.arange(16), agent.args, step))
        assert {name: losses[name].item() for name in wanted} == pytest.approx(wanted, rel=1e-6)


def test_the_l1_counts_only_actions_that_exist_and_the_kl_is_that_of_torchs_distributions(demos):
    agent = make_agent(demos, "--no-mask", "--kl-weight", "3")
    mean, log_variance = torch.randn(2, 2, 32)
    agent.latent_encoder.forward = lambda *_: (mean, log_variance)
    agent.act.forward = lambda *_: torch.zeros(2, 3, 2)
    chunk = torch.tensor([[[1.0, -3], [2, 2], [50, 50]], [[0, 4], [50, 50], [50, 50]]])  # in deviations
    batch = {"frames": torch.from_numpy(pixels(0, 2, 1)), "state": torch.zeros(2, 3)}
    batch["chunk"] = chunk * torch.from_numpy(demos.action.std(0)) + torch.from_numpy(demos.action.mean(0))
    batch["inside"] = torch.tensor([[True, True, False], [True, False, False]])
    normal = torch.distributions.Normal
    kl = torch.distributions.kl_divergence(normal(mean, (log_variance / 2).exp()), normal(0, 1)).sum(1).mean()
    l1 = torch.tensor(1 + 3 + 2 + 2 + 0 + 4) / 6
    torch.testing.assert_close(agent.policy_losses(batch), {"policy": l1 + 3 * kl, "l1": l1, "kl": kl})


def test_ensembling_weighs_the_oldest_most_and_forgets_spent_chunks():
    chunks = iter(torch.tensor([[0.0, 1, 0], [10, 20, 30], [100, 200, 300], [1000, 0, 0]]))  # a true 0 is a vote
    control = eagle_act.controller(lambda *_: next(chunks)[None, :, None], 3)
    actions = [control([], np.zeros(1)).item() for _ in range(4)]
    a, b = math.exp(-0.01), math.exp(-0.02)
    wanted = [0, (1 + 10 * a) / (1 + a), (0 + 20 * a + 100 * b) / (1 + a + b), (30 + 200 * a + 1000 * b) / (1 + a + b)]
    assert actions == pytest.approx(wanted)


def test_no_chunk_and_no_pair_of_frames_crosses_an_episodes_end(demos):
    chunk, inside = demos.chunks(np.array([3, 5, 15]), 3)
    assert (-chunk[..., 0]).tolist() == [[3, 4, 4], [100, 101, 102], [203, 203, 203]]
    assert inside.tolist() == [[True, True, False], [True, True, True], [True, False, False]]
    args = replace(settings(), batch_size=64, mask_batch_size=64, mask_gap=2)
    batch = eagle_act.sample_batch(demos, np.arange(5, 16), args, 1)
    episode, step = np.divmod(batch["state"][:, 0].int().numpy(), 100)
    assert set(episode) == {1, 2} and ((-batch["chunk"][..., 0]) // 100 == torch.tensor(episode)[:, None]).all()
    target = np.minimum(step + 2, np.array(sets.LENGTHS)[episode] - 1)
    wanted = np.stack(sets.colour(episode, target, 1)[:2], axis=1)
    assert np.abs(batch["next_frames"][:, 1, :2, 32, 50].numpy() - wanted).max() < 5


def test_the_latent_does_not_see_past_the_episodes_end(demos):
    encoder = make_agent(demos).latent_encoder
    state, chunk, inside = torch.randn(1, 3), torch.randn(1, 8, 2), torch.arange(8)[None] < 3
    mean, _ = encoder(state, chunk, inside)
    assert torch.allclose(encoder(state, chunk + 9 * ~inside[..., None], inside)[0], mean, atol=1e-6)
    assert not torch.allclose(encoder(state, chunk + inside[..., None], inside)[0], mean, atol=1e-3)


def test_a_layer_without_positions_is_torchs_and_positions_reach_no_value():
    ours = eagle_act.Layer(settings(), cross=True)
    theirs = torch.nn.TransformerDecoderLayer(16, 4, 128, 0.0, batch_first=True)
    theirs.self_attn, theirs.multihead_attn = ours.attention, ours.cross_attention
    theirs.linear1, theirs.linear2 = ours.feedforward[0], ours.feedforward[-1]
    tokens, memory = torch.randn(2, 2, 5, 16)
    assert torch.allclose(ours(tokens, torch.zeros(5, 16), memory=(memory, memory)), theirs(tokens, memory), atol=1e-5)
    one, seen = tokens[:, :1], memory[:, :1]  # attention to one token is 1 whatever its key
    assert torch.allclose(ours(one, torch.randn(1, 16), memory=(seen + 1, seen)), theirs(one, seen), atol=1e-5)


def test_a_places_position_tells_its_row_and_then_its_column():
    row, column = 2 * math.pi / 4, 2 * math.pi * 3 / 4
    wanted = [f(place / scale) for place in (row, column) for scale in (1, 100) for f in (math.sin, math.cos)]
    assert eagle_act.grid_positions(4, 8, "cpu")[2].tolist() == pytest.approx(wanted, abs=1e-6)


@pytest.mark.parametrize(("loss", "networks"), [("mask", ["mask_model"]), ("policy", ["act", "latent_encoder"])])
def test_each_loss_reaches_all_of_its_own_networks_and_no_other(loss, networks, demos, batch):
    agent = make_agent(demos)
    agent.losses[loss](batch)[loss].backward()
    for name, weight in agent.named_parameters():
        assert (weight.grad is not None) == (name.split(".")[0] in networks), name


def test_every_camera_is_spared_under_its_own_mask_and_plain_act_changes_nothing(demos, batch):
    agent = make_agent(demos)
    agent.mask_of = lambda frames: (frames[:, 2:] > 0.5).float()
    frames, mask, augmented = agent.augment(batch)
    changed = (augmented - frames).abs().amax(dim=2, keepdim=True) > 1e-6
    assert len(frames) == 8 and 0 < mask.mean() < 1 and (changed == (mask == 0)).all()
    frames, _, augmented = make_agent(demos, "--no-mask", "--aug", "none").augment(batch)
    assert torch.equal(frames, augmented)


def test_the_losses_in_bfloat16_are_float32_and_nearly_the_same(demos):
    flags = "--aug", "both", "--image-size", "48"
    demos.frames = pixels(0, 16, 2).__getitem__
    batch = eagle_act.sample_batch(demos, np.arange(16), settings(*flags), 1)
    exact, rough = make_agent(demos, *flags).update(batch), make_agent(demos, *flags, "--bf16").update(batch)
    torch.testing.assert_close(rough, exact, rtol=0.05, atol=0)


@pytest.mark.parametrize(("backbone", "layer_type"), [("resnet18", "basic"), ("resnet50", "bottleneck")])
def test_the_resnet_is_that_of_transformers_under_either_naming(backbone, layer_type, monkeypatch):
    import transformers

    depths, wide = [2, 11, 1, 1], 4 if layer_type == "bottleneck" else 1  # block 10 sorts before 2 as text
    monkeypatch.setitem(eagle_act.RESNETS, backbone, (4, *depths))
    sizes = dict(embedding_size=4, hidden_sizes=[wide * 4 << stage for stage in range(4)], depths=depths)
    theirs = transformers.ResNetForImageClassification(transformers.ResNetConfig(**sizes, layer_type=layer_type)).eval()
    weights = theirs.state_dict()
    for name in weights:
        if "normalization" in name and weights[name].ndim:
            weights[name].uniform_(0.5, 1)

    def timm(name):
        name = re.sub(r"resnet.encoder.stages.(\d).layers", lambda m: f"layer{int(m[1]) + 1}", name)
        name = re.sub(r"resnet.embedder.embedder", "layer.0", name).replace("classifier.1", "fc")
        name = name.replace("shortcut.convolution", "downsample.0").replace("shortcut.normalization", "downsample.1")
        return re.sub(r"layer\.(\d)\.(c|n)\w+", lambda m: f"{'conv' if m[2] == 'c' else 'bn'}{int(m[1]) + 1}", name)

    images = torch.randn(2, 3, 64, 64)
    for rename in str, timm:
        safetensors.torch.save_file({rename(name): value for name, value in weights.items()}, "model.safetensors")
        ours = eagle_act.ResNet(backbone, eagle_act.FrozenNorm)  # in training mode, which a frozen norm ignores
        eagle_act.load_resnet(ours, ".")
        assert torch.allclose(ours(images), theirs.resnet(images).last_hidden_state, rtol=1e-4, atol=1e-4)
    with pytest.raises(UserError, match="does not hold the weights of this --backbone"):
        eagle_act.load_resnet(eagle_act.ResNet("small", eagle_act.FrozenNorm), ".")


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """A run's folder and flags. Its set lacks an episode, and has a joint that stays still."""
    folder = tmp_path_factory.mktemp("act")
    with contextlib.chdir(folder), contextlib.redirect_stdout(io.StringIO()) as said:
        (sets.aloha(Path("set")) / "episode_9.hdf5").unlink()
        for file in Path("set").iterdir():
            with sets.h5py.File(file, "a") as content:
                content["observations/qpos"][:, 1] = 12
        flags = "--crops", "top=30x40+7+3", "--total-steps", 2, "--chunk", 5, "--eval-every", 2
        train(eagle_act, "--data", "set", *flags)
    (run,) = folder.glob("runs/eagle_act/*")
    policy = torch.export.load(run / "policy.pt2").module()
    return SimpleNamespace(root=folder, dir=run, flags=flags, said=said.getvalue(), policy=policy)


def test_the_exported_policy_takes_raw_frames_and_has_the_reported_error(finished):
    held_out = files.read_json(finished.dir / "results.json")["held_out"]
    (episode,) = (int(re.search(r"\d+", name)[0]) - 8 for name in held_out["episodes"])
    action, mean = sets.action(episode), sets.action(2 - episode).mean(0)  # that of the other episode alone
    raw = [torch.from_numpy(sets.frames(episode, camera)) for camera in (0, 1)]
    chunks = finished.policy(raw, torch.from_numpy(sets.state(episode))).numpy()
    for name, given in ("clean", chunks), ("mean action", np.broadcast_to(mean, chunks.shape)):
        errors = [abs(given[t, k] - action[t + k]) for t in range(len(action)) for k in range(len(action) - t)]
        deviations = errors / sets.action(2 - episode).std(0)
        wanted = {"robot_units": np.mean(errors), "deviations": np.mean(deviations)}
        assert held_out["errors"][name] == pytest.approx(wanted, rel=1e-4)
    assert set(held_out["errors"]) == {"clean", "lighting", "clutter", "mean action"}
    assert files.read_description(finished.dir / "policy.pt2")["cameras"] == ["top", "wrist"]
    assert (finished.dir / "masks.png").exists() and (finished.dir / "panel.png").exists()
    (run,), notes = find_runs([finished.dir])
    assert run.finished and not notes
    with pytest.raises(UserError, match="names no simulated task"):
        evaluate.cli([str(finished.dir)])


def test_a_run_names_what_its_set_lacks_and_its_exported_policy_ignores_a_still_joint(finished):
    caveat = "The set is partial, with 2 of at least 3 episodes: episode_9 is missing."
    opening, closing = finished.said.split("mean action")
    assert "are ignored: [1]" in opening and caveat in opening and caveat in closing
    assert files.read_json(finished.dir / "results.json")["caveats"] == [caveat]
    raw = [torch.from_numpy(sets.frames(0, camera, 1)) for camera in (0, 1)]
    assert torch.equal(*(finished.policy(raw, torch.tensor([[1.0, held, 1.5]])) for held in (12, 12.1)))


def test_a_finished_run_is_found_after_its_set_has_moved_and_keeps_its_policys_errors(finished, capsys):
    shutil.copytree(finished.root / "set", "moved")
    folder = shutil.copytree(finished.dir, finished.dir.relative_to(finished.root))
    results = files.read_json(folder / "results.json")
    results["held_out"]["errors"]["clean"]["robot_units"] = 1234.5
    files.write_json(folder / "results.json", results)
    train(eagle_act, "--data", "moved", *finished.flags)
    said = capsys.readouterr().out
    assert "from step 2" in said and "1234.5000" in said and "are ignored" not in said
    with pytest.raises(UserError, match="has another data_sha1"):
        train(eagle_act, "--data", sets.aloha(Path("other")), "--run-dir", folder)
    (folder / "checkpoint.pt").unlink()
    with pytest.raises(UserError, match="cannot remake"):
        train(eagle_act, "--run-dir", folder)


@pytest.mark.parametrize("unit", [1, math.pi / 180, 4096 / 360])  # degrees, radians and an encoder's ticks
def test_a_joint_that_stayed_still_changes_no_action_and_the_others_keep_their_say(unit):
    tick = 360 / 4096
    steps = np.arange(400)
    moving, gripper = 30 * np.sin(steps / 20), 1e-3 * (steps > 360)
    held, flickering = np.full(400, 12), 50 + tick * (steps == 7)
    state = (unit * np.stack([moving, gripper, held, flickering], axis=1)).astype(np.float32)
    act = eagle_act.ACT(state, state, settings()).eval()

    def chunk(*offsets):
        joints = torch.from_numpy(state[:1] + unit * np.array(offsets)).float()
        return act.predict(torch.zeros(1, 1, 3, 64, 64), joints)

    assert torch.equal(chunk(0, 0, tick, tick), chunk(0, 0, 0, 0))
    assert torch.equal(chunk(0, 0, -5, -5), chunk(0, 0, 0, 0))
    assert not torch.equal(chunk(1, 0, 0, 0), chunk(0, 0, 0, 0))
    assert not torch.equal(chunk(0, 1e-3, 0, 0), chunk(0, 0, 0, 0))
    assert act.state_scale.still == [2, 3]
    assert set(act.state_scale.state_dict()) == {"mean", "deviation"}  # all that stored checkpoints have


def test_the_exported_policy_resizes_live_frames_as_the_reader_does(demos):
    noise = np.random.default_rng(0).integers(256, size=(7, 24, 32, 1), dtype=np.uint8)
    noise = noise.repeat(2, 1).repeat(2, 2).repeat(3, 3)  # grey, of which JPEG loses little
    with sets.h5py.File("set/episode_9.hdf5", "a") as content:
        content["observations/images/top"][:] = noise
    small = open_demos("set", 16, ("top",), ("top=50x40+7+3",))
    small.decode()
    live = eagle_act.RobotPolicy(SimpleNamespace(predict=lambda frames, _: frames), small)(
        [torch.from_numpy(noise)], None
    )
    assert np.abs(live.numpy() - small.frames(np.arange(5, 12))).mean() < 2


def test_a_finished_run_can_be_scored_in_its_task_later_and_every_verb_takes_it(capsys, monkeypatch):
    root = record_random(Path("set"), steps=3, size=16)
    (root / "data/chunk-000/file-001.parquet").unlink()
    flags = "--data", root, "--cameras", "left", "--total-steps", 2, "--aug", "both", "--held-out", 0
    train(eagle_act, *flags)
    (folder,) = Path("runs/eagle_act").iterdir()
    assert eagle_act.parse_args(["--run-dir", str(folder), "--env", "rmdb_reach"]).eval_modes[-1] == "test5"
    train(eagle_act, *flags, "--env", "rmdb-reach", "--eval-modes", "test1")
    caveat = "The set is partial, with 2 of at least 3 episodes: episode 1 is not downloaded."
    said = capsys.readouterr().out
    assert "from step 2" in said and caveat in said.rpartition("success")[2]
    (run,), _ = find_runs([folder])
    assert run.task == "rmdb_reach" and run.scores["test1"].success in (0, 1) and run.caveats == [caveat]
    assert (folder / "test1.mp4").exists()
    for more, message in ((), "Add --env rmdb_reach"), (("--env", "rmdb_push"), "are of rmdb_reach"):
        with pytest.raises(UserError, match=message):
            train(eagle_act, *flags, *more)

    first = files.read_json(folder / "results.json")
    monkeypatch.setattr(eagle_act, "CODE", "edited")
    with pytest.raises(UserError, match="fovea evaluate"):
        train(eagle_act, "--run-dir", folder)
    evaluate.cli([str(folder), "--episodes", "2", "--workers", "1"])
    second = files.read_json(folder / "results.json")
    assert second["earlier"] == [{"mode": "test1", **first["eval"]["test1"]}]
    assert second["eval"]["test1"]["returns"][:-1] == pytest.approx(first["eval"]["test1"]["returns"], rel=1e-3)
    sheet = cv2.imread(str(show.main(show.Args(str(folder), Path("a.png"), steps=2, scale=1))))
    assert sheet.shape[:2] == (40 + 3 * 20, 24 + 20) and sheet[40 + 2 * 20 : -4, 24:-4].std() > 0  # saliency


def test_a_real_robots_policy_becomes_onnx_and_has_no_task_to_play_in(finished):
    out = export.main(export.Args(str(finished.dir), Path("a.onnx")))
    frames, state = [sets.frames(1, camera)[:3] for camera in (0, 1)], sets.state(1)[:3]
    session = onnxruntime.InferenceSession(out)
    (chunks,) = session.run(
        None, dict(zip((each.name for each in session.get_inputs()), [*frames, state], strict=True))
    )
    wanted = finished.policy([*map(torch.tensor, frames)], torch.tensor(state))
    assert np.allclose(chunks, wanted.detach(), rtol=1e-3, atol=1e-3)
    for flags, message in ([], "Give one with --env"), (["--env", "rmdb_reach"], "camera"):
        with pytest.raises(UserError, match=message):
            evaluate.cli([str(finished.dir), *flags])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "Give the demonstrations with --data"),
        ("--data set --heads 3", "multiple of 4 and of --heads"),
        ("--data set --mask-size 33", "even --mask-size"),
        ("--data set --eval-modes train", "Name it with --env"),
        ("--data set --env rmdb_reach", "square frames"),
        ("--data set --weights ./nowhere", "There is no nowhere/model.safetensors"),
        ("--data set --overlay-dir pictures", "overlays no pictures"),
        ("--data set --held-out 0.9", "leaves none of 3 episodes"),
    ],
)
def test_a_mistake_is_named_before_any_work(flags, message):
    sets.aloha(Path("set"))
    with pytest.raises(UserError, match=message):
        train(eagle_act, *flags.split())
    assert not Path("runs").exists()


def test_the_docs_control_loop_acts_as_the_evaluation_does(finished):
    moves = []
    robot = SimpleNamespace(
        frame=lambda name: sets.frames(1, sets.CAMERAS.index(name))[len(moves)],
        joints=lambda: sets.state(1)[len(moves)].tolist(),
        move=moves.append,
    )
    runpy.run_path(ROOT / "docs/examples/robot_loop.py")["run"](robot, finished.dir / "policy.pt2", 7, 1000)
    control = eagle_act.controller(finished.policy, 5)
    wanted = [control([sets.frames(1, camera)[t] for camera in (0, 1)], sets.state(1)[t]) for t in range(7)]
    assert np.allclose(moves, wanted, rtol=1e-6)
    loop = (ROOT / "docs/examples/robot_loop.py").read_text().partition("\n\n\n")[2]
    assert loop in (ROOT / "docs/eagle_act.md").read_text()
