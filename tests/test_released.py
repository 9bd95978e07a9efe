"""What earlier releases promised still holds. released/freeze.py recorded each of them in a folder of its own."""

import contextlib
import functools
import inspect
import json
import runpy
import sys
import tarfile
from inspect import Parameter
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import ROOT
from released import freeze

import envs

RELEASES = sorted(file.parent for file in (ROOT / "tests/released").glob("*/interface.json"))
# A resumed run's weights may miss the release's by this share of the way that they moved after the stop.
# Other kernels for the same sums miss by up to 0.005; a lost replay, optimiser or random stream, by 0.25 or more.
TOLERANCE = 0.02
POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def recorded(release, file):
    return json.loads((release / f"{file}.json").read_text())


def each(file, section):
    """A test for every entry of that section, in every release."""
    entries = [
        pytest.param(release, name, promised, id=f"{release.name}-{name}")
        for release in RELEASES
        for name, promised in recorded(release, file)[section].items()
    ]
    return pytest.mark.parametrize(("release", "name", "promised"), entries)


each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)


@pytest.fixture(autouse=True)
def benchmark_on_path(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmark")


def takes_the_same_calls(released, function):
    """Whether every call that suited the released parameters means the same to this function."""
    old = inspect.signature(eval(f"lambda {released}: None")).parameters
    new = inspect.signature(function).parameters
    old_order = [name for name in old if old[name].kind in POSITIONAL]
    new_order = [name for name in new if new[name].kind in POSITIONAL]
    has_varargs = any(each.kind == Parameter.VAR_POSITIONAL for each in old.values())
    if old_order != (new_order if has_varargs else new_order[: len(old_order)]):
        return False
    for name, parameter in old.items():
        if parameter.kind in VARIADIC:
            if parameter.kind not in {each.kind for each in new.values()}:
                return False
        elif name not in new or new[name].kind not in (parameter.kind, Parameter.POSITIONAL_OR_KEYWORD):
            return False
    required = {name for name in new if new[name].default is Parameter.empty and new[name].kind not in VARIADIC}
    return all(name in old and old[name].default is Parameter.empty for name in required)


def test_the_check_of_parameters_allows_only_optional_additions():
    assert takes_the_same_calls("a, b=..., *, c=...", lambda a, b=0, d=0, c=0: None)
    for changed in lambda b, a=0: 0, lambda a, b: 0, lambda a: 0, lambda a, b=0, *, c: 0, lambda a, /, b=0: 0:
        assert not takes_the_same_calls("a, b=...", changed)


@each("interface", "names")
def test_names_and_their_parameters_remain(release, name, promised):
    module, broken = freeze.import_module(name), []
    for path, parameters in promised.items():
        try:
            value = functools.reduce(getattr, path.split("."), module)
        except AttributeError:
            broken.append(f"{name}.{path} is gone")
            continue
        if parameters is not None and not takes_the_same_calls(parameters, value):
            broken.append(f"{name}.{path} took ({parameters}) and takes ({freeze.parameters(value)})")
    assert not broken, "\n".join(broken)


def settings(args, names):
    return json.loads(json.dumps({name: getattr(args, name) for name in names}))


@each("interface", "args")
def test_args_keep_their_fields_order_and_defaults(release, name, promised):
    script, defaults = freeze.import_module(name), promised["defaults"]
    assert takes_the_same_calls(", ".join(f"{field}=..." for field in promised["positional"].split()), script.Args)
    assert settings(script.Args(), defaults) == defaults
    assert settings(script.Args(**defaults), defaults) == defaults


@each("interface", "args")
def test_scripts_take_every_flag_and_choice(release, name, promised):
    """Each command line gives all flags, with the next choice of each, and with the switches on or off by turns."""
    defaults, choices = promised["defaults"], promised["choices"]
    for turn in range(max(map(len, choices.values()))):
        given = {**defaults, "device": "cpu"}
        given |= {flag: turn % 2 == 0 for flag, default in defaults.items() if isinstance(default, bool)}
        for flag, values in choices.items():
            value = values[turn % len(values)]
            given[flag] = [value] if isinstance(defaults[flag], list) else value
        args = freeze.import_module(name).parse_args(freeze.as_flags(given))
        if given["preset"] == "auto":
            given["preset"] = "quick"
        assert settings(args, given) == given


@each("interface", "tools")
def test_tools_keep_their_flags_and_choices(release, name, promised):
    assert set(promised) - set(freeze.tool_help(ROOT, name)) == set()


def unpack(release, name):
    with tarfile.open(release / f"{name}.tar.xz") as tar:
        tar.extractall(filter="data")


def results(folder):
    return json.loads((folder / "results.json").read_text())


def misses(promised):
    """For each shape of layer, the distance from the release's final weights, as a share of the way that they moved."""
    reached = freeze.sketch(Path(promised["folder"]))
    return {
        shape: np.linalg.norm(reached[shape] - np.array(weights["at"].split(), float)) / (weights["moved"] + 1e-4)
        for shape, weights in promised["weights"].items()
    }


def assert_holds(found, wanted, path="results"):
    """All that the release reported is still reported. There may be more."""
    if isinstance(wanted, dict):
        for key in wanted.keys() - {"seconds", "versions", "renderer"}:
            assert key in found, f"{path} lacks {key}"
            assert_holds(found[key], wanted[key], f"{path}.{key}")
    elif np.asarray(wanted).dtype == float:
        assert found == pytest.approx(wanted, rel=0.01, abs=0.002), path
    else:
        assert found == wanted, path


def skip_unless_drawn_alike():
    if "llvmpipe" not in envs.renderer():
        pytest.skip("The release's frames were drawn by Mesa's llvmpipe, and other frames lead elsewhere.")


@each("runs", "stopped")
def test_a_stopped_run_resumes_in_its_default_folder_and_ends_where_the_release_did(release, name, promised, capsys):
    unpack(release, name)
    folders = set(Path("runs").glob("*/*/"))
    freeze.run(promised["command"])
    assert set(Path("runs").glob("*/*/")) == folders
    assert f"from step {promised['step']}" in capsys.readouterr().out
    if not name.startswith("expert"):
        skip_unless_drawn_alike()
    assert max(misses(promised).values()) < TOLERANCE, misses(promised)
    assert_holds(results(Path(promised["folder"])), promised["results"])


def lose(part, folder):
    """Leaves a run as it would be if a resume did not restore that part."""
    for file in folder.glob("replay/*.pt") if part == "replay" else [folder / "checkpoint.pt"]:
        state = torch.load(file, weights_only=True)
        if part == "replay":
            for name in state["columns"].keys() - {"age"}:
                state["columns"][name].zero_()
        elif part == "random stream":
            state["rng"]["cpu"] = torch.Generator().manual_seed(0).get_state()
        else:
            for value in state.values():
                if isinstance(value, dict) and "param_groups" in value:
                    value["state"] = {}
        torch.save(state, file)


@pytest.mark.parametrize("part", ["replay", "optimiser", "random stream"])
def test_the_tolerance_would_notice_a_lost_part(part):
    promised = recorded(RELEASES[0], "runs")["stopped"]["expert"]
    unpack(RELEASES[0], "expert")
    lose(part, Path(promised["folder"]))
    freeze.run(promised["command"])
    assert max(misses(promised).values()) > 5 * TOLERANCE


@each_release
def test_a_finished_run_opens_and_is_scored_again(release, monkeypatch, capsys):
    promised = recorded(release, "runs")["finished"]
    unpack(release, "finished")
    folder = Path(promised["folder"])
    before = results(folder)
    assert freeze.actions(folder / "policy.pt2") == pytest.approx(promised["actions"], abs=1e-4)

    monkeypatch.setattr(sys, "argv", ["report.py", "runs"])
    with contextlib.suppress(SystemExit):
        runpy.run_path(str(ROOT / "benchmark/report.py"), run_name="__main__")
    assert f"{before['eval']['train']['returns'][0]:.0f}" in capsys.readouterr().out

    freeze.run(promised["command"].replace("--eval-episodes 1", "--eval-episodes 2").replace(" color_hard", ""))
    after = results(folder)
    assert len(after["eval"]["train"]["returns"]) == 2
    assert_holds(after["eval"]["color_hard"], before["eval"]["color_hard"])
    assert freeze.actions(folder / "policy.pt2") == pytest.approx(promised["actions"], abs=1e-4)
    skip_unless_drawn_alike()
    assert_holds(after["eval"]["train"]["returns"][:1], before["eval"]["train"]["returns"])


@each_release
def test_paper_svea_has_the_released_losses_over_four_updates(release):
    for found, wanted in zip(freeze.svea_losses(), recorded(release, "runs")["svea_losses"], strict=True):
        assert found == pytest.approx(wanted, rel=1e-5)
