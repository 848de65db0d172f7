"""Writes a language model's reply to a prompt.

Sampling flags that are left out take the model's own settings.
"""

import argparse
import codecs
import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from envoi.cli._errors import SUCCESS, CommandError, UsageError
from envoi.cli._options import add_device_options, positive, refuse_flags
from envoi.cli._output import print_result, print_stream


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a .envoi or .pte file from `envoi export`")
    prompt = parser.add_mutually_exclusive_group(required=True)
    prompt.add_argument("--prompt", metavar="TEXT", help="what to reply to")
    prompt.add_argument("--prompt-file", metavar="FILE", help="the same from a file; - is stdin")
    parser.add_argument(
        "--image", action="append", metavar="FILE", help="a picture before the prompt; repeatable"
    )
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--system", metavar="TEXT", help="a system message for the chat template")
    form.add_argument("--raw", action="store_true", help="continue the prompt, with no template")
    parser.add_argument(
        "--allow-control-tokens",
        action="store_true",
        help="let the messages spell tokens such as <|im_end|>, which otherwise stay text",
    )
    parser.add_argument(
        "--max-tokens", type=positive, metavar="N", help="default: until the cache is full"
    )
    parser.add_argument("--temperature", type=float, metavar="T", help="0 is greedy")
    parser.add_argument("--top-k", type=int, metavar="K", help="draw from the K likeliest tokens")
    parser.add_argument(
        "--top-p", type=float, metavar="P", help="draw from the likeliest tokens that add up to P"
    )
    parser.add_argument("--seed", type=int, metavar="N", help="makes sampling repeatable")
    parser.add_argument(
        "--stop", action="append", default=[], metavar="TEXT", help="end before this; repeatable"
    )
    add_device_options(parser)


def run(arguments: argparse.Namespace) -> int:
    from envoi import language

    prompt = _read_prompt(arguments.prompt_file) if arguments.prompt is None else arguments.prompt
    model = language.load(
        arguments.model, arguments.device, arguments.threads, precision=arguments.precision
    )
    if isinstance(model, language.SpeechModel):
        raise UsageError(f"'{arguments.model}' is a speech model; use `envoi transcribe`")
    if isinstance(model, language.TextToTextModel):
        refuse_flags(
            arguments, ["system", "image"], "an encoder-decoder, which has no chat template"
        )
        generate: Callable[..., language.Reply] = functools.partial(model.generate, prompt)
    elif arguments.image:
        if arguments.raw:
            raise UsageError("--image needs the chat template, so leave --raw out")
        history = _with_pictures(prompt, arguments.system, arguments.image)
        generate = functools.partial(
            model.chat, history, allow_control_tokens=arguments.allow_control_tokens
        )
    else:
        conversation = model.conversation(
            system=arguments.system,
            raw=arguments.raw,
            allow_control_tokens=arguments.allow_control_tokens,
        )
        generate = functools.partial(conversation.generate, prompt)
    reply = generate(
        max_tokens=arguments.max_tokens,
        temperature=arguments.temperature,
        top_k=arguments.top_k,
        top_p=arguments.top_p,
        seed=arguments.seed,
        stop=arguments.stop,
    )
    text = print_stream(arguments, reply)
    reason = reply.stop_reason
    print_result(arguments, {"text": text, "stop_reason": reason, "device": model.device}, ())
    if reason == "cache_full":
        note = f"the reply was cut short, since the cache holds {model.cache_length} tokens"
        print(f"envoi generate: {note}", file=sys.stderr)
    return SUCCESS


def _with_pictures(prompt: str, system: str | None, paths: list[str]) -> list[dict[str, Any]]:
    pictures = [{"type": "image", "image": Path(path)} for path in paths]
    question = {"role": "user", "content": [*pictures, {"type": "text", "text": prompt}]}
    return [question] if system is None else [{"role": "system", "content": system}, question]


def _read_prompt(name: str) -> str:
    """The same text whatever the editor: no byte-order mark, carriage return or final newline."""
    data = sys.stdin.buffer.read() if name == "-" else Path(name).read_bytes()
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise CommandError(f"'{name}' is not text in UTF-8: {error}") from error
    return text.replace("\r\n", "\n").removesuffix("\n")
