"""A script's settings: its command line, over its preset, over its defaults."""

import ast
import fnmatch
import hashlib
import json
import re
import sys
import types
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import tyro

from envs import files, gpu
from envs.errors import UserError
from envs.tasks import find_task

Settings = dict[str, Any]
# What may change when a run resumes. Of a path, what it leads to counts instead, among the run's inputs.
FREE = re.compile(
    "format|presets|origin|device|compile|track|checkpoint_every|eval_every|eval_short_episodes|eval_modes"
    "|eval_episodes|run_dir|overlay_dir|video_dir|expert|segmenter"
)
SLOW_IMPORT = re.compile(r"(import|from) (torch|tensordict)\b")


def preset_for(device: str) -> str:
    return "quick" if device == "cpu" else "paper"


def task_name(env: str | None) -> Any:
    """A run on demonstrations may have no task."""
    return None if env is None else find_task(env).name


def file_name(text: str) -> str:
    return re.sub("[:/]", "-", text)


@dataclass
class Script:
    """What is known of a script without running it."""

    path: str | Path
    kind: Any  # its Args
    presets: dict[str, Settings]
    free: re.Pattern[str] = FREE

    def __post_init__(self) -> None:
        self.source = Path(self.path).read_bytes()  # as it was imported: the file may be edited before a run begins

    @property
    def name(self) -> str:
        """A copy of a script reports under its own name."""
        return Path(self.path).stem

    @property
    def presets_hash(self) -> str:
        return hashlib.sha1(repr(self.presets).encode()).hexdigest()[:8]

    def preset(self, name: str, task: str) -> Any:
        """The defaults, under every row of the table whose pattern matches "preset task", from the top down."""
        values = {"camera": find_task(task).camera} if hasattr(self.kind, "camera") else {}
        for pattern, row in self.presets.items():
            if fnmatch.fnmatch(f"{name} {task}", pattern):
                values |= row
        args = self.kind(**{**values, "env": task, "preset": name})
        if getattr(args, "eval_modes", None) and ":" in task:  # a user's own task may lack the benchmark's modes
            args.eval_modes = tuple(mode for mode in args.eval_modes if mode in find_task(task).all_modes())
        return args

    def settings(self, config: Settings) -> Settings:
        """What decides a run's result. Defaults are left out, so that a flag added later disowns no earlier run."""
        deciding = json.loads(json.dumps({name: config[name] for name in config if not self.free.fullmatch(name)}))
        if deciding.get("camera") == "0" and ":" not in config["env"]:  # the view of every run before there was a flag
            del deciding["camera"]
        defaults = json.loads(json.dumps({name: getattr(self.kind, name, None) for name in deciding}))
        return {name: value for name, value in deciding.items() if value != defaults[name]}

    def has_flags_of(self, config: Settings, args: Any) -> bool:
        """Whether a stored run has these settings, whatever it learnt from."""
        own = asdict(args)
        return self.settings({name: config[name] for name in own if name in config}) == self.settings(own)

    def help_values(self) -> Any:
        """What `--help` shows: the preset that the rest of the command line would get on this machine."""
        rest = [word for word in sys.argv[1:] if word not in ("-h", "--help")]
        given, _ = tyro.cli(self.kind, args=rest, return_unknown_args=True)
        try:
            name = preset_for(gpu.choose_device(given.device)) if given.preset == "auto" else given.preset
            return self.preset(name, task_name(given.env))
        except UserError as error:
            sys.exit(f"error: {error}")

    def parse(self, argv: list[str] | None) -> Any:
        given = tyro.cli(self.kind, args=argv)
        device = gpu.choose_device(given.device)
        task = task_name(given.env)

        def under(preset: str) -> Any:
            defaults = replace(self.preset(preset, task), **self.earlier_preset(given.run_dir, task, preset))
            return replace(tyro.cli(self.kind, args=argv, default=defaults), env=task, preset=preset, device=device)

        if given.preset != "auto":
            return under(given.preset)
        if stored := stored_config(given.run_dir):
            return under(stored["preset"] if stored["env"] == task else preset_for(device))
        args = under(preset_for(device))
        if given.run_dir or self.begun(args):
            return args
        # A run that moves between a GPU and the CPU keeps the preset that "auto" chose where it began.
        moved = under("paper" if device == "cpu" else "quick")
        for config in self.begun(moved):
            if preset_for(config.get("origin", config)["device"]) == moved.preset:
                print(f"This run began as {moved.preset} on another device. For a new one, add --preset {args.preset}.")
                return moved
        return args

    def folder_stem(self, args: Any) -> str:
        """How the name of a default folder begins."""
        task = "" if self.free.fullmatch("env") else f"{args.env}_"
        return file_name(f"{task}{args.preset}_seed{args.seed}_")

    def begun(self, args: Any) -> list[Settings]:
        """The runs in default folders that have these settings."""
        configs = (stored_config(folder) for folder in Path("runs", self.name).glob(f"{self.folder_stem(args)}*"))
        paths = {name: getattr(args, name, None) for name in ("expert", "segmenter", "overlay_dir", "data")}
        alike = (config for config in configs if config and self.has_flags_of(config, args))
        return [config for config in alike if all(config.get(name) == path for name, path in paths.items())]

    def earlier_preset(self, run_dir: str | None, env: str, preset: str) -> Settings:
        """A run that began when the presets were different keeps the settings that it began with."""
        old = stored_config(run_dir)
        if (old.get("env"), old.get("preset")) != (env, preset) or not _path(run_dir, "checkpoint.pt").exists():
            return {}
        kept = {}
        if old.get("presets") != self.presets_hash:
            print(f"The presets have changed since {run_dir} began. It keeps its own settings.")
            defaults = asdict(self.kind())
            kept = {name: old.get(name, defaults[name]) for name in defaults if not self.free.fullmatch(name)}
        if hasattr(self.kind, "camera") and find_task(env).camera and old.get("camera", "0") == "0":
            kept["camera"] = "0"
        return {name: tuple(value) if isinstance(value, list) else value for name, value in kept.items()}


def _path(folder: str | Path | None, name: str) -> Path:
    return Path(folder or "").expanduser() / name


def stored_config(folder: str | Path | None) -> Settings:
    """The settings of the run that a folder holds, or nothing if fovea wrote no config.json there."""
    file = _path(folder, "config.json")
    try:
        config = json.loads(file.read_bytes()) if folder else {}
    except (OSError, ValueError):
        return {}
    ours = isinstance(config, dict) and {"format", "algo", "env", "preset"} <= set(config)
    return files.check_format(file, config) if ours else {}


def read_head(path: str | Path) -> Script:
    """Runs a script only as far as its PRESETS, and without torch."""
    module = sys.modules["opening"] = types.ModuleType("opening")  # dataclasses look their module up
    try:
        tree = ast.parse(Path(path).read_bytes())
        last = [ast.unparse(statement).startswith("PRESETS") for statement in tree.body].index(True)
        tree.body = [statement for statement in tree.body[: last + 1] if not SLOW_IMPORT.match(ast.unparse(statement))]
        exec(compile(tree, path, "exec"), vars(module))
        return Script(path, module.Args, module.PRESETS)
    except Exception as error:  # it may be the user's code
        raise UserError(f"Cannot read Args and PRESETS from {path} ({type(error).__name__}: {error}).") from None
