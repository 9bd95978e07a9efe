"""Decides which runs are seeds of one method, and so one column of a table.

A method is a script, a preset and the settings that depart from that preset. A preset's values differ by task, and
config.json holds only the outcome, so they are read from the script.
"""

import json
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from envs import origins
from envs.tasks import CAMERAS
from fovea.formats import UNKNOWN
from fovea.runs import FREE, Run, known_by_content
from fovea.scripts import SCRIPTS, read_head

T = TypeVar("T")
Settings = dict[str, Any]
NAMES = ("algo", "env", "seed", "preset")
BUDGET = ("total_steps", "decay_steps")
LONGEST = 60  # characters of settings in a column's name; more go to a note


@dataclass(eq=False)
class Method:
    algo: str
    runs: list[Run]
    name: str
    ladder: str  # the name that it shares with the methods that differ from it only in their budget


def group(items: Iterable[T], key: Callable[[T], Hashable]) -> dict[Any, list[T]]:
    groups: dict[Any, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def deciding(config: Settings) -> Settings:
    plain = json.loads(json.dumps(config, default=str))
    ignored = {*NAMES, *known_by_content(config)}
    return {key: value for key, value in plain.items() if key not in ignored and not FREE.fullmatch(key)}


def chosen_camera(run: Run) -> str | None:
    """None for the task's own camera. A run that is older than the flag looked through camera 0."""
    if ":" in run.task:
        return run.config.get("camera")
    own = CAMERAS.get(run.task) or CAMERAS.get(run.task.partition("_")[0], "0")
    camera = run.config.get("camera", "0")
    return None if camera == own else camera


def run_settings(runs: list[Run], defaults: Settings) -> dict[Run, Settings]:
    """What decided each run's result. A flag that is younger than the run counts as having had its default."""
    settings = {run: defaults | deciding(run.config) for run in runs}
    for run, own in settings.items():
        if "frame_stack" in own:
            own["camera"] = chosen_camera(run)
        if own.pop("data_sha1", None):
            own["data"] = run.config.get("data")
    name_by_content(settings, "overlay", {run: run.origin("overlay") for run in runs})
    name_by_content(settings, "data", {run: run.config.get("data_sha1") for run in runs})

    keys = sorted({key for own in settings.values() for key in own if key.endswith("_sha1")})
    given = {key: {run: own.pop(key, None) for run, own in settings.items()} for key in keys}
    if runs[0].algo in SCRIPTS:  # an upgrade changes our scripts too, so other code alone makes no other method
        separate(settings, "code", {run: run.code for run in runs if run.code != UNKNOWN})
    elif len({run.code for run in runs}) > 1:
        for run in runs:
            settings[run]["code"] = short(run.code)
    for key, hashes in given.items():
        separate(settings, key, hashes)
    separate(settings, "teacher", {run: run.origin("teacher") for run in runs if run.origin("teacher")})
    return settings


def name_by_content(settings: dict[Run, Settings], key: str, hashes: dict[Run, str | None]) -> None:
    """Gives data that has moved one of its names, and tells apart different data of one name."""
    known = [run for run in settings if hashes[run] not in (None, UNKNOWN)]
    for alike in group(known, hashes.get).values():
        name = min(str(settings[run].get(key)) for run in alike)
        for run in alike:
            settings[run][key] = name
    for name, alike in group(settings, lambda run: str(settings[run].get(key))).items():
        if len({hashes[run] for run in alike} - {None}) > 1:
            for run in alike:
                settings[run][key] = f"{name}, content {short(hashes[run] or UNKNOWN)}"


def separate(settings: dict[Run, Settings], key: str, hashes: dict[Run, Any]) -> None:
    """Each seed may have its own teacher or code. But if one seed was run with two, they are being compared."""
    for alike in group(hashes, lambda run: (run.task, json.dumps(settings[run], sort_keys=True))).values():
        if len({(run.seed, str(hashes[run])) for run in alike}) > len({run.seed for run in alike}):
            for run in alike:
                settings[run][key] = hashes[run] and short(str(hashes[run]))


def short(fingerprints: str) -> str:
    return "+".join(part[:8] for part in fingerprints.split("+"))


def guess_presets(settings: dict[Run, Settings]) -> dict[str, Settings]:
    """Without the script: by task, the settings on which no two runs of any one task differ."""
    tasks = group(settings, lambda run: run.task)
    keys = {key for own in settings.values() for key in own} - {"overlay", "code"}
    same = [
        k for k in keys if all(settings[r].get(k) == settings[runs[0]].get(k) for runs in tasks.values() for r in runs)
    ]
    return {task: {key: settings[runs[0]].get(key) for key in same} for task, runs in tasks.items()}


def differences(settings: Settings, other: Settings) -> Settings:
    return {key: settings.get(key) for key in sorted({*settings, *other}) if settings.get(key) != other.get(key)}


def split(settings: dict[Run, Settings], presets: dict[str, Settings]) -> list[tuple[Settings, list[Run]]]:
    """Each set of changes, with all the runs that it describes.

    So `lr=0.001` also has the runs of a task whose preset has that rate. Runs of one task in it never differ.
    """
    found: list[tuple[Settings, list[Run]]] = []
    for changes in (differences(own, presets[run.task]) for run, own in settings.items()):
        if any(changes == known for known, _ in found):
            continue
        members = []
        for task, runs in group(settings, lambda run: run.task).items():
            wanted = presets[task] | changes
            exact = [run for run in runs if not differences(settings[run], wanted)]
            # Where the preset chooses an augmentation without pictures, there is no overlay source to agree on.
            members += exact or [run for run in runs if differences(settings[run], wanted) == {"overlay": None}]
        found.append((changes, members))
    return [(changes, runs) for changes, runs in found if not any(set(runs) < set(others) for _, others in found)]


def spell(changes: Settings) -> str:
    values = ("+".join(map(str, value)) if isinstance(value, list) else value for value in changes.values())
    return ", ".join(f"{key}={value}" for key, value in zip(changes, values, strict=True))


def abridged(changes: Settings, columns: list[Settings]) -> str | None:
    """The rarest of a column's many settings, as many as tell it from the other columns, if those are short enough."""
    others = [other for other in columns if other is not changes]
    rarest = sorted(changes, key=lambda key: sum((key, changes[key]) in other.items() for other in others))
    for count in range(1, len(changes)):
        telling = {key: changes[key] for key in sorted(rarest[:count])}
        alike = [other for other in others if all(item in other.items() for item in telling.items())]
        if not any(len(spell(other)) > LONGEST for other in alike) and len(spell(telling)) <= LONGEST:
            return f"{spell(telling)} and {len(changes) - count} more"
    return None


def edited_since(path: Path, runs: list[Run], defaults: Settings) -> list[str]:
    """Notes on the runs of a fork that are not from its file as it is now."""
    notes = []
    present = origins.code_fingerprint(path)
    for run in runs:
        if lacks := ", ".join(key for key, value in defaults.items() if key not in run.config and value is not None):
            notes.append(f"{run.folder} is older than {path.name}'s flags {lacks}, and is counted at their defaults.")
        elif run.code not in (present, UNKNOWN):
            notes.append(f"{run.folder} was trained by another version of {path.name}.")
    return notes


def find_methods(runs: list[Run], scripts: dict[str, Path]) -> tuple[list[Method], list[str]]:
    """The methods among the runs, each with a name of its own, and notes on what the names leave out."""
    methods, notes = [], []
    for (algo, preset), family in sorted(group(runs, lambda run: (run.algo, run.preset)).items()):
        script = read_head(scripts[algo]) if algo in scripts else None
        defaults = deciding(script.defaults) if script else {}
        settings = run_settings(family, defaults)
        known = script and {run.task: deciding(script.preset(preset, run.task)) for run in family}
        presets = known or guess_presets(settings)
        by_task = {key for own in presets.values() for key in differences(own, presets[family[0].task])}
        if by_task and not script:
            taken = f"settings that differ only by task were taken for its preset's: {', '.join(sorted(by_task))}"
            notes.append(f"For {algo} {preset}, {taken}. To check that, give its file with --scripts.")
        if script and scripts[algo].resolve() != SCRIPTS.get(algo):
            notes += edited_since(scripts[algo], family, defaults)
        sources = {str(own["overlay"]) for own in settings.values() if own.get("overlay")}
        if len(sources) == 1:
            notes.append(f"Overlay pictures in training {algo} {preset}: {min(sources)}.")
        found = sorted(split(settings, presets), key=lambda pair: (len(pair[0]), spell(pair[0])))
        shown = [{k: v for k, v in changes.items() if k != "overlay" or len(sources) > 1} for changes, _ in found]
        shared = {key: value for key, value in shown[0].items() if all((key, value) in own.items() for own in shown)}
        family_name = f"{algo} {preset}"
        if len(spell(shared)) > LONGEST:
            family_name += " (modified)"
            notes.append(f"Every column of {family_name} has {spell(shared)}.")
            shown = [{key: value for key, value in own.items() if key not in shared} for own in shown]
        for number, ((changes, members), own) in enumerate(zip(found, shown, strict=True), 1):
            telling = own if shown.count(own) == 1 else changes
            text = spell(telling)
            rest = spell({key: value for key, value in telling.items() if key not in BUDGET})
            if len(text) > LONGEST and (brief := abridged(own, shown)):
                notes.append(f"{family_name}, {brief} has {text}.")
                text = brief
            elif len(text) > LONGEST:
                notes.append(f"Variant {number} of {family_name} has {text}.")
                text = f"variant {number}"
            name, ladder = (family_name + (part and f", {part}") for part in (text, rest))
            methods.append(Method(algo, members, name, ladder))
    return methods, notes
