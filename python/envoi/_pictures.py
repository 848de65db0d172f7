"""Reads a picture as a viewer would show it, and prepares it as a model was trained."""

from __future__ import annotations

import io
import math
import warnings
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import numpy.typing as npt

if TYPE_CHECKING:
    from PIL.Image import Image

Pixels = npt.NDArray[np.float32]

#: Pillow knows more, and would start another program for some.
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "TIFF", "BMP", "GIF", "PPM")
_MAX_RESIZED_PIXELS = 2**27


def parse_picture(name: str, contents: bytes) -> Image | None:
    """Upright, and as `in_rgb` gives it. None if it is not a picture."""
    picture = _open(name, contents)
    return None if picture is None else in_rgb(name, picture)


def in_rgb(name: str, picture: Image) -> Image:
    """In sRGB, and on white where it is transparent."""
    from PIL import Image

    profile = picture.info.get("icc_profile")
    opacity = None
    if picture.mode.startswith("I"):
        levels = np.asarray(picture)
        if "transparency" in picture.info:
            opacity = Image.fromarray(levels != picture.info["transparency"])
        # Pillow's own conversion would clip these at 255.
        picture = Image.fromarray(np.rint(levels / 257).astype(np.uint8))
    elif picture.has_transparency_data:
        clear = picture.convert("LA" if picture.mode in ("1", "L", "LA") else "RGBA")
        picture, opacity = clear, clear.getchannel("A")
    picture = _to_srgb(name, picture, profile) if profile else picture.convert("RGB")
    if opacity is None:
        return picture
    return Image.composite(picture, Image.new("RGB", picture.size, "white"), opacity)


def _open(name: str, contents: bytes) -> Image | None:
    from PIL import Image, ImageOps, UnidentifiedImageError

    Image.init()
    formats = [kind for kind in _FORMATS if kind in Image.OPEN]
    # Pillow warns of a picture above this, and refuses one of twice as many pixels.
    large = Image.MAX_IMAGE_PIXELS or math.inf
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            opened = Image.open(io.BytesIO(contents), formats=formats)
            if opened.width * opened.height > large:
                size = f"{opened.width} x {opened.height} pixels"
                warnings.warn(
                    f"'{name}' is very large, {size}, and takes much memory to read", stacklevel=1
                )
            picture = ImageOps.exif_transpose(opened)
    except UnidentifiedImageError:
        return None
    except Image.DecompressionBombError as error:
        problem = f"it is too large, with over {2 * large:,} pixels; scale it down first"
        raise ValueError(problem) from error
    if picture.mode == "F" or (picture.mode == "I" and opened.format == "TIFF"):
        raise ValueError("its 32-bit pixels have no agreed white; save it with 8 or 16 bits")
    return picture


def _to_srgb(name: str, picture: Image, profile: bytes) -> Image:
    """Values mean what the picture's ICC profile says."""
    from PIL import ImageCms

    is_screen = picture.mode not in ("CMYK", "LAB")
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        is_grey = source.profile.xcolor_space == "GRAY" and picture.mode in ("1", "L", "LA")
        values = picture.convert("L" if is_grey else "RGB") if is_screen else picture
        target = ImageCms.createProfile("sRGB")
        return ImageCms.profileToProfile(values, source, target, outputMode="RGB") or values
    except (OSError, ImageCms.PyCMSError) as error:
        problem = "colour profile is damaged, or is for another kind of picture"
        if not is_screen:
            raise ValueError(f"its {problem}") from error
        warnings.warn(
            f"'{name}' is taken for sRGB, as a viewer would take it: its {problem}", stacklevel=1
        )
        return picture.convert("RGB")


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

    def apply(self, picture: Image) -> Pixels:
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
        normalized: Pixels = (pixels / np.float32(255) - mean) / std
        return normalized.transpose(2, 0, 1)
