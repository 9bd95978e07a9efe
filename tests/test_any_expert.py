"""A teacher of the user's own: functions, modules and objects with `predict`."""

import sys
from pathlib import Path

import numpy as np
import pytest
from conftest import ROOT

from envs import UserError, make_env
from envs.own import checks, experts

TEACHERS = """
import gymnasium, numpy as np, torch

def array(state):
    return np.array([1.5 * np.sign(state[1])])

def number(state):
    return float(array(state)[0])

def listed(state):
    return [number(state)]

def tensor(state):
    return torch.tensor([[number(state)]], requires_grad=True)

def pair(state):
    return array(state), None

class Model:
    def predict(self, observation, state=None, deterministic=False):
        return array(observation) if deterministic else np.random.rand(1), None

model = Model()

class Network(torch.nn.Module):
    def forward(self, states):
        return 1.5 * states[:, 1:2].sign()

network = Network()

class Dropping(Network):
    def forward(self, states):
        return torch.nn.functional.dropout(super().forward(states), training=self.training)

    def act(self, state):
        return self(torch.as_tensor(state[None]))

dropping = Dropping()

class Square:
    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (2, 2))
    def predict(self, observation):
        return array(observation[0, :])

class Pair:
    observation_space = gymnasium.spaces.Tuple([gymnasium.spaces.Box(-np.inf, np.inf, (2,))] * 2)
    def predict(self, observation):
        places, speeds = observation
        return array(places)

class Counter:
    calls = 0
    def __call__(self, state):
        self.calls += 1
        return [np.sin(self.calls)]

def wide(state):
    return state

def diverged(state):
    return [np.nan]

def silent(state):
    pass

def broken(state):
    return state[9]

gain = 3
"""


@pytest.fixture(autouse=True)
def teachers(data, monkeypatch):
    Path("teachers.py").write_text(TEACHERS)
    monkeypatch.setattr("sys.path", [*sys.path])
    monkeypatch.setattr(checks, "_warned", set())
    yield
    sys.modules.pop("teachers", None)


def tried(name, task="InvertedPendulum-v5", foreign=True):
    with make_env(task, pixels=False) as env:
        return experts.try_out(experts.import_expert(name), name, env, foreign)


def test_a_callable_is_told_from_a_path():
    Path("run:best").mkdir()
    assert all(map(experts.is_importable, ["a:b", "a.b:c.d", "my dir/a-1.py:b", r"C:\code\a.py:b"]))
    assert not any(map(experts.is_importable, ["policy.pt2", "run:best", "runs/gymnasium:Ant", r"C:\runs", "a.py"]))


@pytest.mark.parametrize(
    "name",
    [
        *("array", "number", "listed", "tensor", "pair", "model", "model.predict", "Model", "network"),
        *("dropping", "dropping.act", "Square", "Pair"),
    ],
)
def test_each_kind_of_expert_acts_in_the_environments_own_bounds(name, capsys):
    teacher, _ = tried(f"teachers:{name}")
    action = teacher(np.array([0, -1, 0, 0], np.float32))
    assert (action.tolist(), action.dtype) == ([-0.5], np.float32)  # The cart's bounds are -3 and 3.
    said = capsys.readouterr()
    assert said.out.startswith(f"expert teachers:{name}: return ") and not said.err


def test_our_own_experts_are_not_rescaled():
    teacher, _ = tried("teachers.py:array", foreign=False)
    assert teacher(np.ones(4, np.float32)).tolist() == [1]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("teachers:wide", r"shape \(4,\).*state \(4,\) to an action \(1,\)"),
        ("teachers:diverged", "not finite"),
        ("teachers:silent", "returns None"),
        ("teachers.py:broken", r"IndexError.*teachers.py, line \d+"),
        ("teachers:gain", "of type int"),
        ("teachers:missing", "no attribute 'missing'"),
        ("nowhere:act", "No module named 'nowhere'"),
        ("nowhere.py:act", "No such file"),
    ],
)
def test_a_faulty_expert_is_refused_in_one_line(name, message):
    with pytest.raises(UserError, match=message) as refusal:
        tried(name)
    assert "\n" not in str(refusal.value)


def test_memory_is_warned_of(capsys):
    tried("teachers:Counter")
    assert "memory or noise" in capsys.readouterr().err


def test_a_weak_expert_is_warned_of(capsys):
    with make_env("rmdb_reach", pixels=False) as env:
        _, (caveat,) = experts.try_out(lambda state: np.zeros(2), "idle", env, foreign=True)
    assert "success 0%" in caveat and "idle" not in caveat
    assert capsys.readouterr().err == "warning: the expert scores only 0, which caps the student. See --expert.\n"


def test_other_code_or_weights_are_another_teacher():
    source = "import numpy as np\nweights = np.load('weights.npy')\ndef act(state):\n    return weights @ state\n"
    hashes = []
    for text, weight in (source, 1), (source, 1), (source, 2), (source + "# tuned\n", 2):
        Path("linear.py").write_text(text)
        np.save("weights.npy", np.full((1, 4), weight))
        hashes.append(experts.fingerprint("linear.py:act", 4))
    assert hashes[0] == hashes[1] and len(set(hashes)) == 3


def test_a_noisy_teacher_keeps_its_fingerprint():
    Path("noisy.py").write_text("import random\ndef act(state):\n    return random.random()\n")
    assert experts.fingerprint("noisy.py:act", 4) == experts.fingerprint("noisy.py:act", 4)


@pytest.mark.parametrize("task", ["reach", "push", "pegbox", "hammer"])
def test_the_example_controllers_solve_rmdb(task, capsys):
    _, caveats = tried(f"{ROOT}/docs/examples/rmdb_controllers.py:{task}", f"rmdb_{task}")
    said = capsys.readouterr()
    assert "success 100%" in said.out and not said.err and not caveats
