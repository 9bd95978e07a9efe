"""No score passes for another's in a report or a sweep: code, teacher, data, versions and files as people save them."""

import csv
import json
import shutil
import sys
from pathlib import Path

import cv2
import pytest
from conftest import flat, write_video
from test_report import log, only, show, write  # noqa: F401
from test_sweep import TOY, events, line

from envs import UserError, files, origins
from envs.data import sets
from fovea import archive, logs
from fovea.report import published
from fovea.sweep import command as sweep

# ruff: noqa: F811


def edit(folder, **changes):
    results = json.loads((folder / "results.json").read_text())
    (folder / "results.json").write_text(json.dumps(results | changes))


def score(returns, data, **more):
    return {"returns": returns, "successes": [], "data": data, **more}


def cells(tables):
    return {title.partition("data: ")[2]: table["toy quick"]["a"] for title, table in tables.items()}


def test_a_forks_run_from_before_a_flag_is_not_that_flags_arm(show):
    write([100], code=["0123456789ab"])
    write([300], young=False)
    present = origins.code_fingerprint("toy.py")
    text, tables = show()
    assert list(only(tables)) == ["toy quick, code=01234567", f"toy quick, code={present[:8]}, young=False"]
    assert "Trained before their script had young: runs/r00" in text
    assert "0123456789ab in runs/r00" in text


def test_our_own_scripts_seeds_are_pooled_across_upgrades_and_named(show):
    write([100], algo="svea", code=["unknown"])
    write([300], algo="svea", seed=1, code=["aa", "bb"])
    text, tables = show()
    assert [column["a"] for column in only(tables).values()] == ["200 ± 141 (n=2, 1 ep)"]
    assert "The code of svea differs: aa+bb in runs/r01; unknown in runs/r00." in text
    assert "changed during the training of runs/r01" in text


@pytest.mark.parametrize("other", [{"code": ["bb"]}, {"expert_sha1": "bb"}, {"overlay_sha1": "bb"}])
def test_one_seed_with_other_code_teacher_or_overlays_is_another_column(show, other):
    first = {"code": ["aa"], "expert_sha1": "aa", "overlay": "folder mine", "overlay_sha1": "aa"}
    write([100], algo="svea", **first)
    write([300], algo="svea", **first | other)
    assert [column["a"] for column in only(show()[1]).values()] == ["100 (n=1, 1 ep)", "300 (n=1, 1 ep)"]


@pytest.mark.parametrize("other", [{"code": ["bb"]}, {"teacher": "bb"}, {"overlay": "bb"}])
def test_so_it_is_in_format_1(show, other):
    first = {"code": ["aa"], "teacher": "aa", "overlay": "aa"}
    write([100], algo="svea", format=1, origin=first)
    write([300], algo="svea", format=1, origin=first | other)
    assert len(only(show()[1])) == 2


def test_the_two_versions_of_generated_pictures_are_not_pooled(show):
    write([100], format=1)
    write([200], format=1, seed=1, origin={"generator": 1})
    write([400], format=1, seed=2, origin={"generator": 2})
    assert {name: column["a"] for name, column in only(show()[1]).items()} == {
        "toy quick, num_envs=1, overlay=generated": "150 ± 71 (n=2, 1 ep)",
        "toy quick, num_envs=1, overlay=generated, version 2": "400 (n=1, 1 ep)",
    }


@pytest.mark.parametrize("flag", ["eval_noise", "mask_dir"])
def test_a_forks_flag_decides_whatever_its_name(show, flag):
    write([100], **{flag: "x"})
    write([300], seed=1, **{flag: "y"})
    assert len(only(show()[1])) == 2
    plain = {"env": "a", "preset": "quick", flag: "x"}
    assert sweep.folder_name(plain | {flag: "y"}, plain, 0) == f"a_quick_seed0_{flag}=y"


def test_the_tasks_own_camera_is_no_departure_and_the_first_releases_is(show):
    write([100], env="quadruped_walk", frame_stack=3, camera="y")
    write([300], env="quadruped_walk", frame_stack=3, seed=1)
    assert list(only(show()[1])) == ["toy quick, frame_stack=3", "toy quick, camera=0, frame_stack=3"]


def test_two_folders_of_one_name_are_not_pooled(show):
    label = "folder clips (4 clips)"
    for seed, content in enumerate(["aa", "bb", "aa"]):
        edit(write([0], seed=seed), eval={"video_hard": score([100 * seed], label, data_sha1=content)})
    assert cells(show()[1]) == {
        f"{label}, content aa": "100 ± 141 (n=2, 1 ep)",
        f"{label}, content bb": "100 (n=1, 1 ep)",
    }


def test_folders_that_were_not_fingerprinted_are_named_by_their_paths(show):
    write([1], data="folder clips (4 clips)", video_dir="cats/clips")
    write([1], data="folder clips (4 clips)", video_dir="dogs/clips", seed=1)
    assert "cats/clips in runs/r00; dogs/clips in runs/r01" in show()[0]


OFFICIAL = score([800] * 3, "official", data_sha1="aa")


@pytest.mark.parametrize(
    ("first", "later", "shown"),
    [
        (OFFICIAL, score([50], "generated"), {"official": "800 (n=1, 3 ep)", "generated": "50 (n=1, 1 ep)"}),
        (OFFICIAL, score([999], "official subset (1 of 3 clips)", data_sha1="aa"), {"official": "800 (n=1, 3 ep)"}),
        (OFFICIAL, score([700] * 3, "official", data_sha1="aa"), {"official": "700 (n=1, 3 ep)"}),
        (score([900] * 3, "generated"), OFFICIAL, {"official": "800 (n=1, 3 ep)"}),
    ],
)
def test_a_weaker_later_score_hides_nothing(show, first, later, shown):
    edit(write([0]), eval={"video_hard": later}, earlier=[{"mode": "video_hard", **first}])
    assert cells(show()[1]) == shown


def test_mixed_versions_and_renderers_are_noted_by_each_scores_own_origin(show):
    old = {"versions": {"mujoco": "3.1.0"}, "renderer": "osmesa"}
    edit(write([1]), **old)
    edit(second := write([1], seed=1), **old)
    assert "differs" not in show()[0]
    edit(
        second, eval={"video_hard": score([1], "official", origin={"versions": {"mujoco": "4.2.0"}, "renderer": "egl"})}
    )
    text = show()[0]
    assert (
        "mujoco 3.1.0 in runs/r00; mujoco 4.2.0 in runs/r01" in text and "egl in runs/r01; osmesa in runs/r00" in text
    )


def test_linked_runs_count_once_and_a_broken_link_is_named(show):
    write([100])
    write([300], seed=1).rename("elsewhere")
    for name, target in {"linked": "../elsewhere", "again": "r00", "loop": ".", "gone": "../unmounted"}.items():
        Path("runs", name).symlink_to(target)
    text, tables = show()
    assert only(tables) == {"toy quick": {"a": "200 ± 141 (n=2, 1 ep)"}}
    assert "runs/gone is a link to ../unmounted" in text and "twice" not in text


def test_a_long_name_keeps_what_tells_it_apart(show):
    write([100])
    for last in "xy":
        write([300], aug="z" * 55, lr=0.5, more=last)
    assert list(only(show()[1]))[1:] == ["toy quick, more=x and 2 more", "toy quick, more=y and 2 more"]


def test_the_reports_paths_may_start_with_a_tilde(show, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    log(write([100]), 1, {1: 1, 2: 2})
    show("~/runs", "--scripts", "~/toy.py", "--csv", "~/t.csv", "--latex", "~/t.tex", "--plot", "~/t.svg", script=False)
    assert all(Path(f"t.{suffix}").exists() for suffix in ("csv", "tex", "svg"))


def test_published_figures_survive_a_spreadsheet():
    rows = published.read()
    with Path("saved.csv").open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file, delimiter=";")
        writer.writerows([["My figures"], [*map(str.title, rows[0]), ""]])
        writer.writerows([*(row | {"mean": row["mean"].replace(".", ",")}).values(), ""] for row in rows)
        writer.writerows([[""] * 9, ["EAGLE", "Table 1", "Mine", "walker_walk", "train", "return", "", ""]])
    assert published.read(Path("saved.csv")) == rows


@pytest.mark.parametrize(
    ("row", "message"),
    [('a,b,c,d,e,f,"1,000",', "'1,000'"), ("a,b,c,d,e,f,n/a,", "'n/a'"), ("a,,c,d,e,f,1,", "no table")],
)
def test_a_doubtful_published_figure_is_refused_by_its_line(row, message):
    Path("p.csv").write_text(f"{','.join(published.COLUMNS)}\n\n{row}\n")
    with pytest.raises(UserError, match=f"line 3.*{message}"):
        published.read(Path("p.csv"))


def test_an_archived_run_is_small_and_is_still_drawn(show):
    log(folder := write([100]), 1, {step: 2 * step for step in range(1, 1001)})
    archive.main(archive.Args(folder, Path("runs/kept")))
    with pytest.raises(UserError, match="something other"):
        archive.main(archive.Args(write([1], lr=0.5), Path("runs/kept")))
    for other in Path("runs").glob("r0*"):
        shutil.rmtree(other)
    ((steps, values),) = logs.read_curves(Path("runs/kept")).values()
    assert len(steps) == 100 and values[[0, -1]].tolist() == [11, 1991]
    assert "No curves" not in show("--plot", "c.svg")[0] and Path("c.svg").exists()


@pytest.fixture
def fork(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    Path("my forks").mkdir()
    (file := Path("my forks/toy.py")).write_text(TOY)
    return file


def swept(text=""):
    """The folders that a sweep starts."""
    before = len(events("start"))
    assert sweep.main(line(text)) == 0
    return [row[1] for row in events("start")[before:]]


def test_a_sweep_trains_an_edited_fork_anew_and_keeps_the_old_run(fork):
    def swept_as(source):
        fork.write_text(source)
        return swept()

    assert swept_as(TOY) == ["a_quick_seed0"]
    assert swept_as(TOY + "# a comment\n") == []
    assert swept_as(TOY.replace("[1.0]", "[2.0]")) == ["a_quick_seed0_2"]
    assert swept_as(TOY.replace("[1.0]", "[2.0]")) == swept_as(TOY) == []


def test_a_run_of_the_first_release_is_kept_with_a_warning_until_its_fork_gains_a_flag(fork, capsys):
    swept()
    folder = Path("runs/sweep/toy/a_quick_seed0")
    config = files.read_json(folder / "config.json") | {"format": 1}
    files.write_json(folder / "sweep.json", {"format": 1, "code": config.pop("code")[0]})
    files.write_json(folder / "config.json", config)
    assert swept() == [] and not capsys.readouterr().err
    (folder / "sweep.json").unlink()
    assert swept() == [] and "does not record which version" in capsys.readouterr().err
    fork.write_text(TOY.replace('"act": ""', '"act": "", "cutout": 1'))
    assert swept("-- --cutout 1,0") == ["a_quick_seed0_2", "a_quick_seed0_cutout=0"]


def test_a_sweep_scores_again_when_real_data_has_arrived_and_not_when_it_goes(fork):
    stored = '**json.loads(pathlib.Path("source").read_text())'
    fork.write_text(TOY.replace('"data": "simulator"', stored))

    def swept_on_the_present_data():
        label, fingerprint = sets.current_source("video_hard")
        Path("source").write_text(json.dumps({"data": label, "data_sha1": fingerprint}))
        return swept("-- --eval-modes video_hard")

    assert swept_on_the_present_data() and not swept_on_the_present_data()
    write_video(Path("data/dmcgb/video_hard/clip.avi"), [flat((9, 9, 9))])
    assert swept_on_the_present_data() == ["a_quick_seed0"] and not swept_on_the_present_data()
    shutil.rmtree("data/dmcgb")
    assert not swept_on_the_present_data()


def test_a_sweep_scores_again_on_other_clips_and_not_on_the_same_ones_elsewhere(fork):
    flag = 'parser.add_argument("--video-dir", type=lambda text: None if text == "None" else text)'
    source = TOY.replace("args = parser", f"{flag}; args = parser")
    fork.write_text(source.replace('"data": "simulator"', '**json.loads(pathlib.Path("source").read_text())'))
    write_video(Path("cats/clip.avi"), [flat((9, 9, 9))])
    write_video(Path("dogs/clip.avi"), [flat((99, 9, 9))])
    shutil.copytree("cats", "moved")
    for name, started in ("cats", True), ("moved", False), ("dogs", True), (None, True):
        label, fingerprint = sets.current_source("video_hard", name)
        Path("source").write_text(json.dumps({"data": label, "data_sha1": fingerprint}))
        assert bool(swept("-- --eval-modes video_hard" + f" --video-dir {name}" * bool(name))) == started


def test_a_sweep_trains_anew_when_the_overlays_have_arrived(fork):
    fork.write_text(TOY.replace("**vars(args)", '"overlay": os.listdir("data") or "generated", **vars(args)'))
    swept()
    Path("data/places365").mkdir()
    assert swept() == ["a_quick_seed0_2"] and swept() == []


def test_a_sweep_too_large_to_list_is_refused(fork):
    values = ",".join(map(str, range(1000)))
    with pytest.raises(UserError, match="1,000,000,000 runs, and the limit is 10,000"):
        sweep.main(line(f"-- --lr {values} --act {values} --overlay-dir {values}"))


def test_demonstrations_are_pooled_by_their_content_and_never_by_their_path(show):
    def on(path, content, returns, seed, **changes):
        folder = write(returns, seed=seed, data_sha1=content, **changes)
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | {"data": path}))

    on("demos", "aa", [100], 0)
    on("moved", "aa", [300], 1)
    assert [column["a"] for column in only(show()[1]).values()] == ["200 ± 141 (n=2, 1 ep)"]
    on("demos", "bb", [900], 2)
    on("demos", "cc", [50], 0, algo="other")
    text, tables = show()
    assert only(tables)["toy quick, data=demos, content aa"]["a"] == "200 ± 141 (n=2, 1 ep)"
    assert only(tables)["toy quick, data=demos, content bb"]["a"] == "900 (n=1, 1 ep)"
    assert "The demonstrations at demos differ: aa in runs/r00; bb in runs/r02; cc in runs/r03." in text


def test_overlay_pictures_and_maskers_that_have_moved_are_the_same_ones(show):
    for seed, place in enumerate(["here", "there"]):
        write([100], seed=seed, overlay=f"folder {place}", overlay_sha1="aa", masker=place, masker_sha1="bb")
    assert [column["a"] for column in only(show()[1]).values()] == ["100 ± 0 (n=2, 1 ep)"]


def test_pads_published_score_stands_beside_its_adapted_one(show):
    def published_in():
        tables = show("--published", "PAD")[1]
        return [title.partition(":")[0] for title, table in tables.items() if "published" in " ".join(table)]

    write([100], env="walker_walk")
    assert published_in() == ["video_hard"]
    write([100], env="walker_walk", algo="pad", modes=("video_hard", "video_hard_adapted"))
    assert published_in() == ["video_hard_adapted"]


# What TOY needs to record its inputs as the real scripts do.
INPUTS = """
from types import SimpleNamespace

def open_data(args):
    return SimpleNamespace(fingerprint=pathlib.Path(args.data).read_text())

def inputs(args):
    if args.data:
        return {"data_sha1": open_data(args).fingerprint}
    from envs import load_pictures, origins
    from envs.own import experts
    if args.expert:
        return {"expert_sha1": experts.fingerprint(args.expert, 4)}
    if args.segmenter:
        return {"segmenter_sha1": origins.file_hash(pathlib.Path(args.segmenter))}
    return load_pictures(args.overlay_dir, 1, 8, 0)[1]
"""


@pytest.mark.parametrize(
    ("flag", "file"),
    [
        ("--data here/set", "set"),
        ("--segmenter here/mine.pt2", "mine.pt2"),
        ("--expert here/teacher.py:act", "teacher.py"),
        ("--overlay-dir here", "picture.png"),
    ],
)
def test_a_sweep_knows_what_a_run_learnt_from_by_its_content(fork, flag, file, monkeypatch):
    monkeypatch.setattr("sys.path", [*sys.path])
    source = TOY.replace('"act": ""', '"act": "", "data": "", "expert": "", "segmenter": ""')
    source = source.replace('not in "ab"', "is None").replace("args.env.lower()", "args.env")
    fork.write_text(INPUTS + source.replace("**vars(args)", "**vars(args), **inputs(args)"))
    Path("here").mkdir()

    def put(number):
        text = f"act = lambda state: [{number}]".encode()
        picture = cv2.imencode(".png", flat((number, 0, 0)))[1].tobytes()
        Path("here", file).write_bytes(picture if file.endswith(".png") else text)

    def started(flag):
        return swept(f"--envs InvertedPendulum-v5 -- {flag}")

    put(0)
    (first,) = started(flag)
    put(1)
    assert started(flag) == [f"{first}_2"]
    put(0)
    assert started(flag) == []
    if "overlay" not in flag:  # a script knows pictures by their folder's name as well
        Path("here").rename("there")
        assert started(flag.replace("here", "there")) == []
