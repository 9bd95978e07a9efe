"""Fetch and Meta-World work from an id, and an environment's arguments are part of its task."""

import importlib.metadata
import json
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from conftest import ROOT, flat, train, write_video

import drqv2_expert
import envs
from envs import UserError, episodes, find_task, make_env
from envs.own import experts, names
from fovea.sweep import command as sweep

PUSH = "metaworld:Meta-World/MT1,env_name=push-v3"
FETCH = "gymnasium_robotics:FetchPush-v4"


def test_every_spelling_of_a_task_and_its_arguments_is_one_name():
    assert find_task("fetchpush-v4").name == find_task("gymnasium:FetchPush-v4").name == find_task(FETCH).name == FETCH
    assert find_task("Meta-World/MT1", {"env-name": "push-v3"}).name == find_task(PUSH).name == PUSH
    typed = find_task("Hopper-v5", {"terminate_when_unhealthy": "false", "ctrl_cost_weight": "1e-2"})
    given = find_task("Hopper-v5", {"ctrl_cost_weight": 0.01, "terminate_when_unhealthy": False})
    assert typed.name == given.name == "gymnasium:Hopper-v5,ctrl_cost_weight=0.01,terminate_when_unhealthy=False"


@pytest.mark.parametrize(
    "value", ["a,b=c", "../x y:z.xml", "é%41", "", "007", "3", "True", [1, "a"], {"a": (1.5, None)}]
)
def test_any_value_comes_back_from_a_name_as_it_went_in(value):
    name = names.join("m:Id-v0", {"key": value})
    assert names.split(name) == ("m:Id-v0", {"key": value}) and "/" not in name


def test_arguments_reach_the_environment_also_in_other_processes():
    with envs.make_vec_env("Pendulum-v1", 2, pixels=False, env_kwargs={"g": "0", "max_episode_steps": 1}) as env:
        before = env.reset()[0]["state"][:, 2]
        obs, _, _, truncated, _ = env.step(np.zeros((2, 1)))
    assert np.array_equal(obs["state"][:, 2], before) and truncated.all()  # without gravity it keeps its speed


def test_arguments_tell_runs_apart_and_a_run_remembers_them():
    brief = "--env", "Pendulum-v1", "--action-repeat", 50
    for gravity in "1", "1.5":
        train(drqv2_expert, *brief, "--env-kwargs", "g", gravity)
    folders = sorted(Path("runs/drqv2_expert").iterdir())
    tasks = {json.loads((folder / "results.json").read_text())["env"] for folder in folders}
    assert tasks == {"gymnasium:Pendulum-v1,g=1", "gymnasium:Pendulum-v1,g=1.5"}
    assert drqv2_expert.parse_args(["--run-dir", str(folders[0])]).env in tasks
    with pytest.raises(UserError, match="another env"):
        train(drqv2_expert, "--run-dir", folders[0], "--env-kwargs", "g", "2")
    with pytest.raises(UserError, match="policy for gymnasium:Pendulum-v1,g=1"):
        envs.load_expert(folders[0], "Pendulum-v1", 50)


def test_a_sweep_tries_each_value_of_an_argument_as_a_task():
    argv = "--scripts drqv2_expert --envs Meta-World/MT1 --gpus 0 -- --env-kwargs env_name push-v3,reach-v3"
    jobs, _ = sweep.plan(*sweep.parse_args(argv.split()))
    assert [job.settings["env"] for job in jobs] == [PUSH, PUSH.replace("push", "reach")]


@pytest.mark.parametrize(
    ("task", "arguments", "message"),
    [
        ("walker_walk", {"a": 1}, "takes no arguments"),
        ("Meta-World/MT1", {}, "--env-kwargs env_name reach-v3"),
        ("Meta-World/MT1", {"env_name": "push-v2"}, "Did you mean push-v3"),
        ("Meta-World/MT10", {}, "Did you mean Meta-World/MT1"),
        ("push-v3", {}, "--env Meta-World/MT1 --env-kwargs env_name push-v3"),
        ("FetchPush-v2", {}, "Did you mean FetchPush-v4"),
        ("FetchPush-v4", {"rewards": "dense"}, "rewards.*Check --env-kwargs"),
        ("Pendulum-v1", {"render_mode": "human"}, "fovea chooses the render_mode"),
        ("Pendulum-v1", {"g=1": "x"}, "with a space between"),
        ("Pendulum-v1", {"g": object()}, "cannot be stored"),
    ],
)
def test_a_mistake_is_named(task, arguments, message):
    with pytest.raises(UserError, match=message):
        make_env(task, pixels=False, env_kwargs=arguments)


def test_a_missing_extra_and_a_mujoco_that_cannot_work_are_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "metaworld", None)
    with pytest.raises(UserError, match=r"pip install metaworld==3\.0\.0"):
        find_task(PUSH)

    real = importlib.metadata.version
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "5.0.0" if name == "mujoco" else real(name))
    monkeypatch.setattr(gym, "make", lambda *inputs, **options: np.zeros(11) + np.zeros(12))
    with pytest.raises(UserError, match=r"cause is MuJoCo 5\.0\.0.*`pip install mujoco==4\.2\.0"):
        make_env(FETCH, pixels=False)

    for program in "PROBE", "SIMULATE":
        monkeypatch.setattr(envs.gl, program, "raise AttributeError('no flex_interp')")
    with pytest.raises(UserError, match=r"dm_control \S+ does not run on MuJoCo 5\.0\.0 .*flex_interp"):
        envs.renderer.__wrapped__()


@pytest.mark.parametrize(
    "task",
    [
        *(f"Fetch{name}-v4" for name in ("Reach", "Push", "PickAndPlace")),
        PUSH,
        "Meta-World/goal_observable,env_name=drawer-open-v3",
    ],
)
def test_the_scripted_expert_succeeds_from_new_starts_that_follow_the_seed(task):
    expert = experts.import_expert(find_task(task).expert)
    with make_env(task, pixels=False) as env:
        played = [episodes.play(env, lambda obs: expert(obs["state"].copy()), 0, number) for number in (0, 1, 2, 0)]
    assert all(outcome.success for outcome in played)
    assert played[0] == played[3] and len({outcome.total for outcome in played}) > 1
    with make_env(task, pixels=False) as env:
        assert len({env.reset(seed=seed)[0]["state"].tobytes() for seed in range(60)}) == 60  # MT1 has 50 of its own


@pytest.mark.parametrize("task", [FETCH, PUSH])
def test_a_video_hides_the_table_and_leaves_the_arm_the_object_and_the_goal(task, tmp_path):
    write_video(tmp_path / "clips/a.mkv", [flat((255, 0, 255))] * 3)
    with make_env(task, frame_stack=1) as plain, make_env(task, "video_hard", 0, 1, 1, video_dir="clips") as filmed:
        before, after = plain.reset()[0], filmed.reset()[0]
        regions = plain.get_wrapper_attr("regions")()
    assert np.array_equal(before["state"], after["state"])
    assert regions["arm"].sum() > 300 and regions["object"].sum() > 8 and regions["goal"].sum() > 4
    kept = np.any(list(regions.values()), axis=0)
    assert np.array_equal(before["pixels"][:, kept], after["pixels"][:, kept])
    assert (after["pixels"][:, ~kept].T == (255, 0, 255)).all()


def test_a_table_without_a_name_is_scenery_too():
    with make_env("Meta-World/MT1,env_name=pick-out-of-hole-v3") as env:
        env.reset()
        assert env.get_wrapper_attr("regions")()["object"].mean() < 0.02


@pytest.mark.parametrize(("name", "site"), [("assembly-v3", "pegTop"), ("faucet-open-v3", "goal_open")])
def test_a_marker_that_meta_world_misplaces_is_drawn_at_the_goal(name, site):
    with make_env("Meta-World/MT1", env_kwargs={"env_name": name}, frame_stack=1) as env:
        env.reset()
        goal = env.step(np.zeros(4))[0]["state"][-3:]
        assert env.unwrapped.data.site(site).xpos == pytest.approx(goal, abs=0.03)


def test_the_pins_in_the_advice_are_the_tested_ones():
    pins = (ROOT / "constraints.txt").read_text().split()
    advised = [word.strip("`,.") for word in envs.gl.INSTALL_MUJOCO.split() if "==" in word]
    assert len(advised) == 3 and set(advised) <= set(pins)
