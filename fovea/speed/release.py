"""Times EAGLE beside a checkout of commit 72cf974: the `paper` update, and the README's command."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from envs import UserError
from fovea.scripts import ROOT

# What that commit's `--preset reduced` runs on walker_walk.
EXPERT_STEPS, STUDENT_STEPS, EPISODES, EVAL_EVERY = 70_000, 16_000, 20, 6000


def check(checkout: Path) -> None:
    if not all((checkout / name).is_file() for name in ("eagle.py", "benchmark/speed.py")):
        raise UserError(f"{checkout} is no checkout of fovea. Make one with `git worktree add {checkout} 72cf974`.")


def run(checkout: Path, script: str, flags: str, folder: str) -> float:
    """Seconds from the start of a checkout's script to its end."""
    environ = os.environ | {"PYTHONPATH": os.pathsep.join([str(checkout), str(checkout / "benchmark")])}
    started = time.perf_counter()
    command = [sys.executable, str(checkout / script), *flags.split()]
    done = subprocess.run(command, cwd=folder, env=environ, capture_output=True, text=True)
    if done.returncode:
        raise UserError(f"{checkout / script} failed: {done.stderr.strip().splitlines()[-1]}")
    return time.perf_counter() - started


def update(checkout: Path, device: str) -> dict[str, Any]:
    """That checkout's `paper` update, by its own benchmark."""
    with tempfile.TemporaryDirectory() as folder:
        flags = f"--scripts eagle --presets paper --steps 0 --device {device} --out speed.json"
        run(checkout, "benchmark/speed.py", flags, folder)
        (row,) = json.loads(Path(folder, "speed.json").read_text())["updates"]
    return row | {"script": "eagle at 72cf974"}


def command(checkout: Path, share: float, device: str) -> dict[str, Any]:
    """Seconds for an expert and its student, each with its evaluation, at this share of their steps and episodes."""
    shared = f"--env walker_walk --device {device} --eval-episodes {max(2, round(share * EPISODES))}"
    expert = f"{shared} --preset quick --total-steps {round(share * EXPERT_STEPS)} --run-dir expert"
    student = f"{shared} --lam 0.001 --expert expert --total-steps {round(share * STUDENT_STEPS)}"
    student += f" --eval-every {EVAL_EVERY}"
    versions = {"72cf974": (checkout, "--preset reduced --eval-short-episodes 2"), "now": (ROOT, "--preset quick")}
    seconds = {}
    print(f"\n| the README's command, at {share:.0%} of its length | expert, s | student, s | both, s |")
    print("|---" * 4 + "|")
    for name, (root, preset) in versions.items():
        with tempfile.TemporaryDirectory() as folder:
            times = run(root, "drqv2_expert.py", expert, folder), run(root, "eagle.py", f"{student} {preset}", folder)
        seconds[name] = {"expert": times[0], "student": times[1]}
        print(f"| {name} | {times[0]:.0f} | {times[1]:.0f} | {sum(times):.0f} |", flush=True)
    return {"share": share, "seconds": seconds}
