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
"""

import copy
import fnmatch
import hashlib
import json
import math
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field, replace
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
from envs.stopping import STOP, exiting, on_signal


@dataclass
class Args:
    """EAGLE. A flag overrides the preset."""

    env: str = "walker_walk"  # task, as listed by `python -m envs list`, or a gymnasium id
    env_kwargs: dict[str, str] = field(default_factory=dict)  # for a gymnasium id: KEY VALUE ...
    seed: int = 0  # seeds the networks, the episodes and every random draw
    preset: Literal["auto", "paper", "quick", "smoke"] = "auto"  # auto: paper on a GPU, else quick
    device: str = "auto"  # cpu, cuda or cuda:N
    run_dir: str | None = None  # the run's folder; by default under runs/, named for the settings
    expert: str | None = None  # a run's folder, .pt2 or module:callable; by default one is trained

    # The environments
    num_envs: int = 16  # environments side by side; the paper has one
    action_repeat: int = 2  # simulator frames to an agent step
    frame_stack: int = 3  # frames in an observation
    image_size: int | None = None  # side of a frame in pixels; by default the task's
    camera: str | None = None  # a camera's name or number; by default the task's
    proprio: bool = False  # the student also gets the robot's own joints; the paper's does not

    # The student (Table 6, and DrQ-v2's where it is silent)
    total_steps: int = 500_000  # agent steps, over all environments
    start_steps: int = 256  # steps collected before the first update
    update_every: int = 2  # steps to an update
    batch_size: int = 256  # observations to an update
    buffer_size: int = 500_000  # steps that the replay keeps
    lr: float = 1e-4  # the student's learning rate
    decay_steps: int = 0  # it falls to 0 over this many final steps; the paper's is constant
    feature_dim: int = 50  # width of its trunk
    hidden_dim: int = 1024  # width of the layers after that

    # The mask
    mask: bool = True  # learn a mask; without one the whole image is augmented (E+Aug)
    lam: float = 0.001  # λ of Eq. 5, the weight of sparsity
    lam_scale: float = 1.0  # multiplies λ where little moves, as on RMDB and DOGB
    beta: float = 0.5  # β of Eq. 5, the weight of the control loss
    ae: bool = True  # use the auto-encoder loss
    mask_lr: float = 1e-4  # the mask's learning rate
    mask_batch_size: int = 256  # pairs of frames to a mask update, from the student's batch
    mask_channels: int = 32  # width of the mask's networks

    # The augmentation
    aug: Literal["overlay", "conv", "none"] = "overlay"  # the strong augmentation
    alpha_start: float = 0.4  # α, the overlaid picture's weight, at first
    alpha_end: float = 0.9  # and at last
    overlay_dir: str | None = None  # pictures; by default Places365 if downloaded, else generated
    overlay_count: int = 65_536  # pictures that are drawn from there

    # Speed, checkpoints and evaluation
    compile: bool = True  # torch.compile the losses
    bf16: bool = True  # train in bfloat16, if the device has it
    fast_render: bool = False  # coarser shapes and shadows, but in the final evaluation
    checkpoint_every: int = 50_000  # steps between checkpoints
    eval_every: int = 100_000  # steps between short evaluations, for the curves; 0 for none
    eval_modes: tuple[str, ...] = ("train", "color_easy", "color_hard", "video_easy", "video_hard")
    """modes to score"""
    eval_episodes: int = 30  # episodes a mode in the final evaluation
    video_dir: str | None = None  # clips for the video modes, in place of the benchmark's
    track: bool = False  # also log to Weights & Biases


# The defaults above are `paper`. Each row that matches "preset task" applies, from the top down.
PRESETS: dict[str, dict[str, Any]] = {
    "quick *": dict(  # the same method, at a CPU's size
        num_envs=2, total_steps=16_000, start_steps=64, batch_size=32, lr=5e-4, decay_steps=6000,
        hidden_dim=256, mask_lr=2e-3, mask_batch_size=8, mask_channels=16, overlay_count=8192,
        fast_render=True, checkpoint_every=1000, eval_every=6000,
        eval_modes=("train", "video_hard"), eval_episodes=20),
    "quick walker_walk": dict(total_steps=36_000, decay_steps=12_000),
    "quick walker_stand": dict(action_repeat=4),  # action repeats as in the experts' `quick`
    "quick cartpole_*": dict(action_repeat=8, total_steps=30_000, decay_steps=10_000),
    "quick ball_in_cup_*": dict(action_repeat=4),
    "quick cheetah_run": dict(action_repeat=4),
    "quick finger_turn_*": dict(action_repeat=4),
    "quick finger_spin": dict(action_repeat=1),
    "smoke *": dict(
        num_envs=1, action_repeat=100, total_steps=30, start_steps=8, batch_size=4, hidden_dim=32,
        mask_channels=8, overlay_count=8, compile=False, fast_render=True, checkpoint_every=12,
        eval_every=20, eval_modes=("train", "color_hard", "video_hard"), eval_episodes=1),
    "* rmdb_*": dict(
        action_repeat=1, frame_stack=1, lam=0.01, lam_scale=0.3, aug="conv",
        eval_modes=("train", "test1", "test2", "test3", "test4", "test5")),
    "* dogb_*": dict(
        action_repeat=1, frame_stack=1, lam=0.01, lam_scale=0.1, buffer_size=100_000,
        eval_modes=("train", "backgrounds", "scenarios")),
    "[pq]* *:*": dict(action_repeat=1),  # a gymnasium environment, under paper and quick
    "* *:Fetch*": dict(frame_stack=1, lam=0.01, lam_scale=0.3),  # as on RMDB
    "[pq]* metaworld:*": dict(action_repeat=2, frame_stack=1, lam=0.01, lam_scale=0.05),
    "quick dogb_*": dict(action_repeat=4),
    "smoke rmdb_*": dict(action_repeat=5),
    "smoke dogb_*": dict(action_repeat=50),
}  # fmt: skip

Tensors = dict[str, Tensor]

# ------------------------------------------- The method -------------------------------------------
# A batch's "frames" are uint8 (B, K + 1, 3, H, W): an observation's K frames, then the next one.

# The paper does not say how its norms are scaled, and that decides whether a mask appears. We take
# each term's mean, and under these factors the paper's β and λ then give a clean mask.
CONTROL_SCALE = 0.01
SPARSITY_SCALE = 5.0


class Eagle(nn.Module):
    def __init__(self, size: int, joints: int, actions: int, pictures: Tensor, args: Args) -> None:
        super().__init__()
        self.args = args
        self.pictures = pictures
        self.student = Student(size, joints, actions, args).apply(orthogonal_init)
        self.mask_model = MaskModel(size, actions, args.mask_channels)
        self.to(args.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.optimizers = {"student": adam(self.student, args.lr)}
        self.optimizers["mask"] = adam(self.mask_model, args.mask_lr)
        self.losses = {"student": compiled(self.student_losses, args)}
        self.losses["mask"] = compiled(self.mask_losses, args)

    def mask_losses(self, batch: Tensors) -> Tensors:
        """From two consecutive frames, and the expert's action at the first."""
        args, model = self.args, self.mask_model.train()
        source, target = (batch["frames"][: args.mask_batch_size, -2:] / 255).unbind(1)
        with torch.no_grad():  # Figure 2: no gradient passes through the source
            z_source, m_source = model.encode(source)
        z_target, m_target = model.encode(target)
        z_blended = z_target * m_target + z_source * (1 - m_source) * (1 - m_target)  # Eq. 1
        kept = torch.cat([z_source * m_source, z_target * m_target], dim=1)
        rec = F.mse_loss(model.decoder(z_blended), target)  # Eq. 2
        ae = F.mse_loss(model.decoder(z_target), target)  # Eq. 3
        ctl = F.mse_loss(model.control(kept), batch["label"][: len(kept)])  # Eq. 4
        sps = m_target.mean()
        beta = args.beta * CONTROL_SCALE
        lam = args.lam * args.lam_scale * SPARSITY_SCALE
        loss = rec + args.ae * ae + beta * ctl + lam * sps  # Eq. 5
        return {"mask": loss, "rec": rec, "ae": ae, "ctl": ctl, "sps": sps}

    @torch.no_grad()
    def augment(self, batch: Tensors) -> tuple[Tensor, Tensor, Tensor]:
        """The observed frames, their masks, and o_aug of Eq. 6. Each is (B, K, channels, H, W)."""
        frames = batch["frames"][:, :-1] / 255
        strong = frames
        if self.args.aug == "overlay":
            strong = random_overlay(frames, self.pictures, batch["alpha"])
        if self.args.aug == "conv":
            strong = random_conv(frames)
        mask = torch.zeros_like(frames[:, :, :1])
        if self.args.mask:  # by the running statistics, or a frame's mask depends on its batch
            mask = self.mask_model.eval()(frames.flatten(0, 1)).view_as(mask)
        return frames, mask, mask * frames + (1 - mask) * strong  # Eq. 6

    def student_losses(self, batch: Tensors) -> Tensors:
        _, _, augmented = self.augment(batch)
        action = self.student.train()(255 * augmented.flatten(1, 2), batch.get("proprio"))
        return {"student": (action - batch["label"]).square().sum(dim=1).mean()}  # Eq. 7

    def update(self, batch: Tensors) -> Tensors:
        """Algorithm 1, lines 18 to 21."""
        self.optimizers["student"].param_groups[0]["lr"] = batch["lr"]
        losses: Tensors = {}
        for name in ("mask", "student") if self.args.mask else ("student",):
            with autocast(self.args):
                losses |= self.losses[name](batch)
            descend(self.optimizers[name], losses[name])
        return {name: loss.detach() for name, loss in losses.items()}


def main(args: Args) -> None:
    """Algorithm 1, lines 13 to 23. Lines 5 to 12, which train the expert, are drqv2_expert.py."""
    args = prepare(args)
    with make_envs(args) as env, Run(args, env) as run:
        size = env.single_observation_space["pixels"].shape[-1]
        pictures = load_pictures(run, size, needed=args.aug == "overlay")
        agent = Eagle(size, env.joints, env.single_action_space.shape[0], pictures, args)
        update = graphed(agent.update, args)
        replay = Replay(args, row_bytes=3 * size**2)
        expert = load_expert(run)
        # Line 15: an episode is the student's, unless it has had more steps than the expert.
        turns = {"student": torch.tensor(False), "lead": torch.arange(args.num_envs) % 2}
        obs = run.begin(replay, turns, networks=agent, **agent.optimizers)

        for step in run.steps():
            label = expert(obs["state"])
            proprio = {"proprio": obs["proprio"]} if args.proprio else {}
            replay.add(age=obs["age"], frame=obs["pixels"][:, -3:], label=label, **proprio)
            begins = torch.from_numpy(obs["age"] == 0)
            turns["student"] = torch.where(begins, turns["lead"] <= 0, turns["student"])
            turns["lead"] += torch.where(turns["student"], 1, -1)
            guess = act(agent.student, obs["pixels"], *proprio.values())
            action = np.where(turns["student"][:, None], guess, label)

            # A GPU works through these updates while the environments step.
            for _ in run.updates():
                run.log_losses(update(sample_batch(replay, step, args)))
            obs, _, terminated, truncated, info = env.step(action)

            for index in np.flatnonzero(terminated | truncated):
                name = "episodic_return" if turns["student"][index] else "expert_return"
                run.log_score(name, info["score"][index])
            if panel_due(run):
                with torch.random.fork_rng([]):  # or looking would change the training
                    draw_panel(run, agent.augment(sample_batch(replay, step, args)))
            for mode in args.eval_modes if run.due(args.eval_every) else ():
                run.log_score(f"eval_{mode}", evaluate(agent.student, env, mode, episodes=2))

        run.export(agent.student)
        if args.mask:
            mask, caveats = envs.score_mask(lambda x: act(agent.mask_model, x), expert, env)
            run.results |= {"mask": mask, "caveats": run.results["caveats"] + caveats}
        for mode in args.eval_modes:
            film = run.dir / f"{mode}.mp4"
            run.report(mode, evaluate(agent.student, env, mode, args.eval_episodes, film))
        print(envs.score_table(run.results["eval"], run.results["caveats"]))


@torch.no_grad()
def act(network: nn.Module, *inputs: np.ndarray) -> np.ndarray:
    device = next(network.parameters()).device
    return network.eval()(*(torch.from_numpy(each).to(device) for each in inputs)).cpu().numpy()


def evaluate(
    policy: nn.Module, env: envs.Tasks, mode: str, episodes: int, film: Path | None = None
) -> dict[str, Any]:
    """On one thread and one observation at a time: an action's last bit changes the return."""
    policy, threads = for_cpu(policy), torch.get_num_threads()
    torch.set_num_threads(1)
    with env.evaluation(mode, episodes, final=bool(film)) as test:
        obs, _ = test.reset()
        while not (test.done or STOP.is_set()):
            seen = [torch.from_numpy(obs[name]).split(1) for name in env.inputs]
            obs, *_ = test.step(torch.cat(list(map(policy, *seen))).numpy())
        torch.set_num_threads(threads)
        return test.score(film)


# -------------------------------------------- Networks --------------------------------------------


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


class Student(nn.Module):
    """π: DrQ-v2's encoder and actor, from pixels in [0, 255], and any joints, to actions."""

    def __init__(self, size: int, joints: int, action_dim: int, args: Args) -> None:
        super().__init__()
        self.encoder = nn.Sequential(nn.Conv2d(3 * args.frame_stack, 32, 3, stride=2), nn.ReLU())
        for _ in range(3):
            self.encoder.extend([nn.Conv2d(32, 32, 3), nn.ReLU()])
        features = 32 * ((size - 1) // 2 - 6) ** 2
        trunk = nn.Linear(features, args.feature_dim), nn.LayerNorm(args.feature_dim), nn.Tanh()
        actor = mlp(args.feature_dim + joints, args.hidden_dim, action_dim)
        self.head = nn.Sequential(*trunk, actor)

    def forward(self, pixels: Tensor, proprio: Tensor | None = None) -> Tensor:
        trunk, actor = self.head[:-1], self.head[-1]
        features = self.encoder(pixels / 255 - 0.5)
        features = trunk(features.movedim(1, 3).flatten(1))  # channels last, as in memory
        if proprio is not None:
            features = torch.cat([features, proprio], dim=1)
        return actor(features).float().tanh()  # bfloat16 would round it to ±1, with no gradient


def mlp(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    layers = nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, hidden), nn.ReLU()
    return nn.Sequential(*layers, nn.Linear(hidden, outputs))


def orthogonal_init(layer: nn.Module) -> None:
    if isinstance(layer, nn.Linear | nn.Conv2d):
        nn.init.orthogonal_(layer.weight, gain=1 if isinstance(layer, nn.Linear) else math.sqrt(2))
        if layer.bias is not None:
            nn.init.zeros_(layer.bias)


# ----------------------------------------- Augmentations ------------------------------------------


def random_shift(frames: Tensor) -> Tensor:
    """Moves each sample, (B, ..., H, W), by up to 4 pixels each way. The edge repeats."""
    size = frames.shape[-1]
    windows = pad(frames.flatten(1, -3), 4).unfold(2, size, 1).unfold(3, size, 1)
    top, left = torch.randint(9, (2, len(frames)), device=frames.device)
    return windows[torch.arange(len(frames), device=frames.device), :, top, left].view_as(frames)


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


# --------------------------------------------- Replay ---------------------------------------------


def sample_batch(replay: "Replay", step: int, args: Args) -> Tensors:
    alpha = args.alpha_start + (args.alpha_end - args.alpha_start) * step / args.total_steps
    left = min(1, max(0, args.total_steps - step) / args.decay_steps) if args.decay_steps else 1
    rows = replay.sample(args.batch_size, args.frame_stack)
    stacks = torch.cat([replay.stacks(rows, args.frame_stack), rows[:, None] + replay.width], dim=1)
    batch = {
        "frames": random_shift(replay.get("frame", stacks)),  # by one shift, or all seems to move
        "label": replay.get("label", rows),
        "alpha": torch.full((), alpha, device=args.device),
        "lr": torch.full((), args.lr * left, device=args.device),
    }
    if args.proprio:
        batch["proprio"] = replay.get("proprio", rows)
    return batch


class Replay:
    """A ring with a row for each observation, which holds only its newest frame.

    Rows are numbered from the start of the run, and row r + width follows row r in its environment.
    A row's age is its step within its episode. The names given to `add` become the columns.
    """

    def __init__(self, args: Args, row_bytes: int) -> None:
        self.width = args.num_envs
        self.capacity = math.ceil(min(args.buffer_size, args.total_steps) / self.width) * self.width
        self.count = 0
        self.columns: Tensors = {}
        self.device = self.home = args.device
        nbytes = self.capacity * row_bytes
        if "cuda" in args.device and nbytes > 0.7 * torch.cuda.mem_get_info()[0]:
            print("The replay does not fit on the GPU, and stays on the host.")
            self.home = "cpu"
        if self.home == "cpu" and nbytes > machine.memory_limit():
            raise UserError(f"The replay's {nbytes / 1e9:.1f} GB do not fit. Lower --buffer-size.")

    def add(self, **rows: np.ndarray | Tensor) -> None:
        places = (self.count + torch.arange(len(rows["age"]))) % self.capacity
        for name, value in rows.items():
            home = "cpu" if name == "age" else self.home  # so that sampling does not wait for a GPU
            value = torch.as_tensor(value, device=home)
            if name not in self.columns:
                self.columns[name] = value.new_empty(self.capacity, *value.shape[1:])
            self.columns[name][places] = value
        self.count += len(places)

    def get(self, name: str, rows: Tensor) -> Tensor:
        column = self.columns[name]
        places = (rows.flatten() % self.capacity).to(column.device, non_blocking=True)
        return column.index_select(0, places).unflatten(0, rows.shape).to(self.device)

    def age(self, rows: Tensor) -> Tensor:
        return self.columns["age"][rows % self.capacity]

    def sample(self, batch_size: int, frame_stack: int = 1) -> Tensor:
        """Rows that begin a transition, and whose earlier frames are still in the ring."""
        oldest = max(0, self.count - self.capacity + (frame_stack - 1) * self.width)
        rows = torch.empty(0, dtype=torch.long)
        while len(rows) < batch_size:
            drawn = torch.randint(oldest, self.count - self.width, (2 * batch_size,))
            rows = torch.cat([rows, drawn[self.age(drawn + self.width) > 0]])
        return rows[:batch_size]

    def stacks(self, rows: Tensor, frame_stack: int) -> Tensor:
        """The rows of each observation's frames, oldest first. An episode's first one repeats."""
        back = torch.arange(frame_stack).flip(0).minimum(self.age(rows)[:, None])
        return rows[:, None] - back * self.width


# ------------------------ Housekeeping: no part of the method is below here -----------------------

NAME = Path(__file__).stem
CODE = origins.code_fingerprint(__file__)  # without comments and layout
FORMAT = 2  # of the files in a run's folder
# What may change when a run goes on. Of a path, the content that it leads to counts instead.
FREE = {"device", "compile", "bf16", "track", "checkpoint_every", "eval_every", "eval_modes"}
FREE |= {"eval_episodes", "run_dir", "expert", "video_dir", "overlay_dir", "overlay"}
RANGES = {  # a flag that is not listed may be any number
    "num_envs action_repeat frame_stack update_every batch_size checkpoint_every": (1, 2**31),
    "feature_dim hidden_dim mask_batch_size mask_channels overlay_count eval_episodes": (1, 2**31),
    "seed start_steps decay_steps lam lam_scale beta eval_every": (0, 2**31),
    "alpha_start alpha_end": (0, 1),
    "lr mask_lr": (1e-9, 1),
}


def make_envs(args: Args) -> envs.Tasks:
    if args.image_size is not None and (args.image_size < 48 or args.image_size % 2):
        raise UserError(f"--image-size cannot be {args.image_size}. Give an even 48 or more.")
    names = "action_repeat", "frame_stack", "image_size", "camera", "fast_render", "video_dir"
    view = {name: getattr(args, name) for name in (*names, "proprio")}
    return envs.make_vec_env(args.env, args.num_envs, seed=args.seed, device=args.device, **view)


def load_pictures(run: "Run", size: int, needed: bool = True) -> Tensor:
    args = run.args
    if not needed:
        if args.overlay_dir:
            raise UserError("This run overlays no pictures. Leave out --overlay-dir.")
        return torch.empty(0)
    pictures, source = envs.load_pictures(args.overlay_dir, args.overlay_count, size, args.seed)
    run.config |= source
    return torch.from_numpy(pictures).to(args.device)


def load_expert(run: "Run") -> envs.Expert:
    """Unless one is given or scripted, drqv2_expert.py makes one, and the run keeps a copy."""
    args, given = run.args, run.args.expert or envs.find_task(run.args.env).expert
    file = Path(args.run_dir or "", "drqv2_expert.pt2").expanduser()
    if not (given or (args.run_dir and file.exists())):
        file = run_script("drqv2_expert", args, "env", "preset", "seed", "action_repeat", "device")
        run.copies["drqv2_expert.pt2"] = file
    expert = envs.load_expert(given or file, args.env, args.action_repeat, args.seed)
    run.config["expert_sha1"] = expert.sha1
    run.results["caveats"] += expert.caveats
    return expert


def run_script(script: str, args: Args, *names: str) -> Path:
    """Runs another script with the flags of these names, and returns the network that it made."""
    envs.check_that_a_child_finds(args.env, script)
    flags = [f"--{name.replace('_', '-')}={getattr(args, name)}" for name in names]
    environ = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-P", "-m", script, *flags]
    child = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environ)
    with on_signal(child.terminate):  # it saves and ends, and so do we
        print(said := child.communicate()[0], end="")
    if child.returncode:
        sys.exit(child.returncode if child.returncode > 0 else f"error: {script}.py was killed.")
    return next(Path(re.findall(r"from step \d+, in (.+)", said)[0]).glob("*.pt2"))


def panel_due(run: "Run") -> bool:
    due = run.due(run.args.checkpoint_every) or run.due(run.args.total_steps)
    return bool(due and run.progress["updates"])


def draw_panel(run: "Run", views: tuple[Tensor, ...]) -> None:
    rows = [view[:8].flatten(1, 2).cpu().numpy() for view in views]
    run.writer.add_image("panel", panels.write(run.dir / "panel.png", rows), run.progress["step"])


def adam(network: nn.Module, lr: float, beta1: float = 0.9) -> torch.optim.Optimizer:
    return torch.optim.Adam(network.parameters(), lr, (beta1, 0.999), fused=True, capturable=True)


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

    def __init__(self, args: Args, env: envs.Tasks) -> None:
        super().__init__()
        self.args, self.env = args, env
        self.config = json.loads(json.dumps({"algo": NAME, **asdict(args)}))
        self.copies: dict[str, Path] = {}  # inputs that the folder keeps
        self.results: dict[str, Any] = {"eval": {}, "caveats": []}
        self.progress: dict[str, Any] = {"step": 0, "updates": 0, "seconds": 0.0, "pieces": []}
        env.check_modes(args.eval_modes)
        if args.run_dir:  # a folder that cannot be written is found before an expert is trained
            files.lock(Path(args.run_dir).expanduser(), wait=True).release()

    def open(self, args: Args) -> None:
        self.identity = {name: self.config[name] for name in sorted(self.config.keys() - FREE)}
        digest = hashlib.sha1(f"{self.identity}{CODE}".encode()).hexdigest()[:8]
        name = re.sub("[:/]", "-", f"{args.env[:150]}_{args.preset}_seed{args.seed}_{digest}")
        self.dir = Path(args.run_dir or f"runs/{NAME}/{name}").expanduser()
        self.checkpoint = self.dir / "checkpoint.pt"
        self.callback(files.lock(self.dir, wait=True).release)  # parallel runs may share an expert

        stored: dict[str, Any] = {"code": [], "id": os.urandom(8).hex()} | stored_config(self.dir)
        for name, value in self.identity.items():
            if stored.get(name, value) != value:
                raise UserError(f"{self.dir} has another {name}. Choose another --run-dir.")
        edited = stored["code"][-1:] != [CODE]
        if (self.dir / "policy.pt2").exists():
            if edited or not self.checkpoint.exists():
                cause = f"another text of {NAME}.py" if edited else "a run without its checkpoint"
                fix = "Choose another --run-dir, or give this one to `fovea evaluate` or --expert."
                raise UserError(f"{self.dir} holds the policy of {cause}. {fix}")
            for name in stored.keys() & {"device", "compile", "bf16"}:
                self.config[name] = stored[name]  # these say how the policy was trained
        stored["code"] += [CODE] if edited else []
        self.config = stored | self.config

    def begin(self, replay: Replay, tensors: Tensors, **parts: Any) -> dict[str, np.ndarray]:
        """Loads what it is given from the checkpoint, if there is one. Returns the observation."""
        args, self.replay, self.tensors, self.parts = self.args, replay, tensors, parts
        self.open(args)
        snapshot = self.load() if self.checkpoint.exists() else None
        if (self.dir / "results.json").exists():
            old = read(self.dir / "results.json")
            self.results |= {key: old[key] for key in old if key not in {*self.config, "caveats"}}
        write(self.dir / "config.json", self.config)
        for name, source in self.copies.items():
            files.write_bytes(self.dir / name, source.read_bytes())
        if args.track:
            about = dict(id=self.config["id"], name=self.dir.name, config=self.config, dir=self.dir)
            about |= dict(project=os.getenv("WANDB_PROJECT", "fovea"), sync_tensorboard=True)
            self.enter_context(import_module("wandb").init(resume="allow", **about))
        step = self.progress["step"]
        print(f"{NAME}: {args.env}, {args.preset}, {args.device}, from step {step}, in {self.dir}")
        self.writer = self.enter_context(SummaryWriter(self.dir, purge_step=step + 1))
        torch.cuda.manual_seed(args.seed << 32 | step)  # or it would draw its first numbers again
        return self.env.reset(options={"snapshot": snapshot})[0]

    def steps(self) -> Iterator[int]:
        """Counts the remaining steps, and saves when due, at the end and on a signal."""
        args, progress, total = self.args, self.progress, self.args.total_steps
        started = time.monotonic() - progress["seconds"]
        interval = 1 if sys.stderr.isatty() else 30  # a log file gets fewer lines
        bar = tqdm(total=total, initial=progress["step"], unit="step", mininterval=interval)
        with bar, on_signal(STOP.set):
            while progress["step"] < total and not STOP.is_set():
                progress["step"] += args.num_envs
                yield progress["step"]
                progress["seconds"] = time.monotonic() - started
                bar.update(args.num_envs)
                if self.due(args.checkpoint_every):
                    self.save()
            self.save()
        if STOP.is_set():
            STOP.clear()
            raise KeyboardInterrupt

    def due(self, every: int) -> int:
        """How many multiples of `every` the environments' latest step has passed; none of 0."""
        step = self.progress["step"]
        return every and step // every - (step - self.args.num_envs) // every

    def updates(self, backlog: int = 0) -> Iterator[int]:
        """The numbers of the updates that are due. With the first ones come `backlog` more."""
        args, progress = self.args, self.progress
        if progress["step"] > max(args.start_steps, args.num_envs):
            for _ in range(self.due(args.update_every) + (0 if progress["updates"] else backlog)):
                progress["updates"] += 1
                yield progress["updates"]

    def log_losses(self, losses: Tensors) -> None:
        if self.progress["updates"] % 50 == 2:  # seldom, since it waits for the GPU
            for name, loss in losses.items():
                self.writer.add_scalar(f"losses/{name}", loss, self.progress["step"])

    def log_score(self, name: str, score: dict[str, Any]) -> None:
        for tag, values in ("charts", score["returns"]), ("success", score["successes"]):
            if values and not STOP.is_set():  # a signal cuts an evaluation short
                self.writer.add_scalar(f"{tag}/{name}", np.mean(values), self.progress["step"])

    def save(self) -> None:
        """The replay's new rows get a file of their own, so the last checkpoint stays whole."""
        if not all(weight.isfinite().all() for weight in self.parts["networks"].parameters()):
            raise UserError("The weights are not finite; the last checkpoint stands. Lower --lr.")
        replay, oldest = self.replay, max(0, self.replay.count - self.replay.capacity)
        pieces = [(start, end) for start, end in self.progress["pieces"] if end > oldest]
        start = pieces[-1][1] if pieces else oldest
        if self.progress["step"] >= self.args.total_steps:
            pieces = []
        elif start < replay.count:
            places = torch.arange(start, replay.count) % replay.capacity
            columns = {name: column[places] for name, column in replay.columns.items()}
            write(self.dir / f"replay_{start}.pt", columns)
            pieces.append((start, replay.count))
        self.progress["pieces"] = pieces
        state = {name: part.state_dict() for name, part in self.parts.items()}
        state |= {"progress": self.progress, "tensors": self.tensors}
        state |= {"episodes": self.env.snapshot(), "rng": torch.get_rng_state()}
        self.writer.flush()
        write(self.checkpoint, state)
        for file in self.dir.glob("replay_*.pt"):
            if file.stem[7:].isdecimal() and int(file.stem[7:]) not in dict(pieces):
                file.unlink()

    def load(self) -> Any:
        """Returns the snapshot of the episodes in progress."""
        state = read(self.checkpoint)
        with blaming(f"{self.dir} does not fit {NAME}.py", "Undo the edit, or start another run."):
            for name, part in self.parts.items():
                part.load_state_dict(state[name])
        self.progress = state["progress"]
        self.tensors |= state["tensors"]
        for start, _ in self.progress["pieces"]:
            self.replay.count = start
            self.replay.add(**read(self.dir / f"replay_{start}.pt"))
        torch.set_rng_state(state["rng"])
        return state["episodes"]

    def export(self, policy: nn.Module) -> None:
        """For the CPU and any batch size, in a file that torch alone can load."""
        if (self.dir / "policy.pt2").exists():  # other runs know their teacher by its content
            return
        obs, names = self.env.reset()[0], self.env.inputs
        batch = tuple(torch.from_numpy(obs[name][[0, 0]]) for name in names)  # 1 would stay fixed
        shapes = [{0: torch.export.Dim.DYNAMIC}] * len(batch)
        program = torch.export.export(for_cpu(policy), batch, dynamic_shapes=shapes)
        for node in program.graph.nodes:  # the rest would tie the file to this checkout
            node.meta = {key: node.meta[key] for key in node.meta if key == "val"}
        about = json.dumps({"format": FORMAT, "input": names[0], "inputs": names, **self.identity})
        with files.replacing(self.dir / "policy.pt2") as file:
            torch.export.save(program, file, extra_files={"fovea.json": about})

    def report(self, mode: str, score: dict[str, Any]) -> None:
        """Stores a score at once. A different one that it replaces moves to "earlier"."""
        if (old := self.results["eval"].get(mode, score)) != score:
            self.results.setdefault("earlier", []).append({"mode": mode, **old})
        self.results["eval"][mode] = score
        step = self.progress["step"]
        spent = {name: self.progress[name] for name in ("updates", "seconds")}
        spent |= {"steps": step, "frames": step * self.args.action_repeat}
        write(self.dir / "results.json", self.config | spent | score["origin"] | self.results)


def prepare(args: Args) -> Args:
    """Before any work: proves the device and the compiler, and seeds torch."""
    args = replace(args, env=envs.find_task(args.env, args.env_kwargs).name, env_kwargs={})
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
    task = envs.find_task(stored.get("env", given.env), given.env_kwargs)

    values = asdict(Args())
    for pattern, row in PRESETS.items():
        if fnmatch.fnmatch(f"{preset} {task.name}", pattern):
            values |= row
    values["num_envs"] = values["num_envs"] if task.copyable else 1
    values |= {k: tuple(v) if isinstance(v, list) else v for k, v in stored.items() if k in values}
    values["eval_modes"] = tuple(mode for mode in values["eval_modes"] if mode in task.all_modes())
    args = tyro.cli(Args, args=argv, default=Args(**values))
    check_ranges(args)

    task = envs.find_task(args.env, args.env_kwargs)  # its name holds them from now on
    modes = tuple(dict.fromkeys(map(task.mode, args.eval_modes)))
    return replace(args, env=task.name, preset=preset, device=device, eval_modes=modes)


def check_ranges(args: Args) -> None:
    ranges = {name: span for names, span in RANGES.items() for name in names.split()}
    ranges["total_steps"] = max(args.start_steps, args.num_envs) + args.update_every, 2**31
    ranges["buffer_size"] = (getattr(args, "frame_stack", 1) + 3) * args.num_envs, 2**31
    for name, (low, high) in ranges.items():
        if (value := getattr(args, name)) is not None and not low <= value <= high:
            raise UserError(f"--{name.replace('_', '-')} cannot be {value}. Give {low} to {high}.")
    for name, value in asdict(args).items():
        if value in ((), ""):
            raise UserError(f"--{name.replace('_', '-')} is empty. Give it a value.")


if __name__ == "__main__":
    if not torch.cuda.device_count():
        machine.cap_memory()  # or the kernel would end an oversized run without a word
    with exiting():
        main(parse_args())
