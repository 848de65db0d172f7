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
from envoi.language._sampling import NOT_FINITE, Ids, Sampler

#: The host reads the tokens after so many steps or seconds, whichever comes first.
_MOST_UNREAD = 63
_LONGEST_UNREAD = 0.02
_NO_TOKEN = -1
_SUM_BLOCK = 256
#: Places in `_Progress.row`. They are even, since an input that is not aligned would be copied.
_TOKEN, _POSITION = 0, 1 + _MOST_UNREAD


class _Progress(NamedTuple):
    #: One row, so that one kernel writes it: the latest token, then the recent ones, with
    #: _NO_TOKEN where the logits were not finite, and then the latest one's position.
    row: Array
    #: For each token of the vocabulary, whether it has come up. None without a penalty.
    seen: Array | None


class _Settings(NamedTuple):
    """What is an array here can change without a new kernel being compiled."""

    #: The temperature, top_p and the penalty. None if none of them counts.
    numbers: Array | None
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


def _draw(scores: Array, best: Array, draw: Array, numbers: Array, settings: _Settings) -> Array:
    order = None
    if settings.top_k or settings.has_top_p:
        kept = slice(settings.top_k or None)
        order = xp.argsort(scores, descending=True)[kept]
        scores = xp.sort(scores, descending=True)[kept]
    weights = xp.exp((scores - best) / numbers[0])
    # Sums that were rounded in different orders may rise at a token that has no weight.
    reached = xp.where(weights > 0, _running_sum(weights), -1)
    total = xp.max(reached)
    if settings.has_top_p:
        total = xp.min(xp.where(reached >= numbers[1] * total, reached, total))
    choice = xp.argmax(xp.astype(reached >= draw * total, xp.int32))
    return choice if order is None else gather(order, choice)


def _advanced(row: Array, token: Array, is_sound: Array) -> Array:
    """Every operation is on the whole row, since a value that is spread would need a kernel."""
    place = xp.arange(row.size, device=row.device)
    recent = xp.where(
        place == _POSITION - 1, xp.where(is_sound, token, _NO_TOKEN), xp.roll(row, -1)
    )
    return xp.where(place == _TOKEN, token, xp.where(place == _POSITION, row + 1, recent))


@jit
def _choose(logits: Array, progress: _Progress, settings: _Settings) -> _Progress:
    """As Sampler.choose. It gathers, since the host would wait for the check of an index."""
    scores, (row, seen), numbers = logits[0], progress, settings.numbers
    if numbers is not None and seen is not None:
        penalty = numbers[2]
        scores = xp.where(seen, xp.where(scores < 0, scores * penalty, scores / penalty), scores)
    token = likeliest = xp.argmax(scores)
    if numbers is not None and settings.draws is not None:
        draw = gather(settings.draws, row[0, _POSITION] + 1)
        token = _draw(scores, gather(scores, likeliest), draw, numbers, settings)
    if seen is not None:
        seen = seen | (xp.arange(seen.size, device=seen.device) == token)
    is_sound = xp.isfinite(gather(scores, xp.broadcast_to(likeliest, row.shape)))
    return _Progress(_advanced(row, token, is_sound), seen)


def _begin(
    sampler: Sampler, vocabulary: int, tokens: list[int], length: int, device: str
) -> tuple[_Progress, _Settings]:
    """Makes only the arrays that these settings need, since each is an upload to wait for."""
    seen = draws = numbers = None
    if sampler.penalty != 1:
        seen = xp.asarray(np.isin(np.arange(vocabulary), tokens), device=device)
    if not sampler.is_greedy:
        draws = xp.asarray(1 - sampler.random.random(length + 1, np.float32), device=device)
    if seen is not None or draws is not None:
        values = [sampler.temperature, sampler.top_p, sampler.penalty]
        numbers = xp.asarray(values, dtype=xp.float32, device=device)
    # Only the position is used before it is written.
    row = xp.full((1, _POSITION + 1), len(tokens) - 1, dtype=xp.int64, device=device)
    top_k = int(sampler.top_k) if sampler.top_k < vocabulary else 0
    return _Progress(row, seen), _Settings(numbers, draws, top_k, sampler.top_p < 1)


def _checked(token: int) -> int:
    if token == _NO_TOKEN:
        raise _core.Error(NOT_FINITE)
    return token


def _step(model: Model, tokens: Array, positions: object) -> Array:
    results = model._core.run_to_capsules([tokens._to_dlpack(), positions], 0)
    logits: Array = _core.adopt(results[0], tokens._engine)
    return logits


def run_on_device(model: Model, tokens: Ids, positions: Ids) -> Array:
    """Queues a step, and leaves its logits on the device."""
    return _step(model, xp.asarray(tokens, device=model.device), positions)


def choose_on_device(
    model: Model, sampler: Sampler, logits: Array, tokens: list[int], length: int, count: int
) -> Iterator[int]:
    """`count` tokens to follow `tokens`, which gave `logits` in a cache of this length."""
    progress, settings = _begin(sampler, logits.size, tokens, length, model.device)
    known: collections.deque[int] = collections.deque()
    unread, due = 0, 0.0
    for step in range(count):
        if step > 0:
            position = progress.row._view((1, 1), (1, 1), _POSITION)._to_dlpack()
            logits = _step(model, progress.row._view((1, 1), (1, 1), _TOKEN), position)
        progress = _choose(logits, progress, settings)
        unread += 1
        # The caller works on an earlier token while the device works on this one.
        if known:
            yield _checked(known.popleft())
        if unread == _MOST_UNREAD or step == count - 1 or time.monotonic() >= due:
            known.extend(np.asarray(progress.row)[0, _POSITION - unread : _POSITION].tolist())
            unread, due = 0, time.monotonic() + _LONGEST_UNREAD
    yield from map(_checked, known)
