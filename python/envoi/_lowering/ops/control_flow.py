"""torch.cond, while_loop, map and scan."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from envoi._lowering.ops.scatter import write_row
from envoi._lowering.promotion import result_type
from envoi._lowering.registry import Site, lowers
from envoi._lowering.shapes import Dim
from envoi._lowering.value import Builder, Operand, Value, as_number

# Adds nodes to a nested graph, given that graph's copies of the operands.
Body = Callable[[Builder, list[Any]], Sequence[Operand]]


def _as_value(builder: Builder, operand: Operand) -> Value:
    if isinstance(operand, Value) and not operand.is_number:
        return operand
    dtype = torch.float64 if result_type(operand).is_floating_point else result_type(operand)
    return as_number(builder.lift(operand, dtype))


def _nested(parent: Builder, operands: Sequence[Any], body: Body) -> tuple[Builder, list[Value]]:
    """Values among the operands become inputs. Sizes and constants are visible as they are."""
    builder = Builder(parent)
    inputs = []
    for operand in operands:
        if isinstance(operand, Value):
            copy = builder.input(operand.dtype, operand.shape)
            operand = as_number(copy) if operand.is_number else copy
        inputs.append(operand)
    return builder, [_as_value(builder, result) for result in body(builder, inputs)]


def _finish(builder: Builder, outputs: Sequence[Value]) -> Any:
    for output in outputs:
        builder.graph.add_output(output.id)
    return builder.graph


def _checks_of(builder: Builder) -> Value:
    """A true 0-d bool that depends on the graph's checks, which keeps them in it."""
    passed = builder.literal(True, torch.bool)
    for effect in builder.effects:
        passed = passed & effect.to(torch.bool).flatten().pad([1], [0], True).reduce("maximum", [0])
    return passed.reshape([])


def _values(operands: Sequence[Any]) -> list[Value]:
    return [operand for operand in operands if isinstance(operand, Value)]


def _result(node: Value, index: int, like: Value, shape: Sequence[Dim]) -> Value:
    result = node.then("result", index=index, shape=shape)
    return as_number(result) if like.is_number else result


def _subgraph(site: Site, module: GraphModule) -> Body:
    return lambda builder, operands: site.scope.lower_subgraph(module, builder, operands)


def branch(
    builder: Builder, predicate: Operand, operands: Sequence[Any], if_true: Body, if_false: Body
) -> list[Value]:
    """Runs only one of the two functions on the operands."""
    known_symbols = len(builder.symbols)
    branches = [_nested(builder, operands, body) for body in (if_true, if_false)]
    has_checks = any(inner.effects for inner, _ in branches)
    true_graph, false_graph = (
        _finish(inner, [*outputs, _checks_of(inner)] if has_checks else outputs)
        for inner, outputs in branches
    )
    condition = builder.lift(predicate, torch.bool).reshape([])
    node = condition.then("branch", *_values(operands), if_true=true_graph, if_false=false_graph)
    # A size that a branch has read is unknown outside it.
    reads_sizes = len(builder.symbols) > known_symbols
    results = []
    for index, (first, second) in enumerate(zip(branches[0][1], branches[1][1], strict=True)):
        shape = [
            one
            if one == other and (isinstance(one, int) or not reads_sizes)
            else builder.new_symbol(f"u{len(builder.symbols)}", 0)
            for one, other in zip(first.shape, second.shape, strict=True)
        ]
        results.append(_result(node, index, first, shape))
    if has_checks:
        builder.effects.append(node.then("result", index=len(results), shape=[]))
    return results


@lowers("higher_order::cond")
def cond(
    site: Site,
    predicate: Operand,
    if_true: GraphModule,
    if_false: GraphModule,
    operands: Sequence[Any],
) -> list[Value]:
    bodies = (_subgraph(site, module) for module in (if_true, if_false))
    return branch(site.builder, predicate, operands, *bodies)


def loop(
    builder: Builder, carried: Sequence[Operand], fixed: Sequence[Any], condition: Body, body: Body
) -> list[Value]:
    """Both functions get the carried operands and then the fixed ones."""
    state = [_as_value(builder, operand) for operand in carried]
    # One more carried value keeps the body's checks alive.
    operands = [builder.literal(True, torch.bool), *state, *fixed]

    def proceed(inner: Builder, inputs: list[Any]) -> list[Value]:
        (flag,) = condition(inner, inputs[1:])
        return [inner.lift(flag, torch.bool).reshape([]) & _checks_of(inner)]

    def advance(inner: Builder, inputs: list[Any]) -> list[Value]:
        pairs = zip(body(inner, inputs[1:]), state, strict=True)
        updated = [inner.lift(new, old.dtype).reshape(old.shape) for new, old in pairs]
        return [inputs[0] & _checks_of(inner), *updated]

    graphs = [_finish(*_nested(builder, operands, part)) for part in (proceed, advance)]
    node = builder.emit("loop", *_values(operands), condition=graphs[0], body=graphs[1])
    builder.effects.append(node.then("result", index=0, shape=[]))
    return [_result(node, index, like, like.shape) for index, like in enumerate(state, 1)]


@lowers("higher_order::while_loop")
def while_loop(
    site: Site,
    condition: GraphModule,
    body: GraphModule,
    carried: Sequence[Any],
    fixed: Sequence[Any],
) -> list[Value]:
    return loop(site.builder, carried, fixed, _subgraph(site, condition), _subgraph(site, body))


def scan_rows(
    builder: Builder,
    step: Body,
    initial: Sequence[Value],
    xs: Sequence[Value],
    fixed: Sequence[Any],
) -> list[Value]:
    """`step` maps (carries, a row of each of `xs`, fixed) to (carries, rows of the results).

    Gives the last carries and the stacked results.
    """
    length, carries = xs[0].shape[0], len(initial)

    def at_row(inner: Builder, row: Value, operands: list[Any]) -> Sequence[Any]:
        rows = [x.take(0, row) for x in operands[carries : carries + len(xs)]]
        return step(inner, [*operands[:carries], *rows, *operands[carries + len(xs) :]])

    # A trial step tells the types of the results.
    _, trial = _nested(
        builder,
        [*initial, *xs, *fixed],
        lambda inner, operands: at_row(inner, inner.literal(0, torch.int64), operands),
    )
    stacks = [builder.full((length, *row.shape), 0, row.dtype) for row in trial[carries:]]

    def advance(inner: Builder, operands: list[Any]) -> list[Value]:
        row, filled = operands[0], operands[1 : 1 + len(stacks)]
        results = at_row(inner, row, operands[1 + len(stacks) :])
        written = [write_row(*pair, row) for pair in zip(filled, results[carries:], strict=True)]
        return [row + 1, *written, *results[:carries]]

    carried = [builder.literal(0, torch.int64), *stacks, *initial]
    last = loop(builder, carried, [*xs, *fixed], lambda _, inputs: [inputs[0] < length], advance)
    return [*last[1 + len(stacks) :], *last[1 : 1 + len(stacks)]]


@lowers("higher_order::scan")
def scan(
    site: Site,
    step: GraphModule,
    initial: Sequence[Value],
    xs: Sequence[Value],
    fixed: Sequence[Any],
) -> list[Value]:
    return scan_rows(site.builder, _subgraph(site, step), initial, xs, fixed)


@lowers("higher_order::map_impl")
def map_rows(
    site: Site, step: GraphModule, xs: Sequence[Value], fixed: Sequence[Any]
) -> list[Value]:
    return scan_rows(site.builder, _subgraph(site, step), [], xs, fixed)
