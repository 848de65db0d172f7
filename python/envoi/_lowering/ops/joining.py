"""Concatenation and padding."""

from collections.abc import Sequence

from envoi._core import maximum
from envoi._lowering.registry import Handler, Site, lowers
from envoi._lowering.shapes import Dim, replaced
from envoi._lowering.unsupported import Unsupported
from envoi._lowering.value import Operand, Value, concat, stack

_MAX_ELEMENTWISE_DEPTH = 32


@lowers("cat", "concat", "concatenate")
def concatenate(site: Site, tensors: Sequence[Value], dim: int) -> Value:
    # An empty vector may stand beside tensors of any rank.
    parts = [part.to(site.dtype) for part in tensors if part.shape != (0,)]
    return concat(parts, dim % parts[0].rank) if parts else tensors[0]


@lowers("stack")
def stack_tensors(site: Site, tensors: Sequence[Value], dim: int) -> Value:
    return stack([part.to(site.dtype) for part in tensors], dim % (tensors[0].rank + 1))


def _amounts(x: Value, pad: Sequence[Dim]) -> tuple[list[Dim], list[Dim]]:
    """torch lists pairs from the last axis backwards."""
    untouched: list[Dim] = [0] * (x.rank - len(pad) // 2)
    return untouched + list(pad[-2::-2]), untouched + list(pad[::-2])


@lowers("constant_pad_nd")
def pad_constant(site: Site, x: Value, pad: Sequence[Dim], value: Operand) -> Value:
    before, after = _amounts(x, pad)
    padded = x.pad([maximum(n, 0) for n in before], [maximum(n, 0) for n in after], value)
    for axis, (left, right) in enumerate(zip(before, after, strict=True)):
        if not all(isinstance(amount, int) and amount >= 0 for amount in (left, right)):
            padded = padded.slice(axis, maximum(-left, 0), x.shape[axis] + left + right)
    return padded


def _pad_with_slices(x: Value, axis: int, before: Dim, after: Dim, mode: str) -> Value:
    size = x.shape[axis]
    if mode == "reflect":
        head, tail = (
            x.slice(axis, 1, before).flip(axis),
            x.slice(axis, size - 1 - after, after).flip(axis),
        )
    elif mode == "circular":
        head, tail = x.slice(axis, size - before, before), x.slice(axis, 0, after)
    else:
        head = x.slice(axis, 0, 1).broadcast(replaced(x.shape, axis, before))
        tail = x.slice(axis, size - 1, 1).broadcast(replaced(x.shape, axis, after))
    return concat([head, x, tail], axis)


def _is_channels_last(x: Value) -> bool:
    """Whether a convolution or a pool seems to be its source, through a few elementwise nodes."""
    for _ in range(_MAX_ELEMENTWISE_DEPTH):
        if x.op == "permute" or not x.inputs:
            break
        x = next((source for source in x.inputs if source.op != "broadcast"), x.inputs[0])
    return x.op == "permute"


def _pad_from_inside(x: Value, pad: Sequence[Dim], mode: str) -> Value:
    is_channels_last = _is_channels_last(x)
    for axis, (before, after) in reversed(list(enumerate(zip(*_amounts(x, pad), strict=True)))):
        if before == 0 and after == 0:
            continue
        size = x.shape[axis]
        # Along the axis that is contiguous in memory, a gather would go element by element.
        is_contiguous = axis == x.rank - 1 and not is_channels_last
        if is_contiguous and all(isinstance(n, int) and n >= 0 for n in (before, after)):
            x = _pad_with_slices(x, axis, before, after, mode)
            continue
        position = x.builder.iota(size + before + after) - before
        if mode == "reflect":
            position = (size - 1) - abs((size - 1) - abs(position))
        elif mode == "circular":
            # Negative padding crops before the rest wraps around.
            first = maximum(-before, 0)
            position = (position - first) % (size - first - maximum(-after, 0)) + first
        # Gathering clamps, which replicates the edges.
        x = x.take(axis, position)
    return x


def _padding(mode: str) -> Handler:
    def handler(site: Site, x: Value, padding: Sequence[Dim]) -> Value:
        return _pad_from_inside(x, padding, mode)

    return handler


lowers("reflection_pad1d", "reflection_pad2d", "reflection_pad3d")(_padding("reflect"))
lowers("replication_pad1d", "replication_pad2d", "replication_pad3d")(_padding("replicate"))


@lowers("pad")
def pad_any(site: Site, x: Value, pad: Sequence[Dim], mode: str, value: Operand | None) -> Value:
    if mode == "constant":
        return pad_constant(site, x, pad, 0 if value is None else value)
    if mode not in ("reflect", "replicate", "circular"):
        raise Unsupported(f"the mode {mode!r} is not supported")
    return _pad_from_inside(x, pad, mode)
