"""Reads the guards of a program from `torch.export.load`, which has them only as Python text."""

import ast
import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from envoi._lowering.unsupported import Unsupported

_OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.And: operator.and_,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.Div: operator.truediv,
    ast.Eq: operator.eq,
    ast.FloorDiv: operator.floordiv,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Mod: operator.mod,
    ast.Mult: operator.mul,
    ast.Not: torch.sym_not,
    ast.NotEq: operator.ne,
    ast.Or: operator.or_,
    ast.Pow: operator.pow,
    ast.Sub: operator.sub,
    ast.USub: operator.neg,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "abs": abs,
    "math.ceil": math.ceil,
    "math.floor": math.floor,
    "math.sqrt": torch.sym_sqrt,
    "math.trunc": math.trunc,
    "round": round,
    "torch._sym_sqrt": torch.sym_sqrt,
    "torch.sym_float": torch.sym_float,
    **dict.fromkeys(["max", "torch.sym_max"], lambda *x: functools.reduce(torch.sym_max, x)),
    **dict.fromkeys(["min", "torch.sym_min"], lambda *x: functools.reduce(torch.sym_min, x)),
}


def _arguments(program: ExportedProgram, examples: Sequence[Any]) -> dict[str, Any]:
    """The example inputs, under each name by which a guard may know them."""
    args, kwargs = pytree.tree_unflatten(examples, program.call_spec.in_spec)
    names = getattr(program.module_call_graph[0].signature, "forward_arg_names", None) or ()
    arguments = {"flat_args": examples, "args": args, **dict(zip(names, args, strict=False))}
    for position, name in enumerate(names[: len(args)]):
        if name.endswith("_0"):
            # The parameter `*inputs` has the names inputs_0, inputs_1 and so on.
            arguments.setdefault(name.removesuffix("_0"), args[position:])
    return {**arguments, "kwargs": kwargs, **kwargs}


def _evaluate(node: ast.AST, arguments: dict[str, Any]) -> Any:
    def each(*nodes: ast.AST) -> list[Any]:
        return [_evaluate(part, arguments) for part in nodes]

    match node:
        case ast.Constant(value):
            return value
        case ast.Subscript(ast.Name("L"), ast.Constant(str(name))):
            # Any other name is that of the parameter `**keywords`.
            return arguments.get(name, arguments["kwargs"])
        case ast.Subscript(whole, key):
            return operator.getitem(*each(whole, key))
        case ast.Call(ast.Attribute(tensor, "size"), []):
            return _evaluate(tensor, arguments).shape
        case ast.Call(function, operands):
            return _FUNCTIONS[ast.unparse(function)](*each(*operands))
        case ast.Attribute(whole, name) if not name.startswith("_"):
            return getattr(_evaluate(whole, arguments), name)
        case ast.UnaryOp(op, operand):
            return _OPERATORS[type(op)](*each(operand))
        case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
            return _OPERATORS[type(op)](*each(left, right))
        case ast.BoolOp(op, operands):
            return functools.reduce(_OPERATORS[type(op)], each(*operands))
    raise LookupError(ast.unparse(node))


def saved_guards(program: ExportedProgram, examples: Sequence[Any]) -> Iterator[sympy.Basic]:
    """`examples` are those of the user's inputs. The text is interpreted, never executed."""
    for code in program._guards_code:
        if any(word in code for word in (".stride()", ".storage_offset()", "non_overlapping")):
            continue
        try:
            guard = _evaluate(ast.parse(code, mode="eval").body, _arguments(program, examples))
        except (AttributeError, LookupError, SyntaxError, TypeError) as error:
            raise Unsupported(f"tracing assumed {code}, which cannot be checked") from error
        yield guard.node.expr if isinstance(guard, torch.SymBool) else sympy.sympify(bool(guard))
