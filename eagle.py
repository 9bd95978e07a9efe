"""EAGLE: a pixel policy distilled from a state expert, under augmentation that spares the robot.

Zhao et al., Efficient Training of Generalizable Visuomotor Policies via Control-Aware Augmentation.

An expert that sees the simulator's state labels every observation, and a student that sees only
pixels regresses on those labels. The two take turns to collect. Strong augmentation would make the
student ignore the background, but it also destroys the robot, so a mask says which pixels to leave
alone. The mask needs no labels: to rebuild a frame from the one before, only what moved has to come
from the new frame, and to predict the expert's action only what matters to control has to be kept.
A sparsity penalty drops the rest. The finished policy runs without the mask's networks.

    python eagle.py --env walker_walk --lam 0.001     # run it again to resume
    python eagle.py --env walker_walk --no-mask       # an ablation; also --beta 0, --lam 0, --no-ae

Part 1 is the paper: you can stop after `main`. Part 2 is our additions, and Part 3 housekeeping.
"""

import copy
import functools
import importlib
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
    """EAGLE. A flag overrides the preset. Those marked "ours" are not in the paper."""

    # The run
    env: str = "walker_walk"  # task, as listed by `python -m envs list`, or a gymnasium id
    seed: int = 0  # seeds the networks, the episodes and every random draw
    preset: Literal["auto", "paper", "reduced", "quick", "smoke"] = "auto"  # auto: quick on a CPU
    device: str = "auto"  # cpu, cuda or cuda:N
    run_dir: str | None = None  # the run's folder; by default under runs/, named for the settings
    expert: str | None = None  # a run folder, .pt2 or module:callable; by default one is trained

    # The paper: the student (Table 6, and DrQ-v2's where it is silent)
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

    # The paper: the mask and the augmentation
    mask: bool = True  # learn a mask; without one the whole image is augmented (E+Aug)
    lam: float = 0.001  # λ of Eq. 5; the sparsity term is 5 × λ × lam-scale × the mask's mean
    beta: float = 0.5  # β of Eq. 5; the control term is 0.01 × β × the mean squared error
    ae: bool = True  # use the auto-encoder loss
    mask_lr: float = 1e-4  # the mask's learning rate
    mask_batch_size: int = 256  # pairs of frames to a mask update, from the student's batch
    mask_channels: int = 32  # width of the mask's networks
    aug: Literal["overlay", "conv", "none", "both"] = "overlay"  # the strong one; both is ours
    alpha_start: float = 0.4  # α, the overlaid picture's weight, at first
    alpha_end: float = 0.9  # and at last
    overlay_dir: str | None = None  # pictures; by default Places365 if downloaded, else generated

    # Part 2: cheaper training
    small_encoder: bool = False  # ours: a student with larger strides
    split_frames: bool = False  # ours: the student's first two layers see each frame alone
    lr_decay: bool = False  # ours: the student's learning rate falls along a cosine
    alpha_spread: float = 0.0  # ours: each sample's α is drawn up to this far from the schedule
    overlay_drift: int = 0  # ours: the overlay moves up to this many pixels a frame
    robot_jitter: float = 0.0  # ours: deviation of a random gain on each colour inside the mask
    mask_steps: int = 0  # ours: the mask stops learning after this many steps; 0 for never
    episode_steps: int = 1000  # ours: training episodes are cut after this many steps
    fast_render: bool = False  # ours: coarser shapes and shadows, but in the final evaluation

    # Checkpoints, evaluation and speed
    checkpoint_every: int = 10_000  # steps between checkpoints
    eval_every: int = 10_000  # steps between short evaluations; 0 for none
    eval_short_episodes: int = 2  # episodes a mode in a short evaluation
    eval_modes: tuple[str, ...] = ("train", "color_easy", "color_hard", "video_easy", "video_hard")
    """modes to score"""
    eval_episodes: int = 30  # episodes a mode in the final evaluation
    video_dir: str | None = None  # clips for the video modes, in place of the benchmark's
    compile: bool = False  # torch.compile the losses, with CUDA graphs on a GPU
    bf16: bool = False  # train the policy's convolutions in bfloat16

    # Part 2: other masks and students
    lam_scale: float = 1.0  # ours: multiplies λ where little moves, as on RMDB and DOGB
    sharpen_mask: bool = False  # ours: mask values from 0.2 to 0.7 are stretched over 0 to 1
    keypoints: bool = False  # ours: the student acts on where its filters respond
    tight_mask: bool = False  # ours: the mask is cut to the pixel by the colours that it keeps
    redraw: bool = False  # ours: the student draws what the mask keeps, and acts on its drawing
    sampled_mask: bool = False  # ours: the control head sees all of a place or none
    lam_warmup: int = 0  # ours: λ is a twentieth of itself for this many steps, then rises
    lr_warmup: int = 0  # ours: the student's learning rate rises from 0 over this many steps
    color_prior: bool = False  # ours: --redraw also sees how usual a colour is under the mask
    recolor_share: float = 0.0  # ours: this share of samples is recoloured instead of overlaid
    expert_noise: float = 0.0  # ours: deviation of the noise on the expert's moves, not its labels
    unet: bool = False  # ours: --redraw draws with a U-Net, at half a frame's side
    scramble: float = 0.0  # ours: deviation of a random matrix on each frame's colours
    clean_share: float = 0.0  # ours: this share of a batch skips drawing, and acts on the target
    tilt: float = 0.0  # ours: --clean-share's drawings are turned by up to this many radians
    muon: bool = False  # ours: the student's convolutions learn by Muon instead of Adam
    far_source: bool = False  # ours: the mask's source frame is any other, not the one before

    # The view, and logging
    image_size: int | None = None  # side of a frame in pixels; by default the task's
    camera: str | None = None  # a camera's name or number; by default the task's
    track: bool = False  # also log to Weights & Biases


# What the two presets for a CPU share.
CPU = dict(start_steps=64, hidden_dim=256, mask_lr=2e-3, mask_batch_size=8, mask_channels=16,
           fast_render=True, checkpoint_every=1000, eval_every=6000, eval_short_episodes=1,
           eval_modes=("train", "video_hard"), eval_episodes=20)  # fmt: skip
# The defaults above are `paper`. Each row that matches "preset task" applies, from the top down.
PRESETS: dict[str, dict[str, Any]] = {
    "reduced *": dict(CPU, total_steps=16_000, batch_size=32, lr=5e-4),  # the paper's method
    "quick *": dict(CPU, total_steps=24_000, update_every=4, batch_size=48, lr=2e-3, lr_decay=True,
                    feature_dim=256, mask_steps=4000, tight_mask=True, redraw=True, unet=True,
                    muon=True, clean_share=0.67, tilt=0.2, scramble=0.25, alpha_start=1.0,
                    alpha_end=1.0, expert_noise=0.4, episode_steps=125),
    "[qr]* cartpole_*": dict(action_repeat=8),  # quick and reduced, which share an expert
    "[qr]* ball_in_cup_*": dict(action_repeat=4),
    "[qr]* walker_stand": dict(action_repeat=4),
    "[qr]* cheetah_run": dict(action_repeat=4),
    "[qr]* finger_turn_*": dict(action_repeat=4),
    "[qr]* finger_spin": dict(action_repeat=1),
    "smoke *": dict(total_steps=30, action_repeat=100, start_steps=8, batch_size=4, hidden_dim=32,
        mask_channels=8, small_encoder=True, fast_render=True, checkpoint_every=12, eval_every=20,
        eval_short_episodes=1, eval_modes=("train", "color_hard", "video_hard"), eval_episodes=1),
    "* rmdb_*": dict(action_repeat=1, frame_stack=1, lam=0.01, lam_scale=0.3, aug="conv",
                     eval_modes=("train", "test1", "test2", "test3", "test4", "test5")),
    "* dogb_*": dict(action_repeat=1, frame_stack=1, lam=0.01, lam_scale=0.1, buffer_size=100_000,
                     eval_modes=("train", "backgrounds", "scenarios")),
    "* *:*": dict(action_repeat=1),  # a gymnasium environment
    "quick rmdb_*": dict(total_steps=32_000, aug="overlay", robot_jitter=0.6, episode_steps=25,
                         far_source=True, eval_every=0),
    "quick dogb_*": dict(action_repeat=4, episode_steps=50, eval_every=0),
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
from torch.export.passes import move_to_device_pass
from torch.optim import Optimizer
from torch.utils.tensorboard import SummaryWriter

import envs
from envs import Overlays, cache, episodes, experts, files, gpu, limits, origins, panels, teachers
from envs.episodes import Episode
from envs.files import FORMAT
from envs.folders import Folder
from envs.overlays import overlay_source, warn_of_skipped
from envs.scores import report
from envs.stopping import STOP, exiting, on_stop_signals

Tensors = dict[str, Tensor]

# ======================================= Part 1: the paper ========================================
# Images are (B, 3 * frames, H, W) in [0, 1]: RGB frames, the newest last. Masks are
# (B, frames, H, W), and near 1 on what is kept.

# The paper does not say how its norms are scaled, and that decides whether a mask appears. We take
# each term's mean, and under these factors the paper's β and λ then give a clean mask.
CONTROL_SCALE = 0.01
SPARSITY_SCALE = 5.0


def blend_features(
    z_source: Tensor, m_source: Tensor, z_target: Tensor, m_target: Tensor
) -> Tensor:
    """Eq. 1: the target's features inside its mask, and the source's where neither mask lies."""
    return z_target * m_target + z_source * ((1 - m_source) * (1 - m_target))


def mask_losses(
    model: "MaskModel", source: Tensor, target: Tensor, label: Tensor, sampled: bool = False
) -> Tensors:
    """Eq. 2 to 4, from two consecutive frames and the expert's action at the first."""
    with torch.no_grad():  # Figure 2: no gradient passes through the source
        z_source, m_source = model.encode(source)
    z_target, m_target = model.encode(target)
    z_blended = blend_features(z_source, m_source, z_target, m_target)
    keep = sampled_features if sampled else torch.mul  # the paper multiplies
    kept = torch.cat([keep(z_source, m_source), keep(z_target, m_target)], dim=1)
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


def distillation_loss(action: Tensor, label: Tensor) -> Tensor:
    """Eq. 7."""
    return (action - label).square().sum(dim=1).mean()


class PaperEagle(nn.Module):
    """The student, the mask's networks, and their updates.

    Four helpers serve Part 2. For the paper, `make_student` gives a `PaperStudent`,
    `sparsity_weight` gives λ, `weighted_sum` gives Eq. 7 alone, and `with_noise` adds none.
    """

    def __init__(self, size: int, action_dim: int, args: Args, overlays: Any = None) -> None:
        super().__init__()
        self.args = args
        self.overlays = overlays
        self.student: Any = make_student(size, action_dim, args)
        self.mask_model = MaskModel(size, action_dim, args.mask_channels, args.tight_mask)
        self.to(args.device)
        self.optimizers = {"student": adam(self.student, args.lr)}
        self.optimizers["mask"] = adam(self.mask_model, args.mask_lr)
        self.losses = {"student": compiled(self.student_losses, args)}
        self.losses["mask"] = compiled(mask_losses, args)

    def learn(self, replay: "Replay", step: int) -> tuple[Tensors, tuple[Tensor, ...]]:
        """Algorithm 1, lines 18 to 21. Returns the losses, and the views for panel.png."""
        args = self.args
        progress = step / args.total_steps
        samples_so_far = step // args.update_every * args.batch_size
        pool = current_pool(self.overlays, samples_so_far, args.device)  # pictures to overlay
        batch = self.sample(replay, step)
        losses = self.update_mask(batch, step) if args.mask else {}
        obs, mask, augmented = self.augment(batch, pool, progress)
        losses |= self.update_student(augmented, batch["label"], progress, obs, mask)
        return losses, (obs, mask, augmented)

    def update_mask(self, batch: Tensors, step: float = math.inf) -> Tensors:
        """One step on Eq. 5. Both frames share a shift, or the background would seem to move."""
        args = self.args
        batch = {name: column[: args.mask_batch_size] for name, column in batch.items()}
        source = to_unit(shift(batch["obs"][:, -3:], batch["offsets"], reach=4))
        target = to_unit(shift(batch["next_frame"], batch["offsets"], reach=4))
        model = self.mask_model.train()
        losses = self.losses["mask"](model, source, target, batch["label"], args.sampled_mask)
        loss = attention_loss(losses, args.beta, sparsity_weight(args, step), args.ae)
        descend(self.optimizers["mask"], loss)
        return {f"losses/{name}": value for name, value in losses.items()}

    def augment(self, batch: Tensors, pool: Tensor, progress: float) -> tuple[Tensor, ...]:
        """The shifted observation, its mask, and o_aug of Eq. 6."""
        args = self.args
        obs = to_unit(shift(batch["obs"], batch["offsets"], reach=4))
        mask = self.mask_of(obs, batch) if args.mask else torch.zeros_like(obs[:, ::3])
        strong = random_conv(obs) if args.aug in ("conv", "both") else obs
        if args.aug in ("overlay", "both"):
            alpha = args.alpha_start + (args.alpha_end - args.alpha_start) * progress
            strong = self.overlay(strong, random_pictures(pool, obs), alpha)
        return obs, mask, masked_blend(obs, strong, mask)

    def update_student(
        self, images: Tensor, label: Tensor, progress: float, *truth: Tensor
    ) -> Tensors:
        """One step on Eq. 7. Only Part 2 needs `progress`, and `truth`: the clean view and mask."""
        self.student.train()
        losses = self.losses["student"](images, label, *truth)
        descend(self.optimizers["student"], weighted_sum(losses))
        return losses

    def student_losses(self, images: Tensor, label: Tensor, *truth: Tensor) -> Tensors:
        return {"losses/distillation": distillation_loss(self.student.from_unit(images), label)}

    def sample(self, replay: "Replay", step: int) -> Tensors:
        return labelled_batch(replay, self.args.batch_size, self.args.frame_stack)

    def mask_of(self, obs: Tensor, batch: Tensors) -> Tensor:
        return upsample(self.mask_model(obs))

    def overlay(self, images: Tensor, pictures: Tensor, alpha: Any) -> Tensor:
        return torch.lerp(images, to_unit(pictures), alpha)


def main(args: Args) -> None:
    """Algorithm 1, lines 13 to 23. Lines 5 to 12, which train the expert, are drqv2_expert.py."""
    args = prepare(limits.check_learner(check_additions(args)))
    env = episodes.training_env(args)
    pixels = env.reset()[0]["pixels"]
    no_action = np.zeros_like(env.action_space.sample())
    overlays = overlay_source(args, pixels.shape[-1]) if args.aug in ("overlay", "both") else None
    agent = Eagle(pixels.shape[-1], len(no_action), args, overlays)  # PaperEagle, with Part 2
    replay = Replay(args, frame=pixels[-3:], label=no_action)
    episode = Episode(env, args.episode_steps)
    run, expert = start_run(args, agent, replay, episode)

    for step in run.steps():
        if episode.over:
            episode.begin(int(torch.randint(2**31, ())))
            replay.add(0, frame=episode.frame, label=expert(episode.obs["state"]))
        student_turn = episode.number % 2 == 0  # line 15: the two collect alternate episodes
        if student_turn:
            action = act(agent.student.eval(), episode.obs["pixels"], args.device)
        else:
            action = with_noise(expert(episode.obs["state"]), args.expert_noise)
        episode.step(action)
        replay.add(episode.age, frame=episode.frame, label=expert(episode.obs["state"]))
        if episode.over:
            name = "episodic_return" if student_turn else "expert_return"
            run.log_return(name, episode.total, episode.success)

        if step >= args.start_steps and step % args.update_every == 0:
            losses, views = agent.learn(replay, step)
            draw_panel(run, *views)
            run.log_update(losses)
        if args.eval_every and step % args.eval_every == 0:
            short_evaluation(run, agent.student.eval())

    env.close()
    notes = {"mask": score_mask(agent)} if args.mask and "mask" not in run.results else {}
    final_evaluation(run, agent.student, pixels, overlays, **notes)


# -------------------------------------------- Networks --------------------------------------------


class MaskModel(nn.Module):
    """The four networks of Figure 2. They see single frames, and features have half their side."""

    def __init__(self, size: int, action_dim: int, width: int, tight: bool = False) -> None:
        super().__init__()
        self.colors = nn.Buffer(torch.zeros(2, 16**3)) if tight else None  # Part 2's `tighten`
        self.encoder = nn.Sequential(  # f_e
            padded_conv(3, width, 4, 2), nn.ReLU(True), nn.Conv2d(width, width, 1), nn.ReLU(True)
        )
        self.attention = Attention(width)  # f_a
        self.decoder = nn.Sequential(  # f_d
            nn.Conv2d(width, width, 1), nn.ReLU(True), padded_conv(width, 12, 3), nn.PixelShuffle(2)
        )
        features = nn.Conv2d(2 * width, width, 4, 4), nn.ReLU(), nn.Flatten()
        head = mlp(width * (size // 8) ** 2, 128, action_dim)
        self.control = nn.Sequential(*features, head)  # f_ctl

    def encode(self, frame: Tensor) -> tuple[Tensor, Tensor]:
        """A frame's features z and its mask m."""
        z = self.encoder(centred(frame))
        return z, self.attention(z)

    @torch.no_grad()
    def forward(self, images: Tensor) -> Tensor:
        """The mask of each frame of a stack, for use and not for learning: (B, frames, h, w)."""
        z = self.encoder(centred(by_frame(images).flatten(0, 1)))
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


def centred(frames: Tensor) -> Tensor:
    """In channels-last, which the later layers keep: it takes a tenth off an update on a CPU."""
    return frames.clone(memory_format=torch.channels_last).sub_(0.5)


def upsample(masks: Tensor) -> Tensor:
    return F.interpolate(masks, scale_factor=2, mode="bilinear")


class PaperStudent(nn.Module):
    """π: DrQ-v2's encoder and actor, from pixels in [0, 255] to actions."""

    LAYERS = (32, 3, 2), (32, 3, 1), (32, 3, 1), (32, 3, 1)  # channels, kernel, stride

    def __init__(self, size: int, action_dim: int, args: Args) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        inputs = 3 * args.frame_stack
        for channels, kernel, stride in self.LAYERS:
            layers += [nn.Conv2d(inputs, channels, kernel, stride), nn.ReLU(inplace=True)]
            inputs = channels
            size = (size - kernel) // stride + 1
        self.early = Convolutions(*layers[:4], bf16=args.bf16)
        self.late = Convolutions(*layers[4:], nn.Flatten(), bf16=args.bf16)
        trunk = nn.Linear(inputs * size**2, args.feature_dim), nn.LayerNorm(args.feature_dim)
        actor = mlp(args.feature_dim, args.hidden_dim, action_dim)
        self.head = nn.Sequential(*trunk, nn.Tanh(), actor, nn.Tanh())

    def forward(self, pixels: Tensor) -> Tensor:
        return self.from_unit(to_unit(pixels))

    def from_unit(self, images: Tensor) -> Tensor:
        return self.head(self.late(self.early(images - 0.5)))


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


# ----------------------------------------- Augmentations ------------------------------------------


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


# --------------------------------------------- Replay ---------------------------------------------


def labelled_batch(
    replay: "Replay", batch_size: int, frame_stack: int, cache: "MaskCache | None" = None
) -> Tensors:
    """Observations, the frame after each, the expert's action, and a random shift for them all."""
    rows = replay.sample(batch_size, frame_stack)
    stacks = replay.stacks(rows, frame_stack)
    batch = {
        "stacks": stacks,
        "obs": replay.get("frame", stacks).flatten(1, 2),
        "next_frame": replay.get("frame", rows + 1),
        "label": replay.get("label", rows),
        "offsets": random_offsets(batch_size, replay.device),
    }
    return batch | {"mask": cache(stacks)} if cache else batch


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


def score_mask(agent: PaperEagle) -> dict[str, float]:
    """The mask's mean on and off the robot, by a segmentation that never trains it."""
    device = agent.args.device
    student = agent.student.eval()

    def mask_of(frame: np.ndarray) -> np.ndarray:
        return act(lambda pixels: upsample(agent.mask_model(to_unit(pixels))), frame, device)[0]

    return episodes.mask_on_robot(mask_of, lambda o: act(student, o["pixels"], device), agent.args)


# ===================================== Part 2: our additions ======================================
# Each is behind a flag. `paper` sets only --lam-scale. See docs/eagle.md.

REDRAWING_SCALE = 100.0  # most of a drawing is black, so its loss is small beside Eq. 7's


class Eagle(PaperEagle):
    cache: "MaskCache | None" = None

    def __init__(self, size: int, action_dim: int, args: Args, overlays: Any = None) -> None:
        super().__init__(size, action_dim, args, overlays)
        if args.muon:
            self.optimizers["student"] = Muon(self.student.parameters(), args.lr, fused=True)

    def sample(self, replay: Replay, step: int) -> Tensors:
        batch = super().sample(replay, step)
        if self.args.mask and 0 < self.args.mask_steps < step:
            self.cache = self.cache or MaskCache(self.mask_model, replay)
            batch["mask"] = self.cache(batch["stacks"])
        return batch

    def update_mask(self, batch: Tensors, step: float = math.inf) -> Tensors:
        if "mask" in batch:  # it has stopped learning
            return {}
        if self.args.far_source:  # a pale arm hardly changes from one frame to the next
            batch = batch | {"obs": batch["obs"].roll(1, 0)}
        losses = super().update_mask(batch, step)
        if self.mask_model.colors is not None:
            count = self.args.mask_batch_size
            frames = to_unit(shift(batch["next_frame"][:count], batch["offsets"][:count], reach=4))
            count_colors(self.mask_model.colors, upsample(self.mask_model(frames)), frames)
        return losses

    def mask_of(self, obs: Tensor, batch: Tensors) -> Tensor:
        if "mask" in batch:
            mask = shift(upsample(batch["mask"]), batch["offsets"], reach=4)
        else:
            mask = super().mask_of(obs, batch)
        if self.args.sharpen_mask:
            mask = legacy("sharpen")(mask)
        if self.mask_model.colors is not None:  # all or nothing, with another edge in each sample
            threshold = 0.3 + 0.3 * torch.rand(len(mask), 1, 1, 1, device=mask.device)
            mask = tighten(mask, obs, self.mask_model.colors).gt_(threshold)
        return mask

    def overlay(self, images: Tensor, pictures: Tensor, alpha: Any) -> Tensor:
        if self.args.overlay_drift:
            pictures = legacy("drift")(pictures, self.args.overlay_drift)
        else:  # stored runs drew these numbers, and resume as they would have gone on
            torch.rand(len(pictures), 2, device=pictures.device)
        if self.args.scramble:  # each frame gets a picture of its own
            pictures = by_frame(pictures).transpose(0, 1).reshape(pictures.shape)
        spread = 2 * torch.rand(len(images), 1, 1, 1, device=images.device) - 1
        alpha = (alpha + self.args.alpha_spread * spread).clamp(0, 1)
        return super().overlay(images, pictures, alpha)

    def augment(self, batch: Tensors, pool: Tensor, progress: float) -> tuple[Tensor, ...]:
        args = self.args
        obs, mask, augmented = super().augment(batch, pool, progress)
        count = max(1, round((1 - args.clean_share) * len(obs))) if args.redraw else len(obs)
        clean, kept, augmented = obs[:count], mask[:count], augmented[:count]
        if args.aug == "none":
            return obs, mask, augmented
        if args.scramble:
            augmented = scramble(clean, kept, augmented, args.scramble)
        if args.robot_jitter:
            gain = 1 + args.robot_jitter * torch.randn(count, 1, 3, 1, 1, device=obs.device)
            change = (by_frame(clean) * gain).clamp(0, 1).flatten(1, 2) - clean
            augmented = masked_blend(augmented + change, augmented, kept)
        if count := round(args.recolor_share * count):  # a batch is in random order
            augmented[-count:] = legacy("recolor")(clean[-count:], kept[-count:])
        return obs, mask, augmented

    def student_losses(self, images: Tensor, label: Tensor, *truth: Tensor) -> Tensors:
        if not (self.args.redraw and self.args.mask):
            return super().student_losses(images, label[: len(images)], *truth)
        obs, mask = truth
        logits = self.student.draw(images)
        targets = true_drawings(obs, mask, logits.shape[-1])
        clean = targets[len(images) :]  # with --clean-share
        if self.args.tilt and len(clean):
            clean = tilt(clean, self.args.tilt)
        drawings = torch.cat([logits.sigmoid(), clean])
        return {
            "losses/distillation": distillation_loss(self.student.act(drawings), label),
            "losses/redrawing": F.binary_cross_entropy_with_logits(logits, targets[: len(images)]),
        }

    def update_student(
        self, images: Tensor, label: Tensor, progress: float, *truth: Tensor
    ) -> Tensors:
        args = self.args
        warmup = min(progress * args.total_steps / args.lr_warmup, 1) if args.lr_warmup else 1
        decay = (1 + math.cos(math.pi * progress)) / 2 if args.lr_decay else 1
        self.optimizers["student"].param_groups[0]["lr"] = args.lr * warmup * decay
        if args.redraw and args.color_prior:
            self.student.prior.count(*(view[:2] for view in truth))  # two stacks are enough
        return super().update_student(images, label, progress, *truth)


class Muon(torch.optim.Adam):
    """Adam, but a convolution moves along its momentum made orthogonal (Jordan et al. 2024)."""

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        for weight in filter(lambda weight: weight.ndim == 4, group["params"]):
            state = self.state.setdefault(weight, {"step": 0, "mean": torch.zeros_like(weight)})
            ahead = weight.grad.lerp(state["mean"].lerp_(weight.grad, 0.1), 0.9)  # Nesterov's
            weight -= 15 * group["lr"] * orthogonal(ahead.flatten(1)).view(weight.shape)
            weight.grad = None  # so that Adam passes over it
        return super().step(closure)


def orthogonal(matrix: Tensor) -> Tensor:
    """Newton-Schulz steps, which keep the singular vectors and bring each singular value near 1."""
    matrix = matrix / (matrix.norm() + 1e-7)
    for _ in range(5):
        gram = matrix @ matrix.T
        matrix = 3.4445 * matrix + (2.0315 * gram @ gram - 4.775 * gram) @ matrix
    return matrix


def weighted_sum(losses: Tensors) -> Any:
    weights = {"losses/redrawing": REDRAWING_SCALE}
    return sum(weights.get(name, 1) * loss for name, loss in losses.items())


def with_noise(action: np.ndarray, deviation: float) -> np.ndarray:
    """Without noise the expert's episodes are all alike, and show no recovery from a mistake."""
    if not deviation:
        return action
    return (action + deviation * torch.randn(len(action)).numpy()).clip(-1, 1)


def sparsity_weight(args: Args, step: float) -> float:
    warmup = legacy("lam_warmup")(step, args.lam_warmup) if args.lam_warmup else 1
    return args.lam * args.lam_scale * warmup


def sampled_features(z: Tensor, mask: Tensor) -> Tensor:
    from fovea_legacy import sample_mask  # --compile cannot trace `legacy`

    return z * sample_mask(mask)


def check_additions(args: Args) -> Args:
    if args.redraw and (args.keypoints or args.color_prior or not args.unet):
        args = legacy("choose_student")(args)
    if args.preset == "quick" and not (args.redraw or args.keypoints or args.lr_warmup):
        risk = "without --redraw, quick can collapse to one action"
        print(f"warning: {risk}. Add --lr-warmup 2000.", file=sys.stderr)
    return teachers.follow(args, SCRIPT)


# -------------------------------------------- Students --------------------------------------------


def make_student(size: int, action_dim: int, args: Args) -> nn.Module:
    kind = UNetStudent if args.redraw else SmallStudent if args.small_encoder else PaperStudent
    if args.keypoints or (not args.unet if args.redraw else args.split_frames):
        kind = legacy("retired_student")
    student = kind(size, action_dim, args)
    to_device(student.apply(orthogonal_init), args.device)
    return student


class SmallStudent(PaperStudent):
    LAYERS = (16, 4, 3), (32, 3, 2), (64, 3, 2), (64, 3, 1)


class UNetStudent(nn.Module):
    """π in `quick`: it draws what the mask keeps, small and on black, and acts on the drawings.

    An action is a few numbers, from which it takes very long to learn what to ignore. A drawing
    has a target at every pixel, as in RCAN (James et al. 2019).
    """

    def __init__(self, size: int, action_dim: int, args: Args) -> None:
        super().__init__()

        def block(inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> nn.Module:
            conv = nn.Conv2d(inputs, outputs, kernel, stride, (kernel - 1) // 2, bias=False)
            return Convolutions(conv, nn.BatchNorm2d(outputs), nn.ReLU(True), bf16=args.bf16)

        self.down = nn.ModuleList([block(3, 32, 6, 4), block(32, 48, 3, 2)])
        bottom = block(48, 64, 3, 2), block(64, 64), block(64, 64), nn.Conv2d(64, 48, 1)
        self.bottom = nn.Sequential(*bottom)
        middle = nn.Sequential(block(48, 48), nn.Conv2d(48, 32, 1))
        top = nn.Sequential(block(32, 32), nn.Conv2d(32, 12, 1), nn.PixelShuffle(2))
        self.up = nn.ModuleList([middle, top])
        late = block(3 * args.frame_stack, 32, 4, 2), block(32, 48, 3, 2), block(48, 64, 3, 2)
        self.late = nn.Sequential(*late, nn.Flatten())
        side = math.ceil(size // 4 / 4)
        trunk = nn.Linear(64 * side**2, args.feature_dim), nn.LayerNorm(args.feature_dim), nn.ReLU()
        hidden = nn.Linear(args.feature_dim, args.hidden_dim), nn.ReLU()
        self.head = nn.Sequential(*trunk, *hidden, nn.Linear(args.hidden_dim, action_dim))

    def forward(self, pixels: Tensor) -> Tensor:
        return self.from_unit(to_unit(pixels)).clamp(-1, 1)

    def from_unit(self, images: Tensor) -> Tensor:
        return self.act(self.draw(images).sigmoid())

    def draw(self, images: Tensor) -> Tensor:
        """(B, 3 * frames, H, W) -> logits, (B, 3 * frames, H / 2, W / 2). Each frame is alone."""
        skips = [centred(by_frame(images).flatten(0, 1))]
        for down in self.down:
            skips.append(down(skips[-1]))
        features = self.bottom(skips[-1])
        for up in self.up:
            skip = skips.pop()
            features = up(skip + F.interpolate(features, skip.shape[2:]))
        side = images.shape[-1] // 2
        logits = features[..., :side, :side] - 4  # it starts nearly black
        return logits.unflatten(0, (images.shape[0], -1)).flatten(1, 2)

    def act(self, drawings: Tensor) -> Tensor:
        """There is no tanh: at this learning rate it can saturate, and give one action for good."""
        changes = drawings[:, 3:] - drawings[:, :-3]
        return self.head(self.late(torch.cat([drawings[:, -3:], changes], dim=1)))


def true_drawings(obs: Tensor, mask: Tensor, side: int) -> Tensor:
    """The clean frames under their masks, shrunk."""
    kept = (by_frame(obs) * mask[:, :, None]).flatten(1, 2)
    return F.avg_pool2d(kept, obs.shape[-1] // side).clamp(0, 1)


# ------------------------------------ Masks and augmentations -------------------------------------


class MaskCache:
    """Once the mask has stopped learning, a frame's mask is computed when first drawn, and kept."""

    def __init__(self, model: MaskModel, replay: Replay) -> None:
        self.model = model
        self.replay = replay
        frames = replay.columns["frame"]
        side = frames.shape[2] // 2
        self.masks = frames.new_empty(replay.capacity, side, side, device=replay.device)
        self.rows = torch.full((replay.capacity,), -1, dtype=torch.int32)  # whose each place holds

    def __call__(self, rows: Tensor) -> Tensor:
        places = rows % len(self.rows)
        # One at a time, so that a resumed run, which finds other rows missing, gets the same bits.
        for row in rows[self.rows[places] != rows].unique():
            mask = self.model(to_unit(self.replay.get("frame", row[None])))[0, 0]
            place = int(row) % len(self.rows)
            self.masks[place] = (255 * mask).round()
            self.rows[place] = row
        return to_unit(self.masks[upload(places, self.replay.device)])


def color_bins(images: Tensor, levels: int = 16) -> Tensor:
    """(B, frames, H, W): each pixel's colour, as one of levels³."""
    red, green, blue = by_frame(((levels - 0.01) * images).int()).unbind(2)
    return (red * levels + green) * levels + blue


def count_colors(colors: Tensor, masks: Tensor, images: Tensor) -> None:
    """Running sums over about 50 batches, for each colour: of the mask on it, and of its pixels."""
    both = torch.stack([masks.flatten(), torch.ones_like(masks).flatten()])
    colors.mul_(0.98).index_add_(1, color_bins(images).flatten().long(), both)


def tighten(masks: Tensor, images: Tensor, colors: Tensor) -> Tensor:
    """Near what the mask keeps, each pixel gets the mask's mean over all pixels of its colour.

    The mask has half a frame's resolution, so it spares a halo of the training scene, which would
    outline the robot in training only. The halo's colours are mostly found outside the mask.
    """
    kept, seen = colors
    means = (kept / (seen + 1)).index_select(0, color_bins(images).flatten())  # faster than [ ]
    return means.view_as(masks) * (masks > 0.2)


def scramble(obs: Tensor, mask: Tensor, strong: Tensor, deviation: float) -> Tensor:
    """Each frame's colours pass through a random matrix, so that only shape tells the robot.

    The training scene is tinted, and so is its share of the robot's edge, or that would outline the
    robot in training only. Some stacks keep that scene, above a random row or below it.
    """
    frames = by_frame(obs)
    shape = *frames.shape[:2], 1, 1
    strength = deviation * (1.6 * torch.rand(shape, device=obs.device)).clamp(max=1.2)
    matrices = strength * torch.randn(*shape[:2], 3, 3, device=obs.device)
    recolored = (frames + (matrices @ frames.flatten(3)).view_as(frames)).clamp(0, 1)
    rows = torch.linspace(0, 1, obs.shape[2], device=obs.device)[:, None]
    above = rows < torch.rand(*shape, 1, device=obs.device)
    top, bottom = 0.35 * torch.randn(2, *shape[:2], 3, 1, 1, device=obs.device)
    tinted = (recolored + scene_share(frames, mask) * torch.where(above, top, bottom)).clamp(0, 1)
    left = torch.rand(len(obs), 1, 1, 1, 1, device=obs.device) < torch.where(above, 0.2, 0.3)
    scene = torch.lerp(by_frame(strong), tinted, left.float())
    return masked_blend(tinted.flatten(1, 2), scene.flatten(1, 2), mask)


def scene_share(frames: Tensor, mask: Tensor) -> Tensor:
    """Where each pixel lies from the mask's mean colour, 0, to the frame's, 1."""
    mask = mask[:, :, None]
    robot = (frames * mask).sum((3, 4), True) / (mask.sum((3, 4), True) + 1e-3)
    axis = frames.mean((3, 4), True) - robot
    along = ((frames - robot) * axis).sum(2, True)
    return (along / (axis.square().sum(2, True) + 1e-3)).clamp(0, 1)


def tilt(drawings: Tensor, radians: float) -> Tensor:
    """Every third stack is turned by up to this angle, and zoomed by half as large a share."""
    chosen = drawings[::3]
    angle, zoom = radians * (2 * torch.rand(2, len(chosen), device=drawings.device) - 1)
    cos, sin = angle.cos(), angle.sin()
    turns = torch.stack([cos, -sin, 0 * cos, sin, cos, 0 * cos], dim=1) * (1 + zoom[:, None] / 2)
    grid = F.affine_grid(turns.view(-1, 2, 3), list(chosen.shape), align_corners=False)
    return drawings.slice_scatter(F.grid_sample(chosen, grid, align_corners=False), step=3)


# --------------------------------------------- Speed ----------------------------------------------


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
ABOVE_ZERO |= {"batch_size", "buffer_size", "lr", "feature_dim", "hidden_dim", "mask_lr"}
ABOVE_ZERO |= {"mask_batch_size", "mask_channels", "episode_steps", "checkpoint_every"}
ABOVE_ZERO |= {"eval_short_episodes", "eval_episodes", "lam_scale"}
MAY_BE_ZERO = {"seed", "eval_every", "lam", "beta", "alpha_start", "alpha_end", "alpha_spread"}
MAY_BE_ZERO |= {"overlay_drift", "robot_jitter", "mask_steps", "lam_warmup", "lr_warmup"}
MAY_BE_ZERO |= {"recolor_share", "expert_noise", "scramble", "clean_share", "tilt"}
AT_MOST_ONE = {"alpha_start", "alpha_end", "recolor_share", "clean_share"}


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


def start_run(args: Args, agent: Eagle, replay: Replay, episode: Episode) -> tuple[Run, Callable]:
    """Opens or resumes the run and finds its expert. A given one is checked first."""
    expert, given = open_expert(args.expert, args) if args.expert else (None, None)
    parts = {"networks": agent, **agent.optimizers, "episode": episode}
    run = Run(args, parts, replay, overlay=agent.overlays, expert_sha1=given)
    teacher = given
    if expert is None:
        preset = "quick" if args.preset == "reduced" else args.preset
        flags = {"env": args.env, "preset": preset, "action-repeat": args.action_repeat}
        path = cache.produce(run, "drqv2_expert", "policy.pt2", flags | {"seed": args.seed})
        expert, teacher = open_expert(str(path), args)
    run.record(teacher=teacher)
    return run, expert


def open_expert(name: str, args: Args) -> tuple[Callable, str | None]:
    """A function from a state to an action, which has been tried out, and its fingerprint."""
    if experts.is_importable(name):
        return teachers.from_name(name, args)
    path = cache.find_program(name, "policy.pt2")
    stored = read_file(path)
    network = move_to_device_pass(stored["program"], "cpu").module()
    example = stored["program"].example_inputs[0][0].cpu()

    @torch.no_grad()
    def expert(state: np.ndarray) -> np.ndarray:
        """Another's export may take one state, or a batch of a fixed size."""
        action = network(torch.from_numpy(state).to(example.dtype).expand_as(example))
        return np.asarray(action[0] if example.ndim > 1 else action)

    return teachers.from_file(expert, path, stored, args), origins.file_hash(path)


def legacy(name: str) -> Any:
    """A name that a release had here. It has moved to `envs`, or no preset uses it."""
    if name.startswith("_"):
        raise AttributeError(name)
    return importlib.import_module("fovea_legacy").find(name, globals())


__getattr__ = legacy

if __name__ == "__main__":
    with exiting():
        main(parse_args())
