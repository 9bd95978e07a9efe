"""A reconstruction of EAGLE's Drawer Opening Generalization Benchmark: the task, apart from any simulator.

State, action, reward, success and the order of the variants are defined here once. A simulator supplies `place`,
`drive`, `sense`, `decorate` and `render`.
"""

from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from envs.dogb import scene
from envs.own.checks import checked
from envs.seeds import episode_number

STEPS, RATE, OPEN = 500, 60, 0.29  # steps at this many a second; success is an opening above this many metres
# A Panda's seven joints and two fingers.
LOW = np.array([-2.8973, -1.7628, -2.8973, -3.0718, -2.8973, -0.0175, -2.8973, 0, 0])
HIGH = np.array([2.8973, 1.7628, 2.8973, -0.0698, 2.8973, 3.7525, 2.8973, 0.04, 0.04])
START = np.array([1.157, -1.066, -0.155, -2.239, -1.841, 1.003, 0.469, 0.035, 0.035])
STRIDE = 7.5 / RATE * np.array([1] * 7 + [0.1] * 2)  # how far from its joint a full action puts a drive's target
STIFFNESS = np.array([600] * 4 + [100] * 3 + [2000] * 2)
DAMPING = np.array([50] * 4 + [8] * 3 + [100] * 2)
EFFORT = np.array([87] * 4 + [12] * 3 + [70] * 2)
SUBSTEPS, ARMATURE = 4, 0.1  # physics steps to a step, and the inertia of each drive
GRASP = 0.1034  # from the hand's origin along its z to the point between the fingertips


class Reading(NamedTuple):
    joints: np.ndarray  # (9,)
    speeds: np.ndarray  # (9,)
    grasp: np.ndarray  # (3,), in the world
    axes: np.ndarray  # (3, 3), the hand's as columns: z leaves the palm, and the fingers part along y
    opening: float
    opening_speed: float

    @property
    def to_handle(self) -> np.ndarray:
        return np.add(scene.HANDLE, (self.opening, 0, 0)) - self.grasp


def state(now: Reading) -> np.ndarray:
    """Joints in [-1, 1], their speeds, the way to the handle and the opening in decimetres, and the drawer's speed."""
    joints = 2 * (now.joints - LOW) / (HIGH - LOW) - 1
    parts = joints, 0.1 * now.speeds, 10 * now.to_handle, (10 * now.opening, now.opening_speed)
    return np.concatenate(parts, dtype=np.float32).clip(-5, 5)


def reward(now: Reading, action: np.ndarray) -> float:
    """Below zero until the drawer is open, so that ending the episode is never a loss."""
    distance = np.linalg.norm(now.to_handle)
    near = np.exp(-distance / 0.05)
    facing, upright = -now.axes[0, 2], abs(now.axes[2, 1])  # the palm faces the drawer; one finger is above the other
    shut = 1 - now.joints[7:].sum() / 0.08
    grip = shut if distance < 0.025 else -shut  # close on the handle, and not before
    hand = 0.5 * (near - 1) - 2 * distance + 0.15 * (facing + upright - 2) + 0.1 * (grip - 1)
    return float(0.25 * (hand + 5 * min(now.opening - OPEN, 0) - 0.05 * np.mean(action**2)))


class DrawerTask(gym.Env):
    metadata = {"render_modes": ["rgb_array"], "render_fps": RATE}  # noqa: RUF012

    def __init__(self, mode: str = "train", render_mode: str | None = None, size: int = 128) -> None:
        self.mode, self.render_mode, self.size, self.variant = mode, render_mode, size, -1
        self.action_space = gym.spaces.Box(-1, 1, (9,), np.float32)
        self.observation_space = gym.spaces.Box(-5, 5, (23,), np.float32)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.variant = episode_number(self.variant, seed, options) % scene.VARIANTS[self.mode]
        if self.render_mode:
            self.decorate(scene.room(self.mode, self.variant))
        self.place((START + self.np_random.uniform(-0.125, 0.125, 9)).clip(LOW, HIGH))
        self.steps, self.now = 0, self.sense()
        return state(self.now), {"success": False, "variant": self.variant}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        action = checked(action)
        self.drive((self.now.joints + STRIDE * action).clip(LOW, HIGH))
        self.steps, self.now = self.steps + 1, self.sense()
        success = bool(self.now.opening > OPEN)
        truncated = not success and self.steps >= STEPS
        return state(self.now), reward(self.now, action), success, truncated, {"success": success}

    def proprio(self) -> np.ndarray:
        return state(self.now)[:9]

    def place(self, joints: np.ndarray) -> None:
        """Puts the arm at rest in this pose, and shuts the drawer."""
        raise NotImplementedError

    def drive(self, targets: np.ndarray) -> None:
        """Simulates 1 / RATE seconds with the drives pulling towards these joint positions."""
        raise NotImplementedError

    def sense(self) -> Reading:
        raise NotImplementedError

    def decorate(self, room: scene.Room) -> None:
        raise NotImplementedError
