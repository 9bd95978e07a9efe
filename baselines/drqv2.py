"""DrQ-v2: DDPG from randomly shifted pixels. With two flags it is EAGLE without its expert.

Yarats et al., "Mastering Visual Continuous Control: Improved Data-Augmented Reinforcement
Learning", 2021. The variants are those of Table 3 and Figure 6 of Zhao et al. (EAGLE).

It is drqv2_expert.py with an encoder in front: the smaller of two Q estimates is trusted, targets
sum n rewards, and the exploration noise shrinks on a schedule. Each observation is shifted by up to
four pixels.

    python baselines/drqv2.py --env walker_stand                        # Q-only; again to resume
    python baselines/drqv2.py --env walker_stand --aug overlay          # Q+Aug
    python baselines/drqv2.py --env walker_stand --aug overlay --mask   # Q+Mask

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
    """DrQ-v2. A flag overrides the preset. Those marked "ours" are not in the paper."""

    # The run
    env: str = "walker_walk"  # task, as listed by `python -m envs list`, or a gymnasium id
    seed: int = 0  # seeds the networks, the episodes and every random draw
    preset: Literal["auto", "paper", "quick", "smoke"] = "auto"  # auto: paper on a GPU, else quick
    device: str = "auto"  # cpu, cuda or cuda:N
    run_dir: str | None = None  # the run's folder; by default under runs/, named for the settings

    # The paper: DrQ-v2, with the batch and the replay of EAGLE's Table 6
    total_steps: int = 500_000  # agent steps
    action_repeat: int = 2  # simulator frames to an agent step
    frame_stack: int = 3  # frames in an observation
    start_steps: int = 2000  # steps of uniformly random actions before the first update
    update_every: int = 2  # steps to an update
    batch_size: int = 256  # transitions to an update
    buffer_size: int = 500_000  # steps that the replay keeps
    lr: float = 1e-4  # Adam's learning rate
    gamma: float = 0.99  # discount
    tau: float = 0.01  # how far the target critic moves at each update
    n_step: int = 3  # rewards summed before bootstrapping
    noise_start: float = 1.0  # the exploration noise's deviation at first
    noise_end: float = 0.1  # and at last
    noise_steps: int = 100_000  # steps from the one to the other
    noise_clip: float = 0.3  # bound on the noise inside the losses
    encoder: Literal["drqv2", "small"] = "drqv2"  # small is ours
    feature_dim: int = 50  # width of the projections
    hidden_dim: int = 1024  # width of the layers after them
    fast_render: bool = False  # ours: coarser shapes and shadows, but in the final evaluation

    # EAGLE's ablations (Table 3): Q+Aug is --aug overlay, and Q+Mask adds --mask
    aug: Literal["none", "overlay", "conv"] = "none"  # the strong augmentation
    alpha_start: float = 0.4  # α, the overlaid picture's weight, at first
    alpha_end: float = 0.9  # and at last
    overlay_dir: str | None = None  # pictures; by default Places365 if downloaded, else generated
    mask: bool = False  # spare what EAGLE's mask keeps
    lam: float = 0.001  # λ of EAGLE's Eq. 5, with eagle.py's --lam-scale in it
    beta: float = 0.5  # β of Eq. 5
    mask_lr: float = 1e-4  # the mask's learning rate
    mask_batch_size: int = 256  # pairs of frames to a mask update, from the critic's batch
    mask_channels: int = 32  # width of the mask's networks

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
    layer_norm: bool = False  # ours: LayerNorm in the actor's and the critic's hidden layers
    lr_decay: bool = False  # ours: their learning rate falls along a cosine
    action_penalty: float = 0.0  # ours: weight on the actor's squared output, or its tanh saturates

    # The view, and logging
    image_size: int | None = None  # side of a frame in pixels; by default the task's
    camera: str | None = None  # a camera's name or number; by default the task's
    track: bool = False  # also log to Weights & Biases


# The defaults above are `paper`. Each row that matches "preset task" applies, from the top down.
PRESETS: dict[str, dict[str, Any]] = {
    "paper walker_walk": dict(n_step=1),
    "paper walker_stand": dict(n_step=1),
    "paper acrobot_swingup": dict(noise_steps=500_000),
    "paper cartpole_swingup_sparse": dict(noise_steps=500_000),
    "paper cheetah_run": dict(noise_steps=500_000),
    "paper finger_turn_*": dict(noise_steps=500_000),
    "paper hopper_hop": dict(noise_steps=500_000),
    "paper quadruped_*": dict(noise_steps=500_000),
    "paper reacher_*": dict(noise_steps=500_000),
    "paper walker_run": dict(noise_steps=500_000),
    "quick *": dict(
        total_steps=30_000, action_repeat=4, start_steps=500, lr=7e-4, gamma=0.97, tau=0.03,
        noise_end=0.2, noise_steps=5000, feature_dim=64, hidden_dim=256, layer_norm=True,
        lr_decay=True, fast_render=True, checkpoint_every=1000, eval_short_episodes=1,
        eval_episodes=25, action_penalty=0.1,
        update_every=1, batch_size=32, encoder="small", mask_lr=2e-3, mask_batch_size=8,
        mask_channels=16),
    "quick walker_stand": dict(total_steps=20_000),
    "quick finger_*": dict(action_repeat=2),
    "quick cartpole_*": dict(total_steps=24_000, action_repeat=8, gamma=0.95),
    "smoke *": dict(
        total_steps=30, action_repeat=100, start_steps=8, batch_size=4, hidden_dim=32,
        fast_render=True, checkpoint_every=12, eval_every=20, eval_short_episodes=1,
        eval_modes=("train", "color_hard", "video_hard"), eval_episodes=1,
        encoder="small", mask_channels=8),
    "* rmdb_*": dict(action_repeat=1, frame_stack=1, lam=0.003,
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
from envs import Overlays, episodes, files, gpu, limits, masks, panels
from envs.episodes import Episode
from envs.files import FORMAT
from envs.folders import Folder
from envs.limits import check_learner
from envs.data.overlays import overlay_source, warn_of_skipped
from envs.scores import report
from envs.stopping import STOP, exiting, on_stop_signals

Tensors = dict[str, Tensor]

# ======================================= Part 1: the paper ========================================
# Images are (B, 3 * frames, H, W) in [0, 1].


def noise_std(step: int, args: Args) -> float:
    progress = min(step / args.noise_steps, 1.0)
    return args.noise_start + (args.noise_end - args.noise_start) * progress


def noisy_action(mean: Tensor, std: float | Tensor, clip: float = math.inf) -> Tensor:
    """Adds clipped Gaussian noise. The gradient passes straight through the clamp to the range."""
    action = mean + (std * torch.randn_like(mean)).clamp(-clip, clip)
    return action + (action.clamp(-1 + 1e-6, 1 - 1e-6) - action).detach()


def td_target(reward: Tensor, discount: Tensor, next_q: Tensor) -> Tensor:
    """The n-step return plus the smaller of the two target values, (B, 2), discounted."""
    return reward + discount * next_q.amin(dim=1)


def critic_loss(q: Tensor, target: Tensor) -> Tensor:
    """The sum of the two heads' mean squared errors."""
    return (q - target[:, None]).square().mean(dim=0).sum()


def actor_loss(q: Tensor) -> Tensor:
    return -q.amin(dim=1).mean()


class DrQv2(nn.Module):
    """The critic's loss trains the encoder, of which there is no target copy."""

    def __init__(self, encoder: nn.Module, features: int, action_dim: int, args: Args) -> None:
        super().__init__()
        self.args = args
        self.encoder = encoder
        self.actor = FeatureActor(features, action_dim, args).apply(orthogonal_init)
        self.critic = FeatureCritic(features, action_dim, args).apply(orthogonal_init)
        self.target = copy.deepcopy(self.critic).requires_grad_(False)
        to_device(self, args.device)
        trained = nn.ParameterList(each for each in encoder.parameters() if each.requires_grad)
        self.optimizers = {"actor": adam(self.actor, args.lr), "critic": adam(self.critic, args.lr)}
        self.optimizers["encoder"] = adam(trained, args.lr)
        self.losses = {"critic": compiled(self.critic_losses, args)}

    def update(self, batch: Tensors, streams: list[Tensor], std: float) -> Tensors:
        """The critic regresses from each view in `streams`, and the actor sees the first."""
        noise = batch["reward"].new_full((), std)  # a changing float would be compiled each time
        metrics = self.losses["critic"](batch, streams, noise)
        descend(self.optimizers["critic"], metrics["losses/critic"], self.optimizers["encoder"])
        features = metrics.pop("features")  # from before that step, which saves a pass
        logits = self.actor.logits(features)
        action = noisy_action(logits.tanh(), noise, self.args.noise_clip)
        metrics["losses/actor"] = actor_loss(self.critic(features, action))
        penalty = self.args.action_penalty * logits.square().mean()  # 0 in the paper
        descend(self.optimizers["actor"], metrics["losses/actor"] + penalty)
        soft_update(self.target, self.critic, self.args.tau)
        return metrics

    def critic_losses(self, batch: Tensors, streams: list[Tensor], std: Tensor) -> Tensors:
        with torch.no_grad():
            after = self.encoder(batch["next_obs"])
            next_q = self.target(after, noisy_action(self.actor(after), std, self.args.noise_clip))
            discount = self.args.gamma ** batch["steps"] * ~batch["terminated"]
            target = td_target(batch["reward"], discount, next_q)
        features = [self.encoder(images) for images in streams]
        losses = [critic_loss(self.critic(each, batch["action"]), target) for each in features]
        loss = torch.stack(losses).mean()
        metrics = {"losses/critic": loss, "charts/target_q": target.mean()}
        return metrics | {"features": features[0].detach()}


class PixelDrQv2(DrQv2):
    def __init__(self, size: int, action_dim: int, args: Args, overlays: Any = None) -> None:
        encoder, features = pixel_encoder(size, args)
        super().__init__(encoder.apply(orthogonal_init), features, action_dim, args)
        self.overlays = overlays
        if args.mask and args.aug == "none":
            raise UserError("--mask spares pixels from an augmentation. Add --aug overlay.")
        if args.mask:
            self.mask_model = MaskNetworks(size, action_dim, args.mask_channels).to(args.device)
            self.optimizers["mask"] = adam(self.mask_model, args.mask_lr)

    def learn(self, replay: "Replay", step: int) -> tuple[Tensors, tuple[Tensor, ...]]:
        """One update. Returns the metrics, and the views for panel.png."""
        args = self.args
        batch = shifted_batch(replay, args.batch_size, args.frame_stack, args.n_step, args.gamma)
        metrics = update_mask(self, replay, batch) if args.mask else {}
        views: tuple[Tensor, ...] = (batch["obs"],)
        if args.aug != "none":  # unlike in SVEA there is no clean copy, not even for the target
            views += augmented(self, batch["obs"], step)
            batch["next_obs"] = augmented(self, batch["next_obs"], step)[-1]
        return metrics | self.update(batch, [views[-1]], noise_std(step, args)), views


def main(args: Args) -> None:
    args = prepare(check_learner(args))
    env = episodes.training_env(args)
    pixels = env.reset()[0]["pixels"]
    no_action = np.zeros_like(env.action_space.sample())
    overlays = overlay_source(args, pixels.shape[-1]) if args.aug == "overlay" else None
    agent = PixelDrQv2(pixels.shape[-1], len(no_action), args, overlays)
    policy = PixelPolicy(agent.encoder, agent.actor)
    outcome = dict(action=no_action, reward=np.float32(0), terminated=False)
    replay = Replay(args, frame=pixels[-3:], **outcome)
    episode = Episode(env)
    parts = {"networks": agent, **agent.optimizers, "episode": episode}
    run = Run(args, parts, replay, overlay=overlays)

    for step in run.steps():
        if episode.over:
            episode.begin(int(torch.randint(2**31, ())))
            replay.add(0, frame=episode.frame)
        if step <= args.start_steps:
            action = (2 * torch.rand(len(no_action)) - 1).numpy()
        else:
            mean = torch.from_numpy(act(policy, episode.obs["pixels"], args.device))
            action = noisy_action(mean, noise_std(step, args)).numpy()
        reward, terminated = episode.step(action)
        outcome = dict(action=action, reward=reward, terminated=terminated)
        replay.add(episode.age, frame=episode.frame, **outcome)
        if episode.over:
            run.log_return("episodic_return", episode.total, episode.success)

        if step >= args.start_steps and step % args.update_every == 0:
            if args.lr_decay:
                decay_rates(agent.optimizers, step / args.total_steps)
            metrics, views = agent.learn(replay, step)
            draw_panel(run, *views)
            run.log_update(metrics)
        if args.eval_every and step % args.eval_every == 0:
            short_evaluation(run, policy)

    env.close()
    if args.mask:
        run.caveats += mask_caveats(lambda x: upsample(agent.mask_model(to_unit(x))), policy, args)
    final_evaluation(run, policy, pixels, overlays)


# --------------------------------------- EAGLE's ablations ----------------------------------------
# Equations are numbered as in eagle.py, which explains these two factors.
CONTROL_SCALE = 0.01
SPARSITY_SCALE = 5.0


def augmented(agent: PixelDrQv2, obs: Tensor, step: int) -> tuple[Tensor, ...]:
    """The mask, if there is one, and then the strongly augmented observation."""
    args = agent.args
    if args.aug == "conv":
        strong = random_conv(obs)
    else:
        pool = current_pool(agent.overlays, step // args.update_every * len(obs), args.device)
        alpha = args.alpha_start + (args.alpha_end - args.alpha_start) * step / args.total_steps
        strong = torch.lerp(obs, to_unit(random_pictures(pool, obs)), alpha)
    if not args.mask:
        return (strong,)
    mask = upsample(agent.mask_model(obs))
    return mask, masked_blend(obs, strong, mask)


def update_mask(agent: PixelDrQv2, replay: "Replay", batch: Tensors) -> Tensors:
    """Eq. 5, with the stored action for a label. The target is one step on, whatever --n-step."""
    args = agent.args
    batch = {name: column[: args.mask_batch_size] for name, column in batch.items()}
    after = replay.get("frame", batch["stacks"][:, -1] + 1)
    target = to_unit(shift(after, batch["offsets"], reach=4))
    losses = frame_losses(agent.mask_model, batch["obs"][:, -3:], target, batch["action"])
    descend(agent.optimizers["mask"], attention_loss(losses, args.beta, args.lam, ae=True))
    return {f"losses/{name}": value for name, value in losses.items()}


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


def masked_blend(inside: Tensor, outside: Tensor, mask: Tensor) -> Tensor:
    """Eq. 6: mask * inside + (1 - mask) * outside, each frame under its own mask."""
    return torch.lerp(by_frame(outside), by_frame(inside), mask[:, :, None]).flatten(1, 2)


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


def upsample(masks: Tensor) -> Tensor:
    return F.interpolate(masks, scale_factor=2, mode="bilinear")


# -------------------------------------------- Networks --------------------------------------------


class FeatureActor(nn.Module):
    def __init__(self, features: int, action_dim: int, args: Args) -> None:
        super().__init__()
        head = pixel_head(args.feature_dim, action_dim, args)
        self.logits = nn.Sequential(projection(features, args.feature_dim), head)

    def forward(self, features: Tensor) -> Tensor:
        return self.logits(features).tanh()


class FeatureCritic(nn.Module):
    def __init__(self, features: int, action_dim: int, args: Args) -> None:
        super().__init__()
        self.projection = projection(features, args.feature_dim)
        inputs = args.feature_dim + action_dim
        self.heads = nn.ModuleList(pixel_head(inputs, 1, args) for _ in range(2))

    def forward(self, features: Tensor, action: Tensor) -> Tensor:
        inputs = torch.cat([self.projection(features), action], dim=1)
        return torch.cat([head(inputs) for head in self.heads], dim=1)  # (B, 2)


class PixelPolicy(nn.Sequential):
    """An encoder and an actor, from pixels in [0, 255] to the action without its noise."""

    def forward(self, pixels: Tensor) -> Tensor:
        return super().forward(to_unit(pixels))


def pixel_encoder(size: int, args: Args) -> tuple[nn.Module, int]:
    """The encoder, and its number of outputs."""
    if args.encoder == "small":
        side = ((size - 1) // 3 - 1) // 2 - 2
        return SmallEncoder(args.frame_stack, args.bf16), 32 * side**2
    return FourConvolutions(args.frame_stack, args.bf16), 32 * ((size - 1) // 2 - 6) ** 2


class FourConvolutions(nn.Module):
    def __init__(self, frames: int, bf16: bool = False) -> None:
        super().__init__()
        layers = [nn.Conv2d(3 * frames, 32, 3, stride=2), nn.ReLU(inplace=True)]
        for _ in range(3):
            layers += [nn.Conv2d(32, 32, 3), nn.ReLU(inplace=True)]
        self.layers = Convolutions(*layers, nn.Flatten(), bf16=bf16)

    def forward(self, images: Tensor) -> Tensor:
        return self.layers(images - 0.5)


def projection(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, outputs), nn.LayerNorm(outputs), nn.Tanh())


def pixel_head(inputs: int, outputs: int, args: Args) -> nn.Sequential:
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
# Parameters are drawn for each sample, and shared by its frames.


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


def random_pictures(pool: Tensor, images: Tensor) -> Tensor:
    """For each stack one picture from the pool, repeated for each of its frames."""
    drawn = torch.randint(len(pool), (len(images),), device=pool.device)
    return pool.index_select(0, drawn).repeat(1, images.shape[1] // 3, 1, 1)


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


def mask_caveats(mask_of: Callable[[Tensor], Tensor], policy: nn.Module, args: Args) -> list[str]:
    """Says so if the mask misses the robot in the frames that the policy sees."""
    return masks.caveats(
        lambda frame: act(mask_of, frame, args.device),
        lambda pixels: act(policy, pixels, args.device),
        args,
    )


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
# Each is behind a flag that `paper` leaves off, but for `look_ahead`, which DrQ-v2 itself has.


def decay_rates(optimizers: dict[str, Optimizer], progress: float) -> None:
    """--lr-decay. Every loss that trains the convolutions slows down with those that read them."""
    for name in optimizers.keys() - {"temperature"}:
        cosine_decay(optimizers[name], optimizers[name].defaults["lr"], progress)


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
ABOVE_ZERO = {"total_steps", "action_repeat", "frame_stack", "start_steps", "update_every"}
ABOVE_ZERO |= {"batch_size", "buffer_size", "lr", "n_step", "noise_steps", "feature_dim"}
ABOVE_ZERO |= {"hidden_dim", "mask_lr", "mask_batch_size", "mask_channels", "checkpoint_every"}
ABOVE_ZERO |= {"eval_short_episodes", "eval_episodes"}
MAY_BE_ZERO = {"seed", "gamma", "noise_start", "noise_end", "noise_clip", "alpha_start"}
MAY_BE_ZERO |= {"alpha_end", "lam", "beta", "eval_every"}
MAY_BE_ZERO |= {"action_penalty"}
AT_MOST_ONE = {"gamma", "tau", "alpha_start", "alpha_end"}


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


if __name__ == "__main__":
    with exiting():
        main(parse_args())
