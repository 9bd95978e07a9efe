"""Environments side by side, on real simulators and real processes."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from conftest import ROOT

import envs
from envs import UserError


def played(env, mode, episodes=3):
    """The score of a policy that every pixel sways."""
    with env.evaluation(mode, episodes) as test:
        obs, _ = test.reset()
        while not test.done:
            obs, *_ = test.step(np.sin(obs["pixels"].sum((1, 2, 3)))[:, None])
        return test.score()


def test_returns_do_not_depend_on_the_number_of_workers():
    view = {"task": "cartpole_swingup", "seed": 3, "action_repeat": 250, "fast_render": True}
    with envs.make_vec_env(num_envs=1, **view) as one, envs.make_vec_env(num_envs=2, **view) as two:
        for mode in "color_hard", "video_hard":
            alone = played(one, mode)
            assert played(two, mode) == alone and len(set(alone["returns"])) == 3
        assert played(one, mode, episodes=2)["returns"] == alone["returns"][:2]


def test_the_step_after_an_episodes_last_begins_the_next_and_a_snapshot_brings_it_back():
    with envs.make_vec_env("cartpole_swingup", 2, seed=1, pixels=False, episode_steps=2) as env:
        starts, _ = env.reset()
        assert starts in env.observation_space and not np.array_equal(*starts["state"])
        steps = [env.step(np.ones((2, 1))) for _ in range(4)]
        assert [obs["age"].tolist() for obs, *_ in steps] == [[1, 1], [2, 2], [0, 0], [1, 1]]
        assert [truncated.all() for *_, truncated, _ in steps] == [False, True, False, False]
        assert steps[1][4]["score"][1]["returns"] == pytest.approx([steps[0][1][1] + steps[1][1][1]])
        assert not steps[2][1].any() and not np.array_equal(steps[2][0]["state"], starts["state"])

        snapshot = env.snapshot()
        onward = env.step(-np.ones((2, 1)))[0]
        assert np.array_equal(env.reset()[0]["state"], starts["state"])
        env.reset(options={"snapshot": snapshot})
        assert np.array_equal(env.step(-np.ones((2, 1)))[0]["state"], onward["state"])


def test_a_workers_mistake_and_its_death_are_one_line_each():
    with pytest.raises(UserError, match="camera"):
        envs.make_vec_env("cartpole_swingup", 2, camera="nowhere")
    with envs.make_vec_env("cartpole_swingup", 2, pixels=False) as env:
        env.hosts[1].process.kill()
        with pytest.raises(UserError, match="died with status -9"):
            env.reset()


HOLD = """
import time, envs
env = envs.make_vec_env("cartpole_swingup", 2, pixels=False)
print(*(host.process.pid for host in env.hosts), flush=True)
time.sleep(300)
"""


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().split()[2] != "Z"
    except OSError:
        return False


def test_workers_end_quietly_when_their_run_is_killed():
    run = subprocess.Popen([sys.executable, "-c", HOLD], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    workers = run.stdout.readline().split()
    assert len(workers) == 2 and all(map(is_alive, workers))
    os.kill(run.pid, signal.SIGKILL)
    assert run.communicate(timeout=60) == ("", "")  # the pipes close when the last worker has gone
    time.sleep(0.2)
    assert not any(map(is_alive, workers))


def test_a_task_that_only_this_process_knows_runs_with_one(monkeypatch):
    import eagle

    monkeypatch.syspath_prepend(ROOT / "docs/examples")
    from dot import Dot

    monkeypatch.setitem(gym.registry, "Notebook-v0", gym.envs.registration.EnvSpec("Notebook-v0", Dot))
    args = eagle.parse_args(["--env", "Notebook-v0", "--preset", "paper"])
    assert args.num_envs == 1 < eagle.parse_args(["--env", "dot:Dot-v0", "--preset", "paper"]).num_envs
    with eagle.make_envs(args) as env:
        assert env.reset()[0]["pixels"].shape[0] == 1
    with pytest.raises(UserError, match="--num-envs 1"):
        envs.make_vec_env("Notebook-v0", 2)
