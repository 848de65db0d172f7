"""Text in, text out."""

from collections.abc import Generator, Iterator, Sequence

from envoi._core import InputError
from envoi.language._cache import Cache
from envoi.language._sampling import Sampler, require_count
from envoi.language._settings import LanguageSettings
from envoi.language._text import TextStream, Tokenizer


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
        raw: bool,
    ) -> None:
        self._cache, self._tokenizer, self._settings = cache, tokenizer, settings
        self._template = None if raw else settings.chat_template
        if system is not None and self._template is None:
            raise InputError("a system message needs a chat template, and none is in use")
        self._opening = [] if system is None else [_message("system", system)]
        self._turns: list[dict[str, str]] = []
        self._reply: Generator[str, None, None] | None = None
        #: Why the last reply ended: "stop", "max_tokens" or "cache_full". None until it has.
        self.stop_reason: str | None = None

    @property
    def messages(self) -> list[dict[str, str]]:
        """A copy of each message, with its "role" and "content"."""
        return [dict(message) for message in self._opening + self._turns]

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
        stream = TextStream(self._tokenizer, tokens if self._template is None else (), stops)
        self._reply = _recorded(self._write(tokens, sampler, stream, max_tokens), answer)
        return self._reply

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
        if self._reply is not None:
            self._reply.close()
        self._reply = self.stop_reason = None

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

    def _encode(self, messages: list[dict[str, str]]) -> list[int]:
        if self._template is None:
            text = "".join(message["content"] for message in messages)
        else:
            from envoi.language._template import render

            text = render(self._template, messages, self._settings.special_tokens)
        # A template writes the special tokens itself.
        tokens = self._tokenizer.encode(text, add_special_tokens=self._template is None)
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

    def _write(
        self, tokens: list[int], sampler: Sampler, stream: TextStream, limit: int | None
    ) -> Iterator[str]:
        cache = self._cache
        # The last token is run even if it is cached, for its logits.
        kept = _common_length(cache.tokens, tokens[:-1])
        cache.rollback(len(cache) - kept)
        is_limited = limit is not None and len(tokens) + limit - 1 <= self._settings.cache_length
        reason = "max_tokens" if is_limited else "cache_full"
        for token in cache._generate(tokens[kept:], sampler, limit):
            if token not in self._settings.stop_tokens:
                yield stream.add(token)
            if token in self._settings.stop_tokens or stream.stopped:
                reason = "stop"
                break
        yield stream.finish()
        self.stop_reason = "stop" if stream.stopped else reason


def _message(role: str, content: str) -> dict[str, str]:
    if not isinstance(content, str):
        raise InputError(f"a {role} message must be a string, not {type(content).__name__}")
    return {"role": role, "content": content}


def _recorded(pieces: Iterator[str], message: dict[str, str]) -> Generator[str, None, None]:
    for piece in filter(None, pieces):
        message["content"] += piece
        yield piece


def _common_length(left: list[int], right: list[int]) -> int:
    differences = (at for at, (a, b) in enumerate(zip(left, right, strict=False)) if a != b)
    return next(differences, min(len(left), len(right)))
