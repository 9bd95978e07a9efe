"""Describes the machine, then tries each script on it and projects the hours of a full run."""

import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import tyro

import envs
from envs import UserError, demos, files, gpu
from envs.machine import cores, memory_limit
from fovea import outputs
from fovea.check import machine
from fovea.check.trial import Trial
from fovea.scripts import SCRIPTS, TEACHERS, read_head

CHOICES = tuple(SCRIPTS)
DOWNLOADING = ("pieg", "sam_expert")  # they fetch pretrained weights, and so are tried only by name
TRIAL_BYTES = 6e9  # allowed for each run that shares the GPU while it compiles


@dataclass
class Args:
    """Says what this machine renders with and which data it has. Then trains, stops, resumes and scores each script."""

    device: str = "auto"  # cpu, cuda or cuda:N
    train: bool = True  # --no-train only describes the machine
    scripts: tuple[str, ...] = tuple(name for name in CHOICES if name not in DOWNLOADING)
    """also pieg and sam_expert; those that make their experts and segmenters run too"""
    preset: Literal["auto", "paper", "quick", "smoke"] = "auto"  # auto: paper on a GPU, smoke without one
    env: str = "walker_walk"  # the task
    updates: int = 300  # in each run; 150 or more
    minutes: float | None = None  # what is not done by then fails; by default there is no limit
    out: Path = Path("runs/check.json")  # the file of figures


def make_trials(args: Args, device: str, preset: str, root: Path) -> tuple[list[Trial], list[Trial]]:
    """The teachers, which must end first, and the others."""
    settings = {
        **{"env": envs.find_task(args.env).name, "preset": preset, "device": device, "images": 6, "overlay_count": 512},
        **{"eval_every": 0, "eval_modes": "train", "eval_episodes": 1},
        **{"random_steps": 64, "stage_updates": 10},  # VAI's first two stages
        **{"mask_steps": 128},  # so that eagle_redraw.py trains with a mask that learns, and then with one that is kept
        **{"expert": root / "drqv2_expert", "segmenter": root / "segnet_pretrain"},
    }
    wanted = [name for name in CHOICES if name in args.scripts or name in map(TEACHERS.get, args.scripts)]
    # The students share one expert, and so its action repeat.
    repeat = read_head(SCRIPTS["drqv2_expert"]).preset(preset, str(settings["env"]))["action_repeat"]
    own: dict[str, dict[str, Any]]
    own = {name: {"action_repeat": repeat} for name in TEACHERS if TEACHERS[name] == "drqv2_expert"}
    if "eagle_act" in wanted:  # random weights are as fast as pretrained ones, and need no download
        demos.check_extra()
        own["eagle_act"] = {"data": demos.record_random(root / "demos"), "env": "rmdb_reach", "weights": None}
    trials = [Trial(name, settings | own.get(name, {}), args.updates, root) for name in wanted]
    teachers = [trial for trial in trials if trial.script in TEACHERS.values()]
    return teachers, [trial for trial in trials if trial not in teachers]


def at_once(device: str) -> int:
    """How many trials may start and compile side by side."""
    import torch

    free = memory_limit()
    if device != "cpu":
        free = min(free, torch.cuda.mem_get_info(device)[0])
    return max(1, min(cores() // 2, int(free / TRIAL_BYTES)))


def run_trials(trials: list[Trial], workers: int, in_time: Callable[[], bool], pool: ThreadPoolExecutor) -> None:
    """Only one trains at a time once they have resumed, which is when they are timed."""
    if trials:
        print(f"Starting and stopping: {', '.join(trial.script for trial in trials)}", flush=True)
    list(pool.map(lambda trial: trial.start_and_stop(in_time, max(1, cores() // workers)), trials))
    for index, trial in enumerate(trials):
        if index >= (evaluating := min(workers, 3)):  # with cores to spare, the last two may still be evaluating
            trials[index - evaluating].finish(in_time)
        print(f"Resuming and timing: {trial.script}", flush=True)
        trial.resume(in_time)
    for trial in trials:
        trial.finish(in_time)


def try_scripts(args: Args, device: str, preset: str, deadline: float) -> list[dict[str, Any]]:
    stopped = threading.Event()
    workers = at_once(device)
    with tempfile.TemporaryDirectory() as root:
        groups = make_trials(args, device, preset, Path(root))
        trials = [trial for group in groups for trial in group]
        pool = ThreadPoolExecutor(workers)
        try:
            for group in groups:
                run_trials(group, workers, lambda: time.monotonic() < deadline and not stopped.is_set(), pool)
        finally:  # also on Ctrl-C: no run outlives the check
            stopped.set()
            pool.shutdown()
            for trial in trials:
                trial.kill()
        return [trial.outcome() for trial in sorted(trials, key=lambda trial: CHOICES.index(trial.script))]


def eagle_hours(rows: list[dict[str, Any]]) -> float | None:
    """With its expert."""
    hours = [row["projected_hours"] for row in rows if row["script"] in ("drqv2_expert", "eagle") and not row["error"]]
    return sum(hours) if len(hours) == 2 and all(hours) else None


def cell(value: float | None, style: str) -> str:
    return "-" if value is None else format(value, style)


def print_rows(rows: list[dict[str, Any]], preset: str) -> None:
    print(f"\n{'script':<18}{'steps/s':>9}{f'hours of {preset}':>16}{'resumed at':>12}{'return':>8}")
    for row in rows:
        cells = [
            cell(row["steps_per_second"], ".1f").rjust(9),
            cell(row["projected_hours"], ".2f").rjust(16),
            cell(row["resumed_at"], "d").rjust(12),
            cell(row["return"], ".0f").rjust(8),
        ]
        failure = f"  FAILED: {row['error']}" if row["error"] else ""
        print(f"{row['script']:<18}{''.join(cells)}{failure}")


def main(args: Args) -> int:
    started = time.monotonic()
    if not args.scripts or set(args.scripts) - set(CHOICES):
        raise UserError(f"Choose --scripts from: {', '.join(CHOICES)}.")
    if not 150 <= args.updates <= 100_000 or not (args.minutes is None or args.minutes > 0):
        raise UserError("Give 150 to 100000 --updates, and --minutes above 0.")
    device = gpu.choose_device(args.device)
    facts, sound = machine.describe(device)
    if not (sound and args.train):
        return 0 if sound else 1

    out = outputs.prepare(args.out, ".json")
    preset = args.preset if args.preset != "auto" else "smoke" if device == "cpu" else "paper"
    minutes = args.minutes or float("inf")
    print(f"\nTrying {args.updates} updates of the {preset} preset on {device}.", flush=True)
    rows = try_scripts(args, device, preset, started + 60 * minutes)
    hours = eagle_hours(rows)
    seconds = round(time.monotonic() - started)
    about = {"format": files.FORMAT, "machine": facts, "env": args.env, "preset": preset, "updates": args.updates}
    files.write_json(out, {**about, "seconds": seconds, "eagle_with_expert_hours": hours, "runs": rows})
    print_rows(rows, preset)
    if hours:
        print(f"\nEAGLE with its expert would train for {hours:.2f} hours at the {preset} preset, without evaluation.")
    print(f"Wrote {out} after {seconds} s.")
    return 1 if any(row["error"] for row in rows) else 0


def cli(argv: list[str]) -> int:
    return main(tyro.cli(Args, args=argv, prog="fovea check"))
