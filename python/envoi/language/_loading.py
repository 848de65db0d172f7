"""Reads a model and its tokenizer through transformers."""

from pathlib import Path
from typing import Any

import transformers

from envoi._core import InputError, UnsupportedError
from envoi.language import _completeness
from envoi.language._errors import reported_as


def is_speech(config: Any) -> bool:
    return isinstance(config, transformers.WhisperConfig)


def _was_saved_as(config: Any, mapping: Any) -> bool:
    kind = mapping.get(type(config), None)
    return kind is not None and (not config.architectures or kind.__name__ in config.architectures)


def is_text_to_text(config: Any) -> bool:
    mapping = transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
    return bool(config.is_encoder_decoder) and _was_saved_as(config, mapping)


def takes_pictures(config: Any) -> bool:
    has_tower = getattr(config, "vision_config", None) is not None and not config.is_encoder_decoder
    return has_tower and _was_saved_as(config, transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING)


def is_supported(config: Any) -> bool:
    """Whether a checkpoint is Whisper, or was saved as a model that writes a text for a text."""
    if is_speech(config) or is_text_to_text(config) or takes_pictures(config):
        return True
    mapping = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    return not config.is_encoder_decoder and _was_saved_as(config, mapping)


def require_readable(name: str) -> None:
    """Names the kinds of checkpoint for which transformers' error would not."""
    path = Path(name)
    if path.suffix.lower() == ".gguf":
        raise UnsupportedError(f"'{name}' is a GGUF file; export the model that it was made from")
    if (path / "adapter_config.json").exists() and not (path / "config.json").exists():
        raise UnsupportedError(f"'{name}' is a LoRA adapter; merge it into its model first")


def _number_format(config: Any) -> str | None:
    if (settings := getattr(config, "quantization_config", None)) is None:
        return None
    # MLX's folders name no method.
    return str(dict(settings).get("quant_method", "MLX"))


def load_config(name: str) -> Any:
    require_readable(name)
    with reported_as(InputError, f"cannot load the model '{name}'"):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    if not is_supported(config):
        kind = (config.architectures or [config.model_type])[0]
        raise UnsupportedError(
            f"'{name}' is a {kind}, not a causal language model, an encoder-decoder "
            "for text or Whisper"
        )
    return config


def load_model(name: str, config: Any, dtype: Any) -> Any:
    loader = "AutoModelForSeq2SeqLM" if is_text_to_text(config) else "AutoModelForCausalLM"
    loader = "AutoModelForImageTextToText" if takes_pictures(config) else loader
    loader = "AutoModelForSpeechSeq2Seq" if is_speech(config) else loader
    kind = f", which is quantized by {method}" if (method := _number_format(config)) else ""
    with reported_as(InputError, f"cannot load the model '{name}'{kind}"):
        model, report = getattr(transformers, loader).from_pretrained(
            name, dtype=dtype, trust_remote_code=False, output_loading_info=True
        )
    if missing := sorted(report["missing_keys"]):
        raise InputError(f"'{name}' lacks {len(missing)} of its weights, such as {missing[0]}")
    _completeness.require_same_parts(f"'{name}'", config, model.config)
    unloaded = _completeness.unloaded_layers(report["unexpected_keys"])
    _completeness.require_whole(f"'{name}'", unloaded, _completeness.SPARE_IN_LANGUAGE_MODEL)
    return model


def load_processor(name: str, config: Any) -> Any:
    """A tokenizer, or for speech and pictures a processor that holds one."""
    has_processor = is_speech(config) or takes_pictures(config)
    loader = transformers.AutoProcessor if has_processor else transformers.AutoTokenizer
    with reported_as(InputError, f"cannot load the tokenizer of '{name}'"):
        processor = loader.from_pretrained(name, trust_remote_code=False)
    # For a folder without a tokenizer's files, transformers makes one that knows no text.
    tokenizer = getattr(processor, "tokenizer", processor)
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise InputError(f"'{name}' has no tokenizer")
    return processor
