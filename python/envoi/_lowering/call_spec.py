"""Describes, as JSON, how a method's inputs and results nest. Reading it needs no torch."""

import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, TensorArgument
from torch.utils import _pytree as pytree

from envoi._core import UnsupportedError

Json = dict[str, Any]


def _leaves(program: ExportedProgram, arguments: Sequence[Any]) -> Iterator[Json]:
    examples = {node.name: node.meta.get("val") for node in program.graph.nodes}
    positions = itertools.count()
    for argument in arguments:
        if isinstance(argument, ConstantArgument):
            yield {"kind": "constant", "value": argument.value}
        else:
            kind = "tensor" if isinstance(argument, TensorArgument) else "scalar"
            leaf = {"kind": kind, "index": next(positions)}
            is_half = getattr(examples[argument.name], "dtype", None) == torch.complex32
            yield {**leaf, "dtype": "complex32"} if is_half else leaf


def _nest(spec: pytree.TreeSpec, leaves: Iterator[Json]) -> Json:
    if spec.is_leaf():
        return next(leaves)
    items = [_nest(spec.child(position), leaves) for position in range(spec.num_children)]
    if spec.type in (tuple, list):
        return {"kind": spec.type.__name__, "items": items}
    if pytree.is_namedtuple_class(spec.context):
        keys = list(spec.context._fields)
        return {"kind": "namedtuple", "type": spec.context.__name__, "keys": keys, "items": items}
    if pytree.is_structseq_class(spec.type):
        keys = list(spec.type.__match_args__)
        return {"kind": "namedtuple", "type": spec.type.__name__, "keys": keys, "items": items}
    names = _keys(spec)
    if names is None:
        return {"kind": "tuple", "items": items}
    node = {"kind": "dict", "keys": names, "items": items}
    if spec.type is not dict:
        node["type"] = f"{spec.type.__module__}.{spec.type.__qualname__}"
    return node


def _keys(spec: pytree.TreeSpec) -> list[Any] | None:
    """The names of a mapping's items or a dataclass's fields."""
    if not isinstance(spec.context, list | tuple):
        return None
    for keys in (spec.context, *spec.context):
        has_one_each = isinstance(keys, list | tuple) and len(keys) == spec.num_children
        if has_one_each and all(isinstance(key, str | int) for key in keys):
            return list(keys)
    return None


def call_spec(program: ExportedProgram, inputs: Sequence[Any], results: Sequence[Any]) -> str:
    """`inputs` and `results` are the user's, as the program's signature lists them."""
    in_spec, out_spec = program.call_spec
    if in_spec is None or out_spec is None:
        args = list(_leaves(program, inputs))
        result = {"kind": "tuple", "items": list(_leaves(program, results))}
        return json.dumps({"args": args, "kwargs": {}, "result": result})
    positional, keywords = _nest(in_spec, _leaves(program, inputs))["items"]
    spec = {
        "args": positional["items"],
        "kwargs": dict(zip(keywords["keys"], keywords["items"], strict=True)),
        "result": _nest(out_spec, _leaves(program, results)),
    }
    if names := getattr(program.module_call_graph[0].signature, "forward_arg_names", None):
        spec["parameters"] = names[: len(positional["items"])]
    try:
        return json.dumps(spec)
    except TypeError as error:
        raise UnsupportedError(f"a constant input or result cannot be stored: {error}") from error
