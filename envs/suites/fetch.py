"""gymnasium-robotics' Fetch arm (Plappert et al. 2018)."""

import functools
import re
from typing import Any

from envs.own.gymnasium_mujoco import View
from envs.suites.suite import Suite
from envs.suites.workspace import Workspace

ARM = "shoulder_pan", "shoulder_lift", "upperarm_roll", "elbow_flex", "forearm_roll", "wrist_flex", "wrist_roll"
CONTROLLERS = {"Reach": "reach", "Push": "push", "PickAndPlace": "pick_and_place"}


class FetchTable(Workspace):
    usual_view = View((1.34, 0.75, 0.52), 0.85, azimuth=180, elevation=-35, follows=False)
    long_view = View((1.35, 0.75, 0.4), 1.35, azimuth=180, elevation=-50, follows=False)  # of the sliding table
    robot = "robot0:base_link"
    scenery = ("table_mat",)

    def prepare(self, model: Any) -> View:
        view = super().prepare(model)
        model.geom_group[model.geom_bodyid == model.body("robot0:mocap").id] = 4  # hides the controller's long axes
        return self.long_view if self.simulation.fullpath.endswith("slide.xml") else view

    def goal_sites(self) -> list[str]:
        return ["target0"]


class Fetch(Suite):
    module = "gymnasium_robotics"
    requirement = "gymnasium-robotics"
    ids = r"Fetch(Reach|Push|Slide|PickAndPlace)(Dense)?(-v\d+)?"
    workspace = FetchTable
    joints = tuple(f"robot0:{name}_joint" for name in (*ARM, "r_gripper_finger", "l_gripper_finger"))

    def is_task(self, env_id: str) -> bool:
        return bool(re.fullmatch(self.ids, env_id)) and not env_id.endswith("-v1")  # those need mujoco-py

    def expert(self, env_id: str, arguments: dict[str, Any]) -> str | None:
        name = CONTROLLERS.get(re.sub(r"Fetch|Dense|-v\d+", "", env_id))
        return name and f"envs.suites.fetch_controllers:{name}"

    def mend(self) -> None:
        """Its accessors of joints assert that a NumPy integer is among MuJoCo's enums, which fails from 3.12 on."""
        from gymnasium_robotics.utils import mujoco_utils

        for field in "qpos", "qvel":
            setattr(mujoco_utils, f"get_joint_{field}", functools.partial(_get_joint, field))
            setattr(mujoco_utils, f"set_joint_{field}", functools.partial(_set_joint, field))


def _get_joint(field: str, model: Any, data: Any, name: str) -> Any:
    return getattr(data.joint(name), field).copy()


def _set_joint(field: str, model: Any, data: Any, name: str, value: Any) -> None:
    getattr(data.joint(name), field)[:] = value
