"""Tells the frames of a model's own code from those of torch, Envoi and Python."""

import functools
import inspect
import os
import sysconfig
import traceback
from collections.abc import Iterable
from traceback import FrameSummary

import torch

TORCH = torch.__path__[0] + os.sep
_ENVOI = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_GENERATED = ("<frozen ", "<eval_with_key>")


def is_installed(file: str) -> bool:
    is_package = not {"site-packages", "dist-packages"}.isdisjoint(file.split(os.sep))
    return is_package or file.startswith(sysconfig.get_path("purelib"))


@functools.cache
def is_pythons(file: str) -> bool:
    return file.startswith(_STANDARD_LIBRARY) and not is_installed(file)


@functools.cache
def is_models(file: str) -> bool:
    """Libraries of models, such as transformers, count as the model's code."""
    return not (file.startswith((TORCH, _ENVOI, *_GENERATED)) or is_pythons(file))


def _is_made_up(frame: FrameSummary) -> bool:
    """Code from `exec`, which torch uses, has the file name that a script for `python -c` has."""
    return frame.filename == "<string>" and frame.name == "<lambda>"


def models_frames(frames: Iterable[FrameSummary]) -> list[FrameSummary]:
    return [frame for frame in frames if is_models(frame.filename) and not _is_made_up(frame)]


def current_frames() -> list[FrameSummary]:
    """The model's frames on the stack, from the outermost to the innermost."""
    stack = traceback.walk_stack(inspect.currentframe())
    return models_frames(reversed(traceback.StackSummary.extract(stack, lookup_lines=False)))


def spell(frame: FrameSummary) -> str:
    return f"{frame.filename}:{frame.lineno}" + (f": {frame.line}" if frame.line else "")
