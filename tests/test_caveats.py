"""What a run says against its own scores reaches every place that shows them."""

import importlib
import json
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from conftest import train

import segnet_pretrain
from envs import files, masks
from fovea import evaluate
from fovea.report import command as report

CAVEAT = "The moon was full."
VIEW = ("--env", "cartpole_swingup", "--image-size", 48)


def test_a_stored_caveat_follows_every_table(expert_dir, capsys):
    file = shutil.copytree(expert_dir, Path("run")) / "results.json"
    files.write_json(file, files.read_json(file) | {"caveats": [CAVEAT]})
    evaluate.cli(["run", "--workers", "1", "--no-save"])
    assert capsys.readouterr().out.endswith(f"caveat: {CAVEAT}\n")
    for flags in [], ["--compact"], ["--compact", "--no-notes"]:
        report.cli(["run", *flags])
        assert f"- Caveat for run: {CAVEAT}" in capsys.readouterr().out


def robot(frames):
    """The cart and its pole are orange."""
    return frames[:, :1] > frames[:, 2:] + 0.1


def scored(mask_of):
    tasks = SimpleNamespace(settings={"task": "cartpole_swingup", "action_repeat": 125}, seed=0)
    return masks.score_mask(mask_of, lambda states: np.zeros((1, 1)), tasks)


def test_a_mask_of_the_robot_is_no_caveat_and_its_inverse_is():
    assert not scored(robot)[1] and scored(lambda frames: ~robot(frames))[1]


@pytest.mark.parametrize("level", [0.0, 0.8])
def test_an_even_mask_scores_its_level_everywhere_and_is_a_caveat(level):
    score, (caveat,) = scored(lambda frames: np.full_like(frames[:, :1], level))
    assert score == pytest.approx({"on_robot": level, "off_robot": level, "frames": 2})
    assert "misses the robot" in caveat


@pytest.fixture(scope="module")
def untrained(tmp_path_factory):
    """A folder with a segmenter that has learnt nothing, and an expert that does nothing."""
    folder = tmp_path_factory.mktemp("untrained")
    train(segnet_pretrain, *VIEW, "--crop", 32, "--total-steps", 2, "--lr", 1e-9, "--run-dir", folder)
    (folder / "idle.py").write_text("def act(state):\n    return [0]\n")
    return folder


def test_a_segmenter_that_misses_the_robot_stores_that(untrained):
    (caveat,) = json.loads((untrained / "results.json").read_text())["caveats"]
    assert "misses the robot" in caveat


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("eagle --expert {}/idle.py:act", ["expert is weak", "misses the robot"]),
        ("dda --segmenter {}", ["misses the robot"]),
        ("d3a --segmenter {}", ["misses the robot"]),
        ("baselines.vai --image-size 52 --margin 4", ["misses the robot"]),
        ("baselines.drqv2 --aug conv --mask", ["misses the robot"]),
        ("baselines.sam_expert --expert {}/idle.py:act", ["expert is weak", "misses the robot"]),
        ("baselines.plus_expert --expert {}/idle.py:act", ["expert is weak"]),
    ],
)
def test_each_script_names_its_weak_expert_and_its_poor_masks(line, said, untrained, monkeypatch, capsys):
    name, *flags = (word.format(untrained) for word in line.split())
    script = importlib.import_module(name)
    monkeypatch.setattr(script.Run, "export", lambda *_: None, raising=False)  # for speed
    monkeypatch.setattr("sys.path", [*sys.path])
    train(script, *VIEW, "--total-steps", 10, "--eval-modes", "train", "--run-dir", "run", *flags)
    caveats = json.loads(Path("run/results.json").read_text())["caveats"]
    assert len(caveats) == len(said) and all(words in caveat for words, caveat in zip(said, caveats, strict=True))
    assert capsys.readouterr().out.endswith("".join(f"caveat: {caveat}\n" for caveat in caveats))
