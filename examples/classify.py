"""Exports a pretrained classifier to a .pte, and labels a photograph in ExecuTorch's runtime."""

import argparse
import collections
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import timm
import torch
from executorch.exir import to_edge_transform_and_lower
from executorch.runtime import Runtime
from PIL import Image
from sklearn.datasets import load_sample_image

from envoi.executorch import EnvoiPartitioner
from envoi.executorch._runtime import take_delegate_calls

#: The first that can be downloaded is used.
MODELS = ("mobilenetv2_100.ra_in1k", "resnet18.a1_in1k")
SAMPLE_CREDIT = "scikit-learn's china.jpg, by danielbuechele on Flickr, CC BY 2.0"
TIMED_CALLS = 30


def download_classifier(names: list[str]) -> torch.nn.Module:
    for name in names:
        try:
            module = timm.create_model(name, pretrained=True)
        except (OSError, RuntimeError) as error:
            print(f"timm/{name} could not be downloaded ({type(error).__name__}).")
            continue
        print(f"Model:      timm/{name}")
        return module.eval().requires_grad_(False)
    sys.exit("No model could be downloaded from the Hugging Face Hub.")


def read_photograph(path: Path | None, module: torch.nn.Module) -> torch.Tensor:
    print(f"Photograph: {path or SAMPLE_CREDIT}")
    image = Image.open(path) if path else Image.fromarray(load_sample_image("china.jpg"))
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(module))
    return transform(image.convert("RGB")).unsqueeze(0)


def count_operators(graph: torch.fx.Graph) -> collections.Counter[str]:
    targets = [node.target for node in graph.nodes if node.op == "call_function"]
    return collections.Counter(t.__name__ for t in targets if hasattr(t, "_schema"))


def export_pte(module: torch.nn.Module, image: torch.Tensor, device: str, path: Path) -> None:
    exported = torch.export.export(module, (image,))
    edge = to_edge_transform_and_lower(exported, partitioner=[EnvoiPartitioner(device=device)])

    top = edge.exported_program().graph_module
    parts = [getattr(top, node.target) for node in top.graph.find_nodes(op="get_attr")]
    counts = [count_operators(part.original_module.graph) for part in parts]
    delegated = sum(counts, collections.Counter())
    left = count_operators(top.graph)
    print(f"Delegated:  {delegated.total()} operators, with {left.total()} left to ExecuTorch")
    for name, count in delegated.most_common():
        print(f"  {count:5}  {name}")

    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(edge.to_executorch().buffer)
    print(f"Saved:      {path} ({path.stat().st_size / 1e6:.1f} MB)")


def median_ms(call: Callable[[], object]) -> float:
    times = []
    for _ in range(TIMED_CALLS):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photograph", nargs="?", type=Path)
    parser.add_argument("--model", help="an ImageNet-1k model of timm")
    parser.add_argument("--device", default="auto", choices=("auto", "cpu", "cuda", "mlx"))
    parser.add_argument("--output", type=Path, default=Path("build/classifier.pte"))
    arguments = parser.parse_args()

    module = download_classifier([arguments.model] if arguments.model else list(MODELS))
    image = read_photograph(arguments.photograph, module)
    export_pte(module, image, arguments.device, arguments.output)

    method = Runtime.get().load_program(arguments.output).load_method("forward")
    (logits,) = method.execute([image])
    for device, calls in take_delegate_calls().items():
        print(f"Device:     {device}, in {calls} delegate call{'s' * (calls != 1)}")

    print("Labels:")
    labels = timm.data.ImageNetInfo()
    for probability, index in zip(*logits[0].softmax(0).topk(5), strict=True):
        print(f"  {probability:5.1%}  {labels.index_to_description(int(index))}")

    with torch.inference_mode():
        expected = module(image)
        ours, theirs = median_ms(lambda: method.execute([image])), median_ms(lambda: module(image))
    error = (logits - expected).norm() / expected.norm()
    print(f"Time:       Envoi {ours:.1f} ms, eager PyTorch on the CPU {theirs:.1f} ms")
    print(f"Difference: {error:.1e} of the norm of PyTorch's logits")


if __name__ == "__main__":
    main()
