"""Traces a whole function into one program."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from numbers import Number
from typing import Any, ParamSpec, TypeVar

import numpy as np

from envoi import _core
from envoi.array_api._array import Array
from envoi.array_api._devices import Device, find_device
from envoi.array_api._dtypes import DType
from envoi.array_api._fusing import common_device
from envoi.array_api._traced import Trace, current_trace

P = ParamSpec("P")
R = TypeVar("R")

_MAX_PROGRAMS = 128


@dataclass(frozen=True, slots=True)
class _Slot:
    """Stands for an array in a nest."""

    dtype: DType
    shape: tuple[int, ...]
    # They decide whether a reshape is a view. None for a dense array.
    strides: tuple[int, ...] | None


@dataclass(frozen=True, slots=True)
class _Fixed:
    """Any other value. Its text tells apart what compares equal: 1 and 1.0, or 0.0 and -0.0."""

    value: Any
    text: str


def _flatten(nest: Any, arrays: list[Array]) -> Any:
    if isinstance(nest, Array):
        arrays.append(nest)
        return _Slot(nest.dtype, nest.shape, None if nest._is_dense else nest._strides)
    if isinstance(nest, tuple | list):
        return type(nest), tuple([_flatten(item, arrays) for item in nest])
    if type(nest) is dict:
        return dict, tuple([_flatten(item, arrays) for item in nest.items()])
    return _Fixed(nest, repr(nest) if isinstance(nest, Number | np.generic) else "")


def _nest(outline: Any, arrays: Iterator[Array]) -> Any:
    if isinstance(outline, _Slot):
        return next(arrays)
    if isinstance(outline, _Fixed):
        return outline.value
    container, outlines = outline
    items = [_nest(each, arrays) for each in outlines]
    return container(*items) if hasattr(container, "_fields") else container(items)


def _slots(outline: Any) -> Iterator[_Slot]:
    if isinstance(outline, _Slot):
        yield outline
    elif not isinstance(outline, _Fixed):
        for each in outline[1]:
            yield from _slots(each)


class _Program:
    def __init__(self, function: Callable[..., Any], device: Device, outline: Any) -> None:
        trace = Trace(device, has_fixed_sizes=True)
        inputs = [trace.input(slot.dtype, slot.shape, slot.strides) for slot in _slots(outline)]
        initial = [array._value for array in inputs]
        args, kwargs = _nest(outline, iter(inputs))
        results: list[Array] = []
        with trace.recording():
            self._outline = _flatten(function(*args, **kwargs), results)
            self._written = [i for i, array in enumerate(inputs) if array._value != initial[i]]
            for array in [inputs[i] for i in self._written] + results:
                trace.graph.add_output(trace.lift(array)._value)
        self.function = _core.Function(device._engine, trace.graph, _core.FunctionKind.TRACED)

    def __call__(self, arrays: list[Array]) -> Any:
        for position in self._written:
            if sum(arrays[position]._overlaps(other) for other in arrays) > 1:
                raise _core.UnsupportedError(
                    "envoi.jit: the function changes an argument that shares memory with another"
                )
        outputs = iter(self.function.run(tuple(arrays)))
        for position in self._written:
            arrays[position]._write(next(outputs))
        return _nest(self._outline, outputs)


def jit(function: Callable[P, R]) -> Callable[P, R]:
    """Traces a function of `envoi.array_api` arrays into one fused program.

    Arguments and results are arrays, or tuples, lists and dicts of them. The function is traced
    again for each new shape, layout and dtype, and for each new value of any other argument, which
    must be hashable. Arrays that it takes from elsewhere are copied in as constants. A function
    that needs an array's values, as `if x > 0` does, raises UnsupportedError.
    """
    trace = functools.lru_cache(_MAX_PROGRAMS)(functools.partial(_Program, function))

    @functools.wraps(function)
    def run(*args: P.args, **kwargs: P.kwargs) -> R:
        if current_trace.get() is not None:
            return function(*args, **kwargs)
        arrays: list[Array] = []
        outline = _flatten((args, kwargs), arrays)
        try:
            hash(outline)
        except TypeError as error:
            message = f"envoi.jit takes arrays of envoi.array_api and hashable values: {error}"
            raise TypeError(message) from None
        device = common_device("envoi.jit", arrays) if arrays else find_device(None)
        result: R = trace(device, outline)(arrays)
        return result

    return run
