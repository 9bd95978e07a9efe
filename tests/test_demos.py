"""The readers of demonstrations, and `fovea record`."""

import itertools
import json
import shutil
import signal
from pathlib import Path

import demo_sets as sets
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from conftest import ROOT

from envs import UserError
from envs.demos import open_demos, scoring, writer
from envs.demos.rig import Rig
from fovea import record

STEPS = [(episode, step) for episode, length in enumerate(sets.LENGTHS) for step in range(length)]
WRIST_1 = "videos/chunk-000/observation.images.wrist/episode_000001.mp4"
TABLE_1 = "data/chunk-000/episode_000001.parquet"
START = "videos/observation.images.top/from_timestamp"
REACH = f"{ROOT}/docs/examples/rmdb_controllers.py:reach"


def all_frames(path, **options):
    demos = open_demos(path, 16, **options)
    demos.decode()
    return demos.frames(np.arange(len(demos.action))).astype(int)


def snapshot(root):
    return {file: (file.read_bytes(), file.stat().st_mtime_ns) for file in root.rglob("*") if file.is_file()}


@pytest.mark.parametrize("write", sets.FORMATS)
def test_each_format_gives_each_steps_own_frames_and_numbers_and_is_left_unchanged(write):
    path = write(Path("my démos [v1]"))
    before = snapshot(Path("my démos [v1]"))
    demos = open_demos(path, 16)
    assert demos.cameras == ["top", "wrist"] and demos.shapes == [(48, 64)] * 2 and "partial" not in str(demos)
    assert demos.state.tolist() == np.concatenate([sets.state(episode) for episode in range(3)]).tolist()
    assert demos.action.tolist() == np.concatenate([sets.action(episode) for episode in range(3)]).tolist()
    assert demos.ends.tolist() == [5] * 5 + [12] * 7 + [16] * 4
    frames = all_frames(path)
    wanted = [[sets.colour(*step, camera) for camera in (0, 1)] for step in STEPS]
    assert np.abs(frames[..., 8, 12] - wanted).max() <= 8  # neighbouring steps are 28 apart
    assert frames[..., 8, 0].min() > 240
    assert snapshot(Path("my démos [v1]")) == before


@pytest.mark.parametrize("write", [sets.lerobot3, sets.aloha, sets.robomimic])
def test_flags_choose_cameras_crops_and_the_order_of_colours(write):
    path = write(Path("set"))
    frames = all_frames(path, cameras=("wrist", "top"), crops=("wrist=10x20+0+4",), bgr=True)
    assert frames[:, 0].min() > 240
    assert np.abs(frames[0, 1, :, 8, 12] - sets.colour(0, 0, 0)[::-1]).max() <= 8
    assert open_demos(path, 16, crops=("top=square",)).boxes == [(8, 0, 56, 48), (0, 0, 64, 48)]


def test_the_state_is_the_joints_unless_keys_are_given():
    assert open_demos(sets.aloha(Path("a")), 16, state_keys=("qpos", "qvel")).state[1].tolist()[::3] == [1, 2]
    file = sets.robomimic(Path("r"))
    with h5py.File(file, "a") as content:
        for demo in content["data"].values():
            demo["obs/robot0_joint_pos"] = np.zeros((len(demo["actions"]), 7))
    assert open_demos(file.parent, 16).source.state_keys == ["robot0_gripper_qpos", "robot0_joint_pos"]


@pytest.mark.parametrize(
    ("write", "file", "pointer", "lengths", "said"),
    [
        (sets.lerobot2, TABLE_1, False, [5, 4], "episode 1 is not downloaded"),
        (sets.lerobot2, WRIST_1, False, [5, 4], "episode 1 lacks the camera wrist"),
        (sets.lerobot2, WRIST_1, True, [5, 4], "episode 1 lacks the camera wrist"),
        (sets.lerobot3, "data/chunk-000/file-000.parquet", False, [4], "episode 0 is not downloaded"),
        (sets.aloha, "episode_9.hdf5", False, [5, 4], "episode_9 is missing"),
        (sets.aloha, "episode_9.hdf5", True, [5, 4], "episode_9.hdf5 is not downloaded"),
    ],
)
def test_a_partial_download_gives_what_is_there_and_says_so(write, file, pointer, lengths, said):
    root = write(Path("set"))
    (root / file).unlink()
    if pointer:
        (root / file).write_text("version https://git-lfs.github.com/spec/v1\n")
    demos = open_demos(root, 16)
    assert np.diff(demos.starts).tolist() == lengths
    assert "The set is partial" in str(demos) and said in str(demos)


def edit_table(root, key, change):
    table = pq.read_table(root / TABLE_1).to_pydict()
    pq.write_table(pa.table(table | {key: change(table[key])}), root / TABLE_1)


def edit_entries(root, key, values):
    file = root / "meta/episodes/chunk-000/file-000.parquet"
    table = pq.read_table(file).to_pydict() | {key: values}
    pq.write_table(pa.table({name: column[: len(values)] for name, column in table.items()}), file)


def edit_hdf5(file, key, change):
    with h5py.File(file, "a") as content:
        values = content[key][:]
        del content[key]
        if change:
            content[key] = change(values)


def with_nan(values):
    values = np.array(values)
    values[3, 1] = np.nan
    return values.tolist()


def cut(file):
    file.write_bytes(file.read_bytes()[:300])


def in_aloha(key, change=None):
    return sets.aloha, lambda root: edit_hdf5(root / "episode_9.hdf5", key, change)


def in_robomimic(key, change=None):
    return sets.robomimic, lambda file: edit_hdf5(file, f"data/demo_9/{key}", change)


def short_video(write, file, length):
    return write, lambda root: sets.write_video(root / file, sets.frames(1, 1, length))


@pytest.mark.parametrize(
    ("write", "damage", "message"),
    [
        (*short_video(sets.lerobot2, WRIST_1, 6), "episode 1's camera wrist ends after 6 of its table's 7"),
        (*short_video(sets.lerobot3, "videos/observation.images.top/chunk-000/file-000.mp4", 8), "episode 1's.* 3 of"),
        (sets.lerobot2, lambda root: cut(root / WRIST_1), "episode 1's camera wrist, cannot be read"),
        (sets.lerobot2, lambda root: cut(root / TABLE_1), "episode 1, cannot be read"),
        (sets.lerobot2, lambda root: cut(root / "meta/info.json"), "info.json cannot be read"),
        (sets.lerobot2, lambda root: edit_table(root, "action", with_nan), "episode 1 has a NaN in action at step 3"),
        (sets.lerobot2, lambda root: edit_table(root, "action", lambda a: [None, *a[1:]]), "episode 1 has missing"),
        (sets.lerobot2, lambda root: shutil.rmtree(root / "videos"), "No episode is whole: episode . lacks the camera"),
        (sets.lerobot2, lambda root: (root / "meta/episodes.jsonl").unlink(), "no table of episodes"),
        (sets.lerobot2, lambda root: edit_table(root, "timestamp", np.zeros_like), "episode 1 has timestamps that"),
        (sets.lerobot3, lambda root: edit_entries(root, START, [0, 0.1, 0.4]), "episode 0's camera top runs into"),
        (*in_aloha("observations/images/wrist"), "no camera 'wrist' in episode_9.hdf5"),
        (*in_aloha("observations/qpos", with_nan), "episode_9.hdf5 has a NaN in qpos at step 3"),
        (*in_aloha("observations/images/top", lambda x: x[:-1]), "episode_9.hdf5 has 6 steps of top and 7"),
        (*in_aloha("observations/images/top", lambda x: x[:, :32]), r"size \(32, 64\) in episode_9.hdf5"),
        (*in_aloha("observations/images/top", lambda x: x / 255), "episode_9.hdf5 has float64"),
        (*in_aloha("action", lambda x: x[:, :1]), "action has the size 1 in episode_9.hdf5"),
        (sets.aloha, lambda root: cut(root / "episode_9.hdf5"), "episode_9.hdf5 cannot be read"),
        (*in_robomimic("obs/wrist_image"), "no camera 'wrist_image' in demo_9"),
        (*in_robomimic("actions", with_nan), "demo_9 has a NaN in actions at step 3"),
    ],
)
def test_a_fault_is_named_with_its_episode_before_any_decoding(write, damage, message):
    path = write(Path("set"))
    damage(path)
    with pytest.raises(UserError, match=message):
        open_demos(path, 16)


@pytest.mark.parametrize(
    ("path", "options", "message"),
    [
        ("nowhere", {}, "nothing at nowhere"),
        ("set/videos", {}, "Give --data .*set"),
        (".", {}, "Give --data set"),
        ("data", {}, "no meta/info.json and no HDF5"),
        ("set", {"cameras": ("side",)}, "Choose from: top, wrist"),
        ("set", {"crops": ("top=1,2,3,4",)}, "Cannot read the crop"),
        ("set", {"crops": ("top=60x40+10+0",)}, "within 64x48"),
        ("set", {"crops": ("top=square", "top=9x9+0+0")}, "names the camera top twice"),
        ("set", {"skip_episodes": (1, 7)}, "no episode 7. .* from 0 to 2"),
        ("set", {"skip_episodes": (0, 1, 2)}, "no episode to read"),
        ("set", {"state_keys": ("effort",)}, "no state key 'effort'"),
    ],
)
def test_a_wrong_path_or_flag_says_what_to_give(path, options, message):
    sets.lerobot2(Path("set"))
    with pytest.raises(UserError, match=message):
        open_demos(path, 16, **options)


def test_a_frame_is_never_used_for_another_step_and_new_times_make_another_set(monkeypatch):
    root = sets.lerobot2(Path("set"))
    sets.write_video(root / WRIST_1, sets.frames(1, 1, 8))
    before, first = open_demos(root, 16, ("wrist",)).fingerprint, all_frames(root, cameras=("wrist",))
    edit_table(root, "timestamp", lambda times: np.add(times, 1 / 30))
    assert open_demos(root, 16, ("wrist",)).fingerprint != before
    assert (all_frames(root, cameras=("wrist",))[5:11] == first[6:12]).all()
    monkeypatch.setattr(sets, "FPS", 15)
    sets.write_video(root / WRIST_1, sets.frames(1, 1))
    with pytest.raises(UserError, match="episode 1's camera wrist has no frame for step 0"):
        all_frames(root, cameras=("wrist",))


def test_episodes_that_a_shared_table_lacks_are_named():
    edit_entries(root := sets.lerobot3(Path("set")), "length", [5, 7])
    assert "episode 2 is not in the table" in str(open_demos(root, 16))


@pytest.mark.parametrize(("write", "number"), [(sets.lerobot3, 1), (sets.aloha, 9), (sets.robomimic, 9)])
def test_an_episode_can_be_skipped(write, number):
    demos = open_demos(write(Path("set")), 16, skip_episodes=(number,))
    assert demos.state[:, 0].tolist() == [0, 1, 2, 3, 4, 200, 201, 202, 203] and "partial" not in str(demos)


def test_aloha_with_a_base_byte_strings_and_a_compressed_twin():
    root = sets.aloha_compressed(Path("all/task"))
    wanted = all_frames(root)
    sets.aloha(root / "twin")
    for file in root.glob("*.hdf5"):
        edit_hdf5(file, "observations/images/top", lambda rows: np.array([row.tobytes() for row in rows]))
        with h5py.File(file, "a") as content:
            content["base_action"] = np.ones((len(content["action"]), 2))
            content.move("observations/images/wrist", "observations/images/wrist_depth_cam")
    assert (all_frames(root) == wanted).all()
    assert open_demos(root, 16).description()["action_keys"] == ["action", "base_action"]
    assert open_demos(root, 16, action_keys=("action",)).action.shape == (16, 2)
    with pytest.raises(UserError, match="Give --data all/task"):
        open_demos("all", 16)


def test_a_set_as_a_mac_and_an_editor_leave_it_is_the_same_set():
    root = sets.lerobot2(Path("set"))
    clean = open_demos(root, 16).fingerprint
    for file in root.glob("meta/*"):
        file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    assert open_demos(root.rename("moved"), 16).fingerprint == clean
    assert open_demos(sets.aloha(Path("a")), 16).fingerprint != clean
    Path("a/._episode_8.hdf5").write_bytes(b"resource fork")
    assert len(open_demos("a", 16).action) == 16


def test_frames_are_decoded_once_and_again_after_an_edit_or_damage():
    root = sets.aloha(Path("set"))
    first = all_frames(root)
    kept = snapshot(Path("runs"))
    assert (all_frames(root) == first).all()
    assert all(snapshot(Path("runs"))[file] == kept[file] for file in kept if file.suffix == ".frames")
    assert {content[:8] for content, _ in kept.values()} == {(1).to_bytes(8, "little")}  # or stored caches are lost
    cut(next(Path("runs").rglob("*.frames")))
    edit_hdf5(root / "episode_10.hdf5", "observations/images/top", np.zeros_like)
    first[12:, 0] = 0
    assert (all_frames(root) == first).all()


def test_whole_episodes_are_held_out():
    demos = open_demos(sets.aloha(Path("set")), 16)
    training, held_out = demos.split(0.1)
    assert sorted([*training, *held_out]) == list(range(16)) and len(set(demos.episode[held_out])) == 1
    assert set(demos.episode[training]).isdisjoint(demos.episode[held_out])
    assert len(demos.split(0)[0]) == 16
    with pytest.raises(UserError, match="leaves none of 3 episodes"):
        demos.split(0.9)


def test_a_visual_change_depends_on_the_step_and_not_on_the_batch():
    frames = np.full((3, 2, 3, 32, 32), 120, np.uint8)
    assert (scoring.changed(frames, np.arange(3), "clean") == 120).all()
    for change in "lighting", "clutter":
        changed = scoring.changed(frames, np.arange(3), change)
        assert (changed[2:] == scoring.changed(frames[2:], np.array([2]), change)).all()
        assert (changed[0] != changed[1]).mean() > 0.05 and (frames == 120).all()


def test_a_recording_holds_what_the_simulator_showed_and_the_expert_did(monkeypatch):
    record.cli(["rmdb_reach", "--out", "set", "--episodes", "2", "--expert", REACH, "--image-size", "48"])
    demos = open_demos("set", 48)
    demos.decode()
    assert demos.cameras == ["front", "left", "right"] and demos.source.task["env"] == "rmdb_reach"
    statistics = json.loads(Path("set/meta/stats.json").read_text())["action"]
    for name in "min", "max", "mean", "std":
        assert statistics[name] == pytest.approx(getattr(demos.action, name)(axis=0), abs=1e-6)
    assert json.loads(Path("set/meta/info.json").read_text())["features"]["action"]["names"] == ["hand_x", "hand_y"]
    assert pq.read_schema("set/meta/tasks.parquet").pandas_metadata["index_columns"] == ["task"]  # lerobot's text
    with Rig("rmdb_reach", "train", 0, 1, 48) as rig:
        obs, _ = rig.reset(seed=int(np.random.default_rng(0).integers(2**31)))
        successes = []
        for step, frames in enumerate(demos.frames(np.arange(demos.starts[1]))):
            assert (obs["joints"] == demos.state[step]).all()
            assert np.abs(frames.transpose(0, 2, 3, 1).astype(int) - obs["frames"]).mean() < 5
            obs, *_, info = rig.step(demos.action[step])
            successes.append(info["success"])
    assert sum(successes) == 6 and np.abs(frames[1].astype(int) - frames[2]).mean() > 10
    with pytest.raises(UserError, match="set is not empty"):
        record.cli(["rmdb_reach", "--out", "set"])
    with pytest.raises(UserError, match="Cannot load the expert"):
        record.cli(["rmdb_reach", "--out", "other", "--expert", "nowhere:act"])
    assert not any(Path("other").iterdir())
    monkeypatch.chdir("other")
    record.cli(["rmdb_reach", "--out", ".", "--episodes", "1", "--expert", REACH, "--image-size", "16"])
    assert sorted(path.name for path in Path().iterdir()) == ["data", "meta", "videos"]


def fail(*_):
    raise OSError("No space left on device")


@pytest.mark.parametrize(
    ("owner", "name", "call", "trouble", "error"),
    [
        (record, "demonstrate", 3, lambda: signal.default_int_handler(signal.SIGINT, None), KeyboardInterrupt),
        (writer, "_encoded", 2, lambda: signal.raise_signal(signal.SIGINT), KeyboardInterrupt),
        (writer, "_encoded", 3, fail, OSError),
    ],
)
def test_a_stopped_recording_keeps_its_episodes(owner, name, call, trouble, error, monkeypatch, capsys):
    function, calls = getattr(owner, name), itertools.count(1)

    def troubled(*inputs):
        if next(calls) == call:
            trouble()
        return function(*inputs)

    monkeypatch.setattr(owner, name, troubled)
    with pytest.raises(error):
        record.cli(["rmdb_reach", "--out", "set", "--expert", REACH, "--image-size", "16", "--cameras", "front"])
    assert "Wrote set: 2 of 200 episodes" in capsys.readouterr().out
    demos = open_demos("set", 16)
    demos.decode()
    assert len(demos.source.recordings) == 2 and not demos.caveats()


def test_two_recordings_do_not_share_a_folder():
    task = {"format": 1, "env": "task"}
    first, second = (writer.Writer(Path("set"), 30, ["top"], ["a", "b", "c"], ["x", "y"], task) for _ in range(2))
    first.add(sets.frames(0, 0)[:, None], sets.state(0), sets.action(0))
    with pytest.raises(UserError, match="Another recording has begun"):
        second.add(sets.frames(1, 0)[:, None], sets.state(1), sets.action(1))
    assert (open_demos("set", 16).state == sets.state(0)).all()


@pytest.mark.parametrize(
    ("task", "cameras", "joints", "action"),
    [
        ("dogb_drawer", 3, 9, "robot:panda0_joint1"),
        ("ball_in_cup_catch", 2, 2, "x"),
        ("HalfCheetah-v5", 1, 6, "bthigh"),
    ],
)
def test_a_rig_tells_the_robots_joints_and_no_objects_place(task, cameras, joints, action):
    with Rig(task, "train", 0, 1, 48) as rig:
        rig.reset()
        obs, *_ = rig.step(rig.action_space.sample())
    assert rig.action_names[0] == action and len(set(rig.action_names)) == rig.action_space.shape[0]
    assert len(obs["frames"]) == cameras and obs["joints"].shape == (joints,)
    assert all(frame.shape == (48, 48, 3) and frame.std() > 5 for frame in obs["frames"])
