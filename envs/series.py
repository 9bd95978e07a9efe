"""One of several copies of a task, which together play a numbered series of episodes."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from envs import modes, seeds

Observation = dict[str, np.ndarray]


class Outcome(NamedTuple):
    number: int
    total: float
    success: bool | None  # at any step; None if the task never spoke of it


def summary(outcomes: Iterable[Outcome]) -> dict[str, list]:
    """Some tasks speak of success only on a win, so once any episode has, a silent one is a failure."""
    played = sorted(outcomes)
    defined = any(outcome.success is not None for outcome in played)
    successes = [bool(outcome.success) for outcome in played] if defined else []
    return {"returns": [outcome.total for outcome in played], "successes": successes}


def data_of(env: gym.Env, episodes: int) -> dict[str, Any]:
    """The label of what so many episodes show, and the fingerprint of its files, if it has any."""
    label, fingerprint = modes.data_label(env, episodes), modes.data_fingerprint(env)
    return {"data": label, "data_sha1": fingerprint} if fingerprint else {"data": label}


def score_table(scores: dict[str, dict[str, Any]], caveats: Iterable[str] = ()) -> str:
    """A row for each mode's score."""
    lines = [f"\n{'mode':<18}{'return':>8}{'sd':>7}{'success':>9}{'episodes':>10}  data"]
    for mode, score in scores.items():
        returns = score["returns"]
        success = f"{np.mean(score['successes']):.2f}" if score["successes"] else "-"
        cells = f"{np.mean(returns):8.1f}{np.std(returns):7.1f}{success:>9}{len(returns):10}"
        lines.append(f"{mode:<18}{cells}  {score['data']}")
    return "\n".join([*lines, *(f"caveat: {caveat}" for caveat in caveats)])


class Copy:
    """Plays episodes `index`, `index + width` and so on, and rests once there is none below `episodes`."""

    success: bool | None
    over: bool

    def __init__(
        self, env: gym.Env, index: int, width: int, episodes: float = math.inf, episode_steps: float = math.inf
    ) -> None:
        self.env = env
        self.index = index
        self.width = width
        self.episodes = episodes
        self.episode_steps = episode_steps

    def spaces(self) -> tuple[gym.Space, gym.Space]:
        assert isinstance(self.env.observation_space, gym.spaces.Dict)
        arrival: dict[str, gym.Space] = {
            "age": gym.spaces.Box(0, 2**31 - 1, (), np.int32),
            "reward": gym.spaces.Box(-np.inf, np.inf, (), np.float32),
            "terminated": gym.spaces.Box(0, 1, (), np.bool_),  # type: ignore[arg-type]
        }
        return gym.spaces.Dict(self.env.observation_space.spaces | arrival), self.env.action_space

    def reset(self, series: int, snapshots: list[dict[str, Any]] | None) -> Observation:
        self.series = series
        if not snapshots:
            return self._begin(self.index, seeds.episode_seed(series, self.index))
        snapshot = snapshots[self.index]
        self._begin(snapshot["number"], snapshot["seed"])
        for action in snapshot["actions"]:
            self.step(np.array(action, np.float32))
        return self.obs

    def snapshot(self) -> dict[str, Any]:
        """An episode's seed and its actions are all that it takes to bring it back."""
        return {"number": self.number, "seed": self.seed, "actions": list(self.actions)}

    def step(self, action: np.ndarray) -> tuple[Observation, float, bool, bool, Outcome | None]:
        if self.over:
            number = self.number + self.width
            if number < self.episodes:
                self._begin(number, seeds.episode_seed(self.series, number))
            return self.obs, 0.0, False, False, None
        obs, reward, terminated, truncated, info = self.env.step(action)
        self.actions.append(action.tolist())
        self._observe(obs, float(reward), terminated)
        self.total += float(reward)
        if "success" in info:
            self.success = bool(self.success or info["success"])
        truncated = truncated or len(self.actions) >= self.episode_steps
        self.over = terminated or truncated
        outcome = Outcome(self.number, self.total, self.success) if self.over else None
        return self.obs, float(reward), terminated, truncated, outcome

    def data(self, episodes: int) -> dict[str, str]:
        return data_of(self.env, episodes)

    def close(self) -> None:
        self.env.close()

    def _begin(self, number: int, seed: int) -> Observation:
        self.number = number
        self.seed = seed
        self.actions: list[list[float]] = []
        self.total = 0.0
        self.success = None
        self.over = False
        self._observe(seeds.begin(self.env, seed, number), 0.0, False)
        return self.obs

    def _observe(self, obs: Observation, reward: float, terminated: bool) -> None:
        age = np.array(len(self.actions), np.int32)
        self.obs = obs | {"age": age, "reward": np.array(reward, np.float32), "terminated": np.array(terminated, bool)}
