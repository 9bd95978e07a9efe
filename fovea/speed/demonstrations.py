"""What loading costs eagle_act.py on a set of demonstrations, beside its updates."""

import resource
import time
from typing import Any

import torch

import eagle_act
from envs.demos import open_demos


def measure(path: str, preset: str, device: str, updates: int) -> dict[str, Any]:
    """Batches are loaded one after another here. In training, threads load them during the updates."""
    args = eagle_act.prepare(eagle_act.parse_args(["--data", path, "--preset", preset, "--device", device]))
    demos = open_demos(path, args.image_size)
    started = time.perf_counter()
    demos.decode()
    first_pass = time.perf_counter() - started
    steps, _ = demos.split(0)
    agent = eagle_act.EagleAct(demos.state, demos.action, args, None)
    loading = learning = 0.0
    for update in range(updates + 1):
        started = time.perf_counter()
        batch = {name: values.to(device) for name, values in eagle_act.sample(demos, steps, update, args).items()}
        loaded = time.perf_counter()
        agent.learn(batch, update)[0]["losses/l1"].item()  # which waits for a GPU
        if update:  # the first one warms up
            loading += loaded - started
            learning += time.perf_counter() - loaded
    return {
        "preset": preset,
        **{key: demos.description()[key] for key in ("episodes", "steps", "frame_shapes")},
        "threads": torch.get_num_threads(),
        "updates": updates,
        "first_pass_seconds": first_pass,
        "loading_seconds": loading / updates,
        "learning_seconds": learning / updates,
        "peak_gb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9,
    }


def print_table(rows: list[dict[str, Any]]) -> None:
    print("\n| eagle_act | first pass, s | loading, ms | learning, ms | loading's share | peak memory, GB |")
    print("|---" * 6 + "|")
    for row in rows:
        loading, learning = row["loading_seconds"], row["learning_seconds"]
        times = f"{row['first_pass_seconds']:.0f} | {1000 * loading:,.0f} | {1000 * learning:,.0f}"
        print(f"| {row['preset']} | {times} | {loading / (loading + learning):.1%} | {row['peak_gb']:.1f} |")
