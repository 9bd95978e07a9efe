"""Where fovea's own scripts are: beside `envs`, in a checkout and in an installation alike."""

from pathlib import Path

import envs
from envs.folders import BASELINES

ROOT = Path(envs.__file__).resolve().parent.parent
NAMES = ("drqv2_expert", "segnet_pretrain", "eagle", "eagle_redraw", "svea", "dda", "d3a")
SCRIPTS = {name: ROOT / f"{name}.py" for name in (*NAMES, "eagle_act")}
SCRIPTS |= {name: ROOT / "baselines" / f"{name}.py" for name in BASELINES}
VECTORIZED = ("drqv2_expert", "eagle", "eagle_redraw")  # on the fast loop; the others step one environment
# What builds each baseline's agent from a frame's side, the number of actions and the settings.
AGENTS = {name: name.upper() for name in BASELINES}
AGENTS |= {"drqv2": "PixelDrQv2", "tlda": "SAC", "sam_expert": "SamExpert", "plus_expert": "make_agent"}


def module_name(script: str) -> str:
    return f"baselines.{script}" if script in BASELINES else script
