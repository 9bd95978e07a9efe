"""What the MuJoCo tasks share: drawing, segmenting and repainting a scene in its own GL context."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from envs.checks import checked
from envs.errors import UserError

__all__ = ["MujocoScene", "camera_index", "checked"]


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


class MujocoScene(gym.Env):
    metadata = {"render_modes": ["rgb_array"], "render_fps": 25}  # noqa: RUF012
    physics: Any  # dm_control's
    size: int
    camera_id = 0
    _camera: Any = None  # kept, since making one takes as long as a fast frame

    def choose_camera(self, camera: str | int) -> None:
        model = self.physics.model.ptr
        names = [model.camera(index).name for index in range(model.ncam)]
        self.camera_id = camera_index(camera, names)
        self._camera = None

    def render(self) -> Any:
        from dm_control.mujoco import Camera

        self._camera = self._camera or Camera(self.physics, self.size, self.size, self.camera_id)
        return self._camera.render().copy()

    def bodies_seen(self) -> np.ndarray:
        """int (H, W): the body that each pixel shows. The world and the sky are 0."""
        import mujoco

        model = self.physics.model
        ids, kinds = np.moveaxis(self.physics.render(self.size, self.size, self.camera_id, segmentation=True), 2, 0)
        seen = np.zeros(ids.shape, int)
        for kind, bodies in (
            (mujoco.mjtObj.mjOBJ_GEOM, model.geom_bodyid),
            (mujoco.mjtObj.mjOBJ_SITE, model.site_bodyid),
        ):
            shown = kinds == int(kind)
            seen[shown] = bodies[ids[shown]]
        return seen

    def segment(self) -> np.ndarray:
        """bool (H, W): the pixels of bodies that can move, according to the simulator."""
        return self.physics.model.body_weldid[self.bodies_seen()] != 0

    def paint(self, texture: str, pixels: np.ndarray) -> None:
        """Replaces a texture's pixels, in the model and in this environment's own GL context."""
        import mujoco

        model, contexts = self.physics.model, self.physics.contexts
        index = model.name2id(texture, "texture")
        model.tex_data[model.tex_adr[index] :][: pixels.size] = pixels.ravel()
        with contexts.gl.make_current() as context:
            context.call(mujoco.mjr_uploadTexture, model.ptr, contexts.mujoco.ptr, index)

    def close(self) -> None:
        if self.physics is not None:
            self.physics.free()
            self.physics = self._camera = None
