"""DrQ-v2 on simulator states: the expert that EAGLE distils. Nothing is rendered.

Yarats et al., "Mastering Visual Continuous Control: Improved Data-Augmented Reinforcement Learning", 2021, less its
encoder and random shift, as in section 3.2 of Zhao et al. (EAGLE).

It is DDPG with three additions: the smaller of two Q estimates is trusted; targets sum n rewards before they
bootstrap; and the exploration noise, which also smooths both losses, shrinks on a schedule.

    python drqv2_expert.py --env walker_walk
    python eagle.py --env walker_walk --expert runs/drqv2_expert/<that run>

Noise: `noise_std`, `noisy_action`. Target: `n_step_batch`, `td_target`. Losses: `critic_loss`, `actor_loss`.
Run the same command again to resume.
"""

import contextlib
import copy
import ctypes
import fnmatch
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
    """DrQ-v2 on states. The defaults shown are the paper preset's; a flag overrides any preset."""

    env: str = "walker_walk"  # task, as listed by `python -m envs list`
    seed: int = 0  # seeds the networks, the episodes and every random draw
    preset: Literal["auto", "paper", "quick", "smoke"] = "auto"  # auto: paper on a GPU, quick without one
    device: str = "auto"  # cpu, cuda or cuda:N
    run_dir: str | None = None  # the run's folder; by default under runs/, named for the settings
    total_steps: int = 500_000  # agent steps
    action_repeat: int = 2  # simulator frames to an agent step
    episode_steps: int = 1000  # training episodes are cut after this many steps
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
    hidden_dim: int = 1024  # width of the hidden layers
    decay_steps: int = 0  # not in the paper: the learning rate falls along a cosine over this many final steps
    normalize: bool = False  # not in the paper: symlog states and LayerNorm in each layer, in place of the trunk
    action_penalty: float = 0.0  # not in the paper: weight on the actor's squared output, for smoother labels
    checkpoint_every: int = 25_000  # steps between checkpoints
    eval_every: int = 10_000  # steps between short evaluations; 0 for none
    eval_modes: tuple[str, ...] = ("train",)  # modes of the final evaluation (they differ in pixels only)
    eval_episodes: int = 30  # episodes a mode in the final evaluation
    compile: bool = False  # torch.compile the losses, with CUDA graphs on a GPU
    standardize: bool = False  # not in the paper: --normalize also rescales each input, by the random steps' statistics


# Every row whose pattern matches "preset task" applies, from the top down.
PRESETS: dict[str, dict[str, Any]] = {
    "paper walker_walk": dict(n_step=1),
    "paper walker_stand": dict(n_step=1),
    "paper cheetah_run": dict(noise_steps=500_000),
    "paper finger_turn_*": dict(noise_steps=500_000),
    "quick *": dict(total_steps=125_000, episode_steps=250, start_steps=1000, batch_size=128, lr=1e-3, gamma=0.97,
                    tau=0.02, noise_start=0.4, noise_end=0.15, noise_steps=20_000, hidden_dim=160, normalize=True,
                    action_penalty=0.05, decay_steps=50_000, checkpoint_every=5000, eval_episodes=20),
    "quick cartpole_*": dict(total_steps=24_000, action_repeat=8, episode_steps=64, gamma=0.95, noise_start=1.0,
                             noise_end=0.4, noise_steps=6000, action_penalty=0.1, decay_steps=8000),
    "quick cheetah_run": dict(total_steps=130_000, action_repeat=4, episode_steps=125, gamma=0.98, noise_start=0.7,
                              noise_end=0.4, action_penalty=0.1, decay_steps=40_000, standardize=True),
    "quick finger_turn_*": dict(total_steps=80_000, action_repeat=4, episode_steps=50, gamma=0.95, noise_start=1.0,
                                noise_end=0.2, noise_steps=30_000, decay_steps=25_000, standardize=True),
    "quick ball_in_cup_*": dict(total_steps=30_000, action_repeat=4, episode_steps=75, noise_start=1.0,
                                noise_steps=12_000, decay_steps=10_000),
    "quick walker_walk": dict(total_steps=70_000, gamma=0.98, tau=0.04, n_step=1, noise_start=1.0, noise_end=0.3,
                              noise_steps=30_000, action_penalty=0.1, decay_steps=25_000),
    "quick walker_stand": dict(total_steps=60_000, action_repeat=4, episode_steps=75, noise_start=0.8, noise_end=0.25,
                               decay_steps=20_000),
    "quick finger_spin": dict(total_steps=220_000, action_repeat=1, episode_steps=200, gamma=0.97, n_step=4,
                              noise_start=0.8, noise_end=0.2, noise_steps=40_000, action_penalty=0.01,
                              decay_steps=70_000, standardize=True),
    "smoke *": dict(total_steps=30, action_repeat=100, start_steps=10, batch_size=8, noise_steps=20, hidden_dim=32,
                    checkpoint_every=12, eval_every=20, eval_episodes=1),
    "* rmdb_*": dict(action_repeat=1),
    "* dogb_*": dict(action_repeat=1),
    "* *:*": dict(action_repeat=1),  # a gymnasium environment
    "quick rmdb_*": dict(total_steps=12_000, gamma=0.9, noise_start=0.6, noise_end=0.2, noise_steps=5000,
                         hidden_dim=128, decay_steps=4000, eval_episodes=100),
    "quick rmdb_push": dict(total_steps=50_000, gamma=0.93, noise_start=0.5, noise_steps=10_000, action_penalty=0.01,
                            decay_steps=20_000),
    "quick dogb_*": dict(total_steps=40_000, action_repeat=4, episode_steps=75, gamma=0.95, noise_start=0.6,
                         noise_end=0.2, hidden_dim=128, decay_steps=10_000, eval_episodes=100),
    "smoke rmdb_*": dict(action_repeat=5),
    "smoke dogb_*": dict(action_repeat=50),
}  # fmt: skip
MAY_BE_ZERO = {"seed", "eval_every", "gamma", "noise_start", "noise_end", "noise_clip", "action_penalty", "decay_steps"}
AT_MOST_ONE = {"gamma", "tau"}

if __name__ == "__main__" and {"-h", "--help"} & set(sys.argv):
    tyro.cli(Args)  # answers before the seconds that the imports below take

import gymnasium as gym
import numpy as np
import torch
from filelock import FileLock, Timeout
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

import envs
from envs import UserError

# ---------------------------------------------------- Networks ----------------------------------------------------


class SymLog(nn.Module):
    """Leaves small values alone and shrinks large ones, so that a fall's velocities do not drown the pose."""

    def forward(self, state: Tensor) -> Tensor:
        return state.sign() * state.abs().log1p()


class StandardSymLog(SymLog):
    """Then gives every input the same spread. The finger's spinner is a position in metres, lost among velocities."""

    def __init__(self, state_dim: int) -> None:
        super().__init__()
        self.mean, self.deviation = nn.Buffer(torch.zeros(state_dim)), nn.Buffer(torch.ones(state_dim))

    def fit(self, states: Tensor) -> None:
        deviation, mean = torch.std_mean(super().forward(states), dim=0)
        self.mean.copy_(mean)
        self.deviation.copy_(deviation.clamp(min=0.05))  # an input may not have moved yet

    def forward(self, state: Tensor) -> Tensor:
        return (super().forward(state) - self.mean) / self.deviation


def trunk(state_dim: int, args: Args) -> tuple[nn.Module, int]:
    """What a state passes through first, and its width after that."""
    if args.normalize:
        return StandardSymLog(state_dim) if args.standardize else SymLog(), state_dim
    return nn.Sequential(nn.Linear(state_dim, 50), nn.LayerNorm(50), nn.Tanh()), 50


def head(inputs: int, outputs: int, args: Args) -> nn.Sequential:
    def layer(width: int) -> list[nn.Module]:
        return [nn.Linear(width, args.hidden_dim), *[nn.LayerNorm(args.hidden_dim)] * args.normalize, nn.ReLU()]

    return nn.Sequential(*layer(inputs), *layer(args.hidden_dim), nn.Linear(args.hidden_dim, outputs))


def orthogonal_init(layer: nn.Module) -> None:
    if isinstance(layer, nn.Linear | nn.Conv2d):
        nn.init.orthogonal_(layer.weight, gain=1.0 if isinstance(layer, nn.Linear) else math.sqrt(2))
        if layer.bias is not None:
            nn.init.zeros_(layer.bias)


class StateActor(nn.Module):
    def __init__(self, state_dim: int, action_dim: int, args: Args) -> None:
        super().__init__()
        self.trunk, width = trunk(state_dim, args)
        self.head = head(width, action_dim, args)

    def logits(self, state: Tensor) -> Tensor:
        return self.head(self.trunk(state))

    def forward(self, state: Tensor) -> Tensor:
        return self.logits(state).tanh()


class StateCritic(nn.Module):
    def __init__(self, state_dim: int, action_dim: int, args: Args) -> None:
        super().__init__()
        self.trunk, width = trunk(state_dim, args)
        self.heads = nn.ModuleList(head(width + action_dim, 1, args) for _ in range(2))

    def forward(self, state: Tensor, action: Tensor) -> Tensor:
        features = torch.cat([self.trunk(state), action], dim=1)
        return torch.cat([q(features) for q in self.heads], dim=1)  # (B, 2)


# --------------------------------------------------- The method ---------------------------------------------------


def noise_std(step: int, args: Args) -> float:
    return args.noise_start + (args.noise_end - args.noise_start) * min(step / args.noise_steps, 1.0)


def noisy_action(mean: Tensor, std: float | Tensor, clip: float = math.inf) -> Tensor:
    """Adds clipped Gaussian noise and clamps to the action range; the gradient passes straight through the clamp."""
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


class Expert(nn.Module):
    def __init__(self, state_dim: int, action_dim: int, args: Args) -> None:
        super().__init__()
        self.args = args
        self.actor = StateActor(state_dim, action_dim, args).apply(orthogonal_init).to(args.device)
        self.critic = StateCritic(state_dim, action_dim, args).apply(orthogonal_init).to(args.device)
        self.target = copy.deepcopy(self.critic).requires_grad_(False)
        self.optimizers = {"actor": adam(self.actor, args.lr), "critic": adam(self.critic, args.lr)}
        self.losses = {"critic": compiled(self.critic_losses, args), "actor": compiled(self.actor_losses, args)}

    def critic_losses(self, batch: dict[str, Tensor], std: Tensor) -> dict[str, Tensor]:
        with torch.no_grad():
            next_action = noisy_action(self.actor(batch["next_state"]), std, self.args.noise_clip)
            target = td_target(batch["reward"], batch["discount"], self.target(batch["next_state"], next_action))
        q = self.critic(batch["state"], batch["action"])
        return {"losses/critic": critic_loss(q, target), "charts/target_q": target.mean()}

    def actor_losses(self, state: Tensor, std: Tensor) -> dict[str, Tensor]:
        logits = self.actor.logits(state)
        q = self.critic(state, noisy_action(logits.tanh(), std, self.args.noise_clip))
        return {"losses/actor": actor_loss(q), "losses/action": logits.square().mean()}

    def update(self, batch: dict[str, Tensor], std: float) -> dict[str, Tensor]:
        noise = batch["reward"].new_full((), std)  # a changing float would be compiled anew each time
        metrics = self.losses["critic"](batch, noise)
        descend(self.optimizers["critic"], metrics["losses/critic"])
        metrics |= self.losses["actor"](batch["state"], noise)
        descend(self.optimizers["actor"], metrics["losses/actor"] + self.args.action_penalty * metrics["losses/action"])
        soft_update(self.target, self.critic, self.args.tau)
        return metrics


def compiled(losses: Callable[..., dict[str, Tensor]], args: Args) -> Callable[..., dict[str, Tensor]]:
    """With --compile, the losses and their gradient are one graph each, which a GPU replays as a CUDA graph."""
    if not args.compile:
        return losses
    if not shutil.which(os.getenv("CXX", "c++")):
        raise UserError("--compile needs a C++ compiler. Run `apt install g++`, or leave the flag out.")
    graph = torch.compile(losses, fullgraph=True, mode="reduce-overhead" if "cuda" in args.device else None)
    return lambda *inputs: {name: value.clone() for name, value in graph(*inputs).items()}  # a replay overwrites them


def adam(network: nn.Module, lr: float, beta1: float = 0.9) -> torch.optim.Adam:
    return torch.optim.Adam(network.parameters(), lr, betas=(beta1, 0.999), fused=True)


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


def n_step_batch(replay: Replay, batch_size: int, n_step: int, gamma: float) -> dict[str, Tensor]:
    """Transitions of up to n steps: fewer where the episode, or what has been written of it, ends first."""
    rows = replay.sample(batch_size)
    ahead = rows[:, None] + torch.arange(1, n_step + 1)  # (B, n)
    inside = ((ahead < replay.count) & (replay.age(ahead) > 0)).cumprod(dim=1)
    steps = inside.sum(dim=1)
    weights = (inside * gamma ** torch.arange(n_step)).to(replay.device, non_blocking=True)
    discount = (gamma**steps).to(replay.device, non_blocking=True)
    return {
        "state": replay.get("state", rows),
        "action": replay.get("action", rows + 1),
        "reward": (replay.get("reward", ahead) * weights).sum(dim=1),
        "discount": discount * ~replay.get("terminated", rows + steps),
        "next_state": replay.get("state", rows + steps),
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


def evaluate_states(actor: nn.Module, args: Args, episodes: int) -> dict[str, Any]:
    """Whole episodes without noise, the same ones each time."""
    with envs.make_env(args.env, "train", args.seed + 42, args.action_repeat, pixels=False) as env:
        played = [play(env, lambda obs: act(actor, obs["state"], args.device)) for _ in range(episodes)]
    return scores(played, env)


# ------------------------------------------------------ Main ------------------------------------------------------


def main(args: Args) -> None:
    args = check_learner(args)
    if args.standardize and not args.normalize:
        print("--standardize is off: it needs --normalize.")
        args = replace(args, standardize=False)
    prepare_torch(args.seed)
    env = envs.make_env(args.env, action_repeat=args.action_repeat, pixels=False)
    state, no_action = env.reset()[0]["state"], np.zeros_like(env.action_space.sample())
    expert = Expert(len(state), len(no_action), args)
    episode = Episode(env, args.episode_steps)
    replay = Replay(args, state=state, action=no_action, reward=np.float32(0), terminated=False)
    run = Run(args, {"networks": expert, **expert.optimizers, "episode": episode}, replay)

    for step in run.steps():
        if episode.over:
            episode.begin(int(torch.randint(2**31, ())))
            replay.add(0, state=episode.obs["state"])
        if step <= args.start_steps:
            action = (2 * torch.rand(len(no_action)) - 1).numpy()
        else:
            mean = torch.from_numpy(act(expert.actor, episode.obs["state"], args.device))
            action = noisy_action(mean, noise_std(step, args)).numpy()
        reward, terminated = episode.step(action)
        replay.add(episode.age, state=episode.obs["state"], action=action, reward=reward, terminated=terminated)
        if episode.over:
            run.log_return("episodic_return", episode.total, episode.success)

        if step == args.start_steps:
            for layer in (layer for layer in expert.modules() if isinstance(layer, StandardSymLog)):
                layer.fit(replay.get("state", torch.arange(replay.count)))
        if step >= args.start_steps and step % args.update_every == 0:
            if (left := args.total_steps - step) < args.decay_steps:
                for optimizer in expert.optimizers.values():
                    cosine_decay(optimizer, args.lr, 1 - left / args.decay_steps)
            batch = n_step_batch(replay, args.batch_size, args.n_step, args.gamma)
            run.log_update(expert.update(batch, noise_std(step, args)))

        if args.eval_every and step % args.eval_every == 0:
            score = evaluate_states(expert.actor, args, 2)
            if not STOP.is_set():  # or it was cut short
                run.log_return("eval_train", np.mean(score["returns"]), score["successes"])

    run.export("policy.pt2", expert.actor, state, input="state", action_repeat=args.action_repeat)
    report(run, lambda mode: evaluate_states(expert.actor, args, args.eval_episodes), overlay=None, renderer=None)


if __name__ == "__main__":
    try:
        main(parse_args())
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        print("Stopped. Run the same command to continue.", file=sys.stderr)
        sys.exit(130)
