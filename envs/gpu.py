"""Chooses a device, explains why a GPU does not work, and renders on the GPU that trains.

Nothing here starts CUDA in this process.
"""

import contextlib
import functools
import json
import os
import re
import subprocess
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from envs import gl
from envs.errors import UserError

NO_GPU = (34, 100)  # cuInit's answers when libcuda is a linker's stub, and when no card is visible
FIRST_DRIVER = {12: 525, 13: 580}  # the oldest driver that runs each major version of CUDA
BUILDS = "pytorch.org/get-started/locally"


def choose_device(name: str) -> str:
    """The device that `--device name` means. `auto` takes a GPU even if it cannot work, so that the user hears why."""
    if name == "cpu":
        return name
    count = _usable_gpus()
    if name == "auto":
        return "cuda" if count else "cpu"
    devices = ["cpu", "cuda", *(f"cuda:{index}" for index in range(count))] if count else ["cpu"]
    if name not in devices:
        raise UserError(f"--device {name} is not available here. Use one of: {', '.join(devices)}.")
    return name


@contextlib.contextmanager
def explaining(device: str, cuda_version: str | None, architectures: list[str]) -> Iterator[None]:
    """Turns the failure of a first kernel into one line. Give it `torch.version.cuda` and `get_arch_list()`."""
    try:
        with warnings.catch_warnings():
            # torch warns at length of each card that it has no code for, whichever is in use.
            warnings.filterwarnings("ignore", r"(?s).*(compute|CUDA) capability")
            yield
    except (RuntimeError, AssertionError) as error:  # a CPU build of torch asserts
        advice = _advice(str(error), device, cuda_version, architectures)
        raise UserError(f"--device {device} does not work: {advice}, or pass --device cpu.") from error


def render_on(device: str) -> None:
    """Makes MuJoCo draw on the card that trains, unless MUJOCO_EGL_DEVICE_ID names another. Call it before `make_env`.

    If frames are then drawn in software, `envs.renderer` warns of the cost.
    """
    if device == "cpu":
        return
    card = _card(device)
    egl_index = None
    if card and "MUJOCO_EGL_DEVICE_ID" not in os.environ:
        egl_index = _ask_nvidia(card["uuid"])
    gl.serve(device, egl_index)


def _advice(error: str, device: str, cuda_version: str | None, architectures: list[str]) -> str:
    """The cause and the fix."""
    card = _card(device)
    driver = _driver()["cuda"]  # 12080 stands for CUDA 12.8
    needed = int(cuda_version.partition(".")[0]) if cuda_version else 0
    compiled = [int(number) for number in re.findall(r"sm_(\d+)", " ".join(architectures))]

    # An old card comes first, since no new driver would help it.
    if card and compiled:
        has = f"{card['name']} has compute capability {card['capability'] / 10}"
        if card["capability"] < min(compiled):
            cause = f"{has}, and this torch needs {min(compiled) / 10} or more"
            if card["capability"] < 50:
                return f"{cause}. Use a newer card"
            return f"{cause}. Install torch's CUDA 12.6 build (see {BUILDS})"
        if card["capability"] > max(compiled) and "no kernel image" in error:
            cause = f"{has}, and this torch stops at {max(compiled) / 10}"
            return f"{cause}. Install a build of torch for a newer CUDA (see {BUILDS})"
    if 0 < driver // 1000 < needed:
        cause = f"the NVIDIA driver supports CUDA {driver // 1000}.{driver % 1000 // 10}"
        cause += f", and this torch was built for {cuda_version}"
        update = f"Update the driver to {FIRST_DRIVER[needed]} or later" if needed in FIRST_DRIVER else "Update it"
        if driver < 12000:  # no torch that we support was built for CUDA 11
            return f"{cause}. {update}"
        return f"{cause}. {update}, install a CUDA {driver // 1000} build of torch (see {BUILDS})"
    cause = error.strip().partition("\n")[0].rstrip(".")
    if re.search("out of memory|busy or unavailable", cause):
        return f"{cause}. Another program holds the card: choose a free one with --device cuda:N"
    return f"{cause}. Check the card and its driver with {'nvidia-smi' if cuda_version else 'its own tools'}"


def _usable_gpus() -> int:
    import torch  # only here, since the answer depends on its build

    if torch.version.cuda:
        return _nvidia_gpus()
    count = torch.cuda.device_count()  # a ROCm build calls AMD's cards `cuda` too
    if not count and _nvidia_gpus():
        cause = "this machine has an NVIDIA GPU, but this torch was built without CUDA"
        print(f"warning: {cause}. To use the GPU, install a CUDA build (see {BUILDS}).", file=sys.stderr)
    return count


def _nvidia_gpus() -> int:
    driver = _driver()
    if driver["status"] and driver["status"] not in NO_GPU:
        return 1  # a broken driver lists no cards, and the first kernel will say what is wrong with it
    return len(driver["cards"])


def _card(device: str) -> dict[str, Any] | None:
    index = int(device.partition(":")[2] or 0)
    cards = _driver()["cards"]
    return cards[index] if index < len(cards) else None


@functools.cache
def _driver() -> dict[str, Any]:
    return _ask_nvidia() or {"status": 0, "cuda": 0, "cards": []}


def _ask_nvidia(*arguments: str) -> Any:
    """What nvidia.py prints, or None if it fails, as it does where the driver is not installed."""
    command = [sys.executable, "-I", "-S", str(Path(__file__).with_name("nvidia.py")), *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    return json.loads(done.stdout.splitlines()[-1]) if done.returncode == 0 else None
