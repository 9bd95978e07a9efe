"""What a release of fovea offered and no preset uses. Scripts import it only when asked.

A script's `legacy` and `__getattr__` lead here, so `eagle.Student` and `--encoder glimpse` work as they did.
"""

import functools
from typing import Any

from fovea_legacy import functions, networks, redrawing
from fovea_legacy.functions import sample_mask

__all__ = ["find", "sample_mask"]


def find(name: str, script: dict[str, Any]) -> Any:
    """`script` is the namespace of the script that was asked, which some of the names call into."""
    if name in functions.OF_A_SCRIPT:
        return functools.partial(functions.OF_A_SCRIPT[name], script)
    if name == "PRESETS_HASH":
        return script["SCRIPT"].presets_hash
    for names in functions.PLAIN, networks.NAMES, redrawing.NAMES:
        if name in names:
            return names[name]
    raise AttributeError(f"module {script['__name__']!r} has no attribute {name!r}")
