"""Undoes torch's choice of its own fused kernels, which torch.export never makes."""

import math

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import functional

from envoi._lowering.registry import named_arguments

aten = torch.ops.aten

_CUDA_ATTENTIONS = (
    aten._scaled_dot_product_cudnn_attention.default,
    aten._scaled_dot_product_efficient_attention.default,
    aten._scaled_dot_product_flash_attention.default,
)
_OPTIONS = ("dropout_p", "is_causal", "scale")
#: The `mask_type` of a mask that is [batch, keys]. The others broadcast as they are.
_PADDING_MASK = 1


def restore_attention(graph: Graph) -> None:
    for node in list(graph.nodes):
        if node.target in _CUDA_ATTENTIONS:
            _restore(node)


def _restore(node: Node) -> None:
    arguments = named_arguments(node)
    query, key, value = (arguments[name] for name in ("query", "key", "value"))
    is_square = statically_known_true(query.meta["val"].shape[-2] == key.meta["val"].shape[-2])
    # Called directly, that kernel lines a causal mask up with the last key, not the first.
    is_flash = node.target is aten._scaled_dot_product_flash_attention.default
    if is_flash and arguments.get("is_causal") and not is_square:
        return
    users = [user for user in node.users if user.users or user.args[1] == 0]
    if [user.args[1] for user in users] != [0]:
        return
    (result,) = users
    result.target = aten.scaled_dot_product_attention.default
    result.args = (query, key, value, arguments.get("attn_bias"))
    options = {name: arguments[name] for name in _OPTIONS if name in arguments}
    result.kwargs = {**options, "enable_gqa": True}
    for unused in [*node.users, node]:
        node.graph.erase_node(unused)


def _encoder_layer(
    x: Tensor,
    width: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    projection_weight: Tensor,
    projection_bias: Tensor,
    use_gelu: bool,
    norm_first: bool,
    epsilon: float,
    first_norm_weight: Tensor,
    first_norm_bias: Tensor,
    second_norm_weight: Tensor,
    second_norm_bias: Tensor,
    up_weight: Tensor,
    up_bias: Tensor,
    down_weight: Tensor,
    down_bias: Tensor,
    mask: Tensor | None = None,
    mask_type: int | None = None,
) -> Tensor:
    """The fast path of nn.TransformerEncoderLayer, in which a mask hides whatever is not 0."""

    def attend(x: Tensor) -> Tensor:
        qkv = functional.linear(x, qkv_weight, qkv_bias).unflatten(2, (3, heads, -1))
        query, key, value = qkv.permute(2, 0, 3, 1, 4)
        if mask is None:
            seen = functional.scaled_dot_product_attention(query, key, value)
        else:
            hidden = (mask[:, None, None] if mask_type == _PADDING_MASK else mask) != 0
            scores = query / math.sqrt(width // heads) @ key.mT
            seen = scores.masked_fill(hidden, -math.inf).softmax(-1) @ value
        merged = seen.transpose(1, 2).flatten(2)
        return functional.linear(merged, projection_weight, projection_bias)

    def feed_forward(x: Tensor) -> Tensor:
        activate = functional.gelu if use_gelu else functional.relu
        inner = activate(functional.linear(x, up_weight, up_bias))
        return functional.linear(inner, down_weight, down_bias)

    for block, weight, bias in (
        (attend, first_norm_weight, first_norm_bias),
        (feed_forward, second_norm_weight, second_norm_bias),
    ):
        if norm_first:
            x = x + block(functional.layer_norm(x, [width], weight, bias, epsilon))
        else:
            x = functional.layer_norm(x + block(x), [width], weight, bias, epsilon)
    return x


DECOMPOSITIONS = {aten._transformer_encoder_layer_fwd.default: _encoder_layer}
