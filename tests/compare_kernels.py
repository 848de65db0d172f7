"""Prints the plans and generated kernels of a fixed set of models, or how they differ from those of
another commit. It needs no GPU, so it checks a refactor of the passes, fusion or the cuda device.
"""

import argparse
import difflib
import subprocess
import sys
from pathlib import Path

import torch
import transformers

import envoi
import envoi.language
from benchmarks import models
from benchmarks.sizes import traffic

TOOL = "envoi_print_kernels"
FIXED = [*((name, 1) for name in models.NAMES), ("resnet50", 16), ("minilm", 64)]
#: The values that a file's dynamic sizes get.
SIZES = {"fixed": [1], "dynamic": [200], "language": [1, 24]}


def export_fixed(name, batch, dtype, path):
    module, inputs = models.convert(*models.build(name, batch), "cpu", dtype)
    envoi.export(module, inputs).save(path)


def export_dynamic(name, path):
    work = traffic.build(name)
    example = work.make_inputs(work.usual)
    module, inputs = models.convert(work.module, example, "cpu", torch.bfloat16)
    envoi.export(module, inputs, dynamic_shapes=work.dynamic_shapes).save(path)


def export_language(quantize, path):
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 9, "num_key_value_heads": 3}
    config = transformers.LlamaConfig(vocab_size=4096, **sizes, **heads)
    module = transformers.LlamaForCausalLM(config).eval()
    envoi.language.export(module, path, quantize=quantize, dtype="bfloat16", cache_length=2048)


def export_missing(folder):
    exports = {f"fixed-{n}-{b}": (export_fixed, n, b, torch.bfloat16) for n, b in FIXED}
    for name in ("minilm", "mobilenetv2"):
        exports[f"fixed-{name}-float32"] = export_fixed, name, 1, torch.float32
    for name in ("minilm", "resnet50", "segformer"):
        exports[f"dynamic-{name}"] = export_dynamic, name
    for quantize in (None, "int4"):
        exports[f"language-{quantize or 'bfloat16'}"] = export_language, quantize
    folder.mkdir(parents=True, exist_ok=True)
    paths = [folder / f"{name}.envoi" for name in exports]
    for path, (export, *options) in zip(paths, exports.values(), strict=True):
        if not path.exists():
            export(*options, path)
    return paths


def build_commit(commit, folder):
    """Gives its build folder."""
    name = subprocess.check_output(["git", "rev-parse", commit], text=True).strip()
    source = folder / name
    if not source.exists():
        archive = subprocess.check_output(["git", "archive", f"--prefix={name}/", name])
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    options = ["-DENVOI_TESTS=ON", "-DENVOI_MLX=OFF", "-DENVOI_EXECUTORCH=OFF", "-GNinja"]
    for command in (
        ["-S", source, "-B", source / "build", f"-DPython_EXECUTABLE={sys.executable}", *options],
        ["--build", source / "build", "--target", TOOL],
    ):
        subprocess.run(["cmake", *command], check=True, stdout=sys.stderr)
    return source / "build"


def listing(build, paths, *options):
    lines = []
    for path in paths:
        for size in SIZES[path.stem.partition("-")[0]]:
            command = [build / "tests/cpp/cuda" / TOOL, path, str(size), *options]
            lines.append(f"### {path.stem} at {size}\n")
            lines += subprocess.check_output(command, text=True).splitlines(keepends=True)
    return lines


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="the build folder of this checkout")
    parser.add_argument("--against", metavar="COMMIT", help="print only the differences from it")
    parser.add_argument("--compile", action="store_true", help="also compile each kernel")
    arguments = parser.parse_args()
    folder = arguments.build / "kernels"
    paths = export_missing(folder)
    lines = listing(arguments.build, paths, *(["--compile"] if arguments.compile else []))
    if arguments.against:
        theirs = listing(build_commit(arguments.against, folder), paths)
        lines = list(difflib.unified_diff(theirs, lines, arguments.against, "this checkout"))
    sys.stdout.writelines(lines)
    return 1 if arguments.against and lines else 0


if __name__ == "__main__":
    sys.exit(main())
