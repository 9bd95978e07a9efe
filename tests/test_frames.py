"""Scenes look as they did in release 0.1.0, so that scores stay comparable with its own.

That release drew tests/frames on generated data, with Mesa's llvmpipe. To add a scene, name it in SCENES and run
`python tests/test_frames.py`, which draws the frames that are missing.
"""

import os
import tempfile
from pathlib import Path

import cv2
import numpy as np
import pytest

from envs import make_env

FRAMES = Path(__file__).with_name("frames")
SCENES = [
    ("ball_in_cup_catch", "train"),
    ("cartpole_swingup", "train"),
    ("cheetah_run", "train"),
    ("finger_spin", "train"),
    ("walker_walk", "train"),
    ("finger_turn_easy", "color_easy"),
    ("walker_stand", "color_hard"),
    ("cheetah_run", "video_easy"),
    ("walker_walk", "video_hard"),
    ("cartpole_swingup", "distracting_0.1"),
    ("rmdb_reach", "train"),
    ("rmdb_push", "test1"),
    ("rmdb_pegbox", "test2"),
    ("rmdb_hammer", "test3"),
    ("rmdb_reach", "test4"),
    ("rmdb_push", "test5"),
    ("dogb_drawer", "train"),
    ("dogb_drawer", "backgrounds"),
    ("dogb_drawer", "scenarios"),
]
MAX_BRIGHTNESS_CHANGE = 0.03
MAX_PATCH_CHANGE = 25  # of 255
MAX_KEYED_PATCH_CHANGE = 50  # a pixel on an edge shows all of the clip or none of it


def draw(task, mode):
    """uint8 RGB (H, W, 3): the frame after an episode's first step."""
    with make_env(task, mode, seed=0, frame_stack=1) as env:
        env.reset()
        obs = env.step(np.zeros(env.action_space.shape))[0]
    return obs["pixels"].transpose(1, 2, 0)


def reference(task, mode):
    return cv2.imdecode(np.fromfile(FRAMES / f"{task}-{mode}.png", np.uint8), cv2.IMREAD_COLOR_RGB)


def changes(frame, wanted):
    """The largest relative change in a channel's mean, and the largest change in one of 12 x 12 patches.

    Renderers differ along edges and in fine texture, which both measures average away.
    """
    brightness = frame.mean((0, 1)) / wanted.mean((0, 1)) - 1
    patches = cv2.resize(frame.astype(float) - wanted, (12, 12), interpolation=cv2.INTER_AREA)
    return np.abs(brightness).max(), np.abs(patches).max()


@pytest.mark.parametrize(("task", "mode"), SCENES)
def test_a_scene_looks_as_it_was_released(task, mode):
    frame, wanted = draw(task, mode), reference(task, mode)
    assert frame.shape == wanted.shape
    brightness, patch = changes(frame, wanted)
    assert brightness < MAX_BRIGHTNESS_CHANGE
    assert patch < (MAX_KEYED_PATCH_CHANGE if mode.startswith("video") else MAX_PATCH_CHANGE)

    brighter = (1.09 * frame).clip(0, 255)
    assert changes(brighter, wanted)[0] > MAX_BRIGHTNESS_CHANGE  # the tolerance is tight enough to matter


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as no_data:
        os.environ["FOVEA_DATA"] = no_data
        for task, mode in SCENES:
            file = FRAMES / f"{task}-{mode}.png"
            if not file.exists():
                cv2.imwrite(str(file), draw(task, mode)[..., ::-1])
