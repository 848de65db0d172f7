"""From a caller's arguments to what the engine takes. The engine checks their ranges."""

import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypedDict

import numpy as np
import numpy.typing as npt

from envoi import _core
from envoi._core import InputError

TokenIds = Sequence[int] | npt.NDArray[np.integer]
Ids = npt.NDArray[np.int64]
Logits = npt.NDArray[np.float32]

#: No count that is larger means anything else.
_MOST = 2**31 - 1
_FLOAT32 = np.finfo(np.float32)
_REALS = (
    "temperature",
    "top_p",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
)
_SPECULATIONS = {
    None: _core.Speculation.NONE,
    "lookup": _core.Speculation.LOOKUP,
    "draft": _core.Speculation.DRAFT,
}


class Sampling(TypedDict, total=False):
    """How tokens are chosen. A setting that is None counts as left out."""

    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | None
    allowed_tokens: TokenIds | None
    seed: int | None
    speculate: Literal["lookup", "draft"] | None
    draft_tokens: int | None


class TokenLogprobs(NamedTuple):
    """A token that was chosen, and the likeliest tokens in its place with theirs."""

    token: int
    logprob: float
    top: dict[int, float]

    @staticmethod
    def _of(output: _core.Output) -> "TokenLogprobs":
        return TokenLogprobs(output.token, output.logprob, dict(output.top_logprobs))


def count_of(name: str, value: object) -> int:
    if not isinstance(value, numbers.Integral) or int(value) < 0:
        raise InputError(f"{name} must be a whole number, 0 or more, not {value!r}")
    return min(int(value), _MOST)


def ids_of(name: str, tokens: TokenIds) -> Ids:
    ids = np.asarray(tokens)
    if ids.ndim != 1 or ids.size == 0 or ids.dtype.kind not in "iu":
        raise InputError(f"{name} must be a flat sequence of one or more token ids")
    return np.ascontiguousarray(ids, np.int64)


def _float32(name: str, value: object) -> float:
    """A number stays finite, and stays apart from 0."""
    if not isinstance(value, numbers.Real):
        raise InputError(f"{name} must be a number, not {value!r}")
    number = float(value)
    if number == 0 or not math.isfinite(number):
        return number
    size = min(max(abs(number), float(_FLOAT32.tiny)), float(_FLOAT32.max))
    return math.copysign(size, number)


def _mask(tokens: TokenIds, vocabulary: int) -> npt.NDArray[np.bool_]:
    ids = ids_of("allowed_tokens", tokens)
    if (unknown := ids[(ids < 0) | (ids >= vocabulary)]).size:
        raise InputError(
            f"allowed_tokens: token {unknown[0]} is out of range for a vocabulary of {vocabulary}"
        )
    mask = np.zeros(vocabulary, np.bool_)
    mask[ids] = True
    return mask


def _biases(biases: object) -> list[tuple[int, float]]:
    if not isinstance(biases, Mapping):
        raise InputError(f"logit_bias must map token ids to numbers, not {biases!r}")
    return [
        (count_of("a token in logit_bias", token), _float32("a bias in logit_bias", bias))
        for token, bias in biases.items()
    ]


def _apply(request: _core.Request, name: str, value: Any, vocabulary: int) -> None:
    sampling = request.sampling
    if name in _REALS:
        setattr(sampling, name, _float32(name, value))
    elif name == "top_k":
        sampling.top_k = count_of(name, value)
    elif name == "seed":
        count_of(name, value)
        sampling.seed = int(value) % 2**64
    elif name == "logit_bias":
        sampling.logit_bias = _biases(value)
    elif name == "allowed_tokens":
        sampling.allow(_mask(value, vocabulary))
    elif name == "draft_tokens":
        request.draft_tokens = count_of(name, value)
    elif isinstance(value, str) and value in _SPECULATIONS:
        request.speculation = _SPECULATIONS[value]
    else:
        raise InputError(f"speculate must be None, 'lookup' or 'draft', not {value!r}")


def make_request(
    generator: _core.Generator,
    sampling: Mapping[str, Any],
    max_tokens: int | None = None,
    stop_tokens: Iterable[int] = (),
    logprobs: int | None = None,
) -> _core.Request:
    request = _core.Request()
    for name, value in sampling.items():
        if name not in Sampling.__annotations__:
            raise TypeError(f"there is no setting {name!r}")
        if value is not None:
            _apply(request, name, value, generator.vocabulary_size())
    if max_tokens is not None:
        request.max_tokens = count_of("max_tokens", max_tokens)
    if logprobs is not None:
        request.logprobs = count_of("logprobs", logprobs)
    if not isinstance(stop_tokens, Iterable):
        raise InputError(f"stop_tokens must be a list of token ids, not {stop_tokens!r}")
    request.stop_tokens = [count_of("a stop token", token) for token in stop_tokens]
    return request
