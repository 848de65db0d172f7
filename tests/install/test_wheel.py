"""What the wheel holds, and what it does without its extras or with the wrong ones."""

import json
import sys
import tarfile
import zipfile
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest
import torch

import envoi
from envoi._libraries import SUFFIX
from support import cpp_examples
from support.manual import ROOT

pytestmark = pytest.mark.install

RUN = """
import envoi, numpy
model = envoi.load("model.envoi", "cpu")
print(*model(numpy.load("row.npy"))[0])
"""

TRY = """
import sys, envoi
try:
    exec(sys.argv[1])
except envoi.Error as error:
    sys.exit(str(error))
"""

FIND_CUDA = """
import ctypes, envoi
envoi.devices()
ctypes.CDLL(envoi.__path__[0] + "/libenvoi_cuda.so", ctypes.RTLD_GLOBAL)
probe = ctypes.CDLL("./probe.so")
probe.print_folder(b"libnvrtc.so.13", b"nvrtcCompileProgram")
probe.print_folder(b"libcublasLt.so.13", b"cublasLtMatmul")
probe.print_folder(b"libcudnn.so.9", b"cudnnConvolutionForward")
"""


@pytest.fixture
def ready(base):
    """The base environment, with a model and an input in its folder."""
    envoi.export(cpp_examples.scorer(), (torch.zeros(1, 8),)).save(base.folder / "model.envoi")
    np.save(base.folder / "row.npy", np.float32([cpp_examples.ROW]))
    return base


def test_the_wheel_holds_only_what_is_public(wheel, workspace):
    with zipfile.ZipFile(wheel) as archive:
        names = [name for name in archive.namelist() if name.startswith("envoi/")]
        contents = {name.removeprefix("envoi/"): archive.read(name) for name in names}
    rest = {n for n in contents if not n.endswith((".py", ".cmake")) and not n.startswith("_core.")}
    parts = ["", "_cpu", "_mlx", "_executorch"] + ["_cuda"] * (sys.platform == "linux")
    assert rest == {
        "py.typed",
        "bin/envoi-run",
        *(f"libenvoi{part}{SUFFIX}" for part in parts),
        *(str(path.relative_to(ROOT)) for path in ROOT.glob("include/envoi/*")),
    }
    for folder in (workspace, sys.prefix):
        assert [name for name, data in contents.items() if str(folder).encode() in data] == []
    assert wheel.stat().st_size < 5e6


def test_the_wheel_carries_the_licences_of_what_it_compiled_in(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = {Path(name).name for name in archive.namelist() if ".dist-info/licenses/" in name}
    assert names >= {"LICENSE", "flatbuffers", "highway", "nanobind", "robin_map", "xxhash"}


def test_the_sdist_holds_no_build_products(sdist):
    with tarfile.open(sdist) as archive:
        assert [name for name in archive.getnames() if name.endswith((SUFFIX, ".pyc"))] == []


def test_the_base_package_is_small_and_runs_a_model(ready):
    installed = {p["name"] for p in json.loads(ready.run("pip", "list", "--format=json"))}
    tools = {"packaging", "pip", "setuptools", "wheel"}
    assert installed - tools == {"envoi", "ml_dtypes", "numpy", "pillow", "safetensors", "tqdm"}
    cpp_examples.assert_scores(ready.python(RUN))
    assert "cpu" in ready.run("envoi", "devices")
    ready.run(ready.package / "bin/envoi-run", "model.envoi", "row.npy", "-o", ".")
    cpp_examples.assert_scores(" ".join(map(str, np.load(ready.folder / "0.npy")[0])))


def test_a_missing_extra_says_what_to_install(ready):
    for extra, statement in {
        "export": "envoi.export(None)",
        "executorch": "import envoi.executorch",
        "language": "import envoi.language._text as text; text.require('language')",
        "mlx": "envoi.load('model.envoi', 'mlx')",
    }.items():
        assert f"pip install 'envoi[{extra}]'" in ready.python(TRY, statement, status=1)


def test_a_mismatched_version_says_what_to_install(ready):
    ready.add("--no-deps", "executorch==1.4.*")
    message = ready.python(TRY, "import envoi.executorch", status=1)
    assert "needs executorch 1.5.1, but found 1.4" in message
    assert "pip install 'envoi[executorch]'" in message

    ready.add("mlx[cpu]==0.31.*")
    message = ready.python(TRY, "envoi.load('model.envoi', 'mlx')", status=1)
    assert "pip install 'envoi[mlx]'" in message
    cpp_examples.assert_scores(ready.python(RUN))


def test_a_type_checker_sees_the_types(base):
    code = "import envoi; count: int = envoi.load('model.envoi').device"
    mypy = [sys.executable, "-m", "mypy", "--python-executable", base.prefix / "bin/python"]
    assert 'expression has type "str"' in base.run(*mypy, "-c", code, status=1)


@pytest.mark.skipif(sys.platform != "linux", reason="the cuda device needs Linux")
def test_the_cuda_extra_is_found_and_loads(base, wheel):
    probe = Path(__file__).with_name("cuda_libraries.cpp")
    base.run("c++", "-std=c++20", "-shared", "-fPIC", f"-I{ROOT / 'src'}", probe, "-oprobe.so")

    def assert_found_in(packages, **variables):
        folders = [Path(line).resolve() for line in base.python(FIND_CUDA, **variables).split()]
        assert folders == [packages / "nvidia" / name / "lib" for name in ("cu13", "cu13", "cudnn")]

    # The constraints keep to the versions that torch has put in uv's cache.
    constraints = base.folder / "constraints.txt"
    names = ("nvidia-cublas", "nvidia-cuda-nvrtc", "nvidia-cudnn-cu13")
    constraints.write_text("".join(f"{name}=={version(name)}\n" for name in names))
    base.add(f"{wheel}[cuda]", "--constraints", constraints)
    assert_found_in(base.package.parent)

    elsewhere = base.folder / "elsewhere"
    elsewhere.mkdir()
    (base.package.parent / "nvidia").rename(elsewhere / "nvidia")
    assert_found_in(elsewhere, PYTHONPATH=str(elsewhere))
