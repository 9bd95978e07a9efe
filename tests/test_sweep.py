"""`fovea sweep`, mostly on a script that trains nothing."""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from conftest import ROOT

from envs import UserError, files
from fovea.report import command as report
from fovea.report import published
from fovea.scripts import read_head
from fovea.sweep import command as sweep
from fovea.sweep import forecast, launch, papers

SWEEP = [sys.executable, "-m", "fovea", "sweep"]

# A script with the real ones' contract and none of their imports. `--act` says how it misbehaves.
TOY = """
import argparse, json, os, pathlib, runpy, signal, sys, time

def parse_args(argv=None):
    parser = argparse.ArgumentParser(allow_abbrev=False)
    defaults = {"env": "a", "preset": "auto", "seed": 0, "run-dir": "", "lr": 0.1, "act": "", "eval-episodes": 1}
    for name, default in {**defaults, "overlay-dir": ""}.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    parser.add_argument("--eval-modes", nargs="+", default=["train", "video_hard"])
    args = parser.parse_args(argv)
    args.env, args.preset = args.env.lower(), args.preset.replace("auto", "quick")
    if args.env not in "ab":
        raise ValueError(f"Unknown task {args.env}.")
    return args

if __name__ == "__main__":
    args = parse_args()
    code = runpy.run_path(os.environ["PYTHONPATH"] + "/envs/origins.py")["code_fingerprint"](__file__)
    folder = pathlib.Path(args.run_dir)
    config = {"format": 2, "algo": pathlib.Path(__file__).stem, "code": [code], **vars(args)}
    (folder / "config.json").write_text(json.dumps(config))
    def event(kind):
        with open("events", "a") as file:
            shares = map(os.getenv, ["CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS"])
            print(json.dumps([kind, folder.name, *shares]), file=file)
    def save(*_):
        (folder / "checkpoint").touch()
        os._exit(130)
    signal.signal(signal.SIGTERM, signal.SIG_IGN if args.act == "deaf" else save)
    event("start")
    while args.act in ("hang", "deaf") and not (folder / "checkpoint").exists():
        time.sleep(0.01)
    while args.act == "meet" and pathlib.Path("events").read_text().count("start") < 4:
        time.sleep(0.01)
    if args.act == "fail":
        sys.exit("it broke")
    score = {"returns": [1.0] * args.eval_episodes, "successes": [], "data": "simulator"}
    modes = args.eval_modes[: 1 if args.act == "half" else None]
    (folder / "results.json").write_text(json.dumps({"format": 2, "eval": dict.fromkeys(modes, score)}))
    event("end")
"""


@pytest.fixture(autouse=True)
def toy(data, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    Path("my forks").mkdir()
    Path("my forks/toy.py").write_text(TOY)


def line(text, envs="a"):
    return ["--scripts", "my forks/toy.py", "--envs", *envs.split(), *shlex.split(text)]


def events(kind=None):
    rows = map(json.loads, Path("events").read_text().splitlines()) if Path("events").exists() else []
    return [row for row in rows if kind in (None, row[0])]


def until(condition, process):
    while not condition():
        assert process.poll() is None
        time.sleep(0.01)


def test_a_fork_of_a_real_script_is_swept_and_becomes_a_table_and_a_plot():
    Path("mine.py").write_text((ROOT / "drqv2_expert.py").read_text())
    argv = ["--scripts", "mine.py", "--envs", "Cartpole-Swingup", "--preset", "smoke", "--gpus", "0", "--", "--lr=1e-2"]
    assert sweep.main(argv) == 0
    folder = Path("runs/sweep/mine/cartpole_swingup_smoke_seed0_lr=0.01")
    score = json.loads((folder / "results.json").read_text())["eval"]["train"]["returns"][0]
    table = report.report(report.Args((Path("runs"),), scripts=(Path("mine.py"),), plot=Path("curves.png")))
    assert "| mine smoke, lr=0.01" in table and f"| {score:.0f} (n=1, 1 ep)" in table
    assert Path("curves.png").read_bytes().startswith(b"\x89PNG")


def test_a_policy_from_before_an_upgrade_gets_the_scores_that_it_lacks(expert_dir, capsys):
    folder = shutil.copytree(expert_dir, Path("runs/sweep/drqv2_expert/cartpole_swingup_smoke_seed0"))
    files.write_json(folder / "config.json", files.read_json(folder / "config.json") | {"code": ["earlier"]})
    argv = "--scripts drqv2_expert --envs cartpole_swingup --preset smoke --gpus 0 -- --eval-episodes 2"
    assert sweep.main(argv.split()) == 0 and "another version of drqv2_expert.py" in capsys.readouterr().err
    assert len(files.read_json(folder / "results.json")["eval"]["train"]["returns"]) == 2


def test_a_dry_run_prints_the_whole_product_once_and_writes_nothing(capsys):
    before = set(Path().rglob("*"))
    assert sweep.main(line("--seeds 3 1 3 --dry-run -- --lr=0.1,1e-1,0.5 --act x,y", envs="a b A")) == 0
    commands = [shlex.split(text) for text in capsys.readouterr().out.splitlines()[1:]]
    assert {Path(command[9]).name for command in commands} == {
        f"{task}_quick_seed{seed}_act={act}{lr}"
        for task in "ab"
        for seed in (1, 3)
        for act in "xy"
        for lr in ("", "_lr=0.5")
    }
    assert [command[7] for command in commands] == ["3"] * 8 + ["1"] * 8
    assert set(Path().rglob("*")) == before


def test_commas_list_values_or_whole_flags():
    assert sweep.expand(["--mask,--no-mask", ",--no-ae", "--dir", r"a\,b"]) == [
        ["--mask", "--dir", "a,b"],
        ["--mask", "--no-ae", "--dir", "a,b"],
        ["--no-mask", "--dir", "a,b"],
        ["--no-mask", "--no-ae", "--dir", "a,b"],
    ]


def test_folder_names_are_short_safe_and_distinct():
    plain = {"env": "my:Own/Task-v0", "preset": "quick", "x": None}
    names = [sweep.folder_name(plain | {"x": x}, plain, 0) for x in ("../a", "..-a", "b" * 300, "b" * 301, [1, 2])]
    assert len(set(names)) == 5 and all(len(name) < 255 and "/" not in name for name in names)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("--scripts nowhere", "no script 'nowhere'"),
        ("--scripts empty.py", "has no parse_args"),
        ("--scripts broken.py", "cannot be loaded: ModuleNotFoundError"),
        ("--scripts 'my forks/toy.py' toy.py", "the same name"),
        ("--envs a c", "Unknown task c"),
        ("--seeds -1", "--seeds must"),
        ("--workers 0", "--workers must"),
        ("--gpus 2", "more than the 0"),
        ("--partition gpu", "without --slurm"),
        ("--named table9", "eagle-table1"),
        ("--lr 1", "after a bare --"),
        ("-- --lrr 1", "unrecognized arguments: --lrr"),
        ("-- --lr 0.1,fast", "'fast'"),
        ("-- --seed=1", "its own --seeds"),
        ("-- --overlay-dir nowhere", "nowhere does not exist"),
        ("-- --eval-episodes 1,2", "does not change training"),
    ],
)
def test_mistakes_are_refused_before_any_run(text, message):
    Path("empty.py").touch()
    Path("broken.py").write_text("from nowhere import parse_args")
    Path("toy.py").write_text(TOY)
    with pytest.raises(UserError, match=message) as caught:
        sweep.main(line(text))
    assert "\n" not in str(caught.value) and not Path("runs").exists()


def test_a_failure_stops_nothing_else_and_only_what_is_left_runs_again(capsys):
    argv = line("-- --act fail,half,work")
    assert sweep.main(argv) == 1
    summary = capsys.readouterr().out.partition("1 of 3 runs are finished; 2 failed.")[2]
    logs = [Path(text.removeprefix("  see ")) for text in summary.strip("\n").splitlines()]
    assert [log.parent.name for log in logs] == ["a_quick_seed0_act=fail", "a_quick_seed0_act=half"]
    assert "it broke" in logs[0].read_text()
    assert sweep.main(argv) == 1
    assert [row[1][-4:] for row in events("start")] == ["fail", "half", "work", "fail", "half"]


def test_a_finished_run_is_run_again_only_if_more_is_asked_of_it(capsys):
    def to_run(text):
        return [not job.finished() for job in sweep.plan(*sweep.parse_args(line(text)))[0]]

    assert sweep.main(line("")) == 0
    assert to_run("-- --lr 0.1,0.2 --eval-modes train") == [False, True]
    assert to_run("-- --eval-modes color_hard") == to_run("-- --eval-episodes 2") == [True]
    file = Path("runs/sweep/toy/a_quick_seed0/config.json")
    files.write_json(file, files.read_json(file) | {"lr": 0.3})  # as if the preset had changed since
    assert to_run("-- --lr 0.1") == [True]  # the same folder, which holds another run: the script will say so
    assert sweep.main(line("")) == 0 and len(events("start")) == 1
    assert "began with another lr" in capsys.readouterr().err


def test_a_run_that_was_scored_otherwise_is_told_what_is_now_asked(capsys):
    """Or its script would take the run's own settings, and the sweep would never find it finished."""
    assert sweep.main(line("-- --eval-modes train")) == sweep.main(line("--dry-run")) == 0
    assert capsys.readouterr().out.endswith("a_quick_seed0 --eval-modes train video_hard\n")


def test_a_segmenter_is_finished_when_it_has_its_iou():
    config = {"format": 2, "algo": "segnet_pretrain", "env": "a", "preset": "quick", "seed": 0, "code": ["aa"]}
    Path("config.json").write_text(json.dumps(config))
    job = launch.Job([], Path(), {"env": "a"}, "aa")
    assert not job.finished()
    Path("results.json").write_text(json.dumps({"format": 2, "iou": {"all": {}}}))
    assert job.finished()


def test_workers_are_bounded_and_share_the_visible_gpus_and_the_cores(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,GPU-ab,-1,7")
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setattr(launch, "cores", lambda: 13)
    assert sweep.main(line("--seeds 0 1 2 3 4 5 --workers 4 -- --act meet")) == 0
    running, most = [], 0
    for kind, _, gpu, threads in events():
        (running.append if kind == "start" else running.remove)(gpu)
        most = max(most, len(running))
        assert gpu in ("5", "GPU-ab") and running.count(gpu) <= 2 and threads == "3"
    assert most == 4 and len(events("end")) == 6


def test_ctrl_c_lets_the_runs_save_and_the_same_command_finishes():
    argv = line("--seeds 0 1 2 --workers 2 -- --act hang")
    process = subprocess.Popen([*SWEEP, *argv], stdout=subprocess.PIPE, text=True, start_new_session=True)
    until(lambda: len(events()) == 2, process)
    os.killpg(process.pid, signal.SIGINT)  # as a terminal does
    assert "0 failed" in process.communicate()[0] and process.returncode == 130
    assert len(list(Path("runs").rglob("checkpoint"))) == len(events()) == 2
    assert sweep.main(line("--seeds 0 1 -- --act hang")) == 0


def test_a_second_ctrl_c_kills_a_run_that_does_not_stop():
    with subprocess.Popen([*SWEEP, *line("-- --act deaf")], stdout=subprocess.PIPE, text=True) as process:
        until(events, process)
        process.send_signal(signal.SIGINT)
        next(text for text in process.stdout if text.startswith("Stopping"))
        process.send_signal(signal.SIGINT)
        process.stdout.read()
    assert process.returncode == 130


@pytest.mark.parametrize("name", sweep.NAMED)
def test_named_sweeps_use_the_paper_preset_five_seeds_and_flags_that_exist(name):
    args, _ = sweep.parse_args(["--named", name])
    assert (args.preset, args.seeds) == ("paper", (0, 1, 2, 3, 4))
    assert set(args.envs) <= {row["task"] for row in published.read()}
    for script, flags in map(sweep.find_script, args.scripts):
        named = launch.Job([word for chosen in sweep.expand(flags) for word in chosen], Path(), {}, "").flags()
        assert named <= read_head(script).defaults.keys()


@pytest.fixture
def slurm(monkeypatch):
    """Stand-ins for Slurm's commands: they record what they are asked, and squeue prints the file `queue`."""
    Path("bin").mkdir()
    Path("queue").touch()
    bodies = {
        "sbatch": 'cp "$1" job.sh; echo sbatch >> calls; echo Submitted batch job 7',
        "squeue": "cat queue",
        "scontrol": 'echo scontrol "$@" >> calls',
        "srun": "",
    }
    for name, body in bodies.items():
        Path("bin", name).write_text(f"#!/bin/sh\n{body}\n")
        Path("bin", name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path('bin').absolute()}{os.pathsep}{os.environ['PATH']}")


def test_slurm_gets_one_array_and_no_job_that_is_still_queued(slurm, capsys):
    argv = line("--seeds 0 1 --slurm --workers 1 --partition gpu --minutes 90 --sbatch qos=low")
    assert sweep.main(argv) == 0
    options = "array=0-1%1 partition=gpu time=90 gpus-per-node=1 qos=low requeue signal=USR2@120"
    assert {f"#SBATCH --{option}" for option in options.split()} <= set(Path("job.sh").read_text().splitlines())
    Path("queue").write_text("7_0\n7_1\n")
    assert sweep.main(argv) == 0 and Path("calls").read_text() == "sbatch\n"
    Path("queue").write_text("7_1\n7_10\n")
    capsys.readouterr()
    assert sweep.main(argv) == 0
    assert "1 queued on Slurm, 1 to run" in (said := capsys.readouterr().out) and "a_paper_seed0 as job 7 again" in said
    Path("queue").unlink()
    with pytest.raises(UserError, match="squeue failed"):
        sweep.main(argv)


def test_waiting_for_slurm_names_the_logs_of_jobs_that_ended_unfinished(slurm, capsys, monkeypatch):
    monkeypatch.setattr(launch, "POLL_S", 0)
    assert sweep.main(line("--slurm --wait")) == 1
    assert "a_paper_seed0/log.txt and runs/sweep/slurm/7_0_log.out" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("number", "state", "requeued"), [(signal.SIGUSR2, "RUNNING", True), (signal.SIGTERM, "COMPLETING", False)]
)
def test_a_slurm_job_saves_and_requeues_itself_unless_slurm_is_ending_it(slurm, number, state, requeued):
    assert sweep.main(line("--slurm -- --act hang")) == 0
    Path("queue").write_text(state)
    env = {**os.environ, "SUBMITIT_EXECUTOR": "slurm", "SLURM_JOB_ID": "7"}
    node = [sys.executable, "-m", "submitit.core._submit", "runs/sweep/slurm"]
    process = subprocess.Popen(node, env=env, start_new_session=True)
    until(events, process)
    os.killpg(process.pid, number)  # Slurm signals every process of a job
    assert process.wait() and list(Path("runs").rglob("checkpoint"))
    assert ("scontrol requeue 7" in Path("calls").read_text()) == requeued
    if requeued:
        assert subprocess.run(node, env=env).returncode == 0 and events("end")


@pytest.fixture
def table(monkeypatch):
    """A named sweep of the toy script, which overlays pictures and is scored on video_hard."""
    monkeypatch.setitem(sweep.NAMED, "eagle-table1", (("my forks/toy.py",), ("a",)))
    return ["--named", "eagle-table1", "--seeds", "0"]


def test_a_papers_table_does_not_start_on_stand_ins_unless_it_is_told_to(table, data, capsys):
    with pytest.raises(UserError, match="--stand-ins"):
        sweep.main(table)
    said = capsys.readouterr().out
    assert "download places365" in said and "download dmcgb" in said and "davis" not in said and not events()

    (data / "places365").mkdir()
    assert sweep.main([*table, "--dry-run", "--no-estimate", "--", "--eval-modes", "distracting_0.1"]) == 0
    assert [text[-7:] for text in capsys.readouterr().out.splitlines() if "Missing" in text] == ["davis`."]
    assert sweep.main([*table, "--no-estimate", "--stand-ins"]) == 0 and events("end")


def test_the_hours_are_each_commands_steps_at_its_pace_with_one_expert_for_a_task_and_seed():
    jobs, _ = sweep.plan(*sweep.parse_args(["--named", "eagle-table3", "--scripts", "eagle --mask,--no-mask"]))
    experts = sum(read_head(ROOT / "drqv2_expert.py").preset("paper", task)["total_steps"] for task in papers.SIX)
    steps = {(Path(key[0]).stem, *key[1:]): steps for key, (_, steps) in forecast.workloads(jobs).items()}
    assert steps == {("eagle", "--mask"): 15e6, ("eagle", "--no-mask"): 15e6, ("drqv2_expert",): 5 * experts}

    paces = [{"seconds": 0.024, "device": "cuda"}, {"error": "no SAM"}, {"seconds": 0.012, "device": "cuda"}]
    lines = forecast.hours(jobs, 3, ["sh", "-c", f"echo '{json.dumps(paces)}'"], dict(os.environ))
    assert [text.split()[0] for text in lines[:3]] == ["100", "fails", "50"]
    assert "About 150 hours of training on cuda" in lines[3] and "or 50 if 3 at a time" in lines[3]


def test_on_slurm_the_timing_gets_a_jobs_resources(table, slurm):
    Path("bin/srun").write_text("#!/bin/sh\necho $* > asked; echo no such partition >&2; exit 1")
    with pytest.raises(UserError, match=r"cannot be timed \(no such partition"):
        sweep.main([*table, "--stand-ins", "--slurm", "--partition", "gpu", "--sbatch", "qos=low"])
    wanted = "--partition=gpu --cpus-per-task=4 --mem=32G --gpus-per-node=1 --qos=low --time=60"
    assert Path("asked").read_text().startswith(wanted) and not Path("calls").exists()


def test_a_papers_table_is_timed_and_ends_beside_the_published_figures(capsys):
    Path("teacher.py").write_text("def act(state):\n    return state[:6]\n")
    argv = "--named eagle-table3 --scripts eagle --envs walker_walk --seeds 0 --preset smoke --gpus 0"
    assert sweep.main([*argv.split(), "--", "--expert", "teacher.py:act", "--eval-modes", "video_hard"]) == 0
    said, page = capsys.readouterr().out, Path("runs/sweep/eagle-table3.md").read_text()
    assert said.index("Missing: Places365") < said.index("hours of training on cpu") < said.index("started")
    assert page in said and "eagle smoke" in page and "E+Aug, published (EAGLE paper, Table 3)" in page
    assert "| 882.5" in page and "| 457.8" in page and "DDA" not in page
