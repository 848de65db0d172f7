"""Renders a chat template as transformers does. It comes from a file, so it runs in a sandbox."""

import contextlib
import datetime
import functools
import json
from collections.abc import Iterator
from typing import Any, NoReturn

import jinja2.ext
import jinja2.meta
import jinja2.nodes
import jinja2.parser

from envoi._core import InputError
from envoi.language._sandbox import BoundedEnvironment, limits
from envoi.language._text import texts_in


class _GenerationBlocks(jinja2.ext.Extension):
    """They mark a reply for training, and mean nothing here."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), True))


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _environment() -> BoundedEnvironment:
    environment = BoundedEnvironment(
        {"tojson": _to_json},
        trim_blocks=True,
        lstrip_blocks=True,
        extensions=[_GenerationBlocks, jinja2.ext.loopcontrols],
    )
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda form: datetime.datetime.now().strftime(form)
    return environment


@functools.lru_cache(maxsize=8)
def _compile(source: str) -> jinja2.Template:
    environment = _environment()
    return environment.from_string(environment.parse_bounded(source))


@contextlib.contextmanager
def _running(size: int) -> Iterator[None]:
    try:
        with limits(size):
            yield
    except Exception as error:
        reason = str(error) or type(error).__name__
        raise InputError(f"the model's chat template failed: {reason}") from error


@functools.lru_cache(maxsize=8)
def variables_of(source: str) -> set[str]:
    with _running(len(source)):
        return jinja2.meta.find_undeclared_variables(_environment().parse_bounded(source))


def render(source: str, variables: dict[str, Any]) -> str:
    """The conversation, up to where the model's reply begins."""
    defaults = {"add_generation_prompt": True, "tools": None, "documents": None}
    with _running(len(source) + sum(map(len, texts_in(variables)))):
        return _compile(source).render({**defaults, **variables})
