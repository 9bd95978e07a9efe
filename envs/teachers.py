"""Fits the expert that `--expert` names to a student's run."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from envs import cache, episodes, files
from envs.errors import UserError
from envs.flags import Script
from envs.own import experts
from envs.own.experts import Policy, Teacher


def from_name(name: str, args: Any) -> tuple[Teacher, str]:
    """The expert at module:callable, tried out, and its fingerprint."""
    with episodes.state_env(args) as env:
        expert = experts.try_out(experts.import_expert(name), name, env, foreign=True)
        state = env.reset()[0]["state"]
    return expert, experts.fingerprint(name, len(state))


def from_file(expert: Policy, path: Path, stored: dict[str, Any], args: Any) -> Teacher:
    """The expert that a script loaded from `path`, tried out. A file of ours must be for this task."""
    ours = "format" in stored
    found = stored.get("input"), stored.get("env"), stored.get("action_repeat")
    if ours and found != ("state", args.env, args.action_repeat):
        cause = "{} is a {} policy for {} at action repeat {}".format(path, *found)
        wanted = f"--env {args.env} --action-repeat {args.action_repeat}"
        raise UserError(f"{cause}. Leave out --expert, or train one with drqv2_expert.py {wanted}.")
    with episodes.state_env(args) as env:
        teacher = experts.try_out(expert, str(path), env, foreign=not ours)
    return teacher


def follow(args: Any, script: Script) -> Any:
    """A given expert's action repeat overrules that of `quick`, which may have been retuned since."""
    if not args.expert or experts.is_importable(args.expert):
        return args
    stored = files.read_description(cache.find_program(args.expert, "policy.pt2"))
    suits = (stored.get("input"), stored.get("env"), args.preset) == ("state", args.env, "quick")
    usual = script.preset("quick", args.env).action_repeat
    if not (suits and args.action_repeat == usual != stored["action_repeat"]):
        return args
    print(f"The action repeat is the expert's, {stored['action_repeat']}, in place of {usual}.")
    return replace(args, action_repeat=stored["action_repeat"])
