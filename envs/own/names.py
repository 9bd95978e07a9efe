"""A gymnasium task's name holds its arguments, as in `module:Id-v0,size=3,reward=dense`.

So whatever is told apart by task, such as runs, experts, policies and rows of a table, is told apart by them too.
"""

import ast
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote, unquote

from envs.errors import UserError

WORDS = {"true": True, "false": False, "none": None, "null": None}


def split(name: str) -> tuple[str, dict[str, Any]]:
    """`module:Id-v0`, and the arguments."""
    bare, *pairs = name.split(",")
    if not all("=" in pair for pair in pairs):
        raise UserError(f"Cannot read the task {name!r}. Give one task, and its arguments as --env-kwargs KEY VALUE.")
    return bare, {key: parse(unquote(text)) for key, _, text in (pair.partition("=") for pair in pairs)}


def join(bare: str, arguments: Mapping[str, Any]) -> str:
    """The same name, in whatever order and spelling the arguments came."""
    for key, value in arguments.items():
        if not key.isidentifier():
            raise UserError(f"{key!r} cannot be an argument's name. Give --env-kwargs KEY VALUE, with a space between.")
        if parse(_spelt(value)) != value:
            raise UserError(f"The argument {key} cannot be stored. Give a number, text, or a list or dict of them.")
    return ",".join([bare, *(f"{key}={quote(_spelt(arguments[key]), safe='')}" for key in sorted(arguments))])


def parse(text: Any) -> Any:
    """What was typed as a Python literal, or else as text."""
    if not isinstance(text, str):
        return text
    try:
        return WORDS[text.lower()] if text.lower() in WORDS else ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError):
        return text


def _spelt(value: Any) -> str:
    return value if isinstance(value, str) and parse(value) == value else repr(value)
