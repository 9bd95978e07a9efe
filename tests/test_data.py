"""Data on disk, as people keep it, and the stand-ins for when there is none."""

import hashlib
import pickle

import cv2
import numpy as np
import pytest
import torch
from conftest import flat, write_video

from envs import UserError, load_pictures
from envs.data import generated, overlays
from envs.data.sets import color_table, video_clips


def save(path, image):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(cv2.imencode(path.suffix.lower(), image)[1].tobytes())


def test_a_folder_of_pictures_as_people_keep_them(tmp_path, capsys):
    folder = tmp_path / "my pictures"
    save(folder / "2024/trip/IMG.JPG", flat((0, 0, 250), 600, 900))  # BGR
    save(folder / "alpha.png", np.full((40, 40, 4), (0, 250, 0, 255), np.uint8))
    save(folder / "grey.png", np.full((40, 40), 100, np.uint8))
    save(folder / "deep.png", np.full((40, 40, 3), (250 * 256, 0, 0), np.uint16))
    save(folder / "写真/été.bmp", flat((0, 200, 200), 1, 1))
    for name in ".DS_Store", "._IMG.JPG", "notes.txt", "broken.jpg":
        (folder / name).write_text("not a picture")
    (folder / "empty.png").touch()
    (folder / "2024/loop").symlink_to(folder)

    pool, source = load_pictures(str(folder), 10, 84, seed=0)
    assert pool.shape == (10, 3, 84, 84) and pool.dtype == np.uint8
    colors = {tuple(10 * round(channel / 10) for channel in picture.mean((1, 2))) for picture in pool}
    assert colors == {(250, 0, 0), (0, 250, 0), (100, 100, 100), (0, 0, 250), (200, 200, 0)}
    assert f"Skipped 2 unreadable overlay pictures, {folder / 'broken.jpg'} for one" in capsys.readouterr().out
    assert source["overlay"] == "folder my pictures (7 pictures)"


def test_only_the_pictures_that_are_drawn_are_decoded(tmp_path, monkeypatch):
    for index in range(60):
        save(tmp_path / f"many/{index}.png", flat((index, 0, 0)))
    decoded, read = [], overlays.read_picture
    monkeypatch.setattr(overlays, "read_picture", lambda file, longest: decoded.append(file) or read(file, longest))
    load_pictures("many", 4, 16, seed=0)
    assert len(decoded) == len(set(decoded)) == 4


def test_generated_pictures_follow_from_the_seed():
    first, again, other = (load_pictures(None, 4, 32, seed)[0] for seed in (0, 0, 1))
    assert np.array_equal(first, again) and not np.array_equal(first, other) and len(np.unique(first, axis=0)) == 4


def test_generated_pictures_are_those_that_results_know_as_version_2():
    """Coarse levels spare the digest another processor's rounding."""
    means = generated.pool(3, 1, 4, 84).mean(axis=(2, 3))
    assert hashlib.sha1((means // 8).astype(np.uint8).tobytes()).hexdigest()[:8] == "199bd234"
    assert load_pictures(None, 1, 8, 0)[1]["overlay"] == "generated, version 2"


def test_places365_is_used_once_it_is_there(data):
    save(data / "places365/train/abbey/1.jpg", flat((9, 9, 9)))
    pictures, source = load_pictures(None, 2, 16, 0)
    assert source["overlay"] == "Places365 (1 pictures)" and (pictures == 9).all()


def test_test_backgrounds_cannot_be_overlaid(data):
    save(data / "DAVIS/JPEGImages/480p/bear/0.jpg", flat((9, 9, 9)))
    with pytest.raises(UserError, match="test data"):
        load_pictures(str(data), 2, 16, 0)


@pytest.mark.parametrize(
    "load", [lambda folder: load_pictures(folder, 2, 16, 0), lambda folder: video_clips("video_hard", folder)]
)
def test_a_wrong_folder_is_an_error_and_never_a_fallback(tmp_path, load):
    with pytest.raises(UserError, match="not a folder"):
        load("nowhere")
    (tmp_path / "empty").mkdir()
    with pytest.raises(UserError, match="holds no"):
        load("empty")
    for name in "a.jpg", "a.mp4":
        (tmp_path / "empty" / name).write_text("damaged")
    with pytest.raises(UserError, match=r"could be read|cannot be played"):
        load("empty")


def test_a_wrong_data_root_is_an_error(data, monkeypatch):
    (data / "dmcgb/video_hard").mkdir(parents=True)
    with pytest.raises(UserError, match="download dmcgb"):
        video_clips("video_hard")
    for root, message in (data / "typo", "not a folder"), (data / "dmcgb", "folder above"):
        monkeypatch.setenv("FOVEA_DATA", str(root))
        with pytest.raises(UserError, match=message):
            video_clips("video_hard")


def test_a_subset_says_how_large_it_is(data, monkeypatch):
    monkeypatch.setattr("envs.data.sets.are_official", lambda *_: True)  # these clips stand in for the real ones
    for count, label in (3, "official subset (3 of 10 clips)"), (10, "official"):
        for index in range(count):
            write_video(data / "clip.avi", [flat((index, 0, 0))])
            (data / "dmcgb/video_easy").mkdir(parents=True, exist_ok=True)
            (data / "clip.avi").replace(data / f"dmcgb/video_easy/video{index}.mp4")
        assert video_clips("video_easy").label == label
    (data / "dmcgb/video_easy/video0.mp4").unlink()
    assert video_clips("video_easy").label == "official subset (9 of 10 clips, from video1)"


class Trap:
    def __reduce__(self):
        return open, ("sprung", "w")


def test_colour_tables_admit_arrays_and_no_code(data, tmp_path):
    (data / "dmcgb").mkdir()
    table = pickle.dumps([{"self_rgb": np.array([0.1, 0.2, 0.3])}], protocol=2)
    torch.save(pickle.loads(table), data / "dmcgb/color_easy.pt")
    torch.save([Trap()], data / "dmcgb/color_hard.pt")
    assert color_table("color_easy").entries[0]["self_rgb"].tolist() == [0.1, 0.2, 0.3]
    with pytest.raises(UserError, match="damaged"):
        color_table("color_hard")
    assert not (tmp_path / "sprung").exists()


def test_generated_colours_have_the_benchmarks_spread():
    for mode, deviation in ("color_easy", 0.1), ("color_hard", 0.19):
        entries = color_table(mode).entries
        robot = np.array([entry["self_rgb"] for entry in entries])
        assert np.allclose(robot.mean(0), (0.7, 0.5, 0.3), atol=0.06) and np.allclose(
            robot.std(0), deviation, atol=0.03
        )
        assert len(entries) == 100 and np.allclose(entries[0]["grid_rgb2"] - entries[0]["grid_rgb1"], 0.1)


def test_generated_clips_move_and_differ():
    first, second = generated.clip(0, 84), generated.clip(1, 84)
    assert np.array_equal(first, generated.clip(0, 84))
    assert 0 < np.abs(first[0].astype(int) - first[1]).mean() < np.abs(first[0].astype(int) - second[0]).mean()
