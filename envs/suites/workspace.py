"""Draws an arm at its table, and tells the task from the scenery."""

from typing import Any

import numpy as np

from envs.own.gymnasium_mujoco import Renderer, View


class Workspace(Renderer):
    """A suite names its view and its parts."""

    usual_view: View
    robot: str  # the body from which the arm descends
    scenery: tuple[str, ...]  # the materials of the bodies that a video hides, besides the floor

    def goal_sites(self) -> list[str]:
        raise NotImplementedError

    def prepare(self, model: Any) -> View:
        """Shadows and mirrors each draw the whole scene again, which was nine tenths of a step in software."""
        model.vis.quality.shadowsize = 0
        model.vis.quality.numslices = 12
        model.vis.quality.numstacks = 6
        model.vis.quality.numquads = 1
        model.mat_reflectance[:] = 0
        return self.usual_view

    def regions(self) -> dict[str, np.ndarray]:
        """bool (H, W) each: the pixels of the arm, of the goal's marker, and of all that the arm works on."""
        import mujoco

        model = self.physics.model.ptr
        ids, kinds = seen = self._objects_seen()
        bodies = self._bodies(seen)
        markers = [model.site(name).id for name in self.goal_sites()]
        goal = (kinds == int(mujoco.mjtObj.mjOBJ_SITE)) & np.isin(ids, markers)
        arm = (model.body_rootid[bodies] == model.body(self.robot).id) & ~goal
        behind = (bodies == 0) | self._is_scenery()[bodies]
        return {"arm": arm, "object": ~(arm | goal | behind), "goal": goal}

    def segment(self) -> np.ndarray:
        return np.any(list(self.regions().values()), axis=0)

    def backdrop(self) -> tuple[np.ndarray, np.ndarray]:
        import mujoco

        model = self.physics.model.ptr
        ids, kinds = self._objects_seen()
        behind = self._is_scenery()[model.geom_bodyid] | (model.geom_type == int(mujoco.mjtGeom.mjGEOM_PLANE))
        scenery = kinds == int(mujoco.mjtObj.mjOBJ_GEOM)
        scenery[scenery] = behind[ids[scenery]]
        return kinds == -1, scenery

    def _is_scenery(self) -> np.ndarray:
        """For each body. Some tables have no name."""
        model = self.physics.model.ptr
        materials = [index for index in range(model.nmat) if model.material(index).name in self.scenery]
        return np.isin(np.arange(model.nbody), model.geom_bodyid[np.isin(model.geom_matid, materials)])
