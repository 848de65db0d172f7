"""Exports a PyTorch model to a .envoi or a .pte file."""

import argparse
import dataclasses
import sys
from pathlib import Path
from typing import Any

from envoi._extras import require
from envoi.cli._errors import SUCCESS, CommandError
from envoi.cli._files import require_target
from envoi.cli._options import positive, refuse_flags
from envoi.cli._output import print_result, spell_bytes, warn, working
from envoi.cli._pte import write_pte
from envoi.cli._sources import Source, add_source_options, find_source, trace


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source_options(parser)
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        metavar="FILE",
        help="ending in .envoi or .pte (default: the source's name and .envoi)",
    )
    language = parser.add_argument_group("for a language or speech model")
    language.add_argument("--quantize", choices=("int8", "int4"), help="store the weights so")
    language.add_argument(
        "--cache-length", type=positive, metavar="N", help="the most tokens in a conversation"
    )
    language.add_argument(
        "--llm-runner",
        action="store_true",
        default=None,
        help="write a .pte for ExecuTorch's TextLLMRunner and optimum-executorch",
    )


def run(arguments: argparse.Namespace) -> int:
    name = Path(arguments.source).resolve().name.removesuffix(".pt2")
    output: Path = arguments.output or Path(f"{name}.envoi")
    require_target(output, (".envoi", ".pte"))
    if output.exists() and Path(arguments.source).exists() and output.samefile(arguments.source):
        raise CommandError(f"'{output}' is the source itself")
    if _is_pte(output):
        require("executorch")

    with working(f"Exporting {arguments.source}"):
        source = find_source(arguments.source)
        export = _export_language if source.kind == "language" else _export_traced
        fallbacks = export(source, arguments, output)
    for fallback in fallbacks:
        warn(f"ExecuTorch's CPU kernels will run {fallback}")
    size = output.stat().st_size
    records = [dataclasses.asdict(fallback) for fallback in fallbacks]
    report = {"output": str(output), "bytes": size, "fallbacks": records}
    print_result(arguments, report, [f"Wrote {output} ({spell_bytes(size)})"])
    return SUCCESS


def _is_pte(output: Path) -> bool:
    return output.suffix.lower() == ".pte"


def _export_traced(source: Source, arguments: argparse.Namespace, output: Path) -> list[Any]:
    from envoi._lowering.program import lower

    refuse_flags(
        arguments, ["quantize", "cache_length", "llm_runner"], "a model that does not generate text"
    )
    traced = trace(source, arguments)
    attachments = traced.task.to_attachments() if traced.task else {}
    if _is_pte(output):
        return write_pte(traced.exported, attachments, output)
    stored = {name: text.encode() for name, text in attachments.items()}
    lower({"forward": traced.exported}, stored).save(output)
    return []


def _export_language(source: Source, arguments: argparse.Namespace, output: Path) -> list[Any]:
    import transformers

    from envoi import language

    refuse_flags(arguments, ["batch", "length", "image_size"], "a model that generates text")
    if not sys.stderr.isatty():
        transformers.utils.logging.disable_progress_bar()
    language.export(
        source.name,
        output,
        quantize=arguments.quantize,
        dtype=arguments.dtype or "float32",
        cache_length=arguments.cache_length,
        llm_runner=bool(arguments.llm_runner),
    )
    return []
