"""Runs one method of a .envoi or a .pte file on NumPy arrays."""

import argparse
import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

import envoi
from envoi import _arrays, _core
from envoi.cli import _description, _pte
from envoi.cli._errors import CommandError, UsageError, blame
from envoi.cli._files import Array, numpy_dtype
from envoi.cli._options import add_device_options, add_model_argument
from envoi.cli._task import Task

MethodT = TypeVar("MethodT", _description.Method, _pte.Method)


class EnvoiRunner:
    def __init__(self, arguments: argparse.Namespace) -> None:
        program = _core.Program.open(arguments.model)
        description = _description.Description(program)
        self._method = choose_method(description.methods, arguments.method)
        self.inputs = self._method.inputs
        self.task = Task.read(program.attachment)
        model = envoi.load(
            envoi.Program(program),
            arguments.device,
            arguments.threads,
            precision=arguments.precision,
        )
        self.model = model.method(self._method.name)
        self.device = model.device

    def input_shapes(self, sizes: Sequence[tuple[str, int]]) -> list[list[int]]:
        _description.require_known_sizes(sizes, [self._method])
        return self._method.input_shapes(sizes)

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        return run_flat(self.model, inputs)

    def result_names(self) -> list[str]:
        return result_names(self.model)


class PteRunner:
    """It goes through ExecuTorch's runtime, so that what fell back runs too."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        if arguments.threads is not None:
            raise UsageError("--threads is for .envoi files")
        if arguments.precision is not None:
            raise UsageError("--precision is for .envoi files")
        pte = _pte.Pte(arguments.model)
        self._method = choose_method(pte.methods, arguments.method)
        self.task = Task.read(pte.attachments.get)
        self.inputs = self._method.inputs
        if self.task is not None and len(self.task.inputs) == len(self.inputs):
            named = zip(self.inputs, self.task.inputs, strict=True)
            self.inputs = [dataclasses.replace(port, name=name) for port, name in named]
        fixed = {delegate.device for delegate in self._method.delegates} - {None, "auto"}
        if arguments.device != "auto" and fixed - {arguments.device}:
            raise CommandError(f"'{arguments.model}' was exported for {fixed.pop()} only")
        with blame(f"ExecuTorch cannot load '{arguments.model}'"):
            self._loaded = _load_method(pte.contents, self._method.name, arguments.device)
        self._result_count = 0

    @property
    def device(self) -> str:
        """Of the calls since this was last asked."""
        from envoi.executorch._runtime import take_delegate_calls

        return ", ".join(take_delegate_calls()) or "ExecuTorch's kernels"

    def input_shapes(self, sizes: Sequence[tuple[str, int]]) -> list[list[int]]:
        if sizes:
            raise UsageError("a .pte does not name its sizes; give input files instead of --size")
        return [list(value.sizes) for value in self._method.arguments if hasattr(value, "sizes")]

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        tensors = map(to_torch, inputs)
        arguments = [
            next(tensors) if hasattr(value, "sizes") else next(iter(vars(value).values()), None)
            for value in self._method.arguments
        ]
        with blame("ExecuTorch cannot run the model"):
            outputs = self._loaded.execute(arguments)
        results = [_to_numpy(output) for output in outputs if not isinstance(output, str | None)]
        self._result_count = len(results)
        return results

    def result_names(self) -> list[str]:
        """Of the latest call."""
        if self.task is not None and len(set(self.task.results)) == self._result_count:
            return self.task.results
        return _numbered(self._result_count)


Runner = EnvoiRunner | PteRunner


def add_model_options(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser)
    parser.add_argument("--method", metavar="NAME", help="which to call (default: the first)")
    add_device_options(parser)


def open_runner(arguments: argparse.Namespace) -> Runner:
    return PteRunner(arguments) if _pte.is_pte(arguments.model) else EnvoiRunner(arguments)


def choose_method(methods: Sequence[MethodT], name: str | None) -> MethodT:
    for method in methods:
        if name in (None, method.name):
            return method
    listed = ", ".join(method.name for method in methods) or "none"
    raise CommandError(f"the model has no method '{name or 'forward'}'; it has {listed}")


def run_flat(model: envoi.Model, inputs: Sequence[Array]) -> list[Array]:
    # With no inputs to go by, the results would be torch's if it had been imported.
    if not inputs:
        return model._core.run_to_numpy([], 0)
    return _arrays.run(model._core, model._parameters, inputs)


def result_names(model: envoi.Model) -> list[str]:
    """The keys under which the module returned its results, such as "logits" or "hidden.0"."""
    count = model._core.result_count()
    nested = model._signature.nest([_Marker(position) for position in range(count)])
    names = dict(_find_markers(nested, ()))
    is_usable = len(set(names.values())) == count and all(
        name.replace(".", "_").isidentifier() for name in names.values()
    )
    return [names[position] for position in range(count)] if is_usable else _numbered(count)


def to_torch(array: Array) -> Any:
    import torch

    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


@dataclasses.dataclass(frozen=True)
class _Marker:
    position: int

    def item(self) -> "_Marker":
        return self


def _find_markers(value: Any, path: tuple[Any, ...]) -> Iterator[tuple[int, str]]:
    if isinstance(value, _Marker):
        yield value.position, ".".join(map(str, path))
    elif isinstance(value, Mapping | tuple | list):
        items = value._asdict() if isinstance(value, tuple) and hasattr(value, "_asdict") else value
        for key, item in items.items() if isinstance(items, Mapping) else enumerate(items):
            yield from _find_markers(item, (*path, key))


def _numbered(count: int) -> list[str]:
    return ["result"] if count == 1 else [f"result_{position}" for position in range(count)]


def _to_numpy(output: Any) -> Array:
    """A copy, since ExecuTorch may reuse the memory."""
    import torch

    if not isinstance(output, torch.Tensor):
        return np.array(output)
    if output.dtype == torch.bfloat16:
        return np.array(output.view(torch.int16).numpy()).view(numpy_dtype("bfloat16"))
    return np.array(output.numpy())


def _load_method(contents: bytes, name: str, device: str) -> Any:
    """ENVOI_DEVICE is the only way to tell a delegate that ExecuTorch loads where to run."""
    from executorch.runtime import Runtime

    before = os.environ.get("ENVOI_DEVICE")
    if device != "auto":
        os.environ["ENVOI_DEVICE"] = device
    try:
        program = Runtime.get().load_program(contents)
        return program.load_method(name)
    finally:
        os.environ.pop("ENVOI_DEVICE", None)
        if before is not None:
            os.environ["ENVOI_DEVICE"] = before
