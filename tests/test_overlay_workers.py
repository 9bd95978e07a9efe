"""Generated overlay pictures, drawn outside the training process."""

import os
import signal
import subprocess
import sys

import numpy as np
import pytest

from envs import load_pictures
from envs.data import generated, overlays

ANNOUNCE = """
alive = open("alive", "w")
print("python", file=alive, flush=True)
"""
UNGUARDED = """
import os, envs
print("started", flush=True)
envs.data.overlays.POOL = 3
envs.load_pictures(None, 4, 16, seed=0)
os.kill(os.getpid(), 9)
"""


@pytest.fixture(autouse=True)
def small_pools(monkeypatch):
    monkeypatch.setattr(overlays, "POOL", 3)


def pictures(seed):
    return np.concatenate([generated.pool(seed, 0, 3, 16), generated.pool(seed, 1, 2, 16)])


def test_workers_draw_the_same_pictures_elsewhere(monkeypatch):
    wanted = pictures(5)
    monkeypatch.setattr(generated, "pool", None)  # this process can no longer draw
    assert np.array_equal(load_pictures(None, 5, 16, seed=5)[0], wanted)


@pytest.mark.parametrize("ending", ["os.kill(os.getpid(), 15)", "raise ImportError('no cv2')"])
def test_a_signalled_worker_costs_no_pool_and_a_broken_one_is_reported(tmp_path, monkeypatch, ending):
    (tmp_path / "worker.py").write_text(f"import os\n{ending}")
    monkeypatch.setattr(generated, "__file__", str(tmp_path / "worker.py"))
    if "kill" in ending:
        assert np.array_equal(load_pictures(None, 5, 16, 0)[0], pictures(0))
    else:
        with pytest.raises(RuntimeError, match="no cv2"):
            load_pictures(None, 5, 16, 0)


def test_an_unguarded_script_runs_once_and_leaves_no_worker_when_killed(tmp_path):
    # Every Python process of this test says what it is, and holds a pipe open for as long as it lives.
    os.mkfifo("alive")
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text(ANNOUNCE)
    (tmp_path / "site/torch.py").write_text("raise ImportError('a worker must stay light')")
    (tmp_path / "script.py").write_text(UNGUARDED)
    environ = os.environ | {"PYTHONPATH": f"{tmp_path / 'site'}{os.pathsep}{os.environ['PYTHONPATH']}"}
    script = subprocess.Popen([sys.executable, "script.py"], env=environ, stdout=subprocess.PIPE, text=True)
    processes = subprocess.run(["cat", "alive"], capture_output=True, timeout=120).stdout  # ends when they all have
    assert script.communicate()[0].count("started") == 1
    assert script.returncode == -signal.SIGKILL
    assert len(processes.split()) >= 2  # the script and at least one worker
