"""Mistakes that the user can mend."""

import contextlib
import difflib
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path


class UserError(ValueError):
    """Bad input. The message names the cause and the fix, and command lines show it without a traceback."""


@contextlib.contextmanager
def blaming(what: str, fix: str) -> Iterator[None]:
    """Turns an exception in the user's own code into one line that says where it arose."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:300].rstrip(".:")
        places: list = traceback.extract_tb(error.__traceback__)
        if str(error):  # Otherwise a library's line is the only clue.
            places = [place for place in places if _is_users(place.filename)]
        if places:
            cause += f"; {Path(places[-1].filename).name}, line {places[-1].lineno}"
        raise UserError(f"{what} ({cause}). {fix}") from error


def _is_users(file: str) -> bool:
    libraries = sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), str(Path(__file__).parent)
    return Path(file).is_file() and not any(map(Path(file).is_relative_to, libraries))


def nearest(name: str, choices: Iterable[str]) -> str:
    """The choice that is spelt most like `name`."""
    return difflib.get_close_matches(name, list(choices), n=1, cutoff=0)[0]
