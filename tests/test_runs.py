"""Whole runs: resuming, signals, the run's folder, and mistakes."""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from conftest import ROOT, command, run_script, train
from run_folders import assert_same_networks, checkpoint, curves, files_in, results, start
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import drqv2_expert
import eagle
import eagle_redraw
from envs import UserError, origins

TASK = ("--env", "cartpole_swingup")
LONG = ("--preset", "smoke", *TASK, "--action-repeat", 8, "--total-steps", 1500, "--checkpoint-every", 200)
LONG += ("--buffer-size", 150, "--eval-every", 500, "--device", "cpu")  # the ring wraps, and saves fall in mid-episode
BRIEF = (*TASK, "--eval-modes", "train", "--eval-every", 0)


def step_of(folder):
    return checkpoint(folder)["progress"]["step"]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    train(drqv2_expert, *LONG, "--num-envs", 2, "--run-dir", folder)
    return folder


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL], ids=lambda number: number.name)
def test_a_run_and_its_workers_all_get_a_signal_and_it_resumes_to_the_same_policy_and_curves(unbroken, number):
    flags = [*LONG, "--num-envs", 2, "--run-dir", "run"]
    process = start("drqv2_expert", flags, Path("run/checkpoint.pt").exists, start_new_session=True)
    time.sleep(0.05)
    os.killpg(process.pid, number)
    assert "Traceback" not in process.communicate()[1] and process.returncode in (130, -signal.SIGKILL)
    assert 200 <= step_of("run") < 1500 and not Path("run/results.json").exists()
    assert number == signal.SIGKILL or step_of("run") > 200

    train(drqv2_expert, *flags)
    assert_same_networks("run", unbroken)
    assert results("run")["eval"] == results(unbroken)["eval"] and not list(Path("run").glob("replay*"))
    assert curves("run")["losses/critic"] == curves(unbroken)["losses/critic"]


def test_a_full_disk_loses_only_the_latest_steps_and_they_are_plotted_once(unbroken):
    flags = [*LONG, "--num-envs", 2, "--run-dir", "run"]
    process = start("drqv2_expert", flags, Path("run/checkpoint.pt").exists)
    limit = Path("run/checkpoint.pt").stat().st_size // 2  # from now on, writes fail half way through a checkpoint
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (limit, limit))
    errors = process.communicate()[1]
    assert process.returncode == 1 and "free some space" in errors and "Traceback" not in errors
    assert curves("run")["losses/critic"][-1][0] > step_of("run")
    train(drqv2_expert, *flags, "--eval-every", 0)  # nor does evaluation change training
    assert_same_networks("run", unbroken)
    assert curves("run")["losses/critic"] == curves(unbroken)["losses/critic"]


@pytest.mark.parametrize(
    ("script", "own"),
    [(eagle, "--buffer-size 14"), (eagle_redraw, "--mask-steps 18 --episode-steps 7 --robot-jitter 0.1 --far-source")],
    ids=["eagle", "eagle_redraw"],
)
def test_a_student_resumes_bit_for_bit(script, own, expert_dir, monkeypatch):
    flags = [*BRIEF, "--expert", expert_dir, "--image-size", 48, *own.split(), "--run-dir"]
    train(script, *flags, "whole", "--eval-every", 16, "--checkpoint-every", 100)

    def log_and_signal(run, losses):
        if run.progress["updates"] in (3, 8):
            os.kill(os.getpid(), signal.SIGTERM)

    monkeypatch.setattr(script.Run, "log_losses", log_and_signal)
    for step in 14, 24:
        with pytest.raises(KeyboardInterrupt):
            train(script, *flags, "broken")
        assert step_of("broken") == step
    train(script, *flags, "broken")
    assert_same_networks("whole", "broken")
    assert [results("whole")[name] for name in ("eval", "mask")] == [results("broken")[n] for n in ("eval", "mask")]


BALANCE = "def act(state):\n    return [0.5 * state[0] + 10 * state[1] + 0.8 * state[2] + 1.5 * state[3]]\n"


@pytest.mark.parametrize(("script", "noise"), [(eagle, 0), (eagle_redraw, 0.02)], ids=["eagle", "eagle_redraw"])
def test_the_student_and_the_expert_collect_equal_steps_and_labels_have_no_noise(script, noise, monkeypatch):
    """The pendulum's episodes end when it falls: after a few steps of the student's, and 25 of the expert's."""
    Path("short.py").write_text(
        "import gymnasium as gym\n"
        "gym.register('Short-v0', gym.spec('InvertedPendulum-v5').entry_point, max_episode_steps=25)\n" + BALANCE
    )
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr(script, "act", lambda network, x: np.ones((len(x), 1, *x.shape[2:] * (x.dtype != np.uint8))))
    labels, actions, states = [], [], []

    def add(replay, add=script.Replay.add, **rows):
        add(replay, **rows)
        labels.append(rows["label"][0, 0])

    def step(env, action, step=script.envs.Tasks.step):
        if env.role == "training":
            actions.append(action[0, 0])
            states.append(env.hosts[0].held["training"].obs["state"])
        return step(env, action)

    monkeypatch.setattr(script.Replay, "add", add)
    monkeypatch.setattr(script.envs.Tasks, "step", step)
    own = ["--expert-noise", noise, "--mask-steps", 300] if noise else []
    own += ["--action-repeat", 1]
    flags = "--env short:Short-v0 --expert short:act --total-steps 160 --start-steps 156 --image-size 48"
    train(script, *flags.split(), *own, "--eval-modes", "train", "--eval-every", 0, "--run-dir", "run")

    students = np.array(actions) == 1
    assert abs(students.sum() - 80) <= 14
    assert len(curves("run")["charts/episodic_return"]) > 4 * len(curves("run")["charts/expert_return"]) > 0
    assert np.allclose(labels, (np.array(states) @ [0.5, 10, 0.8, 1.5] / 3).clip(-1, 1), atol=1e-5)
    assert np.std((np.array(actions) - labels)[~students]) == pytest.approx(noise, rel=0.4, abs=1e-6)


SCORE_ALONE = """
import json, sys, torch
policy = torch.export.load(sys.argv[1]).module()
assert "eagle" not in sys.modules and policy(torch.zeros(5, 9, 84, 84, dtype=torch.uint8)).shape == (5, 1)
from envs import make_env
env = make_env("cartpole_swingup", "video_hard", seed=42, action_repeat=100)
obs, total, over = env.reset()[0], 0.0, False
while not over:
    obs, reward, _, over, _ = env.step(policy(torch.tensor(obs["pixels"])[None])[0].numpy())
    total += reward
print(json.dumps([total]))
"""


def test_the_whole_chain_from_a_wheel_and_a_fork_outside_the_checkout(tmp_path, monkeypatch):
    ignore = shutil.ignore_patterns(".*", "runs", "build", "docs", "*.egg-info")
    shutil.copytree(ROOT, tmp_path / "source", ignore=ignore)
    install = "-m pip install -q --no-deps --no-index --no-build-isolation --target site ./source"
    subprocess.run([sys.executable, *install.split()], check=True)
    shutil.rmtree(tmp_path / "source")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    assert (tmp_path / "site/envs/data/dmcgb_hashes.tsv").exists() and (tmp_path / "site/eagle_redraw.py").exists()

    def python(*words):
        done = subprocess.run([sys.executable, *words], capture_output=True, text=True)
        assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
        return done

    done = python("-m", "eagle", "--preset", "smoke", *TASK, "--num-envs", "2")
    assert "caveat: The expert is weak" in done.stdout
    (folder,) = Path("runs/eagle").glob("cartpole_swingup_smoke_seed0_*")
    stored = results(folder)
    wanted = dict(format=2, algo="eagle", env="cartpole_swingup", seed=0, preset="smoke", action_repeat=100)
    wanted |= dict(frame_stack=3, steps=30, frames=3000, updates=11, overlay="generated, version 2")
    assert {name: stored[name] for name in wanted} == wanted and stored["renderer"] and stored["versions"]["torch"]
    assert [score["data"] for score in stored["eval"].values()] == ["simulator", "generated", "generated"]
    assert cv2.VideoCapture(str(folder / "video_hard.mp4")).get(cv2.CAP_PROP_FRAME_COUNT) == 10
    assert EventAccumulator(str(folder)).Reload().Images("panel")[0].height == 3 * 84
    alone = json.loads(python("-c", SCORE_ALONE, folder / "policy.pt2").stdout)
    assert alone == stored["eval"]["video_hard"]["returns"]

    shutil.copy(tmp_path / "site/dda.py", "my_method.py")
    python("my_method.py", "--preset", "smoke", *map(str, BRIEF))
    (folder,) = Path("runs/my_method").iterdir()
    assert results(folder)["algo"] == "my_method"
    (cached,) = Path("runs/segnet_pretrain").iterdir()
    assert results(cached)["iou"]["all"]["images"] == 2 and (cached / "examples.png").exists()


def test_stopping_eagle_stops_its_expert_and_parallel_runs_share_one():
    flags = [*BRIEF, "--preset", "quick", "--num-envs", 1, "--overlay-count", 8, "--no-compile"]
    process = start("eagle", flags, lambda: any(Path("runs").glob("drqv2_expert/*/events*")))
    time.sleep(1)
    process.terminate()
    assert "Run the same command" in process.communicate()[1] and process.returncode == 130
    assert 0 < step_of(*Path("runs/drqv2_expert").iterdir()) < 24_000

    commands = [command("eagle", *BRIEF, "--preset", "smoke", "--lam", lam) for lam in (0, 1)]
    pair = [subprocess.Popen(words, stdout=subprocess.PIPE, text=True) for words in commands]
    said = "".join(process.communicate()[0] for process in pair)
    assert said.count("drqv2_expert: cartpole_swingup, smoke, cpu, from step 0") == 1
    assert [process.returncode for process in pair] == [0, 0]


def test_a_finished_run_is_only_scored_and_each_score_keeps_its_origin(expert_dir, monkeypatch):
    flags = [*BRIEF, "--expert", expert_dir, "--no-mask", "--aug", "conv"]
    train(eagle, *flags, "--eval-modes", "train", "color_hard")
    (folder,) = Path("runs/eagle").iterdir()
    first, saved = results(folder), (folder / "policy.pt2").read_bytes()
    eagle.write(folder / "config.json", eagle.read(folder / "config.json") | {"device": "cuda"})
    monkeypatch.setattr(origins, "versions", lambda: {"mujoco": "99"})
    train(eagle, *flags, "--eval-modes", "color_easy", "train", "--eval-episodes", 2)
    second = results(folder)
    assert (second["eval_episodes"], second["device"]) == (2, "cuda")
    assert (folder / "policy.pt2").read_bytes() == saved and second["seconds"] == first["seconds"]
    assert second["earlier"] == [{"mode": "train", **first["eval"]["train"]}]
    assert second["eval"]["train"]["returns"][:1] == first["eval"]["train"]["returns"]
    assert second["eval"]["color_hard"] == first["eval"]["color_hard"]
    assert second["eval"]["color_easy"]["origin"]["versions"] == {"mujoco": "99"}


def test_changed_settings_never_mix_with_a_run(expert_dir):
    shutil.copytree(expert_dir, "run")
    before = files_in("run")
    with pytest.raises(UserError, match="run has another lr"):
        train(drqv2_expert, *TASK, "--run-dir", "run", "--lr", 0.01)
    assert files_in("run") == before
    for flags, folders in ((), 1), (("--eval-every", 7, "--checkpoint-every", 3), 1), (("--lr", 0.01), 2):
        train(drqv2_expert, *TASK, *flags)
        assert len(list(Path("runs/drqv2_expert").iterdir())) == folders


def test_pictures_count_by_their_content(expert_dir):
    for name, shade, folders in ("cats", 0, 1), ("moved", 0, 1), ("dogs", 100, 2):
        Path(name, "train").mkdir(parents=True)
        cv2.imwrite(f"{name}/train/0.png", np.full((32, 32, 3), shade, np.uint8))
        train(eagle, *BRIEF, "--expert", expert_dir, "--total-steps", 10, "--no-mask", "--overlay-dir", f"{name}/train")
        assert len(list(Path("runs/eagle").iterdir())) == folders


@pytest.mark.parametrize("name", ["notes.txt", "config.json", "policy.pt2", "results.json", "replay_0.pt"])
def test_a_folder_with_somebody_elses_files_is_left_as_it_is(name):
    Path("mine").mkdir()
    Path("mine", name).write_text('{"format": "mine"}')
    before = files_in("mine")
    with pytest.raises(UserError, match=r"mine holds files, and no run|not from fovea"):
        train(drqv2_expert, *TASK, "--run-dir", "mine")
    assert files_in("mine") == before and os.listdir("mine") == [name]


def test_a_policy_that_came_with_its_config_is_not_trained_over(expert_dir):
    shutil.copytree(expert_dir, "sent", ignore=shutil.ignore_patterns("checkpoint.pt", "results.json"))
    before = files_in("sent")
    with pytest.raises(UserError, match=r"without its checkpoint.*fovea evaluate"):
        train(drqv2_expert, *TASK, "--run-dir", "sent")
    assert files_in("sent") == before


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("checkpoint.pt", lambda path: path.write_bytes(path.read_bytes()[:5000]), "damaged"),
        ("checkpoint.pt", lambda path: torch.save({"format": 3}, path), "format 3.*Upgrade"),
        ("results.json", lambda path: path.write_text('{"format": 3}'), "format 3.*Upgrade"),
    ],
)
def test_a_file_that_cannot_be_read_is_left_as_it_is(expert_dir, name, damage, message):
    shutil.copytree(expert_dir, "run")
    damage(Path("run", name))
    before = files_in("run")
    with pytest.raises(UserError, match=message):
        train(drqv2_expert, *TASK, "--run-dir", "run")
    assert files_in("run") == before


def test_nan_stops_the_run_and_keeps_the_last_good_checkpoint(monkeypatch):
    def poisoned(replay, step, args, real=drqv2_expert.sample_batch):
        batch = real(replay, step, args)
        return batch | {"reward": batch["reward"] * np.nan} if step == 250 else batch

    monkeypatch.setattr(drqv2_expert, "sample_batch", poisoned)
    with pytest.raises(UserError, match="not finite"):
        train(drqv2_expert, *LONG, "--run-dir", "run")
    assert step_of("run") == 200 and all(each.isfinite().all() for each in checkpoint("run")["networks"].values())


def test_a_signal_during_the_last_checkpoint_stores_no_score(monkeypatch):
    def save(run, real=drqv2_expert.Run.save):
        real(run)
        if run.progress["step"] == 30:
            os.kill(os.getpid(), signal.SIGTERM)

    monkeypatch.setattr(drqv2_expert.Run, "save", save)
    with pytest.raises(KeyboardInterrupt):
        train(drqv2_expert, *TASK, "--run-dir", "run")
    assert not Path("run/results.json").exists() and not drqv2_expert.STOP.is_set()


def test_main_runs_in_a_thread_with_workers():
    with ThreadPoolExecutor(1) as thread:
        thread.submit(train, drqv2_expert, *TASK, "--num-envs", 2, "--run-dir", "run").result()
    assert results("run")["steps"] == 30


def test_track_logs_to_wandb():
    done = run_script(
        "drqv2_expert", *TASK, "--preset=smoke", "--track", "--run-dir=run", env=os.environ | {"WANDB_MODE": "offline"}
    )
    assert done.returncode == 0, done.stderr
    (log,) = Path("run").glob(f"wandb/offline-*/run-{results('run')['id']}.wandb")
    assert b"losses/critic" in log.read_bytes() and b"cartpole_swingup" in log.read_bytes()


@pytest.mark.parametrize(
    ("script", "flags", "message"),
    [
        (eagle, "--env walker_wlak", "Did you mean walker_walk"),
        (eagle, "--eval-modes video_hrad", "Did you mean video_hard"),
        (eagle, "--eval-modes scenarios", "belongs to DOGB"),
        (eagle, "--eval-modes", "--eval-modes is empty"),
        (eagle, "--lam -1", "--lam cannot be -1"),
        (eagle, "--lr nan", "--lr cannot be nan"),
        (eagle, "--beta inf", "--beta cannot be inf"),
        (eagle, "--alpha-end 1.5", "Give 0 to 1"),
        (eagle, "--batch-size 0", "--batch-size cannot be 0"),
        (eagle, "--total-steps 3", "--total-steps cannot be 3"),
        (eagle, "--image-size 63", "an even 48 or more"),
        (eagle, "--image-size 20000", "from 8 to 4096"),
        (eagle, "--num-envs 10000 --total-steps 100000", "Lower --num-envs"),
        (eagle, "--device cuda:99", "--device cuda:99 does not work"),
        (eagle, "--device gpu", "--device gpu does not work"),
        (eagle, "--overlay-dir nowhere", "not a folder"),
        (eagle, "--overlay-dir data --aug conv", "overlays no pictures"),
        (eagle, "--video-dir data", "holds no"),
        (eagle, "--video-dir data --eval-modes train", "for the video modes"),
        (eagle, "--expert nowhere", "no exported network"),
        (eagle, "--expert {expert}", "policy for cartpole_swingup"),
        (eagle, "--expert {expert} --env cartpole_swingup --action-repeat 2", "Add --action-repeat 100"),
        (eagle, "--expert cut.pt2", "damaged"),
        (eagle, "--run-dir cut.pt2/run", "Cannot write to"),
        (eagle, "--total-steps 1000000000 --buffer-size 1000000000", "GB do not fit. Lower --buffer-size"),
        (eagle_redraw, "--mask-steps 7", "mask would never learn"),
        (drqv2_expert, "--start-steps 25 --update-every 20", "--total-steps cannot be 30"),
    ],
    ids=lambda value: value if isinstance(value, str) else value.NAME,
)
def test_a_mistake_is_named_before_any_work(expert_dir, script, flags, message):
    Path("cut.pt2").write_bytes((expert_dir / "policy.pt2").read_bytes()[:999])
    modes = ["--eval-modes", "video_hard" if "video-dir" in flags else "train"]
    with pytest.raises(UserError, match=message) as caught:
        train(script, *modes, *flags.format(expert=expert_dir).split())
    assert "\n" not in str(caught.value) and not Path("runs").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [("--device cuda", "error: --device cuda does not work"), ("--hidden-dim 100000", "error: out of memory. Lower")],
)
def test_a_dead_gpu_and_an_oversized_network_end_in_one_line(flags, message):
    environ = os.environ | {"CUDA_VISIBLE_DEVICES": "", "SLURM_MEM_PER_NODE": "8000"}
    done = run_script("eagle", *BRIEF[:4], "--preset", "smoke", *flags.split(), env=environ)
    assert done.returncode == 1 and done.stderr.startswith(message) and done.stderr.count("\n") == 1
    assert not Path("runs").exists()


def test_a_bug_that_speaks_of_memory_keeps_its_traceback():
    bug = 'raise RuntimeError("more than one element refers to a single memory location")'
    Path("buggy.py").write_text((ROOT / "drqv2_expert.py").read_text().replace("args = prepare(args)", bug))
    done = subprocess.run([sys.executable, "buggy.py"], capture_output=True, text=True)
    assert "Traceback" in done.stderr and "single memory location" in done.stderr


def test_help_shows_the_preset_that_would_be_used(capsys):
    for flags, quick in ("--device cpu", True), ("--preset paper", False):
        with pytest.raises(SystemExit):
            eagle.parse_args([*flags.split(), "--help"])
        assert ("36000" in capsys.readouterr().out) == quick
