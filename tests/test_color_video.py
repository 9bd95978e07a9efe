"""The color_video modes: a video mode whose robot has a colour from the matching table."""

import numpy as np
import pytest
from conftest import flat, write_video

import envs
from envs import make_env, seeds
from envs.data import generated

MAGENTA = (255, 0, 255)


def first_frames(task, mode, episodes=1, **options):
    """Each episode's first frame (H, W, 3), its state, and the robot's pixels."""
    with make_env(task, mode, seed=2, frame_stack=1, fast_render=True, **options) as env:
        for _ in range(episodes):
            obs = env.reset()[0]
            yield obs["pixels"].transpose(1, 2, 0), obs["state"], env.get_wrapper_attr("segment")()


@pytest.mark.parametrize("task", ["walker_walk", "stacker_stack_2", "Hopper-v5"])
@pytest.mark.parametrize("level", ["easy", "hard"])
def test_a_green_robot_stays_in_front_of_the_video_modes_clip(task, level, tmp_path, monkeypatch):
    write_video(tmp_path / "clips/a.avi", [flat(MAGENTA)] * 2)
    entry = generated.color_table(0.2)[0] | {"self_rgb": np.array([0.2, 0.8, 0.2])}
    monkeypatch.setattr(generated, "color_table", lambda _: [entry])
    ((plain, state, robot),) = first_frames(task, f"video_{level}", video_dir="clips")
    ((colored, same_state, _),) = first_frames(task, f"color_video_{level}", video_dir="clips")
    assert np.array_equal(state, same_state)
    clip = (plain == MAGENTA).all(axis=2)
    assert clip.mean() > 0.1 and np.array_equal(clip, (colored == MAGENTA).all(axis=2))
    red, green, _ = colored[robot & ~clip].mean(axis=0) - plain[robot & ~clip].mean(axis=0)
    assert green - red > 50


def test_the_robot_has_the_colour_modes_colour_in_each_episode():
    both = first_frames("walker_walk", "color_video_hard", 3)
    colors = []
    for (frame, _, robot), (wanted, _, _) in zip(both, first_frames("walker_walk", "color_hard", 3), strict=True):
        assert np.median(abs(frame[robot].astype(int) - wanted[robot])) == 0
        colors.append(tuple(np.median(frame[robot], axis=0)))
    assert len(set(colors)) == 3


def test_the_label_names_a_table_from_another_source(tmp_path):
    assert envs.data.current_source("color_video_hard") == ("generated", None)
    for name in "abc":
        write_video(tmp_path / f"clips/{name}.avi", [flat(MAGENTA)] * 2)
    with make_env("cartpole_swingup", "color_video_hard", video_dir="clips") as env:
        assert envs.data_label(env) == "folder clips (3 clips); colours: generated"
        assert envs.data_label(env, 2) == "folder clips (2 of 3 clips); colours: generated"


def test_an_episodes_clip_and_colours_do_not_depend_on_those_before_it():
    with make_env("cartpole_swingup", "color_video_hard", frame_stack=1, fast_render=True) as env:
        alone, *others, last = (seeds.begin(env, seeds.episode_seed(2, n), n)["pixels"] for n in (2, 0, 1, 2))
    assert np.array_equal(alone, last) and not any(np.array_equal(alone, other) for other in others)
