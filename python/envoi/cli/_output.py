"""Results go to standard output, as text or JSON; progress and errors go to standard error."""

import argparse
import contextlib
import json
import math
import os
import re
import sys
import threading
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from tqdm import tqdm

from envoi._text import plain
from envoi.cli._errors import CommandError

#: Work that ends sooner shows no progress.
_PATIENCE_SECONDS = 0.5


def write(text: str) -> None:
    """To standard output, at once, so that a failure is the command's own."""
    if sys.stdout is None:
        raise CommandError("cannot write the output: it is closed")
    try:
        # Without a buffer, Python ignores a short write. A last one of a single byte cannot be.
        print(text[:-1], end=text[-1:], flush=True)
    except OSError as error:
        # Python would flush again as it exits, and complain.
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            raise
        raise CommandError(f"cannot write the output: {error.strerror}") from error


def print_result(
    arguments: argparse.Namespace, data: Mapping[str, Any], lines: Iterable[str]
) -> None:
    """Prints `data` under --json, and otherwise `lines`, each as one line of plain text."""
    if arguments.json:
        write(json.dumps(_strict(data), indent=2) + "\n")
    else:
        write("".join(plain(line) + "\n" for line in lines))


def print_stream(arguments: argparse.Namespace, pieces: Iterable[str]) -> str:
    """Prints text as it comes, unless under --json, and returns all of it."""
    if arguments.json:
        return "".join(pieces)
    text = ""
    try:
        for piece in pieces:
            write(plain(piece, keep="\n\t"))
            text += piece
    finally:
        if not text.endswith("\n"):
            write("\n")
    return text


def print_error(arguments: argparse.Namespace, message: str) -> None:
    text = plain(message, keep="\n")
    print(f"envoi {arguments.command}: error: {text}", file=sys.stderr)
    if arguments.json:
        # The first error is the one to report.
        with contextlib.suppress(CommandError, BrokenPipeError):
            print_result(arguments, {"error": message}, ())


def warn(message: object) -> None:
    tqdm.write("envoi: warning: " + plain(str(message), keep="\n"), file=sys.stderr)


def spell_bytes(count: int) -> str:
    return (
        f"{count} B"
        if count < 1000
        else re.sub(r"(?<=\d)(?=[A-Za-z])", " ", tqdm.format_sizeof(count, "B"))
    )


def progress(description: str, total: float | None = None, unit: str = "it", **options: Any) -> Any:
    """A tqdm bar, shown only on a terminal and cleared when it closes."""
    return tqdm(
        desc=plain(description),
        total=total,
        unit=unit,
        disable=None,
        leave=False,
        delay=_PATIENCE_SECONDS,
        **options,
    )


@contextlib.contextmanager
def working(description: str) -> Iterator[None]:
    """Shows the time that has passed, for work whose length is unknown."""
    done = threading.Event()
    with progress(description, bar_format="{desc} [{elapsed}]", miniters=0) as bar:

        def tick() -> None:
            while not done.wait(_PATIENCE_SECONDS):
                bar.update(0)

        ticker = threading.Thread(target=tick, daemon=True)
        ticker.start()
        try:
            yield
        finally:
            done.set()
            ticker.join()


def _strict(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become the strings that `float` reads."""
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    if isinstance(value, Mapping):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    return value
