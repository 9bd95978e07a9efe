"""Times a script's updates within its own loop, beside the machine's matrix-product rate."""

import contextlib
import functools
import importlib
import io
import itertools
import resource
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch.utils.flop_counter import FlopCounterMode

from envs import UserError
from fovea.scripts import module_name
from fovea.speed.baseline import SIZE, plain_svea
from fovea.speed.workloads import Enough, brief, each_update

Around = Callable[[], contextlib.AbstractContextManager]


def timed(work: Callable[..., Any], *inputs: Any) -> float:
    started = time.perf_counter()
    work(*inputs)
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - started


def median_time(work: Callable[..., Any], *inputs: Any) -> float:
    """Of up to nine calls, and fewer if they are slow."""
    times = [timed(work, *inputs)]
    while len(times) < 9 and sum(times) < 5:
        times.append(timed(work, *inputs))
    return statistics.median(times)


class Subject:
    """A script under one preset, or the plain SVEA that is named "baseline"."""

    def __init__(self, name: str, flags: list[str], device: str) -> None:
        self.name, self.flags, self.device = name, flags, device
        self.agent: Any = None
        self.learning = 0.0  # the host's seconds within the graphed updates

    def run(self, around: Around, **switches: bool) -> None:
        if self.name == "baseline":
            update = plain_svea(self.device)
            with contextlib.suppress(Enough):
                while True:
                    with around():
                        update()
            return
        script = importlib.import_module(module_name(self.name))
        args = brief(script.parse_args([*self.flags, "--device", self.device]), total_steps=10**6, **switches)
        if script.prepare(args) != args:
            raise UserError("This machine cannot do that. Leave out --compile or --bf16.")
        graphed = script.graphed

        def watched(update: Any, args: Any) -> Callable[[Any], Any]:
            self.agent, recorded = update.__self__, graphed(update, args)

            def call(batch: Any) -> Any:
                started, losses = time.perf_counter(), recorded(batch)
                self.learning += time.perf_counter() - started
                return losses

            return call

        no_bar = functools.partial(script.tqdm, disable=True)
        with mock.patch.multiple(script, graphed=watched, tqdm=no_bar), contextlib.redirect_stdout(io.StringIO()):
            each_update(script, args, around)


def gigaflops(subject: Subject) -> float:
    """Of the third and fourth updates, since SAC's alternate between two kinds. Compiled ones cannot be counted."""
    numbers, counts = itertools.count(), []

    @contextlib.contextmanager
    def around() -> Iterator[None]:
        with FlopCounterMode(display=False) as counter:
            yield
        counts.append(counter.get_total_flops())
        if next(numbers) == 3:
            raise Enough

    subject.run(around, compile=False, bf16=False)
    return sum(counts[2:]) / 2e9


def measure(name: str, flags: list[str], device: str, least: int, seconds: float, **switches: bool) -> dict[str, Any]:
    """Means over rounds of `least` updates. Give it a process of its own, for the allocator and the peak."""
    if device.startswith("cuda:"):
        torch.cuda.set_device(device)
    subject = Subject(name, flags, device)
    gflop = gigaflops(subject)
    numbers = itertools.count(-2 if device == "cpu" else -12)  # a CUDA graph is recorded on a later call
    times, sampling = list[float](), list[float]()

    @contextlib.contextmanager
    def around() -> Iterator[None]:
        started, subject.learning = time.perf_counter(), 0.0
        yield
        host = time.perf_counter() - started
        if next(numbers) >= 0:
            times.append(host + timed(lambda: None))  # which waits for a GPU
            sampling.append(host - subject.learning)
            if len(times) % least == 0 and sum(times) >= seconds:
                raise Enough
        timed(lambda: None)

    subject.run(around, **switches)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    matrix = torch.rand(*[2048 if device == "cpu" else 8192] * 2, device=device)
    return {
        "updates": len(times),
        "seconds": statistics.mean(times),
        "prepare_seconds": statistics.mean(sampling) if subject.agent else None,
        "mask_seconds": mask_seconds(subject),
        "gflop": gflop,
        "matmul_gflops": 2 * len(matrix) ** 3 / median_time(torch.mm, matrix, matrix) / 1e9,
        "peak_gb": (peak if device == "cpu" else torch.cuda.max_memory_allocated(device)) / 1e9,
    }


@torch.no_grad()
def mask_seconds(subject: Subject) -> float | None:
    """Of one observation's mask, in a batch of 32, if the agent makes one. SAM gets a single frame."""
    agent = subject.agent
    if not hasattr(agent, "shown_mask") or getattr(agent.args, "method", "vai") not in ("sgqn", "vai"):
        return None
    if subject.name == "sam_expert":
        segment = sys.modules[type(agent).__module__].load_sam(agent.args)  # the updates had a stand-in
        return median_time(segment, torch.randint(256, (1, 3, SIZE, SIZE)).byte().numpy())
    shape = 32, 3 * agent.args.frame_stack, *[agent.args.image_size or SIZE] * 2
    return median_time(agent.eval().shown_mask, torch.randint(256, shape, device=subject.device).byte()) / 32
