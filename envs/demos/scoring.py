"""Scores a policy where there is no robot: on held-out episodes, under visual changes that no training uses."""

import math
from collections.abc import Callable
from typing import Any

import cv2
import numpy as np

from envs.demos.frames import Demonstrations
from envs.series import score_table


def relit(frame: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Coloured light, which is up to 1.6 times as bright in some places and half as bright in others."""
    brightness = cv2.resize(rng.uniform(0.5, 1.6, (3, 3)), frame.shape[1::-1], interpolation=cv2.INTER_LINEAR)
    return (frame * brightness[..., None] * rng.uniform(0.6, 1.2, 3)).clip(0, 255).astype(np.uint8)


def cluttered(frame: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Eight opaque ellipses near the frame's edges, where they seldom hide the work."""
    frame = frame.copy()
    side = len(frame)
    for angle in rng.uniform(0, 2 * np.pi, 8):
        towards = np.array([np.cos(angle), np.sin(angle)])
        centre = side * (0.5 + 0.42 * towards / np.abs(towards).max())
        axes = side * rng.uniform(0.08, 0.2, 2)
        cv2.ellipse(frame, (centre.tolist(), axes.tolist(), rng.uniform(0, 180)), rng.uniform(0, 255, 3).tolist(), -1)
    return frame


CHANGES: dict[str, Callable[[np.ndarray, np.random.Generator], np.ndarray]] = {
    "clean": lambda frame, _: frame,
    "lighting": relit,
    "clutter": cluttered,
}


def changed(frames: np.ndarray, steps: np.ndarray, change: str) -> np.ndarray:
    """`frames` are uint8 (steps, cameras, 3, H, W). A step's change is the same in every run."""
    result = np.empty_like(frames)
    for index, camera in np.ndindex(frames.shape[:2]):
        frame = np.ascontiguousarray(frames[index, camera].transpose(1, 2, 0))
        rng = np.random.default_rng([steps[index], camera])
        result[index, camera] = CHANGES[change](frame, rng).transpose(2, 0, 1)
    return result


def spread(steps: np.ndarray, most: int) -> np.ndarray:
    """At most so many of the steps, evenly spaced."""
    return steps[np.linspace(0, len(steps) - 1, min(most, len(steps))).astype(int)]


def action_errors(
    predict: Callable[[np.ndarray, np.ndarray], np.ndarray],
    demos: Demonstrations,
    steps: np.ndarray,
    batch_size: int,
    mean: np.ndarray,
    deviation: np.ndarray,
) -> dict[str, dict[str, float]]:
    """The mean absolute error of these steps' chunks under each change, and that of always giving the `mean` action.

    `predict` maps a batch of frames and states to chunks, (B, k, A). `deviation` is each action's in training.
    """
    if not len(steps):
        return {}
    predicted = {}
    for change in CHANGES:
        batches = np.array_split(steps, math.ceil(len(steps) / batch_size))
        chunks = [predict(changed(demos.frames(some), some, change), demos.state[some]) for some in batches]
        predicted[change] = np.concatenate(chunks)
    recorded, inside = demos.chunks(steps, predicted["clean"].shape[1])
    table = {}
    for name, actions in (predicted | {"mean action": mean}).items():
        errors = np.abs(actions - recorded)[inside]
        table[name] = {"robot_units": float(errors.mean()), "deviations": float((errors / deviation).mean())}
    return table


def tables(held_out: dict[str, Any], scores: dict[str, dict[str, Any]], caveats: list[str]) -> str:
    """The "errors" on the held-out "episodes", each mode's score in closed loop, and the caveats. Any may be empty."""
    lines = []
    if held_out["errors"]:
        lines.append(f"\nmean absolute action error on {len(held_out['episodes'])} held-out episodes")
        lines.append(f"{'':<18}{'robot units':>12}{'deviations':>12}")
    for change, error in held_out["errors"].items():
        lines.append(f"{change:<18}{error['robot_units']:12.4f}{error['deviations']:12.3f}")
    if scores:
        lines.append(score_table(scores))
    return "\n".join([*lines, *(f"caveat: {caveat}" for caveat in caveats)])
