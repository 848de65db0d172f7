"""Arithmetic, reductions, views and indexing. Eager's views are free, so they end in a copy."""

import torch
import torch.nn.functional as F

from benchmarks.operators.case import (
    Case,
    call,
    complexes,
    derived,
    distinct,
    indices,
    mask,
    normal,
    uniform,
)

TOKENS = normal(8, 512, 768)
FRACTIONS = uniform(8, 512, 768)
IMAGES = normal(8, 64, 56, 56)
MATRIX = normal(2048, 1024)
LOGITS = normal(8, 128000)
FLAGS = mask(8, 512, 768)
COUNTS = indices(1000, 4, 512, 768)

_UNARY = """abs acos asin asinh atan atanh ceil cos cosh erf erfc exp exp2 expm1 floor
frac isfinite isinf isnan log log10 log1p log2 logit nan_to_num neg reciprocal round rsqrt sgn
sigmoid sign signbit sin sinc sinh sqrt square tan tanh trunc"""
_ACTIVATIONS = """celu elu gelu glu hardshrink hardsigmoid hardswish hardtanh leaky_relu logsigmoid
mish normalize relu relu6 rrelu selu silu softplus softshrink softsign tanhshrink"""
_BINARY = """add atan2 copysign div eq floor_divide fmax fmin fmod ge hypot logaddexp logical_and
logical_xor lt maximum minimum mul ne nextafter pow remainder sub xlogy"""
_REDUCTIONS = "amax amin argmax argmin logsumexp mean nansum prod std sum var"


def _fill_rows(x: torch.Tensor) -> torch.Tensor:
    y = x.new_zeros(200, x.shape[0])
    for i in range(200):
        y[i] = x * i
    return y


def _fill_columns_by_recurrence(x: torch.Tensor) -> torch.Tensor:
    y = torch.zeros_like(x)
    for i in range(1, x.shape[1]):
        y[:, i] = 0.5 * y[:, i - 1] + x[:, i]
    return y


def _elementwise() -> dict[str, Case]:
    cases = {name: call(getattr(torch, name), FRACTIONS) for name in _UNARY.split()}
    cases |= {name: call(getattr(F, name), TOKENS) for name in _ACTIVATIONS.split()}
    return cases | {
        name: call(getattr(torch, name), FRACTIONS, FRACTIONS) for name in _BINARY.split()
    }


def _reductions() -> dict[str, Case]:
    cases = {}
    for name in _REDUCTIONS.split():
        reduce = getattr(torch, name)
        cases[f"{name}, last axis"] = call(lambda x, reduce=reduce: reduce(x, -1), TOKENS)
        cases[f"{name}, channels"] = call(lambda x, reduce=reduce: reduce(x, 1), IMAGES)
    return cases


CASES = {
    **_elementwise(),
    "acosh": call(torch.acosh, uniform(8, 512, 768, low=1, high=9)),
    "gelu, tanh": call(lambda x: F.gelu(x, approximate="tanh"), TOKENS),
    "prelu": call(F.prelu, IMAGES, normal(64)),
    "threshold": call(lambda x: F.threshold(x, 0.1, 2), TOKENS),
    "add, a bias": call(torch.add, IMAGES, normal(64, 1, 1)),
    "add, short rows": call(torch.add, normal(1000000, 3), normal(3)),
    "add, transposed": call(lambda x, y: x + y.T, MATRIX, normal(1024, 2048)),
    "rsub": call(lambda x: 1 - x, TOKENS),
    "pow, a number": call(lambda x: x**1.5, FRACTIONS),
    "addcmul": call(torch.addcmul, TOKENS, TOKENS, TOKENS),
    "addcdiv": call(torch.addcdiv, TOKENS, TOKENS, FRACTIONS),
    "lerp": call(torch.lerp, TOKENS, TOKENS, FRACTIONS),
    "clamp": call(lambda x: x.clamp(-1, 1), TOKENS),
    "clamp_min": call(lambda x: x.clamp_min(0).clamp_max(1), TOKENS),
    "where": call(torch.where, FLAGS, TOKENS, TOKENS),
    "masked_fill": call(lambda x, m: x.masked_fill(~m, 0), TOKENS, mask(8, 512, 1)),
    "logical_not": call(lambda x: torch.logical_not(x > 0), TOKENS),
    "tril": call(lambda x: x.tril(), MATRIX),
    "triu": call(lambda x: x.triu(1), MATRIX),
    "fill_diagonal": call(lambda x: x.clone().fill_diagonal_(0), MATRIX),
    "bitwise": call(lambda n: (n & 5 | n >> 2) ^ n << 1, COUNTS),
    "integer division": call(lambda n: n // 7 + n % 3, COUNTS),
    "to": call(lambda x: x.to(torch.float16), TOKENS),
    "to, from uint8": call(lambda n: n / 255, derived(COUNTS, torch.Tensor.byte)),
    "complex product": call(torch.mul, complexes(1024, 1024), complexes(1024, 1024)),
    "complex abs": call(torch.abs, complexes(1024, 1024)),
    "complex angle": call(torch.angle, complexes(1024, 1024)),
    "complex conj": call(lambda z: z.conj().resolve_conj(), complexes(1024, 1024)),
    "polar": call(torch.polar, uniform(1024, 1024), normal(1024, 1024)),
    "view_as_complex": call(
        lambda x, z: torch.view_as_real(torch.view_as_complex(x) * z),
        normal(8, 512, 8, 32, 2),
        complexes(512, 1, 32),
    ),
    **_reductions(),
    "sum, all": call(torch.sum, TOKENS),
    "sum, first axis": call(lambda x: x.sum(0), MATRIX),
    "sum, short rows": call(lambda x: x.sum(-1), normal(1000000, 3)),
    "mean, of pictures": call(lambda x: x.mean((2, 3)), IMAGES),
    "max, all": call(torch.max, TOKENS),
    "max, with places": call(lambda x: tuple(x.max(-1)), LOGITS),
    "aminmax": call(lambda x: tuple(x.aminmax(dim=-1)), TOKENS),
    "var_mean": call(lambda x: torch.var_mean(x, (0, 2, 3)), IMAGES),
    "any": call(lambda m: m.any(-1), FLAGS),
    "all": call(lambda m: m.all(1), FLAGS),
    "count_nonzero": call(torch.count_nonzero, FLAGS),
    "vector_norm": call(lambda x: torch.linalg.vector_norm(x, dim=-1), TOKENS),
    "norm, 1": call(lambda x: x.norm(1, 1), IMAGES),
    "cosine_similarity": call(lambda x, y: F.cosine_similarity(x, y, -1), TOKENS, TOKENS),
    "cumsum": call(lambda x: x.cumsum(-1), FRACTIONS),
    "cumsum, middle axis": call(lambda x: x.cumsum(1), FRACTIONS),
    "cumsum, one row": call(lambda x: x.cumsum(0), uniform(4000000)),
    "cumsum, short rows": call(lambda x: x.cumsum(-1), uniform(250000, 8)),
    "cumprod": call(lambda x: x.cumprod(-1), uniform(8, 512, 768, low=0.99, high=1.01)),
    "cummax": call(lambda x: tuple(x.cummax(-1)), TOKENS),
    "softmax": call(lambda x: x.softmax(-1), TOKENS),
    "softmax, of logits": call(lambda x: x.softmax(-1), LOGITS),
    "softmax, channels": call(lambda x: x.softmax(1), IMAGES),
    "softmax, short rows": call(lambda x: x.softmax(-1), normal(250000, 8)),
    "log_softmax": call(lambda x: x.log_softmax(-1), LOGITS),
    "cross_entropy": call(F.cross_entropy, normal(512, 8000), indices(8000, 512)),
    "sort": call(lambda x: x.sort(stable=True)[0], LOGITS),
    "sort, short rows": call(lambda x: x.sort(stable=True)[0], normal(16384, 64)),
    "argsort, one row": call(lambda x: x.argsort(stable=True), normal(1000000)),
    "topk": call(lambda x: x.topk(50)[0], LOGITS),
    "topk, of experts": call(lambda x: x.topk(8)[0], normal(16384, 64)),
    "topk, of neighbours": call(lambda x: x.topk(20, largest=False)[0], normal(2048, 2048)),
    "kthvalue": call(lambda x: x.kthvalue(100)[0], MATRIX),
    "median": call(lambda x: x.median(-1)[0], MATRIX),
    "median, all": call(torch.median, normal(1000000)),
    "searchsorted": call(torch.searchsorted, derived(normal(4096), torch.msort), normal(1000000)),
    "bucketize": call(torch.bucketize, normal(1000000), derived(normal(256), torch.msort)),
    "unique": call(torch.unique, indices(5000, 500000)),
    "bincount": call(torch.bincount, indices(5000, 1000000)),
    "histc": call(lambda x: torch.histc(x, 100, 0, 1), uniform(1000000), is_open=True),
    "nonzero": call(torch.nonzero, mask(2048, 1024, share=0.1)),
    "masked_select": call(torch.masked_select, MATRIX, mask(2048, 1024, share=0.1)),
    "mask of rows": call(lambda x, m: x[m], MATRIX, mask(2048)),
    "masked_scatter": call(torch.masked_scatter, TOKENS, mask(8, 512, 1), TOKENS),
    "repeat_interleave": call(lambda x: x.repeat_interleave(4, 1), normal(8, 128, 768)),
    "repeat_interleave, counts": call(
        lambda x, n: x.repeat_interleave(n, 0), normal(1024, 512), indices(8, 1024)
    ),
    "embedding": call(F.embedding, indices(30000, 8, 512), normal(30000, 768)),
    "embedding_bag": call(
        F.embedding_bag,
        indices(50000, 200000),
        normal(50000, 128),
        lambda _: torch.arange(0, 200000, 50),
    ),
    "embedding_bag, max": call(
        lambda i, w: F.embedding_bag(i, w, mode="max"), indices(50000, 4000, 20), normal(50000, 64)
    ),
    "index_select": call(lambda x, i: x.index_select(1, i), TOKENS, indices(512, 400)),
    "index_select, last axis": call(lambda x, i: x.index_select(1, i), MATRIX, indices(1024, 900)),
    "index, two tensors": call(
        lambda x, i, j: x[i, j], MATRIX, indices(2048, 1000000), indices(1024, 1000000)
    ),
    "gather": call(lambda x, i: x.gather(1, i), MATRIX, indices(1024, 2048, 512)),
    "gather, of rows": call(
        lambda x, i: x.gather(1, i.expand(-1, -1, 768)), TOKENS, indices(512, 8, 400, 1)
    ),
    "take": call(torch.take, MATRIX, indices(2048 * 1024, 1000000)),
    "one_hot": call(lambda i: F.one_hot(i, 1000), indices(1000, 2048)),
    "scatter": call(lambda x, i: x.scatter(1, i, 1.0), MATRIX, indices(1024, 2048, 64)),
    "scatter_add": call(
        lambda x, i, y: x.scatter_add(1, i, y), MATRIX, indices(1024, 2048, 512), normal(2048, 512)
    ),
    "scatter_reduce, of rows": call(
        lambda x, i, y: x.scatter_reduce(0, i.expand(-1, 64), y, "amax"),
        normal(10000, 64),
        indices(10000, 100000, 1),
        normal(100000, 64),
    ),
    "index_add": call(
        lambda x, i, y: x.index_add(0, i, y),
        normal(10000, 128),
        indices(10000, 50000),
        normal(50000, 128),
    ),
    "index_copy": call(
        lambda x, i, y: x.index_copy(0, i, y), MATRIX, distinct(2048, 512), normal(512, 1024)
    ),
    "index_fill": call(lambda x, i: x.index_fill(1, i, 0), MATRIX, distinct(1024, 100)),
    "index_put": call(
        lambda x, i, y: x.index_put((i,), y), MATRIX, distinct(2048, 512), normal(512, 1024)
    ),
    "slice_scatter": call(lambda x, y: x.slice_scatter(y, 1, 0, 512), MATRIX, normal(2048, 512)),
    "select_scatter": call(lambda x, y: x.select_scatter(y, 1, 5), MATRIX, normal(2048)),
    "diagonal_scatter": call(torch.diagonal_scatter, MATRIX, normal(1024)),
    "rows in a loop": call(_fill_rows, normal(4096)),
    "a recurrence in a loop": call(_fill_columns_by_recurrence, normal(8, 100, 768)),
    "transpose": call(lambda x: x.T.contiguous(), MATRIX),
    "permute, to channels last": call(lambda x: x.permute(0, 2, 3, 1).contiguous(), IMAGES),
    "permute, of heads": call(lambda x: x.view(8, 512, 12, 64).transpose(1, 2).flatten(), TOKENS),
    "permute, of a photograph": call(
        lambda x: x.permute(2, 0, 1).contiguous(), normal(1080, 1920, 3)
    ),
    "slice": call(lambda x: x[:, :, ::2, 1::2].contiguous(), IMAGES),
    "split": call(lambda x: [part.contiguous() for part in x.chunk(3, -1)], TOKENS),
    "unbind": call(lambda x: [part.contiguous() for part in x.unbind(-1)], normal(500000, 4)),
    "expand": call(lambda x: x.expand(8, 512, 768).contiguous(), normal(8, 1, 768)),
    "repeat": call(lambda x: x.repeat(1, 4, 2), normal(8, 128, 384)),
    "flip": call(lambda x: x.flip(-1), IMAGES),
    "roll": call(lambda x: x.roll((3, 3), (2, 3)), IMAGES),
    "diagonal": call(lambda x: x.diagonal(0, 1, 2).contiguous(), normal(4096, 32, 32)),
    "unfold, of a signal": call(lambda x: x.unfold(1, 400, 160).contiguous(), normal(8, 160000)),
    "pixel_shuffle": call(lambda x: F.pixel_shuffle(x, 2), IMAGES),
    "pixel_unshuffle": call(lambda x: F.pixel_unshuffle(x, 2), IMAGES),
    "cat": call(lambda x, y: torch.cat([x, y], 1), IMAGES, IMAGES),
    "cat, last axis": call(lambda x, y: torch.cat([x, y, x], -1), TOKENS, TOKENS),
    "stack, last axis": call(lambda x, y: torch.stack([x, y, x], -1), MATRIX, MATRIX),
    "pad": call(lambda x: F.pad(x, (1, 1, 1, 1)), IMAGES),
    "pad, reflect": call(lambda x: F.pad(x, (3, 3, 3, 3), "reflect"), IMAGES),
    "pad, replicate": call(lambda x: F.pad(x, (1, 1, 1, 1), "replicate"), IMAGES),
    "pad, circular": call(lambda x: F.pad(x, (1, 1, 1, 1), "circular"), IMAGES),
    "full_like": call(lambda x: torch.full_like(x, 2), TOKENS),
    "eye": call(lambda x: x + torch.eye(2048, 1024, device=x.device, dtype=x.dtype), MATRIX),
    "arange": call(lambda x: x * torch.arange(1024, device=x.device), MATRIX),
    "linspace": call(lambda x: x * torch.linspace(0, 1, 1024, device=x.device), MATRIX),
    "rand_like": call(torch.rand_like, TOKENS, is_open=True),
    "randn_like": call(torch.randn_like, TOKENS, is_open=True),
    "randint_like": call(lambda n: torch.randint_like(n, 100), COUNTS, is_open=True),
    "randperm": call(
        lambda x: x[torch.randperm(500000, device=x.device)], normal(500000), is_open=True
    ),
    "bernoulli": call(torch.bernoulli, FRACTIONS, is_open=True),
    "dropout": call(lambda x: F.dropout(x, 0.1), TOKENS, is_open=True),
    "multinomial": call(lambda p: torch.multinomial(p, 1), uniform(8, 128000), is_open=True),
    "multinomial, many": call(
        lambda p: torch.multinomial(p, 2000, True), uniform(50000), is_open=True
    ),
    "multinomial, distinct": call(
        lambda p: torch.multinomial(p, 100), uniform(8, 50000), is_open=True
    ),
}
