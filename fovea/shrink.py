"""Makes a smaller copy of an exported policy, such as the one that comes with the package.

    python -m fovea.shrink RUN/policy.pt2 fovea/policies/walker_walk.pt2

Weights are rounded to float16 but stay float32, so the copy computes as before and its zeros compress.
"""

import io
import json
import zipfile
from pathlib import Path

import torch
import tyro

from envs import files
from fovea import outputs, policy


def shrink(source: Path, target: Path, /) -> None:
    """Writes the policy in `source` to `target`, with rounded weights."""
    target = outputs.prepare(target, flag="TARGET")
    program = policy.program(source)
    for weight in program.parameters():
        weight.data.copy_(weight.half())
    rounded = io.BytesIO()
    torch.export.save(program, rounded, extra_files={"fovea.json": json.dumps(files.read_description(source))})
    with zipfile.ZipFile(rounded) as stored, files.replacing(target) as file, zipfile.ZipFile(file, "w") as deflated:
        for entry in stored.infolist():
            deflated.writestr(entry, stored.read(entry), zipfile.ZIP_DEFLATED)


if __name__ == "__main__":
    tyro.cli(shrink)
