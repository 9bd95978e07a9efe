"""Turns methods into tables of numbers: means over seeds, aggregates over tasks, and the papers' figures."""

from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import fmean, stdev

import numpy as np

from fovea.report.methods import Method, group
from fovea.runs import Run, Score

RESAMPLES = 10_000
MODE_ORDER = ("train", "color_easy", "color_hard", "video_easy", "video_hard", "color_video_easy", "color_video_hard")


@dataclass
class Cell:
    """One method on one task: a run and its mean score for each seed."""

    runs: list[Run]
    values: list[float]
    scores: list[Score]

    @property
    def episodes(self) -> list[int]:
        return [score.episodes for score in self.scores]

    @property
    def mean(self) -> float:
        return fmean(self.values)

    @property
    def sd(self) -> float | None:
        return stdev(self.values) if len(self.values) > 1 else None


@dataclass
class Aggregate:
    mean: float
    iqm: float
    interval: tuple[float, float] | None


@dataclass
class Improvement:
    probability: float
    interval: tuple[float, float] | None


@dataclass
class Table:
    """One mode on one set of test data. Columns map tasks to cells."""

    mode: str
    data: str
    metric: str
    measured: dict[str, dict[str, Cell]] = field(default_factory=dict)
    published: dict[str, dict[str, dict[str, str]]] = field(default_factory=dict)  # rows of published.csv
    aggregates: dict[str, Aggregate] = field(default_factory=dict)  # of the measured columns that have every task
    baseline: str | None = None
    improvements: dict[str, Improvement] = field(default_factory=dict)  # over the baseline

    @property
    def tasks(self) -> list[str]:
        return sorted({task for column in self.measured.values() for task in column})


def iqm(tasks: list[np.ndarray]) -> np.ndarray:
    """The mean of all runs but the lowest and highest quarter (rounded down), along the last axis.

    Every task weighs the same. With equal numbers of seeds this is scipy's trim_mean(scores, 0.25).
    """
    scores = np.concatenate(tasks, axis=-1)
    weights = np.concatenate([np.full(task.shape[-1], 1 / task.shape[-1] / len(tasks)) for task in tasks])
    order, cut = scores.argsort(axis=-1), len(weights) // 4 / len(weights)
    kept = np.diff(weights[order].cumsum(axis=-1).clip(cut, 1 - cut), prepend=cut, axis=-1)
    return (kept * np.take_along_axis(scores, order, axis=-1)).sum(axis=-1) / (1 - 2 * cut)


def aggregate(tasks: list[list[float]]) -> Aggregate:
    """The interval is the 95% percentile bootstrap, drawing seeds anew within each task (Agarwal et al., 2021)."""
    interval, rng = None, np.random.default_rng(0)
    if min(map(len, tasks)) > 1:  # a lone seed would pass for a task without variance
        low, high = np.percentile(iqm([rng.choice(task, (RESAMPLES, len(task))) for task in tasks]), [2.5, 97.5])
        interval = float(low), float(high)
    return Aggregate(fmean(map(fmean, tasks)), float(iqm([np.array(task) for task in tasks])), interval)


def improvement(ours: list[list[float]], theirs: list[list[float]]) -> Improvement:
    """How often one of our seeds beats one of theirs, a tie counting half, averaged over tasks (Agarwal et al., 2021).

    The interval is the 95% percentile bootstrap, drawing each side's seeds anew within each task.
    """

    def probability(draw: Callable[[list[float]], np.ndarray]) -> np.ndarray:
        leads = [draw(x)[..., :, None] - draw(y)[..., None, :] for x, y in zip(ours, theirs, strict=True)]
        return np.mean([(np.sign(lead).mean(axis=(-2, -1)) + 1) / 2 for lead in leads], axis=0)

    interval, rng = None, np.random.default_rng(0)
    if min(map(len, ours + theirs)) > 1:
        low, high = np.percentile(probability(lambda seeds: rng.choice(seeds, (RESAMPLES, len(seeds)))), [2.5, 97.5])
        interval = float(low), float(high)
    return Improvement(float(probability(np.array)), interval)


def compare(table: Table, baseline: str) -> None:
    """Like the aggregates, this is only for the columns that have all of the table's tasks."""
    whole = {name: column for name, column in table.measured.items() if len(column) == len(table.tasks)}
    scores = {name: [column[task].values for task in table.tasks] for name, column in whole.items()}
    table.baseline = baseline
    if theirs := scores.pop(baseline, None):
        table.improvements = {name: improvement(ours, theirs) for name, ours in scores.items()}


def benchmark_of(task: str) -> str:
    return task[:4] if task.startswith(("rmdb_", "dogb_")) else ""


def mode_order(mode: str) -> tuple[int, str]:
    return MODE_ORDER.index(mode) if mode in MODE_ORDER else len(MODE_ORDER), mode


def data_names(scores: list[Score]) -> dict[Score, str]:
    """Each score's label, with its fingerprint where one label stands for different content.

    The official files are checked against their hashes, so their label says all.
    """
    names = {}
    for label, alike in group(scores, lambda score: score.data).items():
        ambiguous = len({score.data_sha1 for score in alike} - {None}) > 1 and not label.startswith("official")
        for score in alike:
            names[score] = f"{label}, content {(score.data_sha1 or 'unknown')[:8]}" if ambiguous else label
    return names


def make_tables(methods: list[Method], modes: tuple[str, ...], returns: bool) -> tuple[list[Table], list[str]]:
    """A table for each benchmark, mode and set of test data, and notes on the seeds that were found twice."""
    tables: dict[tuple, Table] = {}
    notes = []
    names = data_names([s for m in methods for run in m.runs for mode in run.scores for s in run.all_scores(mode)])
    for method in methods:
        cells: dict[tuple[str, str, str], list[tuple[Run, Score]]] = {}
        for run in method.runs:
            for mode in dict.fromkeys(modes or run.scores):
                for score in run.all_scores(mode):
                    cells.setdefault((run.task, mode, names[score]), []).append((run, score))
        for (task, mode, data), pairs in cells.items():
            runs, scores = [], []
            for seed, twins in sorted(group(pairs, lambda pair: pair[0].seed).items()):
                used, score = max(twins, key=lambda pair: pair[1].episodes)  # never by its value
                runs.append(used)
                scores.append(score)
                for run in (run for run, _ in twins if run is not used):
                    notes.append(f"Seed {seed} twice: {used.folder} is counted, and not {run.folder}.")
            rates = [score.success for score in scores if score.success is not None]
            metric = "success" if len(rates) == len(scores) and not returns else "return"
            values = rates if metric == "success" else [score.returns for score in scores]
            key = benchmark_of(task), modes.index(mode) if modes else mode_order(mode), data, metric
            column = tables.setdefault(key, Table(mode, data, metric)).measured.setdefault(method.name, {})
            column[task] = Cell(runs, values, scores)
    for table in (table for table in tables.values() if len(table.tasks) > 1):
        whole = {name: column for name, column in table.measured.items() if len(column) == len(table.tasks)}
        table.aggregates = {name: aggregate([own[t].values for t in table.tasks]) for name, own in whole.items()}
    return [tables[key] for key in sorted(tables)], notes


def add_published(table: Table, rows: list[dict[str, str]]) -> None:
    """A column for each paper and method. Where a paper prints a cell twice, its first table stands."""
    runs = [run for column in table.measured.values() for cell in column.values() for run in cell.runs]
    if any(run.algo == "pad" or any(mode.endswith("_adapted") for mode in run.scores) for run in runs):
        # The papers print PAD's scores after adaptation, so they belong beside our adapted ones.
        rows = [row | {"mode": f"{row['mode']}_adapted"} if row["method"] == "PAD" else row for row in rows]
    wanted = [row for row in rows if (row["mode"], row["metric"]) == (table.mode, table.metric)]
    wanted = [row for row in wanted if row["task"] in table.tasks]
    for (paper, method), own in group(wanted, lambda row: (row["paper"], row["method"])).items():
        cells = {row["task"]: row for row in reversed(own)}
        sources = ", ".join(sorted({row["table"] for row in cells.values()}))
        table.published[f"{method}, published ({paper} paper, {sources})"] = cells
