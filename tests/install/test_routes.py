"""Each way of installing gives a package that does the main job outside the checkout."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import envoi
from envoi._libraries import SUFFIX
from support import cpp_examples
from support.manual import ROOT, blocks_of
from support.running import Pte

pytestmark = pytest.mark.install

EXTRAS = "[export,executorch,mlx]"
DEVICES = ("cpu", "mlx")


def do_the_main_job(environment):
    job = shutil.copy(Path(__file__).with_name("main_job.py"), environment.folder)
    environment.run("python", job, *DEVICES)


def install_block(page):
    (block,) = [block for block in blocks_of(ROOT / page) if block.mark == "install"]
    return block.code


def run_both_examples(folder, *prefixes):
    exported = torch.export.export(cpp_examples.scorer(), (torch.zeros(1, 8),))
    envoi.export(exported).save(folder / "model.envoi")
    (folder / "model.pte").write_bytes(Pte(exported).buffer)
    cpp_examples.build("cpp", folder / "own", *prefixes)
    cpp_examples.build("executorch-cpp", folder / "module", *prefixes)
    for device in DEVICES:
        own = cpp_examples.score(folder / "own/score", folder / "model.envoi", device)
        assert own.stdout.startswith(f"{device}:"), own
        cpp_examples.assert_scores(own.stdout.removeprefix(f"{device}:"))
        module = cpp_examples.score(folder / "module/score_pte", folder / "model.pte", device)
        cpp_examples.assert_scores(module.stdout)


def test_the_wheel(full, wheel, tmp_path):
    full.run("pip", "install", wheel)
    # This is what the error for a missing extra tells the user to run.
    full.run("pip", "install", "--no-index", f"envoi{EXTRAS}")
    do_the_main_job(full)
    run_both_examples(tmp_path, full.package)


def test_the_sdist(full, sdist):
    full.run("pip", "install", f"{sdist}{EXTRAS}")
    do_the_main_job(full)


def test_a_git_url(full, repository):
    printed = full.run("pip", "install", "-v", f"envoi{EXTRAS} @ git+{repository.as_uri()}")
    # Not that of the environment, which pip may be about to replace.
    assert re.search(r"ExecuTorch runtime found at \S*/packages/\w{32}/", printed)
    do_the_main_job(full)


def test_the_readme(full, checkout):
    full.run("bash", "-ec", install_block("README.md"), folder=checkout)
    shutil.rmtree(checkout)
    for block in blocks_of(ROOT / "README.md"):
        if block.is_runnable and not block.mark:
            full.run("python" if block.language == "python" else "bash", "-c", block.code)


def test_a_part_that_cannot_be_built_fails_the_build(new_environment, checkout):
    new_environment.add("scikit-build-core", "nanobind", "cmake", "ninja")
    command = ["pip", "install", "--no-build-isolation", "--no-deps", checkout]
    printed = new_environment.run(*command, status=1, PIP_NO_INDEX="1", PIP_FIND_LINKS="")
    assert "ENVOI_EXECUTORCH=OFF" in printed


def test_cmake(new_environment, checkout, tmp_path):
    import executorch

    # CMake, MLX and ExecuTorch are those of the development environment.
    tools = f"{Path(sys.executable).parent}:{new_environment.variables['PATH']}"
    variables = {"HOME": str(tmp_path), "PATH": tools, "VIRTUAL_ENV": sys.prefix}
    script = "cmake -S . -B build -DENVOI_WERROR=ON\n" + install_block("docs/cpp.md")
    new_environment.run("bash", "-ec", script, folder=checkout, **variables)
    shutil.rmtree(checkout)
    prefix = (tmp_path / ".local").rename(tmp_path / "moved")

    files = {path.relative_to(prefix) for path in prefix.rglob("*") if path.is_file()}
    headers = {path.relative_to(ROOT) for path in ROOT.glob("include/envoi/*")}
    libraries = {f"libenvoi{part}{SUFFIX}" for part in ("", "_cpu", "_mlx", "_executorch")}
    others = {path.name for path in files - headers if path.suffix != ".cmake"}
    assert headers <= files
    assert others - {"libenvoi_cuda.so"} == {"envoi-run", *libraries}

    run_both_examples(tmp_path, prefix, *executorch.__path__)
    subprocess.run([prefix / "bin/envoi-run", "--help"], env={}, check=True)
