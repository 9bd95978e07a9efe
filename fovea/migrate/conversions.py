"""How each script's networks and optimisers differ from those of format 1."""

import math

import torch

from fovea.migrate import act, other_baselines, sac_baselines
from fovea.migrate.parts import Conversion, State, renamed, sac, student


def unchanged(config: State, old: State, new: State) -> None:
    pass


def redraw(config: State, old: State, new: State) -> None:
    new["networks"] = renamed(new["networks"], {r"mask_model\.colors": "colors"})


def d3a(config: State, old: State, new: State) -> None:
    """The gate's window is now a buffer."""
    sac(config, old, new)
    distances = [math.nan] * config["window"] + [distance for _, distance, _ in old["gate"]["history"]]
    new["networks"]["distances"] = torch.tensor(distances[-config["window"] :])


CONVERSIONS: dict[str, Conversion] = {
    "drqv2_expert": unchanged,
    "segnet_pretrain": unchanged,
    "eagle": student,
    "eagle_redraw": redraw,
    "svea": sac,
    "dda": sac,
    "d3a": d3a,
    **act.CONVERSIONS,
    **sac_baselines.CONVERSIONS,
    **other_baselines.CONVERSIONS,
}
