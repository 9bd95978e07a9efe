"""`reduced` is the paper's method, and shares its expert with `quick`."""

import re
from dataclasses import asdict
from pathlib import Path

import pytest
from conftest import ROOT

import eagle
from envs import cache

ADDITIONS = set(re.findall(r"^    (\w+): .*# ours", (ROOT / "eagle.py").read_text(), re.MULTILINE))


@pytest.mark.parametrize("task", ["walker_walk", "cartpole_swingup", "finger_spin", "rmdb_push"])
def test_reduced_has_none_of_our_additions_but_cheaper_frames(task):
    paper, reduced, quick = (asdict(eagle.SCRIPT.preset(name, task)) for name in ("paper", "reduced", "quick"))
    method = ADDITIONS | {"lam", "beta", "aug", "alpha_start", "alpha_end", "frame_stack"}
    assert {name for name in method if reduced[name] != paper[name]} == {"fast_render"}
    assert len({name for name in ADDITIONS if quick[name] != paper[name]}) > 5
    assert reduced["action_repeat"] == quick["action_repeat"]


def test_reduced_asks_for_the_expert_of_quick(monkeypatch, expert_dir):
    asked = []
    monkeypatch.setattr(cache, "find_or_make", lambda *words: asked.append(words[2]) or expert_dir / "policy.pt2")
    flags = (
        "--preset reduced --env cartpole_swingup --action-repeat 100 --total-steps 12 --start-steps 8 --batch-size 8"
    )
    eagle.main(eagle.parse_args(f"{flags} --eval-modes train --eval-episodes 1 --run-dir run --device cpu".split()))
    assert [options["preset"] for options in asked] == ["quick"]
    assert Path("run/results.json").exists()
