"""The Distracting Control Suite's colours, camera and sky."""

import cv2
import numpy as np
import pytest
from conftest import flat

import envs
from envs import UserError, make_env
from envs.data.sets import DAVIS_TRAINING_SPLIT
from envs.dmcgb.distracting import DriftingCamera


def write_davis(data, clips):
    for name, blue in clips.items():
        (folder := data / "DAVIS/JPEGImages/480p" / name).mkdir(parents=True)
        for frame in range(3):
            cv2.imwrite(str(folder / f"{frame:05}.jpg"), flat((blue, 100 * frame, 0), 48, 85))


@pytest.fixture
def small_skies(data):
    """A generated clip of the sky's size takes a second to make."""
    for name, noise in zip(DAVIS_TRAINING_SPLIT, np.random.default_rng(0).random((8, 3, 48, 48, 3)), strict=False):
        (folder := data / "DAVIS/JPEGImages/480p" / name).mkdir(parents=True)
        for index, frame in enumerate(noise):
            cv2.imwrite(str(folder / f"{index}.jpg"), (255 * frame).astype(np.uint8))


def test_the_sky_is_a_davis_clip_that_plays_back_and_forth(data):
    write_davis(data, {"bear": 250, "bmx-bumps": 120, "boat": 0})
    with make_env("cartpole_balance", "distracting_0.025", fast_render=True) as env:
        assert envs.data_label(env) == "official"
        starts = [env.reset() for _ in range(8)]
        greens = [round(env.step(np.zeros(1))[0]["pixels"][-2, 2, 42] / 100) for _ in range(8)]
    assert {info["clip"] for _, info in starts} == {"bear", "bmx-bumps"}
    for obs, info in starts:
        assert abs(int(obs["pixels"][-1, 2, 42]) - {"bear": 250, "bmx-bumps": 120}[info["clip"]]) < 5
    assert set(np.abs(np.diff(greens))) == {1} and set(greens) == {0, 1, 2}


def test_a_missing_davis_clip_is_an_error(data):
    write_davis(data, {"bear": 0, "bmx-bumps": 0})
    with pytest.raises(UserError, match=r"boat is not a folder.*download davis"):
        make_env("cartpole_balance", "distracting_0.1")


def test_a_frame_looks_the_same_at_odd_and_even_action_repeats(small_skies):
    frames = []
    for repeat in 1, 3, 6:
        with make_env("walker_walk", "distracting_0.2", action_repeat=repeat, fast_render=True) as env:
            env.reset()
            frames.append([env.step(np.ones(6))[0]["pixels"][-3:] for _ in range(6 // repeat)])
    assert np.array_equal(frames[0][2], frames[1][0])  # frame 3
    assert np.array_equal(frames[0][5], frames[1][1]) and np.array_equal(frames[0][5], frames[2][0])


def test_the_camera_is_never_the_default_one_and_colours_stay_in_bounds(small_skies):
    with make_env("cartpole_balance", "distracting_0.2", action_repeat=1, fast_render=True) as env:
        env.reset()
        physics, colors = env.unwrapped.physics, []
        for _ in range(4):
            red, _, blue = env.step(np.zeros(1))[0]["pixels"][-3:].astype(int)
            colors.append(physics.named.model.mat_rgba["self"][:3].copy())
            distracted = physics.render(84, 84, camera_id=0).transpose(2, 0, 1)  # same colours and sky, default pose
            assert (distracted[0] != red).mean() > 0.5 and (distracted[2] != blue).mean() > 0.5
        assert physics.named.model.mat_rgba["grid", "a"] == pytest.approx(0.3)
    assert np.abs(np.array(colors) - (0.7, 0.5, 0.3)).max() <= 0.2 + 1e-6
    assert [not np.array_equal(colors[k], colors[k + 1]) for k in range(3)] == [True, False, True]  # every 2nd frame


@pytest.mark.parametrize("task", ["cartpole_balance", "walker_walk", "reacher_easy"])
def test_the_camera_keeps_to_its_bounds_and_its_aim(task):
    with make_env(task, pixels=False) as env:
        env.reset()
        data, s = env.unwrapped.physics.data, 0.3
        origin = data.subtree_com[1] if task == "walker_walk" else np.zeros(3)
        default, axis = data.cam_xpos[0], -data.cam_xmat[0].reshape(3, 3)[:, 2]
        radius, target = (
            np.linalg.norm(default - origin),
            default + axis * np.linalg.norm(default - data.subtree_com[1]),
        )
        camera, positions = DriftingCamera(env.unwrapped, s, np.random.default_rng(0)), []
        for _ in range(300):
            camera.advance()
            position, matrix = camera.pose()
            matrix, sight = matrix.reshape(3, 3), target - position
            assert np.allclose(matrix @ matrix.T, np.eye(3)) and np.linalg.det(matrix) > 0
            assert np.allclose(-matrix[:, 2], sight / np.linalg.norm(sight))
            assert 1 - 0.5 * s - 1e-9 <= np.linalg.norm(position - origin) / radius <= 1 + 1.5 * s + 1e-9
            assert abs(camera.roll) <= s * np.pi / 2 and position[2] >= origin[2] - 1e-9
            positions.append(position)
    speeds = np.linalg.norm(np.diff(positions, axis=0), axis=1)
    assert speeds.mean() > 0.1 * s * radius / 4 and speeds.max() <= 0.4 * s * radius / 4 * 1.05
