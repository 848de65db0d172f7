"""Many sequences at once give what each gives alone, which is what transformers gives."""

import functools
import gc
import itertools
import random
import threading

import numpy as np
import pytest
import torch

import envoi
from envoi import language
from support.language import language_model

LENGTH = 256
PAGE = 32
#: Of one position in one layer of these models.
ROW_BYTES = 2 * 2 * 16 * 4
#: A full cache, one with a sliding window beside it, and one whose scores are capped too.
FAMILIES = ("llama", "gemma3_text", "gemma2")


@functools.cache
def exported(family, **changes):
    model = language_model(family, tie_word_embeddings=False, **changes)
    return model, language.export(model, cache_length=LENGTH)


@functools.cache
def expected(family, prompt, count):
    tokens = torch.tensor([prompt])
    output = exported(family)[0].generate(
        tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=count, do_sample=False
    )
    return output[0, len(prompt) :].tolist()


def load(family, device, pages=None, **options):
    """A page of `pages` holds both layers."""
    budget = pages and pages * PAGE * 2 * ROW_BYTES
    model = language.load(exported(family)[1], device, cache_bytes=budget, **options)
    assert (model.device, model.why_not_paged) == (device, None)
    return model


def mixed_requests(prefix=()):
    """Some prompts repeat themselves, which gives lookup something to find."""
    dice = random.Random(0)
    lengths = [1, 2, 31, 32, 33, 64, *(dice.randint(3, 90) for _ in range(26))]
    prompts = [dice.choices(range(dice.choice([4, 256])), k=length) for length in lengths]
    return [((*prefix, *prompt), dice.randint(1, 40)) for prompt in prompts]


def come_and_go(model, requests, **sampling):
    """Each starts at a random time and is read at random, and some are dropped half way."""
    dice, waiting = random.Random(1), list(enumerate(requests))
    running, replies = {}, {}
    while waiting or running:
        if waiting and dice.random() < 0.5:
            number, (prompt, count) = waiting.pop()
            running[number] = model.cache().generate(prompt, max_tokens=count, **sampling)
            replies[number] = []
            unwanted = model.cache().generate(prompt[::-1], max_tokens=40, **sampling)
            next(unwanted)
        elif running:
            number = dice.choice([*running])
            if (token := next(running[number], None)) is None:
                del running[number]
            else:
                replies[number].append(token)
    return [replies[number] for number in range(len(requests))]


def batch(model, requests, **sampling):
    prompts, counts = zip(*requests, strict=True)
    return model.generate_batch(prompts, each=[{"max_tokens": x} for x in counts], **sampling)


def speculations():
    """A draft's many steps take half a minute on MLX's CPU."""
    for device, speculate in itertools.product(["cpu", "mlx", "cuda"], [None, "lookup", "draft"]):
        is_slow = (device, speculate) == ("mlx", "draft")
        yield pytest.param(device, speculate, marks=[pytest.mark.slow] if is_slow else [])


@pytest.mark.parametrize(("device", "speculate"), list(speculations()))
@pytest.mark.parametrize("prefix", [(), tuple(range(100, 170))], ids=["apart", "shared_prefix"])
@pytest.mark.parametrize("family", FAMILIES[:2])
def test_32_requests_in_too_little_memory(family, prefix, speculate, device):
    # One layer of the same model agrees with it now and then.
    draft = exported("llama", num_hidden_layers=1)[1] if speculate == "draft" else None
    model = load(family, device, pages=13 if draft else 10, max_step_tokens=80, draft=draft)
    requests = mixed_requests(prefix)
    wanted = [expected(family, *request) for request in requests]
    assert batch(model, requests, speculate=speculate, draft_tokens=3) == wanted
    assert come_and_go(model, requests, speculate=speculate, draft_tokens=3) == wanted
    stats = model.stats
    assert stats.preemptions > 0
    assert stats.steps < stats.generated_tokens
    assert stats.allocated_bytes <= 10 * PAGE * 2 * ROW_BYTES
    assert stats.used_bytes == 0
    # In so little memory, a page that the window has left is often evicted.
    assert stats.reused_tokens >= len(prefix) // PAGE * PAGE * 16
    assert (0 < stats.drafted_tokens > stats.accepted_tokens) == (speculate is not None)


@pytest.mark.parametrize("family", FAMILIES)
def test_one_step_serves_all_and_each_is_as_it_is_alone(family, device):
    model, requests = load(family, device), mixed_requests()
    wanted = [expected(family, *request) for request in requests]
    assert batch(model, requests) == wanted
    assert model.stats.steps < 50
    alone = load(family, device, max_sequences=1)
    assert batch(alone, requests[:6]) == wanted[:6]
    assert alone.stats.steps == alone.stats.generated_tokens


def test_a_model_that_is_its_own_draft_accepts_every_guess(device):
    model, prompt = load("llama", device, draft=exported("llama")[1]), [5, 6, 7]
    for sampling in ({}, {"temperature": 1.0, "top_k": 30, "seed": 3, "presence_penalty": 0.0}):
        before = model.stats
        guessed = model.generate_batch([prompt], 41, speculate="draft", draft_tokens=4, **sampling)
        assert model.stats.steps - before.steps == 9
        assert model.stats.accepted_tokens - before.accepted_tokens == 32
        assert guessed == model.generate_batch([prompt], 41, **sampling)


def test_lookup_takes_fewer_steps_where_a_reply_repeats_itself(device):
    model = load("llama", device)
    sampling = {"allowed_tokens": [3, 4], "logit_bias": {3: 4.0}, "temperature": 1.0, "seed": 0}
    guessed = model.generate_batch([[3, 3, 3]], 100, speculate="lookup", **sampling)
    assert model.stats.steps < 60
    assert guessed == model.generate_batch([[3, 3, 3]], 100, **sampling)
    assert set(guessed[0]) == {3, 4}


def test_a_prefix_is_computed_once(device):
    model, prefix = load("gemma3_text", device), tuple(range(200))
    requests = [((*prefix, last), 3) for last in (7, 8, 9)]
    assert batch(model, requests[:2]) == [expected("gemma3_text", *x) for x in requests[:2]]
    assert batch(model, requests[2:]) == [expected("gemma3_text", *requests[2])]
    assert model.stats.reused_tokens == 2 * 192
    assert model.stats.computed_tokens == 3 * 203 - 2 * 192


@torch.no_grad()
def assert_logits(actual, family, tokens, tolerance=2e-5):
    wanted = exported(family)[0](torch.tensor([tokens])).logits[0, -1].numpy()
    np.testing.assert_allclose(actual, wanted, rtol=0, atol=tolerance * abs(wanted).max())


def test_a_window_keeps_only_its_pages_and_still_rolls_back(device):
    model = load("gemma3_text", device, pages=5)
    cache, tokens = model.cache(), list(range(LENGTH - 6))
    assert_logits(cache.feed(tokens), "gemma3_text", tokens)
    assert model.stats.used_bytes == (LENGTH // PAGE + 1) * PAGE * ROW_BYTES
    for count in (3, 30, 150):
        cache.rollback(count)
        assert_logits(cache.feed([9]), "gemma3_text", cache.tokens)


def test_an_idle_sequence_gives_way_and_is_computed_again(device):
    model = load("llama", device, pages=4)
    first, second = model.cache(), model.cache()
    first.feed(range(100))
    second.feed(range(100, 200))
    assert_logits(first.feed([1]), "llama", first.tokens)
    assert_logits(second.feed([1]), "llama", second.tokens)
    assert model.stats.computed_tokens > 350


def test_idle_conversations_hold_a_page_each(device):
    model = load("llama", device)
    caches = [model.cache() for _ in range(20)]
    for cache in caches:
        cache.feed(range(20))
    assert model.stats.used_bytes == 20 * PAGE * 2 * ROW_BYTES
    del cache, caches
    assert model.stats.used_bytes == 0


def test_growing_the_cache_keeps_what_it_holds(device):
    source = language_model("llama", head_dim=128, num_key_value_heads=4, num_hidden_layers=8)
    model = language.load(language.export(source, cache_length=64), device)
    early = model.cache()
    early.feed(range(40))
    before = model.stats
    model.generate_batch([[token] * 40 for token in range(12)], 2)
    assert model.stats.allocated_bytes > before.allocated_bytes
    wanted = source(torch.tensor([[*range(40), 7]])).logits[0, -1].detach()
    np.testing.assert_allclose(early.feed([7]), wanted, atol=2e-4 * wanted.abs().max())
    assert model.stats.computed_tokens == 41 + 12 * 41


def test_a_request_that_cannot_fit_harms_no_other(device):
    model, prompt = load("llama", device, pages=3), (1, 2, 3)
    running = model.cache().generate(prompt, max_tokens=20)
    tokens = [next(running)]
    assert model.cache_length == 96
    with pytest.raises(envoi.InputError, match="97 tokens, but the cache's memory holds 96"):
        model.cache().feed(range(97))
    with pytest.raises(envoi.InputError, match="prompt 1: with its reply it needs 97 tokens"):
        model.generate_batch([[1], range(90)], 8)
    with pytest.raises(envoi.InputError, match="prompt 0: token 264 is out of range"):
        model.generate_batch([[264]])
    assert [*tokens, *running] == expected("llama", prompt, 20)
    assert len(list(model.cache().generate(range(90)))) == 7


def test_logits_that_are_not_finite_end_only_their_own_reply(device):
    source = language_model("llama", tie_word_embeddings=False)
    source.model.embed_tokens.weight.data[13] = torch.nan
    program = language.export(source, cache_length=LENGTH)
    model = language.load(program, device, cache_bytes=1 << 16)
    healthy = tuple(range(20, 60))
    for _ in range(2):
        doomed = model.cache().generate([*healthy, 13], max_tokens=5)
        beside = model.cache().generate(healthy[::-1], max_tokens=5)
        assert list(beside) == expected("llama", healthy[::-1], 5)
        with pytest.raises(envoi.Error, match="not finite"):
            next(doomed)
        assert model.generate_batch([healthy], 5) == [expected("llama", healthy, 5)]
    with pytest.raises(envoi.Error, match=r"prompt 1: .*not finite"):
        model.generate_batch([healthy, [13]], 5)

    # They share a page within one step.
    model, other = language.load(program, device), (*healthy, 14)
    doomed, sharing = (model.cache().generate(x, max_tokens=5) for x in ([*healthy, 13], other))
    assert list(sharing) == expected("llama", other, 5)
    assert np.isnan(model.cache().feed([13])).all()


def test_threads_share_their_steps(device):
    model, requests = load("llama", device), [((number, 1, 2), 150) for number in range(6)]
    replies, barrier = {}, threading.Barrier(len(requests))

    def generate(prompt, count):
        reply = model.cache().generate(prompt, max_tokens=count)
        barrier.wait()
        replies[prompt] = list(reply)

    threads = [threading.Thread(target=generate, args=request) for request in requests]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert replies == {request[0]: expected("llama", *request) for request in requests}
    assert model.stats.steps < 150 * len(requests) / 2


def test_a_reply_that_nobody_reads_stops_running(device):
    model = load("llama", device)
    unread = model.cache().generate([1])
    model.generate_batch([[2]], 200)
    assert model.stats.generated_tokens < 200 + 70
    assert list(unread) == expected("llama", (1,), LENGTH)
    gc.collect()
    assert model.stats.used_bytes == 0


@pytest.mark.parametrize(
    ("dtype", "share", "tolerance"),
    [("float16", 0.5, 3e-3), ("bfloat16", 0.5, 2e-2), ("int8", 0.3125, 3e-2)],
)
def test_a_narrower_cache(dtype, share, tolerance, device):
    model = load("llama", device, cache_dtype=dtype)
    cache, tokens = model.cache(), list(range(90))
    assert_logits(cache.feed(tokens), "llama", tokens, tolerance)
    assert_logits(cache.feed([4]), "llama", [*tokens, 4], tolerance)
    assert model.stats.used_bytes == 3 * PAGE * 2 * ROW_BYTES * share


def test_a_model_whose_cache_cannot_be_paged_says_why_and_runs(device):
    source = language_model("diffllama")
    program = language.export(source, cache_length=64)
    model = language.load(program, device, cache_bytes=70_000)
    assert "attention" in model.why_not_paged
    prompts = [[1, 2, 3], [9] * 20, [4], [7, 8]]
    options = {"max_new_tokens": 6, "do_sample": False, "pad_token_id": 0}
    wanted = [source.generate(torch.tensor([x]), **options)[0, -6:].tolist() for x in prompts]
    assert model.generate_batch(prompts, 6) == wanted
    with pytest.raises(envoi.UnsupportedError, match="speculating needs a paged cache"):
        model.generate_batch(prompts, 6, speculate="lookup")
    with pytest.raises(envoi.UnsupportedError, match="cache_dtype needs a paged cache"):
        language.load(program, device, cache_dtype="int8")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cache_bytes": 100}, "gives the model 100 bytes, but one sequence needs 16384"),
        ({"cache_bytes": 0}, "cache_bytes must be"),
        ({"cache_bytes": 1.5}, "cache_bytes must be a whole number"),
        ({"cache_dtype": "int4"}, "cache_dtype must be one of"),
        ({"max_sequences": 0}, "max_sequences must be from 1"),
        ({"max_step_tokens": 10**9}, "max_step_tokens must be"),
    ],
    ids=str,
)
def test_bad_options(options, message):
    with pytest.raises(envoi.InputError, match=message):
        language.load(exported("llama")[1], "cpu", **options)
