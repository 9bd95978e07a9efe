"""Data is known by its content, and training and test data stay apart."""

import json
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from conftest import flat, write_video

from envs import UserError, data_fingerprint, data_label, load_pictures, make_env
from envs.data import fingerprints
from envs.data.overlays import Pictures
from envs.data.sets import color_table, current_source, video_clips


def write_pictures(folder, shades):
    Path(folder).mkdir(parents=True)
    for index, shade in enumerate(shades):
        cv2.imwrite(f"{folder}/{index}.jpg", flat(shade))


def write_clips(folder, shades):
    for index, shade in enumerate(shades):
        write_video(Path(folder, "draft.avi"), [flat(shade)])
        Path(folder, "draft.avi").replace(Path(folder, f"video{index}.mp4"))


def write_colors(file, red):
    file.parent.mkdir(exist_ok=True)
    torch.save([dict.fromkeys(("self_rgb", "grid_rgb1", "grid_rgb2", "skybox_rgb"), np.array([red, 0, 0.0]))], file)


@pytest.fixture
def dmcgb(data, tmp_path, monkeypatch):
    """Ten clips and a colour table, whose hashes take the place of the shipped ones."""
    folder = data / "dmcgb"
    write_clips(folder / "video_easy", range(0, 200, 20))
    write_colors(folder / "color_easy.pt", 0.5)
    rows = [f"{fingerprints.git_hash(file)}\t{file.relative_to(folder)}" for file in folder.rglob("*.*")]
    (tmp_path / "hashes").write_text("\n".join(["hash\tpath", *rows]))
    monkeypatch.setattr(fingerprints, "HASHES", tmp_path / "hashes")
    return folder


@pytest.mark.parametrize(
    ("write", "load"),
    [
        (write_pictures, lambda folder: Pictures(folder, 8, 0)),
        (write_clips, lambda folder: video_clips("video_hard", folder)),
    ],
)
def test_folders_of_one_name_differ_and_a_moved_one_does_not(write, load):
    write("cats/train", (0, 50, 100, 150))
    write("dogs/train", (0, 50, 110, 150))
    shutil.copytree("cats/train", "moved")
    cats, dogs, moved = map(load, ("cats/train", "dogs/train", "moved"))
    assert cats.label == dogs.label
    assert cats.fingerprint == moved.fingerprint != dogs.fingerprint


def test_a_fingerprint_keeps_its_value_and_reads_few_of_many_files(tmp_path, monkeypatch):
    (tmp_path / "small").write_bytes(b"hello\n")
    (tmp_path / "large").write_bytes(bytes(range(251)) * 10_000)
    assert fingerprints.fingerprint(["small", "large"]) == "aaec74f95359"  # runs and scores store it

    read = []
    monkeypatch.setattr(fingerprints, "_sample", lambda file: read.append(file) or b"")
    assert fingerprints.fingerprint(range(1_800_000)) != fingerprints.fingerprint(range(1_800_001))
    assert (len(read), read[0], read[511]) == (2 * 512, 0, 1_799_999)


def test_official_rests_on_content(dmcgb):
    clips, colors = video_clips("video_easy"), color_table("color_easy")
    assert clips.label == colors.label == "official"
    shutil.copy(dmcgb / "video_easy/video4.mp4", dmcgb / "video_easy/video5.mp4")
    write_colors(dmcgb / "color_easy.pt", 0.6)
    assert video_clips("video_easy").label == "folder video_easy (10 clips)"
    assert color_table("color_easy").label == "file color_easy.pt"
    assert color_table("color_easy").fingerprint != colors.fingerprint


def test_a_label_counts_the_clips_that_were_seen(dmcgb):
    clips = video_clips("video_easy")
    assert clips.label_after(9) == "official subset (9 of 10 clips, from video1)"
    assert clips.label_after(10) == clips.label_after(30) == "official"
    assert video_clips("video_easy", str(dmcgb)).label_after(3) == "folder dmcgb (3 of 10 clips)"
    for index in range(5):
        (dmcgb / f"video_easy/video{index}.mp4").unlink()
    clips = video_clips("video_easy")
    assert clips.label_after(2) == "official subset (2 of 10 clips, from video6)"
    assert clips.label_after(5) == clips.label == "official subset (5 of 10 clips, from video5)"


@pytest.mark.parametrize("mode", ["color_easy", "video_easy", "distracting_0.025"])
def test_the_current_source_is_what_an_environment_would_use(data, dmcgb, mode):
    write_pictures(data / "DAVIS/JPEGImages/480p/bear", (0, 50))
    write_pictures(data / "DAVIS/JPEGImages/480p/bmx-bumps", (100, 150))
    with make_env("cartpole_balance", mode, fast_render=True) as env:
        assert current_source(mode) == (data_label(env), data_fingerprint(env))
    assert current_source(mode)[1] is not None
    shutil.rmtree(dmcgb)
    shutil.rmtree(data / "DAVIS")
    assert current_source(mode) == ("generated", None)
    assert current_source("train") == ("simulator", None)


@pytest.mark.parametrize("record", ["config.json", "results.json"])
def test_a_runs_films_and_panels_are_not_data(record):
    for folder in "mine", "runs/eagle/a", "runs/eagle/a/show":
        write_pictures(folder, [9])
        write_clips(folder, [9])
    Path("runs/eagle/a", record).write_text(json.dumps({"format": 1, "algo": "eagle"}))
    Path("mine", record).write_text(json.dumps({"format": "a camera's"}))
    assert len(video_clips("video_hard", ".")) == 1
    assert Pictures(".", 8, 0).files == ["./mine/0.jpg"]
    with pytest.raises(UserError, match="a run's folder"):
        video_clips("video_hard", "runs/eagle/a")


def test_davis_never_reaches_training_from_any_copy_or_link(data, tmp_path):
    write_pictures("elsewhere/JPEGImages/480p/bear", [9])
    Path("links").mkdir()
    Path("links/a.jpg").symlink_to(tmp_path / "elsewhere/JPEGImages/480p/bear/0.jpg")
    (data / "places365").symlink_to(tmp_path / "elsewhere")
    for folder in "elsewhere", "links", None:
        with pytest.raises(UserError, match="test data"):
            load_pictures(folder, 1, 8, 0)
