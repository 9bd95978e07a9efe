"""Mistakes that the user can mend."""

import difflib
from collections.abc import Iterable


class UserError(ValueError):
    """Bad input. The message names the cause and the fix, and command lines show it without a traceback."""


def nearest(name: str, choices: Iterable[str]) -> str:
    """The choice that is spelt most like `name`."""
    return difflib.get_close_matches(name, list(choices), n=1, cutoff=0)[0]
