"""Small encoder-decoders for text, with random weights."""

import functools

import torch
import transformers

from support.language import byte_tokenizer

_BART_LIKE = {"d_model": 32, "max_position_embeddings": 64} | {
    f"{part}_{name}": size
    for part in ("encoder", "decoder")
    for name, size in {"layers": 2, "attention_heads": 2, "ffn_dim": 64}.items()
}
_T5_LIKE = {"d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 2, "num_heads": 2}
SIZES = {
    "bart": _BART_LIKE,
    "t5": _T5_LIKE | {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 16},
    "marian": _BART_LIKE,
    "mbart": _BART_LIKE,
    "pegasus": _BART_LIKE,
    "m2m_100": _BART_LIKE,
    "mt5": _T5_LIKE,
    "umt5": _T5_LIKE,
}


@functools.cache
def source_model(family):
    tokenizer = byte_tokenizer()
    tokens = {"eos_token_id": tokenizer.eos_token_id, "pad_token_id": 0, "bos_token_id": 1}
    tokens |= {"decoder_start_token_id": 2, "vocab_size": len(tokenizer)}
    config = transformers.AutoConfig.for_model(family, **SIZES[family], **tokens)
    torch.manual_seed(0)
    model = transformers.AutoModelForSeq2SeqLM.from_config(config).requires_grad_(False).eval()
    for weight in model.parameters():
        weight += torch.randn_like(weight) * 0.2
    model.generation_config.forced_eos_token_id = None
    return model
