"""Checks on each call what tracing took for granted about sizes and integer inputs."""

import functools
import operator
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch.utils import _pytree as pytree

from envoi._lowering.ops.numbers import apply_python
from envoi._lowering.symbolic import Sizes, expression_of
from envoi._lowering.unsupported import Unsupported
from envoi._lowering.value import Operand, Value

# The Python operator behind each of the functions in torch's expressions.
_OPERATORS = {
    "Abs": "abs",
    "Add": "add",
    "And": "and_",
    "BitwiseFn_bitwise_and": "and_",
    "BitwiseFn_bitwise_or": "or_",
    "BitwiseFn_bitwise_xor": "xor",
    "CeilToInt": "ceil",
    "CleanDiv": "floordiv",
    "Equality": "eq",
    "FloatPow": "pow",
    "FloatTrueDiv": "truediv",
    "FloorDiv": "floordiv",
    "FloorToInt": "floor",
    "GreaterThan": "ge",
    "IntTrueDiv": "truediv",
    "LessThan": "le",
    "Max": "sym_max",
    "Min": "sym_min",
    "Mod": "mod",
    "Mul": "mul",
    "Not": "sym_not",
    "OpaqueUnaryFn_log2": "_sym_log2",
    "OpaqueUnaryFn_sqrt": "_sym_sqrt",
    "Or": "or_",
    "Pow": "pow",
    "PowByNatural": "pow",
    "PythonMod": "mod",
    "RoundToInt": "round",
    "StrictGreaterThan": "gt",
    "StrictLessThan": "lt",
    "ToFloat": "sym_float",
    "TruncToInt": "trunc",
    "Unequality": "ne",
}


def _evaluate(sizes: Sizes, expression: sympy.Basic) -> Operand:
    """It reads no value as a size, which would take a plan for each."""
    known = sizes.find(expression)
    number = sizes.unread(expression) if known is None else known
    return _evaluate_terms(sizes, expression) if number is None else number


def _evaluate_terms(sizes: Sizes, expression: sympy.Basic) -> Operand:
    if isinstance(expression, sympy.logic.boolalg.BooleanAtom):
        return bool(expression)
    if isinstance(expression, sympy.Float | sympy.Rational):
        return float(expression)
    name = _OPERATORS.get(type(expression).__name__)
    if name is None:
        raise Unsupported(f"tracing assumed something about {expression}, which cannot be checked")
    apply = functools.partial(apply_python, sizes.builder, name)
    terms = [_evaluate(sizes, term) for term in expression.args]
    return functools.reduce(apply, terms) if len(terms) > 1 else apply(terms[0])


def _is_about(sizes: Sizes, expression: sympy.Basic) -> bool:
    """A graph that is one part of a model knows only some of its sizes, and none its strides."""
    if type(expression).__name__ == "IsNonOverlappingAndDenseIndicator":
        return False
    if sizes.find(expression) is not None or sizes.unread(expression) is not None:
        return True
    return not expression.is_Symbol and all(_is_about(sizes, term) for term in expression.args)


def assume(sizes: Sizes, guard: sympy.Basic, subject: str) -> None:
    if guard is not sympy.true and _is_about(sizes, guard):
        holds = sizes.builder.lift(_evaluate(sizes, guard), torch.bool)
        sizes.builder.require(holds, f"{subject} was exported for other sizes: it assumes {guard}")


def assume_answers(sizes: Sizes, answers: Mapping[sympy.Basic, bool], subject: str) -> None:
    for question, answer in answers.items():
        if _is_about(sizes, question):
            message = f"{subject} was exported for other sizes: it assumes {question} is {answer}"
            sizes.builder.require(takes_one_of(sizes, [{question: answer}]), message)


def takes_one_of(sizes: Sizes, paths: Sequence[Mapping[sympy.Basic, bool]]) -> Value:
    """A 0-d bool: whether the sizes of a call give all of the answers of some path."""

    def agrees(question: sympy.Basic, answer: bool) -> Value:
        holds = sizes.builder.lift(_evaluate(sizes, question), torch.bool)
        return holds if answer else ~holds

    taken = sizes.builder.literal(False, torch.bool)
    for path in paths:
        terms = [agrees(*entry) for entry in path.items() if _is_about(sizes, entry[0])]
        taken |= functools.reduce(operator.and_, terms, sizes.builder.literal(True, torch.bool))
    return taken


def expect(sizes: Sizes, actual: Operand, example: Any, name: str) -> None:
    """Where tracing found a number to equal others, it wrote those in its place everywhere."""
    expression = sympy.sympify(expression_of(example))
    if expression.args:
        if not all(_is_about(sizes, term) for term in expression.args):
            return
        expected = _evaluate_terms(sizes, expression)
    else:
        expected = _evaluate(sizes, expression)
    if expected != actual:
        is_equal = apply_python(sizes.builder, "eq", actual, expected)
        message = f"the model was exported for other sizes: it assumes that {name} is {expression}"
        sizes.builder.require(is_equal, message)


def dynamic_sizes(nodes: Iterable[torch.fx.Node]) -> set[sympy.Expr]:
    examples = pytree.tree_leaves([node.meta.get("val") for node in nodes])
    shapes = (x.shape for x in examples if isinstance(x, torch.Tensor))
    return {expression_of(n) for shape in shapes for n in shape if isinstance(n, torch.SymInt)}


def _is_product(term: sympy.Basic, factors: Collection[sympy.Basic]) -> bool:
    if isinstance(term, sympy.Mul | sympy.Pow) and term not in factors:
        return all(
            _is_product(part, factors) or (part.is_Integer and part > 0) for part in term.args
        )
    return term in factors


def only_excludes_tiny_sizes(guard: sympy.Basic, sizes: Collection[sympy.Expr]) -> bool:
    """Whether a guard follows from each of the tensors' `sizes` being at least 2.

    torch asks such things to choose strides. The graph holds for smaller sizes too.
    """

    def is_multiple(larger: sympy.Expr, smaller: sympy.Expr) -> bool:
        is_positive = smaller == 1 or _is_product(smaller, sizes)
        return is_positive and _is_product(larger / smaller, sizes)

    if isinstance(guard, sympy.Gt | sympy.Lt):
        return is_multiple(guard.gts, guard.lts)
    if isinstance(guard, sympy.Ge | sympy.Le):
        return guard.lts == 2 and _is_product(guard.gts, sizes)
    if not isinstance(guard, sympy.Ne):
        return False
    left, right = guard.args
    if right != 0:
        return is_multiple(left, right) or is_multiple(right, left)
    if type(left).__name__ in ("Mod", "PythonMod"):
        return is_multiple(left.args[1], left.args[0])
    # A computed size is often 0 where a model has something to skip.
    return _is_product(left, [size for size in sizes if size.is_Symbol])
