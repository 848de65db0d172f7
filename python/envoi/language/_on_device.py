"""Generates with the token, its position and the sampling all on the device.

No step then waits for the host, which queues the steps ahead and reads their tokens in batches.
"""

import collections
import time
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

import envoi.array_api as xp
from envoi import _core
from envoi._model import Model
from envoi.array_api._array import Array
from envoi.array_api._indexing import gather
from envoi.array_api._jit import jit
from envoi.language._sampling import NOT_FINITE, Logits, Sampler

#: The host reads the tokens after so many steps or seconds, whichever comes first.
_MOST_UNREAD = 64
_LONGEST_UNREAD = 0.02
_NO_TOKEN = -1
_SUM_BLOCK = 256


class _Progress(NamedTuple):
    #: The latest token and its position, as the model takes them.
    token: Array
    position: Array
    #: The latest tokens, with _NO_TOKEN where the logits were not finite.
    recent: Array
    #: For each token of the vocabulary, whether it has come up. None without a penalty.
    seen: Array | None


class _Settings(NamedTuple):
    """What is an array here can change without a new kernel being compiled."""

    #: The temperature, top_p and the penalty.
    numbers: Array
    #: For each position, a random number above 0 and at most 1. None to be greedy.
    draws: Array | None
    top_k: int
    has_top_p: bool


def _running_sum(weights: Array) -> Array:
    """Goes by blocks, which a GPU sums side by side."""
    padding = xp.zeros(-weights.size % _SUM_BLOCK, dtype=weights.dtype, device=weights.device)
    blocks = xp.cumulative_sum(xp.reshape(xp.concat([weights, padding]), (-1, _SUM_BLOCK)), axis=1)
    before = xp.cumulative_sum(blocks[:, -1], include_initial=True)[:-1]
    return xp.reshape(blocks + before[:, None], (-1,))[: weights.size]


def _draw(scores: Array, best: Array, draw: Array, settings: _Settings) -> Array:
    order = None
    if settings.top_k or settings.has_top_p:
        kept = slice(settings.top_k or None)
        order = xp.argsort(scores, descending=True)[kept]
        scores = xp.sort(scores, descending=True)[kept]
    weights = xp.exp((scores - best) / settings.numbers[0])
    # Sums that were rounded in different orders may rise at a token that has no weight.
    reached = xp.where(weights > 0, _running_sum(weights), -1)
    total = xp.max(reached)
    if settings.has_top_p:
        total = xp.min(xp.where(reached >= settings.numbers[1] * total, reached, total))
    choice = xp.argmax(xp.astype(reached >= draw * total, xp.int32))
    return choice if order is None else gather(order, choice)


@jit
def _choose(logits: Array, progress: _Progress, settings: _Settings) -> _Progress:
    """As Sampler.choose. It gathers, since the host would wait for the check of an index."""
    scores, seen, position = logits[0], progress.seen, progress.position + 1
    if seen is not None:
        penalty = settings.numbers[2]
        scores = xp.where(seen, xp.where(scores < 0, scores * penalty, scores / penalty), scores)
    token = xp.argmax(scores)
    best = gather(scores, token)
    if settings.draws is not None:
        token = _draw(scores, best, gather(settings.draws, position[0, 0]), settings)
    if seen is not None:
        seen = seen | (xp.arange(seen.size, device=seen.device) == token)
    recent = xp.concat([progress.recent[1:], xp.where(xp.isfinite(best), token, _NO_TOKEN)[None]])
    return _Progress(xp.reshape(token, (1, 1)), position, recent, seen)


def _begin(
    sampler: Sampler, vocabulary: int, tokens: list[int], length: int, device: str
) -> tuple[_Progress, _Settings]:
    seen = draws = None
    if sampler.penalty != 1:
        seen = xp.asarray(np.isin(np.arange(vocabulary), tokens), device=device)
    if not sampler.is_greedy:
        draws = xp.asarray(1 - sampler.random.random(length + 1, np.float32), device=device)
    last = (xp.asarray([[x]], dtype=xp.int64, device=device) for x in (tokens[-1], len(tokens) - 1))
    recent = xp.asarray([_NO_TOKEN] * _MOST_UNREAD, dtype=xp.int64, device=device)
    numbers = [sampler.temperature, sampler.top_p, sampler.penalty]
    return _Progress(next(last), next(last), recent, seen), _Settings(
        xp.asarray(numbers, dtype=xp.float32, device=device),
        draws,
        top_k=int(sampler.top_k) if sampler.top_k < vocabulary else 0,
        has_top_p=sampler.top_p < 1,
    )


def _checked(token: int) -> int:
    if token == _NO_TOKEN:
        raise _core.Error(NOT_FINITE)
    return token


def choose_on_device(
    model: Model, sampler: Sampler, logits: Logits, tokens: list[int], length: int, count: int
) -> Iterator[int]:
    """`count` tokens to follow `tokens`, which gave `logits` in a cache of this length."""
    progress, settings = _begin(sampler, logits.size, tokens, length, model.device)
    scores = xp.asarray(logits[None], device=model.device)
    known: collections.deque[int] = collections.deque()
    unread, due = 0, 0.0
    for step in range(count):
        if step > 0:
            inputs = [progress.token._to_dlpack(), progress.position._to_dlpack()]
            scores = _core.adopt(model._core.run_to_capsules(inputs, 0)[0], scores._engine)
        progress = _choose(scores, progress, settings)
        unread += 1
        # The caller works on an earlier token while the device works on this one.
        if known:
            yield _checked(known.popleft())
        if unread == _MOST_UNREAD or step == count - 1 or time.monotonic() >= due:
            known.extend(np.asarray(progress.recent)[-unread:].tolist())
            unread, due = 0, time.monotonic() + _LONGEST_UNREAD
    yield from map(_checked, known)
