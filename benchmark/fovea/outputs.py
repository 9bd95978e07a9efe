"""The files that the verbs write."""

import os
from pathlib import Path

from envs import UserError, locations


def prepare(path: Path, *suffixes: str) -> Path:
    """Expands `~` and makes the folder, so that a path that cannot be written is refused before the work."""
    path = locations.expand(path)
    if path.is_dir() or path.suffix.lower() not in suffixes:
        raise UserError(f"Cannot write {path}. Give --out the name of a file that ends in {' or '.join(suffixes)}.")
    path.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(path.parent, os.W_OK):
        raise UserError(f"Cannot write in {path.parent}. Choose another --out.")
    return path
