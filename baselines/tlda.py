"""TLDA: SVEA whose strong augmentation spares the pixels that the policy is sensitive to.

Yuan et al., "Don't Touch What Matters: Task-Aware Lipschitz Data Augmentation for Visual
Reinforcement Learning", 2022. SAC's equations are numbered as in svea.py.

For each observation, it blurs each spot of a grid in turn and sees how far the actor's output
moves. Where it moves more than on average, the pixels stay as they are. The rest is svea.py. The
paper's 144 further passes make it the slowest method here.

    python baselines/tlda.py --env walker_stand    # run it again to resume
    python baselines/tlda.py --env walker_stand --aug overlay

Part 1 is the paper: you can stop after `main`. Part 2 is our additions, and Part 3 housekeeping.
"""

import copy
import functools
import itertools
import json
import math
import os
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import tyro


@dataclass
class Args:
    """TLDA. A flag overrides the preset. Those marked "ours" are not in the paper."""

    # The run
    env: str = "walker_walk"  # task, as listed by `python -m envs list`, or a gymnasium id
    seed: int = 0  # seeds the networks, the episodes and every random draw
    preset: Literal["auto", "paper", "quick", "smoke"] = "auto"  # auto: paper on a GPU, else quick
    device: str = "auto"  # cpu, cuda or cuda:N
    run_dir: str | None = None  # the run's folder; by default under runs/, named for the settings

    # The paper: soft actor-critic, with svea.py's settings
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
    temperature: float = 0.1  # α, the entropy's weight, at first
    temperature_lr: float = 1e-4  # the learning rate of its logarithm
    encoder: Literal["dmcgb", "small"] = "dmcgb"  # small is ours
    conv_layers: int = 4  # of the dmcgb encoder
    feature_dim: int = 50  # width of the projections
    hidden_dim: int = 1024  # width of the layers after them
    fast_render: bool = False  # ours: coarser shapes and shadows, but in the final evaluation

    # The paper: the augmentation, and the map of what it spares
    overlay_dir: str | None = None  # pictures; by default Places365 if downloaded, else generated
    aug: Literal["batch_conv", "conv", "overlay"] = "batch_conv"
    """the strong augmentation. TLDA draws one convolution a batch; conv is SVEA's, one a sample"""
    grid_start: int = 0  # the first row and column that is perturbed
    grid_spacing: int = 7  # pixels from one to the next
    spot_sigma: float = 5.0  # deviation of the blurred spot around each, in pixels

    # Checkpoints, evaluation and speed
    checkpoint_every: int = 10_000  # steps between checkpoints
    eval_every: int = 10_000  # steps between short evaluations; 0 for none
    eval_short_episodes: int = 2  # episodes a mode in a short evaluation
    eval_modes: tuple[str, ...] = ("train", "color_easy", "color_hard", "video_easy", "video_hard")
    """modes to score"""
    eval_episodes: int = 30  # episodes a mode in the final evaluation
    video_dir: str | None = None  # clips for the video modes, in place of the benchmark's
    compile: bool = False  # torch.compile the main losses, with CUDA graphs on a GPU
    bf16: bool = False  # train the policy's convolutions in bfloat16

    # Part 2: faster learning
    n_step: int = 1  # ours: rewards summed before bootstrapping
    layer_norm: bool = False  # ours: LayerNorm in the actor's and the critic's hidden layers
    lr_decay: bool = False  # ours: their learning rate falls along a cosine

    # The view, and logging
    image_size: int | None = None  # side of a frame in pixels; by default the task's
    camera: str | None = None  # a camera's name or number; by default the task's
    track: bool = False  # also log to Weights & Biases


# The defaults above are `paper`. Each row that matches "preset task" applies, from the top down.
PRESETS: dict[str, dict[str, Any]] = {
    "* finger_*": dict(action_repeat=2),
    "* cartpole_*": dict(action_repeat=8),
    "quick *": dict(
        total_steps=30_000, start_steps=500, batch_size=32, lr=7e-4, gamma=0.97, tau=0.05,
        encoder_tau=0.1, temperature_lr=1e-3, encoder="small", feature_dim=64, hidden_dim=256,
        n_step=3, layer_norm=True, lr_decay=True, fast_render=True, checkpoint_every=1000,
        eval_short_episodes=1, eval_episodes=25,
        grid_start=10, grid_spacing=21, spot_sigma=10.0),
    "quick walker_stand": dict(total_steps=20_000),
    "quick walker_walk": dict(total_steps=45_000),
    "quick cartpole_*": dict(total_steps=24_000, gamma=0.95, n_step=2),
    "smoke *": dict(
        total_steps=30, action_repeat=100, start_steps=8, batch_size=4, encoder="small",
        hidden_dim=32, fast_render=True, checkpoint_every=12, eval_every=20, eval_short_episodes=1,
        eval_modes=("train", "color_hard", "video_hard"), eval_episodes=1,
        grid_spacing=42),
    "* rmdb_*": dict(action_repeat=1, frame_stack=1,
                     eval_modes=("train", "test1", "test2", "test3", "test4", "test5")),
    "* dogb_*": dict(action_repeat=1, frame_stack=1, buffer_size=100_000,
                     eval_modes=("train", "backgrounds", "scenarios")),
    "* *:*": dict(action_repeat=1),  # a gymnasium environment
    "quick dogb_*": dict(action_repeat=4),
    "smoke rmdb_*": dict(action_repeat=5, eval_modes=("train", "test1")),
    "smoke dogb_*": dict(action_repeat=50),
}  # fmt: skip

try:
    from envs import UserError, flags
except ImportError as error:
    raise SystemExit(f"error: {error}. Install fovea, or rename your own `envs`.") from None

SCRIPT = flags.Script(__file__, Args, PRESETS)
if __name__ == "__main__" and {"-h", "--help"} & set(sys.argv):
    tyro.cli(Args, default=SCRIPT.help_values())  # before the seconds that importing torch takes

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.export import Dim
from torch.optim import Optimizer
from torch.utils.tensorboard import SummaryWriter

import envs
from envs import Overlays, episodes, files, gpu, limits, panels
from envs.episodes import Episode
from envs.files import FORMAT
from envs.folders import Folder
from envs.limits import check_learner
from envs.data.overlays import overlay_source, warn_of_skipped
from envs.scores import report
from envs.stopping import STOP, exiting, on_stop_signals

Tensors = dict[str, Tensor]

# ======================================= Part 1: the paper ========================================
# Images are (B, 3 * frames, H, W) in [0, 1]. A mask is (B, 1, H, W), and serves a whole stack.


@torch.no_grad()
def sensitivity(policy: Callable[[Tensor], Tensor], obs: Tensor, spots: Tensor) -> Tensor:
    """K, (B, rows, columns): how far the policy's output moves when each spot is blurred."""
    weights = spots.flatten(0, 1)[:, None].expand(-1, *obs.shape[1:])
    weights = weights.contiguous(memory_format=torch.channels_last)  # the convolutions' layout
    obs = obs.contiguous(memory_format=torch.channels_last)
    change = blurred(obs).contiguous(memory_format=torch.channels_last) - obs
    pairs = zip(obs.split(1), change.split(1), strict=True)  # one at a time stays in the cache
    moved = torch.stack([policy(each.addcmul(blur, weights)) for each, blur in pairs])
    return ((moved - policy(obs)[:, None]).square().sum(dim=2) / 2).unflatten(1, spots.shape[:2])


def spared(sensitivities: Tensor, size: int) -> Tensor:
    """M: where the policy is more sensitive than it is on average over that observation."""
    enlarged = F.interpolate(sensitivities[:, None], size, mode="bilinear")
    return (enlarged > enlarged.mean((2, 3), keepdim=True)).float()


def stream_loss(q: Tensor, target: Tensor) -> Tensor:
    """Eq. 5 and 10: both heads' squared errors, averaged over the streams. q is (streams, B, 2)."""
    return (q - target[:, None]).square().sum(dim=2).mean()


def soft_target(
    reward: Tensor, discount: Tensor, next_q: Tensor, next_log_prob: Tensor, alpha: Tensor
) -> Tensor:
    """Eq. 7 and 8: the reward plus the next state's soft value, by the smaller target head."""
    return reward + discount * (next_q.amin(dim=1) - alpha * next_log_prob)


def soft_actor_loss(q: Tensor, log_prob: Tensor, alpha: Tensor) -> Tensor:
    """Eq. 9."""
    return (alpha * log_prob - q.amin(dim=1)).mean()


def temperature_loss(alpha: Tensor, log_prob: Tensor, action_dim: int) -> Tensor:
    """Raises the temperature while the entropy is below its target, -action_dim."""
    return (alpha * (action_dim - log_prob.detach())).mean()


class PaperSAC(nn.Module):
    def __init__(self, size: int, action_dim: int, args: Args, overlays: Any = None) -> None:
        super().__init__()
        self.args = args
        self.overlays = overlays
        self.spots = nn.Buffer(gaussian_spots(size, args), persistent=False)
        self.critic, self.actor = critic_and_actor(size, action_dim, args)
        self.target = copy.deepcopy(self.critic).requires_grad_(False)
        self.log_alpha = nn.ParameterList([torch.tensor(math.log(args.temperature))])
        self.to(args.device)
        self.optimizers = {"critic": adam(self.critic, args.lr), "actor": adam(self.actor, args.lr)}
        self.optimizers["temperature"] = adam(self.log_alpha, args.temperature_lr, beta1=0.5)
        self.losses = {"critic": compiled(self.critic_losses, args)}
        self.losses["actor"] = compiled(self.actor_losses, args)

    def learn(self, replay: "Replay", step: int) -> tuple[Tensors, tuple[Tensor, ...]]:
        """One update. Returns the metrics, and the views for panel.png."""
        args = self.args
        batch = shifted_batch(replay, args.batch_size, args.frame_stack, args.n_step, args.gamma)
        pool = current_pool(self.overlays, step * args.batch_size, args.device)
        obs = batch["obs"]
        mask = self.mask_of(obs)
        if args.aug == "overlay":
            strong = random_overlay(obs, pool)
        else:
            strong = batch_conv(obs) if args.aug == "batch_conv" else random_conv(obs)
        strong = torch.lerp(strong, obs, mask)
        return self.update(batch, strong, step), (obs, mask, strong)

    def mask_of(self, obs: Tensor) -> Tensor:
        def raw_output(images: Tensor) -> Tensor:  # the mean and the deviation, before any tanh
            return nn.Sequential(self.critic.convs, *self.actor.children())(images)

        return spared(sensitivity(raw_output, obs, self.spots), obs.shape[-1])

    def shown_mask(self, pixels: Tensor) -> Tensor:
        return self.mask_of(to_unit(pixels))

    def update(self, batch: Tensors, strong: Tensor | None, number: int) -> Tensors:
        """`strong` is the augmented stream. Actor, α and target move at every second update."""
        streams = [batch["obs"]] if strong is None else [batch["obs"], strong]
        metrics = self.losses["critic"](batch, streams)
        descend(self.optimizers["critic"], metrics["losses/critic"])
        if number % 2 == 0:
            metrics |= self.losses["actor"](batch["obs"])
            both = metrics["losses/actor"] + metrics["losses/temperature"]  # they share no weights
            descend(self.optimizers["actor"], both, self.optimizers["temperature"])
            soft_update(self.target.convs, self.critic.convs, self.args.encoder_tau)
            soft_update(self.target.projection, self.critic.projection, self.args.encoder_tau)
            soft_update(self.target.heads, self.critic.heads, self.args.tau)
        return metrics

    def critic_losses(self, batch: Tensors, streams: list[Tensor]) -> Tensors:
        with torch.no_grad():  # the target never sees a strong augmentation
            action, log_prob = squashed_gaussian(*self.actor(self.critic.convs(batch["next_obs"])))
            next_q = self.target(batch["next_obs"], action)
            discount = self.args.gamma ** batch.get("steps", 1) * ~batch["terminated"]
            alpha = self.log_alpha[0].exp()
            target = soft_target(batch["reward"], discount, next_q, log_prob, alpha)
        q = torch.stack([self.critic(images, batch["action"]) for images in streams])
        return {"losses/critic": stream_loss(q, target), "charts/target_q": target.mean()}

    def actor_losses(self, obs: Tensor) -> Tensors:
        with torch.no_grad():  # the actor's gradient stops at the convolutions
            features = self.critic.convs(obs)
        action, log_prob = squashed_gaussian(*self.actor(features))
        q = self.critic.from_features(features, action)
        alpha = self.log_alpha[0].exp()
        return {
            "losses/actor": soft_actor_loss(q, log_prob, alpha.detach()),
            "losses/temperature": temperature_loss(alpha, log_prob, action.shape[1]),
            "charts/temperature": alpha,
            "charts/entropy": -log_prob.mean(),
        }

    def explore(self, pixels: Tensor) -> Tensor:
        return squashed_gaussian(*self.actor(self.critic.convs(to_unit(pixels))))[0]


def main(args: Args) -> None:
    args = prepare(check_learner(args))
    env = episodes.training_env(args)
    pixels = env.reset()[0]["pixels"]
    no_action = np.zeros_like(env.action_space.sample())
    overlays = overlay_source(args, pixels.shape[-1]) if args.aug == "overlay" else None
    agent = SAC(pixels.shape[-1], len(no_action), args, overlays)  # PaperSAC, with Part 2
    policy = MeanPolicy(agent.critic.convs, agent.actor)
    outcome = dict(action=no_action, reward=np.float32(0), terminated=False)
    replay = Replay(args, frame=pixels[-3:], **outcome)
    episode = Episode(env)
    parts = {"networks": agent, **agent.optimizers, "episode": episode}
    run = Run(args, parts, replay, overlay=overlays)

    def store(**outcome: Any) -> None:
        replay.add(episode.age, frame=episode.frame, **outcome)

    for step in run.steps():
        for number in updates_due(run):  # one for each step taken, once the random steps are over
            metrics, views = agent.learn(replay, number)
            draw_panel(run, *views)
            run.log_update(metrics)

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


# -------------------------------------------- Networks --------------------------------------------


def critic_and_actor(size: int, action_dim: int, args: Args) -> tuple["PixelCritic", nn.Module]:
    critic = PixelCritic(size, action_dim, args)
    actor = GaussianActor(critic.features, action_dim, args)
    critic.apply(orthogonal_init)
    actor.apply(orthogonal_init)
    if args.encoder == "dmcgb":
        critic.convs.apply(delta_orthogonal_init)
    if args.encoder in ("dmcgb", "small"):
        to_device(critic.convs, args.device)
    return critic, actor


class PixelCritic(nn.Module):
    """Owns the convolutions, which the actor's loss does not train."""

    def __init__(self, size: int, action_dim: int, args: Args) -> None:
        super().__init__()
        self.convs, self.features = convolutions(size, args)
        self.projection = projection(self.features, args.feature_dim)
        inputs = args.feature_dim + action_dim
        self.heads = nn.ModuleList(sac_head(inputs, 1, args) for _ in range(2))

    def forward(self, images: Tensor, action: Tensor) -> Tensor:
        return self.from_features(self.convs(images), action)

    def from_features(self, features: Tensor, action: Tensor) -> Tensor:
        inputs = torch.cat([self.projection(features), action], dim=1)
        return torch.cat([head(inputs) for head in self.heads], dim=1)  # (B, 2)


class GaussianActor(nn.Module):
    def __init__(self, inputs: int, action_dim: int, args: Args) -> None:
        super().__init__()
        self.projection = projection(inputs, args.feature_dim)
        self.head = sac_head(args.feature_dim, 2 * action_dim, args)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """The mean, and the logarithm of the deviation, which lies in [-10, 2]."""
        mean, raw = self.head(self.projection(features)).chunk(2, dim=1)
        return mean, -10 + 6 * (raw.tanh() + 1)


def squashed_gaussian(mean: Tensor, log_std: Tensor) -> tuple[Tensor, Tensor]:
    """A reparameterised draw of tanh(N(mean, std²)), and its log-probability."""
    noise = torch.randn_like(mean)
    action = (mean + noise * log_std.exp()).tanh()
    log_density = -noise.square() / 2 - log_std - math.log(2 * math.pi) / 2
    log_slope = (F.relu(1 - action.square()) + 1e-6).log()  # of the tanh
    return action, (log_density - log_slope).sum(dim=1)


class MeanPolicy(nn.Module):
    """What is evaluated and exported: pixels in [0, 255] to the tanh of the actor's mean."""

    def __init__(self, convs: nn.Module, actor: nn.Module) -> None:
        super().__init__()
        self.convs = convs
        self.actor = actor

    def forward(self, pixels: Tensor) -> Tensor:
        return self.actor(self.convs(to_unit(pixels)))[0].tanh()


def convolutions(size: int, args: Args) -> tuple[nn.Module, int]:
    """DMC-GB's layers, with no ReLU after the last, and their number of outputs."""
    if args.encoder == "small":
        side = ((size - 1) // 3 - 1) // 2 - 2
        return SmallEncoder(args.frame_stack, args.bf16), 32 * side**2
    side = (size - 1) // 2 - 2 * (args.conv_layers - 1)
    if side < 1:
        raise UserError(f"Nothing is left of {size} px after the encoder. Lower --conv-layers.")
    layers: list[nn.Module] = [nn.Conv2d(3 * args.frame_stack, 32, 3, stride=2)]
    for _ in range(args.conv_layers - 1):
        layers += [nn.ReLU(inplace=True), nn.Conv2d(32, 32, 3)]
    return Convolutions(*layers, nn.Flatten(), bf16=args.bf16), 32 * side**2


def projection(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, outputs), nn.LayerNorm(outputs), nn.Tanh())


def sac_head(inputs: int, outputs: int, args: Args) -> nn.Sequential:
    layers = mlp(inputs, args.hidden_dim, outputs)
    return with_layer_norm(layers, args.hidden_dim) if args.layer_norm else layers


def mlp(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    layers = nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, hidden), nn.ReLU()
    return nn.Sequential(*layers, nn.Linear(hidden, outputs))


def orthogonal_init(layer: nn.Module) -> None:
    if isinstance(layer, nn.Linear | nn.Conv2d):
        nn.init.orthogonal_(layer.weight, gain=1 if isinstance(layer, nn.Linear) else math.sqrt(2))
        if layer.bias is not None:
            nn.init.zeros_(layer.bias)


def delta_orthogonal_init(layer: nn.Module) -> None:
    """A convolution starts as an orthogonal map of its centre tap, so eleven can be trained."""
    if isinstance(layer, nn.Conv2d):
        nn.init.orthogonal_(nn.init.zeros_(layer.weight)[:, :, 1, 1], gain=math.sqrt(2))


def adam(network: nn.Module, lr: float, beta1: float = 0.9) -> Optimizer:
    return torch.optim.Adam(network.parameters(), lr, betas=(beta1, 0.999), fused=True)


def descend(optimizer: Optimizer, loss: Tensor, *others: Optimizer) -> None:
    """One gradient step. Gradients are computed for the optimisers' own parameters only."""
    optimizers = optimizer, *others
    for each in optimizers:
        each.zero_grad()
    loss.backward(inputs=[p for each in optimizers for p in each.param_groups[0]["params"]])
    for each in optimizers:
        each.step()


@torch.no_grad()
def soft_update(target: nn.Module, online: nn.Module, tau: float) -> None:
    torch._foreach_lerp_(list(target.parameters()), list(online.parameters()), tau)


# ----------------------------------------- Augmentations ------------------------------------------
# Parameters are drawn for each sample, but in `batch_conv`, and shared by its frames.


def to_unit(pixels: Tensor) -> Tensor:
    return pixels / 255


def by_frame(images: Tensor) -> Tensor:
    return images.unflatten(1, (-1, 3))  # (B, frames, 3, H, W)


def random_offsets(batch_size: int, device: torch.device) -> Tensor:
    return torch.randint(-4, 5, (batch_size, 2), device=device)


def shift(images: Tensor, offsets: Tensor, reach: int | None = None) -> Tensor:
    """Moves each sample's window by its (row, column) offset, at most `reach`. The edge repeats."""
    size = images.shape[-1]
    reach = size if reach is None else reach
    top, left = (offsets.clamp(-reach, reach) + reach).T
    padded = F.pad(images, (reach,) * 4, mode="replicate")
    # Whole lines are copied, which is four times faster on a CPU than indexing each pixel.
    lines = torch.arange(padded[..., 0].numel(), device=images.device).view(padded.shape[:3])
    starts = (lines[..., :size] + top[:, None, None]) * padded.shape[3] + left[:, None, None]
    return padded.flatten().unfold(0, size, 1).index_select(0, starts.flatten()).view(images.shape)


def gaussian(distances: Tensor, sigma: float) -> Tensor:
    return (-distances.square() / (2 * sigma**2)).exp()


def blurred(images: Tensor) -> Tensor:
    """A Gaussian of 3 px over 13 × 13, with black beyond the edges."""
    places = torch.arange(images.shape[-1], device=images.device)
    distances = places[:, None] - places
    weights = gaussian(distances, 3) * (distances.abs() <= 6)
    weights = weights / weights.sum(dim=1).max()
    return weights @ images @ weights


def gaussian_spots(size: int, args: Args) -> Tensor:
    """G, (rows, columns, H, W): a small cross at each centre, smoothed, with a peak of 1."""
    if args.grid_start + args.grid_spacing >= size:
        raise UserError(f"One spot makes no map of {size} px. Lower --grid-spacing.")
    places = torch.arange(size)
    # Row k is a point at k, smoothed, with its mirror images in both edges.
    images = places, -1 - places, 2 * size - 1 - places
    points = torch.stack([gaussian(each[:, None] - places, args.spot_sigma) for each in images])
    points = F.pad(points.sum(dim=0), (0, 0, 1, 1))  # a cross may reach over the edge
    centres = places[args.grid_start :: args.grid_spacing] + 1
    middle, sides = points[centres], points[centres - 1] + points[centres + 1]
    spots = torch.einsum("ih,jw->ijhw", middle + sides, middle)
    spots += torch.einsum("ih,jw->ijhw", middle, sides)
    return spots / spots.amax((2, 3), keepdim=True)


def batch_conv(images: Tensor) -> Tensor:
    """The whole batch passes through one random 3×3 convolution and a sigmoid."""
    kernel = torch.randn(3, 3, 3, 3, device=images.device)
    frames = by_frame(images).flatten(0, 1)
    padded = F.pad(frames, (1, 1, 1, 1), mode="replicate")
    return F.conv2d(padded, kernel).sigmoid().reshape(images.shape)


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


def random_overlay(images: Tensor, pool: Tensor) -> Tensor:
    """An even blend of each stack with one picture from the uint8 pool."""
    drawn = torch.randint(len(pool), (len(images),), device=pool.device)
    pictures = to_unit(pool.index_select(0, drawn))
    return by_frame(images).lerp(pictures[:, None], 0.5).flatten(1, 2)


def current_pool(overlays: Overlays | None, samples: int, device: str) -> Tensor:
    """The pictures to overlay, uint8 (N, 3, H, W). They are replaced after every 16,000 samples."""
    return on_device(overlays, samples // 16_000, device) if overlays else torch.empty(0)


@functools.lru_cache(1)
def on_device(overlays: Overlays, index: int, device: str) -> Tensor:
    return upload(torch.from_numpy(overlays.pool(index)), torch.device(device))


# --------------------------------------------- Replay ---------------------------------------------


def shifted_batch(
    replay: "Replay", batch_size: int, frame_stack: int, n_step: int = 1, gamma: float = 1
) -> Tensors:
    """Transitions, whose two observations each have their own random shift."""
    rows = replay.sample(batch_size, frame_stack)
    steps, reward = look_ahead(replay, rows, n_step, gamma)  # one step, in plain SAC
    stacks = replay.stacks(rows, frame_stack)
    obs = replay.get("frame", stacks).flatten(1, 2)
    next_obs = replay.get("frame", replay.stacks(rows + steps, frame_stack)).flatten(1, 2)
    offsets, next_offsets = random_offsets(2 * batch_size, replay.device).chunk(2)
    return {
        "stacks": stacks,
        "offsets": offsets,
        "obs": to_unit(shift(obs, offsets, reach=4)),
        "next_obs": to_unit(shift(next_obs, next_offsets, reach=4)),
        "action": replay.get("action", rows + 1),
        "reward": reward,
        "terminated": replay.get("terminated", rows + steps),
        "steps": upload(steps, replay.device),
    }


class Replay:
    """A ring with a row for each observation: its newest frame, and the action that led to it.

    Rows are numbered from the start of the run. A row's age is its step within its episode, so
    rows r and r + 1 are a transition if r + 1 has an age above 0. The examples give the columns'
    names, shapes and types.
    """

    PIECE = 1000  # rows to a file, at most

    def __init__(self, args: Args, **examples: Any) -> None:
        row = {name: torch.as_tensor(example) for name, example in examples.items()}
        resets = args.total_steps // 10 + 16  # they take rows too
        self.capacity = min(args.buffer_size, args.total_steps + resets)
        self.count = 0
        self.saved = 0
        self.nbytes = self.capacity * (4 + sum(value.nbytes for value in row.values()))
        self.device = home = torch.device(args.device)
        if home.type != "cuda" or self.nbytes > 0.7 * torch.cuda.mem_get_info(home)[0]:
            limits.check_replay(self.capacity, self.nbytes)
            home = torch.device("cpu")
        self.columns = {
            name: value.new_empty(self.capacity, *value.shape, device=home)
            for name, value in row.items()
        }
        # Ages stay on the host, so that sampling does not wait for the GPU.
        self.columns["age"] = torch.zeros(self.capacity, dtype=torch.int32)

    def add(self, age: int, **row: Any) -> None:
        row["age"] = age
        for name, column in self.columns.items():
            column[self.count % self.capacity] = torch.as_tensor(row.get(name, 0))
        self.count += 1

    def age(self, rows: Tensor) -> Tensor:
        return self.columns["age"][rows % self.capacity]

    def get(self, name: str, rows: Tensor) -> Tensor:
        column = self.columns[name]
        places = rows.clamp(max=self.count - 1).flatten() % self.capacity
        values = column.index_select(0, upload(places, column.device))
        return upload(values, self.device).unflatten(0, rows.shape)

    def sample(self, batch_size: int, frame_stack: int = 1) -> Tensor:
        """Rows that begin a transition and whose earlier frames are still in the ring."""
        oldest = max(0, self.count - self.capacity)
        rows = torch.empty(0, dtype=torch.long)
        while len(rows) < batch_size:
            drawn = torch.randint(oldest, self.count - 1, (2 * batch_size,))
            whole = drawn - self.age(drawn).clamp(max=frame_stack - 1) >= oldest
            rows = torch.cat([rows, drawn[whole & (self.age(drawn + 1) > 0)]])
        return rows[:batch_size]

    def stacks(self, rows: Tensor, frame_stack: int) -> Tensor:
        """The rows of each observation's frames, oldest first. An episode's first one repeats."""
        return rows[:, None] - torch.arange(frame_stack).flip(0).minimum(self.age(rows)[:, None])

    def save(self, folder: Path) -> int:
        """Writes the new rows to new files, so that the last checkpoint's stay untouched."""
        folder.mkdir(exist_ok=True)
        for start in range(max(self.saved, self.count - self.capacity), self.count, self.PIECE):
            places = torch.arange(start, min(start + self.PIECE, self.count)) % self.capacity
            piece = {name: column[places] for name, column in self.columns.items()}
            write_file(folder / f"{start}.pt", {"format": FORMAT, "columns": piece})
        self.saved = self.count
        return self.count

    def prune(self, folder: Path) -> None:
        """Deletes the files of rows that have left the ring, or came after the last checkpoint."""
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
            raise UserError(f"{folder} lacks rows from row {filled}. Restore it, or start anew.")


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """The host does not wait for a copy to the GPU that starts from pinned memory."""
    if tensor.is_cpu and device.type == "cuda":
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)


# ------------------------------------------- Evaluation -------------------------------------------


@torch.no_grad()
def act(policy: Callable[[Tensor], Tensor], obs: np.ndarray, device: str) -> np.ndarray:
    return policy(torch.as_tensor(obs, device=device)[None])[0].cpu().numpy()


def short_evaluation(run: "Run", policy: nn.Module) -> None:
    episodes.log_evaluation(run, lambda obs: act(policy, obs["pixels"], run.args.device))


def final_evaluation(
    run: "Run", policy: nn.Module, pixels: np.ndarray, overlays: Overlays | None, **notes: Any
) -> None:
    """Exports the last policy and scores that file, on one CPU thread as `fovea evaluate` does."""
    args = run.args
    run.export("policy.pt2", policy, pixels, input="pixels", **episodes.view_of(args))
    exported = read_file(run.dir / "policy.pt2")["program"].module()

    def see_and_act(obs: dict[str, np.ndarray]) -> np.ndarray:
        return act(exported, obs["pixels"], "cpu")

    def score(mode: str) -> dict[str, Any]:
        film = run.dir / f"{mode}.mp4"
        return episodes.evaluate(see_and_act, args, mode, args.eval_episodes, film)

    warn_of_skipped(overlays)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    report(run, score, renderer=envs.renderer_of(args.env), **notes)
    torch.set_num_threads(threads)


def draw_panel(run: "Run", *views: Tensor) -> None:
    """Now and then, a row for each view, images or masks: the newest frame of eight samples."""
    if run.updates % max(run.args.total_steps // 20, 1) == 0 and run.step > run.logged:
        panel = panels.write(run.dir / "panel.png", [view[:8].cpu().numpy() for view in views])
        run.writer.add_image("panel", panel, run.step)


# ===================================== Part 2: our additions ======================================
# Each is behind a flag that `paper` leaves off. docs/svea.md says what they are for.


class SAC(PaperSAC):
    def update(self, batch: Tensors, strong: Tensor | None, number: int) -> Tensors:
        if self.args.lr_decay:
            for name in "critic", "actor":
                cosine_decay(self.optimizers[name], self.args.lr, number / self.args.total_steps)
        return super().update(batch, strong, number)


def cosine_decay(optimizer: Optimizer, lr: float, progress: float) -> None:
    optimizer.param_groups[0]["lr"] = lr * (1 + math.cos(math.pi * progress)) / 2


def with_layer_norm(layers: nn.Sequential, width: int) -> nn.Sequential:
    """Before each of the two ReLUs."""
    return layers.insert(3, nn.LayerNorm(width)).insert(1, nn.LayerNorm(width))


def look_ahead(replay: "Replay", rows: Tensor, n_step: int, gamma: float) -> tuple[Tensor, Tensor]:
    """How many of the next n steps each row's episode has, and their discounted reward."""
    ahead = rows[:, None] + torch.arange(1, n_step + 1)  # (B, n)
    inside = ((ahead < replay.count) & (replay.age(ahead) > 0)).cumprod(dim=1)
    weights = upload(inside * gamma ** torch.arange(n_step), replay.device)
    return inside.sum(dim=1), (replay.get("reward", ahead) * weights).sum(dim=1)


class SmallEncoder(nn.Module):
    """`quick`'s encoder: three strided convolutions, with no ReLU after the last."""

    def __init__(self, frames: int, bf16: bool = False) -> None:
        super().__init__()
        first = nn.Conv2d(3 * frames, 24, 4, stride=3), nn.ReLU(inplace=True)
        second = nn.Conv2d(24, 32, 3, stride=2), nn.ReLU(inplace=True)
        self.layers = Convolutions(*first, *second, nn.Conv2d(32, 32, 3), nn.Flatten(), bf16=bf16)

    def forward(self, images: Tensor) -> Tensor:
        return self.layers(images.clone(memory_format=torch.channels_last).sub_(0.5))


def to_device(network: nn.Module, device: str) -> None:
    """Channels-last is the faster layout for convolutions."""
    network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]


class Convolutions(nn.Sequential):
    """Layers that --bf16 trains in bfloat16. Values and actions need more digits."""

    def __init__(self, *layers: nn.Module, bf16: bool = False) -> None:
        super().__init__(*layers)
        self.bf16 = bf16

    def forward(self, images: Tensor) -> Tensor:
        if not (self.bf16 and self.training):
            return super().forward(images)
        with torch.autocast(images.device.type, torch.bfloat16):
            return super().forward(images).float()


def compiled(losses: Callable[..., Tensors], args: Args) -> Callable[..., Tensors]:
    """With --compile, the losses and their gradient are one graph each, which a GPU replays."""
    if not args.compile:
        return losses
    if not shutil.which(os.getenv("CXX", "c++")):
        raise UserError("--compile needs a C++ compiler. Run `apt install g++`, or leave it out.")
    mode = "reduce-overhead" if "cuda" in args.device else None
    graph = torch.compile(losses, fullgraph=True, mode=mode)
    # The outputs are copied, because the graph's next replay overwrites them.
    return lambda *inputs: {name: value.clone() for name, value in graph(*inputs).items()}


# ====================================== Part 3: housekeeping ======================================

ALGO = SCRIPT.name
# The range of each number. A flag that is not listed may be any finite number.
ABOVE_ZERO = {"total_steps", "action_repeat", "frame_stack", "start_steps", "batch_size"}
ABOVE_ZERO |= {"buffer_size", "lr", "temperature", "temperature_lr", "conv_layers", "feature_dim"}
ABOVE_ZERO |= {"hidden_dim", "grid_spacing", "spot_sigma", "checkpoint_every"}
ABOVE_ZERO |= {"eval_short_episodes", "eval_episodes", "n_step"}
MAY_BE_ZERO = {"seed", "gamma", "grid_start", "eval_every"}
AT_MOST_ONE = {"gamma", "tau", "encoder_tau"}


def parse_args(argv: list[str] | None = None) -> Args:
    """The command line, over the preset, over the defaults."""
    args = SCRIPT.parse(argv)
    limits.check_ranges(args, ABOVE_ZERO, MAY_BE_ZERO, AT_MOST_ONE)
    return args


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

    def export(self, name: str, network: nn.Module, example: np.ndarray, **about: Any) -> None:
        """Stores a network for the CPU and any batch size, in a file that torch alone can load."""
        if self.results and (self.dir / name).exists():
            return  # other runs know their teacher by this file
        network = copy.deepcopy(network).cpu().eval().requires_grad_(False)
        for parameter in network.parameters():
            parameter.data = parameter.clone(memory_format=torch.contiguous_format)
        batch = torch.from_numpy(np.stack([example, example]))  # a batch of one would stay fixed
        program = torch.export.export(network, (batch,), dynamic_shapes=[{0: Dim.DYNAMIC}])
        for node in program.graph.nodes:  # the rest would tie the file to this checkout
            node.meta = {key: node.meta[key] for key in node.meta if key == "val"}
        about |= {"format": FORMAT, "algo": ALGO, "env": self.args.env}
        with files.replacing(self.dir / name) as file:
            torch.export.save(program, file, extra_files={"fovea.json": json.dumps(about)})


def updates_due(run: Run) -> Iterator[int]:
    """The numbers of the updates that are owed. The first are many, so a signal may cut in."""
    while run.step > run.args.start_steps and run.updates < run.step - 1:
        yield run.updates
        if STOP.is_set():
            run.step -= 1  # it starts over when the run resumes
            run.stop()


if __name__ == "__main__":
    with exiting():
        main(parse_args())
