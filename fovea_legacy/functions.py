"""Functions that left the scripts: thin covers for those that moved to `envs`, and the retired flags' own."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export.passes import move_to_device_pass

import envs
from envs import cache, episodes, flags, image_set, limits, origins, teachers
from fovea_legacy.redrawing import drift as drift_pictures
from fovea_legacy.redrawing import recolor

Namespace = dict[str, Any]  # a script's globals


def sample_mask(mask: Tensor) -> Tensor:
    """--sampled-mask: 1 with the mask's probability, else 0, with the mask's gradient."""
    drawn = (torch.rand_like(mask) < mask).float()
    return mask + (drawn - mask).detach()


def sharpen(mask: Tensor) -> Tensor:
    """--sharpen-mask: values from 0.2 to 0.7 are stretched over 0 to 1."""
    return (2 * mask - 0.4).clamp(0, 1)


def lam_warmup(step: float, steps: int) -> float:
    """--lam-warmup: λ's factor is a twentieth for `steps`, and then rises to 1 over half as many."""
    return min(max(2 * (step / steps - 1), 0.05), 1)


def cosine_decay(optimizer: torch.optim.Optimizer, lr: float, progress: float) -> None:
    optimizer.param_groups[0]["lr"] = lr * (1 + math.cos(math.pi * progress)) / 2


def to_unit(pixels: Tensor) -> Tensor:
    return pixels / 255


def draw_frames(task: str, count: int, seed: int) -> tuple[Tensor, Tensor]:
    frames, truths = image_set.draw_frames(task, count, seed)
    return torch.from_numpy(frames), torch.from_numpy(truths)


def drifting_overlay(
    script: Namespace, images: Tensor, pool: Tensor, alpha: float, spread: float, drift: int
) -> Tensor:
    pictures = drift_pictures(script, script["random_pictures"](pool, images), drift)
    weight = alpha + spread * (2 * torch.rand(len(images), 1, 1, 1, device=images.device) - 1)
    return torch.lerp(images, pictures / 255, weight.clamp(0, 1))


def earlier_preset(script: Namespace, run_dir: str | None, env: str, preset: str) -> dict[str, Any]:
    return script["SCRIPT"].earlier_preset(run_dir, env, preset)


def overlay_pool(script: Namespace, overlays: envs.Overlays | None, run: Any) -> Tensor:
    return script["current_pool"](overlays, run.updates * run.args.batch_size, run.args.device)


def evaluate(
    script: Namespace, policy: nn.Module, args: Any, mode: str, episodes: int, video: Path | None = None
) -> dict[str, Any]:
    def see_and_act(obs: dict[str, Any]) -> Any:
        return script["act"](policy, obs["pixels"], args.device)

    return envs.episodes.evaluate(see_and_act, args, mode, episodes, video)


def follow_expert(script: Namespace, path: Path, args: Any) -> Any:
    followed = teachers.follow(replace(args, expert=str(path), preset="quick"), script["SCRIPT"])
    return replace(args, action_repeat=followed.action_repeat)


def load_expert(script: Namespace, path: Path, args: Any) -> nn.Module:
    script["open_expert"](str(path), args)  # for its checks
    return move_to_device_pass(script["read_file"](path)["program"], args.device).module()


PLAIN: dict[str, Any] = {
    "FREE": flags.FREE,
    "LIBRARIES": origins.LIBRARIES,
    "ROBOTS": dict(
        total_steps=12_000,
        update_every=1,
        batch_size=32,
        lr=6e-3,
        lr_warmup=1000,
        mask_steps=1600,
        keypoints=True,
        redraw=False,
        small_encoder=False,
        split_frames=False,
        alpha_start=0.4,
        alpha_spread=0.6,
        color_prior=False,
        recolor_share=0.0,
        expert_noise=0.0,
        eval_every=0,
    ),
    "check_learner": limits.check_learner,
    "cosine_decay": cosine_decay,
    "draw_frames": draw_frames,
    "file_hash": origins.file_hash,
    "lam_warmup": lam_warmup,
    "memory_limit": limits.memory_limit,
    "pixel_env": episodes.pixel_env,
    "play": episodes.play,
    "produce": cache.produce,
    "sample_mask": sample_mask,
    "scores": episodes.scores,
    "sharpen": sharpen,
    "stored_program": cache.stored_program,
    "to_unit": to_unit,
    "training_env": episodes.training_env,
}
OF_A_SCRIPT: dict[str, Any] = {
    function.__name__: function
    for function in (
        *(drift_pictures, drifting_overlay, recolor),
        *(earlier_preset, evaluate, follow_expert, load_expert, overlay_pool),
    )
}
