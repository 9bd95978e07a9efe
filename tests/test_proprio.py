"""`--proprio` gives a policy the robot's own joints and nothing else, and every verb takes such a policy."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
import updates
from conftest import train
from test_own_task import fresh, puck  # noqa: F401

import eagle
import eagle_redraw
from envs import UserError, joints, make_env
from fovea import evaluate, export
from fovea.show import command as show

ROBOTS = "rmdb_push", "dogb_drawer", "FetchPickAndPlace-v4", "Meta-World/MT1,env_name=pick-place-v3"


def test_joints_are_scaled_by_their_limits():
    import mujoco

    body = '<body><joint name="{}" {}/><geom size="1"/></body>'
    bodies = body.format("slide", 'type="slide" range="0 .04"') + body.format("spin", "") + body.format("other", "")
    model = mujoco.MjModel.from_xml_string(f"<mujoco><worldbody>{bodies}</worldbody></mujoco>")
    data = mujoco.MjData(model)
    data.qpos[:] = 0.03, -np.pi / 4, 9
    assert joints.scaled(model, data, ["spin", "slide"]) == pytest.approx([-0.25, 0.5])


@pytest.mark.parametrize("task", ROBOTS)
def test_the_joints_follow_the_arm_and_know_nothing_of_the_object_or_the_goal(task):
    with make_env(task, pixels=False, proprio=True) as env:
        start = env.reset(seed=1)[0]["proprio"]
        moved = env.step(np.ones(env.action_space.shape, np.float32))[0]["proprio"]
        assert start.shape == (9,) and start.dtype == np.float32 and np.abs(start).max() < 1.1
        assert not np.array_equal(start, moved)

        base = env.unwrapped
        data = base.sim if hasattr(base, "sim") else base.data
        own = [index for index in range(base.model.njnt) if is_robots(base.model, index)]
        theirs = np.setdiff1d(np.arange(base.model.nq), base.model.jnt_qposadr[own])
        assert len(theirs)
        data.qpos[theirs] += 0.1
        data.mocap_pos[:] += 0.1
        base.model.site_pos[:] += 0.1
        assert np.array_equal(env.get_wrapper_attr("func")({})["proprio"], moved)


def is_robots(model, joint):
    return model.body(model.body_rootid[model.jnt_bodyid[joint]]).name in ("robot", "robot0:base_link", "base") or (
        "panda0" in model.joint(joint).name
    )


def test_an_environment_declares_its_joints_or_is_refused():
    with make_env(puck(proprio=lambda self: torch.tensor([[self.time, 7]])), proprio=True) as env:
        env.reset()
        obs = env.step(np.zeros(2))[0]
        assert obs["proprio"].tolist() == [1, 7] and obs in env.observation_space
    assert "proprio" not in make_env("rmdb_reach", pixels=False).reset()[0]
    for task in "walker_walk", puck():
        with pytest.raises(UserError, match="does not say which joints"):
            make_env(task, pixels=False, proprio=True)
    with pytest.raises(UserError, match="finite numbers"):
        make_env(puck(proprio=lambda self: [np.nan]), proprio=True)


@pytest.mark.parametrize("name", ["eagle", "eagle_redraw"])
def test_the_student_learns_from_the_joints_of_its_own_observation(name, monkeypatch):
    frames = lambda self: np.full((52, 52, 3), self.time, np.uint8) + np.eye(52, dtype=np.uint8)[..., None]  # noqa: E731
    task = puck(proprio=lambda self: [self.time], render=frames)
    agent, calls = updates.calls(name, "--env", task, "--proprio", "--preset", "smoke")
    _, batch, _ = calls[-1]
    newest = batch["frames"][:, -2] if name == "eagle" else batch["obs"][:, -3:]
    assert torch.equal(batch["proprio"][:, 0], newest.flatten(1).amin(1).float())
    joined = agent.student.head[-1][0] if name == "eagle" else agent.student.head[3]
    assert joined.weight.grad[:, -1].abs().sum() > 0


@pytest.mark.parametrize("script", [eagle, eagle_redraw])
def test_one_policy_file_serves_every_verb(script):
    flags = "--env FetchReach-v4 --proprio --action-repeat 10 --eval-modes train --eval-every 0 --run-dir run"
    train(script, *flags.split())
    scored = json.loads(Path("run/results.json").read_text())["eval"]["train"]
    Path("run/policy.pt2").rename("lone.pt2")

    again = evaluate.main(evaluate.Args("lone.pt2", ("train",), episodes=1, workers=1))
    assert again["eval"]["train"]["returns"] == scored["returns"]
    assert show.main(show.Args("lone.pt2", Path("film.png"), ("video_hard",), steps=2)).stat().st_size

    session = onnxruntime.InferenceSession(export.main(export.Args("lone.pt2")))
    assert [(each.name, each.shape[1]) for each in session.get_inputs()] == [("pixels", 3), ("proprio", 9)]
    pixels = np.zeros((2, 3, 84, 84), np.uint8)
    (actions,) = session.run(None, {"pixels": pixels, "proprio": np.float32([[0] * 9, [1] * 9])})
    assert not np.allclose(*actions)
