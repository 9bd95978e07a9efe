"""PAD: a policy that goes on training its convolutions in the test scene, with no reward.

Hansen et al., "Self-Supervised Policy Adaptation during Deployment", 2021, in the form that DMC-GB
compares with. SAC's equations are numbered as in svea.py.

It is RAD (rad.py) with an inverse model, which tells from two observations the action between them,
and shares the policy's first convolutions. That loss needs no reward, so it can be lowered in the
test scene too, a step after every action. The exported policy is the one that does not adapt.

    python baselines/pad.py --env walker_stand    # run it again to resume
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
    """PAD. A flag overrides the preset."""

    env: str = "walker_walk"  # task, as listed by `python -m envs list`, or a gymnasium id
    env_kwargs: dict[str, str] = field(default_factory=dict)  # for a gymnasium id: KEY VALUE ...
    seed: int = 0  # seeds the networks, the episodes and every random draw
    preset: Literal["auto", "paper", "quick", "smoke"] = "auto"  # auto: paper on a GPU, else quick
    device: str = "auto"  # cpu, cuda or cuda:N
    run_dir: str | None = None  # the run's folder; by default under runs/, named for the settings

    # The environments
    num_envs: int = 16  # environments side by side; the paper has one
    action_repeat: int = 4  # simulator frames to an agent step
    frame_stack: int = 3  # frames in an observation
    image_size: int = 100  # side of a frame in pixels, before the crop
    camera: str | None = None  # a camera's name or number; by default the task's

    # Soft actor-critic (DMC-GB's settings)
    total_steps: int = 500_000  # agent steps, over all environments
    start_steps: int = 1000  # steps of uniformly random actions, whose updates come after them
    update_every: int = 1  # steps to an update
    batch_size: int = 128  # transitions to an update
    buffer_size: int = 500_000  # steps that the replay keeps
    lr: float = 1e-3  # the actor's and the critic's learning rate
    gamma: float = 0.99  # discount
    tau: float = 0.01  # how far the target's heads move, every second update
    encoder_tau: float = 0.05  # and its convolutions and projection
    temperature: float = 0.1  # α, the entropy's weight, at first
    temperature_lr: float = 1e-4  # the learning rate of its logarithm
    conv_layers: int = 11  # convolutions in the dmcgb encoder
    feature_dim: int = 100  # width of the projections
    hidden_dim: int = 1024  # width of the layers after them

    # The crop, and the inverse dynamics
    margin: int = 16  # a crop is this many pixels smaller than a frame
    own_layers: int = 3  # the last convolutions, of which the inverse model has its own
    aux_lr: float = 1e-3  # the inverse model's learning rate, in training and in adaptation
    adapt: bool = True  # also score each mode with adaptation, as MODE_adapted
    adapt_batch_size: int = 32  # crops of the latest transition to an adaptation step

    # Ours, for learning within a CPU's budget. `paper` leaves them off.
    encoder: Literal["dmcgb", "small"] = "dmcgb"  # DMC-GB's convolutions, or three strided ones
    n_step: int = 1  # rewards summed before bootstrapping
    layer_norm: bool = False  # LayerNorm in the actor's and the critic's hidden layers
    lr_decay: bool = False  # their learning rate falls along a cosine

    # Speed, checkpoints and evaluation
    compile: bool = True  # torch.compile the losses
    bf16: bool = True  # train the convolutions in bfloat16, if the device has it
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
    "* finger_*": dict(action_repeat=2),
    "* cartpole_*": dict(action_repeat=8),
    "quick *": dict(
        num_envs=1, total_steps=30_000, start_steps=500, batch_size=32, lr=7e-4, gamma=0.97,
        tau=0.05, encoder_tau=0.1, temperature=0.2, feature_dim=64, hidden_dim=256,
        encoder="small", n_step=3, layer_norm=True, lr_decay=True,
        fast_render=True, checkpoint_every=1000, eval_every=10_000,
        eval_modes=("train", "color_hard", "video_hard"), eval_episodes=25,
        image_size=92, margin=8, own_layers=1),
    "quick walker_stand": dict(total_steps=20_000),
    "quick walker_walk": dict(total_steps=45_000),
    "quick cartpole_*": dict(total_steps=24_000, gamma=0.95, n_step=2),
    "smoke *": dict(
        num_envs=1, action_repeat=100, total_steps=30, start_steps=8, batch_size=4, hidden_dim=32,
        encoder="small", compile=False, fast_render=True, checkpoint_every=12,
        eval_every=20, eval_modes=("train", "color_hard", "video_hard"), eval_episodes=1,
        own_layers=1, adapt_batch_size=4),
    "* rmdb_*": dict(
        action_repeat=1, frame_stack=1,
        eval_modes=("train", "test1", "test2", "test3", "test4", "test5")),
    "* dogb_*": dict(
        action_repeat=1, frame_stack=1, buffer_size=100_000, image_size=144,
        eval_modes=("train", "backgrounds", "scenarios")),
    "[pq]* *:*": dict(action_repeat=1),  # a gymnasium environment, under paper and quick
    "quick dogb_*": dict(action_repeat=4, image_size=136),
    "smoke rmdb_*": dict(action_repeat=5, eval_modes=("train", "test1")),
    "smoke dogb_*": dict(action_repeat=50),
}  # fmt: skip

Tensors = dict[str, Tensor]

# ------------------------------------------- The method -------------------------------------------
# A batch's observations are stacks of K frames, (B, K, 3, H, W), in [0, 1].


class SAC(nn.Module):
    """The actor and the critic share convolutions, which only the critic's loss trains."""

    def __init__(self, size: int, action_dim: int, args: Args) -> None:
        super().__init__()
        self.args = args
        self.encoder = Convolutions(size - args.margin, args)
        self.critic = Critic(self.encoder.outputs, action_dim, args).apply(orthogonal_init)
        self.actor = Actor(self.encoder.outputs, action_dim, args).apply(orthogonal_init)
        self.target_encoder = copy.deepcopy(self.encoder).requires_grad_(False)
        self.target_critic = copy.deepcopy(self.critic).requires_grad_(False)
        self.log_alpha = nn.ParameterList([torch.tensor(math.log(args.temperature))])
        self.inverse = InverseModel(self.encoder, action_dim, args)
        self.to(args.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.optimizers = {"critic": adam(nn.ModuleList([self.encoder, self.critic]), args.lr)}
        self.optimizers["actor"] = adam(self.actor, args.lr)
        self.optimizers["temperature"] = adam(self.log_alpha, args.temperature_lr, beta1=0.5)
        self.optimizers["inverse"] = adam(self.inverse, args.aux_lr)
        self.losses = {"critic": compiled(self.critic_losses, args)}
        self.losses["actor"] = compiled(self.actor_losses, args)
        self.losses["inverse"] = compiled(self.inverse_losses, args)

    def encode(self, encoder: nn.Module, frames: Tensor) -> Tensor:
        with autocast(self.args):  # only here: values need more digits than bfloat16 has
            return encoder(frames).float()

    @torch.no_grad()
    def td_target(self, batch: Tensors) -> Tensor:
        """Eq. 7 and 8: the reward plus the next state's soft value, by the smaller target head."""
        features = self.encode(self.encoder, batch["next_obs"])
        action, log_prob = squashed_gaussian(*self.actor(features))
        next_q = self.target_critic(self.encode(self.target_encoder, batch["next_obs"]), action)
        value = next_q.amin(dim=1) - self.log_alpha[0].exp() * log_prob
        return batch["reward"] + batch["discount"] * value

    def critic_losses(self, batch: Tensors) -> Tensors:
        """Eq. 5: both heads' squared errors."""
        target = self.td_target(batch)
        q = self.critic(self.encode(self.encoder, batch["obs"]), batch["action"])
        loss = (q - target[:, None]).square().sum(dim=1).mean()
        return {"critic": loss, "target_q": target.mean()}

    def actor_losses(self, batch: Tensors) -> Tensors:
        with torch.no_grad():
            features = self.encode(self.encoder, batch["obs"])
            alpha = self.log_alpha[0].exp()
        action, log_prob = squashed_gaussian(*self.actor(features))
        loss = (alpha * log_prob - self.critic(features, action).amin(dim=1)).mean()  # Eq. 9
        return {"actor": loss, "alpha": alpha, "entropy": -log_prob.mean().detach()}

    def inverse_losses(self, batch: Tensors) -> Tensors:
        before, after = (self.encode(self.inverse.encoder, batch[key]) for key in ("obs", "after"))
        return {"inverse": F.mse_loss(self.inverse(before, after), batch["action"])}

    def update_critic(self, batch: Tensors) -> Tensors:
        losses = self.losses["critic"](batch)
        self.optimizers["critic"].param_groups[0]["lr"] = batch["lr"]
        descend(self.optimizers["critic"], losses["critic"])
        return {name: loss.detach() for name, loss in losses.items()}

    def update_actor(self, batch: Tensors) -> Tensors:
        """With it move the targets, and α, which rises while the entropy is below -action_dim."""
        losses = self.losses["actor"](batch)
        self.optimizers["actor"].param_groups[0]["lr"] = batch["lr"]
        descend(self.optimizers["actor"], losses["actor"])
        surplus = losses["entropy"] + batch["action"].shape[1]
        losses["temperature"] = self.log_alpha[0].exp() * surplus
        descend(self.optimizers["temperature"], losses["temperature"])
        soft_update(self.target_encoder, self.encoder, self.args.encoder_tau)
        soft_update(self.target_critic.projection, self.critic.projection, self.args.encoder_tau)
        soft_update(self.target_critic.heads, self.critic.heads, self.args.tau)
        return {name: loss.detach() for name, loss in losses.items()}

    def update_inverse(self, batch: Tensors) -> Tensors:
        """It also trains the convolutions that the inverse model shares with the policy."""
        losses = self.losses["inverse"](batch)
        rate = self.args.aux_lr * batch["lr"] / self.args.lr  # it falls with the critic's
        self.optimizers["inverse"].param_groups[0]["lr"] = rate
        descend(self.optimizers["inverse"], losses["inverse"])
        return {name: loss.detach() for name, loss in losses.items()}


class AdaptingPolicy:
    """The deployed policy for one episode. Before each action it learns from the step before.

    Its weights and its optimiser last no longer than that, so its update is not graphed.
    """

    def __init__(self, policy: nn.Module, inverse: "InverseModel", args: Args) -> None:
        self.args = args
        self.policy, self.inverse = copy.deepcopy((policy, inverse))  # as one, so they still share
        self.optimizer = adam(self.inverse, args.aux_lr)
        self.previous: tuple[Tensor, Tensor] | None = None

    def features(self, frames: Tensor) -> Tensor:
        copies = frames.expand(self.args.adapt_batch_size, *frames.shape)
        return self.inverse.encoder(random_crop(copies, self.args.margin) / 255)

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        frames = torch.tensor(pixels, device=self.args.device).unflatten(0, (-1, 3))
        if self.previous is not None:
            before, taken = self.previous
            guess = self.inverse(self.features(before), self.features(frames))
            descend(self.optimizer, F.mse_loss(guess, taken.expand_as(guess)))
        action = act(self.policy, pixels[None])[0]
        self.previous = frames, torch.tensor(action, device=self.args.device)
        return action


def main(args: Args) -> None:
    args = prepare(args)
    with make_envs(args) as env, Run(args, env) as run:
        size = env.single_observation_space["pixels"].shape[-1]
        agent = SAC(size, env.single_action_space.shape[0], args)
        update_critic = graphed(agent.update_critic, args)
        update_actor = graphed(agent.update_actor, args)
        update_inverse = graphed(agent.update_inverse, args)
        middle = nn.ZeroPad2d(-args.margin // 2)  # negative padding crops
        explorer = Policy(nn.Sequential(middle, agent.encoder), agent.actor, explore=True)
        policy = Policy(nn.Sequential(middle, agent.encoder), agent.actor)
        replay = Replay(args, row_bytes=3 * size**2)
        obs = run.begin(replay, {}, networks=agent, **agent.optimizers)

        for step in run.steps():
            if step <= args.start_steps:
                action = (2 * torch.rand(env.action_space.shape) - 1).numpy()
            else:
                action = act(explorer, obs["pixels"])
            arrival = {name: obs[name] for name in ("age", "reward", "terminated")}
            replay.add(**arrival, frame=obs["pixels"][:, -3:], action=action)

            # A GPU works through these updates while the environments step.
            for number in run.updates(backlog=args.start_steps // args.update_every):
                batch = sample_batch(replay, step, args)
                losses = update_critic(batch)
                if number % 2 == 0:
                    losses |= update_actor(batch)
                    losses |= update_inverse(batch)
                run.log_losses(losses)
                log_views(run, batch["obs"])
            obs, _, terminated, truncated, info = env.step(action)

            for index in np.flatnonzero(terminated | truncated):
                run.log_score("episodic_return", info["score"][index])
            for mode in args.eval_modes if run.due(args.eval_every) else ():
                run.log_score(f"eval_{mode}", evaluate(policy, env, mode, episodes=2))

        run.export(policy)
        for mode in args.eval_modes:
            film = run.dir / f"{mode}.mp4"
            run.report(mode, evaluate(policy, env, mode, args.eval_episodes, film))
            if args.adapt:
                film = run.dir / f"{mode}_adapted.mp4"
                score = evaluate_adapting(policy, agent, env, mode, film)
                run.report(f"{mode}_adapted", score)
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


def evaluate_adapting(
    policy: nn.Module, agent: SAC, env: envs.Tasks, mode: str, film: Path
) -> dict[str, Any]:
    """The final evaluation's episodes again. Each starts from the trained weights."""
    torch.manual_seed(agent.args.seed)  # for the crops
    players = {}
    with env.evaluation(mode, agent.args.eval_episodes, final=True) as test:
        obs, _ = test.reset()
        while not test.done:
            for index in np.flatnonzero(obs["age"] == 0).tolist():
                players[index] = AdaptingPolicy(policy, agent.inverse, agent.args)
            obs, *_ = test.step([players[index](each) for index, each in enumerate(obs["pixels"])])
        return test.score(film)


# -------------------------------------------- Networks --------------------------------------------


class Convolutions(nn.Sequential):
    """DMC-GB's, as many as --conv-layers, or our three. No ReLU follows the last."""

    def __init__(self, size: int, args: Args) -> None:
        super().__init__()
        channels = 3 * args.frame_stack
        self.center = 0.5 if args.encoder == "small" else 0.0
        if args.encoder == "small":
            self.extend([nn.Conv2d(channels, 24, 4, stride=3), nn.ReLU()])
            self.extend([nn.Conv2d(24, 32, 3, stride=2), nn.ReLU(), nn.Conv2d(32, 32, 3)])
            self.apply(orthogonal_init)
        else:
            if (size - 1) // 2 <= 2 * (args.conv_layers - 1):
                raise UserError(f"The encoder leaves nothing of {size} px. Lower --conv-layers.")
            self.append(nn.Conv2d(channels, 32, 3, stride=2))
            for _ in range(args.conv_layers - 1):
                self.extend([nn.ReLU(), nn.Conv2d(32, 32, 3)])
            self.apply(delta_orthogonal_init)
        self.outputs = self(torch.zeros(1, args.frame_stack, 3, size, size)).numel()

    def forward(self, frames: Tensor) -> Tensor:
        return super().forward(frames.flatten(1, 2) - self.center).flatten(1)


class Critic(nn.Module):
    def __init__(self, inputs: int, action_dim: int, args: Args) -> None:
        super().__init__()
        self.projection = projection(inputs, args.feature_dim)
        width = args.feature_dim + action_dim
        self.heads = nn.ModuleList(normed_mlp(width, 1, args) for _ in range(2))

    def forward(self, features: Tensor, action: Tensor) -> Tensor:
        inputs = torch.cat([self.projection(features), action], dim=1)
        return torch.cat([head(inputs) for head in self.heads], dim=1)  # (B, 2)


class Actor(nn.Module):
    def __init__(self, inputs: int, action_dim: int, args: Args) -> None:
        super().__init__()
        self.projection = projection(inputs, args.feature_dim)
        self.head = normed_mlp(args.feature_dim, 2 * action_dim, args)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """The mean, and the logarithm of the deviation, which lies in [-10, 2]."""
        mean, raw = self.head(self.projection(features)).chunk(2, dim=1)
        return mean, -10 + 6 * (raw.tanh() + 1)


class InverseModel(nn.Module):
    """Tells the action between two observations. Its own convolutions start as the critic's."""

    def __init__(self, encoder: Convolutions, action_dim: int, args: Args) -> None:
        super().__init__()
        layers = [layer for layer in encoder if isinstance(layer, nn.Conv2d)]
        if args.own_layers >= len(layers):
            raise UserError(f"Nothing would adapt. Lower --own-layers below {len(layers)}.")
        shared = {id(layer): layer for layer in layers[: len(layers) - args.own_layers]}
        self.encoder = copy.deepcopy(encoder, shared)  # what is listed there is not copied
        self.projection = projection(encoder.outputs, args.feature_dim).apply(orthogonal_init)
        self.head = mlp(2 * args.feature_dim, args.hidden_dim, action_dim).apply(orthogonal_init)

    def forward(self, before: Tensor, after: Tensor) -> Tensor:
        """From the features that its encoder gives."""
        return self.head(torch.cat([self.projection(before), self.projection(after)], dim=1))


def squashed_gaussian(mean: Tensor, log_std: Tensor) -> tuple[Tensor, Tensor]:
    """A reparameterised draw of tanh(N(mean, std²)), and its log-probability."""
    noise = torch.randn_like(mean)
    action = (mean + noise * log_std.exp()).tanh()
    log_density = -noise.square() / 2 - log_std - math.log(2 * math.pi) / 2
    log_slope = (F.relu(1 - action.square()) + 1e-6).log()  # of the tanh
    return action, (log_density - log_slope).sum(dim=1)


class Policy(nn.Module):
    """From pixels in [0, 255] to the tanh of the actor's mean, or of a draw while exploring."""

    def __init__(self, encoder: nn.Module, actor: nn.Module, explore: bool = False) -> None:
        super().__init__()
        self.encoder, self.actor, self.explore = encoder, actor, explore

    def forward(self, pixels: Tensor) -> Tensor:
        mean, log_std = self.actor(self.encoder(pixels.unflatten(1, (-1, 3)) / 255))
        return squashed_gaussian(mean, log_std)[0] if self.explore else mean.tanh()


def projection(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, outputs), nn.LayerNorm(outputs), nn.Tanh())


def mlp(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    layers = nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, hidden), nn.ReLU()
    return nn.Sequential(*layers, nn.Linear(hidden, outputs))


def normed_mlp(inputs: int, outputs: int, args: Args) -> nn.Sequential:
    layers = nn.Sequential()
    for width in inputs, args.hidden_dim:
        norm = [nn.LayerNorm(args.hidden_dim)] if args.layer_norm else []
        layers.extend([nn.Linear(width, args.hidden_dim), *norm, nn.ReLU()])
    return layers.append(nn.Linear(args.hidden_dim, outputs))


def orthogonal_init(layer: nn.Module) -> None:
    if isinstance(layer, nn.Linear | nn.Conv2d):
        nn.init.orthogonal_(layer.weight, gain=1 if isinstance(layer, nn.Linear) else math.sqrt(2))
        if layer.bias is not None:
            nn.init.zeros_(layer.bias)


def delta_orthogonal_init(layer: nn.Module) -> None:
    """A convolution starts as an orthogonal map of its centre tap, so eleven can be trained."""
    if isinstance(layer, nn.Conv2d):
        nn.init.orthogonal_(nn.init.zeros_(layer.weight)[:, :, 1, 1], gain=math.sqrt(2))
        nn.init.zeros_(cast(Tensor, layer.bias))


@torch.no_grad()
def soft_update(target: nn.Module, online: nn.Module, tau: float) -> None:
    torch._foreach_lerp_(list(target.parameters()), list(online.parameters()), tau)


# ----------------------------------------- Augmentations ------------------------------------------


def random_crop(frames: Tensor, margin: int) -> Tensor:
    """A window that is `margin` pixels smaller, at one random place for each stack."""
    size = frames.shape[-1] - margin
    windows = frames.unfold(3, size, 1).unfold(4, size, 1)
    top, left = torch.randint(margin, (2, len(frames)), device=frames.device)
    return windows[torch.arange(len(frames), device=frames.device), :, :, top, left]


# --------------------------------------------- Replay ---------------------------------------------


def sample_batch(replay: "Replay", step: int, args: Args) -> Tensors:
    rows = replay.sample(args.batch_size, args.frame_stack)
    last, batch = look_ahead(replay, rows, args)
    obs = random_crop(replay.get("frame", replay.stacks(rows, args.frame_stack)), args.margin)
    next_obs = random_crop(replay.get("frame", replay.stacks(last, args.frame_stack)), args.margin)
    batch |= {"obs": obs.float() / 255, "next_obs": next_obs.float() / 255}
    batch["after"] = batch["next_obs"]
    if args.n_step > 1:  # an action explains only the step that it took
        after = replay.get("frame", replay.stacks(rows + replay.width, args.frame_stack))
        batch["after"] = random_crop(after, args.margin).float() / 255
    return batch | {"lr": decayed_rate(step, args)}


def decayed_rate(step: int, args: Args) -> Tensor:
    share = (1 + math.cos(math.pi * step / args.total_steps)) / 2 if args.lr_decay else 1
    return torch.full((), args.lr * share, device=args.device)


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
FREE |= {"eval_episodes", "run_dir", "video_dir", "adapt"}
RANGES = {  # a flag that is not listed may be any number
    "num_envs action_repeat frame_stack update_every batch_size checkpoint_every": (1, 2**31),
    "conv_layers feature_dim hidden_dim n_step eval_episodes": (1, 2**31),
    "seed start_steps eval_every": (0, 2**31),
    "temperature": (1e-9, 2**31),
    "gamma": (0, 1),
    "lr temperature_lr tau encoder_tau": (1e-9, 1),
    "image_size margin": (2, 2**31),
    "own_layers": (0, 2**31),
    "aux_lr": (1e-9, 1),
    "adapt_batch_size": (1, 2**31),
}


def make_envs(args: Args) -> envs.Tasks:
    if args.image_size % 2 or args.margin % 2 or args.image_size - args.margin < 48:
        raise UserError("Give an even --image-size, and an even --margin that leaves 48 px of it.")
    names = "action_repeat", "frame_stack", "image_size", "camera", "fast_render", "video_dir"
    view = {name: getattr(args, name) for name in names}
    return envs.make_vec_env(args.env, args.num_envs, seed=args.seed, device=args.device, **view)


def log_views(run: "Run", *views: Tensor) -> None:
    """Some twenty times in a run, each view of the batch becomes a row of panel.png."""
    if run.progress["updates"] % (1 + run.args.total_steps // run.args.update_every // 20) == 0:
        panel = panels.write(run.dir / "panel.png", [view[:8, -1].cpu().numpy() for view in views])
        run.writer.add_image("panel", panel, run.progress["step"])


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
