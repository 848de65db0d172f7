"""Bad input, missing devices and damaged files each give an error that names the cause."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import envoi

GOOD = torch.zeros(2, 3, 6, 6)
WRONG_INPUTS = {
    "shape": ([torch.zeros(2, 3, 6, 7)], r"'image'.*6.*7"),
    "rank": ([GOOD[0]], r"'image'.*2, 3, 6, 6.*\[3, 6, 6\]"),
    "dtype": ([GOOD.half()], r"'image'.*float32.*float16"),
    "numpy_default_dtype": ([np.zeros(GOOD.shape)], r"'image'.*float32.*float64"),
    "unknown_dtype": ([GOOD.to(torch.float8_e5m2)], r"'image'"),
    "text": ([np.array(["a"])], r"'image' must be float32, but is <U1"),
    "too_few": ([], r"takes 1 input \('image'\), but got 0"),
    "too_many": ([GOOD, GOOD], r"takes 1 input \('image'\), but got 2"),
    "list": ([GOOD.tolist()], r"'image' must be a torch, NumPy or DLPack array.*list"),
    "none": ([None], r"'image' must be .*NoneType"),
    "sparse": ([GOOD.to_sparse()], r"'image' must be a dense tensor"),
    "meta": ([GOOD.to("meta")], r"'image'"),
}


@pytest.mark.parametrize("fault", WRONG_INPUTS)
def test_wrong_input(device, stem, stem_program, image, fault):
    model = envoi.load(stem_program, device)
    inputs, message = WRONG_INPUTS[fault]
    with pytest.raises(envoi.InputError, match=message):
        model(*inputs)
    assert_close(model(image), stem(image))


def test_a_dynamic_size_out_of_bounds(device, export_function):
    length = torch.export.Dim("length", max=8)
    program = export_function(lambda x: x + 1, torch.zeros(4), dynamic_shapes=({0: length},))
    with pytest.raises(envoi.InputError, match=r"(?=.*\b8\b)(?=.*\b9\b)"):
        envoi.load(program, device)(torch.zeros(9))


def test_an_unknown_device(stem_program):
    with pytest.raises(envoi.DeviceError, match=r"'tpu'.*cpu"):
        envoi.load(stem_program, "tpu")


def test_envoi_device_says_what_auto_means(device, stem_program, monkeypatch):
    assert device in envoi.devices()
    monkeypatch.setenv("ENVOI_DEVICE", device)
    assert envoi.load(stem_program).device == device


def test_wrong_options(stem_program):
    with pytest.raises(TypeError, match="a Program or a path, not bytes"):
        envoi.load(b"model")
    with pytest.raises(ValueError, match="threads"):
        envoi.load(stem_program, threads=0)


TRY_DEVICE = """
import sys
import envoi
print(envoi.devices())
try:
    envoi.load("stem.envoi", device=sys.argv[1])
except envoi.DeviceError as error:
    print(error)
"""


def try_device(name, program, folder, **environment):
    """The devices and the error, as another process sees them."""
    program.save(folder / "stem.envoi")
    variables = os.environ | {"PYTHONPATH": str(Path(envoi.__file__).parent.parent)} | environment
    command = [sys.executable, "-c", TRY_DEVICE, name]
    return subprocess.check_output(command, cwd=folder, env=variables, text=True).splitlines()


def test_a_missing_gpu_costs_only_cuda(stem_program, tmp_path):
    devices, error = try_device("cuda", stem_program, tmp_path, CUDA_VISIBLE_DEVICES="")
    assert "cpu" in devices
    assert "cuda" not in devices
    assert error.startswith("the cuda device is not available: ")


@pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's library search")
@pytest.mark.parametrize("device", ["mlx"])
def test_a_broken_mlx_costs_only_mlx(device, stem_program, tmp_path):
    # Any other library under MLX's name lacks its symbols, as another version of MLX would.
    shutil.copy(np.linalg._umath_linalg.__file__, tmp_path / "libmlx.so")
    (tmp_path / "mlx.py").touch()
    devices, error = try_device(device, stem_program, tmp_path, LD_LIBRARY_PATH=str(tmp_path))
    assert "cpu" in devices
    assert "mlx" not in devices
    assert "envoi[mlx]" in error


def test_a_missing_file(tmp_path):
    with pytest.raises(envoi.FormatError, match=r"absent\.envoi.*No such file"):
        envoi.load(tmp_path / "absent.envoi")


def test_a_truncated_file(stem_program, tmp_path):
    path = tmp_path / "stem.envoi"
    stem_program.save(path)
    whole = path.read_bytes()
    for length in (0, 7, *range(40, len(whole), 97), len(whole) - 1):
        path.write_bytes(whole[:length])
        with pytest.raises(envoi.FormatError, match=r"stem\.envoi.*(truncated|not a)"):
            envoi.load(path)
