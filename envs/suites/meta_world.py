"""Meta-World's Sawyer arm (Yu et al. 2019), one task at a time."""

import re
import warnings
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from envs.errors import UserError, nearest
from envs.own.gymnasium_mujoco import View
from envs.suites.suite import Suite
from envs.suites.workspace import Workspace

SINGLE_TASKS = "Meta-World/MT1", "Meta-World/goal_observable", "Meta-World/goal_hidden"
STEPS = 200  # as in TD-MPC2. Of Meta-World's own 500, an expert would spend most at rest.


class SawyerTable(Workspace):
    usual_view = View((0, 0.68, 0.12), 1.15, azimuth=165, elevation=-35, follows=False)
    robot = "base"
    scenery = "table_wood", "wall_metal"

    def goal_sites(self) -> list[str]:
        return [name for name, _ in self.simulation._target_site_config]

    def _ready_camera(self) -> Any:
        """Some tasks place the goal's marker in the data, and the last forward pass of a step moves it back."""
        for name, place in self.simulation._target_site_config:
            self.simulation.data.site(name).xpos = place
        return super()._ready_camera()


class MetaWorld(Suite):
    module = "metaworld"
    requirement = "metaworld==3.0.0"
    ids = r"Meta-World/.*"
    workspace = SawyerTable
    joints = (*(f"right_j{index}" for index in range(7)), "r_close", "l_close")

    def is_task(self, env_id: str) -> bool:
        return env_id in SINGLE_TASKS

    def check(self, env_id: str, arguments: dict[str, Any]) -> None:
        from metaworld.policies import ENV_POLICY_MAP

        if "env_name" not in arguments:
            raise UserError(f"{env_id} needs a task. Add one, as in --env-kwargs env_name reach-v3.")
        if (task := _task(arguments)) not in ENV_POLICY_MAP:
            raise UserError(f"Meta-World has no task {task!r}. Did you mean {nearest(task, ENV_POLICY_MAP)}?")

    def expert(self, env_id: str, arguments: dict[str, Any]) -> str | None:
        from metaworld.policies import ENV_POLICY_MAP

        return f"metaworld.policies:{ENV_POLICY_MAP[_task(arguments)].__name__}"

    def mend(self) -> None:
        """It fills a weld's whole row of data, which has grown from 11 numbers to 12."""
        from metaworld.sawyer_xyz_env import SawyerMocapBase

        SawyerMocapBase.reset_mocap_welds = _reset_welds  # type: ignore[method-assign, assignment]

    def make(self, spec: EnvSpec, options: dict[str, Any]) -> gym.Env:
        """Each episode draws its own object and goal. Meta-World would keep one, or fifty, which pixels give away."""
        warnings.filterwarnings("ignore", "Constant.s. may be too high")  # its policies count on being clipped
        usual = {"seed": 0, "max_episode_steps": STEPS} | ({"num_goals": 1} if spec.name == "MT1" else {})
        render_mode = options.pop("render_mode", None)  # which two of the three ids refuse
        env = super().make(spec, usual | options)
        if env.has_wrapper_attr("toggle_sample_tasks_on_reset"):
            env.reset()
            env.get_wrapper_attr("toggle_sample_tasks_on_reset")(False)
        base: Any = env.unwrapped
        base.render_mode = render_mode
        base._freeze_rand_vec = False
        base.seeded_rand_vec = True
        return env


def _reset_welds(env: Any) -> None:
    import mujoco

    anchor, place, turn, torque_scale = (0, 0, 0), (0, 0, 0), (-1, 0, 0, 0), 5
    welds = env.model.eq_type == int(mujoco.mjtEq.mjEQ_WELD)
    env.model.eq_data[welds, :11] = *anchor, *place, *turn, torque_scale


def _task(arguments: dict[str, Any]) -> str:
    return re.sub("-goal-(observable|hidden)$", "", str(arguments["env_name"]))
