"""Plays the episodes of a script's final evaluation in many processes, with the same returns as in one.

A script plays a mode's episodes one after another in one environment. Where only the resets draw random numbers, a
worker reaches episode N by resetting N times. Elsewhere a mode's episodes stay together, and only modes run side by
side.
"""

import contextlib
import multiprocessing
import os
import signal
import threading
from collections.abc import Generator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from typing import Any, cast

import gymnasium as gym
from gymnasium.wrappers import FrameStackObservation
from tqdm import tqdm

import envs
from envs import UserError, episodes, limits
from fovea.policy import Policy, prepare_torch
from fovea.sweep.launch import cores

WORKER_BYTES = 1e9  # torch, a simulator and a GL context


@dataclass(frozen=True)
class Outcome:
    """What `envs.episodes.scores` reads of an episode."""

    total: float
    success: bool | None


class Player:
    """Plays episodes of one mode, by their numbers, which must rise."""

    def __init__(self, policy: Policy, mode: str) -> None:
        self.policy = policy
        self.mode = mode
        self.env = policy.open(mode)
        self.next = 0

    def skip_to(self, number: int) -> None:
        for skipped in range(self.next, number):
            # The first reset takes its seed from the outermost wrapper. The others need not draw, or read a clip.
            (undrawn(self.env) if skipped else self.env).reset()
        self.next = number + 1

    def play(self, number: int) -> Outcome:
        self.skip_to(number)
        episode = episodes.play(self.env, self.policy.act)
        return Outcome(episode.total, episode.success)


def undrawn(env: gym.Env) -> gym.Env:
    """The wrappers inside the one that renders."""
    inner = env
    while isinstance(inner, gym.Wrapper):
        if isinstance(inner, FrameStackObservation):  # it stacks what the next wrapper renders
            return cast(gym.Wrapper, inner.env).env
        inner = inner.env
    return env


def can_skip(policy: Policy, mode: str) -> bool:
    """Distractions draw at each step. A user's environment may too, or may remember its earlier episodes."""
    ours = envs.find_task(policy.env).benchmark != "gymnasium" and not policy.env.endswith("_isaac")
    return ours and not mode.startswith("distracting")


def default_count() -> int:
    return max(1, min(cores(), int(limits.memory_limit() / WORKER_BYTES)))


def score(policy: Policy, modes: tuple[str, ...], count: int, workers: int) -> Generator[tuple[str, dict[str, Any]]]:
    """Each mode with its score over `count` episodes, as soon as it is known."""
    for mode in modes:  # missing data is found before any episode
        policy.open(mode).close()
    jobs = []
    for mode in modes:
        parts = [[number] for number in range(count)] if can_skip(policy, mode) else [list(range(count))]
        jobs += [(policy, mode, numbers) for numbers in parts]
    if policy.env.endswith("_isaac"):  # each process would start a simulator that fills the GPU
        workers = 1
    workers = min(workers, len(jobs))

    played: list[Outcome] = []
    answers = _in_processes(jobs, workers) if workers > 1 else _here(jobs)
    with contextlib.closing(answers), tqdm(total=len(modes) * count, unit="episode", leave=False, disable=None) as bar:
        for (_, mode, _), outcomes in zip(jobs, answers, strict=True):
            played += outcomes
            bar.update(len(outcomes))
            if len(played) == count:
                with policy.open(mode) as env:  # for the label of its data
                    result = episodes.scores(played, env)  # type: ignore[arg-type]
                yield mode, result
                played = []


Job = tuple[Policy, str, list[int]]  # a mode, and the numbers of some of its episodes
_player: Player | None = None  # this process's


def _play(job: Job) -> list[Outcome]:
    global _player
    policy, mode, numbers = job
    if _player is None or _player.mode != mode:
        _close()
        prepare_torch()
        _player = Player(policy, mode)
    return [_player.play(number) for number in numbers]


def _close() -> None:
    global _player
    if _player is not None:
        _player.env.close()
    _player = None


def _here(jobs: list[Job]) -> Generator[list[Outcome]]:
    _close()
    try:
        yield from map(_play, jobs)
    finally:
        _close()


def _in_processes(jobs: list[Job], workers: int) -> Generator[list[Outcome]]:
    context = multiprocessing.get_context("spawn")  # a GL context does not survive a fork
    alive, keep_alive = context.Pipe(duplex=False)
    with ProcessPoolExecutor(workers, context, _start_worker, (alive,)) as pool, keep_alive:
        try:
            for future in [pool.submit(_play, job) for job in jobs]:
                yield future.result()
        except BrokenProcessPool:
            raise UserError("A worker died, perhaps for lack of memory. Give fewer --workers.") from None


def _start_worker(alive: Any) -> None:
    """A worker ends as soon as its parent closes the pipe, which a finished, stopped or killed parent does."""

    def follow_parent() -> None:
        alive.poll(None)
        os._exit(0)

    os.environ["LP_NUM_THREADS"] = "0"  # Mesa's software renderer would start a thread for each core in each worker
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=follow_parent, daemon=True).start()
