"""Reads a run's settings in any released format.

In format 1, eagle.py held every student, and its flags chose among them.
"""

import json
from pathlib import Path
from typing import Any

from envs import files
from envs.data.overlays import GENERATED
from fovea.scripts import OFFLINE

Config = dict[str, Any]
LAST_RELEASE = "72cf974"  # which wrote format 1
UNKNOWN = "unknown"  # the code or pictures of a run that began before they were recorded

# The flags of format 1 that each script lacks, at the values at which that script is the same method.
RETIRED = dict(alpha_spread=0, overlay_drift=0, lam_warmup=0, lr_warmup=0, recolor_share=0)
RETIRED |= dict(sharpen_mask=False, keypoints=False, sampled_mask=False, color_prior=False)
REDRAWS_OWN = dict(episode_steps=1000, expert_noise=0.0, mask_steps=0, lr_decay=False, muon=False, far_source=False)
REDRAWS_OWN |= dict(clean_share=0.0, tilt=0.0, scramble=0.0, robot_jitter=0.0)
PLAIN_STUDENT = dict(small_encoder=False, split_frames=False, tight_mask=False, redraw=False, unet=False)
UNET_STUDENT = dict(tight_mask=True, redraw=True, unet=True, mask=True, ae=True, aug="overlay")
IMPLIED: dict[str, Config] = {
    "eagle": RETIRED | REDRAWS_OWN | PLAIN_STUDENT,
    "eagle_redraw": RETIRED | UNET_STUDENT | dict(alpha_start=1, alpha_end=1),
}
RETIRED_ENCODERS = ("keypoints", "glimpse", "fine")


def stored_config(folder: str | Path | None) -> Config:
    """The settings of the run that a folder holds, or nothing if fovea wrote no config.json there."""
    file = Path(folder or "").expanduser() / "config.json"
    try:
        config = json.loads(file.read_bytes()) if folder else {}
    except (OSError, ValueError):
        return {}
    ours = isinstance(config, dict) and {"format", "algo", "env", "preset"} <= set(config)
    return files.check_format(file, config) if ours else {}


def translated(config: Config) -> Config:
    """The settings of a run of format 1, as the script that holds its method names them. Flags that it lacks stay."""
    algo = "eagle_redraw" if config["algo"] == "eagle" and config.get("redraw") else config["algo"]
    if config["algo"] == "eagle":  # a flag that is younger than the run was off
        config = IMPLIED["eagle"] | {"lam_scale": 1.0} | config
    kept = {name: value for name, value in config.items() if (name, value) not in IMPLIED.get(algo, {}).items()}
    kept |= {"algo": algo, "preset": config["preset"].replace("reduced", "quick")}
    for name in "presets", "eval_short_episodes":
        kept.pop(name, None)
    if algo not in OFFLINE:
        kept["num_envs"] = 1
    if algo == "eagle":
        kept["decay_steps"] = 0
    if algo == "eagle_redraw":
        kept["mask_steps"] = kept["mask_steps"] or kept["total_steps"]
        for name in ("small_encoder", "split_frames") if config["unet"] else ():  # the U-Net ignored them
            del kept[name]
    if algo == "drqv2_expert":
        kept["standardize"] = config.get("standardize", False) and config["normalize"]
    if "temperature" in config:  # SAC had an update a step, and at first none of our three switches
        kept = dict(update_every=1, n_step=1, layer_norm=False, lr_decay=False) | kept
    return kept


def retired_flags(config: Config) -> list[str]:
    """Those of a translated run with which its script cannot go on."""
    names = [name for name in IMPLIED.get(config["algo"], ()) if name in config]
    if config.get("scramble", 0.25) != 0.25 and config["algo"] == "eagle_redraw":  # it now scales the tint too
        names.append("scramble")
    if config.get("encoder") in RETIRED_ENCODERS:
        names.append("encoder")
    return sorted(names)


def for_reports(config: Config) -> Config:
    """Any run's settings, with the fingerprints of its code and inputs apart from its flags, under "origin"."""
    if config["format"] == 1:
        config = translated(config)
        if config.get("overlay") == "generated" and config.get("origin", {}).get("generator") == 2:
            config["overlay"] = GENERATED["overlay"]
        if "overlay_dir" in config:  # it drew ever new pictures, and counts as having had its preset's number
            paper = 8192 if config["algo"] == "eagle_redraw" else 65_536
            config["overlay_count"] = {"paper": paper, "quick": 8192, "smoke": 8}.get(config["preset"])
        return config
    flags = {name: value for name, value in config.items() if name not in ("id", "code", "overlay_sha1")}
    pictures = None if str(config.get("overlay")).startswith("generated") else config.get("overlay_sha1")
    teacher = config.get("expert_sha1") or config.get("segmenter_sha1")
    return flags | {"origin": {"code": config["code"], "overlay": pictures, "teacher": teacher}}
