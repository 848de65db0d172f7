"""Traces the definition of an operator that has no handler: torch's own, or a user's."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx import GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.fx.node import map_arg

from envoi._decompositions import REGISTERED
from envoi._lowering import registered
from envoi._lowering.aliasing import is_in_place
from envoi._lowering.autocast import autocasting
from envoi._lowering.fake_tensors import forgetting_changed_values, tracing_data
from envoi._lowering.guards import dynamic_sizes, only_excludes_tiny_sizes
from envoi._lowering.registry import aten_op, functional_name
from envoi._lowering.size_questions import Answers, SizeQuestions
from envoi._lowering.symbolic import expression_of
from envoi._lowering.trace_errors import PACKED_ADVICE, without_dumps
from envoi._lowering.unsupported import Unsupported

# Stands in, while tracing, for a size that depends on data.
_TYPICAL_SIZE = 8


@dataclass(frozen=True)
class Decomposition:
    """Its inputs are the node's `all_input_nodes`."""

    module: GraphModule
    # Each symbol is one axis of an input, or a whole input that is a number.
    symbols: list[tuple[sympy.Symbol, int, int | None]]
    # What tracing assumed about the symbols.
    guards: list[sympy.Basic]
    # What a user's function was told about them.
    answers: Answers


@dataclass(frozen=True)
class _Dynamic:
    """A size known at run time. Equal ones have the same number."""

    number: int
    hint: int


@dataclass(frozen=True)
class _Call:
    """All that a decomposition depends on, so that the layers of a model can share one."""

    op: torch._ops.OpOverload
    operands: tuple[Any, ...]
    spelling: str
    node: Node

    def __hash__(self) -> int:
        return hash((self.op, self.operands, self.spelling))

    def __eq__(self, other: Any) -> bool:
        return (self.op, self.operands, self.spelling) == (other.op, other.operands, other.spelling)


def decompose(node: Node) -> Decomposition:
    op = aten_op(node.target)
    if not isinstance(op, torch._ops.OpOverload):
        raise Unsupported("Envoi has no lowering for it")
    dynamic: dict[sympy.Expr, _Dynamic] = {}

    def describe(example: Any) -> Any:
        if isinstance(example, torch.Tensor):
            return example.dtype, tuple(map(describe, example.shape))
        if type(example) not in (int, torch.SymInt):
            raise Unsupported(f"an argument known only at run time ({example}) is not supported")
        expression = expression_of(example)
        if isinstance(expression, int):
            return expression
        hint = _TYPICAL_SIZE if example.node.hint is None else int(example.node.hint)
        return dynamic.setdefault(expression, _Dynamic(len(dynamic), hint))

    inputs = node.all_input_nodes
    operands = tuple(describe(operand.meta["val"]) for operand in inputs)
    spelling = repr(map_arg((node.args, node.kwargs), lambda operand: {inputs.index(operand)}))
    call = _Call(op, operands, spelling, node)
    return _decompose_registered(call) if op in REGISTERED else _decompose(call)


def _decompose_registered(call: _Call) -> Decomposition:
    """It is not cached, since the function may read tensors and settings that change."""
    function, questions = registered.with_defaults(call.op, REGISTERED[call.op]), SizeQuestions()
    try:
        with without_dumps(), forgetting_changed_values(), tracing_data():
            traced = _trace(call, function, questions)
    except Exception as error:
        raise Unsupported(registered.describe_failure(error)) from error
    if any(map(_fixes_a_size, traced.guards)):
        raise Unsupported(
            "its registered decomposition fixes a dynamic size, as len(), int() and range() do"
        )
    if traced.module.graph.find_nodes(op="call_function", target=call.op):
        raise Unsupported("its registered decomposition calls the operator itself")
    results = map_arg(traced.module.graph.output_node().args[0], lambda node: node.meta["val"])
    registered.require_same_results(results, call.node.meta["val"])
    return traced


def _functional_form(op: torch._ops.OpOverload) -> torch._ops.OpOverload | None:
    namespace, name = op._schema.name.split("::")
    packet = getattr(getattr(torch.ops, namespace), functional_name(name), None)
    wanted = [(argument.name, str(argument.type)) for argument in op._schema.arguments[1:]]
    for overload in packet.overloads() if packet else ():
        candidate = getattr(packet, overload)
        arguments = candidate._schema.arguments[1:]
        if [(argument.name, str(argument.type)) for argument in arguments] == wanted:
            return candidate
    return None


def _definitions(call: _Call) -> list[Callable[..., Any]]:
    """What eager PyTorch runs if that is made of other operators, and torch's reference."""
    op = call.op
    if is_in_place(call.node):
        found = [_functional_form(op)]
    else:
        found = [op.decompose if op._can_decompose() else None, decomposition_table.get(op)]
    return [definition for definition in found if definition is not None]


@functools.lru_cache(maxsize=256)
def _decompose(call: _Call) -> Decomposition:
    reason = "Envoi has no lowering for it"
    if "packed_sequence" in call.op.name() or "pack_padded" in call.op.name():
        raise Unsupported(f"packed sequences are not supported. {PACKED_ADVICE}")
    if call.op.namespace not in ("aten", "prims"):
        reason += "; envoi.register_decomposition can give it one in PyTorch's operators"
    for definition in _definitions(call):
        try:
            traced = _trace(call, definition)
        except Exception as error:
            reason = "torch could not decompose it: " + str(error).partition("\n")[0]
            continue
        if not any(map(_fixes_a_size, traced.guards)):
            return traced
        reason = "torch's decomposition of it does not allow dynamic sizes"
    raise Unsupported(reason)


def _fixes_a_size(guard: sympy.Basic) -> bool:
    return isinstance(guard, sympy.Eq) and guard.lhs.is_Symbol and guard.rhs.is_Integer


def _trace(
    call: _Call, definition: Callable[..., Any], questions: SizeQuestions | None = None
) -> Decomposition:
    node = call.node
    # Symbols of its own keep the tracing from specializing those of the user's program.
    environment = ShapeEnv()
    sizes: dict[_Dynamic, torch.SymInt] = {}
    symbols: list[tuple[sympy.Symbol, int, int | None]] = []

    def size_of(size: int | _Dynamic, position: int, axis: int | None) -> Any:
        if isinstance(size, int):
            return size
        if size not in sizes:
            symbol = environment.create_symbol(
                size.hint,
                ConstantSource(f"size{size.number}"),
                DimDynamic.DYNAMIC,
                positive=True if axis is not None else None,
                do_not_specialize_zero_one=axis is None or size.hint < 2,
            )
            sizes[size] = environment.create_symintnode(symbol, hint=size.hint)
            symbols.append((symbol, position, axis))
        return sizes[size]

    def example_of(position: int, operand: Any) -> Any:
        if not isinstance(operand, tuple):
            return size_of(operand, position, None)
        dtype, shape = operand
        return torch.empty([size_of(n, position, at) for at, n in enumerate(shape)], dtype=dtype)

    def run(*examples: Any) -> Any:
        given = dict(zip(node.all_input_nodes, examples, strict=True))
        args, kwargs = map_arg((node.args, node.kwargs), given.__getitem__)
        # Some decompositions change a list, which fx's own lists do not allow.
        args = [list(x) if isinstance(x, list) else x for x in args]
        with questions.watching() if questions else contextlib.nullcontext():
            result = definition(*args, **kwargs)
        # The trace would build a named tuple with a node of its own.
        return tuple(result) if isinstance(result, tuple) else result

    mode = FakeTensorMode(shape_env=environment, allow_non_fake_inputs=True)
    with mode, enable_python_dispatcher(), torch.no_grad(), autocasting({}):
        examples = [example_of(*entry) for entry in enumerate(call.operands)]
        module = make_fx(run)(*examples)
    shapes, guards = dynamic_sizes(module.graph.nodes), (guard.expr for guard in environment.guards)
    needed = [guard for guard in guards if not only_excludes_tiny_sizes(guard, shapes)]
    return Decomposition(module, symbols, needed, questions.answers if questions else {})
