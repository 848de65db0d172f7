"""Envoi's own runtime, on torch tensors."""

from benchmarks import exports
from benchmarks.case import Call, Case

DEVICES = ("cpu", "cuda", "mlx")


def prepare(case: Case) -> Call:
    import envoi

    model = envoi.load(exports.envoi_file(case), device=case.device, threads=case.threads)
    return case.bind(model, case.inputs())
