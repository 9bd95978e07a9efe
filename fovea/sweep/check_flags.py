"""Asks a script's own `parse_args` about command lines, without training. A sweep runs this once for each script.

python check_flags.py SCRIPT < a JSON list of command lines      # the last line printed is the answer, in JSON
"""

import contextlib
import importlib.util
import io
import json
import re
import sys
from pathlib import Path
from typing import Any


def parse(script: Any, flags: list[str]) -> dict[str, Any] | str:
    """The settings that the flags give, or the script's complaint on one line."""
    said = io.StringIO()
    try:
        with contextlib.redirect_stderr(said), contextlib.redirect_stdout(said):
            args = script.parse_args(flags)
            settings = {name: value for name, value in vars(args).items() if name != "env_kwargs"}  # "env" has them
            if settings.get("data") and hasattr(script, "open_data"):  # only the script knows what it reads of a set
                return settings | {"data_sha1": script.open_data(args).fingerprint}
            return settings
    except SystemExit:  # tyro draws a box around its message
        text = re.sub(r"\x1b\[[0-9;]*m|[\u2500-\u257f]|-{3,}", " ", said.getvalue()).partition("For full helptext")[0]
        return re.sub(r"^(.+) \1", r"\1", " ".join(text.split())[:300])  # its title may repeat its first words
    except ValueError as error:
        return str(error)


def load(path: Path) -> Any:
    sys.path[0], sys.dont_write_bytecode = str(path.parent), True  # imports find what they will find when it runs
    spec = importlib.util.spec_from_file_location("checked_script", path)
    assert spec and spec.loader
    script = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(script)
    return script


def main(path: Path) -> None:
    script = load(path)
    answers = [parse(script, flags) for flags in json.load(sys.stdin)]
    gpus = sys.modules["torch"].cuda.device_count() if "torch" in sys.modules else 0
    print("\n" + json.dumps({"answers": answers, "gpus": gpus}, default=str))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
