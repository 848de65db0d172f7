"""Evenly spaced numbers, rounded as torch's CPU kernels round them."""

import torch

from envoi._core import Size, maximum
from envoi._lowering.dtypes import compute_type, is_integral
from envoi._lowering.registry import DType, Site, lowers
from envoi._lowering.shapes import Dim
from envoi._lowering.value import Operand, Value
from envoi._lowering.weights import constant


@lowers("arange")
def arange(site: Site, end: Operand, dtype: DType, start: Operand = 0, step: Operand = 1) -> Value:
    builder = site.builder
    start, end, step = (
        builder.read_size(x) if isinstance(x, Value) and is_integral(x.dtype) else x
        for x in (start, end, step)
    )
    length: Dim
    if (
        isinstance(start, int | Size)
        and isinstance(end, int | Size)
        and isinstance(step, int | Size)
    ):
        length = maximum(end - start if step == 1 else -((start - end) // step), 0)
    elif isinstance(site.node.meta["val"].shape[0], int):
        length = site.node.meta["val"].shape[0]
    else:
        span = builder.lift(end, torch.float64) - start
        length = builder.read_size((span / step).apply("ceil").maximum(0).to(torch.int64))
    terms = (start, step)
    if is_integral(site.dtype) or all(isinstance(term, int | Size) for term in terms):
        steps = builder.iota(length)
    elif (
        isinstance(length, int) and isinstance(start, int | float) and isinstance(step, int | float)
    ):
        # torch computes in float64, which a GPU may lack.
        return constant(builder, (torch.arange(length).double() * step + start).to(site.dtype))
    else:
        steps = builder.iota(length).to(compute_type(site.dtype))
    steps = steps if step == 1 else steps * step
    return steps if start == 0 else steps + start


@lowers("prims::iota")
def iota(site: Site, length: Dim, start: Dim, step: Dim, dtype: DType) -> Value:
    return site.builder.iota(length) * step + start


def _spaced(first: Value, last: Value, span: Value, steps: Dim) -> Value:
    """Each half is counted from its own end, so that both ends are exact."""
    step = (span / maximum(steps - 1, 1)).rounded()
    position = first.builder.iota(steps)
    rising = first + (step * position).rounded()
    falling = last - (step * ((steps - 1) - position)).rounded()
    return (position < maximum(steps // 2, 1)).select(rising, falling)


@lowers("linspace")
def linspace(site: Site, start: Operand, end: Operand, steps: Dim, dtype: DType) -> Value:
    builder = site.builder
    if (
        is_integral(site.dtype)
        and isinstance(steps, int)
        and isinstance(start, int | float)
        and isinstance(end, int | float)
    ):
        # Truncation would show any difference in torch's last bit.
        return constant(builder, torch.linspace(start, end, steps, dtype=site.dtype))
    step_type = torch.float64 if is_integral(site.dtype) else site.dtype
    first, last = (builder.lift(bound, site.dtype).to(step_type) for bound in (start, end))
    return _spaced(first, last, (last - first).rounded(), steps)


@lowers("logspace")
def logspace(
    site: Site, start: Operand, end: Operand, steps: Dim, base: float, dtype: DType
) -> Value:
    """Unless there is only one step, the bounds take the result's dtype first."""
    builder = site.builder
    wide = site.dtype if site.dtype.is_complex else torch.float64
    first, last = (builder.lift(bound, site.dtype) for bound in (start, end))
    span = last.to(wide) - first.to(wide) if is_integral(site.dtype) else (last - first).to(wide)
    exponents = _spaced(first.to(wide), last.to(wide), span, steps)
    is_single = builder.lift(steps, torch.int64).equal(1)
    return builder.lift(base, wide).apply(
        "pow", is_single.select(builder.lift(start, wide), exponents)
    )
