"""What the MuJoCo tasks share: drawing, segmenting and repainting a scene in its own GL context."""

import os
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from envs.errors import UserError
from envs.gl import renderer

_drawing_process: int | None = None


def camera_index(camera: str | int, names: Sequence[str]) -> int:
    """Which of these cameras a name or an index means."""
    wanted = str(camera).strip()
    if wanted.isdecimal() and int(wanted) < len(names):
        return int(wanted)
    if wanted and wanted in names:
        return names.index(wanted)
    if not names:
        raise UserError(f"Unknown camera {wanted!r}. This task has one view: leave out --camera.")
    listed = [f"{index} ({name})" if name else str(index) for index, name in enumerate(names)]
    raise UserError(f"Unknown camera {wanted!r}. This task has: {', '.join(listed)}.")


def camera_names(model: Any) -> list[str]:
    return [model.camera(index).name for index in range(model.ncam)]


def claim_gl() -> None:
    """Refuses to draw in a fork of a process that has drawn, where the driver would hang.

    A fork inherits the driver without its threads. Only Mesa with no threads survives that.
    """
    global _drawing_process
    _drawing_process = _drawing_process or os.getpid()
    if _drawing_process == os.getpid():
        return
    if os.environ.get("LP_NUM_THREADS") != "0" or "llvmpipe" not in renderer():
        fix = 'Start it with spawn, as in AsyncVectorEnv(..., context="spawn").'
        raise UserError(f"This process is a fork of one that has used OpenGL. {fix}")


class Canvas:
    """Draws a scene. It makes no GL context before the first picture, so it is safe to fork."""

    physics: Any  # dm_control's
    size: int
    camera_id = 0
    _camera: Any = None  # kept, since making one takes as long as a fast frame
    _repainted: frozenset[int] = frozenset()  # textures that the GL context has yet to get

    def choose_camera(self, camera: str | int) -> None:
        self.camera_id = camera_index(camera, camera_names(self.physics.model.ptr))
        self._camera = None

    def render(self) -> Any:
        return self._ready_camera().render().copy()

    def bodies_seen(self) -> np.ndarray:
        """int (H, W): the body that each pixel shows. The world and the sky are 0."""
        return self._bodies(self._objects_seen())

    def _bodies(self, objects: np.ndarray) -> np.ndarray:
        import mujoco

        model = self.physics.model
        ids, kinds = objects
        seen = np.zeros(ids.shape, int)
        for kind, bodies in (
            (mujoco.mjtObj.mjOBJ_GEOM, model.geom_bodyid),
            (mujoco.mjtObj.mjOBJ_SITE, model.site_bodyid),
            (mujoco.mjtObj.mjOBJ_SKIN, model.skin_bonebodyid[model.skin_boneadr]),
        ):
            shown = kinds == int(kind)
            seen[shown] = bodies[ids[shown]]
        return seen

    def segment(self) -> np.ndarray:
        """bool (H, W): the pixels of bodies that can move, according to the simulator."""
        return self.physics.model.body_weldid[self.bodies_seen()] != 0

    def backdrop(self) -> tuple[np.ndarray, np.ndarray]:
        """bool (H, W) each: the sky, and the planes and terrain that are floors and walls.

        Other fixed things, such as targets and obstacles, are part of the task.
        """
        import mujoco

        ids, kinds = self._objects_seen()
        surfaces = int(mujoco.mjtGeom.mjGEOM_PLANE), int(mujoco.mjtGeom.mjGEOM_HFIELD)
        scenery = kinds == int(mujoco.mjtObj.mjOBJ_GEOM)
        scenery[scenery] = np.isin(self.physics.model.geom_type, surfaces)[ids[scenery]]
        return kinds == -1, scenery

    def paint(self, texture: str, pixels: np.ndarray) -> None:
        """Replaces a texture's pixels."""
        model = self.physics.model
        index = model.name2id(texture, "texture")
        model.tex_data[model.tex_adr[index] :][: pixels.size] = pixels.ravel()
        self._repainted |= {index}

    def close(self) -> None:
        if self.physics is not None:
            self.physics.free()
            self.physics = self._camera = None

    def _objects_seen(self) -> np.ndarray:
        """int (2, H, W): each pixel's object and its kind, or -1 for the sky."""
        camera = self._ready_camera()
        with camera.scene.override_flags({"shadow": False, "reflection": False}):  # for speed
            return np.moveaxis(camera.render(segmentation=True), 2, 0)

    def _ready_camera(self) -> Any:
        import mujoco

        claim_gl()
        self._camera = self._camera or self._new_camera()
        model, contexts = self.physics.model, self.physics.contexts
        for index in self._repainted:
            with contexts.gl.make_current() as context:
                context.call(mujoco.mjr_uploadTexture, model.ptr, contexts.mujoco.ptr, index)
        self._repainted = frozenset()
        return self._camera

    def _new_camera(self) -> Any:
        from dm_control.mujoco import Camera

        return Camera(self.physics, self.size, self.size, self.camera_id)


class MujocoScene(Canvas, gym.Env):
    metadata = {"render_modes": ["rgb_array"], "render_fps": 25}  # noqa: RUF012


def coarsen(model: Any) -> None:
    """A quarter of the time in software, but other pixels: never for a reported score."""
    quality = model.vis.quality
    quality.shadowsize = min(quality.shadowsize, 256)
    quality.numslices = 10
    quality.numstacks = 4
