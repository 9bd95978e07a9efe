"""The DMC Image Set, and the small SegNet that DDA and D3A take their masks from.

"Focus on Primary: Differential Diverse Data Augmentation for Generalization in Visual Reinforcement
Learning", anonymous, section 4.2 and Appendix E. SegNet is by Badrinarayanan et al. (2017).

Frames are drawn from ten tasks under random actions. Each is labelled by colour alone: its two most
distant colours are the centres of two clusters, and the smaller cluster is primary. The least
plausible labels are dropped, and half of the rest train an encoder and a decoder of seven layers
each, joined only by the encoder's pooling indices. The other half scores it.

    python segnet_pretrain.py                                       # run it again to resume
    python segnet_pretrain.py --env fish_swim --labels simulator    # where colour is not enough
"""

import copy
import fnmatch
import hashlib
import itertools
import json
import math
import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from importlib import import_module
from pathlib import Path
from typing import Any, Literal, cast

import numpy as np
import torch
import torch.nn.functional as F
import tyro
from tensordict.nn import CudaGraphModule
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

import envs
from envs import UserError, blaming, files, gpu, machine, origins, panels
from envs.stopping import STOP, exiting, on_signal

IMAGE_SET = ("cartpole_swingup", "ball_in_cup_catch", "finger_spin", "hopper_stand",
             "pendulum_swingup", "walker_walk", "acrobot_swingup", "cheetah_run", "reacher_easy",
             "humanoid_run")  # fmt: skip


@dataclass
class Args:
    """SegNet pre-training. A flag overrides the preset."""

    env: str = "walker_walk"  # the task that it is for, which joins --tasks if they lack its domain
    seed: int = 0  # seeds the images, the split and the network
    preset: Literal["auto", "paper", "quick", "smoke"] = "auto"  # auto: paper on a GPU, else quick
    device: str = "auto"  # cpu, cuda or cuda:N
    run_dir: str | None = None  # the run's folder; by default under runs/, named for the settings

    # The image set
    tasks: tuple[str, ...] = IMAGE_SET  # the tasks that it shows
    labels: Literal["color", "simulator"] = "color"  # what it is trained on; simulator is ours
    images: int = 100  # drawn from each task
    keep: float = 0.77  # the share of them that passes the filter
    image_size: int | None = None  # side of a frame in pixels; by default the task's
    camera: str | None = None  # a camera's name or number, for the domain of --env

    # The training
    total_steps: int = 10_000  # updates
    batch_size: int = 16  # images to an update
    crop: int = 64  # side of the random crops that are trained on
    lr: float = 3e-3  # Adam's learning rate at first; it falls along a cosine
    channels: int = 32  # width of the first group of layers; the others have 1.5 and 2 times that
    checkpoint_every: int = 500  # updates between checkpoints
    track: bool = False  # also log to Weights & Biases


# The defaults above are `paper`. Each row that matches "preset task" applies, from the top down.
PRESETS: dict[str, dict[str, Any]] = {
    "quick *": dict(total_steps=2000, batch_size=8, crop=40, lr=1e-2, channels=16),
    "smoke *": dict(
        tasks=("cartpole_swingup",), images=6, total_steps=30, batch_size=4, channels=8,
        checkpoint_every=12),
    "* rmdb_*": dict(tasks=("rmdb_reach", "rmdb_push", "rmdb_pegbox", "rmdb_hammer")),
    "* dogb_drawer": dict(tasks=("dogb_drawer",)),
    "* dogb_drawer_isaac": dict(tasks=("dogb_drawer_isaac",)),
}  # fmt: skip

Tensors = dict[str, Tensor]

# ------------------------------------------- The method -------------------------------------------


def color_labels(frame: Tensor) -> Tensor:
    """Appendix E: two clusters around the two most distant colours. The smaller is primary."""
    pixels = frame.flatten(1).T.float()
    colors = torch.from_numpy(np.unique(pixels.numpy(), axis=0))
    first, second = divmod(int(torch.cdist(colors, colors).argmax()), len(colors))
    to_first, to_second = (pixels[:, None] - colors[[first, second]]).square().sum(dim=2).T
    cluster = (to_second < to_first).view(frame.shape[1:])
    return cluster if 2 * cluster.sum() < cluster.numel() else ~cluster


def plausible(labels: Tensor, count: int) -> Tensor:
    """The filter, which the paper leaves unstated: the images whose area is nearest the median.

    Clustering fails by taking in the sky or by losing the robot, and either changes the area a lot.
    """
    area = labels.sum(dim=(1, 2)).clamp(min=1).log()
    return (area - area.median()).abs().argsort(stable=True)[:count]


def build_image_set(tasks: list[str], args: Args) -> Tensors:
    """Each task's kept images in a random order. The even ones train and the odd ones test."""
    generator = torch.Generator().manual_seed(args.seed)
    parts = []
    for index, task in enumerate(tqdm(tasks, "image set", unit="task")):
        camera = args.camera if domain(task) == domain(args.env) else None
        view = {"image_size": args.image_size, "camera": camera}
        frames, truths = map(torch.tensor, envs.draw_frames(task, args.images, args.seed, **view))
        if args.labels == "simulator" and not truths.any():
            raise UserError(f"{task} has no segmentation. Give it segment(), or --labels color.")
        labels = truths if args.labels == "simulator" else torch.stack([*map(color_labels, frames)])
        kept = plausible(labels, round(args.keep * args.images))
        kept = kept[torch.randperm(len(kept), generator=generator)]
        part = dict(frames=frames[kept], labels=labels[kept], truths=truths[kept])
        parts.append(part | {"tasks": torch.full((len(kept),), index)})
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


class Segmenter(nn.Module):
    def __init__(self, args: Args) -> None:
        super().__init__()
        self.network = SegNet(args.channels)
        self.to(args.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.optimizer = adam(self.network, args.lr)

    def update(self, batch: Tensors) -> Tensors:
        loss = F.cross_entropy(self.network.logits(batch["frames"]), batch["labels"].long())
        self.optimizer.param_groups[0]["lr"] = batch["lr"]
        descend(self.optimizer, loss)
        return {"cross_entropy": loss.detach()}


def main(args: Args) -> None:
    args = prepare(args)
    tasks = choose_tasks(args)
    agent = Segmenter(args)
    update = graphed(agent.update, args)
    with Run(args) as run:
        run.begin(networks=agent.network, optimizer=agent.optimizer)
        if run.progress["step"] == 0:
            write(run.dir / "image_set.pt", {"images": build_image_set(tasks, args)})
        images = read(run.dir / "image_set.pt")["images"]
        train = {name: column[0::2] for name, column in images.items()}
        test = {name: column[1::2] for name, column in images.items()}

        for step in run.steps():
            run.log_losses(update(sample_batch(train, step, args)))

        network = for_cpu(agent.network)
        run.export(network, test["frames"][[0, 0]], tasks)
        run.report(evaluate(network, test, tasks, run.dir / "examples.png"))


def evaluate(network: nn.Module, test: Tensors, tasks: list[str], picture: Path) -> dict[str, Any]:
    """Each task's IoU against its labels, and against the simulator's segmentation."""
    masks = torch.cat([network(frames) for frames in test["frames"].split(16)])
    groups = {task: test["tasks"] == index for index, task in enumerate(tasks)}
    shown = torch.cat([among.nonzero()[:2, 0] for among in groups.values()])  # two images a task
    rows = [row[shown, None].numpy() for row in (test["labels"], masks, test["truths"])]
    panels.write(picture, [test["frames"][shown].numpy() / 255, *rows])
    table = {}
    for name, among in (groups | {"all": test["tasks"] >= 0}).items():
        truths = test["truths"][among]
        table[name] = {
            "labels": iou(masks[among], test["labels"][among]),
            "simulator": iou(masks[among], truths) if truths.any() else None,
            "images": int(among.sum()),
        }
    return table


def iou(masks: Tensor, truths: Tensor) -> float:
    """Foreground intersection over union, with the pixels of all the images pooled."""
    return float((masks & truths).sum() / (masks | truths).sum().clamp(min=1))


# --------------------------------------- Network and batches --------------------------------------


class SegNet(nn.Module):
    """Seven convolutions down and up, in groups of 2, 2 and 3: 84 cannot be halved seven times."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        a, b, c = channels, 3 * channels // 2, 2 * channels
        down = conv_group(3, a, a), conv_group(a, b, b), conv_group(b, c, c, c)
        up = conv_group(c, c, c, b), conv_group(b, b, a), conv_group(a, a, a)
        self.encoder = nn.ModuleList(down)
        self.decoder = nn.ModuleList(up)
        self.classifier = nn.Conv2d(a, 2, 1)

    def logits(self, frames: Tensor) -> Tensor:  # uint8 (B, 3, H, W) -> (B, 2, H, W)
        x = frames / 255
        poolings = []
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


def conv_group(*widths: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for inputs, outputs in itertools.pairwise(widths):
        conv = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        layers += [conv, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers)


def sample_batch(images: Tensors, step: int, args: Args) -> Tensors:
    drawn = torch.randint(len(images["frames"]), (args.batch_size,))
    frames, labels = random_crops(images["frames"][drawn], images["labels"][drawn], args.crop)
    lr = args.lr * (1 + math.cos(math.pi * step / args.total_steps)) / 2
    batch = {"frames": frames, "labels": labels, "lr": torch.tensor(lr)}
    return {name: tensor.to(args.device) for name, tensor in batch.items()}


def random_crops(frames: Tensor, labels: Tensor, side: int) -> tuple[Tensor, Tensor]:
    """Frames and labels, cut alike. Robots are small, so half the crops are made to hold one."""
    batch, size, _ = labels.shape
    weights = labels.flatten(1) * (torch.rand(batch, 1) < 0.5) + 1e-6
    anchor = torch.unravel_index(torch.multinomial(weights, 1)[:, 0], (size, size))
    corner = (torch.stack(anchor, dim=1) - torch.randint(side, (batch, 2))).clamp(0, size - side)
    rows, columns = (corner[..., None] + torch.arange(side)).unbind(1)
    window = torch.arange(batch)[:, None, None], rows[:, :, None], columns[:, None, :]
    return frames.permute(0, 2, 3, 1)[window].permute(0, 3, 1, 2), labels[window]


# ------------------------ Housekeeping: no part of the method is below here -----------------------

NAME = Path(__file__).stem
CODE = origins.code_fingerprint(__file__)  # without comments and layout
FORMAT = 2  # of the files in a run's folder
FREE = {"device", "track", "checkpoint_every", "run_dir"}  # what may change when a run goes on
RANGES = {  # a flag that is not listed may be any number
    "images channels checkpoint_every": (1, 2**31),
    "total_steps batch_size": (2, 2**31),  # the last step's rate is 0, and batch norm needs two
    "seed": (0, 2**31),
    "keep lr": (1e-9, 1),
}


def domain(task: str) -> str:
    return task.split("_")[0]


def choose_tasks(args: Args) -> list[str]:
    """--tasks, and --env if they lack its domain, once it is clear that they can be learnt from."""
    tasks = list(dict.fromkeys(envs.find_task(task).name for task in args.tasks))
    tasks += [] if domain(args.env) in map(domain, tasks) else [args.env]
    size = args.image_size or envs.find_task(args.env).image_size
    for task in tasks:
        if (args.image_size or envs.find_task(task).image_size) != size:
            raise UserError(f"{task} has other frames than {args.env}. Give --image-size {size}.")
    if round(args.keep * args.images) < 2:
        raise UserError("Keep 2 or more --images a task, one to train on and one to score.")
    if not 8 <= args.crop <= size:
        raise UserError(f"--crop cannot be {args.crop}. Give 8 to {size}.")
    gpu.render_on(args.device)
    envs.make_env(args.env, image_size=args.image_size, camera=args.camera).close()
    return tasks


def adam(network: nn.Module, lr: float, beta1: float = 0.9) -> torch.optim.Optimizer:
    return torch.optim.Adam(network.parameters(), lr, (beta1, 0.999), fused=True, capturable=True)


def descend(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    optimizer.zero_grad()
    loss.backward(inputs=optimizer.param_groups[0]["params"])
    optimizer.step()


def graphed(update: Callable[[Tensors], Tensors], args: Args) -> Callable[[Tensors], Tensors]:
    """A GPU records the fourth call and replays it, so what changes must come in with the batch."""
    return CudaGraphModule(cast(Any, update), warmup=4) if "cuda" in args.device else update


def for_cpu(policy: nn.Module) -> nn.Module:
    policy = copy.deepcopy(policy).eval().requires_grad_(False)
    return policy.to("cpu", memory_format=torch.contiguous_format)  # type: ignore[call-overload]


def write(path: Path, content: dict[str, Any]) -> None:
    with files.replacing(path) as file:  # an earlier file stays until this one is whole
        if path.suffix == ".json":
            file.write(json.dumps({"format": FORMAT, **content}, indent=1).encode())
        else:
            torch.save({"format": FORMAT, **content}, file)


def read(path: Path) -> dict[str, Any]:
    with files.reading(path):
        content = torch.load(path, "cpu") if path.suffix == ".pt" else json.loads(path.read_bytes())
        if (found := content.pop("format")) != FORMAT:
            fix = f"Run `fovea migrate {path.parent}`" if found < FORMAT else "Upgrade fovea"
            raise UserError(f"{path} has format {found}, and this script reads {FORMAT}. {fix}.")
    return content


def stored_config(folder: Path) -> dict[str, Any]:
    names = {file.name for file in folder.glob("[!.]*") if not file.match(f"*{files.DRAFT}")}
    names -= {"log.txt", "sweep.json", "slurm_job"}  # a sweep's
    if names and "config.json" not in names:
        raise UserError(f"{folder} holds files, and no run. Choose another --run-dir.")
    return read(folder / "config.json") if names else {}


class Run(ExitStack):
    """A run's folder, named for the settings and the code that decide a result."""

    def __init__(self, args: Args) -> None:
        super().__init__()
        self.args = args
        self.config = json.loads(json.dumps({"algo": NAME, **asdict(args)}))
        self.progress: dict[str, Any] = {"step": 0, "seconds": 0.0}

    def open(self, args: Args) -> None:
        self.identity = {name: self.config[name] for name in sorted(self.config.keys() - FREE)}
        digest = hashlib.sha1(f"{self.identity}{CODE}".encode()).hexdigest()[:8]
        name = re.sub("[:/]", "-", f"{args.env}_{args.preset}_seed{args.seed}_{digest}")
        self.dir = Path(args.run_dir or f"runs/{NAME}/{name}").expanduser()
        self.checkpoint = self.dir / "checkpoint.pt"
        self.callback(files.lock(self.dir, wait=True).release)  # parallel runs may share one

        stored: dict[str, Any] = {"code": [], "id": os.urandom(8).hex()} | stored_config(self.dir)
        for name, value in self.identity.items():
            if stored.get(name, value) != value:
                raise UserError(f"{self.dir} has another {name}. Choose another --run-dir.")
        edited = stored["code"][-1:] != [CODE]
        if (self.dir / "segmenter.pt2").exists() and (edited or not self.checkpoint.exists()):
            fix = "Choose another --run-dir, or give this one as --segmenter."
            raise UserError(f"{self.dir} holds a segmenter that this script cannot remake. {fix}")
        stored["code"] += [CODE] if edited else []
        self.config = stored | self.config

    def begin(self, **parts: Any) -> None:
        """Loads what it is given from the checkpoint, if there is one."""
        args, self.parts = self.args, parts
        self.open(args)
        if self.checkpoint.exists():
            state = read(self.checkpoint)
            with blaming(f"{self.dir} does not fit {NAME}.py", "Undo the edit, or start anew."):
                for name, part in parts.items():
                    part.load_state_dict(state[name])
            self.progress = state["progress"]
            torch.set_rng_state(state["rng"])
        write(self.dir / "config.json", self.config)
        if args.track:
            about = dict(id=self.config["id"], name=self.dir.name, config=self.config, dir=self.dir)
            about |= dict(project=os.getenv("WANDB_PROJECT", "fovea"), sync_tensorboard=True)
            self.enter_context(import_module("wandb").init(resume="allow", **about))
        step = self.progress["step"]
        print(f"{NAME}: {args.env}, {args.preset}, {args.device}, from step {step}, in {self.dir}")
        self.writer = self.enter_context(SummaryWriter(self.dir, purge_step=step + 1))

    def steps(self) -> Iterator[int]:
        """Counts the remaining updates, and saves when due, at the end and on a signal."""
        progress, total = self.progress, self.args.total_steps
        started = time.monotonic() - progress["seconds"]
        interval = 1 if sys.stderr.isatty() else 30  # a log file gets fewer lines
        bar = tqdm(total=total, initial=progress["step"], unit="update", mininterval=interval)
        with bar, on_signal(STOP.set):
            while progress["step"] < total and not STOP.is_set():
                progress["step"] += 1
                yield progress["step"]
                progress["seconds"] = time.monotonic() - started
                bar.update()
                if progress["step"] % self.args.checkpoint_every == 0:
                    self.save()
            self.save()
        if STOP.is_set():
            STOP.clear()
            raise KeyboardInterrupt

    def log_losses(self, losses: Tensors) -> None:
        if self.progress["step"] % 50 == 1:  # seldom, since it waits for the GPU
            for name, loss in losses.items():
                self.writer.add_scalar(f"losses/{name}", loss, self.progress["step"])

    def save(self) -> None:
        if not all(weight.isfinite().all() for weight in self.parts["networks"].parameters()):
            raise UserError("The weights are not finite; the last checkpoint stands. Lower --lr.")
        state = {name: part.state_dict() for name, part in self.parts.items()}
        self.writer.flush()
        write(self.checkpoint, state | {"progress": self.progress, "rng": torch.get_rng_state()})

    def export(self, network: nn.Module, frames: Tensor, tasks: list[str]) -> None:
        """For any batch size, in a file that torch alone can load."""
        if (self.dir / "segmenter.pt2").exists():  # other runs know it by its content
            return
        shapes = [{0: torch.export.Dim.DYNAMIC}]
        program = torch.export.export(network, (frames,), dynamic_shapes=shapes)
        for node in program.graph.nodes:  # the rest would tie the file to this checkout
            node.meta = {key: node.meta[key] for key in node.meta if key == "val"}
        about = self.identity | dict(format=FORMAT, input="frame", size=frames.shape[-1])
        extra = {"fovea.json": json.dumps(about | {"tasks": tasks})}
        with files.replacing(self.dir / "segmenter.pt2") as file:
            torch.export.save(program, file, extra_files=extra)

    def report(self, table: dict[str, Any]) -> None:
        print(f"\n{'held-out IoU':<20}{'labels':>8}{'simulator':>11}{'images':>8}")
        for name, row in table.items():
            simulator = math.nan if row["simulator"] is None else row["simulator"]
            print(f"{name:<20}{row['labels']:8.3f}{simulator:11.3f}{row['images']:8}")
        results: dict[str, Any] = {"iou": table, "caveats": [], "versions": origins.versions()}
        if (own := table.get(self.args.env, table["all"])["simulator"]) is not None and own < 0.3:
            cause = f"The mask misses the robot: its IoU with it is {own:.2f}"
            results["caveats"] += [f"{cause}. See examples.png, and try --labels simulator."]
            print("caveat:", *results["caveats"])
        results |= {"steps": self.progress["step"], "seconds": self.progress["seconds"]}
        write(self.dir / "results.json", self.config | results)


def prepare(args: Args) -> Args:
    """Before any work: proves the device, and seeds torch."""
    with blaming(f"--device {args.device} does not work", "Run `fovea check`, or use the cpu."):
        if args.device != "cpu":
            torch.cuda.set_device(torch.device(args.device).index or 0)
        torch.ones(1, device=args.device).sum().item()
    with blaming("--track cannot start", "Install wandb and log in, or set WANDB_MODE=offline."):
        if args.track:
            import_module("wandb").login()
    torch.manual_seed(args.seed)
    torch.set_flush_denormal(True)  # Adam's moments of idle units decay into them, and are slow
    machine.keep_freed_memory()
    return args


def parse_args(argv: list[str] | None = None) -> Args:
    """The command line, over the settings of the run in --run-dir, the preset and the defaults."""
    argv = sys.argv[1:] if argv is None else argv
    given = tyro.cli(Args, args=[word for word in argv if word not in ("-h", "--help")])
    stored = stored_config(Path(given.run_dir).expanduser()) if given.run_dir else {}
    best = "cuda" if torch.cuda.device_count() else "cpu"
    device = best if given.device == "auto" else given.device
    usual = stored.get("preset", "quick" if device == "cpu" else "paper")
    preset = usual if given.preset == "auto" else given.preset
    task = envs.find_task(stored.get("env", given.env))

    values = asdict(Args())
    for pattern, row in PRESETS.items():
        if fnmatch.fnmatch(f"{preset} {task.name}", pattern):
            values |= row
    values |= {k: tuple(v) if isinstance(v, list) else v for k, v in stored.items() if k in values}
    args = tyro.cli(Args, args=argv, default=Args(**values))
    check_ranges(args)
    return replace(args, env=envs.find_task(args.env).name, preset=preset, device=device)


def check_ranges(args: Args) -> None:
    ranges = {name: span for names, span in RANGES.items() for name in names.split()}
    for name, (low, high) in ranges.items():
        if not low <= (value := getattr(args, name)) <= high:
            raise UserError(f"--{name.replace('_', '-')} cannot be {value}. Give {low} to {high}.")
    for name, value in asdict(args).items():
        if value in ((), ""):
            raise UserError(f"--{name.replace('_', '-')} is empty. Give it a value.")


if __name__ == "__main__":
    if not torch.cuda.device_count():
        machine.cap_memory()  # or the kernel would end an oversized run without a word
    with exiting():
        main(parse_args())
