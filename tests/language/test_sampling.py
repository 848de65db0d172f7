"""The sampler on each device, against transformers' processors and OpenAI's formulas."""

import functools
import itertools

import numpy as np
import pytest
import torch
import transformers

import envoi
from envoi import language
from support.language import VOCABULARY, language_model

PROMPT = [5, 9, 9, 200]
DRAWS = 3000


@functools.cache
def source():
    return language_model("llama", num_hidden_layers=1, tie_word_embeddings=False)


@functools.cache
def program():
    return language.export(source(), cache_length=64)


@functools.cache
def loaded(device):
    return language.load(program(), device)


@torch.no_grad()
def adjusted(prompt, reply, settings):
    """The logits after all that comes before the temperature."""
    tokens = torch.tensor([prompt + reply])
    scores = source()(tokens).logits[:, -1]
    penalty = settings.get("repetition_penalty", 1.0)
    scores = transformers.RepetitionPenaltyLogitsProcessor(penalty)(tokens, scores)[0]
    counts = torch.bincount(torch.tensor(reply, dtype=torch.int64), minlength=VOCABULARY)
    scores -= counts * settings.get("frequency_penalty", 0)
    scores -= (counts > 0) * settings.get("presence_penalty", 0)
    for token, bias in settings.get("logit_bias", {}).items():
        scores[token] += bias
    if allowed := settings.get("allowed_tokens"):
        scores[~torch.isin(torch.arange(VOCABULARY), torch.tensor(allowed))] = -torch.inf
    return scores


def chances_of(settings):
    scores = adjusted(PROMPT, [], settings)[None] / settings["temperature"]
    scores = transformers.TopKLogitsWarper(settings.get("top_k", VOCABULARY))(None, scores)
    scores = transformers.TopPLogitsWarper(settings.get("top_p", 1.0))(None, scores)
    scores = transformers.MinPLogitsWarper(settings.get("min_p", 0.0))(None, scores)
    return scores.softmax(-1)[0].numpy()


DISTRIBUTIONS = [
    {"temperature": 0.7},
    {"temperature": 2.0, "top_k": 5},
    {"temperature": 3.0, "top_k": 100},
    {"temperature": 1.5, "top_p": 0.7},
    {"temperature": 1.0, "top_k": 9, "top_p": 0.8},
    {"temperature": 0.8, "min_p": 0.2},
    {"temperature": 1.0, "allowed_tokens": [0, 31, 32, 263], "logit_bias": {31: 1.0}},
]


@pytest.mark.parametrize("settings", DISTRIBUTIONS, ids=lambda x: "-".join(x))
def test_samples_follow_the_distribution_of_transformers(settings, device):
    seeds = [{"seed": seed} for seed in range(DRAWS)]
    replies = loaded(device).generate_batch([PROMPT] * DRAWS, 1, each=seeds, **settings)
    counts, chances = np.bincount(np.ravel(replies), minlength=VOCABULARY), chances_of(settings)
    assert not counts[chances == 0].any()
    assert counts[chances > 0.005].all()
    assert abs(np.cumsum((counts / DRAWS - chances)[np.argsort(-chances)])).max() < 0.03


def test_each_position_has_random_numbers_of_its_own(device):
    flat = {"temperature": 1e39, "allowed_tokens": [1, 2, 4], "seed": 0}
    (reply,) = loaded(device).generate_batch([PROMPT], 60, **flat)
    assert set(reply) == {1, 2, 4}
    assert len(set(itertools.pairwise(reply))) == 9


ADJUSTMENTS = [
    {},
    {"repetition_penalty": 3.0},
    {"presence_penalty": 1.5, "allowed_tokens": list(range(0, 264, 40))},
    {"frequency_penalty": 0.4, "allowed_tokens": [5, 9, 77]},
    {"frequency_penalty": -0.5, "presence_penalty": 0.9, "repetition_penalty": 0.8},
    {"logit_bias": {7: 3.0, 263: 2.5, 0: -np.inf}, "frequency_penalty": 1.0},
]


@pytest.mark.parametrize("speculate", [None, "lookup"])
def test_penalties_biases_masks_and_logprobs_in_one_batch(speculate, device):
    prompts = [PROMPT] * len(ADJUSTMENTS)
    replies = loaded(device).generate_batch(
        prompts, 30, each=ADJUSTMENTS, logprobs=3, speculate=speculate
    )
    for reply, settings in zip(replies, ADJUSTMENTS, strict=True):
        assert [entry.token for entry in reply.logprobs] == reply
        for place, entry in enumerate(reply.logprobs):
            top = adjusted(PROMPT, reply[:place], settings).log_softmax(0).topk(3)
            assert [entry.token, *entry.top] == top.indices[[0, 0, 1, 2]].tolist()
            logprobs = [entry.logprob, *entry.top.values()]
            np.testing.assert_allclose(logprobs, top.values[[0, 0, 1, 2]], atol=1e-4)


def test_a_seeded_request_does_not_depend_on_its_neighbours(device):
    model = loaded(device)
    each = [{**settings, "seed": 7} for settings in DISTRIBUTIONS + ADJUSTMENTS]
    together = model.generate_batch([PROMPT] * len(each), 20, each=each)
    assert together == [model.generate_batch([PROMPT], 20, **settings)[0] for settings in each]
    unseeded = model.generate_batch([PROMPT] * 2, 20, temperature=2.0)
    assert unseeded[0] != unseeded[1]


def test_of_equal_logits_the_first_are_kept(device):
    tied = {"logit_bias": dict.fromkeys([200, 3, 90, 41], 1e30), "temperature": 1.0}
    model = loaded(device)
    assert set(model.generate_batch([PROMPT], 40, **tied)[0]) == {3, 41, 90, 200}
    assert set(model.generate_batch([PROMPT], 40, top_k=2, **tied)[0]) == {3, 41}
    assert set(model.generate_batch([PROMPT], 40, top_p=0.7, **tied)[0]) == {3, 41, 90}
    assert set(model.generate_batch([PROMPT], 40, top_p=1e-50, **tied)[0]) == {3}


def test_a_stop_token_ends_its_reply(device):
    model = loaded(device)
    (whole,) = model.generate_batch([PROMPT], 20)
    stopped = whole[: whole.index(whole[6]) + 1]
    each = [{"stop_tokens": [whole[6]]}, {}, {"max_tokens": 0}]
    assert model.generate_batch([PROMPT] * 3, 20, each=each) == [stopped, whole, []]
    assert model.generate_batch([]) == []


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"min_p": 1.5}, "min_p must be from 0 to 1"),
        ({"repetition_penalty": 0}, "repetition_penalty must be"),
        ({"presence_penalty": np.nan}, "presence_penalty must be from"),
        ({"frequency_penalty": "1"}, "frequency_penalty must be a number"),
        ({"logit_bias": {264: 1}}, "token 264 is out of range"),
        ({"logit_bias": {"7": 1}}, "a token in logit_bias"),
        ({"logit_bias": {7: np.inf}}, "has the bias inf"),
        ({"allowed_tokens": []}, "allowed_tokens must be"),
        ({"allowed_tokens": [-1]}, "token -1 is out of range"),
        ({"allowed_tokens": [7], "logit_bias": {7: -np.inf}}, "no token to choose"),
        ({"logprobs": 21}, "logprobs must be from 0 to 20"),
        ({"speculate": "draft"}, "loaded with one"),
        ({"speculate": True}, "speculate must be"),
        ({"draft_tokens": 0}, "draft_tokens must be"),
        ({"each": [{}, {}]}, "1 prompts, but `each` has 2"),
    ],
    ids=str,
)
def test_bad_settings(settings, message):
    with pytest.raises(envoi.InputError, match=message):
        loaded("cpu").generate_batch([PROMPT], 4, **settings)


def test_a_misspelled_setting_is_named():
    with pytest.raises(TypeError, match="no setting 'temprature'"):
        loaded("cpu").generate_batch([PROMPT], temprature=1)
