"""The control loop for a policy from eagle_act.py. It needs torch and NumPy, and not fovea."""

import collections
import json
import time
from typing import Any

import numpy as np
import torch


def run(robot: Any, file: str, steps: int, hertz: float) -> None:
    stored = {"fovea.json": ""}
    policy = torch.export.load(file, extra_files=stored).module()
    about = json.loads(stored["fovea.json"])
    chunks: collections.deque[np.ndarray] = collections.deque(maxlen=about["chunk"])
    for _ in range(steps):
        due = time.monotonic() + 1 / hertz
        frames = [torch.tensor(robot.frame(name))[None] for name in about["cameras"]]  # uint8 RGB
        joints = torch.tensor(robot.joints(), dtype=torch.float32)[None]
        with torch.no_grad():
            chunks.appendleft(policy(frames, joints)[0].numpy())
        votes = [chunk[age] for age, chunk in enumerate(chunks)]  # what each says of this step
        robot.move(np.average(votes, axis=0, weights=np.exp(0.01 * np.arange(len(votes)))))
        time.sleep(max(0, due - time.monotonic()))
