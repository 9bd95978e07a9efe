"""Draws learning curves of the runs that the tables count."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps, rc_context
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure

from envs import UserError, files
from fovea.logs import Curve, read_curves, thinned
from fovea.report.render import one_line
from fovea.report.tables import Table
from fovea.runs import Run

PREFIX = {"return": "charts", "success": "success"}  # of the tags of each metric
STYLE: Any = {"text.parse_math": False, "font.size": 9, "axes.spines.top": False, "axes.spines.right": False}


def check_kind(path: Path, flag: str) -> None:
    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise UserError(f"Cannot draw {path}. Give {flag} a name that ends in .png, .pdf or .svg.")


def save(figure: Figure, path: Path) -> None:
    with files.replacing(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower(), dpi=110)


def align(curves: list[Curve]) -> Curve:
    """Steps (T,) and values (seeds, T), only where every seed has data. A long curve is averaged in POINTS windows."""
    steps = np.unique(np.concatenate([own for own, _ in curves]))
    steps = steps[(steps >= max(own[0] for own, _ in curves)) & (steps <= min(own[-1] for own, _ in curves))]
    rows = thinned(np.stack([steps, *(np.interp(steps, *curve) for curve in curves)]))
    return rows[0], rows[1:]


def panels(tables: list[Table]) -> dict[str, dict[tuple[str, str], dict[str, list[Run]]]]:
    """By task, then by a panel's tag and title, then by method: the runs, one for each seed."""
    found: dict[str, dict[tuple[str, str], dict[str, list[Run]]]] = {}
    for table in tables:
        episodes = f"{PREFIX[table.metric]}/episodic_return", "training episodes"
        for name, cells in table.measured.items():
            for task, cell in cells.items():
                training = found.setdefault(task, {}).setdefault(episodes, {})
                training[name] = list({run.seed: run for run in cell.runs + training.get(name, [])}.values())
                if table.mode != "test":  # an average of final scores, which has no curve
                    panel = f"{PREFIX[table.metric]}/eval_{table.mode}", f"evaluation: {table.mode}, {table.data}"
                    found[task].setdefault(panel, {})[name] = cell.runs
    return dict(sorted(found.items()))


def plot(tables: list[Table], path: Path) -> list[str]:
    """A row of panels for each task: the mean over seeds, in a band of one sd. Returns notes on missing curves."""
    check_kind(path, "--plot")
    layout, names = panels(tables), list(dict.fromkeys(name for table in tables for name in table.measured))
    runs = {run for row in layout.values() for panel in row.values() for own in panel.values() for run in own}
    logged = {run: read_curves(run.folder) for run in runs}
    notes = [f"No curves in {folder}." for folder in sorted(run.folder for run in runs if not logged[run])]
    if len(notes) == len(runs):
        return [f"{path} was not drawn: none of the runs has TensorBoard events or a curves.json."]
    layout = {task: row for task, row in layout.items() if any(logged[run] for run in runs if run.task == task)}
    width, lines = max(map(len, layout.values())), {}
    with rc_context(STYLE):
        figure = Figure(figsize=(4.2 * width, 2.8 * len(layout) + 0.2 * len(names)), layout="constrained")
        for index, (task, row) in enumerate(layout.items()):
            first = None
            for place, ((tag, heading), panel) in enumerate(row.items(), index * width + 1):
                axes = figure.add_subplot(len(layout), width, place, sharex=first, sharey=first)
                first, counts = first or axes, set()
                for name, own in panel.items():
                    if curves := [logged[run][tag] for run in own if tag in logged[run]]:
                        (steps, values), order = align(curves), names.index(name)
                        color, dashes = colormaps["tab10"](order % 10), ("-", "--", ":", "-.")[order // 10 % 4]
                        mean, marker = values.mean(axis=0), "." if len(steps) < 15 else ""
                        (lines[name],) = axes.plot(steps, mean, color=color, linestyle=dashes, marker=marker)
                        if len(curves) > 1:
                            sd = values.std(axis=0, ddof=1)
                            axes.fill_between(steps, mean - sd, mean + sd, color=color, alpha=0.2, linewidth=0)
                        counts.add(len(curves))
                seeds = "n=" + " to ".join(map(str, sorted({min(counts), max(counts)}))) if counts else "not logged"
                axes.set_title(f"{one_line(task)} ({seeds})\n{one_line(heading)}", fontsize=9)
                axes.set(xlabel="agent steps", ylabel="success rate" if tag.startswith("success") else "return")
                axes.locator_params(axis="x", nbins=6)
                axes.grid(alpha=0.3)
        figure.legend(lines.values(), map(one_line, lines), loc="outside lower center", ncols=width, frameon=False)
        save(figure, path)
    return notes
