"""`fovea evaluate`: scores a run or a lone policy, as its script's final evaluation would."""

import contextlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import tyro

import envs
from envs import UserError, files, origins
from fovea import outputs, workers
from fovea.policy import Policy, find

LONE_EPISODES = 10
MAX_EPISODES = 100_000


@dataclass
class Args:
    """Scores a policy and prints the table. The scores of a run are added to its results.json."""

    policy: tyro.conf.Positional[str]  # a run's folder, a policy.pt2, or walker_walk for the one that fovea ships
    modes: tuple[str, ...] = ()  # by default the run's, or for a lone policy those of its benchmark's papers
    episodes: int | None = None  # for each mode; by default the run's --eval-episodes, or 10 for a lone policy
    video_dir: str | None = None  # a folder of clips; by default the run's own. "" means the benchmark's
    env: str | None = None  # a task for a policy of eagle_act.py that names none; its scores are not added to the run
    seed: int | None = None  # plays the episodes of another seed than the policy's, and adds nothing to its run
    workers: int | None = None  # processes; by default one for each core. The returns do not depend on it
    save: bool = True  # add the scores to the run's results.json
    out: Path | None = None  # also write the scores to this JSON file


def empty_results(policy: Policy) -> dict[str, Any]:
    """What results.json holds before its first score."""
    config = policy.config
    return {
        "format": files.FORMAT,
        **{key: config[key] for key in ("algo", "preset") if key in config},
        "env": policy.env,
        "seed": policy.seed,
        "versions": origins.versions(),
        "renderer": envs.renderer_of(policy.env) if policy.input != "state" else None,
        "eval": {},
    }


def add_score(results: dict[str, Any], mode: str, score: dict[str, Any]) -> None:
    """A score that this one supersedes moves to "earlier". One that it only repeats keeps its own origin."""
    old = results["eval"].get(mode)
    if old and all(old.get(name, value) == value for name, value in score.items()):
        return
    if old:
        results.setdefault("earlier", []).append({"mode": mode, **old})
    renderer = envs.renderer_of(results["env"]) if results.get("renderer") else None  # an expert's run has none
    results["eval"][mode] = {**score, "origin": {"versions": origins.versions(), "renderer": renderer}}


def stored_caveats(policy: Policy) -> list[str]:
    """They concern the policy's training, and so hold for any later score."""
    if policy.run and (policy.run / "results.json").exists():
        return files.read_json(policy.run / "results.json").get("caveats", [])
    return []


def lock(run: Path) -> Any:
    try:
        return files.lock(run)
    except UserError as error:
        cause = str(error).rpartition(". ")[0]  # its advice is for the scripts
        raise UserError(f"{cause}. To score the policy without storing the result, add --no-save.") from error


def main(args: Args) -> dict[str, Any]:
    """Returns the scores that it made, in the form of results.json."""
    for wrong, message in (
        (args.episodes is not None and not 0 < args.episodes <= MAX_EPISODES, f"Give 1 to {MAX_EPISODES} --episodes."),
        (args.workers is not None and args.workers < 1, "--workers must be 1 or more."),
        (args.seed is not None and not 0 <= args.seed <= 2**31, f"--seed must lie between 0 and {2**31}."),
    ):
        if wrong:
            raise UserError(message)
    policy = find(args.policy, args.video_dir, args.env)
    modes = policy.modes(args.modes)
    if args.video_dir and not any("video" in mode for mode in modes):
        raise UserError("--video-dir is for the video modes. Add video_easy or video_hard to --modes.")
    count = args.episodes or policy.config.get("eval_episodes", LONE_EPISODES)
    out = args.out and outputs.prepare(args.out, ".json")
    run = policy.run if args.save and args.seed in (None, policy.seed) and policy.config.get("env") else None
    if args.seed is not None:
        policy = replace(policy, seed=args.seed)

    with contextlib.ExitStack() as stack:
        made = empty_results(policy)
        stored = empty_results(policy)
        if run:
            stack.callback(lock(run).release)
            if (run / "results.json").exists():
                stored = files.read_json(run / "results.json")
        if caveats := stored_caveats(policy):
            made["caveats"] = caveats
        print(f"{policy.file} on {policy.env}, seed {policy.seed}", flush=True)
        scored = workers.score(policy, modes, count, args.workers or workers.default_count())
        stack.callback(scored.close)
        for mode, score in scored:
            add_score(made, mode, score)
            if run:
                add_score(stored, mode, score)
                files.write_json(run / "results.json", stored)
            if out:
                files.write_json(out, made)
    print(envs.score_table(made["eval"], made.get("caveats", ())))
    if run:
        print(f"Added to {run / 'results.json'}")
    return made


def cli(argv: list[str]) -> None:
    main(tyro.cli(Args, args=argv, prog="fovea evaluate"))
