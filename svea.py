"""SVEA: soft actor-critic from pixels, whose critic must value a strongly augmented view as it does the clean one.

Hansen, Su and Wang, "Stabilizing Deep Q-Learning with ConvNets and Vision Transformers under Data Augmentation", 2021.
Equations are numbered as in "Focus on Primary" (dda.py, d3a.py), which builds on it and states it in Appendix A.

Strong augmentation makes Q-learning unstable, because it adds noise to the targets. So SVEA keeps it away from them:
the target and the actor see only randomly shifted observations, and the critic regresses on that one target twice,
from the shifted observation and from a strongly augmented copy. Without the second stream it is DrQ.

    python svea.py --env cartpole_swingup --aug conv      # or overlay, or none for DrQ

Eq. 7 and 8 `soft_target`. Eq. 9 `soft_actor_loss`. Eq. 10 `stream_loss`, `strong_view`.
Run the same command again to resume.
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
    """SVEA. The defaults shown are the paper preset's; a flag overrides any preset."""

    env: str = "walker_walk"  # task, as listed by `python -m envs list`
    seed: int = 0  # seeds the networks, the episodes and every random draw
    preset: Literal["auto", "paper", "quick", "smoke"] = "auto"  # auto: paper on a GPU, quick without one
    device: str = "auto"  # cpu, cuda or cuda:N
    run_dir: str | None = None  # the run's folder; by default under runs/, named for the settings
    total_steps: int = 500_000  # agent steps
    action_repeat: int = 4  # simulator frames to an agent step
    frame_stack: int = 3  # frames in an observation
    start_steps: int = 1000  # steps of uniformly random actions, followed by as many updates
    batch_size: int = 128  # transitions to an update
    buffer_size: int = 500_000  # steps that the replay keeps
    lr: float = 1e-3  # the actor's and the critic's learning rate
    gamma: float = 0.99  # discount
    tau: float = 0.01  # how far the target's heads move, every second update
    encoder_tau: float = 0.05  # and its convolutions and projection
    temperature: float = 0.1  # the entropy's weight at first
    temperature_lr: float = 1e-4  # and the learning rate of its logarithm
    encoder: Literal["dmcgb", "keypoints", "glimpse", "fine"] = "dmcgb"  # DMC-GB's eleven convolutions, or a small one
    feature_dim: int = 100  # width of the projections
    hidden_dim: int = 1024  # width of the layers after them
    fast_render: bool = False  # coarser shapes and shadows, except in the final evaluation
    overlay_dir: str | None = None  # a folder of pictures; by default Places365 if downloaded, else generated ones

    aug: Literal["conv", "overlay", "none"] = "conv"  # the strong augmentation; none is DrQ

    checkpoint_every: int = 10_000  # steps between checkpoints
    eval_every: int = 10_000  # steps between short evaluations; 0 for none
    eval_short_episodes: int = 2  # episodes a mode in a short evaluation
    eval_modes: tuple[str, ...] = ("train", "color_easy", "color_hard", "video_easy", "video_hard")  # modes to score
    eval_episodes: int = 30  # episodes a mode in the final evaluation
    video_dir: str | None = None  # a folder of clips for the video modes, in place of the benchmark's
    compile: bool = False  # torch.compile the losses, with CUDA graphs on a GPU
    bf16: bool = False  # train the policy's convolutions in bfloat16
    n_step: int = 1  # not in the paper: rewards summed before bootstrapping
    layer_norm: bool = False  # not in the paper: LayerNorm in the actor's and the critic's hidden layers
    lr_decay: bool = False  # not in the paper: their learning rate falls along a cosine


# Every row whose pattern matches "preset task" applies, from the top down.
PRESETS: dict[str, dict[str, Any]] = {
    "* finger_*": dict(action_repeat=2),
    "* cartpole_*": dict(action_repeat=8),
    "paper walker_walk": dict(lr=5e-4),
    "quick *": dict(total_steps=12_000, start_steps=500, batch_size=32, gamma=0.95, tau=0.05, encoder_tau=0.1,
                    temperature_lr=1e-3, encoder="keypoints", feature_dim=64, hidden_dim=256, fast_render=True,
                    checkpoint_every=1000, eval_every=4000, eval_short_episodes=1, eval_episodes=10),
    "quick cartpole_*": dict(total_steps=16_000, frame_stack=2, lr=7e-4, temperature=0.3, temperature_lr=1e-4,
                             encoder="fine", hidden_dim=128, n_step=4, layer_norm=True, lr_decay=True, eval_every=0),
    "smoke *": dict(total_steps=30, action_repeat=100, start_steps=8, batch_size=4, encoder="keypoints", hidden_dim=32,
                    fast_render=True, checkpoint_every=12, eval_every=20, eval_short_episodes=1,
                    eval_modes=("train", "color_hard", "video_hard"), eval_episodes=1),
    "* rmdb_*": dict(action_repeat=1, frame_stack=1, eval_modes=("train", "test1", "test2", "test3", "test4", "test5")),
    "* dogb_*": dict(action_repeat=1, frame_stack=1, buffer_size=100_000,
                     eval_modes=("train", "backgrounds", "scenarios")),
    "* *:*": dict(action_repeat=1, eval_modes=("train",)),  # a gymnasium environment
    "quick dogb_*": dict(action_repeat=4),
    "smoke rmdb_*": dict(action_repeat=5, eval_modes=("train", "test1")),
    "smoke dogb_*": dict(action_repeat=50),
}  # fmt: skip
MAY_BE_ZERO = {"seed", "eval_every", "gamma"}
AT_MOST_ONE = {"gamma", "tau", "encoder_tau"}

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
# Images are (B, 3 * frames, H, W) in [0, 1]. Parameters are drawn for each sample and shared by its frames.


def to_unit(pixels: Tensor) -> Tensor:
    return pixels.to(torch.float32, copy=True).div_(255)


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


def random_overlay(images: Tensor, pool: Tensor) -> Tensor:
    """An even blend of each stack with one picture from the uint8 pool."""
    pictures = to_unit(pool.index_select(0, torch.randint(len(pool), (len(images),), device=pool.device)))
    return by_frame(images).lerp(pictures[:, None], 0.5).flatten(1, 2)


def by_frame(images: Tensor) -> Tensor:
    return images.unflatten(1, (-1, 3))  # (B, frames, 3, H, W)


# ---------------------------------------------------- Networks ----------------------------------------------------


def mlp(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    layers = nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, hidden), nn.ReLU(), nn.Linear(hidden, outputs)
    return nn.Sequential(*layers)


def orthogonal_init(layer: nn.Module) -> None:
    if isinstance(layer, nn.Linear | nn.Conv2d):
        nn.init.orthogonal_(layer.weight, gain=1.0 if isinstance(layer, nn.Linear) else math.sqrt(2))
        if layer.bias is not None:
            nn.init.zeros_(layer.bias)


def delta_orthogonal_init(layer: nn.Module) -> None:
    """A convolution starts as an orthogonal map of its centre tap, which keeps eleven layers trainable."""
    if isinstance(layer, nn.Conv2d):
        nn.init.orthogonal_(nn.init.zeros_(layer.weight)[:, :, 1, 1], gain=math.sqrt(2))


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


class Keypoints(nn.Module):
    """`quick`'s encoder: where each of 16 filters responds in each frame (Levine et al., 2016).

    Positions are what control needs, and a network that is handed them learns from far fewer updates.
    """

    def __init__(self, bf16: bool = False) -> None:
        super().__init__()
        self.filters = Convolutions(nn.Conv2d(3, 16, 4, 4), nn.ReLU(inplace=True), nn.Conv2d(16, 16, 3), bf16=bf16)

    def forward(self, images: Tensor) -> Tensor:  # (B, 3 * frames, H, W) -> (B, 32 * frames)
        maps = self.filters(by_frame(images).flatten(0, 1))
        axis = torch.linspace(-1, 1, maps.shape[-1], device=maps.device)
        points = (30 * maps.flatten(2)).softmax(dim=2) @ torch.cartesian_prod(axis, axis)
        return points.view(images.shape[0], -1)


class Glimpse(nn.Module):
    """A small encoder: a map of what stands out in a frame, seen through a window centred on it.

    At first, what stands out is an unusual colour, and two convolutions learn to correct that. The window (Gregor et
    al., 2015) undoes the random shift, so that even an untrained encoder shows the critic the pose.
    """

    SIDE = 9

    def __init__(self, bf16: bool = False) -> None:
        super().__init__()
        self.filters = Convolutions(nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(True), nn.Conv2d(16, 1, 1), bf16=bf16)

    def forward(self, images: Tensor) -> Tensor:  # (B, 3 * frames, H, W) -> (B, (SIDE² + 2) * frames)
        frames, size, device = by_frame(images).flatten(0, 1), images.shape[-1], images.device
        pool = F.avg_pool1d(torch.eye(size, device=device), 3)  # as matrix products, pooling is far faster on a CPU
        colors = F.layer_norm(pool.T @ (frames @ pool), [size // 3] * 2, eps=1e-4)
        correction = self.filters(colors.contiguous(memory_format=torch.channels_last))[:, 0]
        salience = (colors.square().mean(dim=1).sqrt() - 2 + 0.1 * correction).relu()  # (N, h, w)
        axis, weight = torch.linspace(-1, 1, size // 3, device=device), salience.square()
        centre = torch.stack([weight.sum(2) @ axis, weight.sum(1) @ axis], dim=1) / (weight.sum((1, 2))[:, None] + 1e-3)
        places = centre[..., None] + torch.linspace(-0.55, 0.55, self.SIDE, device=device)
        down, across = (0.5 * (-50 * (places[..., None] - axis).square()).clamp(min=-20).exp()).unbind(
            1
        )  # (N, SIDE, h)
        seen = torch.cat([(down @ salience @ across.mT).flatten(1), 3 * centre], dim=1)
        seen = seen.unflatten(0, (images.shape[0], -1))
        return torch.cat([seen[:, -1], 2 * seen.diff(dim=1).flatten(1)], dim=1)  # the newest frame, and the changes


class FineGlimpse(nn.Module):
    """`quick`'s encoder for cartpole: as `Glimpse`, but it decides what stands out pixel by pixel, with five weights.

    They weigh a pixel's red, green, blue and contrast with its frame, and at first only contrast counts. Which cue
    survives depends on the augmentation. A pole is two pixels wide: pooled first, its angle would jump with the shift.
    """

    SIDE = 5

    def __init__(self) -> None:
        super().__init__()
        self.weights = nn.Parameter(torch.zeros(5))

    def salience(self, frames: Tensor) -> Tensor:  # (N, 3, H, W) -> (N, H, W)
        pixels, color = frames.flatten(2), 2 * self.weights[:3]
        squares = (pixels - pixels.mean(dim=2, keepdim=True)).square_()
        contrast = (1 / (3 * squares.mean(dim=2)[:, None] + 3e-4) @ squares).sqrt_().sub_(2.3)  # in deviations
        total = torch.baddbmm(self.weights[4] - color.sum() / 2, color.expand(pixels.shape[0], 1, 3), pixels)
        return F.hardtanh(total.addcmul_(contrast, self.weights[3].exp() / 2), 0, 1).view_as(frames[:, 0])

    def forward(self, images: Tensor) -> Tensor:  # (B, 3 * frames, H, W) -> (B, (SIDE² + 2) * frames)
        fine = torch.linspace(-1, 1, images.shape[-1], device=images.device)
        axis = fine[1::3]
        blur = (-120 * (fine[:, None] - axis).square()).clamp(min=-15).softmax(dim=1) / 3  # (H, h)
        salience = blur.T @ (self.salience(by_frame(images).flatten(0, 1)) @ blur)  # (N, h, w)
        salience = 12 * salience / (salience.sum((1, 2), keepdim=True) + 1)  # a faint shape reads as a bright one
        weight = (salience + 0.01).square().square()  # thick parts outweigh thin ones
        centre = torch.stack([weight.sum(2), weight.sum(1)], dim=1) @ axis / weight.sum((1, 2))[:, None]
        places = centre[..., None] + torch.linspace(-0.5, 0.5, self.SIDE, device=images.device)
        down, across = (-13 * (places[..., None] - axis).square()).clamp(min=-15).exp().unbind(1)  # (N, SIDE, h)
        seen = torch.cat([(down @ salience @ across.mT).flatten(1) / 4, 2 * centre], dim=1)
        seen = seen.unflatten(0, (images.shape[0], -1))
        return torch.cat([seen[:, -1], 3 * seen.diff(dim=1).flatten(1)], dim=1)


def convolutions(size: int, args: Args) -> tuple[nn.Module, int]:
    """The layers that actor and critic share, with no ReLU after the last, and their number of outputs."""
    if args.encoder in ("glimpse", "fine"):
        glimpse = Glimpse(args.bf16) if args.encoder == "glimpse" else FineGlimpse()
        return glimpse, (glimpse.SIDE**2 + 2) * args.frame_stack
    if args.encoder == "keypoints":
        return Keypoints(args.bf16), 32 * args.frame_stack
    layers: list[nn.Module] = [nn.Conv2d(3 * args.frame_stack, 32, 3, stride=2)]
    for _ in range(10):
        layers += [nn.ReLU(inplace=True), nn.Conv2d(32, 32, 3)]
    return Convolutions(*layers, nn.Flatten(), bf16=args.bf16), 32 * ((size - 1) // 2 - 20) ** 2


def projection(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, outputs), nn.LayerNorm(outputs), nn.Tanh())


def sac_head(inputs: int, outputs: int, args: Args) -> nn.Sequential:
    layers = mlp(inputs, args.hidden_dim, outputs)
    for place in (3, 1) if args.layer_norm else ():
        layers.insert(place, nn.LayerNorm(args.hidden_dim))
    return layers


class GaussianActor(nn.Module):
    def __init__(self, inputs: int, action_dim: int, args: Args) -> None:
        super().__init__()
        self.projection = projection(inputs, args.feature_dim)
        self.head = sac_head(args.feature_dim, 2 * action_dim, args)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        mean, raw = self.head(self.projection(features)).chunk(2, dim=1)
        return mean, -10 + 6 * (raw.tanh() + 1)  # the logarithm of the deviation lies in [-10, 2]


class PixelCritic(nn.Module):
    """Owns the convolutions: only its loss trains them."""

    def __init__(self, size: int, action_dim: int, args: Args) -> None:
        super().__init__()
        self.convs, self.features = convolutions(size, args)
        self.projection = projection(self.features, args.feature_dim)
        self.heads = nn.ModuleList(sac_head(args.feature_dim + action_dim, 1, args) for _ in range(2))

    def forward(self, images: Tensor, action: Tensor) -> Tensor:
        return self.from_features(self.convs(images), action)

    def from_features(self, features: Tensor, action: Tensor) -> Tensor:
        inputs = torch.cat([self.projection(features), action], dim=1)
        return torch.cat([head(inputs) for head in self.heads], dim=1)  # (B, 2)


class MeanPolicy(nn.Module):
    """What is evaluated and exported: pixels in [0, 255] to the tanh of the actor's mean."""

    def __init__(self, convs: nn.Module, actor: nn.Module) -> None:
        super().__init__()
        self.convs, self.actor = convs, actor

    def forward(self, pixels: Tensor) -> Tensor:
        return self.actor(self.convs(to_unit(pixels)))[0].tanh()


# --------------------------------------------------- The method ---------------------------------------------------


def strong_view(obs: Tensor, aug: str, pool: Tensor) -> Tensor | None:
    """The second stream of Eq. 10."""
    return random_conv(obs) if aug == "conv" else random_overlay(obs, pool) if aug == "overlay" else None


def squashed_gaussian(mean: Tensor, log_std: Tensor) -> tuple[Tensor, Tensor]:
    """A reparameterised draw of tanh(N(mean, std²)), and its log-probability."""
    noise = torch.randn_like(mean)
    action = (mean + noise * log_std.exp()).tanh()
    log_density = -noise.square() / 2 - log_std - math.log(2 * math.pi) / 2
    return action, (log_density - (F.relu(1 - action.square()) + 1e-6).log()).sum(dim=1)


def soft_target(reward: Tensor, discount: Tensor, next_q: Tensor, next_log_prob: Tensor, alpha: Tensor) -> Tensor:
    """Eq. 7 and 8: the reward plus the next state's soft value, by the smaller of the two target heads."""
    return reward + discount * (next_q.amin(dim=1) - alpha * next_log_prob)


def stream_loss(q: Tensor, target: Tensor) -> Tensor:
    """Eq. 5 and 10: both heads' squared errors to one target, averaged over the streams. q is (streams, B, 2)."""
    return (q - target[:, None]).square().sum(dim=2).mean()


def soft_actor_loss(q: Tensor, log_prob: Tensor, alpha: Tensor) -> Tensor:
    """Eq. 9."""
    return (alpha * log_prob - q.amin(dim=1)).mean()


def temperature_loss(alpha: Tensor, log_prob: Tensor, action_dim: int) -> Tensor:
    """Raises the temperature while the entropy is below its target, -action_dim."""
    return (alpha * (action_dim - log_prob.detach())).mean()


class SAC(nn.Module):
    def __init__(self, size: int, action_dim: int, args: Args) -> None:
        super().__init__()
        self.args = args
        self.critic = PixelCritic(size, action_dim, args)
        self.actor = GaussianActor(self.critic.features, action_dim, args)
        self.apply(orthogonal_init)
        if args.encoder == "dmcgb":
            to_device(self.critic.convs.apply(delta_orthogonal_init), args.device)
        self.target = copy.deepcopy(self.critic).requires_grad_(False)
        self.log_alpha = nn.ParameterList([torch.tensor(math.log(args.temperature))])
        self.to(args.device)
        self.optimizers = {"critic": adam(self.critic, args.lr), "actor": adam(self.actor, args.lr)}
        self.optimizers["temperature"] = adam(self.log_alpha, args.temperature_lr, beta1=0.5)
        self.losses = {"critic": compiled(self.critic_losses, args), "actor": compiled(self.actor_losses, args)}

    def explore(self, pixels: Tensor) -> Tensor:
        return squashed_gaussian(*self.actor(self.critic.convs(to_unit(pixels))))[0]

    def critic_losses(self, batch: dict[str, Tensor], streams: list[Tensor]) -> dict[str, Tensor]:
        with torch.no_grad():  # the target never sees a strong augmentation
            action, log_prob = squashed_gaussian(*self.actor(self.critic.convs(batch["next_obs"])))
            next_q = self.target(batch["next_obs"], action)
            discount = self.args.gamma ** batch.get("steps", 1) * ~batch["terminated"]
            target = soft_target(batch["reward"], discount, next_q, log_prob, self.log_alpha[0].exp())
        q = torch.stack([self.critic(images, batch["action"]) for images in streams])
        return {"losses/critic": stream_loss(q, target), "charts/target_q": target.mean()}

    def actor_losses(self, obs: Tensor) -> dict[str, Tensor]:
        with torch.no_grad():  # computed once for both networks, and the actor's gradient stops here
            features = self.critic.convs(obs)
        action, log_prob = squashed_gaussian(*self.actor(features))
        alpha = self.log_alpha[0].exp()
        return {
            "losses/actor": soft_actor_loss(self.critic.from_features(features, action), log_prob, alpha.detach()),
            "losses/temperature": temperature_loss(alpha, log_prob, action.shape[1]),
            "charts/temperature": alpha,
            "charts/entropy": -log_prob.mean(),
        }

    def update(self, batch: dict[str, Tensor], strong: Tensor | None, number: int) -> dict[str, Tensor]:
        """`strong` is the augmented stream. Actor, temperature and target move at every second update."""
        for name in ("critic", "actor") if self.args.lr_decay else ():
            cosine_decay(self.optimizers[name], self.args.lr, number / self.args.total_steps)
        metrics = self.losses["critic"](batch, [batch["obs"]] if strong is None else [batch["obs"], strong])
        descend(self.optimizers["critic"], metrics["losses/critic"])
        if number % 2 == 0:
            metrics |= self.losses["actor"](batch["obs"])
            both = metrics["losses/actor"] + metrics["losses/temperature"]  # neither reaches the other's parameters
            descend(self.optimizers["actor"], both, self.optimizers["temperature"])
            soft_update(self.target.convs, self.critic.convs, self.args.encoder_tau)
            soft_update(self.target.projection, self.critic.projection, self.args.encoder_tau)
            soft_update(self.target.heads, self.critic.heads, self.args.tau)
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


@torch.no_grad()
def soft_update(target: nn.Module, online: nn.Module, tau: float) -> None:
    torch._foreach_lerp_(list(target.parameters()), list(online.parameters()), tau)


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


def shifted_batch(
    replay: Replay, batch_size: int, frame_stack: int, n_step: int = 1, gamma: float = 1
) -> dict[str, Tensor]:
    """Transitions of up to n steps within an episode, whose two observations each have their own random shift."""
    rows = replay.sample(batch_size, frame_stack)
    ahead = rows[:, None] + torch.arange(1, n_step + 1)  # (B, n)
    inside = ((ahead < replay.count) & (replay.age(ahead) > 0)).cumprod(dim=1)
    steps, weights = inside.sum(dim=1), (inside * gamma ** torch.arange(n_step)).to(replay.device, non_blocking=True)
    stacks, next_stacks = replay.stacks(rows, frame_stack), replay.stacks(rows + steps, frame_stack)
    offsets, next_offsets = random_offsets(2 * batch_size, replay.device).chunk(2)
    return {
        "stacks": stacks,
        "offsets": offsets,
        "obs": to_unit(shift(replay.get("frame", stacks).flatten(1, 2), offsets, reach=4)),
        "next_obs": to_unit(shift(replay.get("frame", next_stacks).flatten(1, 2), next_offsets, reach=4)),
        "action": replay.get("action", rows + 1),
        "reward": (replay.get("reward", ahead) * weights).sum(dim=1),
        "terminated": replay.get("terminated", rows + steps),
        "steps": steps.to(replay.device, non_blocking=True),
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


# ------------------------------------------------------ Main ------------------------------------------------------


def main(args: Args) -> None:
    args = check_learner(args)
    prepare_torch(args.seed)
    size = envs.find_task(args.env).image_size
    env = training_env(args)
    pixels, no_action = env.reset()[0]["pixels"], np.zeros_like(env.action_space.sample())
    overlays = overlay_source(args, size) if args.aug == "overlay" else None
    agent, episode = SAC(size, len(no_action), args), Episode(env)
    policy = MeanPolicy(agent.critic.convs, agent.actor)
    outcome = {"action": no_action, "reward": np.float32(0), "terminated": False}
    replay = Replay(args, frame=pixels[-3:], **outcome)
    inputs = {"overlay": overlays and overlays.label}
    run = Run(args, {"networks": agent, **agent.optimizers, "episode": episode}, replay, **inputs)

    def store(**outcome: Any) -> None:
        replay.add(episode.age, frame=episode.obs["pixels"][-3:], **outcome)

    for step in run.steps():
        while step > args.start_steps and run.updates < step - 1 and not STOP.is_set():  # one for each step taken
            batch = shifted_batch(replay, args.batch_size, args.frame_stack, args.n_step, args.gamma)
            strong = strong_view(batch["obs"], args.aug, overlay_pool(overlays, run))
            draw_panel(run, batch["obs"], batch["obs"] if strong is None else strong)
            run.log_update(agent.update(batch, strong, run.updates))
        if STOP.is_set():  # perhaps with updates still owed: this step starts over when the run resumes
            run.step -= 1
            continue

        if episode.over:
            episode.begin(int(torch.randint(2**31, ())))
            store()
        if step <= args.start_steps:
            action = (2 * torch.rand(len(no_action)) - 1).numpy()
        else:
            action = act(agent.explore, episode.obs["pixels"], args.device)
        reward, terminated = episode.step(action)
        store(action=action, reward=reward, terminated=terminated)
        if episode.over:
            run.log_return("episodic_return", episode.total, episode.success)

        if args.eval_every and step % args.eval_every == 0:
            short_evaluation(run, policy)

    env.close()
    final_evaluation(run, policy, pixels, overlays)


if __name__ == "__main__":
    try:
        main(parse_args())
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        print("Stopped. Run the same command to continue.", file=sys.stderr)
        sys.exit(130)
