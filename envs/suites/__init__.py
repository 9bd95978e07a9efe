"""Fetch and Meta-World: what other people's robot suites need in order to be learned from pixels."""

import contextlib
import io
import re
import sys
from importlib import import_module, metadata

import gymnasium as gym

from envs.errors import UserError, nearest
from envs.gl import INSTALL_MUJOCO
from envs.suites.fetch import Fetch
from envs.suites.meta_world import MetaWorld
from envs.suites.suite import Suite

SUITES = Fetch(), MetaWorld()
MUJOCO = (3, 8), (4, 2)  # the first and the last version on which both have run


def of(name: str) -> Suite | None:
    """The suite of `Id-v0` or `module:Id-v0`. A module of the user's own keeps its environments to itself."""
    module, _, env_id = name.partition(",")[0].rpartition(":")
    for suite in SUITES:
        if module in ("", "gymnasium", suite.module) and re.fullmatch(suite.ids, env_id, re.IGNORECASE):
            return suite
    return None


def full_name(suite: Suite, name: str) -> str:
    """`module:Id-v0`, as the suite spells it."""
    with contextlib.redirect_stderr(io.StringIO()):  # gymnasium-robotics prints news of its other environments
        try:
            import_module(suite.module)
        except ModuleNotFoundError as error:
            raise UserError(f"{name} needs {error.name}. Run `pip install {suite.requirement}`.") from None
    wanted = name.rpartition(":")[2]
    known = {env_id.lower(): env_id for env_id in gym.registry if suite.is_task(env_id)}
    if wanted.lower() not in known:
        guess = known[nearest(wanted.lower(), known)]
        raise UserError(f"Unknown task {wanted!r}. Did you mean {guess}? See `python -m envs list`.")
    return f"{suite.module}:{known[wanted.lower()]}"


def mend() -> None:
    """Lets the suites that have been imported, also by a user's module, run on today's MuJoCo.

    The last MuJoCo on which both run unaided is 3.11. It lays textures on floors differently, so going back to it
    would change DMC-GB's frames under every stored policy.
    """
    for suite in SUITES:
        if sys.modules.get(suite.module):
            suite.mend()


def advice() -> str | None:
    """What to do when a suite's environment cannot be made, if MuJoCo's version is a cause."""
    version = metadata.version("mujoco")
    if MUJOCO[0] <= tuple(map(int, version.split(".")[:2])) <= MUJOCO[1]:
        return None
    return f"The likely cause is MuJoCo {version}, on which it has never run. {INSTALL_MUJOCO}"
