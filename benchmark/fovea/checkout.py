"""Lets the files in benchmark/ stand for this package's modules, in a checkout that need not be installed."""

import importlib
import sys
from pathlib import Path

from fovea.__main__ import run


def forward(name: str, module: str) -> None:
    """Runs `module` if the calling file is the program. Otherwise importing that file gives `module` itself."""
    root = str(Path(__file__).resolve().parents[2])  # where `envs` and the scripts are
    if root not in sys.path:
        sys.path.insert(0, root)
    if name == "__main__":
        run(module, sys.argv[1:])
    sys.modules[name] = importlib.import_module(module)
