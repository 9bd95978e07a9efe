"""The replay against a naive list of everything that happened, and its files."""

from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import train

import dda
import drqv2_expert
from envs import UserError

TASK = ("--env", "cartpole_swingup")


@pytest.mark.parametrize("seed", range(25))
def test_rows_of_environments_side_by_side_give_a_naive_buffers_stacks_and_returns(seed):
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    width, kept, steps, stack, n = (int(rng.integers(*span)) for span in ((1, 4), (12, 20), (3, 50), (1, 5), (1, 6)))
    args = drqv2_expert.Args(device="cpu", num_envs=width, buffer_size=kept * width, batch_size=60, n_step=n, gamma=0.5)
    replay = drqv2_expert.Replay(args, row_bytes=4)
    episodes, latest = {}, [[] for _ in range(width)]  # each row's episode, which is a list of rows
    rewards, ends = rng.integers(9, size=steps * width), np.zeros(steps * width, bool)
    for rows in np.arange(steps * width).reshape(steps, width):
        ages = [len(episode) for episode in latest]
        for index, row in enumerate(rows.tolist()):
            episodes[row] = latest[index]
            episodes[row].append(row)
            if ages[index] and rng.random() < 0.25:
                ends[row], latest[index] = rng.random() < 0.5, []
        replay.add(age=np.array(ages), state=rows, action=-rows, reward=rewards[rows], terminated=ends[rows])

    stacks = {
        row: [own[max(0, own.index(row) - back)] for back in reversed(range(stack))] for row, own in episodes.items()
    }
    oldest = (steps - kept + stack - 1) * width
    rows = replay.sample(2000, stack)
    assert set(rows.tolist()) == {row for row, own in episodes.items() if row != own[-1] and row >= oldest}
    assert replay.get("state", replay.stacks(rows, stack)).tolist() == [stacks[row] for row in rows.tolist()]

    batch = drqv2_expert.sample_batch(replay, 0, args)
    for index, row in enumerate(batch["state"].tolist()):
        later = [each for each in episodes[row] if each > row][:n]
        assert batch["reward"][index] == sum(rewards[each] * 0.5**k for k, each in enumerate(later))
        assert batch["discount"][index] == (0 if ends[later[-1]] else 0.5 ** len(later))
        assert (batch["next_state"][index], batch["action"][index]) == (later[-1], -row)


def test_a_replay_that_cannot_fit_is_refused(monkeypatch):
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "2000")
    args = drqv2_expert.Args(device="cpu", buffer_size=100_000)
    drqv2_expert.Replay(args, row_bytes=20_000)
    with pytest.raises(UserError, match=r"2\.2 GB do not fit"):
        drqv2_expert.Replay(args, row_bytes=22_000)


def test_a_save_writes_only_new_rows_and_a_lost_file_is_noticed(monkeypatch):
    saved = []

    def save(run, real=drqv2_expert.Run.save):
        real(run)
        saved.append({file.name: file.stat().st_ino for file in run.dir.glob("replay_*.pt")})
        if len(saved) == 3:
            raise KeyboardInterrupt

    monkeypatch.setattr(drqv2_expert.Run, "save", save)
    with pytest.raises(KeyboardInterrupt):
        train(drqv2_expert, *TASK, "--buffer-size", 10, "--checkpoint-every", 6, "--run-dir", "run")
    assert [sorted(int(name[7:-3]) for name in files) for files in saved] == [[0], [0, 6], [6, 12]]
    assert saved[0].items() < saved[1].items() and len(torch.load("run/replay_12.pt")["age"]) == 6
    Path("run/replay_6.pt").unlink()
    with pytest.raises(UserError, match=r"replay_6\.pt is missing"):
        train(drqv2_expert, "--run-dir", "run")


def test_a_step_with_its_mask_takes_at_most_23_kb(monkeypatch):
    def add(replay, **rows):
        assert 84 * 84 * 3 < sum(row.nbytes for row in rows.values()) <= 23_000
        raise KeyboardInterrupt

    monkeypatch.setattr(dda, "load_segmenter", lambda *_: lambda frames: frames[:, 0] > 0)
    monkeypatch.setattr(dda.Replay, "add", add)
    with pytest.raises(KeyboardInterrupt):
        train(dda, *TASK, "--eval-modes", "train")
