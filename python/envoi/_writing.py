"""Writes a file whole or not at all."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a path to write, which takes the place of `path` only if all goes well."""
    if path.exists() and not path.is_file():
        # A pipe or a device has nothing to lose, and must stay what it is.
        yield path
        return
    path = path.resolve()
    with tempfile.TemporaryDirectory(prefix=".envoi-", dir=path.parent) as folder:
        draft = Path(folder, path.name)
        yield draft
        with draft.open("rb") as file:
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
