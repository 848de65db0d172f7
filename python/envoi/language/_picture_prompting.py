"""The same as `_prompting` for a model of pictures, whose processor has ways of its own."""

import copy
import re
from collections.abc import Sequence
from typing import Any, Self

from envoi._core import InputError
from envoi.language._prompting import ChatEncoder, Message
from envoi.language._settings import LanguageSettings
from envoi.language._text import Tokenizer

_PROBE = "a probe of the template"


def _parts(text: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text}]


class PictureChatEncoder(ChatEncoder):
    """`marker` is the token that the template writes for a picture."""

    def __init__(
        self, tokenizer: Tokenizer, template: str, settings: LanguageSettings, marker: str
    ) -> None:
        super().__init__(tokenizer, template, settings)
        self._marker = marker
        self._pictures: Sequence[str] = ()
        self._roles_of_parts = {x for x in ("system", "user", "assistant") if self._needs_parts(x)}

    def with_pictures(self, texts: Sequence[str]) -> Self:
        """A copy in which these replace the markers."""
        encoder = copy.copy(self)
        encoder._pictures = texts
        return encoder

    def encode(
        self,
        messages: Sequence[Message],
        allow_control_tokens: bool,
        variables: dict[str, Any] | None = None,
    ) -> list[int]:
        """A processor adds the tokenizer's own special tokens, unless the template has begun so."""
        tokens = super().encode(messages, allow_control_tokens, variables)
        backend = self._tokenizer.backend
        if tokens[:1] == [backend.token_to_id(self._names.get("bos_token", ""))]:
            return tokens
        framed = backend.encode("a", add_special_tokens=True)
        own = [at for at, number in enumerate(framed.sequence_ids) if number is not None]
        return [*framed.ids[: own[0]], *tokens, *framed.ids[own[-1] + 1 :]]

    def _needs_parts(self, role: str) -> bool:
        """Whether the template would pass over that role's content if it were a string."""
        roles = ["system", "user"] if role == "system" else ["user", "assistant", "user"]
        messages = [{"role": x, "content": _PROBE if x == role else _parts("a")} for x in roles]
        try:
            return _PROBE not in super()._render({"messages": messages})
        except InputError:
            return True

    def _render(self, variables: dict[str, Any]) -> str:
        messages = [
            message | {"content": _parts(message["content"])}
            if message["role"] in self._roles_of_parts and isinstance(message.get("content"), str)
            else message
            for message in variables["messages"]
        ]
        text, pictures = super()._render(variables | {"messages": messages}), iter(self._pictures)
        return re.sub(re.escape(self._marker), lambda found: next(pictures, found[0]), text)
