"""Chooses the next token from its logits."""

import math
import numbers
from collections.abc import Iterable

import numpy as np
import numpy.typing as npt

from envoi._core import Error, InputError

Ids = npt.NDArray[np.int64]
Logits = npt.NDArray[np.float32]

#: A nucleus is looked for among so many of the likeliest tokens before more are sorted.
_FIRST_CANDIDATES = 256

NOT_FINITE = "the model's logits are not finite; float16 may be too narrow for it"


def likeliest(logits: Logits) -> int:
    token = int(logits.argmax())
    # argmax stops at a NaN.
    if not math.isfinite(logits[token]):
        raise Error(NOT_FINITE)
    return token


def require_count(name: str, value: object) -> None:
    if not isinstance(value, numbers.Integral) or int(value) < 0:
        raise InputError(f"{name} must be a whole number, 0 or more, not {value!r}")


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Real)


class Sampler:
    """Applies the penalty, the temperature, top-k and top-p, in transformers' order."""

    def __init__(
        self, temperature: float, top_k: int, top_p: float, penalty: float, seed: int | None
    ) -> None:
        if not _is_number(temperature) or not 0 <= temperature < math.inf:
            raise InputError(f"temperature must be a finite number, 0 or more, not {temperature!r}")
        if not _is_number(top_p) or not 0 < top_p <= 1:
            raise InputError(f"top_p must be above 0 and at most 1, not {top_p!r}")
        require_count("top_k", top_k)
        require_count("seed", 0 if seed is None else seed)
        self.temperature = min(float(temperature), float(np.finfo(np.float32).max))
        self.top_k, self.top_p = top_k, float(top_p)
        self.penalty = np.float32(penalty)
        self.random = np.random.default_rng(seed)
        self.is_greedy = bool(self.temperature < np.finfo(np.float32).tiny)

    def choose(self, logits: Logits, earlier: Iterable[int]) -> int:
        """May change `logits`."""
        if self.penalty != 1:
            seen = np.fromiter(earlier, np.int64)
            scores = logits[seen]
            logits[seen] = np.where(scores < 0, scores * self.penalty, scores / self.penalty)
        best = likeliest(logits)
        if self.is_greedy:
            return best
        tokens = _largest(logits, self.top_k) if 0 < self.top_k < logits.size else None
        scores = (logits if tokens is None else logits[tokens]) - logits[best]
        with np.errstate(over="ignore"):
            weights = np.exp(scores / np.float32(self.temperature))
        if self.top_p < 1:
            nucleus = self._nucleus(weights)
            choice = nucleus[self._draw(weights[nucleus])]
        else:
            choice = self._draw(weights)
        return int(choice if tokens is None else tokens[choice])

    def _nucleus(self, weights: Logits) -> npt.NDArray[np.intp]:
        """The fewest of the likeliest tokens whose share reaches top_p."""
        wanted, count = self.top_p * float(weights.sum()), _FIRST_CANDIDATES
        while True:
            tokens = _largest(weights, min(count, weights.size))
            reached = np.cumsum(weights[tokens], dtype=np.float64)
            if reached[-1] >= wanted or count >= weights.size:
                return tokens[: np.searchsorted(reached, wanted) + 1]
            count *= 16

    def _draw(self, weights: Logits) -> int:
        """Goes by blocks, since a running sum of a whole vocabulary is slow."""
        starts = np.arange(0, weights.size, _FIRST_CANDIDATES)
        start = starts[self._draw_among(np.add.reduceat(weights, starts))]
        return int(start + self._draw_among(weights[start : start + _FIRST_CANDIDATES]))

    def _draw_among(self, weights: Logits) -> int:
        reached = np.cumsum(weights, dtype=np.float64)
        return int(np.searchsorted(reached, (1 - self.random.random()) * reached[-1]))


def _largest(scores: Logits, count: int) -> npt.NDArray[np.intp]:
    """The positions of the `count` largest, in descending order, and of equals the first."""
    threshold = np.partition(scores, -count)[-count]
    tokens = np.flatnonzero(scores >= threshold)
    return tokens[np.argsort(-scores[tokens], kind="stable")[:count]]
