"""A dm_control suite task as a gymnasium environment: one control step a call."""

from typing import Any

import gymnasium as gym
import numpy as np

from envs.gl import renderer
from envs.own.checks import checked
from envs.simulated import MujocoScene, coarsen
from envs.tasks import suite_tasks


class SuiteEnv(MujocoScene):
    def __init__(self, task: str, render_mode: str | None = None, size: int = 84, fast_render: bool = False) -> None:
        domain, name = suite_tasks()[task]
        from dm_control import suite

        self.domain = domain
        self.render_mode = render_mode
        self.size = size
        self.suite_env = suite.load(domain, name, task_kwargs={"random": 0})
        self.physics = self.suite_env.physics
        visual = self.physics.model.vis
        visual.global_.offwidth = visual.global_.offheight = size  # same pixels, less to clear
        if fast_render:
            coarsen(self.physics.model)
        if task == "quadruped_escape" and render_mode is None:  # Its reset would make a GL context.
            self.physics.__class__ = type("Blind", (type(self.physics),), {"contexts": None})

        spec = self.suite_env.action_spec()
        bounded = spec.maximum < 1e6  # lqr's controls have no limits
        low, high = np.where(bounded, spec.minimum, -1), np.where(bounded, spec.maximum, 1)
        self._centre, self._radius = (high + low) / 2, (high - low) / 2
        self.action_space = gym.spaces.Box(-1, 1, spec.shape, np.float32)
        width = sum(int(np.prod(part.shape)) for part in self.suite_env.observation_spec().values())
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (width,), np.float32)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        if seed is not None:
            self.suite_env.task.random.seed(seed)
        self._frames = 0
        return _flatten(self.suite_env.reset().observation), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        step = self.suite_env.step(self._centre + self._radius * checked(action))
        self._frames += 1
        terminated = bool(step.last() and step.discount == 0)
        # lqr has no time limit of its own.
        truncated = not terminated and (step.last() or self._frames >= 1000)
        return _flatten(step.observation), float(step.reward), terminated, truncated, {}

    def _new_camera(self) -> Any:
        contexts = self.physics.contexts
        if "llvmpipe" in renderer():
            with contexts.gl.make_current() as context:
                context.call(_drop_shadow_stencil, contexts.mujoco.ptr)
        return super()._new_camera()


def _drop_shadow_stencil(context: Any) -> None:
    """Same depths and same frames, but software fills a shadow map faster without its stencil."""
    from OpenGL import GL

    kind = GL.GL_TEXTURE_2D
    shape = context.shadowSize, context.shadowSize
    depth = GL.GL_DEPTH_COMPONENT
    GL.glBindTexture(kind, context.shadowTex)
    GL.glTexImage2D(kind, 0, GL.GL_DEPTH_COMPONENT24, *shape, 0, depth, GL.GL_FLOAT, None)
    GL.glBindFramebuffer(GL.GL_FRAMEBUFFER, context.shadowFBO)
    GL.glFramebufferTexture2D(GL.GL_FRAMEBUFFER, GL.GL_STENCIL_ATTACHMENT, kind, 0, 0)


def _flatten(observation: dict[str, Any]) -> np.ndarray:
    return np.concatenate([np.ravel(part) for part in observation.values()], dtype=np.float32)
