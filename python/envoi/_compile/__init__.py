"""The backend of `torch.compile(model, backend="envoi")`, which torch finds by its entry point.

Parameters stay inputs of the program. Nothing tells when one changes (a write through `.data` or
NumPy leaves no mark), so a packed or folded copy could go stale.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Graph, GraphModule, Node

from envoi._compile.fused import DECOMPOSITIONS, restore_attention
from envoi._core import InputError, UnsupportedError
from envoi._extras import require
from envoi._lowering.flat import flat_program
from envoi._lowering.program import lower
from envoi._model import load
from envoi._program import Program

_OPTIONS = ("device", "threads")

#: Makes one of the graph's outputs from its inputs and the program's results.
Finisher = Callable[[Sequence[Any], Sequence[Any]], Any]


def backend(
    module: GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Any:
    """`options` may hold the `device` and `threads` of `envoi.load`."""
    require("export")
    if mode is not None:
        raise InputError(f"Envoi has no modes, so it cannot take mode={mode!r}")
    if unknown := sorted(set(options or ()) - set(_OPTIONS)):
        raise InputError(f"Envoi's options are {' and '.join(_OPTIONS)}, not {unknown[0]!r}")
    # AOTAutograd takes care of inputs that are changed or alias each other, and of views of them.
    compile_graph = functools.partial(_compile, options=options or {})
    compiler = aot_autograd(
        fw_compiler=_refuse_gradients,
        inference_compiler=compile_graph,
        decompositions=DECOMPOSITIONS,
    )
    return compiler(module, example_inputs)


def _refuse_gradients(module: GraphModule, example_inputs: Sequence[Any]) -> NoReturn:
    raise UnsupportedError(
        "Envoi runs inference only, but this call needs gradients; "
        "make it under torch.inference_mode() or torch.no_grad()"
    )


def _compile(
    module: GraphModule, example_inputs: Sequence[Any], options: Mapping[str, Any]
) -> Callable[[list[Any]], list[Any]]:
    graph, sources, finishers = _rewrite(module.graph)
    examples = [node.meta.get("val") for node in graph.nodes]
    on_cuda = any(isinstance(value, torch.Tensor) and value.is_cuda for value in examples)
    # The graph's constants are real tensors, whose values the lowering reads.
    with unset_fake_temporarily():
        program = Program(lower({"forward": flat_program(module, graph, None)}))
    model = load(program, **{"device": "cuda" if on_cuda else "cpu", **options})

    def run(inputs: list[Any]) -> list[Any]:
        results = model(*(inputs[source] for source in sources))
        return [finish(inputs, results) for finish in finishers]

    run._boxed_call = True  # type: ignore[attr-defined]
    return run


def _rewrite(original: Graph) -> tuple[Graph, list[int], list[Finisher]]:
    """The graph to lower, the positions of the inputs it keeps, and how to give each output."""
    graph, copies = Graph(), dict[Node, Node]()
    outputs = graph.graph_copy(original, copies)
    placeholders = list(graph.find_nodes(op="placeholder"))
    results: list[Node] = []
    finishers: list[Finisher] = []
    for output in outputs:
        if not isinstance(output, Node):
            finishers.append(functools.partial(_constant, output))
        elif output.op == "placeholder":
            finishers.append(functools.partial(_input, placeholders.index(output)))
        elif isinstance(example := output.meta["val"], torch.Tensor):
            order = _memory_order(example)
            finishers.append(functools.partial(_tensor, len(results), order, example.device))
            results.append(_permuted(output, order))
        else:
            finishers.append(functools.partial(_number, len(results)))
            results.append(output)
    graph.output(tuple(results))
    restore_attention(graph)

    sources = []
    for position, node in enumerate(placeholders):
        example = node.meta.get("val")
        # An unused input may still be the only one that tells a size.
        if node.users or isinstance(example, torch.Tensor | torch.SymInt):
            sources.append(position)
        else:
            graph.erase_node(node)
    return graph, sources, finishers


def _memory_order(example: torch.Tensor) -> list[int] | None:
    """The axes from outermost to innermost, unless that is the order which they have.

    Envoi's results are row-major, but the code that follows may rely on eager's strides.
    """
    if torch._prims_common.is_contiguous_or_false(example):
        return None
    order = torch._prims_common.compute_elementwise_output_logical_to_physical_perm(example)[0]
    return list(order)


def _permuted(node: Node, order: list[int] | None) -> Node:
    if order is None:
        return node
    permuted = node.graph.call_function(torch.ops.aten.permute.default, (node, order))
    permuted.meta["val"] = node.meta["val"].permute(order)
    return permuted


def _constant(value: Any, inputs: Sequence[Any], results: Sequence[Any]) -> Any:
    return value


def _input(position: int, inputs: Sequence[Any], results: Sequence[Any]) -> Any:
    return inputs[position]


def _number(position: int, inputs: Sequence[Any], results: Sequence[Any]) -> Any:
    return results[position]


def _tensor(
    position: int,
    order: list[int] | None,
    device: torch.device,
    inputs: Sequence[Any],
    results: Sequence[Any],
) -> torch.Tensor:
    result = results[position].to(device)
    return result if order is None else result.movedim(tuple(range(len(order))), order)
