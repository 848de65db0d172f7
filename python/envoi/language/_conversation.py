"""Text in, text out."""

from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass

from envoi._core import InputError
from envoi.language._cache import Cache
from envoi.language._prompting import ChatEncoder, Message
from envoi.language._sampling import Sampler, require_count
from envoi.language._settings import LanguageSettings
from envoi.language._text import TextStream, Tokenizer


@dataclass
class _Reply:
    """Writes one message. It must not refer to the conversation, which holds it: the cycle would
    keep the cache of an unfinished reply alive until the garbage collector ran.
    """

    cache: Cache
    settings: LanguageSettings
    stream: TextStream
    message: Message
    stop_reason: str | None = None

    def pieces(
        self, prompt: list[int], sampler: Sampler, limit: int | None
    ) -> Generator[str, None, None]:
        for piece in filter(None, self._write(prompt, sampler, limit)):
            self.message.content += piece
            yield piece

    def _write(self, prompt: list[int], sampler: Sampler, limit: int | None) -> Iterator[str]:
        cache, stream = self.cache, self.stream
        # The last token is run even if it is cached, for its logits.
        kept = _common_length(cache.tokens, prompt[:-1])
        cache.rollback(len(cache) - kept)
        is_limited = limit is not None and len(prompt) + limit - 1 <= self.settings.cache_length
        reason = "max_tokens" if is_limited else "cache_full"
        for token in cache._generate(prompt[kept:], sampler, limit):
            is_last = token in self.settings.stop_tokens
            if not is_last:
                self.message.own_tokens.add(token)
            yield stream.add_hidden(token) if is_last else stream.add(token)
            if is_last or stream.stopped:
                reason = "stop"
                break
        yield stream.finish()
        self.stop_reason = "stop" if stream.stopped else reason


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
        self._reply: _Reply | None = None
        self._pieces: Generator[str, None, None] | None = None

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
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        stop: str | Sequence[str] = (),
    ) -> Iterator[str]:
        """Adds a prompt, and gives the reply in pieces as the model writes it.

        Settings that are None are the model's own, and a temperature of 0 is greedy. The reply
        ends at one of the model's stop tokens or before a `stop` string. If the caller stops
        early, what it was given so far is the reply. Raises InputError, and changes nothing, if
        the prompt does not fit in the cache.
        """
        stops = [stop] if isinstance(stop, str) else list(stop)
        if not all(isinstance(text, str) and text for text in stops):
            raise InputError(f"stop must be strings that are not empty, not {stop!r}")
        require_count("max_tokens", max_tokens or 0)
        sampler = self._sampler(temperature, top_k, top_p, seed)
        question, answer = _message("user", prompt), _message("assistant", "")
        tokens = self._encode([*self._opening, *self._turns, question])
        self._end_reply()
        self._turns += [question, answer]
        stream = TextStream(self._tokenizer, tokens if self._encoder is None else (), stops)
        self._reply = _Reply(self._cache, self._settings, stream, answer)
        self._pieces = self._reply.pieces(tokens, sampler, max_tokens)
        return self._pieces

    def rollback(self, turns: int = 1) -> None:
        """Forgets the last prompts, with their replies."""
        require_count("turns", turns)
        if 2 * turns > len(self._turns):
            raise InputError(f"cannot roll back {turns} of {len(self._turns) // 2} turns")
        self._end_reply()
        del self._turns[len(self._turns) - 2 * turns :]

    def reset(self) -> None:
        """Forgets all but the system message."""
        self._end_reply()
        self._turns.clear()
        self._cache.reset()

    def _end_reply(self) -> None:
        """An unfinished reply must not go on in a cache that has changed."""
        if self._pieces is not None:
            self._pieces.close()
        self._reply = self._pieces = None

    def _sampler(
        self, temperature: float | None, top_k: int | None, top_p: float | None, seed: int | None
    ) -> Sampler:
        own = self._settings
        if temperature is None:
            asks_to_sample = top_k is not None or top_p is not None
            temperature = own.temperature or float(asks_to_sample)
        top_k = own.top_k if top_k is None else top_k
        top_p = own.top_p if top_p is None else top_p
        return Sampler(temperature, top_k, top_p, own.repetition_penalty, seed)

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


def _common_length(left: list[int], right: list[int]) -> int:
    differences = (at for at, (a, b) in enumerate(zip(left, right, strict=False)) if a != b)
    return next(differences, min(len(left), len(right)))
