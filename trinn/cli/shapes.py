"""Noisy pictures of simple shapes: what the demo's model is trained on, and what the demo shows it."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

MODEL = Path(__file__).with_name("shapes.onnx")
SIZE = 32

# Separate seeds, so that the demo shows the model only pictures that it has never seen.
TRAINING_SEED, VALIDATION_SEED, DEMO_SEED = range(3)

# How far a point lies outside each shape, which is centred on the origin and has a radius of about 1.
_DISTANCES: dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    "disc": lambda x, y: np.hypot(x, y) - 0.9,
    "ring": lambda x, y: abs(np.hypot(x, y) - 0.8) - 0.2,
    "square": lambda x, y: np.maximum(abs(x), abs(y)) - 0.75,
    "triangle": lambda x, y: np.maximum(0.866 * abs(x) + 0.5 * y, -y) - 0.55,
    "cross": lambda x, y: np.maximum(np.minimum(abs(x), abs(y)) - 0.25, np.maximum(abs(x), abs(y)) - 1),
    "crescent": lambda x, y: np.maximum(np.hypot(x, y) - 1, 0.85 - np.hypot(x - 0.6, y)),
}
LABELS = tuple(_DISTANCES)


def generate(count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Pictures, as float32 [count, 3, SIZE, SIZE] between 0 and 1, and the index in `LABELS` of each."""
    labels = rng.integers(len(LABELS), size=count)
    return np.stack([_picture(LABELS[label], rng) for label in labels]), labels


def _picture(label: str, rng: np.random.Generator) -> np.ndarray:
    paper = rng.random((3, 1, 1))
    ink = (paper + rng.uniform(0.25, 0.75, paper.shape)) % 1  # never too near the paper's colour
    clean = paper + (ink - paper) * _coverage(label, rng)
    noisy: np.ndarray = clean + rng.uniform(0.02, 0.15) * rng.standard_normal(clean.shape)
    return noisy.clip(0, 1).astype(np.float32)


def _coverage(label: str, rng: np.random.Generator) -> np.ndarray:
    """How much of each pixel the shape covers, at a random size, position and angle."""
    radius = rng.uniform(0.2, 0.4) * SIZE
    centre = complex(*rng.uniform(radius, SIZE - radius, 2))
    rows, columns = np.indices((SIZE, SIZE)) + 0.5
    points = (columns + 1j * rows - centre) * np.exp(2j * np.pi * rng.random()) / radius
    pixels_outside = radius * _DISTANCES[label](points.real, points.imag)
    coverage: np.ndarray = (0.5 - pixels_outside).clip(0, 1)
    return coverage
