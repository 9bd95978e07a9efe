"""DrQ-v2 on simulator states: the expert that EAGLE distils. Nothing is rendered.

Yarats et al., "Mastering Visual Continuous Control: Improved Data-Augmented Reinforcement
Learning", 2021, less its encoder and random shift, as in section 3.2 of Zhao et al. (EAGLE).

It is DDPG with three additions: the smaller of two Q estimates is trusted; targets sum n rewards
before they bootstrap; and the exploration noise, which also smooths both losses, shrinks on a
schedule.

    python drqv2_expert.py --env walker_walk      # run it again to resume
    python eagle.py --env walker_walk --expert runs/drqv2_expert/<that run>
"""

import copy
import fnmatch
import hashlib
import json
import math
import os
import re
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
import tyro
from tensordict.nn import CudaGraphModule
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

import envs
from envs import UserError, blaming, files, machine, origins
from envs.stopping import STOP, exiting, on_signal


@dataclass
class Args:
    """DrQ-v2 on states. A flag overrides the preset."""

    env: str = "walker_walk"  # task, as listed by `python -m envs list`, or a gymnasium id
    env_kwargs: dict[str, str] = field(default_factory=dict)  # for a gymnasium id: KEY VALUE ...
    seed: int = 0  # seeds the networks, the episodes and every random draw
    preset: Literal["auto", "paper", "quick", "smoke"] = "auto"  # auto: paper on a GPU, else quick
    device: str = "auto"  # cpu, cuda or cuda:N
    run_dir: str | None = None  # the run's folder; by default under runs/, named for the settings

    # The environments
    num_envs: int = 16  # environments side by side; the paper has one
    action_repeat: int = 2  # simulator frames to an agent step
    episode_steps: int = 1000  # training episodes are cut after this many steps

    # EAGLE's Table 6
    total_steps: int = 500_000  # agent steps, over all environments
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

    # Ours, for learning within a CPU's budget. `paper` leaves them off.
    decay_steps: int = 0  # the learning rate falls along a cosine over this many final steps
    normalize: bool = False  # symlog states and LayerNorm in each layer, in place of the trunk
    standardize: bool = False  # symlog states with the same spread, in place of the trunk
    action_penalty: float = 0.0  # weight on the actor's squared output, for smoother labels

    # Speed, checkpoints and evaluation
    compile: bool = True  # torch.compile the losses
    checkpoint_every: int = 50_000  # steps between checkpoints
    eval_every: int = 50_000  # steps between short evaluations, for the curves; 0 for none
    eval_modes: tuple[str, ...] = ("train",)  # modes to score; they differ in pixels only
    eval_episodes: int = 30  # episodes a mode in the final evaluation
    track: bool = False  # also log to Weights & Biases


# The defaults above are `paper`. Each row that matches "preset task" applies, from the top down.
PRESETS: dict[str, dict[str, Any]] = {
    "paper walker_walk": dict(n_step=1),
    "paper walker_stand": dict(n_step=1),
    **{f"paper {task}": dict(noise_steps=500_000) for task in (  # DrQ-v2's medium tasks
        "acrobot_swingup", "cartpole_swingup_sparse", "cheetah_run", "finger_turn_*", "hopper_hop",
        "quadruped_*", "reacher_*", "walker_run")},
    "quick *": dict(
        num_envs=2, episode_steps=250, total_steps=125_000, start_steps=1000, batch_size=128,
        lr=1e-3, gamma=0.97, tau=0.02, noise_start=0.4, noise_end=0.15, noise_steps=20_000,
        hidden_dim=160, normalize=True, action_penalty=0.05, decay_steps=50_000, compile=False,
        checkpoint_every=5000, eval_every=10_000, eval_episodes=20),
    "quick cartpole_*": dict(
        total_steps=24_000, action_repeat=8, episode_steps=64, gamma=0.95, noise_start=1.0,
        noise_end=0.4, noise_steps=6000, action_penalty=0.1, decay_steps=8000),
    "quick cheetah_run": dict(
        total_steps=130_000, action_repeat=4, episode_steps=125, gamma=0.98, noise_start=0.7,
        noise_end=0.4, action_penalty=0.1, decay_steps=40_000, standardize=True),
    "quick finger_turn_*": dict(
        total_steps=200_000, action_repeat=4, episode_steps=50, noise_start=1.0,
        noise_end=0.2, noise_steps=30_000, decay_steps=70_000, standardize=True),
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
        num_envs=1, action_repeat=100, total_steps=30, start_steps=10, batch_size=8, noise_steps=20,
        hidden_dim=32, compile=False, checkpoint_every=12, eval_every=20, eval_episodes=1),
    "* rmdb_*": dict(action_repeat=1),
    "* dogb_*": dict(action_repeat=1),
    "[pq]* *:*": dict(action_repeat=1),  # a gymnasium environment, under paper and quick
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

Tensors = dict[str, Tensor]

# ------------------------------------------- The method -------------------------------------------


def noisy_action(mean: Tensor, std: float | Tensor, clip: float = math.inf) -> Tensor:
    """Adds clipped Gaussian noise. The gradient passes straight through the clamp to the range."""
    action = mean + (std * torch.randn_like(mean)).clamp(-clip, clip)
    return action + (action.clamp(-1 + 1e-6, 1 - 1e-6) - action).detach()


class Expert(nn.Module):
    def __init__(self, state_dim: int, action_dim: int, args: Args) -> None:
        super().__init__()
        self.args = args
        self.actor = StateActor(state_dim, action_dim, args).apply(orthogonal_init)
        self.critic = StateCritic(state_dim, action_dim, args).apply(orthogonal_init)
        self.target = copy.deepcopy(self.critic).requires_grad_(False)
        self.to(args.device)
        self.optimizers = {"critic": adam(self.critic, args.lr), "actor": adam(self.actor, args.lr)}
        self.losses = {"critic": compiled(self.critic_losses, args)}
        self.losses["actor"] = compiled(self.actor_losses, args)

    def critic_losses(self, batch: Tensors) -> Tensors:
        """Both heads regress on the n-step return plus the smaller of the two target values."""
        with torch.no_grad():
            next_action = self.actor(batch["next_state"])
            next_action = noisy_action(next_action, batch["std"], self.args.noise_clip)
            next_q = self.target(batch["next_state"], next_action).amin(dim=1)
            target = batch["reward"] + batch["discount"] * next_q
        q = self.critic(batch["state"], batch["action"])
        loss = (q - target[:, None]).square().mean(dim=0).sum()
        return {"critic": loss, "target_q": target.mean()}

    def actor_losses(self, batch: Tensors) -> Tensors:
        logits = self.actor.logits(batch["state"])
        action = noisy_action(logits.tanh(), batch["std"], self.args.noise_clip)
        q = self.critic(batch["state"], action).amin(dim=1)
        size = logits.square().mean()
        return {"actor": -q.mean() + self.args.action_penalty * size, "action": size}

    def update(self, batch: Tensors) -> Tensors:
        losses: Tensors = {}
        for name in "critic", "actor":
            losses |= self.losses[name](batch)
            self.optimizers[name].param_groups[0]["lr"] = batch["lr"]
            descend(self.optimizers[name], losses[name])
        soft_update(self.target, self.critic, self.args.tau)
        return {name: loss.detach() for name, loss in losses.items()}


def main(args: Args) -> None:
    """EAGLE's Algorithm 1, lines 5 to 12."""
    args = prepare(args)
    with make_envs(args) as env, Run(args, env) as run:
        state_dim = env.single_observation_space["state"].shape[0]
        agent = Expert(state_dim, env.single_action_space.shape[0], args)
        update = graphed(agent.update, args)
        replay = Replay(args, row_bytes=4 * state_dim)
        obs = run.begin(replay, {}, networks=agent, **agent.optimizers)

        for step in run.steps():
            if step <= args.start_steps:
                action = 2 * torch.rand(env.action_space.shape) - 1
            else:
                mean = torch.from_numpy(act(agent.actor, obs["state"]))
                action = noisy_action(mean, noise_std(step, args))
            replay.add(**obs, action=action)  # age, state, and the last step's reward and ending

            # A GPU works through these updates while the environments step.
            for number in run.updates():
                if number == 1 and args.standardize:
                    standardize(agent, replay.get("state", torch.arange(replay.count)))
                run.log_losses(update(sample_batch(replay, step, args)))
            obs, _, terminated, truncated, info = env.step(action.numpy())

            for index in np.flatnonzero(terminated | truncated):
                run.log_score("episodic_return", info["score"][index])
            if run.due(args.eval_every):
                run.log_score("eval_train", evaluate(agent.actor, env, "train", episodes=2))

        run.export(agent.actor)
        for mode in args.eval_modes:  # each of its students runs this again, and should not wait
            if len(run.results["eval"].get(mode, {}).get("returns", ())) != args.eval_episodes:
                run.report(mode, evaluate(agent.actor, env, mode, args.eval_episodes))
        print(envs.score_table(run.results["eval"]))


def noise_std(step: int, args: Args) -> float:
    return float(np.interp(step, (0, args.noise_steps), (args.noise_start, args.noise_end)))


def learning_rate(step: int, args: Args) -> float:
    left = min(1, max(0, args.total_steps - step) / args.decay_steps) if args.decay_steps else 1
    return args.lr * (1 - math.cos(math.pi * left)) / 2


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
    if args.standardize:
        return StandardSymLog(state_dim), state_dim
    if args.normalize:
        return SymLog(), state_dim
    return nn.Sequential(nn.Linear(state_dim, 50), nn.LayerNorm(50), nn.Tanh()), 50


def head(inputs: int, outputs: int, args: Args) -> nn.Sequential:
    layers = mlp(inputs, args.hidden_dim, outputs)
    for relu in (3, 1) if args.normalize else ():
        layers.insert(relu, nn.LayerNorm(args.hidden_dim))
    return layers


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


def standardize(agent: Expert, states: Tensor) -> None:
    for layer in agent.modules():
        if isinstance(layer, StandardSymLog):
            layer.fit(states)


def mlp(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    layers = nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, hidden), nn.ReLU()
    return nn.Sequential(*layers, nn.Linear(hidden, outputs))


def orthogonal_init(layer: nn.Module) -> None:
    if isinstance(layer, nn.Linear | nn.Conv2d):
        nn.init.orthogonal_(layer.weight, gain=1 if isinstance(layer, nn.Linear) else math.sqrt(2))
        if layer.bias is not None:
            nn.init.zeros_(layer.bias)


@torch.no_grad()
def soft_update(target: nn.Module, online: nn.Module, tau: float) -> None:
    torch._foreach_lerp_(list(target.parameters()), list(online.parameters()), tau)


# --------------------------------------------- Replay ---------------------------------------------


def sample_batch(replay: "Replay", step: int, args: Args) -> Tensors:
    rows = replay.sample(args.batch_size)
    last, batch = look_ahead(replay, rows, args)
    return batch | {
        "state": replay.get("state", rows),
        "next_state": replay.get("state", last),
        "std": torch.full((), noise_std(step, args), device=args.device),
        "lr": torch.full((), learning_rate(step, args), device=args.device),
    }


def look_ahead(replay: "Replay", rows: Tensor, args: Args) -> tuple[Tensor, Tensors]:
    """The rows n steps on, or fewer where an episode or the replay ends, and what led there."""
    ahead = rows[:, None] + replay.width * torch.arange(1, args.n_step + 1)  # (B, n)
    inside = ((ahead < replay.count) & (replay.age(ahead) > 0)).cumprod(dim=1)
    last = rows + replay.width * inside.sum(dim=1)
    rewards = replay.get("reward", ahead.minimum(last[:, None]))
    weights = (inside * args.gamma ** torch.arange(args.n_step)).to(args.device, non_blocking=True)
    discount = (args.gamma ** inside.sum(dim=1)).to(args.device, non_blocking=True)
    return last, {
        "action": replay.get("action", rows),
        "reward": (weights * rewards).sum(dim=1),
        "discount": discount * ~replay.get("terminated", last),
    }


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
    "num_envs action_repeat episode_steps update_every batch_size checkpoint_every": (1, 2**31),
    "n_step noise_steps hidden_dim eval_episodes": (1, 2**31),
    "seed start_steps decay_steps eval_every": (0, 2**31),
    "noise_start noise_end noise_clip action_penalty": (0, 2**31),
    "gamma": (0, 1),
    "lr tau": (1e-9, 1),
}


def make_envs(args: Args) -> envs.Tasks:
    timing = {name: getattr(args, name) for name in ("action_repeat", "episode_steps")}
    return envs.make_vec_env(args.env, args.num_envs, seed=args.seed, pixels=False, **timing)


def adam(network: nn.Module, lr: float, beta1: float = 0.9) -> torch.optim.Optimizer:
    return torch.optim.Adam(network.parameters(), lr, (beta1, 0.999), fused=True, capturable=True)


def descend(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    optimizer.zero_grad()
    loss.backward(inputs=optimizer.param_groups[0]["params"])
    optimizer.step()


def compiled(losses: Callable[..., Any], args: Args) -> Callable[..., Any]:
    return torch.compile(losses, fullgraph=True, dynamic=False) if args.compile else losses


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
