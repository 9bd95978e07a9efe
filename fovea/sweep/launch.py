"""Runs a sweep's jobs: on this machine, or on Slurm."""

import contextlib
import functools
import getpass
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from envs import UserError, files
from envs.data import sets
from envs.machine import cores
from envs.stopping import STOPPED
from fovea.runs import FREE, LOG, SLURM_JOB, Run, Score, known_by_content, read_run

WARNING_S = 120  # how long before its time limit a Slurm job is told to save
MAX_REQUEUES = 100  # so that a job which makes no progress ends
MAX_ARRAY = 1000  # within Slurm's default MaxArraySize
POLL_S = 20  # between looks at the queue
SCORING = ("eval_modes", "eval_episodes", "video_dir")  # the settings that say how a run is scored


@dataclass
class Job:
    command: list[str]
    folder: Path
    settings: dict[str, Any]  # as the script parsed them
    code: str  # the script's fingerprint

    def run(self) -> Run | None:
        try:
            return read_run(self.folder)
        except ValueError:  # there is none, or the script will say what is wrong with it
            return None

    def flags(self) -> set[str]:
        """The settings that the command names."""
        return {word[2:].removeprefix("no-").replace("-", "_") for word in self.command if word.startswith("--")}

    def differences(self, run: Run) -> set[str]:
        """The settings in which the folder's run is not the one that the command would begin today."""
        given = {key: value for key, value in self.settings.items() if value is not None and not FREE.fullmatch(key)}
        changed = {key for key, value in given.items() if run.config.get(key, value) != value}
        return changed - known_by_content(run.config)

    def finished(self) -> bool:
        """Whether the run is scored as the command asks. It may keep an earlier preset, but not go against a flag."""
        run = self.run()
        return bool(run and run.finished and not self.unscored(run) and not self.differences(run) & self.flags())

    def unscored(self, run: Run) -> list[str]:
        """The modes that have no score, or none that will do."""
        modes = self.settings.get("eval_modes") or run.modes
        weak = [mode for mode in modes if not any(self.will_do(run, score, mode) for score in run.all_scores(mode))]
        return list(dict.fromkeys(weak + run.lacks))

    def will_do(self, run: Run, score: Score, mode: str) -> bool:
        """Whether a score has enough episodes, is on the clips that were asked for, and no real data has come since."""
        if score.episodes < self.settings.get("eval_episodes", 0):
            return False
        if score.data == "simulator":
            return True
        video_dir = self.settings.get("video_dir")
        present = present_data(mode, video_dir)
        if "video" in mode and video_dir != run.config.get("video_dir"):
            return score.data_sha1 == present if present else score.generated
        return present in (None, score.data_sha1) or not (score.generated or score.data_sha1)  # it has no fingerprint

    def next_command(self) -> list[str]:
        """What brings the folder from its present state to what the command asks."""
        if (run := self.run()) is None:
            return self.command
        # A script scores only the policies that its present text has trained.
        foreign = (self.folder / "policy.pt2").exists() and not run.code.endswith(self.code)
        if foreign and (modes := self.unscored(run)) and not self.differences(run) & self.flags():
            command = [sys.executable, "-m", "fovea", "evaluate", str(self.folder), "--workers=1", "--modes", *modes]
            if any("video" in mode for mode in modes):
                command += ["--video-dir", self.settings.get("video_dir") or ""]
            return [*command, *([f"--episodes={count}"] if (count := self.settings.get("eval_episodes")) else [])]
        # With --run-dir a script's defaults are the run's own settings, so those that have changed must be named.
        command = list(self.command)
        for name in SCORING:
            if name in self.settings.keys() - self.flags() and (value := self.settings[name]) != run.config.get(name):
                command += [f"--{name.replace('_', '-')}", *(value if isinstance(value, list) else [str(value)])]
        return command

    def slurm_id(self) -> str | None:
        file = self.folder / SLURM_JOB
        return file.read_text().strip() if file.exists() else None


@functools.cache
def present_data(mode: str, video_dir: str | None) -> str | None:
    """The fingerprint of the files that a mode would use now, or None if its data would be generated."""
    return sets.current_source(mode, video_dir)[1]


def start(command: list[str], log: Path, **options: Any) -> subprocess.Popen:
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("a", encoding="utf-8") as file:
        print(f"\n[{time.strftime('%F %T')}] {shlex.join(command)}", file=file, flush=True)
        return subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=file, stderr=file, **options)


def environment(threads: int) -> dict[str, str]:
    """For torch and for Mesa's software renderer. What the user has set stands."""
    return {"OMP_NUM_THREADS": str(threads), "LP_NUM_THREADS": str(threads), "PYTHONUNBUFFERED": "1", **os.environ}


@contextlib.contextmanager
def on_signals(action: Callable[[], None], *numbers: int) -> Iterator[None]:
    before = {number: signal.signal(number, lambda *_: action()) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


# -------------------------------------------------- This machine --------------------------------------------------


def visible_gpus(count: int) -> list[str]:
    """The names by which a child can be given each GPU. `count` is how many torch sees."""
    if (given := os.getenv("CUDA_VISIBLE_DEVICES")) is None:
        return [str(index) for index in range(count)]
    names = [name.strip() for name in given.split(",")] + [""]
    return names[: next(index for index, name in enumerate(names) if name[:1] in ("", "-"))]  # CUDA stops at a -1


def run_here(jobs: list[Job], workers: int, gpus: list[str]) -> tuple[list[Job], bool]:
    """Runs `workers` jobs at a time, each on the least busy GPU. Returns those that failed, and if it was stopped."""
    waiting, failed, signals = list(jobs), [], 0
    running: dict[subprocess.Popen, tuple[Job, str]] = {}
    shared = environment(max(1, cores() // workers))

    def stop() -> None:
        nonlocal signals
        signals += 1

    hangup = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]  # as nohup left it
    with on_signals(stop, signal.SIGINT, signal.SIGTERM, *hangup):
        try:
            while (waiting or running) and not signals:
                if waiting and len(running) < workers:
                    job, busy = waiting.pop(0), [gpu for _, gpu in running.values()]
                    gpu = min(gpus, key=busy.count, default="")
                    try:  # in its own session, Ctrl-C reaches it once, through us
                        env = {**shared, "CUDA_VISIBLE_DEVICES": gpu}
                        child = start(job.next_command(), job.folder / LOG, env=env, start_new_session=True)
                        running[child] = job, gpu
                        print(f"started   {job.folder}" + (f" on GPU {gpu}" if gpu else ""), flush=True)
                    except OSError as error:
                        failed.append(job)
                        print(f"FAILED    {job.folder}: {error}", flush=True)
                    continue
                time.sleep(0.05)
                for child in [child for child in running if child.poll() is not None]:
                    job, _ = running.pop(child)
                    if child.returncode == 0 and job.finished():
                        print(f"finished  {job.folder}", flush=True)
                    else:
                        failed.append(job)
                        why = f"exit status {child.returncode}" if child.returncode else "it left no full results"
                        print(f"FAILED    {job.folder}: {why}", flush=True)
        finally:  # also if the terminal has gone: no child outlives the sweep
            for child in running:
                child.terminate()
            with contextlib.suppress(OSError):
                if running:
                    print("Stopping: the runs are saving. Ctrl-C again kills them.", flush=True)
            while alive := [child for child in running if child.poll() is None]:
                for child in alive if signals > 1 else ():
                    os.killpg(child.pid, signal.SIGKILL)
                time.sleep(0.05)
    return failed, signals > 0


# ------------------------------------------------------ Slurm ------------------------------------------------------


def squeue(*options: str) -> list[str]:
    done = subprocess.run(["squeue", "--noheader", "--array", *options], capture_output=True, text=True)
    if done.returncode:
        raise UserError(f"squeue failed, so there is no telling which jobs are queued: {done.stderr.strip()}")
    return done.stdout.split()


def queued(jobs: list[Job]) -> list[Job]:
    """The jobs that an earlier sweep submitted and that Slurm still has, pending or running."""
    if not (shutil.which("squeue") and any(job.slurm_id() for job in jobs)):
        return []
    ids = squeue("--all", f"--user={getpass.getuser()}", "--format=%i")
    return [job for job in jobs if job.slurm_id() in ids]


def run_on_node(command: list[str], log: Path, job_id: str) -> None:
    """A Slurm job's body. When pre-empted or near its time limit it lets the script save, then has itself requeued."""
    told = []

    def stop() -> None:
        told.append(True)
        child.terminate()

    def shield() -> None:  # Slurm sends its warning to every process of the job, and it would kill the script
        signal.signal(signal.SIGUSR2, signal.SIG_IGN)

    child = start(command, log, env=environment(int(os.getenv("SLURM_CPUS_PER_TASK", cores()))), preexec_fn=shield)
    with on_signals(stop, signal.SIGTERM, signal.SIGUSR2):
        status = child.wait()
        again = status and (told or status == STOPPED) and int(os.getenv("SLURM_RESTART_COUNT", 0)) < MAX_REQUEUES
        state = ["squeue", "--noheader", "--array", f"--jobs={job_id}", "--format=%T"]
        if again and subprocess.check_output(state).split() == [b"RUNNING"]:  # not cancelled, nor requeued already
            subprocess.run(["scontrol", "requeue", job_id], check=True)
    if status:
        sys.exit(f"The script ended with status {status}. See {log}")


def submit(jobs: list[Job], logs: Path, parameters: dict[str, Any]) -> None:
    """Submits job arrays, and notes each job's id in its folder."""
    try:
        import cloudpickle
        import submitit
    except ImportError:
        raise UserError("--slurm needs submitit. Run `pip install submitit`.") from None
    cloudpickle.register_pickle_by_value(sys.modules[__name__])  # a node may have no fovea installed

    def body(command: list[str], log: Path) -> None:
        run_on_node(command, log, submitit.JobEnvironment().job_id)

    executor, interrupted = submitit.SlurmExecutor(logs), []
    executor.update_parameters(job_name="fovea", signal_delay_s=WARNING_S, stderr_to_stdout=True, **parameters)
    for part in (jobs[first : first + MAX_ARRAY] for first in range(0, len(jobs), MAX_ARRAY)):
        for job in part:
            job.folder.mkdir(parents=True, exist_ok=True)
        with on_signals(lambda: interrupted.append(True), signal.SIGINT):  # so that no job is left without its note
            try:
                commands = [job.next_command() for job in part]
                log_files = [job.folder.absolute() / LOG for job in part]
                submitted = executor.map_array(body, commands, log_files)
            except submitit.core.utils.FailedJobError as error:
                raise UserError(f"Slurm refused the jobs: {' '.join(str(error).split())}") from None
            for job, handle in zip(part, submitted, strict=True):
                again = " again (the last attempt is in its log.txt)" if job.slurm_id() else ""
                files.write_bytes(job.folder / SLURM_JOB, f"{handle.job_id}\n".encode())
                (job.folder / LOG).touch()
                print(f"submitted {job.folder} as job {handle.job_id}{again}", flush=True)
        if interrupted:
            raise KeyboardInterrupt


def wait_for(jobs: list[Job]) -> None:
    while jobs:
        time.sleep(POLL_S)
        try:
            jobs = queued(jobs)
        except UserError as error:  # a busy controller is no reason to give up
            print(f"warning: {error}", file=sys.stderr)
