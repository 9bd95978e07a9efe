"""`fovea record`: an expert's episodes of a simulated task as a LeRobot set, to try eagle_act.py with no robot."""

import math
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import tyro
from tqdm import tqdm

from envs import UserError, demos, files, load_expert
from envs.data import locations
from envs.demos.rig import Rig
from envs.episodes import Episode
from envs.own import experts
from envs.own.labelling import find_program
from envs.stopping import on_signal
from envs.tasks import find_task

if TYPE_CHECKING:  # it needs the demos extra
    from envs.demos.writer import Writer


@dataclass
class Args:
    """Records an expert in a task's training scene, from three cameras, as a LeRobot v3.0 set."""

    env: tyro.conf.Positional[str]  # a MuJoCo task, as listed by `python -m envs list`, or a gymnasium id
    out: Path  # a new folder
    episodes: int = 200
    expert: str | None = None  # a run folder, .pt2 or module:callable; by default a suite's own, or one is trained
    cameras: tuple[str, ...] = ()  # names or numbers; by default the task's first three
    image_size: int = 128  # side of a frame in pixels
    after_success: int = 5  # an episode ends so many steps after its task is done, as a person would end it
    noise: float = 0.0  # deviation of the noise on the expert's moves. The recorded actions have none
    seed: int = 0  # seeds the episodes, and the expert if one is trained


def demonstrate(rig: Rig, expert: Callable, args: Args, rng: np.random.Generator) -> tuple[Episode, list[np.ndarray]]:
    """An episode, and its frames, joint positions and actions."""
    episode = Episode(rig, int(rng.integers(2**31)))
    steps = []
    end = math.inf
    while not episode.over and episode.age < end:
        action = expert(episode.obs["state"][None])[0]
        steps.append((episode.obs["frames"], episode.obs["joints"], action))
        episode.step((action + rng.normal(0, args.noise, action.shape)).clip(-1, 1).astype(np.float32))
        if episode.success:
            end = min(end, episode.age + args.after_success)
    return episode, [np.array(column) for column in zip(*steps, strict=True)]


def record(rig: Rig, expert: Callable, writer: "Writer", args: Args) -> None:
    """Says what the set holds, also after a signal or an error, since the episodes so far are kept."""
    rng = np.random.default_rng(args.seed)
    played: list[Episode] = []
    stopped = threading.Event()
    try:
        for _ in tqdm(range(args.episodes), unit="episode", leave=False, disable=None):
            episode, columns = demonstrate(rig, expert, args, rng)
            with on_signal(stopped.set):  # a signal waits until the episode's files are all there
                writer.add(*columns)
                played.append(episode)
            if stopped.is_set():
                raise KeyboardInterrupt
    finally:
        if played:
            count = len(played) if len(played) == args.episodes else f"{len(played)} of {args.episodes}"
            content = f"{count} episodes, {writer.steps:,} steps, cameras {', '.join(rig.cameras)}"
            print(f"Wrote {writer.root}: {content}; {outcome(played)}")


def outcome(played: list[Episode]) -> str:
    text = f"return {np.mean([episode.total for episode in played]):.1f}"
    if any(episode.success is not None for episode in played):
        text += f", success {np.mean([bool(episode.success) for episode in played]):.0%}"
    return text


def own_action_repeat(expert: str | None) -> int | None:
    """That at which one of our experts was trained."""
    if not expert or experts.is_importable(expert):
        return None
    return files.read_description(find_program(expert, "policy.pt2")).get("action_repeat")


def main(args: Args) -> Path:
    out = locations.expand(args.out)
    for wrong, message in (
        (not 0 < args.episodes <= 100_000, "Give 1 to 100000 --episodes."),
        (args.image_size % 2 or not 16 <= args.image_size <= 1024, "Give an even --image-size from 16 to 1024."),
        (not 0 <= args.noise < math.inf or args.after_success < 0, "--noise and --after-success must be 0 or more."),
        (not 0 <= args.seed <= 2**31, f"--seed must lie between 0 and {2**31}."),
        (out.exists() and (out.is_file() or any(out.glob("[!.]*"))), f"{out} is not empty. Choose another --out."),
    ):
        if wrong:
            raise UserError(message)
    demos.check_extra()
    import eagle  # it imports torch, which takes seconds
    from envs.demos.writer import for_rig

    settings = eagle.parse_args(["--env", args.env, "--preset", "quick"])
    env, repeat = settings.env, own_action_repeat(args.expert) or settings.action_repeat
    with Rig(env, "train", args.seed, repeat, args.image_size, args.cameras) as rig:
        out.mkdir(parents=True, exist_ok=True)  # before the wait for an expert
        flags = "env", "preset", "seed", "action_repeat", "device"  # eagle.py's, so that the two share an expert
        name = (
            args.expert
            or find_task(env).expert
            or eagle.run_script("drqv2_expert", replace(settings, seed=args.seed), *flags)
        )
        record(rig, load_expert(name, env, repeat, args.seed), for_rig(out, rig), args)
    return out


def cli(argv: list[str]) -> None:
    main(tyro.cli(Args, args=argv, prog="fovea record"))
