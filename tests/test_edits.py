"""eagle.py as a researcher uses it: edited in place or in a copy, and run again."""

import json
import re
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from conftest import ROOT, edited, train
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import eagle
from envs import UserError, origins

# A few steps of any preset, at sizes that take no time.
BRIEF = "--env dot:Dot-v0 --action-repeat 10 --image-size 48 --num-envs 1 --total-steps 12 --start-steps 8"
BRIEF += " --batch-size 8 --hidden-dim 16 --overlay-count 8 --no-compile --eval-modes train --eval-episodes 1"

VIT = """
class Student(nn.Module):
    def __init__(self, size, joints, action_dim, args):
        super().__init__()
        self.patches = nn.Conv2d(3 * args.frame_stack, 16, 12, 12)
        self.vit = nn.TransformerEncoderLayer(16, 2, 16, dropout=0.0, batch_first=True)
        self.head = nn.Linear(16, action_dim)

    def forward(self, pixels, proprio=None):
        return self.head(self.vit(self.patches(pixels / 255).flatten(2).mT).mean(1)).tanh()


class Unused(nn.Module):"""
NEW_TERM = (".square().sum(dim=1).mean()}  # Eq. 7", ".square().sum(dim=1).mean() - 9 * action.mean()}")


@pytest.fixture(autouse=True)
def dot(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "docs/examples")


@pytest.fixture
def brief():
    Path("teacher.py").write_text("def act(state):\n    return state[:2]\n")
    return [*BRIEF.split(), "--expert", "teacher.py:act"]


def weights(folder):
    return torch.load(Path(folder, "checkpoint.pt"))["networks"]


def config(folder):
    return json.loads(Path(folder, "config.json").read_text())


@pytest.mark.parametrize("preset", ["paper", "quick"])
def test_a_new_student_and_a_new_loss_take_effect_under_every_preset(preset, brief):
    flags = [*brief, "--preset", preset, "--run-dir"]
    train(eagle, *flags, "plain")
    train(edited("term.py", NEW_TERM), *flags, "term")
    assert not torch.equal(*(weights(run)["student.encoder.0.weight"] for run in ("plain", "term")))

    train(edited("vit.py", ("\nclass Student(nn.Module):", VIT)), *flags, "vit")
    policy = torch.export.load("vit/policy.pt2")
    assert torch.equal(policy.state_dict["vit.linear1.weight"], weights("vit")["student.vit.linear1.weight"])
    assert weights("vit")["student.vit.linear1.bias"].any()  # it starts at 0
    assert policy.module()(torch.zeros(3, 9, 48, 48, dtype=torch.uint8)).shape == (3, 2)


@pytest.mark.parametrize("preset", ["paper", "quick"])
def test_no_mask_is_the_overlay_on_its_schedule_with_the_robot_showing_through(preset, brief):
    Path("black").mkdir()
    cv2.imwrite("black/0.png", np.zeros((48, 48, 3), np.uint8))
    flags = "--no-mask", "--overlay-dir", "black", "--total-steps", 20, "--checkpoint-every", 12, "--run-dir", "run"
    train(eagle, *brief, "--preset", preset, *flags)
    first, _ = EventAccumulator("run").Reload().Images("panel")
    Path("first.png").write_bytes(first.encoded_image_string)
    for panel, alpha in ("first.png", 0.7), ("run/panel.png", 0.9):
        seen, mask, shown = np.split(cv2.imread(panel).astype(float), 3)
        assert not mask.any() and seen.max() > 150
        assert np.abs(shown - (1 - alpha) * seen).max() <= 1


def test_a_fingerprint_follows_the_code_and_not_its_comments_or_layout():
    def fingerprint(text):
        Path("a.py").write_bytes(text.encode())
        return origins.code_fingerprint("a.py")

    plain = fingerprint("def f(x):\n    return x + 0\n")
    assert fingerprint('\ufeff"""Why."""\r\ndef f(\r\n  x,\r\n):\r\n  """How."""\r\n  return (x+0)  # so\r\n') == plain
    others = {fingerprint(f"def f(x):\n    return x {rest}\n") for rest in ("- 0", "+ 1", "+ False", "+ None", "+ ''")}
    assert len(others - {plain}) == 5


def test_an_edit_trains_anew_in_place_or_in_a_copy_and_a_changed_comment_does_not(brief, capsys):
    train(eagle, *brief)
    (first,) = Path("runs/eagle").iterdir()
    before = (first / "checkpoint.pt").read_bytes()
    train(edited("eagle.py", ("# Eq. 7", "# the student's loss")), *brief)
    assert list(Path("runs/eagle").iterdir()) == [first] and "from step 12" in capsys.readouterr().out

    copy = edited("eagle.py", NEW_TERM)
    train(copy, *brief)
    (second,) = set(Path("runs/eagle").iterdir()) - {first}
    assert "from step 0" in capsys.readouterr().out and (first / "checkpoint.pt").read_bytes() == before
    assert not torch.equal(*(weights(run)["student.encoder.0.weight"] for run in (first, second)))
    assert config(second)["code"] == [origins.code_fingerprint("eagle.py")] != config(first)["code"]
    with pytest.raises(UserError, match=r"another text of eagle\.py.*fovea evaluate"):
        train(copy, "--run-dir", first)


def test_run_dir_goes_on_after_an_edit_with_the_runs_own_settings_and_records_both_texts(brief, capsys):
    stop = ("            obs, _, terminated,", "            step == 10 and STOP.set()\n            obs, _, terminated,")
    with pytest.raises(KeyboardInterrupt):
        train(edited("eagle.py", stop), *brief, "--lam", 0.5, "--run-dir", "run")
    before = Path("run/checkpoint.pt").read_bytes()
    first = origins.code_fingerprint("eagle.py")
    with pytest.raises(UserError, match=r"does not fit eagle\.py"):
        train(edited("eagle.py", ("\nclass Student(nn.Module):", VIT)), "--run-dir", "run")
    assert Path("run/checkpoint.pt").read_bytes() == before

    eagle.main(eagle.parse_args(["--run-dir", "run"]))
    assert "from step 10" in capsys.readouterr().out
    assert (config("run")["lam"], config("run")["code"]) == (0.5, [first, eagle.CODE])


def test_a_run_is_stamped_with_the_code_that_was_imported(brief):
    fork = edited("mine.py")
    Path("mine.py").write_text("edited = True")
    train(fork, *brief, "--run-dir", "run")
    assert config("run")["code"] == [eagle.CODE] and config("run")["algo"] == "mine"


def test_a_forks_flags_may_be_zero_or_negative_and_decide_its_folder():
    new = "    bias: float = 1.0\n    prior_dir: str = 'a'\n    eval_noise: float = 0.0\n"
    fork = edited("mine.py", ("    track: bool", f"{new}    track: bool"), source="drqv2_expert")
    for flags in (), ("--bias", -1), ("--bias", 0), ("--prior-dir", "b"), ("--eval-noise", 1):
        train(fork, "--env", "dot:Dot-v0", "--total-steps", 12, *flags)
    assert len(list(Path("runs/mine").iterdir())) == 5


def test_the_fork_in_the_docs_learns_its_loss(brief):
    edits = []
    for block in re.findall(r"```diff\n(.*?)```", (ROOT / "docs/fork.md").read_text(), re.S):
        lines = block.splitlines(keepends=True)
        edits.append(["".join(line[1:] for line in lines if line[0] in signs) for signs in (" -", " +")])
    train(edited("rewarded.py", *edits), *brief, "--run-dir", "run")
    assert EventAccumulator("run").Reload().Scalars("losses/reward")[0].value > 0
    optimizer = torch.load("run/checkpoint.pt")["mask"]
    assert len(optimizer["state"]) == len(optimizer["param_groups"][0]["params"])  # all had gradients


def test_an_experts_file_is_the_same_from_any_checkout(expert_dir):
    moved = edited("drqv2_expert.py", ('"""DrQ-v2 on simulator', '\n\n"""DrQ-v2 on simulator'), source="drqv2_expert")
    train(moved, "--env", "cartpole_swingup", "--run-dir", "run")
    assert Path("run/policy.pt2").read_bytes() == (expert_dir / "policy.pt2").read_bytes()
    assert str(ROOT).encode() not in Path("run/policy.pt2").read_bytes()


def test_an_edited_expert_is_trained_anew_for_the_next_student(monkeypatch):
    monkeypatch.setattr(sys, "path", [str(Path.cwd()), *sys.path])
    for edits in [], [("batch_size=8, noise_steps=20", "batch_size=6, noise_steps=20")]:
        edited("drqv2_expert.py", *edits, source="drqv2_expert")
        train(eagle, *BRIEF.split())
    experts = {origins.file_hash(file) for file in Path("runs/drqv2_expert").glob("*/policy.pt2")}
    assert len(experts) == 2 and {config(run)["expert_sha1"] for run in Path("runs/eagle").iterdir()} == experts
