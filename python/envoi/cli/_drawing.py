"""Draws graphs with Graphviz."""

import itertools
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path

from envoi._text import plain
from envoi.cli._description import Graph, Method
from envoi.cli._errors import CommandError
from envoi.cli._files import writing

DRAWING_SUFFIXES = (".svg", ".png", ".pdf", ".dot")

_LONGEST_LINE = 80
_PORT = ", shape=ellipse, fillcolor=lightyellow"


def draw(methods: Sequence[tuple[str, Method]], path: Path) -> None:
    """Each method is a box with its title."""
    text = "\n".join(_Writer().lines(methods)).encode()
    kind = path.suffix.lower().removeprefix(".")
    if kind != "dot":
        if (dot := shutil.which("dot")) is None:
            raise CommandError(f"a .{kind} needs Graphviz's dot program; install it, or write .dot")
        drawn = subprocess.run([dot, f"-T{kind}"], input=text, capture_output=True)
        if drawn.returncode != 0:
            raise CommandError(f"Graphviz failed: {drawn.stderr.decode(errors='replace').strip()}")
        text = drawn.stdout
    with writing(path) as draft:
        draft.write_bytes(text)


def _label(*lines: str) -> str:
    """Graphviz gives a meaning to backslashes and to entities, even between quotes."""
    cut = (plain(line) for line in lines)
    cut = (line if len(line) <= _LONGEST_LINE else line[: _LONGEST_LINE - 1] + "…" for line in cut)
    escaped = (line.replace("\\", "\\\\").replace("&", "&amp;").replace('"', '\\"') for line in cut)
    return 'label="' + "\\n".join(escaped) + '"'


def _constants(graph: Graph) -> set[int]:
    """Weights, literals, and what is computed from them alone."""
    found: set[int] = set()
    for at, node in enumerate(graph.nodes):
        if node.is_constant or (node.inputs and not node.graphs and found.issuperset(node.inputs)):
            found.add(at)
    return found


class _Writer:
    """Only labels hold a model's names. The ids are numbers."""

    def __init__(self) -> None:
        self._ids = itertools.count()

    def lines(self, methods: Sequence[tuple[str, Method]]) -> Iterator[str]:
        yield "digraph envoi {"
        yield 'graph [fontname="sans-serif", ranksep=0.25, nslimit=4];'
        yield 'node [fontname="sans-serif", fontsize=10, shape=box, style=filled, fillcolor=white];'
        for title, method in methods:
            names = [port.name for port in (*method.inputs, *method.states)]
            yield from self._cluster(next(self._ids), title, method.graph, names, method.uses)
        yield "}"

    def _cluster(
        self,
        number: int,
        title: str,
        graph: Graph,
        input_names: Sequence[str],
        uses: Sequence[tuple[int, str]],
    ) -> Iterator[str]:
        yield f"subgraph cluster_{number} {{ {_label(title)};"
        # Constants would be most of the boxes, so their users list them.
        hidden = _constants(graph) - {output for output, _ in uses}
        for at, node in enumerate(graph.nodes):
            if at in hidden:
                continue
            if at < len(input_names):
                yield f"n{number}_{at} [{_label(input_names[at], node.type)}{_PORT}];"
                continue
            constants = [graph.nodes[operand] for operand in node.inputs if operand in hidden]
            listed = [f"with constant {constant.type}" for constant in constants]
            yield f"n{number}_{at} [{_label(f'%{at} {node.text}', *listed, node.type)}];"
            for operand in node.inputs:
                if operand not in hidden:
                    yield f"n{number}_{operand} -> n{number}_{at};"
            for role, inner in node.graphs.items():
                results = [(output, f"output {i}") for i, output in enumerate(inner.outputs)]
                yield from self._cluster(next(self._ids), f"{role} of %{at}", inner, (), results)
        for position, (output, use) in enumerate(uses):
            yield f"o{number}_{position} [{_label(use)}{_PORT}];"
            yield f"n{number}_{output} -> o{number}_{position};"
        yield "}"
