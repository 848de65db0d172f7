"""How long a chat waits at a length of prompt that it has not met."""

import os
import random
import time
from pathlib import Path

import envoi.language
from benchmarks.decoding.workload import random_model

PROMPTS = 100
LONGEST_PROMPT = 1500


class Chat:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        module = random_model("smollm2_135m").cpu()
        envoi.language.export(module, folder / "chat.envoi", dtype="bfloat16", cache_length=2048)

    def measure(self) -> str:
        os.environ["ENVOI_CACHE_DIR"] = str(self.folder / "chat-kernels")
        start = time.perf_counter()
        cache = envoi.language.load(self.folder / "chat.envoi", "cuda").cache()

        def answer(length: int) -> float:
            cache.rollback(len(cache))
            # A prompt that came before would be found in the cache.
            prompt = random.choices(range(1000), k=length)
            began = time.perf_counter()
            list(cache.generate(prompt, max_tokens=2))
            return time.perf_counter() - began

        answer(20)
        first = time.perf_counter() - start
        lengths = [*range(1, 9), *random.Random(0).sample(range(9, LONGEST_PROMPT), PROMPTS - 8)]
        new = [answer(length) for length in lengths]
        stall = max(seconds - answer(length) for length, seconds in zip(lengths, new, strict=True))
        return (
            f"Chat: the first reply began after {first:.2f} s. Of {PROMPTS} new lengths the "
            f"slowest took {max(new) * 1e3:.1f} ms, and none over {stall * 1e3:.1f} ms more than "
            "its repeat."
        )
