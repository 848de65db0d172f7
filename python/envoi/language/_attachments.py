"""Turns a model's generation config and tokenizer into the attachments of its program."""

import dataclasses
import warnings
from collections.abc import Collection
from typing import Any

import numpy as np

from envoi._core import InputError, UnsupportedError
from envoi.language._settings import (
    MEL_FILTERS,
    TOKENIZER,
    TOOL_TEMPLATE,
    LanguageSettings,
    SpeechSettings,
    TextToTextSettings,
    to_attachment,
)

#: What transformers takes for a top_k that is not set.
_DEFAULT_TOP_K = 50
#: Settings that change the tokens which transformers gives, each with the value that does nothing.
_UNUSED_SETTINGS: dict[str, Any] = {
    "bad_words_ids": [],
    "begin_suppress_tokens": [],
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "exponential_decay_length_penalty": None,
    "forced_bos_token_id": None,
    "guidance_scale": 1,
    "min_length": 0,
    "min_new_tokens": 0,
    "min_p": 0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "sequence_bias": [],
    "stop_strings": [],
    "suppress_tokens": [],
    "typical_p": 1,
}
#: Those of them that an encoder-decoder follows.
_RULES = (
    "bad_words_ids",
    "forced_bos_token_id",
    "min_length",
    "min_new_tokens",
    "no_repeat_ngram_size",
    "suppress_tokens",
)


def _tokenizer_attachment(processor: Any) -> dict[str, bytes]:
    tokenizer = getattr(processor, "tokenizer", processor)
    if not hasattr(tokenizer, "backend_tokenizer"):
        kind = type(tokenizer).__name__
        raise UnsupportedError(f"a {kind} has no form that the tokenizers library reads")
    return {TOKENIZER: tokenizer.backend_tokenizer.to_str().encode()}


def _warn_of_unused_settings(generation: Any, used: Collection[str] = ()) -> None:
    unused = [
        name
        for name, neutral in _UNUSED_SETTINGS.items()
        if getattr(generation, name, None) not in (None, neutral) and name not in used
    ]
    if unused:
        problem = f"the model's generation config sets {', '.join(unused)}, which Envoi ignores"
        warnings.warn(problem, stacklevel=4)


def _language_settings(generation: Any, processor: Any, cache_length: int) -> LanguageSettings:
    tokenizer = getattr(processor, "tokenizer", processor)
    stops = generation.eos_token_id
    stops = [*(stops if isinstance(stops, list) else [stops])]
    stops.append(getattr(tokenizer, "eos_token_id", None))
    template = getattr(processor, "chat_template", None) or getattr(
        tokenizer, "chat_template", None
    )
    special_tokens = getattr(tokenizer, "special_tokens_map", {})
    temperature = 1.0 if generation.temperature is None else generation.temperature
    return LanguageSettings(
        cache_length=cache_length,
        start_token=generation.bos_token_id,
        stop_tokens=sorted({token for token in stops if token is not None}),
        temperature=temperature if generation.do_sample else 0.0,
        top_k=_DEFAULT_TOP_K if generation.top_k is None else generation.top_k,
        top_p=generation.top_p or 1.0,
        repetition_penalty=generation.repetition_penalty or 1.0,
        chat_template=template.get("default") if isinstance(template, dict) else template,
        special_tokens={k: v for k, v in special_tokens.items() if isinstance(v, str)},
    )


def language_attachments(model: Any, tokenizer: Any, cache_length: int) -> dict[str, bytes]:
    _warn_of_unused_settings(model.generation_config)
    attachments = to_attachment(
        _language_settings(model.generation_config, tokenizer, cache_length)
    )
    template = getattr(tokenizer, "chat_template", None)
    if isinstance(template, dict) and "tool_use" in template:
        attachments[TOOL_TEMPLATE] = template["tool_use"].encode()
    return attachments | ({} if tokenizer is None else _tokenizer_attachment(tokenizer))


def text_to_text_attachments(model: Any, tokenizer: Any, cache_length: int) -> dict[str, bytes]:
    generation = model.generation_config
    _warn_of_unused_settings(generation, _RULES)
    common = _language_settings(generation, tokenizer, cache_length)
    start = generation.decoder_start_token_id
    if (start := common.start_token if start is None else start) is None:
        raise InputError("the model's generation config has no decoder_start_token_id")
    last = generation.forced_eos_token_id
    phrases = [
        x for x in generation.bad_words_ids or () if len(x) > 1 or x[0] not in common.stop_tokens
    ]
    # transformers' lengths count the start token.
    most = generation.max_length and generation.max_length - 1
    settings = TextToTextSettings(
        **dataclasses.asdict(dataclasses.replace(common, start_token=start)),
        source_vocabulary=model.get_encoder().get_input_embeddings().num_embeddings,
        max_tokens=generation.max_new_tokens or most or None,
        min_tokens=generation.min_new_tokens or max((generation.min_length or 0) - 1, 0),
        forced_first_token=generation.forced_bos_token_id,
        forced_last_token=last[0] if isinstance(last, list) else last,
        no_repeat_ngram_size=generation.no_repeat_ngram_size or 0,
        banned_phrases=phrases + [[token] for token in generation.suppress_tokens or ()],
    )
    return to_attachment(settings) | ({} if tokenizer is None else _tokenizer_attachment(tokenizer))


def _own_language(generation: Any, languages: dict[str, int]) -> str | None:
    """A checkpoint may say "dutch", "nl" or "<|nl|>"."""
    from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

    if (language := getattr(generation, "language", None)) is None:
        return None
    name = str(language).lower().strip("<|>")
    code: str = TO_LANGUAGE_CODE.get(name, name)
    is_english_only = not languages and code == "en"
    if f"<|{code}|>" not in languages and not is_english_only:
        raise InputError(f"the model's generation config has the unknown language {language!r}")
    return code


def _own_task(generation: Any) -> int | None:
    task, tasks = getattr(generation, "task", None), getattr(generation, "task_to_id", None) or {}
    if task is None or (task == "transcribe" and not tasks):
        return None
    if task not in tasks:
        raise InputError(f"the model's generation config has the unknown task {task!r}")
    return int(tasks[task])


def _forced_tokens(model: Any) -> list[int | None]:
    """As in transformers, forced_decoder_ids count only if neither language nor task is set."""
    generation = model.generation_config
    if getattr(generation, "language", None) or getattr(generation, "task", None):
        return []
    forced = getattr(generation, "forced_decoder_ids", None)
    forced = forced or getattr(model.config, "forced_decoder_ids", None)
    if not forced or forced[0][0] != 1:
        return []
    if [position for position, _ in forced] != list(range(1, len(forced) + 1)):
        raise InputError(f"the model's forced_decoder_ids leave out a position: {forced}")
    return [token for _, token in forced if token != generation.no_timestamps_token_id]


def speech_attachments(model: Any, processor: Any, cache_length: int) -> dict[str, bytes]:
    if not hasattr(processor, "feature_extractor"):
        raise InputError("a speech model needs its WhisperProcessor, as the argument `tokenizer`")
    generation, extractor = model.generation_config, processor.feature_extractor
    if not hasattr(generation, "no_timestamps_token_id"):
        raise UnsupportedError("the model's generation_config.json lacks no_timestamps_token_id")
    stop = generation.eos_token_id
    languages = getattr(generation, "lang_to_id", None) or {}
    thresholds: dict[str, Any] = {
        name: getattr(generation, name, None)
        for name in ("no_speech_threshold", "logprob_threshold")
    }
    settings = SpeechSettings(
        cache_length=cache_length,
        sample_rate=extractor.sampling_rate,
        fft_length=extractor.n_fft,
        hop_length=extractor.hop_length,
        bands=extractor.feature_size,
        frames=extractor.nb_max_frames,
        frames_per_timestamp=extractor.nb_max_frames // model.config.max_source_positions,
        start_token=generation.decoder_start_token_id,
        stop_token=stop[0] if isinstance(stop, list) else stop,
        no_timestamps_token=generation.no_timestamps_token_id,
        latest_first_timestamp=getattr(generation, "max_initial_timestamp_index", None),
        transcribe_token=generation.task_to_id["transcribe"] if languages else None,
        languages={name.strip("<|>"): token for name, token in languages.items()},
        suppressed=list(generation.suppress_tokens or ()),
        suppressed_first=list(generation.begin_suppress_tokens or ()),
        language=_own_language(generation, languages),
        task_token=_own_task(generation),
        forced_tokens=_forced_tokens(model),
        **{name: value for name, value in thresholds.items() if value is not None},
    )
    filters = {MEL_FILTERS: np.asarray(extractor.mel_filters, "<f4").tobytes()}
    return to_attachment(settings) | filters | _tokenizer_attachment(processor)
