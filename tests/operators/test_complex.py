"""Complex numbers and Fourier transforms."""

import torch
from torch import fft

from support.table import Case, floats, table_test


def complexes(*shape):
    return floats(*shape, dtype=torch.complex64)


def rotate(x, angles):
    pairs = torch.view_as_complex(x.reshape(3, 2, 2))
    return torch.view_as_real(pairs * torch.polar(torch.ones_like(angles), angles)).flatten(1)


test_complex = table_test(
    Case(
        "arithmetic",
        lambda x, y: [x + y, x * y, x / y, x * 2j, -x, x == y],
        complexes(5),
        complexes(5),
    ),
    Case(
        "parts",
        lambda x: [x.real * 1, x.imag * 1, x.abs(), x.angle(), x.conj() + 1],
        complexes(2, 3),
    ),
    Case("functions", lambda x: [x.exp(), x.log(), x.sqrt(), x.sgn(), x.sum(0)], complexes(2, 3)),
    Case("with_reals", lambda x, y: [x * y, torch.complex(y, y * 2)], complexes(4), floats(4)),
    Case("matmul", torch.matmul, complexes(2, 3), complexes(3, 2)),
    Case("rotary_embedding", rotate, floats(3, 4), floats(3, 2)),
)


def in_half_precision(x):
    half = x.chalf()
    return [half, half.cfloat(), half * half + 1, half.abs(), torch.view_as_real(half)]


test_complex32 = table_test(
    Case("made_inside", in_half_precision, complexes(2, 3)),
    Case(
        "rounds", lambda x: [(x.chalf().cfloat() - x), (x * 1e5).chalf()], complexes(9), exact=True
    ),
    Case("of_halves", lambda x: [torch.complex(x, -x), x * 1j, x.chalf()], floats(4).half()),
    Case(
        "given",
        lambda x: [x.T + x, x.real * 2, x.cfloat()],
        torch.view_as_complex(floats(2, 2, 2).half()),
    ),
    Case("compared", lambda x: x.chalf() == 0.1, torch.tensor([0.1, 0.2])),
)

test_fft = table_test(
    Case(
        "complex",
        lambda x: [fft.fft(x), fft.ifft(x, dim=0), fft.fft2(x, norm="ortho")],
        complexes(3, 8),
    ),
    Case(
        "real",
        lambda x: [fft.rfft(x), fft.rfftn(x, norm="forward"), fft.rfft(x, 4, 0)],
        floats(3, 7),
    ),
    Case("to_real", lambda x: [fft.irfft(x), fft.irfft(x, 7), fft.irfft2(x)], complexes(3, 4)),
    Case("long", lambda x: fft.rfft(x, norm="ortho"), floats(2, 6000)),
    Case("long_prime", lambda x: fft.fft(x, norm="ortho"), complexes(521)),
    Case("dynamic_length", fft.rfft, floats(2, 6), also=[(floats(2, 11),)]),
    Case(
        "stft",
        lambda x, window: torch.stft(x, 16, 4, window=window, return_complex=True),
        floats(2, 40),
        torch.hann_window(16),
    ),
)
