"""Envoi as an ExecuTorch delegate. Importing this registers EnvoiBackend with the runtime."""

from envoi.executorch._backend import EnvoiBackend
from envoi.executorch._partitioner import EnvoiPartitioner, FallbackWarning
from envoi.executorch._runtime import register

__all__ = ["EnvoiBackend", "EnvoiPartitioner", "FallbackWarning"]

register()
