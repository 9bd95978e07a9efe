"""Times `fovea evaluate` against the plain way: one process, which draws as dm_control does by itself."""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from envs import episodes
from envs.dmcgb import suite
from fovea import workers
from fovea.policy import Policy, find, network, prepare_torch


def plain_way(policy: Policy, mode: str, count: int) -> tuple[float, list[float]]:
    """Seconds and returns. Give it a process of its own. Its start is not timed, as a script has already started."""
    del suite.SuiteEnv._new_camera  # which makes shadows faster; without it the camera is dm_control's own
    prepare_torch()
    network(policy.file)
    with policy.open(mode) as env:
        started = time.perf_counter()
        returns = [episodes.play(env, policy.act, policy.seed, number).total for number in range(count)]
        seconds = time.perf_counter() - started
    return seconds, returns


def compare(name: str, mode: str, count: int) -> dict[str, Any]:
    """Prints both rates. The time of `fovea evaluate` includes the start of its workers."""
    policy = find(name)
    (mode,) = policy.modes((mode,))
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        plain_seconds, plain_returns = process.submit(plain_way, policy, mode, count).result()
    processes = min(workers.default_count(), count)
    started = time.perf_counter()
    returns = dict(workers.score(policy, (mode,), count, processes))[mode]["returns"]
    seconds = time.perf_counter() - started

    print(f"\n| {count} episodes of {policy.env}, {mode} | seconds | rate |\n|---|---|---|")
    print(f"| one process, dm_control's own rendering | {plain_seconds:.1f} | 1× |")
    print(f"| fovea evaluate, {processes} workers | {seconds:.1f} | {plain_seconds / seconds:.2f}× |")
    print(f"\nThe returns {'are equal' if returns == plain_returns else 'differ'}.")
    about = {"env": policy.env, "mode": mode, "episodes": count, "workers": processes}
    return {**about, "plain_seconds": plain_seconds, "seconds": seconds, "equal_returns": returns == plain_returns}
