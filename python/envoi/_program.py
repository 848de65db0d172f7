"""An exported model, for no device in particular."""

import os
from collections.abc import Callable

from envoi import _core


class Program:
    """What `envoi.export` returns: graphs and weights. `envoi.load` makes it runnable."""

    def __init__(self, core: _core.Program) -> None:
        self._core = core

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> "Program":
        """Maps and verifies a .envoi file. Raises FormatError."""
        return cls(_core.Program.open(path))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a .envoi file. If that fails, a file already at `path` stays as it was."""
        self._core.save(path)

    def __str__(self) -> str:
        """The graphs, for people to read. The wording may change between versions."""
        return str(self._core)

    def __reduce__(self) -> tuple[Callable[[bytes], "Program"], tuple[bytes]]:
        return _from_bytes, (self._core.to_bytes(),)


def _from_bytes(data: bytes) -> Program:
    return Program(_core.Program.from_bytes(data))
