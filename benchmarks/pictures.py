"""Generated stand-ins for photographs.

Noise is a poor test of a vision model: a detector finds nothing in it, and an output of near-zeros says
little about the engine that computed it. These pictures have the edges and flat regions of photographs,
and something for the detectors to find.
"""

from collections.abc import Callable

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageFont

Painter = Callable[[int, int, np.random.Generator], Image.Image]

_WORDS = "the quick brown fox jumps over a lazy dog while 12 actors pass 384 tensors along".split()  # noqa: SIM905
_LINE_HEIGHT = 48  # what text recognisers are trained on


def scene(width: int, height: int, rng: np.random.Generator) -> Image.Image:
    """Overlapping discs whose sizes follow a power law, which gives the statistics of natural images."""
    picture = Image.new("RGB", (width, height), "gray")
    canvas = ImageDraw.Draw(picture)
    for _ in range(1500):
        radius = max(width, height) * min(0.012 / np.sqrt(1 - rng.random()), 0.3)
        x, y = rng.random(2) * (width, height)
        colour = rng.integers(30, 170) + rng.integers(0, 80, 3)
        canvas.ellipse((x - radius, y - radius, x + radius, y + radius), tuple(colour.tolist()))
    return picture.filter(ImageFilter.GaussianBlur(0.6))


def portrait(width: int, height: int, rng: np.random.Generator) -> Image.Image:
    """A head and shoulders before an unfocused scene."""
    picture = scene(width, height, rng).filter(ImageFilter.GaussianBlur(width / 30))
    canvas = ImageDraw.Draw(picture)

    def oval(x: float, y: float, half_width: float, half_height: float, colour: str) -> None:
        left, right = (x - half_width) * width, (x + half_width) * width
        canvas.ellipse((left, (y - half_height) * height, right, (y + half_height) * height), colour)

    oval(0.5, 1.05, 0.45, 0.3, "#27406b")  # shoulders
    oval(0.5, 0.7, 0.09, 0.13, "#c08f70")  # neck
    oval(0.5, 0.35, 0.22, 0.24, "#3a2618")  # hair
    oval(0.5, 0.45, 0.185, 0.245, "#dcab8a")  # face
    for x in (0.42, 0.58):
        oval(x, 0.36, 0.05, 0.01, "#4a3020")  # eyebrow
        oval(x, 0.405, 0.04, 0.018, "#eee6e0")  # eye
        oval(x, 0.405, 0.018, 0.018, "#2c1c12")  # iris
    oval(0.5, 0.51, 0.035, 0.016, "#b07c60")  # nose
    oval(0.5, 0.59, 0.065, 0.02, "#a8504c")  # mouth
    return picture.filter(ImageFilter.GaussianBlur(width / 200))


def page(width: int, height: int, rng: np.random.Generator) -> Image.Image:
    """Lines of dark print on paper."""
    picture = Image.new("RGB", (width, height), "#e8e4d8")
    canvas = ImageDraw.Draw(picture)
    font = ImageFont.load_default(size=_LINE_HEIGHT * 2 // 3)
    for top in range(0, height - _LINE_HEIGHT + 1, _LINE_HEIGHT):
        canvas.text((8, top + 4), " ".join(rng.choice(_WORDS, max(width // 100, 1))), "#202028", font)
    return picture


def pixels(painter: Painter, width: int, height: int, rng: np.random.Generator) -> np.ndarray:
    """A picture with a camera's grain, as float32 [height, width, 3] between -1 and 1."""
    clean = np.asarray(painter(width, height, rng)) / 127.5 - 1
    grainy: np.ndarray = np.clip(clean + rng.normal(0, 0.02, clean.shape), -1, 1)
    return grainy.astype(np.float32)
