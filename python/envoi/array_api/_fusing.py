"""Turns formulas over traced arrays into functions that run as the engine's kernels."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import numpy as np

from envoi import _core
from envoi.array_api import _dtypes
from envoi.array_api._array import Array, require_array
from envoi.array_api._axes import broadcast_shapes
from envoi.array_api._devices import Device
from envoi.array_api._dtypes import DType, Scalar
from envoi.array_api._traced import Trace, Traced, active_trace, cast, current_trace

P = ParamSpec("P")
Formula = TypeVar("Formula", bound=Callable[..., Array])

# Gives the dtype that each operand is cast to.
Promotion = Callable[[str, Sequence[Any]], Sequence[DType]]

_MAX_VARIANTS = 4096


def common_device(function: str, arrays: Sequence[Array]) -> Device:
    device = arrays[0].device
    for array in arrays:
        if array.device is not device:
            raise ValueError(f"{function} got arrays on {device} and {array.device}; use to_device")
    return device


def fused(formula: Callable[P, Array], *, in_place: bool = False) -> Callable[P, Array]:
    """Runs a formula as one program, which is traced once for any sizes.

    Its positional arguments are arrays, the first at least, and ints that it sees as symbolic
    sizes. Its keyword arguments are fixed in the program. With `in_place`, the result is also
    written over the first array, which is dense.
    """

    @functools.lru_cache(_MAX_VARIANTS)
    def build(*signature: Any, **fixed: Any) -> _core.Function:
        device = signature[0][0]
        if any(kind is not None and kind[0] is not device for kind in signature):
            devices = " and ".join(sorted({kind[0].name for kind in signature if kind}))
            raise ValueError(f"the arrays are on {devices}; use to_device")
        trace = Trace(device)
        symbols = map(_core.symbol, itertools.count())
        operands: Any = [
            trace.input(kind[1], [next(symbols) for _ in range(kind[2])]) if kind else next(symbols)
            for kind in signature
        ]
        with trace.recording():
            trace.graph.add_output(trace.lift(formula(*operands, **fixed))._value)
        kind = _core.FunctionKind.IN_PLACE if in_place else _core.FunctionKind.EAGER
        return _core.Function(device._engine, trace.graph, kind)

    @functools.wraps(formula)
    def run(*operands: Any, **fixed: Any) -> Array:
        if current_trace.get() is not None or Traced in map(type, operands):
            trace = active_trace()
            lifted: Any = [trace.lift(x) if isinstance(x, Array) else x for x in operands]
            # A result never shares memory with an operand, even where the formula is a view.
            return Traced(trace, formula(*lifted, **fixed)._value)  # type: ignore[attr-defined]
        signature = [(x.device, x.dtype, x.ndim) if type(x) is Array else None for x in operands]
        results = build(*signature, **fixed).run(operands)
        first: Array = operands[0] if in_place else results[0]
        return first

    return run


def promoting(kinds: frozenset[str]) -> Promotion:
    """All operands take their common dtype. Where only floats will do, integers become floats."""

    def promote(function: str, operands: Sequence[Any]) -> Sequence[DType]:
        dtype = _dtypes.result_type(*operands)
        if kinds <= _dtypes.FLOATING and dtype._kind not in _dtypes.FLOATING:
            dtype = next(x for x in operands if isinstance(x, Array)).device._default_float
        _dtypes.require_kind(function, dtype, kinds)
        return [dtype] * len(operands)

    return promote


def element_function(
    name: str, formula: Callable[..., Array], promotion: Promotion
) -> _core.ElementFunction:
    """`formula` gets its operands promoted and broadcast."""

    def build_graph(*operands: Any) -> _core.Graph:
        trace = Trace(next(x for x in operands if isinstance(x, Array)).device)
        dtypes = promotion(name, operands)
        inputs = [
            trace.input(x.dtype if isinstance(x, Array) else dtype, [_core.symbol(0)])
            for x, dtype in zip(operands, dtypes, strict=True)
        ]
        with trace.recording():
            trace.graph.add_output(trace.lift(formula(*map(cast, inputs, dtypes)))._value)
        return trace.graph

    def call_slowly(*given: Any) -> Array:
        operands = [x.item() if isinstance(x, np.number | np.bool_) else x for x in given]
        arrays = [require_array(name, x) for x in operands if not isinstance(x, Scalar)]
        common_device(name, arrays or [require_array(name, operands[0])])
        if Traced not in map(type, arrays):
            calls: list[Callable[..., Array]] = [direct.unary, direct.binary, direct.ternary]
            return calls[len(operands) - 1](*operands)
        trace = active_trace()
        shape = broadcast_shapes(*(array.shape for array in arrays))
        inputs = [
            cast(trace.lift(x), dtype) if isinstance(x, Array) else trace.number(x, dtype)
            for x, dtype in zip(operands, promotion(name, operands), strict=True)
        ]
        return Traced(trace, trace.lift(formula(*(x._broadcast(shape) for x in inputs)))._value)

    direct = _core.ElementFunction(build_graph, call_slowly)
    return direct


def elementwise(rule: frozenset[str] | Promotion) -> Callable[[Formula], Formula]:
    """Makes the formula of a public function of one, two or three operands into that function."""

    def decorate(formula: Formula) -> Formula:
        promotion = promoting(rule) if isinstance(rule, frozenset) else rule
        function = element_function(formula.__name__.lstrip("_"), formula, promotion)
        unary, binary, ternary = function.unary, function.binary, function.ternary
        wrappers: list[Any] = [
            lambda x, /: unary(x),
            lambda x1, x2, /: binary(x1, x2),
            lambda x1, x2, x3, /: ternary(x1, x2, x3),
        ]
        wrapper: Formula = wrappers[formula.__code__.co_argcount - 1]
        functools.update_wrapper(wrapper, formula)
        return wrapper

    return decorate
