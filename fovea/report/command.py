"""Reads run folders and prints their scores as Markdown tables. Also writes LaTeX, CSV and learning curves.

fovea report runs/sweep --latex table.tex --csv table.csv --plot curves.png
"""

from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path

import tyro

from envs import UserError, files
from envs.data.locations import expand
from fovea import outputs
from fovea.report import origins, pages, published, render
from fovea.report.methods import Method, find_methods, group
from fovea.report.tables import Table, add_published, compare, make_tables
from fovea.runs import Run, find_runs
from fovea.scripts import SCRIPTS


@dataclass
class Args:
    """Prints the scores of runs as Markdown tables, one for each mode and set of test data."""

    runs: tyro.conf.Positional[tuple[Path, ...]]  # run folders, or folders with runs anywhere under them
    tasks: tuple[str, ...] = ()  # only these tasks; patterns such as "rmdb_*" work
    modes: tuple[str, ...] = ()  # only these modes, in this order; `test` is the average of RMDB's five
    seeds: tuple[int, ...] = ()  # only these seeds, naming any that is missing; by default all that occur
    returns: bool = False  # show returns for the manipulation tasks too, in place of success rates
    published: tuple[str, ...] = ()  # methods of published.csv, or all, or none; by default those that were measured
    scripts: tuple[Path, ...] = ()  # the files of forked scripts, to read their presets and defaults from
    rename: dict[str, str] = field(default_factory=dict)  # pairs of a column's name and the one to show
    baseline: str | None = None  # a column, against which the others get their probability of improvement
    latex: Path | None = None  # write the tables to this file as LaTeX
    csv: Path | None = None  # and to this one as CSV
    plot: Path | None = None  # draw learning curves in this .png, .pdf or .svg
    ladder: Path | None = None  # draw final scores against training samples in this .png, .pdf or .svg
    compact: bool = False  # print one table, with a column for each mode and a row for each task and method
    refresh: tuple[Path, ...] = ()  # in place of a report, remake the marked tables of these Markdown pages
    notes: bool = True  # list the notes on the runs, such as missing seeds, under the Markdown. Caveats always show


def select(runs: list[Run], args: Args) -> list[Run]:
    """The runs of the tasks and seeds that were asked for. A name that matches nothing is a mistake."""
    tasks, modes = {run.task for run in runs}, {mode for run in runs for mode in (*run.scores, *run.modes)}
    for pattern in args.tasks:
        if not any(fnmatchcase(task, pattern) for task in tasks):
            raise UserError(f"No run has the task {pattern!r}. They have: {', '.join(sorted(tasks))}.")
    if unknown := set(args.modes) - modes:
        raise UserError(f"No run has the mode {min(unknown)!r}. They have: {', '.join(sorted(modes))}.")
    runs = [run for run in runs if any(fnmatchcase(run.task, pattern) for pattern in args.tasks or "*")]
    return [run for run in runs if run.seed in args.seeds or not args.seeds]


def rename(methods: list[Method], names: dict[str, str]) -> None:
    if unknown := set(names) - {method.name for method in methods}:
        raise UserError(f"No column is named {min(unknown)!r}. They are: {'; '.join(m.name for m in methods)}.")
    for method in methods:
        method.name = names.get(method.name, method.name)
    for name, alike in group(methods, lambda method: method.name).items():
        for number, method in enumerate(alike[1:], 2):  # a shared name must not merge two methods
            method.name = f"{name} ({number})"


def choose_published(asked: tuple[str, ...], algos: set[str]) -> list[dict[str, str]]:
    rows, wanted = published.read(), {name.lower() for name in asked}
    known = sorted({row["method"] for row in rows})
    if unknown := wanted - {"all", "none", *map(str.lower, known)}:
        raise UserError(f"published.csv has no {min(unknown)!r}. Choose all, none, or from: {', '.join(known)}.")
    spelt = {script: method for method, script in published.SCRIPT_OF.items()}
    names = wanted or {spelt.get(algo, algo) for algo in algos}  # `svea` also stands for "SVEA (conv)"
    return [row for row in rows if names & {"all", row["method"].lower(), row["method"].lower().split()[0]}]


def unfinished(runs: list[Run], modes: tuple[str, ...]) -> list[str]:
    notes = []
    for run in runs:
        if not run.scores:
            notes.append(f"Unfinished: {run.folder} has no scores yet.")
        elif lacks := [mode for mode in run.lacks if mode in modes or not modes]:
            notes.append(f"Unfinished: {run.folder} lacks {', '.join(lacks)}; its other modes are counted.")
    return notes


def missing_seeds(tables: list[Table], seeds: set[int]) -> list[str]:
    gaps: dict[tuple[str, str, str], list[str]] = {}
    for table in tables:
        ambiguous = len({other.data for other in tables if other.mode == table.mode}) > 1
        for name, cells in table.measured.items():
            for task, cell in sorted(cells.items()):
                if absent := " ".join(map(str, sorted(seeds - {run.seed for run in cell.runs}))):
                    gaps.setdefault((name, task, absent), []).append(table.mode + f" on {table.data}" * ambiguous)
    alike = group(gaps, lambda gap: (gap[0], gap[2], ", ".join(gaps[gap])))  # tasks with the same gaps share a note
    return [
        f"Missing seeds {absent}: {name} on {', '.join(task for _, task, _ in own)} ({modes})."
        for (name, absent, modes), own in alike.items()
    ]


def report(args: Args, figures: list[dict[str, str]] | None = None) -> str:
    """Writes the files that were asked for, and returns the Markdown. `figures` take the place of --published."""
    if not args.runs:
        raise UserError("Give a folder of runs, as in: fovea report runs/sweep")
    args = replace(args, scripts=tuple(map(expand, args.scripts)))
    for path in args.scripts:
        if not path.is_file():
            raise UserError(f"There is no script at {path}.")
    found, unreadable = find_runs(list(args.runs))
    runs = select([run for run in found if run.modes or run.scores], args)  # no segmenters
    scripts = SCRIPTS | {path.stem: path for path in args.scripts}
    methods, about = find_methods([run for run in runs if run.scores], scripts)
    rename(methods, args.rename)
    if args.baseline not in (None, *(method.name for method in methods)):
        raise UserError(f"No column is named {args.baseline!r}. They are: {'; '.join(m.name for m in methods)}.")
    if args.baseline and args.compact:
        raise UserError("--compact has no row for --baseline. Leave one of them out.")
    tables, twice = make_tables(methods, args.modes, args.returns)
    gaps = missing_seeds(tables, set(args.seeds) or {run.seed for run in runs})
    about += origins.code_notes(methods) + origins.demonstration_notes(methods) + origins.score_notes(tables)
    notes = list(dict.fromkeys([*about, *gaps, *twice, *unfinished(runs, args.modes), *unreadable]))
    if not tables:
        raise UserError("\n".join([f"There are no scores to show in {', '.join(map(str, args.runs))}.", *notes]))
    if figures is None:
        figures = choose_published(args.published, {method.algo.lower() for method in methods})
    for table in tables:
        add_published(table, figures)
        if args.baseline:
            compare(table, args.baseline)
            if len(table.improvements) < len(table.measured.keys() - {args.baseline}):
                notes.append("A column is compared only if it and the baseline have all of a table's tasks.")
        if len(table.tasks) > 1 and len(table.aggregates) < len(table.measured):
            notes.append("A column that lacks some of a table's tasks has no mean or IQM. --tasks narrows the tables.")
    latex = args.latex and outputs.prepare(args.latex, flag="--latex")
    csv = args.csv and outputs.prepare(args.csv, flag="--csv")
    plot = args.plot and outputs.prepare(args.plot, flag="--plot")
    ladder = args.ladder and outputs.prepare(args.ladder, flag="--ladder")
    if plot or ladder:
        try:
            from fovea.report import curves, ladders  # matplotlib is slow to import, and optional
        except ModuleNotFoundError as error:
            raise UserError(f"A plot needs {error.name}. Run `pip install matplotlib`.") from None
        notes += curves.plot(tables, plot) if plot else []
        notes += ladders.plot(tables, methods, ladder) if ladder else []
    caveats = origins.caveats(tables)
    notes = list(dict.fromkeys([*caveats, *notes]))
    if latex:
        files.write_bytes(latex, render.latex(tables, notes).encode())
    if csv:
        files.write_bytes(csv, render.csv_text(tables).encode())
    return (render.compact_markdown if args.compact else render.markdown)(tables, notes if args.notes else caveats)


def main(args: Args) -> None:
    if args.refresh and args != Args((), refresh=args.refresh):
        raise UserError("--refresh takes its folders and flags from the pages. Give it alone.")
    paths = [outputs.prepare(page, flag="--refresh") for page in args.refresh]
    texts = {page: pages.refreshed(page, lambda flags: report(tyro.cli(Args, args=flags))) for page in paths}
    for page, text in texts.items():  # once all have been made, so that a mistake changes no page
        files.write_bytes(page, text.encode())
    if not texts:
        print(report(args), end="")


def cli(argv: list[str]) -> None:
    main(tyro.cli(Args, args=argv, prog="fovea report"))
