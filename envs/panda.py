"""Puts the Franka Panda of gymnasium-robotics into a scene.

The package's coarse collision meshes are drawn in place of its visual ones, which have sixty times the triangles.
"""

import importlib.util
from pathlib import Path
from typing import Any

import mujoco

from envs.errors import UserError
from envs.textures import SIDE

JOINTS = [f"robot:panda0_{name}" for name in (*(f"joint{k}" for k in range(1, 8)), "finger_joint1", "finger_joint2")]
ARM = '<include file="chain.xml"/>'  # goes inside the body that carries it

# Collision bits: the arm touches the scene but not itself. A geom of class "decor" touches nothing.
PREAMBLE = """
<include file="assets.xml"/>
<visual>
  <quality shadowsize="0" numslices="12" numstacks="6" numquads="1"/>
  <headlight ambient=".45 .45 .45" diffuse=".3 .3 .3" specular="0 0 0"/>
  <map znear=".05"/>
</visual>
<statistic extent="2"/>
<default><default class="decor"><geom type="box" contype="0" conaffinity="0" mass="0"/></default></default>
"""


def surface(name: str, repeat: float) -> str:
    """The assets of a surface that `MujocoScene.paint` can cover. Its texture repeats this often in two metres."""
    return f"""
    <texture name="{name}" type="2d" builtin="flat" rgb1="1 1 1" width="{SIDE}" height="{SIDE}"/>
    <material name="{name}" texture="{name}" texrepeat="{repeat} {repeat}" texuniform="true" specular="0"/>"""


def scene(xml: str) -> Any:
    """The editable model of `xml`, the inside of an MJCF file that holds ARM. The site "grasp" is between the fingers.

    The arm's weight is compensated, as the real one's is, and its joints are measured as Franka measures them.
    """
    package = importlib.util.find_spec("gymnasium_robotics")  # found, not imported: only its files are needed
    if package is None or package.origin is None:
        raise UserError("The arm's model is missing. Run `pip install gymnasium-robotics`.")
    folder = Path(package.origin).parent / "envs/assets/kitchen_franka/franka_assets"
    include = {name: (folder / name).read_bytes() for name in ("assets.xml", "chain.xml")}
    spec = mujoco.MjSpec.from_string(f"<mujoco>{PREAMBLE}{xml}</mujoco>", include=include)
    spec.meshdir, spec.option.integrator = str(folder / "meshes"), mujoco.mjtIntegrator.mjINT_IMPLICITFAST

    for body in (body for body in spec.bodies if body.name.startswith("panda0")):
        body.gravcomp = 1
        for geom in body.geoms:
            if geom.meshname.endswith("_col"):
                dark = geom.meshname in ("link0_col", "link3_col", "link7_col")
                geom.group, geom.conaffinity, geom.rgba = 0, 0, (0.25, 0.25, 0.28, 1) if dark else (0.8, 0.82, 0.85, 1)
            else:
                spec.delete(geom)
    for mesh in (mesh for mesh in spec.meshes if mesh.name.endswith("_viz")):
        spec.delete(mesh)

    spec.mesh("finger_col").scale = (1, 1, 1)  # the package lengthens the fingers for its kitchen
    for side, sign in ("left", 1), ("right", -1):
        finger = spec.body(f"panda0_{side}finger")
        plain = {"default": spec.default, "conaffinity": 0}
        turn, box, mesh = (
            (1, 0, 0, 0) if sign > 0 else (0, 0, 0, 1),
            mujoco.mjtGeom.mjGEOM_BOX,
            mujoco.mjtGeom.mjGEOM_MESH,
        )
        finger.add_geom(**plain, type=mesh, meshname="finger_col", quat=turn, contype=0, rgba=(0.1, 0.1, 0.1, 1))
        finger.add_geom(**plain, type=box, size=(0.01, 0.007, 0.027), pos=(0, sign * 0.007, 0.027), group=3)

    for link in "panda0_link6", "panda0_link7":  # the package turns the zeros of these two
        spec.body(link).alt.euler = (1.5707963, 0, 0)
    spec.joint(JOINTS[3]).range, spec.joint(JOINTS[5]).range = (-3.0718, -0.0698), (-0.0175, 3.7525)
    for name in JOINTS:
        spec.joint(name).damping[0], spec.joint(name).armature = 0, 0.1
    spec.body("panda0_link7").add_site(name="grasp", pos=(0, 0, 0.2104), quat=(0.92388, 0, 0, -0.382683), group=4)
    return spec


def compile_physics(spec: Any, size: int) -> Any:
    from dm_control.mujoco import Physics, wrapper

    spec.visual.global_.offwidth = spec.visual.global_.offheight = size
    return Physics.from_model(wrapper.MjModel(spec.compile()))
