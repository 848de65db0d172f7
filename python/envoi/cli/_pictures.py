"""Reads a picture as a viewer would show it, and prepares it as a model was trained."""

from __future__ import annotations

import io
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from envoi.cli._files import Array

if TYPE_CHECKING:
    from PIL.Image import Image

#: Pillow knows more, and would start another program for some.
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "TIFF", "BMP", "GIF", "PPM")
_MAX_RESIZED_PIXELS = 2**27


def parse_picture(contents: bytes) -> Image | None:
    """Upright, in RGB, and on white where it is transparent. None if it is not a picture."""
    from PIL import Image, ImageOps, UnidentifiedImageError

    Image.init()
    formats = [name for name in _FORMATS if name in Image.OPEN]
    try:
        opened = Image.open(io.BytesIO(contents), formats=formats)
    except UnidentifiedImageError:
        return None
    picture = ImageOps.exif_transpose(opened)
    # Pillow's own conversion would clip these at 255.
    if picture.mode.startswith("I;16") or (picture.mode == "I" and opened.format != "TIFF"):
        picture = Image.fromarray(np.rint(np.asarray(picture) / 257).astype(np.uint8))
    elif picture.mode in ("I", "F"):
        raise ValueError("its 32-bit pixels have no agreed white; save it with 8 or 16 bits")
    elif picture.mode in ("CMYK", "LAB"):
        picture = _to_srgb(picture)
    if picture.has_transparency_data:
        white = Image.new("RGBA", picture.size, "white")
        picture = Image.alpha_composite(white, picture.convert("RGBA"))
    return picture.convert("RGB")


def _to_srgb(picture: Image) -> Image:
    """Inks mean what the picture's profile says, if it has one."""
    from PIL import ImageCms

    if not (profile := picture.info.get("icc_profile")):
        return picture.convert("RGB")
    source, target = io.BytesIO(profile), ImageCms.createProfile("sRGB")
    return ImageCms.profileToProfile(picture, source, target, outputMode="RGB") or picture


@dataclass(frozen=True)
class Preparation:
    """Resize, crop the middle, and normalize. Programs store these fields, so they only grow."""

    #: The length of the shorter side, or the height and width.
    resize: int | list[int]
    #: One of Pillow's filters, in lower case.
    resample: str
    #: The height and width.
    crop: list[int]
    #: Where the margins cannot be equal, "down" makes the first smaller, and "even" makes it even.
    rounding: str
    #: For each channel, of values from 0 to 1. One channel is grey.
    mean: list[float]
    std: list[float]
    #: The picture keeps its proportions, and is just large enough to cover `resize`.
    covers: bool = False

    def apply(self, picture: Image) -> Array:
        """As float32 [channels, height, width]."""
        from PIL.Image import Resampling

        if isinstance(self.resize, int):
            height, width = (self.resize * side // min(picture.size) for side in picture.size[::-1])
        elif self.covers:
            ratio = min(picture.height / self.resize[0], picture.width / self.resize[1])
            height, width = round(picture.height / ratio), round(picture.width / ratio)
        else:
            height, width = self.resize
        if not (height >= self.crop[0] and width >= self.crop[1]):
            raise ValueError(f"{self.crop} cannot be cropped from {[height, width]}")
        if height * width > _MAX_RESIZED_PIXELS:
            raise ValueError(f"it would have to be resized to {width} x {height} pixels")
        picture = picture.convert("L" if len(self.mean) == 1 else "RGB")
        picture = picture.resize((width, height), Resampling[self.resample.upper()])

        halve = round if self.rounding == "even" else int
        top, left = halve((height - self.crop[0]) / 2), halve((width - self.crop[1]) / 2)
        pixels = np.atleast_3d(np.asarray(picture))[top:, left:][: self.crop[0], : self.crop[1]]
        mean, std = np.array(self.mean, np.float32), np.array(self.std, np.float32)
        normalized: Array = (pixels / np.float32(255) - mean) / std
        return normalized.transpose(2, 0, 1)
