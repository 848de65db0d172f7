"""Batch, group, layer and RMS normalization."""

from collections.abc import Sequence

import torch

from envoi._lowering.dtypes import compute_type
from envoi._lowering.ops.reductions import moments, norm_over
from envoi._lowering.registry import Site, lowers
from envoi._lowering.shapes import Dim, product
from envoi._lowering.unsupported import Unsupported
from envoi._lowering.value import Value


def _standardize(
    x: Value, mean: Value, rstd: Value, weight: Value | None, bias: Value | None
) -> Value:
    """Every operand already broadcasts against x."""
    scale = rstd if weight is None else rstd * weight
    shift = -(mean * scale)
    return x.scale_shift(scale, shift if bias is None else shift + bias)


def _per_channel(x: Value, *vectors: Value | None) -> list[Value | None]:
    wide = compute_type(x.dtype)
    return [None if v is None else v.to(wide).placed(1, x.rank) for v in vectors]


def _with_results(site: Site, *results: Value | None) -> Value | list[Value | None]:
    """One handler serves an operator and its native form, which also gives statistics."""
    example = site.node.meta["val"]
    if isinstance(example, torch.Tensor):
        assert results[0] is not None
        return results[0]
    padded = [*results, *[None] * len(example)]
    return [
        site.builder.full(part.shape, 0, part.dtype) if part.numel() == 0 and at else padded[at]
        for at, part in enumerate(example)
    ]


@lowers(
    "batch_norm",
    "native_batch_norm",
    "_native_batch_norm_legit",
    "_native_batch_norm_legit_no_training",
    "_native_batch_norm_legit_functional",
)
def batch_norm(
    site: Site,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    momentum: float,
    eps: float,
    running_mean: Value | None = None,
    running_var: Value | None = None,
    training: bool = False,
    cudnn_enabled: bool = False,
) -> Value | list[Value | None]:
    mean, variance, weight, bias = _per_channel(x, running_mean, running_var, weight, bias)
    axes = [0, *range(2, x.rank)]
    if training or mean is None or variance is None:
        variance, mean = moments(x, axes)
    rstd = (variance + eps).apply("rsqrt")
    results = [_standardize(x, mean, rstd, weight, bias), mean.flatten(), rstd.flatten()]
    if running_mean is not None and running_var is not None:
        updates = [running_mean, running_var]
        if training:
            latest = (mean, moments(x, axes, 1)[0])
            updates = [
                new.flatten() * momentum + old.to(new.dtype) * (1 - momentum)
                for new, old in zip(latest, updates, strict=True)
            ]
        results += updates
    return _with_results(site, *results)


def _normalize_groups(
    x: Value, groups: Dim, weight: Value | None, bias: Value | None, eps: float
) -> list[Value]:
    """Works channels-last, as the convolutions around it do."""
    batch, channels, *image = x.shape
    last = x.move(1, -1)
    grouped = last.reshape((batch, product(image), groups, channels // groups))
    variance, mean = moments(grouped, [1, 3])
    rstd = (variance + eps).apply("rsqrt")
    channel_mean, channel_rstd = (
        statistic.broadcast((batch, 1, groups, channels // groups)).reshape(
            (batch, *[1] * len(image), channels)
        )
        for statistic in (mean, rstd)
    )
    result = _standardize(last, channel_mean, channel_rstd, weight, bias).move(-1, 1)
    return [result, mean.reshape((batch, groups)), rstd.reshape((batch, groups))]


@lowers("group_norm")
def group_norm(
    site: Site,
    x: Value,
    num_groups: int,
    weight: Value | None,
    bias: Value | None,
    eps: float,
    cudnn_enabled: bool,
) -> Value:
    return _normalize_groups(x, num_groups, weight, bias, eps)[0]


@lowers("native_group_norm")
def native_group_norm(
    site: Site,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    N: Dim,
    C: Dim,
    HxW: Dim,
    group: int,
    eps: float,
) -> list[Value]:
    return _normalize_groups(x, group, weight, bias, eps)


@lowers("instance_norm")
def instance_norm(
    site: Site,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    running_mean: Value | None,
    running_var: Value | None,
    use_input_stats: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Value | list[Value | None]:
    if not use_input_stats:
        return batch_norm(site, x, weight, bias, momentum, eps, running_mean, running_var)
    if running_mean is not None:
        raise Unsupported("updating the running statistics is not supported")
    variance, mean = moments(x, range(2, x.rank))
    return _standardize(x, mean, (variance + eps).apply("rsqrt"), *_per_channel(x, weight, bias))


def _normalize_rows(
    op: str, x: Value, rank: int, eps: float, *terms: tuple[Value | None, int]
) -> Value:
    """`terms` are the weight and the bias, each with the number that stands for it if absent."""
    if x.count == 0:
        return x
    if any(term is not None and term.dtype != x.dtype for term, _ in terms):
        x = x.widened()
    width = product(x.shape[-rank:])
    vectors = [
        x.builder.full([width], default, x.dtype) if term is None else term.to(x.dtype).flatten()
        for term, default in terms
    ]
    return x.reshape((*x.shape[:-rank], width)).then(op, *vectors, epsilon=eps).reshape(x.shape)


@lowers("layer_norm", "native_layer_norm")
def layer_norm(
    site: Site,
    x: Value,
    normalized_shape: Sequence[Dim],
    weight: Value | None,
    bias: Value | None,
    eps: float,
    cudnn_enable: bool = False,
) -> Value | list[Value | None]:
    rank = len(normalized_shape)
    result = _normalize_rows("layer_norm", x, rank, eps, (weight, 1), (bias, 0))
    if isinstance(site.node.meta["val"], torch.Tensor):
        return result
    if not (site.needs(1) or site.needs(2)):
        return [result, None, None]
    variance, mean = moments(x, range(x.rank - rank, x.rank))
    return [result, mean.filled(0) if x.count == 0 else mean, (variance + eps).apply("rsqrt")]


@lowers("rms_norm")
def rms_norm(
    site: Site, x: Value, normalized_shape: Sequence[Dim], weight: Value | None, eps: float | None
) -> Value:
    eps = torch.finfo(compute_type(x.dtype)).eps if eps is None else eps
    return _normalize_rows("rms_norm", x, len(normalized_shape), eps, (weight, 1))


@lowers("_weight_norm")
def weight_norm(site: Site, v: Value, g: Value, dim: int) -> Value:
    axes = [axis for axis in range(v.rank) if dim == -1 or axis != dim % v.rank]
    return v.widened() * (g.widened() / norm_over(v, 2, axes))
