"""What is known of a suite."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec

from envs import joints
from envs.suites.workspace import Workspace


class Suite:
    module: str  # which registers its environments
    requirement: str  # for pip
    ids: str  # a pattern of the ids that are its own
    workspace: type[Workspace]
    joints: tuple[str, ...]  # the arm's and the fingers'

    def is_task(self, env_id: str) -> bool:
        """Whether a registered id is of a single task that can be made."""
        raise NotImplementedError

    def check(self, env_id: str, arguments: dict[str, Any]) -> None:
        """Refuses arguments that name no task."""

    def expert(self, env_id: str, arguments: dict[str, Any]) -> str | None:
        """A scripted teacher, as `module:name`."""
        raise NotImplementedError

    def mend(self) -> None:
        """Replaces the package's functions that fail on a later MuJoCo by ones that do the same on any."""
        raise NotImplementedError

    def make(self, spec: EnvSpec, options: dict[str, Any]) -> gym.Env:
        return gym.make(spec, disable_env_checker=True, **options)

    def proprio(self, env: gym.Env) -> np.ndarray:
        base: Any = env.unwrapped
        return joints.scaled(base.model, base.data, self.joints)
