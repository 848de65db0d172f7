"""Prepares a picture for a vision-language model, and gives the text that stands for it."""

import math
from typing import TYPE_CHECKING

from envoi._pictures import Pixels, Preparation
from envoi.language._settings import PictureSettings

if TYPE_CHECKING:
    from PIL.Image import Image


def _scaled(size: tuple[int, int], longest: int, multiple: int) -> tuple[int, int]:
    """The shorter side keeps the proportions, and is then rounded up."""
    width, height = size
    exact = longest / (width / height) if width >= height else longest * (width / height)
    shorter = max(math.ceil(int(exact) / multiple) * multiple, 1)
    return (longest, shorter) if width >= height else (shorter, longest)


def tiles_of(picture: "Image", settings: PictureSettings) -> tuple[list[Pixels], str]:
    """A large picture is cut into a grid of tiles, which a small copy of all of it follows."""
    from PIL.Image import Resampling

    preparation = Preparation(**settings.preparation)
    if settings.longest_side is None:
        return [preparation.apply(picture)], settings.whole_text
    side, resample = preparation.crop[0], Resampling[preparation.resample.upper()]
    # Processors resize twice, which once would not equal.
    picture = picture.resize(_scaled(picture.size, settings.longest_side, 2), resample)
    longest = math.ceil(max(picture.size) / side) * side
    picture = picture.resize(_scaled(picture.size, longest, side), resample)
    tiles, text = [], ""
    for row in range(picture.height // side if longest > side else 0):
        for column in range(picture.width // side):
            box = (column * side, row * side, (column + 1) * side, (row + 1) * side)
            tiles.append(preparation.apply(picture.crop(box)))
            text += f"{settings.tile_opening}<row_{row + 1}_col_{column + 1}>"
            text += settings.marker * settings.tile_tokens
        text += "\n"
    return [*tiles, preparation.apply(picture)], (text and text + "\n") + settings.whole_text
