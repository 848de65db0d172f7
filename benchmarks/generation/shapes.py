"""Models with random weights, in the shapes of published ones."""

from typing import Any

import torch
import transformers

from benchmarks.language import files

CACHE_LENGTH = 32768
_LLAMA = {"model_type": "llama", "tie_word_embeddings": True}
SHAPES: dict[str, dict[str, Any]] = {
    **{name: _LLAMA | sizes for name, sizes in files.SHAPES.items()},
    "llama31_8b": {
        "model_type": "llama",
        "vocab_size": 128256,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
    },
    "qwen3_06b": {
        "model_type": "qwen3",
        "tie_word_embeddings": True,
        "vocab_size": 151936,
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 128,
    },
    "gemma3_1b": {
        "model_type": "gemma3_text",
        "vocab_size": 262144,
        "hidden_size": 1152,
        "intermediate_size": 6912,
        "num_hidden_layers": 26,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "head_dim": 256,
        "sliding_window": 512,
    },
    # With an eighth of its 48 layers.
    "qwen3_30b_a3b": {
        "model_type": "qwen3_moe",
        "vocab_size": 151936,
        "hidden_size": 2048,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
        "num_hidden_layers": 6,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
    },
    "qwen35_08b": {
        "model_type": "qwen3_5_text",
        "tie_word_embeddings": True,
        "vocab_size": 248320,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 24,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
    },
    # Qwen 3's layers, with the hybrid's depth, width, vocabulary and number of weights.
    "dense_08b": {
        "model_type": "qwen3",
        "tie_word_embeddings": True,
        "vocab_size": 248320,
        "hidden_size": 1024,
        "intermediate_size": 4736,
        "num_hidden_layers": 24,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 128,
    },
}


def random_model(shape: str, layers: int | None = None) -> Any:
    """In bfloat16 on the GPU."""
    sizes = SHAPES[shape] | ({"num_hidden_layers": layers} if layers else {})
    config = transformers.AutoConfig.for_model(**sizes, max_position_embeddings=CACHE_LENGTH)
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    return model.eval().requires_grad_(False)


def weight_bytes(model: Any) -> int:
    """What one token reads of the weights."""
    config = model.config
    share = getattr(config, "num_experts_per_tok", 1) / getattr(config, "num_experts", 1)
    tensors = {
        x.data_ptr(): x.nbytes * (share if ".experts." in name else 1)
        for name, x in model.state_dict().items()
    }
    # It reads one row of an embedding that is not tied.
    embedding = model.get_input_embeddings().state_dict().values()
    unread = 0 if config.tie_word_embeddings else sum(x.nbytes for x in embedding)
    return int(sum(tensors.values()) - unread)


def cache_bytes(config: Any, length: int) -> int:
    """What one token reads of the cache after so many."""
    kinds = getattr(config, "layer_types", None) or ["full"] * config.num_hidden_layers
    kinds = [kind for kind in kinds if kind != "linear_attention"]
    keys = sum(min(length, config.sliding_window) if "sliding" in x else length for x in kinds)
    return int(keys * config.num_key_value_heads * config.head_dim * 2 * torch.bfloat16.itemsize)
