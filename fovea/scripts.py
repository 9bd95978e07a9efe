"""Where fovea's own scripts are: beside `envs`, in a checkout and in an installation alike. And their heads."""

import ast
import fnmatch
import re
import sys
import types
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import envs
from envs import UserError

ROOT = Path(envs.__file__).resolve().parent.parent
NAMES = ("drqv2_expert", "segnet_pretrain", "eagle", "eagle_redraw", "svea", "dda", "d3a", "eagle_act")
BASELINES = ("drqv2", "rad", "pad", "soda", "sgqn", "tlda", "vai", "pieg", "sam_expert", "plus_expert")
SCRIPTS = {name: ROOT / f"{name}.py" for name in NAMES}
SCRIPTS |= {name: ROOT / "baselines" / f"{name}.py" for name in BASELINES}
OFFLINE = ("segnet_pretrain", "eagle_act")  # they learn from a set, and a step of theirs is an update
TEACHERS = dict.fromkeys(("eagle", "eagle_redraw", "plus_expert", "sam_expert"), "drqv2_expert")
TEACHERS |= dict.fromkeys(("dda", "d3a"), "segnet_pretrain")
SLOW_IMPORT = re.compile(r"(import|from) (torch|tensordict)\b")


def module_name(script: str) -> str:
    return f"baselines.{script}" if script in BASELINES else script


@dataclass
class Head:
    """What is known of a script without running it."""

    defaults: dict[str, Any]
    presets: dict[str, dict[str, Any]]

    def preset(self, name: str, task: str) -> dict[str, Any]:
        rows = [row for pattern, row in self.presets.items() if fnmatch.fnmatch(f"{name} {task}", pattern)]
        return self.defaults | {key: value for row in rows for key, value in row.items()}


def read_head(path: Path) -> Head:
    """Runs a script only as far as its PRESETS, and without torch."""
    module = sys.modules["opening"] = types.ModuleType("opening")  # dataclasses look their module up
    try:
        tree = ast.parse(path.read_bytes())
        last = [ast.unparse(statement).startswith("PRESETS") for statement in tree.body].index(True)
        tree.body = [statement for statement in tree.body[: last + 1] if not SLOW_IMPORT.match(ast.unparse(statement))]
        exec(compile(tree, path, "exec"), vars(module))
        return Head(asdict(module.Args()), module.PRESETS)
    except Exception as error:  # it may be the user's code
        raise UserError(f"Cannot read Args and PRESETS from {path} ({type(error).__name__}: {error}).") from None
