"""What a .pte keeps beside each of Envoi's blobs."""

import json
import re
from collections.abc import Iterable, Sequence, Set
from typing import Any

from executorch.exir.backend.compile_spec_schema import CompileSpec

from envoi._lowering.support import UnsupportedNode


def write_specs(
    device: str, fallbacks: Iterable[UnsupportedNode], shared_buffers: Set[str]
) -> list[CompileSpec]:
    specs = [CompileSpec("device", device.encode())]
    if shared_buffers:
        specs.append(CompileSpec("shared_buffers", json.dumps(sorted(shared_buffers)).encode()))
    records = [
        {"operator": node.operator, "reason": node.reason, "source": _file_and_line(node.source)}
        for node in dict.fromkeys(fallbacks)
    ]
    return [*specs, CompileSpec("fallbacks", json.dumps(records).encode())] if records else specs


def read_specs(specs: Sequence[CompileSpec]) -> tuple[str, list[dict[str, Any]]]:
    """The device, and the operator, reason and source of each node that was left to ExecuTorch."""
    values = _values_of(specs)
    fallbacks = [
        {key: record[key] and str(record[key]) for key in ("operator", "reason", "source")}
        for record in json.loads(values.get("fallbacks", "[]"))
    ]
    return values.get("device", "auto"), fallbacks


def read_shared_buffers(specs: Sequence[CompileSpec]) -> frozenset[str]:
    return frozenset(json.loads(_values_of(specs).get("shared_buffers", "[]")))


def read_method(specs: Sequence[CompileSpec]) -> str | None:
    """Of the delegate's program. None means the first."""
    return _values_of(specs).get("method")


def _values_of(specs: Sequence[CompileSpec]) -> dict[str, str]:
    return {spec.key: bytes(spec.value).decode() for spec in specs}


def _file_and_line(source: str | None) -> str | None:
    """A file that is shipped should hold neither its author's folders nor their code."""
    match = re.search(r"[^/]+?:\d+(?=: |$)", source or "")
    return match[0] if match else None
