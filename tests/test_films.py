"""Films, and the record that --track keeps."""

import importlib.metadata
import json
import os
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest
from conftest import flat

from envs import UserError, films, tracking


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


TRACKED = """
import pathlib, sys
from torch.utils.tensorboard import SummaryWriter
from envs import tracking

folder = pathlib.Path()
for step, value in (1, 111.25), (2, 222.25):
    finish = tracking.start(folder, {"algo": "toy", "lam": 0.125})
    with SummaryWriter(folder, purge_step=step) as writer:
        writer.add_scalar("charts/episodic_return", value, step)
    finish()
"""


def test_a_resumed_run_continues_its_own_record(tmp_path):
    environ = {name: value for name, value in os.environ.items() if not name.startswith("WANDB")}
    environ |= {"HOME": str(tmp_path), "WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    subprocess.run([sys.executable, "-c", TRACKED], env=environ, check=True, timeout=300)
    records = sorted(Path().glob("wandb/offline-run-*/*.wandb"))
    assert [file.name for file in records] == [f"run-{json.loads(Path('wandb.json').read_text())['id']}.wandb"] * 2
    logged = b"".join(file.read_bytes() for file in records)
    for text in b"charts/episodic_return", b"222.25", b"0.125", b"fovea":
        assert text in logged


def test_tracking_without_its_package_says_what_to_install(monkeypatch):
    tracking.check()
    monkeypatch.setattr(sys, "path", [])
    assert not list(importlib.metadata.distributions())
    with pytest.raises(UserError, match="pip install wandb"):
        tracking.check()
