"""The backend of `torch.compile(model, backend="envoi")`, which torch finds by its entry point."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Graph, GraphModule, Node
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from envoi._compile.composites import keeping_composites
from envoi._compile.freezing import Freezer, Runner
from envoi._compile.fused import DECOMPOSITIONS, restore_attention
from envoi._core import InputError, UnsupportedError
from envoi._extras import require
from envoi._lowering.flat import flat_program
from envoi._lowering.program import lower
from envoi._lowering.registry import named_arguments
from envoi._model import load
from envoi._program import Program

_OPTIONS = ("device", "threads", "precision", "freeze")
#: The kinds of output that are no view of an input or of another output.
_FRESH = ("non_alias", "unsafe_view_alias")

#: Makes one of the graph's outputs from its inputs and the program's results.
Finisher = Callable[[Sequence[Any], Sequence[Any]], Any]


def backend(
    module: GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Any:
    """`options` may hold the `device`, `threads` and `precision` of `envoi.load`, and `freeze`."""
    require("export")
    if mode is not None:
        raise InputError(f"Envoi has no modes, so it cannot take mode={mode!r}")
    if unknown := sorted(set(options or ()) - set(_OPTIONS)):
        raise InputError(f"Envoi's options are {', '.join(_OPTIONS)}, not {unknown[0]!r}")
    # AOTAutograd takes care of inputs that are changed or alias each other, and of views of them.
    direct: list[Callable[[Sequence[Any]], list[Any]]] = []

    def compile_graph(graph: GraphModule, examples: Sequence[Any]) -> Any:
        run = _compile(graph, options or {})
        if _needs_no_wrapper(module.graph, graph.graph):
            direct.append(run)
        return run

    compiler = aot_autograd(
        fw_compiler=_refuse_gradients,
        inference_compiler=compile_graph,
        decompositions=DECOMPOSITIONS,
    )
    with keeping_composites(example_inputs):
        wrapped = compiler(module, example_inputs)
    # Its wrappers go over every input, which takes as long as a small model does on a GPU.
    return (lambda *inputs: direct[0](inputs)) if direct else wrapped


def _needs_no_wrapper(dynamos: Graph, functional: Graph) -> bool:
    """Whether the two graphs take and give the same plain values, and change none."""
    metadata = torch._guards.TracingContext.get().fw_metadata
    counts = [
        (len(graph.find_nodes(op="placeholder")), len(graph.output_node().args[0]))
        for graph in (dynamos, functional)
    ]
    examples = (node.meta.get("example_value") for node in dynamos.nodes)
    return (
        counts[0] == counts[1] == (len(metadata.input_info), len(metadata.output_info))
        and not any(map(is_traceable_wrapper_subclass, examples))
        and not any(x.mutates_data or x.mutates_metadata for x in metadata.input_info)
        and all(x.output_type.name in _FRESH and not x.dynamic_dims for x in metadata.output_info)
        and metadata.grad_enabled_mutation is None
    )


def _refuse_gradients(module: GraphModule, example_inputs: Sequence[Any]) -> NoReturn:
    raise UnsupportedError(
        "Envoi runs inference only, but this call needs gradients; "
        "make it under torch.inference_mode() or torch.no_grad()"
    )


def _compile(
    module: GraphModule, options: Mapping[str, Any]
) -> Callable[[Sequence[Any]], list[Any]]:
    graph, finishers = _rewrite(module.graph)
    examples = [node.meta.get("val") for node in graph.nodes]
    on_cuda = any(isinstance(value, torch.Tensor) and value.is_cuda for value in examples)
    settings = {"device": "cuda" if on_cuda else "cpu", **options}
    positions = _steady_inputs(graph) if settings.pop("freeze", True) else []
    # Even if this program never runs, it tells now of what Envoi cannot lower.
    unfrozen = _lower(module, graph, {})

    def compiler(constants: Mapping[int, torch.Tensor]) -> Runner:
        program, sources = _lower(module, graph, constants) if constants else unfrozen
        model = load(program, **settings)
        return lambda inputs: model(*[inputs[source] for source in sources])

    evaluate = Freezer(compiler, positions, _statistics(graph)) if positions else compiler({})

    def run(inputs: Sequence[Any]) -> list[Any]:
        results = evaluate(inputs)
        return [finish(inputs, results) for finish in finishers]

    run._boxed_call = True  # type: ignore[attr-defined]
    return run


def _steady_inputs(graph: Graph) -> list[int]:
    """The positions of the parameters and buffers that the graph reads and does not write."""
    metadata = torch._guards.TracingContext.get().fw_metadata
    placeholders = graph.find_nodes(op="placeholder")
    if len(metadata.input_info) != len(placeholders):
        # A tensor subclass has been taken apart, so the positions are not the graph's.
        return []
    steady = set(metadata.static_input_indices) - set(metadata.mutated_inp_runtime_indices)
    return [
        position
        for position, node in enumerate(placeholders)
        if position in steady and node.users and _has_fixed_shape(node.meta.get("val"))
    ]


def _has_fixed_shape(example: Any) -> bool:
    return isinstance(example, torch.Tensor) and all(type(size) is int for size in example.shape)


def _statistics(graph: Graph) -> set[int]:
    """The positions of the inputs that are batch norm's running statistics."""
    calls = (node for node in graph.nodes if isinstance(node.target, torch._ops.OpOverload))
    found = {
        named_arguments(node).get(name)
        for node in calls
        for name in ("running_mean", "running_var")
    }
    return {at for at, node in enumerate(graph.find_nodes(op="placeholder")) if node in found}


def _lower(
    module: GraphModule, original: Graph, constants: Mapping[int, torch.Tensor]
) -> tuple[Program, list[int]]:
    """A program, and the positions of the inputs that it takes."""
    graph = Graph()
    graph.output(graph.graph_copy(original, {}))
    names = (node.target for node in graph.find_nodes(op="get_attr"))
    attributes = {name: operator.attrgetter(name)(module) for name in names}
    sources = []
    for position, node in enumerate(graph.find_nodes(op="placeholder")):
        if position in constants:
            attributes[name := f"frozen_{position}"] = constants[position]
            with graph.inserting_before(min(node.users)):
                node.replace_all_uses_with(graph.get_attr(name), propagate_meta=True)
            graph.erase_node(node)
        # An unused input may still be the only one that tells a size.
        elif node.users or _tells_sizes(node.meta.get("val")):
            sources.append(position)
        else:
            graph.erase_node(node)
    # The graph's constants are real tensors, whose values the lowering reads.
    with unset_fake_temporarily():
        flat = flat_program(GraphModule(attributes, graph), graph, None)
        return Program(lower({"forward": flat})), sources


def _tells_sizes(example: Any) -> bool:
    return isinstance(example, torch.Tensor | torch.SymInt) and not _has_fixed_shape(example)


def _rewrite(original: Graph) -> tuple[Graph, list[Finisher]]:
    """The graph to lower, and how to give each output."""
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
    return graph, finishers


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
