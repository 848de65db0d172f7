"""Bounds the time and the memory of a template, which Jinja's own sandbox does not."""

import contextlib
import contextvars
import functools
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, MappingView, Sequence
from typing import Any

import jinja2.runtime
import jinja2.sandbox
import jinja2.utils
import jinja2.visitor
from jinja2 import nodes

#: Of the thread's processor time. A real template takes milliseconds.
_MOST_SECONDS = 2.0
#: The characters in one value, and so in the prompt: a base, and a multiple of the input's.
_BASE_SIZE, _GROWTH = 2**20, 16
#: All values together may be so many times as large, since a prompt may be built by appending.
_TOTAL_FACTOR = 256
#: Filters and methods whose result can be as large as the product of their operands.
_MULTIPLYING = re.compile(
    "batch|center|expandtabs|format|format_map|indent|join|[lr]just|replace|round|slice|to_bytes"
    "|tojson|translate|urlize|wordwrap|zfill"
)


class _Budget:
    def __init__(self, input_size: int) -> None:
        self._deadline = time.thread_time() + _MOST_SECONDS
        self._largest = _BASE_SIZE + _GROWTH * input_size
        self._left = _TOTAL_FACTOR * self._largest

    def tick(self) -> None:
        if time.thread_time() > self._deadline:
            raise jinja2.TemplateError(f"it did not finish in {_MOST_SECONDS:g} s")

    def expect(self, size: int) -> None:
        """Before an operation whose result may be so large."""
        if size > self._left:
            raise jinja2.TemplateError("it builds too much text")

    def spend(self, size: int) -> None:
        self.tick()
        self.expect(size)
        if size > self._largest:
            raise jinja2.TemplateError(f"it builds too much text, over {self._largest} characters")
        self._left -= size


_budget: contextvars.ContextVar[_Budget] = contextvars.ContextVar("budget")


@contextlib.contextmanager
def limits(input_size: int) -> Iterator[None]:
    """Around compiling and rendering, for a template and messages of so many characters."""
    before = _budget.set(_Budget(input_size))
    try:
        yield
    finally:
        _budget.reset(before)


def _size(value: Any) -> int:
    """Roughly that of its text, in which a part that is held twice comes twice."""
    if isinstance(value, str | bytes | range):
        return len(value) + 1
    if isinstance(value, int):
        return value.bit_length() + 1
    if isinstance(value, dict | list | tuple | MappingView):
        _budget.get().tick()
        parts: Any = value.items() if isinstance(value, dict) else value
        return sum(map(_size, parts)) + 1
    return 1


def _checked(value: Any) -> Any:
    _budget.get().spend(_size(value))
    return value


def _counted(items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _budget.get().tick()
        yield item


def _expect_product(name: str, subject: Any, operands: Iterable[Any]) -> None:
    factors = [abs(x) if isinstance(x, int) else _size(x) for x in operands]
    if name.startswith("format") and isinstance(subject, str):
        factors += map(int, re.findall(r"[%:][^%{}\s\d]{0,4}(\d+)", subject))
    _budget.get().expect(_size(subject) * max(factors, default=1))


def _bounded_filter(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    # Jinja passes some filters a context of its own first.
    first = int(hasattr(function, "jinja_pass_arg"))

    @functools.wraps(function)
    def bounded(*args: Any, **kwargs: Any) -> Any:
        values = [list(_counted(x)) if isinstance(x, Iterator) else x for x in args]
        if _MULTIPLYING.fullmatch(name):
            _expect_product(name, values[first], [*values[first + 1 :], *kwargs.values()])
        return _checked(function(*values, **kwargs))

    return bounded


class _Namespace(jinja2.utils.Namespace):
    def __repr__(self) -> str:
        """Without the attributes, which may hold other namespaces any number of times."""
        return "<Namespace>"


class _Checks(jinja2.visitor.NodeTransformer):
    """Adds the checks for which Jinja has no hook."""

    def visit_For(self, node: nodes.For) -> nodes.Node:
        self.generic_visit(node)
        node.iter = self._through("_counted", node.iter)
        return node

    def visit_Output(self, node: nodes.Output) -> nodes.Node:
        self.generic_visit(node)
        node.nodes = [self._through("_checked", part) for part in node.nodes]
        return node

    def _visit_value(self, node: nodes.Expr) -> nodes.Node:
        self.generic_visit(node)
        is_target = getattr(node, "ctx", "load") != "load"
        return node if is_target else self._through("_checked", node)

    visit_Concat = visit_Dict = visit_List = visit_Tuple = _visit_value

    def _through(self, name: str, node: nodes.Node) -> nodes.Expr:
        return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


class BoundedEnvironment(jinja2.sandbox.ImmutableSandboxedEnvironment):
    """For templates from `parse_bounded`, within `limits`."""

    intercepted_binops = frozenset(("+", "*", "**", "%"))

    def __init__(self, filters: Mapping[str, Callable[..., Any]], **options: Any) -> None:
        super().__init__(optimized=False, **options)
        every: dict[str, Any] = {**self.filters, **filters}
        self.filters = {name: _bounded_filter(name, function) for name, function in every.items()}
        # Taking the context keeps Jinja from running these once, as it compiles.
        self.filters["_checked"] = jinja2.pass_context(lambda _, value: _checked(value))
        self.filters["_counted"] = jinja2.pass_context(lambda _, items: _counted(items))
        self.globals["namespace"] = _Namespace
        del self.globals["lipsum"]

    def parse_bounded(self, source: str) -> nodes.Template:
        template: nodes.Template = _Checks().visit(self.parse(source))
        template.set_environment(self)
        return template

    @staticmethod
    def concat(parts: Iterable[str]) -> str:
        text: str = _checked("".join(parts))
        return text

    def call(
        self, context: jinja2.runtime.Context, function: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        _budget.get().tick()
        # The sandbox has wrapped str.format.
        method = getattr(function, "__wrapped__", None) or function
        subject = getattr(method, "__self__", None)
        if isinstance(subject, str | bytes | int) and _MULTIPLYING.fullmatch(method.__name__):
            args = tuple(list(_counted(x)) if isinstance(x, Iterator) else x for x in args)
            # Jinja adds a loop's variables, under a name of its own.
            named = [value for name, value in kwargs.items() if not name.startswith("_")]
            _expect_product(method.__name__, subject, [*args, *named])
        return _checked(super().call(context, function, *args, **kwargs))

    def call_binop(
        self, context: jinja2.runtime.Context, operator: str, left: Any, right: Any
    ) -> Any:
        if operator == "%" and isinstance(left, str):
            _expect_product("format", left, right if isinstance(right, tuple) else [right])
        elif operator == "**" and isinstance(left, int) and isinstance(right, int):
            _budget.get().spend(_size(left) * abs(right))
        elif operator == "*":
            for repeated, count in ((left, right), (right, left)):
                if isinstance(repeated, Sequence) and isinstance(count, int):
                    _budget.get().spend(_size(repeated) * max(count, 0))
        return _checked(super().call_binop(context, operator, left, right))
