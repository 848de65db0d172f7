"""Changes a part of torch for as long as one trace takes."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

_ABSENT = object()


@contextlib.contextmanager
def replacing(owner: Any, name: str, value: Any) -> Iterator[None]:
    """The owner is a class or a module, and may only inherit the name."""
    original = vars(owner).get(name, _ABSENT)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if original is _ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, original)


def intercepting(
    owner: Any, name: str, interceptor: Callable[..., Any]
) -> contextlib.AbstractContextManager[None]:
    """On this thread, a call of the method or function is `interceptor(method, *arguments)`."""
    method, thread = getattr(owner, name), threading.get_ident()

    @functools.wraps(method)
    def intercepted(*args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != thread:
            return method(*args, **kwargs)
        return interceptor(method, *args, **kwargs)

    return replacing(owner, name, intercepted)
