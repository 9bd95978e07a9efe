"""Writes tables as Markdown, LaTeX and CSV. Names come from folders that anyone may have made, and stay text."""

import csv
import io
import re
from collections.abc import Callable
from dataclasses import replace
from statistics import fmean

from fovea.report.tables import Table

NONE = "–"
LEGEND = (
    "Measured cells: mean ± sample standard deviation over seeds ({}). "
    "IQM: interquartile mean over tasks and seeds [95% stratified bootstrap interval, given two seeds on every task]."
)
IMPROVEMENT_LEGEND = (
    "P(better): the probability that a seed beats one of {}, averaged over tasks "
    "[95% stratified bootstrap interval, given two seeds on every task]."
)
PUBLISHED_LEGEND = "Published cells are as printed, from the papers' own budgets, environments and test data."
LATEX = {char: "\\" + char for char in "&%$#_{}"} | {
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "`": r"\textasciigrave{}", '"': r'\texttt{"}'},
    **{"[": "{[}", "]": "{]}", "*": "{*}"},  # after the \\ that ends a row, they would be its arguments
    **{"±": r"$\pm$", NONE: "--", "-": "-{}"},
}
CSV_FIELDS = "kind,method,task,mode,data,metric,statistic,value,spread,low,high,n,seeds,episodes,source"


def number(value: float, metric: str) -> str:
    return f"{value:.2f}" if metric == "success" else f"{value:.0f}"


def span(counts: list[int]) -> str:
    return " to ".join(map(str, sorted({min(counts), max(counts)})))


def title(table: Table) -> str:
    return f"{table.mode}: {'success rate' if table.metric == 'success' else 'return'}. Test data: {table.data}"


def interval(ends: tuple[float, float] | None, metric: str) -> str:
    return f" [{', '.join(number(end, metric) for end in ends)}]" if ends else ""


def grid(table: Table, counts: bool = True) -> list[list[str]]:
    """The table's rows as plain text, the header first. A row that would be empty is left out."""
    tasks, metric = table.tasks, table.metric
    columns = [["task", *tasks, "Mean", "IQM", "P(better)"]]
    for name, cells in table.measured.items():
        texts = {}
        for task, cell in cells.items():
            spread = "" if cell.sd is None else f" ± {number(cell.sd, metric)}"
            sizes = f" (n={len(cell.values)}, {span(cell.episodes)} ep)" if counts else ""
            texts[task] = number(cell.mean, metric) + spread + sizes
        totals = [NONE, NONE, NONE]
        if total := table.aggregates.get(name):
            totals[:2] = number(total.mean, metric), number(total.iqm, metric) + interval(total.interval, metric)
        if gain := table.improvements.get(name):
            totals[2] = number(gain.probability, "success") + interval(gain.interval, "success")
        columns.append([name, *(texts.get(task, NONE) for task in tasks), *totals])
    for name, rows in table.published.items():
        texts = {task: row["mean"] + (row["spread"] and f" ± {row['spread']}") for task, row in rows.items()}
        mean = number(fmean(float(row["mean"]) for row in rows.values()), metric) if len(rows) == len(tasks) else NONE
        columns.append([name, *(texts.get(task, NONE) for task in tasks), mean, NONE, NONE])
    *scores, mean_row, iqm_row, gain_row = (list(row) for row in zip(*columns, strict=True))
    return scores + [mean_row, iqm_row] * bool(table.aggregates) + [gain_row] * bool(table.improvements)


def with_best(table: Table, cells: list[list[str]], escape: Callable[[str], str], bold: str) -> list[list[str]]:
    """Escapes the cells, and in each row of scores sets the highest measured one in `bold`, if it has a rival."""
    rows = [[escape(text) for text in row] for row in cells]
    for index in range(1, len(cells) - bool(table.improvements)):
        measured = enumerate(cells[index][1 : 1 + len(table.measured)], 1)
        values = {place: float(text.split()[0]) for place, text in measured if text != NONE}  # as they are printed
        for place in values if len(values) > 1 else ():
            if values[place] == max(values.values()):
                rows[index][place] = bold % rows[index][place]
    return rows


def legend(tables: list[Table], counts: str = "n seeds, episodes a seed") -> str:
    text = LEGEND if any(table.aggregates for table in tables) else LEGEND.partition(" IQM")[0]
    parts = [text.format(counts)]
    parts += {IMPROVEMENT_LEGEND.format(table.baseline) for table in tables if table.improvements}
    return " ".join(parts + [PUBLISHED_LEGEND] * any(table.published for table in tables))


def one_line(text: str) -> str:
    return "".join(char if char.isprintable() else " " for char in text)


def markdown_text(text: str) -> str:
    """An underscore inside a word means nothing to Markdown, so task names stay readable on a terminal."""
    text = re.sub(r"[\\`*\[\]|#]|(?<![^\W_])_|_(?![^\W_])|(?<=www)\.", r"\\\g<0>", one_line(text))
    return re.sub(r"[&<>~$]|:(?=//)", lambda found: f"&#{ord(found[0])};", text)


def markdown_table(cells: list[list[str]], table: Table | None = None) -> str:
    """The best scores are bold in a `table` that has a baseline."""
    rows = [[markdown_text(text) for text in row] for row in cells]
    if table and table.baseline:
        rows = with_best(table, cells, markdown_text, "**%s**")
    rows.insert(1, ["---"] * len(rows[0]))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows)


def with_notes(blocks: list[str], tables: list[Table], notes: list[str]) -> str:
    key = legend(tables) if tables else ""
    for name in {table.baseline for table in tables if table.baseline}:
        key = key.replace(f"one of {name},", f"one of {markdown_text(name)},")
    blocks = [*blocks, key, "\n".join(f"- {markdown_text(note)}" for note in notes)]
    return "\n\n".join(filter(None, blocks)) + "\n"


def markdown(tables: list[Table], notes: list[str]) -> str:
    blocks = [f"### {markdown_text(title(table))}\n\n{markdown_table(grid(table), table)}" for table in tables]
    return with_notes(blocks, tables, notes)


def repeats(table: Table, name: str, task: str) -> bool:
    """Whether an earlier column has the same runs, as where the task's preset already has this column's settings."""
    runs = {column: cells[task].runs for column, cells in table.measured.items() if task in cells}
    return name in runs and name != next(column for column in runs if runs[column] == runs[name])


def compact_markdown(tables: list[Table], notes: list[str]) -> str:
    """The same cells in one table. A mode that was scored on two sets of data has two numbered columns."""
    columns: dict[tuple[str, str], str] = {}
    rows: dict[tuple[str, str], dict[str, str]] = {}
    for table in tables:
        earlier = sum(mode == table.mode for mode, _ in columns)
        column = columns.setdefault((table.mode, table.data), table.mode + f" ({earlier + 1})" * bool(earlier))
        (_, *names), *lines = grid(table)
        for task, *texts in lines[: len(table.tasks)]:
            for name, text in zip(names, texts, strict=True):
                if text != NONE and not repeats(table, name, task):  # a paper's tables share a row
                    label = name if name in table.measured else re.sub(r" paper, .*", " paper)", name)
                    rows.setdefault((task, label), {})[column] = text
    published = {name for _, name in rows} - {name for table in tables for name in table.measured}
    order = sorted(rows, key=lambda row: (row[0], row[1] in published))
    body = [[*row, *(rows[row].get(column, NONE) for column in columns.values())] for row in order]
    data = "; ".join(f"{column}: {data}" for (_, data), column in columns.items() if data != "simulator")
    plain = [replace(table, aggregates={}) for table in tables]
    notes = [f"Test data. {data}."] * bool(data) + [note for note in notes if "IQM" not in note]
    return with_notes([markdown_table([["task", "method", *columns.values()], *body])], plain, notes)


def latex_text(text: str) -> str:
    return one_line(text).translate(str.maketrans(LATEX))


def caption(table: Table) -> str:
    """All that a reader needs to weigh the scores: their data in testing and in training, their counts and caveats."""
    cells = [cell for column in table.measured.values() for cell in column.values()]
    runs = [run for cell in cells for run in cell.runs]
    seeds = span([len(cell.values) for cell in cells])
    episodes = span([count for cell in cells for count in cell.episodes])
    parts = [f"{title(table)}."]
    if pictures := sorted({str(run.config["overlay"]) for run in runs if run.config.get("overlay")}):
        parts.append(f"Overlay pictures in training: {'; '.join(pictures)}.")
    parts.append(legend([table], f"seeds: {seeds}; episodes a seed: {episodes}"))
    return " ".join(parts + sorted({caveat for run in runs for caveat in run.caveats}))


def latex(tables: list[Table], notes: list[str]) -> str:
    """Floats that need no package. A vertical rule sets the published columns apart; the notes are comments."""
    lines = [f"% {one_line(note)}" for note in notes]
    for table in tables:
        (corner, *names), *scores = with_best(table, grid(table, counts=False), latex_text, r"\textbf{%s}")
        width = min(0.2, 0.75 / len(names) - 0.035)  # long names wrap, so that the table fits the page
        names = [rf"\parbox[b]{{{max(width, 0.05):.2f}\linewidth}}{{\centering {name}}}" for name in names]
        head, *rows = (" & ".join(row) + r" \\" for row in [[corner, *names], *scores])
        body, totals = rows[: len(table.tasks)], rows[len(table.tasks) :]
        shape = "l" + "c" * len(table.measured) + "|" * bool(table.published) + "c" * len(table.published)
        lines += [r"\begin{table}", r"\centering\small", rf"\caption{{{latex_text(caption(table))}}}"]
        lines += [rf"\begin{{tabular}}{{{shape}}}", r"\hline", head, r"\hline", *body, r"\hline"]
        lines += [*totals, *[r"\hline"] * bool(totals), r"\end{tabular}", r"\end{table}", ""]
    return "\n".join(lines)


def spreadsheet_text(text: str) -> str:
    """A leading apostrophe keeps a spreadsheet from reading a formula, a number or a date, also after a separator."""
    text = re.sub(r"""(?<=[;,])(?=[ "]*[-=+@])""", "'", one_line(text))
    return text if text[:1].isalpha() or not text else f"'{text}"


def csv_text(tables: list[Table]) -> str:
    """A row for each cell and aggregate, unrounded."""
    file = io.StringIO()
    writer = csv.DictWriter(file, CSV_FIELDS.split(","), lineterminator="\n")
    writer.writeheader()

    def write(table: Table, kind: str, method: str, task: str, statistic: str, value: object, **more: object) -> None:
        names = {"method": method, "task": task, "mode": table.mode, "data": table.data if kind == "measured" else ""}
        row = {"kind": kind, "metric": table.metric, "statistic": statistic, "value": value, **more}
        writer.writerow(row | {key: spreadsheet_text(text) for key, text in names.items()})

    for table in tables:
        for name, cells in table.measured.items():
            for task, cell in sorted(cells.items()):
                counts = {"n": len(cell.runs), "seeds": " ".join(str(run.seed) for run in cell.runs)}
                more = {"spread": cell.sd, "episodes": span(cell.episodes), **counts}
                write(table, "measured", name, task, "mean", cell.mean, **more)
            if total := table.aggregates.get(name):
                low, high = total.interval or (None, None)
                write(table, "measured", name, "all", "mean", total.mean)
                write(table, "measured", name, "all", "iqm", total.iqm, low=low, high=high)
            if gain := table.improvements.get(name):
                low, high = gain.interval or (None, None)
                more = {"low": low, "high": high, "source": spreadsheet_text(f"against {table.baseline}")}
                write(table, "measured", name, "all", "improvement", gain.probability, **more)
        for rows in table.published.values():
            for task, row in sorted(rows.items()):
                source = f"{row['paper']} paper, {row['table']}"
                write(table, "published", row["method"], task, "mean", row["mean"], spread=row["spread"], source=source)
    return file.getvalue()
