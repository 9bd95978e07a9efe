"""Reads the papers' figures from published.csv, also as a spreadsheet saves it."""

import csv
import re
from pathlib import Path

from envs import UserError

FILE = Path(__file__).with_name("published.csv")
COLUMNS = ("paper", "table", "method", "task", "mode", "metric", "mean", "spread")
SCRIPT_OF = {"drq-v2": "drqv2", "pie-g": "pieg", "sam+e": "sam_expert"}  # the others are spelt as their scripts are
NUMBER = re.compile(r"-?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,2})?")
AMBIGUOUS = re.compile(r"-?[1-9]\d{0,2},\d{3}")  # 1,000 is a thousand in one country and one in another


def read(path: Path = FILE) -> list[dict[str, str]]:
    """A row for each printed figure. One with an empty mean, which a paper does not give, is left out."""
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines(keepends=True)
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8. Save it as 'CSV UTF-8'.") from None
    start, delimiter, header = _find_header(path, lines)
    rows = []
    for number, cells in enumerate(csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True), start + 1):
        where = f"{path}, line {number}"
        found = dict(zip(header, (" ".join(cell.split()) for cell in cells), strict=False))
        if any(cell.strip() for cell in cells[len(header) :]):
            raise UserError(f"{where} has more cells than the header. Quote any cell that holds a {delimiter!r}.")
        row = {name: found.get(name, "") for name in COLUMNS}
        if row["mean"].lower() in ("", "mean"):
            continue
        if empty := [name for name in COLUMNS[:-1] if not row[name]]:
            raise UserError(f"{where} has no {empty[0]}. Fill in that cell, or remove the line.")
        rows.append(row | {name: _number(row[name], where) for name in ("mean", "spread") if row[name]})
    return rows


def _find_header(path: Path, lines: list[str]) -> tuple[int, str, list[str]]:
    """The number of lines up to and with the header, the delimiter, and the columns' names."""
    for count, line in enumerate(lines, 1):
        for delimiter in ",;\t":
            names = [cell.strip().lower() for cell in next(csv.reader([line], delimiter=delimiter))]
            if set(COLUMNS) <= set(names):
                return count, delimiter, names
    raise UserError(f"{path} has no header. Begin it with the line: {','.join(COLUMNS)}")


def _number(text: str, where: str) -> str:
    """As printed, but with a decimal point."""
    plain = text.replace(",", ".")
    if AMBIGUOUS.fullmatch(text) or not NUMBER.fullmatch(plain):
        raise UserError(f"{where}: cannot read {text!r}. Write a plain number, as in 1000 or 0.85.")
    return f"{float(plain):g}" if "e" in plain.lower() else plain
