"""Times each script's update and each kind of environment step, beside the machine's matrix-product rate.

fovea speed --out speed.json      # on a quiet machine
"""

import importlib
import json
import multiprocessing
import os
import platform
import resource
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
import tyro
from torch.utils.flop_counter import FlopCounterMode

import eagle
import envs
import segnet_pretrain
from envs import files, gpu, outputs
from envs.data import locations
from envs.demos import open_demos
from fovea.policy import find
from fovea.scripts import BASELINES, NAMES, VECTORIZED, module_name
from fovea.speed import demonstrations, evaluation, release
from fovea.speed.baseline import plain_svea
from fovea.speed.workloads import SIZE, Workload, workload

Script = Literal[
    "baseline", "svea", "dda", "d3a", "eagle", "eagle_redraw", "drqv2_expert", "segnet_pretrain",
    "drqv2", "rad", "pad", "soda", "sgqn", "tlda", "vai", "pieg", "sam_expert", "plus_expert",
]  # fmt: skip
STEPS = {
    "walker_walk": ("train", "video_easy", "video_hard", "color_hard"),
    "rmdb_push": ("train", "test1"),
    "dogb_drawer": ("train", "scenarios"),
}


@dataclass
class Args:
    """Times updates on random data, each script in a process of its own, and environment steps."""

    scripts: tuple[Script, ...] = ("baseline", *NAMES)  # type: ignore[assignment]
    """baseline is benchmark/baseline.py, and has only the paper preset"""
    presets: tuple[Literal["paper", "quick", "smoke"], ...] = ("paper", "quick")
    device: str = "auto"  # cpu, cuda or cuda:N
    compile: bool = False  # time the scripts with --compile, or else without it, whatever their presets say
    bf16: bool = False  # likewise for --bf16
    updates: int = 8  # timed at least, after two that are not; eight cover DDA's augmentations
    seconds: float = 3.0  # and further rounds of as many, until this much time has passed
    steps: int = 50  # timed in each environment; 0 for none
    out: Path | None = None  # a JSON file for the figures
    episodes: int = 0  # also time the evaluation of so many episodes, by `fovea evaluate` and in the plain way
    policy: str = "walker_walk"  # that is evaluated: a run's folder, a policy.pt2, or the one that fovea ships
    mode: str = "video_hard"  # in which it is evaluated
    demos: str | None = None  # also time eagle_act.py's loading and learning on this set of demonstrations
    against: Path | None = None  # a checkout of commit 72cf974: also time its EAGLE, and the README's command in both
    share: float = 1.0  # of that command's steps and episodes; 0 leaves it out


def timed(work: Callable[..., Any], *inputs: Any) -> tuple[float, Any]:
    started, result = time.perf_counter(), work(*inputs)
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - started, result


def median_time(work: Callable[..., Any], *inputs: Any) -> float:
    return statistics.median(timed(work, *inputs)[0] for _ in range(9))


def measure(name: str, preset: str, args: Args) -> dict[str, Any]:
    """Means, since SAC's updates alternate between two kinds. The rate is taken in the same process, just after."""

    def build(learning: bool = True, **changes: bool) -> Workload:
        if name == "baseline":
            return plain_svea(args.device)
        script = importlib.import_module(module_name(name))
        settings = script.parse_args(["--preset", preset, "--device", args.device])
        vars(settings).update({"buffer_size": 1000, "compile": False, "bf16": False} | changes)
        if name in VECTORIZED:
            if script.prepare(settings) != settings:
                raise envs.UserError("This machine cannot do that. Leave out --compile or --bf16.")
        else:
            script.prepare_torch(0)
        return workload(name, settings, learning)

    if args.device.startswith("cuda:"):
        torch.cuda.set_device(args.device)
    work = build()
    with FlopCounterMode(display=False) as counter:
        for _ in range(2):
            work.update(work.prepare())
    if args.compile or args.bf16:
        work = build(compile=args.compile, bf16=args.bf16)
    for _ in range(args.compile if args.device == "cpu" else 6):  # a CUDA graph is recorded on a later call
        work.update(work.prepare())
    updates = list[float]()
    while not updates or len(updates) % args.updates or sum(updates) < args.seconds:
        updates.append(timed(lambda: work.update(work.prepare()))[0])
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    if name == "baseline":
        preparing = [timed(work.prepare)[0] for _ in updates]
    elif name in BASELINES:  # their auxiliary tasks draw and augment batches of their own
        preparing = []
    else:
        idle = build(learning=False)
        preparing = [timed(idle.update, idle.prepare())[0] for _ in updates]
    matrix = torch.rand(*[2048 if args.device == "cpu" else 8192] * 2, device=args.device)
    return {
        "script": name,
        "preset": preset,
        "updates": len(updates),
        "seconds": statistics.mean(updates),
        "prepare_seconds": statistics.mean(preparing) if preparing else None,
        "mask_seconds": baseline_mask_seconds(work.networks),
        "gflop": counter.get_total_flops() / 2e9,
        "matmul_gflops": 2 * len(matrix) ** 3 / median_time(torch.mm, matrix, matrix) / 1e9,
        "peak_gb": (peak if args.device == "cpu" else torch.cuda.max_memory_allocated(args.device)) / 1e9,
    }


@torch.no_grad()
def baseline_mask_seconds(agent: Any) -> float | None:
    """One observation's mask, in a batch of 32. SAM is too slow for that, and gets a single frame."""
    if not hasattr(agent, "shown_mask"):
        return None
    sam = hasattr(agent, "segmenter")
    if sam:
        agent.segmenter()  # which loads it
    shape = 1 if sam else 32, 3 * agent.args.frame_stack, SIZE, SIZE
    pixels = torch.randint(256, shape, dtype=torch.uint8, device=agent.args.device)
    times = [timed(agent.eval().shown_mask, pixels)[0]]
    while sum(times) < 2 and len(times) < 9:
        times.append(timed(agent.shown_mask, pixels)[0])
    return statistics.median(times) / len(pixels)


def step_seconds(task: str, count: int) -> dict[str, float]:
    """The median step of each mode. They take turns, so that a drift in the machine's speed falls on all alike."""
    made = {mode: envs.make_env(task, mode) for mode in STEPS[task]}
    made |= {"states only": envs.make_env(task, pixels=False)}
    made |= {"train, fast_render": envs.make_env(task, fast_render=True)} if task == "walker_walk" else {}
    times: dict[str, list[float]] = {mode: [] for mode in made}
    for step in range(count):
        for mode, env in made.items():
            if step % 50 == 0:
                env.reset()
            times[mode].append(timed(env.step, env.action_space.sample())[0])
    for env in made.values():
        env.close()
    return {f"{task}, {mode}": statistics.median(seconds) for mode, seconds in times.items()}


@torch.no_grad()
def mask_seconds(device: str) -> dict[str, float]:
    """One frame's mask from the networks of the `paper` presets, in a batch of 32."""
    segnet_pretrain.prepare_torch(0)
    frames = torch.randint(256, (32, 3, SIZE, SIZE), dtype=torch.uint8, device=device)
    model = eagle.MaskModel(SIZE, 6, eagle.Args.mask_channels).eval()
    segmenter = segnet_pretrain.SegNet(segnet_pretrain.Args.channels).eval()
    for network in model, segmenter:
        segnet_pretrain.to_device(network, device)
    return {
        "EAGLE's mask of a frame": median_time(lambda: model(frames / 255)) / len(frames),
        "the segmenter's": median_time(segmenter, frames) / len(frames),
    }


def hardware(device: str) -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines() if sys.platform == "linux" else []
    cpu = next((line.partition(": ")[2] for line in lines if line.startswith("model name")), platform.processor())
    gpu = "" if device == "cpu" else f"{torch.cuda.get_device_name(device)}, "
    return f"{gpu}{cpu}, {torch.get_num_threads()} threads on {os.cpu_count()} cores, torch {torch.__version__}"


def print_row(row: dict[str, Any]) -> dict[str, Any]:
    seconds, gflop, rate = row["seconds"], row["gflop"], row["matmul_gflops"]
    preparing = f"{row['prepare_seconds'] / seconds:.0%}" if row["prepare_seconds"] else "-"
    cells = f"{1000 * seconds:,.0f} | {preparing} | {gflop:.3g} | {rate:.0f} | {gflop / seconds / rate:.0%}"
    print(f"| {row['script']} | {row['preset']} | {cells} | {row['peak_gb']:.1f} |", flush=True)
    return row


def main(args: Args) -> None:
    if args.updates < 2 or args.updates % 2 or min(args.steps, args.episodes) < 0:
        raise envs.UserError("Give an even --updates of 2 or more, and --steps and --episodes of 0 or more.")
    if not (args.share == 0 or 0.02 <= args.share <= 1):
        raise envs.UserError("Give a --share from 0.02 to 1, or 0.")
    if args.against:
        args.against = locations.expand(args.against).resolve()
        release.check(args.against)
    if args.episodes:
        find(args.policy).modes((args.mode,))  # a mistake is found before the other timings
    if args.demos:
        open_demos(args.demos, SIZE)
    args.out = args.out and outputs.prepare(args.out)
    args.device = gpu.choose_device(args.device)
    results: dict[str, Any] = {"format": 1, "hardware": hardware(args.device), "updates": [], "seconds": {}}
    results |= {"compile": args.compile, "bf16": args.bf16, "renderer": envs.renderer() if args.steps else None}
    print(results["hardware"], end="\n\n")
    print("| script | preset | update, ms | sampling and augmentation | GFLOP | matrix products, GFLOP/s ", end="")
    print("| share of that rate | peak memory, GB |\n" + "|---" * 8 + "|")
    for preset, name in ((p, s) for p in args.presets for s in args.scripts if s != "baseline" or p == "paper"):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:  # its own allocator and peak
            row = process.submit(measure, name, preset, args).result()
        results["updates"].append(print_row(row))
    if args.against:
        results["updates"].append(print_row(release.update(args.against, args.device)))
    if args.against and args.share:
        results["command"] = release.command(args.against, args.share, args.device)

    for task in STEPS if args.steps else ():
        results["seconds"] |= step_seconds(task, args.steps)
    results["seconds"] |= mask_seconds(args.device)
    masks = {f"{row['script']}'s, {row['preset']}": row["mask_seconds"] for row in results["updates"]}
    results["seconds"] |= {name: seconds for name, seconds in masks.items() if seconds}
    print("\n| a step, or a mask | ms |\n|---|---|")
    print(*(f"| {name} | {1000 * seconds:.3g} |" for name, seconds in results["seconds"].items()), sep="\n")
    if args.demos:
        results["demonstrations"] = []
        for preset in args.presets:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                timing = process.submit(demonstrations.measure, args.demos, preset, args.device, args.updates)
                results["demonstrations"].append(timing.result())
        demonstrations.print_table(results["demonstrations"])
    if args.episodes:
        results["evaluation"] = evaluation.compare(args.policy, args.mode, args.episodes)
    if args.out:
        files.write_bytes(args.out, json.dumps(results, indent=1).encode() + b"\n")


def cli(argv: list[str]) -> None:
    main(tyro.cli(Args, args=argv, prog="fovea speed"))
