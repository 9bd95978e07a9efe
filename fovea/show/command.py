"""Plays one episode in each mode, and shows them side by side."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tyro
from tqdm import tqdm

import envs
from envs import UserError, episodes
from envs.data import locations
from fovea import outputs
from fovea.policy import Policy, find, prepare_torch
from fovea.show import sheet

LONE_MODES = ("train", "color_hard", "video_hard")  # of a lone policy on DMC-GB
LIMITS = {"steps": (1, 1000), "episode": (0, 10_000), "every": (1, 1000), "scale": (1, 8), "fps": (1, 50)}


@dataclass
class Args:
    """Films a policy in its modes side by side. Under each frame are the method's mask and the policy's saliency."""

    policy: tyro.conf.Positional[str]  # a run's folder, a policy.pt2, or walker_walk for the one that fovea ships
    out: Path | None = None  # .mp4, .gif, or .png for the last frame; by default show.mp4 in the run, or NAME.mp4 here
    modes: tuple[str, ...] = ()  # by default the run's
    steps: int = 100  # agent steps to play, unless the episode ends sooner
    episode: int = 0  # which of the evaluation's episodes; in a video mode, each has another clip
    every: int = 1  # keep one step in so many, for a smaller file
    scale: int = 2  # how many times the frames are enlarged
    fps: int = 25  # pictures a second
    mask: bool = True  # show the method's mask, if it has one; a lone policy has none
    saliency: bool = True  # show which pixels the action depends on
    video_dir: str | None = None  # a folder of clips; by default the run's own. "" means the benchmark's
    env: str | None = None  # a task for a policy of eagle_act.py that names none
    script: Path | None = None  # a fork of eagle.py, if it changes the mask's networks


def film(policy: Policy, mode: str, views: list[Callable], args: Args) -> tuple[sheet.Column, str]:
    """The pictures of one mode, and the label of its data."""
    column = []
    with policy.open(mode) as env:
        episode, act = episodes.begin_test(env, policy.seed, args.episode), policy.controller()
        for step in tqdm(range(args.steps), mode, unit="step", leave=False, disable=None):
            if step % args.every == 0 or episode.over:
                column.append([np.ascontiguousarray(view(episode.obs)) for view in views])
            if episode.over:
                break
            episode.step(act(episode.obs))
        label = envs.data_label(env)
    return column, label


def main(args: Args) -> Path:
    for name, (least, most) in LIMITS.items():
        if not least <= getattr(args, name) <= most:
            raise UserError(f"--{name} must lie between {least} and {most}.")
    policy = find(args.policy, args.video_dir, args.env)
    if policy.input == "state":
        raise UserError(f"{policy.file} is an expert, which sees no pixels. Give a policy that does.")
    lone = policy.run is None and policy.env and envs.find_task(policy.env).benchmark == "DMC-GB"
    modes = policy.modes(args.modes or (LONE_MODES if lone else ()))
    usual = policy.run / "show.mp4" if policy.run else Path(f"{policy.file.stem}.mp4")
    out = outputs.prepare(args.out or usual, ".mp4", ".gif", ".png")
    for mode in modes:  # missing data is found before any episode
        policy.open(mode).close()

    from fovea.show import views  # it imports torch, which takes seconds

    prepare_torch()
    shown: dict[str, views.View] = {"frame": views.newest_frame}
    if args.mask and (mask := views.mask_view(policy, args.script and locations.expand(args.script))):
        shown["mask"] = mask
    if args.saliency:
        shown["saliency"] = views.Saliency(policy.file)
    shown = views.for_each_camera(policy, shown)
    columns, labels = zip(*(film(policy, mode, list(shown.values()), args) for mode in modes), strict=True)
    headings = [[mode, label.partition(" (")[0]] for mode, label in zip(modes, labels, strict=True)]
    sheet.write(out, sheet.sheets(list(columns), headings, list(shown), args.scale), args.fps)
    print(f"Wrote {out}")
    return out


def cli(argv: list[str]) -> None:
    main(tyro.cli(Args, args=argv, prog="fovea show"))
