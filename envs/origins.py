"""Fingerprints of what made a result: the script, the teacher's file and the libraries."""

import ast
import hashlib
import importlib.metadata
from pathlib import Path

LIBRARIES = ("torch", "numpy", "mujoco", "dm_control", "gymnasium")


def code_fingerprint(path: str | Path) -> str:
    """Changes with what a script does, and not with its comments, docstrings or layout."""
    tree = ast.parse(Path(path).read_bytes())
    for node in ast.walk(tree):
        if isinstance(body := getattr(node, "body", None), list):
            body[:] = [statement for statement in body if not _is_docstring(statement)]
    return hashlib.sha1(repr(_outline(tree)).encode()).hexdigest()[:12]


def _is_docstring(statement: ast.AST) -> bool:
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)


def _outline(node: object) -> object:
    """A syntax tree without its empty fields, which is the same on every version of Python. `ast.dump` is not."""
    if isinstance(node, list):
        return [_outline(each) for each in node]
    if isinstance(node, ast.Constant):
        return repr(node.value)
    if isinstance(node, ast.AST):
        fields = [(name, _outline(value)) for name, value in ast.iter_fields(node) if value not in (None, [])]
        return type(node).__name__, fields
    return node


def file_hash(path: Path) -> str:
    return hashlib.sha1(path.read_bytes()).hexdigest()


def versions() -> dict[str, str]:
    return {name: importlib.metadata.version(name) for name in LIBRARIES}
