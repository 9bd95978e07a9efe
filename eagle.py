"""EAGLE: a pixel policy distilled from a state expert, under augmentation that spares what control needs.

Zhao et al., "Efficient Training of Generalizable Visuomotor Policies via Control-Aware Augmentation".

An expert that sees the simulator's state labels every observation, and a student that sees only pixels regresses on
those labels. The two take turns to collect. Strong augmentation would make the student ignore the background, but
it also destroys the robot, so a mask says which pixels to leave alone. The mask needs no labels: to rebuild one frame
from the frame before, only what moved has to come from the new frame, and to predict the expert's action only what
matters to control has to be kept. A sparsity penalty drops the rest. The finished policy runs without
the mask's networks.

    python eagle.py --env walker_walk --lam 0.001
    python eagle.py --env walker_walk --no-mask      # E+Aug; also --aug none, --beta 0, --lam 0, --no-ae

Eq. 1 `blend_features`. Eq. 2 to 4 `mask_losses`. Eq. 5 `attention_loss`. Eq. 6 `masked_blend`.
Eq. 7 `distillation_loss`. Algorithm 1 `main`. Run the same command again to resume.
"""

import contextlib
import copy
import ctypes
import fnmatch
import functools
import hashlib
import importlib.metadata
import importlib.util
import io
import json
import math
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal

import tyro


@dataclass
class Args:
    """EAGLE. The defaults shown are the paper preset's; a flag overrides any preset."""

    env: str = "walker_walk"  # task, as listed by `python -m envs list`
    seed: int = 0  # seeds the networks, the episodes and every random draw
    preset: Literal["auto", "paper", "quick", "smoke"] = "auto"  # auto: paper on a GPU, quick without one
    device: str = "auto"  # cpu, cuda or cuda:N
    run_dir: str | None = None  # the run's folder; by default under runs/, named for the settings
    expert: str | None = (
        None  # a run folder of drqv2_expert.py, or its policy.pt2; by default one is trained and cached
    )
    total_steps: int = 500_000  # agent steps
    action_repeat: int = 2  # simulator frames to an agent step
    frame_stack: int = 3  # frames in an observation
    start_steps: int = 256  # steps collected before the first update
    update_every: int = 2  # steps to an update
    batch_size: int = 256  # observations to an update
    buffer_size: int = 500_000  # steps that the replay keeps
    lr: float = 1e-4  # the student's learning rate
    feature_dim: int = 50  # width of the student's trunk
    hidden_dim: int = 1024  # width of the layers after it

    mask: bool = True  # learn a mask; without one the whole image is augmented (E+Aug)
    lam: float = 0.001  # λ, the weight of the sparsity loss
    beta: float = 0.5  # β, the weight of the control loss
    ae: bool = True  # use the auto-encoder loss
    mask_lr: float = 1e-4  # the mask's learning rate
    mask_batch_size: int = 256  # pairs of frames to a mask update, taken from the student's batch
    mask_channels: int = 32  # width of the mask's networks
    aug: Literal["overlay", "conv", "none", "both"] = "overlay"  # the strong augmentation; both is not in the paper
    alpha_start: float = 0.4  # the overlaid picture's weight at first
    alpha_end: float = 0.9  # and at last
    overlay_dir: str | None = None  # a folder of pictures; by default Places365 if downloaded, else generated ones

    small_encoder: bool = False  # not in the paper: a student with larger strides
    split_frames: bool = False  # not in the paper: the student's first two layers see each frame alone
    lr_decay: bool = False  # not in the paper: the student's learning rate falls along a cosine
    alpha_spread: float = 0.0  # not in the paper: each sample's α is drawn up to this far from the schedule
    overlay_drift: int = 0  # not in the paper: the overlay moves up to this many pixels a frame
    robot_jitter: float = 0.0  # not in the paper: deviation of a random gain on each colour inside the mask
    mask_steps: int = 0  # not in the paper: the mask stops learning after this many steps; 0 for never
    episode_steps: int = 1000  # not in the paper: training episodes are cut after this many steps
    fast_render: bool = False  # not in the paper: coarser shapes and shadows, except in the final evaluation

    checkpoint_every: int = 10_000  # steps between checkpoints
    eval_every: int = 10_000  # steps between short evaluations; 0 for none
    eval_short_episodes: int = 2  # episodes a mode in a short evaluation
    eval_modes: tuple[str, ...] = ("train", "color_easy", "color_hard", "video_easy", "video_hard")  # modes to score
    eval_episodes: int = 30  # episodes a mode in the final evaluation
    video_dir: str | None = None  # a folder of clips for the video modes, in place of the benchmark's
    compile: bool = False  # torch.compile the losses, with CUDA graphs on a GPU
    bf16: bool = False  # train the policy's convolutions in bfloat16
    lam_scale: float = 1.0  # multiplies λ; part of how the losses are normalised, see SPARSITY_SCALE
    sharpen_mask: bool = False  # not in the paper: mask values from 0.2 to 0.7 are stretched over 0 to 1 before use
    keypoints: bool = False  # not in the paper: the student is a `KeypointStudent`
    tight_mask: bool = False  # not in the paper: the mask is cut to the pixel by the colours it keeps, see `tighten`
    redraw: bool = False  # not in the paper: the student is a `RedrawingStudent`
    sampled_mask: bool = False  # not in the paper: the control head sees all of a place or none, see `sample_mask`
    lam_warmup: int = 0  # not in the paper: λ is a twentieth of itself for this many steps, then rises for half as many
    lr_warmup: int = 0  # not in the paper: the student's learning rate rises from 0 over this many steps
    color_prior: bool = False  # not in the paper: a redrawing student also sees how usual a colour is under the mask
    recolor_share: float = 0.0  # not in the paper: this share of samples is recoloured instead, see `recolor`
    expert_noise: float = 0.0  # not in the paper: deviation of the noise on the expert's moves, but not on its labels


# What `quick` changes on both robot benchmarks, whose objects are small and change colour in the tests.
ROBOTS = dict(total_steps=12_000, update_every=1, batch_size=32, lr=6e-3, lr_warmup=1000, mask_steps=1600,
              keypoints=True, redraw=False, small_encoder=False, split_frames=False, alpha_start=0.4, alpha_spread=0.6,
              color_prior=False, recolor_share=0.0, expert_noise=0.0, eval_every=0)  # fmt: skip
# Every row whose pattern matches "preset task" applies, from the top down.
PRESETS: dict[str, dict[str, Any]] = {
    "quick *": dict(total_steps=18_000, start_steps=64, batch_size=16, lr=2e-3, feature_dim=256, hidden_dim=256,
                    mask_lr=2e-3, mask_batch_size=8, mask_channels=16, mask_steps=2000, tight_mask=True, redraw=True,
                    small_encoder=True, split_frames=True, lr_decay=True, alpha_start=0.9, alpha_spread=1.0,
                    overlay_drift=2, recolor_share=0.25, color_prior=True, expert_noise=0.4, episode_steps=125,
                    fast_render=True, checkpoint_every=1000, eval_every=6000, eval_short_episodes=1,
                    eval_modes=("train", "video_hard"), eval_episodes=20),
    "quick cartpole_*": dict(action_repeat=8),
    "quick ball_in_cup_*": dict(action_repeat=4),
    "quick walker_stand": dict(action_repeat=4),
    "quick cheetah_run": dict(action_repeat=4),
    "quick finger_turn_*": dict(action_repeat=4),
    "quick finger_spin": dict(action_repeat=1),
    "smoke *": dict(total_steps=30, action_repeat=100, start_steps=8, batch_size=4, hidden_dim=32, mask_channels=8,
                    small_encoder=True, fast_render=True, checkpoint_every=12, eval_every=20, eval_short_episodes=1,
                    eval_modes=("train", "color_hard", "video_hard"), eval_episodes=1),
    "* rmdb_*": dict(action_repeat=1, frame_stack=1, lam=0.01, lam_scale=0.3, aug="conv",
                     eval_modes=("train", "test1", "test2", "test3", "test4", "test5")),
    "* dogb_*": dict(action_repeat=1, frame_stack=1, lam=0.01, lam_scale=0.1, buffer_size=100_000,
                     eval_modes=("train", "backgrounds", "scenarios")),
    "* *:*": dict(action_repeat=1, eval_modes=("train",)),  # a gymnasium environment
    "quick rmdb_*": dict(ROBOTS, aug="overlay", robot_jitter=0.6, episode_steps=25),
    "quick rmdb_reach": dict(total_steps=10_000, aug="both"),
    "quick rmdb_push": dict(total_steps=36_000),
    "quick rmdb_pegbox": dict(total_steps=16_000, tight_mask=False, aug="both"),
    "quick rmdb_hammer": dict(total_steps=40_000, robot_jitter=0.2),  # the nails are told apart by colour
    "quick dogb_*": dict(ROBOTS, action_repeat=4, robot_jitter=0.1, episode_steps=50),
    "smoke rmdb_*": dict(action_repeat=5, eval_modes=("train", "test1")),
    "smoke dogb_*": dict(action_repeat=50),
}  # fmt: skip
MAY_BE_ZERO = {"seed", "eval_every", "lam", "beta", "alpha_start", "alpha_end", "alpha_spread", "overlay_drift"}
MAY_BE_ZERO |= {"robot_jitter", "mask_steps", "lam_warmup", "lr_warmup", "recolor_share", "expert_noise"}
AT_MOST_ONE = {"alpha_start", "alpha_end", "recolor_share"}

if __name__ == "__main__" and {"-h", "--help"} & set(sys.argv):
    tyro.cli(Args)  # answers before the seconds that the imports below take

import cv2
import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
from filelock import FileLock, Timeout
from torch import Tensor, nn
from torch.export.passes import move_to_device_pass
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

import envs
from envs import UserError

# -------------------------------------------------- Augmentations --------------------------------------------------
# Images are (B, 3 * frames, H, W) in [0, 1], and masks (B, frames, H, W). The frames of a stack are treated alike.


def shift(images: Tensor, offsets: Tensor, reach: int | None = None) -> Tensor:
    """Moves each sample's window by its (row, column) offset, repeating the edge. No offset exceeds `reach`."""
    batch, channels, size, _ = images.shape
    reach = size if reach is None else reach
    side, (top, left) = size + 2 * reach, (offsets.clamp(-reach, reach) + reach).T[..., None, None]
    planes = torch.arange(batch * channels, device=images.device).view(batch, channels, 1)
    starts = (planes * side + top + torch.arange(size, device=images.device)) * side + left  # of each row to keep
    runs = F.pad(images, (reach,) * 4, mode="replicate").flatten().unfold(0, size, 1)  # a view: nothing is copied
    return runs.index_select(0, starts.flatten()).view(images.shape)


def random_offsets(batch_size: int, device: torch.device) -> Tensor:
    return torch.randint(-4, 5, (batch_size, 2), device=device)


def random_conv(images: Tensor) -> Tensor:
    """Each sample passes through its own random 3×3 convolution and a sigmoid (Lee et al., 2020)."""
    batch, channels, height, width = images.shape
    kernels = torch.randn(batch, 3, 3, 9, device=images.device).repeat_interleave(channels // 3, dim=0)
    taps = kernels.permute(3, 0, 1, 2).contiguous()  # (9, frames of all samples, colours out, colours in)
    # A matrix product for each tap, on the flattened frames: twice as fast as a grouped convolution on a CPU.
    flat, row = F.pad(images, (1, 1, 1, 2), mode="replicate").reshape(len(kernels), 3, -1), width + 2
    views = [flat.narrow(2, row * down + across, row * height) for down in range(3) for across in range(3)]
    total = taps[0] @ views[0]
    for tap, view in zip(taps[1:], views[1:], strict=True):
        total.baddbmm_(tap, view)
    return total.sigmoid_().view(batch, channels, height, row)[..., :width].contiguous()


def drifting_overlay(images: Tensor, pool: Tensor, alpha: float, spread: float, drift: int) -> Tensor:
    """Blends each stack with a picture from the uint8 pool. With no spread and no drift it is the paper's overlay."""
    batch, frames, device = len(images), images.shape[1] // 3, images.device
    pictures = pool.index_select(0, torch.randint(len(pool), (batch,), device=device).repeat_interleave(frames))
    travel = drift * (2 * torch.rand(batch, 1, 2, device=device) - 1) * torch.arange(frames, device=device)[:, None]
    pictures = shift(pictures, travel.round().long().flatten(0, 1), reach=drift * (frames - 1)).view(images.shape)
    weight = (alpha + spread * (2 * torch.rand(batch, 1, 1, 1, device=device) - 1)).clamp(0, 1)
    return to_unit(pictures).lerp_(images, 1 - weight)


def random_gain(images: Tensor, deviation: float) -> Tensor:
    gain = 1 + deviation * torch.randn(len(images), 3, 1, 1, device=images.device)
    return (images * gain.repeat(1, images.shape[1] // 3, 1, 1)).clamp_(0, 1)


def recolor(images: Tensor, mask: Tensor) -> Tensor:
    """The training scene under one random tint above a random row and another below, and the robot under a gain."""
    batch, channels, height, _ = images.shape
    top, bottom = 0.25 * torch.randn(2, batch, 3, 1, 1, device=images.device).repeat(1, 1, channels // 3, 1, 1)
    above = torch.arange(height, device=images.device)[:, None] < height * torch.rand_like(images[:, :1, :1, :1])
    return masked_blend(random_gain(images, 0.4), (images + torch.where(above, top, bottom)).clamp_(0, 1), mask)


def to_unit(pixels: Tensor) -> Tensor:
    return pixels.to(torch.float32, copy=True).div_(255)


# ---------------------------------------------------- Networks ----------------------------------------------------


def mlp(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    layers = nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, hidden), nn.ReLU(), nn.Linear(hidden, outputs)
    return nn.Sequential(*layers)


def orthogonal_init(layer: nn.Module) -> None:
    if isinstance(layer, nn.Linear | nn.Conv2d):
        nn.init.orthogonal_(layer.weight, gain=1.0 if isinstance(layer, nn.Linear) else math.sqrt(2))
        if layer.bias is not None:
            nn.init.zeros_(layer.bias)


def padded_conv(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Conv2d:
    """With zero padding the image's border looks special, and the mask lights it instead of the robot."""
    return nn.Conv2d(inputs, outputs, kernel, stride, padding=(kernel - 1) // 2, padding_mode="replicate")


class Attention(nn.Module):
    """f_a, a CBAM block (Woo et al., 2018): a gate on channels, then a gate on places, which is the mask."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.channel = nn.Sequential(nn.Linear(channels, 8), nn.ReLU(), nn.Linear(8, channels))
        self.spatial, self.norm = padded_conv(2, 1, 7), nn.BatchNorm2d(1)
        nn.init.constant_(self.norm.bias, -3.0)  # start nearly closed: a place has to earn its way in

    def forward(self, z: Tensor) -> Tensor:  # (B, C, h, w) -> (B, 1, h, w)
        z = z * (self.channel(z.mean((2, 3))) + self.channel(z.amax((2, 3)))).sigmoid()[..., None, None]
        return self.norm(self.spatial(torch.stack([z.amax(1), z.mean(1)], dim=1))).sigmoid()


class MaskModel(nn.Module):
    """The four networks of Figure 2. They see single frames, and features have half a frame's height and width."""

    def __init__(self, size: int, action_dim: int, width: int, tight: bool = False) -> None:
        super().__init__()
        self.colors = nn.Buffer(torch.zeros(2, 16**3)) if tight else None  # of each colour, pixels kept and pixels seen
        self.encoder = nn.Sequential(padded_conv(3, width, 4, 2), nn.ReLU(), nn.Conv2d(width, width, 1), nn.ReLU())
        self.attention = Attention(width)
        self.decoder = nn.Sequential(
            nn.Conv2d(width, width, 1), nn.ReLU(), padded_conv(width, 12, 3), nn.PixelShuffle(2)
        )
        features = nn.Conv2d(2 * width, width, 4, 4), nn.ReLU(), nn.Flatten()
        self.control = nn.Sequential(*features, mlp(width * (size // 8) ** 2, 128, action_dim))

    def encode(self, frame: Tensor) -> tuple[Tensor, Tensor]:
        z = self.encoder(frame - 0.5)
        return z, self.attention(z)

    @torch.no_grad()
    def forward(self, images: Tensor) -> Tensor:
        """The mask of each frame of a stack, for use and not for learning: (B, frames, h, w)."""
        _, masks = self.eval().encode(images.reshape(-1, 3, *images.shape[2:]))
        return masks.view(len(images), -1, *masks.shape[2:])


class Convolutions(nn.Sequential):
    """Layers that may train in bfloat16. Values and actions need more digits, so nothing else does."""

    def __init__(self, *layers: nn.Module, bf16: bool = False) -> None:
        super().__init__(*layers)
        self.bf16 = bf16

    def forward(self, images: Tensor) -> Tensor:
        if not (self.bf16 and self.training):
            return super().forward(images)
        with torch.autocast(images.device.type, torch.bfloat16):
            return super().forward(images).float()


class Student(nn.Module):
    """π: DrQ-v2's encoder and actor, from pixels in [0, 255] to actions."""

    def __init__(self, size: int, action_dim: int, args: Args) -> None:
        super().__init__()
        shapes = (
            [(16, 4, 3), (32, 3, 2), (64, 3, 2), (64, 3, 1)] if args.small_encoder else [(32, 3, 2), *[(32, 3, 1)] * 3]
        )
        self.groups = args.frame_stack if args.split_frames else 1
        layers, inputs = list[nn.Module](), 3 * args.frame_stack // self.groups
        for index, (channels, kernel, stride) in enumerate(shapes):
            layers += [nn.Conv2d(inputs * (self.groups if index == 2 else 1), channels, kernel, stride), nn.ReLU(True)]
            inputs, size = channels, (size - kernel) // stride + 1
        self.early = Convolutions(*layers[:4], bf16=args.bf16)
        self.late = Convolutions(*layers[4:], nn.Flatten(), bf16=args.bf16)
        trunk = nn.Linear(inputs * size**2, args.feature_dim), nn.LayerNorm(args.feature_dim), nn.Tanh()
        self.head = nn.Sequential(*trunk, mlp(args.feature_dim, args.hidden_dim, action_dim), nn.Tanh())

    def forward(self, pixels: Tensor) -> Tensor:
        return self.from_unit(to_unit(pixels))

    def from_unit(self, images: Tensor) -> Tensor:
        features = self.early((images - 0.5).unflatten(1, (self.groups, -1)).flatten(0, 1))
        return self.head(self.late(features.unflatten(0, (-1, self.groups)).flatten(1, 2)))


class KeypointStudent(nn.Module):
    """π for the robot tasks in `quick`: it acts on where 16 filters respond (Levine et al., 2016).

    Their objects are a few pixels wide, and a flat encoder often collapses to one action before it has found them.
    """

    def __init__(self, action_dim: int, args: Args) -> None:
        super().__init__()
        layers = nn.Conv2d(3 * args.frame_stack, 16, 4, 3), nn.ReLU(True), nn.Conv2d(16, 16, 3), nn.ReLU(True)
        self.filters = Convolutions(*layers, nn.Conv2d(16, 16, 1), bf16=args.bf16)
        self.head = mlp(32, args.hidden_dim, action_dim).insert(1, nn.LayerNorm(args.hidden_dim))

    def forward(self, pixels: Tensor) -> Tensor:
        return self.from_unit(to_unit(pixels))

    def from_unit(self, images: Tensor) -> Tensor:
        maps = self.filters(images - 0.5)
        axis = torch.linspace(-1, 1, maps.shape[-1], device=maps.device)
        points = (5 * maps.flatten(2)).softmax(dim=2) @ torch.cartesian_prod(axis, axis)
        return self.head(3 * points.flatten(1)).tanh()


class ColorPrior(nn.Module):
    """How usual each pixel's colour is under the mask: a histogram back-projection (Swain and Ballard, 1991).

    A robot's shades are a thin line through colour space, which a small convolution cannot tell from wood.
    """

    LEVELS = 32

    def __init__(self) -> None:
        super().__init__()
        self.counts = nn.Buffer(torch.zeros(self.LEVELS**3))

    def count(self, images: Tensor, masks: Tensor) -> None:
        """A running sum over about 100 batches."""
        self.counts.mul_(0.99).index_add_(0, color_bins(images, self.LEVELS).flatten(), masks.flatten())

    def forward(self, images: Tensor) -> Tensor:  # (B, 3 * frames, H, W) -> (B, frames, H, W)
        return look_up((1000 * self.counts / (self.counts.sum() + 1)).log1p(), color_bins(images, self.LEVELS))


class RedrawingStudent(nn.Module):
    """π in `quick`: it draws what the mask keeps of each frame, small and on black, and acts on the drawings.

    An action is a few numbers, from which it takes very long to learn what to ignore. A drawing has a target at every
    pixel, as in RCAN (James et al., 2019).
    """

    def __init__(self, size: int, action_dim: int, args: Args) -> None:
        super().__init__()

        def block(*shape: int) -> list[nn.Module]:  # inputs, outputs, kernel, stride, padding
            return [nn.Conv2d(*shape), nn.BatchNorm2d(shape[1]), nn.ReLU(True)]  # type: ignore[arg-type]

        self.prior = ColorPrior() if args.color_prior else None
        self.near = Convolutions(nn.Conv2d(3 + args.color_prior, 16, 5, 3, 1), nn.ReLU(True), bf16=args.bf16)
        self.detail = nn.Conv2d(16, 3, 1)
        self.far = Convolutions(*block(16, 32, 3, 2, 1), *block(32, 32, 3, 1, 1), nn.Conv2d(32, 12, 1), bf16=args.bf16)
        layers = *block(3 * args.frame_stack, 32, 4, 2, 1), *block(32, 64, 3, 2), *block(64, 64, 3), nn.Flatten()
        self.late = Convolutions(*layers, bf16=args.bf16)
        trunk = (
            nn.Linear(64 * ((size // 6 - 1) // 2 - 2) ** 2, args.feature_dim),
            nn.LayerNorm(args.feature_dim),
            nn.ReLU(),
        )
        hidden = nn.Linear(args.feature_dim, args.hidden_dim), nn.ReLU()
        self.head = nn.Sequential(*trunk, *hidden, nn.Linear(args.hidden_dim, action_dim))

    def forward(self, pixels: Tensor) -> Tensor:
        return self.from_drawing(self.draw(to_unit(pixels)))

    def draw(self, images: Tensor) -> Tensor:  # (B, 3 * frames, H, W) -> logits, (B, 3 * frames, H / 3, W / 3)
        frames = images.unflatten(1, (-1, 3)).flatten(0, 1)
        planes = *frames.unbind(1), *(self.prior(frames).unbind(1) if self.prior else ())
        near = self.near(torch.stack(planes, dim=3).sub_(0.5).permute(0, 3, 1, 2))  # channels last, in one copy
        logits = self.detail(near) + F.pixel_shuffle(self.far(near), 2) - 3
        return logits.unflatten(0, (images.shape[0], -1)).flatten(1, 2)

    def from_drawing(self, logits: Tensor) -> Tensor:
        drawn = logits.sigmoid()  # the newest frame, and the changes that led to it
        return self.head(self.late(torch.cat([drawn[:, -3:], drawn[:, 3:] - drawn[:, :-3]], dim=1))).tanh()


# --------------------------------------------------- The method ---------------------------------------------------

# The paper does not say how its norms are scaled, and that decides whether a mask appears. Here each term is a mean
# over its elements, and these constants are those under which the paper's β and λ give a clean one. Less moves
# between two frames of RMDB or DOGB, and there the paper's λ would shut the mask but for --lam-scale.
CONTROL_SCALE, SPARSITY_SCALE = 0.01, 5.0
REDRAWING_SCALE = 100.0  # most of a drawing is black, so its loss is small beside Eq. 7's


def blend_features(z_source: Tensor, m_source: Tensor, z_target: Tensor, m_target: Tensor) -> Tensor:
    """Eq. 1: the target's features inside its mask, and the source's where neither mask lies."""
    return z_target * m_target + z_source * ((1 - m_source) * (1 - m_target))


def sample_mask(mask: Tensor) -> Tensor:
    """1 with the mask's probability, else 0, with the mask's gradient. A network can read through a faint soft mask."""
    return mask + ((torch.rand_like(mask) < mask).float() - mask).detach()


def mask_losses(
    model: MaskModel, source: Tensor, target: Tensor, label: Tensor, sampled: bool = False
) -> dict[str, Tensor]:
    """Two consecutive frames, and the expert's action at the first. No gradient passes through the source."""
    with torch.no_grad():
        z_source, m_source = model.encode(source)
    z_target, m_target = model.encode(target)
    pairs = (z_source, m_source), (z_target, m_target)
    kept = torch.cat([z * (sample_mask(m) if sampled else m) for z, m in pairs], dim=1)
    return {
        "rec": F.mse_loss(model.decoder(blend_features(z_source, m_source, z_target, m_target)), target),  # Eq. 2
        "ae": F.mse_loss(model.decoder(z_target), target),  # Eq. 3
        "ctl": F.mse_loss(model.control(kept), label),  # Eq. 4
        "sps": m_target.mean(),
    }


def attention_loss(losses: dict[str, Tensor], beta: float, lam: float, ae: bool) -> Tensor:
    """Eq. 5."""
    return (
        losses["rec"] + ae * losses["ae"] + beta * CONTROL_SCALE * losses["ctl"] + lam * SPARSITY_SCALE * losses["sps"]
    )


def masked_blend(inside: Tensor, outside: Tensor, mask: Tensor) -> Tensor:
    """Eq. 6: mask * inside + (1 - mask) * outside, each frame under its own mask."""
    return torch.lerp(outside.unflatten(1, (-1, 3)), inside.unflatten(1, (-1, 3)), mask[:, :, None]).flatten(1, 2)


def distillation_loss(action: Tensor, label: Tensor) -> Tensor:
    """Eq. 7."""
    return (action - label).square().sum(dim=1).mean()


def upsample(masks: Tensor) -> Tensor:
    """Bilinear, to twice the size. As two matrix products it is several times faster on a CPU."""
    weights = F.interpolate(torch.eye(masks.shape[-1], device=masks.device)[None], scale_factor=2, mode="linear")[0]
    return weights.T @ masks @ weights


def color_bins(images: Tensor, levels: int = 16) -> Tensor:
    """(B, frames, H, W): each pixel's colour, as one of levels³."""
    red, green, blue = ((levels - 0.01) * images).int().unflatten(1, (-1, 3)).unbind(2)
    return blue.add(green, alpha=levels).add_(red, alpha=levels**2)


def look_up(table: Tensor, bins: Tensor) -> Tensor:
    return table.index_select(0, bins.flatten()).view_as(bins)  # several times faster than table[bins]


def count_colors(colors: Tensor, masks: Tensor, images: Tensor) -> None:
    """Running sums for each colour, over about 50 batches: of the mask on its pixels, and of those pixels."""
    both = torch.stack([masks.flatten(), torch.ones_like(masks).flatten()])
    colors.mul_(0.98).index_add_(1, color_bins(images).flatten().long(), both)


def tighten(masks: Tensor, images: Tensor, colors: Tensor) -> Tensor:
    """Near what the mask keeps, each pixel gets the mask's mean over all pixels of its colour.

    The mask has half a frame's resolution, so it spares a halo of the training scene, which outlines the robot for
    the student and is missing in a test. The halo's colours are mostly found outside the mask, and the robot's inside.
    """
    return look_up(colors[0] / (colors[1] + 1), color_bins(images)).mul_(masks.clone().gt_(0.2))


def redrawing_loss(logits: Tensor, obs: Tensor, mask: Tensor) -> Tensor:
    """Cross-entropy to the clean frames under their masks, averaged over blocks of 3 × 3 pixels."""
    kept = (obs.unflatten(1, (-1, 3)) * mask[:, :, None]).flatten(1, 2)
    pool = F.avg_pool1d(torch.eye(obs.shape[-1], device=obs.device), 3)
    return F.binary_cross_entropy_with_logits(logits, (pool.T @ (kept @ pool)).clamp(0, 1))


class Eagle(nn.Module):
    def __init__(self, size: int, action_dim: int, args: Args) -> None:
        super().__init__()
        self.args = args
        flat = RedrawingStudent if args.redraw else Student
        self.student: Any = KeypointStudent(action_dim, args) if args.keypoints else flat(size, action_dim, args)
        self.student.apply(orthogonal_init)
        self.mask_model = MaskModel(size, action_dim, args.mask_channels, args.tight_mask).to(args.device)
        to_device(self.student, args.device)
        self.optimizers = {"student": adam(self.student, args.lr), "mask": adam(self.mask_model, args.mask_lr)}
        self.losses = {"mask": compiled(mask_losses, args), "student": compiled(self.student_losses, args)}

    def update_mask(self, batch: dict[str, Tensor], step: float = math.inf) -> dict[str, Tensor]:
        args, few = self.args, slice(self.args.mask_batch_size)
        pair = torch.cat([batch["obs"][few, -3:], batch["next_frame"][few]], dim=1)  # one shift, or all seems to move
        source, target = to_unit(shift(pair, batch["offsets"][few], reach=4)).chunk(2, dim=1)
        losses = self.losses["mask"](self.mask_model.train(), source, target, batch["label"][few], args.sampled_mask)
        warmth = min(max(2 * (step / args.lam_warmup - 1), 0.05), 1) if args.lam_warmup else 1
        descend(self.optimizers["mask"], attention_loss(losses, args.beta, args.lam * args.lam_scale * warmth, args.ae))
        if self.mask_model.colors is not None:
            count_colors(self.mask_model.colors, upsample(self.mask_model(target)), target)
        return {f"losses/{name}": loss for name, loss in losses.items()}

    def augment(self, batch: dict[str, Tensor], pool: Tensor, progress: float) -> tuple[Tensor, Tensor, Tensor]:
        """The shifted observation, its mask, and what the student is shown."""
        args, obs = self.args, to_unit(shift(batch["obs"], batch["offsets"], reach=4))
        if not args.mask:
            mask = torch.zeros_like(obs[:, ::3])
        elif "mask" in batch:
            mask = shift(upsample(batch["mask"]), batch["offsets"], reach=4)
        else:
            mask = upsample(self.mask_model(obs))
        if args.sharpen_mask:
            mask = (2 * mask - 0.4).clamp_(0, 1)
        if (colors := self.mask_model.colors) is not None:  # all or nothing, with another edge in each sample
            mask = tighten(mask, obs, colors).gt_(0.3 + 0.3 * torch.rand(len(mask), 1, 1, 1, device=mask.device))
        if args.aug == "none":
            return obs, mask, obs
        strong = obs if args.aug == "overlay" else random_conv(obs)
        if args.aug != "conv":
            alpha = args.alpha_start + (args.alpha_end - args.alpha_start) * progress
            strong = drifting_overlay(strong, pool, alpha, args.alpha_spread, args.overlay_drift)
        shown = masked_blend(random_gain(obs, args.robot_jitter) if args.robot_jitter else obs, strong, mask)
        if few := round(args.recolor_share * len(obs)):  # a batch is in random order
            shown[-few:] = recolor(obs[-few:], mask[-few:])
        return obs, mask, shown

    def student_losses(self, images: Tensor, label: Tensor, *truth: Tensor) -> dict[str, Tensor]:
        if not self.args.redraw:
            return {"losses/distillation": distillation_loss(self.student.from_unit(images), label)}
        logits = self.student.draw(images)
        losses = {"losses/distillation": distillation_loss(self.student.from_drawing(logits), label)}
        return losses | ({"losses/redrawing": redrawing_loss(logits, *truth)} if self.args.mask else {})

    def update_student(self, images: Tensor, label: Tensor, progress: float, *truth: Tensor) -> dict[str, Tensor]:
        """`truth`, the clean observation and its mask, is for a student that redraws."""
        args = self.args  # Adam's first steps, at full size, can saturate the tanh so far that no gradient returns
        warmth = min(progress * args.total_steps / args.lr_warmup, 1) if args.lr_warmup else 1
        if args.lr_decay or args.lr_warmup:
            cosine_decay(self.optimizers["student"], args.lr * warmth, progress * args.lr_decay)
        self.student.train()
        if args.redraw and args.color_prior:
            self.student.prior.count(*(each[:2] for each in truth))
        metrics = self.losses["student"](images, label, *truth)
        redrawing = REDRAWING_SCALE * metrics.get("losses/redrawing", 0)
        descend(self.optimizers["student"], metrics["losses/distillation"] + redrawing)
        return metrics


def to_device(network: nn.Module, device: str) -> None:
    network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]  # the faster layout


def adam(network: nn.Module, lr: float, beta1: float = 0.9) -> torch.optim.Adam:
    return torch.optim.Adam(network.parameters(), lr, betas=(beta1, 0.999), fused=True)


def compiled(losses: Callable[..., dict[str, Tensor]], args: Args) -> Callable[..., dict[str, Tensor]]:
    """With --compile, the losses and their gradient are one graph each, which a GPU replays as a CUDA graph."""
    if not args.compile:
        return losses
    if not shutil.which(os.getenv("CXX", "c++")):
        raise UserError("--compile needs a C++ compiler. Run `apt install g++`, or leave the flag out.")
    graph = torch.compile(losses, fullgraph=True, mode="reduce-overhead" if "cuda" in args.device else None)
    return lambda *inputs: {name: value.clone() for name, value in graph(*inputs).items()}  # a replay overwrites them


def descend(optimizer: torch.optim.Optimizer, loss: Tensor, *others: torch.optim.Optimizer) -> None:
    """One gradient step. Gradients are computed for the optimisers' own parameters and no others."""
    for each in optimizer, *others:
        each.zero_grad()
    loss.backward(inputs=[parameter for each in (optimizer, *others) for parameter in each.param_groups[0]["params"]])
    for each in optimizer, *others:
        each.step()


def cosine_decay(optimizer: torch.optim.Optimizer, lr: float, progress: float) -> None:
    optimizer.param_groups[0]["lr"] = lr * (1 + math.cos(math.pi * progress)) / 2


# ----------------------------------------------------- Replay -----------------------------------------------------


class Replay:
    """A ring with a row for each observation, which holds its newest frame once, and the action that led to it.

    Rows are numbered from the start of the run. A row's age is its step within its episode, so rows r and r + 1 are
    a transition if r + 1 has an age above 0. The examples give the columns' names, shapes and types.
    """

    PIECE = 1000  # rows to a file, at most

    def __init__(self, args: Args, **examples: Any) -> None:
        row = {name: torch.as_tensor(example) for name, example in examples.items()}
        self.capacity = min(args.buffer_size, args.total_steps + args.total_steps // 10 + 16)  # resets take rows too
        self.count = self.saved = 0
        self.nbytes = self.capacity * (4 + sum(value.nbytes for value in row.values()))
        self.device = torch.device(args.device)
        on_gpu = self.device.type == "cuda" and self.nbytes < 0.7 * torch.cuda.mem_get_info(self.device)[0]
        if not on_gpu and self.nbytes > (memory := memory_limit()):
            sizes = f"needs {self.nbytes / 1e9:.1f} GB and this machine allows {memory / 1e9:.1f} GB"
            raise UserError(f"A replay of {self.capacity} steps {sizes}. Lower --buffer-size.")
        home = self.device if on_gpu else "cpu"
        self.columns = {name: value.new_empty(self.capacity, *value.shape, device=home) for name, value in row.items()}
        self.columns["age"] = torch.zeros(self.capacity, dtype=torch.int32)  # on the host: sampling needs no sync

    def add(self, age: int, **row: Any) -> None:
        row["age"] = age
        for name, column in self.columns.items():
            column[self.count % self.capacity] = torch.as_tensor(row.get(name, 0))
        self.count += 1

    def age(self, rows: Tensor) -> Tensor:
        return self.columns["age"][rows % self.capacity]

    def get(self, name: str, rows: Tensor) -> Tensor:
        column = self.columns[name]
        places = (rows.clamp(max=self.count - 1) % self.capacity).flatten().to(column.device, non_blocking=True)
        return column.index_select(0, places).unflatten(0, rows.shape).to(self.device, non_blocking=True)

    def sample(self, batch_size: int, frame_stack: int = 1) -> Tensor:
        """Rows that begin a transition and whose earlier frames have not been overwritten, drawn uniformly."""
        oldest, rows = max(0, self.count - self.capacity), torch.empty(0, dtype=torch.long)
        while len(rows) < batch_size:
            drawn = torch.randint(oldest, self.count - 1, (2 * batch_size,))
            whole = drawn - self.age(drawn).clamp(max=frame_stack - 1) >= oldest
            rows = torch.cat([rows, drawn[whole & (self.age(drawn + 1) > 0)]])
        return rows[:batch_size]

    def stacks(self, rows: Tensor, frame_stack: int) -> Tensor:
        """The rows of each observation's frames, oldest first. An episode's first stands in for those before it."""
        return rows[:, None] - torch.arange(frame_stack).flip(0).minimum(self.age(rows)[:, None])

    def save(self, folder: Path) -> int:
        """Writes the rows added since the last save, to new files: those of the last checkpoint stay untouched."""
        folder.mkdir(exist_ok=True)
        for start in range(max(self.saved, self.count - self.capacity), self.count, self.PIECE):
            places = torch.arange(start, min(start + self.PIECE, self.count)) % self.capacity
            piece = {name: column[places] for name, column in self.columns.items()}
            write_file(folder / f"{start}.pt", {"format": FORMAT, "columns": piece})
        self.saved = self.count
        return self.count

    def prune(self, folder: Path) -> None:
        """Deletes the files of rows that have left the ring, and any that were written after the last checkpoint."""
        for file in folder.glob("*.pt"):
            if not self.count - self.capacity - self.PIECE < int(file.stem) < self.count:
                file.unlink()

    def load(self, folder: Path, count: int) -> None:
        self.count = self.saved = count
        self.prune(folder)
        filled = max(0, count - self.capacity)
        for start in sorted(int(file.stem) for file in folder.glob("*.pt")):
            if start <= filled:
                piece = read_file(folder / f"{start}.pt")["columns"]
                rows = torch.arange(start, start + len(piece["age"]))
                for name, column in self.columns.items():
                    column[rows % self.capacity] = piece[name].to(column.device)
                filled = max(filled, start + len(rows))
        if filled < count:
            raise UserError(f"{folder} lacks the replay from row {filled}. Restore it, or start the run anew.")


def memory_limit() -> float:
    """Bytes: the machine's memory, or the container's or the Slurm job's limit if that is lower."""
    slurm = {name: float(os.getenv(f"SLURM_{name}", 0)) for name in ("MEM_PER_NODE", "MEM_PER_CPU", "CPUS_ON_NODE")}
    limits = [2**20 * (slurm["MEM_PER_NODE"] or slurm["MEM_PER_CPU"] * slurm["CPUS_ON_NODE"]) or math.inf]
    with contextlib.suppress(AttributeError, OSError, ValueError):  # not every system tells
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
        for file in Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"):
            limits += [int(file.read_text())] if file.exists() else []
    return min(limits)


class MaskCache:
    """Once the mask has stopped learning, a frame's mask is computed when it is first drawn, and kept."""

    def __init__(self, model: MaskModel, replay: Replay) -> None:
        frames, self.model, self.replay = replay.columns["frame"], model, replay
        side = frames.shape[2] // 2
        self.masks = frames.new_empty(replay.capacity, side, side, device=replay.device)
        self.rows = torch.full((replay.capacity,), -1, dtype=torch.int32)  # whose mask each place holds

    def __call__(self, rows: Tensor) -> Tensor:
        places = rows % len(self.rows)
        for row in rows[self.rows[places] != rows].unique():  # one at a time, so that a resumed run gets the same bits
            mask = self.model(to_unit(self.replay.get("frame", row[None])))[0, 0]
            self.masks[int(row) % len(self.rows)], self.rows[row % len(self.rows)] = (255 * mask).round(), row
        return to_unit(self.masks[places.to(self.replay.device, non_blocking=True)])


def labelled_batch(replay: Replay, batch_size: int, frame_stack: int, cache: MaskCache | None) -> dict[str, Tensor]:
    rows = replay.sample(batch_size, frame_stack)
    stacks = replay.stacks(rows, frame_stack)
    return {
        "obs": replay.get("frame", stacks).flatten(1, 2),
        "next_frame": replay.get("frame", rows + 1),
        "label": replay.get("label", rows),
        "offsets": random_offsets(batch_size, replay.device),
        **({"mask": cache(stacks)} if cache else {}),
    }


# ------------------------------------------ Evaluation, checkpoint, export ------------------------------------------

ALGO = Path(__file__).stem  # a copy of this file reports under its own name
FORMAT = 1  # of every file that a run stores
LIBRARIES = ("torch", "numpy", "mujoco", "dm_control", "gymnasium")
# Settings that may change when a run resumes. Of a path, what it leads to counts instead, among the run's inputs.
FREE = re.compile("format|presets|device|compile|checkpoint_every|eval_.*|.*_dir|expert|segmenter")
PRESETS_HASH = hashlib.sha1(repr(PRESETS).encode()).hexdigest()[:8]
STOP = threading.Event()  # set by SIGTERM and Ctrl-C while training


def earlier_preset(run_dir: str | None, env: str, preset: str) -> dict[str, Any]:
    """A run that began when the presets were different keeps the settings that it began with."""
    folder = Path(run_dir or "").expanduser()
    old = read_file(folder / "config.json") if run_dir and (folder / "checkpoint.pt").exists() else {}
    if (old.get("env"), old.get("preset")) != (env, preset) or old.get("presets") == PRESETS_HASH:
        return {}
    print(f"The presets have changed since {folder} began. It keeps its own settings.")
    kept = {name: old.get(name, default) for name, default in asdict(Args()).items() if not FREE.fullmatch(name)}
    return {name: tuple(value) if isinstance(value, list) else value for name, value in kept.items()}


def parse_args(argv: list[str] | None = None) -> Args:
    """The command line over the preset over the defaults, checked."""
    given = tyro.cli(Args, args=argv)
    device = given.device if given.device != "auto" else "cuda" if torch.cuda.is_available() else "cpu"
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if device not in (devices := ["cpu", *(["cuda", *gpus] if gpus else [])]):
        raise UserError(f"--device {device} is not available here. Use one of: {', '.join(devices)}.")
    preset = given.preset if given.preset != "auto" else "quick" if device == "cpu" else "paper"
    task = envs.find_task(given.env)
    rows = [row for pattern, row in PRESETS.items() if fnmatch.fnmatch(f"{preset} {task.name}", pattern)]
    rows.append(earlier_preset(given.run_dir, task.name, preset))
    args = tyro.cli(Args, args=argv, default=Args(**{name: value for row in rows for name, value in row.items()}))
    args.env, args.preset, args.device = task.name, preset, device
    for name, value in asdict(args).items():
        top, zero = 1 if name in AT_MOST_ONE else 2**31, name in MAY_BE_ZERO
        if value in ((), ""):
            raise UserError(f"--{name.replace('_', '-')} is empty. Give it a value, or leave it out.")
        if type(value) in (int, float) and not (0 < value <= top or (zero and value == 0)):
            wanted = f"{'0 or more' if zero else 'above 0'}, and at most {top}"
            raise UserError(f"--{name.replace('_', '-')} cannot be {value}. Give a number that is {wanted}.")
    return args


def prepare_torch(seed: int) -> None:
    torch.manual_seed(seed)
    torch.set_flush_denormal(True)  # the Adam moments of idle units decay into them, and they are slow
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.benchmark = True
    with contextlib.suppress(OSError):  # glibc only: keep freed memory, or page faults double an update's time
        ctypes.CDLL("libc.so.6").mallopt(-4, 0)  # M_MMAP_MAX
        ctypes.CDLL("libc.so.6").mallopt(-1, 2**31 - 1)  # M_TRIM_THRESHOLD


def write_file(path: Path, content: dict[str, Any] | bytes) -> None:
    """All or nothing: a kill or a full disk leaves the earlier file as it was."""
    partial = path.with_name("partial.tmp")
    try:
        with partial.open("wb") as file:
            if path.suffix == ".pt":
                torch.save(content, file)
            else:
                file.write(content if isinstance(content, bytes) else json.dumps(content, indent=1).encode())
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, RuntimeError) as error:  # torch reports a failed write as a RuntimeError
        partial.unlink(missing_ok=True)
        raise UserError(f"Could not write {path}. If the disk is full, free some space and run again.") from error


def read_file(path: Path) -> dict[str, Any]:
    """A checkpoint, a JSON file, or an exported program with its description. The program is under "program"."""
    try:
        if path.suffix == ".pt2":
            zipfile.ZipFile(path).close()  # torch would log a traceback for a truncated file
            extra = {"fovea.json": ""}
            program = torch.export.load(path, extra_files=extra)
            content = {**json.loads(extra["fovea.json"]), "program": program}
        elif path.suffix == ".pt":
            content = torch.load(path, "cpu", weights_only=True)
        else:
            content = json.loads(path.read_text())
        newer = content["format"] > FORMAT
    except Exception as error:  # each reader has its own ways to fail
        raise UserError(f"{path} is missing, damaged or not from fovea. Restore it, or train it anew.") from error
    if newer:
        raise UserError(f"{path} has format {content['format']} and this script reads {FORMAT}. Upgrade fovea.")
    return content


@contextlib.contextmanager
def on_stop_signals(action: Callable[[], None]) -> Iterator[None]:
    before = {number: signal.signal(number, lambda *_: action()) for number in (signal.SIGTERM, signal.SIGINT)}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


class Run:
    """A run's folder: its lock, settings, checkpoint and curves. `inputs` says what it learns from besides `args`."""

    def __init__(self, args: Args, parts: dict[str, Any], replay: Any = None, **inputs: Any) -> None:
        self.args, self.parts, self.replay, self.inputs = args, parts, replay, {"algo": ALGO, **inputs}
        self.step, self.updates, self.seconds, self.logged, self.latest = 0, 0, 0.0, 0, dict[str, int]()
        config = {"format": FORMAT, "presets": PRESETS_HASH, **self.inputs, **asdict(args)}
        settings = self.settings(config)
        digest = hashlib.sha1(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:8]
        name = re.sub("[:/]", "-", f"{args.env}_{args.preset}_seed{args.seed}_{digest}")
        self.dir = Path(args.run_dir or f"runs/{ALGO}/{name}").expanduser()
        try:
            self.dir.mkdir(parents=True, exist_ok=True)
            self.lock = FileLock(self.dir / ".lock").acquire(timeout=0).lock
        except Timeout:
            raise UserError(f"Another process is using {self.dir}. Wait for it, or choose another --run-dir.") from None
        except OSError as error:
            raise UserError(f"Cannot write to {self.dir} ({error.strerror}). Choose another --run-dir.") from error
        self.results = read_file(self.dir / "results.json") if (self.dir / "results.json").exists() else {}
        if self.results or (self.dir / "checkpoint.pt").exists():
            stored = read_file(self.dir / "config.json")
            old, config["presets"] = self.settings(stored), stored.get("presets")
            if changed := ", ".join(sorted(name for name in old | settings if old.get(name) != settings.get(name))):
                raise UserError(f"{self.dir} holds a run with another {changed}. Choose another --run-dir.")
            self.load()
        else:
            shutil.rmtree(self.dir / "replay", ignore_errors=True)  # of an attempt that left no checkpoint
        write_file(self.dir / "config.json", config)
        self.writer = SummaryWriter(self.dir, purge_step=self.step + 1)  # hides what was logged after the checkpoint
        print(f"{ALGO} on {args.env}: preset {args.preset}, {args.device}, from step {self.step}, in {self.dir}")

    @staticmethod
    def settings(config: dict[str, Any]) -> dict[str, Any]:
        """What decides the result. Defaults are left out, so that a flag added later disowns no earlier run."""
        plain = json.loads(json.dumps({name: v for name, v in config.items() if not FREE.fullmatch(name)}))
        return {name: v for name, v in plain.items() if v != json.loads(json.dumps(getattr(Args, name, None)))}

    def steps(self) -> Iterator[int]:
        """Counts the steps that remain, from 1, saving between them: when it is due, at the end, and on a signal."""
        total, started = self.args.total_steps, time.monotonic() - self.seconds
        self.bar = tqdm(total=total, initial=self.step, unit="step", mininterval=1 if sys.stderr.isatty() else 30)
        with self.bar, on_stop_signals(STOP.set):
            while self.step < total and not STOP.is_set():
                self.step += 1
                yield self.step
                self.seconds = time.monotonic() - started
                self.bar.update()
                if self.step % self.args.checkpoint_every == 0 or self.step == total:
                    self.save()
            if STOP.is_set():
                self.save()
                STOP.clear()
                raise KeyboardInterrupt
        shutil.rmtree(self.dir / "replay", ignore_errors=True)

    def log_update(self, metrics: dict[str, Any]) -> None:
        self.updates += 1
        if self.updates % 50 == 1 and self.step > self.logged:  # seldom, since reading a value waits for the device
            self.logged = self.step
            self.check_finite(metrics)
            for tag, value in {**metrics, **{f"charts/{name}": n for name, n in self.counts().items()}}.items():
                self.writer.add_scalar(tag, value, self.step)

    def log_return(self, name: str, value: Any, success: Any = None) -> None:
        self.writer.add_scalar(f"charts/{name}", value, self.step)
        if success not in (None, []):
            self.writer.add_scalar(f"success/{name}", np.mean(success), self.step)
        self.latest[name] = round(value)
        self.bar.set_postfix({**self.latest, **self.counts()}, refresh=False)

    def counts(self) -> dict[str, int]:
        return {"frames": self.step * getattr(self.args, "action_repeat", 0), "updates": self.updates}

    def check_finite(self, values: dict[str, Any]) -> None:
        for name, value in values.items():
            if not torch.as_tensor(value).isfinite().all():
                raise UserError(f"{name} is NaN at step {self.step}; the last checkpoint stands. Lower --lr.")

    def save(self) -> None:
        self.check_finite(self.parts["networks"].state_dict())
        self.writer.flush()
        state = {name: part.state_dict() for name, part in self.parts.items()}
        state |= {"format": FORMAT, "step": self.step, "updates": self.updates, "seconds": self.seconds}
        state["rng"] = {"cpu": torch.get_rng_state()}
        if self.args.device != "cpu":
            state["rng"]["cuda"] = torch.cuda.get_rng_state(self.args.device)
        if self.replay and self.step < self.args.total_steps:
            state["rows"] = self.replay.save(self.dir / "replay")
        write_file(self.dir / "checkpoint.pt", state)
        if "rows" in state:
            self.replay.prune(self.dir / "replay")

    def load(self) -> None:
        state = read_file(self.dir / "checkpoint.pt")
        self.step, self.updates, self.seconds = state["step"], state["updates"], state["seconds"]
        if "rows" in state:
            self.replay.load(self.dir / "replay", state["rows"])
        for name, part in self.parts.items():
            part.load_state_dict(state[name])
        torch.set_rng_state(state["rng"]["cpu"])
        if self.args.device != "cpu" and "cuda" in state["rng"]:
            torch.cuda.set_rng_state(state["rng"]["cuda"], self.args.device)

    def export(self, name: str, network: nn.Module, example: np.ndarray, **about: Any) -> None:
        """Stores a network for the CPU and any batch size, in a file that torch alone can load."""
        batch = torch.from_numpy(np.stack([example, example]))  # a batch of one would fix the size at one
        network, file = copy.deepcopy(network).cpu().eval().requires_grad_(False), io.BytesIO()
        for parameter in network.parameters():
            parameter.data = parameter.clone(memory_format=torch.contiguous_format)
        program = torch.export.export(network, (batch,), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}])
        about |= {"format": FORMAT, "algo": ALGO, "env": self.args.env}
        torch.export.save(program, file, extra_files={"fovea.json": json.dumps(about)})
        write_file(self.dir / name, file.getvalue())

    def summary(self) -> dict[str, Any]:
        about = {"format": FORMAT, **self.inputs, **{key: getattr(self.args, key) for key in ("env", "seed", "preset")}}
        versions = {name: importlib.metadata.version(name) for name in LIBRARIES}
        return {**about, "steps": self.step, **self.counts(), "seconds": round(self.seconds, 1), "versions": versions}

    def close(self) -> None:
        self.writer.close()
        self.lock.release()


def check_learner(args: Args) -> Args:
    if args.buffer_size < 16 + getattr(args, "frame_stack", 1) or args.start_steps >= args.total_steps:
        raise UserError(f"Nothing could be learnt. Raise --buffer-size, or --total-steps past {args.start_steps}.")
    return replace(args, eval_modes=tuple(dict.fromkeys(map(envs.find_task(args.env).mode, args.eval_modes))))


def report(run: Run, evaluation: Callable[[str], dict[str, Any]], **notes: Any) -> None:
    """Scores each mode, storing it at once, then prints all. A score that is superseded moves to "earlier"."""
    shape = {"action_repeat": run.args.action_repeat, "frame_stack": getattr(run.args, "frame_stack", 1)}
    results = {"eval": {}, **run.results, **run.summary(), **shape, **notes}
    for mode in run.args.eval_modes:
        if results["eval"].get(mode, score := evaluation(mode)) != score:
            results.setdefault("earlier", []).append({"mode": mode, **results["eval"][mode]})
        results["eval"][mode] = score
        write_file(run.dir / "results.json", results)
    print(f"\n{'mode':<18}{'return':>8}{'sd':>7}{'success':>9}{'episodes':>10}  data")
    for mode, score in results["eval"].items():
        returns, success = score["returns"], f"{np.mean(score['successes']):.2f}" if score["successes"] else "-"
        print(f"{mode:<18}{np.mean(returns):8.1f}{np.std(returns):7.1f}{success:>9}{len(returns):10}  {score['data']}")
    run.close()


class Episode:
    """The episode in progress. Its seed and its actions are all that a checkpoint needs to bring it back."""

    def __init__(self, env: gym.Env, max_steps: float = math.inf) -> None:
        self.env, self.max_steps, self.number, self.over = env, max_steps, 0, True
        self.seed: int | None = None

    def begin(self, seed: int | None) -> None:
        self.obs, _ = self.env.reset(seed=seed)
        self.seed, self.number, self.age, self.total, self.over = seed, self.number + 1, 0, 0.0, False
        self.actions: list[list[float]] = []
        self.success: bool | None = None  # at any step, in tasks that define it

    def step(self, action: np.ndarray) -> tuple[float, bool]:
        self.obs, reward, terminated, truncated, info = self.env.step(action)
        self.actions.append(action.tolist())
        self.age, self.total = self.age + 1, self.total + float(reward)
        self.over = terminated or truncated or self.age >= self.max_steps
        self.success = bool(self.success or info["success"]) if "success" in info else None
        return float(reward), terminated

    def state_dict(self) -> dict[str, Any]:
        return {"seed": self.seed, "number": self.number, "actions": None if self.over else self.actions}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.begin(state["seed"])
        for action in state["actions"] or ():
            self.step(np.array(action, np.float32))
        self.number, self.over = state["number"], state["actions"] is None


@torch.no_grad()
def act(policy: Callable[[Tensor], Tensor], obs: np.ndarray, device: str) -> np.ndarray:
    return policy(torch.as_tensor(obs, device=device)[None])[0].cpu().numpy()


def play(env: gym.Env, policy: Callable[[dict[str, np.ndarray]], np.ndarray]) -> Episode:
    episode = Episode(env)
    episode.begin(None)
    while not episode.over and not STOP.is_set():
        episode.step(policy(episode.obs))
    return episode


def scores(played: list[Episode], env: gym.Env) -> dict[str, Any]:
    successes = [episode.success for episode in played if episode.success is not None]
    return {"returns": [episode.total for episode in played], "successes": successes, "data": envs.data_label(env)}


def pixel_env(args: Args, mode: str, fast: bool) -> gym.Env:
    """Its unseeded resets follow from seed + 42, so every evaluation plays the same episodes and clips."""
    shape = args.action_repeat, args.frame_stack
    return envs.make_env(args.env, mode, args.seed + 42, *shape, fast_render=fast, video_dir=args.video_dir)


def training_env(args: Args) -> gym.Env:
    """Also opens each test mode, so that missing data is found before training and not after."""
    if args.video_dir is not None and not any(mode.startswith("video") for mode in args.eval_modes):
        raise UserError("--video-dir is for the video modes. Add video_easy or video_hard to --eval-modes.")
    for mode in (mode for mode in args.eval_modes if mode != "train"):
        with pixel_env(args, mode, fast=True) as env:
            print(f"{mode} data: {envs.data_label(env)}")
    return pixel_env(args, "train", args.fast_render)


def evaluate(policy: nn.Module, args: Args, mode: str, episodes: int, video: Path | None = None) -> dict[str, Any]:
    """Scores a mode. With a `video` it is the final evaluation: standard rendering, and the first episode is filmed."""
    seen: list[np.ndarray] = []

    def see_and_act(obs: dict[str, np.ndarray]) -> np.ndarray:
        if not played:
            seen.append(obs["pixels"][-3:])
        return act(policy, obs["pixels"], args.device)

    played: list[Episode] = []
    with pixel_env(args, mode, fast=args.fast_render and not video) as env:
        for _ in tqdm(range(episodes), mode, unit="episode", leave=False, disable=None if video else True):
            played.append(play(env, see_and_act))
    if video and seen:
        film = cv2.VideoWriter(str(video), cv2.VideoWriter.fourcc(*"mp4v"), 25, (3 * seen[0].shape[2],) * 2)
        for frame in seen:
            film.write(frame[::-1].transpose(1, 2, 0).repeat(3, axis=0).repeat(3, axis=1))
        film.release()
    return scores(played, env)


def short_evaluation(run: Run, policy: nn.Module) -> None:
    for mode in run.args.eval_modes:
        score = evaluate(policy, run.args, mode, run.args.eval_short_episodes)
        if STOP.is_set():  # it was cut short
            return
        run.log_return(f"eval_{mode}", np.mean(score["returns"]), score["successes"])


def final_evaluation(run: Run, policy: nn.Module, pixels: Any, overlays: envs.Overlays | None, **notes: Any) -> None:
    args, notes["renderer"] = run.args, envs.renderer_of(run.args.env)
    if overlays and overlays.skipped:
        print(f"Skipped {len(overlays.skipped)} unreadable overlay pictures, {min(overlays.skipped)} for one.")
    run.export("policy.pt2", policy, pixels, input="pixels", action_repeat=args.action_repeat)
    policy = move_to_device_pass(read_file(run.dir / "policy.pt2")["program"], args.device).module()  # score that file
    report(run, lambda mode: evaluate(policy, args, mode, args.eval_episodes, run.dir / f"{mode}.mp4"), **notes)


def overlay_source(args: Args, size: int) -> envs.Overlays:
    return envs.Overlays(args.overlay_dir, size, args.seed, pool_size=min(512, args.total_steps))


def overlay_pool(overlays: envs.Overlays | None, run: Run) -> Tensor:
    """The pictures to overlay, which are replaced after every 16,000 samples."""
    index = run.updates * run.args.batch_size // 16_000
    return on_device(overlays, index, run.args.device) if overlays else torch.empty(0)


@functools.lru_cache(1)
def on_device(overlays: envs.Overlays, index: int, device: str) -> Tensor:
    return torch.from_numpy(overlays.pool(index)).to(device)


def draw_panel(run: Run, *views: Tensor) -> None:
    """Now and then, a row for each view, images or masks: the newest frame of a batch's first eight samples."""
    if run.updates % max(run.args.total_steps // 20, 1) == 0 and run.step > run.logged:
        rows = [v[:8, -3:] if v.shape == views[0].shape else v[:8, -1:].expand(-1, 3, -1, -1) for v in views]
        panel = (255 * torch.cat([torch.cat(list(row), dim=2) for row in rows], dim=1)).byte().cpu()
        run.writer.add_image("panel", panel, run.step)
        cv2.imwrite(str(run.dir / "panel.png"), panel.flip(0).permute(1, 2, 0).numpy())


def produce(run: Run, script: str, product: str, flags: dict[str, Any]) -> Path:
    """A file that another script makes, from the cache under runs/ or made now. The run keeps a copy to resume with."""
    key = re.sub("[:/]", "-", "_".join(f"{k}-{v}" for k, v in flags.items()))
    folder, kept = Path("runs", script, key), run.dir / f"{script}.pt2"
    if run.step > 0:
        return kept
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".cache.lock"):  # parallel runs wait here for the first
        with FileLock(folder / ".lock"):  # and here for a child that outlived its killed parent
            made = (folder / product).exists()
        if not made:
            if (spec := importlib.util.find_spec(script)) is None:
                raise UserError(f"Cannot find {script}.py. Install fovea-rl, or copy that file next to this one.")
            options = [f"--{k}={v}" for k, v in {**flags, "device": run.args.device, "run-dir": folder}.items()]
            child = subprocess.Popen([sys.executable, str(spec.origin), *options])
            with on_stop_signals(child.terminate):  # it saves and exits, and so do we
                if status := child.wait():
                    sys.exit(status if status > 0 else f"error: {script}.py was killed. Run this again to continue.")
    read_file(folder / product)  # if it is damaged, name the original
    write_file(kept, (folder / product).read_bytes())
    return kept


def stored_program(given: str | None, name: str) -> Path | None:
    path = given and Path(given).expanduser()
    if path and not ((path := path / name if path.is_dir() else path).is_file() and path.suffix == ".pt2"):
        raise UserError(f"There is no exported network at {path}. Give a finished run's folder, or its {name}.")
    return path or None


def file_hash(path: Path | None) -> str | None:
    return hashlib.sha1(path.read_bytes()).hexdigest() if path else None


def follow_expert(path: Path, args: Args) -> Args:
    """A given expert's action repeat overrules that of `quick`, which may have been another when it was trained."""
    stored, preset = read_file(path), parse_args(["--env", args.env, "--preset", "quick", "--device", args.device])
    suits = (stored.get("input"), stored["env"]) == ("state", args.env)
    if not (suits and args.action_repeat == preset.action_repeat != stored["action_repeat"]):
        return args
    print(f"The action repeat is the expert's, {stored['action_repeat']}, in place of {args.action_repeat}.")
    return replace(args, action_repeat=stored["action_repeat"])


def load_expert(path: Path, args: Args) -> nn.Module:
    """The expert in a policy file, after a check that it suits this run, and a warning if it is weak."""
    stored = read_file(path)
    if (stored.get("input"), stored["env"], stored.get("action_repeat")) != ("state", args.env, args.action_repeat):
        found = f"a {stored.get('input')} policy for {stored['env']} at action repeat {stored.get('action_repeat')}"
        wanted = f"--env {args.env} --action-repeat {args.action_repeat}"
        raise UserError(f"{path} is {found}. Leave out --expert, or train one with drqv2_expert.py {wanted}.")
    expert = move_to_device_pass(stored["program"], args.device).module()
    with envs.make_env(args.env, "train", args.seed + 42, args.action_repeat, pixels=False) as env:
        trial = scores([play(env, lambda obs: act(expert, obs["state"], args.device)) for _ in range(5)], env)
    score, low = (np.mean(trial["successes"]), 0.5) if trial["successes"] else (np.mean(trial["returns"]), 500)
    if score < low and (trial["successes"] or envs.find_task(args.env).benchmark == "DMC-GB"):  # others have no scale
        print(f"warning: the expert scores only {score:.3g}, which caps the student. See --expert.", file=sys.stderr)
    return expert


def score_mask(agent: Eagle) -> dict[str, float]:
    """The mask's mean on and off the robot, and on each region that a task names. Segmentation never trains it."""
    args, masks, truths = agent.args, [], []
    with pixel_env(args, "train", fast=False) as env:
        scene: Any = env.unwrapped

        def policy(obs: dict[str, np.ndarray]) -> np.ndarray:
            frame, robot = to_unit(torch.as_tensor(obs["pixels"][None, -3:], device=args.device)), scene.segment()
            masks.append(upsample(agent.mask_model(frame))[0, 0].cpu().numpy())
            truths.append({"on_robot": robot, "off_robot": ~robot, **getattr(scene, "regions", dict)()})
            return act(agent.student.eval(), obs["pixels"], args.device)

        while len(masks) < 250 / args.action_repeat and hasattr(scene, "segment"):  # whole episodes
            play(env, policy)
    seen = {name: np.stack([truth[name] for truth in truths]) for name in (truths[0] if truths else ())}
    return {**{name: float(np.stack(masks)[at].mean()) for name, at in seen.items() if at.any()}, "frames": len(masks)}


# ------------------------------------------------------ Main ------------------------------------------------------


def main(args: Args) -> None:
    args = check_learner(args)
    if args.redraw and (args.keypoints or not (args.small_encoder and args.split_frames)):
        print("--redraw is off: it needs --small-encoder and --split-frames, and --keypoints overrules it.")
        args = replace(args, redraw=False)
    if args.preset == "quick" and not (args.redraw or args.keypoints or args.lr_warmup):
        print("warning: without --redraw, quick can collapse to one action. Add --lr-warmup 2000.", file=sys.stderr)
    prepare_torch(args.seed)
    given = stored_program(args.expert, "policy.pt2")
    args = follow_expert(given, args) if given and args.preset == "quick" else args
    expert = load_expert(given, args) if given else None
    env = training_env(args)
    pixels, no_action = env.reset()[0]["pixels"], np.zeros_like(env.action_space.sample())
    overlays = overlay_source(args, pixels.shape[-1]) if args.aug in ("overlay", "both") else None
    agent, episode = Eagle(pixels.shape[-1], len(no_action), args), Episode(env, args.episode_steps)
    replay = Replay(args, frame=pixels[-3:], label=no_action)
    cache = MaskCache(agent.mask_model, replay) if args.mask and args.mask_steps else None
    inputs = {"overlay": overlays and overlays.label, "expert_sha1": file_hash(given)}
    run = Run(args, {"networks": agent, **agent.optimizers, "episode": episode}, replay, **inputs)
    flags = {"env": args.env, "preset": args.preset, "action-repeat": args.action_repeat, "seed": args.seed}
    teacher = expert or load_expert(produce(run, "drqv2_expert", "policy.pt2", flags), args)

    def label() -> np.ndarray:
        return act(teacher, episode.obs["state"], args.device)

    for step in run.steps():
        if episode.over:
            episode.begin(int(torch.randint(2**31, ())))
            replay.add(0, frame=episode.obs["pixels"][-3:], label=label())
        student_turn = episode.number % 2 == 0
        action = act(agent.student.eval(), episode.obs["pixels"], args.device) if student_turn else label()
        if args.expert_noise and not student_turn:  # or its episodes are all alike, and show no recovery
            action = (action + args.expert_noise * torch.randn(len(action)).numpy()).clip(-1, 1)
        episode.step(action)
        replay.add(episode.age, frame=episode.obs["pixels"][-3:], label=label())
        if episode.over:
            run.log_return("episodic_return" if student_turn else "expert_return", episode.total, episode.success)

        if step >= args.start_steps and step % args.update_every == 0:
            settled, progress = 0 < args.mask_steps < step, step / args.total_steps
            batch = labelled_batch(replay, args.batch_size, args.frame_stack, cache if settled else None)
            metrics = agent.update_mask(batch, step) if args.mask and not settled else {}
            clean, mask, augmented = agent.augment(batch, overlay_pool(overlays, run), progress)
            draw_panel(run, clean, mask, augmented)
            run.log_update(metrics | agent.update_student(augmented, batch["label"], progress, clean, mask))

        if args.eval_every and step % args.eval_every == 0:
            short_evaluation(run, agent.student.eval())

    env.close()
    notes = {"mask": score_mask(agent)} if args.mask and "mask" not in run.results else {}
    final_evaluation(run, agent.student, pixels, overlays, **notes)


if __name__ == "__main__":
    try:
        main(parse_args())
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        print("Stopped. Run the same command to continue.", file=sys.stderr)
        sys.exit(130)
