"""What a first run meets on a user's machine: triton beside Mesa, GL that fails, and the list that make installs."""

import importlib.metadata
import importlib.util
import os
import subprocess
import sys
import tomllib

import pytest
from conftest import ROOT
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import envs

needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="no triton; .ci/run installs it")
DRAW = "import envs; print(envs.make_env('cup_catch').reset()[0]['pixels'].any())"


def python(code, **environ):
    unset = ("MUJOCO_GL", "PYOPENGL_PLATFORM", "MUJOCO_EGL_DEVICE_ID")
    environ = {name: value for name, value in os.environ.items() if name not in unset} | environ
    return subprocess.run([sys.executable, "-c", code], env=environ, capture_output=True, text=True)


@needs_triton
def test_an_optimiser_can_be_made_after_a_frame_is_drawn():
    done = python(f"{DRAW}; import torch; torch.optim.Adam([torch.zeros(1)])")
    assert (done.returncode, done.stdout) == (0, "True\n"), done.stderr


@needs_triton
@pytest.mark.parametrize("first", ["import envs", "import dm_control.suite"])
def test_triton_loads_whether_envs_or_mesa_came_first(first):
    done = python(f"{first}; import dm_control.suite, envs, triton", MUJOCO_GL="egl")
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("environ", "message"),
    [
        ({"MUJOCO_EGL_DEVICE_ID": "99"}, r"got 99\)\. Correct or unset MUJOCO_EGL_DEVICE_ID"),
        ({"PYOPENGL_PLATFORM": "osmesa"}, r"is set to 'osmesa'.*Unset PYOPENGL_PLATFORM"),
    ],
)
def test_a_failed_probe_shows_its_own_error(monkeypatch, environ, message):
    for name, value in {"MUJOCO_GL": "egl", **environ}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(envs.UserError, match=message):
        envs.renderer.__wrapped__()


def test_a_probe_that_crashes_says_so(monkeypatch):
    monkeypatch.setattr(envs.gl, "PROBE", "import os; os.kill(os.getpid(), 11)")
    with pytest.raises(envs.UserError, match="it crashed: Segmentation fault"):
        envs.renderer.__wrapped__()


def test_a_gpu_run_that_draws_in_software_is_warned_once():
    mesa_only = {"__EGL_VENDOR_LIBRARY_FILENAMES": "/usr/share/glvnd/egl_vendor.d/50_mesa.json"}
    code = f"from envs import find_task, gpu; find_task('cup_catch'); gpu.render_on('cuda'); {DRAW}; {DRAW}"
    done = python(code, MUJOCO_GL="egl", CUDA_VISIBLE_DEVICES="", **mesa_only)
    assert done.stdout == "True\nTrue\n", done.stderr
    assert done.stderr.count("warning: training is on cuda, but the CPU draws") == 1


def test_the_pins_name_all_that_make_must_install_without_labmaze():
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    pins = [Requirement(line) for line in lines if line and not line.startswith("#")]
    versions = {canonicalize_name(pin.name): str(pin.specifier).removeprefix("==") for pin in pins}
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [line for name, extra in project["optional-dependencies"].items() if name != "isaac" for line in extra]
    for wanted in map(Requirement, [*project["dependencies"], *extras, *importlib.metadata.requires("dm_control")]):
        if wanted.name not in ("labmaze", project["name"]) and not wanted.marker:
            assert versions[canonicalize_name(wanted.name)] in wanted.specifier, wanted
