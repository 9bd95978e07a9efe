"""The tasks and their visual modes, on the real simulator."""

import ast
import colorsys
import functools
import graphlib
import os
import subprocess
import sys
from fractions import Fraction

import cv2
import numpy as np
import pytest
import torch
from conftest import ROOT, flat, write_video
from gymnasium.utils.env_checker import check_env

import envs
from envs import UserError, make_env
from envs.data import generated
from envs.data.videos import read_video
from envs.dmcgb.looks import chroma_key


def rollout(env, steps=2, seed=3):
    """The observations and rewards of a fixed series of actions."""
    actions = np.random.default_rng(0).uniform(-1, 1, (steps, *env.action_space.shape)).astype(np.float32)
    return [(env.reset(seed=seed)[0], 0.0)] + [env.step(action)[:2] for action in actions]


def newest(obs):
    return obs["pixels"][-3:].transpose(1, 2, 0)


def test_no_modules_import_each_other_in_a_circle():
    files = {".".join(file.relative_to(ROOT).with_suffix("").parts): file for file in ROOT.glob("envs/**/*.py")}
    files = {name.removesuffix(".__init__"): file for name, file in files.items()}

    def imported(file):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                names = (f"{node.module}.{alias.name}" for alias in node.names)
                yield from (name if name in files else node.module for name in names)

    graph = {name: set(imported(file)) for name, file in files.items()}
    assert "envs.making" in graph["envs.vector"]
    graphlib.TopologicalSorter(graph).prepare()  # its error lists the circle


def test_train_mode_is_dm_controls_own():
    with make_env("walker_walk", action_repeat=2) as env:
        from dm_control import suite

        theirs = suite.load("walker", "walk", task_kwargs={"random": 7})
        theirs.reset()
        frames, action = [theirs.physics.render(84, 84, camera_id=0)] * 2, np.full(6, 0.5, np.float32)
        steps = [theirs.step(action) for _ in range(2)]
        frames.append(theirs.physics.render(84, 84, camera_id=0))
        theirs.physics.free()
        env.reset(seed=7)
        obs, reward, *_ = env.step(action)
    assert obs["pixels"].dtype == np.uint8
    assert np.array_equal(obs["pixels"], np.concatenate(frames, axis=2).transpose(2, 0, 1))
    parts = [np.ravel(steps[-1].observation[name]) for name in ("orientations", "height", "velocity")]
    assert np.array_equal(obs["state"], np.concatenate(parts).astype(np.float32))
    assert reward == steps[0].reward + steps[1].reward


@pytest.mark.parametrize("mode", ["color_easy", "color_hard", "video_easy", "video_hard", "distracting_0.2"])
def test_a_mode_changes_pixels_only_and_is_seeded(mode, monkeypatch):
    monkeypatch.setattr(generated, "clip", functools.partial(generated.clip, length=5))  # for speed
    with make_env("finger_spin", fast_render=True) as plain, make_env("finger_spin", mode, fast_render=True) as env:
        before, after, again = rollout(plain), rollout(env), rollout(env)
        assert envs.data_label(env) == "generated"
    for (a, reward_a), (b, reward_b), (c, _) in zip(before, after, again, strict=True):
        assert np.array_equal(a["state"], b["state"]) and reward_a == reward_b
        assert (a["pixels"] != b["pixels"]).mean() > 0.3
        assert np.array_equal(b["pixels"], c["pixels"])


def test_later_episodes_start_alike_in_every_mode():
    with make_env("reacher_easy", pixels=False) as plain, make_env("reacher_easy", "color_hard") as env:
        starts = [(plain.reset()[0]["state"], env.reset()[0]["state"]) for _ in range(2)]
    assert all(np.array_equal(a, b) for a, b in starts)
    assert not np.array_equal(starts[0][0], starts[1][0])


def test_interleaved_environments_render_as_each_does_alone():
    kinds = [("cartpole_swingup", "color_hard"), ("walker_walk", "video_hard")]

    def frames(env):
        yield env.reset(seed=1)[0]["pixels"]
        yield env.step(np.ones(env.action_space.shape))[0]["pixels"]
        yield env.reset()[0]["pixels"]

    alone = []
    for kind in kinds:
        with make_env(*kind, fast_render=True) as env:
            alone.append(list(frames(env)))
    with make_env(*kinds[0], fast_render=True) as first, make_env(*kinds[1], fast_render=True) as second:
        together = list(zip(frames(first), frames(second), strict=True))
    assert np.array_equal(np.array(together).swapaxes(0, 1), np.array(alone))


def test_recolouring_equals_compiling_edited_assets():
    with make_env("cartpole_balance", "color_hard") as env:
        from dm_control import mujoco
        from dm_control.suite import cartpole

        colors = {
            "grid_rgb1": (0.5, 0, 0.2),
            "grid_rgb2": (0.6, 0.1, 0.3),
            "self_rgb": (0, 1, 0.4),
            "skybox_rgb": (1, 0.9, 0),
        }
        env.get_wrapper_attr("table").entries = [colors]
        ours = newest(env.reset()[0])
        xml, assets = cartpole.get_model_and_assets()
        edits = {
            b'rgb1=".1 .2 .3" rgb2=".2 .3 .4"': b'rgb1=".5 0 .2" rgb2=".6 .1 .3"',
            b'"self" rgba=".7 .5 .3 1"': b'"self" rgba="0 1 .4 1"',
            b'rgb1=".4 .6 .8"': b'rgb1="1 .9 0"',
        }
        for old, new in edits.items():
            assets = {name: text.replace(old, new) for name, text in assets.items()}
        physics = mujoco.Physics.from_xml_string(xml, assets)
        with physics.reset_context():
            physics.data.qpos[:] = env.unwrapped.physics.data.qpos
        theirs = physics.render(84, 84, camera_id=0)
        physics.free()
    assert np.array_equal(ours, theirs)


def test_the_key_follows_its_rule_pixel_by_pixel():
    on_bounds = [(60, 180, 0), (0, 110, 120), (175, 255, 175), (0, 70, 0), (61, 180, 0), (0, 109, 120), (176, 255, 176)]
    pixels = np.concatenate(
        [on_bounds, [(0, 69, 0), (0, 0, 0)], np.random.default_rng(0).integers(256, size=(20_000, 3))]
    )

    def rule(rgb):
        hue, saturation, value = colorsys.rgb_to_hsv(*(Fraction(int(channel), 255) for channel in rgb))
        return 100 <= round(360 * hue, 9) <= 185 and saturation >= Fraction(80, 255) and value >= Fraction(70, 255)

    key = chroma_key(pixels.astype(np.uint8)[None])[0]
    assert key[:9].tolist() == [True] * 4 + [False] * 5
    assert key.tolist() == [rule(rgb) for rgb in pixels]


@pytest.mark.parametrize(("mode", "low", "high"), [("video_easy", 0.6, 0.7), ("video_hard", 0.97, 0.995)])
def test_clips_play_in_the_benchmarks_order_a_frame_a_step(tmp_path, mode, low, high):
    for number, size, fps in (0, (32, 32), 25), (2, (10, 200), 60), (10, (300, 40), 5):
        write_video(
            tmp_path / f"mine/clip {number}.AVI", [flat((200, number, frame), *size) for frame in range(3)], fps
        )
    (tmp_path / "mine/._clip 0.AVI").write_text("resource fork")
    with make_env("cartpole_balance", mode, action_repeat=4, fast_render=True, video_dir=tmp_path / "mine") as env:
        frames = [newest(obs) for obs, _ in rollout(env, steps=4)]
        assert [frame[0, 0].tolist() for frame in frames] == [[200, 2, index] for index in (0, 1, 2, 0, 1)]
        assert [newest(env.reset()[0])[0, 0, 1] for _ in range(3)] == [10, 0, 2]
        assert envs.data_label(env) == "folder mine (3 clips)"
    assert low < (frames[0] == (200, 2, 0)).all(axis=2).mean() < high  # the benchmark replaces 0.65 and 0.985


def test_clips_are_resized_as_torch_interpolates(tmp_path):
    frame = np.random.default_rng(0).integers(256, size=(100, 220, 3), dtype=np.uint8)
    write_video(tmp_path / "clip.avi", [frame])
    wanted = torch.nn.functional.interpolate(torch.tensor(frame).permute(2, 0, 1)[None].double(), 84, mode="bilinear")
    error = wanted[0].permute(1, 2, 0).numpy() - read_video(str(tmp_path / "clip.avi"), 84)[0]
    assert error.min() > -0.01 and error.max() < 1.01 and 0.45 < error.mean() < 0.55  # truncated, not rounded


@pytest.mark.filterwarnings("ignore:.*(unwrapped|infinity|Box observation)")
def test_gymnasiums_checker_passes():
    with make_env("cartpole_swingup", "video_hard", fast_render=True) as env:
        check_env(env, skip_render_check=True, skip_close_check=True)


@pytest.mark.parametrize("task", ["cheetah_run", "lqr_lqr_2_1", "quadruped_walk"])
def test_an_episode_is_truncated_after_1000_frames(task):
    with make_env(task, action_repeat=300, pixels=False) as env:
        assert env.action_space.high.max() == 1 and env.action_space.low.min() == -1
        env.reset()
        ends = [env.step(np.zeros(env.action_space.shape))[2:4] for _ in range(4)]
    assert ends == [(False, False)] * 3 + [(False, True)]


def test_segmentation_finds_the_robot_and_not_the_floor():
    with make_env("walker_walk") as env:
        frame, mask = newest(env.reset()[0]).astype(int), env.unwrapped.segment()
    orange = frame[..., 0] > frame[..., 2] + 30
    assert (mask & orange).sum() / (mask | orange).sum() > 0.75


def python(code, **environ):
    environ = {**{name: value for name, value in os.environ.items() if name != "MUJOCO_GL"}, **environ}
    environ.pop("PYOPENGL_PLATFORM", None)
    return subprocess.run([sys.executable, *code], env=environ, capture_output=True, text=True)


def test_states_need_neither_torch_nor_gl():
    code = "import envs, sys; envs.make_env('cup_catch', 'video_hard', pixels=False).reset()"
    code += "; print('torch' in sys.modules)"
    assert python(["-c", code], MUJOCO_GL="disable").stdout == "False\n"


def test_a_back_end_is_found_even_after_dm_control_was_imported():
    code = "import envs; envs.make_env('cup_catch', pixels=False)"
    code += "; print(envs.make_env('cup_catch').reset()[0]['pixels'].any())"
    done = python(["-c", code])
    assert (done.stdout, done.returncode) == ("True\n", 0) and "Traceback" not in done.stderr


@pytest.mark.parametrize("backend", ["disable", "vulkan"])
def test_a_back_end_that_is_set_is_respected(backend):
    done = python(["-m", "envs", "preview", "cup_catch"], MUJOCO_GL=backend)
    assert done.returncode == 1 and done.stderr.startswith(f"error: MUJOCO_GL={backend} cannot render")
    assert len(done.stderr.splitlines()) == 1


def test_without_any_back_end_the_package_is_named(monkeypatch):
    monkeypatch.delenv("MUJOCO_GL", raising=False)
    monkeypatch.setattr(envs.gl, "PROBE", "raise SystemExit(1)")
    with pytest.raises(UserError, match="apt install libegl1"):
        envs.gl.renderer.__wrapped__()


def test_preview_draws_a_column_a_mode():
    from envs.__main__ import preview

    preview("Cup-Catch", modes=("train", "video_hard"))
    sheet = cv2.imread("ball_in_cup_catch.png")
    assert sheet.shape == (376, 340, 3) and (sheet[40:, :170] != sheet[40:, 170:]).mean() > 0.8


@pytest.mark.parametrize("name", ["walker-walk", "Walker_Walk", " walker walk"])
def test_spellings_of_a_task(name):
    assert envs.find_task(name).name == "walker_walk"


@pytest.mark.parametrize(
    ("task", "mode", "message"),
    [
        ("walker_wlak", "train", "Did you mean walker_walk"),
        ("walker_walk", "video_hrad", "Did you mean video_hard"),
        ("walker_walk", "distracting_0", "Unknown mode"),
        ("walker_walk", "test1", "belongs to RMDB"),
    ],
)
def test_unknown_names(task, mode, message):
    with pytest.raises(UserError, match=message):
        make_env(task, mode)
