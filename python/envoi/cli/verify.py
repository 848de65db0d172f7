"""Compares a model on Envoi with PyTorch, and names the first node that diverges."""

import argparse
import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import envoi
from envoi._text import table
from envoi.cli._description import Description
from envoi.cli._errors import FAILURE, SUCCESS, CommandError, blame
from envoi.cli._inputs import add_input_options, choose_inputs, make_up
from envoi.cli._options import add_device_options
from envoi.cli._output import print_result, progress, working
from envoi.cli._runners import to_torch
from envoi.cli._sources import Traced, add_source_options, find_source, trace


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source_options(parser)
    add_input_options(parser, default="the examples that it is exported with")
    add_device_options(parser)
    parser.add_argument(
        "--tolerance",
        type=_parse_tolerance,
        metavar="X",
        help="as a share of a tensor's largest value (default: by dtype, 1e-4 for float32)",
    )


def run(arguments: argparse.Namespace) -> int:
    if Path(arguments.source).suffix.lower() in (".envoi", ".pte"):
        raise CommandError("PyTorch cannot run that; give the .pt2 file or name that it came from")
    load = functools.partial(
        envoi.load,
        device=arguments.device,
        threads=arguments.threads,
        precision=arguments.precision,
    )
    with working(f"Comparing {arguments.source}"):
        source = find_source(arguments.source)
        if source.kind == "language":
            raise CommandError("verify does not take a model that generates text")
        from envoi._comparison import default_tolerance
        from envoi._verify import Verifier

        traced = trace(source, arguments)
        program = envoi.export(traced.exported)
        model = load(program)
        tolerance = arguments.tolerance
        if tolerance is None:
            tolerance = default_tolerance(traced.exported, arguments.precision)
        inputs = _inputs(arguments, traced, program)
        with blame("PyTorch cannot run the model"):
            verifier = Verifier(traced.exported, inputs, load, tolerance)
            differences = verifier.compare(model)

    agrees = not any(difference.exceeds(tolerance) for difference in differences.values())
    divergence = None
    if not agrees:
        with progress("Searching", verifier.search_length, "cut") as bar:
            divergence = verifier.locate(bar.update)
    report = {
        "device": model.device,
        "tolerance": tolerance,
        "agrees": agrees,
        "results": [{"name": name, **dataclasses.asdict(d)} for name, d in differences.items()],
        "divergence": divergence and dataclasses.asdict(divergence),
    }
    print_result(arguments, report, _lines(report))
    return SUCCESS if agrees else FAILURE


def _inputs(arguments: argparse.Namespace, traced: Traced, program: envoi.Program) -> list[Any]:
    import torch
    from torch.export.graph_signature import ConstantArgument, InputKind
    from torch.utils import _pytree as pytree

    (method,) = Description(program._core).methods
    ports = method.inputs
    arrays = choose_inputs(arguments, ports, traced.task)
    if arrays is None and traced.exported.example_inputs is None:
        arrays = make_up(ports, method.input_shapes([]))
    if arrays is not None:
        return [to_torch(array) for array in arrays]
    specs = traced.exported.graph_signature.input_specs
    given = [spec.arg for spec in specs if spec.kind == InputKind.USER_INPUT]
    leaves = zip(pytree.tree_leaves(traced.exported.example_inputs), given, strict=True)
    examples = [leaf for leaf, argument in leaves if not isinstance(argument, ConstantArgument)]
    return [
        torch.as_tensor(example, dtype=getattr(torch, port.dtype)).detach()
        for example, port in zip(examples, ports, strict=True)
    ]


def _lines(report: dict[str, Any]) -> Iterator[str]:
    yield from table([[r["name"], f"{r['error']:.1e}", r["detail"]] for r in report["results"]])
    verdict = "agrees with PyTorch within" if report["agrees"] else "differs from PyTorch by over"
    yield f"Envoi on {report['device']} {verdict} {report['tolerance']:g}."
    if divergence := report["divergence"]:
        inside = f", in {divergence['module']}" if divergence["module"] else ""
        yield f"First to diverge: {divergence['node']} ({divergence['operator']}){inside}"
        yield f"  {divergence['source'] or 'torch recorded no line for it'}"
        yield "  error {error:.1e}: {detail}".format(**divergence["difference"])
        if divergence["magnifies"]:
            yield "  It magnifies earlier rounding: given Envoi's operands, PyTorch agrees."
        else:
            yield "  PyTorch does not give Envoi's result even when it is given Envoi's operands."
    elif not report["agrees"]:
        yield "No one node is the cause: the graph agrees when its values are returned."


def _parse_tolerance(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"expected a number that is 0 or more, not {text!r}")
