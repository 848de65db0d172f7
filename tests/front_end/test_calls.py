"""Nesting, state, threads and files."""

import collections
import copy
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import envoi

Pair = collections.namedtuple("Pair", ["low", "high"])


def nested(x, parts, *, named, scale):
    total = x * scale + parts[0] - parts[1]["inner"]
    return {"total": total, "more": [Pair(total - named, total + named), None, "text"]}


@pytest.fixture(scope="module")
def nested_program(export_function):
    x, a, b, c = torch.zeros(4, 3).unbind()
    return export_function(
        nested, x.clone(), [a.clone(), {"inner": b.clone()}], named=c.clone(), scale=2
    )


def test_nesting_is_kept(device, nested_program):
    x, a, b, c = torch.randn(4, 3)
    expected = nested(x, [a, {"inner": b}], named=c, scale=2)
    model = envoi.load(nested_program, device)
    for result in (
        model(x, [a, {"inner": b}], named=c, scale=2),
        model(scale=2, named=c, parts=(a, {"inner": b}), x=x),
    ):
        assert list(result) == ["total", "more"]
        assert result["more"][1:] == [None, "text"]
        assert_close(result["total"], expected["total"])
        assert_close(result["more"][0]._asdict(), expected["more"][0]._asdict())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"scale": 3}, "'scale' was exported as the constant 2, but got 3"),
        ({"scale": 2.0}, "constant 2, but got 2.0"),
        ({"parts": [1]}, "'parts' must be a tuple or list of 2 items, but has 1"),
        ({"parts": [1, {"outer": 1}]}, r"'parts'\[1\] must be a dict with the keys \['inner'\]"),
        ({"extra": 1}, "not exported with 'extra'"),
    ],
)
def test_wrong_nesting(nested_program, change, message):
    x = torch.zeros(3)
    arguments = {"x": x, "parts": [x, {"inner": x}], "named": x, "scale": 2} | change
    with pytest.raises(envoi.InputError, match=message):
        envoi.load(nested_program)(**arguments)


def test_a_model_output_has_fields_and_positions(export_function):
    from transformers.modeling_outputs import BaseModelOutputWithPooling as Output

    x = torch.randn(2, 3)
    model = envoi.load(export_function(lambda x: Output(x + 1, pooler_output=x[0] * 2), x))
    result = copy.deepcopy(model(x))
    assert result.last_hidden_state is result["last_hidden_state"] is result[0]
    assert_close(result.to_tuple(), (x + 1, x[0] * 2))
    assert not hasattr(result, "logits")


def test_numbers_go_in_and_come_out(device, export_function):
    dynamic = torch.export.Dim.DYNAMIC
    program = export_function(
        lambda shift, x: (x + shift, x.shape[0] * 2),
        3,
        torch.zeros(5),
        dynamic_shapes=(dynamic, {0: dynamic}),
    )
    model = envoi.load(program, device)
    shifted, length = model(4, torch.arange(7.0))
    assert_close(shifted, torch.arange(7.0) + 4)
    assert (type(length), length) == (int, 14)
    for wrong in (4.5, 2**70):
        with pytest.raises(envoi.InputError, match=r"input 'shift' .*int64"):
            model(wrong, torch.arange(7.0))


class Tally(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("counts", torch.tensor([10.0, 20.0, 30.0]))

    def forward(self, index):
        self.counts.index_put_((index,), torch.ones(1), accumulate=True)
        return self.counts.clone()


@pytest.fixture(scope="module")
def tally():
    return envoi.export(Tally(), (torch.tensor([0]),))


def test_state_lasts_until_reset(device, tally):
    model, other = envoi.load(tally, device), envoi.load(tally, device)
    first = model(torch.tensor([0]))
    assert model(torch.tensor([2])).tolist() == [11, 20, 31]
    assert first.tolist() == [11, 20, 30]
    assert other(torch.tensor([1])).tolist() == [10, 21, 30]
    model.reset()
    assert model(torch.tensor([1])).tolist() == [10, 21, 30]


def test_a_model_is_usable_after_a_failed_check(device, tally):
    model = envoi.load(tally, device)
    with pytest.raises(envoi.InputError, match="index"):
        model(torch.tensor([3]))
    model.reset()
    assert model(torch.tensor([0])).tolist() == [11, 20, 30]


def test_threads_take_turns_on_one_model(device, tally):
    model = envoi.load(tally, device)
    with ThreadPoolExecutor(4) as pool:
        counts = pool.map(lambda _: int(model(torch.tensor([0]))[0]), range(100))
    assert sorted(counts) == list(range(11, 111))


def test_threads_load_and_run_their_own_models(device, stem, stem_program, image):
    with ThreadPoolExecutor(6) as pool:
        models = list(pool.map(lambda _: envoi.load(stem_program, device), range(6)))
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda n: models[n % 6](image + n), range(24)))
    assert_close(results, [stem(image + n) for n in range(24)], rtol=1e-4, atol=1e-4)


def test_a_program_prints_and_pickles(stem, stem_program, image):
    assert "convolution" in str(stem_program)
    assert_close(envoi.load(pickle.loads(pickle.dumps(stem_program)))(image), stem(image))
    with pytest.raises(TypeError, match="pickle its Program"):
        pickle.dumps(envoi.load(stem_program))


RUN_ALONE = """
import sys
sys.modules["torch"] = sys.modules["executorch"] = None
import numpy as np
import envoi
model = envoi.load("stem.envoi", device=sys.argv[1])
np.save("result.npy", model(np.load("image.npy")))
assert "mlx.core" not in sys.modules
print(model.device)
"""


def test_a_file_runs_without_torch_or_executorch(device, stem, stem_program, image, tmp_path):
    stem_program.save(tmp_path / "stem.envoi")
    np.save(tmp_path / "image.npy", image.numpy())
    environment = os.environ | {"PYTHONPATH": str(Path(envoi.__file__).parent.parent)}
    command = [sys.executable, "-c", RUN_ALONE, device]
    printed = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)
    assert printed.split() == [device]
    assert_close(torch.from_numpy(np.load(tmp_path / "result.npy")), stem(image))
