"""A robot's own joints, as `--proprio` gives them to a policy."""

from collections.abc import Sequence
from typing import Any

import numpy as np


def scaled(model: Any, data: Any, names: Sequence[str]) -> np.ndarray:
    """Each joint's position, from -1 at its lower limit to 1 at its upper. Without limits, those are -π and π."""
    joints = [model.joint(name).id for name in names]
    low, high = np.where(model.jnt_limited[joints], model.jnt_range[joints].T, [[-np.pi], [np.pi]])
    return (2 * (data.qpos[model.jnt_qposadr[joints]] - low) / (high - low) - 1).astype(np.float32)
