"""Lists the devices that work on this machine, best first."""

import argparse

import envoi
from envoi.cli._errors import SUCCESS
from envoi.cli._output import print_result


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none of its own."""


def run(arguments: argparse.Namespace) -> int:
    names = envoi.devices()
    print_result(arguments, {"devices": names}, names)
    return SUCCESS
