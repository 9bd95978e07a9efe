"""Where fovea's own scripts are: beside `envs`, in a checkout and in an installation alike."""

from pathlib import Path

import envs

ROOT = Path(envs.__file__).resolve().parent.parent
NAMES = ("drqv2_expert", "segnet_pretrain", "eagle", "svea", "dda", "d3a")
SCRIPTS = {name: ROOT / f"{name}.py" for name in NAMES}
