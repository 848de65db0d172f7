"""Shows what a .envoi or a .pte file holds, and how a device will run it."""

import argparse
import collections
import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import envoi
from envoi import _core
from envoi.cli import _pte
from envoi.cli._description import Description, Graph, Method, add_size_option, require_known_sizes
from envoi.cli._drawing import DRAWING_SUFFIXES, draw
from envoi.cli._errors import SUCCESS, CommandError, UsageError
from envoi.cli._files import require_target
from envoi.cli._inputs import Port, make_up
from envoi.cli._listing import list_file
from envoi.cli._options import add_device_options, add_model_argument
from envoi.cli._output import print_result, working
from envoi.cli._runners import run_flat

Report = dict[str, Any]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser)
    parser.add_argument("--nodes", action="store_true", help="list every node")
    parser.add_argument("--weights", action="store_true", help="list every weight")
    parser.add_argument(
        "--graph", type=Path, metavar="FILE", help="draw the graph as .svg, .png, .pdf or .dot"
    )
    parser.add_argument(
        "--check", action="store_true", help="read all the weights, and fail if any is damaged"
    )
    parser.add_argument(
        "--plan", action="store_true", help="list the kernels of one call with made-up inputs"
    )
    add_size_option(parser)
    add_device_options(parser)


def run(arguments: argparse.Namespace) -> int:
    sets_plan = arguments.size or arguments.threads or arguments.precision
    if not arguments.plan and (sets_plan or arguments.device != "auto"):
        raise UsageError("--device, --threads, --precision and --size go with --plan")
    if arguments.graph:
        require_target(arguments.graph, DRAWING_SUFFIXES)
    with working(f"Inspecting {arguments.model}"):
        inspector = _Inspector(arguments)
        if _pte.is_pte(arguments.model):
            report = {"format": "pte", **inspector.describe_pte(_pte.Pte(arguments.model))}
        else:
            description = Description(_core.Program.open(arguments.model))
            report = {"format": "envoi", **inspector.describe(description, "", "auto")}
        require_known_sizes(arguments.size, [method for _, method in inspector.methods])
        if arguments.graph:
            draw(inspector.methods, arguments.graph)
    report = {"file": str(arguments.model), "bytes": arguments.model.stat().st_size, **report}
    print_result(arguments, report, list_file(report))
    return SUCCESS


class _Inspector:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self._arguments = arguments
        #: Those described so far, each with a title for its drawing.
        self.methods: list[tuple[str, Method]] = []

    def describe_pte(self, pte: _pte.Pte) -> Report:
        if self._arguments.check:
            pte.check_named_weights()
        methods = [
            {
                "name": method.name,
                "inputs": _ports(method.inputs),
                "results": _ports(method.results),
                "executorch_kernels": dict(method.kernels),
                "fallbacks": method.fallbacks,
                "delegates": list(self._describe_delegates(method)),
            }
            for method in pte.methods
        ]
        sizes = {name: len(contents) for name, contents in pte.attachments.items()}
        return {"methods": methods, "attachments": sizes}

    def describe(self, description: Description, title: str, device: str) -> Report:
        """`device` is the one that the file asks for."""
        arguments = self._arguments
        self.methods += [(title + method.name, method) for method in description.methods]
        by_dtype = collections.Counter[str]()
        for weight in description.weights:
            by_dtype[weight["dtype"]] += weight["bytes"]
        weights: Report = {"count": len(description.weights), "bytes": dict(by_dtype)}
        if arguments.weights:
            weights["each"] = description.weights
        if arguments.check:
            description.program.check_weights()
            weights["intact"] = True

        methods = [self._describe_method(method) for method in description.methods]
        if arguments.plan:
            device = device if arguments.device == "auto" else arguments.device
            model = envoi.load(
                envoi.Program(description.program),
                device,
                arguments.threads,
                precision=arguments.precision,
            )
            for method, entry in zip(description.methods, methods, strict=True):
                entry["plan"] = _plan(model.method(method.name), method, arguments.size)
        return {"methods": methods, "weights": weights, "attachments": description.attachments}

    def _describe_delegates(self, method: _pte.Method) -> Iterator[Report]:
        for number, delegate in enumerate(method.delegates):
            entry: Report = {"backend": delegate.backend}
            if delegate.description and delegate.device:
                title = f"{method.name}, delegate {number}: "
                entry["device"] = delegate.device
                entry |= self.describe(delegate.description, title, delegate.device)
            yield entry

    def _describe_method(self, method: Method) -> Report:
        computed = (n for n in method.graph.walk() if not n.is_constant and n.operator != "input")
        operators = collections.Counter(node.operator for node in computed)
        report = {
            "name": method.name,
            "inputs": _ports(method.inputs),
            "results": _ports(method.results),
            "state": _ports(method.states),
            "sizes": [dataclasses.asdict(symbol) for symbol in method.symbols],
            "operators": dict(operators.most_common()),
        }
        return report | ({"graph": _graph(method.graph)} if self._arguments.nodes else {})


def _plan(model: envoi.Model, method: Method, sizes: Sequence[tuple[str, int]]) -> Report:
    """A device makes its plans as it runs, since branches and sizes may depend on values."""
    shapes = method.input_shapes(sizes)
    try:
        run_flat(model, make_up(method.inputs, shapes))
    except envoi.InputError as error:
        raise CommandError(f"the model refuses inputs made up as {shapes}: {error}") from error
    kernels = model._core.describe_last_run().splitlines()
    return {"device": model.device, "shapes": shapes, "kernels": kernels}


def _ports(ports: Iterable[Port]) -> list[Report]:
    return [dataclasses.asdict(port) for port in ports]


def _graph(graph: Graph) -> Report:
    nodes = [
        {"operator": node.text, "type": node.type, "inputs": node.inputs}
        | ({"graphs": {role: _graph(g) for role, g in node.graphs.items()}} if node.graphs else {})
        for node in graph.nodes
    ]
    return {"nodes": nodes, "outputs": graph.outputs}
