"""EAGLE's student that finds the robot by its colour, and the augmentations that went with it."""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fovea_legacy.networks import Convolutions, KeypointStudent, Student


def by_frame(images: Tensor) -> Tensor:
    return images.unflatten(1, (-1, 3))


def look_up(table: Tensor, bins: Tensor) -> Tensor:
    """table[bins], in a quarter of the time on a CPU."""
    return table.index_select(0, bins.flatten()).view_as(bins)


def choose_student(args: Any) -> Any:
    """Settles a --redraw that comes with the flags of another student."""
    if args.unet and not args.keypoints:
        print("--color-prior belongs to the student of --no-unet --small-encoder --split-frames, so those are set.")
        return replace(args, unet=False, small_encoder=True, split_frames=True)
    if args.keypoints or not (args.small_encoder and args.split_frames):
        print("--redraw is off: it needs --no-keypoints, and either --unet or --small-encoder and --split-frames.")
        return replace(args, redraw=False)
    return args


def retired_student(size: int, action_dim: int, args: Any) -> nn.Module:
    if args.keypoints:
        return KeypointStudent(action_dim, args)
    return (RedrawingStudent if args.redraw else Student)(size, action_dim, args)


class RedrawingStudent(nn.Module):
    """--redraw --no-unet: two shallow paths draw what the mask keeps, at a third of a frame's side."""

    def __init__(self, size: int, action_dim: int, args: Any) -> None:
        super().__init__()

        def block(*shape: Any) -> list[nn.Module]:  # inputs, outputs, kernel, stride, padding
            return [nn.Conv2d(*shape), nn.BatchNorm2d(shape[1]), nn.ReLU(inplace=True)]

        self.prior = ColorPrior() if args.color_prior else None
        first = nn.Conv2d(4 if self.prior else 3, 16, 5, 3, 1)
        self.near = Convolutions(first, nn.ReLU(inplace=True), bf16=args.bf16)
        self.detail = nn.Conv2d(16, 3, 1)
        layers = [*block(16, 32, 3, 2, 1), *block(32, 32, 3, 1, 1), nn.Conv2d(32, 12, 1)]
        self.far = Convolutions(*layers, bf16=args.bf16)
        layers = block(3 * args.frame_stack, 32, 4, 2, 1) + block(32, 64, 3, 2) + block(64, 64, 3)
        self.late = Convolutions(*layers, nn.Flatten(), bf16=args.bf16)
        side = (size // 6 - 1) // 2 - 2
        trunk = nn.Linear(64 * side**2, args.feature_dim), nn.LayerNorm(args.feature_dim), nn.ReLU()
        hidden = nn.Linear(args.feature_dim, args.hidden_dim), nn.ReLU()
        self.head = nn.Sequential(*trunk, *hidden, nn.Linear(args.hidden_dim, action_dim))

    def forward(self, pixels: Tensor) -> Tensor:
        return self.from_unit(pixels / 255)

    def from_unit(self, images: Tensor) -> Tensor:
        return self.from_drawing(self.draw(images))

    def draw(self, images: Tensor) -> Tensor:
        """(B, 3 * frames, H, W) -> logits, (B, 3 * frames, H / 3, W / 3)."""
        frames = by_frame(images).flatten(0, 1)
        planes = *frames.unbind(1), *(self.prior(frames).unbind(1) if self.prior else ())
        near = self.near(torch.stack(planes, dim=3).permute(0, 3, 1, 2) - 0.5)  # channels last
        far = F.pixel_shuffle(self.far(near), 2)[..., : near.shape[2], : near.shape[3]]
        logits = self.detail(near) + far - 3  # it starts nearly black
        return logits.unflatten(0, (images.shape[0], -1)).flatten(1, 2)

    def from_drawing(self, logits: Tensor) -> Tensor:
        return self.act(logits.sigmoid())

    def act(self, drawn: Tensor) -> Tensor:
        changes = drawn[:, 3:] - drawn[:, :-3]
        return self.head(self.late(torch.cat([drawn[:, -3:], changes], dim=1))).tanh()


def redrawing_loss(logits: Tensor, obs: Tensor, mask: Tensor) -> Tensor:
    """Cross-entropy to the clean frames under their masks, averaged over blocks of 3 × 3 pixels."""
    kept = (by_frame(obs) * mask[:, :, None]).flatten(1, 2)
    return F.binary_cross_entropy_with_logits(logits, F.avg_pool2d(kept, 3).clamp(0, 1))


class ColorPrior(nn.Module):
    """How usual each pixel's colour is under the mask (Swain and Ballard 1991).

    A robot's shades are a thin line in colour space, which a small network cannot tell from wood.
    """

    LEVELS = 32

    def __init__(self) -> None:
        super().__init__()
        self.counts = nn.Buffer(torch.zeros(self.LEVELS**3))

    def count(self, images: Tensor, masks: Tensor) -> None:
        """A running sum over about 100 batches."""
        bins = self._bins(images)
        self.counts.mul_(0.99).index_add_(0, bins.flatten(), masks.flatten())

    def forward(self, images: Tensor) -> Tensor:  # (B, 3 * frames, H, W) -> (B, frames, H, W)
        per_thousand = 1000 * self.counts / (self.counts.sum() + 1)
        return look_up(per_thousand.log1p(), self._bins(images))

    def _bins(self, images: Tensor) -> Tensor:
        red, green, blue = by_frame(((self.LEVELS - 0.01) * images).int()).unbind(2)
        return (red * self.LEVELS + green) * self.LEVELS + blue


def drift(script: dict[str, Any], pictures: Tensor, pixels: int) -> Tensor:
    """Each sample's picture travels up to `pixels` a frame, as the background of a clip does."""
    frames = pictures.shape[1] // 3
    velocity = pixels * (2 * torch.rand(len(pictures), 1, 2, device=pictures.device) - 1)
    if not pixels:  # after the draw, so that the flag changes no later random number
        return pictures
    travel = velocity * torch.arange(frames, device=pictures.device)[:, None]
    offsets = travel.round().long().flatten(0, 1)
    moved = script["shift"](by_frame(pictures).flatten(0, 1), offsets, reach=pixels * (frames - 1))
    return moved.reshape(pictures.shape)


def random_gain(images: Tensor, deviation: float) -> Tensor:
    gain = 1 + deviation * torch.randn(len(images), 3, 1, 1, device=images.device)
    return (images * gain.repeat(1, images.shape[1] // 3, 1, 1)).clamp(0, 1)


def recolor(script: dict[str, Any], images: Tensor, mask: Tensor) -> Tensor:
    """The robot under a random gain, and the scene under a tint above a random row and below it."""
    batch, channels, height, _ = images.shape
    tints = 0.25 * torch.randn(2, batch, 3, 1, 1, device=images.device)
    top, bottom = tints.repeat(1, 1, channels // 3, 1, 1)
    horizon = height * torch.rand(batch, 1, 1, 1, device=images.device)
    above = torch.arange(height, device=images.device)[:, None] < horizon
    scene = (images + torch.where(above, top, bottom)).clamp(0, 1)
    return script["masked_blend"](random_gain(images, 0.4), scene, mask)


NAMES = {
    each.__name__: each
    for each in (choose_student, retired_student, RedrawingStudent, redrawing_loss, ColorPrior, look_up, random_gain)
}
