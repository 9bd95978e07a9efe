"""A reconstruction of EAGLE's Robot Manipulation Distraction Benchmark: reach, push, peg in box and hammer.

Rewards and ranges follow the tasks of Jangir et al. (2022) as Bertoin et al. (2022) use them. docs/manipulation.md
lists the differences.
"""

from typing import Any

import gymnasium as gym
import mujoco
import numpy as np
from numpy.linalg import norm

from envs import joints, panda, textures
from envs.own.checks import checked
from envs.rmdb import scene
from envs.simulated import MujocoScene

STEPS, SUBSTEPS, STRIDE = 50, 20, 0.05  # a full action asks the hand to move by one stride
HOME = (0, -0.3, 0, -2.6, 0, 2.3, 0.785, 0, 0)
CENTRE = np.array([0.55, 0, 0.05])


class Tabletop(MujocoScene):
    """The hand moves by the action, in the plane or in space, for 50 steps. A subclass adds objects and a reward."""

    objects, held, axes = "", "", 2
    low, high = (0.27, -0.32, 0.046), (0.78, 0.32, 0.046)  # where the hand may go; its palm clears the cube
    start = (0.27, -0.1, 0.046), (0.39, 0.1, 0.046)  # and where it begins

    def __init__(self, mode: str = "train", render_mode: str | None = None, size: int = 84) -> None:
        self.render_mode, self.size, look = render_mode, size, scene.LOOKS[mode]
        spec = panda.scene(scene.ROOM + self.objects)
        for name, angle in zip(panda.JOINTS, HOME, strict=True):  # springs keep the elbow up and the fingers shut
            joint, finger = spec.joint(name), "finger" in name
            joint.springref, joint.stiffness[0], joint.damping[0] = angle, 1e4 if finger else 3, 100 if finger else 2
        if self.held:
            tool = mujoco.MjSpec.from_string(f"<mujoco>{self.held}</mujoco>")
            spec.site("grasp").attach_body(tool.body("object"), "object/", "")
        for material in spec.materials:
            material.rgba[:3] *= look.tint if material.name in scene.TINTED else 1
        for index, color in enumerate(look.distractors):
            spec.geom(f"distractor{index}").rgba[:3] = color
        self.physics = panda.compile_physics(spec, size)
        self.model, self.sim = self.physics.model.ptr, self.physics.data.ptr
        if render_mode:
            self.paint("table", textures.texture(*look.table))
        self.hand, self.target, self.goal_place = self.sim.site("grasp").xpos, self.place("target"), self.place("goal")
        self.action_space = gym.spaces.Box(-1, 1, (self.axes,), np.float32)
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, self.reset()[0].shape, np.float32)

    def place(self, body: str) -> np.ndarray:
        """The position of a body that only `reset` moves, to be written to."""
        return self.sim.mocap_pos[self.model.body(body).mocapid[0]]

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        rng = self.np_random
        mujoco.mj_resetData(self.model, self.sim)
        self.sim.qpos[:9], self.goal_place[:] = HOME, (2, 2, 0)
        self.target[:] = rng.uniform(*self.start)
        mujoco.mj_step(self.model, self.sim, 60)  # the hand travels to its start over an empty table
        self.sim.qvel[:] = 0
        self.arrange(rng)
        shown = rng.permutation(3)[: rng.integers(1, 4)]
        for index, x in enumerate(rng.permutation([0.2, 0.32, 0.44])):  # beside the hand's range
            beside = x + rng.uniform(-0.02, 0.02), rng.choice([-1, 1]) * rng.uniform(0.37, 0.42), 0
            self.place(f"distractor{index}")[:] = beside if index in shown else (0, 0, -5)
        mujoco.mj_forward(self.model, self.sim)
        self.steps, self.succeeded = 0, False
        return self.state(np.zeros(3)), {"success": self.outcome(np.zeros(self.axes))[1]}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        action, before = checked(action), self.hand.copy()
        self.target[: self.axes] = self.hand[: self.axes] + STRIDE * action
        self.target[:] = self.target.clip(self.low, self.high)
        mujoco.mj_step(self.model, self.sim, SUBSTEPS)
        mujoco.mj_kinematics(self.model, self.sim)
        reward, success = self.outcome(action)
        self.steps, self.succeeded = self.steps + 1, self.succeeded or success
        return self.state(self.hand - before), float(reward), False, self.steps >= STEPS, {"success": self.succeeded}

    def state(self, motion: np.ndarray) -> np.ndarray:
        """The hand's last motion in metres, then places in decimetres, which brings them near unit size."""
        return np.concatenate([motion, 10 * (self.hand - CENTRE), *self.features()], dtype=np.float32)

    def proprio(self) -> np.ndarray:
        return joints.scaled(self.model, self.sim, panda.JOINTS)

    def regions(self) -> dict[str, np.ndarray]:
        """bool (H, W) each: the pixels of the arm, of what it moves, of the goal and of the distractors."""
        names = np.array([self.model.body(index).name for index in range(self.model.nbody)])[self.bodies_seen()]
        prefixes = {"arm": ["panda0"], "object": ["object"], "goal": ["goal", "nail"], "distractors": ["distractor"]}
        return {key: np.any([np.char.startswith(names, p) for p in among], axis=0) for key, among in prefixes.items()}

    def segment(self) -> np.ndarray:
        """bool (H, W): the pixels that the task is about."""
        regions = self.regions()
        return regions["arm"] | regions["object"] | regions["goal"]

    def arrange(self, rng: np.random.Generator) -> None:
        self.goal_place[:] = rng.uniform((0.535, -0.2, 0), (0.735, 0.2, 0))

    def features(self) -> list[np.ndarray]:
        raise NotImplementedError

    def outcome(self, action: np.ndarray) -> tuple[float, bool]:
        """The reward, and whether the task's condition holds now."""
        raise NotImplementedError


class Reach(Tabletop):
    objects = scene.DISC

    def features(self) -> list[np.ndarray]:
        return [10 * (self.goal_place - self.hand)[:2]]

    def outcome(self, action: np.ndarray) -> tuple[float, bool]:
        distance = float(norm((self.goal_place - self.hand)[:2]))
        return 1.0 if distance < 0.05 else -3 * distance - 0.5 * action @ action, distance < 0.05


class Push(Tabletop):
    objects = scene.DISC + scene.CUBE

    @property
    def cube(self) -> np.ndarray:
        return self.sim.qpos[9:12]

    def arrange(self, rng: np.random.Generator) -> None:
        while True:
            super().arrange(rng)
            self.cube[:] = rng.uniform((0.335, -0.2, 0.035), (0.585, 0.2, 0.035))
            if min(norm((self.cube - self.goal_place)[:2]), norm((self.cube - self.target)[:2])) > 0.1:
                return

    def features(self) -> list[np.ndarray]:
        to_cube, to_goal = 10 * (self.cube - self.hand)[:2], 10 * (self.goal_place - self.cube)[:2]
        axes = self.sim.body("object").xmat.reshape(3, 3)
        level = axes[:, abs(axes[2]).argmin()]
        yaw = 4 * np.arctan2(level[1], level[0])  # a cube looks the same after a quarter turn
        ahead, onward = (vector / (norm(vector) + 1e-6) for vector in (to_cube, to_goal))
        lined_up = ahead @ onward, ahead[0] * onward[1] - ahead[1] * onward[0]  # the cosine and sine between them
        return [to_cube, to_goal, ahead, onward, np.array([*lined_up, np.sin(yaw) / 4, np.cos(yaw) / 4])]

    def outcome(self, action: np.ndarray) -> tuple[float, bool]:
        distance, approach = (float(norm((self.cube - other)[:2])) for other in (self.goal_place, self.hand))
        return 1.0 if distance < 0.05 else -3 * distance - approach - 0.5 * action @ action, distance < 0.05


class PegBox(Tabletop):
    objects, held, axes = scene.BOX, scene.PEG, 3
    low, high = (0.27, -0.3, 0.105), (0.76, 0.3, 0.35)
    start = (0.27, -0.1, 0.2), (0.39, 0.1, 0.3)

    def to_goal(self) -> np.ndarray:
        """From the peg's centre to where it would be if it stood in the middle of the box."""
        return self.goal_place + np.array([0, 0, 0.041]) - self.sim.site("object/tool").xpos

    def features(self) -> list[np.ndarray]:
        return [10 * self.to_goal(), self.sim.qpos[9:11], 0.05 * self.sim.qvel[9:11]]

    def outcome(self, action: np.ndarray) -> tuple[float, bool]:
        across, distance = float(norm(self.to_goal()[:2])), float(norm(self.to_goal()))
        return -action @ action - 4 * across + (across <= 0.05) * (10 - 20 * distance), distance < 0.05


class Hammer(Tabletop):
    objects, held, axes = scene.BOARD, scene.HAMMER, 3
    low, high = (0.27, -0.3, 0.13), (0.66, 0.3, 0.35)
    start = (0.27, -0.1, 0.17), (0.36, 0.1, 0.3)

    def arrange(self, rng: np.random.Generator) -> None:
        self.goal_place[:] = rng.uniform((0.55, -0.1, 0), (0.65, 0.1, 0))
        name = f"nail{rng.integers(4)}"
        self.nail, self.height = self.sim.body(name).xpos, self.sim.joint(name).qpos
        self.height[:] = scene.NAIL_TRAVEL

    def to_nail(self) -> np.ndarray:
        return self.nail + np.array([0, 0, 0.006]) - self.sim.site("object/tool").xpos

    def features(self) -> list[np.ndarray]:
        return [10 * self.to_nail(), self.height / scene.NAIL_TRAVEL]

    def outcome(self, action: np.ndarray) -> tuple[float, bool]:
        return -0.1 * action @ action - 2 * norm(self.to_nail()) - 2 * self.height[0], bool(self.height[0] < 0.01)
