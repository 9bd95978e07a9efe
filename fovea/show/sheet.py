"""Lays views out under their headings, and writes them as a film, a GIF or a still."""

from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from envs import files, films

Column = list[list[np.ndarray]]  # of one mode: for each step, a picture for each view
GAP = 4
TOP = 40  # for a mode's name and its data
LEFT = 24  # for a view's name


def label(lines: list[str], width: int, height: int) -> np.ndarray:
    """Centred text. The first line is the larger, and a line that is too wide shrinks."""
    image = Image.new("RGB", (width, height), "white")
    for row, text in enumerate(lines):
        size = 11 if row else 15
        size = max(1, min(size, int(size * width / max(ImageFont.load_default(size).getlength(text), 1))))
        colour = "dimgray" if row else "black"
        ImageDraw.Draw(image).text((width / 2, 12 + 17 * row), text, colour, ImageFont.load_default(size), "mm")
    return np.asarray(image)


def sheets(columns: list[Column], headings: list[list[str]], views: list[str], scale: int) -> Iterator[np.ndarray]:
    """One picture for each step. A mode whose episode ends early keeps its last frame."""
    side = scale * len(columns[0][0][0])
    stride = side + GAP
    blank = np.full((TOP + len(views) * stride, LEFT + len(columns) * stride, 3), 255, np.uint8)
    for index, lines in enumerate(headings):
        blank[:TOP, LEFT + index * stride :][:, :side] = label(lines, side, TOP)
    for index, name in enumerate(views):
        blank[TOP + index * stride :, :LEFT][:side] = np.rot90(label([name], side, LEFT))
    for step in range(max(map(len, columns))):
        sheet = blank.copy()
        for across, column in enumerate(columns):
            for down, picture in enumerate(column[min(step, len(column) - 1)]):
                large = cv2.resize(picture, (side, side), interpolation=cv2.INTER_NEAREST)
                sheet[TOP + down * stride :, LEFT + across * stride :][:side, :side] = large
        yield sheet


def write(path: Path, pictures: Iterator[np.ndarray], fps: int) -> None:
    """A .png holds the last picture."""
    kind = path.suffix.lower()
    if kind == ".mp4":
        films.write(path, pictures, scale=1, fps=fps)
        return
    with files.replacing(path) as file:
        if kind == ".png":
            *_, last = pictures
            Image.fromarray(last).save(file, "PNG")
        else:
            first, *others = (Image.fromarray(picture).quantize(dither=Image.Dither.NONE) for picture in pictures)
            first.save(file, "GIF", save_all=True, append_images=others, duration=1000 / fps, loop=0)
