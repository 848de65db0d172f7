"""Reads the messages and tools of a chat, in the form of transformers and OpenAI's API."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from envoi._core import InputError
from envoi.language._prompting import Message


def plain_data(name: str, value: Any) -> Any:
    """A copy that holds only what JSON can, so a template can reach nothing else through it."""
    try:
        return json.loads(json.dumps(value))
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{name} must be plain data, as in JSON: {error}") from error


def _is_text_part(part: Any) -> bool:
    return (
        isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)
    )


def _is_picture_part(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") in ("image", "image_url")


def _read_message(
    name: str, given: object, tags: set[int], pictures: list[Any], keeps_parts: bool
) -> Message:
    """The template sees only where a picture is, and the picture itself goes to `pictures`."""
    if not isinstance(given, Mapping) or not isinstance(given.get("role"), str):
        raise InputError(f'{name} must be a dictionary with a "role"')
    parts = given.get("content")
    if isinstance(parts, list) and (keeps_parts or any(map(_is_picture_part, parts))):
        if not all(_is_picture_part(part) or _is_text_part(part) for part in parts):
            raise InputError(f'{name} must have only text and pictures as its "content"')
        pictures += filter(_is_picture_part, parts)
        places = [{"type": "image"} if _is_picture_part(part) else part for part in parts]
        others = {key: value for key, value in given.items() if key != "role" and value is not None}
        fields = plain_data(name, others | {"content": places})
        return Message(given["role"], "", fields=fields, has_text=False)
    fields = plain_data(name, {key: value for key, value in given.items() if value is not None})
    role, content = fields.pop("role"), fields.get("content")
    if isinstance(content, list) and all(map(_is_text_part, content)):
        content = "".join(part["text"] for part in content)
    if isinstance(content, str):
        del fields["content"]
        return Message(role, content, tags if role == "assistant" else set(), fields)
    # A tool's result may be any data, and a message that only calls tools has no content.
    if (content is None and "tool_calls" not in fields) or (content is not None and role != "tool"):
        raise InputError(f'{name} must have text as its "content"')
    return Message(role, "", fields=fields, has_text=False)


def read_messages(
    messages: Sequence[Mapping[str, Any]], tags: set[int], keeps_parts: bool
) -> tuple[list[Message], list[Mapping[str, Any]]]:
    """With their pictures. `tags` are the control tokens that stay so in the model's replies.

    The parts of a content are joined, unless they are to be kept or one is a picture.
    """
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise InputError('messages must be a list of one or more, each with "role" and "content"')
    pictures: list[Mapping[str, Any]] = []
    history = [
        _read_message(f"message {at}", x, tags, pictures, keeps_parts)
        for at, x in enumerate(messages)
    ]
    return history, pictures


def read_tools(tools: Iterable[Mapping[str, Any]]) -> list[Any]:
    schemas = list(tools) if isinstance(tools, Iterable) else [tools]
    if not all(isinstance(schema, Mapping) for schema in schemas):
        raise InputError("tools must be a list of JSON schemas, one for each function")
    return [plain_data("a tool", dict(schema)) for schema in schemas]
