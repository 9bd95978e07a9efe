"""A run's folder: which one a command gets, whether it may write there, and the record of what made the run."""

import contextlib
import hashlib
import itertools
import json
import re
import sys
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from envs import files, limits, origins, tracking
from envs.clock import Clock
from envs.data.locations import printable
from envs.data.overlays import Overlays, describe
from envs.errors import UserError
from envs.flags import Script, Settings, stored_config
from envs.stopping import OUT_OF_MEMORY

BASELINES = ("drqv2", "rad", "pad", "soda", "sgqn", "tlda", "vai", "pieg", "sam_expert", "plus_expert")
OUR_SCRIPTS = ("svea", "dda", "d3a", "segnet_pretrain", "eagle_act", *BASELINES)  # that use `Folder`
PRODUCTS = ("results.json", "policy.pt2", "segmenter.pt2", "masker.pt2")
OTHER_FILES = (
    *("config.json", "checkpoint.pt", "replay", "timing.json", "image_set.pt"),
    *("drqv2_expert.pt2", "segnet_pretrain.pt2", "expert.pt2", "mask.pt2"),
    *("panel.png", "examples.png", "masks.png", "*.mp4"),
)
UNKNOWN = "unknown"  # the code or pictures of a run that began before they were recorded


def first_match(plain: Path, suits: Callable[[Settings], bool]) -> Path:
    """Among `plain`, `plain_2` and so on: the folder whose run suits, or else the first that holds no run."""
    for folder in [plain, *sorted(plain.parent.glob(f"{plain.name}_[0-9]*"))]:
        if (config := stored_config(folder)) and suits(config):
            return folder
    numbered = (plain.with_name(f"{plain.name}_{number}") for number in itertools.count(2))
    return next(folder for folder in itertools.chain([plain], numbered) if not stored_config(folder))


def refuse_to_overwrite(folder: Path) -> None:
    """A run writes only where no file of the same name is somebody else's, or could not be made again."""
    if (folder / "checkpoint.pt").exists() and (folder / "config.json").exists():
        return  # it is resumed or refused, and nothing is written before its settings are compared
    names = PRODUCTS if stored_config(folder) else (*PRODUCTS, *OTHER_FILES)
    if found := sorted(file.name for name in names for file in folder.glob(name)):
        score = " To score that policy, use `fovea evaluate`." if "policy.pt2" in found else ""
        cause = f"{folder} holds {', '.join(found[:3])}, which a new run would replace, and no run to resume"
        raise UserError(f"{cause}. Choose another --run-dir.{score}")


class Folder:
    """Holds a run's folder for this process. The scripts' `Run` adds the checkpoint and the curves.

    `inputs` say what the run learns from besides its flags, and are part of its identity. Overlay pictures count by
    their label and by their content.
    """

    writer: Any  # TensorBoard's, which the script makes

    def __init__(self, args: Any, script: Script, inputs: Settings) -> None:
        self.args = args
        self.script = script
        self.step = 0
        self.logged = 0  # the step of the latest point on the losses' curves
        self.latest: dict[str, int] = {}  # the returns that the progress bar shows
        self.updates = 0
        self.seconds = 0.0
        self.caveats: list[str] = []  # sentences that a reader of the scores must see, such as that the expert is weak
        self.inputs = {"algo": script.name, **inputs}
        self.origin: Settings = {"code": [], "device": args.device}
        self.overlays = inputs.get("overlay")
        if isinstance(self.overlays, Overlays):
            self.inputs["overlay"] = self.overlays.label
            self.origin["overlay"] = self.overlays.fingerprint
            self.origin["generator"] = self.overlays.generator
        self.code = origins.source_fingerprint(script.source)
        self.config = {"format": files.FORMAT, "presets": script.presets_hash, **self.inputs, **asdict(args)}
        self.config["origin"] = self.origin
        self.dir = Path(args.run_dir).expanduser() if args.run_dir else self._default_folder()
        if getattr(args, "track", False):
            tracking.check()
        refuse_to_overwrite(self.dir)
        self.lock = files.lock(self.dir)
        self.results = files.read_json(self.dir / "results.json") if (self.dir / "results.json").exists() else {}

    def _default_folder(self) -> Path:
        digest = hashlib.sha1(json.dumps(self.script.settings(self.config), sort_keys=True).encode()).hexdigest()[:8]
        plain = Path("runs", self.script.name, self.script.folder_stem(self.args) + digest)
        folder = first_match(plain, self._continues)
        if folder != plain and not folder.exists():
            changed = ", ".join(self._changes(stored_config(plain))) or "code"
            print(f"{plain} holds a run with another {changed}, so this one starts anew.")
        return folder

    def _continues(self, stored: Settings) -> bool:
        """An upgrade changes our own scripts too, so only in a fork is other code known to be another method."""
        same_code = stored.get("origin", {}).get("code", [])[-1:] in ([], [UNKNOWN], [self.code])
        return not self._changes(stored) and (same_code or self.script.name in OUR_SCRIPTS)

    def _changes(self, stored: Settings) -> list[str]:
        old = self.script.settings(stored)
        new = self.script.settings(self.config)
        changed = {name for name in old | new if old.get(name) != new.get(name)}
        if stored.get("origin", self.origin).get("overlay") not in (UNKNOWN, self.origin.get("overlay")):
            changed.add("overlay")
        return sorted(changed)

    def open(self, load: Callable[[], None], replay_bytes: int = 0) -> None:
        """Calls `load` if there is a run to resume, and then records this attempt in config.json."""
        try:
            if (self.dir / "checkpoint.pt").exists():
                self._resume(load)
            else:
                self.delete_replay()  # of an attempt that left no checkpoint
        except UserError:
            self.lock.release()
            raise
        if self.step < self.args.total_steps and self.origin["code"][-1:] != [self.code]:
            self.origin["code"].append(self.code)
        self.record()
        self.clock = Clock(self.dir / "timing.json", self.seconds)
        args = self.args
        print(f"{self.script.name} on {args.env or 'demonstrations'}: preset {args.preset}, {args.device}", end="")
        print(f", from step {self.step}, in {self.dir}")
        update = f"at least {limits.least_memory(args) / 1e9:.1f} GB for the updates"
        print(f"memory: {replay_bytes / 1e9:.1f} GB for the replay, {update}" if replay_bytes else f"memory: {update}")
        if self.inputs.get("overlay"):
            print(f"overlay pictures: {printable(describe(self.inputs['overlay'], self.origin.get('generator')))}")
        self.warn_of_other_code()
        self._untrack = tracking.start(self.dir, self.config) if getattr(args, "track", False) else None

    def close(self) -> None:
        self.writer.close()
        if self._untrack:
            self._untrack()
        self.lock.release()

    def _resume(self, load: Callable[[], None]) -> None:
        stored = files.read_json(self.dir / "config.json")
        if changed := ", ".join(self._changes(stored)):
            raise UserError(f"{self.dir} holds a run with another {changed}. Choose another --run-dir.")
        if self.results.get("eval") and stored["env"] != self.args.env:  # where the task is no part of the identity
            raise UserError(f"{self.dir} holds scores on {stored['env']}. Add --env {stored['env']}.")
        try:
            load()
        except UserError:
            raise
        except (RuntimeError, KeyError, ValueError) as error:
            if OUT_OF_MEMORY.search(str(error)):
                raise
            cause = f"The checkpoint in {self.dir} does not fit the networks or the replay of {self.script.name}.py"
            raise UserError(f"{cause} as it is now. Choose another --run-dir, or undo the edit.") from error
        unrecorded = {"code": [UNKNOWN], "device": stored["device"], "overlay": self.origin.get("overlay") and UNKNOWN}
        self.origin |= stored.get("origin", unrecorded)
        if isinstance(self.overlays, Overlays) and self.overlays.generator:
            self.origin["generator"] = stored.get("origin", {}).get("generator", 1)
            self.overlays.use_generator(self.origin["generator"])
        self.config["presets"] = stored.get("presets")
        if self.step == self.args.total_steps:  # flags that are younger than a finished run had no part in it
            self.config = {name: value for name, value in self.config.items() if name in stored or name == "origin"}

    def delete_replay(self) -> None:
        """Only the files that a replay writes, and then their folder if that leaves it empty."""
        for file in self.dir.glob("replay/*"):
            if re.fullmatch(r"\d+\.pt|partial\.tmp", file.name):
                file.unlink()
        with contextlib.suppress(OSError):
            (self.dir / "replay").rmdir()

    def warn_of_other_code(self) -> None:
        if self.origin["code"] != [self.code]:
            share = "in part" if self.code in self.origin["code"] else "wholly"
            cause = f"this run was trained {share} by another version of {self.script.name}.py"
            print(f"warning: {cause}. If you edited it, give a new --run-dir to train your edit.", file=sys.stderr)

    def record(self, **origin: str | None) -> None:
        """Writes config.json, with any further fingerprints."""
        self.origin |= origin
        files.write_json(self.dir / "config.json", self.config)

    def progress_bar(self) -> tqdm:
        interval = 1 if sys.stderr.isatty() else 30  # a log file gets fewer lines
        self.bar = tqdm(total=self.args.total_steps, initial=self.step, unit="step", mininterval=interval)
        return self.bar

    def log_return(self, name: str, value: Any, success: Any = None) -> None:
        self.writer.add_scalar(f"charts/{name}", value, self.step)
        if success not in (None, []):
            self.writer.add_scalar(f"success/{name}", np.mean(success), self.step)
        self.latest[name] = round(value)
        self.bar.set_postfix(self.latest | self.counts(), refresh=False)

    def counts(self) -> dict[str, int]:
        return {"frames": self.step * getattr(self.args, "action_repeat", 0), "updates": self.updates}

    def summary(self) -> Settings:
        names = {name: getattr(self.args, name) for name in ("env", "seed", "preset")}
        progress = {"steps": self.step, **self.counts(), "seconds": round(self.seconds, 1)}
        inputs = self.inputs | ({"generator": self.origin["generator"]} if self.origin.get("generator") else {})
        return {"format": files.FORMAT, **inputs, **names, **progress, "versions": origins.versions()}
