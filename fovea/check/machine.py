"""What this machine computes and renders with, and which data it has."""

import functools
import platform
from collections.abc import Callable

import envs
from envs import UserError, gpu, origins
from envs.data import locations, sets
from envs.data.overlays import Pictures
from envs.machine import cores

MODES = ("color_easy", "color_hard", "video_easy", "video_hard", "distracting_0.5")


def processor(device: str) -> str:
    """Proves a GPU with one kernel."""
    import torch

    if device == "cpu":
        return f"cpu: {platform.machine()}, {cores()} cores"
    with gpu.explaining(device, torch.version.cuda, torch.cuda.get_arch_list()):
        torch.ones(1, device=device).add(1).item()
    card = torch.cuda.get_device_properties(device)
    return f"{device}: {card.name}, {card.total_memory / 1e9:.0f} GB, with {cores()} cores"


def renderer(device: str) -> str:
    gpu.render_on(device)
    return envs.renderer()


def data_of(mode: str) -> str:
    return sets.current_source(mode)[0]


def describe(device: str) -> tuple[dict[str, str], bool]:
    """Prints and returns each fact or its error, and whether there was no error."""
    versions = {"python": platform.python_version(), **origins.versions()}
    questions: dict[str, Callable[[], str]] = {
        "versions": lambda: ", ".join(f"{name} {version}" for name, version in versions.items()),
        "device": lambda: processor(device),
        "renderer": lambda: renderer(device),
        "data folder": lambda: str(locations.data_root()),
        **{mode: functools.partial(data_of, mode) for mode in MODES},
        "overlays": lambda: Pictures(None, 84, 0).label,
    }
    facts = {}
    for name, question in questions.items():
        try:
            facts[name] = question()
        except UserError as error:
            facts[name] = f"error: {error}"
        print(f"{name:17}{facts[name]}", flush=True)
    return facts, not any(fact.startswith("error: ") for fact in facts.values())
