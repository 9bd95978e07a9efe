"""Draws an environment that is built on Gymnasium's MuJoCo classes.

Gymnasium's own renderer draws 480 px, loses its frames when another environment closes, and lets
the robot run out of view. So a `Canvas` of the same model and data takes its place.
"""

from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from envs.gl import import_dm_control, renderer
from envs.simulated import Canvas, camera_index, camera_names, coarsen


class View(NamedTuple):
    lookat: Any  # in metres; if the view follows, x and y are from the robot's centre of mass
    distance: float
    azimuth: float = 90
    elevation: float = -10
    follows: bool = True


# For Gymnasium's own models, by file: the robot fills the picture and stays in it.
VIEWS = {
    "ant": View((0, 0, 0.45), 3.6, elevation=-35),
    "half_cheetah": View((0, 0, 0.5), 2.7),
    "hopper": View((0, 0, 0.85), 2.5),
    "humanoid": View((0, 0, 0.9), 2.7, azimuth=120),
    "humanoidstandup": View((0, 0, 0.55), 2.7, azimuth=110, elevation=-20),
    "inverted_double_pendulum": View((0, 0, 0.55), 2.9, elevation=0, follows=False),
    "inverted_pendulum": View((0, 0, 0.25), 2.2, elevation=0, follows=False),
    "pusher": View((0.35, -0.38, -0.2), 1.9, azimuth=-90, elevation=-60, follows=False),
    "reacher": View((0, 0, 0), 0.62, elevation=-90, follows=False),
    "swimmer": View((0, 0, 0), 4.6, elevation=-70),
    "walker2d": View((0, 0, 0.85), 2.7),
}


def simulation_of(env: gym.Env) -> Any:
    """The object with a `mujoco_renderer`: the environment or, in a maze, the robot's. Or None."""
    parts = [env.unwrapped, *vars(env.unwrapped).values()]
    inner = [part for part in parts if isinstance(part, gym.Env)]
    return next((part for part in inner if getattr(part, "mujoco_renderer", None)), None)


class Redrawn(gym.Wrapper):
    """Has the environment's own `render` draw on a canvas, and offers that canvas's `segment`."""

    def __init__(self, env: gym.Env, size: int, camera: str | int | None, fast: bool, kind: type["Renderer"]) -> None:
        super().__init__(env)
        self._settings = size, camera, fast
        self._canvas = kind(simulation_of(env), *self._settings)
        self.segments = not env.has_wrapper_attr("segment")  # The user's own comes first.
        if self.segments:
            env.unwrapped.segment = lambda: self._current().segment()  # type: ignore[attr-defined]
        if hasattr(kind, "regions"):
            self.regions = lambda: self._current().regions()  # type: ignore[attr-defined]

    def backdrop(self) -> tuple[np.ndarray, np.ndarray]:
        return self._current().backdrop()

    def render(self) -> Any:
        self._current()
        return self.env.render()

    def close(self) -> None:
        self._canvas.close()
        self.env.close()

    def _current(self) -> Canvas:
        simulation = simulation_of(self.env)
        if simulation.mujoco_renderer is not self._canvas:  # A reset may compile a new model.
            self._canvas.close()
            self._canvas = type(self._canvas)(simulation, *self._settings)
        return self._canvas


class Renderer(Canvas):
    """Puts itself in the place of a simulation's `mujoco_renderer`."""

    def __init__(self, simulation: Any, size: int, camera: str | int | None, fast: bool) -> None:
        renderer()
        import_dm_control()
        from dm_control.mujoco import Physics, wrapper

        theirs = simulation.mujoco_renderer
        model = theirs.model
        self.size = size
        self.physics = Physics(wrapper.MjData(theirs.data))
        self.flags = getattr(theirs, "_vopt", {})
        model.vis.global_.offwidth = model.vis.global_.offheight = size

        self.simulation = simulation
        self.floor: np.ndarray | None = None
        stock_view = self.prepare(model)
        if fast:
            coarsen(model)

        names = camera_names(model)
        self.view = None
        if camera is not None:
            self.camera_id = camera_index(camera, names)
        elif theirs.camera_id >= 0:
            self.camera_id = theirs.camera_id
        elif "track" in names and not stock_view:
            self.camera_id = names.index("track")
        else:
            self.view = stock_view or _free_view(theirs)
        theirs.close()
        simulation.mujoco_renderer = self

    def prepare(self, model: Any) -> View | None:
        """Readies a model that we know for a small picture, and returns its view."""
        if view := _stock_view(self.simulation):
            self.floor = _prepare_stock_model(model)
        return view

    def render(self, render_mode: str | None = None) -> Any:
        return super().render()

    def _new_camera(self) -> Any:
        from dm_control.mujoco import Camera, MovableCamera

        shape = self.size, self.size
        if self.view:
            camera = MovableCamera(self.physics, *shape, scene_callback=self._slide_floor)
        else:
            camera = Camera(self.physics, *shape, self.camera_id, scene_callback=self._slide_floor)
        for flag, shown in self.flags.items():
            camera.option.flags[flag] = shown
        return camera

    def _ready_camera(self) -> Any:
        camera = super()._ready_camera()
        if self.view:
            lookat = np.array(self.view.lookat, float)
            if self.view.follows:
                lookat[:2] += self.physics.data.subtree_com[1, :2]
            camera.set_pose(lookat, self.view.distance, self.view.azimuth, self.view.elevation)
        return camera

    def _slide_floor(self, physics: Any, scene: Any) -> None:
        """Keeps the drawn floor under the robot, by whole tiles. A good runner leaves it behind."""
        if self.floor is not None:
            tiles = np.round(physics.data.subtree_com[1, :2] / self.floor)
            scene.geoms[0].pos[:2] += tiles * self.floor


def _stock_view(simulation: Any) -> View | None:
    file = Path(getattr(simulation, "fullpath", ""))
    if file.parent != Path(gym.__file__).parent / "envs/mujoco/assets":
        return None
    return VIEWS.get(file.stem.removesuffix("_v5"))


def _prepare_stock_model(model: Any) -> np.ndarray | None:
    """Drops detail that a small picture cannot show. Returns the size of a floor tile, if any."""
    model.vis.quality.shadowsize = 512
    model.vis.quality.numslices = 14
    model.vis.quality.numstacks = 6
    if not model.nlight:  # The pendulums would be dark on black.
        model.vis.headlight.ambient[:] = 0.4
    floor = model.geom(0)
    if floor.name != "floor" or floor.matid[0] < 0:
        return None
    floor.size[2] = floor.size[0]  # For a plane this is only the spacing of its drawn grid.
    return 2 * floor.size[:2] / model.mat_texrepeat[floor.matid[0]]


def _free_view(theirs: Any) -> View:
    """The free camera as Gymnasium would place it."""
    pose = {
        "lookat": np.median(theirs.data.geom_xpos, axis=0),
        "distance": theirs.model.stat.extent,
        "azimuth": 90,
        "elevation": -45,
    }
    given = theirs.default_cam_config or {}
    return View(**{key: given.get(key, default) for key, default in pose.items()}, follows=False)
