"""Envoi's own runtime, on torch tensors."""

from benchmarks import exports
from benchmarks.case import Call, Case

DEVICES = ("cpu", "cuda", "mlx")


def prepare(case: Case) -> Call:
    import envoi

    path = exports.envoi_file(case)
    model = envoi.load(path, device=case.device, threads=case.threads, precision=case.precision)
    return case.bind(model, case.inputs())
