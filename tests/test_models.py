"""Whole models: one delegate call each, and PyTorch's results on every device."""

import copy
import functools

import pytest
import torch
from torch.export import Dim

import envoi
from benchmarks import models
from support.running import Pte, load

TOLERANCE = 1e-4


def sizes(names):
    return [
        pytest.param(
            (name, small),
            id=f"{name}-{'small' if small else 'full'}",
            marks=() if small else pytest.mark.slow,
        )
        for name in names
        for small in (True, False)
    ]


class Subject:
    def __init__(self, module, inputs, dynamic_shapes=None):
        self.module, self.inputs = module, inputs
        self.expected = module(*inputs)
        self.exported = torch.export.export(module, inputs, dynamic_shapes=dynamic_shapes)

    @functools.cached_property
    def program(self):
        return envoi.export(self.exported)

    @functools.cached_property
    def pte(self):
        return Pte(self.exported)


@pytest.fixture(scope="module", params=sizes(models.NAMES))
def subject(request):
    name, small = request.param
    return Subject(*models.build(name, batch=2 if small else 1, small=small))


def test_matches_pytorch(subject, device):
    actual = load(subject.program, device)(*subject.inputs)
    assert models.relative_error(actual, subject.expected) <= TOLERANCE


@pytest.mark.executorch
def test_is_one_delegate_call(subject, device):
    subject.pte.assert_whole()
    (actual,) = subject.pte.load(device)(*subject.inputs)
    assert models.relative_error(actual, subject.expected) <= TOLERANCE


@pytest.mark.parametrize("device", ["cuda"])
def test_bfloat16_is_as_accurate_as_pytorch(subject, device):
    module, inputs = models.convert(
        copy.deepcopy(subject.module), subject.inputs, "cuda", torch.bfloat16
    )
    allowed = 2 * models.relative_error(module(*inputs), subject.expected)
    actual = load(envoi.export(module, inputs), device)(*inputs)
    assert (actual.dtype, actual.device.type) == (torch.bfloat16, "cuda")
    assert models.relative_error(actual, subject.expected) <= allowed


SENTENCES = ["A cat.", "The exported model takes any batch of any length.", "It rained all day."]
TEXT_AXES = {0: Dim("batch", min=1, max=8), 1: Dim("length", min=2, max=64)}


@pytest.fixture(
    scope="module", params=["small", pytest.param("pretrained", marks=pytest.mark.slow)]
)
def text_encoder(request):
    """A model whose batch and length are dynamic, and batches of several shapes for it."""
    if request.param == "small":
        module, (tokens, mask) = models.build("minilm", batch=3, small=True)
        batches = [
            (tokens[:n, :length].clone(), mask[:n, :length].clone())
            for n, length in ((2, 9), (1, 4), (3, 19))
        ]
    else:
        from transformers import AutoModel, AutoTokenizer

        name = "sentence-transformers/all-MiniLM-L6-v2"
        module = models.TextEncoder(AutoModel.from_pretrained(name)).eval().requires_grad_(False)
        tokenize = functools.partial(
            AutoTokenizer.from_pretrained(name), padding=True, return_tensors="pt"
        )
        encoded = (tokenize(texts) for texts in (SENTENCES[::2], SENTENCES[:1], SENTENCES))
        batches = [(batch.input_ids, batch.attention_mask) for batch in encoded]
    return Subject(module, batches[0], (TEXT_AXES, TEXT_AXES)), batches


def test_dynamic_batch_and_length(text_encoder, device):
    subject, batches = text_encoder
    model = load(subject.program, device)
    for batch in batches:
        assert models.relative_error(model(*batch), subject.module(*batch)) <= TOLERANCE


@pytest.mark.executorch
def test_dynamic_batch_and_length_through_a_pte(text_encoder, device):
    subject, batches = text_encoder
    subject.pte.assert_whole()
    run = subject.pte.load(device)
    for batch in batches:
        assert models.relative_error(run(*batch)[0], subject.module(*batch)) <= TOLERANCE
