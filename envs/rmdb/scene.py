"""RMDB's scene: an arm at a table, three distractors, each task's objects, and the look of each mode.

Lengths are in metres. The arm's base is the origin, the table top is z = 0, and camera 0 looks back along x.
"""

from typing import NamedTuple

from envs import panda

RGB = tuple[float, float, float]


class Look(NamedTuple):
    table: tuple[str, RGB, RGB]  # the arguments of `textures.texture`
    tint: RGB  # multiplies the wall, the floor, the pedestal, the cube, the peg and the board
    distractors: tuple[RGB, RGB, RGB]


LOOKS = {
    "train": Look(("plain", (0.95, 0.95, 0.95), (0, 0, 0)), (1, 1, 1),
                  ((0.1, 0.3, 0.9), (0.9, 0.8, 0.1), (0.6, 0.2, 0.8))),
    "test1": Look(("marble", (0.8, 0.75, 0.7), (0.3, 0.3, 0.4)), (1, 0.5, 1),
                  ((0.9, 0.5, 0.1), (0.1, 0.8, 0.8), (0.2, 0.2, 0.2))),
    "test2": Look(("carpet", (0.02, 0.02, 0.02), (0.2, 0.2, 0.22)), (0.5, 0.9, 0.8),
                  ((1, 1, 1), (0.9, 0.3, 0.6), (0.3, 0.8, 0.2))),
    "test3": Look(("concrete", (0.35, 0.35, 0.35), (0.7, 0.7, 0.68)), (0.5, 0.1, 0.1),
                  ((0.2, 0.7, 0.3), (0.2, 0.2, 0.7), (0.9, 0.6, 0.5))),
    "test4": Look(("wood", (0.9, 0.75, 0.55), (0.65, 0.45, 0.25)), (0.1, 0.5, 0.8),
                  ((0.8, 0.1, 0.1), (0.5, 0.5, 0.5), (0.9, 0.9, 0.2))),
    "test5": Look(("sponge", (0.9, 0.8, 0.3), (0.5, 0.4, 0.1)), (0.3, 0.2, 0),
                  ((0.5, 0.1, 0.6), (0.1, 0.5, 0.2), (0.2, 0.7, 0.9))),
    # For choosing settings. It shares no pattern and no colour with a test.
    "validation": Look(("dots", (0.2, 0.3, 0.45), (0.55, 0.6, 0.5)), (0.8, 0.35, 0.45),
                       ((0.55, 0.35, 0.15), (0.6, 0.9, 0.6), (0.7, 0.7, 1))),
}  # fmt: skip
TINTED = ("wall", "floor", "pedestal", "cube", "object/peg", "board")  # materials

# The hand follows the body "target", to which it is welded, pointing down.
ROOM = f"""
<option timestep=".005"/>
<asset>
  {panda.surface("table", 4)}
  <material name="wall" rgba=".8 .8 .75 1" specular="0"/> <material name="floor" rgba=".2 .3 .3 1" specular="0"/>
  <material name="pedestal" rgba=".7 .55 .4 1"/> <material name="board" rgba=".6 .45 .3 1"/>
  <material name="cube" rgba=".2 .75 .25 1"/>
</asset>
<worldbody>
  <camera name="front" pos="1.2 0 .8" xyaxes="0 1 0 -.72 0 .69" fovy="50"/>
  <camera name="left" pos=".55 .5 .8" xyaxes="-1 0 0 0 -.85 .53" fovy="50"/>
  <camera name="right" pos=".55 -.5 .8" xyaxes="1 0 0 0 .85 .53" fovy="50"/>
  <light directional="true" dir="-.3 .3 -1" diffuse=".35 .35 .35" specular="0 0 0" castshadow="false"/>
  <geom class="decor" type="plane" size="1.6 2 1" pos=".6 0 -.6" material="floor"/>
  <geom class="decor" type="plane" size="1 2 1" pos="-.7 0 .3" zaxis="1 0 0" material="wall"/>
  <geom class="decor" size=".16 .16 .3" pos="-.02 0 -.3" material="pedestal"/>
  <geom class="decor" type="plane" size=".4 .6 1" pos=".55 0 0" material="table"/>
  <geom type="plane" size="1 1 1" group="3"/>
  <body name="distractor0" mocap="true">
    <geom name="distractor0" class="decor" type="sphere" size=".04" pos="0 0 .04"/>
  </body>
  <body name="distractor1" mocap="true"><geom name="distractor1" class="decor" size=".03 .03 .03" pos="0 0 .03"/></body>
  <body name="distractor2" mocap="true">
    <geom name="distractor2" class="decor" type="cylinder" size=".03 .05" pos="0 0 .05"/>
  </body>
  <body name="target" mocap="true"><site name="target" quat="0 1 0 0" group="4"/></body>
  <body name="robot">{panda.ARM}</body>
</worldbody>
<equality><weld site1="target" site2="grasp" solref=".03 1"/></equality>
"""

DISC = """
<worldbody><body name="goal" mocap="true">
  <geom class="decor" type="cylinder" size=".0475 .001" pos="0 0 .001" rgba=".9 .1 .1 1"/>
</body></worldbody>"""

CUBE = """
<worldbody><body name="object" pos="2 0 .035">
  <freejoint name="cube"/> <geom type="box" size=".035 .035 .035" mass=".3" material="cube" friction=".6" priority="1"/>
</body></worldbody>"""

BOX = """
<default><default class="box"><geom type="box" rgba=".85 .15 .15 1" friction=".2" priority="1"/></default></default>
<worldbody><body name="goal" mocap="true" childclass="box">
  <geom size=".065 .075 .003" pos="0 0 .003"/>
  <geom size=".005 .075 .04" pos=".06 0 .04"/> <geom size=".005 .075 .04" pos="-.06 0 .04"/>
  <geom size=".065 .005 .04" pos="0 .07 .04"/> <geom size=".065 .005 .04" pos="0 -.07 .04"/>
</body></worldbody>"""

NAILS = {"0 .7 0": (0.025, 0.077), ".9 0 0": (-0.025, 0.033), "1 .5 0": (-0.025, -0.033), ".9 .9 0": (0.025, -0.077)}
NAIL_TRAVEL = 0.041
NAIL = """
<body name="nail{0}" pos="{2[0]} {2[1]} .09" gravcomp="1">
  <joint name="nail{0}" type="slide" axis="0 0 1" range="0 .041" frictionloss="10" damping="20" armature="1"/>
  <geom type="cylinder" size=".016 .003" pos="0 0 .003" rgba="{1} 1" conaffinity="2" contype="0"/>
  <geom class="decor" type="cylinder" size=".006 .025" pos="0 0 -.025" rgba=".3 .3 .3 1"/>
</body>"""
BOARD = f"""
<worldbody><body name="goal" mocap="true">
  <geom type="box" size=".045 .1 .045" pos="0 0 .045" material="board" friction=".2" priority="1"/>
  {"".join(NAIL.format(index, *nail) for index, nail in enumerate(NAILS.items()))}
</body></worldbody>"""

# What the hand holds, in the frame of the site "grasp", whose z points down.
PEG = """
<asset><material name="peg" rgba=".2 .7 .4 1"/></asset>
<worldbody><body name="object" gravcomp="0">
  <joint axis="1 0 0" damping=".01" armature=".0002"/> <joint axis="0 1 0" damping=".01" armature=".0002"/>
  <geom type="capsule" size=".003" fromto="0 0 0 0 0 .03" contype="0" conaffinity="0" mass="0" rgba=".2 .2 .2 1"/>
  <geom type="cylinder" size=".03 .035" pos="0 0 .065" mass=".1" conaffinity="0" material="peg"/>
  <site name="tool" pos="0 0 .065" group="4"/>
</body></worldbody>"""

HAMMER = """
<worldbody><body name="object" gravcomp="1">
  <geom type="capsule" size=".011" fromto="-.04 0 0 .1 0 0" mass=".1" conaffinity="0" rgba=".55 .3 .1 1"/>
  <geom type="cylinder" size=".022 .04" pos=".1 0 .01" mass=".3" contype="3" conaffinity="0" rgba=".25 .3 .45 1"/>
  <site name="tool" pos=".1 0 .05" group="4"/>
</body></worldbody>"""
