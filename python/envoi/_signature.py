"""Maps a call's nested arguments to a program's flat inputs, and its flat results back.

The nesting is JSON from the program's file. That is untrusted: it is checked when a model is
loaded, and nothing that it names is imported or called.
"""

import dataclasses
import json
import keyword
import numbers
from collections import namedtuple
from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter
from typing import Any

import numpy as np

from envoi._arrays import Parameter, Scalar, recast
from envoi._core import FormatError, InputError

Node = dict[str, Any]
#: Puts the leaves of one argument in their places among the flat inputs.
Flattener = Callable[[Any, list[Any]], None]
#: Builds a nested result from the flat ones.
Builder = Callable[[list[Any]], Any]


class Record(dict[Any, Any]):
    """Stands in for a result class such as transformers' ModelOutput.

    A field is `record["logits"]`, `record.logits` or `record[0]`.
    """

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"the result has no field {name!r}, only {list(self)}")
        return self[name]

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice) or (isinstance(key, int) and key not in self):
            return self.to_tuple()[key]
        return super().__getitem__(key)

    def to_tuple(self) -> tuple[Any, ...]:
        return tuple(self.values())


class Signature:
    """The calling convention of one method."""

    def __init__(self, call_spec: str, parameters: Sequence[Parameter], result_count: int) -> None:
        self._parameters = parameters
        self._unclaimed = set(range(len(parameters)))
        self._result_count = result_count
        try:
            self._read(json.loads(call_spec) if call_spec else self._flat_spec())
        except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
            raise FormatError(f"the program's call signature is damaged: {error!r}") from error

    def flatten(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Sequence[Any]:
        """The flat inputs of a call. Raises InputError."""
        if self._is_flat and not kwargs and len(args) == len(self._parameters):
            return args
        inputs: list[Any] = [None] * len(self._parameters)
        arguments = self._bind(args, kwargs)
        for key, flatten in self._flatteners.items():
            flatten(arguments[key], inputs)
        return inputs

    def _flat_spec(self) -> Node:
        def tensors(count: int) -> list[Node]:
            return [{"kind": "tensor", "index": index} for index in range(count)]

        result = {"kind": "tuple", "items": tensors(self._result_count)}
        return {"args": tensors(len(self._parameters)), "kwargs": {}, "result": result}

    def _read(self, spec: Node) -> None:
        args, kwargs = spec["args"], spec["kwargs"]
        # An argument's key is its parameter's name, or its position if it has none.
        names = [str(name) for name in spec.get("parameters", ())]
        self._positional: list[str | int] = [*names, *range(len(names), len(args))]
        nodes = dict(zip(self._positional, args, strict=False)) | kwargs
        self._flatteners = {
            key: self._flattener(node, _describe(key)) for key, node in nodes.items()
        }
        if self._unclaimed:
            raise ValueError(f"no argument gives inputs {sorted(self._unclaimed)}")
        self._is_flat = not kwargs and args == self._flat_spec()["args"]
        self.nest = self._builder(spec["result"])

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[Any, Any]:
        arguments: dict[Any, Any] = dict(zip(self._positional, args, strict=False))
        arguments |= kwargs
        given = len(args) + len(kwargs)
        if len(arguments) == given and arguments.keys() == self._flatteners.keys():
            return arguments

        count = len(self._flatteners)
        expected = ", ".join(map(_describe, self._flatteners))
        problem = f"got {given}"
        by_keyword = [_describe(key) for key in self._flatteners if key not in self._positional]
        if len(args) > len(self._positional) and by_keyword:
            problem = (
                f"got {len(args)} by position; "
                f"pass {', '.join(by_keyword)} by keyword, as at export"
            )
        elif repeated := [key for key in self._positional[: len(args)] if key in kwargs]:
            problem = f"got {_describe(repeated[0])} twice"
        elif unknown := [key for key in kwargs if key not in self._flatteners]:
            problem = f"was not exported with {_describe(unknown[0])}"
            if unfilled := [key for key in self._positional if key not in arguments]:
                problem += f"; pass {', '.join(map(_describe, unfilled))} by position, as at export"
        elif missing := [key for key in self._flatteners if key not in arguments]:
            problem += f", and not {_describe(missing[0])}"
        raise InputError(
            f"the model takes {count} input{'s' * (count != 1)} ({expected}), but {problem}"
        )

    def _flattener(self, node: Node, path: str) -> Flattener:
        kind = node["kind"]
        if kind == "constant":
            constant = node["value"]
            return lambda value, _: _check_constant(value, constant, path)
        if kind in ("tensor", "scalar"):
            index = _index_of(node, len(self._parameters))
            self._unclaimed.discard(index)
            parameter = self._parameters[index]

            def place(value: Any, inputs: list[Any]) -> None:
                if node.get("dtype") == "complex32":
                    value = recast(value, "complex32", "complex64")
                inputs[index] = _to_scalar(value, parameter) if kind == "scalar" else value

            return place

        if kind not in ("tuple", "list", "namedtuple", "dict"):
            raise ValueError(f"unknown kind {kind!r}")
        keys = node["keys"] if kind == "dict" else range(len(node["items"]))
        children = {
            key: self._flattener(item, f"{path}[{key!r}]")
            for key, item in zip(keys, node["items"], strict=True)
        }
        check = _as_mapping if kind == "dict" else _as_sequence

        def place_items(value: Any, inputs: list[Any]) -> None:
            container = check(value, keys, path)
            for key, flatten in children.items():
                flatten(container[key], inputs)

        return place_items

    def _builder(self, node: Node) -> Builder:
        kind = node["kind"]
        if kind == "constant":
            constant = node["value"]
            return lambda _: constant
        if kind == "tensor" and node.get("dtype") == "complex32":
            index = _index_of(node, self._result_count)
            return lambda results: recast(results[index], "complex64", "complex32")
        if kind == "tensor":
            return itemgetter(_index_of(node, self._result_count))
        if kind == "scalar":
            index = _index_of(node, self._result_count)
            return lambda results: results[index].item()
        children = [self._builder(item) for item in node["items"]]
        make = _container_of(node)
        return lambda results: make([build(results) for build in children])


def _describe(key: str | int) -> str:
    return f"argument {key}" if isinstance(key, int) else f"'{key}'"


def _index_of(node: Node, count: int) -> int:
    index = node["index"]
    if type(index) is not int or not 0 <= index < count:
        raise ValueError(f"index {index!r} is not below {count}")
    return index


def _container_of(node: Node) -> Callable[[list[Any]], Any]:
    kind = node["kind"]
    if kind in ("tuple", "list"):
        return tuple if kind == "tuple" else list
    keys = node["keys"]
    if len(set(keys)) != len(node["items"]):
        raise ValueError(f"the keys {keys} do not match their items")
    if kind == "dict":
        mapping = Record if node.get("type") else dict
        return lambda items: mapping(zip(keys, items, strict=True))
    if kind == "namedtuple":
        name = node["type"].rpartition(".")[2]
        if not name.isidentifier() or keyword.iskeyword(name):
            name = "Result"
        named: Any = namedtuple(name, keys, rename=True)  # type: ignore[misc]
        return lambda items: named(*items)
    raise ValueError(f"unknown kind {kind!r}")


def _as_sequence(value: Any, keys: Sequence[int], path: str) -> Any:
    if not isinstance(value, tuple | list):
        got = f"is of type {type(value).__name__}"
    elif len(value) != len(keys):
        got = f"has {len(value)}"
    else:
        return value
    raise InputError(f"{path} must be a tuple or list of {len(keys)} items, but {got}")


def _as_mapping(value: Any, keys: Sequence[Any], path: str) -> Any:
    if dataclasses.is_dataclass(value) and not isinstance(value, Mapping):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        value = {name: item for name, item in fields.items() if item is not None or name in keys}
    if not isinstance(value, Mapping):
        got = f"is of type {type(value).__name__}"
    elif set(value) != set(keys):
        got = f"has {list(value)}"
    else:
        return value
    raise InputError(f"{path} must be a dict with the keys {list(keys)}, but {got}")


def _check_constant(value: Any, constant: Any, path: str) -> None:
    # Comparing the text tells 1 from 1.0 and 0.0 from -0.0, and lets NaN equal itself.
    if type(value) is not type(constant) or repr(value) != repr(constant):
        got = repr(value) if isinstance(value, int | float | str | None) else type(value).__name__
        raise InputError(f"{path} was exported as the constant {constant!r}, but got {got}")


def _to_scalar(value: Any, parameter: Parameter) -> Any:
    if hasattr(value, "__dlpack__"):
        return value
    dtype = np.dtype(parameter.dtype)
    accepted = {"b": (bool, np.bool_), "i": numbers.Integral}.get(dtype.kind, numbers.Real)
    if not isinstance(value, accepted):  # type: ignore[arg-type]
        raise parameter.error(f"must be a number of type {dtype}, but is {type(value).__name__}")
    try:
        return np.array(int(value) if dtype.kind == "i" else value, dtype).view(Scalar)
    except OverflowError as error:
        raise parameter.error(f"does not fit in {dtype}: {value}") from error
