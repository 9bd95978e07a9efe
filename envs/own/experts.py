"""A teacher of the user's own: importing it, telling it from another, and trying it out."""

import contextlib
import hashlib
import importlib.util
import inspect
import re
import sys
from collections.abc import Callable
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any

import gymnasium as gym
import numpy as np

from envs.dmcgb.suite import SuiteEnv
from envs.errors import UserError, blaming
from envs.own import external
from envs.own.checks import as_array, warn

Policy = Callable[[np.ndarray], np.ndarray]  # from one float32 state (S,) to one action (A,)

NO_MEMORY = "It labels states in any order and is never reset, so make it a function of the state."


def is_importable(text: str) -> bool:
    """Whether `text` is `module:callable` or `path/file.py:callable`, and no file or folder."""
    named = re.fullmatch(r"(.+\.py|[\w.]+):[^\W\d][\w.]*", text)
    return bool(named) and not Path(text).expanduser().exists()


def import_expert(name: str) -> Policy:
    """The policy of a function, a torch module, or an object with Stable-Baselines3's `predict`."""
    return _policy(_module(name), name)


def fingerprint(name: str, state_size: int) -> str:
    """A hash of the expert's source and of its actions on fixed states.

    The actions tell apart two sets of weights that the same source loads.
    """
    module = _module(name)
    policy = _policy(module, name)
    digest = hashlib.sha1(name.rpartition(":")[2].encode())
    if file := getattr(module, "__file__", None):  # A notebook has none.
        digest.update(Path(file).read_bytes().replace(b"\r\n", b"\n"))
    states = np.random.default_rng(0).normal(0, 0.3, (8, state_size)).astype(np.float32)
    answers = [_answer(policy, state) for state in states]
    if answers == [_answer(policy, state) for state in states]:  # Noise would never match.
        digest.update(repr(answers).encode())
    return digest.hexdigest()


def try_out(policy: Policy, name: str, env: gym.Env, foreign: bool) -> tuple[Policy, list[str]]:
    """Checks and scores an expert on five episodes. Returns it with actions in [-1, 1], and its caveats.

    `env` comes from `make_env(..., pixels=False)`. A `foreign` expert, one that no script of ours
    trained, acts within the environment's own bounds.
    """
    teacher = _checked(policy, name, env, foreign)
    returns, successes, labelled = [], [], []
    for _ in range(5):
        obs, info = env.reset()
        total = 0.0
        over = False
        while not over:
            action = teacher(obs["state"])
            labelled.append((obs["state"], action))
            obs, reward, terminated, truncated, info = env.step(action)
            total += float(reward)
            over = terminated or truncated
        returns.append(total)
        successes.append(info.get("success"))

    score, low = np.mean(returns), -np.inf  # Only the suite's returns have a known scale.
    summary = f"return {score:.1f}"
    if any(success is not None for success in successes):
        score, low = np.mean([bool(success) for success in successes]), 0.5
        summary += f", success {score:.0%}"
    elif isinstance(env.unwrapped, SuiteEnv):
        low = 500
    print(f"expert {name}: {summary} over 5 episodes", flush=True)
    caveats = []
    if score < low:
        caveats.append(f"The expert is weak ({summary} over 5 episodes), which caps the student.")
        weak = f"the expert scores only {score:.3g}, which caps the student. See --expert."
        print(f"warning: {weak}", file=sys.stderr)

    again = labelled[:: -max(1, len(labelled) // 20)]
    if not all(np.allclose(teacher(state), action, atol=1e-3) for state, action in again):
        warn(f"the expert {name} has memory or noise: one state gets two actions. {NO_MEMORY}")
    return teacher, caveats


def _checked(policy: Policy, name: str, env: gym.Env, foreign: bool) -> Policy:
    count = gym.spaces.flatdim(env.action_space)
    rescaled = foreign and env.has_wrapper_attr("unit_action")
    to_unit = env.get_wrapper_attr("unit_action") if rescaled else np.asarray

    def teacher(state: np.ndarray) -> np.ndarray:
        fix = f"It must map a float32 state ({len(state)},) to an action ({count},)."
        with blaming(f"The expert {name} fails", fix):
            action = _as_action(policy(np.array(state, np.float32)))  # a copy, which it may edit
        if action.size != count:
            raise UserError(f"The expert {name} returns the shape {action.shape}. {fix}")
        if not np.isfinite(action).all():
            raise UserError(f"The expert {name} returns an action that is not finite. Mend it.")
        return np.clip(to_unit(action.ravel()), -1, 1).astype(np.float32)

    return teacher


def _module(name: str) -> ModuleType:
    source = name.rpartition(":")[0]
    with blaming(f"Cannot load the expert {name}", "Give module:callable or file.py:callable."):
        if not source.endswith(".py"):
            return external.import_module(source)
        path = Path(source).expanduser().resolve()
        if str(path.parent) not in sys.path:  # for the files beside it, as when it is run
            sys.path.append(str(path.parent))
        spec: Any = importlib.util.spec_from_file_location(f"fovea_expert_{path.stem}", path)
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        exec(compile(path.read_bytes(), path, "exec"), vars(module))  # never stale bytecode
        return module


def _policy(module: ModuleType, name: str) -> Policy:
    fix = "Name a function from a state to an action, or an object with `predict`."
    with blaming(f"Cannot load the expert {name}", fix):
        expert = attrgetter(name.rpartition(":")[2])(module)
        if inspect.isclass(expert):
            expert = expert()
    if getattr(expert, "__name__", "") == "predict" and inspect.ismethod(expert):
        expert = expert.__self__
    if not (callable(expert) or hasattr(expert, "predict")):
        expert = getattr(expert, "get_action", expert)  # as Meta-World's scripted policies have
    if not (callable(expert) or hasattr(expert, "predict")):
        raise UserError(f"The expert {name} is of type {type(expert).__name__}. {fix}")
    network: Any = expert.__self__ if inspect.ismethod(expert) else expert
    if _is_torch_module(network):
        with contextlib.suppress(NotImplementedError):  # An exported program's mode is fixed.
            network.eval()

    def policy(state: np.ndarray) -> np.ndarray:
        answer = _ask(expert, state)
        if _is_pair(answer) and answer[1] is not None:
            warn(f"the expert {name} returns more than an action, which is dropped. {NO_MEMORY}")
        return _as_action(answer)

    return policy


def _ask(expert: Any, state: Any) -> Any:
    if hasattr(expert, "predict"):
        space = getattr(expert, "observation_space", None)
        if isinstance(space, gym.Space):
            state = gym.spaces.unflatten(space, state)
        if "deterministic" in inspect.signature(expert.predict).parameters:
            return expert.predict(state, deterministic=True)
        return expert.predict(state)
    if _is_torch_module(expert):
        torch = sys.modules["torch"]
        weight = next(expert.parameters(), torch.zeros(()))
        with torch.no_grad():
            return expert(torch.as_tensor(state[None]).to(weight))[0]
    return expert(state)


def _is_torch_module(expert: Any) -> bool:
    torch = sys.modules.get("torch")  # An expert that is a torch module has imported it.
    return torch is not None and isinstance(expert, torch.nn.Module)


def _is_pair(answer: Any) -> bool:
    """Whether it is (action, memory), and not an action of two numbers."""
    if not (isinstance(answer, tuple) and len(answer) == 2):
        return False
    return answer[1] is None or as_array(answer[0]).ndim > 0


def _as_action(answer: Any) -> np.ndarray:
    if answer is None:
        raise TypeError("it returns None")
    return np.array(as_array(answer[0] if _is_pair(answer) else answer), np.float32, ndmin=1)


def _answer(policy: Policy, state: np.ndarray) -> list[str]:
    """An action, rounded so that another processor gives the same."""
    try:
        return [f"{value:z.3f}" for value in policy(state.copy()).ravel()]
    except Exception as error:  # A controller may rightly refuse a state that cannot occur.
        return [type(error).__name__]
