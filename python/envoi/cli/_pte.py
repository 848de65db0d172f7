"""Reads and writes ExecuTorch's .pte files."""

from __future__ import annotations

import collections
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from envoi import _core
from envoi._extras import require
from envoi.cli._description import Description
from envoi.cli._errors import blame
from envoi.cli._files import writing
from envoi.cli._inputs import Port

if TYPE_CHECKING:
    from torch.export import ExportedProgram

#: An attachment is a method of this prefix that returns a string.
_ATTACHMENT = "envoi:"


def is_pte(path: Path) -> bool:
    """Goes by the contents. Whatever is wrong with another file, loading it will tell."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(6)[4:] == b"ET"


@dataclass(frozen=True)
class Delegate:
    backend: str
    #: These are None for another backend than Envoi's.
    device: str | None
    description: Description | None


class Method:
    def __init__(self, plan: Any, blobs: list[Any], named: dict[str, bytes]) -> None:
        from executorch.exir import schema

        from envoi.executorch._specs import read_method, read_specs

        self.name: str = plan.name
        #: ExecuTorch's record of each argument, those that are not tensors included.
        self.arguments = [plan.values[index].val for index in plan.inputs]
        self.inputs = _ports("input_", self.arguments)
        self.results = _ports("", [plan.values[index].val for index in plan.outputs])

        steps = [step.instr_args for chain in plan.chains for step in chain.instructions]
        called = [plan.operators[s.op_index] for s in steps if isinstance(s, schema.KernelCall)]
        #: How often each of ExecuTorch's own kernels is called.
        self.kernels = collections.Counter(f"{op.name}.{op.overload}".rstrip(".") for op in called)

        #: Whether it calls another method of its delegate's program than the first.
        self.is_further_method = False
        self.delegates: list[Delegate] = []
        self.fallbacks: list[dict[str, Any]] = []
        for delegate in plan.delegates:
            if delegate.id != "EnvoiBackend":
                self.delegates.append(Delegate(delegate.id, None, None))
                continue
            device, fallbacks = read_specs(delegate.compile_specs)
            program = _core.Program.from_bytes(bytes(blobs[delegate.processed.index].data), named)
            part = read_method(delegate.compile_specs)
            self.is_further_method = self.is_further_method or part is not None
            description = Description(program)
            description.keep_method(part)
            self.delegates.append(Delegate(delegate.id, device, description))
            self.fallbacks += [fallback for fallback in fallbacks if fallback not in self.fallbacks]


class Pte:
    def __init__(self, path: Path) -> None:
        require("executorch")
        import numpy as np
        from executorch.exir._serialize._program import deserialize_pte_binary

        from envoi.executorch._checked import require_whole

        self.contents = path.read_bytes()
        require_whole(np.frombuffer(self.contents, np.uint8))
        self.methods: list[Method] = []
        self.attachments: dict[str, bytes] = {}
        with blame(f"'{path}' is damaged"):
            file = deserialize_pte_binary(self.contents)
            program, self.named = file.program, _named_data(file.named_data)
            for plan in program.execution_plan:
                if plan.name.startswith(_ATTACHMENT):
                    text = plan.values[plan.outputs[0]].val.string_val
                    self.attachments[plan.name.removeprefix(_ATTACHMENT)] = text.encode()
                else:
                    self.methods.append(Method(plan, program.backend_delegate_data, self.named))
        # ExecuTorch sorts them by name, which would make Whisper's `decode` the default.
        self.methods.sort(key=lambda method: method.is_further_method)

    def check_named_weights(self) -> None:
        from envoi.executorch._named_data import is_intact

        if not all(is_intact(key, data) for key, data in self.named.items()):
            raise _core.FormatError("the program is damaged: a weight does not match its checksum")


def _named_data(store: Any) -> dict[str, bytes]:
    entries = {} if store is None else store.pte_data
    return {key: bytes(store.buffers[entry.buffer_index]) for key, entry in entries.items()}


def write_pte(exported: ExportedProgram, attachments: Mapping[str, str], path: Path) -> list[Any]:
    """Returns the nodes that are left to ExecuTorch."""
    from executorch.exir import to_edge_transform_and_lower

    from envoi.executorch import EnvoiPartitioner, FallbackWarning

    partitioner = EnvoiPartitioner()
    constants = {_ATTACHMENT + name: text for name, text in attachments.items()}
    with blame("ExecuTorch cannot lower the model"), warnings.catch_warnings():
        warnings.simplefilter("ignore", FallbackWarning)
        program = to_edge_transform_and_lower(
            exported, partitioner=[partitioner], constant_methods=constants or None
        ).to_executorch()
    with writing(path) as draft, draft.open("wb") as file:
        program.write_to_file(file)
    return partitioner.fallbacks


def _ports(prefix: str, values: list[Any]) -> list[Port]:
    """Of the tensors. A .pte keeps only the bounds of a tensor that has any dynamic size."""
    from executorch.exir import schema
    from executorch.exir.tensor import get_scalar_type

    ports = []
    for position, value in enumerate(values):
        if isinstance(value, schema.Tensor):
            is_static = value.shape_dynamism == schema.TensorShapeDynamism.STATIC
            shape = [size if is_static else f"<={size}" for size in value.sizes]
            dtype = str(get_scalar_type(value.scalar_type)).removeprefix("torch.")
            ports.append(Port(f"{prefix}{position}", dtype, shape))
    return ports
