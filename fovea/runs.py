"""Reads run folders: what each run was, what it scored, and whether it is finished."""

import functools
import json
import math
import os
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import Any

from envs import UserError, files
from envs.data.locations import expand
from fovea import formats
from fovea.formats import UNKNOWN

LOG, SLURM_JOB = "log.txt", "slurm_job"  # what a sweep adds to a run's folder
SWEEP_NOTE = "sweep.json"  # where a sweep of format 1 kept the fingerprint of a fork that did not record its own
RMDB_TESTS = [f"test{number}" for number in range(1, 6)]
SIMULATORS = ("mujoco", "dm_control")
# What does not tell one method from another. Of a path, what it leads to counts instead.
FREE = re.compile(
    "format|origin|device|compile|bf16|track|checkpoint_every|eval_(every|modes|episodes)"
    "|run_dir|overlay_dir|video_dir|expert|segmenter"
)


@dataclass(frozen=True)
class Score:
    """A run's means over the episodes of one mode."""

    returns: float
    success: float | None
    episodes: int
    data: str
    data_sha1: str | None = None  # the fingerprint of the data's files, in the scores that record it
    simulator: str | None = None  # its versions
    renderer: str | None = None

    @property
    def generated(self) -> bool:
        return self.data.startswith("generated")

    def same_data(self, other: "Score") -> bool:
        """Whether both are from one set of clips or colours, of which one may have seen more."""
        if self.data_sha1 and other.data_sha1:
            return self.data_sha1 == other.data_sha1
        return self.data == other.data


@dataclass(eq=False)
class Run:
    folder: Path
    config: dict[str, Any]
    scores: dict[str, Score] = field(default_factory=dict)
    segmenter: bool = False  # a finished run with no scores: a segmenter's, or one on demonstrations with no task
    earlier: dict[str, list[Score]] = field(default_factory=dict)  # those on other data that still count
    caveats: list[str] = field(default_factory=list)  # what the run says against its own scores

    def __post_init__(self) -> None:
        self.algo, self.preset, self.task, self.seed = (self.config[key] for key in ("algo", "preset", "env", "seed"))
        if self.task is None and "data" in self.config:
            self.task = "demonstrations"
        self.modes = self.config.get("eval_modes", [])
        if type(self.seed) is not int or not all(
            type(x) is str for x in (self.algo, self.preset, self.task, *self.modes)
        ):
            raise ValueError("config.json has a name or a seed of the wrong type")

    def all_scores(self, mode: str) -> list[Score]:
        return [self.scores[mode], *self.earlier.get(mode, [])] if mode in self.scores else []

    def origin(self, key: str) -> Any:
        """What config.json records of the run's code, overlay or teacher. Format 1 may record none."""
        return self.config.get("origin", {}).get(key)

    @functools.cached_property
    def code(self) -> str:
        """The fingerprint of the script that trained it, or several joined by +."""
        known = self.origin("code")
        if not known and (self.folder / SWEEP_NOTE).exists():
            known = [read_json(self.folder / SWEEP_NOTE)["code"]]
        return "+".join(known or [UNKNOWN])

    @property
    def lacks(self) -> list[str]:
        """results.json is written after each mode, so that it exists does not mean that the run is finished."""
        return [mode for mode in self.modes if mode not in self.scores]

    @property
    def finished(self) -> bool:
        return self.segmenter or (bool(self.scores) and not self.lacks)


def known_by_content(config: dict[str, Any]) -> set[str]:
    """The flags that hold a path, where the run records the hash of what lay there: `data`, by `data_sha1`."""
    return {key.removesuffix("_sha1") for key in config if key.endswith("_sha1")}


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_text(encoding="utf-8-sig"))
        newer = content["format"] > files.FORMAT
    except (OSError, ValueError, KeyError, TypeError):
        raise ValueError(f"{path.name} is missing, damaged or not from fovea") from None
    if newer:
        raise ValueError(f"{path.name} has format {content['format']}, and this tool reads {files.FORMAT}")
    return content


def read_score(stored: dict[str, Any], results: dict[str, Any] | None = None) -> Score:
    """A score without an origin of its own has that of its `results`."""
    returns, successes = stored["returns"], stored.get("successes") or []
    if not returns or not all(map(math.isfinite, [*returns, *successes])):
        raise ValueError("results.json has a score that is empty or not finite")
    origin = stored.get("origin") or results or {}
    versions = [f"{name} {value}" for name, value in origin.get("versions", {}).items() if name in SIMULATORS]
    return Score(
        returns=fmean(returns),
        success=fmean(successes) if successes else None,
        episodes=len(returns),
        data=str(stored["data"]),
        data_sha1=stored.get("data_sha1"),
        simulator=" with ".join(sorted(versions, reverse=True)) or None,
        renderer=origin.get("renderer"),
    )


def counted(history: list[Score]) -> list[Score]:
    """Of one mode's scores, oldest first, those that a report shows, newest first.

    On the same data the score with the most episodes stands. A score on generated or official data also gives way to a
    later one on official data, if that has as many episodes. None is ever chosen by its value.
    """
    kept: list[Score] = []
    for score in reversed(history):
        twins = [index for index, later in enumerate(kept) if later.same_data(score)]
        stronger = [later for later in kept if later.data.startswith("official") and later.episodes >= score.episodes]
        if twins:
            kept[twins[0]] = max(kept[twins[0]], score, key=lambda each: each.episodes)
        elif not (stronger and score.data.startswith(("generated", "official"))):
            kept.append(score)
    return kept


def read_run(folder: Path) -> Run:
    """Raises ValueError, with the reason, if the folder cannot be trusted."""
    try:
        config = read_json(folder / "config.json")
        run = Run(folder, formats.for_reports(config))
        if not run.code or not (folder / "results.json").exists():  # a damaged origin is found here
            return run
        results = read_json(folder / "results.json")
        for key, stored in [*((key, key) for key in ("algo", "preset", "env", "seed")), ("total_steps", "steps")]:
            if stored in results and key in config and results[stored] != config[key]:
                raise ValueError(f"config.json and results.json disagree on {key}")
        run.caveats = [str(caveat) for caveat in results.get("caveats", [])]
        run.segmenter = "iou" in results or results.get("env", "") is None
        for mode, latest in () if run.segmenter else results["eval"].items():
            history = [*(score for score in results.get("earlier", []) if score["mode"] == mode), latest]
            run.scores[mode], *run.earlier[mode] = counted([read_score(score, results) for score in history])
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"its files are not as fovea writes them ({type(error).__name__}: {error})") from None
    if all(mode in run.scores for mode in RMDB_TESTS):  # the paper reports their average
        tests = [run.scores[mode] for mode in RMDB_TESTS]
        rates = [test.success for test in tests if test.success is not None]
        returns, episodes = fmean(test.returns for test in tests), sum(test.episodes for test in tests)
        success = fmean(rates) if rates else None
        data = ", ".join(sorted({test.data for test in tests}))
        run.scores["test"] = replace(tests[0], returns=returns, success=success, episodes=episodes, data=data)
    return run


def find_runs(roots: list[Path]) -> tuple[list[Run], list[str]]:
    """The runs at or under `roots`, each once, and a note on every folder that could not be read."""
    folders, notes = _run_folders([expand(root) for root in roots])
    runs = []
    for folder in folders:
        if not any((folder / name).exists() for name in ("config.json", "results.json")):
            notes.append(f"Not started, or failed at the start: {folder / LOG}.")
            continue
        try:
            runs.append(read_run(folder))
        except ValueError as error:
            notes.append(f"Unreadable: {folder}: {error}.")
    return runs, notes


def _run_folders(roots: list[Path]) -> tuple[list[Path], list[str]]:
    """Links are followed, and a folder that they reach twice counts once."""
    folders, notes, seen = [], [], set()

    def note_unreadable(error: OSError) -> None:
        notes.append(f"Unreadable: {error.filename}: {error.strerror}.")

    for root in roots:
        if not root.is_dir():
            raise UserError(f"{root} is not a folder. Give a run's folder, or one that has runs under it.")
        for parent, children, names in os.walk(root, onerror=note_unreadable, followlinks=True):
            folder = Path(parent)
            if folder.resolve() in seen:
                children.clear()
                continue
            seen.add(folder.resolve())
            children.sort(key=lambda name: ((folder / name).is_symlink(), name))
            if {"config.json", "results.json", LOG} & set(names):
                folders.append(folder)
                children[:] = [name for name in children if name != "wandb"]
            else:
                broken = [folder / name for name in sorted(names) if not (folder / name).exists()]
                notes += [f"Unreadable: {link} is a link to {link.readlink()}, which is not there." for link in broken]
    return sorted(folders), notes
