"""What a .envoi program holds, in the terms that `envoi inspect` uses."""

import argparse
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from envoi import _core
from envoi.cli._errors import CommandError, UsageError
from envoi.cli._inputs import Port


@dataclass(frozen=True)
class Symbol:
    """A dynamic size and its bounds."""

    name: str
    min: int | None
    max: int | None


@dataclass(frozen=True)
class Node:
    #: The operator and its attributes.
    text: str
    type: str
    inputs: list[int]
    #: Those of a branch or a loop.
    graphs: dict[str, "Graph"]
    is_constant: bool

    @property
    def operator(self) -> str:
        return self.text.partition("(")[0]


@dataclass(frozen=True)
class Graph:
    nodes: list[Node]
    outputs: list[int]

    def walk(self) -> Iterator[Node]:
        for node in self.nodes:
            yield node
            for graph in node.graphs.values():
                yield from graph.walk()


class Method:
    def __init__(self, program: _core.Program, position: int, whole: dict[str, Any]) -> None:
        self._program, self._position = program, position
        stored = whole["methods"][position]
        self.name: str = stored["name"]
        self.symbols = [Symbol(*symbol) for symbol in stored["symbols"]]
        self.graph = self._read_graph(stored["graph"])

        nodes, outputs = stored["graph"]["nodes"], stored["graph"]["outputs"]
        state_names = [whole["states"][state]["name"] for state in stored["states"]]
        names = [*stored["input_names"], *state_names]
        ports = [self._port(name, node) for name, node in zip(names, nodes, strict=False)]
        self.inputs = ports[: len(stored["input_names"])]
        self.states = ports[len(self.inputs) :]
        roles = list(zip(outputs, stored["output_roles"], strict=True))
        results = [output for output, (kind, _) in roles if kind == "result"]
        self.results = [self._port(str(at), nodes[output]) for at, output in enumerate(results)]
        #: What becomes of each node that is an output.
        self.uses = [(output, f"result {at}") for at, output in enumerate(results)]
        self.uses += [
            (output, f"new {names[target]}")
            for output, (kind, target) in roles
            if kind == "write_input"
        ]

    def input_shapes(self, sizes: Sequence[tuple[str, int]]) -> list[list[int]]:
        """A dynamic size that is not given is 1, or as near to it as its bounds allow."""
        given = dict(sizes)
        values = []
        for symbol in self.symbols:
            least = max(1, symbol.min or 0)
            values.append(given.get(symbol.name, least if symbol.max != 0 else 0))
        try:
            return _core.input_shapes(self._program, self._position, values)
        except _core.GraphError as error:
            raise CommandError(f"the inputs cannot have these sizes: {error}") from error

    def _read_graph(self, stored: dict[str, Any]) -> Graph:
        nodes = [
            Node(
                # Only a check's attributes hold text, in which "s0" is no symbol.
                node["text"] if node["operator"] == "check" else self._name_symbols(node["text"]),
                self._port("", node).type,
                node["inputs"],
                {name: self._read_graph(graph) for name, graph in node["graphs"].items()},
                node["operator"] in ("constant", "literal"),
            )
            for node in stored["nodes"]
        ]
        return Graph(nodes, stored["outputs"])

    def _port(self, name: str, node: dict[str, Any]) -> Port:
        shape = [self._name_symbols(s) if isinstance(s, str) else s for s in node["shape"]]
        return Port(name, node["dtype"], shape)

    def _name_symbols(self, text: str) -> str:
        return re.sub(r"\bs(\d+)\b", lambda match: self.symbols[int(match[1])].name, text)


class Description:
    def __init__(self, program: _core.Program) -> None:
        stored = _core.describe(program)
        self.program = program
        self.methods = [Method(program, at, stored) for at in range(len(stored["methods"]))]
        #: The dtype, shape and bytes of each, the initial values of states included.
        self.weights: list[dict[str, Any]] = stored["weights"]
        #: The size of each, by its name.
        self.attachments: dict[str, int] = stored["attachments"]

    def keep_method(self, name: str | None) -> None:
        """A delegate calls one method of its program: that of this name, or else the first."""
        self.methods = [method for method in self.methods if name in (None, method.name)][:1]


def add_size_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--size",
        action="append",
        default=[],
        type=_parse_size,
        metavar="NAME=N",
        help="a dynamic size of the made-up inputs (default: 1, or its least); may be repeated",
    )


def require_known_sizes(sizes: Sequence[tuple[str, int]], methods: Sequence[Method]) -> None:
    known = dict.fromkeys(symbol.name for method in methods for symbol in method.symbols)
    for name, _ in sizes:
        if name not in known:
            listed = ", ".join(known) or "none"
            raise UsageError(f"the model has no dynamic size '{name}'; it has {listed}")


def _parse_size(text: str) -> tuple[str, int]:
    if not (match := re.fullmatch(r"(.+)=([0-9]{1,18})", text)):
        raise argparse.ArgumentTypeError(f"expected NAME=N, such as batch=8, not {text!r}")
    return match[1], int(match[2])
