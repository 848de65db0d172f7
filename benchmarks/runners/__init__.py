"""The ways to run a model, a module for each. Adding a module adds a peer.

A module has `DEVICES`, the devices on which it is Envoi's peer, and `prepare(case) -> Call`. It
imports its library inside `prepare`, which runs in the runner's own process with gradients off.
"""

import importlib
import pkgutil


def names(device: str) -> list[str]:
    """The runners for a device."""
    found = [module.name for module in pkgutil.iter_modules(__path__)]
    return [
        name for name in found if device in importlib.import_module(f"{__name__}.{name}").DEVICES
    ]
