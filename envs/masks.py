"""Scores a learned mask by the simulator's segmentation, which trains nothing."""

from collections.abc import Callable
from typing import Any

import numpy as np

from envs import suites
from envs.making import make_env
from envs.seeds import EVALUATION_SEED
from envs.vector import Tasks

SIMULATOR_FRAMES = 250  # that are played; on RMDB, five episodes
Function = Callable[[np.ndarray], np.ndarray]
Labelled = tuple[np.ndarray, dict[str, np.ndarray]]  # a frame, and where in it each named region lies


def score_mask(
    mask_of: Function, policy: Function, tasks: Tasks, sees: str = "state", frames: int | None = None
) -> tuple[dict[str, float], list[str]]:
    """A mask's mean on and off the robot, and on each region that a task names, and a caveat if it is bad.

    `mask_of` maps frames, (B, 3, H, W) in [0, 1], to their masks, (B, 1, H, W). `policy` acts on batches of what it
    `sees`. A slow mask may ask for fewer `frames`. A task that has no segmentation gives no score.
    """
    settings = tasks.settings | {"fast_render": False}
    played = _play(settings, tasks.seed, lambda obs: policy(obs[sees][None])[0])
    stride = 1 + len(played) // frames if frames else 1
    score = _score(lambda frame: mask_of(frame[None] / np.float32(255))[0, 0], played[::stride])
    return score, _caveats(score)


def _play(settings: dict[str, Any], seed: int, act: Callable[[dict[str, np.ndarray]], np.ndarray]) -> list[Labelled]:
    played = []
    with make_env(**settings) as env:
        if not env.has_wrapper_attr("segment"):
            return []
        ours = ":" not in settings["task"] or suites.of(settings["task"])  # a user's `regions` may be anything
        has_regions = ours and env.has_wrapper_attr("regions")
        obs, _ = env.reset(seed=seed + EVALUATION_SEED)
        for _ in range(max(1, SIMULATOR_FRAMES // (settings.get("action_repeat") or 1))):
            robot = env.get_wrapper_attr("segment")()
            regions = env.get_wrapper_attr("regions")() if has_regions else {}
            played.append((obs["pixels"][-3:].copy(), {"on_robot": robot, "off_robot": ~robot, **regions}))
            obs, _, terminated, truncated, _ = env.step(act(obs))
            if terminated or truncated:
                obs, _ = env.reset()
    return played


def _score(mask_of: Function, played: list[Labelled]) -> dict[str, float]:
    if not played:
        return {}
    frames, truths = zip(*played, strict=True)
    masks = np.stack([mask_of(frame) for frame in frames])
    places = {name: np.stack([truth[name] for truth in truths]) for name in truths[0]}
    means = {name: float(masks[place].mean()) for name, place in places.items() if place.any()}
    return {**means, "frames": len(masks)}


def _caveats(score: dict[str, float]) -> list[str]:
    """Masks that have taught a student keep 0.3 or more of the robot, and over twice their share of the rest."""
    on, off = score.get("on_robot", 1), score.get("off_robot", 0)
    if on >= max(0.3, 2 * off):
        return []
    return [f"The mask misses the robot: its mean is {on:.2f} on it and {off:.2f} off it. See panel.png."]
