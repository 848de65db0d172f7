"""The text form of what `envoi inspect` finds."""

import textwrap
from collections.abc import Iterable, Iterator
from typing import Any

from envoi._text import table
from envoi.cli._inputs import Port
from envoi.cli._output import spell_bytes

Report = dict[str, Any]

_WIDTH = 90


def list_file(report: Report) -> Iterator[str]:
    yield f"{report['file']}: {spell_bytes(report['bytes'])}"
    if report["format"] == "envoi":
        yield from _program(report)
        return
    for method in report["methods"]:
        yield f"method {method['name']}"
        yield from _indent(_pte_method(method))
    yield from _attachments(report)


def _pte_method(method: Report) -> Iterator[str]:
    yield from table(_ports("input", method["inputs"]) + _ports("result", method["results"]))
    yield from _counts("calls of ExecuTorch's own kernels", method["executorch_kernels"])
    for fallback in method["fallbacks"]:
        place = f" at {fallback['source']}" if fallback["source"] else ""
        yield f"fell back: {fallback['operator']}{place}: {fallback['reason']}"
    for number, delegate in enumerate(method["delegates"]):
        device = f", for device {delegate['device']}" if "device" in delegate else ""
        yield f"delegate {number}: {delegate['backend']}{device}"
        if "methods" in delegate:
            yield from _indent(_program(delegate))


def _program(program: Report) -> Iterator[str]:
    for method in program["methods"]:
        yield f"method {method['name']}"
        yield from _indent(_method(method))
    weights = program["weights"]
    sizes = "".join(f", {spell_bytes(size)} of {dtype}" for dtype, size in weights["bytes"].items())
    yield f"weights: {weights['count']}{sizes}" + (", intact" if "intact" in weights else "")
    rows = [[f"{w['dtype']}{w['shape']}", spell_bytes(w["bytes"])] for w in weights.get("each", ())]
    yield from _indent(table(rows, right=(1,)))
    yield from _attachments(program)


def _method(method: Report) -> Iterator[str]:
    rows = _ports("input", method["inputs"]) + _ports("result", method["results"])
    rows += _ports("state", method["state"])
    rows += [["size", size["name"], _bounds(size)] for size in method["sizes"]]
    yield from table(rows)
    yield from _counts("nodes", method["operators"])
    if "graph" in method:
        yield "graph:"
        yield from _indent(_graph(method["graph"]))
    if plan := method.get("plan"):
        yield f"kernels on {plan['device']}, for inputs {plan['shapes']}: {len(plan['kernels'])}"
        yield from _indent(plan["kernels"])


def _graph(graph: Report) -> Iterator[str]:
    for number, node in enumerate(graph["nodes"]):
        yield f"%{number}: {node['type']} = {node['operator']}{_values(node['inputs'])}"
        for role, inner in node.get("graphs", {}).items():
            yield from _indent([f"{role}:", *_indent(_graph(inner))])
    yield f"outputs{_values(graph['outputs'])}"


def _values(numbers: Iterable[int]) -> str:
    return "".join(f" %{number}" for number in numbers)


def _ports(role: str, ports: Iterable[Report]) -> list[list[str]]:
    return [[role, port["name"], Port(**port).type] for port in ports]


def _bounds(size: Report) -> str:
    words = (("at least", size["min"]), ("at most", size["max"]))
    return ", ".join(f"{word} {bound}" for word, bound in words if bound is not None)


def _counts(title: str, counts: dict[str, int]) -> Iterator[str]:
    yield f"{title}: {sum(counts.values())}"
    listed = ", ".join(f"{name}={count}" for name, count in counts.items())
    yield from _indent(textwrap.wrap(listed, _WIDTH, break_long_words=False))


def _attachments(program: Report) -> Iterator[str]:
    for name, size in program["attachments"].items():
        yield f"attachment {name}: {spell_bytes(size)}"


def _indent(lines: Iterable[str]) -> Iterator[str]:
    return (f"  {line}" for line in lines)
