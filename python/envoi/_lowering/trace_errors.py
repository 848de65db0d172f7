"""Turns a failure of `torch.export` into a short error, with the model's line and what to try."""

import contextlib
import logging
import os
import re
import traceback
from collections.abc import Iterator, Sequence
from traceback import FrameSummary
from typing import Any

import sympy
import torch
import torch.export._trace
from torch.nn.utils.rnn import PackedSequence

from envoi._core import Error, InputError, UnsupportedError
from envoi._lowering.frames import TORCH, current_frames, is_installed, models_frames, spell
from envoi._lowering.patching import replacing

# These log an exception, often with its traceback, before they raise it.
_LOGGERS = (
    "torch._subclasses.fake_tensor",
    "torch.export._trace",
    "torch.fx.experimental.recording",
    "torch.fx.experimental.sym_node",
    "torch.fx.experimental.symbolic_shapes",
)
_MAX_REASON_LENGTH = 400

_COMPILE = 'torch.compile(model, backend="envoi"), which leaves such code to Python'
PACKED_ADVICE = (
    "Give the recurrent layer the padded batch and mask its results by the lengths, "
    f"or use {_COMPILE}."
)
_DATA_ADVICE = (
    "Write a branch with torch.cond or torch.where and a loop with torch.while_loop, state what "
    f"always holds with torch._check, or use {_COMPILE}."
)
_NUMPY_ADVICE = f"Write that step with torch's operators, or use {_COMPILE}."
_SIZES_ADVICE = (
    "Declare in dynamic_shapes the sizes that the model allows, or let torch find them with "
    "Dim.AUTO. A dynamic axis needs an example of size 2 or more, and len(), int() and range() "
    "fix a size where x.shape[0] does not."
)
_OTHER_ADVICE = (
    "Check that the module itself runs on these examples. If it does, rewrite that line, "
    f"or use {_COMPILE}."
)


class GuardPlaces(list[Any]):
    """Stands in for a trace's list of guards, to note the model's lines behind each.

    torch finds that a guard contradicts `dynamic_shapes` only after the model has returned.
    """

    def __init__(self) -> None:
        super().__init__()
        self._frames: list[tuple[sympy.Basic, list[FrameSummary]]] = []
        self._environment: Any = None

    def attach(self, module: torch.nn.Module, args: Any) -> None:
        """A hook for the start of the module's call."""
        context = torch._guards.TracingContext.try_get()
        if context is not None and self._environment is None:
            self._environment = context.fake_mode.shape_env
            self.extend(self._environment.guards)
            self._environment.guards = self

    def detach(self) -> None:
        if self._environment is not None:
            self._environment.guards = list(self)

    def append(self, guard: Any) -> None:
        super().append(guard)
        self._frames.append((guard.expr, current_frames()))

    def blamed_in(self, message: str) -> list[FrameSummary]:
        """The frames of the first guard on an axis that the message names. Equations go first."""

        def is_named(symbol: sympy.Basic) -> bool:
            sources = self._environment.var_to_sources.get(symbol, ())
            return any(source.name in message for source in sources)

        def rank(entry: tuple[sympy.Basic, Any]) -> tuple[bool, bool, bool]:
            guard = entry[0]
            is_unnamed = not any(map(is_named, guard.free_symbols))
            return is_unnamed, not isinstance(guard, sympy.Eq), isinstance(guard, sympy.Ne)

        return min(self._frames, key=rank)[1] if self._frames else []


@contextlib.contextmanager
def explaining_failures(module: torch.nn.Module) -> Iterator[None]:
    guards = GuardPlaces()
    try:
        with without_dumps(), module.register_forward_pre_hook(guards.attach, prepend=True):
            yield
    except (Error, ImportError, MemoryError):
        raise
    except Exception as error:
        raise _explained(error, guards) from error
    finally:
        guards.detach()


@contextlib.contextmanager
def without_dumps() -> Iterator[None]:
    def is_requested(record: logging.LogRecord) -> bool:
        return record.levelno < logging.WARNING

    with contextlib.ExitStack() as stack:
        for logger in map(logging.getLogger, _LOGGERS):
            logger.addFilter(is_requested)
            stack.callback(logger.removeFilter, is_requested)
        # That module prints the graph so far. Redirecting stderr would hide the model's own output.
        stack.enter_context(replacing(torch.export._trace, "print", lambda *_, **__: None))
        yield


def _explained(error: Exception, guards: GuardPlaces) -> Error:
    text = str(error).strip()
    stack = traceback.extract_tb(error.__traceback__)
    frames = _dynamo_frames(error) or models_frames(stack)
    kind: type[Error] = UnsupportedError
    reason, advice = _first_sentences(error), _OTHER_ADVICE
    if not frames and re.search(r"`dynamic_shapes`|input type", text):
        kind, advice = InputError, "Check the examples and dynamic_shapes."
    elif _is_about_packing(error):
        reason, advice = "it uses a packed sequence", PACKED_ADVICE
    elif re.search(r"data.dependent|DataDependent", f"{type(error).__name__} {text}", re.I):
        reason, advice = (
            "its Python code depends on a tensor's values, or on a size from them",
            _DATA_ADVICE,
        )
    elif re.search(r"numpy|data pointer", text.partition("\n")[0], re.I):
        reason, advice = "it hands a tensor to NumPy or another library", _NUMPY_ADVICE
    elif re.search(r"Constraints violated|conflicts between user-specified ranges", text):
        reason, advice = _violations(text), _SIZES_ADVICE
        frames = guards.blamed_in(text)
    places = "".join(f"\n    at {spell(frame)}" for frame in _worth_naming(frames))
    message = f"torch.export cannot trace this model: {reason}{places}\n{advice}"
    return also_of_type(kind, error, message)


def _is_about_packing(error: Exception) -> bool:
    for frame, _ in traceback.walk_tb(error.__traceback__):
        file, function = frame.f_code.co_filename, frame.f_code.co_name
        if file.startswith(TORCH) and os.path.basename(file) == "rnn.py":
            values = frame.f_locals.values()
            if "pack" in function or any(isinstance(value, PackedSequence) for value in values):
                return True
    return False


def _dynamo_frames(error: BaseException | None) -> list[FrameSummary]:
    """Dynamo interprets the bodies of torch.cond and its kin, so they are in no traceback."""
    while error is not None and not getattr(error, "real_stack", None):
        error = error.__cause__ or error.__context__
    return models_frames(getattr(error, "real_stack", ()))


def _worth_naming(frames: Sequence[FrameSummary]) -> list[FrameSummary]:
    """The innermost frame. If that is a library's, also the innermost that the user wrote."""
    frames = [*current_frames(), *frames]
    own = [frame for frame in frames if not is_installed(frame.filename)]
    return frames[-1:] + [frame for frame in own[-1:] if frame is not frames[-1]]


def _first_sentences(error: Exception) -> str:
    paragraph = re.split(r"\n\n|For more information|Please file", str(error).strip())[0]
    text = " ".join(paragraph.split())
    if len(text) > _MAX_REASON_LENGTH:
        text = text[:_MAX_REASON_LENGTH] + "..."
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def _violations(text: str) -> str:
    """torch's list of what is violated and its suggested declarations, less its other advice."""
    listed, _, suggested = text.partition("Suggested fixes:")
    problems = re.findall(r"^\s*[-*] (.+?)(?:\. If you're using|\. For more|$)", listed, re.M)
    lines = [f"\n  {problem[:_MAX_REASON_LENGTH]}" for problem in problems[:4]]
    if fixes := re.findall(r"^ +(\w+ = .+)$", suggested, re.M):
        lines.append(f"\n  torch suggests: {'; '.join(fixes)}")
    return "it does not allow all of the sizes in dynamic_shapes" + "".join(lines)


def _joined_type(kind: type[Error], original: type[Exception]) -> type[Error]:
    members = {
        "__module__": "envoi",
        "__init__": Exception.__init__,
        "__str__": Exception.__str__,
        "__reduce__": lambda self: (kind, self.args),
    }
    return type(kind.__name__, (kind, original), members)


def also_of_type(kind: type[Error], original: Exception, message: str) -> Error:
    """A program that catches torch's exception from `envoi.export` catches this one too."""
    try:
        error = _joined_type(kind, type(original))(message)
    except TypeError:
        # Not every exception can be a base class.
        return kind(message)
    vars(error).update(vars(original))
    return error
