"""Flags that several commands share."""

import argparse


def positive(text: str) -> int:
    """An argparse type."""
    if not (text.isascii() and text.isdigit() and 0 < int(text) < 2**31):
        raise argparse.ArgumentTypeError(f"expected a positive whole number, not {text!r}")
    return int(text)


def add_device_options(parser: argparse.ArgumentParser) -> None:
    """`device` and `threads`, as `envoi.load` takes them."""
    parser.add_argument(
        "--device",
        default="auto",
        choices=("auto", "cpu", "cuda", "mlx"),
        help="where to run (default: the best device here)",
    )
    parser.add_argument(
        "--threads", type=positive, metavar="N", help="threads of the cpu device (default: all)"
    )
