"""The rules of an encoder-decoder's generation config, applied on the host between steps."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator

import numpy as np

from envoi import _core
from envoi.language._settings import TextToTextSettings


def _banned(settings: TextToTextSettings, tokens: list[int]) -> set[int]:
    """`tokens` begin with the start token."""
    phrases = list(settings.banned_phrases)
    if size := settings.no_repeat_ngram_size:
        phrases += [tokens[at : at + size] for at in range(len(tokens) - size + 1)]
    banned = {last for *before, last in phrases if not before or tokens[-len(before) :] == before}
    return banned.union(settings.stop_tokens if len(tokens) <= settings.min_tokens else ())


class RuledOutputs(Iterator[_core.Output]):
    """A reply that is requested a token at a time, for as long as a rule may apply."""

    def __init__(
        self,
        sequence: _core.TokenSequence,
        settings: TextToTextSettings,
        new_request: Callable[[], _core.Request],
        vocabulary: int,
        limit: int | None,
    ) -> None:
        self._sequence, self._settings, self._new_request = sequence, settings, new_request
        self._vocabulary, self._limit = vocabulary, limit
        self._tokens = [settings.start_token or 0]
        self._reason: _core.StopReason | None = None
        #: How many more tokens the engine has been asked for.
        self._pending = 0

    def __next__(self) -> _core.Output:
        if len(self._tokens) - 1 == self._limit:
            self._reason = self._reason or _core.StopReason.MAX_TOKENS
        elif len(self._tokens) > self._settings.cache_length:
            self._reason = self._reason or _core.StopReason.CACHE_FULL
        if self._reason is None and self._pending == 0:
            self._ask()
        if self._reason is not None or (output := self._sequence.next()) is None:
            raise StopIteration
        if output.token in self._settings.stop_tokens and not self._forces_end():
            self._reason = _core.StopReason.STOP
        self._pending -= 1
        self._tokens.append(output.token)
        return output

    def close(self) -> None:
        self._reason = self._reason or _core.StopReason.CANCELLED
        self._sequence.cancel()

    __del__ = close

    def stop_reason(self) -> _core.StopReason | None:
        return self._reason

    def _forces_end(self) -> bool:
        return self._settings.forced_last_token is not None and len(self._tokens) == self._limit

    def _forced(self) -> int | None:
        if self._forces_end():
            return self._settings.forced_last_token
        return self._settings.forced_first_token if len(self._tokens) == 1 else None

    def _ask(self) -> None:
        settings, tokens, request = self._settings, self._tokens, self._new_request()
        sampling, forced = request.sampling, self._forced()
        biases = defaultdict(float, sampling.logit_bias)
        # The engine takes the reply so far for a prompt, which these two penalties pass over.
        for token, count in Counter(tokens[1:]).items():
            biases[token] -= sampling.presence_penalty + sampling.frequency_penalty * count
        banned = dict.fromkeys(_banned(settings, tokens), -math.inf)
        if forced is None:
            sampling.logit_bias = [*{**biases, **banned}.items()]
        else:
            sampling.logit_bias = []
            sampling.allow(np.arange(self._vocabulary) == forced)
        changes = (
            forced is not None
            or settings.no_repeat_ngram_size
            or len(tokens) <= settings.min_tokens
            or any(len(phrase) > 1 for phrase in settings.banned_phrases)
            or sampling.presence_penalty
        )
        room = min(self._limit or math.inf, settings.cache_length) - (len(tokens) - 1)
        free = int(room) - (settings.forced_last_token is not None)
        request.max_tokens = self._pending = 1 if changes else max(free, 1)
        self._sequence.start(np.array(tokens, np.int64), request)
