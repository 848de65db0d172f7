"""Steps a model on token ids."""

import functools
import operator
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import numpy as np
import numpy.typing as npt

from envoi._core import InputError
from envoi._libraries import gpu_index
from envoi._model import Model
from envoi.language._sampling import Ids, Logits, Sampler, require_count

TokenIds = Sequence[int] | npt.NDArray[np.integer]
Result = TypeVar("Result")

#: The most tokens that one call takes.
_CHUNK = 256


class Cache:
    """The tokens that a model has seen, with their keys and values on the device.

    `LanguageModel.cache` makes one. It is for one thread at a time.
    """

    def __init__(self, model: Model, length: int) -> None:
        self._model = model
        self._length = length
        self._tokens: list[int] = []
        self._positions = np.arange(length, dtype=np.int64)[None]
        #: Counts what the caller has done, so that `generate` can tell when it is out of date.
        self._changes = 0
        self._is_prepared = False

    @property
    def tokens(self) -> list[int]:
        """A copy of the ids."""
        return list(self._tokens)

    def __len__(self) -> int:
        return len(self._tokens)

    def feed(self, tokens: TokenIds) -> Logits:
        """Appends tokens, and returns the logits of the one to follow them.

        Raises InputError, and appends nothing, if they do not fit or one is not in the vocabulary.
        """
        return self._feed(tokens, self._call)

    def generate(
        self,
        tokens: TokenIds,
        *,
        max_tokens: int | None = None,
        temperature: float = 0.0,
        top_k: int = 0,
        top_p: float = 1.0,
        seed: int | None = None,
    ) -> Iterator[int]:
        """Feeds tokens, and gives the ids that the model goes on with. The default is greedy.

        An id is appended when the next is asked for. They end after `max_tokens`, when the cache is
        full, or once the cache is changed in another way.
        """
        require_count("max_tokens", max_tokens or 0)
        return self._generate(tokens, Sampler(temperature, top_k, top_p, 1.0, seed), max_tokens)

    def rollback(self, count: int) -> None:
        """Forgets the last `count` tokens."""
        if not 0 <= operator.index(count) <= len(self._tokens):
            raise InputError(f"cannot roll back {count} of {len(self._tokens)} tokens")
        # Attention stops at a token's position, so what lies beyond need not be erased.
        del self._tokens[len(self._tokens) - count :]
        self._changes += 1

    def reset(self) -> None:
        """Forgets every token."""
        self._tokens.clear()
        self._changes += 1
        self._model.reset()

    def _feed(self, tokens: TokenIds, call: Callable[[Ids, Ids], Result]) -> Result:
        ids = np.asarray(tokens)
        if ids.ndim != 1 or ids.size == 0 or ids.dtype.kind not in "iu":
            raise InputError("feed takes a flat sequence of one or more token ids")
        start = len(self._tokens)
        if start + ids.size > self._length:
            raise InputError(
                f"{ids.size} tokens do not fit after the {start} in a cache of {self._length}; "
                "export the model with a longer cache"
            )
        ids = ids.astype(np.int64, copy=False)
        self._changes += 1
        for first in range(0, ids.size, _CHUNK):
            logits = call(*self._inputs(ids[first : first + _CHUNK], start + first))
        if not self._is_prepared:
            # These have kernels of their own, and no later reply should stop to wait for them.
            for shapes in self._usual_calls():
                self._model._core.prepare(shapes)
            self._is_prepared = True
        self._tokens += ids.tolist()
        return logits

    def _generate(self, tokens: TokenIds, sampler: Sampler, limit: int | None) -> Iterator[int]:
        model = self._model
        if gpu_index(model.device) is not None:
            from envoi.language._on_device import choose_on_device, run_on_device

            logits = self._feed(tokens, functools.partial(run_on_device, model))
            count = self._room_for(limit)
            chosen = choose_on_device(model, sampler, logits, self.tokens, self._length, count)
        else:
            chosen = self._choose_on_host(sampler, self.feed(tokens), self._room_for(limit))
        return self._appending(chosen, self._changes)

    def _room_for(self, limit: int | None) -> int:
        """The last token of a reply is not run, so it needs no place."""
        room = self._length - len(self._tokens) + 1
        return room if limit is None else min(limit, room)

    def _choose_on_host(self, sampler: Sampler, logits: Logits, count: int) -> Iterator[int]:
        seen, start = set(self._tokens), len(self._tokens)
        for number in range(count):
            token = sampler.choose(logits, seen)
            yield token
            if number + 1 < count:
                seen.add(token)
                logits = self._call(*self._inputs(np.array([token], np.int64), start + number))

    def _appending(self, chosen: Iterator[int], changes: int) -> Iterator[int]:
        """Asking `chosen` for a token runs the model, so the cache must be as it was left."""
        last: list[int] = []
        while self._changes == changes and (token := next(chosen, None)) is not None:
            self._tokens += last
            last = [token]
            yield token

    def _inputs(self, ids: Ids, start: int) -> tuple[Ids, Ids]:
        return np.ascontiguousarray(ids)[None], self._positions[:, start : start + ids.size]

    def _usual_calls(self) -> list[list[tuple[int, ...]]]:
        """The shapes of the inputs for one token, and for a whole chunk."""
        return [[(1, count), (1, count)] for count in (1, min(_CHUNK, self._length))]

    def _call(self, *inputs: npt.NDArray[np.generic]) -> Logits:
        logits: Logits = self._model._core.run_to_numpy(list(inputs), 0)[0][0]
        return logits


CacheT = TypeVar("CacheT", bound=Cache)


class Forks:
    """Gives each cache a model. The loaded one already has state, so it serves when it is free."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._user: weakref.ref[Cache] | None = None
        self._lock = threading.Lock()

    def lend(self, make_cache: Callable[[Model], CacheT]) -> CacheT:
        with self._lock:
            if self._user is not None:
                if self._user() is not None:
                    return make_cache(self._model.fork())
                self._model.reset()
            cache = make_cache(self._model)
            self._user = weakref.ref(cache)
            return cache
