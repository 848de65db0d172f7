"""Small language and speech models with random weights, and tokenizers for them."""

import functools
import io
import types

import numpy as np
import tokenizers
import torch
import transformers
from tokenizers import decoders, models, pre_tokenizers

from envoi.language._text import Tokenizer

VOCABULARY = 264
SPECIAL_TOKENS = ["<s>", "</s>", "<user>", "<assistant>", "<system>"]
TEMPLATE = """{{ bos_token }}{% for message in messages %}
<{{ message.role }}>{% generation %}{{ message.content }}{% endgeneration %}{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}<assistant>{% endif %}"""

_SIZES = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
}
_LLAMA3_ROTATION = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
_WINDOW = {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]}
FAMILIES = {
    "llama": {**_SIZES, "rope_parameters": _LLAMA3_ROTATION, "tie_word_embeddings": True},
    "qwen2": {**_SIZES, **_WINDOW, "use_sliding_window": True},
    "qwen3": {**_SIZES, "head_dim": 32},
    "gemma": {**_SIZES, "head_dim": 16, "num_key_value_heads": 1},
    "gemma2": {**_SIZES, **_WINDOW, "head_dim": 16, "attn_logit_softcapping": 2.0},
    "gemma3_text": {**_SIZES, **_WINDOW, "head_dim": 16},
    "gpt2": {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 512},
}


def _randomized(model):
    """Initial weights are so small that attention is uniform, and norms and biases do nothing."""
    with torch.no_grad():
        for name, weight in model.named_parameters():
            is_table = "embed" in name or "wte" in name
            weight.add_(torch.randn_like(weight), alpha=0.03 if is_table else 0.15)
    return model.eval()


def language_model(family, **changes):
    torch.manual_seed(0)
    options = {"bos_token_id": 256, "eos_token_id": None, "pad_token_id": None}
    config = transformers.AutoConfig.for_model(
        family, **{"vocab_size": VOCABULARY, **options, **FAMILIES.get(family, _SIZES), **changes}
    )
    return _randomized(transformers.AutoModelForCausalLM.from_config(config))


def _byte_vocabulary():
    return {text: id for id, text in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}


def byte_tokenizer(template=TEMPLATE):
    """A token for each byte, so most characters beyond ASCII take several."""
    backend = tokenizers.Tokenizer(models.BPE(_byte_vocabulary(), []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(SPECIAL_TOKENS)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template
    )


def sound(seconds, rate=16000):
    """Tones that change several times a second, all well below the lowest Nyquist frequency."""
    time = np.arange(int(seconds * rate))[:, None] / rate
    random = np.random.default_rng(0)
    pitches, beats = random.uniform(100, 6000, 40), random.uniform(0.2, 3, 40)
    loudness = np.sin(2 * np.pi * beats * time) ** 8 * np.sin(np.pi * time / seconds)
    return (loudness * np.sin(2 * np.pi * pitches * time)).sum(1).astype(np.float32) / 20


def recording(samples, kind, rate=16000, subtype=None):
    """The bytes of a file, as libsndfile writes it."""
    import soundfile

    soundfile.write(file := io.BytesIO(), samples, rate, subtype, format=kind)
    return file.getvalue()


def unfinished(wav):
    """As a recorder leaves it that never came back to fill in the sizes."""
    head, mark, rest = wav.partition(b"data")
    return head[:4] + bytes(4) + head[8:] + mark + bytes(4) + rest[4:]


def stored_tokenizer(backend):
    """Envoi's, as it is read from a program."""
    attachments = {"tokenizer.json": backend.to_str().encode()}
    return Tokenizer(types.SimpleNamespace(attachment=attachments.get))


@functools.cache
def speech_model():
    """Whisper with a window of 2 s, and its processor."""
    names = ["endoftext", "startoftranscript", "en", "de", "translate", "transcribe"]
    names += ["startofprev", "notimestamps"]
    ids = {name: 256 + at for at, name in enumerate(names)}
    vocabulary = _byte_vocabulary() | {"<|endoftext|>": 256}
    tokenizer = transformers.WhisperTokenizer(vocab=vocabulary, merges=[])
    tokenizer.add_special_tokens({"extra_special_tokens": [f"<|{name}|>" for name in names[1:]]})
    extractor = transformers.WhisperFeatureExtractor(chunk_length=2)

    torch.manual_seed(0)
    tokens = {f"{kind}_token_id": 256 for kind in ("bos", "eos", "pad")}
    tokens["decoder_start_token_id"] = ids["startoftranscript"]
    config = transformers.WhisperConfig(
        vocab_size=256 + len(names) + 101,
        d_model=64,
        max_source_positions=100,
        max_target_positions=24,
        **{f"{part}_layers": 2 for part in ("encoder", "decoder")},
        **{f"{part}_attention_heads": 2 for part in ("encoder", "decoder")},
        **{f"{part}_ffn_dim": 96 for part in ("encoder", "decoder")},
        **tokens,
    )
    model = _randomized(transformers.WhisperForConditionalGeneration(config))
    model.generation_config = transformers.GenerationConfig(
        **tokens,
        max_length=24,
        is_multilingual=True,
        lang_to_id={f"<|{code}|>": ids[code] for code in ("en", "de")},
        task_to_id={task: ids[task] for task in ("translate", "transcribe")},
        no_timestamps_token_id=ids["notimestamps"],
        max_initial_timestamp_index=10,
        suppress_tokens=[*range(94, 256), *range(257, 263)],
        begin_suppress_tokens=[256],
    )
    return model, transformers.WhisperProcessor(extractor, tokenizer)
