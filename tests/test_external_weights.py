"""Weights that ExecuTorch keeps for the delegate: in a .ptd, or once for several methods."""

import gc

import pytest
import torch
from torch import nn

import envoi
from envoi.cli import main
from support.running import assert_matches, export, save_with_external_weights

pytestmark = pytest.mark.executorch

WIDTH = 128
MATRIX_BYTES = WIDTH * WIDTH * 4


def network(seed=0):
    torch.manual_seed(seed)
    layers = [nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH)]
    return nn.Sequential(*layers).eval().requires_grad_(False)


def rows():
    x = torch.randn(3, WIDTH)
    x[1] = 0
    return x


def load(path, name="forward", **options):
    from executorch.runtime import Runtime

    return Runtime.get().load_program(path, **options).load_method(name)


def assert_runs(method, module, device):
    from envoi.executorch._runtime import take_delegate_calls

    x = rows()
    gc.collect()
    take_delegate_calls()
    assert_matches(method.execute([x]), [module(x)])
    assert take_delegate_calls() == {device: 1}


@pytest.mark.parametrize("form", ["plain", "transposed", "int4"])
def test_tagged_weights_go_to_a_ptd(form, device, tmp_path, monkeypatch):
    from torchao.quantization import IntxWeightOnlyConfig, PerGroup, quantize_

    monkeypatch.setenv("ENVOI_DEVICE", device)
    module = network()
    if form == "transposed":
        module[0].weight.data = module[0].weight.T.contiguous().T
    elif form == "int4":
        quantize_(module, IntxWeightOnlyConfig(torch.int4, PerGroup(32)))
    exported = export(module, rows()).run_decompositions({})
    save_with_external_weights(exported, tmp_path / "model.pte", lambda name: "weights")
    matrix_bytes = MATRIX_BYTES // 8 if form == "int4" else MATRIX_BYTES
    assert (tmp_path / "model.pte").stat().st_size < MATRIX_BYTES // 8
    assert 2 < (tmp_path / "weights.ptd").stat().st_size / matrix_bytes < 3
    assert_runs(load(tmp_path / "model.pte", data_path=tmp_path / "weights.ptd"), module, device)


def test_each_weight_goes_where_its_tag_says(tmp_path):
    files = {"function.0.weight": "first", "function.2.weight": "second"}
    module = network()
    module[2].weight.copy_(module[0].weight)
    save_with_external_weights(export(module, rows()), tmp_path / "model.pte", files.get)
    for name in ("first", "second"):
        assert (tmp_path / f"{name}.ptd").stat().st_size // MATRIX_BYTES == 1
    assert module[0].bias.numpy().tobytes() in (tmp_path / "model.pte").read_bytes()
    with pytest.raises(envoi.FormatError, match=r"in second\.ptd' is kept outside"):
        load(tmp_path / "model.pte", data_path=tmp_path / "first.ptd")


def test_a_missing_or_foreign_ptd_is_named(tmp_path, capsys):
    for seed, name in enumerate(("ours", "theirs")):
        (tmp_path / name).mkdir()
        path = tmp_path / name / "model.pte"
        save_with_external_weights(export(network(seed), rows()), path, lambda name: "weights")
    for options in ({}, {"data_path": tmp_path / "ours" / "weights.ptd"}):
        with pytest.raises(envoi.FormatError, match=r"weights\.ptd' is kept outside"):
            load(path, **options)
    assert main(["inspect", str(path)]) == 0
    assert main(["inspect", str(path), "--check"]) == 1
    assert "weights.ptd" in capsys.readouterr().err


def test_methods_store_a_weight_once(device, tmp_path, monkeypatch, capsys):
    from executorch.exir import to_edge_transform_and_lower

    from envoi.executorch import EnvoiPartitioner

    monkeypatch.setenv("ENVOI_DEVICE", device)
    whole, path = network(), tmp_path / "model.pte"
    modules = {"whole": whole, "start": whole[:2], "other": network(1)[:1]}
    programs = {name: export(module, rows()) for name, module in modules.items()}
    edge = to_edge_transform_and_lower(programs, partitioner=[EnvoiPartitioner()])
    path.write_bytes(edge.to_executorch().buffer)
    assert path.stat().st_size // MATRIX_BYTES == 3
    for name, module in modules.items():
        assert_runs(load(path, name), module, device)

    assert main(["inspect", str(path), "--check", "--plan"]) == 0
    contents = bytearray(path.read_bytes())
    contents[contents.index(whole[0].weight.numpy().tobytes()) + 100] ^= 1
    damaged = tmp_path / "damaged.pte"
    damaged.write_bytes(contents)
    assert main(["inspect", str(damaged), "--check"]) == 1
    assert "checksum" in capsys.readouterr().err
