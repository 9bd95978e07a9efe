"""What the MuJoCo tasks share: drawing, segmenting and repainting a scene in the environment's own GL context."""

from typing import Any

import gymnasium as gym
import numpy as np

from envs.errors import UserError


def checked(action: np.ndarray) -> np.ndarray:
    """An action, clipped to [-1, 1]."""
    if not np.isfinite(action).all():
        raise UserError("The action is not finite: the policy has diverged. Try a lower learning rate.")
    return np.clip(action, -1, 1)


class MujocoScene(gym.Env):
    metadata = {"render_modes": ["rgb_array"], "render_fps": 25}  # noqa: RUF012
    physics: Any  # dm_control's
    size: int
    _camera: Any = None  # kept: making one, as `physics.render` does each time, takes as long as a fast frame

    def render(self) -> Any:
        from dm_control.mujoco import Camera

        self._camera = self._camera or Camera(self.physics, self.size, self.size, camera_id=0)
        return self._camera.render().copy()

    def bodies_seen(self) -> np.ndarray:
        """int (H, W): the body that each pixel shows. The world and the sky are 0."""
        import mujoco

        model = self.physics.model
        ids, kinds = np.moveaxis(self.physics.render(self.size, self.size, camera_id=0, segmentation=True), 2, 0)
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
