"""Gives the methods of `Array` the functions that do their work."""

from types import ModuleType

from envoi.array_api import _copying, _exchange, _indexing
from envoi.array_api._array import functions, implementation


def bind_methods(namespace: ModuleType) -> None:
    functions.update({name: value for name, value in vars(namespace).items() if callable(value)})
    implementation.namespace = namespace
    implementation.get_item = _indexing.get_item
    implementation.set_item = _indexing.set_item
    implementation.copy = _copying.copy
    implementation.write = _copying.write
    implementation.write_at = _copying.write_at
    implementation.to_numpy = _exchange.to_numpy
    implementation.to_dlpack = _exchange.to_dlpack
    implementation.dlpack_device = _exchange.dlpack_device
    implementation.to_text = _exchange.to_text
    implementation.to_pickle = _exchange.to_pickle
