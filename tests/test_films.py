"""Films, and the record that --track keeps."""

import json
import os
import shutil
import sys
from pathlib import Path
from unittest import mock

import cv2
import numpy as np
import pytest
from conftest import flat, train

import drqv2_expert
from envs import UserError, films


def test_a_film_is_vp9_and_keeps_its_frames_and_colours_at_any_size_and_path():
    (folder := Path(os.fsdecode(b"take:1 %d caf\xe9"))).mkdir()
    colours = [(200, 30, 30), (30, 200, 30), (30, 30, 200)]
    films.write(folder / "film.mp4", (flat(rgb, 11, 15) for rgb in colours))
    (folder / "film.mp4").rename("film.mp4")
    film = cv2.VideoCapture("film.mp4")
    assert b"vp09" in Path("film.mp4").read_bytes() and film.get(cv2.CAP_PROP_FRAME_COUNT) == 3
    frames = np.stack([film.read()[1] for _ in colours])
    assert frames.shape == (3, 34, 46, 3)
    assert np.abs(frames[..., ::-1].mean(axis=(1, 2)) - colours).max() < 6


def test_a_run_that_goes_on_continues_its_own_record(expert_dir, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", wandb := mock.MagicMock())
    shutil.copytree(expert_dir, "run")
    train(drqv2_expert, "--run-dir", "run", "--track")
    asked = wandb.init.call_args.kwargs
    assert (asked["id"], asked["resume"]) == (json.loads((expert_dir / "config.json").read_text())["id"], "allow")


def test_tracking_without_its_package_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(UserError, match="Install wandb"):
        train(drqv2_expert, "--track")
