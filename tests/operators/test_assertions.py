"""A model's assertions pass when they do in eager PyTorch, and otherwise raise InputError."""

import pytest
import torch

import envoi
from support.running import Function, Pte, assert_matches, export, load
from support.table import NAN, Case, booleans, table_test

aten = torch.ops.aten

test_truth = table_test(
    *(
        Case(
            op.__name__,
            op,
            booleans(2, 3),
            also=[(torch.full((n, 3), x),) for n in (0, 1) for x in (True, False)],
        )
        for op in (aten._is_all_true, aten._is_any_true)
    )
)


def asserting(x, count):
    torch._check_tensor_all(x[:2] > 0, lambda: "the first two must be positive")
    if torch.__version__ >= "2.14":
        torch._check_value(x[2].item() < 5, lambda: "the third is too large")
    else:
        # torch 2.11 cannot export a check on a Python float.
        torch._check_tensor_all(x[2] < 5, lambda: "the third is too large")
    torch._assert_async(x[3] != 7, "the fourth is 7")
    aten._functional_assert_async.msg(x[3] != 8, "the fourth is 8", aten._make_dep_token())
    torch._check_tensor_all(x[4] < 1)
    n = count.item()
    torch._check(n >= 1, lambda: "there are too few")
    torch._check(n < 9, lambda: "there are too many")
    torch._check(n != 4, lambda: "there are four")
    return x * n


@pytest.fixture(scope="module")
def program():
    return envoi.export(Function(asserting), (torch.ones(5) / 2, torch.tensor(2)))


@pytest.mark.parametrize(
    ("position", "value", "count", "message"),
    [
        (1, 0, 2, "the first two must be positive"),
        (0, NAN, 2, "the first two must be positive"),
        (2, 5, 2, "the third is too large"),
        (3, 7, 2, "the fourth is 7"),
        (3, 8, 2, "the fourth is 8"),
        (4, 1, 2, r"the check at test_assertions.py:\d+ failed"),
        (0, 1, 0, "there are too few"),
        (0, 1, 9, "there are too many"),
        (0, 1, 4, "there are four"),
    ],
)
def test_a_failure_has_the_models_message(program, position, value, count, message, device):
    model, x = load(program, device), torch.ones(5) / 2
    assert_matches(model(x, torch.tensor(8)), asserting(x, torch.tensor(8)))
    x[position] = value
    with pytest.raises((RuntimeError, ValueError)):
        asserting(x, torch.tensor(count))
    with pytest.raises(envoi.InputError, match=f"^{message}$"):
        model(x, torch.tensor(count))


def positive_root(x):
    torch._check_tensor_all(x > 0)
    return x.sqrt()


def test_an_exported_program_keeps_its_checks(device):
    model = load(export(positive_root, torch.ones(2)), device)
    with pytest.raises(envoi.InputError, match="assertion failed"):
        model(torch.tensor([1.0, -1.0]))


@pytest.mark.executorch
def test_a_pte_keeps_its_checks(device):
    x = torch.tensor([1.0, 4.0])
    pte = Pte(export(positive_root, x))
    pte.assert_whole()
    run = pte.load(device)
    assert_matches(run(x), positive_root(x))
    with pytest.raises(RuntimeError):
        run(-x)


TINY = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def vits(transformers):
    """Without noise, since Envoi's random numbers are not torch's."""
    config = transformers.VitsConfig(
        **TINY,
        ffn_dim=16,
        flow_size=16,
        upsample_initial_channel=32,
        noise_scale=0.0,
        noise_scale_duration=0.0,
        prior_encoder_num_flows=1,
        duration_predictor_num_flows=2,
    )
    return transformers.VitsModel(config), {"input_ids": torch.randint(30, (1, 7))}


def smolvlm(transformers):
    config = transformers.SmolVLMConfig(
        text_config={**TINY, "model_type": "llama", "vocab_size": 50, "intermediate_size": 16},
        vision_config={**TINY, "image_size": 32, "patch_size": 8, "intermediate_size": 16},
        image_token_id=49,
        pad_token_id=0,
    )
    inputs = {
        "input_ids": torch.tensor([[1, 49, 49, 49, 49, 5, 6]]),
        "pixel_values": torch.randn(1, 1, 3, 32, 32),
        "use_cache": False,
    }
    return transformers.SmolVLMForConditionalGeneration(config), inputs


@pytest.mark.slow
@pytest.mark.parametrize("build", [vits, smolvlm])
def test_models_that_check_their_tensors(build, device):
    torch.manual_seed(0)
    module, inputs = build(pytest.importorskip("transformers"))
    model = load(envoi.export(module.eval().requires_grad_(False), (), inputs), device)
    torch.testing.assert_close(model(**inputs)[0], module(**inputs)[0], rtol=1e-3, atol=1e-3)
