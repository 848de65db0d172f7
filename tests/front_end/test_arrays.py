"""Arrays of any library, layout and dtype go in, and the same library's come out."""

import gc

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import envoi

cuda_only = pytest.mark.parametrize("device", ["cuda"])


class Foreign:
    """An array of a library that offers nothing but DLPack."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


class OldForeign(Foreign):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__(stream=stream)


@pytest.fixture(scope="module")
def doubler(export_function):
    return export_function(lambda x: x * 2, torch.zeros(3, 4))


@pytest.fixture(scope="module")
def in_place(export_function):
    return export_function(lambda x: x.add_(1).sum(), torch.zeros(3, 4))


def ramp():
    return np.arange(12, dtype=np.float32).reshape(3, 4)


def test_torch_strides(device, stem, stem_program, image, lay_out):
    model = envoi.load(stem_program, device)
    assert model.device == device
    assert_close(model(lay_out(image)), stem(lay_out(image)))


def in_a_record(x):
    records = np.zeros(x.shape, [("flag", np.uint8), ("value", np.float32)])
    records["value"] = x
    return records["value"]


NUMPY_LAYOUTS = {
    "dense": lambda x: x,
    "fortran": np.asfortranarray,
    "reversed": lambda x: x[::-1, ::-1],
    "broadcast": lambda x: np.broadcast_to(x[1], x.shape),
    "read_only": lambda x: np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape),
    "misaligned": lambda x: np.frombuffer(b"." + x.tobytes(), x.dtype, offset=1).reshape(x.shape),
    "big_endian": lambda x: x.astype(">f4"),
    "field": in_a_record,
}


@pytest.mark.parametrize("layout", NUMPY_LAYOUTS)
def test_numpy_in_numpy_out(device, doubler, layout):
    x = NUMPY_LAYOUTS[layout](ramp())
    result = envoi.load(doubler, device)(x)
    assert type(result) is np.ndarray
    assert result.flags.writeable
    np.testing.assert_array_equal(result, x * 2, strict=True)


@pytest.mark.parametrize("wrapper", [Foreign, OldForeign])
def test_any_dlpack_array(device, doubler, wrapper):
    result = envoi.load(doubler, device)(wrapper(ramp()[::-1]))
    np.testing.assert_array_equal(np.from_dlpack(result), ramp()[::-1] * 2)


@pytest.mark.parametrize("device", ["mlx"])
def test_mlx_in_mlx_out(device, doubler):
    import mlx.core as mx

    result = envoi.load(doubler, device)(mx.array(ramp().T).T)
    assert isinstance(result, mx.array)
    assert result.tolist() == (ramp() * 2).tolist()


def test_every_dtype_and_odd_shapes(device, export_function):
    names = ["bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32"]
    inputs = [(torch.arange(6) % 3).to(getattr(torch, name)) for name in names]
    inputs += [torch.tensor(2.5), torch.zeros(0, 3)]
    model = envoi.load(export_function(lambda xs: [x.flip(0) for x in xs], inputs), device)
    assert_close(model(inputs), [x.flip(0) for x in inputs], rtol=0, atol=0)


def test_numpy_scalars_empties_and_bfloat16(device, export_function):
    ml_dtypes = pytest.importorskip("ml_dtypes")
    examples = torch.tensor(1.0), torch.zeros(0, 3), torch.zeros(3, 4, dtype=torch.bfloat16)
    model = envoi.load(export_function(lambda a, b, c: (-a, -b, -c), *examples), device)
    inputs = np.float32(3), np.zeros((0, 3), np.float32), ramp().astype(ml_dtypes.bfloat16)[::-1]
    for result, x in zip(model(*inputs), inputs, strict=True):
        np.testing.assert_array_equal(result, -np.asarray(x), strict=True)


def test_tensors_with_gradients_or_a_pending_negation(device, doubler):
    model, x = envoi.load(doubler, device), torch.from_numpy(ramp())
    assert_close(model(torch.nn.Parameter(x)), x * 2)
    assert_close(model(torch.complex(x, x).conj().imag), x * -2)


def test_results_own_their_memory(device, export_function):
    weight = torch.ones(3)
    x = torch.arange(3.0)
    model = envoi.load(export_function(lambda x: (x, x + 1, x + 1, weight * 1), x), device)
    for position, result in enumerate(earlier := model(x)):
        result += 10 * (position + 1)
    later = model(x)
    del model
    gc.collect()
    assert [r.tolist() for r in earlier] == [[10, 11, 12], [21, 22, 23], [31, 32, 33], [41] * 3]
    assert [r.tolist() for r in later] == [[0, 1, 2], [1, 2, 3], [1, 2, 3], [1] * 3]


def test_a_mutated_input_is_written_back(device, in_place):
    model = envoi.load(in_place, device)
    for x in (torch.from_numpy(ramp()), np.asfortranarray(ramp())):
        assert model(x) == 78
        np.testing.assert_array_equal(np.asarray(x), ramp() + 1)


@pytest.mark.parametrize("layout", ["read_only", "big_endian", "field"])
def test_a_mutated_input_must_be_writable(device, in_place, layout):
    with pytest.raises(envoi.InputError, match=r"input 'x' .* writable"):
        envoi.load(in_place, device)(NUMPY_LAYOUTS[layout](ramp()))


def test_a_mutated_dlpack_input_must_be_writable(device, in_place):
    with pytest.raises(envoi.InputError, match=r"input 'x' .* writable"):
        envoi.load(in_place, device)(Foreign(NUMPY_LAYOUTS["read_only"](ramp())))


@cuda_only
def test_cuda_in_cuda_out(device, stem, stem_program, image, lay_out):
    result = envoi.load(stem_program, device)(lay_out(image.cuda()))
    assert result.is_cuda
    assert_close(result.cpu(), stem(lay_out(image)))


@cuda_only
@pytest.mark.parametrize("wrap", [lambda x: x, Foreign], ids=["torch", "foreign"])
def test_cuda_work_is_ordered_on_the_callers_stream(device, doubler, wrap):
    model, x = envoi.load(doubler, device), torch.zeros(3, 4, device="cuda")
    for step in range(1, 5):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(20_000_000)
            x.fill_(step)
            result = torch.from_dlpack(model(wrap(x)))
            assert result.is_cuda
            assert_close(result.cpu(), torch.full((3, 4), 2.0 * step))


@cuda_only
def test_a_cuda_tensor_needs_the_cuda_device(device, doubler):
    with pytest.raises(envoi.InputError, match=r"CUDA.*loaded on cpu"):
        envoi.load(doubler, "cpu")(torch.zeros(3, 4, device=device))
