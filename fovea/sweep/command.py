"""Runs scripts × tasks × seeds × flag values, on this machine or on Slurm. Run it again to finish what is left.

    fovea sweep --scripts eagle ~/fork.py --envs walker_walk --seeds 0 1 2 -- --lam 0.001,0.01
    fovea sweep --named eagle-table1 --slurm --partition gpu

Flags after `--` go to every script. A comma separates the values to try.
"""

import hashlib
import itertools
import json
import math
import os
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import tyro

from envs import UserError, origins
from envs.data.locations import expand as expand_path
from envs.machine import cores
from envs.own import experts
from envs.stopping import STOPPED
from fovea.runs import LOG
from fovea.scripts import SCRIPTS
from fovea.sweep import forecast, history, inputs, launch, papers
from fovea.sweep.launch import Job
from fovea.sweep.papers import NAMED

HERE = Path(__file__).resolve().parent


@dataclass
class Args:
    """Runs scripts × tasks × seeds × flag values. Flags after `--` go to the scripts: -- --lam 0.001,0.01"""

    scripts: tuple[str, ...] = ()  # names or paths, each with any flags of its own: eagle "svea --aug none" my/fork.py
    envs: tuple[str, ...] = ()  # tasks
    seeds: tuple[int, ...] = ()  # by default 0, or 0 to 4 in a named sweep
    preset: Literal["auto", "paper", "quick", "smoke"] = "auto"  # paper if named or on a GPU, else quick
    named: str | None = None  # a paper's table, which gives the scripts and tasks; `--named list` shows them
    root: Path = Path("runs/sweep")  # where the runs' folders go
    dry_run: bool = False  # check the commands and print them
    estimate: bool = True  # named: first time a few seconds of each script, and say how long the runs will take
    stand_ins: bool = False  # named: train at `paper` although some of the papers' data is missing
    workers: int | None = None  # runs at a time; by default one a GPU, and on Slurm as many as it starts
    gpus: int | None = None  # how many to use, by default all that are visible; on Slurm, a job's 0 or 1 (the default)
    slurm: bool = False  # submit the runs to Slurm
    wait: bool = False  # Slurm: stay until the jobs have ended, and name those that failed
    partition: str | None = None  # Slurm: the partition
    minutes: int = 1440  # Slurm: a job's time limit, at which it saves and is requeued
    cpus: int = 4  # Slurm: a job's cores
    mem_gb: int = 32  # Slurm: a job's memory
    sbatch: tuple[str, ...] = ()  # Slurm: further options, as in account=lab qos=low gres=gpu:a100:1


OURS = {"--env": "--envs", "--seed": "--seeds", "--preset": "--preset", "--run-dir": "--root", "--device": "--gpus"}
# The settings that may change within one run's folder.
RESUMABLE = re.compile("device|compile|track|checkpoint_every|eval_(every|modes|episodes)|video_dir")
PATHS = ("overlay_dir", "video_dir", "expert", "segmenter", "masker")
MAX_RUNS = 10_000
SLURM_ONLY = ("wait", "partition", "minutes", "cpus", "mem_gb", "sbatch")


def parse_args(argv: list[str]) -> tuple[Args, list[str]]:
    """The sweep's own flags, checked and with a named sweep filled in, and the scripts' flags."""
    split = argv.index("--") if "--" in argv else len(argv)
    args, unknown = tyro.cli(Args, args=argv[:split], prog="fovea sweep", return_unknown_args=True)
    if unknown:
        raise UserError(f"The sweep has no {unknown[0]}. See --help; the scripts' flags go after a bare --.")
    if args.named == "list":
        print("\n".join(f"{name}\n  {shlex.join(rows)}\n  {' '.join(tasks)}" for name, (rows, tasks) in NAMED.items()))
        sys.exit()
    if args.named is not None:
        if args.named not in NAMED:
            raise UserError(f"There is no sweep named {args.named!r}. Choose from: {', '.join(NAMED)}.")
        args.scripts, args.envs = args.scripts or NAMED[args.named][0], args.envs or NAMED[args.named][1]
    if args.preset == "auto" and (args.named or args.slurm):  # a login node cannot tell what the jobs will have
        args.preset = "paper" if args.named or args.gpus != 0 else "quick"
    args.seeds = tuple(dict.fromkeys(args.seeds or range(5 if args.named else 1)))
    args.root = expand_path(args.root)
    stray = [name.replace("_", "-") for name in SLURM_ONLY if getattr(args, name) != getattr(Args, name)]
    for wrong, message in (
        (not (args.scripts and args.envs), "Give --scripts and --envs, or --named."),
        (not all(0 <= seed <= 2**31 for seed in args.seeds), f"--seeds must lie between 0 and {2**31}."),
        (args.workers is not None and args.workers < 1, "--workers must be 1 or more."),
        ((args.gpus or 0) < 0 or (args.slurm and (args.gpus or 0) > 1), "--gpus must be 0 or more; on Slurm, 0 or 1."),
        (min(args.cpus, args.mem_gb) < 1, "--cpus and --mem-gb must be 1 or more."),
        (args.minutes < 5, "--minutes must be 5 or more: a job keeps its last two or three for saving."),
        (stray and not args.slurm, f"--{' and --'.join(stray)} would have no effect without --slurm."),
        (args.slurm and not args.dry_run and not shutil.which("sbatch"), "--slurm needs sbatch, which is not here."),
    ):
        if wrong:
            raise UserError(message)
    return args, argv[split + 1 :]


def find_script(entry: str) -> tuple[Path, list[str]]:
    """The file that an entry of --scripts means, and the entry's flags."""
    name, dashes, flags = entry.partition(" --")
    given = expand_path(name.strip())
    for path in given, Path(f"{given}.py"), SCRIPTS.get(str(given).removesuffix(".py"), given):
        if path.suffix == ".py" and path.is_file():
            if not re.search(r"\bparse_args\b", path.read_text(errors="replace")):
                raise UserError(f"{path} has no parse_args(argv), as fovea's scripts and their copies do.")
            try:
                return path.resolve(), shlex.split(dashes + flags)
            except ValueError as error:
                raise UserError(f"Cannot read the flags of {entry!r}: {error}.") from None
    ours = ", ".join(sorted(SCRIPTS))
    raise UserError(f"There is no script {name!r}. Give the path of a .py file, or one of: {ours}.")


def alternatives(flags: list[str]) -> list[list[str]]:
    r"""The values to try for each word, which commas separate. `\,` is a plain comma."""
    words = [part for word in flags for part in (word.split("=", 1) if word.startswith("--") else [word])]
    choices = [[value.replace("\\,", ",") for value in re.split(r"(?<!\\),", word)] for word in words]
    for flag in (value.replace("_", "-") for values in choices for value in values):
        if flag in OURS:
            raise UserError(f"The sweep sets each run's {flag}. Use its own {OURS[flag]}, before the bare --.")
    return choices


def expand(flags: list[str]) -> list[list[str]]:
    """Every choice of one value for each word. An empty value is left out."""
    return [[word for word in chosen if word] for chosen in itertools.product(*alternatives(flags))]


def task_flags(flags: list[str]) -> list[str]:
    """--env-kwargs and its words, without which some ids name no task."""
    first = next((index for index, word in enumerate(flags) if re.fullmatch("--env.kwargs", word)), len(flags))
    return [*flags[first : first + 1], *itertools.takewhile(lambda word: word[:2] != "--", flags[first + 1 :])]


def check_size(args: Args, lines: list[list[str]]) -> None:
    """`lines` are the flags of each script. The runs are counted without being listed."""
    size = len(args.envs) * len(args.seeds) * sum(math.prod(map(len, alternatives(line))) for line in lines)
    if size > MAX_RUNS:
        raise UserError(f"This sweep has {size:,} runs, and the limit is {MAX_RUNS:,}. Give fewer values, or split it.")
    if size > 500 * len(args.seeds):
        print(f"Checking the flags of {size:,} runs.", file=sys.stderr)


def ask_script(script: Path, lines: list[list[str]], use_gpus: bool) -> tuple[list[dict[str, Any]], int]:
    """The settings that the script makes of each command line, and the number of GPUs that it sees."""
    env = {**os.environ, **({} if use_gpus else {"CUDA_VISIBLE_DEVICES": ""})}
    command = [sys.executable, str(HERE / "check_flags.py"), str(script)]
    done = subprocess.run(command, input=json.dumps(lines), env=env, capture_output=True, text=True)
    try:
        reply = json.loads(done.stdout.splitlines()[-1])
    except (IndexError, ValueError):
        raise UserError(f"{script} cannot be loaded: {done.stderr.strip().rpartition(chr(10))[2]}") from None
    for line, answer in zip(lines, reply["answers"], strict=True):
        if isinstance(answer, str):
            raise UserError(f"{script.name} {shlex.join(line)}: {answer}")
        for name in PATHS:
            value = answer.get(name)
            if value and not expand_path(value).exists() and not (name == "expert" and experts.is_importable(value)):
                raise UserError(f"{script.name} {shlex.join(line)}: {value} does not exist.")
    return reply["answers"], reply["gpus"]


def folder_name(settings: dict[str, Any], plain: dict[str, Any], seed: int) -> str:
    """Names what differs from the preset, so that a run keeps its folder however its flags are spelt or ordered."""
    flags = [name for name in settings if name != "data_sha1" and not RESUMABLE.fullmatch(name)]
    changed = sorted(name for name in flags if settings[name] != plain[name])
    values = ("+".join(map(str, value)) if isinstance(value := settings[name], list) else value for name in changed)
    text = "".join(f"_{name}={value}" for name, value in zip(changed, values, strict=True))
    return f"{file_name(settings['env'])}_{settings['preset']}_seed{seed}{file_name(text)}"


def file_name(text: str) -> str:
    safe = re.sub(r"[^A-Za-z0-9_=+.-]", "-", text)[:100]
    return safe if safe == text else f"{safe}_{hashlib.sha1(text.encode()).hexdigest()[:8]}"


def plan(args: Args, flags: list[str]) -> tuple[list[Job], int]:
    """The jobs, a seed at a time so that a table fills evenly, and the number of GPUs here. It writes nothing."""
    variants: dict[Path, list[list[str]]] = {}
    entries = [find_script(entry) for entry in args.scripts]
    check_size(args, [[*own, *flags] for _, own in entries])
    launch.present_data.cache_clear()
    inputs.forget()
    for script, own in entries:
        variants.setdefault(script, []).extend(expand([*own, *flags]))
    if len({script.stem for script in variants}) < len(variants):
        raise UserError("Two of the scripts have the same name, which their results would share. Rename one.")
    jobs: dict[Path, Job] = {}
    for script, choices in variants.items():
        cases = list(
            itertools.product(args.envs, [task_flags(choices[0]), *choices])
        )  # first the preset, to compare with
        lines = [["--env", task, "--preset", args.preset, *chosen] for task, chosen in cases]
        answers, gpus = ask_script(script, lines, args.gpus != 0)
        code = origins.code_fingerprint(script)
        for index, ((_, chosen), settings) in enumerate(zip(cases, answers, strict=True)):
            if index % (len(choices) + 1) == 0:
                plain = settings
                continue
            task, preset = settings["env"], settings["preset"]
            for seed in args.seeds:
                folder = args.root / script.stem / folder_name(settings, plain, seed)
                ours = ["--env", task, "--preset", preset, "--seed", str(seed), "--run-dir", str(folder)]
                job = Job([sys.executable, str(script), *ours, *chosen], folder, {**settings, "seed": seed}, code)
                first = jobs.setdefault(folder, job).settings
                if clash := [name.replace("_", "-") for name in first if first[name] != job.settings[name]]:
                    raise UserError(f"--{clash[0]} does not change training, so its values are one run. Give one.")
    order = {seed: index for index, seed in enumerate(args.seeds)}
    placed = {job.folder: job for job in map(history.placed, jobs.values())}  # two copies of a set may find one run
    return sorted(placed.values(), key=lambda job: order[job.settings["seed"]]), gpus


def slurm_parameters(args: Args) -> dict[str, Any]:
    pairs = (option.partition("=") for option in args.sbatch)
    further = {"requeue": True, **{name: value if equals else True for name, equals, value in pairs}}
    gpu = args.gpus != 0 and not any(name.startswith(("gres", "gpus")) for name in further)
    return {
        "partition": args.partition,
        "time": args.minutes,
        "cpus_per_task": args.cpus,
        "srun_args": [f"--cpus-per-task={args.cpus}"],  # some versions of srun do not inherit it
        "mem": f"{args.mem_gb}G",
        "gpus_per_node": 1 if gpu else None,
        "array_parallelism": args.workers or launch.MAX_ARRAY,
        "additional_parameters": further,
    }


def srun(args: Args) -> list[str]:
    """Runs a short command with a job's resources."""
    job = slurm_parameters(args)
    options = {name: job[name] for name in ("partition", "cpus_per_task", "mem", "gpus_per_node")}
    options |= job["additional_parameters"] | {"time": min(60, args.minutes), "requeue": None}
    words = {f"--{name.replace('_', '-')}": value for name, value in options.items() if value is not None}
    return ["srun", *(name if value is True else f"{name}={value}" for name, value in words.items())]


def look_ahead(args: Args, todo: list[Job], gpus: list[str]) -> None:
    """A paper's table takes thousands of hours, which other data would waste."""
    missing = forecast.missing_data(todo)
    for line in missing:
        print(f"# Missing: {line}", flush=True)
    if missing and args.preset == "paper" and not (args.stand_ins or args.dry_run):
        raise UserError("The scores would not be comparable with the paper's. Download that data, or add --stand-ins.")
    if not args.estimate:
        return
    if args.slurm and not shutil.which("srun"):
        print("# The hours are measured on a node, by srun, which is not here.")
        return
    at_once = args.workers or (None if args.slurm else len(gpus) or 1)
    environ = launch.environment(args.cpus if args.slurm else max(1, cores() // (at_once or 1)))
    if not args.slurm:
        environ["CUDA_VISIBLE_DEVICES"] = gpus[0] if gpus else ""
    for line in forecast.hours(todo, at_once, srun(args) if args.slurm else [], environ):
        print(f"# {line}", flush=True)


def main(argv: list[str]) -> int:
    args, flags = parse_args(argv)
    jobs, count = plan(args, flags)
    queued = launch.queued(left := [job for job in jobs if not job.finished()])
    todo = [job for job in left if job not in queued]
    counts = f"{len(jobs) - len(left)} finished, {len(queued)} queued on Slurm, {len(todo)} to run"
    print(f"# {len(jobs)} runs in {args.root}: {counts}", flush=True)
    for job in jobs:
        if doubt := history.doubt(job):
            print(f"warning: {job.folder} {doubt}. A new --root starts anew.", file=sys.stderr)
    gpus = [] if args.slurm else launch.visible_gpus(count)
    if (args.gpus or 0) > len(gpus) and not (args.slurm or args.dry_run):
        raise UserError(f"--gpus {args.gpus} is more than the {len(gpus)} that are visible here.")
    gpus = gpus[: args.gpus]
    if args.named and todo:
        look_ahead(args, todo, gpus)
    if args.dry_run:
        for job in todo:
            print(shlex.join(job.next_command()))
        return 0

    failed: list[Job] = []
    stopped = False
    if not args.slurm:
        failed, stopped = launch.run_here(todo, min(args.workers or len(gpus) or 1, len(jobs)), gpus)
    else:
        if todo:
            launch.submit(todo, args.root / "slurm", slurm_parameters(args))
        if left and not args.wait:
            return 0
        if left:
            print("Waiting. Ctrl-C leaves the jobs in the queue.", flush=True)
        launch.wait_for(left)
        failed = [job for job in left if not job.finished()]

    print(f"\n{sum(job.finished() for job in jobs)} of {len(jobs)} runs are finished; {len(failed)} failed.")
    for job in failed:
        slurm_log = f" and {args.root / 'slurm' / f'{job.slurm_id()}_0_log.out'}" if args.slurm else ""
        print(f"  see {job.folder / LOG}{slurm_log}")
    if stopped:
        raise KeyboardInterrupt
    if args.named and (finished := [job for job in jobs if job.finished()]):
        print(f"\n{papers.write_report(args.named, finished, args.root)}")
        print(f"Wrote {args.root / args.named}.md, .tex and .csv.")
    return 1 if failed else 0


def cli(argv: list[str]) -> int:
    try:
        return main(argv)
    except KeyboardInterrupt:
        print("Stopped. Run the same command to continue.", file=sys.stderr)
        return STOPPED
