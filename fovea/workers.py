"""Plays the episodes of a script's final evaluation in many processes. Each follows from its number alone."""

import contextlib
import multiprocessing
import os
import signal
import threading
from collections.abc import Generator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any

import gymnasium as gym
from tqdm import tqdm

import envs
from envs import UserError, episodes
from envs.machine import cores, memory_limit
from envs.series import Outcome, data_of, summary
from fovea.policy import Policy, prepare_torch

WORKER_BYTES = 1e9  # torch, a simulator and a GL context


def default_count() -> int:
    return max(1, min(cores(), int(memory_limit() / WORKER_BYTES)))


def score(policy: Policy, modes: tuple[str, ...], count: int, workers: int) -> Generator[tuple[str, dict[str, Any]]]:
    """Each mode with its score over `count` episodes, as soon as it is known."""
    for mode in modes:  # missing data is found before any episode
        policy.open(mode).close()
    jobs = [(policy, mode, number) for mode in modes for number in range(count)]
    workers = min(workers, len(jobs)) if envs.find_task(policy.env).copyable else 1

    played: list[Outcome] = []
    answers = _in_processes(jobs, workers) if workers > 1 else _here(jobs)
    with contextlib.closing(answers), tqdm(total=len(modes) * count, unit="episode", leave=False, disable=None) as bar:
        for (_, mode, _), outcome in zip(jobs, answers, strict=True):
            played.append(outcome)
            bar.update()
            if len(played) == count:
                with policy.open(mode) as env:  # for the label of its data
                    result = summary(played) | data_of(env, count)
                yield mode, result
                played = []


Job = tuple[Policy, str, int]  # a mode, and an episode's number
_open: dict[str, gym.Env] = {}  # this process's environment, under its mode


def _play(job: Job) -> Outcome:
    policy, mode, number = job
    if mode not in _open:
        _close()
        prepare_torch()
        _open[mode] = policy.open(mode)
    return episodes.play(_open[mode], policy.controller(), policy.seed, number)


def _close() -> None:
    while _open:
        _open.popitem()[1].close()


def _here(jobs: list[Job]) -> Generator[Outcome]:
    _close()
    try:
        yield from map(_play, jobs)
    finally:
        _close()


def _in_processes(jobs: list[Job], workers: int) -> Generator[Outcome]:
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
