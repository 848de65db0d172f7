"""Text in, text out, with the turns so far."""

from collections.abc import Sequence
from typing import Unpack

from envoi._core import InputError
from envoi.language._cache import Cache
from envoi.language._prompting import ChatEncoder, Message
from envoi.language._replies import Asked, Reply
from envoi.language._requests import Sampling, count_of
from envoi.language._settings import LanguageSettings
from envoi.language._text import Tokenizer


class Conversation:
    """Prompts and their replies. `LanguageModel.conversation` makes one, for one thread at a time.

    Each turn renders the whole conversation, since a template may rewrite earlier turns, and runs
    the model on only the tokens that the cache does not hold yet.
    """

    def __init__(
        self,
        cache: Cache,
        tokenizer: Tokenizer,
        settings: LanguageSettings,
        system: str | None,
        encoder: ChatEncoder | None,
        allow_control_tokens: bool,
    ) -> None:
        self._cache, self._tokenizer, self._settings = cache, tokenizer, settings
        self._encoder, self._allows_control_tokens = encoder, allow_control_tokens
        if system is not None and encoder is None:
            raise InputError("a system message needs a chat template, and none is in use")
        self._opening = [] if system is None else [_message("system", system)]
        self._turns: list[Message] = []
        self._reply: Reply | None = None

    @property
    def messages(self) -> list[dict[str, str]]:
        """A copy of each message, with its "role" and "content"."""
        return [message.to_dict() for message in self._opening + self._turns]

    @property
    def stop_reason(self) -> str | None:
        """Why the last reply ended: "stop", "max_tokens" or "cache_full". None until it has."""
        return None if self._reply is None else self._reply.stop_reason

    def generate(
        self,
        prompt: str,
        *,
        max_tokens: int | None = None,
        stop: str | Sequence[str] = (),
        logprobs: int | None = None,
        **sampling: Unpack[Sampling],
    ) -> Reply:
        """Adds a prompt, and gives the reply in pieces as the model writes it.

        Settings that are None are the model's own, and a temperature of 0 is greedy. The reply
        ends at one of the model's stop tokens or before a `stop` string. If the caller stops
        early, what it was given so far is the reply. Raises InputError, and changes nothing, if
        the prompt does not fit in the cache.
        """
        generator = self._cache._generator
        asked = Asked.of(generator, self._settings, sampling, max_tokens, stop, logprobs)
        question, answer = _message("user", prompt), _message("assistant", "")
        tokens = self._encode([*self._opening, *self._turns, question])
        reply = asked.start(self._cache, self._tokenizer, tokens, answer, self._encoder is None)
        self._end_reply()
        self._turns += [question, answer]
        self._reply = reply
        return reply

    def rollback(self, turns: int = 1) -> None:
        """Forgets the last prompts, with their replies."""
        if 2 * count_of("turns", turns) > len(self._turns):
            raise InputError(f"cannot roll back {turns} of {len(self._turns) // 2} turns")
        self._end_reply()
        self._cache.rollback(0)
        del self._turns[len(self._turns) - 2 * turns :]

    def reset(self) -> None:
        """Forgets all but the system message."""
        self._end_reply()
        self._turns.clear()
        self._cache.reset()

    def _end_reply(self) -> None:
        """An unfinished reply must not go on in a cache that has changed."""
        if self._reply is not None:
            self._reply.close()
        self._reply = None

    def _encode(self, messages: list[Message]) -> list[int]:
        if self._encoder is None:
            text = "".join(message.content for message in messages)
            tokens = self._tokenizer.encode(text, add_special_tokens=True)
        else:
            tokens = self._encoder.encode(messages, self._allows_control_tokens)
        if len(tokens) > self._settings.cache_length:
            what = "the prompt has" if not self._turns else "the conversation would have"
            raise InputError(
                f"{what} {len(tokens)} tokens, but the cache holds {self._settings.cache_length}; "
                "shorten it, or export the model with a longer cache"
            )
        if tokens:
            return tokens
        if self._settings.start_token is None:
            raise InputError("the prompt is empty, and the model has no token to start from")
        return [self._settings.start_token]


def _message(role: str, content: str) -> Message:
    if not isinstance(content, str):
        raise InputError(f"a {role} message must be a string, not {type(content).__name__}")
    return Message(role, content)
