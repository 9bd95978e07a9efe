"""DOGB in MuJoCo."""

from collections.abc import Iterable

import mujoco
import numpy as np

from envs import panda
from envs.dogb import scene
from envs.dogb import task as dogb
from envs.simulated import MujocoScene


def _numbers(values: Iterable[float]) -> str:
    return " ".join(map(str, values))


def _geoms(boxes: list[scene.Box]) -> str:
    """They meet the arm, which has contype 1, and not each other."""
    geom = '<geom type="box" pos="{}" size="{}" rgba="{} 1" contype="0" solref=".01 1"/>'
    return "".join(geom.format(*map(_numbers, box)) for box in boxes)


def _camera(name: str, place: tuple[float, float, float]) -> str:
    back = np.subtract(place, scene.CAMERA_AIM)
    right = np.cross((0, 0, 1), back)
    axes = _numbers([*right, *np.cross(back, right)])
    return f'<camera name="{name}" pos="{_numbers(place)}" xyaxes="{axes}" fovy="{scene.CAMERA_FOVY}"/>'


def _xml() -> str:
    drives = zip(panda.JOINTS, dogb.STIFFNESS, dogb.EFFORT, strict=True)
    spare = '<geom name="furniture{}" class="decor" size=".1 .1 .1" pos="0 0 -5" group="3"/>'
    wall = 'class="decor" type="plane" size="2 2 1" material="wallpaper"'
    return f"""
    <option timestep="{1 / (dogb.RATE * dogb.SUBSTEPS)}" cone="elliptic" impratio="10"/>
    <asset>{"".join(panda.surface(name, 2 / scene.TEXTURE_SIDE) for name in ("wallpaper", "carpet"))}</asset>
    <worldbody>
      {_camera("front", scene.CAMERA)} {_camera("side", (1.3, 1.2, 1.3))} {_camera("top", (0.66, -0.1, 2.3))}
      <light directional="true" dir="-.5 .4 -1" diffuse=".4 .4 .4" specular=".4 .4 .4" castshadow="false"/>
      <geom type="plane" size="2 2 1" contype="0" material="carpet"/>
      <geom {wall} pos="{scene.WALL_X} 0 2" xyaxes="0 1 0 0 0 1"/>
      <geom {wall} pos="0 {scene.WALL_Y} 2" xyaxes="1 0 0 0 0 1"/>
      {_geoms(scene.CABINET)} {"".join(map(spare.format, range(scene.MAX_FURNITURE)))}
      <body name="robot" pos="{_numbers(scene.ROBOT_BASE)}" quat="{_numbers(scene.ROBOT_TURN)}">{panda.ARM}</body>
      <body name="drawer">
        <joint type="slide" axis="1 0 0" range="0 {scene.DRAWER_TRAVEL}" damping="{scene.DRAWER_DAMPING}"/>
        <inertial pos="0 0 .7" mass="{scene.DRAWER_MASS}" diaginertia=".1 .1 .1"/> {_geoms(scene.DRAWER)}
      </body>
    </worldbody>
    <actuator>{"".join(f'<position joint="{j}" kp="{k}" forcerange="-{f} {f}"/>' for j, k, f in drives)}</actuator>"""


class MujocoDrawer(dogb.DrawerTask, MujocoScene):
    def __init__(self, mode: str = "train", render_mode: str | None = None, size: int = 128) -> None:
        super().__init__(mode, render_mode, size)
        spec = panda.scene(_xml())
        for name, damping in zip(panda.JOINTS, dogb.DAMPING, strict=True):
            spec.joint(name).damping[0], spec.joint(name).armature = damping, dogb.ARMATURE
        self.physics = panda.compile_physics(spec, size)
        self.model, self.sim = self.physics.model.ptr, self.physics.data.ptr
        self.site = self.sim.site("grasp")

    def place(self, joints: np.ndarray) -> None:
        mujoco.mj_resetData(self.model, self.sim)
        self.sim.qpos[:9] = joints
        mujoco.mj_forward(self.model, self.sim)

    def drive(self, targets: np.ndarray) -> None:
        self.sim.ctrl[:] = targets
        mujoco.mj_step(self.model, self.sim, dogb.SUBSTEPS)
        mujoco.mj_kinematics(self.model, self.sim)

    def sense(self) -> dogb.Reading:
        places, speeds, axes = self.sim.qpos.copy(), self.sim.qvel.copy(), self.site.xmat.reshape(3, 3).copy()
        return dogb.Reading(places[:9], speeds[:9], self.site.xpos.copy(), axes, places[9], speeds[9])

    def decorate(self, room: scene.Room) -> None:
        for name, surface in ("wallpaper", room.wallpaper), ("carpet", room.carpet):
            self.paint(name, surface.pixels)
            self.model.material(name).specular[:], self.model.material(name).shininess[:] = surface.gloss, 0.05
        for index in range(scene.MAX_FURNITURE):
            geom = self.model.geom(f"furniture{index}")
            geom.group[:] = 0 if index < len(room.furniture) else 3  # group 3 is not drawn
            if index < len(room.furniture):
                geom.pos[:], geom.size[:], geom.rgba[:3] = room.furniture[index]
