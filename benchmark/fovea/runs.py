"""Reads run folders: what each run was, what it scored, and whether it is finished."""

import json
import math
import re
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

from envs import UserError

FORMAT = 1
# Keys of config.json that decide no result, as in the scripts. Of a path, what it leads to is recorded instead.
FREE = re.compile("format|presets|device|compile|checkpoint_every|eval_.*|.*_dir|expert|segmenter")
LOG, SLURM_JOB = "log.txt", "slurm_job"  # what a sweep adds to a run's folder
RMDB_TESTS = [f"test{number}" for number in range(1, 6)]
Refusal = UserError  # its released name


@dataclass(frozen=True)
class Score:
    """A run's means over the episodes of one mode."""

    returns: float
    success: float | None
    episodes: int
    data: str


@dataclass(eq=False)
class Run:
    folder: Path
    config: dict[str, Any]
    scores: dict[str, Score] = field(default_factory=dict)
    segmenter: bool = False  # a finished run of segnet_pretrain.py, which has no scores

    def __post_init__(self) -> None:
        self.algo, self.preset, self.task, self.seed = (self.config[key] for key in ("algo", "preset", "env", "seed"))
        self.modes = self.config.get("eval_modes", [])
        if type(self.seed) is not int or not all(
            type(x) is str for x in (self.algo, self.preset, self.task, *self.modes)
        ):
            raise ValueError("config.json has a name or a seed of the wrong type")

    @property
    def lacks(self) -> list[str]:
        """results.json is written after each mode, so that it exists does not mean that the run is finished."""
        return [mode for mode in self.modes if mode not in self.scores]

    @property
    def finished(self) -> bool:
        return self.segmenter or (bool(self.scores) and not self.lacks)


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_text(encoding="utf-8"))
        newer = content["format"] > FORMAT
    except (OSError, ValueError, KeyError, TypeError):
        raise ValueError(f"{path.name} is missing, damaged or not from fovea") from None
    if newer:
        raise ValueError(f"{path.name} has format {content['format']}, and this tool reads {FORMAT}")
    return content


def read_score(stored: dict[str, Any]) -> Score:
    returns, successes = stored["returns"], stored.get("successes") or []
    if not returns or not all(map(math.isfinite, [*returns, *successes])):
        raise ValueError("results.json has a score that is empty or not finite")
    return Score(fmean(returns), fmean(successes) if successes else None, len(returns), str(stored["data"]))


def read_run(folder: Path) -> Run:
    """Raises ValueError, with the reason, if the folder cannot be trusted."""
    try:
        run = Run(folder, read_json(folder / "config.json"))
        if not (folder / "results.json").exists():
            return run
        results = read_json(folder / "results.json")
        for key, stored in [*((key, key) for key in ("algo", "preset", "env", "seed")), ("total_steps", "steps")]:
            if stored in results and key in run.config and results[stored] != run.config[key]:
                raise ValueError(f"config.json and results.json disagree on {key}")
        run.segmenter = "iou" in results
        run.scores = {} if run.segmenter else {mode: read_score(score) for mode, score in results["eval"].items()}
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"its files are not as fovea writes them ({type(error).__name__}: {error})") from None
    if all(mode in run.scores for mode in RMDB_TESTS):  # the paper reports their average
        tests = [run.scores[mode] for mode in RMDB_TESTS]
        rates = [test.success for test in tests if test.success is not None]
        returns, episodes = fmean(test.returns for test in tests), sum(test.episodes for test in tests)
        data = ", ".join(sorted({test.data for test in tests}))
        run.scores["test"] = Score(returns, fmean(rates) if rates else None, episodes, data)
    return run


def find_runs(roots: list[Path]) -> tuple[list[Run], list[str]]:
    """The runs at or under `roots`, each once, and a note on every folder that could not be read."""
    folders: dict[Path, Path] = {}
    for root in roots:
        if not root.is_dir():
            raise Refusal(f"{root} is not a folder. Give a run's folder, or one that has runs under it.")
        for name in "config.json", "results.json", LOG:
            folders |= {file.parent.resolve(): file.parent for file in root.rglob(name)}
    runs, notes = [], []
    for folder in sorted(folders.values()):
        if not any((folder / name).exists() for name in ("config.json", "results.json")):
            notes.append(f"Not started, or failed at the start: {folder / LOG}.")
            continue
        try:
            runs.append(read_run(folder))
        except ValueError as error:
            notes.append(f"Unreadable: {folder}: {error}.")
    return runs, notes
