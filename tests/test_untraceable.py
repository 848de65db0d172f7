"""What torch cannot trace is an error that names the model's line and what to try."""

import pickle
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

import envoi
from support.running import Function, assert_matches, load
from support.table import floats


def branches(x):
    return x if x.sum() > 0 else -x


def uses_numpy(x):
    return torch.from_numpy(np.sin(x.numpy()))


def counts_rows(x):
    return x / len(x)


def adds_three_rows(x):
    return x + torch.ones(3, 2)


def has_a_bug(x):
    return x @ torch.ones(5, 5)


def rebinds(x):
    x.data = x + 1


@pytest.mark.parametrize(
    ("function", "advice"),
    [
        (branches, 'torch.cond.*backend="envoi"'),
        (uses_numpy, "NumPy"),
        (counts_rows, r"constant \(3\)"),
        (adds_three_rows, "Dim.AUTO"),
        (has_a_bug, "same reduction dim"),
        (rebinds, "`.data`"),
    ],
)
def test_the_error_names_the_line(function, advice, capfd):
    with pytest.raises(envoi.UnsupportedError, match=advice) as caught:
        envoi.export(Function(function), (floats(3, 2),), dynamic_shapes=(({0: Dim("rows")},),))
    message = str(caught.value)
    assert f"{__file__}:{function.__code__.co_firstlineno + 1}: " in message
    assert len(message.splitlines()) < 8
    assert capfd.readouterr() == ("", "")


def test_packed_sequences():
    class Packing(nn.GRU):
        def forward(self, x, lengths):
            return super().forward(nn.utils.rnn.pack_padded_sequence(x, lengths))[1]

    with pytest.raises(envoi.UnsupportedError, match="packed sequence") as caught:
        envoi.export(Packing(2, 2).eval(), (floats(3, 2, 2), torch.tensor([3, 2])))
    assert f"{__file__}:{Packing.forward.__code__.co_firstlineno + 1}: " in str(caught.value)


def test_the_error_is_torchs_too():
    with pytest.raises(GuardOnDataDependentSymNode) as caught:
        envoi.export(Function(branches), (floats(3),))
    assert type(caught.value.__cause__) is GuardOnDataDependentSymNode
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (type(copy), str(copy)) == (envoi.UnsupportedError, str(caught.value))


class Scaled(nn.Module):
    def forward(self, x, *, scale):
        return x * scale


@pytest.mark.parametrize(
    ("args", "options", "message"),
    [
        (floats(2), {}, r"must be a tuple.*\(x,\)"),
        ({"x": floats(2)}, {}, "kwargs="),
        ((floats(2), floats(2)), {}, "takes scale by keyword"),
        ((np.ones(2),), {"kwargs": {"scale": 2}}, "numpy.ndarray"),
        ((floats(2),), {"kwargs": {"scale": 2}, "dynamic_shapes": {"y": None}}, "dynamic_shapes"),
    ],
)
def test_wrong_examples(args, options, message):
    with pytest.raises(envoi.InputError, match=message):
        envoi.export(Scaled(), args, **options)


def test_a_call_is_told_which_arguments_go_by_keyword():
    x = floats(2)
    model = load(envoi.export(Scaled(), (x,), {"scale": x + 1}), "cpu")
    assert_matches(model(x=x, scale=x), x * x)
    with pytest.raises(envoi.InputError, match=r"2 by position.*'scale' by keyword"):
        model(x, x)
    with pytest.raises(envoi.InputError, match=r"not exported with 'y'.*'x' by position"):
        model(y=x, scale=x)


class Functional(nn.Module):
    def forward(self, x):
        return F.dropout(x, training=self.training)


@pytest.mark.parametrize(
    ("module", "layer"),
    [(nn.Dropout(), "dropout"), (Functional(), "dropout"), (nn.BatchNorm1d(2), "batch norm")],
)
def test_training_mode_is_warned_of(module, layer):
    with pytest.warns(UserWarning, match=f"training mode.*{layer}.*eval") as caught:
        envoi.export(module.train(), (floats(3, 2),))
    assert [warning.filename for warning in caught if "eval" in str(warning.message)] == [__file__]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*training mode")
        envoi.export(module.eval(), (floats(3, 2),))
        envoi.export(nn.Dropout(0), (floats(3, 2),))
