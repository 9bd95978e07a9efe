"""EAGLE with experts that fovea did not train, and the scripts at other sizes and cameras."""

from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import ROOT, train

import dda
import eagle
import segnet_pretrain
from envs import UserError, files, load_expert

BRIEF = ("--eval-modes", "train", "--eval-every", 0, "--total-steps", 10, "--image-size", 50)


def smoke_args(*words):
    return eagle.parse_args(["--preset", "smoke", "--device", "cpu", *words])


@pytest.mark.parametrize("example", [torch.zeros(4), torch.zeros(1, 4), torch.zeros(5, 4).double()], ids=str)
def test_a_plain_export_acts_within_the_environments_own_bounds(example, capsys):
    network = torch.nn.Linear(4, 1).to(example.dtype)
    network.weight.data[:] = torch.tensor([0, 3.0, 0, 0])
    network.bias.data[:] = 0.6
    torch.export.save(torch.export.export(network, (example,)), "mine.pt2")
    expert = load_expert("mine.pt2", "InvertedPendulum-v5", action_repeat=1)
    states = np.float32([[9, 0.3, 9, 9], [9, 0.1, 9, 9]])
    assert expert(states)[:, 0] == pytest.approx([0.5, 0.3])  # 1.5 and 0.9, of the task's 3
    assert "expert mine.pt2: return" in capsys.readouterr().out


@pytest.mark.parametrize(("inputs", "outputs"), [(7, 1), (5, 3)])
def test_an_export_of_other_shapes_is_refused_before_any_work(inputs, outputs):
    torch.export.save(torch.export.export(torch.nn.Linear(inputs, outputs), (torch.zeros(1, inputs),)), "mine.pt2")
    with pytest.raises(UserError, match=r"state \(5,\) to an action \(1,\)"):
        train(eagle, "--env", "cartpole_swingup", *BRIEF, "--expert", "mine.pt2")
    assert not Path("runs").exists()


def test_a_callable_labels_the_replay_and_an_edited_one_is_another_teacher(monkeypatch):
    labels = []
    monkeypatch.syspath_prepend(ROOT / "docs/examples")
    monkeypatch.setattr(eagle.Replay, "add", lambda *row, add=eagle.Replay.add, **columns: (
        labels.append(round(float(columns["label"][0, 0]), 4)), add(*row, **columns)))  # fmt: skip
    for push in 0.25, 0.5:
        Path("teacher.py").write_text(f"def act(state):\n    return [{push / 10}, 0]\n")
        train(eagle, "--env", "dot:Dot-v0", *BRIEF, "--no-mask", "--aug", "none", "--expert", "teacher.py:act")
    assert set(labels) == {0.25, 0.5} and len(list(Path("runs/eagle").glob("*/results.json"))) == 2


def test_another_size_and_camera_reach_training_and_the_policy(expert_dir):
    view = ("--env", "cartpole_swingup", "--camera", 1)
    train(segnet_pretrain, *view, "--image-size", 50, "--crop", 32, "--total-steps", 2, "--run-dir", "segmenter")
    train(dda, *view, *BRIEF, "--segmenter", "segmenter", "--run-dir", "dda")
    train(eagle, *view, *BRIEF, "--expert", expert_dir, "--run-dir", "eagle")
    for folder in "dda", "eagle":
        stored = files.read_description(Path(folder, "policy.pt2"))
        assert (stored["image_size"], stored["camera"]) == (50, "1")
        assert torch.export.load(f"{folder}/policy.pt2").module()(torch.zeros(1, 9, 50, 50).byte()).shape == (1, 1)


def test_a_gymnasium_task_is_scored_in_the_modes_that_it_has():
    assert smoke_args("--env", "Hopper-v5").eval_modes == ("train", "color_hard", "video_hard")
    assert smoke_args("--env", "Pendulum-v1").eval_modes == ("train",)
