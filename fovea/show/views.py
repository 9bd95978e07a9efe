"""What can be seen of a method's attention. A view maps a stack of frames, uint8 (3 * frames, H, W), to a picture."""

import functools
import importlib.util
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
import torch.nn.functional as F

from envs import UserError, files
from envs.own.labelling import find_program
from fovea import formats
from fovea.migrate.command import new_checkpoint
from fovea.policy import Policy, input_shape, network, program
from fovea.scripts import SCRIPTS

View = Callable[[Any], np.ndarray]  # to uint8 RGB (H, W, 3)
NO_MASK = "Give the run's script with --script, or add --no-mask."


def newest_frame(pixels: np.ndarray) -> np.ndarray:
    return pixels[-3:].transpose(1, 2, 0)


def as_picture(mask: torch.Tensor) -> np.ndarray:
    """White where a mask, (H, W), keeps the frame."""
    return (255 * mask.float()).round().byte()[..., None].repeat(1, 1, 3).numpy()


def mask_view(policy: Policy, script: Path | None) -> View | None:
    """None for a lone policy and for a method that has no mask."""
    config = policy.config
    if policy.run is None:
        return None
    if "segmenter" in config:
        copy = policy.run / "segnet_pretrain.pt2"
        segmenter = network(copy if copy.exists() else find_program(config["segmenter"] or copy, "segmenter.pt2"))
        return lambda pixels: as_picture(segmenter(torch.as_tensor(pixels[None, -3:]))[0])
    if config.get("mask", True) and "mask_channels" in config:
        return learned_mask(policy.run / "checkpoint.pt", config, script)
    method = config.get("method", config["algo"])
    if method in ("sgqn", "tlda", "vai", "sam_expert") or (script and "method" not in config):
        return baseline_mask(policy, script)
    return None


def read_checkpoint(checkpoint: Path) -> dict[str, Any]:
    if not checkpoint.exists():
        raise UserError(f"The mask is in {checkpoint}, which is missing. Restore it, or add --no-mask.")
    with files.reading(checkpoint):
        return torch.load(checkpoint, "cpu", weights_only=True)


def baseline_mask(policy: Policy, script: Path | None) -> View | None:
    """These masks depend on the whole agent, which is rebuilt from the checkpoint."""
    config = policy.config
    if not (script := script or SCRIPTS.get(config["algo"])):
        return None
    module = import_script(script)
    kinds = [each for each in vars(module).values() if isinstance(each, type) and hasattr(each, "shown_mask")]
    if not kinds:
        return None
    checkpoint = policy.file.with_name("checkpoint.pt")
    stored = read_checkpoint(checkpoint)
    if stored["format"] == 1 and config["algo"] in SCRIPTS:
        config = formats.translated(config)
        stored = new_checkpoint(config, stored, [])
    args = module.Args(**{name: config[name] for name in vars(module.Args()) if name in config})
    args.device, args.compile, args.bf16 = "cpu", False, False
    shape = input_shape(policy.file)
    actions = network(policy.file)(torch.zeros(1, *shape, dtype=torch.uint8)).shape[1]
    try:
        agent = kinds[0](shape[-1], actions, args)
        agent.load_state_dict(stored["networks"])
    except (AttributeError, TypeError, RuntimeError) as error:
        raise UserError(f"The mask in {checkpoint} does not fit {module.__file__}. {NO_MASK}") from error
    agent.eval().requires_grad_(False)
    return lambda pixels: as_picture(agent.shown_mask(torch.as_tensor(pixels[None]))[0, -1])


def learned_mask(checkpoint: Path, config: dict[str, Any], script: Path | None) -> View:
    """EAGLE's mask, as its network gives it. That network is no part of the policy, so it comes from the checkpoint."""
    stored = read_checkpoint(checkpoint)["networks"]
    if script is None and config["algo"] not in SCRIPTS:
        print(f"The mask is computed by eagle.py's code. If {config['algo']}.py changes that, give it with --script.")
    module = import_script(script or SCRIPTS["eagle"])
    weights = {name.removeprefix("mask_model."): stored[name] for name in stored if name.startswith("mask_model.")}
    weights.pop("colors", None)  # where format 1 kept the tight mask's counts
    try:
        model = module.MaskModel(84, 1, config["mask_channels"])  # only the control head depends on these two sizes
        del model.control
        model.load_state_dict({name: value for name, value in weights.items() if not name.startswith("control.")})
    except (AttributeError, TypeError, RuntimeError) as error:
        raise UserError(f"The mask in {checkpoint} does not fit {module.__file__}. {NO_MASK}") from error
    model.eval().requires_grad_(False)

    def view(pixels: np.ndarray) -> np.ndarray:
        frame = torch.as_tensor(pixels[None, -3:]) / 255
        mask = model(F.interpolate(frame, config.get("mask_size", frame.shape[2:]), mode="bilinear", antialias=True))
        return as_picture(F.interpolate(mask, pixels.shape[1:], mode="bilinear")[0, 0])

    return view


def import_script(path: Path) -> Any:
    spec: Any = importlib.util.spec_from_file_location("shown_script", path)
    try:
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    except Exception as error:  # it may be the user's code
        raise UserError(f"Cannot load {path} ({type(error).__name__}: {error}). {NO_MASK}") from error
    return module


class Saliency:
    """How much the action changes with each pixel: the norm of its Jacobian over actions, colours and frames."""

    def __init__(self, file: Path) -> None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            self.network = program(file).run_decompositions({}).module()  # without its operations in place
        for node in list(self.network.graph.nodes):  # gradients need floats, where the export insists on uint8
            if node.target is torch.ops.aten._assert_tensor_metadata.default:
                self.network.graph.erase_node(node)
        self.network.recompile()

    def of(self, pixels: np.ndarray, call: Callable[[torch.Tensor], torch.Tensor] | None = None) -> np.ndarray:
        """float (H, W). `call` stands for the network, where that takes more than these pixels."""
        images = torch.as_tensor(pixels[None]).float().requires_grad_()
        try:
            action = (call or self.network)(images.clone())[0]  # a policy may scale its input in place
            rows = [torch.autograd.grad(value, images, retain_graph=True)[0] for value in action]
        except RuntimeError as error:
            raise UserError("This policy has no gradient with respect to its pixels. Add --no-saliency.") from error
        return torch.cat(rows).nan_to_num(0, 0, 0).norm(dim=(0, 1)).numpy()

    def __call__(self, pixels: np.ndarray, call: Any = None) -> np.ndarray:
        """A heat map over the darkened frame, scaled to each frame's own largest value."""
        saliency = cv2.GaussianBlur(self.of(pixels, call), (0, 0), sigmaX=1)
        heat = (255 * (saliency / max(saliency.max(), 1e-30))).astype(np.uint8)
        colours = cv2.applyColorMap(heat, cv2.COLORMAP_INFERNO)[..., ::-1]
        grey = newest_frame(pixels).mean(axis=2, keepdims=True)
        return (colours + 0.25 * grey).clip(0, 255).astype(np.uint8)


def for_each_camera(policy: Policy, views: dict[str, View]) -> dict[str, View]:
    """The same views of a whole observation, camera by camera. Saliency is that of a chunk's first action."""

    def picture(view: View, index: int, obs: dict[str, Any]) -> np.ndarray:
        pixels = obs["frames"][index].transpose(2, 0, 1) if policy.cameras else obs["pixels"]
        if not isinstance(view, Saliency):
            return view(pixels)
        seen, *joints = policy.inputs(obs)

        def first_action(images: torch.Tensor) -> torch.Tensor:
            if not policy.cameras:
                return view.network(images, *joints)
            return view.network([*seen[:index], images.movedim(1, 3), *seen[index + 1 :]], *joints)[:, 0]

        return view(pixels, first_action)

    return {
        f"{camera} {name}".strip(): functools.partial(picture, view, index)
        for index, camera in enumerate(policy.cameras or [""])
        for name, view in views.items()
    }
