"""Which tasks and modes exist, and what users may call them."""

import importlib.util
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import gymnasium as gym

from envs import suites
from envs.errors import UserError, nearest
from envs.gl import import_dm_control
from envs.own import external, names

INTENSITIES = ("0.025", "0.05", "0.1", "0.15", "0.2", "0.3", "0.4", "0.5")
DMCGB_MODES = ("train", "color_easy", "color_hard", "video_easy", "video_hard")
MODES = {
    "DMC-GB": (
        *DMCGB_MODES,
        *("color_video_easy", "color_video_hard"),
        *(f"distracting_{intensity}" for intensity in INTENSITIES),
    ),
    "RMDB": ("train", "test1", "test2", "test3", "test4", "test5", "validation"),
    "DOGB": ("train", "backgrounds", "scenarios"),
}

# The suite's domains and tasks whose camera 0 does not show the robot well.
CAMERAS = {"dog_fetch": "y-axis", "lqr": "cam1", "quadruped": "y"}


@dataclass(frozen=True)
class Task:
    name: str  # the one spelling that folders and results use
    benchmark: str  # a key of MODES, or "gymnasium" for a user's own environment
    image_size: int = 84
    action_repeat: int = 2  # what `make_env` uses unless told otherwise
    frame_stack: int = 3
    modes: tuple[str, ...] = ()  # of a task that belongs to no benchmark
    camera: str | None = None  # the default camera, where it is not camera 0
    expert: str | None = None  # a scripted teacher as `module:name`, where a suite has one

    @property
    def copyable(self) -> bool:
        """Whether other processes can make it. Isaac Sim fills a GPU, and they would not find a notebook's task."""
        if self.benchmark == "gymnasium":
            return not external.only_in_this_process(self.name)
        return not self.name.endswith("_isaac")

    def all_modes(self) -> tuple[str, ...]:
        return self.modes or MODES[self.benchmark]

    def usual_modes(self) -> tuple[str, ...]:
        """Those that the papers report."""
        others = "distracting", "color_video", "validation"
        return tuple(mode for mode in self.all_modes() if not mode.startswith(others))

    def mode(self, name: str) -> str:
        """The proper spelling of one of this task's modes."""
        mode, modes = _plain(name), self.all_modes()
        if name in modes:
            return name
        if mode in modes:
            return mode
        for benchmark, others in MODES.items():
            if mode in others:
                raise UserError(f"Mode {mode} belongs to {benchmark}. {self.name} has: {', '.join(modes)}.")
        raise UserError(f"Unknown mode {name!r}. Did you mean {nearest(mode, modes)}?")


MANIPULATION = {
    **{f"rmdb_{name}": Task(f"rmdb_{name}", "RMDB", 84, 1, 1) for name in ("reach", "push", "pegbox", "hammer")},
    **{name: Task(name, "DOGB", 128, 1, 1) for name in ("dogb_drawer", "dogb_drawer_isaac")},
}


def _plain(name: str) -> str:
    return name.strip().lower().replace("-", "_").replace(" ", "_")


def suite_tasks() -> dict[str, tuple[str, str]]:
    """Every dm_control suite task, as `domain_task`: (domain, task)."""
    import_dm_control()
    from dm_control import suite

    return {f"{domain}_{task}".lower(): (domain, task) for domain, task in suite.ALL_TASKS}


def find_task(name: str, env_kwargs: Mapping[str, Any] | None = None) -> Task:
    """The task that `name` means, whatever its case and dashes.

    `module:Id-v0` is a gymnasium environment, and so is an id that is registered already, or Fetch's or Meta-World's.
    Its `env_kwargs` become part of its name. Those that are text are read as Python literals, if they are any.
    """
    name, arguments = names.split(name)
    arguments |= {key.replace("-", "_"): names.parse(value) for key, value in (env_kwargs or {}).items()}
    registered = {_plain(env_id): env_id for env_id in gym.registry}
    if robots := suites.of(name):
        name = suites.full_name(robots, name)
        env_id = name.partition(":")[2]
        robots.check(env_id, arguments)
        name = names.join(name, arguments)
        return Task(name, "gymnasium", 84, 1, 3, external.modes(name), expert=robots.expert(env_id, arguments))
    if name in gym.registry:
        name = f"gymnasium:{name}"
    elif _plain(name) in registered:
        name = f"gymnasium:{registered[_plain(name)]}"
    if ":" in name:
        name = names.join(name, arguments)
        return Task(name, "gymnasium", 84, 1, 3, external.modes(name))

    suite = suite_tasks()
    known = [*suite, *MANIPULATION]
    plain = {"cup_catch": "ball_in_cup_catch"}.get(_plain(name), _plain(name))
    if plain not in known:
        ids = [key for key in reversed(registered) if "/" not in key]
        guess = nearest(plain, [*known, *ids])
        fix = "See `python -m envs list`."
        if re.search(r"_v\d+$", plain):
            fix = f"If a module registers it, give module:{name}."
        if re.fullmatch(r"[a-z-]+-v3", name):
            fix += f" For Meta-World's, give --env Meta-World/MT1 --env-kwargs env_name {name}."
        guess = registered.get(guess, guess)
        raise UserError(f"Unknown task {name!r}. Did you mean {guess}? {fix}")
    if arguments:
        raise UserError(f"{plain} takes no arguments. Leave out --env-kwargs, which is for gymnasium environments.")
    if plain == "dogb_drawer_isaac" and importlib.util.find_spec("isaacsim") is None:
        needs = "needs Isaac Sim 6, Python 3.12 and an RTX GPU"
        fix = '`pip install -e ".[isaac]"` in the checkout'
        raise UserError(f"{plain} {needs}: {fix}. Or use dogb_drawer, the same task in MuJoCo.")
    if plain in MANIPULATION:
        return MANIPULATION[plain]
    domain, _ = suite[plain]
    return Task(plain, "DMC-GB", camera=CAMERAS.get(plain, CAMERAS.get(domain)))
