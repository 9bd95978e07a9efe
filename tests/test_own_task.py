"""A user's gymnasium environment works, or is refused in one line."""

import itertools
import random
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from conftest import flat, write_video

import envs
from envs import UserError, make_env
from envs.own import checks, external

PICTURE = np.full((42, 42, 3), (200, 100, 50), np.uint8)
PICTURE[:21, :21] = 10, 20, 30
numbers = itertools.count()


class Puck(gym.Env):
    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012
    action_space = gym.spaces.Box(-1, 1, (2,), np.float32)
    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float64)

    def __init__(self, render_mode=None, **options):
        self.render_mode = render_mode
        self.options = options

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = self.start()
        self.time = 0
        return self.observe(), {}

    def step(self, action):
        self.action = action
        self.time += 1
        self.place += 0.1 * self.np_random.normal(size=2)
        return self.observe(), self.reward(), False, False, self.info()

    def start(self):
        return self.np_random.uniform(-1, 1, 2)

    def observe(self):
        return self.place

    def reward(self):
        return -abs(self.place).sum()

    def info(self):
        return {}

    def render(self):
        return PICTURE


def puck(**changes):
    """The name of a Puck with these attributes changed."""
    name = f"Puck{next(numbers)}"
    gym.register(f"{name}-v0", type(name, (Puck,), changes), max_episode_steps=6)
    return f"{name}-v0"


def episode(env, seed=0):
    steps = [env.reset(seed=seed)]
    while len(steps) == 1 or not steps[-1][3]:
        steps.append(env.step(np.zeros(env.action_space.shape, np.float32)))
    return steps


@pytest.fixture(autouse=True)
def fresh(monkeypatch):
    monkeypatch.setattr(checks, "_warned", set())
    before = set(gym.registry)
    yield
    for name in set(gym.registry) - before:
        if name.startswith("Puck"):
            del gym.registry[name]


def test_a_registered_id_is_a_task():
    assert envs.find_task("HalfCheetah-v5").name == envs.find_task("halfcheetah-v5").name == "gymnasium:HalfCheetah-v5"
    assert not external.only_in_this_process("gymnasium:HalfCheetah-v5")
    assert external.only_in_this_process(envs.find_task(puck()).name)
    with pytest.raises(UserError, match="Did you mean HalfCheetah-v5"):
        envs.find_task("HalfCheeta-v5")


@pytest.mark.parametrize(
    "frame",
    [
        PICTURE.astype(np.int64),
        PICTURE.astype(np.float64),
        PICTURE / np.float32(255),
        np.dstack([PICTURE, PICTURE[..., :1]]),
        PICTURE.transpose(2, 0, 1),
        PICTURE[None],
        PICTURE.tolist(),
        torch.tensor(PICTURE / 255, requires_grad=True),
        PICTURE.repeat(3, axis=0).repeat(2, axis=1),
    ],
    ids=["int64", "float255", "float1", "rgba", "channels first", "batch", "list", "tensor", "oblong"],
)
def test_frames_are_converted(frame):
    env = make_env(puck(render=lambda self: frame), frame_stack=1, image_size=42)
    assert np.array_equal(env.reset()[0]["pixels"], PICTURE.transpose(2, 0, 1))


def test_grey_frames_fill_three_channels():
    env = make_env(puck(render=lambda self: PICTURE[..., 0]), frame_stack=1, image_size=42)
    assert np.array_equal(env.reset()[0]["pixels"], [PICTURE[..., 0]] * 3)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"render": lambda self: None}, "returns None"),
        ({"render": lambda self: PICTURE - 128.0}, "values from -118 to 72"),
        ({"render": lambda self: np.stack([PICTURE] * 2)}, r"uint8 \(2, 42, 42, 3\)"),
        ({"render": lambda self: 1 / 0}, r"ZeroDivisionError.*test_own_task.py, line \d+"),
        ({"segment": lambda self: PICTURE}, r"segment\(\) of"),
        ({"observe": lambda self: np.zeros(3)}, "observes 3 numbers"),
        ({"observe": lambda self: np.array([0, np.nan])}, "nan at index 1"),
        ({"observe": lambda self: {"place": self.place}}, "does not fit its observation_space"),
        ({"observation_space": gym.spaces.Sequence(gym.spaces.Discrete(2))}, "no flat form"),
        ({"reward": lambda self: self.place}, "as its reward"),
        ({"reward": lambda self: np.inf}, "inf as its reward"),
        ({"reward": lambda self: None}, "None as its reward"),
        ({"info": lambda self: {"success": "no"}}, r'as its info\["success"\]'),
        ({"info": lambda self: []}, "a list as info"),
        ({"reset": lambda self, **_: np.zeros(2)}, "old reset"),
        ({"step": lambda self, action: (self.place, 0, False, {})}, "expected 5, got 4"),
        ({"action_space": gym.spaces.Box(-np.inf, np.inf, (2,))}, "bounded Box"),
        ({"action_space": gym.spaces.Box(0, 3, (2,), np.int64)}, "Box of floats"),
        ({"__init__": lambda self, render_mode: open("robot.xml")}, "Cannot make.*robot.xml"),  # noqa: SIM115
    ],
)
def test_what_cannot_be_converted_is_named_at_once(changes, message):
    with pytest.raises(UserError, match=message) as refusal:
        make_env(puck(**changes))
    assert "\n" not in str(refusal.value)


def test_states_rewards_and_actions_are_converted():
    name = puck(
        observation_space=gym.spaces.Dict(gear=gym.spaces.Discrete(2), place=Puck.observation_space),
        observe=lambda self: {"gear": 1, "place": [3, 4]},
        reward=lambda self: torch.tensor([0.5]),
        action_space=gym.spaces.Box(np.array([[0.0], [5]]), np.array([[10.0], [5]]), dtype=np.float64),
    )
    env = make_env(name, pixels=False)
    env.reset()
    obs, reward, *_ = env.step(np.array([0.5, -1], np.float32))
    assert (obs["state"].tolist(), obs["state"].dtype, reward) == ([0, 1, 3, 4], np.float32, 0.5)
    assert env.unwrapped.action.tolist() == [[7.5], [5]]


def test_the_environments_own_data_is_no_label():
    env = make_env(puck(data="mine", fingerprint="mine"))
    assert (envs.data_label(env), envs.data_label(env, 3), envs.data_fingerprint(env)) == ("simulator",) * 2 + (None,)


@pytest.mark.parametrize("key", ["success", "is_success"])
def test_a_success_inside_the_repeat_lasts_to_the_episodes_end(key):
    name = puck(info=lambda self: {key: np.float32(1)} if self.time == 3 else {})
    env = make_env(name, action_repeat=2, pixels=False)
    assert [step[-1].get("success") for step in episode(env)] == [None, None, True, True]
    assert [step[-1]["success"] for step in episode(env)] == [False, False, True, True]


@pytest.mark.parametrize(
    "changes",
    [
        {"start": lambda self: np.random.uniform(size=2)},
        {"reward": lambda self: random.random()},
        {"reset": lambda self, **_: Puck.reset(self)},
    ],
)
def test_the_seed_reaches_an_environment_that_ignores_it(changes, capsys):
    env = make_env(puck(**changes), pixels=False)
    np.random.seed(5)
    first, other, again = ([step[1] for step in episode(env, seed)[1:]] for seed in (1, 2, 1))
    assert first == again != other
    assert np.random.random() == np.random.RandomState(5).random()  # The caller's stream is untouched.
    assert not capsys.readouterr().err


def test_randomness_that_no_seed_reaches_is_warned_of_once(capsys):
    name = puck(start=lambda self: np.random.default_rng().uniform(size=2))
    make_env(name)
    make_env(name)
    assert capsys.readouterr().err.count("ignores its seed") == 1


@pytest.mark.parametrize(
    ("before", "after"), [(PICTURE, 0 * PICTURE), (PICTURE, 0 * PICTURE + 255), (0 * PICTURE + 200, 0 * PICTURE)]
)
def test_frames_that_turn_blank_stop_the_run(before, after):
    env = make_env(puck(render=lambda self: before if self.time < 3 else after))
    with pytest.raises(UserError, match="turned blank"):
        episode(env)
    assert env.unwrapped.time == 3


def test_an_empty_background_passes_until_a_reset_fails_to_fill_it():
    background = np.full_like(PICTURE, PICTURE[-1, -1])
    env = make_env(puck(lost=False, render=lambda self: background if self.lost or self.time > 2 else PICTURE))
    episode(env)
    episode(env)
    env.unwrapped.lost = True
    with pytest.raises(UserError, match="turned blank"):
        env.reset()


def test_segment_gives_colour_and_video_modes():
    name = puck(segment=lambda self: PICTURE[..., 0] == 10)
    plain = episode(make_env(name, frame_stack=1))
    write_video(Path("clips/green.avi"), [flat((0, 250, 0))])
    seen = {}
    for mode in "color_hard", "video_easy", "video_hard":
        env = make_env(name, mode, frame_stack=1, video_dir="clips")
        steps = episode(env)
        assert [step[1] for step in steps[1:]] == [step[1] for step in plain[1:]]
        assert envs.data_label(env).endswith("; by segmentation, not DMC-GB")
        seen[mode] = steps[0][0]["pixels"].astype(int)
    robot = env.get_wrapper_attr("segment")()
    before = plain[0][0]["pixels"].astype(int)
    assert robot.shape == (84, 84) and robot.sum() == 42 * 42
    assert np.array_equal(seen["video_hard"][:, robot], before[:, robot])
    assert (seen["video_hard"][:, ~robot].T == (0, 250, 0)).all()
    assert abs(seen["video_easy"] - (seen["video_hard"] + before) / 2).max() <= 0.5
    assert (seen["color_hard"] != before).any(axis=0).all()
    assert envs.find_task(puck()).all_modes() == ("train",)


def test_a_view_with_no_background_is_warned_of(capsys):
    make_env(puck(segment=lambda self: np.ones((42, 42))), "video_hard").reset()
    assert "almost no background" in capsys.readouterr().err


def test_its_own_modes_and_cameras_are_passed_on():
    metadata = {**Puck.metadata, "modes": ["video_hard"], "cameras": ["top", "wrist"]}
    name = puck(metadata=metadata, segment=lambda self: PICTURE[..., 0] == 10)
    own = make_env(name, "video_hard", camera="1")
    assert (own.unwrapped.options, envs.data_label(own)) == ({"mode": "video_hard", "camera": "wrist"}, "simulator")
    assert make_env(name, "video_easy").unwrapped.options == {"mode": "train"}
    with pytest.raises(UserError, match="one view"):
        make_env(puck(), camera="top")


def test_only_an_environment_that_uses_mujoco_needs_gl():
    assert envs.renderer_of("Hopper-v5") == envs.renderer()
    assert envs.renderer_of(puck()) == "the environment's own"


def test_a_folder_of_the_users_called_envs_is_named_as_the_cause():
    Path("envs").mkdir()
    with pytest.raises(UserError, match="Rename your folder"):
        envs.find_task("envs.mine:Mine-v0")


HEADLESS = """
import gymnasium as gym, mujoco, envs

class Ball(gym.Env):
    metadata = {"render_modes": ["rgb_array"]}
    action_space = observation_space = gym.spaces.Box(-1, 1, (1,))

    def __init__(self, render_mode):
        self.render_mode = render_mode
        model = mujoco.MjModel.from_xml_string("<mujoco><worldbody><geom size='1'/></worldbody></mujoco>")
        self.data, self.renderer = mujoco.MjData(model), mujoco.Renderer(model, 16, 16)

    def reset(self, *, seed=None, options=None):
        return [0], {}

    def step(self, action):
        return [0], 0, False, False, {}

    def render(self):
        mujoco.mj_forward(self.data.model, self.data)
        self.renderer.update_scene(self.data)
        return self.renderer.render()

gym.register("Ball-v0", Ball)
print(envs.make_env("Ball-v0").reset()[0]["pixels"].any())
"""

FORKED = """
import gymnasium as gym, envs

def first_frames(task):
    vector = gym.vector.AsyncVectorEnv([lambda: envs.make_env(task, "video_hard", fast_render=True)], context="fork")
    vector.reset_async()
    try:
        print(vector.reset_wait(timeout=120)[0]["pixels"].any())
    except envs.UserError as error:
        print(error)
    vector.close(terminate=True)

first_frames("cartpole_swingup")
first_frames("InvertedPendulum-v5")
envs.make_env("cartpole_swingup", fast_render=True).reset()
first_frames("cartpole_swingup")
"""


def python(code):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def test_an_environment_with_mujocos_own_renderer_gets_a_back_end(monkeypatch):
    for name in "MUJOCO_GL", "PYOPENGL_PLATFORM", "DISPLAY":
        monkeypatch.delenv(name, raising=False)
    assert python(HEADLESS) == ["True"]


def test_a_fork_draws_unless_its_parent_has(monkeypatch):
    monkeypatch.setenv("LP_NUM_THREADS", "1")
    suite, gymnasium, late = python(FORKED)
    assert suite == gymnasium == "True" and 'context="spawn"' in late
