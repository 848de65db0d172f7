"""Runs an exported program on a device, by itself or through a .pte."""

import io
import os

import torch
from torch.utils import _pytree as pytree

import envoi


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


class Stateful(torch.nn.Module):
    """A module with these buffers, whose forward is `function(module, *inputs)`."""

    def __init__(self, function, **buffers):
        super().__init__()
        self.function = function
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def export(function, *inputs, dynamic=None):
    """An ExportedProgram of a function or a module. `dynamic` has an entry for each input."""
    return torch.export.export(Function(function), inputs, dynamic_shapes=dynamic and (dynamic,))


def saved_and_loaded(exported):
    file = io.BytesIO()
    torch.export.save(exported, file)
    file.seek(0)
    return torch.export.load(file)


def load(program, device, **options):
    if not isinstance(program, envoi.Program):
        program = envoi.export(program)
    model = envoi.load(program, device=device, **options)
    assert model.device == device
    return model


def planned_capability():
    """That of the GPU which the cuda device plans for."""
    if os.environ.get("ENVOI_CUDA_PORTABLE") == "1":
        return 8, 0
    named = os.environ.get("ENVOI_CUDA_PLAN_FOR")
    return tuple(map(int, named.split("."))) if named else torch.cuda.get_device_capability()


def has_wgmma():
    return planned_capability() == (9, 0)


def copies(inputs):
    return pytree.tree_map_only(torch.Tensor, torch.clone, inputs)


def assert_matches(actual, expected, *, exact=False):
    """Within PyTorch's own tolerance for the dtype. Dtypes and shapes must be equal."""
    tolerance = {"rtol": 0, "atol": 0} if exact else {}
    actual, expected = pytree.tree_leaves(actual), pytree.tree_leaves(expected)
    torch.testing.assert_close(actual, expected, equal_nan=True, **tolerance)


def save_with_external_weights(exported, path, file_of):
    """`file_of` gives the name of the .ptd for a weight's name, or None. Those go beside `path`."""
    from executorch.exir import to_edge_transform_and_lower
    from executorch.exir.passes.external_constants_pass import (
        delegate_external_constants_pass_unlifted,
    )

    from envoi.executorch import EnvoiPartitioner

    module = exported.module()
    delegate_external_constants_pass_unlifted(module, lambda node: file_of(node.target))
    tagged = torch.export.export(module, *exported.example_inputs)
    manager = to_edge_transform_and_lower(tagged, partitioner=[EnvoiPartitioner()]).to_executorch()
    path.write_bytes(manager.buffer)
    manager.write_tensor_data_to_file(str(path.parent))


class Pte:
    """A .pte file's contents, made for whichever device ENVOI_DEVICE names when it is loaded."""

    def __init__(self, exported, **options):
        from executorch.exir import to_edge_transform_and_lower

        from envoi.executorch import EnvoiPartitioner

        partitioner = EnvoiPartitioner()
        edge = to_edge_transform_and_lower(exported, partitioner=[partitioner], **options)
        manager = edge.to_executorch()
        self.fallbacks = partitioner.fallbacks
        self.buffer = manager.buffer
        (plan,) = manager.executorch_program.execution_plan
        self.kernels = [operator.name for operator in plan.operators]
        self.delegates = [delegate.id for delegate in plan.delegates]

    def assert_whole(self):
        assert (self.delegates, self.kernels, self.fallbacks) == (["EnvoiBackend"], [], [])

    def load(self, device):
        """A function from flat inputs to flat outputs, which checks where the delegates ran."""
        import pytest
        from executorch.runtime import Runtime

        from envoi.executorch._runtime import take_delegate_calls

        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("ENVOI_DEVICE", device)
            program = Runtime.get().load_program(self.buffer)
            method = program.load_method("forward")

        def run(*inputs, program=program):
            take_delegate_calls()
            outputs = method.execute(inputs)
            assert take_delegate_calls() == {device: len(self.delegates)}
            return copies(list(outputs))

        return run
