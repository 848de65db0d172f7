"""The times of a model's kernels, as a table and as a trace."""

import json
import os
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from envoi._text import plain, table

#: A name, and a start and an end in nanoseconds.
Event = tuple[bytes, int, int]


@dataclass(frozen=True)
class KernelTimes:
    """One kernel, and how long it took in each call that ran it."""

    method: str
    #: For people to read. The wording may change between versions.
    name: str
    seconds: tuple[float, ...]


class Profile:
    """What `Model.profile` records. `str` gives a table, whose wording may change."""

    def __init__(self, device: str, calls: Sequence[tuple[Event, list[Event]]]) -> None:
        self._device = device
        self._calls = calls

    @property
    def kernels(self) -> list[KernelTimes]:
        """In the order in which they first ran. Each has its `method`, `name` and `seconds`."""
        times: dict[tuple[bytes, int, bytes], list[float]] = {}
        for (method, _, _), kernels in self._calls:
            for position, (name, start, end) in enumerate(kernels):
                times.setdefault((method, position, name), []).append((end - start) / 1e9)
        return [
            KernelTimes(_decode(method), _decode(name), tuple(seconds))
            for (method, _, name), seconds in times.items()
        ]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a trace in the Trace Event Format, which Perfetto opens."""
        origin = min((start for (_, start, _), _ in self._calls), default=0)

        def describe(event: Event, category: str) -> dict[str, Any]:
            name, start, end = event
            times = {"ts": (start - origin) / 1e3, "dur": (end - start) / 1e3}
            return {"name": plain(_decode(name)), "cat": category, "ph": "X", "pid": 1, **times}

        title = {"name": f"Envoi on {self._device}"}
        events: list[dict[str, Any]] = [
            {"name": "process_name", "ph": "M", "pid": 1, "args": title}
        ]
        # Slices of one track must nest, but a call may begin while it waits for another thread's.
        track_ends: list[int] = []
        for call, kernels in sorted(self._calls, key=lambda record: record[0][1]):
            _, start, end = call
            free = (track for track, busy_until in enumerate(track_ends) if busy_until <= start)
            track = next(free, len(track_ends))
            track_ends[track : track + 1] = [end]
            slices = [describe(call, "call"), *(describe(kernel, "kernel") for kernel in kernels)]
            events += [{**entry, "tid": track + 1} for entry in slices]
        Path(path).write_text(json.dumps({"traceEvents": events, "displayTimeUnit": "ns"}))

    def __str__(self) -> str:
        kernels = self.kernels
        total = sum(sum(kernel.seconds) for kernel in kernels)
        several = len({kernel.method for kernel in kernels}) > 1
        rows = [["median µs", "least µs", "runs", "share", "kernel"]]
        rows += [
            [
                f"{statistics.median(kernel.seconds) * 1e6:.1f}",
                f"{min(kernel.seconds) * 1e6:.1f}",
                str(len(kernel.seconds)),
                f"{sum(kernel.seconds) / (total or 1):.1%}",
                f"{kernel.method}: {kernel.name}" if several else kernel.name,
            ]
            for kernel in kernels
        ]
        elapsed = sum(end - start for (_, start, end), _ in self._calls) / 1e9
        count = len(self._calls)
        summary = (
            f"{count} call{'s' * (count != 1)} on {self._device} took {elapsed * 1e3:.3f} ms, "
            f"{total * 1e3:.3f} ms of it in kernels"
        )
        return "\n".join([*table(rows, right=(0, 1, 2, 3)), summary])


def _decode(name: bytes) -> str:
    return name.decode(errors="backslashreplace")
