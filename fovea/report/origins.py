"""Notes on what the tables bring together although it was made differently: code, flags, simulators and data."""

from collections.abc import Iterable

from fovea.report.methods import Method, deciding, group, short
from fovea.report.tables import Table
from fovea.runs import Run

MOST_NAMED = 6  # folders in one list


def named(runs: Iterable[Run]) -> str:
    folders = sorted({str(run.folder) for run in runs})
    more = f" and {len(folders) - MOST_NAMED} more" if len(folders) > MOST_NAMED else ""
    return ", ".join(folders[:MOST_NAMED]) + more


def contrast(subject: str, pairs: list[tuple[str, Run]]) -> list[str]:
    """A note that names the runs of each value, if there are several."""
    values = group(pairs, lambda pair: pair[0])
    parts = [f"{value} in {named(run for _, run in own)}" for value, own in sorted(values.items())]
    return [f"{subject}: {'; '.join(parts)}."] if len(values) > 1 else []


def code_notes(methods: list[Method]) -> list[str]:
    notes = []
    for algo, own in group(methods, lambda method: method.algo).items():
        runs = list(dict.fromkeys(run for method in own for run in method.runs))
        notes += contrast(f"The code of {algo} differs", [(run.code, run) for run in runs])
        if changed := [run for run in runs if "+" in run.code]:
            notes.append(f"The code of {algo} changed during the training of {named(changed)}.")
        notes += younger_flags(runs)
    return notes


def demonstration_notes(methods: list[Method]) -> list[str]:
    """Two scripts' columns may name one path, and have learnt from different sets that lay there in turn."""
    runs = [run for method in methods for run in method.runs if run.config.get("data_sha1")]
    notes = []
    for path, own in group(runs, lambda run: run.config.get("data")).items():
        contents = [(short(run.config["data_sha1"]), run) for run in own]
        notes += contrast(f"The demonstrations at {path} differ", contents)
    return notes


def younger_flags(runs: list[Run]) -> list[str]:
    """Names the runs that are older than a flag which the other runs of their script have."""
    settings = {run: deciding(run.config) for run in runs}
    lacking: dict[Run, list[str]] = {}
    for key in sorted({key for own in settings.values() for key in own} - {"overlay"}):
        values = {str(own[key]) for own in settings.values() if key in own}
        if not key.endswith("_sha1") and values != {"None"}:
            for run in runs:
                if key not in settings[run]:
                    lacking.setdefault(run, []).append(key)
    return [
        f"Trained before their script had {keys}: {named(own)}."
        for keys, own in group(lacking, lambda run: ", ".join(lacking[run])).items()
    ]


def score_notes(tables: list[Table]) -> list[str]:
    simulators, renderers, notes = [], [], []
    for table in tables:
        cells = [cell for column in table.measured.values() for cell in column.values()]
        scores = [pair for cell in cells for pair in zip(cell.scores, cell.runs, strict=True)]
        simulators += [(score.simulator, run) for score, run in scores if score.simulator]
        renderers += [(score.renderer, run) for score, run in scores if score.renderer]
        if table.data.startswith("folder") and any(score.data_sha1 is None for score, _ in scores):
            paths = [(str(run.config.get("video_dir")), run) for _, run in scores]
            notes += contrast(f"Older scores know {table.data} by its name alone, and its path differs", paths)
    return contrast("The simulator's version differs", simulators) + contrast("The renderer differs", renderers) + notes


def caveats(tables: list[Table]) -> list[str]:
    """What the runs in the tables say against their own scores."""
    cells = [cell for table in tables for column in table.measured.values() for cell in column.values()]
    pairs = [(caveat, run) for cell in cells for run in cell.runs for caveat in run.caveats]
    said = group(pairs, lambda pair: pair[0])
    return [f"Caveat for {named(run for _, run in own)}: {caveat}" for caveat, own in said.items()]
