"""Puts a task into a visual mode, by DMC-GB's recipe where that fits and else by segmentation."""

from typing import Any

import gymnasium as gym
from gymnasium import wrappers

from envs import segmented
from envs.data import sets
from envs.dmcgb.distracting import Distractions
from envs.dmcgb.looks import ClipPlayer, ColoredRobotVideo, RandomColors, VideoBackground
from envs.dmcgb.suite import SuiteEnv
from envs.own import external
from envs.segmented import SegmentedColors, SegmentedVideo
from envs.tasks import Task

DMCGB_DOMAINS = ("ball_in_cup", "cartpole", "cheetah", "finger", "walker")
# The suite's domains and tasks that a mode's recipe leaves largely as they are: they show no sky,
# or have scenery of their own. The recipe paints only the textures that the suite shares.
OWN_SCENERY = {"manipulator", "stacker", "quadruped_escape"}
NO_SKY = {"dog", "fish", "humanoid", "humanoid_CMU", "point_mass", "quadruped", "reacher", "swimmer"}
BY_SEGMENTATION = {
    "color": OWN_SCENERY | {"dog"},  # Its skin is a texture of its own.
    "video_easy": OWN_SCENERY | NO_SKY,
    "video_hard": OWN_SCENERY,
}


def apply(env: gym.Env, task: Task, mode: str, repeat: int, video_dir: str | None) -> gym.Env:
    """Also repeats actions, since distractions go inside the repeat and clips outside it."""
    base = env.unwrapped
    if task.benchmark == "DMC-GB" and mode.startswith("distracting"):
        env = Distractions(env, float(mode.removeprefix("distracting_")))
    env = wrappers.RepeatAction(env, repeat)
    if mode not in external.VISUAL_MODES:
        return env

    hard = mode.endswith("hard")
    video = mode.removeprefix("color_") if "video" in mode else None
    if task.benchmark == "DMC-GB":
        assert isinstance(base, SuiteEnv)
        recipes = ("color" if "color" in mode else None), video
        if all(BY_SEGMENTATION[recipe].isdisjoint({task.name, base.domain}) for recipe in recipes if recipe):
            if not video:
                return RandomColors(env, sets.color_table(mode))
            if mode == video:
                return VideoBackground(env, sets.video_clips(mode, video_dir), floor=hard)
            clips, table = sets.clips_and_colors(mode, video_dir)
            return ColoredRobotVideo(env, clips, hard, table)
        backdrop: segmented.Backdrop = base.backdrop
    elif mode in external.own_modes(task.name):
        return env
    else:
        backdrop = external.backdrop_of(env, task.name)
    if not video:
        return SegmentedColors(env, sets.color_table(mode), backdrop)
    if mode == video:
        return SegmentedVideo(env, sets.video_clips(mode, video_dir), hard, backdrop)
    clips, table = sets.clips_and_colors(mode, video_dir)
    return SegmentedVideo(SegmentedColors(env, table, backdrop, robot_only=True), clips, hard, backdrop)


def data_label(env: gym.Env, episodes: int | None = None) -> str:
    """What a mode's data is: the official set, a subset, a user's folder, or generated.

    Given `episodes`, the label is of the clips that so many episodes see after a seeded reset.
    """
    mode = _mode_wrapper(env)
    if mode is None:
        return "simulator"
    label = mode.data
    if episodes is not None and isinstance(mode, ClipPlayer):
        label = mode.clips.label_after(episodes)
    if isinstance(mode, SegmentedColors | SegmentedVideo):
        return f"{label}; by segmentation, not DMC-GB"
    return label if mode.unwrapped.domain in DMCGB_DOMAINS else f"{label}; not DMC-GB"


def data_fingerprint(env: gym.Env) -> str | None:
    """A hash of the files that a mode's colours or clips come from, or None without any."""
    mode = _mode_wrapper(env)
    return None if mode is None else mode.fingerprint


def _mode_wrapper(env: gym.Env) -> Any:
    """Found by its class, since a user's environment may have attributes of any name."""
    while isinstance(env, gym.Wrapper):
        if isinstance(env, RandomColors | SegmentedColors | ClipPlayer | Distractions):
            return env
        env = env.env
    return None
