"""PyTorch at its best for decoding: a bare Llama step, compiled, tuned and replayed as a graph.

Its projections are merged, its cache is only as long as the run needs, and the host never reads a
token. It lives in a process of its own.
"""

import functools
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from benchmarks.decoding.workload import CACHED, DECODED, PROMPT, random_model


class Layer(torch.nn.Module):
    def __init__(self, layer: Any, config: Any) -> None:
        super().__init__()
        attention, mlp = layer.self_attn, layer.mlp
        self.heads = (config.num_attention_heads, *[config.num_key_value_heads] * 2)
        self.first_norm, self.second_norm = layer.input_layernorm, layer.post_attention_layernorm
        self.out, self.down = attention.o_proj, mlp.down_proj
        self.qkv = torch.cat(
            [x.weight for x in (attention.q_proj, attention.k_proj, attention.v_proj)]
        )
        self.gate_and_up = torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight])
        shape = (1, self.heads[1], CACHED + DECODED, config.head_dim)
        self.keys, self.values = self.qkv.new_zeros(shape), self.qkv.new_zeros(shape)

    def forward(self, x: Any, position: Any, mask: Any, cos: Any, sin: Any) -> Any:
        heads = F.linear(self.first_norm(x), self.qkv).view(1, sum(self.heads), 1, -1)
        q, k, v = heads.split(self.heads, 1)
        q, k = (y * cos + torch.cat([-y.chunk(2, 3)[1], y.chunk(2, 3)[0]], 3) * sin for y in (q, k))
        self.keys[:, :, position], self.values[:, :, position] = k, v
        x = x + self.out(self.attend(q, mask).reshape(1, -1))
        gate, up = F.linear(self.second_norm(x), self.gate_and_up).chunk(2, 1)
        return x + self.down(F.silu(gate) * up)

    def attend(self, q: Any, mask: Any) -> Any:
        return F.scaled_dot_product_attention(q, self.keys, self.values, mask, enable_gqa=True)


class GeneratedAttentionLayer(Layer):
    """Spells attention out, so that the compiler writes its kernels and calls no library."""

    def attend(self, q: Any, mask: Any) -> Any:
        q = q.view(1, self.heads[1], -1, 1, q.shape[3]).float() * q.shape[3] ** -0.5
        scores = (q * self.keys[:, :, None]).sum(4).masked_fill(~mask, -torch.inf)
        return (scores.softmax(3)[..., None] * self.values[:, :, None]).sum(3).to(self.keys.dtype)


LAYERS = {"library attention": Layer, "generated attention": GeneratedAttentionLayer}


class Step(torch.nn.Module):
    def __init__(self, model: Any, layer_class: type[Layer]) -> None:
        super().__init__()
        body = model.model
        self.embed, self.norm, self.head = body.embed_tokens, body.norm, model.lm_head
        self.layers = torch.nn.ModuleList(layer_class(x, model.config) for x in body.layers)
        self.places = torch.arange(CACHED + DECODED, device="cuda")
        self.cos, self.sin = (x[0] for x in body.rotary_emb(self.head.weight, self.places[None]))
        self.token, self.position = self.places[:1].clone(), self.places[:1].clone()

    def forward(self) -> Any:
        x, position = self.embed(self.token), self.position
        shared = ((self.places <= position)[None], self.cos[position], self.sin[position])
        for layer in self.layers:
            x = layer(x, position, *shared)
        logits = self.head(self.norm(x))
        self.token.copy_(logits.argmax(1))
        self.position.add_(1)
        return logits


@functools.cache
@torch.no_grad()
def _prepared(shape: str, kind: str) -> tuple[Step, Callable[[], None], torch.Tensor]:
    torch._inductor.config.coordinate_descent_tuning = True
    step = Step(random_model(shape).cuda(), LAYERS[kind])
    compiled = torch.compile(step, dynamic=False, fullgraph=True)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            compiled()
    with torch.cuda.graph(graph, stream=stream):
        logits = compiled()
    return step, graph.replay, logits


def prepare(shape: str, kind: str) -> torch.Tensor:
    """Compiles the step, and gives the logits of PROMPT."""
    step, replay, logits = _prepared(shape, kind)
    step.position.zero_()
    for token in PROMPT:
        step.token.fill_(token)
        replay()
    return logits[0].float().cpu()


def decoding_rate(shape: str, kind: str) -> float:
    step, replay, _ = _prepared(shape, kind)
    step.position.fill_(CACHED)
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(DECODED):
        replay()
    torch.cuda.synchronize()
    return DECODED / (time.perf_counter() - start)
