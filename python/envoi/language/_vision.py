"""From the pictures of a chat to the embeddings that take the place of their tokens."""

import base64
import functools
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from envoi import _core
from envoi._core import FormatError, InputError
from envoi._model import Model
from envoi._pictures import Pixels, in_rgb, parse_picture
from envoi.language._errors import reported_as
from envoi.language._settings import PICTURE_ENCODER, PictureSettings
from envoi.language._tiling import tiles_of

if TYPE_CHECKING:
    from PIL.Image import Image


def _contents(source: object) -> bytes:
    if isinstance(source, bytes):
        return source
    if isinstance(source, str) and (data := re.match(r"data:[^,]*;base64,", source)):
        return base64.b64decode(source[data.end() :])
    if isinstance(source, str) and re.match(r"\w+://", source):
        raise ValueError("Envoi opens no URL; download the picture first")
    if isinstance(source, str | os.PathLike):
        return Path(source).read_bytes()
    raise ValueError('it needs an "image": a PIL image, a path, a data URL or the bytes of a file')


def _read(name: str, part: Mapping[str, Any]) -> "Image":
    from PIL.Image import Image
    from PIL.ImageOps import exif_transpose

    source = next((part[x] for x in ("image", "path", "url", "image_url") if x in part), None)
    source = source.get("url") if isinstance(source, Mapping) else source
    if isinstance(source, Image):
        if source.mode in ("I", "F"):
            raise ValueError("its 32-bit pixels have no agreed white; convert it to 8 or 16 bits")
        return in_rgb(name, exif_transpose(source))
    if (picture := parse_picture(name, _contents(source))) is None:
        raise ValueError("it is not a picture of a known format")
    return picture


class Vision:
    """The picture encoder is loaded when it is first needed."""

    def __init__(
        self,
        program: _core.Program,
        settings: PictureSettings,
        load: Callable[[_core.Program], Model],
    ) -> None:
        self._program, self._settings, self._load = program, settings, load

    def prepare(self, parts: list[Mapping[str, Any]]) -> tuple[list[Pixels], list[str]]:
        """The tiles of all the pictures, and each one's text."""
        tiles, texts = [], []
        for number, part in enumerate(parts, 1):
            with reported_as(InputError, f"cannot read picture {number}"):
                own, text = tiles_of(_read(f"picture {number}", part), self._settings)
            tiles += own
            texts.append(text)
        return tiles, texts

    def embed(self, tiles: list[Pixels], prompt: list[int], request: _core.Request) -> None:
        positions = np.flatnonzero(np.array(prompt) == self._settings.token)
        if positions.size != len(tiles) * self._settings.tile_tokens:
            marker = self._settings.marker
            raise InputError(
                f"the chat template must write {marker} once for each picture, and only then"
            )
        rows = np.concatenate([self._encoder(tile[None]) for tile in tiles])
        # Zeros would stand for the token's own embedding.
        rows[~rows.any(1), 0] = np.finfo(np.float32).tiny
        request.embed(positions, rows.ravel())

    @functools.cached_property
    def _encoder(self) -> Model:
        if (data := self._program.attachment(PICTURE_ENCODER)) is None:
            raise FormatError("the file lacks its picture encoder")
        return self._load(_core.Program.from_bytes(data))
