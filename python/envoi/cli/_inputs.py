"""From a command's arguments to a model's flat inputs."""

import argparse
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from envoi._pictures import parse_picture
from envoi.cli._errors import CommandError, UsageError, blame
from envoi.cli._files import Array, numpy_dtype, parse_arrays, widened
from envoi.cli._task import NO_PICTURES, NO_TEXT, Task


@dataclass(frozen=True)
class Port:
    """One of a model's flat inputs or results. A dynamic size is a string."""

    name: str
    dtype: str
    shape: list[int | str]

    @property
    def type(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"


@dataclass(frozen=True)
class Call:
    inputs: list[Array]
    #: The picture's path or the text, if the call is for one. Its results are in the first row.
    subject: str | None = None


def add_input_options(parser: argparse.ArgumentParser, default: str | None = None) -> None:
    parser.add_argument(
        "inputs",
        nargs="*",
        metavar="INPUT",
        help="a picture, or a .npy, .npz or .safetensors file; NAME=FILE says for which input"
        + (f" (default: {default})" if default else ""),
    )
    parser.add_argument(
        "--text", action="append", default=[], help="for a text encoder; may be repeated"
    )


def read_calls(
    arguments: argparse.Namespace, ports: Sequence[Port], task: Task | None
) -> Iterator[Call]:
    """One call for all the arrays, or one for each picture or text, which is read in its turn."""
    if arguments.text and arguments.inputs:
        raise UsageError("give either files or --text")
    for text in arguments.text:
        yield _call_for_text(text, ports, task)
    has_subjects = bool(arguments.text)
    given: list[tuple[str | None, str, Array]] = []
    for argument in arguments.inputs:
        name, path = _split(argument)
        with blame(f"cannot read '{path}'"):
            contents = Path(path).read_bytes()
            if (arrays := parse_arrays(contents)) is not None:
                given += [(key, path, array) for key, array in _name(arrays, name, ports)]
                continue
            call = _call_for_picture(path, contents, ports, task)
        has_subjects = True
        yield call
    if has_subjects and given:
        raise UsageError("give either pictures or arrays")
    if not has_subjects:
        yield Call(_assign(given, ports))


def choose_inputs(
    arguments: argparse.Namespace, ports: Sequence[Port], task: Task | None
) -> list[Array] | None:
    """For a command that makes one call. None if it was given no inputs."""
    if not (arguments.inputs or arguments.text):
        return None
    call, *others = read_calls(arguments, ports, task)
    if others:
        raise UsageError("give one picture or text")
    return call.inputs


def make_up(ports: Sequence[Port], shapes: Sequence[Sequence[int]]) -> list[Array]:
    """Normal random floats. Other dtypes get ones: a likely index, a divisor, and a full mask."""
    generator = np.random.default_rng(0)
    arrays = []
    for port, shape in zip(ports, shapes, strict=True):
        dtype = numpy_dtype(port.dtype)
        with blame(f"cannot make input '{port.name}' of shape {list(shape)}"):
            values = np.ones(shape) if dtype.kind in "biu" else generator.standard_normal(shape)
        arrays.append(np.asarray(values, dtype))
    return arrays


def _split(argument: str) -> tuple[str | None, str]:
    name, equals, path = argument.partition("=")
    is_named = equals and name.isidentifier() and not Path(argument).exists()
    return (name, path) if is_named else (None, argument)


def _call_for_text(text: str, ports: Sequence[Port], task: Task | None) -> Call:
    if task is None:
        raise CommandError(NO_TEXT)
    with blame("cannot encode the text"):
        # The tokenizer's own complaint about bytes that are not UTF-8 does not name the cause.
        text.encode()
        return Call(
            _assign([(None, "--text", array) for array in task.encode_text(text)], ports), text
        )


def _call_for_picture(path: str, contents: bytes, ports: Sequence[Port], task: Task | None) -> Call:
    if (picture := parse_picture(path, contents)) is None:
        kinds = "a .npy, .npz or .safetensors file, or a picture of a known format"
        raise ValueError(f"it is not {kinds}" if contents else "it is empty")
    if task is None:
        raise CommandError(NO_PICTURES)
    arrays = task.encode_picture(picture)
    return Call(_assign([(None, path, array) for array in arrays], ports), path)


def _name(
    arrays: Array | dict[str, Array], name: str | None, ports: Sequence[Port]
) -> list[tuple[str | None, Array]]:
    """Each array with its input's name, or None if it goes by its position."""
    if not isinstance(arrays, dict):
        return [(name, arrays)]
    if name in arrays:
        return [(name, arrays[name])]
    if len(arrays) == 1 and (name or not {port.name for port in ports} & arrays.keys()):
        return [(name, array) for array in arrays.values()]
    if name is not None:
        raise ValueError(f"it holds {list(arrays)}, but not '{name}'")
    # NumPy's names for arrays that were given none.
    return [(None if re.fullmatch(r"arr_\d+", key) else key, x) for key, x in arrays.items()]


def _assign(given: Sequence[tuple[str | None, str, Array]], ports: Sequence[Port]) -> list[Array]:
    listed = ", ".join(f"{port.name}: {port.type}" for port in ports)
    takes = f"the model takes {len(ports)} input{'s' * (len(ports) != 1)} ({listed})"
    found: dict[str, tuple[str, Array]] = {}
    for name, path, array in given:
        if name is not None and name not in (port.name for port in ports):
            raise CommandError(f"{takes}, but '{path}' gives '{name}'")
        if name in found:
            raise CommandError(f"input '{name}' is given twice, by '{found[name][0]}' and '{path}'")
        if name is not None:
            found[name] = path, array
    if len(given) != len(ports):
        raise CommandError(f"{takes}, but got {len(given)}")
    unnamed = ((path, array) for name, path, array in given if name is None)
    return [_convert(port, *(found.get(port.name) or next(unnamed))) for port in ports]


def _convert(port: Port, path: str, array: Array) -> Array:
    """Floats are rounded to the model's dtype, and integers must fit it. Kinds are never mixed."""
    dtype = numpy_dtype(port.dtype)
    if port.dtype == "bfloat16" and array.dtype == np.dtype("V2"):
        # That is how np.save writes it.
        array = array.view(dtype)
    kinds = {widened(np.empty(0, each)).dtype.kind for each in (array.dtype, dtype)}
    problem = f"input '{port.name}' must be {port.dtype}, but '{path}' holds {array.dtype.name}"
    if len(kinds) > 1 and not kinds <= set("biu"):
        raise CommandError(problem)
    with np.errstate(over="ignore"):
        converted = array.astype(dtype, order="C")
    lost = converted != array if kinds <= set("biu") else np.isinf(converted) & np.isfinite(array)
    if lost.any():
        raise CommandError(f"{problem}, and its value {array[lost].flat[0]} does not fit")
    return converted
