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
"""

import copy
import fnmatch
import hashlib
import json
import math
import os
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, Literal, cast

import numpy as np
import torch
import torch.nn.functional as F
import tyro
from tensordict.nn import CudaGraphModule
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

import envs
from envs import UserError, blaming, files, machine, origins, panels
from envs.data import pretrained
from envs.demos import Demonstrations, open_demos, prefetched, rig, scoring
from envs.stopping import STOP, exiting, on_signal


@dataclass
class Args:
    """EAGLE with ACT. A flag overrides the preset. Those marked "ours" are not in the paper."""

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

    # ACT (section 9 and Table 6, and lerobot's ACT where they are silent)
    total_steps: int = 100_000  # updates
    batch_size: int = 16  # steps to an update, each with every camera's frame
    lr: float = 1e-4  # the transformers' learning rate
    backbone_lr: float = 1e-4  # and the ResNet's
    lr_decay: bool = False  # ours: both rates warm up, then fall along a cosine
    chunk: int = 100  # k, the actions in a chunk
    kl_weight: float = 10.0  # of the latent's divergence from N(0, I)
    backbone: Literal["resnet50", "resnet18", "small"] = "resnet50"  # small is ours
    weights: str | None = "timm/BACKBONE.tv_in1k"  # a name on Hugging Face, a folder, or None
    hidden_dim: int = 512  # width of the transformers
    feedforward_dim: int = 3200  # and of their feed-forward layers
    heads: int = 8  # of attention
    layers: int = 4  # of the encoder, and of the latent encoder
    dropout: float = 0.1  # in the transformers

    # The mask and the augmentation
    mask: bool = True  # learn a mask; without one the whole image is augmented
    lam: float = 0.01  # λ of Eq. 5, the weight of sparsity
    lam_scale: float = 0.1  # ours: multiplies λ, as on DOGB, since little moves between frames
    beta: float = 0.5  # β of Eq. 5, the weight of the control loss
    ae: bool = True  # use the auto-encoder loss
    mask_lr: float = 1e-4  # the mask's learning rate
    mask_batch_size: int = 16  # steps to a mask update, from the policy's batch
    mask_channels: int = 32  # width of the mask's networks
    mask_size: int = 128  # side of the frames that they see
    mask_gap: int = 1  # ours: steps from the mask's source frame to its target
    aug: Literal["conv", "overlay", "both", "none"] = "conv"  # the strong one; both is ours
    overlay_dir: str | None = None  # pictures; by default Places365 if downloaded, else generated
    overlay_count: int = 8192  # pictures that are drawn from there

    # Speed, checkpoints and evaluation
    compile: bool = True  # torch.compile the losses
    bf16: bool = True  # train in bfloat16, if the device has it
    checkpoint_every: int = 5000  # updates between checkpoints
    eval_every: int = 5000  # updates between short scorings of the held-out episodes; 0 for none
    eval_modes: tuple[str, ...] | None = None  # with --env; by default those of its papers
    eval_episodes: int = 20  # episodes a mode
    track: bool = False  # also log to Weights & Biases


# The defaults above are `paper`. Each row that matches "preset task" applies, from the top down.
PRESETS: dict[str, dict[str, Any]] = {
    "[qs]* *": dict(  # quick and smoke
        total_steps=3000, image_size=64, lr=1e-3, backbone_lr=2e-3, lr_decay=True, chunk=8,
        backbone="small", weights=None, hidden_dim=64, feedforward_dim=128, heads=4, layers=2,
        dropout=0.0, mask_lr=2e-3, mask_batch_size=4, mask_channels=16, mask_size=64,
        mask_gap=10, compile=False, checkpoint_every=500, eval_every=500),
    "smoke *": dict(
        total_steps=12, batch_size=4, hidden_dim=16, layers=1, overlay_count=8, checkpoint_every=5,
        eval_every=10, eval_episodes=1),
}  # fmt: skip

Tensors = dict[str, Tensor]

# ------------------------------------------- The method -------------------------------------------
# A batch's "frames" are uint8 (B, cameras, 3, H, W). Its "chunk" is (B, k, actions), and "inside",
# (B, k), is false past the end of the episode.

# The paper does not say how its norms are scaled. These factors are eagle.py's.
CONTROL_SCALE = 0.01
SPARSITY_SCALE = 5.0
LATENT_DIM = 32


class EagleAct(nn.Module):
    def __init__(self, state: np.ndarray, action: np.ndarray, pictures: Tensor, args: Args) -> None:
        """`state` and `action` are those of the training steps, for their means and deviations."""
        super().__init__()
        self.args = args
        self.pictures = pictures
        self.act = ACT(state, action, args)
        self.latent_encoder = LatentEncoder(state.shape[1], action.shape[1], args)
        self.mask_model = MaskModel(args.mask_size, action.shape[1], args.mask_channels)
        self.to(args.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.optimizers = {"transformers": decaying_adam(self.act.transformer, self.latent_encoder)}
        self.optimizers["backbone"] = decaying_adam(self.act.backbone)
        self.optimizers["mask"] = adam(self.mask_model, args.mask_lr)
        self.losses = {"policy": compiled(self.policy_losses, args)}
        self.losses["mask"] = compiled(self.mask_losses, args)

    def mask_losses(self, batch: Tensors) -> Tensors:
        """From two frames of a camera, and the action at the first. One mask serves them all."""
        args, model = self.args, self.mask_model.train()
        steps, cameras = batch["next_frames"].shape[:2]
        source = resized(batch["frames"][:steps].flatten(0, 1) / 255, args.mask_size)
        target = resized(batch["next_frames"].flatten(0, 1) / 255, args.mask_size)
        label = self.act.action_scale(batch["chunk"][:steps, 0]).repeat_interleave(cameras, dim=0)
        with torch.no_grad():  # Figure 2: no gradient passes through the source
            z_source, m_source = model.encode(source)
        z_target, m_target = model.encode(target)
        z_blended = z_target * m_target + z_source * (1 - m_source) * (1 - m_target)  # Eq. 1
        kept = torch.cat([z_source * m_source, z_target * m_target], dim=1)
        rec = F.mse_loss(model.decoder(z_blended), target)  # Eq. 2
        ae = F.mse_loss(model.decoder(z_target), target)  # Eq. 3
        ctl = F.mse_loss(model.control(kept), label)  # Eq. 4
        sps = m_target.mean()
        beta = args.beta * CONTROL_SCALE
        lam = args.lam * args.lam_scale * SPARSITY_SCALE
        loss = rec + args.ae * ae + beta * ctl + lam * sps  # Eq. 5
        return {"mask": loss, "rec": rec, "ae": ae, "ctl": ctl, "sps": sps}

    @torch.no_grad()
    def mask_of(self, frames: Tensor) -> Tensor:
        """By the running statistics, or a frame's mask would depend on its batch."""
        _, mask = self.mask_model.eval().encode(resized(frames, self.args.mask_size))
        return F.interpolate(mask, frames.shape[2:], mode="bilinear")

    def augment(self, batch: Tensors) -> tuple[Tensor, Tensor, Tensor]:
        """The frames, their masks, and o_aug of Eq. 6. Each is (B × cameras, 1, channels, H, W)."""
        strong = frames = batch["frames"].flatten(0, 1)[:, None] / 255
        if self.args.aug in ("conv", "both"):
            strong = random_conv(strong).float()
        if self.args.aug in ("overlay", "both"):
            strong = random_overlay(strong, self.pictures, batch["alpha"])
        mask = torch.zeros_like(frames[:, :, :1])
        if self.args.mask:
            mask = self.mask_of(frames[:, 0])[:, None]
        return frames, mask, mask * frames + (1 - mask) * strong  # Eq. 6

    def policy_losses(self, batch: Tensors) -> Tensors:
        """ACT's, in the place of Eq. 7: an L1 over the actions that exist, and the latent's KL."""
        _, _, augmented = self.augment(batch)
        state = self.act.state_scale(batch["state"])
        chunk, inside = self.act.action_scale(batch["chunk"]), batch["inside"]
        mean, log_variance = self.latent_encoder(state, chunk, inside)
        latent = mean + torch.randn_like(mean) * (log_variance / 2).exp()
        predicted = self.act.train()(augmented.view_as(batch["frames"]), state, latent)
        l1 = ((predicted - chunk).abs().mean(dim=2) * inside).sum() / inside.sum()
        kl = (mean.square() + log_variance.exp() - log_variance - 1).sum(dim=1).mean() / 2
        return {"policy": l1 + self.args.kl_weight * kl, "l1": l1, "kl": kl}

    def update(self, batch: Tensors) -> Tensors:
        losses: Tensors = {}
        if self.args.mask:
            with autocast(self.args):
                losses |= self.losses["mask"](batch)
            descend(self.optimizers["mask"], losses["mask"])
        with autocast(self.args):
            losses |= self.losses["policy"](batch)
        self.zero_grad()
        losses["policy"].backward()
        for name, lr in ("transformers", self.args.lr), ("backbone", self.args.backbone_lr):
            self.optimizers[name].param_groups[0]["lr"] = lr * batch["lr_factor"]
            self.optimizers[name].step()
        return {name: loss.detach() for name, loss in losses.items()}


def main(args: Args) -> None:
    demos = open_data(args)
    training, held_out = demos.split(args.held_out)
    args = prepare(args)
    with Run(args, demos) as run:
        pictures = load_pictures(run, args.image_size, needed=args.aug in ("overlay", "both"))
        agent = EagleAct(demos.state[training], demos.action[training], pictures, args)
        update = graphed(agent.update, args)
        run.begin(networks=agent, **agent.optimizers)
        if (still := agent.act.state_scale.still) and not run.finished:
            print(f"These numbers of the state, from 0, stay still and are ignored: {still}")
        demos.decode()

        batches = prefetched(partial(sample_batch, demos, training, args), run.progress["step"] + 1)
        for step in run.steps():
            batch = {name: tensor.to(args.device) for name, tensor in next(batches).items()}
            run.log_losses(update(batch))
            if run.due(args.checkpoint_every) or run.due(args.total_steps):
                with torch.random.fork_rng([]):  # or looking would change the training
                    draw_panel(run, agent.augment(batch))
            if run.due(args.eval_every):  # for the curves only: nothing is chosen by them
                for change, error in evaluate(agent, demos, scoring.spread(held_out, 64)).items():
                    run.writer.add_scalar(f"held_out/{change}", error["deviations"], step)

        run.export(RobotPolicy(agent.act, demos))
        if "held_out" not in run.results:  # a finished run keeps its policy, and so its errors
            errors = evaluate(agent, demos, scoring.spread(held_out, 512))
            run.results["held_out"] = {"episodes": demos.episode_names(held_out), "errors": errors}
            if args.mask:
                draw_masks(run, agent, held_out if len(held_out) else training)
        run.write_results()
        if args.env:
            policy = torch.export.load(run.dir / "policy.pt2").module()
            play = partial(rig.score, partial(controller, policy, args.chunk), demos, args.env)
            for mode in args.eval_modes or ():
                run.report(mode, play(mode, args.seed, args.eval_episodes, run.dir / f"{mode}.mp4"))
        print(scoring.tables(run.results["held_out"], run.results["eval"], run.results["caveats"]))


@torch.no_grad()
def evaluate(agent: EagleAct, demos: Demonstrations, steps: np.ndarray) -> dict[str, Any]:
    """The mean absolute error of these steps' chunks, under each visual change."""
    args, act = agent.args, agent.act.eval()

    def predict(*inputs: np.ndarray) -> np.ndarray:
        frames, state = (torch.from_numpy(each).to(args.device) for each in inputs)
        return act.predict(frames, state).cpu().numpy()

    mean, deviation = act.action_scale.mean.cpu().numpy(), act.action_scale.deviation.cpu().numpy()
    return scoring.action_errors(predict, demos, steps, args.batch_size, mean, deviation)


def controller(policy: nn.Module, length: int) -> rig.Controller:
    """One episode's control loop: a chunk at every step, and temporal ensembling."""
    chunks: deque[np.ndarray] = deque(maxlen=length)

    @torch.no_grad()
    def control(frames: list[np.ndarray], joints: np.ndarray) -> np.ndarray:
        views = [torch.from_numpy(frame)[None] for frame in frames]
        chunks.appendleft(policy(views, torch.from_numpy(joints)[None])[0].numpy())
        votes = [chunk[age] for age, chunk in enumerate(chunks)]  # what each says of this step
        weights = np.exp(0.01 * np.arange(len(votes)))  # the oldest weighs the most
        return np.average(votes, axis=0, weights=weights).astype(np.float32)

    return control


# --------------------------------------- ACT and its ResNet ---------------------------------------


class ACT(nn.Module):
    def __init__(self, state: np.ndarray, action: np.ndarray, args: Args) -> None:
        super().__init__()
        self.state_scale = StateScale(state)
        self.action_scale = Scale(action)
        self.backbone = ResNet(args.backbone, FrozenNorm if args.weights else nn.BatchNorm2d)
        if args.weights:
            load_resnet(self.backbone, args.weights.replace("BACKBONE", args.backbone))
        sizes = self.backbone.channels, state.shape[1], action.shape[1]
        self.transformer = ChunkTransformer(*sizes, args)
        self.mean = nn.Buffer(torch.tensor([0.485, 0.456, 0.406])[:, None, None])  # ImageNet's
        self.deviation = nn.Buffer(torch.tensor([0.229, 0.224, 0.225])[:, None, None])

    def forward(self, images: Tensor, state: Tensor, latent: Tensor) -> Tensor:
        """From images in [0, 1] and a standardised state. One ResNet reads every camera."""
        features = self.backbone((images.flatten(0, 1) - self.mean) / self.deviation)
        return self.transformer(features.unflatten(0, images.shape[:2]), state, latent).float()

    def predict(self, frames: Tensor, state: Tensor) -> Tensor:
        """From frames in [0, 255] and joints to a chunk, in the robot's units."""
        latent = state.new_zeros(state.shape[0], LATENT_DIM)  # the prior's mean
        chunk = self(frames / 255, self.state_scale(state), latent)
        return chunk * self.action_scale.deviation + self.action_scale.mean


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
        return self.head(tokens[:, 0]).float().chunk(2, dim=1)


class Layer(nn.Module):
    """DETR's: positions are added to queries and keys but not to values, and norms come last."""

    def __init__(self, args: Args, cross: bool = False) -> None:
        super().__init__()
        width, wide = args.hidden_dim, args.feedforward_dim
        attention = partial(nn.MultiheadAttention, width, args.heads, args.dropout)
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
        self.still = np.flatnonzero(low == high).tolist()

    def forward(self, values: Tensor) -> Tensor:
        return super().forward(values.clamp(self.low, self.high))


class RobotPolicy(nn.Module):
    """What is exported: it takes each camera's raw frames, uint8 RGB (B, H, W, 3), in a list."""

    def __init__(self, act: ACT, demos: Demonstrations) -> None:
        super().__init__()
        self.act, self.boxes, self.size = act, demos.boxes, demos.size

    def forward(self, frames: list[Tensor], state: Tensor) -> Tensor:
        views = []
        for frame, (left, top, right, bottom) in zip(frames, self.boxes, strict=True):
            crop = frame[:, top:bottom, left:right].permute(0, 3, 1, 2)
            views.append(resized(crop.float(), self.size))
        return self.act.predict(torch.stack(views, dim=1), state)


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


class MaskModel(nn.Module):
    """The four networks of Figure 2. They see single frames, and features have half their side."""

    def __init__(self, size: int, action_dim: int, width: int) -> None:
        super().__init__()
        self.encoder = nn.Sequential(  # f_e
            PaddedConv(3, width, 4, 2), nn.ReLU(), nn.Conv2d(width, width, 1), nn.ReLU()
        )
        self.attention = Attention(width)  # f_a
        self.decoder = nn.Sequential(  # f_d
            nn.Conv2d(width, width, 1), nn.ReLU(), PaddedConv(width, 12, 3), nn.PixelShuffle(2)
        )
        features = nn.Conv2d(2 * width, width, 4, 4), nn.ReLU(), nn.Flatten()
        head = mlp(width * (size // 8) ** 2, 128, action_dim)
        self.control = nn.Sequential(*features, head)  # f_ctl

    def encode(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        """Each frame's features z and its mask m."""
        z = self.encoder((frames - 0.5).contiguous(memory_format=torch.channels_last))
        return z, self.attention(z)

    def forward(self, frames: Tensor) -> Tensor:
        """Each frame's mask, at the frame's size."""
        return F.interpolate(self.encode(frames)[1], scale_factor=2, mode="bilinear")


class Attention(nn.Module):
    """A CBAM block (Woo et al. 2018): a gate on channels, then one on places, which is the mask."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.channel = nn.Sequential(nn.Linear(channels, 8), nn.ReLU(), nn.Linear(8, channels))
        self.spatial = PaddedConv(2, 1, 7)
        self.norm = nn.BatchNorm2d(1)
        nn.init.constant_(self.norm.bias, -3.0)  # nearly shut: a place has to earn its way in

    def forward(self, z: Tensor) -> Tensor:
        """(B, C, h, w) -> (B, 1, h, w)."""
        channel_gate = (self.channel(z.mean((2, 3))) + self.channel(z.amax((2, 3)))).sigmoid()
        z = z * channel_gate[..., None, None]
        peak = z.max(1).values  # compiled in bfloat16, amax would lose its gradient to rounding
        logits = self.spatial(torch.stack([peak, z.mean(1)], dim=1))
        return self.norm(logits.float()).sigmoid()


class PaddedConv(nn.Conv2d):
    """The edge repeats. With zeros the border looks special, and the mask lights it."""

    def forward(self, images: Tensor) -> Tensor:
        return super().forward(pad(images, (self.kernel_size[0] - 1) // 2))


def pad(images: Tensor, reach: int) -> Tensor:
    for dim in 2, 3:  # torch's "replicate" does not compile in channels-last on a CPU
        first, last = images.narrow(dim, 0, 1), images.narrow(dim, -1, 1)
        images = torch.cat([*[first] * reach, images, *[last] * reach], dim)
    return images


def mlp(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    layers = nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, hidden), nn.ReLU()
    return nn.Sequential(*layers, nn.Linear(hidden, outputs))


# ----------------------------------- Augmentations and batches ------------------------------------


def random_overlay(frames: Tensor, pictures: Tensor, alpha: Tensor | float) -> Tensor:
    """Each stack of frames, (B, K, 3, H, W), is blended with one picture."""
    drawn = torch.randint(len(pictures), (len(frames), 1), device=frames.device)
    return frames.lerp(pictures[drawn] / 255, alpha)


def random_conv(frames: Tensor) -> Tensor:
    """Each stack passes through its own random 3×3 convolution and a sigmoid (Lee et al. 2020)."""
    kernels = torch.randn(3 * len(frames), 3, 3, 3, device=frames.device)
    grouped = frames.transpose(0, 1).flatten(1, 2)  # (K, 3B, H, W)
    mixed = F.conv2d(pad(grouped, 1), kernels, groups=len(frames))
    return mixed.unflatten(1, (-1, 3)).transpose(0, 1).sigmoid()


def resized(images: Tensor, size: int) -> Tensor:
    if images.shape[2:] == (size, size):
        return images
    return F.interpolate(images, (size, size), mode="bilinear", antialias=True)


def sample_batch(demos: Demonstrations, among: np.ndarray, args: Args, step: int) -> Tensors:
    """It depends only on the seed and the update's number, so it can be made ahead of time."""
    drawn = np.random.default_rng([args.seed, step]).choice(among, args.batch_size)
    chunk, inside = demos.chunks(drawn, args.chunk)
    batch = dict(frames=demos.frames(drawn), state=demos.state[drawn], chunk=chunk, inside=inside)
    if args.mask:
        sources = drawn[: args.mask_batch_size]
        targets = np.minimum(sources + args.mask_gap, demos.ends[sources] - 1)
        batch["next_frames"] = demos.frames(targets)
    progress = step / args.total_steps
    warmup = min(progress / 0.05, 1)  # a transformer whose norms come last needs it at a high rate
    lr_factor = warmup * (1 + math.cos(math.pi * progress)) / 2 if args.lr_decay else 1.0
    schedules = {"alpha": 0.4 + 0.5 * progress, "lr_factor": lr_factor}  # α is Table 6's
    return {name: torch.as_tensor(value) for name, value in (batch | schedules).items()}


# ------------------------ Housekeeping: no part of the method is below here -----------------------

NAME = Path(__file__).stem
CODE = origins.code_fingerprint(__file__)  # without comments and layout
FORMAT = 2  # of the files in a run's folder
# What may change when a run goes on. Of a path, the content that it leads to counts instead.
FREE = {"device", "compile", "bf16", "track", "checkpoint_every", "eval_every", "eval_modes"}
FREE |= {"eval_episodes", "run_dir", "data", "env", "overlay_dir", "overlay"}
RANGES = {  # a flag that is not listed may be any number
    "total_steps batch_size chunk hidden_dim feedforward_dim heads layers mask_gap": (1, 2**31),
    "mask_batch_size mask_channels overlay_count checkpoint_every eval_episodes": (1, 2**31),
    "seed kl_weight lam lam_scale beta eval_every": (0, 2**31),
    "image_size": (48, 2**31),
    "mask_size": (16, 1024),
    "dropout held_out": (0, 1),
    "lr backbone_lr mask_lr": (1e-9, 1),
}


def open_data(args: Args) -> Demonstrations:
    if args.data is None:
        raise UserError("Give the demonstrations with --data. `fovea record` makes simulated ones.")
    parts = args.cameras, args.crops, args.state_keys, args.action_keys, args.skip_episodes
    return open_demos(args.data, args.image_size, *parts, args.bgr)


def load_pictures(run: "Run", size: int, needed: bool = True) -> Tensor:
    args = run.args
    if not needed:
        if args.overlay_dir:
            raise UserError("This run overlays no pictures. Leave out --overlay-dir.")
        return torch.empty(0)
    pictures, source = envs.load_pictures(args.overlay_dir, args.overlay_count, size, args.seed)
    run.config |= source
    return torch.from_numpy(pictures).to(args.device)


def draw_panel(run: "Run", views: tuple[Tensor, ...]) -> None:
    rows = [view[:8].flatten(1, 2).cpu().numpy() for view in views]
    run.writer.add_image("panel", panels.write(run.dir / "panel.png", rows), run.progress["step"])


def draw_masks(run: "Run", agent: EagleAct, steps: np.ndarray) -> None:
    """For each camera a row of frames, their masks, and what the masks keep."""
    frames = torch.from_numpy(run.demos.frames(scoring.spread(steps, 8))).to(run.args.device)
    rows = []
    for view in (frames / 255).unbind(1):
        mask = agent.mask_of(view)
        rows += [view, mask, view * mask]
    panels.write(run.dir / "masks.png", [row.cpu().numpy() for row in rows])


def adam(network: nn.Module, lr: float, beta1: float = 0.9) -> torch.optim.Optimizer:
    return torch.optim.Adam(network.parameters(), lr, (beta1, 0.999), fused=True, capturable=True)


def decaying_adam(*networks: nn.Module) -> torch.optim.Optimizer:
    """AdamW. Each update sets its rate."""
    trained = [weight for each in networks for weight in each.parameters() if weight.requires_grad]
    return torch.optim.AdamW(trained, weight_decay=1e-4, fused=True, capturable=True)


def descend(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    optimizer.zero_grad()
    loss.backward(inputs=optimizer.param_groups[0]["params"])
    optimizer.step()


def compiled(losses: Callable[..., Any], args: Args) -> Callable[..., Any]:
    return torch.compile(losses, fullgraph=True, dynamic=False) if args.compile else losses


def autocast(args: Args) -> torch.autocast:
    kind = "cuda" if "cuda" in args.device else "cpu"
    return torch.autocast(kind, torch.bfloat16, enabled=args.bf16, cache_enabled=False)


def graphed(update: Callable[[Tensors], Tensors], args: Args) -> Callable[[Tensors], Tensors]:
    """A GPU records the fourth call and replays it, so what changes must come in with the batch."""
    return CudaGraphModule(cast(Any, update), warmup=4) if "cuda" in args.device else update


def for_cpu(policy: nn.Module) -> nn.Module:
    policy = copy.deepcopy(policy).eval().requires_grad_(False)
    return policy.to("cpu", memory_format=torch.contiguous_format)  # type: ignore[call-overload]


def write(path: Path, content: dict[str, Any]) -> None:
    with files.replacing(path) as file:  # an earlier file stays until this one is whole
        if path.suffix == ".json":
            file.write(json.dumps({"format": FORMAT, **content}, indent=1).encode())
        else:
            torch.save({"format": FORMAT, **content}, file)


def read(path: Path) -> dict[str, Any]:
    with files.reading(path):
        content = torch.load(path, "cpu") if path.suffix == ".pt" else json.loads(path.read_bytes())
        if (found := content.pop("format")) != FORMAT:
            fix = f"Run `fovea migrate {path.parent}`" if found < FORMAT else "Upgrade fovea"
            raise UserError(f"{path} has format {found}, and this script reads {FORMAT}. {fix}.")
    return content


def stored_config(folder: Path) -> dict[str, Any]:
    names = {file.name for file in folder.glob("[!.]*") if not file.match(f"*{files.DRAFT}")}
    names -= {"log.txt", "sweep.json", "slurm_job"}  # a sweep's
    if names and "config.json" not in names:
        raise UserError(f"{folder} holds files, and no run. Choose another --run-dir.")
    return read(folder / "config.json") if names else {}


class Run(ExitStack):
    """A run's folder, named for the settings, the code and the inputs that decide a result."""

    def __init__(self, args: Args, demos: Demonstrations) -> None:
        super().__init__()
        self.args, self.demos = args, demos
        self.config = json.loads(json.dumps({"algo": NAME, **asdict(args)}))
        self.config["data_sha1"] = demos.fingerprint
        self.results: dict[str, Any] = {"eval": {}, "caveats": demos.caveats()}
        self.progress: dict[str, Any] = {"step": 0, "seconds": 0.0}
        if args.env:
            rig.check_modes(demos, args.env, args.eval_modes or (), args.device)

    def open(self, args: Args) -> None:
        self.identity = {name: self.config[name] for name in sorted(self.config.keys() - FREE)}
        digest = hashlib.sha1(f"{self.identity}{CODE}".encode()).hexdigest()[:8]
        name = f"{args.preset}_seed{args.seed}_{digest}"
        self.dir = Path(args.run_dir or f"runs/{NAME}/{name}").expanduser()
        self.checkpoint = self.dir / "checkpoint.pt"
        self.callback(files.lock(self.dir, wait=True).release)
        self.finished = (self.dir / "policy.pt2").exists()

        stored: dict[str, Any] = {"code": [], "id": os.urandom(8).hex()} | stored_config(self.dir)
        for name, value in self.identity.items():
            if stored.get(name, value) != value:
                raise UserError(f"{self.dir} has another {name}. Choose another --run-dir.")
        if (self.dir / "results.json").exists():
            old = read(self.dir / "results.json")
            if old["eval"] and old["env"] != args.env:
                raise UserError(f"{self.dir} holds scores on {old['env']}. Add --env {old['env']}.")
            kept = "eval", "earlier", "held_out", "versions", "renderer"
            self.results |= {key: old[key] for key in kept if key in old}
        edited = stored["code"][-1:] != [CODE]
        if self.finished and (edited or not self.checkpoint.exists()):
            fix = "Choose another --run-dir, or give this one to `fovea evaluate`."
            raise UserError(f"{self.dir} holds a policy that this script cannot remake. {fix}")
        for name in stored.keys() & {"device", "compile", "bf16"} if self.finished else ():
            self.config[name] = stored[name]  # these say how the policy was trained
        stored["code"] += [CODE] if edited else []
        self.config = stored | self.config

    def begin(self, **parts: Any) -> None:
        """Loads what it is given from the checkpoint, if there is one."""
        args, self.parts = self.args, parts
        self.open(args)
        if self.checkpoint.exists():
            state = read(self.checkpoint)
            with blaming(f"{self.dir} does not fit {NAME}.py", "Undo the edit, or start anew."):
                for name, part in parts.items():
                    part.load_state_dict(state[name])
            self.progress = state["progress"]
            torch.set_rng_state(state["rng"])
        write(self.dir / "config.json", self.config)
        if args.track:
            about = dict(id=self.config["id"], name=self.dir.name, config=self.config, dir=self.dir)
            about |= dict(project=os.getenv("WANDB_PROJECT", "fovea"), sync_tensorboard=True)
            self.enter_context(import_module("wandb").init(resume="allow", **about))
        step = self.progress["step"]
        print(f"{NAME}: {args.data}, {args.preset}, {args.device}, from step {step}, in {self.dir}")
        print(self.demos)
        self.writer = self.enter_context(SummaryWriter(self.dir, purge_step=step + 1))
        torch.cuda.manual_seed(args.seed << 32 | step)  # or it would draw its first numbers again

    def steps(self) -> Iterator[int]:
        """Counts the remaining updates, and saves when due, at the end and on a signal."""
        progress, total = self.progress, self.args.total_steps
        started = time.monotonic() - progress["seconds"]
        interval = 1 if sys.stderr.isatty() else 30  # a log file gets fewer lines
        bar = tqdm(total=total, initial=progress["step"], unit="update", mininterval=interval)
        with bar, on_signal(STOP.set):
            while progress["step"] < total and not STOP.is_set():
                progress["step"] += 1
                yield progress["step"]
                progress["seconds"] = time.monotonic() - started
                bar.update()
                if self.due(self.args.checkpoint_every):
                    self.save()
            self.save()
        if STOP.is_set():
            STOP.clear()
            raise KeyboardInterrupt

    def due(self, every: int) -> bool:
        return every > 0 and self.progress["step"] % every == 0

    def log_losses(self, losses: Tensors) -> None:
        if self.progress["step"] % 50 == 1:  # seldom, since it waits for the GPU
            for name, loss in losses.items():
                self.writer.add_scalar(f"losses/{name}", loss, self.progress["step"])

    def save(self) -> None:
        if not all(weight.isfinite().all() for weight in self.parts["networks"].parameters()):
            raise UserError("The weights are not finite; the last checkpoint stands. Lower --lr.")
        state = {name: part.state_dict() for name, part in self.parts.items()}
        self.writer.flush()
        write(self.checkpoint, state | {"progress": self.progress, "rng": torch.get_rng_state()})

    def export(self, policy: RobotPolicy) -> None:
        """For the CPU and any batch size, in a file that torch alone can load."""
        if self.finished:
            return
        frames = [torch.zeros(2, *shape, 3, dtype=torch.uint8) for shape in self.demos.shapes]
        inputs = frames, torch.zeros(2, self.demos.state.shape[1])  # a size of 1 would stay fixed
        free = {0: torch.export.Dim.DYNAMIC}
        shapes = [[free] * len(frames), free]
        program = torch.export.export(for_cpu(policy), inputs, dynamic_shapes=shapes)
        for node in program.graph.nodes:  # the rest would tie the file to this checkout
            node.meta = {key: node.meta[key] for key in node.meta if key == "val"}
        about = self.demos.source.task | self.identity | self.demos.description()
        about |= {"format": FORMAT, "input": "frames"}
        with files.replacing(self.dir / "policy.pt2") as file:
            torch.export.save(program, file, extra_files={"fovea.json": json.dumps(about)})

    def report(self, mode: str, score: dict[str, Any]) -> None:
        """Stores a score at once. A different one that it replaces moves to "earlier"."""
        if (old := self.results["eval"].get(mode, score)) != score:
            self.results.setdefault("earlier", []).append({"mode": mode, **old})
        self.results["eval"][mode] = score
        self.results = score["origin"] | self.results
        self.write_results()

    def write_results(self) -> None:
        step = self.progress["step"]
        about = {"steps": step, "updates": step, "seconds": self.progress["seconds"]}
        about |= {"demonstrations": self.demos.description(), "versions": origins.versions()}
        about["action_repeat"] = self.demos.source.task.get("action_repeat")
        write(self.dir / "results.json", self.config | about | self.results)


def prepare(args: Args) -> Args:
    """Before any work: proves the device and the compiler, and seeds torch."""
    with blaming(f"--device {args.device} does not work", "Run `fovea check`, or use the cpu."):
        if args.device != "cpu":
            torch.cuda.set_device(torch.device(args.device).index or 0)
        torch.ones(1, device=args.device).sum().item()
    with blaming("--track cannot start", "Install wandb and log in, or set WANDB_MODE=offline."):
        if args.track:
            import_module("wandb").login()
    try:
        compiled(torch.sin, args)(torch.ones(1, device=args.device))
    except RuntimeError as error:
        print(f"Training without torch.compile, which fails here: {str(error).splitlines()[0]}")
        args = replace(args, compile=False)
    has_bf16 = torch.cpu.get_capabilities().get("avx512_bf16", False)
    if "cuda" in args.device:
        has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
    if getattr(args, "bf16", False) and not has_bf16:
        print(f"Training in float32, since this {args.device} has no bfloat16.")
        args = replace(args, bf16=False)  # type: ignore[call-arg, unused-ignore]
    torch.manual_seed(args.seed)
    torch.set_flush_denormal(True)  # Adam's moments of idle units decay into them, and are slow
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.benchmark = True
    machine.keep_freed_memory()
    return args


def parse_args(argv: list[str] | None = None) -> Args:
    """The command line, over the settings of the run in --run-dir, the preset and the defaults."""
    argv = sys.argv[1:] if argv is None else argv
    given = tyro.cli(Args, args=[word for word in argv if word not in ("-h", "--help")])
    stored = stored_config(Path(given.run_dir).expanduser()) if given.run_dir else {}
    best = "cuda" if torch.cuda.device_count() else "cpu"
    device = best if given.device == "auto" else given.device
    usual = stored.get("preset", "quick" if device == "cpu" else "paper")
    preset = usual if given.preset == "auto" else given.preset

    values = asdict(Args())
    for pattern, row in PRESETS.items():
        if fnmatch.fnmatch(f"{preset} {given.env}", pattern):
            values |= row
    values |= {name: stored[name] for name in values if name in stored}
    values |= {name: tuple(each) or None for name, each in values.items() if type(each) is list}
    args = tyro.cli(Args, args=argv, default=Args(**values))
    check_ranges(args)

    if not args.env:
        return replace(args, preset=preset, device=device, eval_modes=())
    task = envs.find_task(args.env)
    modes = tuple(dict.fromkeys(map(task.mode, args.eval_modes or task.usual_modes())))
    return replace(args, env=task.name, preset=preset, device=device, eval_modes=modes)


def check_ranges(args: Args) -> None:
    ranges = {name: span for names, span in RANGES.items() for name in names.split()}
    for name, (low, high) in ranges.items():
        if not low <= (value := getattr(args, name)) <= high:
            raise UserError(f"--{name.replace('_', '-')} cannot be {value}. Give {low} to {high}.")
    for name, value in asdict(args).items():
        if value in ((), ""):
            raise UserError(f"--{name.replace('_', '-')} is empty. Give it a value.")
    if args.hidden_dim % math.lcm(4, args.heads):
        raise UserError(f"--hidden-dim must be a multiple of 4 and of --heads, {args.heads}.")
    if args.mask_size % 2:
        raise UserError("Give an even --mask-size.")
    if args.eval_modes and not args.env:
        raise UserError("--eval-modes are those of a simulated task. Name it with --env.")
    if args.mask and args.aug == "none":
        print("warning: under --aug none the mask changes nothing. Add --no-mask.", file=sys.stderr)


if __name__ == "__main__":
    if not torch.cuda.device_count():
        machine.cap_memory()  # or the kernel would end an oversized run without a word
    with exiting():
        main(parse_args())
