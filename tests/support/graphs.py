"""Programs built from the IR's operators, with no PyTorch in between."""

import numpy as np

import envoi
from envoi import _core


def weight(array):
    array = np.asarray(array, order="C")
    return _core.Weight(array.dtype.name, array.shape, array.reshape(-1).view(np.uint8))


def constant(graph, array):
    return graph.add("constant", [], weight=weight(array))


def add_method(writer, name, inputs, build, symbols=()):
    """`inputs` are (dtype, shape) pairs. `build(graph, *values)` gives the results."""
    graph = _core.Graph()
    values = [graph.add("input", [], dtype=dtype, shape=shape) for dtype, shape in inputs]
    results = build(graph, *values)
    for result in results:
        graph.add_output(result)
    writer.add_method(
        name,
        graph,
        symbols=[(symbol, None, None) for symbol in symbols],
        input_names=[f"x{position}" for position in range(len(inputs))],
        states=[],
        output_roles=[("result", 0)] * len(results),
        call_spec="",
    )


def program(inputs, build, symbols=(), attachments=None):
    """It takes its inputs by position, and gives a tuple."""
    writer = _core.ProgramWriter()
    add_method(writer, "forward", inputs, build, symbols)
    for name, data in (attachments or {}).items():
        writer.add_attachment(name, data)
    return envoi.Program(writer.finish())
