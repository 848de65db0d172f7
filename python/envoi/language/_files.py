"""Opens a .envoi file, or the one inside a .pte, without ExecuTorch, which would import torch."""

import mmap
import os
import struct
from collections.abc import Iterator

from envoi import _core

#: A .pte's identifier, that of its extended header, and where its segments begin.
_PTE_HEADER = struct.Struct("<4x2s2x4s12xQ")
#: The number of `segments` among the fields of Program, in ExecuTorch's schema.
_SEGMENTS = 4
#: It follows the size and the root of the FlatBuffer.
_ENVOI_IDENTIFIER = (8, b"ENVO")


def open_program(path: str | os.PathLike[str]) -> _core.Program:
    try:
        parts = _embedded_programs(path) if os.path.isfile(path) else None
    except (OSError, struct.error) as error:
        raise _core.FormatError(f"cannot load '{os.fspath(path)}': {error}") from error
    if parts is None:
        return _core.Program.open(path)
    if len(parts) != 1:
        raise _core.FormatError(
            f"'{os.fspath(path)}' is truncated, or was not exported as a language or speech model"
        )
    return _core.Program.open_part(path, *parts[0])


def _embedded_programs(path: str | os.PathLike[str]) -> list[tuple[int, int]] | None:
    """The offset and size of each. None for a file that is not a .pte."""
    with open(path, "rb") as file:
        header = file.read(_PTE_HEADER.size).ljust(_PTE_HEADER.size)
        identifier, extended, base = _PTE_HEADER.unpack(header)
        if identifier != b"ET":
            return None
        if extended != b"eh00":
            return []
        at, mark = _ENVOI_IDENTIFIER
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            parts = ((base + offset, size) for offset, size in _segments(data))
            return [
                (start, size)
                for start, size in parts
                if at < size <= len(data) - start
                and data[start + at : start + at + len(mark)] == mark
            ]


def _segments(data: mmap.mmap) -> Iterator[tuple[int, int]]:
    def read(code: str, at: int) -> int:
        return int(struct.unpack_from(f"<{code}", data, at)[0])

    def follow(at: int) -> int:
        return at + read("I", at)

    def field(table: int, number: int) -> int | None:
        layout, entry = table - read("i", table), 4 + 2 * number
        offset = read("H", layout + entry) if entry < read("H", layout) else 0
        return table + offset if offset else None

    if (reference := field(follow(0), _SEGMENTS)) is None:
        return
    vector = follow(reference)
    for position in range(read("I", vector)):
        segment = follow(vector + 4 + 4 * position)
        fields = (field(segment, number) for number in (0, 1))
        offset, size = (0 if at is None else read("Q", at) for at in fields)
        yield offset, size
