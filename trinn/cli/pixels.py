"""Pictures as inputs. No model file says how it wants its pixels, so the user states it."""

from __future__ import annotations

import re
import warnings
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import typer

from trinn.api.signature import TensorInfo
from trinn.errors import InputError

if TYPE_CHECKING:
    from PIL.Image import Image

SIGNATURES = (b"\x89PNG", b"\xff\xd8\xff", b"BM", b"GIF8", b"RIFF", b"II*\0", b"MM\0*")
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "WEBP", "TIFF")

_NUMBER = r"-?\d+(?:\.\d+)?"
_PIXELS = re.compile(rf"(n?chw|n?hwc),(?:({_NUMBER})\.\.({_NUMBER})|imagenet)(,bgr)?")
_IMAGENET_MEAN, _IMAGENET_DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def parse_picture(path: Path, raw: bytes) -> Image:
    """The picture as a viewer shows it: upright, in RGB."""
    try:
        from PIL import Image, ImageOps, UnidentifiedImageError
    except ImportError:
        raise InputError(f"{path} is a picture, which needs pillow: pip install 'trinn[all]'") from None
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(BytesIO(raw), formats=_FORMATS) as stored:
            if stored.mode.startswith(("I", "F")):
                raise ValueError("it has more than 8 bits a pixel; save it as an .npy file")
            return ImageOps.exif_transpose(stored).convert("RGB")
    except UnidentifiedImageError:
        raise InputError(f"{path} cannot be read: it is no picture in {', '.join(_FORMATS)}") from None
    except Exception as error:  # each decoder has classes of its own for a damaged file
        raise InputError(f"{path} cannot be read: {error}") from error


@dataclass(frozen=True)
class Pixels:
    """`span` has the values of black and white, or is None for ImageNet's mean and deviation."""

    layout: str
    span: tuple[float, float] | None
    bgr: bool

    @classmethod
    def parse(cls, text: str) -> Pixels:
        match = _PIXELS.fullmatch(text.lower().replace(" ", ""))
        if match is None:
            examples = "nchw,imagenet or nhwc,-1..1 or nchw,0..255,bgr"
            raise typer.BadParameter(f'"{text}" is not like {examples}', param_hint="--pixels")
        layout, black, white, bgr = match.groups()
        return cls(layout, None if black is None else (float(black), float(white)), bool(bgr))

    def arrange(self, picture: Image, tensor: TensorInfo) -> np.ndarray:
        """`picture` as this input, stretched to those of its sizes that are fixed."""
        from PIL.Image import Resampling

        fixed = self._fixed_sizes(tensor)
        picture = picture.convert("L" if fixed.get("c") == 1 else "RGB")
        size = fixed.get("w", picture.width), fixed.get("h", picture.height)
        values = self._scaled(np.atleast_3d(np.asarray(picture.resize(size, Resampling.BILINEAR))), tensor)
        values = values[..., ::-1] if self.bgr else values
        values = values.transpose(["hwc".index(axis) for axis in self.layout.removeprefix("n")])
        return values[None] if "n" in self.layout else values

    def _fixed_sizes(self, tensor: TensorInfo) -> dict[str, int]:
        shape = [None] * len(self.layout) if tensor.shape is None else tensor.shape
        fixed = {axis: size for axis, size in zip(self.layout, shape, strict=False) if isinstance(size, int)}
        channels = (3,) if self.span is None else (1, 3)
        if len(shape) != len(self.layout) or fixed.get("c", 3) not in channels or 0 in fixed.values():
            wanted = " or ".join(map(str, channels))
            raise InputError(f"input {tensor} is not a picture in {self.layout} with {wanted} channels")
        return fixed

    def _scaled(self, pixels: np.ndarray, tensor: TensorInfo) -> np.ndarray:
        low, high = (-128, 127) if tensor.dtype == np.int8 else (0, 255)
        if tensor.dtype.kind != "f" and self.span != (low, high):
            raise InputError(f"input {tensor} holds integers, so --pixels must say {low}..{high}")
        if self.span is None:
            return np.asarray((pixels / 255 - _IMAGENET_MEAN) / _IMAGENET_DEVIATION, tensor.dtype)
        black, white = self.span
        return np.asarray(black + pixels * ((white - black) / 255), tensor.dtype)
