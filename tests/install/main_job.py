"""Exports a model, and runs it as a .envoi file and as a .pte, with the installed Envoi."""

import sys

import torch
from executorch.exir import to_edge_transform_and_lower
from executorch.runtime import Runtime

import envoi
from envoi.executorch import EnvoiPartitioner
from envoi.executorch._runtime import take_delegate_calls

assert envoi.__file__.startswith(sys.prefix), envoi.__file__

layers = [torch.nn.Conv2d(3, 4, 3), torch.nn.ReLU(), torch.nn.Flatten(), torch.nn.Linear(64, 5)]
module = torch.nn.Sequential(*layers).eval()
exported = torch.export.export(module, (torch.zeros(2, 3, 6, 6),))
envoi.export(exported).save("model.envoi")
image = torch.randn(2, 3, 6, 6)

for device in sys.argv[1:]:
    model = envoi.load("model.envoi", device)
    assert model.device == device
    torch.testing.assert_close(model(image), module(image))

    edge = to_edge_transform_and_lower(exported, partitioner=[EnvoiPartitioner(device=device)])
    edge.to_executorch().save("model.pte")
    program = Runtime.get().load_program("model.pte")
    (result,) = program.load_method("forward").execute([image])
    assert take_delegate_calls() == {device: 1}
    torch.testing.assert_close(result, module(image))
