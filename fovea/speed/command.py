"""Times each script's update and each kind of environment step, beside the machine's matrix-product rate.

fovea speed --out speed.json      # on a quiet machine
"""

import json
import multiprocessing
import os
import platform
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
import tyro

import eagle
import envs
import segnet_pretrain
from envs import files, gpu
from envs.demos import open_demos
from fovea import outputs
from fovea.policy import find
from fovea.scripts import NAMES, SCRIPTS
from fovea.speed import evaluation
from fovea.speed.baseline import SIZE
from fovea.speed.updates import measure, median_time, timed

CHOICES = ("baseline", *(name for name in SCRIPTS if name != "eagle_act"))
STEPS = {
    "walker_walk": ("train", "video_easy", "video_hard", "color_hard"),
    "rmdb_push": ("train", "test1"),
    "dogb_drawer": ("train", "scenarios"),
}


@dataclass
class Args:
    """Times updates on walker_walk, each script in a process of its own, and environment steps."""

    scripts: tuple[str, ...] = tuple(name for name in CHOICES if name in ("baseline", *NAMES))
    """also any of baselines/; baseline is SVEA written plainly, and has only the paper preset"""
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
    demos: str | None = None  # also time eagle_act.py's updates on this set of demonstrations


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
            times[mode].append(timed(env.step, env.action_space.sample()))
    for env in made.values():
        env.close()
    return {f"{task}, {mode}": statistics.median(seconds) for mode, seconds in times.items()}


@torch.no_grad()
def mask_seconds(device: str) -> dict[str, float]:
    """One frame's mask from the networks of the `paper` presets, in a batch of 32."""
    frames = torch.randint(256, (32, 3, SIZE, SIZE), dtype=torch.uint8, device=device)
    model = eagle.MaskModel(SIZE, 6, eagle.Args.mask_channels).eval()
    segmenter = segnet_pretrain.SegNet(segnet_pretrain.Args.channels).eval()
    for network in model, segmenter:
        network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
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
    if set(args.scripts) - set(CHOICES):
        raise envs.UserError(f"Choose --scripts from: {', '.join(CHOICES)}. For eagle_act, give --demos.")
    if args.episodes:
        find(args.policy).modes((args.mode,))  # a mistake is found before the other timings
    if args.demos:
        open_demos(args.demos, SIZE)
    args.out = args.out and outputs.prepare(args.out)
    args.device = gpu.choose_device(args.device)
    results: dict[str, Any] = {"format": files.FORMAT, "hardware": hardware(args.device), "updates": [], "seconds": {}}
    results |= {"compile": args.compile, "bf16": args.bf16, "renderer": envs.renderer() if args.steps else None}
    print(results["hardware"], end="\n\n")
    print("| script | preset | update, ms | sampling and augmentation | GFLOP | matrix products, GFLOP/s ", end="")
    print("| share of that rate | peak memory, GB |\n" + "|---" * 8 + "|")
    subjects: dict[str, list[str]] = {name: [] for name in args.scripts}
    subjects |= {"eagle_act": ["--data", args.demos]} if args.demos else {}
    for preset, name in ((p, s) for p in args.presets for s in subjects if s != "baseline" or p == "paper"):
        given = name, [*subjects[name], "--preset", preset], args.device, args.updates, args.seconds
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            row = process.submit(measure, *given, compile=args.compile, bf16=args.bf16).result()
        results["updates"].append(print_row({"script": name, "preset": preset, **row}))

    for task in STEPS if args.steps else ():
        results["seconds"] |= step_seconds(task, args.steps)
    results["seconds"] |= mask_seconds(args.device)
    masks = {f"{row['script']}'s, {row['preset']}": row["mask_seconds"] for row in results["updates"]}
    results["seconds"] |= {name: seconds for name, seconds in masks.items() if seconds}
    print("\n| a step, or a mask | ms |\n|---|---|")
    print(*(f"| {name} | {1000 * seconds:.3g} |" for name, seconds in results["seconds"].items()), sep="\n")
    if args.episodes:
        results["evaluation"] = evaluation.compare(args.policy, args.mode, args.episodes)
    if args.out:
        files.write_bytes(args.out, json.dumps(results, indent=1).encode() + b"\n")


def cli(argv: list[str]) -> None:
    main(tyro.cli(Args, args=argv, prog="fovea speed"))
