"""Envoi as an ExecuTorch delegate. Importing this registers EnvoiBackend with the runtime."""

# ruff: noqa: E402

from envoi._extras import require as _require

_require("executorch")

from envoi.executorch._backend import EnvoiBackend
from envoi.executorch._partitioner import EnvoiPartitioner, FallbackWarning
from envoi.executorch._quantizer import EnvoiQuantizer
from envoi.executorch._runtime import register

__all__ = ["EnvoiBackend", "EnvoiPartitioner", "EnvoiQuantizer", "FallbackWarning"]

register()
