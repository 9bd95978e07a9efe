"""The fixed weights and batches on which 72cf974/losses_sac.json was recorded, with that commit's scripts."""

import zlib

import numpy as np
import torch

OURS = dict(encoder="small", layer_norm=True, feature_dim=8, hidden_dim=16)
CASES = {
    "svea paper": dict(),
    "svea overlay": dict(OURS, aug="overlay"),
    "svea none": dict(OURS, aug="none"),
    "dda": OURS,
    "d3a": dict(OURS, window=3, quantile="median"),
}
AUGS = ("conv", "overlay", "cutout", "cutout_color", "color_jitter", "pepper", "blur", "grayscale")  # one an update


@torch.no_grad()
def fill(named_weights):
    for name, weight in named_weights.items():
        values = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(weight.shape)
        weight.copy_(
            torch.tensor(values) * (2 / weight[0].numel()) ** 0.5 if weight.ndim > 1 else torch.tensor(values) / 4
        )


def batch(number):
    """Three transitions of 48 px, of one to three steps. The last ends its episode."""
    random = np.random.RandomState(number)
    obs, next_obs = torch.tensor(random.rand(2, 3, 3, 3, 48, 48)).float()
    return {
        "obs": obs,
        "next_obs": next_obs,
        "mask": torch.tensor(random.rand(3, 3, 1, 48, 48) < 0.3),
        "action": torch.tensor(random.uniform(-1, 1, (3, 2))).float(),
        "reward": torch.tensor(random.uniform(0, 4, 3)).float(),
        "discount": torch.tensor([0.99, 0.99**3, 0]),
        "pictures": torch.tensor(random.randint(256, size=(5, 3, 48, 48))).byte(),
    }
