"""Envoi and mlx-lm behind one interface. Each lives in a process of its own."""

from collections.abc import Callable
from pathlib import Path

import mlx.core as mx

#: From prompts and a count of tokens to the greedy replies.
Generate = Callable[[list[list[int]], int], list[list[int]]]

CHECKPOINT = "checkpoint"


def program_file(folder: Path, weights: str) -> Path:
    return folder / f"{weights}.envoi"


def load_envoi(folder: Path, weights: str) -> Generate:
    import envoi.language

    return envoi.language.load(program_file(folder, weights), "mlx").generate_batch


def load_mlx_lm(folder: Path, weights: str) -> Generate:
    """With its default settings. It has no 16-bit weights under float32 arithmetic."""
    from mlx_lm.generate import BatchGenerator, generate_step
    from mlx_lm.utils import load_model, quantize_model

    model, config = load_model(folder / CHECKPOINT)
    if weights == "float32":
        model.set_dtype(mx.float32)
    elif weights != "bfloat16":
        model, _ = quantize_model(model, config, None, int(weights.removeprefix("int")))
    mx.eval(model.parameters())

    def generate(prompts: list[list[int]], count: int) -> list[list[int]]:
        if len(prompts) == 1:
            steps = generate_step(mx.array(prompts[0]), model, max_tokens=count)
            return [[token for token, _ in steps]]
        batch = BatchGenerator(model, max_tokens=count)
        replies: dict[int, list[int]] = {uid: [] for uid in batch.insert(prompts)}
        while responses := batch.next_generated():
            for response in responses:
                replies[response.uid].append(response.token)
        batch.close()
        return list(replies.values())

    return generate


LOADERS = {"Envoi": load_envoi, "mlx-lm": load_mlx_lm}
