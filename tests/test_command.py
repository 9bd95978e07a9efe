"""The verbs of the `fovea` command, on real runs and real simulators."""

import json
import os
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from conftest import train
from PIL import Image

from envs import UserError, episodes, files
from fovea import evaluate, export, policy
from fovea.check import command as check
from fovea.show import command as show
from fovea.show import sheet, views

MODES = ("color_hard", "video_hard")


def read(path):
    return json.loads(Path(path).read_text())


@pytest.fixture(scope="module")
def trained(tmp_path_factory, expert_dir):
    import eagle

    folder = tmp_path_factory.mktemp("eagle")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FOVEA_DATA", str(tmp_path_factory.mktemp("no_data")))
        flags = ["--total-steps", 12, "--eval-every", 0, "--eval-episodes", 2, "--eval-modes", *MODES]
        train(eagle, "--env", "cartpole_swingup", "--seed", 5, "--expert", expert_dir, "--run-dir", folder, *flags)
    return folder


@pytest.fixture
def run(trained):
    return Path(shutil.copytree(trained, "run"))


class Probe(torch.nn.Module):
    """Its actions depend on one pixel of the oldest frame. Like our small encoders, it works in place."""

    def __init__(self, actions):
        super().__init__()
        self.actions = actions

    def forward(self, pixels):
        return pixels.to(torch.float32).div_(255)[:, :1, 20, 60].exp().sub_(1.5).repeat(1, self.actions) / 2


def released_policy(env, frames=2, actions=1, size=84, action_repeat=250):
    """As the first release described one."""
    example = torch.zeros(2, 3 * frames, size, size, dtype=torch.uint8)
    program = torch.export.export(Probe(actions), (example,), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}])
    about = {"format": 1, "algo": "mine", "env": env, "input": "pixels", "action_repeat": action_repeat}
    torch.export.save(program, "sent.pt2", extra_files={"fovea.json": json.dumps(about)})
    return policy.find("sent.pt2")


def test_workers_give_the_scripts_own_returns_and_restamp_nothing(run):
    before = (run / "results.json").read_bytes()
    made = evaluate.main(evaluate.Args("run", workers=2))
    assert made["eval"] == read(run / "results.json")["eval"] and tuple(made["eval"]) == MODES
    assert (run / "results.json").read_bytes() == before


def test_a_lone_policy_plays_its_runs_episodes_and_writes_nothing(run, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    Path("sent").mkdir()
    shutil.copy(run / "policy.pt2", "sent/policy (1).pt2")
    made = evaluate.main(evaluate.Args("~/sent/policy (1).pt2", ("video-hard",), 1, workers=1))
    assert made["eval"]["video_hard"]["returns"] == read(run / "results.json")["eval"]["video_hard"]["returns"][:1]
    assert os.listdir("sent") == ["policy (1).pt2"]


def test_an_experts_new_score_joins_its_results_unless_the_seed_is_another(expert_dir, capsys):
    (old,) = read(shutil.copytree(expert_dir, "run") + "/results.json")["eval"]["train"]["returns"]
    evaluate.main(evaluate.Args("run", episodes=2, workers=1))
    results = read("run/results.json")
    assert results["eval"]["train"]["returns"][0] == old and results["earlier"][0]["returns"] == [old]
    assert "episodes  data\ntrain" in capsys.readouterr().out
    other = evaluate.main(evaluate.Args("run", seed=7, workers=1))
    assert other["eval"]["train"]["returns"] != [old] and read("run/results.json") == results


def test_a_released_policy_gets_its_shape_from_its_input_and_its_old_camera():
    found = released_policy("quadruped_walk", frames=2, actions=12, size=64)
    assert (found.frame_stack, found.image_size, found.camera, found.seed) == (2, 64, "0", 0)


@pytest.mark.parametrize(
    ("env", "mode", "actions", "action_repeat"),
    [("rmdb_reach", "test1", 2, 25), ("dogb_drawer", "scenarios", 9, 250), ("walker_walk", "video_easy", 6, 500)],
)
def test_an_episode_is_the_same_whether_those_before_it_were_played_or_skipped(env, mode, actions, action_repeat):
    found = released_policy(env, actions=actions, action_repeat=action_repeat)
    with found.open(mode) as played, found.open(mode) as skipped:
        last = [episodes.play(played, found.act, 0, number) for number in range(2)][-1]
        assert episodes.play(skipped, found.act, 0, 1) == last
        assert np.array_equal(played.render(), skipped.render())


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"policy": "nowhere"}, "no policy at nowhere"),
        ({"policy": "run/config.json"}, "damaged or not from fovea"),
        ({"modes": ("video_hart",)}, "Did you mean video_hard"),
        ({"episodes": 0}, "--episodes"),
        ({"workers": 0}, "--workers"),
        ({"video_dir": "gone"}, "gone is not a folder"),
        ({"out": Path("run/config.json")}, "belongs to a run"),
    ],
)
def test_mistakes_are_refused_and_change_nothing(run, args, message):
    before = read(run / "results.json"), read(run / "config.json")
    with pytest.raises(UserError, match=message):
        evaluate.main(evaluate.Args(**{"policy": "run", **args}))
    assert (read(run / "results.json"), read(run / "config.json")) == before


def test_a_run_in_use_and_a_stranger_in_its_folder_are_refused(run, expert_dir):
    with files.lock(run), pytest.raises(UserError, match=r"Another process.*--no-save"):
        evaluate.main(evaluate.Args("run"))
    shutil.copy(expert_dir / "policy.pt2", run)
    with pytest.raises(UserError, match="another algo than the run"):
        evaluate.main(evaluate.Args("run"))


def test_show_lays_out_each_mode_with_the_runs_own_mask(run):
    checkpoint = torch.load(run / "checkpoint.pt")
    checkpoint["networks"]["mask_model.attention.norm.bias"].fill_(100)  # it keeps everything
    torch.save(checkpoint, run / "checkpoint.pt")
    flags = {"modes": ("train", "video_hard"), "steps": 3, "scale": 1}
    still = np.asarray(Image.open(show.main(show.Args("run", Path("a.png"), **flags | {"steps": 1}))))
    stride = 84 + sheet.GAP
    with policy.find("run").open("video_hard") as env:
        frame = views.newest_frame(env.reset()[0]["pixels"])
    assert still.shape == (sheet.TOP + 3 * stride, sheet.LEFT + 2 * stride, 3)
    assert np.array_equal(still[sheet.TOP :, sheet.LEFT + stride :][:84, :84], frame)
    assert (still[sheet.TOP + stride :, sheet.LEFT :][:84, :84] == 255).all()
    flags |= {"modes": ("train",), "mask": False, "saliency": False}
    assert Image.open(show.main(show.Args("run", Path("a.gif"), **flags))).n_frames == 3
    assert cv2.VideoCapture(str(show.main(show.Args("run", **flags)))).get(cv2.CAP_PROP_FRAME_COUNT) == 3


class Red(torch.nn.Module):
    def forward(self, frames):
        return frames[:, 0] > 100


def test_the_mask_of_dda_is_its_segmenters_on_the_newest_frame(run):
    files.write_json(run / "config.json", read(run / "config.json") | {"segmenter": None})
    pixels = np.zeros((6, 84, 84), np.uint8)
    pixels[0, 1, 2] = pixels[3, 30, 40] = 255
    torch.export.save(torch.export.export(Red(), (torch.as_tensor(pixels[None, :3]),)), run / "segnet_pretrain.pt2")
    assert np.argwhere(views.mask_view(policy.find("run"), None)(pixels)[..., 0]).tolist() == [[30, 40]]


def test_saliency_is_on_the_pixel_that_the_action_depends_on():
    saliency = views.Saliency(released_policy("cartpole_swingup", actions=4).file).of(np.zeros((6, 84, 84), np.uint8))
    assert np.argwhere(saliency).tolist() == [[20, 60]] and saliency.max() == pytest.approx(1 / 255)


def test_the_onnx_file_acts_as_the_policy_does_and_is_not_written_otherwise(run, monkeypatch):
    import onnxruntime

    session = onnxruntime.InferenceSession(export.main(export.Args("run")))
    pixels = np.random.default_rng(0).integers(256, size=(3, 9, 84, 84), dtype=np.uint8)
    wanted = policy.network(run / "policy.pt2")(torch.as_tensor(pixels))
    np.testing.assert_allclose(session.run(["action"], {"pixels": pixels})[0], wanted, atol=1e-4)
    monkeypatch.setattr(export, "convert", lambda *_: (run / "policy.onnx").read_bytes())
    released_policy("cartpole_swingup", frames=3)
    with pytest.raises(UserError, match="actions are off"):
        export.main(export.Args("sent.pt2"))
    assert not Path("sent.onnx").exists()


def test_check_gives_a_baseline_its_teacher_and_short_stages(tmp_path):
    teachers, (vai, student) = check.make_trials(check.Args(scripts=("plus_expert", "vai")), "cpu", "paper", tmp_path)
    assert [trial.script for trial in teachers] == ["drqv2_expert"]
    assert f"--expert={teachers[0].folder}" in student.command
    assert "--stage-updates=10" in vai.command
    (vai.folder / "checkpoint.pt").touch()  # as after its stages, when a stop would leave no step to resume from
    assert not vai._has_saved_steps()


def test_check_reports_what_it_had_no_time_for_and_data_that_it_cannot_use(capsys):
    assert check.main(check.Args("cpu", scripts=("svea",), minutes=1e-9)) == 1
    assert read("runs/check.json")["runs"][0]["error"] == "out of time"
    Path("data/dmcgb").symlink_to("unmounted")
    assert check.main(check.Args("cpu", train=False)) == 1 and "Mount that disk" in capsys.readouterr().out
