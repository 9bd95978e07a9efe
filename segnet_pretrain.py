"""The DMC Image Set, and the small SegNet that DDA and D3A take their masks from.

"Focus on Primary: Differential Diverse Data Augmentation for Generalization in Visual Reinforcement Learning",
anonymous, section 4.2 and Appendix E. The network is SegNet (Badrinarayanan et al., 2017).

Frames are drawn from ten tasks under random actions. Each is labelled by colour alone: its two most distant colours
are the centres of two clusters, and the smaller cluster is primary. The least plausible labels are dropped, and half
of the rest train an encoder and decoder of seven layers each, joined only by the encoder's pooling indices. The other
half scores it, against those labels and against the simulator's own segmentation.

    python segnet_pretrain.py
    python segnet_pretrain.py --env fish_swim --labels simulator      # a further task, which colour cannot separate

Labels `color_labels`. Filter `plausible`. Loss `segmentation_loss`. Run the same command again to resume.
"""

import contextlib
import copy
import ctypes
import fnmatch
import hashlib
import importlib.metadata
import importlib.util
import io
import itertools
import json
import math
import os
import re
import shutil
import signal
import sys
import threading
import time
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

import tyro

IMAGE_SET = ("cartpole_swingup", "ball_in_cup_catch", "finger_spin", "hopper_stand", "pendulum_swingup", "walker_walk",
             "acrobot_swingup", "cheetah_run", "reacher_easy", "humanoid_run")  # fmt: skip


@dataclass
class Args:
    """SegNet pre-training. The defaults shown are the paper preset's; a flag overrides any preset."""

    env: str = "walker_walk"  # the task that the segmenter is for; it joins --tasks if they lack its domain
    tasks: tuple[str, ...] = IMAGE_SET  # the tasks of the image set
    seed: int = 0  # seeds the images, the split and the network
    preset: Literal["auto", "paper", "quick", "smoke"] = "auto"  # auto: paper on a GPU, quick without one
    device: str = "auto"  # cpu, cuda or cuda:N
    run_dir: str | None = None  # the run's folder; by default under runs/, named for the settings
    labels: Literal["color", "simulator"] = "color"  # what the network is trained on
    images: int = 100  # drawn from each task
    keep: float = 0.77  # the share of them that passes the filter
    total_steps: int = 10_000  # updates
    batch_size: int = 16  # images to an update
    crop: int = 64  # side of the random crops that are trained on
    lr: float = 3e-3  # Adam's learning rate at first; it falls along a cosine
    channels: int = 32  # width of the first group of layers; the others have 1.5 and 2 times that
    checkpoint_every: int = 500  # updates between checkpoints


# Every row whose pattern matches "preset task" applies, from the top down.
PRESETS: dict[str, dict[str, Any]] = {
    "quick *": dict(total_steps=2000, batch_size=8, crop=40, lr=1e-2, channels=16),
    "smoke *": dict(
        tasks=("cartpole_swingup",), images=6, total_steps=30, batch_size=4, channels=8, checkpoint_every=12
    ),
    "* rmdb_*": dict(tasks=("rmdb_reach", "rmdb_push", "rmdb_pegbox", "rmdb_hammer")),
    "* dogb_drawer": dict(tasks=("dogb_drawer",)),
    "* dogb_drawer_isaac": dict(tasks=("dogb_drawer_isaac",)),
}
MAY_BE_ZERO = {"seed"}
AT_MOST_ONE = {"keep"}

if __name__ == "__main__" and {"-h", "--help"} & set(sys.argv):
    tyro.cli(Args)  # answers before the seconds that the imports below take

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from filelock import FileLock, Timeout
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

import envs
from envs import UserError

# -------------------------------------------------- Augmentations --------------------------------------------------


def to_unit(pixels: Tensor) -> Tensor:
    return pixels.to(torch.float32, copy=True).div_(255)


def random_crops(frames: Tensor, labels: Tensor, side: int) -> tuple[Tensor, Tensor]:
    """(B, 3, H, W) and (B, H, W), cut alike. Robots are small, so half the crops are made to hold a primary pixel."""
    batch, size = len(labels), labels.shape[-1]
    weights = labels.flatten(1) * (torch.rand(batch, 1) < 0.5) + 1e-6
    anchor = torch.stack(torch.unravel_index(torch.multinomial(weights, 1)[:, 0], (size, size)), dim=1)
    corner = (anchor - torch.randint(side, (batch, 2))).clamp(0, size - side)
    rows, columns = (corner[..., None] + torch.arange(side)).unbind(1)
    window = torch.arange(batch)[:, None, None], rows[:, :, None], columns[:, None, :]
    return frames.permute(0, 2, 3, 1)[window].permute(0, 3, 1, 2), labels[window]


# ---------------------------------------------------- Networks ----------------------------------------------------


def conv_group(*widths: int) -> nn.Sequential:
    layers = list[nn.Module]()
    for inputs, outputs in itertools.pairwise(widths):
        layers += [nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers)


class SegNet(nn.Module):
    """Seven convolutions down and seven up, in groups of 2, 2 and 3: 84 px cannot be halved seven times."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        a, b, c = channels, 3 * channels // 2, 2 * channels
        self.encoder = nn.ModuleList([conv_group(3, a, a), conv_group(a, b, b), conv_group(b, c, c, c)])
        self.decoder = nn.ModuleList([conv_group(c, c, c, b), conv_group(b, b, a), conv_group(a, a, a)])
        self.classifier = nn.Conv2d(a, 2, 1)

    def logits(self, frames: Tensor) -> Tensor:  # uint8 (B, 3, H, W) -> (B, 2, H, W)
        x, poolings = to_unit(frames), []
        for group in self.encoder:
            size = x.shape[2:]
            x, indices = F.max_pool2d(group(x), 2, return_indices=True)
            poolings.append((indices, size))
        for group, (indices, size) in zip(self.decoder, reversed(poolings), strict=True):
            x = group(F.max_unpool2d(x, indices, (2, 2), output_size=size))
        return self.classifier(x)

    def forward(self, frames: Tensor) -> Tensor:
        """bool (B, H, W), true on primary pixels."""
        background, primary = self.logits(frames).unbind(1)
        return primary > background


# --------------------------------------------------- The method ---------------------------------------------------


def color_labels(frame: Tensor) -> Tensor:
    """Appendix E: each pixel joins the nearer of the two most distant colours, and the smaller cluster is primary."""
    pixels = frame.flatten(1).T.float()
    colors = torch.from_numpy(np.unique(pixels.numpy(), axis=0))
    centres = colors[list(divmod(int(torch.cdist(colors, colors).argmax()), len(colors)))]
    to_first, to_second = (pixels[:, None] - centres).square().sum(dim=2).T
    cluster = (to_second < to_first).view(frame.shape[1:])
    return cluster if 2 * cluster.sum() < cluster.numel() else ~cluster


def plausible(labels: Tensor, count: int) -> Tensor:
    """The filter, which the paper leaves unstated: the images of a task whose primary area is nearest the median.

    Clustering fails by taking in the sky or by losing the robot, and either changes that area several times over.
    """
    area = labels.sum(dim=(1, 2)).clamp(min=1).log()
    return (area - area.median()).abs().argsort(stable=True)[:count]


def segmentation_loss(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits, labels.long())


def iou(masks: Tensor, truths: Tensor) -> float:
    """Foreground intersection over union, with the pixels of all the images pooled."""
    return float((masks & truths).sum() / (masks | truths).sum().clamp(min=1))


def to_device(network: nn.Module, device: str) -> None:
    network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]  # the faster layout


def adam(network: nn.Module, lr: float, beta1: float = 0.9) -> torch.optim.Adam:
    return torch.optim.Adam(network.parameters(), lr, betas=(beta1, 0.999), fused=True)


def descend(optimizer: torch.optim.Optimizer, loss: Tensor, *others: torch.optim.Optimizer) -> None:
    """One gradient step. Gradients are computed for the optimisers' own parameters and no others."""
    for each in optimizer, *others:
        each.zero_grad()
    loss.backward(inputs=[parameter for each in (optimizer, *others) for parameter in each.param_groups[0]["params"]])
    for each in optimizer, *others:
        each.step()


def cosine_decay(optimizer: torch.optim.Optimizer, lr: float, progress: float) -> None:
    optimizer.param_groups[0]["lr"] = lr * (1 + math.cos(math.pi * progress)) / 2


# -------------------------------------------------- The image set --------------------------------------------------


def draw_frames(task: str, count: int, seed: int) -> tuple[Tensor, Tensor]:
    """Frames under random actions, twenty to an episode, and the simulator's segmentation, if it has one."""
    frames, truths, ends = list[np.ndarray](), [], [False]
    repeat = 25 if envs.find_task(task).benchmark in ("DMC-GB", "DOGB") else 2
    with envs.make_env(task, seed=seed, action_repeat=repeat, frame_stack=1) as env:
        segment = getattr(env.unwrapped, "segment", lambda: np.full(frames[0].shape[1:], False))
        for index in range(count):
            if index % 20 and not any(ends):
                obs, _, *ends, _ = env.step(env.action_space.sample())
            else:
                obs, ends = env.reset()[0], [False]
            frames.append(obs["pixels"])
            truths.append(segment())
    return torch.from_numpy(np.stack(frames)), torch.from_numpy(np.stack(truths))


def build_image_set(tasks: list[str], args: Args) -> dict[str, Tensor]:
    """Each task's kept images in a random order. The even ones train and the odd ones test."""
    parts, generator = [], torch.Generator().manual_seed(args.seed)
    for index, task in enumerate(tqdm(tasks, "image set", unit="task")):
        frames, truths = draw_frames(task, args.images, args.seed)
        if args.labels == "simulator" and not truths.any():
            raise UserError(f"{task} has no segmentation. Give it a segment() method, or use --labels color.")
        labels = truths if args.labels == "simulator" else torch.stack([color_labels(frame) for frame in frames])
        kept = plausible(labels, round(args.keep * args.images))
        kept = kept[torch.randperm(len(kept), generator=generator)]
        parts.append((frames[kept], labels[kept], truths[kept], torch.full((len(kept),), index)))
    return dict(zip(("frames", "labels", "truths", "tasks"), map(torch.cat, zip(*parts, strict=True)), strict=True))


def choose_tasks(args: Args) -> list[str]:
    tasks = list(dict.fromkeys(envs.find_task(task).name for task in args.tasks))
    tasks += [] if args.env.split("_")[0] in {task.split("_")[0] for task in tasks} else [args.env]
    size = envs.find_task(args.env).image_size
    if others := [task for task in tasks if envs.find_task(task).image_size != size]:
        raise UserError(f"{others[0]} does not have {size} px frames, as {args.env} has. Change --tasks or --env.")
    if round(args.keep * args.images) < 2 or not 8 <= args.crop <= size or args.batch_size < 2:
        raise UserError(
            f"Keep 2 or more --images a task, and give a --crop from 8 to {size} and a --batch-size above 1."
        )
    return tasks


# ------------------------------------------ Evaluation, checkpoint, export ------------------------------------------

ALGO = Path(__file__).stem  # a copy of this file reports under its own name
FORMAT = 1  # of every file that a run stores
LIBRARIES = ("torch", "numpy", "mujoco", "dm_control", "gymnasium")
# Settings that may change when a run resumes. Of a path, what it leads to counts instead, among the run's inputs.
FREE = re.compile("format|presets|device|compile|checkpoint_every|eval_.*|.*_dir|expert|segmenter")
PRESETS_HASH = hashlib.sha1(repr(PRESETS).encode()).hexdigest()[:8]
STOP = threading.Event()  # set by SIGTERM and Ctrl-C while training


def earlier_preset(run_dir: str | None, env: str, preset: str) -> dict[str, Any]:
    """A run that began when the presets were different keeps the settings that it began with."""
    folder = Path(run_dir or "").expanduser()
    old = read_file(folder / "config.json") if run_dir and (folder / "checkpoint.pt").exists() else {}
    if (old.get("env"), old.get("preset")) != (env, preset) or old.get("presets") == PRESETS_HASH:
        return {}
    print(f"The presets have changed since {folder} began. It keeps its own settings.")
    kept = {name: old.get(name, default) for name, default in asdict(Args()).items() if not FREE.fullmatch(name)}
    return {name: tuple(value) if isinstance(value, list) else value for name, value in kept.items()}


def parse_args(argv: list[str] | None = None) -> Args:
    """The command line over the preset over the defaults, checked."""
    given = tyro.cli(Args, args=argv)
    device = given.device if given.device != "auto" else "cuda" if torch.cuda.is_available() else "cpu"
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if device not in (devices := ["cpu", *(["cuda", *gpus] if gpus else [])]):
        raise UserError(f"--device {device} is not available here. Use one of: {', '.join(devices)}.")
    preset = given.preset if given.preset != "auto" else "quick" if device == "cpu" else "paper"
    task = envs.find_task(given.env)
    rows = [row for pattern, row in PRESETS.items() if fnmatch.fnmatch(f"{preset} {task.name}", pattern)]
    rows.append(earlier_preset(given.run_dir, task.name, preset))
    args = tyro.cli(Args, args=argv, default=Args(**{name: value for row in rows for name, value in row.items()}))
    args.env, args.preset, args.device = task.name, preset, device
    for name, value in asdict(args).items():
        top, zero = 1 if name in AT_MOST_ONE else 2**31, name in MAY_BE_ZERO
        if value in ((), ""):
            raise UserError(f"--{name.replace('_', '-')} is empty. Give it a value, or leave it out.")
        if type(value) in (int, float) and not (0 < value <= top or (zero and value == 0)):
            wanted = f"{'0 or more' if zero else 'above 0'}, and at most {top}"
            raise UserError(f"--{name.replace('_', '-')} cannot be {value}. Give a number that is {wanted}.")
    return args


def prepare_torch(seed: int) -> None:
    torch.manual_seed(seed)
    torch.set_flush_denormal(True)  # the Adam moments of idle units decay into them, and they are slow
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.benchmark = True
    with contextlib.suppress(OSError):  # glibc only: keep freed memory, or page faults double an update's time
        ctypes.CDLL("libc.so.6").mallopt(-4, 0)  # M_MMAP_MAX
        ctypes.CDLL("libc.so.6").mallopt(-1, 2**31 - 1)  # M_TRIM_THRESHOLD


def write_file(path: Path, content: dict[str, Any] | bytes) -> None:
    """All or nothing: a kill or a full disk leaves the earlier file as it was."""
    partial = path.with_name("partial.tmp")
    try:
        with partial.open("wb") as file:
            if path.suffix == ".pt":
                torch.save(content, file)
            else:
                file.write(content if isinstance(content, bytes) else json.dumps(content, indent=1).encode())
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, RuntimeError) as error:  # torch reports a failed write as a RuntimeError
        partial.unlink(missing_ok=True)
        raise UserError(f"Could not write {path}. If the disk is full, free some space and run again.") from error


def read_file(path: Path) -> dict[str, Any]:
    """A checkpoint, a JSON file, or an exported program with its description. The program is under "program"."""
    try:
        if path.suffix == ".pt2":
            zipfile.ZipFile(path).close()  # torch would log a traceback for a truncated file
            extra = {"fovea.json": ""}
            program = torch.export.load(path, extra_files=extra)
            content = {**json.loads(extra["fovea.json"]), "program": program}
        elif path.suffix == ".pt":
            content = torch.load(path, "cpu", weights_only=True)
        else:
            content = json.loads(path.read_text())
        newer = content["format"] > FORMAT
    except Exception as error:  # each reader has its own ways to fail
        raise UserError(f"{path} is missing, damaged or not from fovea. Restore it, or train it anew.") from error
    if newer:
        raise UserError(f"{path} has format {content['format']} and this script reads {FORMAT}. Upgrade fovea.")
    return content


@contextlib.contextmanager
def on_stop_signals(action: Callable[[], None]) -> Iterator[None]:
    before = {number: signal.signal(number, lambda *_: action()) for number in (signal.SIGTERM, signal.SIGINT)}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


class Run:
    """A run's folder: its lock, settings, checkpoint and curves. `inputs` says what it learns from besides `args`."""

    def __init__(self, args: Args, parts: dict[str, Any], replay: Any = None, **inputs: Any) -> None:
        self.args, self.parts, self.replay, self.inputs = args, parts, replay, {"algo": ALGO, **inputs}
        self.step, self.updates, self.seconds, self.logged, self.latest = 0, 0, 0.0, 0, dict[str, int]()
        config = {"format": FORMAT, "presets": PRESETS_HASH, **self.inputs, **asdict(args)}
        settings = self.settings(config)
        digest = hashlib.sha1(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:8]
        name = re.sub("[:/]", "-", f"{args.env}_{args.preset}_seed{args.seed}_{digest}")
        self.dir = Path(args.run_dir or f"runs/{ALGO}/{name}").expanduser()
        try:
            self.dir.mkdir(parents=True, exist_ok=True)
            self.lock = FileLock(self.dir / ".lock").acquire(timeout=0).lock
        except Timeout:
            raise UserError(f"Another process is using {self.dir}. Wait for it, or choose another --run-dir.") from None
        except OSError as error:
            raise UserError(f"Cannot write to {self.dir} ({error.strerror}). Choose another --run-dir.") from error
        self.results = read_file(self.dir / "results.json") if (self.dir / "results.json").exists() else {}
        if self.results or (self.dir / "checkpoint.pt").exists():
            stored = read_file(self.dir / "config.json")
            old, config["presets"] = self.settings(stored), stored.get("presets")
            if changed := ", ".join(sorted(name for name in old | settings if old.get(name) != settings.get(name))):
                raise UserError(f"{self.dir} holds a run with another {changed}. Choose another --run-dir.")
            self.load()
        else:
            shutil.rmtree(self.dir / "replay", ignore_errors=True)  # of an attempt that left no checkpoint
        write_file(self.dir / "config.json", config)
        self.writer = SummaryWriter(self.dir, purge_step=self.step + 1)  # hides what was logged after the checkpoint
        print(f"{ALGO} on {args.env}: preset {args.preset}, {args.device}, from step {self.step}, in {self.dir}")

    @staticmethod
    def settings(config: dict[str, Any]) -> dict[str, Any]:
        """What decides the result. Defaults are left out, so that a flag added later disowns no earlier run."""
        plain = json.loads(json.dumps({name: v for name, v in config.items() if not FREE.fullmatch(name)}))
        return {name: v for name, v in plain.items() if v != json.loads(json.dumps(getattr(Args, name, None)))}

    def steps(self) -> Iterator[int]:
        """Counts the steps that remain, from 1, saving between them: when it is due, at the end, and on a signal."""
        total, started = self.args.total_steps, time.monotonic() - self.seconds
        self.bar = tqdm(total=total, initial=self.step, unit="step", mininterval=1 if sys.stderr.isatty() else 30)
        with self.bar, on_stop_signals(STOP.set):
            while self.step < total and not STOP.is_set():
                self.step += 1
                yield self.step
                self.seconds = time.monotonic() - started
                self.bar.update()
                if self.step % self.args.checkpoint_every == 0 or self.step == total:
                    self.save()
            if STOP.is_set():
                self.save()
                STOP.clear()
                raise KeyboardInterrupt
        shutil.rmtree(self.dir / "replay", ignore_errors=True)

    def log_update(self, metrics: dict[str, Any]) -> None:
        self.updates += 1
        if self.updates % 50 == 1 and self.step > self.logged:  # seldom, since reading a value waits for the device
            self.logged = self.step
            self.check_finite(metrics)
            for tag, value in {**metrics, **{f"charts/{name}": n for name, n in self.counts().items()}}.items():
                self.writer.add_scalar(tag, value, self.step)

    def log_return(self, name: str, value: Any, success: Any = None) -> None:
        self.writer.add_scalar(f"charts/{name}", value, self.step)
        if success not in (None, []):
            self.writer.add_scalar(f"success/{name}", np.mean(success), self.step)
        self.latest[name] = round(value)
        self.bar.set_postfix({**self.latest, **self.counts()}, refresh=False)

    def counts(self) -> dict[str, int]:
        return {"frames": self.step * getattr(self.args, "action_repeat", 0), "updates": self.updates}

    def check_finite(self, values: dict[str, Any]) -> None:
        for name, value in values.items():
            if not torch.as_tensor(value).isfinite().all():
                raise UserError(f"{name} is NaN at step {self.step}; the last checkpoint stands. Lower --lr.")

    def save(self) -> None:
        self.check_finite(self.parts["networks"].state_dict())
        self.writer.flush()
        state = {name: part.state_dict() for name, part in self.parts.items()}
        state |= {"format": FORMAT, "step": self.step, "updates": self.updates, "seconds": self.seconds}
        state["rng"] = {"cpu": torch.get_rng_state()}
        if self.args.device != "cpu":
            state["rng"]["cuda"] = torch.cuda.get_rng_state(self.args.device)
        if self.replay and self.step < self.args.total_steps:
            state["rows"] = self.replay.save(self.dir / "replay")
        write_file(self.dir / "checkpoint.pt", state)
        if "rows" in state:
            self.replay.prune(self.dir / "replay")

    def load(self) -> None:
        state = read_file(self.dir / "checkpoint.pt")
        self.step, self.updates, self.seconds = state["step"], state["updates"], state["seconds"]
        if "rows" in state:
            self.replay.load(self.dir / "replay", state["rows"])
        for name, part in self.parts.items():
            part.load_state_dict(state[name])
        torch.set_rng_state(state["rng"]["cpu"])
        if self.args.device != "cpu" and "cuda" in state["rng"]:
            torch.cuda.set_rng_state(state["rng"]["cuda"], self.args.device)

    def export(self, name: str, network: nn.Module, example: np.ndarray, **about: Any) -> None:
        """Stores a network for the CPU and any batch size, in a file that torch alone can load."""
        batch = torch.from_numpy(np.stack([example, example]))  # a batch of one would fix the size at one
        network, file = copy.deepcopy(network).cpu().eval().requires_grad_(False), io.BytesIO()
        for parameter in network.parameters():
            parameter.data = parameter.clone(memory_format=torch.contiguous_format)
        program = torch.export.export(network, (batch,), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}])
        about |= {"format": FORMAT, "algo": ALGO, "env": self.args.env}
        torch.export.save(program, file, extra_files={"fovea.json": json.dumps(about)})
        write_file(self.dir / name, file.getvalue())

    def summary(self) -> dict[str, Any]:
        about = {"format": FORMAT, **self.inputs, **{key: getattr(self.args, key) for key in ("env", "seed", "preset")}}
        versions = {name: importlib.metadata.version(name) for name in LIBRARIES}
        return {**about, "steps": self.step, **self.counts(), "seconds": round(self.seconds, 1), "versions": versions}

    def close(self) -> None:
        self.writer.close()
        self.lock.release()


@torch.no_grad()
def score_held_out(run: Run, network: SegNet, test: dict[str, Tensor], tasks: list[str]) -> None:
    """Prints and stores the IoUs, and draws two images a task: frame, label, prediction, simulator."""
    masks = torch.cat([network.eval()(frames.to(run.args.device)).cpu() for frames in test["frames"].split(16)])
    groups = {task: test["tasks"] == index for index, task in enumerate(tasks)} | {"all": test["tasks"] >= 0}
    table: dict[str, dict[str, Any]] = {}
    print(f"\n{'held-out IoU':<20}{'labels':>8}{'simulator':>11}{'images':>8}")
    for name, among in groups.items():
        labels = iou(masks[among], test["labels"][among])
        truths = iou(masks[among], test["truths"][among]) if test["truths"][among].any() else None
        table[name] = {"labels": labels, "simulator": truths, "images": int(among.sum())}
        print(f"{name:<20}{labels:8.3f}{math.nan if truths is None else truths:11.3f}{int(among.sum()):8}")
    if (own := table.get(run.args.env, table["all"])["simulator"]) is not None and own < 0.3:
        print("warning: these masks miss the robot. See examples.png, and try --labels simulator.", file=sys.stderr)
    write_file(run.dir / "results.json", {**run.summary(), "iou": table, "renderer": envs.renderer_of(run.args.env)})

    shown = torch.cat([groups[task].nonzero()[:2, 0] for task in tasks])
    rows = [test["frames"][shown].permute(0, 2, 3, 1).flip(3)]
    rows += [255 * row[shown, :, :, None].expand_as(rows[0]).byte() for row in (test["labels"], masks, test["truths"])]
    cv2.imwrite(str(run.dir / "examples.png"), torch.cat([torch.cat(list(row), dim=1) for row in rows]).numpy())


# ------------------------------------------------------ Main ------------------------------------------------------


def main(args: Args) -> None:
    tasks = choose_tasks(args)
    prepare_torch(args.seed)
    envs.renderer_of(args.env)
    network = SegNet(args.channels)
    to_device(network, args.device)
    optimizer = adam(network, args.lr)
    run = Run(args, {"networks": network, "optimizer": optimizer})
    if run.step == 0:
        write_file(run.dir / "image_set.pt", {"format": FORMAT, "images": build_image_set(tasks, args)})
    images = read_file(run.dir / "image_set.pt")["images"]
    train, test = ({name: column[half::2] for name, column in images.items()} for half in (0, 1))

    for step in run.steps():
        drawn = torch.randint(len(train["frames"]), (args.batch_size,))
        frames, labels = random_crops(train["frames"][drawn], train["labels"][drawn], args.crop)
        cosine_decay(optimizer, args.lr, step / args.total_steps)
        loss = segmentation_loss(network.logits(frames.to(args.device)), labels.to(args.device))
        descend(optimizer, loss)
        run.log_update({"losses/cross_entropy": loss})

    example = test["frames"][0].numpy()
    run.export("segmenter.pt2", network, example, input="frame", size=example.shape[-1], tasks=tasks)
    score_held_out(run, network, test, tasks)
    run.close()


if __name__ == "__main__":
    try:
        main(parse_args())
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        print("Stopped. Run the same command to continue.", file=sys.stderr)
        sys.exit(130)
