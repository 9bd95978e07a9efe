"""RMDB and DOGB on the real simulators. The Isaac cases are skipped where Isaac Sim is not installed."""

import importlib.util
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from conftest import ROOT, train
from controllers import CONTROLLERS
from gymnasium.utils.env_checker import check_env

import d3a
import dda
import drqv2_expert
import eagle
import segnet_pretrain
import svea
from envs import UserError, find_task, make_env
from envs.dogb import scene as dogb_scene
from envs.dogb import task as dogb
from envs.rmdb.scene import LOOKS

HAS_ISAAC = importlib.util.find_spec("isaacsim") is not None
RMDB = ["rmdb_reach", "rmdb_push", "rmdb_pegbox", "rmdb_hammer"]
DOGB = [
    "dogb_drawer",
    pytest.param("dogb_drawer_isaac", marks=pytest.mark.skipif(not HAS_ISAAC, reason="no Isaac Sim")),
]


def episode(env, policy):
    """Whether it succeeded, and its length."""
    assert not env.reset()[1]["success"]
    for step in range(1, 501):
        *_, terminated, truncated, info = env.step(policy())
        if terminated or truncated:
            return info["success"], step
    raise AssertionError("the episode did not end")


def same_pixels(first, second, task):
    """Isaac's renderer blends in earlier frames. MuJoCo's must repeat itself exactly."""
    return abs(first.astype(int) - second).mean() <= (3 if "isaac" in task else 0)


def rollout(env):
    actions = np.random.default_rng(0).uniform(-1, 1, (3, *env.action_space.shape)).astype(np.float32)
    steps = [(env.reset(seed=5)[0], 0.0), *(env.step(action)[:2] for action in actions), (env.reset()[0], 0.0)]
    return np.array([[*obs["state"], reward] for obs, reward in steps]), np.array(
        [obs.get("pixels") for obs, _ in steps]
    )


@pytest.mark.filterwarnings("ignore:.*(unwrapped|infinity|Box observation)")
@pytest.mark.parametrize("task", RMDB + DOGB)
def test_gymnasiums_checker_passes(task):
    with make_env(task) as env:
        check_env(env, skip_render_check=True, skip_close_check=True)
        assert env.reset()[0]["pixels"].shape == ((3, 84, 84) if task in RMDB else (3, 128, 128))


@pytest.mark.parametrize("task", RMDB + DOGB)
def test_modes_are_seeded_and_change_pixels_only(task):
    with make_env(task, pixels=False) as env:
        states = rollout(env)[0]
    seen = []
    for mode in find_task(task).all_modes():
        with make_env(task, mode) as env:
            first, again = rollout(env), rollout(env)
        assert np.array_equal(first[0], states) and np.array_equal(again[0], states)
        assert same_pixels(first[1], again[1], task)
        assert all((first[1] != other).mean() > 0.3 for other in seen)
        seen.append(first[1])


@pytest.mark.parametrize("task", ["rmdb_push", *DOGB])
def test_an_evaluation_does_not_disturb_a_training_episode(task):
    with make_env(task) as env:
        action = np.full(env.action_space.shape, 0.5, np.float32)
        env.reset(seed=0)
        alone = [env.step(action)[0] for _ in range(2)][-1]
        env.reset(seed=0)
        env.step(action)
        with make_env(task, find_task(task).all_modes()[-1]) as other:
            rollout(other)
        disturbed = env.step(action)[0]
    assert np.allclose(alone["state"], disturbed["state"], atol=1e-3 * ("isaac" in task), rtol=0)
    assert same_pixels(alone["pixels"], disturbed["pixels"], task)


@pytest.mark.parametrize("task", RMDB + DOGB)
def test_a_script_solves_it_and_random_actions_do_not(task):
    with make_env(task, pixels=False) as env:
        scripted = [episode(env, lambda: CONTROLLERS[task](env.unwrapped)) for _ in range(10)]
        random = [episode(env, env.action_space.sample) for _ in range(60 if task in RMDB else 11)]
    assert np.mean([success for success, _ in scripted]) >= 0.9
    assert np.mean([success for success, _ in random]) < 0.1
    assert max(steps for _, steps in random) == (50 if task in RMDB else 500)


@pytest.mark.parametrize(("task", "joint"), [("rmdb_push", 9), ("rmdb_hammer", slice(9, 13)), ("dogb_drawer", 9)])
def test_what_is_not_touched_stays_where_it_is(task, joint):
    with make_env(task, action_repeat=50, pixels=False) as env:
        env.reset()
        before = env.unwrapped.sim.qpos[joint].copy()
        env.step(np.zeros(env.action_space.shape))
        assert np.allclose(env.unwrapped.sim.qpos[joint], before, atol=1e-4)


def test_push_rewards_on_a_worked_case():
    with make_env("rmdb_push", pixels=False) as env:
        task, action = env.unwrapped, np.array([0.6, 0.8])
        task.hand[:2], task.cube[:2], task.goal_place[:2] = (0.3, 0), (0.4, 0), (0.7, 0.4)
        assert task.outcome(action) == (pytest.approx(-3 * 0.5 - 0.1 - 0.5), False)
        task.cube[:2] = 0.66, 0.4
        assert task.outcome(action) == (1, True)


def test_one_to_three_distractors_and_a_goal_are_in_view():
    with make_env("rmdb_push") as env:
        task, counts = env.unwrapped, set()
        for _ in range(12):
            image, regions = env.reset()[0]["pixels"].astype(int), task.regions()
            counts.add(sum(task.place(f"distractor{k}")[2] == 0 for k in range(3)))
            red, green, _ = image[:, regions["goal"]].mean(axis=1)
            assert red > 2 * green and regions["distractors"].any()
            assert not (task.segment() & regions["distractors"]).any()
    assert counts == {1, 2, 3}


def test_the_drawers_reward_and_state_on_a_worked_case():
    facing = np.array([[0, 0, -1], [1, 0, 0], [0, 1, 0]])
    now = dogb.Reading(dogb.LOW, np.ones(9), np.array([0.44, 0, 0.72]), facing, 0.09, 0.5)  # shut on the handle
    assert dogb.reward(now, np.ones(9)) == pytest.approx((5 * -0.2 - 0.05) / 4)
    assert dogb.state(now).tolist() == pytest.approx([-1] * 9 + [0.1] * 9 + [0, 0, 0, 0.9, 0.5], abs=1e-6)


def test_backgrounds_cycle_through_400_different_rooms():
    with make_env("dogb_drawer", "backgrounds", pixels=False) as env:
        assert [env.reset()[1]["variant"] for _ in range(402)] == [*range(400), 0, 1]
    rooms = [dogb_scene.room("backgrounds", index) for index in range(400)]
    assert len({room.wallpaper.pixels.tobytes() for room in rooms}) == 400
    assert all(8 < len(dogb_scene.room("scenarios", k).furniture) <= dogb_scene.MAX_FURNITURE for k in range(20))


@pytest.mark.skipif(HAS_ISAAC, reason="Isaac Sim is installed")
def test_without_isaac_the_extra_is_named():
    with pytest.raises(UserError, match=r"pip install.*\[isaac\]"):
        eagle.parse_args(["--env", "dogb_drawer_isaac"])


def test_each_benchmarks_defaults_apply_by_themselves():
    for task, aug, buffer, mode in (
        ("rmdb_push", "conv", 500_000, "test5"),
        ("dogb_drawer", "overlay", 100_000, "scenarios"),
    ):
        args = eagle.parse_args(["--preset", "paper", "--env", task])
        assert (args.lam, args.frame_stack, args.aug, args.buffer_size) == (0.01, 1, aug, buffer)
        assert args.eval_modes[-1] == mode
        for preset in "paper", "quick", "smoke":
            flags = ["--preset", preset, "--env", task]
            assert len({script.parse_args(flags).action_repeat for script in (eagle, svea, drqv2_expert)}) == 1


@pytest.mark.parametrize("task", ["rmdb_pegbox", "dogb_drawer", "dot:Dot-v0"])
def test_the_scripts_train_on_it(task, monkeypatch):
    shutil.copy(ROOT / "docs/examples/dot.py", ".")
    monkeypatch.setattr("sys.path", [*sys.path])  # loading it adds the working folder
    mode = find_task(task).all_modes()[-1]
    view = "--env", task, "--image-size", 48
    train(drqv2_expert, "--env", task, "--total-steps", 12, "--run-dir", "expert")
    learners = {eagle: ["--expert", "expert"]}
    if masked := {"rmdb_pegbox": dda, "dogb_drawer": d3a}.get(task):
        train(segnet_pretrain, *view, "--tasks", task, "--crop", 32, "--total-steps", 2, "--run-dir", "segmenter")
        learners[masked] = ["--segmenter", "segmenter"]
    for script, flags in learners.items():
        monkeypatch.setattr(script.Run, "export", lambda *_: None)  # for speed
        train(script, *view, "--total-steps", 12, "--eval-modes", mode, *flags)
        (file,) = Path("runs", script.__name__).glob("*/results.json")
        results = json.loads(file.read_text())
        assert results["updates"] > 0 and results["eval"][mode]["successes"] in ([True], [False])


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("nowhere:Dot-v0", "No module named 'nowhere'"),
        ("gymnasium:Dto-v9", "Cannot load"),
        ("gymnasium:CartPole-v1", "bounded Box"),
    ],
)
def test_an_unsuitable_environment_is_refused(name, message):
    with pytest.raises(UserError, match=message):
        make_env(name, pixels=False)


def test_rmdbs_validation_shares_no_look_with_a_test_and_is_not_scored_unasked():
    def parts(look):
        return {*look.table, look.tint, *look.distractors}

    others = [look for mode, look in LOOKS.items() if mode != "validation"]
    assert parts(LOOKS["validation"]).isdisjoint(set().union(*map(parts, others)))
    assert find_task("rmdb_push").usual_modes() == ("train", "test1", "test2", "test3", "test4", "test5")
