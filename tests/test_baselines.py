"""What every baseline must do: update on each benchmark's shapes, resume, export, and be shown and reported."""

import importlib
from dataclasses import replace
from pathlib import Path

import cv2
import pytest
import torch
from conftest import ROOT, train
from fovea.policy import find, network
from fovea.report import command as report
from fovea.scripts import BASELINES
from fovea.show import views
from fovea.speed.workloads import workload

from envs import UserError, files
from envs.stopping import STOP

VARIANTS = [
    *BASELINES,
    "drqv2 --aug overlay --mask",
    "pieg --echo 3",
    *(f"plus_expert --method {method}" for method in ("soda", "sgqn", "vai")),
]
MASKED = ("sgqn", "tlda", "vai", "sam_expert", "--mask")
BRIEF = "--total-steps", 14, "--eval-every", 0, "--eval-modes", "train"


def load(variant):
    name, *flags = variant.split()
    return name, importlib.import_module(f"baselines.{name}"), flags


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_stopped_run_ends_as_an_unbroken_one_and_is_shown_and_reported(variant, expert_dir, monkeypatch):
    name, module, flags = load(variant)
    flags += ["--env", "cartpole_swingup", *BRIEF, *(["--expert", expert_dir] if "expert" in name else [])]
    if "--method vai" in variant:
        train(load("vai")[1], "--env", "cartpole_swingup", "--stages", 2, "--run-dir", "masker")
        flags += ["--masker", "masker"]
    agents = []
    with monkeypatch.context() as patch:
        patch.setattr(module, "final_evaluation", lambda run, policy, *_, **__: agents.append(policy))
        train(module, *flags, "--run-dir", "whole")
        patch.setattr(module, "draw_panel", lambda run, *_: run.step == 10 and STOP.set())
        with pytest.raises(KeyboardInterrupt):
            train(module, *flags, "--run-dir", "run")
    train(module, *flags, "--run-dir", "run")
    whole, resumed = (torch.load(f"{folder}/checkpoint.pt")["networks"] for folder in ("whole", "run"))
    assert all(torch.equal(whole[key], resumed[key]) for key in whole)
    assert cv2.imread("whole/panel.png").std() > 0

    policy = find("run")
    with policy.open("train") as env:
        pixels = env.reset()[0]["pixels"]
    batch = torch.stack([torch.from_numpy(pixels), torch.from_numpy(pixels).flip(0, 2)])
    assert torch.allclose(network(policy.file)(batch)[:1], agents[0](batch[:1]), atol=1e-4)
    view = views.mask_view(policy, None)
    assert (view is not None) == any(word in variant.split() for word in MASKED)
    assert view is None or view(pixels).shape == (*pixels.shape[1:], 3)
    scored = set(files.read_json(Path("run/results.json"))["eval"])
    assert scored == ({"train", "train_adapted"} if name == "pad" else {"train"})
    assert f"| {name} smoke" in report.report(report.Args(runs=(Path("run"),)))


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_papers_networks_update_without_touching_the_host(variant):
    """The meta device refuses a stray CPU tensor and the reading of a value, as a GPU would punish them."""
    name, module, flags = load(variant)
    flags += ["--weights", "None"] if name == "pieg" else ["--grid-spacing", "42"] if name == "tlda" else []
    args = module.parse_args(["--preset", "paper", "--device", "cpu", *flags])
    small = {"encoder_dim": 8} if name == "pieg" else {}
    args = replace(args, device="meta", buffer_size=30, hidden_dim=8, **small)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(module, "adam", lambda network, lr, **_: torch.optim.Adam(network.parameters(), lr))
        work = workload(name, args)
    metrics = work.update(work.prepare())
    assert metrics and all(value.is_meta and value.ndim == 0 for value in metrics.values())


@pytest.mark.parametrize("name", BASELINES)
@pytest.mark.parametrize(("task", "mode"), [("rmdb_reach", "test1"), ("dogb_drawer", "backgrounds")])
def test_each_trains_on_the_robot_benchmarks(name, task, mode, monkeypatch):
    _, module, _ = load(name)
    Path("teacher.py").write_text(f"def act(state): return [0.1] * {2 if 'rmdb' in task else 9}")
    flags = ["--expert", "teacher.py:act"] if "expert" in name else []
    actions = []

    def act_once(run, policy, pixels, *_, **__):
        actions.append(module.act(policy, pixels, "cpu"))

    monkeypatch.setattr(module, "final_evaluation", act_once)
    quick = "--total-steps", 4, "--start-steps", 2, "--action-repeat", 5 if "rmdb" in task else 50
    train(module, "--env", task, *quick, "--eval-every", 0, "--eval-modes", mode, *flags)
    assert len(actions[0]) == (2 if "rmdb" in task else 9) and 0 < abs(actions[0]).max() <= 1


def test_vai_resumes_within_its_stages_and_gives_a_student_its_masker(expert_dir, monkeypatch):
    vai, plus = load("vai")[1], load("plus_expert")[1]
    flags = "--env", "cartpole_swingup", "--stages", 2, "--image-size", 84, "--margin", 2
    for stage in "frame_pairs", "new_scenes":
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            draw = getattr(vai, stage)
            patch.setattr(vai, stage, lambda *inputs, draw=draw: STOP.set() or draw(*inputs))
            train(vai, *flags, "--run-dir", "stopped")
    train(vai, *flags, "--run-dir", "stopped")
    monkeypatch.setattr(plus, "final_evaluation", lambda *_: None)
    train(plus, "--env", "cartpole_swingup", *BRIEF, "--method", "vai", "--expert", expert_dir, "--run-dir", "student")
    wanted = torch.load("stopped/checkpoint.pt")["networks"]
    student = torch.load("student/checkpoint.pt")["networks"]
    keys = [key for key in wanted if key.startswith("masker.")]
    assert keys and all(torch.allclose(student[key], wanted[key], atol=1e-5) for key in keys)


@pytest.mark.parametrize(
    ("variant", "message"),
    [
        ("rad --margin 15", "even --margin"),
        ("rad --encoder dmcgb --conv-layers 30", "Lower --conv-layers"),
        ("pad --own-layers 3", "Nothing would adapt"),
        ("soda --aux-batch-size 1", "Raise --aux-batch-size"),
        ("tlda --grid-spacing 84", "Lower --grid-spacing"),
        ("drqv2 --mask", "Add --aug overlay"),
        ("pieg --stages 4", "Lower --stages"),
        ("pieg --weights ./nowhere", "no nowhere/model.safetensors"),
        ("sam_expert --sam ./nowhere", "no nowhere/model.safetensors"),
        ("sam_expert --sam-size 100", "multiple of 16"),
        ("sam_expert --points 1 2 3", "x y x y"),
        (f"plus_expert --masker {ROOT}", "Add --method vai"),
    ],
)
def test_a_mistake_is_named_before_any_work(variant, message):
    _, module, flags = load(variant)
    with pytest.raises(UserError, match=message):
        train(module, "--env", "cartpole_swingup", *BRIEF, *flags)
    assert not Path("runs").exists()
