"""Pretrained weights, by their name on Hugging Face or from a folder. Its libraries are the `pretrained` extra."""

import importlib.util
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from envs.data.locations import expand
from envs.errors import UserError

FILE = "model.safetensors"
LEAVES = ("running_var", "running_mean", "bias", "weight")
# transformers' names for a ResNet's parts, and timm's, which are torchvision's.
TIMM_NAMES = {
    r"^(resnet\.)?embedder\.embedder\.convolution": "conv1",
    r"^(resnet\.)?embedder\.embedder\.normalization": "bn1",
    r"^(resnet\.)?encoder\.stages\.(\d+)\.layers": r"layer\2",
    r"layer\.(\d+)\.convolution": r"conv\1",
    r"layer\.(\d+)\.normalization": r"bn\1",
    r"shortcut\.convolution": "downsample.0",
    r"shortcut\.normalization": "downsample.1",
}


def check_extra(flag: str, *packages: str) -> None:
    if missing := [name for name in packages if not importlib.util.find_spec(name)]:
        raise UserError(f"{flag} needs the pretrained extra. Run `pip install {' '.join(missing)}`.")


def locate(name: str, flag: str, file: str = FILE) -> Path:
    """The weights' file, given itself, its folder, or its model's name. A name is downloaded once."""
    path = expand(name)
    if path.is_file():
        return path.with_name(file) if file != FILE else path
    if (path / file).is_file():
        return path / file
    if path.exists() or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name):
        raise UserError(f"There is no {path / file}. Give {flag} a folder that has one, or a name on Hugging Face.")
    check_extra(flag, "huggingface_hub")
    import huggingface_hub

    try:
        return Path(huggingface_hub.hf_hub_download(name, file))
    except (OSError, ValueError) as error:
        cause = f"{name} is no folder, and Hugging Face does not give its {file} ({type(error).__name__})"
        raise UserError(f"{cause}. Check the name and the network, or give {flag} a folder with that file.") from error


def model_folder(name: str, flag: str) -> Path:
    """A folder that transformers can load, with the weights and their config.json."""
    locate(name, flag)
    config = locate(name, flag, "config.json")
    if not config.is_file():
        raise UserError(f"There is no {config}. Give {flag} a folder that transformers saved.")
    return config.parent


def resnet(name: str, shapes: Sequence[Sequence[int]]) -> list[np.ndarray]:
    """A ResNet's first arrays, which must have these shapes. They are in the order of a `state_dict`.

    Each convolution is followed by its BatchNorm's weight, bias, mean and variance. A block's shortcut comes last.
    """
    check_extra("--weights", "safetensors")
    import safetensors.numpy

    file = locate(name, "--weights")
    try:
        stored = safetensors.numpy.load_file(file)
    except (safetensors.SafetensorError, TypeError) as error:
        raise UserError(f"{file} cannot be read ({error}). Give --weights a whole {FILE} of floats.") from error
    places = {key: place for key in stored if (place := _place(key))}
    arrays = [stored[key] for key in sorted(places, key=places.__getitem__)][: len(shapes)]
    if [array.shape for array in arrays] != [tuple(shape) for shape in shapes]:
        raise UserError(f"{name} does not hold the weights of this --backbone. Make the two agree.")
    return arrays


def _place(key: str) -> tuple[float, ...] | None:
    """Where an array comes in the network: stage, block, layer, convolution or norm, and leaf."""
    for pattern, timm in TIMM_NAMES.items():
        key = re.sub(pattern, timm, key)
    match = re.fullmatch(rf"(?:layer(\d+)\.(\d+)\.)?(conv|bn|downsample\.)(\d+)\.({'|'.join(LEAVES)})", key)
    if not match:
        return None
    stage, block, kind, number, leaf = match.groups("-1")
    layer = (np.inf, int(number)) if kind == "downsample." else (int(number), kind == "bn")
    return int(stage), int(block), *layer, -LEAVES.index(leaf)
