"""Times a few seconds of each command's training. A sweep runs this where its jobs will run.

python -m fovea.sweep.pace < a JSON list of [script, flag, ...]      # the last line printed is the answer, in JSON
"""

import contextlib
import json
import multiprocessing
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

from fovea.speed import workloads
from fovea.sweep.check_flags import load

WARM_UPDATES = 8  # enough to compile, and to record CUDA graphs
SECONDS = 5.0


def pace(command: list[str]) -> dict[str, Any]:
    """The seconds that a step takes, with its share of the updates."""
    script = load(Path(command[0]))
    asked = script.parse_args(command[1:])
    args = workloads.brief(asked, num_envs=asked.num_envs, start_steps=8 * asked.num_envs, total_steps=10**6)
    steps = script.Run.steps
    marks: list[tuple[int, float]] = []

    def timed(run: Any) -> Iterator[int]:
        first = None  # the updates that were made in one go, at the start
        with contextlib.closing(steps(run)) as counted:
            for step in counted:
                first = first or run.progress["updates"]
                if first and run.progress["updates"] >= first + WARM_UPDATES:
                    marks.append((step, time.monotonic()))
                if len(marks) > 4 and marks[-1][1] - marks[0][1] > SECONDS:
                    raise workloads.Enough
                yield step

    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(script.Run, "steps", timed))
        for name in workloads.STAND_INS.keys() & vars(script).keys() - {"load_sam"}:  # SAM is most of its script's time
            stack.enter_context(mock.patch.object(script, name, workloads.STAND_INS[name]))
        with contextlib.suppress(workloads.Enough):
            script.main(replace(args, run_dir=folder))
    (start, began), (end, ended) = marks[0], marks[-1]
    return {"seconds": (ended - began) / (end - start), "device": args.device}


def answer(command: list[str]) -> dict[str, Any]:
    """In a process of its own, as the run will be."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        try:
            return pool.submit(pace, command).result()
        except Exception as error:  # the run itself will say more
            return {"error": " ".join(str(error).split())[:200] or type(error).__name__}


if __name__ == "__main__":
    print("\n" + json.dumps([answer(command) for command in json.load(sys.stdin)]))
