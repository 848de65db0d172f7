"""Products, convolutions, norms, resizing, Fourier transforms, linear algebra and detection."""

import torch
import torch.nn.functional as F
import torchvision
from torch import nn

from benchmarks.operators.case import (
    Case,
    Maker,
    call,
    complexes,
    derived,
    indices,
    layer,
    mask,
    module,
    normal,
    uniform,
)

TOKENS = normal(2, 512, 768)
IMAGES = normal(8, 64, 56, 56)
PHOTOGRAPH = normal(1, 3, 720, 1280)
VOLUME = normal(1, 16, 32, 64, 64)
HEADS = normal(2, 12, 512, 64)
SEQUENCE = normal(100, 8, 256)


def _well_conditioned(*shape: int) -> Maker:
    """Symmetric and positive-definite."""

    def shifted(x: torch.Tensor) -> torch.Tensor:
        return (x + x.mT) / shape[-1] ** 0.5 + 6 * torch.eye(shape[-1], dtype=x.dtype)

    return derived(normal(*shape), shifted)


def _boxes(count: int, side: int) -> Maker:
    def corners(unit: torch.Tensor) -> torch.Tensor:
        return torch.cat([unit[:, :2], unit[:, :2] + unit[:, 2:] / 4], 1) * side

    return derived(uniform(count, 4, low=0.02, high=0.8), corners)


def _resize(maker: Maker, **options: object) -> Case:
    return call(lambda x: F.interpolate(x, **options), maker)


def _stft(signal: torch.Tensor, window: torch.Tensor) -> torch.Tensor:
    return torch.stft(signal, 400, 160, window=window, return_complex=True).abs()


CASES = {
    "linear": module(layer(nn.Linear, 768, 3072), TOKENS),
    "linear, one row": module(layer(nn.Linear, 4096, 4096), normal(1, 4096)),
    "linear, one column": module(layer(nn.Linear, 768, 1), normal(8, 512, 768)),
    "linear, of points": module(layer(nn.Linear, 3, 64), normal(100000, 3)),
    "bilinear": module(layer(nn.Bilinear, 128, 128, 32), normal(512, 128), normal(512, 128)),
    "mm": call(torch.mm, normal(1024, 1024), normal(1024, 1024)),
    "mm, deep": call(lambda x, y: x.T @ y, normal(100000, 32), normal(100000, 32)),
    "addmm": call(torch.addmm, normal(512), normal(512, 1024), normal(1024, 512)),
    "mv": call(torch.mv, normal(4096, 1024), normal(1024)),
    "vector by matrix": call(torch.matmul, normal(1024), normal(1024, 4096)),
    "dot": call(torch.dot, uniform(4000000), uniform(4000000)),
    "outer": call(torch.outer, normal(2048), normal(1024)),
    "bmm": call(torch.bmm, normal(24, 512, 64), normal(24, 64, 512)),
    "bmm, of poses": call(torch.bmm, normal(100000, 4, 4), normal(100000, 4, 4)),
    "baddbmm": call(torch.baddbmm, normal(24, 1, 256), normal(24, 256, 64), normal(24, 64, 256)),
    "addbmm": call(torch.addbmm, normal(256, 256), normal(24, 256, 64), normal(24, 64, 256)),
    "einsum": call(lambda x, y: torch.einsum("bqc,bchw->bqhw", x, y), normal(8, 100, 64), IMAGES),
    "cross": call(lambda x, y: torch.cross(x, y, -1), normal(500000, 3), normal(500000, 3)),
    "cdist": call(torch.cdist, normal(2000, 256), normal(2000, 256)),
    "cdist, of points": call(torch.cdist, normal(4, 1024, 3), normal(4, 1024, 3)),
    "cdist, 1": call(lambda x, y: torch.cdist(x, y, 1), normal(1000, 64), normal(1000, 64)),
    "cdist, 3": call(lambda x, y: torch.cdist(x, y, 3), normal(300, 64), normal(300, 64)),
    "pdist": call(torch.pdist, normal(1000, 128)),
    "attention": call(F.scaled_dot_product_attention, HEADS, HEADS, HEADS),
    "attention, causal": call(
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True), HEADS, HEADS, HEADS
    ),
    "attention, masked": call(
        F.scaled_dot_product_attention, HEADS, HEADS, HEADS, mask(2, 1, 1, 512, share=0.9)
    ),
    "attention, one query": call(
        F.scaled_dot_product_attention, normal(2, 12, 1, 64), *[normal(2, 12, 4096, 64)] * 2
    ),
    "attention, a wide head": call(F.scaled_dot_product_attention, *[normal(1, 1, 1024, 512)] * 3),
    "conv2d": module(layer(nn.Conv2d, 64, 64, 3, padding=1), IMAGES),
    "conv2d, 1x1": module(layer(nn.Conv2d, 64, 256, 1), IMAGES),
    "conv2d, a stem": module(layer(nn.Conv2d, 3, 64, 7, 2, 3), normal(4, 3, 224, 224)),
    "conv2d, patches": module(layer(nn.Conv2d, 3, 768, 16, 16), normal(4, 3, 224, 224)),
    "conv2d, to a picture": module(layer(nn.Conv2d, 64, 3, 3, padding=1), normal(1, 64, 256, 256)),
    "conv2d, one channel": module(layer(nn.Conv2d, 1, 1, 5, padding=2), normal(1, 1, 720, 1280)),
    "conv2d, a blur": module(layer(nn.Conv2d, 3, 3, 7, padding=3, groups=3), PHOTOGRAPH),
    "conv2d, dilated": module(layer(nn.Conv2d, 64, 64, 3, padding=12, dilation=12), IMAGES),
    "conv2d, depthwise": module(layer(nn.Conv2d, 64, 64, 7, padding=3, groups=64), IMAGES),
    "conv2d, a multiplier": module(layer(nn.Conv2d, 64, 128, 3, padding=1, groups=64), IMAGES),
    "conv2d, grouped": module(layer(nn.Conv2d, 64, 64, 3, padding=1, groups=16), IMAGES),
    "conv2d, computed weights": call(F.conv2d, normal(1, 256, 32, 32), normal(256, 256, 3, 3)),
    "conv1d": module(layer(nn.Conv1d, 256, 256, 5, padding=2), normal(1, 256, 3000)),
    "conv1d, of audio": module(layer(nn.Conv1d, 1, 512, 10, 5), normal(1, 1, 48000)),
    "conv1d, a long filter": module(layer(nn.Conv1d, 1, 1, 255), normal(2, 1, 160000)),
    "conv1d, depthwise": module(layer(nn.Conv1d, 512, 512, 31, groups=512), normal(4, 512, 1000)),
    "conv3d": module(layer(nn.Conv3d, 16, 16, 3, padding=1), VOLUME),
    "conv_transpose2d": module(layer(nn.ConvTranspose2d, 64, 32, 4, 2, 1), IMAGES),
    "conv_transpose2d, stride 32": module(
        layer(nn.ConvTranspose2d, 21, 21, 64, 32, 16), normal(1, 21, 16, 16)
    ),
    "conv_transpose2d, depthwise": module(
        layer(nn.ConvTranspose2d, 64, 64, 4, 2, 1, groups=64), IMAGES
    ),
    "conv_transpose2d, dilated": module(
        layer(nn.ConvTranspose2d, 64, 32, 3, 4, dilation=3), normal(2, 64, 56, 56)
    ),
    "conv_transpose1d, stride 256": module(
        layer(nn.ConvTranspose1d, 1026, 1, 1024, 256), normal(1, 1026, 400)
    ),
    "conv_transpose1d, a vocoder": module(
        layer(nn.ConvTranspose1d, 256, 128, 16, 8, 4), normal(1, 256, 1000)
    ),
    "conv_transpose3d": module(layer(nn.ConvTranspose3d, 16, 8, 2, 2), VOLUME),
    "unfold": call(lambda x: F.unfold(x, 3, padding=1), normal(1, 64, 96, 96)),
    "unfold, of patches": call(lambda x: F.unfold(x, 16, stride=16), PHOTOGRAPH),
    "fold": call(lambda x: F.fold(x, 96, 3, padding=1), normal(1, 576, 9216)),
    "fold, of frames": call(
        lambda x: F.fold(x, (1, 256768), (1, 1024), stride=256), normal(2, 1024, 1000)
    ),
    "max_pool2d": module(layer(nn.MaxPool2d, 3, 2, 1), IMAGES),
    "max_pool2d, with places": module(layer(nn.MaxPool2d, 2, return_indices=True), IMAGES),
    "max_pool2d, of a heat map": module(layer(nn.MaxPool2d, 9, 1, 4), normal(1, 1, 480, 640)),
    "max_pool1d": module(layer(nn.MaxPool1d, 3), normal(8, 128, 3000)),
    "max_pool3d": module(layer(nn.MaxPool3d, 2), VOLUME),
    "avg_pool2d": module(layer(nn.AvgPool2d, 3, 1, 1), IMAGES),
    "avg_pool2d, of a photograph": module(layer(nn.AvgPool2d, 2), PHOTOGRAPH),
    "adaptive_avg_pool2d": module(layer(nn.AdaptiveAvgPool2d, 1), IMAGES),
    "adaptive_avg_pool2d, uneven": module(layer(nn.AdaptiveAvgPool2d, 6), IMAGES),
    "adaptive_max_pool2d, uneven": module(layer(nn.AdaptiveMaxPool2d, 6), IMAGES),
    "batch_norm": module(layer(nn.BatchNorm2d, 64), IMAGES),
    "instance_norm": module(layer(nn.InstanceNorm2d, 64, affine=True), IMAGES),
    "group_norm": module(layer(nn.GroupNorm, 32, 64), IMAGES),
    "layer_norm": module(layer(nn.LayerNorm, 768), normal(8, 512, 768)),
    "layer_norm, short rows": module(layer(nn.LayerNorm, 16), normal(200000, 16)),
    "rms_norm": module(layer(nn.RMSNorm, 768), normal(8, 512, 768)),
    "local_response_norm": module(layer(nn.LocalResponseNorm, 5), IMAGES),
    "weight_norm": call(torch._weight_norm, normal(1024, 512, 5), uniform(1024, 1, 1)),
    "lstm": module(layer(nn.LSTM, 256, 256), SEQUENCE),
    "gru": module(layer(nn.GRU, 256, 256), SEQUENCE),
    "rnn": module(layer(nn.RNN, 256, 256), SEQUENCE),
    "lstm_cell": module(layer(nn.LSTMCell, 1024, 1024), normal(32, 1024)),
    "gru_cell": module(layer(nn.GRUCell, 1024, 1024), normal(32, 1024)),
    "resize, nearest": _resize(IMAGES, scale_factor=2),
    "resize, nearest and uneven": _resize(PHOTOGRAPH, size=(500, 900)),
    "resize, bilinear": _resize(IMAGES, scale_factor=2, mode="bilinear"),
    "resize, a photograph": _resize(PHOTOGRAPH, size=(224, 224), mode="bilinear"),
    "resize, a mask": _resize(normal(1, 1, 256, 256), size=(1024, 1024), mode="bilinear"),
    "resize, bicubic": _resize(normal(1, 3, 360, 640), scale_factor=2, mode="bicubic"),
    "resize, antialiased": _resize(PHOTOGRAPH, size=(224, 224), mode="bicubic", antialias=True),
    "resize, linear": _resize(normal(8, 80, 1000), scale_factor=4, mode="linear"),
    "resize, trilinear": _resize(normal(1, 16, 16, 32, 32), scale_factor=2, mode="trilinear"),
    "grid_sample": call(
        lambda x, grid: F.grid_sample(x, grid, align_corners=False),
        IMAGES,
        uniform(8, 56, 56, 2, low=-1, high=1),
        is_open=True,
    ),
    "grid_sample, a photograph": call(
        lambda x, grid: F.grid_sample(x, grid, align_corners=False),
        PHOTOGRAPH,
        uniform(1, 360, 640, 2, low=-1, high=1),
        is_open=True,
    ),
    "fft": call(torch.fft.fft, complexes(1024, 1024)),
    "rfft, dynamic": call(torch.fft.rfft, normal(8, 160000), dynamic_axes=(1,)),
    "rfft, of a prime": call(torch.fft.rfft, normal(8, 16001)),
    "irfft": call(torch.fft.irfft, complexes(2000, 513)),
    "rfft2": call(torch.fft.rfft2, normal(8, 64, 64, 64)),
    "irfft2": call(torch.fft.irfft2, complexes(8, 64, 64, 33)),
    "fft, middle axis": call(lambda x: torch.fft.fft(x, dim=1), complexes(2, 512, 768)),
    "stft": call(_stft, normal(4, 480000), uniform(400)),
    "inverse": call(torch.inverse, _well_conditioned(512, 512)),
    "inverse, of poses": call(torch.inverse, _well_conditioned(20000, 4, 4)),
    "solve": call(torch.linalg.solve, _well_conditioned(512, 512), normal(512, 16)),
    "solve, a batch": call(torch.linalg.solve, _well_conditioned(256, 32, 32), normal(256, 32, 4)),
    "det": call(torch.det, _well_conditioned(20000, 3, 3)),
    "slogdet": call(lambda a: tuple(torch.slogdet(a)), _well_conditioned(8, 128, 128)),
    "cholesky": call(torch.linalg.cholesky, _well_conditioned(512, 512)),
    "cholesky, a batch": call(torch.linalg.cholesky, _well_conditioned(256, 32, 32)),
    "solve_triangular": call(
        lambda a, b: torch.linalg.solve_triangular(a, b, upper=False),
        _well_conditioned(64, 64, 64),
        normal(64, 64, 128),
    ),
    "nms": call(lambda b, s: torchvision.ops.nms(b, s, 0.5), _boxes(4000, 800), uniform(4000)),
    "batched_nms": call(
        lambda b, s, i: torchvision.ops.batched_nms(b, s, i, 0.5),
        _boxes(1000, 800),
        uniform(1000),
        indices(20, 1000),
    ),
    "roi_align": call(
        lambda x, b: torchvision.ops.roi_align(x, [b], 7, 0.125, 2),
        normal(1, 256, 100, 100),
        _boxes(300, 800),
    ),
    "deform_conv2d": module(
        layer(torchvision.ops.DeformConv2d, 64, 64, 3, padding=1),
        normal(2, 64, 56, 56),
        normal(2, 18, 56, 56),
    ),
}
