"""python -m envs list | preview TASK | download NAME"""

import re
import sys
from pathlib import Path
from typing import Literal

import cv2
import gymnasium as gym
import numpy as np
import tyro

from envs import UserError, data_label, files, find_task, make_env
from envs.data import download, locations
from envs.own.external import VISUAL_MODES
from envs.tasks import MANIPULATION, MODES, suite_tasks


def list_tasks() -> None:
    """Prints the tasks and their modes."""
    for benchmark, modes in MODES.items():
        tasks = [name for name, task in MANIPULATION.items() if task.benchmark == benchmark] or suite_tasks()
        print(f"{benchmark}\nTasks:", *tasks, "\nModes:", *modes, "\n")
    mujoco = [name for name, spec in gym.registry.items() if re.search(r"\.mujoco\.\w+_v5:", str(spec.entry_point))]
    print("Gymnasium\nTasks:", *sorted(mujoco), "\nModes: train", *VISUAL_MODES, "\n")
    fetch = [
        f"Fetch{task}{reward}-v4" for task in ("Reach", "Push", "PickAndPlace", "Slide") for reward in ("", "Dense")
    ]
    print("Fetch\nTasks:", *fetch, "\nModes: train", *VISUAL_MODES, "\n")
    print("Meta-World\nTasks: Meta-World/MT1 --env-kwargs env_name reach-v3, and its 49 others")
    print("Modes: train", *VISUAL_MODES, "\n")
    print("Your own gymnasium environment: module:Id-v0")


def preview(
    task: str,
    /,
    out: Path | None = None,
    modes: tuple[str, ...] = (),
    seed: int = 0,
    video_dir: str | None = None,
    image_size: int | None = None,
    camera: str | None = None,
    env_kwargs: dict[str, str] = {},  # noqa: B006
) -> None:
    """Writes one picture of a task: a column for each mode, and a row for each of two episodes.

    Args:
        task: such as walker_walk.
        out: the PNG file; by default TASK.png.
        modes: by default all of the task's.
        seed: seeds the episodes.
        video_dir: a folder of clips for the video modes.
        image_size: the side of a frame in pixels; by default the task's.
        camera: a name or an index; by default the task's.
        env_kwargs: arguments for a gymnasium environment, as KEY VALUE ...
    """
    found = find_task(task, env_kwargs)
    out = files.writable(locations.expand(out or re.sub("[:/]", "-", f"{found.name}.png")))
    if locations.is_run(out.parent):
        raise UserError(f"{out.parent} belongs to a run. Choose another --out.")
    drawing: dict = {"video_dir": video_dir, "image_size": image_size, "camera": camera}
    columns = []
    for mode in [found.mode(mode) for mode in modes or found.all_modes()]:
        with make_env(found.name, mode, seed, frame_stack=1, **drawing) as env:
            frames = np.concatenate([env.reset()[0]["pixels"] for _ in range(2)], axis=1)
            print(f"{mode}: {data_label(env)}")
            columns.append(_captioned(frames, mode, data_label(env)))
    across = min(len(columns), 7)
    columns += [np.full_like(columns[0], 255)] * (-len(columns) % across)
    sheet = np.vstack([np.hstack(columns[start : start + across]) for start in range(0, len(columns), across)])
    files.write_bytes(out, cv2.imencode(".png", sheet)[1].tobytes())
    print(f"Wrote {out}")


def _captioned(frames: np.ndarray, mode: str, label: str) -> np.ndarray:
    """A BGR column from two frames, uint8 (3, 2 * size, size)."""
    width = max(168, frames.shape[2])
    column = cv2.resize(frames[::-1].transpose(1, 2, 0), (width, 2 * width), interpolation=cv2.INTER_NEAREST)
    column = cv2.copyMakeBorder(column, 38, 2, 1, 1, cv2.BORDER_CONSTANT, value=(255, 255, 255))
    source = re.split(r" \(|;", label)[0] + ("; not DMC-GB" if label.endswith("not DMC-GB") else "")
    for text, baseline, scale in (mode, 16, 0.5), (source, 32, 0.4):
        cv2.putText(column, text, (3, baseline), cv2.FONT_HERSHEY_SIMPLEX, scale, (0, 0, 0), 1, cv2.LINE_AA)
    return column


def download_data(name: Literal["dmcgb", "places365", "davis"], /, url: str | None = None) -> None:
    """Downloads a data set into $FOVEA_DATA.

    Args:
        name: DMC-GB's colours and clips, Places365 for overlays (24 GB), or DAVIS for the distracting modes.
        url: a mirror of the archive, or of DMC-GB's data folder.
    """
    download.download(name, url)


if __name__ == "__main__":
    try:
        commands = {"list": list_tasks, "preview": preview, "download": download_data}
        tyro.extras.subcommand_cli_from_dict(commands, prog="python -m envs")  # type: ignore[arg-type]
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
