"""Envoi, with `quantize="int8"`. It is for `python -m benchmarks.int8`."""

from benchmarks.case import Call, Case
from benchmarks.int8 import peers

DEVICES = ()


def prepare(case: Case) -> Call:
    import envoi

    path = case.file(".int8.envoi")
    if not path.exists():
        batches = peers.calibration(case)
        envoi.export(case.module(), case.inputs(), quantize="int8", calibration=batches).save(path)
    return case.bind(envoi.load(path, device="cpu", threads=case.threads), case.inputs())
