"""The array object: dtypes, errors, and exchange with other libraries."""

import copy
import ctypes
import pickle
import threading

import numpy as np
import pytest
import torch

import envoi
import envoi.array_api as xp

STANDARD = list(xp.__array_namespace_info__().dtypes(device="cpu"))


def test_promotion_is_numpys_within_a_kind():
    for left in STANDARD:
        assert xp.isdtype(getattr(xp, left), "integral") == np.isdtype(np.dtype(left), "integral")
        for right in STANDARD:
            kinds = {np.dtype(name).kind for name in (left, right, np.result_type(left, right))}
            if kinds <= set("iu") or kinds <= set("fc"):
                ours = getattr(xp, left), getattr(xp, right)
                assert xp.result_type(*ours).name == np.result_type(left, right).name
                assert xp.can_cast(*ours) == np.can_cast(left, right)


@pytest.mark.parametrize("name", ["float16", "bfloat16", "float32", "float64", "int8", "uint8"])
def test_limits_are_torchs(name):
    info = "finfo" if "float" in name else "iinfo"
    ours = getattr(xp, info)(getattr(xp, name))
    theirs = getattr(torch, info)(getattr(torch, name))
    assert (ours.bits, ours.min, ours.max) == (theirs.bits, theirs.min, theirs.max)


@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_half_types(device, name):
    tensor = torch.linspace(-4, 4, 5000).to(getattr(torch, name))
    x = xp.asarray(tensor, device=device)
    for ours, theirs in [(xp.exp(x), tensor.exp()), (xp.mean(x * x), (tensor * tensor).mean())]:
        torch.testing.assert_close(torch.from_dlpack(ours).cpu(), theirs)


def test_a_python_number_takes_the_arrays_dtype(device):
    assert float(xp.asarray(1e-3, dtype=xp.float16, device=device) * 1e5) == np.inf
    assert int(xp.asarray(1, dtype=xp.uint64, device=device) + (2**64 - 2)) == 2**64 - 1
    assert (np.float64(2) * xp.ones(2, dtype=xp.float32, device=device)).dtype == xp.float32


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
def test_the_most_dimensions(dtype, device):
    most = xp.__array_namespace_info__().capabilities()["max dimensions"]
    shape = (2, *[1] * (most - 2), 3)

    def compute(library, values):
        x = library.reshape(values, shape)
        y = library.concat([x * x, library.flip(x, axis=-1)], axis=1)
        return library.sum(library.moveaxis(y, 0, -1) + 1, axis=-2, keepdims=True)

    values = np.arange(6).astype(dtype)
    array = xp.asarray(values, device=device)
    result = compute(xp, array)
    assert (most, result.device) == (32, device)
    np.testing.assert_array_equal(np.asarray(result), compute(np, values), strict=True)
    with pytest.raises(envoi.Error, match="at most 32 axes"):
        xp.reshape(array, (1, *shape))


def is_marked_as_copy(capsule):
    prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    address = prototype(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor_versioned")
    return bool(ctypes.c_uint64.from_address(address + 24).value & 2)


@pytest.mark.parametrize("copy", [None, True, False])
@pytest.mark.parametrize("max_version", [None, (0, 0), (1, 0), (2, 0)])
def test_a_capsule_in_host_memory(copy, max_version, device):
    x = xp.asarray([1.5, 2.5], dtype=xp.float32, device=device)
    options = {"dl_device": (1, 0), "copy": copy, "max_version": max_version}
    if device == "cuda" and copy is False:
        with pytest.raises(BufferError, match="cannot be shared"):
            x.__dlpack__(**options)
        return
    capsule, must_copy = x.__dlpack__(**options), bool(copy) or device == "cuda"
    if max_version and max_version[0] > 0:
        assert is_marked_as_copy(capsule) == must_copy
    theirs = torch.from_dlpack(capsule)
    x[0] = 7
    assert (theirs.device.type, theirs.tolist()) == ("cpu", [1.5 if must_copy else 7, 2.5])


@pytest.mark.parametrize("device", ["mlx"])
def test_mlx_says_that_it_lacks_float64(device):
    assert set(STANDARD) - set(xp.__array_namespace_info__().dtypes(device=device)) == {
        "float64",
        "complex128",
    }
    assert xp.asarray([1.5], device=device).dtype == xp.float32
    with pytest.raises(envoi.UnsupportedError, match="mlx device has no float64"):
        xp.asarray(np.zeros(2), device=device)
    for expected in (BufferError, envoi.UnsupportedError):
        with pytest.raises(expected, match="mlx device has no float64"):
            xp.from_dlpack(np.zeros(2), device=device)


@pytest.mark.parametrize(
    ("source", "error", "message"),
    [
        ("x + x.T", ValueError, r"\[2, 3\] and \[3, 2\] cannot be broadcast"),
        ("x + 300", OverflowError, "300 is out of range for int8"),
        ("xp.exp([1.0])", TypeError, "not list; use asarray"),
        ("x + 'a'", TypeError, "unsupported operand"),
        ("xp.bitwise_invert(x / 2)", TypeError, "bitwise_invert takes"),
        ("x[2]", IndexError, "index 2 is out of range for an axis of size 2"),
        ("x[:, x[0] + 3]", IndexError, "out of range for an axis of size 3"),
        ("x[x[0] + 3] = 1", IndexError, "out of range for an axis of size 2"),
        ("x[0.5]", IndexError, "not float"),
        ("x /= 2", TypeError, "cannot be stored in an array of int8"),
        ("xp.broadcast_to(x, (2, 2, 3))[0] = 1", ValueError, "read-only"),
        ("xp.sum(x, axis=2)", IndexError, "axis 2 is out of range"),
        ("xp.max(x[:0])", ValueError, "no elements"),
        ("xp.reshape(x, (4, -1))", ValueError, "cannot be reshaped"),
        ("bool(x)", ValueError, "not true or false"),
        ("x.to_device('tpu')", envoi.DeviceError, "unknown device 'tpu'"),
    ],
)
def test_bad_input_is_a_clear_error_and_changes_nothing(device, source, error, message):
    x = xp.zeros((2, 3), dtype=xp.int8, device=device)
    with pytest.raises(error, match=message):
        exec(source, {"xp": xp, "x": x})
    assert not xp.any(x)


@pytest.mark.parametrize("device", ["mlx", "cuda"])
def test_arrays_of_two_devices_do_not_mix(device):
    here = xp.arange(3, device="cpu")
    there = here.to_device(device)
    for combine in (xp.add, xp.matmul, lambda *arrays: xp.concat(arrays)):
        with pytest.raises(ValueError, match="use to_device"):
            combine(here, there)
    np.testing.assert_array_equal(there.to_device("cpu") + here, [0, 2, 4])


def test_memory_is_shared_with_torch(device):
    tensor = torch.zeros(3, 4, device="cuda" if device == "cuda" else "cpu").T
    x = xp.from_dlpack(tensor, device=device, copy=False)
    x[1] += 5
    assert tensor.sum() == 15
    assert torch.from_dlpack(x).data_ptr() == tensor.data_ptr()
    assert torch.equal(torch.from_dlpack(xp.flip(x)), tensor.flip(0, 1))


@pytest.mark.parametrize("device", ["cpu", "mlx"])
def test_memory_is_shared_with_numpy(device):
    values = np.arange(6, dtype=np.int16)[::-2]
    x = xp.asarray(values, device=device, copy=False)
    assert np.shares_memory(np.asarray(x), values)
    assert not np.shares_memory(np.from_dlpack(xp.asarray(x, copy=True)), values)
    values.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        xp.asarray(values, device=device)[0] = 1
    np.testing.assert_array_equal(xp.asarray(values.astype(">i2"), device=device), [5, 3, 1])


@pytest.mark.parametrize("device", ["mlx"])
def test_mlx_arrays_go_both_ways(device):
    import mlx.core as mx

    x = xp.asarray(mx.arange(6).reshape(2, 3))
    assert x.device == device
    assert mx.from_dlpack(x * 2).tolist() == [[0, 2, 4], [6, 8, 10]]


def test_printing_and_pickling(device):
    x = xp.asarray([[1.5, 2], [3, 4]], dtype=xp.bfloat16, device=device).T
    assert repr(x) == f"Array([[1.5, 3. ],\n       [2. , 4. ]], dtype=bfloat16, device='{device}')"
    assert f"{x[0, 0]:.2f}" == "1.50"
    for clone in (pickle.loads(pickle.dumps(x)), copy.deepcopy(x)):
        assert (clone.dtype, clone.device) == (xp.bfloat16, device)
        clone += 1
        np.testing.assert_array_equal(clone, np.asarray(x) + 1)


def test_every_length_is_right(device):
    for length in [*range(70), 1023, 1024, 1025, 70_001]:
        values = np.arange(length + 1, dtype=np.float32)
        x = xp.asarray(values, device=device)[1:]
        np.testing.assert_array_equal(x * 3 - x, values[1:] * 2)
        np.testing.assert_array_equal(x * 1j, values[1:] * 1j)


def test_threads_share_a_device(device):
    totals = {}

    def work(number):
        x = xp.full(20_000, number, device=device)
        totals[number] = sum(int(xp.sum(x + step)) for step in range(20))

    threads = [threading.Thread(target=work, args=(number,)) for number in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert totals == {number: 20_000 * (20 * number + 190) for number in range(4)}
