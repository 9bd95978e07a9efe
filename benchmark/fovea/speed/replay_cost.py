"""Measures what eagle.py's replay costs: bytes a step, and the time to save and to resume.

python benchmark/replay_cost.py --sizes 50000 500000      # needs 11 GB of memory and as much disk
"""

import resource
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import tyro

import eagle


def peak_memory() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def main(sizes: tuple[int, ...] = (50_000, 500_000), folder: Path = Path()) -> None:
    """Fills a paper-preset run with random frames, checkpointing as training would.

    Args:
        sizes: the steps at which to report; multiples of 10,000.
        folder: where the temporary run goes, and so which disk is measured.
    """
    eagle.prepare_torch(0)
    frames = np.random.default_rng(0).integers(256, size=(100, 3, 84, 84), dtype=np.uint8)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        args = eagle.Args(device="cpu", run_dir=scratch, total_steps=max(sizes) + 1, buffer_size=max(sizes))
        agent, label = eagle.Eagle(84, 6, args), np.zeros(6, np.float32)
        replay = eagle.Replay(args, frame=frames[0], label=label)
        run, before = eagle.Run(args, {"networks": agent, **agent.optimizers}, replay), peak_memory()
        print("| steps | memory, bytes a step | disk, bytes a step | checkpoint, s | resume, s |\n" + "|---" * 5 + "|")
        for run.step in range(1, max(sizes) + 1):
            replay.add(run.step % 500, frame=frames[run.step % 100], label=label)
            if run.step % args.checkpoint_every == 0:
                started = time.monotonic()
                run.save()
                saved = time.monotonic()
                if run.step in sizes:
                    memory = (peak_memory() - before) / run.step
                    disk = sum(file.stat().st_size for file in (run.dir / "replay").iterdir()) / run.step
                    run.load()
                    times = f"{saved - started:.1f} | {time.monotonic() - saved:.1f}"
                    print(f"| {run.step:,} | {memory:,.0f} | {disk:,.0f} | {times} |", flush=True)
        run.close()


def cli(argv: list[str]) -> None:
    tyro.cli(main, args=argv)
