"""Cameras, image sizes, and the visual modes of MuJoCo tasks outside DMC-GB."""

import gymnasium as gym
import mujoco
import numpy as np
import pytest
from gymnasium.envs.mujoco.inverted_pendulum_v5 import InvertedPendulumEnv

import envs
from envs import UserError, make_env
from envs.data import generated

GYMNASIUM = """Ant HalfCheetah Hopper Humanoid HumanoidStandup InvertedDoublePendulum InvertedPendulum Pusher Reacher
Swimmer Walker2d""".split()  # noqa: SIM905


def view(task, mode="train", **options):
    return make_env(task, mode, frame_stack=1, fast_render=True, **options)


def first_frame(task, mode="train", **options):
    with view(task, mode, **options) as env:
        return env.reset()[0]["pixels"].astype(int), env.get_wrapper_attr("segment")(), envs.data_label(env)


def test_a_camera_and_a_size_give_dm_controls_own_frames():
    with make_env("walker_walk", frame_stack=1, image_size=50, camera="back") as env:
        from dm_control import suite

        theirs = suite.load("walker", "walk", task_kwargs={"random": 0})
        theirs.reset()
        env.reset()
        for action in np.random.default_rng(0).uniform(-1, 1, (8, 6)):
            theirs.step(action)
            theirs.step(action)
            frame = env.step(action)[0]["pixels"].transpose(1, 2, 0)
            assert np.array_equal(frame, theirs.physics.render(50, 50, camera_id=1))
        theirs.physics.free()


@pytest.mark.parametrize("task", ["rmdb_reach", "dogb_drawer", "Reacher-v5"])
def test_any_task_takes_a_size(task):
    frame, robot, _ = first_frame(task, image_size=40)
    assert frame.shape == (3, 40, 40) and robot.shape == (40, 40) and robot.any()


def test_a_camera_is_a_name_or_an_index():
    default, by_name, by_index = (first_frame("Hopper-v5", camera=camera)[0] for camera in (None, "track", "0"))
    assert np.array_equal(by_name, by_index) and not np.array_equal(default, by_name)


@pytest.mark.parametrize(
    ("task", "options", "message"),
    [
        ("walker_walk", {"camera": "top"}, r"has: 0 \(side\), 1 \(back\)"),
        ("walker_walk", {"camera": -1}, "Unknown camera"),
        ("Hopper-v5", {"camera": 1}, r"has: 0 \(track\)"),
        ("walker_walk", {"image_size": 0}, "image size"),
        ("walker_walk", {"image_size": 64.5}, "whole number"),
    ],
)
def test_a_wrong_camera_or_size_is_refused(task, options, message):
    with pytest.raises(UserError, match=message):
        make_env(task, pixels=False, **options)


@pytest.mark.parametrize(("task", "pixels"), [("quadruped_walk", 200), ("dog_fetch", 400), ("lqr_lqr_2_1", 20)])
def test_the_default_camera_shows_the_robot(task, pixels):
    assert envs.find_task(task).camera and first_frame(task)[1].sum() > pixels


def test_distractions_move_the_chosen_camera_from_where_it_stands(monkeypatch):
    monkeypatch.setattr(generated, "clip", lambda seed, size: [np.zeros((size, size, 3), np.uint8)])  # for speed
    with view("quadruped_walk", "distracting_0.1") as env:
        env.reset()
        assert not np.array_equal(env.render(), env.unwrapped.render())
        drifted = env.get_wrapper_attr("camera").pose()[0]
        assert np.linalg.norm(drifted - env.unwrapped.physics.named.data.cam_xpos["y"]) < 1.5


@pytest.mark.parametrize("name", GYMNASIUM)
def test_gymnasiums_robots_are_whole_in_the_picture(name):
    robot = first_frame(f"{name}-v5")[1]
    assert robot.sum() > 100 and robot.sum() == robot[1:-1, 1:-1].sum()


def test_the_view_and_the_floor_follow_a_runner():
    with view("Hopper-v5") as env:
        env.reset()
        hopper = env.unwrapped
        near = env.render().astype(int)
        hopper.data.qpos[0] += 200  # a whole number of tiles
        mujoco.mj_forward(hopper.model, hopper.data)
        assert abs(env.render() - near).mean() < 3


def test_closing_one_environment_leaves_anothers_frames():
    with view("InvertedPendulum-v5") as training:
        before = training.reset(seed=0)[0]["pixels"]
        first_frame("InvertedPendulum-v5", "video_hard")
        assert before.any() and np.array_equal(training.reset(seed=0)[0]["pixels"], before)


@pytest.mark.parametrize("mode", ["color_hard", "video_hard"])
def test_a_mode_leaves_gymnasiums_states_and_rewards(mode):
    with view("Hopper-v5", mode) as env, gym.make("Hopper-v5") as theirs:
        for seed in 3, None:
            env.reset(seed=seed)
            theirs.reset(seed=seed)
            for action in np.random.default_rng(0).uniform(-1, 1, (3, 3)).astype(np.float32):
                obs, reward, *_ = env.step(action)
                state, their_reward, *_ = theirs.step(action)
                assert np.array_equal(obs["state"], state.astype(np.float32)) and reward == their_reward


def test_a_model_that_each_reset_compiles_anew_is_the_one_drawn(monkeypatch):
    class Rebuilt(InvertedPendulumEnv):
        def reset(self, **options):
            self.__init__(render_mode=self.render_mode)
            self.model.geom_rgba[:] = 1, 0, 0, 1
            return super().reset(**options)

    monkeypatch.setitem(
        gym.registry, "Rebuilt-v0", gym.envs.registration.EnvSpec("Rebuilt-v0", lambda **given: Rebuilt(**given))
    )
    frame, robot, _ = first_frame("Rebuilt-v0", "video_hard")
    assert frame[0, robot].mean() > 100 > 2 * frame[1, robot].mean()


@pytest.mark.parametrize(
    ("task", "mode"),
    [
        ("HalfCheetah-v5", "video_hard"),
        ("Reacher-v5", "video_easy"),
        ("reacher_easy", "video_easy"),
        ("manipulator_bring_ball", "video_hard"),
        ("quadruped_escape", "video_hard"),
    ],
)
def test_a_clip_fills_the_background_and_spares_the_robot(task, mode):
    before, robot, _ = first_frame(task)
    after, _, label = first_frame(task, mode)
    changed = (before != after).any(axis=0)
    assert changed.mean() > 0.85 and not changed[robot].any()
    assert label == "generated; by segmentation, not DMC-GB"


def test_a_target_that_cannot_move_is_no_background():
    before, after = (first_frame("reacher_easy", mode)[0] for mode in ("train", "video_easy"))
    target = (before[0] > 200) & (before[1] < 130)
    assert target.sum() > 20 and np.array_equal(before[:, target], after[:, target])


def test_the_green_key_on_another_domain_is_labelled_too():
    with view("hopper_hop", "video_hard") as env:
        assert envs.data_label(env, 2) == "generated; not DMC-GB"


def test_terrain_needs_no_gl_for_states():
    with make_env("quadruped_escape", pixels=False) as env:
        env.reset()
        assert env.unwrapped.physics._contexts is None
