"""Writes one model with random weights as Envoi's files and as llama.cpp's."""

import subprocess
from pathlib import Path
from typing import Any

import numpy as np

SHAPES: dict[str, dict[str, int]] = {
    "smollm2_135m": {
        "vocab_size": 49152,
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_hidden_layers": 30,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
    },
    "llama32_1b": {
        "vocab_size": 128256,
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
    },
}
#: llama.cpp's name for each of Envoi's formats.
FORMATS = {"int8": "Q8_0", "int4": "Q4_0"}
CACHE_LENGTH = 2048
CHECKED_PROMPT = list(range(100, 108))


def envoi_file(folder: Path, shape: str, quantize: str) -> Path:
    return folder / f"{shape}-{quantize}.envoi"


def gguf_file(folder: Path, shape: str, quantize: str) -> Path:
    return folder / f"{shape}-{quantize}.gguf"


def logits_file(folder: Path, shape: str) -> Path:
    """What the unquantized model gives for CHECKED_PROMPT."""
    return folder / f"{shape}-logits.npy"


def cache_bytes(shape: str) -> int:
    sizes = SHAPES[shape]
    width = sizes["hidden_size"] // sizes["num_attention_heads"] * sizes["num_key_value_heads"]
    return 2 * sizes["num_hidden_layers"] * width * CACHE_LENGTH * np.float32().itemsize


def write_missing(folder: Path, shape: str, llama_cpp: Path) -> None:
    missing_ours = [name for name in FORMATS if not envoi_file(folder, shape, name).exists()]
    missing_theirs = [name for name in FORMATS if not gguf_file(folder, shape, name).exists()]
    if not missing_ours and not missing_theirs:
        return
    # The timed process imports this module too, and is measured without torch.
    import torch
    import transformers

    import envoi.language

    torch.manual_seed(0)
    config = transformers.LlamaConfig(**SHAPES[shape], tie_word_embeddings=True)
    model = transformers.LlamaForCausalLM(config).eval()
    with torch.no_grad():
        np.save(logits_file(folder, shape), model(torch.tensor([CHECKED_PROMPT])).logits[0, -1])
    for name in missing_ours:
        path = envoi_file(folder, shape, name)
        envoi.language.export(model, path, quantize=name, cache_length=CACHE_LENGTH)
    if missing_theirs:
        halves = gguf_file(folder, shape, "float16")
        _write_gguf(model, halves)
        for name in missing_theirs:
            command = [llama_cpp / "llama-quantize", halves, gguf_file(folder, shape, name)]
            subprocess.run([*command, FORMATS[name]], check=True, capture_output=True)
        halves.unlink()


def _write_gguf(model: Any, path: Path) -> None:
    """For timing only: it has no tokenizer, and its heads are not in llama.cpp's rotary order."""
    import gguf

    config = model.config
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(CACHE_LENGTH)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        stored = weight.detach().half() if weight.dim() > 1 else weight.detach()
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), stored.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
