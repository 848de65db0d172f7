"""Chooses the devices that tests run on.

ENVOI_TEST_DEVICES, such as "cpu,cuda", names the devices that must work; tests of the others are
deselected. Without it cpu and mlx must work, and so must cuda wherever there is a GPU.
"""

import ctypes
import functools
import importlib.util
import os

import pytest
import torch

DEVICES = ("cpu", "mlx", "cuda")

# SciPy reads this when it is first imported, and only then takes other libraries' arrays.
os.environ["SCIPY_ARRAY_API"] = "1"


@functools.cache
def why_no_gpu():
    """Asks the driver, since asking Envoi would turn a broken cuda device into a skip."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return "there is no NVIDIA driver"
    count = ctypes.c_int(0)
    if driver.cuInit(0) != 0 or driver.cuDeviceGetCount(ctypes.byref(count)) != 0 or not count:
        return "the NVIDIA driver finds no GPU"
    return None


def named_devices():
    names = os.environ.get("ENVOI_TEST_DEVICES", "").replace(",", " ").split()
    if unknown := set(names) - set(DEVICES):
        raise pytest.UsageError(f"ENVOI_TEST_DEVICES names {sorted(unknown)}; use {DEVICES}")
    return names


def device_of(item):
    callspec = getattr(item, "callspec", None)
    return callspec.params.get("device") if callspec else None


def pytest_configure(config):
    config.addinivalue_line("markers", "executorch: needs the executorch package")


def pytest_collection_modifyitems(config, items):
    named = named_devices()
    kept, deselected = [], []
    for item in items:
        device = device_of(item)
        (deselected if named and device in DEVICES and device not in named else kept).append(item)
        if device == "cuda" and not named and (reason := why_no_gpu()):
            item.add_marker(pytest.mark.skip(reason=reason))
        if item.get_closest_marker("executorch") and not importlib.util.find_spec("executorch"):
            item.add_marker(pytest.mark.skip(reason="executorch is not installed"))
    config.hook.pytest_deselected(items=deselected)
    items[:] = kept


@pytest.fixture(params=DEVICES)
def device(request):
    """Each device in turn. `@pytest.mark.parametrize("device", ["mlx"])` narrows it."""
    return request.param


@pytest.fixture
def first_choices(monkeypatch):
    """The cuda device's tuner would let the GPU decide which kernel is tested."""
    monkeypatch.setenv("ENVOI_CUDA_CHOICES", "1")
    monkeypatch.setenv("ENVOI_SPECIALIZE", "0")
    torch.manual_seed(0)
