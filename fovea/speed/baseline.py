"""The yardstick: SVEA's update written plainly from the paper, with torch's defaults and no tuning.

Frames are stacked in the replay, samples are augmented one at a time, and the actor's step runs the shared
convolutions twice and finds gradients that it does not use.
"""

import copy
import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

BATCH, SIZE, ACTIONS = 128, 84, 6


def _mlp(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, outputs))


def _projection() -> nn.Module:
    return nn.Sequential(nn.Linear(32 * 21 * 21, 100), nn.LayerNorm(100), nn.Tanh())


class Critic(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        later = [layer for _ in range(10) for layer in (nn.ReLU(), nn.Conv2d(32, 32, 3))]
        self.convs, self.projection = nn.Sequential(nn.Conv2d(9, 32, 3, 2), *later, nn.Flatten()), _projection()
        self.first, self.second = _mlp(100 + ACTIONS, 1), _mlp(100 + ACTIONS, 1)

    def forward(self, images: Tensor, action: Tensor, detach: bool = False) -> Tensor:
        features = self.convs(images)
        inputs = torch.cat([self.projection(features.detach() if detach else features), action], dim=1)
        return torch.cat([self.first(inputs), self.second(inputs)], dim=1)


def _shift(image: Tensor) -> Tensor:
    top, left = torch.randint(9, (2,)).tolist()
    return F.pad(image, (4,) * 4, mode="replicate")[:, top : top + SIZE, left : left + SIZE]


def _convolve(image: Tensor) -> Tensor:
    frames = F.pad(image.view(3, 3, SIZE, SIZE), (1,) * 4, mode="replicate")
    return F.conv2d(frames, torch.randn(3, 3, 3, 3, device=image.device)).sigmoid().flatten(0, 1)


def plain_svea(device: str) -> Callable[[], None]:
    """Returns what does one update."""
    critic, actor = Critic().to(device), nn.Sequential(_projection(), _mlp(100, 2 * ACTIONS)).to(device)
    target, log_alpha = copy.deepcopy(critic), torch.tensor(math.log(0.1), device=device, requires_grad=True)
    optimizers = [torch.optim.Adam(group, 1e-3) for group in (critic.parameters(), actor.parameters(), [log_alpha])]
    stacks, numbers = torch.randint(256, (500, 9, SIZE, SIZE), dtype=torch.uint8), itertools.count()

    def policy(images: Tensor) -> tuple[Tensor, Tensor]:
        mean, raw = actor(critic.convs(images).detach()).chunk(2, dim=1)
        normal = torch.distributions.Normal(mean, (-10 + 6 * (raw.tanh() + 1)).exp())
        draw = normal.rsample()
        return draw.tanh(), (normal.log_prob(draw) - (1 - draw.tanh() ** 2 + 1e-6).log()).sum(dim=1)

    def descend(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    def prepare() -> Any:
        rows = torch.randint(len(stacks) - 1, (BATCH,))
        obs, next_obs = (torch.stack([_shift(x) for x in stacks[at].to(device) / 255]) for at in (rows, rows + 1))
        return obs, next_obs, torch.stack([_convolve(image) for image in obs])

    def update() -> None:
        obs, next_obs, strong = prepare()
        action, reward = torch.rand(BATCH, ACTIONS, device=device), torch.rand(BATCH, device=device)
        with torch.no_grad():
            next_action, log_prob = policy(next_obs)
            wanted = reward + 0.99 * (target(next_obs, next_action).amin(dim=1) - log_alpha.exp() * log_prob)
        loss = 2 * (critic(torch.cat([obs, strong]), action.repeat(2, 1)) - wanted.repeat(2)[:, None]).square().mean()
        descend(optimizers[0], loss)
        if next(numbers) % 2 == 0:
            action, log_prob = policy(obs)
            descend(optimizers[1], (log_alpha.exp().detach() * log_prob - critic(obs, action, True).amin(dim=1)).mean())
            descend(optimizers[2], (log_alpha.exp() * (ACTIONS - log_prob.detach())).mean())
            for (name, old), new in zip(target.named_parameters(), critic.parameters(), strict=True):
                old.data.lerp_(new.data, 0.05 if name.startswith(("convs", "projection")) else 0.01)

    return update
