"""Scripted teachers for Fetch, whose sparse rewards are beyond drqv2_expert.py.

They have no memory, and use only what a single frame shows: places, and no speeds. A state holds the place of what is
to be moved (3), its goal (3), the hand's place (3), and then the task's own numbers, all in metres.
"""

import numpy as np
from numpy.linalg import norm

STRIDE = 0.08  # An offset of this length gets a full action. The hand then moves about 0.03.
UP = np.array([0, 0, 1.0])


def reach(state: np.ndarray) -> np.ndarray:
    hand, goal = state[:3], state[3:6]
    return towards(goal - hand)


def push(state: np.ndarray) -> np.ndarray:
    """Circles the block until it lies between the hand and the goal, then pushes its centre."""
    block, goal, hand = state[:3], state[3:6], state[6:9]
    behind = np.arctan2(*(block - goal)[1::-1])
    bearing = np.arctan2(*(hand - block)[1::-1])
    error = (behind - bearing + np.pi) % (2 * np.pi) - np.pi
    astray = np.clip(abs(error) / 0.3 - 0.7, 0, 1)  # A gradual change is easier to imitate.
    angle = bearing + np.clip(error * (2 - astray), -0.9, 0.9)
    pressing = 0.05 - min(0.05, float(norm((goal - block)[:2])))
    radius = astray * 0.1 + (1 - astray) * pressing
    return towards(block + radius * np.array([np.cos(angle), np.sin(angle), 0]) - hand)


def pick_and_place(state: np.ndarray) -> np.ndarray:
    """Sinks over the block as it lines up, shuts its fingers there, and carries it to the goal."""
    block, goal, hand = state[:3], state[3:6], state[6:9]
    opening = state[15] + state[16]
    if norm(block - hand) > 0.02:
        astray = np.clip(norm((block - hand)[:2]) / 0.02 - 0.5, 0, 1)
        return towards(block + 0.06 * astray * UP - hand, fingers=1)
    return towards((block - hand) if opening > 0.06 else (goal - block), fingers=-1)


def towards(offset: np.ndarray, fingers: float = 0) -> np.ndarray:
    """Moves along `offset`, with no part of the action above 1."""
    move = offset / STRIDE
    return np.append(move / max(1, np.abs(move).max()), fingers)
