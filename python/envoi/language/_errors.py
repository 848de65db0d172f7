"""Turns the errors of other libraries into Envoi's."""

import contextlib
from collections.abc import Iterator

from envoi._core import Error


@contextlib.contextmanager
def reported_as(kind: type[Error], problem: str, *, briefly: bool = False) -> Iterator[None]:
    """Around transformers or a model's own code, which may raise anything.

    `briefly` keeps only the first line of the reason, for tracers that append pages of advice.
    """
    try:
        yield
    except (Error, MemoryError):
        raise
    except Exception as error:
        reason = str(error).partition("\n")[0] if briefly else error
        raise kind(f"{problem}: {reason}") from error
