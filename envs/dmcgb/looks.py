"""The colour and video modes of the DMControl Generalization Benchmark (Hansen and Wang, 2021)."""

from typing import Any, cast

import cv2
import gymnasium as gym
import numpy as np

from envs.data.sets import Clips, ColorTable
from envs.dmcgb.suite import SuiteEnv
from envs.own.checks import warn
from envs.seeds import episode_number

GREEN = (0.2, 0.8, 0.2)


def recolor(env: SuiteEnv, **textures: dict[str, Any]) -> None:
    """Draws the suite's shared textures again in other colours, as editing their XML would."""
    import mujoco
    from dm_control.suite import common

    for name, colors in textures.items():
        asset = common.ASSETS["./common/skybox.xml" if name == "skybox" else "./common/materials.xml"]
        spec = mujoco.MjSpec.from_string(asset.decode())
        for attribute, rgb in colors.items():
            setattr(spec.texture(name), attribute, rgb)
        env.paint(name, spec.compile().tex_data)


def chroma_key(image: np.ndarray) -> np.ndarray:
    """bool (H, W): hue from 100 to 185 degrees, saturation from 80/255 and value from 70/255.

    Worked in integers, so that a pixel exactly on a bound is inside it.
    """
    red, green, blue = np.moveaxis(image.astype(np.int32), -1, 0)
    value = np.maximum(np.maximum(red, green), blue)
    chroma = value - np.minimum(np.minimum(red, green), blue)
    # The hue is 120 + 60 (blue - red) / chroma, or 240 + 60 (red - green) / chroma.
    greenish = (value == green) & (3 * (red - blue) <= chroma)
    bluish = (value == blue) & (12 * (green - red) >= 11 * chroma)
    return (greenish | bluish) & (255 * chroma >= 80 * value) & (value >= 70)


class RandomColors(gym.Wrapper):
    """Draws the floor's, the robot's and the sky's colours from a table at each reset."""

    def __init__(self, env: gym.Env, table: ColorTable) -> None:
        super().__init__(env)
        self.table = table
        self.data = table.label
        self.fingerprint = table.fingerprint

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        start = self.env.reset(seed=seed, options=options)
        base = cast(SuiteEnv, self.unwrapped)
        entry = self.table.entries[self.np_random.integers(len(self.table.entries))]
        grid = {"rgb1": entry["grid_rgb1"], "rgb2": entry["grid_rgb2"]}
        recolor(base, grid=grid, skybox={"rgb1": entry["skybox_rgb"]})
        base.physics.named.model.mat_rgba["self"] = (*entry["self_rgb"], 1)
        return start


class ClipPlayer(gym.Wrapper):
    """Plays a clip an episode and a frame a step, so it goes outside the action repeat."""

    def __init__(self, env: gym.Env, clips: Clips) -> None:
        super().__init__(env)
        self.clips = clips
        self.data = clips.label
        self.fingerprint = clips.fingerprint
        self.clip = 0
        self.frame = 0
        self._playing: tuple[int, list[np.ndarray]] = (-1, [])

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        # As in the benchmark, the first episode plays clip 1 and clip 0 comes last.
        self.clip = (episode_number(self.clip - 1, seed, options) + 1) % len(self.clips)
        self.frame = 0
        obs, info = self.env.reset(seed=seed, options=options)
        return obs, {**info, "clip": self.clips.names[self.clip]}

    def step(self, action: np.ndarray) -> tuple[Any, Any, bool, bool, dict]:
        self.frame += 1
        return self.env.step(action)

    def render(self) -> Any:
        image = cast(np.ndarray, self.env.render())
        if self._playing[0] != self.clip:
            self._playing = (self.clip, self.clips.frames(self.clip, len(image)))
        frames = self._playing[1]
        mixed = self.mix(image, frames[self.frame % len(frames)])
        if self.frame == 0 and (mixed != image).mean() < 0.05:
            warn("this view has almost no background, so the clips barely show. See --camera.")
        return mixed

    def mix(self, image: np.ndarray, background: np.ndarray) -> np.ndarray:
        raise NotImplementedError


class VideoBackground(ClipPlayer):
    """Paints the sky (and the floor) green and keys a clip in."""

    def __init__(self, env: gym.Env, clips: Clips, floor: bool) -> None:
        super().__init__(env, clips)
        green = dict.fromkeys(("rgb1", "rgb2", "markrgb"), GREEN)
        textures = ("skybox", "grid") if floor else ("skybox",)
        recolor(cast(SuiteEnv, env.unwrapped), **dict.fromkeys(textures, green))

    def mix(self, image: np.ndarray, background: np.ndarray) -> np.ndarray:
        return cv2.copyTo(background, chroma_key(image).view(np.uint8), image.copy())


class ColoredRobotVideo(VideoBackground):
    """A video mode whose robot takes its colour from a table at each reset."""

    def __init__(self, env: gym.Env, clips: Clips, floor: bool, table: ColorTable) -> None:
        super().__init__(env, clips, floor)
        self.table = table

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        start = super().reset(seed=seed, options=options)
        self.color = self.table.entries[self.np_random.integers(len(self.table.entries))]["self_rgb"]
        return start

    def mix(self, image: np.ndarray, background: np.ndarray) -> np.ndarray:
        """The key comes from `image`, where the robot has its usual colour, so that a green robot stays."""
        materials = cast(SuiteEnv, self.unwrapped).physics.named.model.mat_rgba
        usual = materials["self"].copy()
        materials["self"] = (*self.color, 1)
        colored = cast(np.ndarray, self.env.render())
        materials["self"] = usual
        return cv2.copyTo(background, chroma_key(image).view(np.uint8), colored)
