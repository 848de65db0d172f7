"""Measures the memory that many idle conversations hold on the cpu device."""

import argparse
from pathlib import Path

import envoi.language
from benchmarks.language.runs import process_memory

CONVERSATIONS = 100
TOKENS = 20


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.language.idle", description=__doc__)
    parser.add_argument("file", type=Path, help="an export of a language model")
    path = parser.parse_args().file
    bare = process_memory("VmRSS")
    model = envoi.language.load(path, "cpu")
    caches = [model.cache() for _ in range(CONVERSATIONS)]
    for number, cache in enumerate(caches):
        cache.feed(range(number, number + TOKENS))
    above = process_memory("VmRSS") - bare - path.stat().st_size
    print(
        f"{CONVERSATIONS} conversations of {TOKENS} tokens, with room for {model.cache_length}, "
        f"take {above / 1e6:.0f} MB above the weights"
    )


if __name__ == "__main__":
    main()
