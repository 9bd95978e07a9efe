"""Measures what eagle.py's replay costs: bytes a step, and the time to save and to resume.

python benchmark/replay_cost.py --sizes 50000 500000      # needs 11 GB of memory and as much disk
"""

import resource
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import torch
import tyro

import eagle


def peak_memory() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def main(sizes: tuple[int, ...] = (50_000, 500_000), folder: Path = Path()) -> None:
    """Fills a paper-preset run with random frames, checkpointing as training would.

    Args:
        sizes: the steps at which to report; multiples of 50,000.
        folder: where the temporary run goes, and so which disk is measured.
    """
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        args = eagle.Args(device="cpu", run_dir=scratch, num_envs=1, compile=False, eval_modes=("train",))
        args = eagle.prepare(replace(args, total_steps=max(sizes) + 1, buffer_size=max(sizes)))
        with eagle.make_envs(args) as env, eagle.Run(args, env) as run:
            measure(run, sizes)


def measure(run: eagle.Run, sizes: tuple[int, ...]) -> None:
    frames = torch.randint(256, (100, 3, 84, 84), dtype=torch.uint8)
    agent = eagle.Eagle(84, 6, frames, run.args)
    replay = eagle.Replay(run.args, row_bytes=frames[0].nbytes)
    run.begin(replay, {}, networks=agent, **agent.optimizers)
    before = peak_memory()
    print("| steps | memory, bytes a step | disk, bytes a step | checkpoint, s | resume, s |\n" + "|---" * 5 + "|")
    for step in range(100, max(sizes) + 1, 100):
        run.progress["step"] = step
        replay.add(age=torch.arange(100).int(), frame=frames, label=torch.zeros(100, 6))
        if step % run.args.checkpoint_every == 0:
            started = time.monotonic()
            run.save()
            saved = time.monotonic()
            if step in sizes:
                memory = (peak_memory() - before) / step
                disk = sum(file.stat().st_size for file in run.dir.glob("replay_*.pt")) / step
                run.load()
                times = f"{saved - started:.1f} | {time.monotonic() - saved:.1f}"
                print(f"| {step:,} | {memory:,.0f} | {disk:,.0f} | {times} |", flush=True)


def cli(argv: list[str]) -> None:
    tyro.cli(main, args=argv)
