"""Where fovea's own scripts are: beside `envs`, in a checkout and in an installation alike."""

from pathlib import Path

import envs

ROOT = Path(envs.__file__).resolve().parent.parent
NAMES = ("drqv2_expert", "segnet_pretrain", "eagle", "eagle_redraw", "svea", "dda", "d3a", "eagle_act")
BASELINES = ("drqv2", "rad", "pad", "soda", "sgqn", "tlda", "vai", "pieg", "sam_expert", "plus_expert")
SCRIPTS = {name: ROOT / f"{name}.py" for name in NAMES}
SCRIPTS |= {name: ROOT / "baselines" / f"{name}.py" for name in BASELINES}
OFFLINE = ("segnet_pretrain", "eagle_act")  # they learn from a set, and a step of theirs is an update


def module_name(script: str) -> str:
    return f"baselines.{script}" if script in BASELINES else script
