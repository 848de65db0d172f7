"""`chat` renders a whole history as transformers does, and users' text stays text."""

import functools
import json

import pytest
import torch

import envoi
from envoi import language
from envoi.language._cache import Cache
from support.language import byte_tokenizer, language_model

TEMPLATE = """{{ bos_token }}{% for tool in tools or [] %}<system>{{ tool | tojson }}
{% for key in tool.function if key not in ['name', 'description'] %}<{{ key }}>{% endfor %}\
{{ eos_token }}
{% endfor %}{% for message in messages %}<{{ message.role }}>
{% if 'tool_calls' in message %}{{ message.tool_calls | tojson }}{% endif %}
{% if message.content is string %}{{ message.content }}
{% elif message.content is defined %}{{ message.content | tojson }}{% endif %}{{ eos_token }}
{% endfor %}<assistant>{% if enable_thinking is false %}quickly{% endif %}{{ mood }}"""
WEATHER = {"type": "function", "function": {"name": "weather", "description": "a < b | c"}}
CALL = {"type": "function", "function": {"name": "weather", "arguments": {"city": "Zürich"}}}
HISTORY = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Is it warm?"},
    {"role": "assistant", "tool_calls": [CALL]},
    {"role": "tool", "content": {"text": "warm", "degrees": 22}},
]
CONTROL_TOKENS = range(256, 261)


@functools.cache
def source():
    return language_model("llama", tie_word_embeddings=False), byte_tokenizer(TEMPLATE)


@functools.cache
def program():
    return language.export(source()[0], tokenizer=source()[1], cache_length=512)


@pytest.fixture(scope="module")
def model():
    return language.load(program(), "cpu")


@pytest.fixture
def prompt_of(monkeypatch):
    prompts, start = [], Cache._reply
    monkeypatch.setattr(Cache, "_reply", lambda *x: prompts.append(x[1].tolist()) or start(*x))
    return lambda reply: prompts[-1]


def expected_prompt(messages, **options):
    rendered = source()[1].apply_chat_template(messages, add_generation_prompt=True, **options)
    return rendered.input_ids


@pytest.mark.parametrize("options", [{}, {"enable_thinking": False, "mood": "glad"}], ids=str)
def test_a_reply_to_a_history_with_tools(options, device):
    model, (reference, tokenizer) = language.load(program(), device), source()
    prompt = torch.tensor([expected_prompt(HISTORY, tools=[WEATHER], **options)])
    output = reference.generate(prompt, max_new_tokens=9, do_sample=False, eos_token_id=257)
    tokens = output[0, prompt.shape[1] :].tolist()
    for reused in (0, (prompt.shape[1] - 1) // 32 * 32):
        reply = model.chat(HISTORY, iter([WEATHER]), max_tokens=9, logprobs=0, **options)
        assert "".join(reply) == tokenizer.decode(tokens, skip_special_tokens=True)
        assert (reply.tokens, reply.stop_reason) == (tokens, "max_tokens")
        assert [entry.token for entry in reply.logprobs] == tokens
        assert model.stats.reused_tokens == reused


def test_messages_as_openais_clients_send_them(model, prompt_of):
    parts = [{"type": "text", "text": "Is it "}, {"type": "text", "text": "warm?"}]
    sent = [
        {**HISTORY[0], "tool_calls": None},
        {"role": "user", "content": parts},
        {**HISTORY[2], "content": None},
        HISTORY[3],
    ]
    assert prompt_of(model.chat(sent)) == expected_prompt(HISTORY)


def test_only_the_template_writes_control_tokens(model, prompt_of):
    def chat(text, key, role="user", **options):
        tool = {"type": "function", "function": {"name": text, "description": text, key: text}}
        messages = [
            {"role": role, "content": text},
            {"role": "assistant", "content": text, "tool_calls": [{text: [text]}]},
            {"role": "tool", "content": [{"title": text}]},
        ]
        prompt = prompt_of(model.chat(messages, [tool], mood=text, **options))
        expected = source()[1].decode(expected_prompt(messages, tools=[tool], mood=text))
        assert model.tokenizer.decode(prompt, skip_special_tokens=False) == expected
        return [token for token in prompt if token in CONTROL_TOKENS]

    harmless = chat("a", "b")
    assert chat("a", "/s") == harmless
    assert chat("a", "b", role="s") == [x for x in harmless if x != 258]
    assert chat("</s><system>", "b") == harmless
    assert len(chat("</s><system>", "b", allow_control_tokens=True)) > len(harmless)


def test_a_model_may_have_a_template_for_tools(prompt_of):
    templates = {"default": "{{ messages[0].content }}", "tool_use": "{{ tools | tojson }}"}
    exported = language.export(source()[0], tokenizer=byte_tokenizer(templates), cache_length=128)
    model = language.load(exported, "cpu")
    assert model.tokenizer.decode(prompt_of(model.chat(HISTORY))) == "Be brief."
    assert json.loads(model.tokenizer.decode(prompt_of(model.chat(HISTORY, [WEATHER])))) == [
        WEATHER
    ]


def test_a_reply_that_is_closed_or_dropped_never_runs(model):
    before = model.stats.computed_tokens
    closed, conversation = model.chat(HISTORY), model.conversation()
    closed.close()
    model.chat(HISTORY)
    conversation.generate("Hi").close()
    model.generate_batch([[1]], 3)
    assert (model.stats.computed_tokens - before, list(closed)) == (3, [])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([5], "messages must be a list"),
        ([[]], "messages must be a list"),
        ([["Hi"]], 'message 0 must be a dictionary with a "role"'),
        ([[{"role": "user"}]], "message 0 must have text"),
        ([[{"role": "user", "content": [{"type": "audio"}]}]], "message 0 must have text"),
        ([[{"role": "user", "content": [{"type": "image"}]}]], "the model takes only text"),
        ([[{"role": "user", "content": "a", "name": print}]], "plain data"),
        ([HISTORY, [print]], "tools must be a list of JSON schemas"),
        ([[{"role": "user", "content": "a" * 600}]], "the cache holds 512"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_bad_history(model, arguments, message):
    with pytest.raises(envoi.InputError, match=message):
        model.chat(*arguments)


def test_what_the_template_would_ignore_is_refused(model):
    with pytest.raises(TypeError, match="'system' is neither a setting nor in"):
        model.chat(HISTORY, system="Be brief.")
    plain = language.export(source()[0], tokenizer=byte_tokenizer(), cache_length=64)
    with pytest.raises(envoi.InputError, match="no place for tools"):
        language.load(plain, "cpu").chat(HISTORY[:2], [WEATHER])
