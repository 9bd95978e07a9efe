"""EAGLE with ACT: a robot's policy from recorded demonstrations, with no simulator and no expert.

Zhao et al., Efficient Training of Generalizable Visuomotor Policies via Control-Aware Augmentation,
section 9. ACT is from Zhao, Kumar, Levine and Finn, "Learning Fine-Grained Bimanual Manipulation
with Low-Cost Hardware", 2023.

ACT reads each camera through a ResNet, and a transformer turns those features and the joint
positions into a chunk of the next actions. In training a latent encoder also sees the true chunk,
to explain how one demonstration differs from another. On the robot, the chunks that overlap at a
step are averaged. ACT alone fails when the scene changes. So EAGLE learns from consecutive frames a
mask of what moves and matters to control, and passes the rest of each view through a random
convolution. The finished policy runs without the mask's networks.

    python eagle_act.py --data my_demos                        # run it again to resume
    python eagle_act.py --data my_demos --no-mask --aug none   # plain ACT

Part 1 is the paper: you can stop after `main`. Part 2 is our additions, and Part 3 housekeeping.
"""

import collections
import copy
import functools
import itertools
import json
import math
import re
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import tyro


@dataclass
class Args:
    """EAGLE with ACT. A flag overrides the preset. Those marked "ours" are not in the paper."""

    # The run
    data: str | None = None  # a LeRobot, ALOHA or LIBERO folder, or a robomimic or LIBERO file
    env: str | None = None  # the simulated task that was recorded, to score the policy in
    seed: int = 0  # seeds the networks and every random draw
    preset: Literal["auto", "paper", "quick", "smoke"] = "auto"  # auto: paper on a GPU, else quick
    device: str = "auto"  # cpu, cuda or cuda:N
    run_dir: str | None = None  # the run's folder; by default under runs/, named for the settings

    # The demonstrations
    cameras: tuple[str, ...] | None = None  # by default every colour camera
    crops: tuple[str, ...] | None = None  # CAMERA=square or CAMERA=WIDTHxHEIGHT+LEFT+TOP
    image_size: int = 256  # each frame, or its crop, is resized to a square of this side
    state_keys: tuple[str, ...] | None = None  # the state's columns; by default the joints'
    action_keys: tuple[str, ...] | None = None  # the action's columns
    skip_episodes: tuple[int, ...] | None = None  # the numbers of episodes to leave out
    bgr: bool = False  # the stored frames have red and blue exchanged
    held_out: float = 0.1  # this share of the episodes is scored, and never trained on

    # The paper: ACT (section 9 and Table 6, and lerobot's ACT where they are silent)
    total_steps: int = 100_000  # updates
    batch_size: int = 16  # steps to an update, each with every camera's frame
    lr: float = 1e-4  # the transformers' learning rate
    backbone_lr: float = 1e-4  # and the ResNet's
    chunk: int = 100  # k, the actions in a chunk
    kl_weight: float = 10.0  # of the latent's divergence from N(0, I)
    backbone: Literal["resnet50", "resnet18", "small"] = "resnet50"  # small is ours
    weights: str | None = "timm/BACKBONE.tv_in1k"  # a name on Hugging Face, a folder, or None
    hidden_dim: int = 512  # width of the transformers
    feedforward_dim: int = 3200  # and of their feed-forward layers
    heads: int = 8  # of attention
    layers: int = 4  # of the encoder, and of the latent encoder
    dropout: float = 0.1  # in the transformers

    # The paper: the mask and the augmentation
    mask: bool = True  # learn a mask; without one the whole image is augmented
    lam: float = 0.01  # λ of Eq. 5; the sparsity term is 5 × λ × lam-scale × the mask's mean
    beta: float = 0.5  # β of Eq. 5; the control term is 0.01 × β × the mean squared error
    ae: bool = True  # use the auto-encoder loss
    mask_lr: float = 1e-4  # the mask's learning rate
    mask_batch_size: int = 16  # steps to a mask update, from the policy's batch
    mask_channels: int = 32  # width of the mask's networks
    mask_size: int = 128  # side of the frames that they see
    aug: Literal["conv", "overlay", "both", "none"] = "conv"  # the strong one; both is ours

    # Checkpoints and evaluation
    checkpoint_every: int = 5000  # updates between checkpoints
    eval_every: int = 5000  # updates between short scorings of the held-out episodes; 0 for none
    eval_modes: tuple[str, ...] | None = None  # with --env; by default those of its papers
    eval_episodes: int = 20  # episodes a mode
    track: bool = False  # also log to Weights & Biases

    # Part 2
    lam_scale: float = 0.1  # ours: multiplies λ, as on DOGB, since little moves between frames
    mask_gap: int = 1  # ours: steps from the mask's source frame to its target
    lr_decay: bool = False  # ours: the policy's learning rates warm up, then fall along a cosine
    overlay_dir: str | None = None  # pictures; by default Places365 if downloaded, else generated


# The defaults above are `paper`. Each row that matches "preset task" applies, from the top down.
PRESETS: dict[str, dict[str, Any]] = {
    "[qs]* *": dict(  # quick and smoke
        total_steps=3000, image_size=64, lr=1e-3, backbone_lr=2e-3, lr_decay=True, chunk=8,
        backbone="small", weights=None, hidden_dim=64, feedforward_dim=128, heads=4, layers=2,
        dropout=0.0, mask_lr=2e-3, mask_batch_size=4, mask_channels=16, mask_size=64,
        mask_gap=10, checkpoint_every=500, eval_every=500),
    "smoke *": dict(total_steps=12, batch_size=4, hidden_dim=16, layers=1, checkpoint_every=5,
                    eval_every=10, eval_episodes=1),
}  # fmt: skip

try:
    from envs import UserError, flags
except ImportError as error:
    raise SystemExit(f"error: {error}. Install fovea, or rename your own `envs`.") from None

# A run is known by its data's content and not by its path, and `--env` only scores it.
SCRIPT = flags.Script(__file__, Args, PRESETS, re.compile(f"{flags.FREE.pattern}|data|env"))
if __name__ == "__main__" and {"-h", "--help"} & set(sys.argv):
    tyro.cli(Args, default=SCRIPT.help_values())  # before the seconds that importing torch takes

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.export import Dim
from torch.optim import Optimizer
from torch.utils.tensorboard import SummaryWriter

from envs import Overlays, files, gpu, limits, panels
from envs.data import pretrained
from envs.demos import Demonstrations, open_demos, rig, scoring
from envs.files import FORMAT
from envs.folders import Folder
from envs.data.overlays import overlay_source, warn_of_skipped
from envs.stopping import STOP, exiting, on_stop_signals

Tensors = dict[str, Tensor]

# ======================================= Part 1: the paper ========================================
# Images are (B, 3, H, W) in [0, 1], and masks (B, 1, H, W). A chunk is (B, k, actions), and
# `inside`, (B, k), is false past the end of the episode. Joints and actions are standardised.

# The paper does not say how its norms are scaled. These factors are eagle.py's.
CONTROL_SCALE = 0.01
SPARSITY_SCALE = 5.0


def chunk_loss(predicted: Tensor, chunk: Tensor, inside: Tensor) -> Tensor:
    """ACT's L1, in the place of Eq. 7: the mean absolute error of the actions that exist."""
    return ((predicted - chunk).abs().mean(dim=2) * inside).sum() / inside.sum()


def divergence(mean: Tensor, log_variance: Tensor) -> Tensor:
    """KL(N(mean, variance) ‖ N(0, I)), summed over the latent's dimensions."""
    return (mean.square() + log_variance.exp() - log_variance - 1).sum(dim=1).mean() / 2


def ensembled(chunks: Sequence[np.ndarray]) -> np.ndarray:
    """What the latest chunks, oldest first, say of this step. The oldest weighs the most."""
    votes = [chunk[len(chunks) - 1 - index] for index, chunk in enumerate(chunks)]
    return np.average(votes, axis=0, weights=np.exp(-0.01 * np.arange(len(chunks))))


def blend_features(
    z_source: Tensor, m_source: Tensor, z_target: Tensor, m_target: Tensor
) -> Tensor:
    """Eq. 1: the target's features inside its mask, and the source's where neither mask lies."""
    return z_target * m_target + z_source * ((1 - m_source) * (1 - m_target))


def frame_losses(model: "MaskNetworks", source: Tensor, target: Tensor, label: Tensor) -> Tensors:
    """Eq. 2 to 4, from two consecutive frames and the action at the first."""
    with torch.no_grad():  # Figure 2: no gradient passes through the source
        z_source, m_source = model.encode(source)
    z_target, m_target = model.encode(target)
    z_blended = blend_features(z_source, m_source, z_target, m_target)
    kept = torch.cat([z_source * m_source, z_target * m_target], dim=1)
    return {
        "rec": F.mse_loss(model.decoder(z_blended), target),  # Eq. 2
        "ae": F.mse_loss(model.decoder(z_target), target),  # Eq. 3
        "ctl": F.mse_loss(model.control(kept), label),  # Eq. 4
        "sps": m_target.mean(),  # ‖m‖₁ of Eq. 5
    }


def attention_loss(losses: Tensors, beta: float, lam: float, ae: bool) -> Tensor:
    """Eq. 5, the whole loss of the mask and the networks around it."""
    loss = losses["rec"] + losses["ae"] if ae else losses["rec"]
    return loss + beta * CONTROL_SCALE * losses["ctl"] + lam * SPARSITY_SCALE * losses["sps"]


class EagleAct(nn.Module):
    """The policy, the mask's networks, and their updates. One mask serves every camera."""

    def __init__(self, state: np.ndarray, action: np.ndarray, args: Args, overlays: Any) -> None:
        """`state` and `action` are those of the training steps, for their means and deviations."""
        super().__init__()
        self.args = args
        self.overlays = overlays
        self.state_scale = StateScale(state)
        self.action_scale = Scale(action)
        self.act = ACT(state.shape[1], action.shape[1], args)
        self.latent_encoder = LatentEncoder(state.shape[1], action.shape[1], args)
        self.mask_model = MaskNetworks(args.mask_size, action.shape[1], args.mask_channels)
        to_device(self, args.device)
        self.optimizers = {
            "transformers": adamw([self.act.transformer, self.latent_encoder], args.lr),
            "backbone": adamw([self.act.backbone], args.backbone_lr),
            "mask": adam(self.mask_model, args.mask_lr),
        }

    def learn(self, batch: Tensors, step: int) -> tuple[Tensors, tuple[Tensor, ...]]:
        """One update of each. Returns the losses, and the views for panel.png."""
        args = self.args
        obs = to_unit(batch["frames"]).flatten(0, 1)  # the cameras are further samples
        state = self.state_scale(batch["state"])
        chunk = self.action_scale(batch["chunk"])
        losses = self.update_mask(obs, batch["next_frames"], chunk[:, 0]) if args.mask else {}
        mask = self.mask_of(obs) if args.mask else torch.zeros_like(obs[:, :1])
        augmented = torch.lerp(self.strong_view(obs, step), obs, mask)  # Eq. 6
        images = augmented.unflatten(0, (len(state), -1))
        losses |= self.update_policy(images, state, chunk, batch["inside"])
        return losses, (obs, mask, augmented)

    def update_mask(self, obs: Tensor, next_frames: Tensor, action: Tensor) -> Tensors:
        """One step on Eq. 5, for the batch's first steps: those whose next frames were loaded."""
        args = self.args
        steps, cameras = next_frames.shape[:2]
        source = resized(obs[: steps * cameras], args.mask_size)
        target = resized(to_unit(next_frames).flatten(0, 1), args.mask_size)
        label = action[:steps].repeat_interleave(cameras, dim=0)
        losses = frame_losses(self.mask_model, source, target, label)
        loss = attention_loss(losses, args.beta, args.lam * args.lam_scale, args.ae)
        descend(self.optimizers["mask"], loss)
        return {f"losses/{name}": value for name, value in losses.items()}

    def mask_of(self, obs: Tensor) -> Tensor:
        masks = self.mask_model(resized(obs, self.args.mask_size))
        return F.interpolate(masks, obs.shape[2:], mode="bilinear")

    def strong_view(self, obs: Tensor, step: int) -> Tensor:
        args = self.args
        strong = random_conv(obs) if args.aug in ("conv", "both") else obs
        if args.aug in ("overlay", "both"):
            pool = current_pool(self.overlays, step * len(obs), args.device)
            alpha = 0.4 + 0.5 * step / args.total_steps  # Table 6
            strong = torch.lerp(strong, to_unit(random_pictures(pool, obs)), alpha)
        return strong

    def update_policy(
        self, images: Tensor, state: Tensor, chunk: Tensor, inside: Tensor
    ) -> Tensors:
        mean, log_variance = self.latent_encoder(state, chunk, inside)
        latent = mean + torch.randn_like(mean) * (log_variance / 2).exp()
        l1 = chunk_loss(self.act(images, state, latent), chunk, inside)
        kl = divergence(mean, log_variance)
        loss = l1 + self.args.kl_weight * kl
        descend(self.optimizers["transformers"], loss, self.optimizers["backbone"])
        return {"losses/l1": l1, "losses/kl": kl}


def main(args: Args) -> None:
    demos = open_data(check_settings(args))
    prepare(replace(args, cameras=tuple(demos.cameras)))  # their number decides the memory
    training, held_out = demos.split(args.held_out)
    args = replace(args, eval_modes=rig.checked_modes(args, demos))
    overlays = overlay_source(args, args.image_size) if args.aug in ("overlay", "both") else None
    agent = EagleAct(demos.state[training], demos.action[training], args, overlays)
    parts = {"networks": agent, **agent.optimizers}
    run = Run(args, parts, overlay=overlays, data_sha1=demos.fingerprint)
    print(demos)
    still = agent.state_scale.still()
    if still and not run.results:  # a finished run keeps the policy that it exported
        print(f"These numbers of the state, counted from 0, stay still and are ignored: {still}")
    demos.decode()

    batches = prefetched(lambda step: sample(demos, training, step, args), run)
    for step in run.steps():
        if args.lr_decay:
            set_rates(agent, step / args.total_steps)
        losses, views = agent.learn(next(batches), step)
        draw_panel(run, *views)
        run.log_update(losses)
        if args.eval_every and step % args.eval_every == 0:
            log_held_out(run, agent, demos, held_out)

    final_scores(run, agent, demos, training, held_out)


# ---------------------------------------------- ACT -----------------------------------------------

LATENT_DIM = 32


class ACT(nn.Module):
    def __init__(self, state_dim: int, action_dim: int, args: Args) -> None:
        super().__init__()
        self.backbone = ResNet(args.backbone, FrozenNorm if args.weights else nn.BatchNorm2d)
        if args.weights:
            load_resnet(self.backbone, args.weights.replace("BACKBONE", args.backbone))
        self.transformer = ChunkTransformer(self.backbone.channels, state_dim, action_dim, args)
        self.mean = nn.Buffer(torch.tensor([0.485, 0.456, 0.406])[:, None, None])  # ImageNet's
        self.deviation = nn.Buffer(torch.tensor([0.229, 0.224, 0.225])[:, None, None])

    def forward(self, images: Tensor, state: Tensor, latent: Tensor) -> Tensor:
        """`images` are (B, cameras, 3, H, W). One ResNet reads every camera."""
        features = self.backbone((images.flatten(0, 1) - self.mean) / self.deviation)
        return self.transformer(features.unflatten(0, images.shape[:2]), state, latent)


class ChunkTransformer(nn.Module):
    """An encoder over the latent, the state and every place of every view, and a decoder."""

    def __init__(self, channels: int, state_dim: int, action_dim: int, args: Args) -> None:
        super().__init__()
        width = args.hidden_dim
        self.embed_latent = nn.Linear(LATENT_DIM, width)
        self.embed_state = nn.Linear(state_dim, width)
        self.embed_features = nn.Linear(channels, width)
        self.first_positions = nn.Parameter(torch.randn(2, width))
        self.encoder = nn.ModuleList(Layer(args) for _ in range(args.layers))
        self.queries = nn.Parameter(torch.randn(args.chunk, width))
        self.decoder = Layer(args, cross=True)  # ACT builds seven layers, and reads the first
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, action_dim))
        for weight in [*self.encoder.parameters(), *self.decoder.parameters()]:
            if weight.ndim > 1:
                nn.init.xavier_uniform_(weight)

    def forward(self, features: Tensor, state: Tensor, latent: Tensor) -> Tensor:
        """(B, cameras, C, h, w) -> (B, k, actions). Every camera has the same positions."""
        batch, cameras, _, side, _ = features.shape
        places = self.embed_features(features.permute(0, 1, 3, 4, 2).flatten(1, 3))
        first = torch.stack([self.embed_latent(latent), self.embed_state(state)], dim=1)
        tokens = torch.cat([first, places], dim=1)
        grid = grid_positions(side, tokens.shape[2], tokens.device)
        positions = torch.cat([self.first_positions, grid.repeat(cameras, 1)])
        for layer in self.encoder:
            tokens = layer(tokens, positions)
        blank = tokens.new_zeros(batch, *self.queries.shape)
        return self.head(self.decoder(blank, self.queries, memory=(tokens + positions, tokens)))


class LatentEncoder(nn.Module):
    """The style of a demonstration, from its state and its chunk. It is used in training only."""

    def __init__(self, state_dim: int, action_dim: int, args: Args) -> None:
        super().__init__()
        width = args.hidden_dim
        self.summary = nn.Parameter(torch.randn(width))
        self.embed_state = nn.Linear(state_dim, width)
        self.embed_action = nn.Linear(action_dim, width)
        self.positions = nn.Buffer(sinusoids(torch.arange(2.0 + args.chunk), width))
        self.encoder = nn.ModuleList(Layer(args) for _ in range(args.layers))
        self.head = nn.Linear(width, 2 * LATENT_DIM)

    def forward(self, state: Tensor, chunk: Tensor, inside: Tensor) -> tuple[Tensor, ...]:
        """The latent's mean, and the logarithm of its variance."""
        first = torch.stack([self.summary.expand(len(state), -1), self.embed_state(state)], dim=1)
        tokens = torch.cat([first, self.embed_action(chunk)], dim=1)
        padding = F.pad(~inside, (2, 0))
        for layer in self.encoder:
            tokens = layer(tokens, self.positions, padding)
        return self.head(tokens[:, 0]).chunk(2, dim=1)


class Layer(nn.Module):
    """DETR's: positions are added to queries and keys but not to values, and norms come last."""

    def __init__(self, args: Args, cross: bool = False) -> None:
        super().__init__()
        width, wide = args.hidden_dim, args.feedforward_dim
        attention = functools.partial(nn.MultiheadAttention, width, args.heads, args.dropout)
        self.attention = attention(batch_first=True)
        self.cross_attention = attention(batch_first=True) if cross else None
        self.dropout = nn.Dropout(args.dropout)
        widen = nn.Linear(width, wide), nn.ReLU(), self.dropout
        self.feedforward = nn.Sequential(*widen, nn.Linear(wide, width))
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(3 if cross else 2))

    def forward(
        self,
        tokens: Tensor,
        positions: Tensor,
        padding: Tensor | None = None,
        memory: tuple[Tensor, ...] = (),  # the encoder's keys and values
    ) -> Tensor:
        placed = tokens + positions
        seen, _ = self.attention(placed, placed, tokens, padding, need_weights=False)
        tokens = self.norms[0](tokens + self.dropout(seen))
        if self.cross_attention is not None:
            seen, _ = self.cross_attention(tokens + positions, *memory, need_weights=False)
            tokens = self.norms[1](tokens + self.dropout(seen))
        return self.norms[-1](tokens + self.dropout(self.feedforward(tokens)))


def sinusoids(places: Tensor, width: int) -> Tensor:
    """(N,) -> (N, width): a sine and a cosine at each of width / 2 frequencies."""
    angles = places[:, None] / 10_000 ** (torch.arange(0, width, 2, device=places.device) / width)
    return torch.stack([angles.sin(), angles.cos()], dim=2).flatten(1)


def grid_positions(side: int, width: int, device: torch.device) -> Tensor:
    """(side², width): half the channels tell the row, and half the column."""
    axis = sinusoids(2 * math.pi * torch.arange(1, side + 1, device=device) / side, width // 2)
    return torch.cat([axis.repeat_interleave(side, dim=0), axis.repeat(side, 1)], dim=1)


class Scale(nn.Module):
    """Standardises each joint. One that hardly moves is not blown up into noise."""

    def __init__(self, values: np.ndarray) -> None:
        super().__init__()
        self.mean = nn.Buffer(torch.from_numpy(values).mean(dim=0))
        self.deviation = nn.Buffer(torch.from_numpy(values).std(dim=0, correction=0).clamp(0.01))

    def forward(self, values: Tensor) -> Tensor:
        return (values - self.mean) / self.deviation


class StateScale(Scale):
    """Ours: holds each joint within what the demonstrations showed, whatever its unit.

    A joint that stayed still has next to no deviation. On the robot, one tick of its encoder would
    be an input far beyond any in training, and would spoil the action of every other joint.
    """

    def __init__(self, values: np.ndarray) -> None:
        super().__init__(values)
        # A rare flicker or glitch taught the policy nothing, so it does not widen the range.
        lower, upper = np.quantile(values, [0.02, 0.98], axis=0).astype(np.float32)
        low = np.maximum(values.min(axis=0), lower - (upper - lower))
        high = np.minimum(values.max(axis=0), upper + (upper - lower))
        self.low = nn.Buffer(torch.from_numpy(low), persistent=False)  # they follow from the data
        self.high = nn.Buffer(torch.from_numpy(high), persistent=False)

    def forward(self, values: Tensor) -> Tensor:
        return super().forward(values.clamp(self.low, self.high))

    def still(self) -> list[int]:
        return (self.low == self.high).nonzero().flatten().tolist()


class ChunkPolicy(nn.Module):
    """From resized frames, uint8 (B, cameras, 3, H, W), and joints to a chunk, in robot units."""

    def __init__(self, agent: EagleAct) -> None:
        super().__init__()
        self.act = agent.act
        self.state_scale = agent.state_scale
        self.action_scale = agent.action_scale

    def forward(self, frames: Tensor, state: Tensor) -> Tensor:
        latent = state.new_zeros(state.shape[0], LATENT_DIM)  # the prior's mean
        chunk = self.act(to_unit(frames), self.state_scale(state), latent)
        return chunk * self.action_scale.deviation + self.action_scale.mean


class RobotPolicy(nn.Module):
    """What is exported: it takes each camera's raw frames, uint8 RGB (B, H, W, 3), in a list."""

    def __init__(self, policy: ChunkPolicy, demos: Demonstrations) -> None:
        super().__init__()
        self.policy = policy
        self.boxes = demos.boxes
        self.size = demos.size

    def forward(self, frames: list[Tensor], state: Tensor) -> Tensor:
        views = []
        for frame, (left, top, right, bottom) in zip(frames, self.boxes, strict=True):
            crop = frame[:, top:bottom, left:right].permute(0, 3, 1, 2)
            views.append(resized(crop.float(), self.size))
        return self.policy(torch.stack(views, dim=1), state)


# --------------------------------------------- ResNet ---------------------------------------------

# The first stage's width, and each stage's number of blocks. `small` is ours.
RESNETS = {"resnet50": (64, 3, 4, 6, 3), "resnet18": (64, 2, 2, 2, 2), "small": (16, 1, 1, 1)}


class ResNet(nn.Module):
    """He et al. (2016), up to the feature map of its last stage, or of an earlier one."""

    def __init__(self, kind: str, norm: type[nn.Module], stages: int = 4) -> None:
        super().__init__()
        width, *depths = RESNETS[kind]
        layers = [*normed_conv(3, width, 7, 2, norm), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
        self.channels = width
        for stage, depth in enumerate(depths[:stages]):
            for index in range(depth):
                stride = 2 if stage and not index else 1
                block = Residual(self.channels, width << stage, stride, kind == "resnet50", norm)
                layers.append(block)
                self.channels = block.channels
        self.layers = nn.Sequential(*layers)

    def forward(self, images: Tensor) -> Tensor:
        return self.layers(images)


class Residual(nn.Module):
    def __init__(
        self, inputs: int, width: int, stride: int, bottleneck: bool, norm: type[nn.Module]
    ) -> None:
        super().__init__()
        shapes = [(inputs, width, 3, stride), (width, width, 3, 1)]
        if bottleneck:
            shapes = [(inputs, width, 1, 1), (width, width, 3, stride), (width, 4 * width, 1, 1)]
        self.channels = shapes[-1][1]
        layers = [each for shape in shapes for each in (*normed_conv(*shape, norm), nn.ReLU(True))]
        self.path = nn.Sequential(*layers[:-1])
        self.shortcut = nn.Sequential()
        if stride > 1 or inputs != self.channels:
            self.shortcut = nn.Sequential(*normed_conv(inputs, self.channels, 1, stride, norm))

    def forward(self, features: Tensor) -> Tensor:
        return F.relu(self.path(features) + self.shortcut(features))


def normed_conv(
    inputs: int, outputs: int, kernel: int, stride: int, norm: type[nn.Module]
) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False), norm(outputs)]


class FrozenNorm(nn.BatchNorm2d):
    """Keeps ImageNet's statistics and scales, since a robot's batches are small and all alike."""

    def __init__(self, channels: int) -> None:
        super().__init__(channels)
        self.requires_grad_(False)

    def forward(self, features: Tensor) -> Tensor:
        return F.batch_norm(features, self.running_mean, self.running_var, self.weight, self.bias)


def load_resnet(network: ResNet, weights: str) -> None:
    tensors = [value for value in network.state_dict().values() if value.is_floating_point()]
    arrays = pretrained.resnet(weights, [tensor.shape for tensor in tensors])
    for tensor, array in zip(tensors, arrays, strict=True):
        tensor.copy_(torch.from_numpy(array))


# -------------------------------------------- The mask --------------------------------------------


class MaskNetworks(nn.Module):
    """The four networks of Figure 2. They see single frames, and features have half their side."""

    def __init__(self, size: int, action_dim: int, width: int) -> None:
        super().__init__()
        self.encoder = nn.Sequential(  # f_e
            padded_conv(3, width, 4, 2), nn.ReLU(True), nn.Conv2d(width, width, 1), nn.ReLU(True)
        )
        self.attention = Attention(width)  # f_a
        self.decoder = nn.Sequential(  # f_d
            nn.Conv2d(width, width, 1), nn.ReLU(), padded_conv(width, 12, 3), nn.PixelShuffle(2)
        )
        features = nn.Conv2d(2 * width, width, 4, 4), nn.ReLU(), nn.Flatten()
        head = mlp(width * (size // 8) ** 2, 128, action_dim)
        self.control = nn.Sequential(*features, head)  # f_ctl

    def encode(self, frame: Tensor) -> tuple[Tensor, Tensor]:
        """A frame's features z and its mask m."""
        z = self.encoder(frame - 0.5)
        return z, self.attention(z)

    @torch.no_grad()
    def forward(self, images: Tensor) -> Tensor:
        """The mask of each frame of a stack, for use and not for learning: (B, frames, h, w)."""
        z = self.encoder(by_frame(images).flatten(0, 1) - 0.5)
        return self.attention(z, frozen=True).view(len(images), -1, *z.shape[2:])


class Attention(nn.Module):
    """A CBAM block (Woo et al. 2018): a gate on channels, then one on places, which is the mask."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.channel = nn.Sequential(nn.Linear(channels, 8), nn.ReLU(), nn.Linear(8, channels))
        self.spatial = padded_conv(2, 1, 7)
        self.norm = nn.BatchNorm2d(1)
        nn.init.constant_(self.norm.bias, -3.0)  # nearly shut: a place has to earn its way in

    def forward(self, z: Tensor, frozen: bool = False) -> Tensor:
        """(B, C, h, w) -> (B, 1, h, w). `frozen` uses the running statistics, not the batch's."""
        channel_gate = (self.channel(z.mean((2, 3))) + self.channel(z.amax((2, 3)))).sigmoid()
        z = z * channel_gate[..., None, None]
        logits = self.spatial(torch.stack([z.amax(1), z.mean(1)], dim=3).movedim(3, 1))
        if not frozen:
            return self.norm(logits).sigmoid()
        statistics = self.norm.running_mean, self.norm.running_var
        return F.batch_norm(logits, *statistics, self.norm.weight, self.norm.bias).sigmoid()


def padded_conv(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Conv2d:
    """With zero padding the border looks special, and the mask lights it instead of the robot."""
    return nn.Conv2d(inputs, outputs, kernel, stride, (kernel - 1) // 2, padding_mode="replicate")


def mlp(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    layers = nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, hidden), nn.ReLU()
    return nn.Sequential(*layers, nn.Linear(hidden, outputs))


# ------------------------------------------- Optimisers -------------------------------------------


def adam(network: nn.Module, lr: float, beta1: float = 0.9) -> Optimizer:
    return torch.optim.Adam(network.parameters(), lr, betas=(beta1, 0.999), fused=True)


def adamw(networks: list[nn.Module], lr: float) -> Optimizer:
    trained = [weight for each in networks for weight in each.parameters() if weight.requires_grad]
    return torch.optim.AdamW(trained, lr, weight_decay=1e-4, fused=True)


def descend(optimizer: Optimizer, loss: Tensor, *others: Optimizer) -> None:
    """One gradient step. Gradients are computed for the optimisers' own parameters only."""
    optimizers = optimizer, *others
    for each in optimizers:
        each.zero_grad()
    loss.backward(inputs=[p for each in optimizers for p in each.param_groups[0]["params"]])
    for each in optimizers:
        each.step()


# ----------------------------------------- Augmentations ------------------------------------------


def to_unit(pixels: Tensor) -> Tensor:
    return pixels / 255


def by_frame(images: Tensor) -> Tensor:
    return images.unflatten(1, (-1, 3))  # (B, frames, 3, H, W)


def resized(images: Tensor, size: int) -> Tensor:
    if images.shape[2:] == (size, size):
        return images
    return F.interpolate(images, (size, size), mode="bilinear", antialias=True)


def random_conv(images: Tensor) -> Tensor:
    """Each sample passes through its own random 3×3 convolution and a sigmoid (Lee et al. 2020)."""
    batch, channels, height, width = images.shape
    kernels = torch.randn(batch, 3, 3, 9, device=images.device)  # colours out, colours in, taps
    taps = kernels.repeat_interleave(channels // 3, dim=0).permute(3, 0, 1, 2).contiguous()
    # Each tap is a matrix product with the flattened frames, read from that tap's offset. A
    # grouped convolution would make an update of `quick` up to 13% slower.
    row = width + 2
    flat = F.pad(images, (1, 1, 1, 2), mode="replicate").reshape(taps.shape[1], 3, -1)
    total = flat.new_zeros(len(flat), 3, height * row)
    for tap, (down, across) in zip(taps, itertools.product(range(3), repeat=2), strict=True):
        total.baddbmm_(tap, flat.narrow(2, down * row + across, height * row))
    return total.view(batch, channels, height, row)[..., :width].sigmoid()


def random_pictures(pool: Tensor, images: Tensor) -> Tensor:
    """For each stack one picture from the pool, repeated for each of its frames."""
    drawn = torch.randint(len(pool), (len(images),), device=pool.device)
    return pool.index_select(0, drawn).repeat(1, images.shape[1] // 3, 1, 1)


def current_pool(overlays: Overlays | None, samples: int, device: str) -> Tensor:
    """The pictures to overlay, uint8 (N, 3, H, W). They are replaced after every 16,000 samples."""
    return on_device(overlays, samples // 16_000, device) if overlays else torch.empty(0)


@functools.lru_cache(1)
def on_device(overlays: Overlays, index: int, device: str) -> Tensor:
    return upload(torch.from_numpy(overlays.pool(index)), torch.device(device))


# -------------------------------------------- Batches ---------------------------------------------


def chunks_at(demos: Demonstrations, steps: np.ndarray, length: int) -> tuple[np.ndarray, ...]:
    """The next actions, and which of them exist. Past an episode's end, its last one repeats."""
    ahead = steps[:, None] + np.arange(length)
    last = demos.ends[steps, None] - 1
    return demos.action[np.minimum(ahead, last)], ahead <= last


def sample(demos: Demonstrations, among: np.ndarray, update: int, args: Args) -> Tensors:
    """It depends only on the seed and the update's number, so it can be made ahead of time."""
    steps = np.random.default_rng([args.seed, update]).choice(among, args.batch_size)
    chunk, inside = chunks_at(demos, steps, args.chunk)
    batch = dict(frames=demos.frames(steps), state=demos.state[steps], chunk=chunk, inside=inside)
    if args.mask:
        sources = steps[: args.mask_batch_size]
        targets = np.minimum(sources + args.mask_gap, demos.ends[sources] - 1)
        batch["next_frames"] = demos.frames(targets)
    return {name: torch.from_numpy(values) for name, values in batch.items()}


def prefetched(make: Callable[[int], Tensors], run: "Run") -> Iterator[Tensors]:
    """The batches from the present update on. Threads decode the next four meanwhile."""
    device = torch.device(run.args.device)
    with ThreadPoolExecutor(4) as threads:
        coming = (threads.submit(make, update) for update in itertools.count(run.step))
        queue = collections.deque(itertools.islice(coming, 4))
        for future in coming:
            queue.append(future)
            started = time.monotonic()
            batch = queue.popleft().result()
            run.clock.add("environment", time.monotonic() - started)
            yield {name: upload(values, device) for name, values in batch.items()}


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """The host does not wait for a copy to the GPU that starts from pinned memory."""
    if tensor.is_cpu and device.type == "cuda":
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)


# ------------------------------------------- Evaluation -------------------------------------------


def action_errors(
    agent: EagleAct, demos: Demonstrations, steps: np.ndarray, change: str = "clean"
) -> dict[str, float]:
    """The policy's mean absolute error over these steps' chunks, under a visual change."""
    args = agent.args
    policy = ChunkPolicy(agent).eval()
    predicted = []
    for some in np.array_split(steps, math.ceil(len(steps) / args.batch_size)):
        inputs = scoring.changed(demos.frames(some), some, change), demos.state[some]
        with torch.no_grad():
            predicted.append(policy(*(torch.from_numpy(each).to(args.device) for each in inputs)))
    agent.train()
    return errors_of(torch.cat(predicted).cpu().numpy(), agent, demos, steps)


def errors_of(
    predicted: np.ndarray, agent: EagleAct, demos: Demonstrations, steps: np.ndarray
) -> dict[str, float]:
    chunk, inside = chunks_at(demos, steps, agent.args.chunk)
    errors = np.abs(predicted - chunk)[inside]
    deviation = agent.action_scale.deviation.cpu().numpy()
    return {"robot_units": float(errors.mean()), "deviations": float((errors / deviation).mean())}


def log_held_out(run: "Run", agent: EagleAct, demos: Demonstrations, steps: np.ndarray) -> None:
    """For the curves only. Nothing is chosen by them."""
    for change in scoring.CHANGES if len(steps) else ():
        with run.clock.evaluating():
            errors = action_errors(agent, demos, scoring.spread(steps, 64), change)
        run.writer.add_scalar(f"held_out/{change}", errors["deviations"], run.step)


def controller(policy: nn.Module, length: int) -> rig.Controller:
    """One episode's control loop: a chunk at every step, and temporal ensembling."""
    chunks: collections.deque[np.ndarray] = collections.deque(maxlen=length)

    def control(frames: list[np.ndarray], joints: np.ndarray) -> np.ndarray:
        views = [torch.from_numpy(frame)[None] for frame in frames]
        with torch.no_grad():
            chunks.append(policy(views, torch.from_numpy(joints)[None])[0].numpy())
        return ensembled(chunks).astype(np.float32)

    return control


def final_scores(
    run: "Run", agent: EagleAct, demos: Demonstrations, training: np.ndarray, held_out: np.ndarray
) -> None:
    """Exports the last policy, scores the held-out episodes, and with --env plays that file."""
    args = run.args
    export_policy(run, RobotPolicy(ChunkPolicy(agent), demos), demos)
    if args.mask:
        draw_masks(run, agent, demos, held_out if len(held_out) else training)
    errors = {}
    if len(steps := scoring.spread(held_out, 512)):
        errors = {change: action_errors(agent, demos, steps, change) for change in scoring.CHANGES}
        errors["mean action"] = errors_of(demos.action[training].mean(0), agent, demos, steps)
    warn_of_skipped(agent.overlays)
    exported: Any = read_file(run.dir / "policy.pt2")["program"].module() if args.env else None
    scoring.report(run, demos, held_out, errors, lambda: controller(exported, args.chunk))


def draw_masks(run: "Run", agent: EagleAct, demos: Demonstrations, steps: np.ndarray) -> None:
    """masks.png: for each camera a row of frames, their masks, and what the masks keep."""
    frames = torch.from_numpy(demos.frames(scoring.spread(steps, 8))).to(run.args.device)
    rows = []
    for obs in to_unit(frames).unbind(1):
        mask = agent.mask_of(obs)
        rows += [obs, mask, obs * mask]
    panels.write(run.dir / "masks.png", [row.cpu().numpy() for row in rows])


def draw_panel(run: "Run", *views: Tensor) -> None:
    """Now and then, a row for each view, images or masks: the newest frame of eight samples."""
    if run.updates % max(run.args.total_steps // 20, 1) == 0 and run.step > run.logged:
        panel = panels.write(run.dir / "panel.png", [view[:8].cpu().numpy() for view in views])
        run.writer.add_image("panel", panel, run.step)


# ===================================== Part 2: our additions ======================================
# Of their flags, `paper` sets only --lam-scale. See docs/eagle_act.md.


def set_rates(agent: EagleAct, progress: float) -> None:
    """--lr-decay. A transformer whose norms come last needs a warm-up at a high learning rate."""
    warmup = min(progress / 0.05, 1)
    cosine_decay(agent.optimizers["transformers"], agent.args.lr * warmup, progress)
    cosine_decay(agent.optimizers["backbone"], agent.args.backbone_lr * warmup, progress)


def cosine_decay(optimizer: Optimizer, lr: float, progress: float) -> None:
    optimizer.param_groups[0]["lr"] = lr * (1 + math.cos(math.pi * progress)) / 2


def to_device(network: nn.Module, device: str) -> None:
    """Channels-last is the faster layout for convolutions."""
    network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]


# ====================================== Part 3: housekeeping ======================================

ALGO = SCRIPT.name
# The range of each number. A flag that is not listed may be any finite number.
ABOVE_ZERO = {"total_steps", "batch_size", "lr", "backbone_lr", "chunk", "hidden_dim", "heads"}
ABOVE_ZERO |= {"feedforward_dim", "layers", "mask_lr", "mask_batch_size", "mask_channels"}
ABOVE_ZERO |= {"mask_size", "mask_gap", "image_size", "checkpoint_every", "eval_episodes"}
ABOVE_ZERO |= {"lam_scale"}
MAY_BE_ZERO = {"seed", "eval_every", "lam", "beta", "kl_weight", "dropout", "held_out"}
AT_MOST_ONE = {"dropout", "held_out"}


def parse_args(argv: list[str] | None = None) -> Args:
    """The command line, over the preset, over the defaults."""
    args = SCRIPT.parse(argv)
    limits.check_ranges(args, ABOVE_ZERO, MAY_BE_ZERO, AT_MOST_ONE)
    return args


def check_settings(args: Args) -> Args:
    if args.data is None:
        raise UserError("Give the demonstrations with --data. `fovea record` makes simulated ones.")
    if args.hidden_dim % math.lcm(4, args.heads):
        raise UserError(f"--hidden-dim must be a multiple of 4 and of --heads, {args.heads}.")
    if args.mask_size % 2 or not 16 <= args.mask_size <= 1024:
        raise UserError("Give an even --mask-size from 16 to 1024.")
    if args.mask and args.aug == "none":
        print("warning: under --aug none the mask changes nothing. Add --no-mask.", file=sys.stderr)
    return args


def open_data(args: Args) -> Demonstrations:
    parts = args.cameras, args.crops, args.state_keys, args.action_keys, args.skip_episodes
    return open_demos(str(args.data), args.image_size, *parts, args.bgr)


def prepare_torch(seed: int) -> None:
    torch.manual_seed(seed)
    torch.set_flush_denormal(True)  # the Adam moments of idle units decay into them, and are slow
    torch.backends.cuda.matmul.allow_tf32 = True
    torch.backends.cudnn.benchmark = True
    limits.keep_freed_memory()


def prepare(args: Args) -> Args:
    """Before any work: seeds torch, proves the device, and sees that the settings fit in it."""
    prepare_torch(args.seed)
    memory = limits.memory_limit()
    if args.device != "cpu":
        with gpu.explaining(args.device, torch.version.cuda, torch.cuda.get_arch_list()):
            torch.cuda.set_device(torch.device(args.device).index or 0)
            torch.ones(1, device=args.device).add(1).item()
        memory = torch.cuda.mem_get_info()[1]
    limits.check_memory(args, memory)
    return args


def write_file(path: Path, content: dict[str, Any] | bytes) -> None:
    if isinstance(content, dict) and path.suffix != ".pt":
        return files.write_json(path, content)
    with files.replacing(path) as file:
        if isinstance(content, bytes):
            file.write(content)
        else:
            torch.save(content, file)


def read_file(path: Path) -> dict[str, Any]:
    """A checkpoint, a JSON file, or an export's description with the export under "program"."""
    with files.reading(path):
        if path.suffix == ".pt2":
            return {**files.read_description(path), "program": torch.export.load(path)}
        if path.suffix == ".pt":
            return files.check_format(path, torch.load(path, "cpu", weights_only=True))
    return files.read_json(path)


class Run(Folder):
    """A run's steps, curves and checkpoint. `parts` is what is saved, `inputs` what it is fed."""

    def __init__(
        self, args: Args, parts: dict[str, Any], replay: Any = None, **inputs: Any
    ) -> None:
        super().__init__(args, SCRIPT, inputs)
        self.parts = parts
        self.replay = replay
        self.open(self.load, replay.nbytes if replay else 0)
        # Purging hides what an earlier attempt logged after its last checkpoint.
        self.writer = SummaryWriter(self.dir, purge_step=self.step + 1)

    settings = staticmethod(SCRIPT.settings)

    def steps(self) -> Iterator[int]:
        """Counts the remaining steps from 1, and saves when due, at the end and on a signal."""
        total = self.args.total_steps
        started = time.monotonic() - self.seconds
        with self.progress_bar(), on_stop_signals(STOP.set):
            while self.step < total:
                self.step += 1
                yield self.step
                self.seconds = time.monotonic() - started
                self.bar.update()
                if self.step % self.args.checkpoint_every == 0 or self.step == total:
                    self.save()
                if STOP.is_set():
                    self.stop()
        self.delete_replay()

    def stop(self) -> None:
        self.save()
        self.close()
        STOP.clear()
        raise KeyboardInterrupt

    def log_update(self, metrics: dict[str, Any]) -> None:
        self.updates += 1
        if self.updates % 50 == 1 and self.step > self.logged:  # seldom: it waits for the device
            self.logged = self.step
            self.check_finite(metrics)
            counts = {f"charts/{name}": count for name, count in self.counts().items()}
            for tag, value in (metrics | counts).items():
                self.writer.add_scalar(tag, value, self.step)

    def check_finite(self, values: dict[str, Any]) -> None:
        for name, value in values.items():
            if not torch.as_tensor(value).isfinite().all():
                cause = f"{name} is NaN at step {self.step}"
                raise UserError(f"{cause}; the last checkpoint stands. Lower --lr.")

    def save(self) -> None:
        self.check_finite(self.parts["networks"].state_dict())
        self.writer.flush()
        state = {name: part.state_dict() for name, part in self.parts.items()}
        state |= dict(format=FORMAT, step=self.step, updates=self.updates, seconds=self.seconds)
        state["rng"] = {"cpu": torch.get_rng_state()}
        if self.args.device != "cpu":
            state["rng"]["cuda"] = torch.cuda.get_rng_state(self.args.device)
        if self.replay and self.step < self.args.total_steps:
            state["rows"] = self.replay.save(self.dir / "replay")
        write_file(self.dir / "checkpoint.pt", state)
        if "rows" in state:
            self.replay.prune(self.dir / "replay")
        self.clock.save(self.seconds, self.parts.get("episode"))

    def load(self) -> None:
        state = read_file(self.dir / "checkpoint.pt")
        self.step = state["step"]
        self.updates = state["updates"]
        self.seconds = state["seconds"]
        if "rows" in state:
            self.replay.load(self.dir / "replay", state["rows"])
        for name, part in self.parts.items():
            part.load_state_dict(state[name])
        torch.set_rng_state(state["rng"]["cpu"])
        if self.args.device != "cpu" and "cuda" in state["rng"]:
            torch.cuda.set_rng_state(state["rng"]["cuda"], self.args.device)


def export_policy(run: Run, policy: RobotPolicy, demos: Demonstrations) -> None:
    """Stores the policy for the CPU and any batch size, in a file that torch alone can load."""
    if run.results and (run.dir / "policy.pt2").exists():
        return  # its scores stand
    policy = copy.deepcopy(policy).cpu().eval().requires_grad_(False)
    for parameter in policy.parameters():
        parameter.data = parameter.clone(memory_format=torch.contiguous_format)
    frames = [torch.zeros(2, *shape, 3, dtype=torch.uint8) for shape in demos.shapes]
    inputs = frames, torch.zeros(2, demos.state.shape[1])  # a batch of one would stay fixed
    free = {0: Dim.DYNAMIC}
    program = torch.export.export(policy, inputs, dynamic_shapes=[[free] * len(frames), free])
    for node in program.graph.nodes:  # the rest would tie the file to this checkout
        node.meta = {key: node.meta[key] for key in node.meta if key == "val"}
    about = {"format": FORMAT, "algo": ALGO, "input": "frames", "chunk": run.args.chunk}
    with files.replacing(run.dir / "policy.pt2") as file:
        extra_files = {"fovea.json": json.dumps(about | demos.description())}
        torch.export.save(program, file, extra_files=extra_files)


if __name__ == "__main__":
    with exiting():
        main(parse_args())
