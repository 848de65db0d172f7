"""A language model's .pte in ExecuTorch's own TextLLMRunner, against transformers."""

import pytest
import torch
import transformers

import envoi
from envoi import language
from envoi.cli import main
from support.language import byte_tokenizer, language_model

pytestmark = pytest.mark.executorch

CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"


def runner_reply(path, tokenizer_file, prompt, count, device):
    from executorch.extension.llm.runner import GenerationConfig, TextLLMRunner

    from envoi.executorch._runtime import take_delegate_calls

    runner, pieces = TextLLMRunner(str(path), str(tokenizer_file)), []
    take_delegate_calls()
    config = GenerationConfig(echo=False, max_new_tokens=count, temperature=0.0)
    runner.generate(prompt, config, pieces.append)
    assert take_delegate_calls() == {device: len(pieces)}
    return "".join(pieces)


def expected_reply(model, tokenizer, prompt, count):
    tokens = tokenizer(prompt, return_tensors="pt", add_special_tokens=False).input_ids
    reply = model.generate(tokens, max_new_tokens=count, do_sample=False)[0, tokens.shape[1] :]
    return tokenizer.decode(reply)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """It writes only letters, since the runner hands Python each token as text of its own."""
    folder = tmp_path_factory.mktemp("runner")
    model, tokenizer = language_model("llama", tie_word_embeddings=False), byte_tokenizer()
    others = torch.ones(model.config.vocab_size, dtype=torch.bool)
    others[tokenizer("abcdefghijklmnopqrstuvwxyz").input_ids] = False
    model.lm_head.weight.data[others] = 0
    for part in (model, tokenizer):
        part.save_pretrained(folder)
    arguments = ["export", str(folder), "-o", str(folder / "chat.pte"), "--cache-length", "64"]
    assert main([*arguments, "--llm-runner"]) == 0
    return model, tokenizer, folder


@pytest.mark.parametrize("prompt", ["a", "once upon a time"])
def test_the_stock_runner_generates(small, prompt, device, monkeypatch):
    monkeypatch.setenv("ENVOI_DEVICE", device)
    model, tokenizer, folder = small
    text = runner_reply(folder / "chat.pte", folder / "tokenizer.json", prompt, 20, device)
    assert text == expected_reply(model, tokenizer, prompt, 20)
    assert len(set(text)) > 2


def test_the_signature_and_metadata_of_optimum_executorch(small):
    from executorch.extension.pybindings.portable_lib import _load_for_executorch

    model, tokenizer, folder = small
    module, tokens = _load_for_executorch(str(folder / "chat.pte")), torch.tensor([[5, 6, 7, 8]])
    module.forward((tokens[:, :3], torch.arange(3)))
    (logits,) = module.forward((tokens[:, 3:], torch.tensor([3])))
    torch.testing.assert_close(logits, model(tokens).logits[:, -1:])
    assert module.run_method("get_max_seq_len") == [64]
    assert module.run_method("get_vocab_size") == [model.config.vocab_size]
    assert tokenizer.eos_token_id in module.run_method("get_eos_id")
    ours = language.load(folder / "chat.pte").cache().feed(tokens[0].tolist())
    torch.testing.assert_close(torch.from_numpy(ours), logits[0, 0])


def test_the_runner_needs_a_pte(small, tmp_path):
    with pytest.raises(envoi.InputError, match=r"ends in \.pte"):
        language.export(small[0], tmp_path / "chat.envoi", llm_runner=True)


@pytest.mark.slow
def test_a_pretrained_model_replies_and_stops(tmp_path, monkeypatch):
    monkeypatch.setenv("ENVOI_DEVICE", "cpu")
    language.export(CHAT, tmp_path / "chat.pte", cache_length=256, llm_runner=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(CHAT)
    tokenizer.save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(CHAT, dtype=torch.float32)
    for question, stops in (
        ("Why is the sky blue?", False),
        ("What is the capital of France?", True),
    ):
        messages = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        text = runner_reply(tmp_path / "chat.pte", tmp_path / "tokenizer.json", prompt, 64, "cpu")
        assert text == expected_reply(model, tokenizer, prompt, 64)
        assert text.endswith(tokenizer.eos_token) == stops
