"""Reads a run's learning curves: from its TensorBoard events, or from the small copy that `fovea archive` made."""

import logging
import re
from pathlib import Path

import numpy as np
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from envs import files

Curve = tuple[np.ndarray, np.ndarray]  # steps, values
POINTS = 100  # at most, in a curve that is drawn or archived
SMALL_COPY = "curves.json"


def read_scalars(folder: Path) -> EventAccumulator:
    """Points that a resumed run went back on are dropped."""
    logging.getLogger("tensorboard").setLevel(logging.ERROR)  # it announces each of those
    return EventAccumulator(str(folder), size_guidance={"scalars": 0, "images": 1}).Reload()


def read_curves(folder: Path) -> dict[str, Curve]:
    """The returns and successes that a run logged."""
    events = read_scalars(folder)
    curves = {}
    for tag in filter(re.compile("/(episodic_return|eval_)").search, events.Tags()["scalars"]):
        if points := {event.step: event.value for event in events.Scalars(tag) if np.isfinite(event.value)}:
            steps, values = np.array(sorted(points.items())).T
            curves[tag] = steps, values
    if not curves and (folder / SMALL_COPY).exists():
        with files.reading(folder / SMALL_COPY):
            for tag, curve in files.read_json(folder / SMALL_COPY)["curves"].items():
                steps, values = np.array([curve["steps"], curve["values"]], float)
                curves[tag] = steps, values
    return curves


def thinned(rows: np.ndarray) -> np.ndarray:
    """Averages the columns of a long array in POINTS windows."""
    if rows.shape[1] <= POINTS:
        return rows
    return np.stack([window.mean(axis=1) for window in np.array_split(rows, POINTS, axis=1)], axis=1)
