"""Reads the messages and tools of a chat, in the form of transformers and OpenAI's API."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from envoi._core import InputError
from envoi.language._prompting import Message


def plain_data(name: str, value: Any) -> Any:
    """A copy that holds only what JSON can, so a template can reach nothing else through it."""
    try:
        return json.loads(json.dumps(value))
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{name} must be plain data, as in JSON: {error}") from error


def _text_of(name: str, content: Any) -> str:
    """A message that only calls tools has no content."""
    if content is None or isinstance(content, str):
        return content or ""
    parts = content if isinstance(content, list) else [content]
    for part in parts:
        if not isinstance(part, dict) or not isinstance(part.get("text"), str):
            kind = part.get("type") if isinstance(part, dict) else type(part).__name__
            raise InputError(f"{name} must hold only text, but has a part of type {kind!r}")
    return "".join(part["text"] for part in parts)


def read_messages(messages: Sequence[Mapping[str, Any]], tags: set[int]) -> list[Message]:
    """`tags` are the control tokens that stay tokens in the model's earlier replies."""
    if isinstance(messages, str | Mapping) or not messages:
        raise InputError('messages must be a list of one or more, each with "role" and "content"')
    history = []
    for number, given in enumerate(messages):
        name = f"message {number}"
        if not isinstance(given, Mapping) or not isinstance(given.get("role"), str):
            raise InputError(f'{name} must be a dictionary with a "role"')
        fields = plain_data(name, dict(given))
        role = fields.pop("role")
        if not role.isidentifier():
            raise InputError(f"{name} has the role {role!r}, which is not a word")
        if "content" not in fields and "tool_calls" not in fields:
            raise InputError(f'{name} has no "content"')
        content = _text_of(name, fields.pop("content", None))
        history.append(Message(role, content, tags if role == "assistant" else set(), fields))
    return history


def read_tools(tools: Sequence[Mapping[str, Any]]) -> list[Any]:
    if isinstance(tools, str | Mapping) or not all(isinstance(tool, Mapping) for tool in tools):
        raise InputError("tools must be a list of JSON schemas, one for each function")
    return [plain_data("a tool", dict(tool)) for tool in tools]
