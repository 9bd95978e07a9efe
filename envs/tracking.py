"""`--track`: copies a run's settings and TensorBoard curves to Weights & Biases."""

import importlib.metadata
import os
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

from envs import files
from envs.errors import UserError

RECORD = "wandb.json"  # in a run's folder: the id of its record


def check() -> None:
    """Asks for the distribution, since the `wandb` folder that it leaves behind would pass for the module."""
    try:
        importlib.metadata.version("wandb")
    except importlib.metadata.PackageNotFoundError:
        raise UserError("--track needs Weights & Biases. Run `pip install wandb`, or leave out --track.") from None


def start(folder: Path, config: dict[str, Any]) -> Callable[[], None]:
    """Opens the run's record, or continues it, and returns what closes it. Make the SummaryWriter after this."""
    import wandb

    if not (folder / RECORD).exists():
        files.write_json(folder / RECORD, {"format": files.FORMAT, "id": uuid.uuid4().hex[:16]})
    try:
        record = wandb.init(
            project=os.environ.get("WANDB_PROJECT") or "fovea",
            id=files.read_json(folder / RECORD)["id"],
            resume="allow",
            name=f"{config['algo']}_{folder.resolve().name}",
            config=config,
            dir=os.environ.get("WANDB_DIR") or folder,
            sync_tensorboard=True,
        )
    except wandb.Error as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise UserError(f"--track cannot start: {cause}. Run `wandb login`, or set WANDB_MODE=offline.") from error
    return record.finish
