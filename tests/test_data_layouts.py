"""Data is found where people put it, or the run stops."""

import os
import re
from pathlib import Path

import cv2
import pytest
from conftest import flat, write_video

from envs import UserError, load_pictures
from envs.data import download, videos
from envs.data.overlays import Pictures
from envs.data.sets import current_source, sky_clips, video_clips

CHECKOUT = "dmcontrol-generalization-benchmark"
SETS = {
    "places365": lambda: Pictures(None, 8, 0),
    "dmcgb": lambda: video_clips("video_hard"),
    "DAVIS": lambda: sky_clips(1),
}


def put(path, shade=9):
    """A picture or a clip of one shade."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".jpg":
        path.write_bytes(cv2.imencode(".jpg", flat(shade))[1].tobytes())
    else:
        write_video(Path("draft.avi"), [flat(shade)])
        Path("draft.avi").replace(path)


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("places365", "places365_standard/train/airfield/1.jpg"),
        ("places365", "places365standard_easyformat/places365_standard/train/airfield/1.jpg"),
        ("places365", "Places365/val_256/1.jpg"),
        ("places365", "data_256/a/airfield/1.jpg"),
        ("places365", "scenes/train/airfield/1.jpg"),
        ("dmcgb", f"{CHECKOUT}/src/env/data/video_hard/video0.mp4"),
        ("dmcgb", "dmcgb/src/env/data/video_hard/video0.mp4"),
        ("dmcgb", "src/env/data/video_hard/video0.mp4"),
        ("dmcgb", "DMC-GB/video_hard/video0.mp4"),
        ("DAVIS", "davis/JPEGImages/480p/bear/0.jpg"),
        ("DAVIS", "DAVIS/DAVIS/JPEGImages/480p/bear/0.jpg"),
        ("DAVIS", "DAVIS-2017-trainval-480p/DAVIS/JPEGImages/480p/bear/0.jpg"),
    ],
)
def test_a_set_unpacked_by_hand_is_found_and_taken_for_no_other(data, name, file):
    put(data / file)
    assert [other for other, load in SETS.items() if not load().label.startswith("generated")] == [name]


@pytest.mark.parametrize(
    ("name", "folder", "file"),
    [
        ("dmcgb", f"{CHECKOUT}/src/env/data", "video_hard/video0.mp4"),
        ("places365", "places365_standard", "train/airfield/1.jpg"),
        ("DAVIS", "my copy", "JPEGImages/480p/bear/0.jpg"),
    ],
)
def test_our_advice_on_the_data_root_leads_to_the_data(data, monkeypatch, name, folder, file):
    put(data / folder / file)
    monkeypatch.setenv("FOVEA_DATA", str(data / folder / Path(file).parts[0]))
    with pytest.raises(UserError, match=f"Set it to {re.escape(str((data / folder).parent))},"):
        SETS[name]()
    monkeypatch.setenv("FOVEA_DATA", str(data / folder))
    with pytest.raises(UserError, match="folder above"):
        SETS[name]()
    monkeypatch.setenv("FOVEA_DATA", str((data / folder).parent))
    assert not SETS[name]().label.startswith("generated")


@pytest.mark.parametrize(
    ("name", "link"),
    [
        *((name, name) for name in SETS),
        ("places365", "places365_standard"),
        ("places365", "places365/train"),
        ("dmcgb", CHECKOUT),
        ("dmcgb", "dmcgb/video_hard"),
    ],
)
def test_a_link_to_an_unmounted_disk_stops_the_run(data, tmp_path, name, link):
    if link == "places365/train":
        put(data / "places365/val/airfield/1.jpg")
    (data / link).parent.mkdir(exist_ok=True)
    (data / link).symlink_to(tmp_path / "disk")
    with pytest.raises(UserError, match="Mount that disk"):
        SETS[name]()


@pytest.mark.parametrize("link", [".cache", ".cache/fovea"])
def test_the_default_root_on_an_unmounted_disk_stops_the_run(tmp_path, monkeypatch, link):
    monkeypatch.delenv("FOVEA_DATA")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert current_source("color_hard") == ("generated", None)
    (tmp_path / link).parent.mkdir(exist_ok=True)
    (tmp_path / link).symlink_to(tmp_path / "disk")
    with pytest.raises(UserError, match="Mount that disk"):
        current_source("color_hard")


@pytest.mark.parametrize(
    ("name", "files", "message"),
    [
        ("places365", ["places365standard_easyformat.tar"], "still packed"),
        ("dmcgb", [f"{CHECKOUT}-main.zip"], "still packed"),
        ("DAVIS", ["DAVIS2017/JPEGImages/Full-Resolution/bear/0.jpg"], "holds no JPEGImages/480p"),
        ("places365", ["places365_standard/1.jpg", "data_large/1.jpg"], "Link the one"),
    ],
)
def test_a_set_that_cannot_be_used_stops_the_run(data, name, files, message):
    for file in files:
        put(data / file)
    with pytest.raises(UserError, match=message):
        SETS[name]()


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    put("home/cache/fovea/places365/1.jpg")
    put("home/clip.mp4")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("XDG_CACHE_HOME", "~/cache")
    monkeypatch.delenv("FOVEA_DATA")
    assert SETS["places365"]().label == "Places365 (1 pictures)"
    assert Pictures("~/cache", 8, 0).label == "folder cache (1 pictures)"
    assert video_clips("video_hard", "~").label == "folder home (1 clips)"
    assert len(videos.read_video("~/clip.mp4", 8)) == 1
    with pytest.raises(UserError, match="not a folder"):
        video_clips("video_hard", "~no_such_user/clips")


@pytest.mark.parametrize("name", [os.fsdecode(b"caf\xe9"), "take:1", "100%d", "été [1] #?"], ids=ascii)
def test_clips_and_pictures_may_have_any_name(name):
    put(f"{name}/{name}.mp4")
    put(f"{name}/{name}.jpg")
    clips = video_clips("video_hard", name)
    assert (clips.frames(0, 8)[0] == 9).all()
    assert (load_pictures(name, 1, 8, 0)[0] == 9).all()
    (clips.label + clips.names[0]).encode()  # they can be printed


def test_a_clip_is_converted_once_however_many_evaluations_play_it(monkeypatch):
    converted = []

    class Counted:
        def __init__(self, path, real=videos._open):
            self.capture = real(path)

        def __getattr__(self, name):
            if name in ("read", "retrieve"):
                converted.append(name)
            return getattr(self.capture, name)

    def evaluate():
        return video_clips("video_hard", "clips").frames(0, 8)[0]

    monkeypatch.setattr(videos, "_open", Counted)
    put("clips/a.mp4")
    evaluate()[:] = 0  # the caller's copy
    assert (evaluate() == 9).all()
    assert len(converted) == 2  # one frame, and the end

    put("clips/a.mp4", shade=70)
    monkeypatch.setattr(videos, "KEPT_BYTES", 0)
    assert (evaluate() == 70).all() and (evaluate() == 70).all()
    assert len(converted) == 6


def test_a_download_uses_a_copy_and_never_writes_into_it(data, tmp_path, monkeypatch):
    put(data / "places365_standard/train/airfield/1.jpg")
    Path("mirror").mkdir()
    assert download.download("places365", "mirror") == data / "places365_standard"

    Path("hashes").write_text("hash\tpath\nce013625030ba8dba906f756967f9e9ca394464a\tcolor_easy.pt\n")
    monkeypatch.setattr(download, "HASHES", tmp_path / "hashes")
    monkeypatch.setenv("HOME", str(tmp_path))
    Path("mirror/color_easy.pt").write_text("hello\n")
    edited = data / CHECKOUT / "src/env/data/color_easy.pt"
    edited.parent.mkdir(parents=True)
    edited.write_text("edited")
    assert download.download("dmcgb", "~/mirror") == data / "dmcgb"
    assert (data / "dmcgb/color_easy.pt").read_text() == "hello\n"
    assert edited.read_text() == "edited"


def test_a_download_that_could_not_finish_is_refused_first(data, tmp_path):
    with pytest.raises(UserError, match="neither an address"):
        download.download("davis", "typo.zip")
    Path("davis.zip").touch()
    (data / "DAVIS").symlink_to(tmp_path / "disk")
    with pytest.raises(UserError, match="Mount that disk"):
        download.download("davis", "davis.zip")
    (tmp_path / "disk").mkdir()
    with pytest.raises(UserError, match="in the way"):
        download.download("davis", "davis.zip")
