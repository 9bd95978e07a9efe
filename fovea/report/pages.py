"""Keeps the tables of a Markdown page current. Each stands between two comments, of which the first has its flags:

<!-- report.py results --compact -->
<!-- end of report -->
"""

import re
import shlex
from collections.abc import Callable
from pathlib import Path

from envs import UserError

OPENING, CLOSING = "<!-- report.py ", "<!-- end of report -->"
BLOCK = re.compile(rf"^({OPENING}([^\n]*) -->)(\r?\n)(?:(?!^{OPENING}).)*?^{CLOSING}(?=\r?$)", re.MULTILINE | re.DOTALL)


def refreshed(page: Path, report: Callable[[list[str]], str]) -> str:
    """The page's text, with what `report` makes of each block's flags inside that block."""

    def fill(block: re.Match[str]) -> str:
        try:
            flags = shlex.split(block[2])
        except ValueError:
            raise UserError(f"{page} has a quotation that is not closed in: {block[2]}") from None
        return f"{block[1]}\n\n{report(flags)}\n{CLOSING}".replace("\n", block[3])

    text = page.read_bytes().decode()  # the page keeps its line endings
    blocks, openings = len(BLOCK.findall(text)), len(re.findall(f"^{OPENING}", text, re.MULTILINE))
    if not blocks or blocks != openings:
        raise UserError(f"In {page}, put each table between a line `{OPENING}FLAGS -->` and a line `{CLOSING}`.")
    return BLOCK.sub(fill, text)
