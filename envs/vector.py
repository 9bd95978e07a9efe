"""Copies of a task side by side, in gymnasium's vector API with next-step autoreset."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from envs import films, gpu, machine, origins, seeds
from envs.errors import UserError
from envs.making import make_env, renderer_of
from envs.series import Copy, Observation, Outcome, summary
from envs.tasks import find_task
from envs.workers import Here, Worker

WORKER_BYTES = 3e8  # a simulator and its GL context


def make_vec_env(
    task: str,
    num_envs: int = 1,
    mode: str = "train",
    seed: int = 0,
    *,
    episode_steps: int | None = None,
    device: str = "cpu",
    **options: Any,
) -> "Tasks":
    """`num_envs` copies of `make_env(task, mode, **options)`, each in its own process if there are several.

    Episodes are numbered, and episode k follows from `seed` and k alone. An observation also holds its "age", which
    is its step within its episode, and the "reward" and "terminated" of the step that led to it. After an episode's
    last step, `info["score"][index]` has its "returns" and "successes", and the next step ignores its action and gives
    an age of 0. `episode_steps` cuts episodes short. Frames are drawn on the card that `device` names.
    """
    found = find_task(task, options.pop("env_kwargs", None))
    if num_envs < 1:
        raise UserError(f"num_envs cannot be {num_envs}. Give 1 or more.")
    if num_envs > 1 and not found.copyable:
        raise UserError(f"{found.name} cannot be copied to other processes. Give --num-envs 1.")
    if num_envs > max(1, most := int(machine.memory_limit() / WORKER_BYTES)):
        raise UserError(f"This machine's memory holds {most} environments, and not {num_envs}. Lower --num-envs.")
    drawn = options.get("pixels", True)
    if drawn:
        gpu.render_on(device)
    renderer = renderer_of(found.name) if drawn else None
    shared = renderer if renderer and ": " in renderer else None  # MuJoCo's back end, which a worker need not seek
    hosts: list[Here | Worker] = [Worker(shared, index > 0) for index in range(num_envs)] if num_envs > 1 else [Here()]
    settings = {"task": found.name, "mode": mode, **options}
    try:
        return Tasks(hosts, settings, seed, renderer, episode_steps=episode_steps or math.inf)
    except BaseException:
        _close(hosts)
        raise


class Tasks(VectorEnv):
    """What `make_vec_env` returns."""

    metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}  # noqa: RUF012
    single_observation_space: Any  # a Dict
    single_action_space: Any  # a Box
    action_space: Any
    role = "training"  # under which a host keeps its copy

    def __init__(
        self, hosts: Sequence[Here | Worker], settings: dict[str, Any], seed: int, renderer: str | None, **limits: float
    ) -> None:
        self.hosts = hosts
        self.settings = settings
        self.seed = seed
        self.renderer = renderer
        self.num_envs = len(hosts)
        for index, host in enumerate(hosts):
            host.send(_open, self.role, settings, index, self.num_envs, limits)
        self.single_observation_space, self.single_action_space = self._answers()[0]
        seen = [name for name in ("pixels", "proprio") if name in self.single_observation_space.spaces]
        self.inputs = seen if "pixels" in seen else ["state"]  # the observations that a policy is given, in order
        self.joints = self.single_observation_space["proprio"].shape[0] if "proprio" in seen else 0
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """Starts the series again, or with `options={"snapshot": ...}` goes on from an earlier `snapshot()`."""
        self.seed = self.seed if seed is None else seed
        return _stacked(self._call("reset", self.seed, (options or {}).get("snapshot"))), {}

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        for host, action in zip(self.hosts, np.asarray(actions, np.float32), strict=True):
            host.send(_call, self.role, "step", action)
        obs, rewards, terminated, truncated, self.ended = zip(*self._answers(), strict=True)
        scores = [outcome and summary([outcome]) for outcome in self.ended]
        info = {"score": np.array(scores, object), "_score": np.array([bool(score) for score in scores])}
        return _stacked(obs), np.array(rewards), np.array(terminated, bool), np.array(truncated, bool), info

    def snapshot(self) -> list[dict[str, Any]]:
        """The episodes in progress, as plain numbers."""
        return self._call("snapshot")

    def check_modes(self, modes: Sequence[str]) -> None:
        """Opens each test mode and prints its data, so that what is missing is found before training."""
        if self.settings.get("video_dir") is not None and not any("video" in mode for mode in modes):
            raise UserError("--video-dir is for the video modes. Add video_easy or video_hard to --eval-modes.")
        for mode in modes:
            if mode != self.settings["mode"]:
                with self.evaluation(mode, 1) as test:
                    print(f"{mode} data: {test.data(0)['data']}")

    @contextlib.contextmanager
    def evaluation(self, mode: str, episodes: int, final: bool = False) -> Iterator["Evaluation"]:
        """The test episodes of a mode, in the same processes. The `final` ones have standard rendering."""
        settings = self.settings | {"mode": mode} | ({"fast_render": False} if final else {})
        test = Evaluation(self.hosts[:episodes], settings, self.seed + seeds.EVALUATION_SEED, self.renderer, episodes)
        yield test
        test._call("close")

    def close_extras(self, **options: Any) -> None:
        _close(self.hosts)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _call(self, method: str, *inputs: Any) -> list[Any]:
        for host in self.hosts:
            host.send(_call, self.role, method, *inputs)
        return self._answers()

    def _answers(self) -> list[Any]:
        return [host.receive() for host in self.hosts]


class Evaluation(Tasks):
    """Plays a series' first episodes, and keeps their outcomes. A copy that has played its share rests."""

    role = "evaluation"

    def __init__(
        self, hosts: Sequence[Here | Worker], settings: dict[str, Any], seed: int, renderer: str | None, episodes: int
    ) -> None:
        super().__init__(hosts, settings, seed, renderer, episodes=episodes)
        self.episodes = episodes
        self.outcomes: dict[int, Outcome] = {}
        self.frames: list[np.ndarray] = []  # of the first episode

    @property
    def done(self) -> bool:
        return len(self.outcomes) == self.episodes

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        obs, info = super().reset(seed=seed, options=options)
        self.outcomes, self.frames = {}, []
        self._keep_frame(obs)
        return obs, info

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        obs, rewards, terminated, truncated, info = super().step(actions)
        self.outcomes |= {outcome.number: outcome for outcome in self.ended if outcome}
        self._keep_frame(obs)
        return obs, rewards, terminated, truncated, info

    def data(self, episodes: int) -> dict[str, str]:
        return self._call("data", episodes)[0]

    def score(self, film: Path | None = None) -> dict[str, Any]:
        """The returns and successes, with what they were measured on. `film` gets the first episode."""
        if film and self.frames:
            films.write(film, self.frames)
        origin = {"versions": origins.versions(), "renderer": self.renderer}
        return {**summary(self.outcomes.values()), **self.data(self.episodes), "origin": origin}

    def close_extras(self, **options: Any) -> None:
        """The processes are not its own."""

    def _keep_frame(self, obs: Observation) -> None:
        if "pixels" in obs and 0 not in self.outcomes:
            self.frames.append(obs["pixels"][0, -3:].transpose(1, 2, 0).copy())


def _open(held: dict[str, Copy], role: str, settings: dict[str, Any], index: int, width: int, limits: dict) -> Any:
    held[role] = Copy(make_env(**settings), index, width, **limits)
    return held[role].spaces()


def _call(held: dict[str, Copy], role: str, method: str, *inputs: Any) -> Any:
    copy = held.pop(role) if method == "close" else held[role]
    return getattr(copy, method)(*inputs)


def _stacked(observations: Sequence[Observation]) -> Observation:
    return {name: np.stack([obs[name] for obs in observations]) for name in observations[0]}


def _close(hosts: Sequence[Here | Worker]) -> None:
    for host in hosts:
        host.close()
    for host in hosts:
        host.wait()
