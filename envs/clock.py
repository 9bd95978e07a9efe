"""Where a run's time went: into its environment, its updates or its evaluations."""

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from envs import files

PARTS = ("environment", "updates", "evaluation")


class Clock:
    """Keeps timing.json. The split stays out of results.json, which a repeated run reproduces."""

    def __init__(self, file: Path, seconds: float) -> None:
        """`seconds` is how long the run has trained so far."""
        self.file = file
        stored = files.read_json(file) if seconds and file.exists() else {}
        self.parts = {part: stored.get(part, 0.0) for part in PARTS}
        self._counted = seconds  # the training time that some part already holds

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        started = time.monotonic()
        yield
        self.add("evaluation", time.monotonic() - started)

    def add(self, part: str, seconds: float) -> None:
        self.parts[part] += seconds
        self._counted += seconds

    def save(self, seconds: float, episode: Any = None) -> None:
        """Of the training time, what no other part took is the updates', with acting and checkpoints."""
        if episode:
            self.add("environment", episode.take_seconds())
        self.add("updates", max(seconds - self._counted, 0))
        files.write_json(self.file, {"format": files.FORMAT, **{part: round(self.parts[part], 2) for part in PARTS}})

    def __str__(self) -> str:
        return "seconds: " + ", ".join(f"{part} {self.parts[part]:,.0f}" for part in PARTS)
