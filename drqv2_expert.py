"""DrQ-v2 on simulator states: the expert that EAGLE distils. Nothing is rendered.

Yarats et al., "Mastering Visual Continuous Control: Improved Data-Augmented Reinforcement
Learning", 2021, less its encoder and random shift, as in section 3.2 of Zhao et al. (EAGLE).

It is DDPG with three additions: the smaller of two Q estimates is trusted; targets sum n rewards
before they bootstrap; and the exploration noise, which also smooths both losses, shrinks on a
schedule.

    python drqv2_expert.py --env walker_walk      # run it again to resume
    python eagle.py --env walker_walk --expert runs/drqv2_expert/<that run>

Part 1 is the paper: you can stop after `main`. Part 2 is our additions, and Part 3 housekeeping.
"""

import copy
import functools
import importlib
import json
import math
import os
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import tyro


@dataclass
class Args:
    """DrQ-v2 on states. A flag overrides the preset. Those marked "ours" are not in the paper."""

    # The run
    env: str = "walker_walk"  # task, as listed by `python -m envs list`, or a gymnasium id
    seed: int = 0  # seeds the networks, the episodes and every random draw
    preset: Literal["auto", "paper", "quick", "smoke"] = "auto"  # auto: paper on a GPU, else quick
    device: str = "auto"  # cpu, cuda or cuda:N
    run_dir: str | None = None  # the run's folder; by default under runs/, named for the settings

    # The paper (EAGLE's Table 6)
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

    # Part 2: faster learning
    decay_steps: int = 0  # ours: the learning rate falls along a cosine over this many final steps
    normalize: bool = False  # ours: symlog states and LayerNorm in each layer, for the trunk
    action_penalty: float = 0.0  # ours: weight on the actor's squared output, for smoother labels

    # Checkpoints, evaluation and speed
    checkpoint_every: int = 25_000  # steps between checkpoints
    eval_every: int = 10_000  # steps between short evaluations; 0 for none
    eval_modes: tuple[str, ...] = ("train",)  # modes to score; they differ in pixels only
    eval_episodes: int = 30  # episodes a mode in the final evaluation
    compile: bool = False  # torch.compile the losses, with CUDA graphs on a GPU

    # Part 2: the inputs' scale, and logging
    standardize: bool = False  # ours: --normalize also rescales each input, by the random steps'
    track: bool = False  # also log to Weights & Biases


# The defaults above are `paper`. Each row that matches "preset task" applies, from the top down.
PRESETS: dict[str, dict[str, Any]] = {
    "paper walker_walk": dict(n_step=1),
    "paper walker_stand": dict(n_step=1),
    "paper cheetah_run": dict(noise_steps=500_000),
    "paper finger_turn_*": dict(noise_steps=500_000),
    "quick *": dict(
        total_steps=125_000, episode_steps=250, start_steps=1000, batch_size=128, lr=1e-3,
        gamma=0.97, tau=0.02, noise_start=0.4, noise_end=0.15, noise_steps=20_000, hidden_dim=160,
        normalize=True, action_penalty=0.05, decay_steps=50_000, checkpoint_every=5000,
        eval_episodes=20),
    "quick cartpole_*": dict(
        total_steps=24_000, action_repeat=8, episode_steps=64, gamma=0.95, noise_start=1.0,
        noise_end=0.4, noise_steps=6000, action_penalty=0.1, decay_steps=8000),
    "quick cheetah_run": dict(
        total_steps=130_000, action_repeat=4, episode_steps=125, gamma=0.98, noise_start=0.7,
        noise_end=0.4, action_penalty=0.1, decay_steps=40_000, standardize=True),
    "quick finger_turn_*": dict(
        total_steps=80_000, action_repeat=4, episode_steps=50, gamma=0.95, noise_start=1.0,
        noise_end=0.2, noise_steps=30_000, decay_steps=25_000, standardize=True),
    "quick ball_in_cup_*": dict(
        total_steps=30_000, action_repeat=4, episode_steps=75, noise_start=1.0, noise_steps=12_000,
        decay_steps=10_000),
    "quick walker_walk": dict(
        total_steps=70_000, gamma=0.98, tau=0.04, n_step=1, noise_start=1.0, noise_end=0.3,
        noise_steps=30_000, action_penalty=0.1, decay_steps=25_000),
    "quick walker_stand": dict(
        total_steps=60_000, action_repeat=4, episode_steps=75, noise_start=0.8, noise_end=0.25,
        decay_steps=20_000),
    "quick finger_spin": dict(
        total_steps=220_000, action_repeat=1, episode_steps=200, gamma=0.97, n_step=4,
        noise_start=0.8, noise_end=0.2, noise_steps=40_000, action_penalty=0.01, decay_steps=70_000,
        standardize=True),
    "smoke *": dict(
        total_steps=30, action_repeat=100, start_steps=10, batch_size=8, noise_steps=20,
        hidden_dim=32, checkpoint_every=12, eval_every=20, eval_episodes=1),
    "* rmdb_*": dict(action_repeat=1),
    "* dogb_*": dict(action_repeat=1),
    "* *:*": dict(action_repeat=1),  # a gymnasium environment
    "quick rmdb_*": dict(
        total_steps=12_000, gamma=0.9, noise_start=0.6, noise_end=0.2, noise_steps=5000,
        hidden_dim=128, decay_steps=4000, eval_episodes=100),
    "quick rmdb_push": dict(
        total_steps=50_000, gamma=0.93, noise_start=0.5, noise_steps=10_000, action_penalty=0.01,
        decay_steps=20_000),
    "quick dogb_*": dict(
        total_steps=40_000, action_repeat=4, episode_steps=75, gamma=0.95, noise_start=0.6,
        noise_end=0.2, hidden_dim=128, decay_steps=10_000, eval_episodes=100),
    "smoke rmdb_*": dict(action_repeat=5),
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
from torch import Tensor, nn
from torch.export import Dim
from torch.optim import Optimizer
from torch.utils.tensorboard import SummaryWriter

import envs
from envs import files, gpu, limits
from envs.episodes import Episode, play_states
from envs.files import FORMAT
from envs.folders import Folder
from envs.limits import check_learner
from envs.scores import report
from envs.stopping import STOP, exiting, on_stop_signals

Tensors = dict[str, Tensor]

# ======================================= Part 1: the paper ========================================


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


class PaperExpert(nn.Module):
    def __init__(self, state_dim: int, action_dim: int, args: Args) -> None:
        super().__init__()
        self.args = args
        self.actor = StateActor(state_dim, action_dim, args).apply(orthogonal_init)
        self.critic = StateCritic(state_dim, action_dim, args).apply(orthogonal_init)
        self.target = copy.deepcopy(self.critic).requires_grad_(False)
        self.to(args.device)
        self.optimizers = {"actor": adam(self.actor, args.lr), "critic": adam(self.critic, args.lr)}
        self.losses = {"critic": compiled(self.critic_losses, args)}
        self.losses["actor"] = compiled(self.actor_losses, args)

    def learn(self, replay: "Replay", step: int) -> tuple[Tensors, tuple[Tensor, ...]]:
        """One update. Returns the metrics, and no views, since nothing is rendered."""
        batch = n_step_batch(replay, self.args.batch_size, self.args.n_step, self.args.gamma)
        return self.update(batch, noise_std(step, self.args)), ()

    def update(self, batch: Tensors, std: float) -> Tensors:
        noise = batch["reward"].new_full((), std)  # a changing float would be compiled each time
        metrics = self.losses["critic"](batch, noise)
        descend(self.optimizers["critic"], metrics["losses/critic"])
        metrics |= self.losses["actor"](batch["state"], noise)
        penalty = self.args.action_penalty * metrics["losses/action"]  # 0 in the paper
        descend(self.optimizers["actor"], metrics["losses/actor"] + penalty)
        soft_update(self.target, self.critic, self.args.tau)
        return metrics

    def critic_losses(self, batch: Tensors, std: Tensor) -> Tensors:
        with torch.no_grad():
            next_action = noisy_action(self.actor(batch["next_state"]), std, self.args.noise_clip)
            next_q = self.target(batch["next_state"], next_action)
            target = td_target(batch["reward"], batch["discount"], next_q)
        q = self.critic(batch["state"], batch["action"])
        return {"losses/critic": critic_loss(q, target), "charts/target_q": target.mean()}

    def actor_losses(self, state: Tensor, std: Tensor) -> Tensors:
        logits = self.actor.logits(state)
        q = self.critic(state, noisy_action(logits.tanh(), std, self.args.noise_clip))
        return {"losses/actor": actor_loss(q), "losses/action": logits.square().mean()}


def main(args: Args) -> None:
    """EAGLE's Algorithm 1, lines 5 to 12."""
    args = prepare(check_learner(check_additions(args)))
    env = envs.make_env(args.env, action_repeat=args.action_repeat, pixels=False)
    state = env.reset()[0]["state"]
    no_action = np.zeros_like(env.action_space.sample())
    expert = Expert(len(state), len(no_action), args)  # PaperExpert, with Part 2
    replay = Replay(args, state=state, action=no_action, reward=np.float32(0), terminated=False)
    episode = Episode(env, args.episode_steps)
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
        outcome = dict(action=action, reward=reward, terminated=terminated)
        replay.add(episode.age, state=episode.obs["state"], **outcome)
        if episode.over:
            run.log_return("episodic_return", episode.total, episode.success)

        if step == args.start_steps and args.standardize:
            expert.standardize(replay.get("state", torch.arange(replay.count)))
        if step >= args.start_steps and step % args.update_every == 0:
            metrics, _ = expert.learn(replay, step)
            run.log_update(metrics)
        if args.eval_every and step % args.eval_every == 0:
            with run.clock.evaluating():
                score = evaluate_states(expert.actor, args, 2)
            if not STOP.is_set():  # or it was cut short
                run.log_return("eval_train", np.mean(score["returns"]), score["successes"])

    env.close()
    about = dict(input="state", seed=args.seed, action_repeat=args.action_repeat)
    run.export("policy.pt2", expert.actor, state, **about)
    actor = read_file(run.dir / "policy.pt2")["program"].module()
    play = functools.partial(evaluate_states, actor, replace(args, device="cpu"))
    report(run, lambda mode: play(args.eval_episodes), overlay=None, renderer=None)


# -------------------------------------------- Networks --------------------------------------------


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


def trunk(state_dim: int, args: Args) -> tuple[nn.Module, int]:
    """What a state passes through first, and its width after that."""
    if args.normalize:
        return StandardSymLog(state_dim) if args.standardize else SymLog(), state_dim
    return nn.Sequential(nn.Linear(state_dim, 50), nn.LayerNorm(50), nn.Tanh()), 50


def head(inputs: int, outputs: int, args: Args) -> nn.Sequential:
    layers = mlp(inputs, args.hidden_dim, outputs)
    return with_layer_norm(layers, args.hidden_dim) if args.normalize else layers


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


# --------------------------------------------- Replay ---------------------------------------------


def n_step_batch(replay: "Replay", batch_size: int, n_step: int, gamma: float) -> Tensors:
    """Transitions of up to n steps: fewer where the episode, or what is stored of it, ends."""
    rows = replay.sample(batch_size)
    steps, reward = look_ahead(replay, rows, n_step, gamma)
    return {
        "state": replay.get("state", rows),
        "action": replay.get("action", rows + 1),
        "reward": reward,
        "discount": upload(gamma**steps, replay.device) * ~replay.get("terminated", rows + steps),
        "next_state": replay.get("state", rows + steps),
    }


def look_ahead(replay: "Replay", rows: Tensor, n_step: int, gamma: float) -> tuple[Tensor, Tensor]:
    """How many of the next n steps each row's episode has, and their discounted reward."""
    ahead = rows[:, None] + torch.arange(1, n_step + 1)  # (B, n)
    inside = ((ahead < replay.count) & (replay.age(ahead) > 0)).cumprod(dim=1)
    weights = upload(inside * gamma ** torch.arange(n_step), replay.device)
    return inside.sum(dim=1), (replay.get("reward", ahead) * weights).sum(dim=1)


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


def evaluate_states(actor: nn.Module, args: Args, episodes: int) -> dict[str, Any]:
    """Whole episodes without noise, the same ones each time."""
    return play_states(lambda obs: act(actor, obs["state"], args.device), args, episodes)


# ===================================== Part 2: our additions ======================================
# Each is behind a flag that `paper` leaves off. docs/drqv2_expert.md says what they are for.


class Expert(PaperExpert):
    def learn(self, replay: Replay, step: int) -> tuple[Tensors, tuple[Tensor, ...]]:
        left = self.args.total_steps - step
        if left < self.args.decay_steps:
            for optimizer in self.optimizers.values():
                cosine_decay(optimizer, self.args.lr, 1 - left / self.args.decay_steps)
        return super().learn(replay, step)

    def standardize(self, states: Tensor) -> None:
        for layer in self.modules():
            if isinstance(layer, StandardSymLog):
                layer.fit(states)


class SymLog(nn.Module):
    """Shrinks large values only, so that the velocities of a fall do not drown the pose."""

    def forward(self, state: Tensor) -> Tensor:
        return state.sign() * state.abs().log1p()


class StandardSymLog(SymLog):
    """Then gives every input the same spread. A position in metres is lost among velocities."""

    def __init__(self, state_dim: int) -> None:
        super().__init__()
        self.mean = nn.Buffer(torch.zeros(state_dim))
        self.deviation = nn.Buffer(torch.ones(state_dim))

    def fit(self, states: Tensor) -> None:
        deviation, mean = torch.std_mean(super().forward(states), dim=0)
        self.mean.copy_(mean)
        self.deviation.copy_(deviation.clamp(min=0.05))  # an input may not have moved yet

    def forward(self, state: Tensor) -> Tensor:
        return (super().forward(state) - self.mean) / self.deviation


def with_layer_norm(layers: nn.Sequential, width: int) -> nn.Sequential:
    """Before each of the two ReLUs."""
    return layers.insert(3, nn.LayerNorm(width)).insert(1, nn.LayerNorm(width))


def cosine_decay(optimizer: Optimizer, lr: float, progress: float) -> None:
    optimizer.param_groups[0]["lr"] = lr * (1 + math.cos(math.pi * progress)) / 2


def check_additions(args: Args) -> Args:
    if args.standardize and not args.normalize:
        print("--standardize is off: it needs --normalize.")
        return replace(args, standardize=False)
    return args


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
ABOVE_ZERO = {"total_steps", "action_repeat", "episode_steps", "start_steps", "update_every"}
ABOVE_ZERO |= {"batch_size", "buffer_size", "lr", "n_step", "noise_steps", "hidden_dim"}
ABOVE_ZERO |= {"checkpoint_every", "eval_episodes"}
MAY_BE_ZERO = {"seed", "eval_every", "gamma", "noise_start", "noise_end", "noise_clip"}
MAY_BE_ZERO |= {"action_penalty", "decay_steps"}
AT_MOST_ONE = {"gamma", "tau"}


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


def legacy(name: str) -> Any:
    """A name that a release had here. It has moved to `envs`, or no preset uses it."""
    if name.startswith("_"):
        raise AttributeError(name)
    return importlib.import_module("fovea_legacy").find(name, globals())


__getattr__ = legacy

if __name__ == "__main__":
    with exiting():
        main(parse_args())
