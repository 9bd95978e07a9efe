"""The design's rules, and what every script must do: resume, export, and be shown and reported."""

import ast
import importlib
import shutil
import sys
import tomllib
from pathlib import Path

import copies
import cv2
import pytest
import torch
from conftest import ROOT, train
from run_folders import assert_same_networks, results
from updates import VARIANTS, calls

from envs import UserError
from envs.stopping import STOP
from fovea.policy import find
from fovea.report import command as report
from fovea.scripts import OFFLINE, module_name
from fovea.scripts import SCRIPTS as FILES
from fovea.show import views

SCRIPTS = [file.relative_to(ROOT).with_suffix("").as_posix() for file in FILES.values()]
PIXELS = [each for each in VARIANTS if each not in (*OFFLINE, "drqv2_expert", "eagle", "eagle_redraw")]
MASKED = ("dda", "d3a", "sgqn", "tlda", "vai", "sam_expert", "--mask")
TASK = "--env", "cartpole_swingup"


def load(variant):
    name, *flags = variant.split()
    return importlib.import_module(module_name(name)), flags


@pytest.fixture(scope="module")
def teachers(tmp_path_factory, expert_dir):
    segmenter, masker = tmp_path_factory.mktemp("segmenter"), tmp_path_factory.mktemp("masker")
    train(load("segnet_pretrain")[0], *TASK, "--image-size", 52, "--crop", 16, "--run-dir", segmenter)
    train(load("vai")[0], *TASK, "--stages", 2, "--image-size", 52, "--margin", 2, "--run-dir", masker)
    return {"expert": expert_dir, "segmenter": segmenter, "masker": masker}


def test_what_has_the_same_name_has_the_same_text():
    first, compared = {}, 0
    for script in SCRIPTS:
        for name, text in copies.definitions(ROOT / f"{script}.py").items():
            owner, wanted = first.setdefault(name, (script, text))
            assert text == wanted, f"{name} differs between {owner}.py and {script}.py: see `make copies`"
            compared += owner != script
    assert compared > 100


def test_an_edit_is_carried_to_the_other_scripts_and_not_to_a_fork(tmp_path):
    for path in ROOT.glob("*.py"):
        shutil.copy(path, tmp_path)
    shutil.copytree(ROOT / "baselines", "baselines")
    shutil.copy(ROOT / "dda.py", "mine.py")

    def edit(text):
        text = text.replace("    optimizer.zero_grad()\n", "    # Longer.\n    optimizer.zero_grad(True)\n")
        return text.replace("next_q.amin(dim=1) - self.log", "next_q.mean(dim=1) - self.log")

    Path("svea.py").write_text(edit((ROOT / "svea.py").read_text()).replace("The second stream of", "Its own"))
    copies.main(["svea.py"], tmp_path)
    for script in set(SCRIPTS) - {"svea"}:
        assert Path(f"{script}.py").read_text() == edit((ROOT / f"{script}.py").read_text())
    assert Path("mine.py").read_text() == (ROOT / "dda.py").read_text() != Path("dda.py").read_text()


@pytest.mark.parametrize("script", SCRIPTS)
def test_every_number_has_a_range(script):
    module = importlib.import_module(script.replace("/", "."))
    numbers = {name for name, value in vars(module.Args()).items() if type(value) in (int, float)}
    ranged = {name for names in module.RANGES for name in names.split()}
    assert numbers <= ranged | {"total_steps", "buffer_size", "crop", "stages"}  # which are checked in other ways


def test_every_script_is_packaged_and_imports_no_other():
    packaged = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["py-modules"]
    assert sorted(packaged) == sorted(path.stem for path in ROOT.glob("*.py"))
    assert sorted(FILES.values()) == sorted([*ROOT.glob("*.py"), *ROOT.glob("baselines/*.py")])
    for script in SCRIPTS:
        nodes = list(ast.walk(ast.parse((ROOT / f"{script}.py").read_text())))
        imported = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
        imported |= {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
        assert "envs" in imported and not {name.split(".")[0] for name in imported} & {*FILES, "baselines", "fovea"}


def stop_at(script, step, patch):
    def log_losses(run, losses):
        if run.progress["step"] == step:
            STOP.set()

    patch.setattr(script.Run, "log_losses", log_losses)


@pytest.mark.parametrize("variant", PIXELS)
def test_a_stopped_run_ends_as_an_unbroken_one_and_is_shown_and_reported(variant, teachers, monkeypatch):
    script, flags = load(variant)
    own = {name: folder for name, folder in teachers.items() if hasattr(script.Args, name)}
    own |= {"margin": 2} if hasattr(script.Args, "margin") else {}
    if "--method vai" not in variant:
        own.pop("masker", None)
    flags += [f"--{name}={value}" for name, value in own.items()]
    flags += [*TASK, "--total-steps", 14, "--image-size", 52, "--eval-every", 0, "--eval-modes", "train"]
    with monkeypatch.context() as patch:
        for name in {"export", "export_as"} & set(vars(script.Run)):  # only the weights of this one are needed
            patch.setattr(script.Run, name, lambda *_: sys.exit())
        with pytest.raises(SystemExit):
            train(script, *flags, "--run-dir", "whole")
        stop_at(script, 10, patch)
        with pytest.raises(KeyboardInterrupt):
            train(script, *flags, "--run-dir", "run")
    train(script, "--run-dir", "run")
    whole, resumed = (torch.load(f"{folder}/checkpoint.pt")["networks"] for folder in ("whole", "run"))
    torch.testing.assert_close(whole, resumed, rtol=0, atol=0, equal_nan=True)  # D3A's window begins as NaN
    assert cv2.imread("whole/panel.png").std() > 0
    assert set(results("run")["eval"]) == ({"train", "train_adapted"} if variant == "pad" else {"train"})

    policy = find("run")
    with policy.open("train") as env:
        pixels = env.reset()[0]["pixels"]
    view = views.mask_view(policy, None)
    assert (view is not None) == any(word in variant.split() for word in MASKED)
    assert view is None or view(pixels).shape == (52, 52, 3)
    assert f"| {script.NAME} smoke" in report.report(report.Args(runs=(Path("run"),)))


def test_the_segmenter_resumes_bit_for_bit(teachers, monkeypatch):
    script, flags = load("segnet_pretrain --env cartpole_swingup --image-size 52 --crop 16 --run-dir run")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        stop_at(script, 10, patch)
        train(script, *flags)
    train(script, "--run-dir", "run")
    assert_same_networks("run", teachers["segmenter"])
    assert results("run")["iou"] == results(teachers["segmenter"])["iou"]


@pytest.mark.parametrize("name", [each for each in PIXELS if " " not in each])
@pytest.mark.parametrize(("task", "actions"), [("rmdb_reach", 2), ("dogb_drawer", 9)])
def test_each_updates_on_the_robot_benchmarks(name, task, actions):
    _, made = calls(name, "--preset", "smoke", "--env", task, count=2)
    shapes = {batch[key].shape for _, batch, _ in made for key in ("action", "label") if key in batch}
    assert (4, actions) in shapes
    assert all(loss.isfinite().all() for *_, losses in made for key, loss in losses.items() if key != "epsilon")


@pytest.mark.parametrize(
    ("variant", "message"),
    [
        ("svea --gamma 1.01", "Give 0 to 1"),
        ("svea --overlay-dir data", "overlays no pictures"),
        ("dda --segmenter {expert}/policy.pt2", "not a segmenter"),
        ("dda --segmenter {segmenter}", "not a segmenter of 84 px"),
        ("dda --augs", "is empty"),
        ("d3a --stable-steps -5", "cannot be -5"),
        ("segnet_pretrain --tasks cheetah_rnu", "Did you mean cheetah_run"),
        ("segnet_pretrain --crop 200", "Give 8 to 84"),
        ("segnet_pretrain --total-steps 1", "cannot be 1"),
        ("rad --margin 15", "--margin"),
        ("rad --encoder dmcgb --conv-layers 30", "--conv-layers"),
        ("pad --own-layers 3", "--own-layers"),
        ("soda --aux-batch-size 1", "--aux-batch-size"),
        ("tlda --grid-spacing 84", "--grid-spacing"),
        ("drqv2 --mask", "Add --aug overlay"),
        ("pieg --stages 4", "--stages"),
        ("pieg --weights ./nowhere", "no nowhere/model.safetensors"),
        ("sam_expert --sam ./nowhere", "no nowhere/model.safetensors"),
        ("sam_expert --sam-size 100", "multiple of 16"),
        ("sam_expert --points 1 2 3", "x y x y"),
        ("plus_expert --masker {masker}", "Add --method vai"),
    ],
)
def test_a_mistake_is_named_before_any_work(variant, message, teachers):
    script, flags = load(variant.format(**teachers))
    modes = ["--eval-modes", "train"] if hasattr(script.Args, "eval_modes") else []
    with pytest.raises(UserError, match=message) as caught:
        train(script, *TASK, *modes, *flags)
    assert "\n" not in str(caught.value) and not Path("runs").exists()
