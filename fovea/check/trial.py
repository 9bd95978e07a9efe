"""One script's short run, in a process of its own: started, stopped by a signal, resumed, timed and scored."""

import contextlib
import itertools
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from envs import files
from fovea import logs
from fovea.runs import LOG
from fovea.scripts import SCRIPTS, read_head
from fovea.sweep import launch

START_STEPS = 64  # before the first update
WARM_UPDATES = 10  # before the stop: enough to compile, and to record CUDA graphs
NEVER = 10**9  # steps between checkpoints


class Failure(Exception):
    """Why a trial ended early."""


class Trial:
    def __init__(self, script: str, settings: dict[str, Any], updates: int, root: Path) -> None:
        """The script gets those of the `settings` that it has flags for."""
        self.script = script
        self.folder = root / script
        self.folder.mkdir()
        self.preset = read_head(SCRIPTS[script]).preset(settings["preset"], settings["env"])
        start = START_STEPS if "start_steps" in self.preset else 0
        every = self.preset.get("update_every", 1)
        self.stop_step = start + every * WARM_UPDATES
        settings = {**settings, "run_dir": self.folder, "start_steps": start, "total_steps": start + every * updates}
        options = [f"--{key.replace('_', '-')}={value}" for key, value in settings.items() if key in self.preset]
        self.command = [sys.executable, str(SCRIPTS[script]), *options]
        self.process: subprocess.Popen | None = None
        self.error: str | None = None
        self.resumed_at: int | None = None

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        """A failure ends this trial and no other."""
        try:
            yield
        except Failure as failure:
            self.kill()
            self.error = self.error or str(failure)

    def start_and_stop(self, in_time: Callable[[], bool], threads: int) -> None:
        """Untimed, so that several can compile at once."""
        with self.attempt():
            self._start(self.stop_step, in_time, threads)
            self._wait(in_time, self._has_saved_steps)
            assert self.process
            self.process.terminate()
            self._wait(in_time, status=launch.STOPPED)

    def resume(self, in_time: Callable[[], bool]) -> None:
        """Returns when training is over, and leaves the export and the evaluation running."""
        with self.attempt():
            self._start(NEVER, in_time, launch.cores())
            saved = (self.folder / "checkpoint.pt").stat().st_mtime_ns
            self._wait(in_time, lambda: (self.folder / "checkpoint.pt").stat().st_mtime_ns != saved)

    def finish(self, in_time: Callable[[], bool]) -> None:
        with self.attempt():
            if self.error:
                return
            self._wait(in_time)
            self.resumed_at = int(re.findall(r"from step (\d+)", self.log())[-1])
            if self.resumed_at < self.stop_step:
                raise Failure("it began anew, and did not resume")

    def _has_saved_steps(self) -> bool:
        """VAI also saves after its first two stages, when the replay is still empty."""
        saved = "replay_*.pt" if "start_steps" in self.preset else "checkpoint.pt"
        return any(self.folder.glob(saved))

    def _start(self, checkpoint_every: int, in_time: Callable[[], bool], threads: int) -> None:
        if self.error or not in_time():
            raise Failure("out of time")
        command = [*self.command, f"--checkpoint-every={checkpoint_every}"]
        self.process = launch.start(command, self.folder / LOG, env=launch.environment(threads), cwd=self.folder.parent)

    def _wait(self, in_time: Callable[[], bool], until: Callable[[], bool] | None = None, status: int = 0) -> None:
        """Until a condition holds, or else until the process ends with `status`."""
        assert self.process
        while self.process.poll() is None:
            if until and until():
                return
            if not in_time():
                raise Failure("out of time")
            time.sleep(0.005)
        if self.process.returncode != status:
            raise Failure(f"exit status {self.process.returncode}: {self.log().strip().splitlines()[-1][:200]}")

    def kill(self) -> None:
        if self.process:
            self.process.kill()
            self.process.wait()

    def log(self) -> str:
        file = self.folder / LOG
        return file.read_text(errors="replace") if file.exists() else ""

    def steps_per_second(self) -> float | None:
        """The median rate between the points logged after it resumed, which leaves out the start and the stop."""
        if self.error or self.resumed_at is None:
            return None
        events = logs.read_scalars(self.folder)
        losses = [tag for tag in events.Tags()["scalars"] if tag.startswith("losses/")]
        logged: list[Any] = max(map(events.Scalars, losses), key=len, default=[])
        points = [point for point in logged if point.step > self.resumed_at]
        rates = [(b.step - a.step) / (b.wall_time - a.wall_time) for a, b in itertools.pairwise(points)]
        return statistics.median(rates) if rates else None

    def outcome(self) -> dict[str, Any]:
        rate = self.steps_per_second()
        results = {} if self.error else files.read_json(self.folder / "results.json")
        return {
            "script": self.script,
            "steps_per_second": rate,
            "full_steps": self.preset["total_steps"],
            "projected_hours": rate and self.preset["total_steps"] / rate / 3600,
            "resumed_at": self.resumed_at,
            "return": results["eval"]["train"]["returns"][0] if results.get("eval") else None,
            "error": self.error,
            "log": self.log()[-4000:] if self.error else None,
        }
