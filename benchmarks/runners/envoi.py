"""Envoi's own runtime, on torch tensors."""

from benchmarks.case import Call, Case

DEVICES = ("cpu", "cuda", "mlx")


def prepare(case: Case) -> Call:
    import envoi

    path = case.file(".envoi")
    if not path.exists():
        envoi.export(case.module("cpu"), case.inputs("cpu")).save(path)
    model = envoi.load(path, device=case.device, threads=case.threads)
    inputs = case.inputs()
    return lambda: model(*inputs)
