"""ExecuTorch's Inspector, which maps the events of an ETDump to the nodes of an ETRecord."""

import pytest
import torch
from torch import nn

from support.running import assert_matches

pytestmark = pytest.mark.executorch


class Network(nn.Module):
    """Each part is rewritten by another pass."""

    def __init__(self):
        super().__init__()
        self.first, self.norm, self.second = (
            nn.Conv2d(3, 8, 3),
            nn.BatchNorm2d(8),
            nn.Conv2d(8, 8, 1),
        )
        self.gate, self.up = nn.Linear(32, 16), nn.Linear(32, 16)

    def forward(self, x):
        x = self.second(self.norm(self.first(x)).relu()).flatten(1)
        x = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)
        gate = self.gate(x)
        x = gate * gate.sigmoid() - self.up(x)
        return x.cumsum(1)


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    from executorch.exir import to_edge_transform_and_lower

    from envoi.executorch import EnvoiPartitioner

    torch.manual_seed(0)
    module, x = Network().eval().requires_grad_(False), torch.randn(2, 3, 4, 4)
    manager = to_edge_transform_and_lower(
        torch.export.export(module, (x,)), partitioner=[EnvoiPartitioner()], generate_etrecord=True
    ).to_executorch()
    record = tmp_path_factory.mktemp("inspector") / "etrecord.bin"
    manager.get_etrecord().save(record)
    return manager.buffer, record, x, module(x)


def test_each_kernel_is_mapped_to_its_nodes(recorded, device, tmp_path, monkeypatch):
    from executorch.devtools import Inspector
    from executorch.runtime import Runtime

    contents, record, x, expected = recorded
    monkeypatch.setenv("ENVOI_DEVICE", device)
    program = Runtime.get().load_program(contents, enable_etdump=True)
    assert_matches(program.load_method("forward").execute([x]), expected)
    program.write_etdump_result_to_file(str(tmp_path / "etdump"), str(tmp_path / "debug"))
    events = Inspector(str(tmp_path / "etdump"), etrecord=str(record)).event_blocks[-1].events

    # The events of each kernel, by its position, and the operators that they are mapped to.
    kernels = {}
    for event in events:
        if event.is_delegated_op and event.debug_handles:
            kernels.setdefault(event.name.partition(":")[0], []).append(event)

    def operators(word):
        found = (kernel for kernel in kernels.values() if word in kernel[0].name)
        return [[event.op_types[0].split(".")[1] for event in kernel] for kernel in found]

    norm = "_native_batch_norm_legit_no_training"
    # MLX's operators are timed one by one.
    first = ["conv2d", norm] if device == "mlx" else ["conv2d", norm, "relu"]
    assert operators("convolution") == [first, ["conv2d"]]
    assert sorted(operators("rms_norm")[0]) == ["add", "mean", "mul", "pow", "rsqrt"]
    assert {"sigmoid", "mul"} <= set(operators("silu")[0])
    assert [kernel[0] for kernel in operators("scan")] == ["cumsum"]

    everything = [event for kernel in kernels.values() for event in kernel]
    modules = {
        path
        for event in everything
        for stack in event.module_hierarchy.values()
        for path, _ in stack.values()
    }
    assert modules == {"", "first", "norm", "second", "gate", "up"}
    assert all(event.perf_data.max == 0 for kernel in kernels.values() for event in kernel[1:])
