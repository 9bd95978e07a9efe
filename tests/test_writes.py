"""Every write is whole, and is the writer's own."""

import contextlib
import resource
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from conftest import ROOT

from envs import UserError, files, films, panels
from envs.__main__ import preview
from fovea import archive, evaluate, outputs, shrink
from fovea.check import command as check
from fovea.report import command as report
from fovea.show import command as show

PAGE = "My own words.\n\n<!-- report.py run --compact -->\n<!-- end of report -->\n\nAnd more of them.\n"
SHIPPED = ROOT / "fovea/policies/walker_walk.pt2"
NOISE = np.random.default_rng(0).integers(256, size=(6, 16, 16, 3), dtype=np.uint8)


@pytest.fixture
def run():
    """A finished run's folder, with no policy in it."""
    (folder := Path("run")).mkdir()
    config = {"algo": "toy", "env": "walker_walk", "seed": 0, "preset": "quick", "eval_modes": ["train"], "code": []}
    files.write_json(folder / "config.json", {"format": files.FORMAT, **config})
    score = {"returns": [1.0], "successes": [], "data": "simulator"}
    files.write_json(folder / "results.json", {"format": files.FORMAT, "eval": {"train": score, "video_easy": score}})
    curves = {"charts/episodic_return": {"steps": [1, 2], "values": [1, 2]}}
    files.write_json(folder / "curves.json", {"format": files.FORMAT, "curves": curves})
    return folder


@contextlib.contextmanager
def room_for(size):
    """No file may grow past so many bytes, as on a disk that fills up."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def contents():
    return {file: file.read_bytes() for file in Path().rglob("*") if file.is_file()}


@pytest.mark.parametrize("second", ["a", "b"])
def test_two_writers_in_one_folder_each_write_their_own(second):
    with files.replacing(Path("a")) as slow:
        slow.write(b"slow")
        files.write_bytes(Path(second), b"quick")
        assert Path(second).read_bytes() == b"quick"
    assert contents() == {Path(second): b"quick"} | {Path("a"): b"slow"}


def test_an_interrupted_write_leaves_no_draft():
    with pytest.raises(KeyboardInterrupt), files.replacing(Path("a")):
        raise KeyboardInterrupt
    assert not contents()


KILLED = """
import os, pathlib
from envs import files

with files.replacing(pathlib.Path("run/checkpoint.pt")) as one, files.replacing(pathlib.Path("run/replay_0.pt")):
    one.write(b"half")
    one.flush()
    os._exit(0)
"""


def test_a_killed_writers_drafts_go_with_the_next_lock_and_a_live_ones_stays():
    Path("run").mkdir()
    Path("run/checkpoint.pt").write_bytes(b"whole")
    subprocess.run([sys.executable, "-c", KILLED], check=True, timeout=100)
    with files.replacing(Path("run/show.gif")):
        files.lock(Path("run")).release()
    assert {file.name for file in contents()} - {".lock"} == {"checkpoint.pt", "show.gif"}
    assert Path("run/checkpoint.pt").read_bytes() == b"whole"


@pytest.mark.parametrize("missing", [1.0, 0.5, 0.02])
def test_a_film_that_is_cut_short_is_an_error_and_the_earlier_one_stays(missing):
    films.write(Path("film.mp4"), NOISE)
    before = contents()
    room = round((1 - missing) * len(before[Path("film.mp4")]))
    with room_for(room), pytest.raises(UserError, match="space"):
        films.write(Path("film.mp4"), NOISE)
    assert contents() == before


WRITERS = {
    "panel": lambda: panels.write(Path("panel.png"), [NOISE.transpose(0, 3, 1, 2) / 255]),
    "preview": lambda: preview("cartpole_swingup", modes=("train",)),
    "latex": lambda: report.cli(["run", "--latex", "table.tex"]),
    "csv": lambda: report.cli(["run", "--csv", "table.csv"]),
    "plot": lambda: report.cli(["run", "--plot", "curves.png"]),
    "page": lambda: report.cli(["--refresh", "page.md"]),
    "archive": lambda: archive.cli(["run", "copy"]),
    "shrink": lambda: shrink.shrink(SHIPPED, Path("small.pt2")),
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_full_disk_damages_no_earlier_file(run, name, capsys):
    Path("page.md").write_text(PAGE)
    WRITERS[name]()
    before = contents()
    with room_for(50), pytest.raises(UserError, match="Could not write"):
        WRITERS[name]()
    assert contents() == before


def test_a_refreshed_page_keeps_its_link_its_permissions_and_its_line_endings(run):
    (page := Path("page.md")).write_text(PAGE, newline="\r\n")
    page.chmod(0o600)
    Path("link.md").symlink_to(page)
    report.cli(["--refresh", "link.md"])
    assert Path("link.md").is_symlink() and page.stat().st_mode & 0o777 == 0o600
    text = page.read_bytes()
    assert b"toy quick" in text and text.count(b"\r\n") == text.count(b"\n")


@pytest.mark.parametrize(
    "command",
    [
        lambda: evaluate.cli(["walker_walk", "--out", "run/timing.json"]),
        lambda: show.cli(["walker_walk", "--out", "run/train.mp4"]),
        lambda: show.cli(["walker_walk", "--out", "run/panel.png"]),
        lambda: report.cli(["run", "--csv", "run/results.json"]),
        lambda: report.cli(["run", "--latex", "run/expert.pt2"]),
        lambda: report.cli(["run", "--plot", "run/masks.png"]),
        lambda: check.cli(["--device", "cpu", "--out", "run/config.json"]),
        lambda: shrink.shrink(SHIPPED, Path("run/policy.pt2")),
        lambda: preview("cartpole_swingup", Path("run/panel.png")),
    ],
)
def test_no_output_flag_replaces_a_runs_own_file(run, command):
    before = contents()
    with pytest.raises(UserError, match="belongs to a run"):
        command()
    assert contents() == before


def test_a_runs_files_are_known_by_any_path_and_others_may_lie_beside_them(run):
    Path("link.json").symlink_to("run/results.json")
    for name in "link.json", "new/../run/mask.pt2", "run/Results.json", "run/replay/0.pt", "run/video_easy.mp4":
        with pytest.raises(UserError, match="belongs to a run"):
            outputs.prepare(Path(name))
    for name in "run/show.mp4", "run/scores.json", "run/policy.onnx", "results.json":
        assert outputs.prepare(Path(name)) == Path(name)
