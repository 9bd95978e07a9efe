"""Scripted teachers for RMDB, each a function from a state to an action.

    python eagle.py --env rmdb_reach --expert docs/examples/rmdb_controllers.py:reach

They have no memory, and use only what a single frame shows: places, and no speeds. A state holds
the hand's last motion (3), its place (3), and then the task's own numbers, with places in
decimetres.
"""

import numpy as np
from numpy.linalg import norm

STRIDE = 0.4  # An offset of this many decimetres gets a full action.


def reach(state: np.ndarray) -> np.ndarray:
    to_goal = state[6:8]
    return towards(to_goal / 2)


def push(state: np.ndarray) -> np.ndarray:
    """Circles the cube until it lies between the hand and the goal, then pushes its centre."""
    from_cube = -state[6:8]
    to_goal = state[8:10]
    behind = np.arctan2(-to_goal[1], -to_goal[0])
    bearing = np.arctan2(from_cube[1], from_cube[0])
    error = (behind - bearing + np.pi) % (2 * np.pi) - np.pi
    if abs(error) > 0.45:
        angle = bearing + np.clip(error, -0.5, 0.5)
        radius = 1.1
    else:
        angle = behind + 2 * error
        radius = 0.3
    return towards(radius * np.array([np.cos(angle), np.sin(angle)]) - from_cube)


def pegbox(state: np.ndarray) -> np.ndarray:
    return over_then_down(state[6:9], clearance=1.1, tolerance=0.2)


def hammer(state: np.ndarray) -> np.ndarray:
    return over_then_down(state[6:9], clearance=0.3, tolerance=0.15)


def over_then_down(offset: np.ndarray, clearance: float, tolerance: float) -> np.ndarray:
    """Stays above the goal, and sinks as it lines up. A gradual change is easier to imitate."""
    astray = np.clip(norm(offset[:2]) / tolerance - 0.5, 0, 1)
    height = astray * clearance - (1 - astray) * 0.2
    return towards(offset + np.array([0, 0, height]), top=0.7)


def towards(offset: np.ndarray, top: float = 1.0) -> np.ndarray:
    """Moves along `offset`, with no part of the action above `top`."""
    action = offset / STRIDE
    return action / max(1, np.abs(action).max() / top)
