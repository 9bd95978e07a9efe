"""Choosing, proving and rendering on a GPU, against the stand-in driver in fake_nvidia.c. No real card is involved."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from envs import UserError, gl, gpu

CUDA_13 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"]
# As torch words them.
NO_KERNEL = "CUDA error: no kernel image is available for execution on the device\nCUDA kernel errors might be..."
OLD_DRIVER = "The NVIDIA driver on your system is too old (found version 12080). Please update your GPU driver..."


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    if not shutil.which("cc"):
        pytest.skip("no C compiler")
    folder = tmp_path_factory.mktemp("driver")
    source = Path(__file__).with_name("fake_nvidia.c")
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", folder / "libcuda.so.1"], check=True)
    shutil.copy(folder / "libcuda.so.1", folder / "libEGL.so.1")
    return folder


@pytest.fixture(autouse=True)
def machine(libraries, monkeypatch):
    """A machine with the three cards. Calling it sets torch's version of CUDA, and the environment."""

    def configure(cuda="13.0", **environ):
        monkeypatch.setattr(torch.version, "cuda", cuda)
        for name, value in environ.items():
            monkeypatch.setenv(name, value)
        gpu._driver.cache_clear()

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(gl, "training_gpu", None)
    for name in "CUDA_VISIBLE_DEVICES", "MUJOCO_EGL_DEVICE_ID":
        monkeypatch.setenv(name, "")  # so that what `render_on` sets is undone too
        monkeypatch.delenv(name)
    configure(LD_LIBRARY_PATH=str(libraries))
    yield configure
    gpu._driver.cache_clear()


@pytest.mark.parametrize(
    ("environ", "device"),
    [
        ({}, "cuda"),
        ({"FAKE_CUDA": "11040"}, "cuda"),  # too old for the wheel, which the user must hear
        ({"FAKE_STATUS": "803"}, "cuda"),  # updated without a reboot, likewise
        ({"FAKE_STATUS": "34"}, "cpu"),  # the toolkit's stub
        ({"CUDA_VISIBLE_DEVICES": ""}, "cpu"),
        ({"CUDA_VISIBLE_DEVICES": "7"}, "cpu"),
    ],
)
def test_auto_takes_any_visible_gpu(machine, capsys, libraries, environ, device):
    machine(**environ)
    assert gpu.choose_device("auto") == device
    assert capsys.readouterr().err == ""
    assert str(libraries) not in Path("/proc/self/maps").read_text()  # a fork is still safe


def test_only_visible_cards_can_be_named(machine):
    machine(CUDA_VISIBLE_DEVICES="2,0")
    assert gpu.choose_device("cuda:1") == "cuda:1"
    with pytest.raises(UserError) as refusal:
        gpu.choose_device("cuda:2")
    assert str(refusal.value) == "--device cuda:2 is not available here. Use one of: cpu, cuda, cuda:0, cuda:1."


def test_a_gpu_beside_a_cpu_build_of_torch_is_pointed_out(machine, capsys):
    machine(cuda=None)
    assert gpu.choose_device("auto") == "cpu" and "built without CUDA" in capsys.readouterr().err


def test_a_rocm_build_of_torch_counts_its_own_cards(machine, monkeypatch):
    machine(cuda=None)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 5)
    assert gpu.choose_device("cuda:4") == "cuda:4"


@pytest.mark.parametrize(
    ("device", "driver", "error", "advice"),
    [
        ("cuda:1", "13000", NO_KERNEL, r"V100 has compute capability 7\.0.*needs 7\.5.*CUDA 12\.6 build"),
        ("cuda:1", "12080", OLD_DRIVER, r"V100.*CUDA 12\.6 build"),  # a new driver would not help this card
        ("cuda:2", "13000", NO_KERNEL, r"14\.0.*stops at 12\.0.*newer CUDA"),
        ("cuda", "12080", OLD_DRIVER, r"supports CUDA 12\.8.*built for 13\.0.*to 580 or later.*a CUDA 12 build"),
        ("cuda", "11040", OLD_DRIVER, r"supports CUDA 11\.4.*to 580 or later, or pass"),
        ("cuda", "13000", "CUDA error: out of memory\nMore.", "out of memory.*choose a free one"),
        ("cuda", "13000", "CUDA unknown error.\nMore.", r"CUDA unknown error\. Check.*nvidia-smi"),
    ],
)
def test_a_failed_first_kernel_gets_its_cause_and_fix(machine, device, driver, error, advice):
    machine(FAKE_CUDA=driver)
    with pytest.raises(UserError, match=advice) as refusal, gpu.explaining(device, "13.0", CUDA_13):
        raise RuntimeError(error)
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize(
    ("device", "environ", "egl_device"),
    [
        ("cuda", {}, "1"),
        ("cuda:1", {}, "2"),
        ("cuda", {"CUDA_VISIBLE_DEVICES": "2"}, "0"),  # a job of a sweep
        ("cuda:1", {"CUDA_VISIBLE_DEVICES": "1,0"}, "1"),
        ("cuda:1", {"MUJOCO_EGL_DEVICE_ID": "0"}, "0"),
        ("cuda:1", {"FAKE_NO_GRAPHICS": "1"}, None),
        ("cpu", {}, None),
    ],
)
def test_egl_is_given_the_card_that_trains(machine, device, environ, egl_device):
    machine(**environ)
    gpu.render_on(device)
    assert os.environ.get("MUJOCO_EGL_DEVICE_ID") == egl_device
