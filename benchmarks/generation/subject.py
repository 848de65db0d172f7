"""One model in Envoi and in transformers, and what is measured of it."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

import envoi.language
from benchmarks.generation import shapes
from benchmarks.models import relative_error
from envoi.language._converting import converted

ROUNDS = 3
SEQUENCES = 64
SHORT, MEDIUM, LONG = 256, 4096, 32000
DECODED = 128
PREFIX = 4000
#: How far below eager's likeliest a chosen token may be, in standard deviations of the logits. A
#: wrong computation gives about 4.
MAX_SHORTFALL = 0.5
#: Two computations in bfloat16 differ by about 0.02, and unrelated logits by 1.4.
MAX_ERROR = 0.1


def _seconds(call: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    call()
    torch.cuda.synchronize()
    return time.perf_counter() - start


class Subject:
    def __init__(self, shape: str, weights: str) -> None:
        source = shapes.random_model(shape).cpu()
        quantize = None if weights == "bfloat16" else weights
        options = {"dtype": "bfloat16", "quantize": quantize, "cache_length": shapes.CACHE_LENGTH}
        program = envoi.language.export(source, **options)
        self.model = envoi.language.load(program, "cuda")
        self.eager = (converted(source, torch.bfloat16, quantize) if quantize else source).cuda()
        self.is_quantized = quantize is not None
        self.config = source.config
        self.weight_bytes = shapes.weight_bytes(self.eager)
        self.random = np.random.default_rng(0)
        self.faults: list[str] = []
        self.worst_error = 0.0
        self.model.generate_batch(self.prompts(2, 8), 2)

    def prompts(self, count: int, length: int) -> list[list[int]]:
        """They are new each time, so that no prefix is cached."""
        return self.random.integers(self.config.vocab_size, size=(count, length)).tolist()

    def eager_logits(self, tokens: torch.Tensor, count: int) -> torch.Tensor:
        return self.eager(tokens, logits_to_keep=count).logits.float()

    def check(self, prompts: list[list[int]], replies: list[Any]) -> None:
        """The tokens against eager's logits for the same text, and then the logits of one more."""
        for prompt, reply in [*zip(prompts, replies, strict=True)][:: SEQUENCES // 4 - 1]:
            tokens = torch.tensor([prompt + reply], device="cuda")
            *before, last = self.eager_logits(tokens, len(reply) + 1)[0]
            logits, chosen = torch.stack(before), tokens[0, -len(reply) :, None]
            shortfall = (logits.amax(1) - logits.gather(1, chosen)[:, 0]) / logits.std()
            cache = self.model.cache()
            cache.feed(prompt + reply[:-1])
            error = relative_error(torch.from_numpy(cache.feed(reply[-1:])), last.cpu())
            self.worst_error = max(self.worst_error, error)
            if not (shortfall.max() < MAX_SHORTFALL and error < MAX_ERROR):
                self.faults.append(
                    f"after {len(prompt)} tokens a token is {shortfall.max():.2f} below the "
                    f"likeliest, and the logits are {error:.1e} from eager's"
                )

    def decoding_rate(self, sequences: int, length: int) -> float:
        """The time for one token is taken from that for many, after the same cached prompts."""
        prompts = self.prompts(sequences, length)
        self.check(prompts, self.model.generate_batch(prompts, DECODED))

        def run(count: int) -> float:
            return _seconds(lambda: self.model.generate_batch(prompts, count))

        seconds = statistics.median(run(DECODED) - run(1) for _ in range(ROUNDS))
        return sequences * (DECODED - 1) / seconds

    def prefill_rates(self, length: int) -> tuple[float, float]:
        """Ours and eager's, in interleaved rounds after one that is not counted."""

        def run() -> tuple[float, float]:
            prompts = self.prompts(1, length)
            tokens = torch.tensor(prompts, device="cuda")
            ours = _seconds(lambda: self.model.generate_batch(prompts, 1))
            return ours, _seconds(lambda: self.eager_logits(tokens, 1))

        ours, theirs = zip(*[run() for _ in range(ROUNDS + 1)][1:], strict=True)
        return length / statistics.median(ours), length / statistics.median(theirs)

    def share_of_time_with_a_cached_prefix(self) -> float:
        def run() -> float:
            (prefix,) = self.prompts(1, PREFIX)
            first, second = ([prefix + own] for own in self.prompts(2, 20))
            alone = _seconds(lambda: self.model.generate_batch(first, 1))
            return _seconds(lambda: self.model.generate_batch(second, 1)) / alone

        return statistics.median(run() for _ in range(ROUNDS))

    def row(self, bandwidth: float) -> dict[str, str]:
        cells = {f"{SEQUENCES} sequences": f"{self.decoding_rate(SEQUENCES, SHORT):,.0f}"}
        for length in (SHORT, LONG):
            rate = self.decoding_rate(1, length)
            read = self.weight_bytes + shapes.cache_bytes(self.config, length + DECODED // 2)
            cells[f"After {length:,}"] = f"{rate:,.0f} ({read * rate / bandwidth:.0%})"
        for length in (MEDIUM, LONG):
            ours, theirs = self.prefill_rates(length)
            ratio = "" if self.is_quantized else f" ({ours / theirs:.2f})"
            cells[f"Prefill of {length:,}"] = f"{ours:,.0f}{ratio}"
        cells["Cached prefix"] = f"{self.share_of_time_with_a_cached_prefix():.2f}"
        cells["Error"] = f"{self.worst_error:.3f}"
        return cells
