"""torch.compile with frozen weights, channels-last, replayed as a CUDA graph.

A call is the bare replay: it copies no input in and no output out, which flatters this peer.
"""

import torch

from benchmarks.case import Call, Case

DEVICES = ("cuda",)


def prepare(case: Case, mode: str = "default") -> Call:
    from torch._inductor import config

    config.freezing = True
    torch.backends.cudnn.benchmark = True
    torch.compiler.reset()
    module, inputs = case.module().to(memory_format=torch.channels_last), case.inputs()
    compiled = torch.compile(module, mode=mode, dynamic=False, fullgraph=True)

    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            compiled(*inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        output = compiled(*inputs)

    # The graph holds only the addresses of the weights and inputs.
    def call(_alive: object = (compiled, inputs)) -> torch.Tensor:
        graph.replay()
        return output

    return call
