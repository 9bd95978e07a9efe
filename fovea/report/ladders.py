"""Draws final scores against training samples, with a line through the budgets of each method."""

from pathlib import Path
from typing import Any, NamedTuple

from matplotlib import colormaps, rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, NullFormatter

from envs import UserError
from fovea.report import curves, published
from fovea.report.methods import Method
from fovea.report.render import one_line
from fovea.report.tables import Table
from fovea.scripts import SCRIPTS, read_head

SCRIPT_OF = published.SCRIPT_OF | {"e+aug": "eagle"}


class Point(NamedTuple):
    samples: float
    mean: float
    spread: float


def samples(settings: dict[str, Any]) -> float:
    """Updates times the size of a batch."""
    if not {"total_steps", "batch_size"} <= settings.keys():
        raise UserError(f"{settings['algo']} has no --total-steps or no --batch-size to count. Leave out --ladder.")
    return settings["total_steps"] / settings.get("update_every", 1) * settings["batch_size"]


def measured(table: Table, task: str, methods: list[Method]) -> dict[str, list[Point]]:
    lines: dict[str, list[Point]] = {}
    for method in methods:
        if cell := table.measured.get(method.name, {}).get(task):
            lines.setdefault(method.ladder, []).append(Point(samples(cell.runs[0].config), cell.mean, cell.sd or 0))
    return {name: sorted(points) for name, points in lines.items()}


def printed(table: Table, task: str) -> dict[str, Point | None]:
    """A published figure stands at the samples of its script's `paper`. Without a script it has no place."""
    points: dict[str, Point | None] = {}
    for column in table.published.values():
        if row := column.get(task):
            name = f"{row['method']}, published ({row['paper']} paper)"
            word = row["method"].lower().split()[0]
            points[name] = None
            if script := SCRIPTS.get(SCRIPT_OF.get(word, word)):
                budget = samples(read_head(script).preset("paper", task))
                points[name] = Point(budget, float(row["mean"]), float(row["spread"] or 0))
    return points


def plot(tables: list[Table], methods: list[Method], path: Path) -> list[str]:
    """A row of panels for each task, and a panel for each of its tables. Returns notes on what it leaves out."""
    curves.check_kind(path, "--ladder")
    tasks = sorted({task for table in tables for task in table.tasks})
    rows = {task: [table for table in tables if task in table.tasks] for task in tasks}
    width = max(map(len, rows.values()))
    drawn: dict[str, Any] = {}
    notes = []
    with rc_context(curves.STYLE):
        figure = Figure(figsize=(max(6, 4.2 * width), 3 * len(rows) + 1), layout="constrained")
        for index, (task, row) in enumerate(rows.items()):
            for place, table in enumerate(row, index * width + 1):
                axes = figure.add_subplot(len(rows), width, place)
                ours = measured(table, task, methods)
                theirs = printed(table, task)
                notes += [f"The ladder lacks {name}, whose samples are unknown." for name in theirs if not theirs[name]]
                for name, points in (ours | {name: [point] for name, point in theirs.items() if point}).items():
                    color = colormaps["tab10"]([*drawn, name].index(name) % 10)
                    x, y, spread = zip(*points, strict=True)
                    drawn[name] = axes.errorbar(x, y, spread, fmt="o-" if name in ours else "D", color=color, capsize=2)
                axes.set_title(f"{one_line(task)}: {one_line(table.mode)}\n{one_line(table.data)}", fontsize=9)
                axes.set(xscale="log", xlabel="training samples")
                axes.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
                axes.xaxis.set_major_formatter(EngFormatter(sep=""))  # the default's labels are mathtext, which is off
                axes.xaxis.set_minor_formatter(NullFormatter())
                axes.set_ylabel("success rate" if table.metric == "success" else "return")
                axes.set_ylim(bottom=min(0, axes.get_ylim()[0]))
                axes.grid(alpha=0.3)
        figure.legend(drawn.values(), map(one_line, drawn), loc="outside lower center", ncols=width, frameon=False)
        curves.save(figure, path)
    return notes
