"""SAM+E: EAGLE's student, with the Segment Anything Model in place of the learned mask.

Zhao et al. (EAGLE), section 6.2, with SAM from Kirillov et al., "Segment Anything", 2023. Equations
are numbered as in eagle.py.

SAM is prompted with a few fixed points on the background. What it finds there is strongly
augmented, and the rest is spared. The student regresses on a state expert's actions, and runs
without SAM. The weights are downloaded once, and need the `pretrained` extra. The points suit one
scene and one camera: look at panel.png.

    python baselines/sam_expert.py --env walker_stand    # run it again to resume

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
    """SAM+E. A flag overrides the preset. Those marked "ours" are not in the paper."""

    # The run
    env: str = "walker_walk"  # task, as listed by `python -m envs list`, or a gymnasium id
    seed: int = 0  # seeds the networks, the episodes and every random draw
    preset: Literal["auto", "paper", "quick", "smoke"] = "auto"  # auto: paper on a GPU, else quick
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
    fast_render: bool = False  # ours: coarser shapes and shadows, but in the final evaluation

    # The paper: the segmenter and the augmentation (section 6.2)
    sam: str | None = "facebook/sam-vit-base"  # a name on Hugging Face, a folder, or None: random
    sam_size: int = 1024  # side of the image that SAM sees; others are ours
    points: tuple[int, ...] = (2, 80, 2, 57, 3, 7)  # x y x y ... on the background, out of 84 px
    aug: Literal["overlay", "conv"] = "overlay"  # the strong augmentation
    alpha_start: float = 0.4  # α, the overlaid picture's weight, at first
    alpha_end: float = 0.9  # and at last
    overlay_dir: str | None = None  # pictures; by default Places365 if downloaded, else generated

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

    # The view, and logging
    image_size: int | None = None  # side of a frame in pixels; by default the task's
    camera: str | None = None  # a camera's name or number; by default the task's
    track: bool = False  # also log to Weights & Biases


# The defaults above are `paper`. Each row that matches "preset task" applies, from the top down.
PRESETS: dict[str, dict[str, Any]] = {
    "quick *": dict(  # as eagle.py's `quick`, but shorter, since SAM takes half a second a step
        total_steps=10_000, start_steps=64, batch_size=32, lr=5e-4, hidden_dim=256,
        fast_render=True, checkpoint_every=1000, eval_every=6000, eval_short_episodes=1,
        eval_episodes=25, sam_size=224),
    "quick cartpole_*": dict(action_repeat=8),  # the repeats of drqv2_expert.py's `quick`
    "quick ball_in_cup_*": dict(action_repeat=4),
    "quick walker_stand": dict(action_repeat=4, total_steps=4000),
    "quick cheetah_run": dict(action_repeat=4),
    "quick finger_turn_*": dict(action_repeat=4),
    "quick finger_spin": dict(action_repeat=1),
    "smoke *": dict(
        total_steps=30, action_repeat=100, start_steps=8, batch_size=4, hidden_dim=32,
        fast_render=True, checkpoint_every=12, eval_every=20, eval_short_episodes=1,
        eval_modes=("train", "color_hard", "video_hard"), eval_episodes=1,
        sam=None, sam_size=32),
    "* rmdb_*": dict(action_repeat=1, frame_stack=1, aug="conv", points=(2, 5, 2, 24, 2, 37, 2, 67),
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
from torch.export.passes import move_to_device_pass
from torch.optim import Optimizer
from torch.utils.tensorboard import SummaryWriter

import envs
from envs import Overlays, cache, episodes, files, gpu, limits, masks, origins, panels, teachers
from envs.own import experts
from envs.data import pretrained
from envs.episodes import Episode
from envs.files import FORMAT
from envs.folders import Folder
from envs.limits import check_learner
from envs.data.overlays import overlay_source, warn_of_skipped
from envs.scores import report
from envs.stopping import STOP, exiting, on_stop_signals

Tensors = dict[str, Tensor]

# ======================================= Part 1: the paper ========================================
# Images are (B, 3 * frames, H, W) in [0, 1]. Masks are (B, frames, H, W), and 1 on what is kept.


def outside_segments(logits: Tensor, scores: Tensor, size: int) -> Tensor:
    """What no point's best segment covers. SAM gives each point three, and its score of each.

    (B, points, 3, h, w) and (B, points, 3) -> bool (B, H, W).
    """
    best = logits.take_along_dim(scores.argmax(dim=2)[..., None, None, None], dim=2)[:, :, 0]
    return (F.interpolate(best, size, mode="bilinear", antialias=True) <= 0).all(dim=1)


class Sam(nn.Module):
    """From frames in [0, 255] to their masks. It is frozen, and no part of a checkpoint."""

    def __init__(self, args: Args) -> None:
        super().__init__()
        if len(args.points) % 2 or not all(0 <= each < 84 for each in args.points):
            raise UserError("Give --points as x y x y ..., each from 0 to 83.")
        self.size = args.sam_size
        self.model = load_sam(args.sam, args.sam_size)
        points = torch.tensor(args.points).view(1, -1, 1, 2)  # each is a prompt of its own
        self.points = nn.Buffer(points * args.sam_size / 84)
        self.mean = nn.Buffer(torch.tensor([0.485, 0.456, 0.406])[:, None, None])  # ImageNet's
        self.deviation = nn.Buffer(torch.tensor([0.229, 0.224, 0.225])[:, None, None])
        self.to(args.device).eval().requires_grad_(False)

    def forward(self, frames: Tensor) -> Tensor:
        images = F.interpolate(to_unit(frames), self.size, mode="bilinear")
        points = self.points.expand(len(frames), -1, -1, -1)
        found = self.model((images - self.mean) / self.deviation, input_points=points)
        return outside_segments(found.pred_masks, found.iou_scores, frames.shape[-1])


def masked_blend(inside: Tensor, outside: Tensor, mask: Tensor) -> Tensor:
    """Eq. 6: mask * inside + (1 - mask) * outside, each frame under its own mask."""
    return torch.lerp(by_frame(outside), by_frame(inside), mask[:, :, None]).flatten(1, 2)


def distillation_loss(action: Tensor, label: Tensor) -> Tensor:
    """Eq. 7."""
    return (action - label).square().sum(dim=1).mean()


class SamExpert(nn.Module):
    def __init__(self, size: int, action_dim: int, args: Args, overlays: Any = None) -> None:
        super().__init__()
        self.args = args
        self.overlays = overlays
        self.student = PaperStudent(size, action_dim, args).apply(orthogonal_init)
        to_device(self, args.device)
        self.optimizers = {"student": adam(self.student, args.lr)}
        self.losses = compiled(self.student_losses, args)
        self.segmenter = functools.cache(lambda: Sam(args))

    def learn(self, replay: "Replay", step: int) -> tuple[Tensors, tuple[Tensor, ...]]:
        """One update. Returns the loss, and the views for panel.png."""
        args = self.args
        batch = student_batch(replay, args.batch_size, args.frame_stack)
        obs, mask = batch["obs"], shifted_masks(replay, batch)
        if args.aug == "conv":
            strong = random_conv(obs)
        else:
            pool = current_pool(self.overlays, step // args.update_every * len(obs), args.device)
            alpha = args.alpha_start + (args.alpha_end - args.alpha_start) * step / args.total_steps
            strong = torch.lerp(obs, to_unit(random_pictures(pool, obs)), alpha)
        augmented = masked_blend(obs, strong, mask)
        losses = self.losses(augmented, batch["label"])
        descend(self.optimizers["student"], losses["losses/distillation"])
        return losses, (obs, mask, augmented)

    def student_losses(self, images: Tensor, label: Tensor) -> Tensors:
        return {"losses/distillation": distillation_loss(self.student.from_unit(images), label)}

    def shown_mask(self, pixels: Tensor) -> Tensor:
        return self.segmenter()(pixels[:, -3:])[:, None]


def main(args: Args) -> None:
    """EAGLE's Algorithm 1, lines 13 to 23."""
    args = prepare(check_learner(teachers.follow(args, SCRIPT)))
    env = episodes.training_env(args)
    pixels = env.reset()[0]["pixels"]
    no_action = np.zeros_like(env.action_space.sample())
    overlays = overlay_source(args, pixels.shape[-1]) if args.aug == "overlay" else None
    agent = SamExpert(pixels.shape[-1], len(no_action), args, overlays)
    sam = agent.segmenter()
    no_mask = np.packbits(np.zeros_like(pixels[0]))
    replay = Replay(args, frame=pixels[-3:], mask=no_mask, label=no_action)
    episode = Episode(env)
    run, expert = start_run(args, agent, replay, episode)

    def store() -> None:
        mask = packed_mask(sam, episode.frame, args.device)
        replay.add(episode.age, frame=episode.frame, mask=mask, label=expert(episode.obs["state"]))

    for step in run.steps():
        if episode.over:
            episode.begin(int(torch.randint(2**31, ())))
            store()
        student_turn = episode.number % 2 == 0  # the two collect alternate episodes
        if student_turn:
            episode.step(act(agent.student, episode.obs["pixels"], args.device))
        else:
            episode.step(expert(episode.obs["state"]))
        store()
        if episode.over:
            name = "episodic_return" if student_turn else "expert_return"
            run.log_return(name, episode.total, episode.success)

        if step >= args.start_steps and step % args.update_every == 0:
            losses, views = agent.learn(replay, step)
            draw_panel(run, *views)
            run.log_update(losses)
        if args.eval_every and step % args.eval_every == 0:
            short_evaluation(run, agent.student)

    env.close()
    run.caveats += mask_caveats(sam, agent.student, args)
    final_evaluation(run, agent.student, pixels, overlays)


# -------------------------------------------- Networks --------------------------------------------


def load_sam(name: str | None, size: int) -> nn.Module:
    """SAM for images of this side. Without a name, a tiny one with random weights, for `smoke`."""
    if size % 16:
        raise UserError("SAM reads patches of 16 px. Give a --sam-size that is a multiple of 16.")
    pretrained.check_extra("SAM", "transformers")
    from transformers import SamConfig, SamModel

    if name is None:
        print("warning: this SAM has random weights, so its masks mean nothing.", file=sys.stderr)
        tiny = dict(hidden_size=16, num_hidden_layers=1, num_attention_heads=1, mlp_dim=16)
        full = SamModel(SamConfig(vision_config=tiny))
    else:
        full = SamModel.from_pretrained(pretrained.model_folder(name, "--sam"))
    config: Any = copy.deepcopy(full.config)
    config.vision_config.image_size = config.prompt_encoder_config.image_size = size
    config.prompt_encoder_config.image_embedding_size = size // 16
    model = SamModel(config)
    weights = full.state_dict()
    for key, tensor in model.state_dict().items():
        if tensor.shape != weights[key].shape:
            weights[key] = resampled(weights[key], tensor.shape)
    model.load_state_dict(weights)
    return model


def resampled(table: Tensor, shape: torch.Size) -> Tensor:
    """A table of positions for another image size: (1, rows, columns, C), or (offsets, C)."""
    if table.ndim == 2:
        return F.interpolate(table.T[None], shape[0], mode="linear", align_corners=True)[0].T
    return F.interpolate(table.movedim(3, 1), shape[1:3], mode="bicubic").movedim(1, 3)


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


def student_batch(replay: "Replay", batch_size: int, frame_stack: int) -> Tensors:
    """Randomly shifted observations, and the expert's action for each."""
    rows = replay.sample(batch_size, frame_stack)
    stacks = replay.stacks(rows, frame_stack)
    offsets = random_offsets(batch_size, replay.device)
    obs = to_unit(shift(replay.get("frame", stacks).flatten(1, 2), offsets, reach=4))
    return {"stacks": stacks, "offsets": offsets, "obs": obs, "label": replay.get("label", rows)}


def packed_mask(segmenter: nn.Module, frame: np.ndarray, device: str) -> np.ndarray:
    """M of Eq. 6, computed once when a frame is stored, and kept at a bit a pixel."""
    return np.packbits(act(segmenter, frame, device))


def shifted_masks(replay: "Replay", batch: Tensors) -> Tensor:
    """The masks of a batch's observations, moved as their frames were."""
    packed = replay.get("mask", batch["stacks"])
    bits = (packed[..., None] >> torch.arange(7, -1, -1, device=packed.device).byte()) & 1
    size = batch["obs"].shape[-1]
    masks = bits.flatten(2)[..., : size**2].unflatten(2, (size, size))
    return shift(masks, batch["offsets"], reach=4).float()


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
# They change the speed, and not the method.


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
ABOVE_ZERO |= {"batch_size", "buffer_size", "lr", "feature_dim", "hidden_dim", "sam_size"}
ABOVE_ZERO |= {"checkpoint_every", "eval_short_episodes", "eval_episodes"}
MAY_BE_ZERO = {"seed", "alpha_start", "alpha_end", "eval_every"}
AT_MOST_ONE = {"alpha_start", "alpha_end"}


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


def start_run(
    args: Args, agent: SamExpert, replay: Replay, episode: Episode
) -> tuple[Run, Callable]:
    """Opens or resumes the run and finds its expert. A given one is checked first."""
    given = open_expert(args.expert, args) if args.expert else None
    parts = {"networks": agent, **agent.optimizers, "episode": episode}
    run = Run(args, parts, replay, overlay=agent.overlays, expert_sha1=given and given[1])
    expert: Any = find_expert(run, given)
    run.caveats += expert.caveats
    return run, expert


def find_expert(run: Run, given: tuple[Callable, str | None] | None) -> Callable:
    """The expert that was given, or else the one that drqv2_expert.py makes for this task."""
    args = run.args
    if given is None:
        flags = {"env": args.env, "preset": args.preset, "action-repeat": args.action_repeat}
        path = cache.produce(run, "drqv2_expert", "policy.pt2", flags | {"seed": args.seed})
        given = open_expert(str(path), args)
    run.record(teacher=given[1])
    return given[0]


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


if __name__ == "__main__":
    with exiting():
        main(parse_args())
