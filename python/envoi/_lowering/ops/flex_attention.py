"""`torch.nn.attention.flex_attention`.

As in eager PyTorch, `mask_mod` alone says which keys a query sees. A BlockMask's lists of blocks
only tell a kernel what it may skip, and are not read.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from envoi._lowering import score_mods
from envoi._lowering.ops.assertions import any_true
from envoi._lowering.ops.control_flow import branch
from envoi._lowering.ops.matmul import attend, matrix_product
from envoi._lowering.ops.reductions import logsumexp
from envoi._lowering.registry import Site, lowers
from envoi._lowering.unsupported import Unsupported
from envoi._lowering.value import Builder, Operand, Value


class _Call:
    """One call's operands in one graph, which may be a branch."""

    def __init__(self, site: Site, mods: Sequence[GraphModule], operands: Sequence[Any]) -> None:
        self._site = site
        self._score_mod, self._mask_mod = mods
        self.query, self.key, self.value, self._scale, *captured = operands
        count = len(site.node.args[7])
        self._score_captured, self._mask_captured = captured[:count], captured[count:]
        self._shape = (*self.query.shape[:3], self.key.shape[2])

    def _apply(self, mod: GraphModule, scores: Value | None) -> Value:
        """`mod` at every position. A score_mod that gets no scores gets 0."""
        is_mask = mod is self._mask_mod
        node, builder = self._site.node, self.query.builder
        examples = torch.fx.node.map_arg(node.args, lambda x: x.meta.get("val"))
        traced = score_mods.vectorize(
            mod,
            examples[0],
            examples[1],
            examples[8 if is_mask else 7],
            "none" if is_mask else "zero" if scores is None else "all",
        )
        leading = [] if scores is None else [scores]
        captured = self._mask_captured if is_mask else self._score_captured
        operands = [*leading, *map(builder.iota, self._shape), *captured]
        (result,) = self._site.scope.lower_subgraph(traced, builder, operands)
        # Whatever is computed from it should have only the axes on which it depends.
        return _unbroadcast(result)

    def _mask(self) -> Value | None:
        return None if score_mods.is_unmasked(self._mask_mod) else self._apply(self._mask_mod, None)

    def _by_group(self, x: Value) -> Value:
        """Lays the rows of the heads that share keys end to end, so that no key is repeated."""
        batch, heads, rows, columns = x.shape
        groups = self.key.shape[1]
        return x.reshape((batch, groups, heads // groups * rows, columns))

    def scores(self) -> Value:
        products = matrix_product(
            self._by_group(self.query.widened()), self.key.widened().move(3, 2)
        )
        scores = products.reshape(self._shape) * self._scale
        scores = self._apply(self._score_mod, scores)
        scores = scores.to(torch.promote_types(scores.dtype, products.dtype))
        mask = self._mask()
        return (scores if mask is None else mask.select(scores, -math.inf)).broadcast(self._shape)

    def weighted(self, scores: Value) -> Value:
        sees_nothing = scores.equal(-math.inf).reduce("minimum", [3])
        weights = sees_nothing.select(0, scores.then("softmax")).to(self.query.dtype)
        result = matrix_product(self._by_group(weights), self.value)
        return result.reshape((*self._shape[:3], self.value.shape[3]))

    def fused(self) -> Value:
        """For a score_mod that only adds a bias. The scores are never held whole."""
        query, key, value, scale = self.query, self.key, self.value, self._scale
        is_causal = score_mods.is_causal(self._mask_mod)
        mask = None if is_causal else self._mask()
        if not score_mods.is_identity(self._score_mod):
            # A half type would round the bias, which eager adds in float32.
            query, key, value = query.widened(), key.widened(), value.widened()
            bias = self._apply(self._score_mod, None).to(query.dtype)
            mask = bias if mask is None else mask.select(bias, -math.inf)
        if not isinstance(scale, int | float):
            query, scale = query.scale_shift(scale, -0.0), 1.0
        flags = {"causal": is_causal, "zero_masked_rows": True, "wide_weights": False}
        return attend(query, key, value, mask, scale=float(scale), **flags).to(self.query.dtype)


def _unbroadcast(x: Value) -> Value:
    if x.op == "broadcast":
        return _unbroadcast(x.inputs[0])
    if x.op == "permute":
        return _unbroadcast(x.inputs[0]).permute(x.attributes["axes"])
    if x.op == "reshape" and x.inputs[0].with_rank(max(x.rank, x.inputs[0].rank)).shape == x.shape:
        return _unbroadcast(x.inputs[0]).with_rank(x.rank)
    return x


@lowers("envoi::block_list")
def block_list(site: Site, like: Value) -> Value:
    raise Unsupported("a BlockMask of dynamic length can only be given to flex_attention, not read")


@lowers("higher_order::flex_attention")
def flex_attention(
    site: Site,
    query: Value,
    key: Value,
    value: Value,
    score_mod: GraphModule,
    block_mask: Sequence[Any],
    scale: Operand,
    kernel_options: object,
    score_captured: Sequence[Any],
    mask_captured: Sequence[Any],
) -> list[Value | None]:
    """The other results are each query's logsumexp and largest score, both in base 2."""
    mods = (score_mod, block_mask[-1])
    operands = [query, key, value, scale, *score_captured, *mask_captured]
    call = _Call(site, mods, operands)
    if site.needs(1) or site.needs(2) or not score_mods.is_additive(score_mod):
        scores = call.scores()
        return [
            call.weighted(scores),
            logsumexp(site, scores, [-1], False) / math.log(2) if site.needs(1) else None,
            scores.reduce("maximum", [3]).squeeze(3) / math.log(2) if site.needs(2) else None,
        ]
    result = call.fused()
    if score_mods.is_unmasked(mods[1]) and not score_mods.drops_scores(score_mod):
        return [result, None, None]

    # A fused kernel may add -inf to a hidden score, where flex_attention replaces it. The two
    # differ only if that score is NaN or infinite, and the result then holds NaN.
    def redo(_: Builder, inputs: list[Any]) -> list[Value]:
        inner = _Call(site, mods, inputs[1:])
        return [inner.weighted(inner.scores())]

    is_spoiled = any_true(result.is_nan())
    (result,) = branch(site.builder, is_spoiled, [result, *operands], redo, lambda _, x: x[:1])
    return [result, None, None]
