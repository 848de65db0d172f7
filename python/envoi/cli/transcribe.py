"""Writes down the speech in an audio file of any length."""

import argparse
import sys

from envoi.cli._errors import SUCCESS, UsageError
from envoi.cli._options import add_device_options
from envoi.cli._output import print_result, print_stream


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="Whisper, as a .envoi or .pte file from `envoi export`")
    parser.add_argument(
        "audio", help="a file that FFmpeg reads, such as WAV, MP3 or m4a; - is stdin"
    )
    parser.add_argument(
        "--language", metavar="CODE", help="such as de (default: the model's own, or detected)"
    )
    add_device_options(parser)


def run(arguments: argparse.Namespace) -> int:
    from envoi import language

    model = language.load(
        arguments.model, arguments.device, arguments.threads, precision=arguments.precision
    )
    if not isinstance(model, language.SpeechModel):
        raise UsageError(f"'{arguments.model}' is a language model; use `envoi generate`")
    audio = sys.stdin.buffer if arguments.audio == "-" else arguments.audio
    text = print_stream(arguments, model.transcribe(audio, language=arguments.language))
    print_result(arguments, {"text": text, "device": model.device}, ())
    return SUCCESS
