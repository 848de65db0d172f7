"""Times envoi.array_api beside NumPy, PyTorch and MLX, in interleaved rounds, and checks it."""

import argparse
import importlib
import importlib.util
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

import envoi
import envoi.array_api as xp

LARGE = 1 << 24
TINY = 8
UNARY = (
    "abs acos acosh asin asinh atan atanh ceil conj cos cosh exp expm1 floor isfinite isinf isnan "
    "log log1p log2 log10 negative positive reciprocal round sign signbit sin sinh sqrt square tan "
    "tanh trunc"
)
BINARY = (
    "add atan2 copysign divide equal floor_divide greater greater_equal hypot less less_equal "
    "logaddexp maximum minimum multiply nextafter not_equal pow remainder subtract"
)
REDUCTIONS = "all any argmax argmin count_nonzero max mean min prod std sum var"
OTHER_NAMES = {"pow": "power", "equal": "eq"}


def formula(library: Any, a: Any, c: Any) -> Any:
    return library.exp(-a * a) * library.sin(c) + library.sqrt(a * a + c * c)


@dataclass(frozen=True)
class Library:
    name: str
    module: Any
    convert: Callable[[Any], Any]
    #: Wraps a call so that it returns only when its result is computed.
    finished: Callable[[Callable[[], Any]], Callable[[], Any]] = lambda call: call


def libraries(names: list[str]) -> Iterator[Library]:
    yield Library("envoi", xp, partial(xp.asarray, device="cpu", copy=True))
    yield Library("numpy", np, np.array)
    if "torch" in names:
        torch = importlib.import_module("torch")
        yield Library("torch", torch, torch.tensor)
    if "mlx" in names:
        mx = importlib.import_module("mlx.core")
        yield Library("mlx", mx, mx.array, lambda call: lambda: mx.eval(call()))


def call_of(library: Library, name: str, a: Any, c: Any) -> Callable[[], Any] | None:
    module = library.module
    if name == "jit":
        function = partial(formula, module)
        return partial(envoi.jit(function) if module is xp else function, a, c)
    if name in ("a + c", "a * 2", "a[1]"):
        return {"a + c": lambda: a + c, "a * 2": lambda: a * 2, "a[1]": lambda: a[1]}[name]
    if name == "clip":
        return partial(module.clip, a, 0.25, 0.75)
    spelled = OTHER_NAMES.get(name, name)
    function = getattr(module, spelled, None) or getattr(module, name, None)
    operands = (a, c) if name in BINARY.split() else (c,) if name == "acosh" else (a,)
    return None if function is None else partial(function, *operands)


def seconds(call: Callable[[], Any], repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - start) / repeats


def compare(names: list[str], size: int, peers: list[Library], rounds: int) -> None:
    generator = np.random.default_rng(0)
    values = generator.uniform(0.01, 0.99, size), generator.uniform(1, 3, size)
    operands = [[peer.convert(x.astype(np.float32)) for x in values] for peer in peers]
    repeats, scale, unit = (1, 1e3, "ms") if size == LARGE else (2000, 1e6, "µs")
    print(f"\n{size} float32 values, in {unit}\n")
    print("| Function | " + " | ".join(peer.name for peer in peers) + " | NumPy's time over ours |")
    print("|---" * (len(peers) + 2) + "|")
    for name in names:
        calls = [call_of(peer, name, *given) for peer, given in zip(peers, operands, strict=True)]
        ours, numpys = (np.asarray(call()) for call in calls[:2] if call)
        if not np.allclose(ours, numpys, rtol=1e-4, atol=1e-6):
            raise SystemExit(f"{name} gives a wrong result")
        samples: list[list[float]] = [[] for _ in peers]
        for _ in range(rounds):
            for peer, call, taken in zip(peers, calls, samples, strict=True):
                taken.append(seconds(peer.finished(call), repeats) if call else np.nan)
        times = [statistics.median(taken) * scale for taken in samples]
        cells = " | ".join("" if np.isnan(each) else f"{each:.3g}" for each in times)
        print(f"| `{name}` | {cells} | {times[1] / times[0]:.2f} |", flush=True)


def compare_on_cuda(rounds: int) -> None:
    torch = importlib.import_module("torch")
    a, c = torch.rand(2, 16 * LARGE, device="cuda")
    target = torch.empty_like(a)
    ours = partial(envoi.jit(partial(formula, xp)), xp.asarray(a), xp.asarray(c))
    torch.testing.assert_close(torch.from_dlpack(ours()), formula(torch, a, c))
    # With the arrays that each reads and writes.
    rows = {
        "copy": (partial(target.copy_, a), 2),
        "jit": (ours, 3),
        "eager add": (partial(xp.add, xp.asarray(a), xp.asarray(c)), 3),
    }

    def ten_times(call: Callable[[], Any]) -> None:
        seconds(call, 10)
        torch.cuda.synchronize()

    print(f"\n{a.numel()} float32 values on {torch.cuda.get_device_name()}\n")
    for name, (call, arrays) in rows.items():
        taken = statistics.median(seconds(partial(ten_times, call), 1) for _ in range(rounds + 2))
        print(f"{name}: {10 * arrays * a.nbytes / taken / 1e9:.0f} GB/s")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.array_api", description=__doc__)
    every = ["jit", "clip", *f"{UNARY} {BINARY} {REDUCTIONS}".split()]
    installed = [name for name in ("torch", "mlx") if importlib.util.find_spec(name)]
    parser.add_argument("--functions", nargs="*", default=every, choices=every)
    parser.add_argument("--peers", nargs="*", default=installed, choices=installed)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    peers = list(libraries(options.peers))
    compare(options.functions, LARGE, peers, options.rounds)
    compare(
        ["a + c", "a * 2", "a[1]", "add", "exp", "clip", "sum", "mean"], TINY, peers, options.rounds
    )
    if "cuda" in envoi.devices():
        compare_on_cuda(options.rounds)


if __name__ == "__main__":
    main()
