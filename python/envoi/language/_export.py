"""From a transformers model to a program that holds all that generating needs."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

from envoi._core import InputError, UnsupportedError
from envoi._extras import require
from envoi._lowering.program import lower
from envoi._program import Program
from envoi.language import (
    _attachments,
    _completeness,
    _loading,
    _probing,
    _rotation,
    _tracing,
    _vision_export,
)
from envoi.language._converting import converted, widened
from envoi.language._quantize import FORMATS
from envoi.language._tracing_halves import SpeechStep, TextToTextStep

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_DEFAULT_CACHE_LENGTH = 2048


def export(
    source: str | os.PathLike[str] | Any,
    path: str | os.PathLike[str] | None = None,
    *,
    quantize: str | None = None,
    dtype: str = "float32",
    cache_length: int | None = None,
    tokenizer: Any = None,
    llm_runner: bool = False,
    text_only: bool = False,
) -> Program:
    """Exports a model that generates text: a Hugging Face name, a folder or a loaded model.

    The program is also saved if there is a `path`, as a .pte if that is its suffix. `quantize` is
    "int8" or "int4". `dtype` is that of the arithmetic, the cache and any unquantized weights.
    `cache_length` is the most tokens that a conversation can hold. A loaded model is not changed,
    and has no `tokenizer` unless one is given; a model of sound or pictures takes its processor.
    With `llm_runner`, a .pte has the signature and metadata that ExecuTorch's TextLLMRunner needs.
    With `text_only`, a model that also takes pictures is exported without them.
    """
    _require_choice("dtype", dtype, [*_DTYPES])
    _require_choice("quantize", quantize, [None, *FORMATS])
    is_pte = path is not None and Path(path).suffix.lower() == ".pte"
    if is_pte:
        require("executorch")
    elif llm_runner:
        raise InputError("ExecuTorch's LLM runner needs a path that ends in .pte")
    if path is not None and not Path(path).parent.is_dir():
        raise InputError(f"cannot write '{path}': there is no folder '{Path(path).parent}'")

    if isinstance(source, str | os.PathLike):
        name = os.fspath(source)
        config = _loading.load_config(name)
        length = _cache_length(config, cache_length)
        tokenizer = _loading.load_processor(name, config) if tokenizer is None else tokenizer
        # Widening weights that are about to be quantized would only take memory.
        model = _loading.load_model(name, config, "auto" if quantize else _DTYPES[dtype])
    elif isinstance(source, transformers.GenerationMixin) and _loading.is_supported(source.config):
        model, length = source, _cache_length(source.config, cache_length)
    else:
        raise InputError(
            "export takes a name, a folder, or a transformers model that is a causal language "
            f"model, an encoder-decoder for text or Whisper, but got {type(source).__name__}"
        )

    describe: Callable[[Any, Any, int], dict[str, bytes]] = _attachments.language_attachments
    kind, takes_pictures = None, False
    if _loading.is_speech(model.config):
        describe, kind = _attachments.speech_attachments, "for speech"
    elif _loading.is_text_to_text(model.config):
        describe, kind = _attachments.text_to_text_attachments, "an encoder-decoder"
    elif takes_pictures := _loading.takes_pictures(model.config):
        kind = None if text_only else "for pictures too"
    if kind is not None and llm_runner:
        raise InputError(f"ExecuTorch's LLM runner takes a language model, and this one is {kind}")
    attachments = describe(model, tokenizer, length)
    pictures, tower = None, set[str]()
    if takes_pictures:
        attachments |= _vision_export.marker_attachment(tokenizer)
    if takes_pictures and text_only:
        tower = _vision_export.layers_beside_text(model)
    elif takes_pictures:
        pictures = _vision_export.picture_settings(model, tokenizer)
        tower = _vision_export.probe_with_a_picture(model, tokenizer, pictures)
    step = make_step(model, length, _DTYPES[dtype], quantize, pictures is not None)
    del model
    if pictures is not None:
        attachments |= _vision_export.picture_attachments(step, pictures)
    exported = _tracing.trace(step)
    read = _completeness.read_tensors(step, exported["forward"])
    unread = [x for x in _completeness.unread_layers(step.model, read) if x not in tower]
    _completeness.require_whole(type(step.model).__name__, unread)
    program = Program(lower(exported, attachments))
    if path is not None and is_pte:
        from envoi.language._pte import save_pte

        save_pte(program, step, exported, Path(path), llm_runner)
    elif path is not None:
        program.save(path)
    return program


def make_step(
    model: Any, length: int, dtype: Any, quantize: str | None, has_pictures: bool = False
) -> _tracing.LanguageStep:
    """The module that is traced. PyTorch can run it too."""
    if _loading.is_speech(model.config):
        return SpeechStep(converted(model, dtype, quantize), length, dtype)
    if _loading.is_text_to_text(model.config):
        if dtype == torch.float16 and model._keep_in_fp32_modules:
            raise UnsupportedError(f"{type(model).__name__} overflows in float16; use bfloat16")
        forms = _probing.text_to_text_form(widened(model), length)
        return TextToTextStep(converted(model, dtype, quantize), *forms, length, dtype)
    form = _probing.cache_form(_rotation.fixed(widened(model)), length)
    copy = _rotation.fixed(converted(model, dtype, quantize))
    kind = _tracing.PictureStep if has_pictures else _tracing.LanguageStep
    return kind(copy, form, length, dtype)


def _require_choice(name: str, value: object, choices: list[str | None]) -> None:
    if value not in choices:
        raise InputError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def _cache_length(config: Any, wanted: int | None) -> int:
    if _loading.is_speech(config):
        limit = config.max_target_positions
    else:
        config = config if config.is_encoder_decoder else config.get_text_config()
        # T5's positions are relative, and it names only the length that it was trained on.
        usual = getattr(config, "n_positions", None) or _DEFAULT_CACHE_LENGTH
        limit = getattr(config, "max_position_embeddings", None) or wanted or usual
        limit = _rotation.fixed_length(config, limit, wanted)
    if wanted is None:
        return int(min(limit, _DEFAULT_CACHE_LENGTH))
    if type(wanted) is not int or not 8 <= wanted <= limit:
        raise InputError(f"cache_length must be from 8 to this model's {limit}, not {wanted!r}")
    return wanted
