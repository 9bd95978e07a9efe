"""The Distracting Control Suite (Stone et al., 2021) as DMC-GB runs it: colours, camera and sky all drift."""

import functools
from typing import Any, cast

import gymnasium as gym
import numpy as np

from envs.data.sets import CLIP_COUNTS, sky_clips
from envs.dmcgb.suite import SuiteEnv

FLOOR_ALPHA = {"cartpole": 0.3, "finger": 0.3, "ball_in_cup": 0.3, "reacher": 0.0}


class Distractions(gym.Wrapper):
    """Goes inside the action repeat. All three distractions are redrawn at reset and advance every second frame.

    They reach the simulator only while a picture is drawn, so physics can neither see them nor overwrite them.
    """

    def __init__(self, env: gym.Env, intensity: float) -> None:
        super().__init__(env)
        self.base, self.intensity = cast(SuiteEnv, env.unwrapped), intensity
        self.clips = sky_clips(CLIP_COUNTS[intensity])
        self.data = self.clips.label
        self.fingerprint = self.clips.fingerprint
        self._load_clip = functools.lru_cache(1)(self.clips.frames)
        model = self.base.physics.named.model
        self._sky_size = model.tex_height["skybox"] = model.tex_width["skybox"]  # one picture on all six faces
        model.mat_rgba["grid", "a"] = FLOOR_ALPHA.get(self.base.domain, 1.0)
        colors = self.base.physics.model.mat_rgba[:, :3]
        self.color_bounds = (colors - intensity).clip(0, 1), (colors + intensity).clip(0, 1)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        obs, info = self.env.reset(seed=seed, options=options)
        rng, self._frames = self.np_random, 0
        self.colors = rng.uniform(*self.color_bounds)
        self.camera = DriftingCamera(self.base, self.intensity, rng)
        clip = int(rng.integers(len(self.clips)))
        self.sky = self._load_clip(clip, int(self._sky_size))
        self.sky_frame, self._direction = int(rng.integers(len(self.sky))), int(rng.choice([-1, 1]))
        return obs, {**info, "clip": self.clips.names[clip]}

    def step(self, action: np.ndarray) -> tuple[Any, Any, bool, bool, dict]:
        result = self.env.step(action)
        self._frames += 1
        if self._frames % 2 == 0:
            self.colors = self.np_random.normal(self.colors, 0.03 * self.intensity).clip(*self.color_bounds)
            self.camera.advance()
            if not 0 <= self.sky_frame + self._direction < len(self.sky):
                self._direction *= -1
            self.sky_frame = (self.sky_frame + self._direction) % len(self.sky)
        return result

    def render(self) -> Any:
        self.base.physics.model.mat_rgba[:, :3] = self.colors
        self.base.paint("skybox", self.sky[self.sky_frame])
        data = self.base.physics.data
        index = self.base.camera_id
        default = data.cam_xpos[index].copy(), data.cam_xmat[index].copy()
        data.cam_xpos[index], data.cam_xmat[index] = self.camera.pose()
        image = self.env.render()
        data.cam_xpos[index], data.cam_xmat[index] = default
        return image


class DriftingCamera:
    """The camera on a bounded random walk in radius, azimuth, polar angle and roll, always aimed at the same point."""

    def __init__(self, env: SuiteEnv, intensity: float, rng: np.random.Generator) -> None:
        self.data, self.intensity, self.rng = env.physics.data, intensity, rng
        self.index = env.camera_id
        self.tracking = env.physics.model.cam_mode[self.index] != 0
        self.overhead = env.domain == "reacher"
        radius, azimuth, polar = _to_spherical(self.data.cam_xpos[self.index] - self._origin())
        self.max_angle, self.max_roll_rate = intensity * np.pi / 2, intensity * np.pi / 50
        self.low = np.array([radius * (1 - 0.5 * intensity), azimuth - self.max_angle, polar - self.max_angle])
        self.high = np.array([radius * (1 + 1.5 * intensity), azimuth + self.max_angle, polar + self.max_angle])
        if not self.overhead:  # stay in front of the scene and above it
            limits: Any = (0, -np.pi, 0), (np.inf, 0, np.pi / 2)
            if self.index != 0:  # another camera may stand on any side
                limits = (0, -np.inf, 0), (np.inf, np.inf, np.pi / 2)
            self.low, self.high = self.low.clip(*limits), self.high.clip(*limits)
        self.unit = intensity * radius / 4  # of speed

        self.position = _to_cartesian(rng.uniform(self.low, self.high))
        self.velocity = _normalised(rng.standard_normal(3)) * rng.uniform(0, 0.4 * intensity)
        self.roll = rng.uniform(-self.max_angle, self.max_angle)
        self.roll_rate = rng.uniform(-self.max_roll_rate, self.max_roll_rate)
        self.target = self._aim_point()
        self.advance()

    def _origin(self) -> np.ndarray:
        return self.data.subtree_com[1] if self.tracking else np.zeros(3)

    def _aim_point(self) -> np.ndarray:
        """On the default camera's axis, as far away as the robot's centre of mass."""
        default, backward = self.data.cam_xpos[self.index], self.data.cam_xmat[self.index].reshape(3, 3)[:, 2]
        return default - backward * np.linalg.norm(default - self.data.subtree_com[1])

    def advance(self) -> None:
        velocity = self.rng.normal(self.velocity, 0.1 * self.unit)
        velocity *= min(1.0, 0.4 * self.unit / float(np.linalg.norm(velocity)))
        position = _to_cartesian(_to_spherical(self.position + velocity).clip(self.low, self.high))
        self.position, self.velocity = position, position - self.position
        rate = self.rng.normal(self.roll_rate, self.intensity * np.pi / 300)
        roll = np.clip(
            self.roll + np.clip(rate, -self.max_roll_rate, self.max_roll_rate), -self.max_angle, self.max_angle
        )
        self.roll, self.roll_rate = roll, roll - self.roll

    def pose(self) -> tuple[np.ndarray, np.ndarray]:
        """Position and flattened rotation matrix, as MuJoCo keeps them: the camera looks down its own -z."""
        position = self._origin() + self.position
        backward = _normalised(position - (self._aim_point() if self.tracking else self.target))
        if self.overhead:  # looking straight down there is no horizon: take the shortest turn from there
            x, y, z = backward
            right = np.array([1 - x * x / (1 + z), -x * y / (1 + z), -x])
        else:
            right = _normalised(np.cross((0, 0, 1), backward))
        up, cos, sin = np.cross(backward, right), np.cos(self.roll), np.sin(self.roll)
        return position, np.stack([cos * right + sin * up, cos * up - sin * right, backward], axis=1).ravel()


def _normalised(vector: np.ndarray) -> np.ndarray:
    return vector / np.linalg.norm(vector)


def _to_spherical(point: np.ndarray) -> np.ndarray:
    radius = np.linalg.norm(point)
    return np.array([radius, np.arctan2(point[1], point[0]), np.arccos(point[2] / radius)])


def _to_cartesian(spherical: np.ndarray) -> np.ndarray:
    radius, azimuth, polar = spherical
    return radius * np.array([np.sin(polar) * np.cos(azimuth), np.sin(polar) * np.sin(azimuth), np.cos(polar)])
