"""A loaded encoder-decoder for text, such as T5 or BART."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any, Unpack

import numpy as np

from envoi import _core
from envoi._core import InputError
from envoi.language._model import Completion, TextModel
from envoi.language._prompting import Message
from envoi.language._replies import Asked, Reply
from envoi.language._requests import Sampling, TokenIds, ids_of, make_request
from envoi.language._settings import TextToTextSettings
from envoi.language._text import TextStream
from envoi.language._token_rules import RuledOutputs


class TextToTextModel(TextModel):
    """One copy of the weights on one device. Each prompt has a cache of its own."""

    def __init__(
        self, program: _core.Program, generator: _core.Generator, settings: TextToTextSettings
    ) -> None:
        super().__init__(program, generator)
        self._settings = settings

    @property
    def cache_length(self) -> int:
        """The most tokens in a prompt, and the most in its reply."""
        return self._settings.cache_length

    def generate(
        self,
        prompt: str,
        *,
        max_tokens: int | None = None,
        stop: str | Sequence[str] = (),
        logprobs: int | None = None,
        **sampling: Unpack[Sampling],
    ) -> Reply:
        """Gives the reply in pieces, as `Conversation.generate` does.

        The rules of the checkpoint's generation config apply, such as a least length.
        """
        if not isinstance(prompt, str):
            raise InputError(f"the prompt must be a string, not {type(prompt).__name__}")
        generator, settings = self._generator, self._settings
        ask = functools.partial(Asked.of, generator, settings, sampling, max_tokens, stop, logprobs)
        asked = ask()
        tokens = self._tokenizer.encode(prompt, add_special_tokens=True)
        sequence = self._sequence("the prompt", tokens)
        # The engine checks a request as it queues it, and no step has run by then.
        sequence.start(self._start(), asked.request)
        sequence.cancel()
        limit = settings.max_tokens if max_tokens is None else asked.request.max_tokens
        vocabulary = generator.vocabulary_size()
        outputs = RuledOutputs(sequence, settings, lambda: ask().request, vocabulary, limit)
        stream = TextStream(self._tokenizer, (), asked.stops)
        return asked.read(outputs, stream, Message("assistant", ""))

    def generate_batch(
        self,
        prompts: Iterable[TokenIds],
        max_tokens: int | None = 128,
        *,
        stop_tokens: Iterable[int] = (),
        logprobs: int | None = None,
        **sampling: Unpack[Sampling],
    ) -> list[Completion]:
        """The ids of the reply to each prompt's. It is greedy, and follows none of the rules."""
        request = make_request(self._generator, sampling, max_tokens, stop_tokens, logprobs)
        if (request.max_tokens or 0) > self.cache_length:
            raise InputError(f"max_tokens is {max_tokens}, but the cache holds {self.cache_length}")
        sequences = [self._sequence(f"prompt {at}", ids) for at, ids in enumerate(prompts)]
        completions = []
        # One at a time, and then dropped, so that all take the same cache.
        while sequences:
            sequence = sequences.pop(0)
            sequence.start(self._start(), request)
            completions.append(Completion._of(list(iter(sequence.next, None)), request))
        return completions

    def _start(self) -> Any:
        return np.array([self._settings.start_token], np.int64)

    def _sequence(self, name: str, tokens: TokenIds) -> _core.TokenSequence:
        ids = ids_of(name, tokens)
        if ids.size > self.cache_length:
            raise InputError(
                f"{name} has {ids.size} tokens, but the cache holds {self.cache_length}; "
                "shorten it, or export the model with a longer cache"
            )
        # A failure in the encoder would also end the other callers' replies.
        if (unknown := ids[(ids < 0) | (ids >= self._settings.source_vocabulary)]).size:
            raise InputError(f"{name}: token {unknown[0]} is not in the encoder's vocabulary")
        return self._generator.sequence([ids[None].copy()])
