"""Records what a release promises, for tests/test_released.py: its names, its flags, and runs that it left half done.

    git worktree add ../release COMMIT
    python tests/released/freeze.py ../release tests/released/COMMIT

The tests take up every such folder. Never remake one: it stands for the files that users have.
"""

import ast
import contextlib
import dataclasses
import fnmatch
import importlib
import inspect
import io
import json
import os
import re
import runpy
import shutil
import signal
import sys
import tarfile
import tempfile
import typing
from pathlib import Path
from unittest import mock

import cv2
import numpy as np
import torch

SCRIPTS = ("eagle", "drqv2_expert", "svea", "dda", "d3a", "segnet_pretrain")
TOOLS = (
    "benchmark/report.py",
    "benchmark/sweep.py",
    "benchmark/speed.py",
    "benchmark/replay_cost.py",
    "envs/__main__.py",
    "envs/__main__.py preview",
    "envs/__main__.py download",
)
TASK = "cartpole_swingup"

# Each run is stopped at its first checkpoint, which falls inside an episode: at step 12, unless it says otherwise.
STUDENT = "--total-steps 20 --update-every 1 --feature-dim 4 --hidden-dim 16 --mask-channels 2 --eval-modes train"
# A mask's statistics need some 70 updates to settle. By then this replay has wrapped round.
LATER = "--total-steps 92 --checkpoint-every 84 --buffer-size 20 --mask-channels 4 --eval-every 0"
SAC = "--total-steps 20 --feature-dim 4 --hidden-dim 16 --eval-modes train"
RUNS = {
    "expert": "drqv2_expert --hidden-dim 16",
    "expert_quick": "drqv2_expert --hidden-dim 16 --normalize --standardize --action-penalty 0.1 --decay-steps 20",
    "eagle_paper": f"eagle {STUDENT} --no-small-encoder",
    "eagle_redrawing": f"eagle {STUDENT} {LATER} --expert expert --redraw --split-frames --tight-mask --color-prior"
    " --mask-steps 88 --lr-decay --alpha-start 0.9 --alpha-spread 1 --overlay-drift 2"
    " --recolor-share 0.25 --expert-noise 0.4 --episode-steps 9",
    "eagle_keypoints": f"eagle {STUDENT} --keypoints --no-small-encoder --aug both --overlay-dir pictures"
    " --robot-jitter 0.6 --lr-warmup 16 --lam-scale 0.3 --frame-stack 1",
    "eagle_other_flags": f"eagle {STUDENT} {LATER} --split-frames --sharpen-mask --sampled-mask"
    " --lam-warmup 70 --aug conv",
    "svea_dmcgb": f"svea {SAC} --encoder dmcgb --lr 0.0001",
    "svea_glimpse": f"svea {SAC} --encoder glimpse --aug overlay --overlay-dir pictures",
    "dda_fine": f"dda {SAC} --encoder fine --segmenter segmenter/segmenter.pt2 --n-step 3 --layer-norm"
    " --lr-decay --frame-stack 2",
    "d3a_keypoints": f"d3a {SAC} --encoder keypoints --quantile median --stable-steps 0",
    "segmenter": "segnet_pretrain --total-steps 20 --channels 4 --crop 32",
}
FINISHED = f"svea {SAC} --eval-modes train color_hard"
# What the runs learn from, by the folder that it is made in. Those under runs/ are the cache's.
CACHED_EXPERT = f"runs/drqv2_expert/env-{TASK}_preset-smoke_action-repeat-100_seed-0"
CACHED_SEGMENTER = f"runs/segnet_pretrain/env-{TASK}_preset-smoke_seed-0"
INPUTS = {
    CACHED_EXPERT: "drqv2_expert",
    CACHED_SEGMENTER: "segnet_pretrain",
    "expert": "drqv2_expert --seed 1 --hidden-dim 16",
    "segmenter": "segnet_pretrain --labels simulator --images 16 --crop 24 --total-steps 300 --lr 0.02"
    " --checkpoint-every 300",
}


# Names and flags. The tests use `import_module` and `tool_help` too.


def import_module(name):
    """The stage of the Isaac Sim task imports USD, which listing its names does not need."""
    if name != "envs.dogb_isaac_stage":
        return importlib.import_module(name)
    with mock.patch.dict(sys.modules, pxr=mock.MagicMock()):
        return importlib.import_module(name)


def tool_help(root, tool):
    """The flags and the choices that a tool's --help shows."""
    path, *subcommand = tool.split()
    text = io.StringIO()
    argv = mock.patch.object(sys, "argv", [str(root / path), *subcommand, "--help"])
    with argv, contextlib.redirect_stdout(text), contextlib.suppress(SystemExit):
        runpy.run_path(str(root / path), run_name="__main__")
    flags = re.findall(r"(?:^[│| ]{0,2}|, )(--[a-z][\w-]*)", text.getvalue(), re.MULTILINE)
    unwrapped = re.sub(r"[│|\s]", "", text.getvalue())  # a long list of choices takes several lines
    choices = re.findall(r"\w+", " ".join(re.findall(r"\{([\w,]+)\}", unwrapped)))
    return sorted({*flags, *choices} - {"None", "True", "False"})


def parameters(function):
    """As they would follow `lambda`, with `...` for each default."""
    bare = [
        each.replace(annotation=each.empty, default=each.empty if each.default is each.empty else ...)
        for each in inspect.signature(function).parameters.values()
    ]
    return str(inspect.Signature(bare))[1:-1].replace("Ellipsis", "...")


def bound_names(body, modules):
    """The public names that these statements define, or import from one of the project's modules."""
    for node in body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names = [node.name]
        elif isinstance(node, ast.Assign | ast.AnnAssign) and node.value is not None:
            stored = [each for target in getattr(node, "targets", None) or [node.target] for each in ast.walk(target)]
            names = [each.id for each in stored if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store)]
        elif isinstance(node, ast.ImportFrom) and node.module in modules:
            names = [alias.asname or alias.name for alias in node.names]
        else:
            names = []
        yield from ((name, node) for name in names if not name.startswith("_"))


def module_names(name, modules):
    """Each name with its parameters, or with None if it takes none. A dataclass's fields are its parameters."""
    module, found = import_module(name), {}
    for key, node in bound_names(ast.parse(Path(module.__file__).read_text()).body, modules):
        value = getattr(module, key)
        if inspect.ismodule(value):
            continue
        found[key] = None
        if isinstance(node, ast.FunctionDef):
            found[key] = parameters(value)
        if isinstance(node, ast.ClassDef) and not (name in SCRIPTS and key == "Args"):
            if not issubclass(value, Exception):
                found[key] = parameters(value)
            for member, inner in bound_names(node.body, modules):
                if isinstance(inner, ast.FunctionDef) and callable(getattr(value, member)):
                    found[f"{key}.{member}"] = parameters(getattr(value, member))
                elif hasattr(value, member):
                    found[f"{key}.{member}"] = None
    return found


def literals(annotation):
    if typing.get_origin(annotation) is typing.Literal:
        return list(typing.get_args(annotation))
    return [choice for inner in typing.get_args(annotation) for choice in literals(inner)]


def script_args(script):
    fields = dataclasses.fields(import_module(script).Args)
    return {
        "positional": " ".join(field.name for field in fields),
        "defaults": {field.name: field.default for field in fields},
        "choices": {field.name: literals(field.type) for field in fields if literals(field.type)},
    }


def interface(root):
    modules = [*SCRIPTS, "envs"]
    modules += [f"envs.{file.stem}" for file in sorted(root.glob("envs/*.py")) if file.stem != "__init__"]
    modules += [file.stem for file in sorted(root.glob("benchmark/*.py"))]
    return {
        "names": {name: module_names(name, modules) for name in modules},
        "args": {script: script_args(script) for script in SCRIPTS},
        "tools": {tool: tool_help(root, tool) for tool in TOOLS},
    }


# Runs. The tests use `as_flags`, `run`, `sketch`, `actions` and `svea_losses` too.


def as_flags(settings):
    flags = []
    for name, value in settings.items():
        name = name.replace("_", "-")
        if isinstance(value, bool):
            flags.append(f"--{name}" if value else f"--no-{name}")
        else:
            flags += [f"--{name}", *map(str, value if isinstance(value, list | tuple) else [value])]
    return flags


def spelled_out(line):
    """A command line that also gives all that the smoke preset sets, so that retuning the preset leaves it alone."""
    script, *flags = line.split()
    module, start = import_module(script), f"--env {TASK} --preset smoke --device cpu"
    args = module.parse_args([*start.split(), *flags])
    names = {
        name for pattern, row in module.PRESETS.items() if fnmatch.fnmatch(f"smoke {TASK}", pattern) for name in row
    }
    names |= {flag.removeprefix("--").removeprefix("no-").replace("-", "_") for flag in flags if flag.startswith("--")}
    return " ".join([script, start, *as_flags({name: getattr(args, name) for name in sorted(names)})])


def run(command):
    script, *flags = command.split()
    module = import_module(script)
    module.main(module.parse_args(flags))


def run_until_stopped(command):
    """Sends the script SIGTERM at its first checkpoint."""
    owner = import_module(command.split()[0]).Run
    save = owner.save

    def save_and_stop(self):
        save(self)
        signal.raise_signal(signal.SIGTERM)

    # EAGLE's mask starts shut and takes long to open. Without that starting bias, a run this short has one to use.
    open_mask = mock.patch.object(torch.nn.init, "constant_")
    with open_mask, mock.patch.object(owner, "save", save_and_stop), contextlib.suppress(KeyboardInterrupt):
        run(command)


def coarsen(value):
    """Cuts large tensors to two bits of mantissa, to keep the files small. The release goes on from these values."""
    if isinstance(value, dict):
        for inner in value.values():
            coarsen(inner)
    elif isinstance(value, torch.Tensor) and value.dtype == torch.float32 and value.numel() > 2000:
        value.view(torch.int32).bitwise_and_(-(2**21))


def sketch(folder):
    """Eight random projections of a checkpoint's weights for each shape of layer, whatever the layers are called.

    Biases are left out: where a normalisation follows, their gradient is only rounding, which Adam scales up.
    """
    sums = {}
    for weight in torch.load(folder / "checkpoint.pt", weights_only=True)["networks"].values():
        if weight.ndim >= 2:
            shape = "x".join(map(str, weight.shape))
            directions = np.random.RandomState(0).standard_normal((8, weight.numel()))  # a stream that NumPy keeps
            sums[shape] = sums.get(shape, 0) + directions @ weight.double().flatten().numpy()
    return sums


def actions(policy):
    """What an exported policy does on two fixed pictures, with torch alone."""
    pixels = np.random.RandomState(0).randint(256, size=(2, 9, 84, 84)).astype(np.uint8)
    return torch.export.load(policy).module()(torch.from_numpy(pixels)).flatten().tolist()


def svea_losses():
    """What four updates of SVEA report at the paper preset, on seeded batches of four."""
    svea, random = import_module("svea"), np.random.RandomState(0)
    args = svea.parse_args(["--env", "walker_walk", "--preset", "paper", "--device", "cpu"])
    torch.manual_seed(0)
    agent, reports = svea.SAC(84, 6, args), []
    for number in range(4):
        obs, next_obs, strong = torch.from_numpy(random.rand(3, 4, 9, 84, 84)).float()
        batch = {
            "obs": obs,
            "next_obs": next_obs,
            "action": torch.from_numpy(random.uniform(-1, 1, (4, 6))).float(),
            "reward": torch.from_numpy(random.uniform(0, 4, 4)).float(),
            "terminated": torch.tensor([False, False, False, True]),
        }
        metrics = agent.update(batch, strong, number)
        reports.append({name: value.item() for name, value in metrics.items() if name.startswith("losses/")})
    return reports


def without_paths(save):
    """An exported program holds stack traces. Of each file that they name, only the name is stored."""

    def save_program(program, *args, **options):
        for graph in program.graph_module.modules():
            for node in graph.graph.nodes:
                if node.meta.get("stack_trace"):
                    node.meta["stack_trace"] = re.sub(r'File "[^"]*/', 'File "', node.meta["stack_trace"])
        save(program, *args, **options)

    return save_program


def make_inputs():
    for folder, line in INPUTS.items():
        run(f"{spelled_out(line)} --run-dir {folder}")
    Path("pictures").mkdir()
    for index, colors in enumerate(np.random.RandomState(0).randint(256, size=(3, 4, 4, 3)).astype(np.uint8)):
        cv2.imwrite(f"pictures/{index}.png", colors.repeat(24, axis=0).repeat(24, axis=1))


def inputs_of(command):
    script, *flags = command.split()
    folders = [folder for folder in ("expert", "segmenter", "pictures") if any(f.startswith(folder) for f in flags)]
    if script == "eagle" and "expert" not in folders:
        folders.append(CACHED_EXPERT)
    if script in ("dda", "d3a") and "segmenter" not in folders:
        folders.append(CACHED_SEGMENTER)
    return folders


def pack(archive):
    """Packs the working folder, but for TensorBoard's files, which are named for the machine, and the panels."""
    with tarfile.open(archive, "w:xz", preset=9) as tar:
        for file in sorted(Path().rglob("*")):
            if file.is_file() and "tfevents" not in file.name and file.name != "panel.png":
                entry = tarfile.TarInfo(str(file))
                entry.size = file.stat().st_size
                tar.addfile(entry, io.BytesIO(file.read_bytes()))


def freeze_run(line, archive, inputs):
    """Stores a stopped run, and returns where the release takes it from there."""
    command = spelled_out(line)
    for folder in inputs_of(command):
        unused = shutil.ignore_patterns("*.pt", "*.png") if folder == "segmenter" else None  # only its .pt2 is given
        shutil.copytree(inputs / folder, folder, ignore=unused)
    run_until_stopped(command)
    (folder,) = Path("runs", command.split()[0]).iterdir()
    state = torch.load(folder / "checkpoint.pt", weights_only=True)
    coarsen(state)
    torch.save(state, folder / "checkpoint.pt")
    pack(archive)
    before = sketch(folder)
    with contextlib.chdir(shutil.copytree(".", "../continued")):  # the stopped run may still hold its lock
        run(command)
        after, results = sketch(folder), json.loads((folder / "results.json").read_text())
    weights = {
        shape: {"moved": float(np.linalg.norm(after[shape] - before[shape])), "at": " ".join(f"{x:.9g}" for x in at)}
        for shape, at in after.items()
    }
    return {"command": command, "folder": str(folder), "step": state["step"], "weights": weights, "results": results}


def freeze_finished_run(archive):
    command = spelled_out(FINISHED)
    run(command)
    (folder,) = Path("runs", command.split()[0]).iterdir()
    pack(archive)
    return {"command": command, "folder": str(folder), "actions": actions(folder / "policy.pt2")}


@contextlib.contextmanager
def empty_folder():
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "here").mkdir()
        with contextlib.chdir(Path(scratch, "here")):
            yield Path.cwd()


def main(root, out):
    def write(name, content):
        (out / name).write_text(json.dumps({"format": 1, **content}, indent=1) + "\n")

    sys.path[:0] = [str(root), str(root / "benchmark")]
    torch.set_num_threads(1)
    out.mkdir()
    write("interface.json", interface(root))
    with empty_folder() as inputs, mock.patch.object(torch.export, "save", without_paths(torch.export.save)):
        Path("data").mkdir()
        os.environ["FOVEA_DATA"] = str(inputs / "data")  # empty, as in the tests
        make_inputs()
        stopped = {}
        for name, line in RUNS.items():
            with empty_folder():
                stopped[name] = freeze_run(line, out / f"{name}.tar.xz", inputs)
        with empty_folder():
            finished = freeze_finished_run(out / "finished.tar.xz")
    write("runs.json", {"stopped": stopped, "finished": finished, "svea_losses": svea_losses()})


if __name__ == "__main__":
    main(*(Path(path).resolve() for path in sys.argv[1:]))
