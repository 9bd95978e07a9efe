"""Which tasks and modes exist, and what users may call them."""

from dataclasses import dataclass

from envs.errors import UserError, nearest
from envs.gl import import_dm_control

INTENSITIES = ("0.025", "0.05", "0.1", "0.15", "0.2", "0.3", "0.4", "0.5")
DMCGB_MODES = ("train", "color_easy", "color_hard", "video_easy", "video_hard")
MODES = {
    "DMC-GB": (*DMCGB_MODES, *(f"distracting_{intensity}" for intensity in INTENSITIES)),
    "RMDB": ("train", "test1", "test2", "test3", "test4", "test5"),
    "DOGB": ("train", "backgrounds", "scenarios"),
}


@dataclass(frozen=True)
class Task:
    name: str  # the one spelling that folders and results use
    benchmark: str  # a key of MODES
    image_size: int = 84

    def mode(self, name: str) -> str:
        """The proper spelling of one of this task's modes."""
        mode, modes = _plain(name), MODES[self.benchmark]
        if mode in modes:
            return mode
        for benchmark, others in MODES.items():
            if mode in others:
                raise UserError(f"Mode {mode} belongs to {benchmark}. {self.name} has: {', '.join(modes)}.")
        raise UserError(f"Unknown mode {name!r}. Did you mean {nearest(mode, modes)}?")


def _plain(name: str) -> str:
    return name.strip().lower().replace("-", "_").replace(" ", "_")


def suite_tasks() -> dict[str, tuple[str, str]]:
    """Every dm_control suite task, as `domain_task`: (domain, task)."""
    import_dm_control()
    from dm_control import suite

    return {f"{domain}_{task}".lower(): (domain, task) for domain, task in suite.ALL_TASKS}


def find_task(name: str) -> Task:
    """The task that `name` means, whatever its case and dashes."""
    known = suite_tasks()
    plain = {"cup_catch": "ball_in_cup_catch"}.get(_plain(name), _plain(name))
    if plain not in known:
        raise UserError(f"Unknown task {name!r}. Did you mean {nearest(plain, known)}? See `python -m envs list`.")
    return Task(plain, "DMC-GB")
