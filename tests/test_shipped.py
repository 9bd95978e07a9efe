"""The policy that comes with the package."""

import json
from dataclasses import replace

import torch

from envs import files
from fovea import policy
from fovea.shrink import shrink
from fovea.speed import evaluation


def test_it_is_small_and_walks_in_front_of_a_video():
    shipped = policy.find("walker_walk")
    assert shipped.file.stat().st_size < 3e6
    rewards = []
    with shipped.open("video_hard") as env:
        obs, _ = env.reset(seed=0)
        for _ in range(150):
            obs, reward, *_ = env.step(shipped.act(obs))
            rewards.append(reward)
    # A step earns at most 2, and a walker that only stands gets a sixth of that.
    assert sum(rewards[-50:]) > 60


def test_its_return_is_the_same_in_a_worker_as_with_dm_controls_own_rendering(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")  # which changes an action's last bit, unless torch is told otherwise
    monkeypatch.setattr(evaluation, "find", lambda name: replace(policy.find(name), action_repeat=40))  # fewer frames
    assert evaluation.compare("walker_walk", "video_hard", 1)["equal_returns"]


def test_a_shrunk_copy_is_smaller_and_acts_alike(tmp_path):
    torch.manual_seed(0)
    network = torch.nn.Linear(200, 200).requires_grad_(False)
    states = torch.randn(2, 200)
    about = {"format": 1, "input": "state", "env": "walker_walk", "action_repeat": 2}
    whole, small = tmp_path / "whole.pt2", tmp_path / "small.pt2"
    torch.export.save(torch.export.export(network, (states,)), whole, extra_files={"fovea.json": json.dumps(about)})
    shrink(whole, small)
    assert small.stat().st_size < 0.7 * whole.stat().st_size
    assert files.read_description(small) == about
    assert 0 < (policy.network(small)(states) - network(states)).abs().max() < 1e-3
